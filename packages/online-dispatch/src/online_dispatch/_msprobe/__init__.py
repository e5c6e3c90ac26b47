"""What msprobe's users know: `PtdbgDispatch`, its files, and the parse shell."""
