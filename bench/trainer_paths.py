"""Times the trainer's commands, readers, steps and scores, each beside what a user would write instead."""

import gzip
import math
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

import cwkernels
from cwkernels.train import Config, Model, fit, parzen_log_likelihood
from cwkernels.train.data import read_samples
from cwkernels.train.models import FAMILIES
from cwkernels.train.models.ae import compute_reconstruction_error
from cwkernels.train.ranks import Ranks

from .report import Row, option_parser, tabulate
from .timing import Call, race

Case = tuple[str, str, Call, dict[str, Call]]  # the path, its input, our call and its baselines


def train_briefly(name: str, x: Tensor, directory: Path) -> Model:
    out = tempfile.mkdtemp(dir=directory)
    # The baseline's f-GAN step has no gradient penalty and no average.
    settings = {"gradient_penalty": 0, "ema_decay": 0} if name == "fgan" else {}
    return fit(Config(name, epochs=1, device="cpu", **settings), x, out=out, progress=False, pictures=False)


def measure_commands(directory: Path, quick: bool) -> Iterator[Row]:
    """Whole processes on small inputs. All have one baseline, so they are timed interleaved."""
    table = directory / "table.npy"
    np.save(table, np.random.default_rng(0).normal(size=(200, 5)))
    run = train_briefly("cwae", torch.from_numpy(np.load(table)), directory).folder
    lines = {"import torch": ["-c", "import torch"], "import cwkernels": ["-c", "import cwkernels"]}
    others = [["info"], ["normality", table], ["sample", run], ["encode", run, table]]
    for words in [["--help"], *([] if quick else [*others, ["evaluate", run, "--data", table]])]:
        lines[f"cwkernels {words[0]}"] = ["-m", "cwkernels", *words]
    start = partial(subprocess.run, check=True, capture_output=True)
    calls = {name: partial(start, [sys.executable, *line]) for name, line in lines.items()}
    seconds = race(calls, 0 if quick else 2)
    import_seconds = seconds.pop("import torch")
    for name, time in seconds.items():
        yield create_row(name, "200 × 5", time, {"import torch": import_seconds})


def create_array_cases(directory: Path, rows: int) -> Iterator[Case]:
    x, size = torch.rand(rows, 784), f"{rows} × 784"
    npy, npz, pt = (directory / f"x.{suffix}" for suffix in ("npy", "npz", "pt"))
    np.save(npy, x), np.savez(npz, x=x), torch.save(x, pt)
    yield ".npy", size, partial(read_samples, npy), {"np.load": partial(np.load, npy)}
    yield ".npz", size, partial(read_samples, npz), {"np.load": lambda: np.load(npz)["x"]}
    yield ".pt", size, partial(read_samples, pt), {"torch.load": partial(torch.load, pt)}

    idx = Path(tempfile.mkdtemp(dir=directory), "train-images-idx3-ubyte.gz")
    pixels = (x**8 * 255).byte().numpy()
    idx.write_bytes(gzip.compress(struct.pack(">4I", 0x803, rows, 28, 28) + pixels.tobytes(), 1))
    baseline = {"gzip": lambda: np.frombuffer(gzip.decompress(idx.read_bytes()), np.uint8, offset=16)}
    yield "IDX", size, partial(read_samples, idx.parent), baseline


