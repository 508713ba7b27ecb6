"""Runs steps on the devices: packs the batch, runs each stage's program, and samples."""
