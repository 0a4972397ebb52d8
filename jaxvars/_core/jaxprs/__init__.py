"""Reading, cutting, rewriting and compiling jaxprs."""
