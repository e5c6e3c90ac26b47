"""ATen graph -> plan: what fuses, in which order it runs, and where its values live."""
