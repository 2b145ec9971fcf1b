"""The model families. Each module holds one family's objective, networks, defaults, scores and plot data."""

from .ae import Autoencoder, AutoencoderFamily
from .cwae import CramerWoldFamily
from .family import Family
from .fgan import FGanFamily
from .vae import VariationalFamily
from .wae import WassersteinFamily

FAMILIES: dict[str, Family] = {
    "ae": AutoencoderFamily(),
    "cwae": CramerWoldFamily(),
    "vae": VariationalFamily(),
    "wae": WassersteinFamily(),
    "fgan": FGanFamily(),
}

__all__ = ["FAMILIES", "Autoencoder", "Family"]
