"""Loads a running server, and measures what its clients see."""
