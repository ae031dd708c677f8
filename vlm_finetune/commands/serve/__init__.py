"""Implements the `serve` command, which offers a saved run through OpenAI's chat API.

A request passes through `app.py` (routes and access), `completions.py` (its life cycle), `chat_request.py` (parsing),
`preparation.py` (tokens and pixels) and `model_thread.py` (generation). `replies.py` writes the response.
"""
