"""Building a transformers model, its attention function, its output heads, and LoRA."""
