"""Fused kernels for the Cramér–Wold normality index and its relatives."""

import pkgutil
from importlib.machinery import PathFinder

# After `pip install .`, Python started in the checkout finds this directory first, without kernels.
# Every module then comes from the installed copy, so that sources and kernels match.
if PathFinder.find_spec("_C", __path__) is None:
    __path__[:] = pkgutil.extend_path(__path__, __name__)[1:] or __path__

from . import reference
from ._modules import CramerWoldLoss, EnergyDistanceLoss, MMDLoss, NICWLoss, SIGRegLoss
from ._version import __version__
from .backends.native import build_info
from .formulas.statistics import silverman_gamma
from .inference.normality import normality_test
from .inference.result import NormalityResult, TwoSampleResult
from .inference.two_sample import two_sample_test
from .losses.classical import Mardia, bhep, bowman_foster, mardia
from .losses.cramer_wold import cw_distance, cw_null_mean, ni_cw, sigreg
from .losses.two_sample import energy_distance, mmd

__all__ = [
    "CramerWoldLoss",
    "EnergyDistanceLoss",
    "MMDLoss",
    "Mardia",
    "NICWLoss",
    "NormalityResult",
    "SIGRegLoss",
    "TwoSampleResult",
    "__version__",
    "bhep",
    "bowman_foster",
    "build_info",
    "cw_distance",
    "cw_null_mean",
    "energy_distance",
    "mardia",
    "mmd",
    "ni_cw",
    "normality_test",
    "reference",
    "sigreg",
    "silverman_gamma",
    "two_sample_test",
]
