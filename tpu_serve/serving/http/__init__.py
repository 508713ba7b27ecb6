"""Serves the OpenAI API, with vLLM's additions.

A request passes through server.py, guard.py, app.py and requests.py, and replies.py writes its reply.
"""
