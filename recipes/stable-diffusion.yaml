# A subject LoRA for Stable Diffusion 1.x or 2.x:
#   train-lora recipes/stable-diffusion.yaml --set data.source=my-photos --set variables.subject=cat
model:
  name: stable-diffusion-v1-5/stable-diffusion-v1-5
data:
  source: photos                        # a folder or archive; a.txt beside a.jpg is its caption
  caption: a photo of sks ${subject}    # for images with no caption of their own
variables:
  subject: dog
lora:
  rank: 16
train:
  steps: 800
  batch_size: 2
  learning_rate: 1e-4
samples:
  prompts:
    - a photo of sks ${subject} on the beach
  every_steps: 200
host:
  device: gpu                           # refuse a host without one, where a CPU would take days
