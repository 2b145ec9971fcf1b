"""Scores of a model, and of generated samples against real ones."""

from .sample_quality import energy_distance, frechet_distance, parzen_log_likelihood
from .scores import evaluate

__all__ = ["energy_distance", "evaluate", "frechet_distance", "parzen_log_likelihood"]
