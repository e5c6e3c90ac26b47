"""The passes that let contractions read quantized operands as they are stored."""
