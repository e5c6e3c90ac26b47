"""The CPU target: tensor graph -> loop kernels -> bytecode."""
