"""Sends a request to the workers, and sends it again if one of them fails. It deals in tokens and knows no text.

dispatcher -> token_stream (a request) -> retry_loop (a prompt, by retry_policy) -> attempt (one call to one worker).
Tokens come back through output_stream (a worker's) and output_queue (an attempt's).
"""
