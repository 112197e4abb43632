"""Reads request traces: Azure's, BurstGPT's, Mooncake's, and plain CSV or JSON with the usual column names.

Start at `reader.read_trace`. That module imports pandas, so code that only holds a trace imports `trace` instead.
"""
