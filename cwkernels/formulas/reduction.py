"""Turns the arguments of a statistic into the pairwise reduction of csrc/problem.h."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .._precision import get_accumulation_dtype
from .arguments import BANDWIDTH_RANGE, Arguments, Options
from .radial_functions import RadialFunction
from .row_statistics import (
    RowWeights,
    Scalar,
    compute_mean_squared_distance,
    normalize_weights,
    read_scalar,
    require,
)
from .statistics import STATISTICS, Context


class Coefficients(NamedTuple):
    constant: Scalar = 0.0
    pair_scale: Scalar = 0.0
    xx: Scalar = 0.0
    yy: Scalar = 0.0
    xy: Scalar = 0.0
    origin_scale: Scalar = 0.0
    origin: Scalar = 0.0


class Reduction(NamedTuple):
    pairing: str  # "one_sample", "two_sample" or "cross_only"
    function: RadialFunction
    coefficients: Coefficients
    is_nonnegative: bool = False  # a negative value is rounding error, and becomes 0
    task: str = "value_and_grad"
    is_dynamic: bool = False  # the coefficients and weights depend on tensors' values, so plans omit them
    x_weights: Tensor | None = None
    y_weights: Tensor | None = None


def _combine_terms(
    options: Options, context: Context, x: RowWeights, y: RowWeights | None, can_read: bool, is_dynamic: bool
) -> Reduction:
    """Returns the reduction for the means over all pairs, with the diagonals in the constant."""
    statistic = STATISTICS[options.statistic]
    function, (amplitude, pair_scale), origin, target = statistic.make_formula(context)

    def compute_pair_coefficient(weights: RowWeights) -> Scalar:
        coefficient, count = amplitude / weights.total**2, weights.effective_count
        if not options.unbiased:
            return coefficient
        message = "unbiased=True needs at least 2 rows of nonzero weight in both x and y"
        return coefficient / (1 - 1 / require(count > 1, count, can_read, message))

    diagonal = 0.0 if options.unbiased else amplitude * function.diagonal
    xx, constant = compute_pair_coefficient(x), diagonal / x.effective_count
    if y is None:
        origin_coefficient = -2 * origin.amplitude / x.total
        coefficients = Coefficients(
            constant + target, pair_scale, xx, origin_scale=origin.scale, origin=origin_coefficient
        )
    else:
        yy, xy = compute_pair_coefficient(y), -2 * amplitude / (x.total * y.total)
        coefficients = Coefficients(constant + diagonal / y.effective_count, pair_scale, xx, yy, xy)
    pairing, y_values = ("one_sample", None) if y is None else ("two_sample", y.values)
    return Reduction(
        pairing, function, coefficients, not options.unbiased, statistic.task, is_dynamic, x.values, y_values
    )


@functools.lru_cache(maxsize=1024)
def make_static_reduction(
    options: Options, x_row_count: int, y_row_count: int, dim: int, is_float64: bool
) -> Reduction:
    """Returns a reduction that depends on shapes alone. A `y_row_count` of 0 means that there is no y."""
    row_count = min(x_row_count, y_row_count or x_row_count)
    context = Context(row_count, dim, is_float64, options.bandwidth, options.bandwidth_ratios, None)
    x, y = (RowWeights(None, count, count) for count in (x_row_count, y_row_count))
    return _combine_terms(options, context, x, y if y_row_count else None, can_read=True, is_dynamic=False)


def _read_bandwidth(bandwidth: Tensor, device: torch.device, can_read: bool) -> Scalar:
    """Returns a bandwidth that could not be checked earlier, with NaN where it is out of range."""
    bandwidth = bandwidth.to(get_accumulation_dtype(device))
    bandwidth = torch.where(bandwidth.clamp(*BANDWIDTH_RANGE) == bandwidth, bandwidth, torch.nan)
    return bandwidth.to(device) if bandwidth.ndim else read_scalar(bandwidth, can_read and bandwidth.is_cpu)


def _find_minimum(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(b, Tensor):
        a, b = b, a
    return a.clamp(max=b) if isinstance(a, Tensor) else min(a, b)


def _make_dynamic_reduction(arguments: Arguments, is_float64: bool, can_read: bool) -> Reduction:
    x, y, bandwidth_tensor, _, _, options = arguments
    bandwidth = options.bandwidth
    if bandwidth_tensor is not None:
        bandwidth = _read_bandwidth(bandwidth_tensor, x.device, can_read)
    can_read = can_read and x.is_cpu
    x_weights, y_weights = normalize_weights(arguments.x_weights, "weights", x, can_read), None
    row_count, mean_squared_distance = x_weights.effective_count, None
    if y is not None:
        y_weights = normalize_weights(arguments.y_weights, "y_weights", y, can_read)
        row_count = _find_minimum(row_count, y_weights.effective_count)
        if bandwidth is None and STATISTICS[options.statistic].follows_data_scale:
            mean_squared_distance = compute_mean_squared_distance(x, y, x_weights, y_weights, can_read)
    context = Context(
        row_count, x.shape[-1], is_float64, bandwidth, options.bandwidth_ratios, mean_squared_distance
    )
    return _combine_terms(options, context, x_weights, y_weights, can_read, is_dynamic=True)


def make_reduction(arguments: Arguments, is_float64: bool, can_read: bool = True) -> Reduction:
    """Returns the reduction, with fits accurate enough for float64 if `is_float64`.

    Invalid values in CPU tensors raise, unless `can_read` is False. Elsewhere they give NaN coefficients.
    """
    x, y, bandwidth_tensor, x_weights, y_weights, options = arguments
    if bandwidth_tensor is None and x_weights is None:
        shape = x.shape
        if y is None:
            return make_static_reduction(options, shape[-2], 0, shape[-1], is_float64)
        if y_weights is None and not (
            options.bandwidth is None and STATISTICS[options.statistic].follows_data_scale
        ):
            return make_static_reduction(options, shape[-2], y.shape[-2], shape[-1], is_float64)
    return _make_dynamic_reduction(arguments, is_float64, can_read)
