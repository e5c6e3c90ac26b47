"""Saving an exported program as one file, and loading that without Dynamo."""
