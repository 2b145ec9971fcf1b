"""The strongest baseline: the value and a manual gradient in plain torch, over cache-sized tiles.

Only the upper triangle of tiles is computed, in place. With two extra columns, one matrix product gives the
kernel's argument, and the next gives the row sums along with the gradient. There is no cancellation check, so
the result is inaccurate on shifted or clustered data.
"""

import torch
from torch import Tensor

from ..timing import Loss, create_training_step, measure_interleaved
from .dense import apply_input_scale, wrap_in_autograd
from .formulas import Formula

MAX_TUNING_ROW_COUNT = 3072


def _multiply_with_onednn(a: Tensor, b: Tensor) -> Tensor:
    """Returns a @ b.T. On AMD processors this is up to twice as fast as torch's default BLAS."""
    return torch.ops.mkldnn._linear_pointwise.default(a, b, None, "none", [], "")


class TiledReduction:
    """Computes the value and gradients of `formula` for inputs of the shapes of `inputs`."""

    def __init__(self, formula: Formula, inputs: list[Tensor], block_size: int, use_onednn: bool) -> None:
        self.formula, self.kernel, self.use_onednn = formula, formula.kernel, use_onednn
        self.x_row_count, row_count = len(inputs[0]), sum(map(len, inputs))
        self.blocks = [
            slice(row_offset, min(row_offset + block_size, stop))
            for start, stop in ((0, self.x_row_count), (self.x_row_count, row_count))
            for row_offset in range(start, stop, block_size)
        ]
        self.pair_factor = -4 * self.kernel.derivative_factor * formula.pair_scale
        self.origin_factor = 2 * self.kernel.derivative_factor * formula.origin * formula.origin_scale
        self.offset, self.half_offset, self.constant = inputs[0].new_tensor(
            [self.kernel.offset, self.kernel.offset / 2, formula.constant]
        )
        self.ones = inputs[0].new_ones(row_count, 1)

    def _compute_norms(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's squared norm, and its term in the kernel's argument."""
        squared_norms = (rows * rows).sum(1, keepdim=True)
        return squared_norms, torch.add(self.half_offset, squared_norms, alpha=self.formula.pair_scale)

    def _compute_origin_term(self, squared_norms: Tensor) -> tuple[Tensor, Tensor]:
        t = torch.add(self.offset, squared_norms, alpha=self.formula.origin_scale)
        return self.kernel.sum_and_differentiate(t)

    def reduce_single_tile(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Uses the fewest torch operations, whose overhead dominates on a small input."""
        squared_norms, row_terms = self._compute_norms(x)
        t = (row_terms + row_terms.T).addmm_(x, x.T, alpha=-2 * self.formula.pair_scale)
        total, derivatives = self.kernel.sum_and_differentiate(t)
        origin_total, row_factors = self._compute_origin_term(squared_norms)
        value = torch.add(self.constant, total, alpha=self.formula.xx)
        value.add_(origin_total, alpha=self.formula.origin)
        factor = self.pair_factor * self.formula.xx
        row_factors.addmm_(derivatives, self.ones, beta=self.origin_factor, alpha=-factor)
        return value, (row_factors * x).addmm_(derivatives, x, alpha=factor)

    def reduce_tiles(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        rows = inputs[0] if len(inputs) == 1 else torch.cat(inputs)
        squared_norms, row_terms = self._compute_norms(rows)
        operand_a = torch.cat([rows, self.ones, row_terms], 1)
        operand_b = torch.cat([rows * (-2 * self.formula.pair_scale), row_terms, self.ones], 1)
        a_blocks, b_blocks = ([operand[block] for block in self.blocks] for operand in (operand_a, operand_b))
        # Transposed, so that neither gradient product needs a copy of the tile.
        transposed_blocks = [block[:, :-1].T.contiguous() for block in a_blocks]
        accumulators = [torch.zeros_like(block) for block in transposed_blocks]
        coefficients = self.formula.xx, self.formula.xy / 2, self.formula.yy
        is_y = [block.start >= self.x_row_count for block in self.blocks]
        value = self.constant.clone()
        for i, a in enumerate(a_blocks):
            for j, b in enumerate(b_blocks[i:], i):
                coefficient = coefficients[is_y[i] + is_y[j]]
                t = _multiply_with_onednn(a, b) if self.use_onednn else a @ b.T
                total, derivatives = self.kernel.sum_and_differentiate(t)
                value.add_(total, alpha=coefficient if i == j else 2 * coefficient)
                factor = self.pair_factor * coefficient
                for target, source, tile in [(i, j, derivatives), (j, i, derivatives.T)][
                    : 1 if i == j else 2
                ]:
                    if self.use_onednn:
                        product = _multiply_with_onednn(transposed_blocks[source], tile)
                        accumulators[target].add_(product, alpha=factor)
                    else:
                        accumulators[target].addmm_(transposed_blocks[source], tile.T, alpha=factor)
        sums = torch.cat([accumulator.T for accumulator in accumulators])
        row_factors = -sums[:, -1:]
        if len(inputs) == 1:
            origin_total, origin_derivatives = self._compute_origin_term(squared_norms)
            value.add_(origin_total, alpha=self.formula.origin)
            row_factors.add_(origin_derivatives, alpha=self.origin_factor)
        return value, *torch.addcmul(sums[:, :-1], row_factors, rows).split([len(x) for x in inputs])


def create_tiled_loss(
    formula: Formula, inputs: list[Tensor], block_size: int, use_onednn: bool = False
) -> Loss:
    reduction = TiledReduction(formula, inputs, block_size, use_onednn)
    is_single_tile = len(reduction.blocks) == 1 and not use_onednn
    function = reduction.reduce_single_tile if is_single_tile else reduction.reduce_tiles
    return wrap_in_autograd(apply_input_scale(formula, function))


def create_tuned_tiled_loss(formula: Formula, inputs: list[Tensor], use_onednn: bool = False) -> Loss:
    """Returns `create_tiled_loss` with the block size that is fastest on the first rows of `inputs`."""
    x = inputs[0]
    block_size, *larger_sizes = (256, 512, 1024) if x.is_cpu else (2048, 4096)
    if larger_sizes := [size for size in larger_sizes if size < 2 * max(map(len, inputs))]:
        head_rows = [rows[: MAX_TUNING_ROW_COUNT if x.is_cpu else 4096] for rows in inputs]
        trials = {
            size: create_training_step(create_tiled_loss(formula, head_rows, size, use_onednn), *head_rows)
            for size in (block_size, *larger_sizes)
        }
        seconds = measure_interleaved(trials, 0.05, x.device.type)
        block_size = min(seconds, key=seconds.__getitem__)
    return create_tiled_loss(formula, inputs, block_size, use_onednn)
