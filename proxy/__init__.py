"""The OpenAI API, text in and out, routing, and a request's journey."""
