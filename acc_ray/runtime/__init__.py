"""Agent, arbiter and observer as plain classes, and the Ray shells that run them."""
