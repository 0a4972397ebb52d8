"""A decoder for the Llama family, and its tokenizer."""
