"""Traces and metrics, which are views of the journal."""
