"""Model, kernels, KV tensors, sampler and step loop."""
