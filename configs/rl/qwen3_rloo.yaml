# RLOO against the reward model that configs/reward/qwen3.yaml trains, on the prompts of the same data.
model:
  model_path: Qwen/Qwen3-0.6B

data:
  train_path: hf://datasets/trl-lib/ultrafeedback_binarized
  max_seq_len: 2048

rl:
  algorithm: rloo
  rewards: [output/qwen3-reward/model]
  num_generations: 4
  max_completion_length: 1024
  beta: 0.05

train:
  global_batch_size: 64
  micro_batch_size: 8
  accelerator:
    fsdp_config:
      reshard_after_forward: false  # the weights are small, so they stay gathered for the whole step
      reshard_after_backward: false
  max_steps: 500
  checkpoint:
    output_dir: output/qwen3-rloo
    save_steps: 20
