"""A model's files, tokenizer and chat template. Nothing here loads weights."""
