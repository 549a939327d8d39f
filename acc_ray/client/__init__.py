"""The Python interface: collectives, tasks, batches and sessions."""
