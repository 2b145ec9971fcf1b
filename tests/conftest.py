import pytest
import torch
from hypothesis import settings

import cwkernels
from cwkernels import backends
from cwkernels.backends import native

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() and cwkernels.build_info()["cuda"] else ["cpu"]
INSTRUCTION_SETS = cwkernels.build_info()["instruction_sets"]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES, scope="session")
def device(request):
    """Every device with kernels. `-k cuda` selects the tests that run on the GPU."""
    return request.param


@pytest.fixture(params=INSTRUCTION_SETS + DEVICES[1:])
def backend(request, monkeypatch):
    """Like `device`, with the CPU once for each instruction set."""
    if request.param == "cuda":
        return "cuda"
    monkeypatch.setattr(native, "instruction_set", INSTRUCTION_SETS.index(request.param))
    return "cpu"


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def without_kernels(monkeypatch):
    """Runs the CPU as a device that has no kernels."""
    monkeypatch.setattr(native, "make_plan", lambda *_: None)
    backends._make_plan.cache_clear()
    yield
    backends._make_plan.cache_clear()


@pytest.fixture
def kernel_calls(monkeypatch):
    """Records (x, y, needs_grad_x, needs_grad_y) for each call of a native kernel."""
    calls, run = [], native.NativePlan.run
    monkeypatch.setattr(
        native.NativePlan, "run", lambda *arguments: calls.append(arguments[2:]) or run(*arguments)
    )
    return calls
