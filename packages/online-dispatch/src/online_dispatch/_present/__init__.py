"""Last: summaries, the HTML page, `diff` and `replay`."""
