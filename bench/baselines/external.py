"""Other projects' implementations: cw-torch, geomloss, and LeJEPA's sliced estimator of SIGReg."""

import importlib.util
from typing import Any

import torch
from torch import Tensor

from ..timing import Loss
from .dense import compute_kernel_argument
from .formulas import Formula, compute_default_gamma, compute_input_scale
from .kernels import Distance

KNOT_COUNT = 17
MAX_KNOT = 3


def create_cw_torch_loss(x: Tensor) -> Loss | None:
    """Returns None unless cw-torch is installed. It computes the sum of `ni_cw` with other constants."""
    if importlib.util.find_spec("cw_torch") is None:
        return None
    from cw_torch.metric import cw_normality

    gamma = torch.tensor(compute_default_gamma(len(x)), device=x.device)
    return lambda x: cw_normality(x, gamma)


def create_geomloss_loss(formula: Formula, kernel: str | None = None, bandwidth: float | None = None) -> Loss:
    """Returns twice geomloss's loss, with its dense backend. `kernel` and `bandwidth` are those of `mmd`.

    geomloss has no IMQ kernel and takes one bandwidth, so those cases pass it a kernel function.
    """
    from geomloss import SamplesLoss

    def compute_kernel_matrix(a: Tensor, b: Tensor, **_: Any) -> Tensor:
        """geomloss passes batches of one input."""
        return formula.kernel.evaluate(compute_kernel_argument(formula, a[0], b[0])).unsqueeze(0)

    if isinstance(formula.kernel, Distance):
        loss = SamplesLoss("energy", backend="tensorized")
    elif bandwidth is not None and kernel != "imq":
        loss = SamplesLoss(kernel, blur=bandwidth, backend="tensorized")
    else:
        loss = SamplesLoss("gaussian", kernel=compute_kernel_matrix, backend="tensorized")

    def compute_loss(x: Tensor, y: Tensor) -> Tensor:
        if formula.rescales_inputs:
            scale = compute_input_scale(x, y)
            x, y = scale * x, scale * y
        return 2 * loss(x, y)

    return compute_loss


def compute_epps_pulley(projections: Tensor, knots: Tensor, knot_weights: Tensor) -> Tensor:
    """Returns the mean over the columns of `projections` of their Epps–Pulley statistic, by quadrature."""
    angles = projections.unsqueeze(-1) * knots
    errors = (angles.cos().mean(0) - torch.exp(-knots.square() / 2)).square() + angles.sin().mean(0).square()
    return len(projections) * (errors @ knot_weights).mean()


def create_sliced_sigreg(slice_count: int, use_compile: bool = False) -> Loss:
    """Returns LeJEPA's estimator, which draws `slice_count` new directions at each call."""
    knots = torch.linspace(0, MAX_KNOT, KNOT_COUNT)
    # The trapezoid rule over [-MAX_KNOT, MAX_KNOT], for an even integrand.
    knot_weights = 2 * knots[1] * torch.exp(-knots.square() / 2)
    knot_weights[[0, -1]] /= 2
    reduce_projections = torch.compile(compute_epps_pulley) if use_compile else compute_epps_pulley

    def compute_loss(x: Tensor) -> Tensor:
        directions = torch.randn(x.shape[1], slice_count)
        return reduce_projections(x @ directions.div_(directions.norm(dim=0)), knots, knot_weights)

    return compute_loss
