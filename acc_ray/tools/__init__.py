"""Tools: declaring them, pinning their code and calling them."""
