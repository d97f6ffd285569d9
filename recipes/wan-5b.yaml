# A LoRA for Wan 2.2 5B, on a card of 24 GiB or more:
#   train-lora recipes/wan-5b.yaml --set data.source=my-clips
model:
  name: Wan-AI/Wan2.2-TI2V-5B-Diffusers
data:
  source: clips                   # a folder or archive of clips and stills; a.txt beside a.mp4 is its caption
  trigger_word: sks               # put first in each caption that lacks it
  resolution: 960                 # 1280x704 for a wide clip
  frames: [25, 49, 73]            # at 24 a second; a clip gets the longest that it fills
  first_frame: false              # true trains video from an image
  caption_dropout: 0.05
lora:
  rank: 16
train:
  steps: 2000
  batch_size: 1
  learning_rate: 1e-4
  gradient_checkpointing: true
checkpoint:
  snapshot_steps: 250             # adapters to choose among, should the last be overtrained
samples:
  prompts: ["sks, walking along the beach"]
  size: [1280, 704]
  every_steps: 250
host:
  device: gpu
