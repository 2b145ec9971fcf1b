"""The shape of one sample, and the conversion between the data's units and the networks'."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..devices import move_to_device, move_to_float64_device
from .column_statistics import compute_mean_and_std, mask_outliers
from .columns import Column
from .features import FeatureLayout, compress_tails, expand_tails
from .marginals import Marginals
from .pixels import NO_WHITE_LEVEL, scale_pixels
from .samples import Samples, check_size

# With this value a wrong category costs a squared error similar to that of a wrong standardized flag.
INDICATOR_VALUE = 2.0


@dataclass(frozen=True)
class Normalizer:
    shape: tuple[int, ...]
    columns: tuple[str, ...] | None = None
    # A table's means and standard deviations. Images, and tables that must stay in [0, 1], have neither.
    mean: Tensor | None = None
    std: Tensor | None = None
    white_level: int = NO_WHITE_LEVEL  # for images: the integer pixel value that maps to 1
    schema: tuple[Column, ...] | None = None  # None for arrays and for runs of format 1
    marginals: Marginals | None = None  # None for images and for runs of format 1
    layout: FeatureLayout = field(init=False)

    def __post_init__(self) -> None:
        missing_rates = self.marginals.missing_rates if self.marginals else torch.zeros(self.shape[0])
        indicator_value = 1 if self.is_unit_range else INDICATOR_VALUE
        object.__setattr__(self, "layout", FeatureLayout(self.schema, missing_rates, indicator_value))

    @classmethod
    def from_training_rows(cls, train: Tensor, samples: Samples, unit_range: bool) -> "Normalizer":
        """The statistics come from `train` alone, and the names and types from the whole of `samples`."""
        shape, columns, schema = tuple(train.shape[1:]), samples.columns, samples.schema
        if train.ndim > 2:
            return cls(shape, columns, white_level=samples.white_level or NO_WHITE_LEVEL)
        missing_rates = torch.zeros(shape)
        if train.sum().isnan():
            missing_rates = train.isnan().sum(0) / len(train)
        categorical_columns = [index for index, column in enumerate(schema or ()) if column.categories]
        inliers, connected = mask_outliers(train, excluded_columns=categorical_columns)
        marginals = Marginals.from_values(connected, missing_rates, bool(categorical_columns))
        mean, std = (None, None) if unit_range else compute_mean_and_std(inliers)
        return cls(shape, columns, mean, std, schema=schema, marginals=marginals)

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3

    @property
    def is_unit_range(self) -> bool:
        return self.mean is None

    @property
    def is_mixed(self) -> bool:
        """Whether this is a table with categories, missing cells, rounded numbers or point masses."""
        return self.marginals is not None and self.marginals.support is not None

    @property
    def network_shape(self) -> tuple[int, ...]:
        """The shape of a sample in the networks' units."""
        return self.shape if self.is_image else (self.layout.feature_count,)

    def normalize(self, x: Tensor) -> Tensor:
        """A table's float32 features, or images scaled by the white level. uint8 images stay uint8."""
        if tuple(x.shape[1:]) != self.shape:
            raise ValueError(f"the model takes samples of shape {list(self.shape)}, not {list(x.shape[1:])}")
        if self.is_image:
            return scale_pixels(x, self.white_level)
        device, x = x.device, move_to_float64_device(x)
        self.layout.check_categories(x)
        z = x
        if self.mean is not None and self.std is not None:
            # The networks never saw a constant column vary, so an infinite divisor maps any value to 0.
            divisor = torch.where(self.std > 0, self.std, torch.inf if self.marginals else 1)
            z = (x - self.mean.to(x.device)).div_(divisor.to(x.device))
        return self.layout.expand((compress_tails(z) if self.marginals else z).float(), x).to(device)

    def denormalize(self, y: Tensor, constrain: bool = True) -> Tensor:
        """The nearest samples in the data's units and precision. A constant column comes back exactly.

        Without `constrain`, numbers are neither rounded nor clamped to their column's range.
        """
        if self.is_image:
            return y.clamp(0, 1)
        features = y.cpu()  # where the statistics are
        x = self.layout.select_scalars(features)
        if self.mean is None or self.std is None:
            x = x.clamp(0, 1)
        else:
            x = (self.std * (expand_tails(x) if self.marginals else x)).add_(self.mean)
        for index, block in self.layout.one_hot_blocks.items():
            x[:, index] = features[:, block].argmax(1)
        if self.marginals and constrain:
            x = self.marginals.constrain(x)
        for index, position in self.layout.missing_indicators.items():
            x[:, index].masked_fill_(features[:, position] > self.layout.indicator_value / 2, torch.nan)
        if self.layout.one_hot_blocks:
            # `argmax` gives a category even for NaN.
            x = x.masked_fill(features.isnan().any(1, keepdim=True), torch.nan)
        return move_to_device(x, y.device)

    def match_marginals(self, y: Tensor, generator: torch.Generator) -> Tensor:
        """Rows whose columns follow the training rows' distributions, ranked as the features `y` are.

        `y` must be many independent draws from one model. The networks then supply the dependence between
        the columns, and need not produce point masses or exact rates, which a continuous map cannot.
        """
        assert self.marginals is not None
        x = self.marginals.low.new_full((len(y), *self.shape), torch.nan)
        for index, (scores, indicator) in enumerate(self.layout.split_by_column(y)):
            rows: Tensor | slice = slice(None)
            if indicator is not None:
                rows = ~self.marginals.select_missing(index, indicator, generator)
            x[rows, index] = self.marginals.assign_by_rank(index, scores[rows], generator)
        return self.marginals.constrain(x)

    @staticmethod
    def convert_to_float(x: Tensor) -> Tensor:
        return x.float().div_(255) if x.dtype == torch.uint8 else x.float()

    def check_sample_count(self, count: int) -> None:
        check_size(
            f"generating {count:,} samples", 4 * count * math.prod(self.network_shape), "request fewer"
        )
