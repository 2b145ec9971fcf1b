"""What the autograd Functions share. Each takes the fields of Arguments, followed by its own arguments."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..formulas.arguments import Arguments, make_constant_error

FIELD_COUNT = len(Arguments._fields)


def check_constants(is_differentiated: Sequence[bool]) -> None:
    """Raises if a field of Arguments other than x and y is differentiated.

    A transform or a traced graph can hide that from the checks of the public functions.
    """
    if any(is_differentiated[2:FIELD_COUNT]):
        raise make_constant_error("gamma, bandwidth or weights")


def make_savable(tensor: Any) -> Any:
    """Autograd refuses to save tensors from `inference_mode`, where a fixed target may come from."""
    return tensor.clone() if tensor is not None and tensor.is_inference() else tensor


def save_arguments(ctx: Any, inputs: Sequence[Any], *tensors: Tensor) -> None:
    """Saves the Arguments at the start of `inputs`, and `tensors`, for both modes of differentiation."""
    check_constants(ctx.needs_input_grad)
    ctx.options = inputs[FIELD_COUNT - 1]
    saved = *map(make_savable, inputs[: FIELD_COUNT - 1]), *tensors
    ctx.save_for_backward(*saved)
    ctx.save_for_forward(*saved)


def load_arguments(ctx: Any, saved: Sequence[Any]) -> tuple[Arguments, Sequence[Any]]:
    """Returns the Arguments and the other tensors among the `saved` ones."""
    return Arguments._make((*saved[: FIELD_COUNT - 1], ctx.options)), saved[FIELD_COUNT - 1 :]


@contextlib.contextmanager
def enable_nested_jvp(ctx: Any) -> Iterator[tuple[Arguments, Sequence[Any]]]:
    """Yields the saved tensors for a `jvp` method whose result may itself get a tangent.

    torch turns forward mode off there, so that a jvp of a jvp would silently be zero. Leaving inference
    mode turns it back on, which is safe once the tensors have lost the tangent that is being computed.
    """
    is_grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
        # There is only ever one level, and a compiled graph enters it without telling forward_ad.
        primals = [t if t is None else forward_ad.unpack_dual(t, level=0).primal for t in ctx.saved_tensors]
        yield load_arguments(ctx, primals)


def flatten_vmap_dim(inputs: Sequence[Any], in_dims: Sequence[Any], size: int) -> tuple[Any, torch.Size]:
    """Merges vmap's dimension of `size` into the batch dimension of each tensor among `inputs`.

    Returns the inputs, and the batch shape before the merge.
    """

    def move_to_front(tensor: Tensor, dim: int | None) -> Tensor:
        return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    batch_shape = move_to_front(inputs[0], in_dims[0]).shape[:-2]

    def flatten(value: Any, dim: Any) -> Any:
        if not isinstance(value, Tensor) or (dim is None and value.ndim == 0):
            return value
        value = move_to_front(value, dim)
        if value.ndim < len(batch_shape):  # one bandwidth for a whole batch
            value = value[:, None].expand(batch_shape)
        return value.flatten(0, len(batch_shape) - 1)

    return [flatten(value, dim) for value, dim in zip(inputs, in_dims, strict=True)], batch_shape
