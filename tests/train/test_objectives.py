"""What one step computes, and how custom networks, penalties and callbacks take part in it."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from cwkernels import reference
from cwkernels.train import Autoencoder, StopTraining, divergence, load, resume
from cwkernels.train.checkpoint import read_checkpoint, read_metrics
from cwkernels.train.networks import ClampedPixelOutput
from cwkernels.train.ranks import Ranks

NO_OUTPUT = {"progress": False, "pictures": False}
STORED_RUNS = Path(__file__).parent / "stored"


def create_objective(model):
    return model.family.objective(model, Ranks(torch.device("cpu")))


class ConstantPenalty(Autoencoder):
    def penalty(self, code):
        return 3.0, {}


@pytest.mark.parametrize(
    ("name", "weight", "expected"), [("cwae", 1000, 3000), ("cwae", None, 3), ("ae", None, 3)]
)
def test_the_weight_multiplies_a_custom_penalty(train, table, name, weight, expected):
    metrics = read_metrics(train(name, table, weight=weight, objective=ConstantPenalty).folder)[-1]
    assert metrics["loss"] - metrics["reconstruction"] == pytest.approx(expected, rel=1e-5)


def test_a_custom_penalty_of_format_1_stays_unweighted():
    shutil.copytree(STORED_RUNS / "cwae", "run")
    torch.save(torch.load("run/checkpoint.pt") | {"objective": "ConstantPenalty"}, "run/checkpoint.pt")
    for epochs in (2, 3):  # The second call reads format 2.
        model = resume(
            "run",
            np.load(STORED_RUNS / "cwae.npz")["data"],
            objective=ConstantPenalty,
            epochs=epochs,
            **NO_OUTPUT,
        )
        metrics = read_metrics(model.folder)[-1]
        assert model.config.weight != 1 and metrics["loss"] - metrics["reconstruction"] == pytest.approx(3)


@pytest.mark.parametrize("name", ["cwae", "fgan", "ae-images"])
def test_a_run_of_format_1_has_none_of_the_later_defaults(name):
    config = load(STORED_RUNS / name).config
    assert not (config.center_pixels or config.linear_skip or config.weight_decay or config.gradient_penalty)
    assert name != "fgan" or config.ema_decay == 0


@pytest.mark.parametrize(("statistic", "function"), [("cw", "cw_distance"), ("ni_cw", "ni_cw")])
def test_gamma_sets_the_bandwidth(train, images, statistic, function):
    model = train("cwae", images, statistic=statistic, gamma=2.5)
    expected = getattr(reference, function)(model.encode(images).double(), gamma=2.5)
    assert create_objective(model).step(images / 255, 0)["index"] == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize("weight_decay", [None, 2])
def test_weight_decay_is_decoupled(train, table, weight_decay):
    model = train("ae", table, weight_decay=weight_decay)
    weights = model.encoder[1].weight
    # Column 3 is constant, so its weights have no gradient. The run has 5 steps an epoch.
    initial = weights[:, 3].clone()
    final = resume(model.folder, table, epochs=3, **NO_OUTPUT).encoder[1].weight[:, 3]
    torch.testing.assert_close(final, initial * (1 - 1e-3 * (weight_decay or 0)) ** 5)


@pytest.mark.parametrize(("name", "clip"), [("ae", 0), ("ae", 1), ("fgan", 10)])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_nonfinite_gradient_raises_before_any_update(train, table, name, clip, value):
    model = train(name, table, clip=clip)
    expected = copy.deepcopy(list(model.parameters()))
    next(model.decoder.parameters()).register_hook(lambda gradient: gradient + value)
    with pytest.raises(FloatingPointError, match="gradient norm is"):
        create_objective(model).step(torch.randn(16, 5), 0)
    torch.testing.assert_close(list(model.parameters()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("updates", ["single", "alternating"])
def test_the_gradient_penalty_of_a_linear_critic_is_its_squared_weight(train, table, updates):
    critic = nn.Linear(5, 1)
    model = train("fgan", table, divergence="kl", gradient_penalty=3, clip=0, updates=updates, critic=critic)
    initial, x = copy.deepcopy(model), torch.randn(16, 5)
    torch.manual_seed(1)
    logged = create_objective(model).step(x, 0)

    torch.manual_seed(1)
    bound = divergence("kl").bound(
        initial.critic(x), initial.critic(initial.decoder(initial.sample_prior(16)))
    )
    penalty = initial.critic.weight.square().sum()
    assert logged["gradient_penalty"] == pytest.approx(penalty.item())
    torch.testing.assert_close(
        critic.weight.grad, torch.autograd.grad(3 * penalty - bound, initial.critic.weight)[0]
    )


class AttentionCritic(nn.Linear):
    def forward(self, x):
        tokens = x[:, None, :, None].expand(-1, -1, -1, 8).contiguous()
        return super().forward(
            nn.functional.scaled_dot_product_attention(tokens, tokens, tokens).mean(3)[:, 0]
        )


class OnceDifferentiableIdentity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad_output):
        return grad_output


class OnceDifferentiableCritic(nn.Linear):
    def forward(self, x):
        return super().forward(OnceDifferentiableIdentity.apply(x))


def test_a_critic_with_attention_takes_the_gradient_penalty(train, table):
    assert read_metrics(train("fgan", table, critic=AttentionCritic(5, 1)).folder)[-1]["gradient_penalty"] > 0


def test_a_critic_without_a_second_derivative_needs_the_penalty_off(train, table):
    with pytest.raises(ValueError, match="second derivative: pass gradient_penalty=0"):
        train("fgan", table, critic=OnceDifferentiableCritic(5, 1))
    assert not Path("runs").exists()
    assert train("fgan", table, critic=OnceDifferentiableCritic(5, 1), gradient_penalty=0).epoch == 2


@pytest.mark.parametrize("gradient_penalty", [None, 0])
def test_an_fgan_trains_compiled_networks(train, table, monkeypatch, gradient_penalty):
    # aot_eager has the same donated buffers and the same lack of a second derivative as Inductor.
    compile_network = torch.compile
    monkeypatch.setattr(torch, "compile", lambda network: compile_network(network, backend="aot_eager"))
    critic = nn.Sequential(nn.Linear(5, 8), nn.ELU(), nn.LayerNorm(8), nn.Linear(8, 1))
    settings = {"gradient_penalty": gradient_penalty, "epochs": 1}
    for eager, compiled in (({}, {}), ({"critic": copy.deepcopy(critic)}, {"critic": torch.compile(critic)})):
        expected = read_metrics(train("fgan", table, **eager, **settings).folder)[0]
        actual = read_metrics(train("fgan", table, compile=True, **compiled, **settings).folder)[0]
        assert actual["bound"] == pytest.approx(expected["bound"], abs=1e-4)


def test_the_average_covers_a_compiled_generator(train, table):
    generator = nn.Linear(2, 5)
    compiled = torch.compile(copy.deepcopy(generator), backend="eager")
    for decoder in (generator, compiled):
        train("fgan", table, latent=2, decoder=decoder, epochs=1)
    torch.testing.assert_close(compiled.weight, generator.weight)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_clamp_passes_the_gradient_of_a_saturated_pixel(compiled):
    layer, x = ClampedPixelOutput((3,)), torch.tensor([[-2.0, 0.5, 3.0]], requires_grad=True)
    output = (torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer)(x)
    assert output.tolist() == [[0, 0.5, 1]] and torch.autograd.grad(output.sum(), x)[0].tolist() == [
        [1, 1, 1]
    ]


def test_the_generator_is_the_moving_average_of_an_unaveraged_run(train, table):
    # An epoch is one step, and the average does not affect training.
    history, settings = [], {"batch_size": 90, "epochs": 14, "learning_rate": 0.01, "critic_hidden": (4,)}
    train(
        "fgan",
        table,
        ema_decay=0,
        on_epoch=lambda m, _: history.append(copy.deepcopy(m.decoder.state_dict())),
        **settings,
    )
    averaged = load(train("fgan", table, ema_decay=0.5, **settings).folder).decoder.state_dict()
    for name in ("0.weight", "1.running_var", "3.bias"):
        expected = 0
        for index, weights in enumerate(history):
            decay = min(0.5, index / (index + 9))
            expected = decay * expected + (1 - decay) * weights[name]
        torch.testing.assert_close(averaged[name], expected)


def create_encoder(freeze):
    encoder = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    if freeze == "eval mode":
        encoder[1].eval()
    else:
        encoder.eval()[1].requires_grad_(False)
    return encoder


@pytest.mark.parametrize("freeze", ["eval mode", "no gradients"])
def test_a_frozen_batch_norm_stays_frozen(train, table, freeze):
    encoder = create_encoder(freeze)
    run_directory = train("cwae", table, encoder=encoder).folder
    resume(run_directory, table, epochs=3, encoder=encoder, **NO_OUTPUT)  # `fit` left all of it in eval mode.
    assert torch.equal(encoder[1].running_mean, torch.zeros(4)) and encoder[1].num_batches_tracked == 0
    assert encoder[2].num_batches_tracked == 15


@pytest.mark.parametrize("name", ["cwae", "fgan"])
def test_a_run_stopped_by_on_epoch_is_complete_and_resumes(train, table, name):
    def stop_after_two_epochs(model, metrics):
        if metrics["epoch"] == 2:
            raise StopTraining
        return True  # The return value has no effect.

    mixed_table = table.round()
    stopped = train(name, mixed_table, epochs=4, on_epoch=stop_after_two_epochs)
    assert stopped.epoch == read_checkpoint(stopped.folder).epoch == 2
    expected, actual = (
        model.sample(5, torch.Generator().manual_seed(0))
        for model in (train(name, mixed_table, epochs=2), load(stopped.folder))
    )
    assert torch.equal(actual, expected)
    resumed, uninterrupted = (
        resume(stopped.folder, mixed_table, **NO_OUTPUT),
        train(name, mixed_table, epochs=4),
    )
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


def test_a_run_of_format_1_keeps_the_asymptotic_profile():
    shutil.copytree(STORED_RUNS / "cwae", "run")
    stored = torch.load("run/checkpoint.pt")
    stored["config"]["statistic"] = "ni_cw"
    torch.save(stored, "run/checkpoint.pt")
    data = np.load(STORED_RUNS / "cwae.npz")["data"]
    model = resume("run", data, epochs=2, **NO_OUTPUT)
    latents = model.encode(data)
    expected = reference.ni_cw(latents.double(), profile="asymptotic")
    assert create_objective(load("run")).penalty(latents)[1]["index"].item() == pytest.approx(
        expected.item(), rel=1e-4
    )


def test_wae_penalty_is_the_mmd_to_normal_draws(train, table):
    objective, latents = create_objective(train("wae", table, latent=3)), 2 * torch.randn(40, 3)
    torch.manual_seed(1)
    bandwidths = [(6 * factor) ** 0.5 for factor in (0.1, 0.2, 0.5, 1, 2, 5, 10)]
    expected = reference.mmd(latents, torch.randn(40, 3), kernel="imq", bandwidth=bandwidths, unbiased=True)
    torch.manual_seed(1)
    assert objective.penalty(latents)[0].item() == pytest.approx(expected.item(), rel=1e-4)
