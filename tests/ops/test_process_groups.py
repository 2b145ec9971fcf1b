"""`group=` with tensors on each device: NCCL with one rank per GPU, and gloo with two ranks on one device."""

import contextlib
import datetime
import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import cwkernels

from ..accuracy import LOSSES, compute_error_fractions, compute_reference

# statistic, rows of x, rows of y, D. On a GPU: the SIMT kernels, the fused kernel and the unfused kernels.
CASES = [("ni_cw", 50, 0, 5), ("cw_exact", 70, 41, 20), ("ni_cw", 1500, 0, 64), ("ni_cw", 200, 0, 300)]


def join_group(backend, rank, world_size, store, device):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(backend, f"file://{store}", datetime.timedelta(seconds=120), world_size, rank)


@contextlib.contextmanager
def start_ranks(backend, world_size, store, device):
    """Yields a function that calls its first argument on every rank and returns the results by rank."""
    context = multiprocessing.get_context("spawn")
    pools = [
        ProcessPoolExecutor(1, context, join_group, (backend, rank, world_size, store, device))
        for rank in range(world_size)
    ]

    def run_on_ranks(function, *arguments):
        return [future.result(180) for future in [pool.submit(function, *arguments) for pool in pools]]

    try:
        assert run_on_ranks(get_backend_name) == [backend] * world_size
        yield run_on_ranks
        run_on_ranks(dist.destroy_process_group)
    finally:
        for pool in pools:
            pool.shutdown()


def get_backend_name():
    return str(dist.get_backend())


def get_shard(rows):
    """This rank's rows. The last rank has more than the others, so the all-gather needs padding."""
    world_size = dist.get_world_size()
    boundaries = [len(rows) // (world_size + 1) * rank for rank in range(1, world_size)]
    return rows.tensor_split(boundaries)[dist.get_rank()]


def create_inputs(x_row_count, y_row_count, dim):
    rows = torch.randn(x_row_count + y_row_count, dim, generator=torch.Generator().manual_seed(0))
    return [part for part in (1.5 * rows).split([x_row_count, y_row_count]) if len(part)]


def compute_shard_gradients(device, statistic, *sizes):
    shards = [get_shard(rows).to(device).requires_grad_() for rows in create_inputs(*sizes)]
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as all_gather,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
    ):
        value = LOSSES[statistic](*shards, group="world")
        gradients = torch.autograd.grad(value / dist.get_world_size(), shards)
    # The rows, then the value and grad_output, go through the backend even if world_size is 1.
    assert all_gather.call_args.args[1].shape[-1] == sizes[-1]
    assert all_gather.call_args.args[1].device.type == value.device.type == device
    assert [call.args[0].device.type for call in all_reduce.call_args_list] == [device, device]
    return value.item(), [gradient.cpu().numpy() for gradient in gradients]


def check_against_float64(run_on_ranks, device, statistic, *sizes):
    values, gradients = zip(*run_on_ranks(compute_shard_gradients, device, statistic, *sizes), strict=True)
    assert len(set(values)) == 1
    gradient = torch.cat([torch.from_numpy(shard) for part in zip(*gradients, strict=True) for shard in part])
    expected = compute_reference(statistic, *create_inputs(*sizes))
    assert all(
        fraction <= 1 for fraction in compute_error_fractions(expected, values[0], gradient, torch.float32)
    )


def check_ddp_step(device):
    torch.manual_seed(0)
    model, rows = torch.nn.Linear(4, 12).double(), torch.randn(90, 4, dtype=torch.float64)
    expected = torch.autograd.grad(cwkernels.reference.ni_cw(model(rows)).log(), list(model.parameters()))
    parallel = DistributedDataParallel(model.to(device))
    cwkernels.NICWLoss(group="world")(parallel(get_shard(rows).to(device))).log().backward()
    gradients = tuple(parameter.grad.cpu() for parameter in model.parameters())
    torch.testing.assert_close(gradients, expected, rtol=1e-8, atol=1e-10)


def check_validation_error(device):
    x = torch.randn(5, 3, device=device)
    with pytest.raises(ValueError, match=r"gamma|rank 0"):
        cwkernels.ni_cw(x, gamma=-1.0 if dist.get_rank() == 0 else 1.0, group="world")
    assert cwkernels.ni_cw(x, group="world").isfinite()


@pytest.mark.parametrize("layout", ["one_rank_per_device", "two_ranks_on_gloo"])
def test_group_matches_one_process(device, layout, tmp_path):
    """One test per group, since each of xdist's workers would start a shared fixture's processes again."""
    if layout == "two_ranks_on_gloo":
        backend, world_size = "gloo", 2
    else:
        backend, world_size = ("nccl", torch.cuda.device_count()) if device == "cuda" else ("gloo", 1)
    with start_ranks(backend, world_size, tmp_path / "store", device) as run_on_ranks:
        for case in CASES:
            check_against_float64(run_on_ranks, device, *case)
        run_on_ranks(check_ddp_step, device)
        run_on_ranks(check_validation_error, device)
