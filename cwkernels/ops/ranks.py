"""Statistics of all ranks' rows together."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function, forward_ad

from .._precision import concatenate_rows, disable_autocast, get_accumulation_dtype, get_result_dtype
from ..backends import get_plan
from ..formulas.arguments import Arguments, check_number, check_sizes
from ..formulas.reduction import Coefficients, Reduction, make_reduction
from .autograd import evaluate_locally

if TYPE_CHECKING:
    Group = dist.ProcessGroup | Literal["world"]


class _Header(NamedTuple):
    """What a rank sends to the others before any rows."""

    is_invalid: int = 1
    x_row_count: int = 0
    y_row_count: int = 0
    needs_grad: int = 0
    settings_hash: int = 0


class _Ranks(NamedTuple):
    group: dist.ProcessGroup
    headers: list[_Header]

    def get_local_rows(self, is_y: bool) -> slice:
        """Returns the position of this rank's rows in the gathered x or y."""
        counts = [header.y_row_count if is_y else header.x_row_count for header in self.headers]
        rank = dist.get_rank(self.group)
        return slice(sum(counts[:rank]), sum(counts[: rank + 1]))

    def sum_grad_outputs(self, grad_output: Tensor) -> Tensor:
        """Adds up the ranks' gradients of a result that each holds a copy of.

        That is the chain rule, and also supplies the factor that DDP's averaging removes.
        """
        if torch.is_grad_enabled():
            raise NotImplementedError("second derivatives (create_graph=True) are not available with group=")
        if not all(header.needs_grad for header in self.headers):  # some rank never calls backward
            return grad_output * len(self.headers)
        grad_output = grad_output.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad_output, group=self.group)
        return grad_output


def _all_gather(tensor: Tensor, group: dist.ProcessGroup) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, tensor, group=group)
    return parts


def get_device_types(group: dist.ProcessGroup) -> list[str]:
    """Returns those that the group has a backend for. `get_backend` gives only what the user wrote."""
    return sorted(pair.partition(":")[0] for pair in dist.get_backend_config(group).split(","))


def choose_header_device(x: object, device_types: list[str]) -> torch.device:
    """Returns a device of one type on every rank. On the CPU, reading a header does not wait for a GPU."""
    device_type = "cpu" if "cpu" in device_types else device_types[0]
    return x.device if isinstance(x, Tensor) and x.device.type == device_type else torch.device(device_type)


def _describe_settings(arguments: Arguments) -> dict[str, object]:
    """Returns what must be the same on every rank."""
    x = arguments.x
    return {
        "number of columns D": x.shape[-1],
        "batch size": x.shape[0] if x.ndim == 3 else None,
        "dtype": x.dtype,
        "type of device": x.device.type,
        "presence of y": arguments.y is not None,
        "presence of weights": arguments.x_weights is not None,
        "presence of y_weights": arguments.y_weights is not None,
        "gamma, beta or bandwidth": arguments.options.bandwidth,
        **arguments.options._asdict(),
    }


def _validate_locally(arguments: Arguments, device_types: list[str]) -> Arguments:
    """Returns the arguments with the bandwidth as a float, which the ranks can compare."""
    check_sizes(arguments, min_row_count=0)
    x, _, bandwidth_tensor, *_, options = arguments
    if x.device.type not in device_types:
        raise ValueError(f"x is on {x.device}, but the group has backends only for {device_types}; move x")
    if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in arguments[:-1]):
        raise ValueError("an argument has a tangent, but forward mode is not available with group=")
    if bandwidth_tensor is not None:
        options = options._replace(bandwidth=check_number(bandwidth_tensor.item(), "gamma or bandwidth"))
    return arguments._replace(bandwidth_tensor=None, options=options)


