"""ATen operators, expressed in the tensor graph. Importing a module here registers its operators."""

from . import (
    activations,
    indexing,
    losses,
    matmul,
    norms,
    pointwise,
    quantized,
    reductions,
    scans,
    scatters,
    shapes,
    upsampling,
)

__all__ = [
    "activations",
    "indexing",
    "losses",
    "matmul",
    "norms",
    "pointwise",
    "quantized",
    "reductions",
    "scans",
    "scatters",
    "shapes",
    "upsampling",
]
