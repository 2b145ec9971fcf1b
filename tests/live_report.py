"""A pytest plugin for scripts/gpu-check, so that a run that is killed still explains itself.

It prints each failure when it occurs. Each process also keeps its current test's name in the file
$CWKERNELS_REPORT_DIRECTORY/<pid>, and appends the stacks of its threads there on SIGUSR1.
"""

import contextlib
import faulthandler
import os
import signal
from pathlib import Path

import pytest


class LiveReport:
    def __init__(self, config):
        self.config = config
        self.file = Path(os.environ["CWKERNELS_REPORT_DIRECTORY"], str(os.getpid())).open("ab", buffering=0)  # noqa: SIM115
        # faulthandler needs neither the GIL nor a return to Python code, so it works inside a CUDA call.
        faulthandler.register(signal.SIGUSR1, self.file)

    @contextlib.contextmanager
    def record_activity(self, activity):
        self.file.write(f"UNFINISHED {activity}\n".encode())
        try:
            yield
        finally:
            self.file.truncate(0)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self):
        with self.record_activity("collection"):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        with self.record_activity(item.nodeid):
            return (yield)

    def print_failure(self, report):
        # An xdist worker forwards its reports to the controller, which prints them.
        if report.failed and not hasattr(self.config, "workerinput"):
            terminal = self.config.get_terminal_writer()
            terminal.line(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n{report.capstderr}")
            terminal.flush()

    def pytest_collectreport(self, report):
        self.print_failure(report)

    def pytest_runtest_logreport(self, report):
        self.print_failure(report)

    def pytest_sessionfinish(self):
        self.config.option.tbstyle = "no"  # The summary would repeat every traceback.

    def pytest_unconfigure(self):
        faulthandler.unregister(signal.SIGUSR1)
        self.file.close()


def pytest_configure(config):
    config.pluginmanager.register(LiveReport(config))
