# Qwen3-0.6B learns from Qwen3-8B on the Tulu 3 mixture. All three are read from the Hugging Face hub.
model:
  model_path: Qwen/Qwen3-0.6B

distill:
  teacher_path: Qwen/Qwen3-8B

data:
  train_path: hf://datasets/allenai/tulu-3-sft-mixture
  max_seq_len: 2048

train:
  global_batch_size: 64
  micro_batch_size: 4
  accelerator:
    fsdp_config:
      reshard_after_forward: false  # ZeRO-2 for the small student; the teacher always reshards
  optimizer:
    lr: 2e-5
    lr_warmup_ratio: 0.03
  checkpoint:
    output_dir: output/qwen3-distill
