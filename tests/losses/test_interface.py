"""Shapes, views, batches, nonfinite values and modules, for every loss."""

import copy
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cwkernels
from cwkernels.ops import autograd

from ..accuracy import LOSSES, compute_error_fractions, compute_reference, compute_value_and_grad
from ..samples import SAMPLES

ALL_LOSSES = {
    **LOSSES,
    "two_sample": lambda x: cwkernels.cw_distance(x[..., :3, :], x[..., 3:, :]),
    "mmd": lambda x: cwkernels.mmd(x[..., :3, :], x[..., 3:, :]),
    "energy": lambda x: cwkernels.energy_distance(x[..., :3, :], x[..., 3:, :]),
    "weighted": lambda x: cwkernels.ni_cw(x, weights=torch.arange(x.shape[-2], device=x.device) % 3 + 1),
    "whitened": lambda x: cwkernels.bhep(x, whiten=True),
    "skewness": lambda x: cwkernels.mardia(x).skewness,
    "kurtosis": lambda x: cwkernels.mardia(x).kurtosis,
}
parametrize_losses = pytest.mark.parametrize("loss", ALL_LOSSES.values(), ids=ALL_LOSSES)

VIEWS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: x.repeat_interleave(2, 0).repeat_interleave(3, 1)[::2, ::3],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "negative_bit": lambda x: torch._neg_view(-x),
    "imaginary_part": lambda x: torch.complex(x, -x).conj().imag,
    "parameter": torch.nn.Parameter,
}


@parametrize_losses
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views(device, loss, view):
    x = torch.randn(70, 13, device=device)
    torch.testing.assert_close(compute_value_and_grad(loss, view(x)), compute_value_and_grad(loss, x))
    torch.testing.assert_close(loss(view(x)), loss(x))


def test_expanded_views(device):
    for x in (
        torch.randn(1, 12, device=device).expand(70, 12),
        torch.randn(70, 12, device=device).expand(3, 70, 12),
    ):
        actual = compute_value_and_grad(cwkernels.ni_cw, x)
        torch.testing.assert_close(
            actual, compute_value_and_grad(cwkernels.ni_cw, x.contiguous()), rtol=0, atol=0
        )


@parametrize_losses
@pytest.mark.parametrize("shape", [(1, 30, 4), (5, 30, 4), (3, 300, 40)])
def test_batch_equals_its_elements(device, set_threads, loss, shape):
    set_threads(2)
    x = torch.randn(shape, dtype=torch.float64, device=device).requires_grad_()
    grad_output = torch.randn(shape[0]).to(x)
    batched, stacked = loss(x), torch.stack([loss(sample) for sample in x])
    torch.testing.assert_close(batched, stacked, rtol=1e-10, atol=1e-13)
    gradients = [torch.autograd.grad(values, x, grad_output) for values in (batched, stacked)]
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-13)


def test_a_batch_larger_than_a_grid(device):
    x = torch.randn(70_000, 2, 2, device=device)
    expected = compute_value_and_grad(cwkernels.reference.ni_cw, x.double(), profile="asymptotic")
    torch.testing.assert_close(
        compute_value_and_grad(LOSSES["ni_cw"], x), expected, rtol=0, atol=1e-6, check_dtype=False
    )


@parametrize_losses
def test_empty_batch(device, loss):
    value, gradient = compute_value_and_grad(loss, torch.empty(0, 8, 2, device=device))
    assert (value.shape, gradient.shape) == ((0,), (0, 8, 2))


@parametrize_losses
@pytest.mark.parametrize("nonfinite_value", [float("nan"), float("inf"), -float("inf")])
def test_nonfinite_input_affects_only_its_batch_element(backend, loss, nonfinite_value):
    for n, d, row in (6, 2, 0), (70, 20, 2), (70, 20, 69):
        x = torch.randn(5, n, d).to(backend)
        expected = compute_value_and_grad(loss, x)
        x[1, row, d - 1] = nonfinite_value
        value, gradient = compute_value_and_grad(loss, x)
        assert not value[1].isfinite()
        assert not loss(x)[1].isfinite()
        finite_indices = [0, 2, 3, 4]
        torch.testing.assert_close(
            (value[finite_indices], gradient[finite_indices]),
            (expected[0][finite_indices], expected[1][finite_indices]),
        )


