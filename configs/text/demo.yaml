# A tiny Qwen3 learns the bundled chats from scratch. It needs no download.
model:
  config_path: configs/sample

data:
  train_path: configs/sample/train.jsonl
  eval_path: configs/sample/validation.jsonl
  chat_template: chatml
  max_seq_len: 128

train:
  global_batch_size: 8
  micro_batch_size: 4
  max_steps: 300
  eval_steps: 50
  optimizer:
    lr: 5e-3
    lr_warmup_steps: 10
  checkpoint:
    output_dir: output/demo
