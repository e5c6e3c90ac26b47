"""Fusion under stock Inductor. Only `patch` may be imported before it is wanted."""
