"""The progress bar of a run, and the periodic update of its plots."""

import sys
import time
from types import TracebackType

from .loop import Loop, Metrics

PLOT_INTERVAL_SECONDS = 120
DISPLAYED_METRICS = ("held_out_reconstruction", "distance_ratio", "bound", "real_rate", "fake_rate")


class ProgressReporter:
    def __init__(self, loop: Loop, show_progress: bool, save_plots: bool) -> None:
        # Imported before the run directory is created, so that a missing library fails before training.
        from tqdm.auto import tqdm

        from . import plots

        self.loop, self.create_bar = loop, tqdm
        self.show_progress = show_progress and loop.ranks.rank == 0
        self.save_plots = plots.save_plots if save_plots and loop.ranks.rank == 0 else None
        self.last_plot_time = time.monotonic()

    def __enter__(self) -> None:
        loop, config = self.loop, self.loop.config
        if self.show_progress:
            print(
                f"Training {config.model} with {config.latent} latents on {loop.ranks.device}: "
                f"{len(loop.split.train):,} samples of shape {list(loop.split.normalizer.shape)}, "
                f"{len(loop.split.held_out):,} more held out",
                file=sys.stderr,
            )
        self.bar = self.create_bar(
            initial=loop.model.epoch * loop.steps,
            total=loop.epochs * loop.steps,
            desc=f"epoch {loop.model.epoch}/{loop.epochs}",
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
            disable=not self.show_progress,
            mininterval=0.2 if sys.stderr.isatty() else 5,  # A log file keeps every redraw.
        )

    def report_step(self) -> None:
        self.bar.update()

    def report_epoch(self, metrics: Metrics) -> None:
        self.bar.set_description_str(f"epoch {metrics['epoch']}/{self.loop.epochs}", refresh=False)
        values = {
            name.removeprefix("held_out_"): metrics[name] for name in DISPLAYED_METRICS if name in metrics
        }
        self.bar.set_postfix(values, refresh=False)
        if time.monotonic() - self.last_plot_time > PLOT_INTERVAL_SECONDS:
            self._update_plots()

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.bar.close()
        if error is None:
            self._update_plots()

    def _update_plots(self) -> None:
        if self.save_plots:
            self.save_plots(self.loop.model, self.loop.split.held_out)
        self.last_plot_time = time.monotonic()
