"""The results of the hypothesis tests."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import Tensor


@dataclasses.dataclass(frozen=True)
class HypothesisResult:
    """Unpacks as `statistic, pvalue`. Those two are floats for one sample and [B] tensors for a batch."""

    statistic: float | Tensor
    pvalue: float | Tensor

    def __iter__(self) -> Iterator[float | Tensor]:
        return iter((self.statistic, self.pvalue))

    def __getitem__(self, index: int) -> float | Tensor:
        return tuple(self)[index]


@dataclasses.dataclass(frozen=True)
class NormalityResult(HypothesisResult):
    """Only the combined test sets the fields from `part` on. For a batch each is a list of B values."""

    null_mean: float  # of `statistic`
    hypothesis: str
    part: Any = None  # the name of the part with the strongest evidence
    part_pvalues: Any = dataclasses.field(default=None, hash=False)  # a dict, not corrected for their number
    column: Any = None  # the index or name of the worst axis, unless that is a principal axis
    # The worst axis as a unit vector [D], so that x @ direction is the least normal projection.
    direction: Any = dataclasses.field(default=None, compare=False, repr=False)
    row: Any = None  # the index of an outlier


@dataclasses.dataclass(frozen=True)
class TwoSampleResult(HypothesisResult):
    # The statistic of each permutation, [draws] or [B, draws].
    null_distribution: Tensor = dataclasses.field(compare=False, repr=False)
