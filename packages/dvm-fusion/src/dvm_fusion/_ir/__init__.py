"""The two intermediate forms: graphs of whole tensors, and loop kernels."""
