"""Comparing a graph that torch.compile has compiled with the same graph run eagerly."""
