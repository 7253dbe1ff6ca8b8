# Fine-tune Qwen3.5-0.8B-Base, a hybrid, on the same data. On a GPU, install the extra `hybrid` for its kernels.
extends: qwen3.yaml

model:
  model_path: Qwen/Qwen3.5-0.8B-Base

train:
  micro_batch_size: 4  # this fits 80 GB without the kernels too
  checkpoint:
    output_dir: output/qwen3_5
