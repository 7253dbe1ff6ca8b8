# Qwen3-8B in full, for 8 GPUs of 80 GB or more.
extends: qwen3.yaml
model:
  model_path: Qwen/Qwen3-8B-Base
data:
  max_seq_len: 4096
train:
  global_batch_size: 64
  micro_batch_size: 1
  accelerator:
    fsdp_config:
      reshard_after_forward: false  # the weights stay gathered for the whole step
      reshard_after_backward: false
  optimizer:
    lr: 1e-5
  checkpoint:
    output_dir: output/qwen3-8b
