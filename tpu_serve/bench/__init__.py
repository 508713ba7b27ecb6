"""The load generator behind `tpu-serve bench`. It measures a running server as its clients see it."""
