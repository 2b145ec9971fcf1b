"""A model as a torch module: calling, exporting, single samples, compiled networks and the default dtype."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from cwkernels.train import evaluate, load, resume
from cwkernels.train.config import MODELS
from cwkernels.train.devices import use_default_dtype

NO_OUTPUT = {"progress": False, "pictures": False}


@pytest.fixture
def frame(table):
    frame = pd.DataFrame({"x": table[:, 0], "count": table[:, 2].round(), "site": list("abcd") * 25})
    frame.loc[::7, "x"] = np.nan
    return frame


@pytest.mark.parametrize(
    ("name", "data_name"), [("ae", "table"), ("cwae", "frame"), ("vae", "images"), ("fgan", "table")]
)
def test_calling_a_model_is_differentiable_and_exports(train, request, name, data_name):
    data = request.getfixturevalue(data_name)
    model = load(train(name, data).folder)
    x = model.sample_prior(90) if name == "fgan" else model.read_data(data)[0]
    if data_name == "table":
        x[-1] *= 100  # An outlier takes a branch that the example input does not.
    expected = model.decode(x if name == "fgan" else model.encode(x))
    output = model(x.requires_grad_())
    torch.testing.assert_close(output, expected, equal_nan=True)
    output.nansum().backward()
    assert x.grad.nan_to_num().any() and all(p.grad.isfinite().all() for p in model.decoder.parameters())

    x = x.detach()
    program = torch.export.export(model, (x[:4].clone(),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, "model.pt2")
    torch.testing.assert_close(torch.export.load("model.pt2").module()(x), expected, equal_nan=True)


@pytest.mark.parametrize("shape", [(5,), (3, 6, 7), (6, 7, 3), (6, 7)])
def test_a_single_sample_has_no_batch_dimension(train, shape):
    x = torch.rand(20, *shape)
    model = train("vae", x, epochs=1)
    z = model.encode(x)
    for sample in (x[3], x[3].numpy(), x[3].tolist()):
        torch.testing.assert_close(model.encode(sample), z[3])
    for output in (model.decode(z[3]), model(x[3])):
        torch.testing.assert_close(output, model.decode(z)[3])


@pytest.mark.parametrize("shape", [(), (6, 7)])
def test_a_batch_of_one_scalar_or_gray_image_stays_a_batch(train, shape):
    x = torch.rand(20, *shape)
    model = train("ae", x, epochs=1)
    assert model.encode(x[:1]).shape == (1, model.latent)


def test_a_pandas_row_is_matched_by_name(train, frame):
    model = train("ae", frame, epochs=1)
    for index in (3, 7):  # The second has a missing cell.
        torch.testing.assert_close(model.encode(frame.iloc[index, ::-1]), model.encode(frame)[index])


def test_resuming_with_another_learning_rate(train, table):
    def get_weights(model):
        return nn.utils.parameters_to_vector(model.parameters()).detach()

    start, step_lengths = get_weights(train("ae", table, batch_size=90)), []
    for changes in ({}, {"learning_rate": 1e-4}):
        run = train("ae", table, batch_size=90, learning_rate=1e-3).folder
        resume(run, table, **changes, **NO_OUTPUT)  # The change is stored for later calls.
        step_lengths.append((get_weights(resume(run, table, epochs=3, **NO_OUTPUT)) - start).norm().item())
    assert step_lengths[1] == pytest.approx(step_lengths[0] / 10, rel=0.01)
    assert load(run).config.learning_rate == 1e-4


def test_a_run_loads_into_compiled_and_plain_networks(train, table):
    def create_networks(wrap):
        return {"encoder": wrap(nn.Linear(5, 2)), "decoder": nn.Sequential(wrap(nn.Linear(2, 5)))}

    def compile_network(network):
        return torch.compile(network, backend="eager")

    model = train("ae", table, **create_networks(compile_network))
    for wrap in (compile_network, lambda network: network):
        torch.testing.assert_close(load(model.folder, **create_networks(wrap))(table), model(table))
    assert resume(model.folder, table, epochs=3, **create_networks(wrap), **NO_OUTPUT).epoch == 3


@pytest.mark.parametrize("name", MODELS)
def test_the_default_dtype_changes_no_result(train, frame, name):
    def use_model(dtype):
        def check_dtype(model, metrics):
            assert torch.get_default_dtype() == dtype

        with use_default_dtype(dtype):
            run = train(name, frame, epochs=1, on_epoch=check_dtype).folder
            resume(run, frame, epochs=2, on_epoch=check_dtype, **NO_OUTPUT)
            model = load(run)
            return evaluate(model, frame, samples=10), model.sample(5, torch.Generator().manual_seed(0))

    (scores, samples), (expected_scores, expected_samples) = map(use_model, (torch.float64, torch.float32))
    assert scores == expected_scores
    np.testing.assert_array_equal(samples, expected_samples)


def test_custom_networks_under_a_float64_default(train, table):
    with use_default_dtype(torch.float64):
        model = train("ae", table, encoder=nn.Linear(5, 2), decoder=nn.Linear(2, 5))
        loaded = load(model.folder, encoder=nn.Linear(5, 2), decoder=nn.Linear(2, 5))
        assert torch.equal(loaded.decode(loaded.encode(table)), model(table))


@pytest.mark.parametrize("name", ["cwae", "fgan"])
def test_a_model_that_version_0_1_pickled_gives_the_same_outputs(name):
    stored = torch.load(Path(__file__).parent / "stored" / "pickled_models.pt", weights_only=False)[name]
    for model in stored["model"], pickle.loads(pickle.dumps(stored["model"])):
        encoded = (model.encode if name == "cwae" else model.criticise)(stored["x"])
        torch.testing.assert_close(
            (encoded, model.decode(stored["z"])), (stored["encoded"], stored["decoded"])
        )
        assert model.sample(3).shape == stored["decoded"][:3].shape
