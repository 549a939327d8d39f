"""The tools that ship with the runtime, under ACC's skill names."""
