extends: _base.yaml

data:
  train_path: configs/sample/pairs.jsonl

reward:
  center_coefficient: 0.01
