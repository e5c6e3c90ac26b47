"""Corrections to torch's tracing, wherever the graph that it makes would not give eager's answer."""
