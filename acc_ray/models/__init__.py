"""Model backends, and the wrappers that stack on any of them."""
