"""This package turns rows into tokens, with row formats, chat templates, the tokenizer and each task's encoder."""
