"""The arrays that kernels take, and how they lie in memory."""
