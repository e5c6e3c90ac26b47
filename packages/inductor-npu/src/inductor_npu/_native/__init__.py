"""The native tier: generating, compiling, caching, loading and tuning one library for each kernel."""
