"""Showing the figures: as text, live, as a page, or as one timeline."""
