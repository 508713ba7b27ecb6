"""One entry an operation: its XLA reference, and the choice among its kernels."""
