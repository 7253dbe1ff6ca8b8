# Pretrain SmolLM2-135M's architecture from random weights on English C4: about 2.6 billion tokens.
model:
  config_path: HuggingFaceTB/SmolLM2-135M

data:
  train_path: hf://datasets/allenai/c4
  subset: en
  max_seq_len: 2048

train:
  global_batch_size: 256
  micro_batch_size: 16  # lower it for a GPU with under 32 GB
  accelerator:
    fsdp_config:
      fsdp_mode: ddp
  max_steps: 5000
  optimizer:
    lr: 3e-3
    lr_decay_style: wsd
    lr_warmup_ratio: 0.05
    weight_decay: 0.01
  checkpoint:
    output_dir: output/smollm2-pretrain
