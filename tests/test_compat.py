"""torch's private names are used in one module, and the results do not depend on them."""

import re
import subprocess
import sys
from pathlib import Path

import cwkernels

PACKAGE = Path(cwkernels.__file__).parent

# Loads cwkernels._compat against a torch that has no private attributes; torch itself keeps them.
PROGRAM = """
import builtins, sys, types, torch

class PublicView(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(sys.modules[self.__name__], name)
        return PublicView(value.__name__) if type(value) is types.ModuleType else value

def import_public_view(name, scope=None, *arguments, original=builtins.__import__, **options):
    module = original(name, scope, *arguments, **options)
    is_compat = scope and scope.get("__name__") == "cwkernels._compat" and name.startswith("torch")
    return PublicView(module.__name__) if is_compat else module

builtins.__import__ = import_public_view
import cwkernels
builtins.__import__ = import_public_view.__kwdefaults__["original"]
from tests.ops.test_torch_features import FORMULAS, TRANSFORMS, assert_close, compute_value_and_grad

x = torch.randn(8, 3, dtype=torch.float64)
assert not cwkernels._compat.can_bypass_dispatcher(x)
for formula in FORMULAS["ni_cw"], FORMULAS["mmd"], FORMULAS["bowman_foster_whitened"]:
    for transform in compute_value_and_grad, *(TRANSFORMS[name] for name in sys.argv[1:]):
        assert_close(*(transform(lambda x: formula(p, x), x) for p in (cwkernels, cwkernels.reference)))
"""


def test_results_without_private_names():
    transforms = [
        "grad",
        "vmap_grad",
        "hessian",
        "jvp_jvp",
        "dual_number",
        "gradient_penalty",
        "make_fx",
        "inference_mode",
    ]
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, *transforms],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


def test_only_one_module_uses_private_names():
    private_name = re.compile(
        r"\b(?:torch|forward_ad|dist|nn)(?:\.\w+)*\._(?!_)\w+|from torch\S* import .*\b_\w+"
    )
    users = {
        path.name
        for path in PACKAGE.rglob("*.py")
        if private_name.search(path.read_text().replace("torch.ops.cwkernels.", ""))
    }
    assert users == {"_compat.py"}
