"""Serves gRPC: tpu-serve's service, vLLM's, health checks and reflection.

A request passes through server.py and rpc.py to inference.py or vllm_engine.py, which also write its reply.
"""
