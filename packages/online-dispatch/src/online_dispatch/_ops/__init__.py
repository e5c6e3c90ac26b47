"""What the other folders know about operators, their arguments and their tensors."""
