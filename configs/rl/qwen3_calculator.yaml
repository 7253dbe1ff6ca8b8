# GRPO on GSM8K, with a calculator that the model may call. Add your own tools as file.py:function.
extends: qwen3_gsm8k.yaml

rl:
  tools: [calculator]
  max_tool_turns: 8

train:
  checkpoint:
    output_dir: output/qwen3-calculator