@pytest.mark.parametrize("nonfinite_value", [float("nan"), float("inf")])
@pytest.mark.parametrize("row", [0, 4, 8])
def test_nonfinite_input_with_split_k(backend, row, nonfinite_value):
    z = torch.randn(3, 9, 100).to(backend)
    z[1, row, -1] = nonfinite_value
    for value in cwkernels.ni_cw(z), cwkernels.bhep(z), cwkernels.cw_distance(z[:, :4], z[:, 4:]):
        assert value.isfinite().tolist() == [True, False, True]


@pytest.mark.parametrize("statistic", ["ni_cw", "cw_exact", "bhep"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_finite_loss_has_a_finite_gradient_up_to_the_largest_numbers(backend, statistic, dtype):
    for fraction in 1, 0.4, 1e-3, 1e-18, 1e-20, 1e-155:
        for d in 1, 20, 120:
            x = torch.randn(20, d, dtype=dtype)
            x[0], x[1] = fraction * torch.finfo(dtype).max, -fraction * torch.finfo(dtype).max
            value, gradient = compute_value_and_grad(LOSSES[statistic], x.to(backend))
            assert gradient.isfinite().all() or not value.isfinite()


@parametrize_losses
def test_grad_output_and_retained_graph(device, loss):
    x = torch.randn(40, 5, dtype=torch.float64, device=device).requires_grad_()
    value = loss(x)
    (first,) = torch.autograd.grad(value, x, retain_graph=True)
    unscaled_grad = first.clone()
    first.zero_()
    (second,) = torch.autograd.grad(-3 * value, x)
    torch.testing.assert_close(second, -3 * unscaled_grad)


@pytest.mark.parametrize("can_bypass", [True, False])
def test_only_the_needed_gradients_are_computed(device, monkeypatch, kernel_calls, can_bypass):
    x, y = torch.randn(9, 3, device=device), torch.randn(5, 3, device=device).requires_grad_()
    monkeypatch.setattr(autograd, "can_bypass_dispatcher", lambda _: can_bypass)
    cwkernels.ni_cw(x)
    with torch.no_grad():
        cwkernels.ni_cw(y)
    cwkernels.ni_cw(y).backward()
    cwkernels.cw_distance(x, y).backward()
    assert [call[2:] for call in kernel_calls] == [
        (False, False),
        (False, False),
        (True, False),
        (False, True),
    ]


@pytest.mark.parametrize("index", [0, 1])
def test_a_gradient_to_one_sample_only(backend, index):
    samples = [torch.randn(n, 12).to(backend) for n in (130, 70)]
    both = compute_value_and_grad(cwkernels.cw_distance, *samples)[1].split([130, 70])
    cwkernels.cw_distance(*(s.requires_grad_(i == index) for i, s in enumerate(samples))).backward()
    torch.testing.assert_close(samples[index].grad, both[index], rtol=1e-5, atol=1e-10)


def test_two_samples_of_different_dtypes(device):
    x, y = torch.randn(9, 3, device=device).bfloat16(), torch.randn(5, 3, device=device)
    assert cwkernels.cw_distance(x, y) == cwkernels.cw_distance(x.float(), y)


@given(
    statistic=st.sampled_from(list(LOSSES)),
    n=st.integers(1, 150),
    d=st.integers(2, 40),
    seed=st.integers(0, 999),
)
def test_permutations_and_rotations_change_nothing(device, statistic, n, d, seed):
    torch.manual_seed(seed)
    x = torch.randn(n, d, dtype=torch.float64)
    order, rotation = torch.randperm(n), torch.linalg.qr(torch.randn(d, d, dtype=torch.float64)).Q
    expected = compute_reference(statistic, x)
    value, gradient = compute_value_and_grad(LOSSES[statistic], (x[order] @ rotation).to(device))
    assert (
        max(compute_error_fractions(expected, value, gradient.cpu()[order.argsort()] @ rotation.T, x.dtype))
        <= 1
    )


@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize("kind", ["normal", "rank_two"])
def test_results_are_bitwise_reproducible(device, set_threads, threads, kind):
    set_threads(threads)
    x = SAMPLES[kind](1500, 20).to(device, torch.float32)
    first = compute_value_and_grad(cwkernels.ni_cw, x)
    for _ in range(10):
        torch.testing.assert_close(compute_value_and_grad(cwkernels.ni_cw, x), first, rtol=0, atol=0)


def test_calls_from_several_python_threads(device):
    samples = [torch.randn(400 + i, 16, device=device) for i in range(16)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda x: compute_value_and_grad(cwkernels.ni_cw, x), samples))
    torch.testing.assert_close(actual, [compute_value_and_grad(cwkernels.ni_cw, x) for x in samples])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_in_a_forked_data_loader_worker(set_threads):
    set_threads(2)
    samples = list(torch.randn(2, 600, 16))
    expected = [cwkernels.ni_cw(x) for x in samples]
    loader = torch.utils.data.DataLoader(
        samples,
        batch_size=None,
        collate_fn=cwkernels.ni_cw,
        num_workers=1,
        timeout=60,
        multiprocessing_context="fork",
    )
    torch.testing.assert_close(list(loader), expected)


def test_denormal_mode_of_the_caller_is_preserved():
    cwkernels.bhep(torch.randn(300, 64))
    assert torch.tensor(1e-30) * 1e-10 > 0


def test_modules(device):
    x, y = torch.randn(2, 30, 4, device=device)
    gamma = torch.tensor(0.3)
    assert cwkernels.NICWLoss()(x) == cwkernels.ni_cw(x)
    assert copy.deepcopy(cwkernels.NICWLoss(gamma=gamma)).half()(x) == cwkernels.ni_cw(x, gamma=gamma)
    module = cwkernels.CramerWoldLoss(gamma=0.3, profile="asymptotic")
    assert module(x, y) == cwkernels.cw_distance(x, y, gamma=0.3, profile="asymptotic")
    mask = torch.arange(30, device=device) % 3 > 0
    assert cwkernels.NICWLoss(profile="asymptotic")(x, mask) == cwkernels.ni_cw(
        x, profile="asymptotic", weights=mask
    )
    assert cwkernels.SIGRegLoss()(x, mask) == cwkernels.sigreg(x, weights=mask)
    options = {"kernel": "imq", "bandwidth": [1, 3], "unbiased": True}
    assert cwkernels.MMDLoss(**options)(x, y, y_weights=mask) == cwkernels.mmd(
        x, y, y_weights=mask, **options
    )
    assert cwkernels.EnergyDistanceLoss(unbiased=True)(x, y) == cwkernels.energy_distance(x, y, unbiased=True)
    assert repr(module) == "CramerWoldLoss(gamma=0.3, profile='asymptotic')"


def run_python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, **environment}, capture_output=True, text=True
    )


def test_import_needs_no_compiler_no_home_and_no_extras():
    result = run_python(
        "import sys, torch, cwkernels\n"
        "cwkernels.ni_cw(torch.ones(3, 2, requires_grad=True)).backward()\n"
        "print(list(sys.modules.keys() & {'cwkernels.train', 'torch._dynamo', 'scipy', 'matplotlib'}))\n"
        "print(cwkernels.build_info()['instruction_set'])",
        PATH="",
        HOME=os.devnull,
        CWKERNELS_ISA=cwkernels.build_info()["instruction_sets"][-1],
    )
    assert result.stdout.split() == ["[]", cwkernels.build_info()["instruction_sets"][-1]], result.stderr


def test_unknown_instruction_set_raises():
    assert "CWKERNELS_ISA is 'mmx'" in run_python("import cwkernels", CWKERNELS_ISA="mmx").stderr
