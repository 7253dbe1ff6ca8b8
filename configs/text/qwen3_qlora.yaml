# QLoRA on Qwen3-8B, for one GPU of 12 GB or more.
extends: qwen3_lora.yaml
model:
  lora:
    quantize: nf4
train:
  gradient_checkpointing:
    enable: true
  accelerator:
    fsdp_config:
      reshard_after_forward: true
      reshard_after_backward: true
  checkpoint:
    output_dir: output/qwen3-qlora