def create_image_case(parent: Path, count: int, suffix: str, size: tuple[int, int]) -> Case:
    directory = Path(tempfile.mkdtemp(dir=parent))
    noise = np.random.default_rng(0).integers(256, size=(size[1] // 8, size[0] // 8, 3), dtype=np.uint8)
    first = directory / f"0{suffix}"
    Image.fromarray(noise).resize(size).save(first)
    for k in range(1, count):
        (directory / f"{k}{suffix}").write_bytes(first.read_bytes())

    def read_pixels(path: Path) -> np.ndarray:
        with Image.open(path) as image:
            image.draft(None, (128, 128))
            return np.asarray(ImageOps.fit(image, (64, 64)) if max(size) > 96 else image)

    baseline = {"Pillow loop": lambda: np.stack([read_pixels(path) for path in sorted(directory.iterdir())])}
    return (
        f"{suffix} directory",
        f"{count} of {size[0]} × {size[1]}",
        partial(read_samples, directory),
        baseline,
    )


def create_baseline_step(model: Model, x: Tensor) -> Call:
    """On the same networks, with fused Adam and the fused loss. It checks and logs nothing."""
    name, softplus = model.config.model, nn.functional.softplus
    networks = [model.critic, model.decoder] if name == "fgan" else [model]
    groups = [list(network.parameters()) for network in networks]
    optimizers = [torch.optim.Adam(group, 1e-3, fused=True) for group in groups]

    def losses() -> list[Tensor]:
        if name == "fgan":
            v_real, v_fake = model.critic(x), model.critic(model.decoder(torch.randn(len(x), model.latent)))
            return [softplus(-v_real).mean() + softplus(v_fake).mean(), softplus(-v_fake).mean()]
        z, penalty = model.encoder(x), 0
        if name == "cwae":
            penalty = (cwkernels.ni_cw if model.latent >= 20 else cwkernels.cw_distance)(z).log()
        if name == "vae":
            mean, log_variance = z.chunk(2, dim=1)
            z = mean + (log_variance / 2).exp() * torch.randn_like(mean)
            penalty = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / (2 * len(x))
        return [nn.functional.mse_loss(model.decoder(z), x, reduction="sum") / len(x) + penalty]

    def step() -> None:
        for loss, group, optimizer in zip(losses(), groups, optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward(inputs=group, retain_graph=group is not groups[-1])
            if name == "fgan":
                nn.utils.clip_grad_norm_(group, 10, foreach=True)
        for optimizer in optimizers:
            optimizer.step()

    return step


def create_step_cases(directory: Path, rows: int, shape: tuple[int, ...]) -> Iterator[Case]:
    x = torch.rand(rows, *shape)
    for name, family in FAMILIES.items():
        model, baseline_model = (train_briefly(name, x[:8], directory).train() for _ in range(2))
        step = partial(family.objective(model, Ranks(x.device)).step, x, 0)
        size = " × ".join(map(str, x.shape))
        yield (
            f"{name} step, {model.config.network}",
            size,
            step,
            {"plain torch": create_baseline_step(baseline_model, x)},
        )


def compute_baseline_parzen(samples: Tensor, points: Tensor) -> Tensor:
    """In float32, with the best of ten bandwidths and no cross-validation."""
    squared = torch.cdist(points, samples).square()
    widths = torch.logspace(-1, 0, 10).tolist()
    scores = [(squared / (-2 * w * w)).logsumexp(1).mean() - points.shape[1] * math.log(w) for w in widths]
    return max(scores)


def create_score_cases(directory: Path, rows: int) -> Iterator[Case]:
    x = torch.rand(rows, 1, 28, 28)
    model, pair = train_briefly("cwae", x[:8], directory), (x.flatten(1), torch.rand(rows // 10, 784))
    size = f"{rows} × {rows // 10} × 784"
    yield (
        "Parzen",
        size,
        partial(parzen_log_likelihood, *pair),
        {"logsumexp": partial(compute_baseline_parzen, *pair)},
    )
    baseline = torch.no_grad()(lambda: nn.functional.mse_loss(model.decoder(model.encoder(x)), x))
    yield (
        "reconstruction",
        f"{rows} × 784",
        partial(compute_reconstruction_error, model, x),
        {"plain torch": baseline},
    )


def create_cases(directory: Path, quick: bool) -> Iterator[Case]:
    for scale in [1] if quick else [10, 100]:
        yield from create_array_cases(directory, 300 * scale)
        yield create_image_case(directory, 50 * scale, ".png", (32, 32))
        yield create_image_case(directory, 2 * scale, ".jpg", (1024, 768))
        yield from create_score_cases(directory, 100 * scale)
    for shape in [(10,), (1, 28, 28), (3, 32, 32)]:
        yield from create_step_cases(directory, 8 if quick else 128, shape)
    if not quick:
        yield from create_step_cases(directory, 1280, (1, 28, 28))


def create_row(path: str, size: str, seconds: float, baselines: dict[str, float]) -> Row:
    baseline = min(baselines, key=baselines.__getitem__)
    times = {"ours_ms": 1e3 * seconds, "peer_ms": 1e3 * baselines[baseline]}
    return {
        "path": path,
        "input": size,
        "fastest_peer": baseline,
        **times,
        "ratio": baselines[baseline] / seconds,
    }


def measure_paths(quick: bool) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        yield from measure_commands(Path(directory), quick)
        for path, size, call, baselines in create_cases(Path(directory), quick):
            seconds = race({"cwkernels": call, **baselines}, 0 if quick else 0.4)
            yield create_row(path, size, seconds.pop("cwkernels"), seconds)


if __name__ == "__main__":
    options = option_parser(__doc__).parse_args()
    torch.manual_seed(0)
    tabulate(measure_paths(options.quick), options.out / "trainer_paths.csv")
