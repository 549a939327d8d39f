"""ACP: agents that run elsewhere report their work, get nudges and learn of STOP ALL."""
