"""The f-divergences of f-GAN (Nowozin, Cseke and Tomioka, 2016) as variational bounds."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

ElementwiseFunction = Callable[[Tensor], Tensor]

LN2 = math.log(2)
EXP_LIMIT = 20.0
# Past this, softplus(-v) equals exp(-v) to float64 accuracy, so its logarithm is linear in v.
SOFTPLUS_TAIL_START = 40.0


@dataclass(frozen=True)
class Divergence:
    """D_f(P || Q) = E_Q f(p/q), bounded below by E_P g(V) - E_Q f*(g(V)) for any critic V."""

    f: ElementwiseFunction
    activation: ElementwiseFunction  # g(v)
    conjugate: ElementwiseFunction  # f*(g(v)) as one expression: the composition of f* and g overflows
    threshold: float = 0.0  # f'(1)

    def bound(self, v_real: Tensor, v_fake: Tensor) -> Tensor:
        """F from raw critic outputs. The critic maximizes it and the generator minimizes it."""
        return (
            self.activation(_promote_to_float32(v_real)).mean()
            - self.conjugate(_promote_to_float32(v_fake)).mean()
        )

    def generator_loss(self, v_fake: Tensor, *, trick: bool = True) -> Tensor:
        """The generator's part of F or, with the trick, -mean g(V), which does not saturate."""
        return -(self.activation if trick else self.conjugate)(_promote_to_float32(v_fake)).mean()

    def calls_real(self, v: Tensor) -> Tensor:
        """Where the critic predicts a real sample: g(V) > f'(1)."""
        return self.activation(_promote_to_float32(v)) > self.threshold


def _promote_to_float32(v: Tensor) -> Tensor:
    return v.to(torch.promote_types(v.dtype, torch.float32))


def _compute_safe_exp(v: Tensor) -> Tensor:
    """exp, continued along its tangent past EXP_LIMIT. A clamp would have a zero gradient there."""
    clamped = v.clamp(max=EXP_LIMIT)
    return clamped.exp() * (1 + (v - clamped))


def _compute_softplus(v: Tensor) -> Tensor:
    return -logsigmoid(-v)


def _compute_log_tail(function: ElementwiseFunction, v: Tensor) -> Tensor:
    """ln function(softplus(-v)) without underflow, for a function that is linear near zero."""
    clamped = v.clamp(max=SOFTPLUS_TAIL_START)
    return function(_compute_softplus(-clamped)).log() - (v - clamped)


def _compute_jeffrey_conjugate(v: Tensor) -> Tensor:
    """1/w - ln w - 1, where w + ln w = 1 - v."""
    target = 1 - v
    # Newton's method on y = ln w. The start lies above the root of a convex function, so it cannot overshoot.
    y = torch.where(target > 1, target.log(), target).detach()
    for _ in range(7):
        w = y.exp()
        y = y - (w + y - target) / (w + 1)
    return _compute_safe_exp(-y) - y - 1


def _create_weighted_js(p: float) -> Divergence:
    if not 0 < p < 1:
        raise ValueError(f"weighted_js takes a parameter between 0 and 1, not {p}")
    return Divergence(
        lambda u: p * u.xlogy(u) - (1 - p + p * u).xlogy(1 - p + p * u),
        lambda v: logsigmoid(v) - p * math.log(p),
        lambda v: (1 - p) * (math.log(1 - p) - _compute_log_tail(lambda s: -torch.expm1(-s / p), v)),
    )


def _create_alpha(a: float) -> Divergence:
    if a in (0, 1) or not math.isfinite(a):
        raise ValueError(f"alpha takes a finite parameter other than 0 (reverse_kl) and 1 (kl), not {a}")
    power = a / (a - 1)

    def f(u: Tensor) -> Tensor:
        return (u**a - 1 - a * (u - 1)) / (a * (a - 1))

    if a < 1:
        return Divergence(
            f,
            lambda v: 1 / (1 - a) + logsigmoid(v),
            lambda v: (_compute_safe_exp(power * _compute_log_tail(lambda s: (1 - a) * s, v)) - 1) / a,
        )
    # Near a = 1 the power grows like an exponential, so it has the same limit.
    return Divergence(
        f,
        lambda v: v,
        lambda v: (_compute_safe_exp(power * (1 + (a - 1) * v).clamp(min=1e-30).log()) - 1) / a,
    )


_FIXED_DIVERGENCES = {
    "total_variation": Divergence(
        lambda u: (u - 1).abs() / 2, lambda v: v.tanh() / 2, lambda v: v.tanh() / 2
    ),
    "kl": Divergence(lambda u: u.xlogy(u), lambda v: v, lambda v: _compute_safe_exp(v - 1), 1.0),
    "reverse_kl": Divergence(lambda u: -u.log(), lambda v: -_compute_safe_exp(-v), lambda v: v - 1, -1.0),
    "pearson": Divergence(lambda u: (u - 1) ** 2, lambda v: v, lambda v: v * v / 4 + v),
    "neyman": Divergence(
        lambda u: (1 - u) ** 2 / u,
        lambda v: 1 - _compute_safe_exp(-v),
        lambda v: 2 - 2 * _compute_safe_exp(-v / 2),
    ),
    "hellinger": Divergence(
        lambda u: (u.sqrt() - 1) ** 2, lambda v: 1 - _compute_safe_exp(-v), lambda v: _compute_safe_exp(v) - 1
    ),
    "jeffrey": Divergence(lambda u: (u - 1) * u.log(), lambda v: v, _compute_jeffrey_conjugate),
    "js": Divergence(
        lambda u: u.xlogy(u) - (u + 1) * ((u + 1) / 2).log(),
        lambda v: LN2 + logsigmoid(v),
        lambda v: _compute_softplus(v) - LN2,
    ),
    "gan": Divergence(lambda u: u.xlogy(u) - (u + 1) * u.log1p(), logsigmoid, _compute_softplus, -LN2),
}
_PARAMETRIC_DIVERGENCES = {"weighted_js": _create_weighted_js, "alpha": _create_alpha}
DIVERGENCES = (*_FIXED_DIVERGENCES, *_PARAMETRIC_DIVERGENCES)


def divergence(name: str, parameter: float | None = None) -> Divergence:
    """The divergence of that name. `weighted_js` and `alpha` take a parameter, by default 0.5."""
    if name in _PARAMETRIC_DIVERGENCES:
        return _PARAMETRIC_DIVERGENCES[name](0.5 if parameter is None else parameter)
    if name not in _FIXED_DIVERGENCES:
        raise ValueError(f"unknown divergence {name!r}: choose from {', '.join(DIVERGENCES)}")
    if parameter is not None:
        raise ValueError(f"{name} takes no parameter: only {' and '.join(_PARAMETRIC_DIVERGENCES)} do")
    return _FIXED_DIVERGENCES[name]
