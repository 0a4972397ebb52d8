"""What a variable is, where it lies, and what each write does to it."""
