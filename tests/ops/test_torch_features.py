"""Every loss works wherever its plain formula does, and gives what the formula gives."""

import functools
import io
import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import cwkernels
from cwkernels import reference
from cwkernels.backends import get_plan
from cwkernels.formulas.arguments import Options
from cwkernels.formulas.reduction import make_static_reduction

from ..accuracy import compute_reference, compute_value_and_grad

FORMULAS = {
    "ni_cw": lambda package, x: package.ni_cw(x, profile="asymptotic"),
    "tensor_gamma": lambda package, x: package.ni_cw(
        x, gamma=torch.full((), 0.25, dtype=x.dtype, device=x.device)
    ),
    "cw_exact": lambda package, x: package.cw_distance(x),
    "cw_asymptotic": lambda package, x: package.cw_distance(x, profile="asymptotic", gamma=0.7),
    "two_sample": lambda package, x: package.cw_distance(x, x[..., 2:, :].sin()),
    "fixed_first_sample": lambda package, x: package.cw_distance(torch.ones_like(x)[..., 2:, :], x),
    "masked": lambda package, x: package.sigreg(
        x, weights=torch.arange(x.shape[-2], device=x.device) % 4 != 1
    ),
    "mmd": lambda package, x: package.mmd(x, x[..., 2:, :].sin(), bandwidth=[1, 2], unbiased=True),
    "mmd_laplacian": lambda package, x: package.mmd(
        x, x[..., 2:, :].sin(), kernel="laplacian", bandwidth=[1, 2, 3]
    ),
    "mmd_imq": lambda package, x: package.mmd(x.cos(), x, kernel="imq", bandwidth=2.0),
    "energy_weighted": lambda package, x: package.energy_distance(
        x, x.sin(), y_weights=torch.arange(x.shape[-2], device=x.device).sqrt()
    ),
    "bhep": lambda package, x: package.bhep(x),
    "bowman_foster_whitened": lambda package, x: package.bowman_foster(x, whiten=True),
    "mardia": lambda package, x: sum(package.mardia(x)),
}
# Both half types take the same code, so the formulas alternate between them.
HALF_PRECISION_CASES = list(zip(FORMULAS, itertools.cycle([torch.bfloat16, torch.float16])))


def bind_formula(name):
    """Returns the loss and the reference's."""
    return (functools.partial(FORMULAS[name], package) for package in (cwkernels, reference))


def stack_formulas(package, x):
    return torch.stack([formula(package, x) for formula in FORMULAS.values()])


@pytest.fixture
def x(device):
    """Has a pair of equal rows."""
    rows = torch.randn(7, 3, dtype=torch.float64, device=device)
    return torch.cat([rows, rows[:1]])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-10)


def make_batch(x):
    return torch.stack([x, x.cos(), x.square()])


def apply_gradient_penalty(loss, x):
    leaf = x.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(leaf).exp().log().sum(), leaf, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), leaf)[0]


def apply_dual_number(loss, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss(forward_ad.make_dual(x, x.cos()))).tangent


def apply_forward_over_reverse(loss, x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach().requires_grad_(), x.cos())
        return forward_ad.unpack_dual(torch.autograd.grad(loss(dual), dual)[0]).tangent


def differentiate_along(direction, function):
    return lambda x: torch.func.jvp(function, (x,), (direction,))[1]


def run_in_inference_mode(loss, x):
    with torch.inference_mode():
        return loss(x), loss(x + 1)


