"""The models that a config can name, each with its steps to train, evaluate and predict."""
