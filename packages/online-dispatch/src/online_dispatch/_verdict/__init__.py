"""Judging one call. "fail" means that the kernel is wrong; "warn", that the dtype is too small."""
