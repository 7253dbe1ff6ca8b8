extends: sft.yaml

distill:
  teacher_path: tests/e2e/stand_ins/Qwen/Qwen3-0.6B-Base
  temperature: 2
  sft_weight: 0.5
