"""Damaged files, full disks, locks, links and concurrent commands."""

import errno
import json
import os
import socket
import stat
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from cwkernels.cli import main
from cwkernels.train import Model, load, read_data, resume
from cwkernels.train.checkpoint import read_metrics

fcntl, resource = pytest.importorskip("fcntl"), pytest.importorskip("resource")
NO_OUTPUT = {"progress": False, "pictures": False}


@pytest.fixture
def run(train, table):
    np.save("table.npy", table)
    return train("ae", "table.npy", out="run").folder


def zero_bytes(path, offset, byte_count):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(bytes(byte_count))


@pytest.mark.parametrize("best", [False, True])
def test_zeroed_bytes_never_give_other_weights(run, best):
    path = run / ("best.pt" if best else "checkpoint.pt")
    content, expected, error_count = path.read_bytes(), load(run, best=best).state_dict(), 0
    for offset in range(0, len(content) - 64, 128):
        path.write_bytes(content)
        zero_bytes(path, offset, 64)
        try:
            actual = load(run, best=best).state_dict()
        except ValueError as error:
            assert f"{path} is damaged" in str(error)
            error_count += 1
        else:  # Only padding was zeroed.
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert error_count > len(content) // 256


@pytest.mark.parametrize("name", ["data.pt", "data.npz"])
def test_zeroed_bytes_in_a_data_file_are_detected(name):
    x = torch.rand(5000, 8)
    torch.save(x, "data.pt")
    np.savez("data.npz", x.numpy())
    zero_bytes(name, 50_000, 65_536)
    with pytest.raises(ValueError, match=f"{name}.*damaged"):
        read_data(name)


def test_torch_files_without_checksums_are_read(table):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.tensor(table), "unchecked.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    with zipfile.ZipFile("unchecked.pt") as archive:
        assert archive.testzip()
    assert torch.equal(read_data("unchecked.pt")[0], read_data(table)[0])


def test_a_damaged_best_checkpoint_can_be_deleted_to_resume(run):
    os.truncate(run / "best.pt", 500)
    with pytest.raises(ValueError, match=r"best\.pt is damaged.*delete it"):
        resume(run, epochs=3, **NO_OUTPUT)
    (run / "best.pt").unlink()
    with pytest.raises(FileNotFoundError, match=r"no best\.pt"):
        load(run, best=True)
    resume(run, epochs=3, **NO_OUTPUT)
    assert load(run, best=True).epoch == 3


def test_a_checkpoint_with_a_missing_key_is_named(run):
    stored = torch.load(run / "checkpoint.pt")
    del stored["weights"]
    torch.save(stored, run / "checkpoint.pt")
    with pytest.raises(ValueError, match=r"not a valid checkpoint.*weights"):
        load(run)


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("command", "file_name"),
    [
        ("train ae --resume --out run --epochs 3 --quiet", "run/checkpoint.pt"),
        ("sample run -n 500", "run/drawn.npy"),
        ("sample run -n 50", "run/drawn.npy"),
        ("sample run -n 500 --out new.csv", "new.csv"),
        ("encode run table.npy --out table.npy --force", "table.npy"),
    ],
)
def test_a_full_disk_gives_one_line_and_changes_no_file(cli, run, command, file_name):
    def read_files():
        return {
            path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != ".lock"
        }

    expected = read_files()
    with limit_file_size(1000):
        error = cli(*command.split(), fails=True)
    assert f"cannot write {file_name}" in error
    assert read_files() == expected


@pytest.mark.parametrize("function", ["cwkernels.train.loop.Loop.run_epoch", "torch.load", "numpy.load"])
@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_a_failed_allocation_gives_one_line(cli, run, monkeypatch, function, allocate):
    monkeypatch.setattr(function, lambda *args, **kwargs: allocate(2**58))
    error = cli("train", "ae", "--resume", "--out", run, "--epochs", 3, "--quiet", fails=True)
    assert "out of memory" in error


@pytest.mark.parametrize(
    ("damage", "expected_epochs"),
    [
        (lambda content: content[:-20], [1, 3]),
        (lambda content: content[:-1], [1, 2, 3]),
        (lambda content: content + b'{"epoch": 3, "lo', [1, 2, 3]),
        (lambda content: b"\0\xff" * 10 + content[20:], [2, 3]),
        (lambda content: b"", [3]),
    ],
    ids=["truncated line", "no final newline", "partial next line", "overwritten", "empty"],
)
def test_resuming_repairs_the_metrics_log(run, damage, expected_epochs):
    path = run / "metrics.jsonl"
    path.write_bytes(damage(path.read_bytes()))
    resume(run, epochs=3, **NO_OUTPUT)
    assert [json.loads(line)["epoch"] for line in path.read_text().splitlines()] == expected_epochs


