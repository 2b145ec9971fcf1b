"""The global-batch loss, on three real gloo processes that stay up for all the tests."""

import copy
import datetime
import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel

import cwkernels
from cwkernels.backends.native import NativePlan
from cwkernels.ops import ranks

from ..accuracy import compute_error_fractions, compute_reference, compute_value_and_grad
from ..samples import SAMPLES

WORLD_SIZE = 3


def join_group(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = next(
        name for _, name in socket.if_nameindex() if name.startswith("lo")
    )
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, WORLD_SIZE, rank)


@pytest.fixture(scope="module")
def run_on_ranks(tmp_path_factory):
    store = tmp_path_factory.mktemp("ranks") / "store"
    context = multiprocessing.get_context("spawn")
    pools = [ProcessPoolExecutor(1, context, join_group, (rank, store)) for rank in range(WORLD_SIZE)]

    def run(function, *arguments):
        futures = [pool.submit(function, rank, *arguments) for rank, pool in enumerate(pools)]
        return [future.result(180) for future in futures]

    yield run
    for pool in pools:
        pool.shutdown()


LOSSES = {
    "ni_cw": lambda z, t, group: cwkernels.ni_cw(z, group=group),
    "module": lambda z, t, group: copy.deepcopy(cwkernels.NICWLoss(gamma=torch.tensor(0.25), group=group))(z),
    "exact_views": lambda z, t, group: cwkernels.CramerWoldLoss(group=group)(torch.stack([z, z.sin()])).sum(),
    "two_sample": lambda z, t, group: cwkernels.cw_distance(z, z[1:].cos(), group=group),
    "sigreg_masked": lambda z, t, group: cwkernels.sigreg(z, weights=z[:, 0].detach() > 0, group=group),
    "mmd": lambda z, t, group: cwkernels.mmd(z, t, unbiased=True, group=group),
    "energy_weighted": lambda z, t, group: cwkernels.energy_distance(
        t, z, weights=t[:, 0].abs(), group=group
    ),
    "bhep": lambda z, t, group: cwkernels.bhep(z, group=group),
    "whitened": lambda z, t, group: cwkernels.bowman_foster(z[:, :2].sin(), whiten=True, group=group),
    "mardia": lambda z, t, group: sum(cwkernels.mardia(z, group=group)),
    "fixed_target": lambda z, t, group: cwkernels.cw_distance(t, z, profile="asymptotic", group=group),
}


def create_model_and_shards(sizes):
    torch.manual_seed(0)
    return torch.nn.Linear(4, 12).double(), torch.randn(sum(sizes), 4, dtype=torch.float64).split(sizes)