func = torch.func
TRANSFORMS = {
    "grad": lambda loss, x: func.grad(loss)(x),
    "vmap": lambda loss, x: func.vmap(loss, in_dims=1)(make_batch(x).transpose(0, 1)),
    "vmap_of_batches": lambda loss, x: func.vmap(loss)(torch.stack([make_batch(x), make_batch(x + 1)])),
    "vmap_vmap": lambda loss, x: func.vmap(func.vmap(loss))(torch.stack([make_batch(x), make_batch(x + 1)])),
    "vmap_grad": lambda loss, x: func.vmap(func.grad(loss))(make_batch(x)),
    "grad_vmap": lambda loss, x: func.grad(lambda x: func.vmap(loss)(x).square().sum())(make_batch(x)),
    "backward_through_vmap": lambda loss, x: compute_value_and_grad(func.vmap(loss), make_batch(x)),
    "jvp": lambda loss, x: func.jvp(loss, (x,), (x.cos(),)),
    "jacrev": lambda loss, x: func.jacrev(loss)(make_batch(x)),
    "jacfwd": lambda loss, x: func.jacfwd(loss)(x),
    "hessian": lambda loss, x: func.hessian(loss)(x),
    "vmap_hessian": lambda loss, x: func.vmap(func.hessian(loss))(make_batch(x)),
    "jacrev_jacrev": lambda loss, x: func.jacrev(func.jacrev(loss))(x),
    "jacrev_jacfwd": lambda loss, x: func.jacrev(func.jacfwd(loss))(x),
    "jvp_jvp": lambda loss, x: differentiate_along(x.sin(), differentiate_along(x.cos(), loss))(x),
    "jacfwd_jacfwd": lambda loss, x: func.jacfwd(func.jacfwd(loss))(x),
    "jvp_jvp_jvp": lambda loss, x: differentiate_along(
        x, differentiate_along(x.sin(), differentiate_along(x.cos(), loss))
    )(x),
    "third_reverse": lambda loss, x: func.grad(lambda x: make_gradient_norm(make_gradient_norm(loss))(x))(x),
    "third_mixed": lambda loss, x: differentiate_along(
        x.sin(), differentiate_along(x.cos(), func.grad(loss))
    )(x),
    "dual_number": apply_dual_number,
    "forward_over_reverse": apply_forward_over_reverse,
    "gradient_penalty": lambda loss, x: apply_gradient_penalty(lambda x: loss(x) / 100, make_batch(x)),
    "functional_hvp": lambda loss, x: torch.autograd.functional.hvp(loss, x, x.cos()),
    "functional_hessian": lambda loss, x: torch.autograd.functional.hessian(loss, x, vectorize=True),
    "checkpoint": lambda loss, x: compute_value_and_grad(
        lambda x: checkpoint(loss, x, use_reentrant=False), x
    ),
    "inference_mode": run_in_inference_mode,
    "make_fx": lambda loss, x: compute_value_and_grad(make_fx(loss)(x.cos()), x),
    "jvp_of_a_trace": lambda loss, x: func.jvp(make_fx(loss)(x.cos()), (x,), (x.sin(),)),
    "dual_number_in_a_trace": lambda loss, x: apply_dual_number(make_fx(loss)(x.cos()), x),
    "hessian_of_a_trace": lambda loss, x: func.hessian(make_fx(loss)(x.cos()))(x),
    "backward_through_a_traced_gradient": lambda loss, x: compute_value_and_grad(
        make_fx(make_gradient_norm(loss))(x.cos()), x
    ),
    "backward_through_a_traced_hessian": lambda loss, x: compute_value_and_grad(
        make_fx(lambda x: make_gradient_norm(make_gradient_norm(loss))(x))(x.cos()), x
    ),
    "make_fx_of_grad": lambda loss, x: make_fx(func.grad(loss))(x.cos())(x),
}


def make_gradient_norm(loss):
    return lambda x: func.grad(loss)(x).square().sum()


# Every transform runs on one input, and on two with weights. Every formula runs once for each order of
# derivative. The remaining cases are for code that only one formula reaches.
CASES = [
    *itertools.product(["ni_cw", "energy_weighted"], TRANSFORMS),
    *itertools.product(FORMULAS, ["vmap_grad", "vmap_hessian", "gradient_penalty", "third_mixed"]),
    *itertools.product(["tensor_gamma"], ["vmap_vmap", "vmap_of_batches", "hessian_of_a_trace"]),
    *itertools.product(["fixed_first_sample"], ["jvp", "jacrev_jacfwd", "backward_through_vmap", "make_fx"]),
    *itertools.product(["masked", "mmd"], ["third_reverse", "backward_through_a_traced_gradient"]),
    *itertools.product(["masked", "mardia"], ["functional_hessian", "inference_mode", "jvp_jvp"]),
    *itertools.product(
        ["bowman_foster_whitened"],
        ["forward_over_reverse", "functional_hessian", "checkpoint", "inference_mode", "make_fx"],
    ),
]


@pytest.mark.parametrize(("name", "transform"), dict.fromkeys(CASES))
def test_matches_reference(x, name, transform):
    assert_close(*(TRANSFORMS[transform](loss, x) for loss in bind_formula(name)))


