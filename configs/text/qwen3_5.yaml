# Fine-tune Qwen3.5-0.8B-Base, a hybrid, on the same data. On a GPU, install the extra `hybrid` for its kernels.
extends: qwen3.yaml

model:
  model_path: Qwen/Qwen3.5-0.8B-Base

train:
  micro_batch_size: 4  # `isotrain plan` gives 55 GiB without the kernels
  checkpoint:
    output_dir: output/qwen3_5
