import pytest
import torch

from cwkernels.train import Config, cpu
from cwkernels.train.data import Normalizer
from cwkernels.train.models import FAMILIES

pytestmark = pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="no oneDNN")


@pytest.fixture(autouse=True)
def use_onednn_for_every_layer(monkeypatch):
    monkeypatch.setattr(cpu, "_is_onednn_faster", lambda: True)
    monkeypatch.setattr(cpu, "MIN_WEIGHT_COUNT", 1)
    monkeypatch.setattr(cpu, "MIN_MULTIPLY_COUNT", 1)
    torch.manual_seed(0)


def create_network(model, network_name, kind):
    config = Config(model, network=kind, latent=3, hidden=(20, 33, 9), channels=2)
    return FAMILIES[model].create_network(network_name, config, Normalizer((3, 29, 28)))


@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("kind", ["mlp", "conv"])
@pytest.mark.parametrize(
    ("model", "network_name"),
    [("vae", "encoder"), ("vae", "decoder"), ("fgan", "decoder"), ("fgan", "critic")],
)
def test_an_optimized_network_has_the_same_derivatives(set_threads, model, network_name, kind, second_order):
    set_threads(1)  # the longest sums, and so the largest rounding errors
    plain = create_network(model, network_name, kind)
    x = (torch.randn(3, 17).T if network_name == "decoder" else torch.rand(17, 3, 29, 28)).requires_grad_()
    leaves, grad_output = [x, *plain.parameters()], torch.randn(plain(x).shape[1:])

    def compute_derivatives(network):
        output = network(x)
        assert output.is_contiguous()
        gradients = torch.autograd.grad(
            output, leaves, grad_output.expand_as(output), create_graph=second_order
        )
        if second_order:
            squared_norm = sum(each.square().sum() for each in gradients)
            gradients = torch.autograd.grad(squared_norm, leaves, materialize_grads=True)
        return torch.cat([each.flatten() for each in (output, *gradients)])

    actual, expected = compute_derivatives(cpu.optimize_for_cpu(plain)), compute_derivatives(plain)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5 * expected.abs().max().item())


@pytest.mark.parametrize("thread_count", [1, 2])
def test_batch_norm_keeps_its_accuracy_on_a_full_batch(set_threads, thread_count):
    """A channels-last batch norm's error grows with the rows per thread."""
    set_threads(thread_count)
    plain = torch.nn.Sequential(
        torch.nn.Conv2d(8, 8, 1), torch.nn.BatchNorm2d(8), torch.nn.ConvTranspose2d(8, 8, 1)
    )
    x = torch.rand(128, 8, 32, 32)
    actual = cpu.optimize_for_cpu(plain)(x)
    torch.testing.assert_close(actual.double(), plain.double()(x.double()), rtol=0, atol=3e-6)


def test_a_nan_weight_reaches_the_output():
    network = create_network("ae", "encoder", "mlp")
    network[1].weight.data[0, 0] = torch.nan
    assert cpu.optimize_for_cpu(network)(torch.rand(4, 3, 29, 28)).isnan().all()


def test_autocast_reaches_the_layers():
    network, x = create_network("ae", "encoder", "mlp"), torch.rand(4, 3, 29, 28)
    with torch.autocast("cpu"):
        torch.testing.assert_close(cpu.optimize_for_cpu(network)(x), network(x), rtol=0, atol=0)
