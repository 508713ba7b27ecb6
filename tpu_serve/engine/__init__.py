"""Turns prompts into outputs: checks requests, steps the scheduler and the runner, and detokenizes."""
