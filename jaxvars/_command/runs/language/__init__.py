"""Fine-tuning a pretrained language model, and using the result."""
