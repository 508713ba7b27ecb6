"""The gRPC services: our own, vLLM's, health and reflection."""
