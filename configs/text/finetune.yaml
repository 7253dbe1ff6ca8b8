# From one file of chats to the best model: name yours in --data.train_path. A CPU can run it.
model:
  model_path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train_path: configs/sample/train.jsonl
  eval_fraction: 0.1
  chat_template: auto  # the model's own, or ChatML if that can't render the data, as SmolLM2's can't tools
  max_seq_len: 1024

train:
  global_batch_size: 4
  num_train_epochs: 2
  eval_at_start: true
  eval_steps: 10
  early_stopping_patience: 3
  sample_eval_rows: 4
  sample_max_new_tokens: 64
  optimizer:
    lr: 1e-4
    lr_warmup_ratio: 0.05
  checkpoint:
    output_dir: output/finetune
    keep_best: eval_loss
    keep_last: 1
