# GRPO in an environment: the model finds a secret number from hints. Each rollout plays a game of its own.
extends: qwen3_gsm8k.yaml

data:
  train_path: configs/sample/secrets.jsonl
  eval_path: null
  subset: null

rl:
  rewards: []  # the environment has its own
  environment: configs/sample/guessing.py:Guessing

train:
  global_batch_size: 7
  max_steps: 100
  checkpoint:
    output_dir: output/qwen3-guessing
