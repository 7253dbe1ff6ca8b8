# Teach SmolLM2-135M to chat, on the bundled sample. A laptop's CPU does it in minutes.
model:
  model_path: HuggingFaceTB/SmolLM2-135M

data:
  train_path: configs/sample/train.jsonl
  eval_path: configs/sample/validation.jsonl
  chat_template: chatml
  max_seq_len: 128

train:
  global_batch_size: 4
  micro_batch_size: 4
  num_train_epochs: 1
  eval_steps: 5
  optimizer:
    lr: 3e-4
    lr_warmup_steps: 2
  checkpoint:
    output_dir: output/smollm2-chat
