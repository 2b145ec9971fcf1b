"""Polynomial fits of the exact Cramér–Wold profile, 1F1(1/2; D/2; -s)."""

import numpy as np
from numpy.polynomial import chebyshev

# The exact profile is a polynomial in 1 / (1 + r² / ((D + EXACT_SHIFT) H)). The shift keeps its degree low.
EXACT_SHIFT = 16

# Relative errors allowed in the fits of the value and of the derivative, by whether the input is float64.
# They are a twentieth of the tolerances or less.
_FIT_ERRORS = {False: (5e-8, 1e-6), True: (5e-14, 5e-13)}


def _compute_sphere_averages(dim: int, s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the means of exp(-s v²) and v² exp(-s v²), for one coordinate v of a random unit vector.

    They are 1F1(1/2; D/2; -s) and minus its derivative. With v = tanh(w) the density is sech(w)^(D-1), and
    with w proportional to sinh the integrand falls so fast that equal steps reach full precision.
    """
    s = np.append(s, 0.0)[:, None]
    steps = np.arange(-104, 105) / 16
    width = (s + dim / 2) ** -0.5
    w = width * np.sinh(steps)
    log_cosh = np.log1p(2 * np.sinh(w / 2) ** 2)
    v_squared = np.tanh(w) ** 2
    mass = width * np.cosh(steps) * np.exp(-s * v_squared - (dim - 1) * log_cosh)
    value, moment = mass.sum(1), (mass * v_squared).sum(1)
    return value[:-1] / value[-1], moment[:-1] / value[-1]


def fit_exact_profile(dim: int, is_float64: bool) -> tuple[tuple[float, float], ...]:
    """Returns the coefficients of P and Q, highest power first, of the shortest accurate Chebyshev fits."""
    node_count, distance_divisor = 96, (dim + EXACT_SHIFT) / 2
    half_angle = np.pi * (np.arange(node_count) + 0.5) / (2 * node_count)
    u = np.cos(half_angle)
    value, moment = _compute_sphere_averages(dim, distance_divisor * np.tan(half_angle) ** 2)
    targets = value / u, 2 * distance_divisor * moment / u**3
    # Reducing the angles as integers keeps the high-order cosines exact.
    cosines = np.cos(
        np.pi
        * (np.outer(np.arange(node_count), 2 * np.arange(node_count) + 1) % (4 * node_count))
        / (2 * node_count)
    )
    series = [cosines @ target * 2 / node_count for target in targets]
    for coefficients in series:
        coefficients[0] /= 2

    def is_accurate(coefficient_count: int) -> bool:
        return all(
            np.abs(coefficients[:coefficient_count] @ cosines[:coefficient_count] / target - 1).max() <= error
            for coefficients, target, error in zip(series, targets, _FIT_ERRORS[is_float64], strict=True)
        )

    coefficient_count = next(filter(is_accurate, range(2, node_count)))
    p, q = (
        np.pad(chebyshev.cheb2poly(coefficients[:coefficient_count]), (0, coefficient_count))[
            :coefficient_count
        ]
        for coefficients in series
    )
    return tuple(zip(p[::-1].tolist(), q[::-1].tolist(), strict=True))
