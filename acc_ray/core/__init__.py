"""Events, roles, task state and step logic. Nothing here does I/O or reads a clock."""
