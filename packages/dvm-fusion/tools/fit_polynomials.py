"""Print the polynomials of `exp` and `erf` for floats in vmath.h, and that of 2^x in heads.cpp."""

import math

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


def minimax(x: Array, y: Array, weight: Array, degree: int) -> str:
    """Lawson's iteration: least squares, reweighted towards the points that are furthest off."""
    basis = np.vander(x, degree + 1, increasing=True)
    emphasis = np.ones_like(x)
    for _ in range(300):
        scale = weight * np.sqrt(emphasis)
        coefficients = np.linalg.lstsq(basis * scale[:, None], y * scale, rcond=None)[0]
        error = np.abs(basis @ coefficients - y) * weight
        emphasis *= error / (emphasis @ error)
    return ", ".join(f"{c:.9e}f" for c in coefficients) + f"  // error {error.max():.1e}"


if __name__ == "__main__":
    r = np.linspace(-0.3466, 0.3466, 4000)
    print("(exp(r) - 1) / r in r:", minimax(r, np.expm1(r) / r, abs(r) / np.exp(r), 4))
    f = np.linspace(-0.5, 0.5, 4000)
    print("(2^f - 1) / f in f:", minimax(f, (2**f - 1) / f, abs(f) / 2**f, 4))
    near = np.linspace(1e-4, 1, 4000)
    ratio = np.vectorize(math.erf)(near) / near
    print("erf(x) / x - 1 in x^2:", minimax(near**2, ratio - 1, 1 / ratio, 6))
    far = np.linspace(1, 4, 4000)
    rest = np.vectorize(math.erfc)(far)
    print("log2(erfc(x)) in x - 1:", minimax(far - 1, np.log2(rest), rest + 1e-5, 6))
