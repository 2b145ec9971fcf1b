"""An exponential moving average of a network's weights."""

from collections.abc import Sequence
from itertools import chain

from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

# The first steps use a smaller decay, so that the average lags by about a tenth of the steps so far.
WARMUP_POWER = 9


class WeightAverage:
    """The network holds the trained weights during an epoch, and their average between epochs.

    So scores, checkpoints and the caller all see the average, even in a custom network that cannot be copied.
    Floating-point buffers, such as batch norm's running statistics, are averaged too. `decay=0` does nothing.
    """

    def __init__(self, network: nn.Module, decay: float) -> None:
        self.network, self.decay = network, decay
        self._names = set(network.state_dict() if decay else ())  # This excludes non-persistent buffers.
        self.inactive_tensors = [tensor.clone() for tensor in self._list_tensors()]

    def _list_tensors(self) -> list[Tensor]:
        tensors = chain(self.network.named_parameters(), self.network.named_buffers())
        return [each.detach() for name, each in tensors if name in self._names and each.is_floating_point()]

    def load_inactive_tensors(self, tensors: Sequence[Tensor]) -> None:
        for inactive, tensor in zip(self.inactive_tensors, tensors, strict=True):
            inactive.copy_(tensor)

    def swap_tensors(self) -> None:
        for active, inactive in zip(self._list_tensors(), self.inactive_tensors, strict=True):
            previous = active.clone()
            active.copy_(inactive)
            inactive.copy_(previous)

    def update_average(self, update_index: int) -> None:
        """Call it after each update of the weights, while the network holds the trained ones."""
        if self.inactive_tensors:
            decay = min(self.decay, update_index / (update_index + WARMUP_POWER))
            get_ema_multi_avg_fn(decay)(self.inactive_tensors, self._list_tensors(), None)
