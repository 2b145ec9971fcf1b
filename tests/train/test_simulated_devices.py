"""What differs on GPUs, checked against mocks. test_devices.py has the tests on real ones."""

from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode

from cwkernels.train import energy_distance, frechet_distance, parzen_log_likelihood
from cwkernels.train.devices import seed_generators, select_device

MPS = torch.device("mps")


@pytest.mark.parametrize(
    ("name", "visible_count", "current_index", "local_rank", "expected"),
    [
        ("auto", 2, 1, None, "cuda:1"),
        ("cuda", 2, 0, None, "cuda:0"),
        ("cuda:0", 2, 1, "1", "cuda:0"),
        ("auto", 4, 0, "3", "cuda:3"),
        ("auto", 1, 0, "1", "cuda:0"),
        ("auto", 2, 0, "2", None),
        ("mps", 2, 0, None, None),
    ],
)
def test_device_selection(monkeypatch, name, visible_count, current_index, local_rank, expected):
    monkeypatch.setattr(
        torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda")
    )
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: visible_count)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: current_index)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if local_rank:
        monkeypatch.setenv("LOCAL_RANK", local_rank)
    if expected:
        assert select_device(name) == torch.device(expected)
    else:
        with pytest.raises(ValueError, match="device='cpu'"):
            select_device(name)


def test_seeding_changes_only_the_selected_gpu_and_restores_it(monkeypatch):
    states, current_indices = {0: "first", 1: "second"}, [0]

    @contextmanager
    def use_device_index(index):
        current_indices.append(index)
        yield
        current_indices.pop()

    monkeypatch.setattr(torch.accelerator, "device_index", use_device_index)
    monkeypatch.setattr(torch.cuda, "manual_seed", lambda seed: states.update({current_indices[-1]: seed}))
    monkeypatch.setattr(
        torch.cuda, "manual_seed_all", lambda seed: states.update(dict.fromkeys(states, seed))
    )
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: states[device.index])
    monkeypatch.setattr(
        torch.cuda, "set_rng_state", lambda state, device: states.update({device.index: state})
    )
    with seed_generators(torch.device("cuda:1"), 7):
        assert states == {0: "first", 1: torch.initial_seed()}
    assert states == {0: "first", 1: "second"}


class MpsTensor(torch.Tensor):
    """A CPU tensor that reports the device mps. The results of operations on it have the same class."""

    device = MPS


class SimulatedMps(TorchFunctionMode):
    """Implements transfers of `MpsTensor`, and raises as an Apple GPU does if one would be float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        devices = [each for each in args[1:] if isinstance(each, torch.device)]
        if function is torch.Tensor.cpu or (function is torch.Tensor.to and devices):
            result = args[0].as_subclass(MpsTensor if devices == [MPS] else torch.Tensor)
        else:
            result = function(*args, **kwargs or {})
        if isinstance(result, MpsTensor) and result.dtype == torch.float64:
            raise TypeError("the MPS framework doesn't support float64")
        return result


def test_float64_never_reaches_an_apple_gpu(train, table):
    normalizer, x = train("ae", table, epochs=1).normalizer, torch.tensor(table).float()
    scores = (energy_distance, frechet_distance, parzen_log_likelihood)
    expected_scores = [score(x[:50], x[50:]) for score in scores]
    with SimulatedMps():
        with pytest.raises(TypeError, match="float64"):
            x.to(MPS).sub(normalizer.mean)
        features = normalizer.normalize(x.to(MPS))
        restored = normalizer.denormalize(features)
        assert features.device == restored.device == MPS
        assert [score(x[:50].to(MPS), x[50:].to(MPS)) for score in scores] == expected_scores
        restored = restored.cpu()
    torch.testing.assert_close(restored, x)
