# DPO of Qwen3-0.6B on UltraFeedback. To go on from your own fine-tune, name its export in model.model_path.
model:
  model_path: Qwen/Qwen3-0.6B

data:
  train_path: hf://datasets/trl-lib/ultrafeedback_binarized
  eval_path: hf://datasets/trl-lib/ultrafeedback_binarized
  max_seq_len: 2048

dpo:
  beta: 0.1

train:
  global_batch_size: 64
  micro_batch_size: 8  # lower it for a GPU with under 80 GB, if the pairs are long
  accelerator:
    fsdp_config:
      reshard_after_forward: false  # the weights are small, so they stay gathered for the whole step
      reshard_after_backward: false
  eval_steps: 200
  optimizer:
    lr_warmup_ratio: 0.1
  checkpoint:
    output_dir: output/qwen3-dpo
