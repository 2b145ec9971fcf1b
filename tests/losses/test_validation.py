"""Bad input raises an error that names the cause and a hint."""

import numpy as np
import pytest
import torch

import cwkernels
from cwkernels.backends import native
from cwkernels.formulas.arguments import Options
from cwkernels.formulas.reduction import make_static_reduction

X = torch.ones(6, 3)
FUNCTIONS = [
    cwkernels.ni_cw,
    cwkernels.cw_distance,
    cwkernels.bhep,
    cwkernels.bowman_foster,
    cwkernels.mardia,
    cwkernels.normality_test,
    cwkernels.sigreg,
    lambda y: cwkernels.cw_distance(X, y),
    lambda x: cwkernels.mmd(x, X),
    lambda y: cwkernels.energy_distance(X, y),
]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(0, 3), ValueError, r"empty.*\[0, 3\]"),
        (torch.ones(4, 0), ValueError, r"empty.*\[4, 0\]"),
        (torch.ones(5), ValueError, r"\[5\].*reshape\(-1, 1\)"),
        (torch.ones(()), ValueError, r"\[\]"),
        (torch.ones(8, 1, 4, 3), ValueError, r"\[8, 1, 4, 3\].*flatten\(1\)"),
        (X.long(), TypeError, r"int64.*\.float\(\)"),
        (X.bool(), TypeError, "bool"),
        (X.cfloat(), TypeError, "complex64.*view_as_real"),
        (X.to_sparse(), TypeError, "dense"),
        ([[1.0, 2.0]], TypeError, "list.*as_tensor"),
    ],
)
def test_invalid_inputs(function, x, error, message):
    with pytest.raises(error, match=message):
        function(x)


def test_operators_validate_their_inputs():
    with pytest.raises(TypeError, match="int64"):
        torch.ops.cwkernels.ni_cw(X.long())
    with pytest.raises(ValueError, match="columns"):
        torch.ops.cwkernels._sweep(X, torch.ones(6, 1), None, None, "cw_exact", True, True)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (torch.ones(6, 4), r"columns.*\[6, 3\] and \[6, 4\]"),
        (torch.ones(2, 6, 3), "batch size.*expand"),
        (torch.ones(6, 3, device="meta"), "cpu.*meta"),
    ],
)
def test_samples_that_do_not_match(y, message):
    with pytest.raises(ValueError, match=message):
        cwkernels.cw_distance(X, y)


@pytest.mark.parametrize(
    "pass_gamma",
    [
        lambda gamma: cwkernels.ni_cw(X, gamma=gamma),
        lambda gamma: cwkernels.cw_distance(X, gamma=gamma),
        lambda gamma: cwkernels.NICWLoss(gamma=gamma),
        lambda gamma: cwkernels.cw_null_mean(5, gamma=gamma),
    ],
)
def test_invalid_gamma(pass_gamma):
    for number in 0, -1.0, float("nan"), float("inf"), 1e-30:
        for gamma in number, torch.tensor(number):
            with pytest.raises(ValueError, match="gamma must be positive"):
                pass_gamma(gamma)
    with pytest.raises(ValueError, match=r"requires grad.*detach"):
        pass_gamma(torch.tensor(0.5, requires_grad=True))
    with pytest.raises(ValueError, match=r"0-d.*\[2\]"):
        pass_gamma(torch.ones(2))
    with pytest.raises(TypeError, match="number, got str"):
        pass_gamma("0.5")


def test_numpy_scalars_are_accepted():
    assert cwkernels.ni_cw(X, gamma=np.float32(0.5)) == cwkernels.ni_cw(X, gamma=0.5)


def test_invalid_gamma_gives_nan_where_values_cannot_be_read(device):
    x, gammas = X.to(device), torch.tensor([0.5, 0, -1, float("nan")], device=device)
    values = torch.vmap(lambda gamma: cwkernels.ni_cw(x, gamma=gamma))(gammas)
    assert values.isnan().tolist() == [False, True, True, True]
    torch.testing.assert_close(values[0], cwkernels.ni_cw(x, gamma=0.5))


def test_gamma_is_never_silently_constant():
    half, batch = torch.tensor(0.5), torch.randn(2, 6, 3, requires_grad=True)
    with pytest.raises(ValueError, match="gamma"):
        torch.vmap(lambda x: cwkernels.ni_cw(x, gamma=x.var()))(batch).sum().backward()
    with pytest.raises(ValueError, match="gamma"):
        torch.func.grad(lambda gamma: cwkernels.ni_cw(X, gamma=gamma))(half)
    with pytest.raises(ValueError, match="gamma"):
        torch.func.jvp(lambda gamma: cwkernels.ni_cw(X, gamma=gamma), (half,), (half,))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cwkernels.cw_distance(X, profile="fast"), "'fast'"),
        (lambda: cwkernels.CramerWoldLoss(profile="fast"), "'fast'"),
        (lambda: cwkernels.cw_distance(X[:, :1], profile="asymptotic"), "D >= 2"),
        (lambda: cwkernels.bhep(X, beta=0), "beta must be positive"),
        (lambda: cwkernels.bhep(X[:3], whiten=True), r"more rows than columns.*\[3, 3\]"),
        (lambda: cwkernels.mardia(X[:2], whiten=True), "more rows than columns"),
        (lambda: cwkernels.ni_cw(X, profile="fast"), "'fast'"),
        (lambda: cwkernels.NICWLoss(profile="fast"), "'fast'"),
        (lambda: cwkernels.mmd(X, X, kernel="rbf"), "gaussian, laplacian, imq; got 'rbf'"),
        (lambda: cwkernels.MMDLoss(kernel="rbf"), "'rbf'"),
        (lambda: cwkernels.mmd(X, X, bandwidth=0), "bandwidth must be positive"),
        (lambda: cwkernels.MMDLoss(bandwidth=[1, -1]), "must be positive"),
        (lambda: cwkernels.mmd(X, X, bandwidth=[]), "from 1 to 32"),
        (lambda: cwkernels.mmd(X, X, bandwidth=[1e-6, 1e3]), "within a factor"),
        (lambda: cwkernels.mmd(X, X, bandwidth=torch.ones(2, requires_grad=True)), "bandwidth requires grad"),
        (lambda: cwkernels.mmd(X[:1], X, bandwidth=1, unbiased=True), "at least 2 rows"),
        (lambda: cwkernels.energy_distance(X, X[:1], unbiased=True), "at least 2 rows"),
        (lambda: cwkernels.mmd(X, X, weights=torch.arange(6) == 0, unbiased=True), "at least 2 rows"),
        (lambda: cwkernels.energy_distance(1e-20 * X, 0 * X), "root mean square distance.*rescale"),
        (lambda: cwkernels.mmd(1e20 * X, 0 * X), "root mean square distance.*rescale"),
        (lambda: cwkernels.silverman_gamma(0), "at least 1"),
    ],
)
def test_invalid_options(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_gpu_tensor_on_a_build_without_kernels_for_it(monkeypatch):
    monkeypatch.setattr(native._C, "cuda_architectures", "")
    monkeypatch.setattr(native._C, "cuda_unavailable_reason", "nvcc was not actual", raising=False)
    reduction = make_static_reduction(Options("ni_cw"), 6, 0, 3, False)
    with pytest.raises(ValueError, match=r"without CUDA, because nvcc was not actual.*CW_CUDA=ON"):
        native.make_plan(reduction, X.shape, 0, X.dtype, torch.device("cuda", 0), False, False)
