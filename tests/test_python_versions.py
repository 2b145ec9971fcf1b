"""The package requires the latest Python, but scripts/gpu-check runs the checkout on older GPU hosts."""

import ast
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
GPU_HOST_VERSION = (3, 12)
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def test_the_setup_script_and_pip_require_the_same_version():
    assert PYPROJECT["project"]["requires-python"] == f">={(ROOT / '.python-version').read_text().strip()}"


def test_the_gpu_hosts_python_parses_every_source():
    paths = [path for name in ("cwkernels", "bench", "tests") for path in (ROOT / name).rglob("*.py")]
    for path in ROOT / "scripts" / "gpu-check", ROOT / "setup.py", *paths:
        ast.parse(path.read_bytes(), path, feature_version=GPU_HOST_VERSION)


def test_the_linters_target_the_gpu_hosts_python():
    """ruff then reports annotations that need deferred evaluation, and mypy newer standard library names."""
    major, minor = GPU_HOST_VERSION
    assert PYPROJECT["tool"]["ruff"]["target-version"] == f"py{major}{minor}"
    assert PYPROJECT["tool"]["mypy"]["python_version"] == f"{major}.{minor}"
