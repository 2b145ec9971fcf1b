"""Dataclass fields that carry their help and range, so the checks and the command line share one source."""

import math
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

_ACCEPTED_TYPES: dict[type, type] = {int: Integral, float: Real, str: str, bool: bool}


@dataclass(frozen=True)
class Option:
    kind: type
    help: str
    choices: tuple[str, ...] = ()
    bounds: tuple[float, float] = (-math.inf, math.inf)
    many: bool = False
    models: tuple[str, ...] = ()  # the models that it applies to; empty for all

    def applies_to(self, model: str) -> bool:
        return not self.models or model in self.models

    def check(self, name: str, value: Any) -> Any:
        """The value as a plain Python object, which JSON and a weights-only checkpoint can hold."""
        if not self.many:
            return self._check_one(name, value)
        values = value if isinstance(value, list | tuple) else [value]
        return tuple(self._check_one(name, each) for each in values)

    def _check_one(self, name: str, value: Any) -> Any:
        if not isinstance(value, _ACCEPTED_TYPES[self.kind]):
            raise TypeError(f"{name} must be of type {self.kind.__name__}, not {value!r}")
        value = self.kind(value)
        if self.choices and value not in self.choices:
            raise ValueError(f"{name} must be one of {', '.join(self.choices)}, not {value!r}")
        low, high = self.bounds
        if self.kind in (int, float) and not low <= value <= high:
            raise ValueError(f"{name} must be from {low} to {high}, not {value}")
        return value


def option(default: Any, kind: type, help: str, **spec: Any) -> Any:
    return field(default=default, metadata={"option": Option(kind, help, **spec)})


def list_options(settings: Any) -> list[tuple[str, Any, Option]]:
    """Name, default and specification of each option of a dataclass."""
    return [(f.name, f.default, f.metadata["option"]) for f in fields(settings) if f.metadata]


def check_options(settings: Any) -> None:
    for name, default, spec in list_options(settings):
        value = getattr(settings, name)
        if value is not None or default is not None:
            object.__setattr__(settings, name, spec.check(name, value))
