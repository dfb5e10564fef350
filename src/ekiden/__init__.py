"""Ekiden, an LLM inference server."""
