# LoRA on Qwen3-8B, for GPUs of 40 GB or more.
extends: qwen3.yaml
model:
  model_path: Qwen/Qwen3-8B
  lora:
    enable: true
data:
  chat_template: null
train:
  micro_batch_size: 1
  accelerator:
    fsdp_config:
      reshard_after_backward: false  # the frozen weights are gathered once a step
  optimizer:
    lr: 2e-4
  checkpoint:
    output_dir: output/qwen3-lora
