"""The kernel functions phi(t) of the baselines, where t = offset + scale * distance²."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from cwkernels.reference import hypergeometric


class Kernel(ABC):
    offset = 0.0
    derivative_factor = -0.5

    @abstractmethod
    def evaluate(self, t: Tensor) -> Tensor:
        """Returns phi(t), differentiably."""

    @abstractmethod
    def sum_and_differentiate(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the sum of phi(t), and phi'(t) / derivative_factor. May overwrite `t`."""

    def evaluate_distances(self, distances: Tensor, scale: float) -> Tensor:
        """Returns phi for the output of torch.cdist."""
        t = scale * distances.square()
        return self.evaluate(t + self.offset if self.offset else t)


class InverseSqrt(Kernel):
    offset = 1.0

    def evaluate(self, t: Tensor) -> Tensor:
        return t.rsqrt()

    def sum_and_differentiate(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return t.rsqrt_().sum(), t.pow_(3)


@functools.cache
def _fit_polynomials(dim: int, s_per_t: float, tolerance: float) -> tuple[list[float], list[float]]:
    """Returns the shortest P and Q of `Hypergeometric`, with `tolerance` for P and 10 times that for Q."""
    z = chebyshev.chebpts1(200)
    t = torch.tensor(2 / (z + 1), requires_grad=True)
    values = hypergeometric(s_per_t * (t - 1), dim)
    (derivatives,) = torch.autograd.grad(values.sum(), t)

    def fit_polynomial(target: Tensor, max_error: float) -> list[float]:
        expected = target.detach().numpy()
        series = chebyshev.chebfit(z, expected, 60)
        for length in range(2, len(series)):
            if np.abs(chebyshev.chebval(z, series[:length]) / expected - 1).max() <= max_error:
                return chebyshev.cheb2poly(series[:length])[::-1].tolist()
        raise ValueError(f"no polynomial reaches a relative error of {max_error} at dim={dim}")

    return fit_polynomial(values * t**0.5, tolerance), fit_polynomial(
        -2 * derivatives * t**1.5, 10 * tolerance
    )


class Hypergeometric(Kernel):
    """1F1(1/2; D/2; -s) = u P(z), with derivative -u³ Q(z) / 2, for u = t^(-1/2) and z = 2 u² - 1.

    The polynomials just meet the tolerance of cwkernels, so they are shorter than its own.
    """

    offset = 1.0

    def __init__(self, x: Tensor) -> None:
        dim = x.shape[1]
        self.s_per_t = (dim + 16) / 2  # s = s_per_t * (t - 1)
        self.polynomials = _fit_polynomials(dim, self.s_per_t, 1e-11 if x.dtype is torch.float64 else 1e-6)
        self.coefficient_tensors = [list(x.new_tensor(polynomial)) for polynomial in self.polynomials]
        self.minus_one = x.new_tensor(-1)

    def _evaluate_polynomial(self, index: int, z: Tensor) -> Tensor:
        leading, *coefficients = self.polynomials[index]
        if z.requires_grad or torch.compiler.is_compiling():
            result = leading
            for coefficient in coefficients:
                result = result * z + coefficient
            return result
        # In place, with one operation per coefficient.
        _, second, *tensors = self.coefficient_tensors[index]
        result = torch.add(second, z, alpha=leading)
        for tensor in tensors:
            torch.addcmul(tensor, result, z, out=result)
        return result

    def evaluate(self, t: Tensor) -> Tensor:
        return t.rsqrt() * self._evaluate_polynomial(0, 2 / t - 1)

    def sum_and_differentiate(self, t: Tensor) -> tuple[Tensor, Tensor]:
        u = t.rsqrt_()
        z = torch.addcmul(self.minus_one, u, u, value=2)
        return self._evaluate_polynomial(0, z).mul_(u).sum(), self._evaluate_polynomial(1, z).mul_(u.pow_(3))


class Exponentials(Kernel):
    """The sum of exp(rate * t) over `rates`, which ascend from 1. With a negative scale it is a Gaussian."""

    derivative_factor = 1.0

    def __init__(self, rates: Sequence[float] = (1.0,)) -> None:
        self.rates = tuple(rates)
        # A term whose rate is twice that of another is its square, which costs less than an exponential.
        self.half_rate_indices = [
            next((index for index, half in enumerate(rates) if math.isclose(2 * half, rate)), None)
            for rate in rates
        ]

    def _compute_terms(self, t: Tensor) -> Iterator[Tensor]:
        terms: list[Tensor] = []
        for rate, index in zip(self.rates, self.half_rate_indices, strict=True):
            terms.append((t if rate == 1 else rate * t).exp() if index is None else terms[index].square())
            yield terms[-1]

    def evaluate(self, t: Tensor) -> Tensor:
        return functools.reduce(torch.add, self._compute_terms(t))

    def sum_and_differentiate(self, t: Tensor) -> tuple[Tensor, Tensor]:
        derivatives, *terms = self._compute_terms(t) if len(self.rates) > 1 else [t.exp_()]
        total = derivatives.sum()
        for rate, term in zip(self.rates[1:], terms, strict=True):
            total += term.sum()
            derivatives.add_(term, alpha=rate)
        return total, derivatives


class InverseMultiquadrics(Kernel):
    """The sum of 1 / (1 + rate * (t - 1)) over `rates`, which ascend from 1."""

    offset = 1.0
    derivative_factor = -1.0

    def __init__(self, rates: Sequence[float]) -> None:
        self.rates = tuple(rates)

    def evaluate(self, t: Tensor) -> Tensor:
        return sum((1 / rate / (t + (1 / rate - 1)) for rate in self.rates[1:]), t.reciprocal())

    def sum_and_differentiate(self, t: Tensor) -> tuple[Tensor, Tensor]:
        terms = [(t + (1 / rate - 1)).reciprocal_() for rate in self.rates[1:]]
        total, derivatives = t.reciprocal_().sum(), t.square_()
        for rate, term in zip(self.rates[1:], terms, strict=True):
            total.add_(term.sum(), alpha=1 / rate)
            derivatives.addcmul_(term, term, value=1 / rate)
        return total, derivatives


def _get_min_square(t: Tensor) -> float:
    """A Gram product's rounding error, below which `t` is clamped so that 1 / sqrt(t) stays finite."""
    return 8 * torch.finfo(t.dtype).eps


class Distance(Kernel):
    """sqrt(t)."""

    derivative_factor = 0.5

    def evaluate(self, t: Tensor) -> Tensor:
        return t.clamp_min(_get_min_square(t)).sqrt()

    def evaluate_distances(self, distances: Tensor, scale: float) -> Tensor:
        return distances if scale == 1 else scale**0.5 * distances

    def sum_and_differentiate(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return t.clamp_min_(_get_min_square(t)).sqrt_().sum(), t.reciprocal_()


class Laplacians(Kernel):
    """The sum of exp(-rate * sqrt(t)) over `rates`, which ascend from 1."""

    def __init__(self, rates: Sequence[float]) -> None:
        self.exponentials = Exponentials(rates)

    def evaluate(self, t: Tensor) -> Tensor:
        return self.exponentials.evaluate(-t.clamp_min(_get_min_square(t)).sqrt())

    def evaluate_distances(self, distances: Tensor, scale: float) -> Tensor:
        return self.exponentials.evaluate(-(scale**0.5) * distances)

    def sum_and_differentiate(self, t: Tensor) -> tuple[Tensor, Tensor]:
        total, derivatives = self.exponentials.sum_and_differentiate(
            -t.clamp_min_(_get_min_square(t)).sqrt_()
        )
        return total, derivatives.div_(t)
