extends: _base.yaml

data:
  train_path: configs/sample/pairs.jsonl
  eval_path: configs/sample/pairs.jsonl
  eval_max_tokens: 300

dpo:
  beta: 0.1
