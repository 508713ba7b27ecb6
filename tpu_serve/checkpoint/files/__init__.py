"""Finds a checkpoint's files and reads tensors from them."""
