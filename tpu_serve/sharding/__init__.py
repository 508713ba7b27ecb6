"""The mesh, and how weights are dealt out over it."""
