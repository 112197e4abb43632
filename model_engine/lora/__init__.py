"""LoRA adapters: PEFT's files, the slots that hold their weights, and the rows of a batch that use each."""