def _validate_on_all_ranks(
    group: dist.ProcessGroup, x: object, make_arguments: Callable[[], Arguments]
) -> tuple[Arguments, _Ranks]:
    """Calls `make_arguments`, and raises on every rank if it raises on one, so that no rank hangs."""
    device_types = get_device_types(group)
    device = choose_header_device(x, device_types)

    def exchange_headers(header: _Header) -> list[_Header]:
        parts = _all_gather(torch.tensor(header, dtype=torch.int64, device=device), group)
        return [_Header(*fields) for fields in torch.stack(parts).tolist()]

    try:
        arguments = _validate_locally(make_arguments(), device_types)
    except (TypeError, ValueError):
        exchange_headers(_Header())
        raise
    settings = _describe_settings(arguments)
    needs_grad = torch.is_grad_enabled() and any(z is not None and z.requires_grad for z in arguments[:2])
    settings_hash = int.from_bytes(hashlib.blake2b(repr(settings).encode(), digest_size=7).digest())
    headers = exchange_headers(
        _Header(0, arguments.x.shape[-2], arguments.y_row_count, needs_grad, settings_hash)
    )

    if invalid := [rank for rank, header in enumerate(headers) if header.is_invalid]:
        raise ValueError(
            f"argument validation failed on rank {invalid[0]} of group; see the exception on that rank"
        )
    if any(header.settings_hash != settings_hash for header in headers):
        by_rank: list[Any] = [None] * len(headers)
        dist.all_gather_object(by_rank, settings, group)
        name = next(name for name in settings if any(other[name] != by_rank[0][name] for other in by_rank))
        raise ValueError(
            f"every rank must pass the same {name}, got {[other[name] for other in by_rank]} by rank"
        )
    has_x, has_y = any(h.x_row_count for h in headers), any(h.y_row_count for h in headers)
    if not has_x or (arguments.y is not None and not has_y):
        raise ValueError("x or y is empty on every rank; pass at least one row")
    return arguments, _Ranks(group, headers)


def _gather_rows(x: Tensor, y: Tensor | None, ranks: _Ranks) -> tuple[Tensor, Tensor | None]:
    """Returns all ranks' rows of x and of y, in one collective."""
    counts = [(header.x_row_count, header.y_row_count) for header in ranks.headers]
    rows = concatenate_rows(x, y)
    padded = torch.nn.functional.pad(rows, (0, 0, 0, max(map(sum, counts)) - rows.shape[-2])).contiguous()
    parts = list(zip(_all_gather(padded, ranks.group), counts, strict=True))
    with disable_autocast(x):
        all_x = torch.cat([part.narrow(-2, 0, n) for part, (n, _) in parts], -2)
        return all_x, None if y is None else torch.cat([part.narrow(-2, n, m) for part, (n, m) in parts], -2)


def _make_weight_column(rows: Tensor, weights: Tensor | None) -> Tensor:
    weights = rows.new_ones(rows.shape[:-1]) if weights is None else weights
    return weights.to(get_accumulation_dtype(rows.device)).unsqueeze(-1)


def _gather_arguments(arguments: Arguments, ranks: _Ranks) -> Arguments:
    x, y, _, x_weights, y_weights, _ = arguments
    if x_weights is not None or y_weights is not None:
        x_column = _make_weight_column(x, x_weights)
        y_column = None if y is None else _make_weight_column(y, y_weights)
        x_weights, y_weights = (
            w if w is None else w.squeeze(-1) for w in _gather_rows(x_column, y_column, ranks)
        )
    return Arguments(*_gather_rows(x, y, ranks), None, x_weights, y_weights, arguments.options)


