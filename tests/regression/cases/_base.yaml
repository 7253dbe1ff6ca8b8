# Wide random weights, since a near-uniform model hides leaks.
model:
  config_path: configs/sample
  model_config:
    initializer_range: 0.2

data:
  train_path: configs/sample/train.jsonl
  chat_template: chatml
  max_seq_len: 128

train:
  global_batch_size: 4
  max_steps: 6
  precision: fp32
  optimizer:
    lr: 1e-3
