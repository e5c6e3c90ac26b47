"""The `@kernel` decorator: tensor graphs written by hand, in the dialect of torch_npu."""