@pytest.mark.parametrize("outer", [func.grad, func.jacfwd], ids=["reverse", "forward"])
@pytest.mark.parametrize("inner", [func.grad, func.jacfwd], ids=["reverse", "forward"])
def test_no_grad_detaches_a_loss_in_every_reverse_mode_transform(x, outer, inner):
    def differentiate_twice(loss):
        def scale_by_loss(x):
            with torch.no_grad():
                factor = loss(x)
            return factor * x.sin().sum()

        return outer(lambda x: inner(scale_by_loss)(x).square().sum())(x)

    assert_close(*map(differentiate_twice, bind_formula("two_sample")))


def test_third_derivative_traces_with_symbolic_sizes(x):
    loss, expected_loss = bind_formula("ni_cw")
    traced = make_fx(lambda x: TRANSFORMS["third_reverse"](loss, x), tracing_mode="symbolic")(x.cos())
    assert_close(traced(x), TRANSFORMS["third_reverse"](expected_loss, x))


def test_third_derivative_with_a_cpu_gamma_and_rows_on_another_device():
    loss = functools.partial(cwkernels.ni_cw, gamma=torch.tensor(0.3))
    assert TRANSFORMS["third_reverse"](loss, torch.empty(8, 3, device="meta")).shape == (8, 3)


