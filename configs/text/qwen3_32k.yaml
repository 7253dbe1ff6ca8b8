# Rows of 32,768 tokens, each shared by four ranks.
extends: qwen3_8b.yaml
data:
  max_seq_len: 32768
train:
  global_batch_size: 8
  gradient_checkpointing:
    enable: true
  accelerator:
    ulysses_size: 4
  checkpoint:
    output_dir: output/qwen3-32k
