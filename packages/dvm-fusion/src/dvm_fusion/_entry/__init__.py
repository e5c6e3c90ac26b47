"""The ways in: torch.compile, `explain`, `@kernel`, and the patch for stock Inductor."""
