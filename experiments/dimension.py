"""Power and gradient size of the normality statistics as the dimension grows."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

import cwkernels

from .figures import panels
from .harness import Results, Row, options

ROWS = 128
LEVEL = 0.05
GRADIENT_SAMPLES = 21
TESTS = ("cw", "bhep", "bowman_foster", "mardia_skewness", "mardia_kurtosis")


def heavy_tails(x: Tensor, freedom: int = 30) -> Tensor:
    """Student's t with unit covariance."""
    return x * ((freedom - 2) / torch.randn(*x.shape[:-1], freedom).square().sum(-1, keepdim=True)).sqrt()


# Each turns normal samples [B, N, D] into samples of another distribution.
ALTERNATIVES: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": lambda x: x,
    "mean moved by 0.5": lambda x: x + 0.5 / x.shape[-1] ** 0.5,
    "every coordinate twice": lambda x: x[..., ::2].repeat(1, 1, 2),
    "heavy tails": heavy_tails,
    "uniform cube": lambda x: 3**0.5 * (x / 2**0.5).erf(),
    "sphere": lambda x: x.shape[-1] ** 0.5 * x / x.norm(dim=-1, keepdim=True),
}
LOSSES: dict[str, Callable[[Tensor], Tensor]] = {
    "cw": cwkernels.cw_distance,
    "bhep": cwkernels.bhep,
    "bowman_foster": cwkernels.bowman_foster,
    "mardia_skewness": lambda x: cwkernels.mardia(x).skewness,
    "mardia_kurtosis": lambda x: cwkernels.mardia(x).kurtosis,
    "ni_cw": lambda x: cwkernels.ni_cw(x, profile="asymptotic"),
    "bhep, beta = D^-1/2": lambda x: cwkernels.bhep(x, beta=x.shape[-1] ** -0.5),
}


def power(alternative: str, dimension: int, trials: int, draws: int) -> Row:
    torch.manual_seed(dimension)
    x = ALTERNATIVES[alternative](torch.randn(trials, ROWS, dimension))
    tests = {name: cwkernels.normality_test(x, statistic=name, whiten=False, draws=draws) for name in TESTS}
    return {
        name: float((torch.as_tensor(test.pvalue) <= LEVEL).float().mean()) for name, test in tests.items()
    }


def gradient_norms(dimension: int) -> Row:
    """Medians over normal batches, in float64 so that a small norm is not an underflow."""
    torch.manual_seed(dimension)
    x = torch.randn(GRADIENT_SAMPLES, ROWS, dimension, dtype=torch.float64, requires_grad=True)
    gradients = {name: torch.autograd.grad(loss(x).sum(), x)[0] for name, loss in LOSSES.items()}
    return {name: float(each.norm(dim=(1, 2)).median()) for name, each in gradients.items()}


def draw(folder: Path, powers: list[Row], gradients: list[Row]) -> None:
    dimensions = [row["dimension"] for row in gradients]
    with panels(folder / "dimension.png", 2, 4, (3, 2.8)) as axes:
        *power_axes, gradient_axes, key = axes.flat
        for ax, alternative in zip(power_axes, ALTERNATIVES, strict=True):
            for name in TESTS:
                ax.plot(dimensions, [row[name] for row in powers if row["alternative"] == alternative], ".-")
            ax.set(title=alternative, ylabel="share rejected at 5%", ylim=(-0.03, 1.03))
        for name in LOSSES:
            gradient_axes.semilogy(dimensions, [row[name] for row in gradients], ".-", label=name)
        gradient_axes.set(title="gradient on normal data", ylabel="norm", ylim=(1e-20, 1e5))
        for ax in (*power_axes, gradient_axes):
            ax.set_xscale("log")
            ax.set_xticks(dimensions, map(str, dimensions))
            ax.set_xticks([], minor=True)
            ax.set_xlabel("D")
        key.legend(*gradient_axes.get_legend_handles_labels(), loc="center")
        key.axis("off")


def main(arguments: Sequence[str] | None = None) -> None:
    given = options(__doc__, arguments)
    dimensions, trials, draws = ((2, 64), 20, 99) if given.quick else ([2**k for k in range(1, 9)], 500, 1999)
    powers, gradients = (Results(given.out / f"dimension_{name}.csv") for name in ("power", "gradient"))
    for dimension in dimensions:
        gradients.measure(gradient_norms, dimension=dimension)
        for alternative in ALTERNATIVES:
            powers.measure(power, alternative=alternative, dimension=dimension, trials=trials, draws=draws)
    draw(given.out, powers.rows, gradients.rows)


if __name__ == "__main__":
    main()
