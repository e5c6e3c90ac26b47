"""`watch`: a few figures for each step and module, cheap enough for a whole run, and alarms from them."""
