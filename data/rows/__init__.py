"""From rows to tokens: row formats, chat templates, the tokenizer, and each task's encoder."""
