"""Which LoRA adapters a cluster serves, and which a worker holds. Their weights are in model_engine/lora."""
