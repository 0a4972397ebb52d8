"""Reading saved values of any format, keeping them, and making them fit their variables."""
