"""Vector stores. They hold no text, and can be built again from the journal."""
