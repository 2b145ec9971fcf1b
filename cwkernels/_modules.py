"""The losses as torch.nn modules. Pickles store this module's path."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from .formulas.arguments import check_bandwidth
from .losses.cramer_wold import check_profile, cw_distance, ni_cw, sigreg
from .losses.two_sample import Bandwidth, check_kernel, energy_distance, mmd, split_bandwidths

if TYPE_CHECKING:
    from .ops.ranks import Group


class _Loss(nn.Module):
    """Holds a function's options as attributes. They are not buffers, which `model.half()` would round."""

    option_names: tuple[str, ...] = ()

    def __init__(self, *, group: Group | None = None) -> None:
        super().__init__()
        self.group = group

    def get_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.option_names}

    def __deepcopy__(self, memo: dict[int, Any]) -> _Loss:
        # A copy of a model, such as its moving average, shares the process group, which cannot be copied.
        memo[id(self.group)] = self.group
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        duplicate.__setstate__(copy.deepcopy(self.__dict__, memo))
        return duplicate

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.get_options().items())


class _TwoSampleLoss(_Loss):
    function: Any

    def forward(
        self,
        x: Tensor,
        y: Tensor | None = None,
        weights: Tensor | None = None,
        y_weights: Tensor | None = None,
    ) -> Tensor:
        return self.function(
            x, y, weights=weights, y_weights=y_weights, group=self.group, **self.get_options()
        )


class NICWLoss(_Loss):
    """`ni_cw` with its options fixed."""

    option_names = ("gamma", "profile")
    profile: str | None = "asymptotic"  # of a module that version 0.1 pickled, which had no other

    def __init__(
        self, *, gamma: float | Tensor | None = None, profile: str | None = None, group: Group | None = None
    ) -> None:
        super().__init__(group=group)
        check_bandwidth(gamma, "gamma")
        if profile is not None:
            check_profile(profile)
        self.gamma, self.profile = gamma, profile

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        return ni_cw(x, gamma=self.gamma, profile=self.profile, weights=weights, group=self.group)


class SIGRegLoss(_Loss):
    """`sigreg` with its options fixed."""

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        return sigreg(x, weights=weights, group=self.group)


class CramerWoldLoss(_TwoSampleLoss):
    """`cw_distance` with its options fixed."""

    function, option_names = staticmethod(cw_distance), ("gamma", "profile")

    def __init__(
        self, *, gamma: float | Tensor | None = None, profile: str = "exact", group: Group | None = None
    ) -> None:
        super().__init__(group=group)
        check_bandwidth(gamma, "gamma")
        check_profile(profile)
        self.gamma, self.profile = gamma, profile


class MMDLoss(_TwoSampleLoss):
    """`mmd` with its options fixed."""

    function, option_names = staticmethod(mmd), ("kernel", "bandwidth", "unbiased")

    def __init__(
        self,
        *,
        kernel: str = "gaussian",
        bandwidth: Bandwidth = None,
        unbiased: bool = False,
        group: Group | None = None,
    ) -> None:
        super().__init__(group=group)
        check_kernel(kernel)
        if isinstance(bandwidth, Tensor) and bandwidth.ndim == 1 and not bandwidth.requires_grad:
            bandwidth = bandwidth.tolist()  # read once here, so that no call synchronizes or breaks a trace
        split_bandwidths(bandwidth)
        self.kernel, self.bandwidth, self.unbiased = kernel, bandwidth, unbiased


class EnergyDistanceLoss(_TwoSampleLoss):
    """`energy_distance` with its options fixed."""

    function, option_names = staticmethod(energy_distance), ("unbiased",)

    def __init__(self, *, unbiased: bool = False, group: Group | None = None) -> None:
        super().__init__(group=group)
        self.unbiased = unbiased
