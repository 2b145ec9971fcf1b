"""Train autoencoders and f-GANs, and load their runs.

Importing this package and `load` need torch alone. Training and reading files need the `train` extra.
"""

# From Python 3.15 these are imported on first use, so that `load` imports no training code.
__lazy_modules__ = ["cwkernels.train.evaluation", "cwkernels.train.loop", "cwkernels.train.training"]

from .checkpoint import load
from .config import Config, Reading
from .data import read_data, read_labels
from .divergences import DIVERGENCES, Divergence, divergence
from .evaluation import energy_distance, evaluate, frechet_distance, parzen_log_likelihood
from .loop import CollapseError, StopTraining
from .model import Model
from .models import Autoencoder
from .objective import Objective
from .training import fit, resume

__all__ = [
    "DIVERGENCES",
    "Autoencoder",
    "CollapseError",
    "Config",
    "Divergence",
    "Model",
    "Objective",
    "Reading",
    "StopTraining",
    "divergence",
    "energy_distance",
    "evaluate",
    "fit",
    "frechet_distance",
    "load",
    "parzen_log_likelihood",
    "read_data",
    "read_labels",
    "resume",
]
