"""Decides what each step computes, and which KV cache blocks it uses. Nothing here imports JAX."""
