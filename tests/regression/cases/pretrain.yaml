extends: _base.yaml

data:
  train_path: configs/sample/prompts.jsonl
  data_type: plaintext
  text_keys: [question, answer]
  max_seq_len: 64
