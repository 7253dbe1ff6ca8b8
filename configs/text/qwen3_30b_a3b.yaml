# The Qwen3-30B-A3B mixture of experts, for two or more nodes of eight GPUs of 80 GB.
extends: qwen3_8b.yaml
model:
  model_path: Qwen/Qwen3-30B-A3B-Base
train:
  micro_batch_size: 4  # the nodes exchange their experts for each micro-batch, so one is best
  accelerator:
    ep_size: 8  # tokens travel to their experts within a node
    fsdp_config:
      reshard_after_forward: true
      reshard_after_backward: true
  gradient_checkpointing:
    enable: true
  checkpoint:
    output_dir: output/qwen3-30b-a3b
