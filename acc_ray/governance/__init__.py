"""The gate, and the WASM host that runs the constitution."""
