"""How the values of variables are laid out in arrays, and `State`, which holds them."""
