"""From trace files to figures and verdicts. Nothing here imports torch."""
