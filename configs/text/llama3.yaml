# Llama 3.1 8B, with its own chat template. The hub asks you to accept its licence and log in.
extends: qwen3_8b.yaml
model:
  model_path: meta-llama/Llama-3.1-8B-Instruct
data:
  chat_template: null
train:
  checkpoint:
    output_dir: output/llama3
