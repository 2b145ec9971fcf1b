"""A run on disk: its directory, its checkpoints and its log of metrics."""

from .loading import load, read_checkpoint, restore_model
from .metrics_log import read_metrics
from .schema import FORMAT, Checkpoint

__all__ = ["FORMAT", "Checkpoint", "load", "read_checkpoint", "read_metrics", "restore_model"]
