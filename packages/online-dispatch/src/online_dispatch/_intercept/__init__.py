"""First: catch each call of a running program, choose those to check, and copy their evidence."""
