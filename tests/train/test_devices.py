"""Each model trains on every device, and its run resumes in a process that sees no GPU."""

import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from cwkernels.train import load, resume
from cwkernels.train.checkpoint import read_checkpoint, read_metrics
from cwkernels.train.config import MODELS


def hide_gpus():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA reads it at initialization, which has not happened yet.
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def cpu_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), hide_gpus) as pool:
        yield pool


def resume_on_cpu(run_directory, data):
    assert not torch.cuda.is_available()
    return resume(run_directory, data, epochs=3, device="cpu", progress=False, pictures=False).device.type


def get_adam_step_counts(run_directory):
    optimizers = read_checkpoint(run_directory).optimizer_states.values()
    return {int(state["step"]) for optimizer in optimizers for state in optimizer["state"].values()}


@pytest.mark.parametrize("network", ["mlp", "conv"])
@pytest.mark.parametrize("model", MODELS)
def test_run_resumes_without_a_gpu(device, model, network, train, table, cpu_process, tmp_path):
    data = table if network == "mlp" else torch.randint(256, (40, 3, 28, 28), dtype=torch.uint8)
    # In a cwae, 4 latents select cw_distance and 24 select ni_cw.
    settings = {"latent": 4} if network == "mlp" else {"latent": 24, "channels": 4}
    run_directory = tmp_path / "run"
    trained = train(model, data, device=device, network=network, out=run_directory, **settings)
    assert trained.device.type == device
    expected_weights = {name: tensor.cpu() for name, tensor in trained.state_dict().items()}
    torch.testing.assert_close(dict(load(run_directory).state_dict()), expected_weights, rtol=0, atol=0)
    first_metrics, (step_count,) = read_metrics(run_directory), get_adam_step_counts(run_directory)

    assert cpu_process.submit(resume_on_cpu, run_directory, data).result(180) == "cpu"

    metrics = read_metrics(run_directory)
    assert metrics[:2] == first_metrics and [epoch["epoch"] for epoch in metrics] == [1, 2, 3]
    assert all(math.isfinite(value) for value in metrics[-1].values())
    assert get_adam_step_counts(run_directory) == {step_count // 2 * 3}
    decoder = load(run_directory).decoder
    assert not torch.equal(next(decoder.parameters()), next(trained.decoder.parameters()).cpu())


@pytest.mark.parametrize("bfloat16", [False, True])
def test_cwae_loss_decreases(device, bfloat16, train, table):
    trained = train("cwae", table, device=device, epochs=8, learning_rate=0.01, bfloat16=bfloat16)
    first, *_, last = read_metrics(trained.folder)
    assert last["reconstruction"] < 0.8 * first["reconstruction"]
    assert last["index"] < 0.8 * first["index"]


@pytest.mark.parametrize("model", ["cwae", "fgan"])
def test_a_mixed_table_is_sampled_and_decoded_on_any_device(device, model, train, table):
    trained = train(model, table.round(), device=device)
    assert trained.normalizer.is_mixed
    samples = trained.sample(5, torch.Generator(device).manual_seed(0))
    latents = trained.encode(samples) if model == "cwae" else trained.sample_prior(5, device)
    for rows in (samples, trained.decode(latents)):
        assert rows.device.type == device and torch.equal(rows, rows.round().clamp(2, 15))


def test_plots_are_saved_from_any_device(device, train, images):
    trained = train("vae", images, device=device, pictures=True)
    assert {"latents", "reconstructions", "samples"} <= {path.stem for path in trained.folder.glob("*.png")}


def test_a_run_stores_cpu_tensors_and_leaves_the_generators_unchanged(device, train, table):
    def get_generator_states():
        return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if device == "cuda" else ())]

    def record_location(storage, location):
        locations.add(location)
        return storage

    expected_states, locations = get_generator_states(), set()
    run_directory = train("fgan", table, device=device).folder
    torch.testing.assert_close(get_generator_states(), expected_states)
    for name in ("checkpoint.pt", "best.pt"):
        torch.load(run_directory / name, map_location=record_location)
    assert locations == {"cpu"}
