"""Sends a request to the workers, and sends it again if one of them fails. It deals in tokens and knows no text.

dispatcher (a request) -> retry_loop (a prompt, by retry_policy) -> attempt (one worker's part).
Tokens come back by plain calls, with no task between: worker_stream (a worker's) -> attempt -> the receiver.
"""
