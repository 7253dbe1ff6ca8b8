# Fine-tune Qwen3-0.6B-Base on the Tulu 3 mixture. Both are read from the Hugging Face hub.
model:
  model_path: Qwen/Qwen3-0.6B-Base

data:
  train_path: hf://datasets/allenai/tulu-3-sft-mixture
  chat_template: chatml
  max_seq_len: 2048
  packing: true

train:
  global_batch_size: 8
  micro_batch_size: 4  # enough to keep an H100 busy; lower it for a GPU with under 32 GB
  accelerator:
    fsdp_config:
      reshard_after_forward: false  # ZeRO-2, since the weights are small
  optimizer:
    lr: 2e-5
    lr_warmup_ratio: 0.03
  checkpoint:
    output_dir: output/qwen3
