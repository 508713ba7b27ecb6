"""Lets an operator observe a running server, through Prometheus metrics and profiler traces."""
