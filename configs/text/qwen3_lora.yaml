# LoRA on Qwen3-8B. It starts from the instruct model, which already knows how to end a turn.
extends: qwen3.yaml
model:
  model_path: Qwen/Qwen3-8B
  lora:
    enable: true
data:
  chat_template: null
train:
  optimizer:
    lr: 2e-4
  checkpoint:
    output_dir: output/qwen3-lora
