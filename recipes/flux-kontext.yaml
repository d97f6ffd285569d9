# An editing LoRA for Flux.1 Kontext, on a card of 24 GiB:
#   train-lora recipes/flux-kontext.yaml --set data.source=after --set data.control=before
model:
  name: black-forest-labs/FLUX.1-Kontext-dev    # gated: set HF_TOKEN
data:
  source: after                   # the edited images; a.txt beside a.jpg is its instruction
  control: before                 # the images before the edit, under the same names
  resolution: [768, 1024]         # every pair is trained at each
lora:
  rank: 16
train:
  steps: 2000
  batch_size: 1
  learning_rate: 1e-4
  gradient_checkpointing: true
  quantize: fp8                   # halves its 24 GB of weights; what the card cannot hold is offloaded
checkpoint:
  snapshot_steps: 250             # adapters to choose among, should the last be overtrained
samples:
  prompts: ["Turn it into a pencil sketch"]   # applied to the first sample's control, or to samples.control
  every_steps: 250
host:
  device: gpu
