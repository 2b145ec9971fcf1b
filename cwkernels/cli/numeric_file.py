"""A file as the input of a hypothesis test."""

from typing import NamedTuple

from torch import Tensor

from ..inference.dependence import DependentColumnsError
from ..train import Reading
from ..train.data import read_samples
from ..train.data.readers.selection import MAX_LISTED_COUNT, Header, select_columns

_MAX_NAMED_COLUMN_COUNT = 8


class NumericFile(NamedTuple):
    path: str
    values: Tensor  # [N, D], finite
    header: Header
    indices: list[int]  # of the columns of `values` in `header`

    def describe_column(self, position: int) -> str:
        return self.header.describe_column(self.indices[position])

    def get_column_names(self) -> list[str] | None:
        return [self.header.names[index] for index in self.indices] if self.header.names else None

    def describe_dependence(self, error: DependentColumnsError) -> str:
        """Returns the error with the file's own column numbers, and the flag that leaves columns out."""
        columns = ", ".join(map(self.describe_column, error.columns[:_MAX_NAMED_COLUMN_COUNT]))
        if len(error.columns) > _MAX_NAMED_COLUMN_COUNT:
            columns += f" and {len(error.columns) - _MAX_NAMED_COLUMN_COUNT:,} more"
        cause = (
            f"{self.path}: {columns} {'are' if len(error.columns) > 1 else 'is'} "
            f"{'constant' if error.is_constant else 'linearly dependent'}, up to rounding"
        )
        if len(error.redundant) == len(self.indices):
            return f"{cause}, so there is nothing to test"
        redundant = [self.indices[position] for position in error.redundant[: 10 * MAX_LISTED_COUNT]]
        return f"{cause}: add {self.header.format_column_option('ignore', redundant)}"


def read_numeric_file(path: str, read_options: Reading) -> NumericFile:
    samples = read_samples(path, read_options, numeric_only=True)
    x = samples.values
    if x.ndim != 2:
        raise ValueError(f"{path} holds images of shape {list(x.shape)}: the test takes a table [N, D]")
    if samples.source_columns:
        return NumericFile(path, x, *samples.source_columns)
    header = Header(x.shape[1], None)
    indices = select_columns(header, read_options, None, numeric_only=True).indices
    return NumericFile(path, x[:, indices] if read_options.ignore else x, header, indices)
