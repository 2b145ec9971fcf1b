"""The quadratic forms a' K a of a permutation test, for all its assignments in one pass over K."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._precision import disable_autocast, get_accumulation_dtype
from ..formulas.radial_functions import RadialFunction
from . import native
from .blocks import split_range

# kAssignmentBits of csrc/cpu/inference_interface.h.
_BLOCK_SIZE = 32
# About a tenth of a second between progress reports, which is also how long Ctrl-C waits.
_OPERATIONS_PER_CALL = 1 << 33
_TILE_SIZE = 2048


def _sum_natively(
    rows: Tensor, assignments: Tensor, function: RadialFunction, progress: Callable[[float], object]
) -> Tensor:
    (row_count, dim), assignment_count = rows.shape, len(assignments)
    padding = -row_count % _BLOCK_SIZE
    blocks = torch.nn.functional.pad(rows.float(), (0, 0, 0, padding)).view(-1, _BLOCK_SIZE, dim)
    bits = np.pad(assignments.numpy(), ((0, 0), (0, padding)))
    words = torch.from_numpy(np.packbits(bits, axis=1, bitorder="little").view(np.int32).T.copy())
    blocks, mean_bit = blocks.mT.contiguous(), int(assignments[0].sum()) / row_count
    operations_per_block = _BLOCK_SIZE * row_count * (4 * dim + assignment_count)
    step = max(2 * torch.get_num_threads(), _OPERATIONS_PER_CALL // operations_per_block)
    sums = torch.empty(len(blocks), assignment_count, dtype=torch.float64, device="cpu")
    for chunk in split_range(0, len(blocks), step):
        native.sum_quadratic_forms(function, blocks, words, row_count, mean_bit, chunk.start, sums[chunk])
        progress((chunk.stop / len(blocks)) ** 2)
    return sums.sum(0)


def _sum_in_tiles(
    rows: Tensor, assignments: Tensor, function: RadialFunction, progress: Callable[[float], object]
) -> Tensor:
    """Multiplies each tile on or below the diagonal by the assignments, in plain torch."""
    rows, assignments = rows.to(get_accumulation_dtype(rows.device)), assignments.to(rows.device)
    mean_bit, sums = assignments[0].to(rows.dtype).mean(), rows.new_zeros(len(assignments))
    tiles = split_range(0, len(rows), _TILE_SIZE)
    with disable_autocast(rows):
        for index, tile_rows in enumerate(tiles):
            products = rows.new_zeros(tile_rows.stop - tile_rows.start, len(assignments))
            for tile_columns in tiles[: index + 1]:
                distances = torch.cdist(rows[tile_rows], rows[tile_columns])
                matrix = function.evaluate(function.offset + distances.square_(), 0)
                matrix = matrix.tril_(-1) if tile_columns == tile_rows else matrix
                products.addmm_(matrix, (assignments[:, tile_columns].to(rows.dtype) - mean_bit).mT)
            sums += 2 * (products.mT * (assignments[:, tile_rows].to(rows.dtype) - mean_bit)).sum(1)
            progress((tile_rows.stop / len(rows)) ** 2)
    return sums.cpu().double()


def sum_quadratic_forms(
    rows: Tensor, assignments: Tensor, function: RadialFunction, progress: Callable[[float], object]
) -> Tensor:
    """Returns the sum over i != j of a_i a_j phi(offset + |row_i - row_j|²), for each assignment.

    `assignments` is a boolean CPU tensor [P, N] with equal row sums, and a is one of its rows minus its mean.
    The result is float64 on the CPU.
    """
    return (_sum_natively if rows.is_cpu else _sum_in_tiles)(rows, assignments, function, progress)