def make_flock_fail(monkeypatch, error_number):
    def flock(*args):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_stale_lock_from_another_host_can_be_deleted(run, monkeypatch):
    make_flock_fail(monkeypatch, errno.ENOSYS)
    lock_path, records = run / ".lock", []
    lock_path.unlink(missing_ok=True)
    with monkeypatch.context() as other_host:
        other_host.setattr(socket, "gethostname", lambda: "other-host")
        resume(run, epochs=3, on_epoch=lambda *_: records.append(lock_path.read_text()), **NO_OUTPUT)
    assert "other-host" in records[0]
    lock_path.write_text(records[0])  # as after a kill
    with pytest.raises(BlockingIOError, match=f"delete {lock_path}"):
        resume(run, epochs=4, **NO_OUTPUT)
    lock_path.unlink()
    assert resume(run, epochs=4, **NO_OUTPUT).epoch == len(read_metrics(run)) == 4


def test_a_file_system_that_rejects_locks_is_named(run, monkeypatch):
    make_flock_fail(monkeypatch, errno.ENOLCK)
    with pytest.raises(OSError, match=r"cannot lock run.*supports locks"):
        resume(run)


@pytest.mark.parametrize(("options", "expected_file_count"), [([], 4), (["--out", "run/drawn.npy"], 1)])
def test_concurrent_commands_never_overwrite_each_other(run, monkeypatch, options, expected_file_count):
    barrier, sample = threading.Barrier(4, timeout=60), Model.sample

    def sample_after_barrier(*args):
        barrier.wait()  # Every command has validated its output path, and none has written.
        return sample(*args)

    monkeypatch.setattr(Model, "sample", sample_after_barrier)
    with ThreadPoolExecutor(4) as pool:
        statuses = list(pool.map(lambda count: main(["sample", "run", "-n", count, *options]), "1234"))
    row_counts = sorted(len(np.load(path)) for path in run.glob("drawn*"))
    assert row_counts == [index + 1 for index, status in enumerate(statuses) if status == 0]
    assert len(row_counts) == expected_file_count


def test_force_writes_through_a_symbolic_link(cli, run):
    os.mkdir("storage")
    Path("link.npy").symlink_to("storage/samples.npy")
    assert "--force" in cli("sample", run, "--out", "link.npy", fails=True)
    for count in (3, 4):  # The link is dangling the first time.
        cli("sample", run, "--out", "link.npy", "--force", "-n", count)
        assert Path("link.npy").is_symlink() and len(np.load("storage/samples.npy")) == count


def test_force_writes_into_a_named_pipe(cli, run):
    os.mkfifo("pipe.csv")
    with open(os.open("pipe.csv", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        cli("sample", run, "--out", "pipe.csv", "--force", "-n", 3)
        assert len(reader.readlines()) == 3 and Path("pipe.csv").is_fifo()


def test_resuming_keeps_file_modes_and_links(run):
    (run / "best.pt").unlink()
    (run / "checkpoint.pt").rename("stored.pt")
    (run / "checkpoint.pt").symlink_to("../stored.pt")
    for path in run.iterdir():
        path.chmod(0o600)
    resume(run, epochs=3, **NO_OUTPUT)
    assert torch.load("stored.pt")["epoch"] == 3 and (run / "best.pt").exists()
    assert {stat.S_IMODE(path.stat().st_mode) for path in run.glob("[!.]*")} == {0o600}


LIST_MODULES_AFTER_LOADING = """
import sys
from cwkernels.train import load
load("run").sample(1)
print(*sys.modules)
"""


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_loading_imports_no_training_code(run, child_environment):
    modules = subprocess.check_output([sys.executable, "-c", LIST_MODULES_AFTER_LOADING], text=True).split()
    training_modules = [
        f"cwkernels.train.{name}" for name in ("adam", "loop", "training", "checkpoint.writer")
    ]
    assert "cwkernels.train.model" in modules
    assert not {*training_modules, "torch._dynamo", "matplotlib", "scipy"} & set(modules)
