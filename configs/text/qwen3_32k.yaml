# Rows of 32,768 tokens, each shared by four ranks, for 8 GPUs of 80 GB or more.
extends: qwen3_8b.yaml
data:
  max_seq_len: 32768
train:
  global_batch_size: 8
  gradient_checkpointing:
    enable: true
    selective: true
  accelerator:
    ulysses_size: 4
  checkpoint:
    output_dir: output/qwen3-32k
