"""The subprocess of bench.builds: times the ni_cw of the checkout in argv[1].

It prints that build's version. Then each line of stdin is [input_path, call_count] in JSON, and the reply is
the seconds per forward and backward pass.
"""

import functools
import importlib
import inspect
import json
import sys
import time

import torch

from .timing import Call, create_training_step, measure_seconds_per_call

# OpenMP threads spin after a call, and would take cores from the other build's process.
SPIN_SECONDS = 0.01


def main() -> None:
    sys.path.insert(0, sys.argv[1])
    cwkernels = importlib.import_module("cwkernels")
    # Version 0.1 has no `profile`, and always uses the asymptotic one.
    has_profile = "profile" in inspect.signature(cwkernels.ni_cw).parameters
    loss = functools.partial(cwkernels.ni_cw, **({"profile": "asymptotic"} if has_profile else {}))

    @functools.lru_cache(maxsize=1)
    def load_step(input_path: str) -> Call:
        return create_training_step(loss, torch.load(input_path))

    print(cwkernels.__version__, flush=True)
    for line in sys.stdin:
        input_path, call_count = json.loads(line)
        step = load_step(input_path)
        for _ in range(call_count // 4):  # Short calls are slower at first after the process has slept.
            step()
        seconds = measure_seconds_per_call(step, call_count)
        time.sleep(SPIN_SECONDS)
        print(seconds, flush=True)


if __name__ == "__main__":
    main()
