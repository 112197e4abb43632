"""Each library's `quantization_config`: what Baton accepts of it, and which linear method it gives each module."""
