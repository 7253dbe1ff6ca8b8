extends: _base.yaml

data:
  eval_path: configs/sample/validation.jsonl
