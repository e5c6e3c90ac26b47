"""Another implementation of ATen's ops, for calls that ran on the CPU.

There the kernel in a wider dtype is a poor reference: one that is wrong in every dtype agrees with itself.
Common ops are computed by NumPy. Others go through torch's decompositions, whose parts NumPy computes.
"""

from . import layers, pointwise, products
from .decomposed import compute
from .table import NoOpinion, formula_of

__all__ = ["NoOpinion", "compute", "formula_of", "layers", "pointwise", "products"]
