"""Float32 primitives that DVM lacks, made of those that it has."""

from collections.abc import Callable, Sequence

from ..._ir.tensor import Node, apply, where

# erf(x) / x - 1 in x^2, and log2(erfc(x)) in x - 1, from tools/fit_polynomials.py.
_ERF_NEAR = (
    *(1.283791657e-01, -3.761262582e-01, 1.128358513e-01, -2.685381125e-02),
    *(5.188326228e-03, -8.010179465e-04, 7.853810130e-05),
)
_ERF_FAR = (
    *(-2.668416726e00, -3.807222510e00, -1.216387213e00, -5.976299220e-02),
    *(1.406533233e-02, -2.472234250e-03, 2.225114270e-04),
)
# tanh(x) / x in x^2: Taylor's series, good to float32 below _TANH_SERIES_END.
_TANH = (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925, 21844 / 6081075, -929569 / 638512875)
_TANH_SERIES_END = 0.55
_LN2 = 0.6931471805599453


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    result = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        result = (result + coefficient) * x
    return result + coefficients[0]


def _tanh(x: Node) -> Node:
    # 1 - 2 / (e^2x + 1) alone would cancel near zero.
    far = 1 - 2 / (apply("exp", abs(x) * 2) + 1)
    return where(abs(x) < _TANH_SERIES_END, x * _polynomial(x * x, _TANH), where(x < 0, -far, far))


def _erf(x: Node) -> Node:
    size = abs(x)
    far = 1 - apply("exp", _polynomial(where(size > 4, 4, size) - 1, _ERF_FAR) * _LN2)
    return where(size < 1, x + x * _polynomial(x * x, _ERF_NEAR), where(x < 0, -far, far))


COMPOSED: dict[str, Callable[..., Node]] = {
    "neg": lambda x: x * -1,
    "fma": lambda a, b, c: a * b + c,
    "sigmoid": lambda x: 1 / (apply("exp", -x) + 1),
    "tanh": _tanh,
    "erf": _erf,
}
