# LoRAs for the two experts of Wan 2.2 A14B, from text, on a card of 24 GiB or more:
#   train-lora recipes/wan-a14b.yaml --set data.source=my-clips
model:
  name: Wan-AI/Wan2.2-T2V-A14B-Diffusers
data:
  source: clips                   # a folder or archive of clips and stills; a.txt beside a.mp4 is its caption
  trigger_word: sks               # put first in each caption that lacks it
  resolution: 640                 # 832x480 for a wide clip
  frames: [17, 33, 49]            # at 16 a second; a clip gets the longest that it fills
  caption_dropout: 0.05
lora:
  rank: 16
train:
  steps: 2000
  batch_size: 1
  learning_rate: 1e-4
  timestep_sampling: uniform      # the default seldom draws the little noise at which details are made
  gradient_checkpointing: true
  quantize: fp8                   # halves the weights; what the card cannot hold is offloaded
checkpoint:
  snapshot_steps: 250             # adapters to choose among, should the last be overtrained
samples:
  prompts: ["sks, walking along the beach"]
  size: [832, 480]
  every_steps: 250
host:
  device: gpu
