extends: _base.yaml

data:
  train_path: configs/sample/pairs.jsonl

dpo:
  beta: 0.1
