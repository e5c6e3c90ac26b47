"""Building a saved model into a library for programs without Python."""
