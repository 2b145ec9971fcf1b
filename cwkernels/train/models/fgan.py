"""The f-GAN. Its generator is the network named `decoder`."""

import statistics
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..config import Config
from ..data import Normalizer, Split
from ..divergences import divergence
from ..moving_average import WeightAverage
from ..networks import (
    CenterPixels,
    Float32Sigmoid,
    SigmoidPixelOutput,
    ToSignedRange,
    create_decoder_layers,
    create_encoder_layers,
    use_eval_mode,
)
from ..objective import Objective
from ..ranks import Ranks
from .family import (
    MIN_DIAGNOSED_STEP_COUNT,
    Family,
    PlotData,
    create_generator,
    fill_defaults,
    fill_shared_defaults,
    initialize_pixel_transforms,
    round_default,
    select_training_rows,
)

if TYPE_CHECKING:
    from ..model import Model

ENDPOINT_COUNT = 20
CENTERED_PIXEL_STD = 0.5
DIAGNOSIS_SAMPLE_COUNT = 500
MIN_VARIANCE_RATIO = 0.01
MAX_ERROR_RATIO = 25
MIN_GENERATOR_SIGNAL = 1e-3  # It is 0.5 to 1 where V is near 0.


class FGan(Objective):
    players: ClassVar = {"critic": ("critic",), "generator": ("decoder",)}
    betas = (0.5, 0.999)

    def __init__(self, model: "Model", ranks: Ranks) -> None:
        super().__init__(model, ranks)
        self.divergence = divergence(self.config.divergence, self.config.divergence_parameter)
        self.average = WeightAverage(model.decoder, self.config.ema_decay)
        if self.config.gradient_penalty and "critic" in model.custom_networks:
            self._require_second_derivative()

    def _require_second_derivative(self) -> None:
        x = torch.zeros(2, *self.model.normalizer.network_shape, device=self.ranks.device, requires_grad=True)
        try:
            with use_eval_mode(self.model.critic), torch.enable_grad():
                # Without `inputs=`, which would skip the error node of a `once_differentiable` function.
                self._compute_gradient_penalty([x], self.call("critic", x)).backward()
        except RuntimeError as error:
            raise ValueError(
                "the gradient penalty needs the critic's second derivative: "
                f"pass gradient_penalty=0 to train without it ({str(error).splitlines()[0]})"
            ) from error

    def prepare_network(self, network_name: str, network: nn.Module) -> Callable[[Tensor], Tensor]:
        if network_name != "critic":
            return super().prepare_network(network_name, network)
        # A step differentiates the critic more than once, which a compiled graph does not support.
        if "critic" in self.model.custom_networks:
            call_eagerly = torch.compiler.set_stance("force_eager")(network.__call__)
            # The fused attention kernels have no second derivative.
            return (
                sdpa_kernel(SDPBackend.MATH)(call_eagerly) if self.config.gradient_penalty else call_eagerly
            )
        if self.config.compile or (self.config.gradient_penalty and self.config.network == "mlp"):
            return network  # The oneDNN layers of `optimize_for_cpu` have no second derivative of their own.
        return super().prepare_network(network_name, network)

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"generator_weights": self.average.inactive_tensors}

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        self.average.load_inactive_tensors(state.get("generator_weights", []))

    def start_epoch(self) -> None:
        super().start_epoch()
        self.average.swap_tensors()

    def finish_epoch(self) -> None:
        super().finish_epoch()
        self.average.swap_tensors()

    def step(self, x: Tensor, number: int) -> dict[str, float]:
        is_single = self.config.updates == "single"
        with torch.set_grad_enabled(is_single):
            fake = self._generate_samples(len(x))
        if self.config.gradient_penalty:
            x, fake = x.detach().requires_grad_(), fake.requires_grad_()
        v_real, v_fake = self._call_critic(x), self._call_critic(fake)
        bound = self.divergence.bound(v_real, v_fake)
        critic_loss, loss_terms = (
            -bound,
            {
                "bound": bound,
                "generator_loss": self._compute_generator_loss(v_fake),
                "real_rate": self.divergence.calls_real(v_real).float().mean(),
                "fake_rate": 1 - self.divergence.calls_real(v_fake).float().mean(),
            },
        )
        if self.config.gradient_penalty:
            penalty = self._compute_gradient_penalty([x, fake], torch.cat([v_real, v_fake]))
            critic_loss = critic_loss + self.config.gradient_penalty * penalty
            loss_terms["gradient_penalty"] = penalty
        if is_single:
            logged = self.update(loss_terms, critic=critic_loss, generator=loss_terms["generator_loss"])
        else:
            logged = self.update(loss_terms, critic=critic_loss)
            if (number + 1) % self.config.critic_steps:
                return logged
            loss = self._compute_generator_loss(self._call_critic(self._generate_samples(len(x))))
            self.update({"generator_loss": loss}, generator=loss)
        self.average.update_average(number // self.config.critic_steps)
        return logged

    def _compute_gradient_penalty(self, inputs: list[Tensor], v: Tensor) -> Tensor:
        """The mean of |∇ₓ (V + g(V)) / 2|² over real and generated samples.

        Neither term suffices alone. Where g saturates, as for `total_variation`, a penalty on g(V) vanishes,
        and where g is exponential, as for `neyman`, the bound outweighs a penalty on V.
        """
        penalized = (v + self.divergence.activation(v)).sum() / 2
        gradients = torch.autograd.grad(penalized, inputs, create_graph=True)
        return torch.stack([gradient.square().sum() for gradient in gradients]).sum() / len(v)

    def diagnose_collapse(self, split: Split, step_count: int) -> str | None:
        model, config, real = self.model, self.config, select_training_rows(split)
        variance = float(real.var(0).sum())
        if step_count // config.critic_steps < MIN_DIAGNOSED_STEP_COUNT or variance == 0:
            return None
        z = model.sample_prior(DIAGNOSIS_SAMPLE_COUNT, generator=create_generator())
        fake = model.apply_in_chunks(model.decoder, z)
        variance_ratio = float(fake.var(0).sum()) / variance
        error_ratio = float((fake - real.mean(0)).square().sum()) / len(fake) / variance
        if variance_ratio < MIN_VARIANCE_RATIO:
            symptom = f"the generator collapsed: its samples have {variance_ratio:.2g} of the data's variance"
        elif not error_ratio < MAX_ERROR_RATIO:
            symptom = f"training diverged: the samples' spread is {error_ratio**0.5:.3g} times the data's"
        elif self._compute_generator_signal(fake) < MIN_GENERATOR_SIGNAL:
            symptom = "the critic is saturated and gives the generator no gradient"
        else:
            return None
        return (
            f"{symptom}; try a gradient_penalty (--gradient-penalty) above {config.gradient_penalty:g}, "
            f"or a learning_rate (--learning-rate) below {config.learning_rate:g}"
        )

    @torch.enable_grad()
    def _compute_generator_signal(self, fake: Tensor) -> float:
        """The mean absolute derivative of a sample's generator loss with respect to V."""
        v = self.model.apply_in_chunks(self.model.critic, fake).requires_grad_()
        return float(torch.autograd.grad(self._compute_generator_loss(v), v)[0].abs().sum())

    def summarize_term(self, values: list[float]) -> float:
        # Under an exponential divergence one outlier would dominate the mean of a whole epoch.
        return statistics.median(values)

    def _call_critic(self, x: Tensor) -> Tensor:
        # Instance noise. Without it, the critic separates discrete real cells from continuous generated ones.
        if self.config.instance_noise:
            x = x + self.config.instance_noise * torch.randn_like(x)
        return self.call("critic", x)

    def _generate_samples(self, count: int) -> Tensor:
        return self.call("decoder", self.model.sample_prior(count, self.ranks.device))

    def _compute_generator_loss(self, v_fake: Tensor) -> Tensor:
        return self.divergence.generator_loss(v_fake, trick=self.config.generator_trick)


class FGanFamily(Family):
    objective = FGan
    network_names = ("decoder", "critic")
    format_1_settings: ClassVar = {"instance_noise": 0.0, "gradient_penalty": 0.0, "ema_decay": 0.0}

    def complete_config(
        self, config: Config, split: Split, objective: type[Objective], has_custom_networks: bool = False
    ) -> Config:
        config = fill_shared_defaults(config, split, epoch_factor=2)
        if split.normalizer.is_mixed:
            config = fill_defaults(
                config, latent=16, hidden=(128, 128), learning_rate=5e-4, instance_noise=0.7
            )
        is_table = not split.normalizer.is_image
        rate = config.learning_rate or (2e-4 if is_table else 5e-4 if config.network == "conv" else 1e-3)
        return fill_defaults(
            config,
            latent=100,
            hidden=(256, 512),
            learning_rate=rate,
            # With few columns and equal learning rates the generator oscillates around the data.
            critic_learning_rate=rate * (5 if is_table else 1),
            clip=10.0,
            instance_noise=0.0,
            gradient_penalty=round_default(min(1, split.variance() / 50)),
            weight_decay=0.0,
        )

    def create_network(self, network_name: str, config: Config, normalizer: Normalizer) -> nn.Module:
        assert config.hidden is not None
        shape = normalizer.network_shape
        if network_name == "critic":
            layers = create_encoder_layers(config, shape, config.critic_hidden, 1, nn.ELU)
            if normalizer.is_unit_range:
                layers.insert(0, CenterPixels(shape) if config.center_pixels else ToSignedRange())
        else:
            layers = create_decoder_layers(config, shape, config.hidden, batch_norm=True)
            if normalizer.is_unit_range:
                layers.append(SigmoidPixelOutput(shape) if config.center_pixels else Float32Sigmoid())
        if config.network == "conv":
            for layer in layers:
                if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
                    # DCGAN's initialization. With torch's, checkerboard artifacts last for several epochs.
                    nn.init.normal_(layer.weight, std=0.02)
        return nn.Sequential(*layers)

    def initialize_networks(self, model: "Model", split: Split) -> None:
        initialize_pixel_transforms(model, select_training_rows(split), CENTERED_PIXEL_STD)

    def compute_plot_data(self, model: "Model", held_out: Tensor, plotted: Tensor) -> PlotData:
        return PlotData(model.sample_prior(ENDPOINT_COUNT, generator=create_generator()))
