"""scripts/setup, with the real pip, on a project whose build takes no time and leaves a record."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .test_build import write_script

ROOT = Path(__file__).parents[1]
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import sysconfig, zipfile
from pathlib import Path

REQUIREMENTS = "".join(
    f"Provides-Extra: {extra}\\nRequires-Dist: for_{extra}; extra == '{extra}'\\n" for extra in ("a", "b")
)

def write_wheel(directory, name, metadata=""):
    file_name, info = f"{name}-1-py3-none-any.whl", f"{name}-1.dist-info"
    with zipfile.ZipFile(Path(directory, file_name), "w") as wheel:
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\\nName: {name}\\nVersion: 1\\n{metadata}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr(f"{info}/RECORD", "")
    return file_name

def prepare_metadata_for_build_wheel(directory, config_settings=None):
    zipfile.ZipFile(Path(directory, write_wheel(directory, "project", REQUIREMENTS))).extractall(directory)
    return "project-1.dist-info"

def build_wheel(directory, config_settings=None, metadata_directory=None):
    with open("builds.log", "a") as log:
        print("build", file=log)
    Path("cwkernels", "_C" + sysconfig.get_config_var("EXT_SUFFIX")).touch()
    return write_wheel(directory, "project", REQUIREMENTS)

prepare_metadata_for_build_editable, build_editable = prepare_metadata_for_build_wheel, build_wheel

if __name__ == "__main__":
    write_wheel("wheels", "for_a")
    write_wheel("wheels", "for_b")
"""


@pytest.fixture(autouse=True)
def in_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "scripts", "cwkernels", "cmake", "csrc", "wheels", "bin":
        os.mkdir(name)
    for name in "scripts/setup", ".python-version":
        shutil.copy(ROOT / name, name)
    for name in "setup.py", "CMakeLists.txt", "csrc/module.cpp":
        Path(name).touch()
    Path("pyproject.toml").write_text(PYPROJECT)
    Path("backend.py").write_text(BACKEND)
    subprocess.run([sys.executable, "backend.py"], check=True)
    for name in "CMAKE_ARGS", "CUDAARCHS", "PYTHON":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))


def run_setup(extras, **environment):
    return subprocess.run(
        ["scripts/setup", extras], env=os.environ | environment, capture_output=True, text=True
    )


def set_up_and_count_builds(extras, **environment):
    result = run_setup(extras, **environment)
    assert result.returncode == 0, result.stderr
    return Path("builds.log").read_text().count("build")


def get_installed_dependencies():
    return sorted(path.name[:5] for path in Path(".venv").glob("lib/*/site-packages/for_*"))


def write_old_python(path):
    """An interpreter that reports version 3.12.3."""
    program = "import sys; sys.version_info = (3, 12, 3); exec(sys.argv[2])"
    body = f'[ $1 = --version ] && echo Python 3.12.3 && exit\nexec "{sys.executable}" -c "{program}" "$@"'
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return write_script(Path(path).absolute(), body)


def test_only_changed_sources_or_build_settings_cause_another_build():
    assert set_up_and_count_builds("a", PYTHON=sys.executable) == 1
    assert get_installed_dependencies() == ["for_a"]
    assert set_up_and_count_builds("a,b") == 1
    assert get_installed_dependencies() == ["for_a", "for_b"]
    Path("csrc/module.cpp").touch()
    assert set_up_and_count_builds("b") == 2
    assert set_up_and_count_builds("b", CMAKE_ARGS="-DCW_CUDA=ON") == 3
    assert set_up_and_count_builds("b", CMAKE_ARGS="-DCW_CUDA=ON") == 3
    assert set_up_and_count_builds("a") == 3


def test_an_old_python_is_refused_in_one_line():
    result = run_setup("a", PYTHON=write_old_python("bin/python"))
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "needs Python 3.15" in result.stderr and "is Python 3.12.3" in result.stderr
    assert not Path(".venv").exists()


def test_the_environment_of_an_old_python_is_replaced(tmp_path):
    """The default python3 is the old one too, so the script has to find python3.15."""
    for path in ".venv/bin/python", ".venv/bin/pip", "bin/python3":
        write_old_python(path)
    for name in "pyvenv.cfg", "installed-a", "left-over":
        Path(".venv", name).touch()
    write_script(Path("bin/python3.15"), f'exec "{sys.executable}" "$@"')
    assert set_up_and_count_builds("a", PATH=f"{tmp_path / 'bin'}:{os.environ['PATH']}") == 1
    assert get_installed_dependencies() == ["for_a"]
    assert not Path(".venv/left-over").exists()
