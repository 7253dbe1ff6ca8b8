extends: _base.yaml

data:
  train_path: configs/sample/prompts.jsonl

rl:
  rewards: [format]
  format_pattern: "[0-9]"
  num_generations: 4
  max_completion_length: 16
  num_iterations: 2
  beta: 0.05

train:
  optimizer:
    lr: 1e-4
