"""The `tpu-serve` command."""
