"""The part that runs inside Inductor, and holds all of its private names."""
