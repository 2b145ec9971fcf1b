"""Location, scale, range and precision of a table's columns. NaN is a missing cell throughout."""

from typing import NamedTuple

import torch
from torch import Tensor

SUBSAMPLE_ROW_COUNT = 1024
OUTLIER_FACTOR = 10
MIN_DEVIATION_COUNT = 5  # Fewer cells off the median do not define a typical deviation.
MAX_ISOLATED_FRACTION = 0.001  # More cells beyond a gap are a mode of the distribution.
MAX_DECIMALS = 12
UNROUNDED = -1


class ColumnValues(NamedTuple):
    """A table with the range of each column, so that the range is computed once."""

    values: Tensor
    low: Tensor
    high: Tensor


def subsample_rows(x: Tensor, max_row_count: int) -> Tensor:
    """At most `max_row_count` rows, chosen at random because files are often sorted."""
    return x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:max_row_count]]


def compute_range(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's minimum and maximum; 0 for a column with no value."""
    low, high = values.amin(0), values.amax(0)
    for index in low.isnan().nonzero()[:, 0]:
        present = values[:, index][~values[:, index].isnan()]
        low[index], high[index] = present.aminmax() if len(present) else (0, 0)
    return low, high


def compute_mean_and_std(column_values: ColumnValues) -> tuple[Tensor, Tensor]:
    """Each column's mean and standard deviation; exactly the value and 0 for a constant column."""
    values, low, high = column_values
    width = high - low
    if not width.isfinite().all():
        index = int(width.isinf().nonzero()[0])
        raise ValueError(f"the range of column {index + 1} overflows {values.dtype}: rescale its values")
    # Columns are mapped to [0, 1] first, because values near 1e200 or 1e-200 cannot be squared.
    scaled = (values - low).div_(torch.where(width > 0, width, 1))
    mean, count = scaled.mean(0), torch.full_like(low, len(scaled))
    if mean.isnan().any():
        mean, count = scaled.nanmean(0).nan_to_num(), count - scaled.isnan().sum(0)
    std = (scaled.sub_(mean).square_().nansum(0) / (count - 1).clamp(min=1)).sqrt()
    return low + width * mean, width * std


def mask_outliers(values: Tensor, excluded_columns: list[int]) -> tuple[ColumnValues, ColumnValues]:
    """The values with NaN for every outlier, and with NaN for the isolated outliers only.

    An outlier deviates from the median by over `OUTLIER_FACTOR` times the 95th percentile of the nonzero
    deviations. It is isolated if a gap of that factor separates it from the smaller deviations, which holds
    for a sentinel such as -999999 and not for a heavy tail. A column has at most one isolated outlier, or
    `MAX_ISOLATED_FRACTION` of its rows if that is more.
    """
    subsample = subsample_rows(values, SUBSAMPLE_ROW_COUNT).T.contiguous()
    median = subsample.nanmedian(1).values
    deviations = (subsample - median[:, None]).abs_()
    deviations[deviations == 0] = torch.nan
    count = (~deviations.isnan()).sum(1)
    largest = deviations.nan_to_num_(0).topk(subsample.shape[1] // 20 + 2, dim=1).values
    typical = largest.gather(1, count[:, None] // 20 + 1)[:, 0]
    limit = torch.where(count >= MIN_DEVIATION_COUNT, OUTLIER_FACTOR * typical, torch.inf)
    limit[excluded_columns] = torch.inf
    table = ColumnValues(values, *compute_range(values))
    indices = (torch.maximum(table.high - median, median - table.low) > limit).nonzero()[:, 0]
    if not len(indices):
        return table, table
    inliers, connected = (ColumnValues(*map(torch.clone, table)) for _ in range(2))
    max_isolated_count = max(1, int(MAX_ISOLATED_FRACTION * len(values)))
    for index in indices:
        deviation = (values[:, index] - median[index]).abs()
        inliers.values[deviation > limit[index], index] = torch.nan
        tail = deviation[deviation >= typical[index]].sort().values[-max_isolated_count - 1 :]
        beyond_gaps = tail[1:][tail[1:] > OUTLIER_FACTOR * tail[:-1]]
        if len(beyond_gaps):
            connected.values[deviation >= beyond_gaps[0], index] = torch.nan
    for masked in (inliers, connected):
        masked.low[indices], masked.high[indices] = compute_range(masked.values[:, indices])
    return inliers, connected


def round_to_decimals(values: Tensor, decimals: Tensor | int) -> Tensor:
    factor = 10.0 ** torch.as_tensor(decimals, dtype=torch.float64)
    return ((values.double() * factor).round_() / factor).to(values.dtype)


def count_decimals(values: Tensor) -> Tensor:
    """The fewest decimals that hold each column, or `UNROUNDED`."""
    decimals = torch.full((values.shape[1],), UNROUNDED)
    # float32 has about 7 digits, so at more decimals any value would count as rounded.
    max_decimals = MAX_DECIMALS if values.dtype == torch.float64 else 6
    tolerance = 2 * torch.finfo(values.dtype).eps
    for count in range(max_decimals + 1):
        indices = (decimals == UNROUNDED).nonzero()[:, 0]
        for rows in (values[:16], values):  # The first rows exclude most candidates at little cost.
            cells = rows[:, indices]
            differs = (round_to_decimals(cells, count) - cells).abs() > tolerance * cells.abs()
            indices = indices[~differs.any(0)]
        decimals[indices] = count
    return decimals
