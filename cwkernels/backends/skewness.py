"""Mardia's skewness, mean (x_i . x_j)³, in plain torch and linear memory."""

import functools

import torch
from torch import Tensor

from .._precision import disable_autocast, get_accumulation_dtype
from .blocks import choose_block_size, split_range, take_rows


def sum_cubes_from_moments(x: Tensor, needs_grad: bool) -> tuple[Tensor, Tensor]:
    """Returns the sum of cubes and, for each row, sum_j (x_i . x_j)² x_j, through sum_j x_j ⊗ x_j ⊗ x_j."""
    dim = x.shape[-1]
    first, second = torch.triu_indices(dim, dim, device=x.device)
    blocks = x.split(max(choose_block_size(x, len(first)), dim), -2)

    @functools.lru_cache(maxsize=1)
    def multiply_columns(index: int) -> Tensor:
        columns = blocks[index].mT.contiguous()
        return columns.index_select(-2, first).mul_(columns.index_select(-2, second))

    moments = functools.reduce(
        Tensor.add_, (multiply_columns(index) @ block for index, block in enumerate(blocks))
    )
    # A product of two different columns also stands for its transpose.
    symmetric_moments = torch.where((first == second)[:, None], moments, 2 * moments)
    unscaled_grad = x.new_empty(x.shape if needs_grad else 0)
    if needs_grad:
        for index, target in reversed(list(enumerate(unscaled_grad.split(blocks[0].shape[-2], -2)))):
            target.copy_(multiply_columns(index).mT @ symmetric_moments)
    return (symmetric_moments * moments).sum((-2, -1)), unscaled_grad


def _split_rows(x: Tensor) -> list[slice]:
    row_count, dim = x.shape[-2:]
    # Fewer rows would read x too often, and this many take no more memory than x does.
    return split_range(0, row_count, max(choose_block_size(x, row_count), min(dim, 128)))


def sum_cubes_from_pairs(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the same from the upper triangle of pairs."""
    unscaled_grad = x.new_zeros(x.shape)
    for rows in _split_rows(x):
        block, columns = x[..., rows, :], x[..., rows.start :, :]
        squares = (block @ columns.mT).square_()
        unscaled_grad[..., rows, :] += squares @ columns
        unscaled_grad[..., rows.stop :, :] += squares[..., block.shape[-2] :].mT @ block
    return (unscaled_grad * x).sum((-2, -1)), unscaled_grad


class BlockedSkewness:
    """Has the interface of BlockedPairwise."""

    def __init__(self, x: Tensor) -> None:
        self.blocks = _split_rows(x)

    def prepare_rows(self, x: Tensor) -> Tensor:
        return x.to(get_accumulation_dtype(x.device)).contiguous()

    def compute_value_and_grad(self, x: Tensor, needs_grad: bool) -> tuple[Tensor, Tensor]:
        """Pairs cost N² D, and moments N D³."""
        x, (row_count, dim) = self.prepare_rows(x), x.shape[-2:]
        with disable_autocast(x):
            total, grad = (
                sum_cubes_from_moments(x, needs_grad) if dim**2 < row_count else sum_cubes_from_pairs(x)
            )
        return total / row_count**2, grad.mul_(6 / row_count**2)

    def multiply_hessian_rows(self, x: Tensor, tangent: Tensor, rows: slice) -> Tensor:
        with disable_autocast(x):
            dots = take_rows(x, rows) @ x.mT
            dot_tangents = take_rows(tangent, rows) @ x.mT + take_rows(x, rows) @ tangent.mT
            return 6 / x.shape[-2] ** 2 * ((2 * dots * dot_tangents) @ x + dots.square() @ tangent)
