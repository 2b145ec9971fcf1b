import pytest

from ..conftest import DEVICES
from ..test_native import require
from .backends import DIRECT_PATHS, DeviceBackend, EmulatedBackend
from .emulation import GPUS_BY_MMA, Emulator


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    """The emulator under AddressSanitizer and UBSan."""
    require("g++")
    return Emulator(tmp_path_factory.mktemp("address"), "address")


@pytest.fixture(scope="session")
def thread_emulator(tmp_path_factory):
    """The emulator under ThreadSanitizer."""
    require("g++")
    return Emulator(tmp_path_factory.mktemp("thread"), "thread")


EMULATED = [pytest.param(f"emulated_{mma}", marks=pytest.mark.native) for mma in GPUS_BY_MMA]


@pytest.fixture(scope="session", params=[*EMULATED, DEVICES[-1]])
def cuda_backend(request):
    """The emulator with each MMA instruction, then the GPU. Without a GPU the CPU kernels replace it."""
    if request.param in DEVICES:
        return DeviceBackend(request.param)
    gpu = GPUS_BY_MMA[request.param.removeprefix("emulated_")]
    return EmulatedBackend(request.getfixturevalue("emulator"), gpu)


def pytest_collection_modifyitems(items):
    """Drops the second emulated run of the direct kernels, which use neither MMA instruction."""

    def is_duplicate(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return (
            parameters.get("cuda_backend") == "emulated_warpgroup" and parameters.get("path") in DIRECT_PATHS
        )

    items[:] = [item for item in items if not is_duplicate(item)]
