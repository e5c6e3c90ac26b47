"""Rewrites of the graph. Each is a function that takes a graph and returns another."""