@pytest.mark.parametrize("transform", ["vmap_grad", "jvp", "hessian", "third_mixed", "gradient_penalty"])
def test_default_bandwidth_is_constant_in_every_derivative(x, transform):
    actual, expected = (
        TRANSFORMS[transform](lambda x, p=p: p.mmd(x, x[..., 2:, :].sin()), x) for p in (cwkernels, reference)
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("name", FORMULAS)
def test_gradcheck_and_gradgradcheck(x, name):
    loss, _ = bind_formula(name)
    if name in ("mmd_laplacian", "energy_weighted"):
        x = x[:-1]  # a distance has no derivative where two rows coincide
    assert torch.autograd.gradcheck(loss, x.requires_grad_(), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, x, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize(("name", "dtype"), HALF_PRECISION_CASES)
def test_half_precision_under_transforms(x, name, dtype):
    (loss, _), x = bind_formula(name), x.to(dtype)
    for transform in TRANSFORMS["hessian"], TRANSFORMS["jvp"], TRANSFORMS["vmap_grad"]:
        actual, expected = transform(loss, x), transform(lambda x: loss(x.float()), x)
        torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.05)


def test_a_gradient_to_one_sample_differentiated_by_the_other(x):
    def compute_mixed_derivative(package):
        return func.jacrev(lambda y: func.grad(package.cw_distance)(x, y))(x[:5].cos())

    assert_close(compute_mixed_derivative(cwkernels), compute_mixed_derivative(reference))


def test_vmap_is_one_kernel_call(x, kernel_calls):
    for transform in "vmap", "vmap_grad", "grad_vmap", "backward_through_vmap":
        TRANSFORMS[transform](cwkernels.ni_cw, x)
    func.vmap(lambda gamma: cwkernels.ni_cw(x, gamma=gamma))(x.new_tensor([0.1, 0.2, 0.3]))
    assert [call[0].shape for call in kernel_calls] == [(3, 8, 3)] * 5


def test_vmap_over_gamma_and_weights(x):
    gammas, weights = x.new_tensor([0.1, 0.2]), torch.rand(2, 3, 8).to(x)

    def compute_hessians(package):
        return func.vmap(
            lambda gamma, w: func.hessian(lambda x: package.ni_cw(x, gamma=gamma, weights=w).sum())(
                make_batch(x)
            )
        )(gammas, weights)

    assert_close(compute_hessians(cwkernels), compute_hessians(reference))


@pytest.mark.parametrize("name", ["ni_cw", "cw_exact", "mmd", "masked", "bowman_foster_whitened", "mardia"])
def test_masked_rows_compile_to_one_graph(device, name):
    torch._dynamo.reset()
    compiled = torch.compile(
        lambda tokens, mask: FORMULAS[name](cwkernels, tokens[mask]), fullgraph=True, backend="aot_eager"
    )
    tokens = torch.randn(3, 10, 3, dtype=torch.float64, device=device)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for step in 2, 3:
            mask = (torch.arange(30, device=device) % step > 0).view(3, 10)
            expected = compute_value_and_grad(
                lambda x, mask: FORMULAS[name](reference, x[mask]), tokens, mask=mask
            )
            assert_close(compute_value_and_grad(compiled, tokens, mask=mask), expected)
        if name == "ni_cw":
            with pytest.raises(ValueError, match="x is empty"):
                compiled(tokens.requires_grad_(), torch.zeros_like(mask))


def test_vmap_over_one_of_two_samples(x):
    for in_dims, samples in ((0, None), (make_batch(x), x[:5])), ((None, 0), (x[:5], make_batch(x))):
        actual, expected = (
            func.vmap(func.grad_and_value(package.cw_distance, (0, 1)), in_dims)(*samples)
            for package in (cwkernels, reference)
        )
        assert_close(actual, expected)


def test_compile_serves_every_batch_size_with_one_graph(device):
    def bind_package(package):
        return lambda x: stack_formulas(package, 2 * x)

    torch._dynamo.reset()
    compiled = torch.compile(bind_package(cwkernels), fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for n in 9, 20, 33:
            x = torch.randn(n, 3, dtype=torch.float64, device=device)
            assert_close(
                compute_value_and_grad(compiled, x), compute_value_and_grad(bind_package(reference), x)
            )


@pytest.mark.parametrize("transform", ["grad", "vmap", "vmap_grad", "jvp"])
def test_compile_around_a_transform(x, transform):
    torch._dynamo.reset()
    compiled = torch.compile(
        lambda x: TRANSFORMS[transform](cwkernels.ni_cw, x), fullgraph=True, backend="aot_eager"
    )
    assert_close(compiled(x), TRANSFORMS[transform](reference.ni_cw, x))


def test_compile_with_a_changing_gamma(x):
    torch._dynamo.reset()
    compiled = torch.compile(
        lambda x, gamma: cwkernels.ni_cw(x, gamma=gamma), fullgraph=True, backend="aot_eager"
    )
    for gamma in *(0.9**step for step in range(1, 15)), x.new_tensor(0.4), x.new_tensor(0.5):
        assert_close(compiled(x, gamma), reference.ni_cw(x, gamma=gamma))
    assert compiled(x, x.new_tensor(-1.0)).isnan()


@pytest.mark.parametrize(
    "function",
    [
        lambda package, x: package.ni_cw(x, gamma=2 * cwkernels.silverman_gamma(x.shape[0])),
        lambda package, x: package.bhep(x, beta=x.shape[0] ** 0.1),
        lambda package, x: func.grad(make_gradient_norm(package.ni_cw))(x),
    ],
    ids=["gamma", "beta", "second_derivative"],
)
def test_compile_never_depends_on_n(device, function):
    torch._dynamo.reset()
    compiled = torch.compile(
        lambda x: function(cwkernels, x), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for n in 9, 20, 33:
            x = torch.randn(n, 3, dtype=torch.float64, device=device)
            assert_close(compiled(x), function(reference, x))


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_tensors_outlive_the_kernel_call_in_frames_that_dynamo_compiles(x):
    """After a graph break it compiles inner frames too, and frees their locals early."""
    reduction = make_static_reduction(Options("ni_cw_exact"), len(x), 0, 3, True)
    plan = get_plan(reduction, x, None)
    torch._dynamo.reset()
    compiled = torch.compile(
        lambda x: plan.run(reduction, x.T.contiguous().T, None, False, False)[0], backend="eager"
    )
    assert_close(compiled(x), reference.ni_cw(x))
    test = torch.compile(lambda x: cwkernels.normality_test(x, draws=19), backend="eager")
    assert test(x) == cwkernels.normality_test(x, draws=19)


class Model(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, x):
        return self.loss(x)


@pytest.mark.parametrize("strict", [False, True])
def test_export(x, strict):
    model, rows = Model(lambda x: stack_formulas(cwkernels, x)), torch.export.Dim("rows", min=5)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: rows},), strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    other = torch.randn(12, 3).to(x)
    expected = compute_value_and_grad(lambda x: stack_formulas(reference, x), other)
    for module in torch.export.load(file).module(), program.run_decompositions().module():
        assert_close(compute_value_and_grad(module, other), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", FORMULAS)
def test_meta_and_fake_tensors(device, name, dtype):
    loss, _ = bind_formula(name)

    def infer_shapes_and_dtypes(device):
        results = compute_value_and_grad(loss, torch.empty(2, 9, 3, dtype=dtype, device=device))
        return [(result.shape, result.dtype) for result in results]

    expected = [((2,), torch.promote_types(dtype, torch.float32)), ((2, 9, 3), dtype)]
    assert infer_shapes_and_dtypes("meta") == expected
    with FakeTensorMode():
        assert infer_shapes_and_dtypes(device) == expected


@pytest.mark.parametrize(
    "name", ["ni_cw", "cw_distance", "sigreg", "mmd", "energy_distance", "bhep", "bowman_foster"]
)
def test_operators(x, name):
    operator = getattr(torch.ops.cwkernels, name)
    second_inputs = (x[2:].cos(),) if name in ("mmd", "energy_distance") else ()
    for transform in (
        compute_value_and_grad,
        TRANSFORMS["vmap_grad"],
        TRANSFORMS["hessian"],
        TRANSFORMS["inference_mode"],
    ):
        actual = transform(lambda x: operator(x, *second_inputs), x)
        assert_close(actual, transform(lambda x: getattr(reference, name)(x, *second_inputs), x))
    arguments = x.float().requires_grad_(), *(y.float() for y in second_inputs)
    torch.library.opcheck(operator.profile if name == "ni_cw" else operator, arguments)


def test_operators_take_every_option(x):
    weights, y = torch.rand(8).to(x), x[2:].cos()
    options = {
        "kernel": "imq",
        "bandwidth": [1.0, 3.0],
        "unbiased": True,
        "weights": weights,
        "y_weights": weights[2:],
    }
    assert_close(torch.ops.cwkernels.mmd(x, y, **options), reference.mmd(x, y, **options))
    options = {"gamma": 0.3, "profile": "asymptotic", "weights": weights}
    assert_close(torch.ops.cwkernels.ni_cw(x, **options), reference.ni_cw(x, **options))
    program = torch.export.export(Model(torch.ops.cwkernels.ni_cw), (x,))
    assert_close(program.module()(x), reference.ni_cw(x, profile="exact"))


@pytest.mark.parametrize(
    "transform",
    [compute_value_and_grad, TRANSFORMS["grad"], TRANSFORMS["hessian"], TRANSFORMS["backward_through_vmap"]],
)
def test_a_target_from_inference_mode(x, transform):
    with torch.inference_mode():
        target, gamma = x[:5].cos(), x.new_tensor(0.3)
    expected = transform(lambda x: reference.cw_distance(x, target.clone(), gamma=0.3), x)
    for bandwidth in 0.3, gamma:
        assert_close(transform(lambda x, g=bandwidth: cwkernels.cw_distance(x, target, gamma=g), x), expected)
        assert_close(transform(lambda x, g=bandwidth: cwkernels.cw_distance(target, x, gamma=g), x), expected)


def test_opcheck_with_every_argument(x):
    batch, gamma = make_batch(x).requires_grad_(), x.new_tensor(0.3)
    torch.library.opcheck(torch.ops.cwkernels.ni_cw.profile, (batch, 0.3, "exact", x[:, 0] > 0))
    torch.library.opcheck(torch.ops.cwkernels.ni_cw.default, (x.bfloat16().T,))
    torch.library.opcheck(
        torch.ops.cwkernels._sweep, (batch, make_batch(x[:5]), gamma, None, "cw_exact", True, False)
    )


@pytest.mark.parametrize(("name", "dtype"), HALF_PRECISION_CASES)
def test_autocast_and_fast_matrix_products_change_nothing(device, name, dtype):
    (loss, _), x = bind_formula(name), torch.randn(200, 32, device=device)
    transforms = compute_value_and_grad, TRANSFORMS["functional_hvp"]
    expected = [transform(loss, x) for transform in transforms]
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, dtype):
            actual = [transform(loss, x) for transform in transforms]
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_one_half_type_under_autocast_to_the_other(device):
    x, y = torch.randn(2, 9, 3, device=device).half()
    with torch.autocast(device, torch.bfloat16):
        actual = func.grad(cwkernels.cw_distance)(x, y)
    assert torch.equal(actual, func.grad(cwkernels.cw_distance)(x, y))


def test_float16_under_a_grad_scaler(device):
    """Unscaled, these gradients are below float16's smallest normal number."""
    weights = (40 * torch.randn(512, 64, device=device)).half().float().requires_grad_()
    scaler, optimizer = torch.amp.GradScaler(device), torch.optim.SGD([weights], lr=0.1)
    scaler.scale(cwkernels.ni_cw(weights.half())).backward()
    scaler.unscale_(optimizer)
    expected = compute_reference("ni_cw", weights).gradient
    assert expected.abs().max() < torch.finfo(torch.float16).smallest_normal
    assert (weights.grad.cpu() - expected).norm() <= 1e-3 * expected.norm()