def run_training_step(rank, name, sizes):
    model, shards = create_model_and_shards(sizes)
    parallel = DistributedDataParallel(model)
    value = LOSSES[name](
        parallel(shards[rank]), shards[rank].repeat(2, 3), "world" if sizes[0] else dist.group.WORLD
    )
    value.square().log().backward()
    return value.item(), [parameter.grad.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize("sizes", [(32, 32, 32), (5, 3, 70), (5, 0, 0), (0, 1, 4)])
@pytest.mark.parametrize("name", LOSSES)
def test_ddp_gradients_equal_one_process(run_on_ranks, name, sizes):
    model, shards = create_model_and_shards(sizes)
    z = model(torch.cat(shards))
    if name == "two_sample":
        expected = cwkernels.reference.cw_distance(z, torch.cat([part[1:] for part in z.split(sizes)]).cos())
    else:
        expected = LOSSES[name](z, torch.cat(shards).repeat(2, 3), None)
    gradients = [
        gradient.tolist() for gradient in torch.autograd.grad(expected.square().log(), model.parameters())
    ]
    results = run_on_ranks(run_training_step, name, sizes)
    assert len({value for value, _ in results}) == 1
    for result in results:
        torch.testing.assert_close(result, (expected.item(), gradients), rtol=1e-9, atol=1e-11)


def compare_two_batches(rank, x_sizes, y_sizes, group):
    torch.manual_seed(0)
    x, y = (torch.randn(2, sum(sizes), 3, dtype=torch.float64) for sizes in (x_sizes, y_sizes))
    if group:
        x, y = x.split(x_sizes, 1)[rank], y.split(y_sizes, 1)[rank]
    value = cwkernels.cw_distance(x.requires_grad_(), y.requires_grad_(), group=group)
    value.backward(value.new_tensor([1, 3]) / (WORLD_SIZE if group else 1))
    return value.tolist(), x.grad.transpose(0, 1).tolist(), y.grad.transpose(0, 1).tolist()


def test_batches_of_two_samples_that_are_split_differently(run_on_ranks):
    sizes = (6, 0, 1), (0, 4, 9)
    value, *gradients = compare_two_batches(0, *sizes, None)
    values, *shards = zip(*run_on_ranks(compare_two_batches, *sizes, "world"), strict=True)
    actual = [[row for shard in sample for row in shard] for sample in shards]
    torch.testing.assert_close((values, actual), ((value,) * WORLD_SIZE, gradients), rtol=1e-9, atol=1e-11)


def compute_masked_result(rank, name, masked_ranks, frozen_rank, group):
    """The rows of `masked_ranks` are NaN and masked, and those of `frozen_rank` do not require grad."""
    torch.manual_seed(0)
    x, y = torch.randn(2, 2, 3 * WORLD_SIZE, 12, dtype=torch.float64)
    mask = torch.tensor([index // 3 not in masked_ranks for index in range(3 * WORLD_SIZE)])
    x[:, ~mask] = torch.nan
    rows = slice(3 * rank, 3 * rank + 3)
    if group:
        x, y, mask = x[:, rows], y[:, rows], mask[rows]
    inputs = [x.requires_grad_(rank != frozen_rank)] + ([] if name == "sigreg" else [y])
    value = getattr(cwkernels if group else cwkernels.reference, name)(
        *inputs, weights=mask, **({"group": group} if group else {})
    )
    if rank == frozen_rank:
        return value.tolist(), None
    value.sum().backward()
    return value.tolist(), (x.grad / WORLD_SIZE if group else x.grad[:, rows]).tolist()


@pytest.mark.parametrize(("masked_ranks", "frozen_rank"), [((1,), None), ((0, 2), None), ((0,), 2)])
@pytest.mark.parametrize("name", ["sigreg", "mmd", "energy_distance"])
def test_ranks_that_mask_every_row_or_need_no_gradient(run_on_ranks, name, masked_ranks, frozen_rank):
    arguments = name, masked_ranks, frozen_rank
    expected = [compute_masked_result(rank, *arguments, None) for rank in range(WORLD_SIZE)]
    actual = run_on_ranks(compute_masked_result, *arguments, "world")
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)


def draw_hard_input(kind, dtype):
    torch.manual_seed(0)
    return SAMPLES[kind](210, 20).to(dtype)


def compute_shard_result(rank, kind, dtype, weights):
    x = draw_hard_input(kind, dtype).split([130, 1, 79])[rank].requires_grad_()
    with torch.autocast("cpu", torch.float16):
        value = cwkernels.ni_cw(x, group=dist.group.WORLD)
    (weights[rank] * value).backward()
    return value.item(), x.grad.tolist()


@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, torch.float32) for kind in SAMPLES), ("normal", torch.bfloat16)]
)
def test_accuracy_with_a_different_weight_on_each_rank(run_on_ranks, kind, dtype):
    results = run_on_ranks(compute_shard_result, kind, dtype, (0.5, 0.125, 0.375))
    gradient = torch.tensor([row for _, rows in results for row in rows], dtype=dtype)
    assert (
        max(
            compute_error_fractions(
                compute_reference("ni_cw", draw_hard_input(kind, dtype)), results[0][0], gradient, dtype
            )
        )
        <= 1
    )


def count_pairs(rank):
    counts, run = [], NativePlan.run

    def count_and_run(plan, reduction, x, y, *output_mask):
        counts.append(len(x) * len(x if y is None else y))
        return run(plan, reduction, x, y, *output_mask)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NativePlan, "run", count_and_run)
        cwkernels.ni_cw(torch.randn(10, 3), group=dist.group.WORLD)
    return sum(counts)


def test_each_rank_computes_only_its_local_rows(run_on_ranks):
    assert run_on_ranks(count_pairs) == [10 * 30] * WORLD_SIZE


def count_collectives(rank):
    with torch.profiler.profile() as profile:
        compute_value_and_grad(cwkernels.cw_distance, *torch.randn(2, 5, 3), group="world")
    return sum(event.name.startswith("c10d::") for event in profile.events())


def test_two_samples_take_four_collectives(run_on_ranks):
    assert run_on_ranks(count_collectives) == [4] * WORLD_SIZE


def get_value_or_error(rank, default_arguments, rank_1_arguments):
    arguments = rank_1_arguments if rank == 1 else default_arguments
    try:
        return cwkernels.cw_distance(**arguments, group=dist.group.WORLD).item()
    except (TypeError, ValueError) as error:
        return str(error)


X = torch.ones(4, 3)


