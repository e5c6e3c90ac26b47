"""Taking ranges and readings to the trace file and to other tools. This runs inside the job."""
