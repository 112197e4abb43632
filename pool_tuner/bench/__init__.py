"""The load generator, for any OpenAI-compatible server."""
