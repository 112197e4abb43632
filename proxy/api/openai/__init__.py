"""OpenAI's completions and chat completions, and vLLM's /tokenize and /detokenize."""
