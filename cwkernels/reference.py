"""The statistics in plain torch: the specification that the kernels are tested against.

Written to be read, not to be fast: memory grows as N² D, arguments are not checked, and everything is
computed in the input's dtype, so pass float64 for a trustworthy answer. Shapes are [..., N, D].
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Number = float | Tensor


def _compute_squared_distances(x: Tensor, y: Tensor) -> Tensor:
    """Returns [..., N, M]."""
    return (x.unsqueeze(-2) - y.unsqueeze(-3)).square().sum(-1)


class _Sample:
    """Rows, and weights that add up to 1. Per-sample numbers have the shape [..., 1, 1]."""

    def __init__(self, rows: Tensor, weights: Tensor | None) -> None:
        weights = torch.ones_like(rows[..., :1]) if weights is None else weights.to(rows.dtype).unsqueeze(-1)
        self.rows = torch.where(weights == 0, 0, rows)
        self.weights = weights / weights.sum(-2, keepdim=True)
        self.count = 1 / self.weights.square().sum(-2, keepdim=True)


def _average_pairs(kernel: Callable[[Tensor], Tensor], a: _Sample, b: _Sample) -> Tensor:
    pairs = kernel(_compute_squared_distances(a.rows, b.rows))
    return (a.weights * pairs * b.weights.mT).sum((-2, -1), keepdim=True)


def _compare_samples(
    kernel: Callable[[Tensor], Tensor], x: _Sample, y: _Sample, unbiased: bool = False
) -> Tensor:
    def average_within(a: _Sample) -> Tensor:
        mean = _average_pairs(kernel, a, a)
        return (mean - kernel(torch.zeros_like(mean)) / a.count) / (1 - 1 / a.count) if unbiased else mean

    return (average_within(x) + average_within(y) - 2 * _average_pairs(kernel, x, y))[..., 0, 0]


def hypergeometric(s: Tensor, dim: int) -> Tensor:
    """1F1(1/2; D/2; -s): the mean of exp(-s v²) for one coordinate v of a random unit vector."""
    if dim == 1:
        return torch.exp(-s)

    def integrate(s: Tensor) -> Tensor:
        # The trapezoid rule in v = tanh(width * sinh(step)), which is exact to rounding.
        steps = torch.arange(105, dtype=s.dtype, device=s.device) / 16
        width = (s.detach() + dim / 2).rsqrt().unsqueeze(-1)
        w = width * steps.sinh()
        mass = width * steps.cosh() * torch.exp((1 - dim) * torch.log1p(2 * (w / 2).sinh().square()))
        return torch.trapezoid(mass * torch.exp(-s.unsqueeze(-1) * w.tanh().square()))

    return integrate(s) / integrate(s.new_zeros(()))


def _compute_cramer_wold(
    x: _Sample, y: _Sample | None, gamma: Number | None, profile: str, dim_offset: float, is_index: bool
) -> Tensor:
    dim = x.rows.shape[-1]
    if gamma is None:
        gamma = (4 / (3 * (x.count if y is None else torch.minimum(x.count, y.count)))) ** 0.4
    kernel = {
        "exact": lambda r2, variance: variance**-0.5 * hypergeometric(r2 / (2 * variance), dim),
        "asymptotic": lambda r2, variance: (variance + r2 / (dim + dim_offset)).rsqrt(),
    }[profile]
    if y is not None:
        return _compare_samples(lambda r2: kernel(r2, 2 * gamma), x, y)
    tau = 1.0 if is_index else 1 + gamma
    origin = (x.weights * kernel(x.rows.square().sum(-1, keepdim=True), gamma + tau)).sum(-2, keepdim=True)
    return (_average_pairs(lambda r2: kernel(r2, 2 * gamma), x, x) + (2 * tau) ** -0.5 - 2 * origin)[
        ..., 0, 0
    ]


def ni_cw(
    x: Tensor, *, gamma: Number | None = None, profile: str | None = None, weights: Tensor | None = None
) -> Tensor:
    profile = profile or ("exact" if x.shape[-1] < 20 else "asymptotic")
    return _compute_cramer_wold(_Sample(x, weights), None, gamma, profile, 0, is_index=True)


def cw_distance(
    x: Tensor,
    y: Tensor | None = None,
    *,
    gamma: Number | None = None,
    profile: str = "exact",
    weights: Tensor | None = None,
    y_weights: Tensor | None = None,
) -> Tensor:
    second = None if y is None else _Sample(y, y_weights)
    index = _compute_cramer_wold(_Sample(x, weights), second, gamma, profile, -1.5, is_index=False)
    return index / math.sqrt(2 * math.pi)


def sigreg(x: Tensor, *, weights: Tensor | None = None) -> Tensor:
    return 2 * math.pi * _Sample(x, weights).count[..., 0, 0] * cw_distance(x, gamma=0.5, weights=weights)


def _compute_distance(r2: Tensor) -> Tensor:
    """Returns the square root, with a gradient of 0 where two rows coincide."""
    return torch.where(r2 == 0, 0, torch.where(r2 == 0, 1, r2).sqrt())


def _choose_bandwidths(x: _Sample, y: _Sample) -> list[Tensor]:
    """The mean squared distance is over distinct rows, and each sample counts as its effective size."""
    sums = (a.count * b.count * _average_pairs(lambda r2: r2, a, b) for a in (x, y) for b in (x, y))
    count = x.count + y.count
    mean = (sum(sums) / (count * (count - 1))).detach()
    return [(factor * torch.where(mean == 0, 1, mean)).sqrt() for factor in (1 / 8, 1 / 4, 1 / 2, 1, 2)]


def mmd(
    x: Tensor,
    y: Tensor,
    *,
    kernel: str = "gaussian",
    bandwidth: Number | Sequence[float] | None = None,
    unbiased: bool = False,
    weights: Tensor | None = None,
    y_weights: Tensor | None = None,
) -> Tensor:
    samples = _Sample(x, weights), _Sample(y, y_weights)
    function = {
        "gaussian": lambda r2, s: torch.exp(-r2 / (2 * s**2)),
        "laplacian": lambda r2, s: torch.exp(-_compute_distance(r2) / s),
        "imq": lambda r2, s: s**2 / (s**2 + r2),
    }[kernel]
    bandwidths: Sequence[Number]
    if bandwidth is None:
        bandwidths = _choose_bandwidths(*samples)
    else:
        bandwidths = bandwidth if isinstance(bandwidth, Sequence) else [bandwidth]
    return _compare_samples(
        lambda r2: torch.stack([function(r2, s) for s in bandwidths]).sum(0), *samples, unbiased
    )


def energy_distance(
    x: Tensor,
    y: Tensor,
    *,
    unbiased: bool = False,
    weights: Tensor | None = None,
    y_weights: Tensor | None = None,
) -> Tensor:
    return _compare_samples(
        lambda r2: -_compute_distance(r2), _Sample(x, weights), _Sample(y, y_weights), unbiased
    )


def _whiten_rows(x: Tensor) -> Tensor:
    centered = x - x.mean(-2, keepdim=True)
    factor = torch.linalg.cholesky(centered.mT @ centered / x.shape[-2])
    return torch.linalg.solve_triangular(factor, centered.mT, upper=False).mT


def bhep(x: Tensor, *, beta: float = 0.5, whiten: bool = False) -> Tensor:
    x = _whiten_rows(x) if whiten else x
    dim, b = x.shape[-1], beta**2
    pairs = torch.exp(-b / 2 * _compute_squared_distances(x, x)).mean((-2, -1))
    origin = torch.exp(-b / (2 + 2 * b) * x.square().sum(-1)).mean(-1)
    return pairs - 2 * (1 + b) ** (-dim / 2) * origin + (1 + 2 * b) ** (-dim / 2)


def bowman_foster(x: Tensor, *, whiten: bool = False) -> Tensor:
    n, dim = x.shape[-2:]
    bandwidth = (4 / (n * (dim + 2))) ** (1 / (dim + 4))
    return bhep(x, beta=1 / (math.sqrt(2) * bandwidth), whiten=whiten)


def mardia(x: Tensor, *, whiten: bool = False) -> tuple[Tensor, Tensor]:
    """Skewness and kurtosis."""
    x = _whiten_rows(x) if whiten else x
    return (x @ x.mT).pow(3).mean((-2, -1)), x.square().sum(-1).square().mean(-1)
