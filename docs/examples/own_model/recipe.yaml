# An architecture of your own learns the bundled chats from scratch. From the repository's root:
#   torchrun --nproc_per_node=2 tasks/train_text.py docs/examples/own_model/recipe.yaml
model:
  config_path: docs/examples/own_model  # its config.json names the classes in modeling_own.py
  trust_remote_code: true
  tokenizer_path: configs/sample

data:
  train_path: configs/sample/train.jsonl
  chat_template: chatml
  max_seq_len: 128

train:
  global_batch_size: 8
  micro_batch_size: 4
  max_steps: 300
  optimizer:
    lr: 5e-3
    lr_warmup_steps: 10
  checkpoint:
    output_dir: output/own_model