def _reduce_local_rows(
    whole: Reduction, gathered: Arguments, is_y: bool, local: slice, needs_grad: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the part of the value, and the gradient, of this rank's rows of x or of y."""
    inputs: list[tuple[Any, Any]] = [(gathered.x, whole.x_weights), (gathered.y, whole.y_weights)]
    (rows, weights), (cross_rows, cross_weights) = inputs[is_y], inputs[not is_y]
    local_rows = rows[..., local, :]
    if local.start == local.stop:
        return rows.new_zeros(rows.shape[:-2], dtype=torch.float64), local_rows if needs_grad else None
    remote_rows = concatenate_rows(rows[..., : local.start, :], rows[..., local.stop :, :])
    local_weights = remote_weights = None
    if weights is not None:
        local_weights = weights[..., local]
        remote_weights = torch.cat([weights[..., : local.start], weights[..., local.stop :]], -1)

    def run_reduction(columns: Tensor | None, **fields: Any) -> Any:
        reduction = whole._replace(is_nonnegative=False, x_weights=local_weights, **fields)
        plan = get_plan(reduction, local_rows, columns, has_float64_value=True)
        return plan.run(reduction, local_rows, columns, needs_grad, False)[:2]

    xx = whole.coefficients.yy if is_y else whole.coefficients.xx
    coefficients = whole.coefficients._replace(constant=0.0, xx=xx)
    value, grad = run_reduction(None, pairing="one_sample", coefficients=coefficients, y_weights=None)
    for columns, column_weights, xy in (
        (remote_rows, remote_weights, 2 * xx),
        (cross_rows, cross_weights, whole.coefficients.xy),
    ):
        if columns is not None and columns.shape[-2]:
            coefficients = Coefficients(pair_scale=whole.coefficients.pair_scale, xy=xy)
            cross_value, cross_grad = run_reduction(
                columns, pairing="cross_only", coefficients=coefficients, y_weights=column_weights
            )
            # Such a pair is visited from both ends, so each end adds half of its value.
            value.add_(cross_value, alpha=0.5)
            if needs_grad:
                grad += cross_grad
    return value, grad


class _ShardedStatistic(Function):
    """Each rank visits only the pairs that have one of its own rows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor | None, arguments: Arguments, ranks: _Ranks) -> Tensor:
        gathered = _gather_arguments(arguments, ranks)
        whole = make_reduction(gathered, x.dtype is torch.float64)

        def reduce_input(is_y: bool) -> tuple[Tensor, Tensor | None]:
            # needs_input_grad ignores no_grad, and the header does not.
            needs_grad = ctx.needs_input_grad[is_y] and ranks.headers[dist.get_rank(ranks.group)].needs_grad
            return _reduce_local_rows(whole, gathered, is_y, ranks.get_local_rows(is_y), bool(needs_grad))

        total, grad_x = reduce_input(is_y=False)
        y_value, grad_y = (0, None) if y is None else reduce_input(is_y=True)
        total += y_value
        dist.all_reduce(total, group=ranks.group)
        ctx.save_for_backward(grad_x, grad_y)
        ctx.ranks = ranks
        total += whole.coefficients.constant
        return (total.clamp(min=0) if whole.is_nonnegative else total).to(get_result_dtype(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_output = ctx.ranks.sum_grad_outputs(grad_output)[..., None, None]
        return *(None if grad is None else grad * grad_output for grad in ctx.saved_tensors), None, None


class _GatheredRows(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: _Ranks) -> Tensor:
        ctx.ranks = ranks
        return _gather_rows(x, None, ranks)[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.sum_grad_outputs(grad_output)[..., ctx.ranks.get_local_rows(False), :], None


def _resolve_group(group: Group) -> dist.ProcessGroup | None:
    """Returns the process group, or None for "world" in a process that runs alone."""
    if not isinstance(group, str) and dist.is_available() and isinstance(group, dist.ProcessGroup):
        return group
    if group != "world":
        raise TypeError(f'group must be "world" or a process group that holds this rank, got {group!r}')
    if dist.is_available() and dist.is_initialized():
        return dist.group.WORLD
    if int(os.environ.get("WORLD_SIZE") or 1) > 1:
        raise ValueError(
            'group is "world" and WORLD_SIZE is over 1, but init_process_group has not been called'
        )
    return None


def _apply_collective(
    group: dist.ProcessGroup, x: Tensor, make_arguments: Callable[[], Arguments], is_sharded: bool
) -> Tensor:
    if torch.compiler.is_compiling():
        # The other ranks' sizes are known only at run time.
        return torch.compiler.disable(_apply_collective)(group, x, make_arguments, is_sharded)
    arguments, ranks = _validate_on_all_ranks(group, x, make_arguments)
    if is_sharded:
        return _ShardedStatistic.apply(arguments.x, arguments.y, arguments, ranks)
    return _GatheredRows.apply(x, ranks)


def evaluate_statistic(make_arguments: Callable[[], Arguments], x: Tensor, group: Group | None) -> Tensor:
    """Returns the statistic of the arguments, over all ranks of `group` if there is one."""
    if group is None or (process_group := _resolve_group(group)) is None:
        return evaluate_locally(make_arguments())
    return _apply_collective(process_group, x, make_arguments, True)


def gather_input(make_arguments: Callable[[], Arguments], x: Tensor, group: Group | None) -> Arguments:
    """Returns the arguments with all ranks' rows as x, for a computation that every rank repeats."""
    if group is None or (process_group := _resolve_group(group)) is None:
        return make_arguments()
    rows = _apply_collective(process_group, x, make_arguments, False)
    return make_arguments()._replace(x=rows)
