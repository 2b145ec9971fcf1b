"""scripts/gpu-check: its choice of steps and tests, and what it reports of a failure or a hang."""

import importlib.machinery
import importlib.util
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

# The lock is acquired in C with the GIL held, so no Python signal handler or thread can run.
HANGING_TESTS = """
import ctypes, pathlib, pytest

def test_fails():
    assert 6 * 7 == 41

def test_passes():
    pass

def block_forever():
    api = ctypes.pythonapi
    api.PyThread_allocate_lock.restype = ctypes.c_void_p
    lock = ctypes.c_void_p(api.PyThread_allocate_lock())
    api.PyThread_acquire_lock(lock, 1)
    pathlib.Path(__file__).with_name("blocked").touch()
    api.PyThread_acquire_lock(lock, 1)

@pytest.mark.parametrize("size", [17])
def test_hangs(size):
    block_forever()
"""


@pytest.fixture
def script():
    loader = importlib.machinery.SourceFileLoader(
        "gpu_check", str(Path(__file__).parents[1] / "scripts" / "gpu-check")
    )
    module = importlib.util.module_from_spec(importlib.util.spec_from_loader(loader.name, loader))
    loader.exec_module(module)
    return module


@pytest.mark.parametrize("options", [[], ["-n", "1"]], ids=["serial", "xdist"])
def test_timeout_reports_failures_and_the_hung_stack(script, tmp_path, options):
    (tmp_path / "test_hanging.py").write_text(HANGING_TESTS)
    runner = script.CommandRunner(tmp_path)
    command = [*script.PYTEST, *options, f"--rootdir={tmp_path}", str(tmp_path / "test_hanging.py")]
    with ThreadPoolExecutor() as pool:
        future = pool.submit(runner.run_command, "tests", command, 120)
        while not (future.done() or (tmp_path / "blocked").exists()):
            time.sleep(0.05)
        runner.deadline = 0
        assert not future.result()
    assert runner.statuses == {"tests": "TIMED OUT"}
    failure, stack = runner.log_path.read_text().split("UNFINISHED ")
    assert "test_hanging.py::test_fails" in failure and "assert (6 * 7) == 41" in failure
    assert stack.startswith("test_hanging.py::test_hangs[17]") and "in block_forever" in stack


def test_finished_run_reports_each_traceback_once(script, tmp_path):
    (tmp_path / "test_hanging.py").write_text(HANGING_TESTS)
    runner = script.CommandRunner(tmp_path)
    assert not runner.run_command("tests", [*script.PYTEST, str(tmp_path), "-k", "fails or passes"], 120)
    assert runner.statuses == {"tests": "FAILED"}
    log = runner.log_path.read_text()
    assert log.count("in test_fails") == 1 and "1 failed, 1 passed" in log and "UNFINISHED" not in log


def test_command_timeout(script, tmp_path):
    runner = script.CommandRunner(tmp_path)
    assert not runner.run_command("sleep", [sys.executable, "-c", "import time; time.sleep(60)"], 0)
    assert runner.statuses == {"sleep": "TIMED OUT"}


@pytest.mark.parametrize(
    ("steps", "failing", "expected"),
    [
        ("tests", None, {"gpu", "tests"}),
        ("tests", "gpu", {"gpu"}),
        ("sanitizers", None, {"gpu", "memcheck", "racecheck", "initcheck", "synccheck"}),
        ("build,tests", "build", {"gpu", "build"}),
        ("benchmark,tests", "tests", {"gpu", "tests", "precompile", "benchmark"}),
    ],
)
def test_only_the_selected_steps_run(script, tmp_path, monkeypatch, steps, failing, expected):
    commands = {}

    def record_command(runner, name, command, *arguments, **environment):
        commands[name] = command
        runner.statuses[name] = "FAILED" if name == failing else "passed"
        return name != failing

    monkeypatch.setattr(script.CommandRunner, "run_command", record_command)
    monkeypatch.setattr(script.shutil, "which", lambda name: name)
    monkeypatch.setattr(sys, "argv", ["gpu-check", str(tmp_path), "--steps", steps])
    assert script.main() == (failing is not None)
    assert set(commands) == expected
    assert "build" not in commands or "--ignore-requires-python" in commands["build"]
    assert "benchmark" not in commands or list(commands)[-1] == "benchmark"


def test_unknown_step_is_rejected(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu-check", "--steps", "build,bench"])
    with pytest.raises(SystemExit):
        script.main()
    assert "unknown step 'bench'" in capsys.readouterr().err


def test_trainer_and_process_group_tests_are_selected(script):
    names = {path.name for path in script.find_device_test_files()}
    assert {"test_devices.py", "test_process_groups.py", "test_accuracy.py", "test_weights.py"} <= names
    assert "test_tables.py" not in names  # needs pyarrow


def test_every_name_in_the_sanitizer_selection_exists(script):
    sources = "".join(path.read_text() for path in script.ROOT.glob("tests/cuda/test_*.py"))
    names = set(re.findall(r"\w+", script.SANITIZED_TESTS)) - {"and", "or"}
    assert [name for name in names if name not in sources] == []
