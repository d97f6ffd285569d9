# A subject LoRA for FLUX.2 dev, on a card of 24 GiB with 31 GB of host memory, or just on one of 12 GiB with 48 GB:
#   train-lora recipes/flux2-dev.yaml --set data.source=my-photos
model:
  name: black-forest-labs/FLUX.2-dev    # gated: set HF_TOKEN. The download is 113 GB.
data:
  source: photos                  # a folder or archive; a.txt beside a.jpg is its caption
  trigger_word: sks               # put first in each caption that lacks it
  resolution: [512, 768, 1024]    # every image is trained at each
  caption_dropout: 0.05
  # control: references           # to teach an edit: the images that it starts from, named as those in source
lora:
  rank: 16
train:
  steps: 2000
  batch_size: 1
  learning_rate: 1e-4
  gradient_checkpointing: true
  quantize: fp8                   # halves its 64 GB of weights; what the card cannot hold is offloaded
checkpoint:
  snapshot_steps: 250             # adapters to choose among, should the last be overtrained
samples:
  prompts: ["sks, a photo, on the beach"]
  every_steps: 250
host:
  device: gpu
