"""Splits rows into blocks, which keeps the temporaries of plain torch linear in N."""

from torch import Tensor


def split_range(start: int, stop: int, step: int) -> list[slice]:
    return [slice(offset, min(offset + step, stop)) for offset in range(start, stop, step)]


def choose_block_size(like: Tensor, elements_per_row: int) -> int:
    """Returns a row count whose temporaries stay in a CPU's cache, or are large enough to fill a GPU."""
    element_count = 1 << (18 if like.is_cpu else 23)
    return max(1, element_count // max(1, elements_per_row * like.shape[:-2].numel()))


def take_rows(x: Tensor, rows: slice) -> Tensor:
    """Returns x[..., rows, :], in a form that `torch.autograd.functional` can vectorize."""
    return x.narrow(-2, rows.start, rows.stop - rows.start)
