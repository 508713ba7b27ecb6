"""The messages and stubs of `tpuserve.v1`, which scripts/generate-stubs makes from proto/."""
