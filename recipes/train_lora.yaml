# The task behind {"input": {"task": "train_lora", "job_id": "dev-test-12", "animal_type": "dog"}}.
# Point `source` at your own photos; a payload can then choose only among what lies in that folder or prefix.
model:
  name: stable-diffusion-v1-5/stable-diffusion-v1-5
data:
  source: /runpod-volume/datasets/${animal_type}    # or s3://bucket/datasets/${animal_type}.zip
  caption: a photo of sks ${animal_type}
variables:
  animal_type: dog
train:
  steps: 800
  batch_size: 2
host:
  device: gpu
