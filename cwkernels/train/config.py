"""A run's settings. For a field that is None the model family selects a default, which the run stores."""

from dataclasses import KW_ONLY, dataclass

from .divergences import DIVERGENCES, divergence
from .options import check_options, list_options, option

MODELS = {
    "ae": "a plain autoencoder",
    "cwae": "an autoencoder whose latents are regularized towards N(0, I) by a normality index",
    "vae": "a variational autoencoder",
    "wae": "an autoencoder whose latents are regularized towards N(0, I) by an MMD",
    "fgan": "a generator against a critic, on any f-divergence",
}
CRAMER_WOLD_STATISTICS = ("ni_cw", "ni_cw_asymptotic", "cw")
STATISTICS = (*CRAMER_WOLD_STATISTICS, "bhep", "bowman_foster", "mardia")

_CWAE, _VAE, _FGAN = ("cwae",), ("vae",), ("fgan",)
_REGULARIZED = ("cwae", "vae", "wae")
_AUTOENCODERS = ("ae", *_REGULARIZED)
_SIZE_BOUNDS = (1, 16384)
_LEARNING_RATE_BOUNDS = (1e-12, 1e6)
_COUNT_BOUNDS = (1, 10**9)


@dataclass(frozen=True)
class Config:
    """The model and how to train it. `cwkernels train MODEL --help` describes each field."""

    model: str = "cwae"
    _: KW_ONLY
    epochs: int | None = option(
        None,
        int,
        "passes over the data (default: 10, or 20 for fgan; more for small data)",
        bounds=_COUNT_BOUNDS,
    )
    latent: int | None = option(
        None,
        int,
        "latent dimensions (default: 8; 64 if convolutional; 16 or 100 for fgan)",
        bounds=_SIZE_BOUNDS,
    )
    seed: int = option(0, int, "seed of the weights, the order and the noise", bounds=(0, 2**63 - 1))
    batch_size: int = option(128, int, "samples per step, over all ranks", bounds=(2, 10**9))
    learning_rate: float | None = option(
        None, float, "Adam's step size (default: 1e-3; less for some f-GANs)", bounds=_LEARNING_RATE_BOUNDS
    )
    weight_decay: float | None = option(
        None, float, "AdamW's decoupled weight decay (default: 0; more with a linear skip)", bounds=(0, 1e6)
    )
    schedule: str = option("constant", str, "learning rate schedule", choices=("constant", "cosine"))
    clip: float | None = option(
        None, float, "largest gradient norm, 0 for no limit (default: 0; 10 for fgan)", bounds=(0, 1e30)
    )
    held_out: float = option(
        0.1, float, "fraction of the training data on which each epoch is validated", bounds=(0.001, 0.9)
    )
    test_fraction: float = option(
        0.0, float, "fraction that only `evaluate` scores, for data without a test set", bounds=(0, 0.9)
    )
    validate_on_test: bool = option(
        False, bool, "if the data has a test set, validate on it and hold out no training rows"
    )

    network: str | None = option(
        None, str, "(default: conv for color or larger images, otherwise mlp)", choices=("mlp", "conv")
    )
    hidden: tuple[int, ...] | None = option(
        None,
        int,
        "MLP widths (default: 200 200 200; 128 128 or 256 512 for fgan)",
        bounds=_SIZE_BOUNDS,
        many=True,
    )
    channels: int = option(32, int, "channels of the outermost convolution", bounds=(1, 512))
    center_pixels: bool | None = option(
        None,
        bool,
        "make the networks' inputs and outputs relative to the mean image (default: on)",
    )
    linear_skip: bool | None = option(
        None,
        bool,
        "add PCA's maps to the networks (default: on for a table with over 64 features or 8 latents)",
        models=_AUTOENCODERS,
    )

    weight: float | None = option(
        None, float, "weight of the penalty (default: from the data)", bounds=(0, 1e30), models=_REGULARIZED
    )
    statistic: str | None = option(
        None,
        str,
        "normality index (default: ni_cw from 20 latents, cw below)",
        choices=STATISTICS,
        models=_CWAE,
    )
    gamma: float | None = option(
        None,
        float,
        "bandwidth of ni_cw or cw (default: Silverman's rule for the batch size)",
        bounds=(1e-6, 1e6),
        models=_CWAE,
    )
    log_index: bool = option(True, bool, "penalize the index's logarithm, not the index", models=_CWAE)
    likelihood: str = option(
        "gaussian", str, "squared error or cross-entropy", choices=("gaussian", "bernoulli"), models=_VAE
    )

    divergence: str = option("gan", str, "the f-divergence", choices=DIVERGENCES, models=_FGAN)
    divergence_parameter: float | None = option(
        None, float, "the weight of weighted_js or the order of alpha (default: 0.5)", models=_FGAN
    )
    updates: str = option(
        "single",
        str,
        "update critic and generator at once, or in turn",
        choices=("single", "alternating"),
        models=_FGAN,
    )
    critic_steps: int = option(
        1, int, "alternating critic steps per generator step", bounds=_COUNT_BOUNDS, models=_FGAN
    )
    generator_trick: bool = option(
        True, bool, "let the generator maximize g(V): trains better, but changes the divergence", models=_FGAN
    )
    instance_noise: float | None = option(
        None,
        float,
        "standard deviation of noise on the critic's inputs (default: 0; 0.7 on mixed tables)",
        bounds=(0, 1e6),
        models=_FGAN,
    )
    gradient_penalty: float | None = option(
        None,
        float,
        "weight of the critic's squared input gradient, 0 for none (default: from the data)",
        bounds=(0, 1e6),
        models=_FGAN,
    )
    ema_decay: float = option(
        0.995,
        float,
        "decay per step of the moving average of the generator's weights, 0 for no average",
        bounds=(0, 0.999999),
        models=_FGAN,
    )
    prior: str = option("normal", str, "the generator's noise", choices=("normal", "uniform"), models=_FGAN)
    critic_learning_rate: float | None = option(
        None,
        float,
        "(default: the generator's; 5 times that on tables)",
        bounds=_LEARNING_RATE_BOUNDS,
        models=_FGAN,
    )
    critic_hidden: tuple[int, ...] = option(
        (240, 240), int, "widths of the MLP critic", bounds=_SIZE_BOUNDS, many=True, models=_FGAN
    )

    device: str = option("auto", str, "a torch device; auto takes a GPU when there is one")
    bfloat16: bool = option(False, bool, "run the networks under bfloat16 autocast")
    compile: bool = option(False, bool, "run the networks through torch.compile")

    def __post_init__(self) -> None:
        if self.model not in MODELS:
            raise ValueError(f"unknown model {self.model!r}: choose from {', '.join(MODELS)}")
        check_options(self)
        for name, default, spec in list_options(self):
            if not spec.applies_to(self.model) and getattr(self, name) != default:
                raise ValueError(f"{name} is for {' and '.join(spec.models)}, not {self.model}")
        if self.critic_steps > 1 and self.updates == "single":
            raise ValueError("critic_steps above 1 needs updates='alternating' (--updates alternating)")
        if self.gamma is not None and self.statistic not in (None, *CRAMER_WOLD_STATISTICS):
            raise ValueError(f"gamma (--gamma) is for the statistics ni_cw and cw, not {self.statistic}")
        divergence(self.divergence, self.divergence_parameter)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read a file, where the file itself cannot say."""

    ignore: tuple[str, ...] = option(
        (), str, "table columns to leave out, by name or number from 1", many=True
    )
    categorical: tuple[str, ...] = option(
        (), str, "table columns whose values are categories, even if they are numbers", many=True
    )
    missing: tuple[str, ...] = option(
        (), str, "cells that mean a missing value, besides empty ones, NA, NaN and the like", many=True
    )
    decimal_comma: bool = option(False, bool, "the table writes 1,5 for 1.5")
    thousands: bool = option(False, bool, "the table writes 1,200 for 1200, or 1.200 with decimal commas")
    header: bool | None = option(None, bool, "whether the table has a row of names (default: if it is text)")
    keep_last_row: bool = option(
        False, bool, "the table's last row is a sample, even if it looks like totals"
    )
    encoding: str = option("utf-8", str, "the table's text encoding, such as cp1252 or utf-16")
    key: str | None = option(None, str, "the array to take from a .npz or .pt file that has several")
    image_size: int | None = option(
        None, int, "side to crop and resize image files to (default: own size, or up to 64)", bounds=(1, 1024)
    )
    white_level: int | None = option(
        None, int, "integer pixel value that is white (default: from the training data)", bounds=(1, 2**64)
    )

    def __post_init__(self) -> None:
        check_options(self)
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(
                f"encoding (--encoding) must name a text encoding, not {self.encoding!r}"
            ) from None
