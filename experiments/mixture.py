"""One Gaussian fitted to a mixture of two by f-GAN, beside the best fit by quadrature."""

from collections.abc import Sequence
from pathlib import Path

import torch
from scipy.optimize import minimize
from torch import Tensor, nn
from torch.distributions import Categorical, MixtureSameFamily, Normal

from cwkernels.train import Config, divergence

from .figures import panels
from .harness import PLAIN_FGAN, Results, Row, options, train

NAMES = ("kl", "reverse_kl", "js", "jeffrey", "pearson")
SHARES, MEANS, VARIANCES = torch.tensor([[0.33, 0.67], [-1, 2], [0.0625, 2]], dtype=torch.float64)
MIXTURE = MixtureSameFamily(Categorical(SHARES), Normal(MEANS, VARIANCES.sqrt()))
GRID = torch.linspace(-20, 20, 4001, dtype=torch.float64)
BATCH = 1024
STEPS_PER_EPOCH = 500
STEPS = 5000


def normal_density(mu: float, sigma: float) -> Tensor:
    return Normal(mu, sigma).log_prob(GRID).exp()


def integral(name: str, mu: float, sigma: float) -> float:
    """D_f(mixture || N(mu, sigma²))."""
    p, q = MIXTURE.log_prob(GRID).exp(), normal_density(mu, sigma)
    return float(torch.trapezoid(q * divergence(name).f(p / q), GRID))


def best_fit(name: str) -> Row:
    best = minimize(lambda point: integral(name, *point), (1, 2), method="Nelder-Mead")
    return {"best_bound": float(best.fun), "best_mu": float(best.x[0]), "best_sigma": float(best.x[1])}


def learned_fit(name: str, steps: int = STEPS, seed: int = 0) -> Row:
    torch.manual_seed(seed)
    critic = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    generator = nn.Linear(1, 1)
    # In standardised units: about N(0.1, 2.4²). Pearson's divergence is infinite for a narrow start.
    nn.init.constant_(generator.weight, 1.3)
    nn.init.constant_(generator.bias, -0.5)
    epochs = max(1, steps // STEPS_PER_EPOCH)
    rows = BATCH * steps // epochs
    config = Config(
        "fgan",
        divergence=name,
        generator_trick=False,
        latent=1,
        batch_size=BATCH,
        epochs=epochs,
        learning_rate=2e-3,
        critic_learning_rate=1e-2,
        schedule="cosine",
        held_out=0.5,
        seed=seed,
        device="cpu",
        **PLAIN_FGAN,
    )
    model = train(config, MIXTURE.sample((2 * rows,)), decoder=generator, critic=critic)
    mu, mu_plus_sigma = model.decode([[0.0], [1.0]]).flatten().tolist()
    bound = divergence(name).bound(
        model.criticise(MIXTURE.sample((rows,))), model.criticise(model.sample(rows))
    )
    return {"bound": float(bound), "mu": mu, "sigma": abs(mu_plus_sigma - mu)}


def run(name: str, steps: int, seed: int) -> Row:
    fit = learned_fit(name, steps, seed)
    return fit | best_fit(name) | {f"by_{judge}": integral(judge, fit["mu"], fit["sigma"]) for judge in NAMES}


def draw(path: Path, fits: list[Row]) -> None:
    with panels(path, 1, 1, (7, 3.4)) as axes:
        ax = axes[0, 0]
        ax.fill_between(GRID, MIXTURE.log_prob(GRID).exp(), color="0.85", label="mixture")
        for fit in fits:
            ax.plot(GRID, normal_density(fit["mu"], fit["sigma"]), label=fit["name"])
            ax.plot(GRID, normal_density(fit["best_mu"], fit["best_sigma"]), "k:", linewidth=0.8)
        ax.plot([], "k:", linewidth=0.8, label="best fits")
        ax.set(xlim=(-5, 7), ylim=(0, None), xlabel="x", ylabel="density")
        ax.legend()


def main(arguments: Sequence[str] | None = None) -> None:
    given = options(__doc__, arguments)
    results = Results(given.out / "mixture.csv")
    fits = [results.measure(run, name=name, steps=20 if given.quick else STEPS, seed=0) for name in NAMES]
    draw(given.out / "mixture.png", fits)


if __name__ == "__main__":
    main()
