"""Requests in, text out: the loop, the scheduler and the tokenizer."""
