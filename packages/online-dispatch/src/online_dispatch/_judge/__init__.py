"""Second: rerun a call on the CPU, and compare."""
