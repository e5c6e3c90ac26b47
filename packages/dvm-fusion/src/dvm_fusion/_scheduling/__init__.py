"""Tensor graph -> loop kernels: which values get a loop, and which loops fuse."""
