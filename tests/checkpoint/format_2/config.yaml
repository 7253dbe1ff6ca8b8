model:
  model_path: null
  config_path: tests/checkpoint/format_1/source
  model_config: {}
  tokenizer_path: null
  trust_remote_code: false
  lora:
    enable: false
    rank: 16
    alpha: 32.0
    dropout: 0.0
    target_modules:
    - all-linear
    adapter_path: null
data:
  train_path:
  - tests/checkpoint/format_1/source/train.jsonl
  - tests/checkpoint/format_2/notes.jsonl
  eval_path: []
  subset: null
  split: train
  eval_split: null
  weights:
  - 2.0
  - 1.0
  weights_by: tokens
  data_type: auto
  text_keys: []
  text_unit: line
  chat_template: null
  template_date: '2026-12-26'
  train_on: assistant
  max_seq_len: 96
  packing: true
  isolate_documents: true
  shuffle: true
  order: 2
  skip_bad_rows: false
train:
  global_batch_size: 3
  micro_batch_size: 1
  pad_to_length: false
  num_train_epochs: null
  max_steps: null
  max_tokens: 2000
  time_limit_minutes: 0.001
  timeout_minutes: 30.0
  seed: 42
  enable_full_determinism: false
  precision: fp32
  eval_steps: 0
  z_loss: 0.0001
  optimizer:
    type: adamw
    lr: 0.01
    lr_min: 0.0
    lr_decay_style: cosine
    lr_decay_ratio: 0.2
    lr_warmup_ratio: 0.0
    lr_warmup_steps: 2
    weight_decay: 0.0
    betas:
    - 0.9
    - 0.95
    eps: 1.0e-08
    max_grad_norm: 1.0
    lr_scales:
    - model.norm=0
  gradient_checkpointing:
    enable: false
    selective: false
  torch_compile:
    enable: null
  profile:
    enable: false
    start_step: 3
    steps: 1
  accelerator:
    fsdp_config:
      fsdp_mode: fsdp2
      reshard_after_forward: true
      reshard_after_backward: true
      offload: false
    dp_replicate_size: 1
    ulysses_size: 1
  checkpoint:
    output_dir: output/f2
    save_steps: 500
    keep_last: 1
    keep_every: null
    save_async: true
    save_hf_weights: true
    export_dtype: auto
    load_path: auto
    reset_data: false
    reset_schedule: false
    overwrite: false
  wandb:
    enable: false
    project: isotrain
    name: null
  tensorboard:
    enable: false
