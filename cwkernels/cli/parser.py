"""The commands' arguments. Those that are settings come from the fields of `Config` and `Reading`."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from ..inference.normality import STATISTIC_NAMES
from ..inference.two_sample import KERNEL_NAMES
from ..train.config import MODELS, Config, Reading
from ..train.options import list_options
from . import commands, hypothesis_tests

DATA_HELP = (
    "digits, mnist, fashion-mnist, a directory of images or IDX files, "
    "or a .csv, .tsv, .npy, .npz or .pt file"
)
TABLE_HELP = "a table, /dev/stdin or an array [N, D]"


class Parser(argparse.ArgumentParser):
    """Omits the options that were not given, and reports an error in one line."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(argument_default=argparse.SUPPRESS, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _parse_seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"expected an integer from 0 to 2^63 - 1, not {text!r}")
    return int(text)


def _add_settings(parser: Parser, title: str, settings: type, model: str = "") -> None:
    group = parser.add_argument_group(title)
    for name, default, option in list_options(settings):
        if not option.applies_to(model):
            continue
        default_text = " ".join(map(str, default)) if isinstance(default, tuple) else default
        arguments: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if option.kind is bool:
            default_text = {True: "on", False: "off", None: None}[default]
        else:
            arguments = {"type": option.kind, "metavar": {int: "N", float: "X", str: "NAME"}[option.kind]}
        if option.choices:
            arguments |= {"choices": option.choices, "metavar": None}
        if option.many:
            arguments |= {"nargs": "+", "action": "extend"}
        help = option.help + ("" if default_text in (None, "") else f" (default: {default_text})")
        group.add_argument("--" + name.replace("_", "-"), help=help, **arguments)


def _add_command(subparsers: Any, name: str, function: Callable[..., None], summary: str = "") -> Parser:
    summary = summary or str(function.__doc__)
    parser: Parser = subparsers.add_parser(name, help=summary, description=summary)
    parser.set_defaults(command=function)
    return parser


def _add_test_arguments(normality: Parser, two_sample: Parser) -> None:
    normality.add_argument("file", metavar="FILE", help=TABLE_HELP)
    normality.add_argument("--statistic", choices=STATISTIC_NAMES, help="(default: combined)")
    normality.add_argument(
        "--no-whiten", dest="whiten", action="store_false", help="test for N(0, I), not for any normal"
    )
    two_sample.add_argument("x_file", metavar="X", help=TABLE_HELP)
    two_sample.add_argument("y_file", metavar="Y", help="another, with the same columns")
    two_sample.add_argument("--kernel", choices=KERNEL_NAMES, help="(default: gaussian)")
    two_sample.add_argument(
        "--bandwidth", type=float, nargs="+", metavar="S", help="(default: five that follow the data's scale)"
    )
    two_sample.add_argument(
        "--standardize",
        action=argparse.BooleanOptionalAction,
        help="give the columns a common scale (default: on, unless --bandwidth is given)",
    )
    for parser in (normality, two_sample):
        parser.add_argument("--draws", type=int, metavar="N", help="draws from the null (default: 999)")
        parser.add_argument(
            "--plot", type=Path, metavar="FILE", help="draw the evidence, as .png, .svg or .pdf"
        )
        parser.add_argument("--force", action="store_true", help="replace the plot if it exists")
        parser.add_argument("--quiet", action="store_true", help="show no progress")


def build_parser() -> Parser:
    root = Parser(
        prog="cwkernels",
        description="Train generative models on your data, and test data for normality or for a difference.",
        epilog="To start: cwkernels train cwae",
    )
    root.add_argument("--version", action="version", version=f"cwkernels {__version__}")
    subparsers = root.add_subparsers(title="commands", metavar="COMMAND", required=True)

    models = _add_command(subparsers, "train", commands.train_model).add_subparsers(
        title="models", dest="model", required=True
    )
    for model, summary in MODELS.items():
        train = _add_command(models, model, commands.train_model, f"Train {summary}.")
        train.add_argument("--data", metavar="NAME|PATH", help=f"{DATA_HELP} (default: digits)")
        train.add_argument(
            "--out", type=Path, metavar="RUN", help="the run's directory (default: a new one in runs/)"
        )
        train.add_argument(
            "--resume", action="store_true", help="continue the run in --out, up to --epochs in total"
        )
        train.add_argument("--quiet", action="store_true", help="show no progress")
        _add_settings(train, "training", Config, model)
        _add_settings(train, "reading the data", Reading)

    sample = _add_command(subparsers, "sample", commands.write_samples)
    encode = _add_command(subparsers, "encode", commands.write_latents)
    evaluate = _add_command(subparsers, "evaluate", commands.evaluate_run)
    normality = _add_command(subparsers, "normality", hypothesis_tests.run_normality_test)
    two_sample = _add_command(subparsers, "two-sample", hypothesis_tests.run_two_sample_test)
    info = _add_command(subparsers, "info", commands.print_build_info)
    for parser in (sample, encode, evaluate):
        parser.add_argument("run", type=Path, metavar="RUN", help="a directory that `cwkernels train` wrote")
        parser.add_argument("--best", action="store_true", help="use the epoch with the best held-out score")
    for parser, suffixes in ((sample, ".png, .csv or .npy"), (encode, ".npy")):
        parser.add_argument(
            "--out", type=Path, metavar="FILE", help=f"{suffixes} (default: a new file in RUN)"
        )
        parser.add_argument("--force", action="store_true", help="replace FILE if it exists")
    for parser in (sample, evaluate, normality, two_sample):
        parser.add_argument(
            "--seed", type=_parse_seed, metavar="N", help="seed of the random draws (default: 0)"
        )
    for parser in (evaluate, normality, two_sample, info):
        parser.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")

    sample.add_argument("-n", "--count", type=int, metavar="N", help="how many samples (default: 100)")
    encode.add_argument("data", metavar="DATA", help=DATA_HELP)
    evaluate.add_argument("--data", metavar="NAME|PATH", help="the run's data if it has moved, or new data")
    evaluate.add_argument(
        "--samples", type=int, metavar="N", help="generated samples to score (default: 10000)"
    )
    evaluate.add_argument(
        "--points", type=int, metavar="N", help="real samples to compare them with (default: 2000)"
    )
    _add_test_arguments(normality, two_sample)
    for parser in (encode, evaluate, normality, two_sample):
        _add_settings(parser, "reading the data", Reading)
    return root
