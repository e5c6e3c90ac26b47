"""Cutting fusible groups out of an FX graph, and running what is left."""
