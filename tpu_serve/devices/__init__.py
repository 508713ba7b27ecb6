"""The accelerators that are known, and those that this machine has."""
