"""Runs one model on several hosts."""
