"""Speculative decoding with a draft model: when it drafts, how far, and the KV that it keeps."""
