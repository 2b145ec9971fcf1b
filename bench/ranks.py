"""Times the global-batch loss on two single-threaded gloo ranks, beside one process and the usual gather."""

import argparse
import functools
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import Tensor

from .baselines.dense import compute_ni_cw_by_gram
from .comparison import NI_CW
from .report import Row, create_option_parser, report_rows
from .timing import Loss, create_training_step

RANK_COUNT = 2
MAX_EAGER_ROW_COUNT = 4096  # Every rank holds several N x N matrices.


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        rows = x.new_empty(RANK_COUNT * len(x), x.shape[1])
        dist.all_gather(list(rows.chunk(RANK_COUNT)), x)
        return rows

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        total = grad_output.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.chunk(RANK_COUNT)[dist.get_rank()]


def add_gather(loss: Loss) -> Loss:
    """Returns `loss` of all ranks' rows: a differentiable gather, then the whole loss on every rank."""
    return lambda x: loss(Gather.apply(x))


def measure_shape(rank: int, row_count: int, dim: int, quick: bool) -> Row:
    x = torch.randn(row_count, dim)
    shard = x.chunk(RANK_COUNT)[rank]
    calls = {
        "one_rank_ms": create_training_step(NI_CW.loss, x) if rank == 0 else lambda: None,
        "two_ranks_ms": create_training_step(functools.partial(NI_CW.loss, group="world"), shard),
        "gather_ni_cw_ms": create_training_step(add_gather(NI_CW.loss), shard),
    }
    if row_count <= MAX_EAGER_ROW_COUNT:
        calls["gather_eager_ms"] = create_training_step(add_gather(compute_ni_cw_by_gram), shard)
    min_ms = dict.fromkeys(calls, float("inf"))
    # The ranks must agree on the number of calls, so it cannot depend on the clock.
    for _ in range(2 if quick else 200 if row_count <= 1024 else 5):
        for name, call in calls.items():
            dist.barrier()
            start = time.perf_counter()
            call()
            min_ms[name] = min(min_ms[name], 1e3 * (time.perf_counter() - start))
    min_ms.setdefault("gather_eager_ms", None)
    return {"n": row_count, "d": dim, **min_ms, "speedup": min_ms["one_rank_ms"] / min_ms["two_ranks_ms"]}


def run_rank(rank: int, store_path: Path, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store_path.as_uri(), world_size=RANK_COUNT, rank=rank)
    shapes = (
        [(50, 8)]
        if options.quick
        else [(64, 64), (256, 64), (1024, 64), (4096, 64), (16384, 64), (8192, 256)]
    )
    rows = [measure_shape(rank, *shape, options.quick) for shape in shapes]
    if rank == 0:
        report_rows(rows, options.out / "ranks.csv")
    dist.destroy_process_group()


if __name__ == "__main__":
    options = create_option_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(run_rank, (Path(directory, "store"), options), RANK_COUNT)
