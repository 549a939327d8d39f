"""Agent Controller's specs (ADL): reading them, running them, and their events."""
