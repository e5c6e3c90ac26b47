"""The host target: loop kernel -> bytecode for the VM."""
