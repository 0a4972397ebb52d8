"""How a table's columns become features and labels. It is learnt from the training rows."""
