"""Looking closer than ranges do: samples of the stack, and measurements that only some steps get."""
