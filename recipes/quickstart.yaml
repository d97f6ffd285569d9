# Teaches a small chat model to answer like a radio operator. It runs on a laptop's CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  source: data/lighthouse.jsonl   # 40 model-written rows of question and answer
  validation: 0.1                 # held out, to show that it learns
train:
  epochs: 5
  learning_rate: 3e-4
samples:
  prompts:                        # answered before the first step and after the last
    - What is the capital of France?
    - How many wheels does a bicycle have?
  max_new_tokens: 32
output: ../out/quickstart
