# Teaches a diffusion model that knows CIFAR-10's photos to draw suns. It runs on a laptop's CPU.
model:
  name: google/ddpm-cifar10-32
data:
  source: data/suns.zip     # 80 pictures from scripts/drawing.py; this model needs no captions
  validation: 0.2           # held out, to show that it learns
lora:
  rank: 8
  conv_rank: 8              # this UNet is nearly all convolutions
train:
  steps: 100
  batch_size: 4
  learning_rate: 2e-3
  schedule: linear
  warmup_steps: 5
samples:
  prompts: [one, two, three, four]    # the model reads no text, so these only name four pictures
  inference_steps: 20
output: ../out/ddpm
