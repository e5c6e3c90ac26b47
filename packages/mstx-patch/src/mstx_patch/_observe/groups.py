"""The kinds of call that a thread can be inside, as bits. Only the outermost of a kind counts."""

LOADING = 1 << 0
CHECKPOINTS = 1 << 1
COLLECTIVES = 1 << 2
FORWARDS = 1 << 3
BACKWARDS = 1 << 4
UPDATES = 1 << 5
CLOSURES = 1 << 6
EVALUATIONS = 1 << 7
GENERATIONS = 1 << 8
COMPILES = 1 << 9
