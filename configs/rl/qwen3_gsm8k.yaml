# GRPO on GSM8K: a completion earns 1 if its final number is right.
model:
  model_path: Qwen/Qwen3-0.6B

data:
  train_path: hf://datasets/openai/gsm8k
  eval_path: hf://datasets/openai/gsm8k
  subset: main
  max_seq_len: 2048

rl:
  rewards: [numeric_answer]
  num_generations: 8
  max_completion_length: 1024

train:
  global_batch_size: 64
  micro_batch_size: 8
  accelerator:
    fsdp_config:
      reshard_after_forward: false  # the weights are small, so they stay gathered for the whole step
      reshard_after_backward: false
  optimizer:
    lr_decay_style: constant
  checkpoint:
    output_dir: output/qwen3-gsm8k
    save_steps: 20