@pytest.mark.parametrize(
    ("rank_1_arguments", "message"),
    [
        ({"x": torch.ones(4, 2)}, "number of columns D, got [3, 2, 3]"),
        ({"x": torch.ones(0, 2)}, "number of columns D"),
        ({"x": X[None]}, "batch size"),
        ({"x": X.double()}, "dtype"),
        ({"x": X, "gamma": 0.5}, "gamma"),
        ({"x": X, "y": X}, "presence of y"),
        ({"x": X, "weights": X[:, 0]}, "presence of weights"),
        ({"x": X, "profile": "asymptotic"}, "statistic"),
    ],
)
def test_a_mismatch_raises_on_every_rank(run_on_ranks, rank_1_arguments, message):
    assert all(message in result for result in run_on_ranks(get_value_or_error, {"x": X}, rank_1_arguments))


def test_validation_error_on_one_rank_raises_on_every_rank(run_on_ranks):
    first, second, third = run_on_ranks(get_value_or_error, {"x": X}, {"x": X.long()})
    assert "int64" in second
    assert "rank 1" in first
    assert "rank 1" in third
    assert all(
        "empty on every rank" in result
        for result in run_on_ranks(get_value_or_error, {"x": X[:0]}, {"x": X[:0]})
    )


def test_a_device_without_a_backend_raises_on_every_rank(run_on_ranks):
    first, second, third = run_on_ranks(get_value_or_error, {"x": X}, {"x": X.to("meta")})
    assert "x is on meta" in second
    assert "rank 1" in first
    assert "rank 1" in third


def get_error_with_two_backends(rank):
    """The meta device stands in for a GPU, whose rows would go to another backend than the CPU's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "get_backend_config", lambda _: "cpu:gloo,meta:nccl")
        return get_value_or_error(rank, {"x": X}, {"x": X.to("meta")})


def test_two_types_of_device_raise_on_every_rank(run_on_ranks):
    assert all("['cpu', 'meta', 'cpu']" in result for result in run_on_ranks(get_error_with_two_backends))


def get_header_device(rank, backend):
    group = dist.new_group(backend=backend)
    return ranks.choose_header_device(X, ranks.get_device_types(group)).type


@pytest.mark.parametrize(
    ("backend", "expected"), [("gloo", "cpu"), ("cuda:gloo", "cuda"), ("cuda:gloo,cpu:gloo", "cpu")]
)
def test_header_device_has_a_backend_in_the_group(run_on_ranks, backend, expected):
    assert run_on_ranks(get_header_device, backend) == [expected] * WORLD_SIZE


def test_a_nan_on_one_rank_reaches_every_rank(run_on_ranks):
    assert torch.tensor(run_on_ranks(get_value_or_error, {"x": X}, {"x": X * torch.inf})).isnan().all()


def run_compiled_in_subgroup(rank):
    group = dist.new_group([0, 2])
    if rank == 1:
        return None
    compiled = torch.compile(lambda x: cwkernels.ni_cw(2 * x, group=group), backend="aot_eager")
    return [part.tolist() for part in compute_value_and_grad(compiled, X * rank)]


def test_a_subgroup_under_compile(run_on_ranks):
    value, gradient = compute_value_and_grad(lambda x: cwkernels.ni_cw(2 * x), torch.cat([0 * X, 2 * X]))
    first, _, last = run_on_ranks(run_compiled_in_subgroup)
    torch.testing.assert_close(torch.tensor([first[0], last[0]]), value.expand(2))
    torch.testing.assert_close(torch.tensor(first[1] + last[1]), 2 * gradient)


def request_second_derivative(rank):
    x = X.clone().requires_grad_()
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(cwkernels.ni_cw(x, group=dist.group.WORLD), x, create_graph=True)
    return True


def test_second_derivative_raises(run_on_ranks):
    assert all(run_on_ranks(request_second_derivative))


def request_tangent(rank, name):
    arguments = {"x": X, "gamma": torch.tensor(0.5), "weights": torch.ones(4)}
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(arguments[name], arguments[name])
        return get_value_or_error(rank, arguments, arguments | {name: dual})


@pytest.mark.parametrize("name", ["x", "gamma", "weights"])
def test_a_tangent_raises_on_every_rank(run_on_ranks, name):
    results = run_on_ranks(request_tangent, name)
    assert "forward mode" in results.pop(1)
    assert all("rank 1" in result for result in results)


def test_world_is_this_process_when_no_launcher_started_it(monkeypatch):
    x = torch.randn(9, 3)
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    assert cwkernels.NICWLoss(group="world")(x) == cwkernels.ni_cw(x)
    assert cwkernels.mardia(x, group="world") == cwkernels.mardia(x)
    compiled = torch.compile(cwkernels.SIGRegLoss(group="world"), fullgraph=True, backend="eager")
    assert compiled(x) == cwkernels.sigreg(x)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="init_process_group"):
        cwkernels.ni_cw(x, group="world")
