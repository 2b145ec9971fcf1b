"""Centers a sample and gives it unit covariance."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._compat import can_bypass_dispatcher, can_read_without_sync, is_autograd_enabled
from .._precision import disable_autocast, get_accumulation_dtype, get_result_dtype
from ..backends import native
from ..formulas.arguments import check_size

# Above this the kernel's matrices leave the cache, and LAPACK is faster.
_MAX_NATIVE_DIM = 256


def _get_tolerances(dtype: torch.dtype, accumulation_dtype: torch.dtype) -> tuple[float, float]:
    """Returns the squared rounding error of a pivot, per unit of its column's variance and squared mean."""
    stored_error = (4 * torch.finfo(dtype).eps) ** 2
    return torch.finfo(accumulation_dtype).eps ** 0.75 + stored_error, stored_error


_NATIVE_TOLERANCES = {
    dtype: _get_tolerances(dtype, torch.float64) for dtype in (torch.float32, torch.float64)
}


def _compute_whitening(x: Tensor) -> tuple[Tensor, Tensor]:
    """The whitened rows and the covariance's Cholesky factor, both in the widest dtype."""
    x_float64 = x.to(get_accumulation_dtype(x.device))
    mean = x_float64.mean(-2, keepdim=True)
    centered = x_float64 - mean
    with disable_autocast(x_float64):
        covariance = centered.mT @ centered / x.shape[-2]
        factor, failed = torch.linalg.cholesky_ex(covariance)
        whitened = torch.linalg.solve_triangular(factor.mT, centered, upper=True, left=False)

    # A column is redundant if what the columns before it leave unexplained is only rounding error, from the
    # factorization or from storing the data.
    variance, mean = covariance.diagonal(0, -2, -1), mean.squeeze(-2)
    variance_tolerance, mean_tolerance = _get_tolerances(get_result_dtype(x.dtype), x_float64.dtype)
    noise = torch.addcmul(variance_tolerance * variance, mean, mean, value=mean_tolerance)
    singular = (factor.diagonal(0, -2, -1).square() <= noise).any(-1).logical_or(failed)
    can_read = can_read_without_sync(x)
    if not can_read or singular.any():
        # Data that is not finite, or whose variance overflows, gives NaN as it does everywhere else.
        if can_read and (singular & variance.isfinite().all(-1)).any():
            raise ValueError(
                f"cannot whiten x of shape {list(x.shape)}: its covariance is singular; drop columns that "
                "are constant or combinations of others, or use whiten=False"
            )
        whitened = whitened * torch.where(singular, torch.nan, 1.0)[..., None, None]
    return whitened, factor


def _whiten_natively(x: Tensor) -> tuple[Tensor, Tensor] | None:
    """Returns the whitened rows and the inverse factor, or None for input that needs the torch path."""
    dim, dtype = x.shape[-1], get_result_dtype(x.dtype)
    if not x.is_cpu or dim > _MAX_NATIVE_DIM:
        return None
    rows = (x if x.dtype is dtype else x.to(dtype)).contiguous()
    whitened, inverse_factor = torch.empty_like(rows), rows.new_empty((*x.shape[:-2], dim, dim))
    is_regular = native.run_whitening(rows, whitened, inverse_factor, None, _NATIVE_TOLERANCES[dtype])
    return (whitened, inverse_factor) if is_regular else None


class _Direct(Function):
    """For plain tensors. Autograd would take twice the matrix products, and many more small steps."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        outputs = _whiten_natively(x)
        ctx.is_native = outputs is not None
        whitened, factor = outputs or _compute_whitening(x)
        ctx.save_for_backward(x, whitened, factor)
        return whitened if outputs else whitened.to(get_result_dtype(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        x, whitened, factor = ctx.saved_tensors
        is_differentiated = is_autograd_enabled()
        if ctx.is_native and not is_differentiated and can_bypass_dispatcher(grad_output):
            whitened = whitened.contiguous()
            grad_x = torch.empty_like(whitened)
            native.run_whitening(grad_output.contiguous(), whitened, factor.contiguous(), grad_x)
            return grad_x
        if ctx.is_native or is_differentiated:
            whitened, factor = _compute_whitening(x)
        grad_output = grad_output.to(whitened.dtype)
        with disable_autocast(whitened):
            # Whitening undoes any shift or linear map of the rows, so those parts of the gradient go.
            linear = (whitened.mT @ grad_output / x.shape[-2]).triu()
            projected = (
                grad_output - grad_output.mean(-2, keepdim=True) - whitened @ (linear + linear.triu(1).mT)
            )
            return torch.linalg.solve_triangular(factor, projected, upper=False, left=False)


def whiten_rows(x: Tensor) -> Tensor:
    """Uses the covariance over N. The result is right up to a rotation, which no statistic here can see."""
    n, dim = x.shape[-2:]
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_or_false

        # Too few rows, in a size that depends on data, give a singular covariance and so NaN.
        has_few_rows = guard_or_false(n <= dim)
    else:
        check_size(x)
        has_few_rows = n <= dim
    if has_few_rows:
        raise ValueError(
            f"whitening needs more rows than columns, got shape {list(x.shape)}; "
            "pass more rows, reduce the dimension, or use whiten=False"
        )
    if not torch.compiler.is_compiling() and can_bypass_dispatcher(x):
        if x.requires_grad:
            return _Direct.apply(x)
        if outputs := _whiten_natively(x):
            return outputs[0]
    return _compute_whitening(x)[0].to(get_result_dtype(x.dtype))
