"""`LanguageModel`: one decoder for the Llama family, from the files that Transformers saves."""
