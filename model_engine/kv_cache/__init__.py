"""The KV tensors. Which request holds which block is kept in serving_core/kv."""
