"""`fuse`: recording eager calls, and running them as plans."""
