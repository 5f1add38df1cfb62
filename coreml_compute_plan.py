#!/usr/bin/env python3
# /// script
# requires-python = ">=3.10,<3.14"
# dependencies = ["coremltools>=8.2", "numpy", "pillow"]
# ///
# SPDX-License-Identifier: MIT
"""Show where a Core ML model's ops run, why some are off the Neural Engine (ANE), and what to change.

    python coreml_compute_plan.py model.pte                     the report
    python coreml_compute_plan.py model.pte --markdown          the same, to paste into a GitHub issue
    python coreml_compute_plan.py model.pte --benchmark         with timings under each compute unit
    python coreml_compute_plan.py new.pte --baseline old.pte    what a change did

MODEL is a .pte, .mlpackage, .mlmodelc or .mlmodel, a folder or .zip that holds some, an analytics.mil, Xcode's
performance report, or a saved --json report. On a Mac (macOS 14.4 or later) the placement is Core ML's own.
Elsewhere, or with --static, the file is checked for what the ANE is known to refuse, and we forecast the rest.

Exit status: 0 done, 1 something could not be done, 2 usage, 3 a gate not met, 130 interrupted.
"""

from __future__ import annotations

import argparse
import errno
import functools
import html
import importlib
import importlib.util
import io
import itertools
import json
import logging
import math
import os
import platform
import plistlib
import posixpath
import re
import shlex
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import threading
import time
import types
import typing
import zipfile
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, suppress
from dataclasses import dataclass, field, is_dataclass, replace
from enum import Enum, auto
from pathlib import Path
from statistics import median
from typing import IO, Any, ClassVar, Literal, NamedTuple, TypeVar

__version__ = "0.2.0"
__all__ = ["ComputePlanError", "analyze_one", "main"]  # With ExecuTorch's _device_name and _COMPUTE_UNIT_CHOICES.

if sys.version_info < (3, 10):  # noqa: UP036 (the python3 that ships with macOS is 3.9)
    sys.exit("coreml_compute_plan.py needs Python 3.10 to 3.13. With uv, run `uv run coreml_compute_plan.py`.")

# Data flows one way, and a section uses only those above it. docs/internals.md is the map.

# ---- 1. Errors and words ---------------------------------------------------------------------------------------------

PROGRAM = "coreml-compute-plan"
FULL_DISK = "the disk is full. Free some space, or point TMPDIR at another disk."
T = TypeVar("T")
K = TypeVar("K")


class ComputePlanError(RuntimeError):
    """A failure whose message tells the user the cause and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise ComputePlanError(message)


def group_by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


class Words:
    """Numbers, lists and names, as a report writes them."""

    @staticmethod
    def count(number: int, noun: str) -> str:
        if number == 1:
            return f"1 {noun}"
        ending = "es" if noun.endswith("ch") else "s"
        return f"{number:,} {noun}{ending}"

    @staticmethod
    def digits(value: float) -> str:
        """Three significant digits, without an exponent."""
        if value <= 0:
            return "0"
        decimals = 2 - math.floor(math.log10(value))
        return f"{value:,.{min(6, max(0, decimals))}f}"

    @staticmethod
    def percent(share: float) -> str:
        """One decimal, which never rounds a few ops away to none or all."""
        if 0 < share < 0.0005:
            return "<0.1%"
        if 0.9995 <= share < 1 - 1e-9:
            return ">99.9%"
        return f"{share:.1%}"

    @staticmethod
    def size(size: float) -> str:
        unit = min(int(math.log10(max(size, 1))) // 3, 3)
        return f"{Words.digits(size / 1000**unit)} {('B', 'kB', 'MB', 'GB')[unit]}"

    @staticmethod
    def dims(shape: Iterable[int | None]) -> str:
        return "[" + ",".join(map(str, shape)).replace("None", "?") + "]"

    @staticmethod
    def first_few(names: Sequence[str], limit: int = 3, separator: str = ", ") -> str:
        shown = separator.join(names[:limit])
        if len(names) > limit:
            return f"{shown} and {len(names) - limit} more"
        return shown

    @staticmethod
    def join(separator: str, *parts: str | None) -> str:
        """Join the parts that are there."""
        return separator.join(filter(None, parts))

    @staticmethod
    def shorten(text: str, length: int) -> str:
        """The start of a long text, in whole words."""
        if len(text) <= length:
            return text
        return text[:length].rsplit(" ", 1)[0] + " ..."

    @staticmethod
    def tail(text: str, length: int) -> str:
        """The end of a long text, in whole words."""
        return Words.shorten(text[::-1], length)[::-1]

    @staticmethod
    def sentence(text: str) -> str:
        return text[:1].upper() + text[1:]

    @staticmethod
    def printable(text: str) -> str:
        """Spell out control characters, so that a name can't drive the terminal or start a line."""
        if text.isprintable():
            return text
        return "".join(map(Words._printable_character, text))

    @staticmethod
    def _printable_character(character: str) -> str:
        if character.isprintable() or character in "\xa0\u202f\u3000":  # Spaces that macOS puts in file names.
            return character
        return ascii(character)[1:-1]

    @staticmethod
    def version(text: str | None) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", text or "")))

    @staticmethod
    def os_error(error: OSError) -> str:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return FULL_DISK
        return f"{error.strerror or error}."


class FileName:
    """File names between the disk's spelling and the report's, whatever the locale."""

    @staticmethod
    def to_text(name: str) -> str:
        return os.fsencode(name).decode("utf-8", "replace")

    @staticmethod
    def to_native(name: str) -> str:
        return os.fsdecode(name.encode("utf-8", "replace"))

    @staticmethod
    def of(path: str | Path) -> str:
        return FileName.to_text(os.path.basename(os.path.abspath(path)))

    @staticmethod
    def safe(name: str) -> str:
        """A name from a model, made fit to name a file of ours."""
        return re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")[:80] or "model"


class Privacy:
    """A report is meant to be posted. Paths and other programs' messages pass through here, once; names never do."""

    START = r"(?<![\w.~/-])(?:file://)?"  # So that `head/home/conv1` is no path.
    HOME = re.compile(START + r"/(?:Users|home)/[^/\s\"']+(?:(?: [^/\s\"',.:]+){1,2}(?=/|$))?")
    XCODE_REPORT = "report.mlperf"
    FOLDERS = START + r"/(?:(?:[^/\s\"',.:]+ ){0,2}[^/\s\"']+/)+"  # A folder's name may have spaces.

    @staticmethod
    def path(path: str | Path) -> str:
        """Only a path's last name means anything to a reader, and that of the home folder is the user's."""
        absolute = os.path.abspath(path)
        if absolute == os.path.abspath(os.path.expanduser("~")) or Privacy.HOME.fullmatch(absolute):
            return "~"
        return Privacy.without_device_name(FileName.of(path))

    @staticmethod
    def without_device_name(path: str) -> str:
        """Xcode's report may be named after its owner's device."""
        return re.sub(r"[^/]*\.mlperf\b", Privacy.XCODE_REPORT, path)

    @classmethod
    def message(cls, message: str, given_paths: Iterable[str] = ()) -> str:
        """Another program's message, on one line and without folders. A known path is found whatever is in it."""
        message = cls.own_message(message, given_paths)
        for folder, alias in ((os.environ.get("TMPDIR", ""), "/tmp"), (os.path.expanduser("~"), "~")):
            if folder.strip("/"):
                message = re.sub(rf"{cls.START}(/private)?{re.escape(folder.rstrip('/'))}(?![\w.-])", alias, message)
        message = cls.HOME.sub("~", " ".join(message.split()))
        return re.sub(cls.FOLDERS, ".../", message)

    @classmethod
    def own_message(cls, message: str, typed_paths: Iterable[str]) -> str:
        """A message of ours, which quotes paths as the user typed them."""
        for path in sorted(typed_paths, key=len, reverse=True):
            if os.path.dirname(path.rstrip("/")):
                message = message.replace(path, cls.path(path))
        return message


# ---- 2. The report's records -----------------------------------------------------------------------------------------

# Report > ModelResult > MethodResult > Graph > Op. Op, Feature, Timing, Power, Machine and Trace are saved as they
# are, so their fields are public, and a new one needs a default.

Device = Literal["ANE", "GPU", "CPU", "unknown"]
Source = Literal["plan", "recorded", "static"]
DEVICES: tuple[Device, ...] = typing.get_args(Device)
FORECASTS: tuple[Device, ...] = ("ANE", "CPU")
UNITS = ("all", "cpu_and_gpu", "cpu_and_ne", "cpu_only")  # In upper case, the members of ct.ComputeUnit.
UNITS_WITHOUT_ANE = ("cpu_and_gpu", "cpu_only")
ML_PROGRAM = "mlProgram"
NEURAL_NETWORK = "neuralNetwork"
KINDS_WITH_OPS = (ML_PROGRAM, NEURAL_NETWORK)


@dataclass(eq=False)
class Op:
    """One op of a program, or one layer of a neural network."""

    type: str
    operator: str | None = None
    output: str | None = None
    device: Device | None = None
    ane_supported: bool | None = None
    cost: float | None = None
    reason: str | None = None
    reason_source: Literal["coreml", "rules"] | None = None
    rule: str | None = None
    further_rules: list[str] = field(default_factory=list)  # What would still refuse it once `rule` is fixed.
    dtype: str | None = None
    shape: list[int | None] | None = None
    flops: float = 0.0
    edge: bool = False  # Normal off the ANE, as what converters put at a model's edge is.
    backend: str | None = None
    estimates_ms: dict[str, float] = field(default_factory=dict)
    module: str | None = None
    in_module: bool = False  # Otherwise it is only next to it.
    detail: str | None = None
    depends_on: list[str] | None = None
    origin: str | None = None  # "constant", "shape", "input", "values", or the type of an op.
    further_origins: dict[str, str | None] = field(default_factory=dict)  # For each of further_rules.
    extent: int | None = None
    needs_chip: str | None = None
    forecast: Literal["ANE", "CPU"] | None = None
    forecast_cost: dict[str, float] = field(default_factory=dict)  # By device, in switches. It is no time.

    @property
    def is_refused(self) -> bool:
        return self.ane_supported is False

    @property
    def is_off_ane(self) -> bool:
        """Placed elsewhere or, where there is no placement, refused."""
        if self.device:
            return self.device != "ANE"
        return self.is_refused

    @property
    def is_normal(self) -> bool:
        return self.edge and self.is_off_ane

    @property
    def core_ml_message(self) -> str | None:
        return self.reason if self.reason_source == "coreml" else None

    @property
    def place(self) -> str:
        """As `linear in lm_head`, or by its output where the file names no module."""
        if self.module:
            return f"{self.type} {'in' if self.in_module else 'next to'} {self.module}"
        return Words.join(" ", self.type, self.output and f"({Words.shorten(self.output, 100)})")

    @property
    def tensor(self) -> str:
        if self.shape is None:
            return ""
        return Words.join("", self.dtype, Words.dims(self.shape))


@dataclass
class Feature:
    """An input or a state. An image's shape is its height and width, and its dtype is its colour space."""

    name: str
    kind: str = "multiArray"
    dtype: str = ""
    shape: list[int] = field(default_factory=list)
    enumerated: list[list[int]] = field(default_factory=list)
    ranges: list[list[int | None]] = field(default_factory=list)  # [low, high] per axis; None is unbounded.
    optional: bool = False

    @property
    def is_state(self) -> bool:
        return self.kind == "state"

    @property
    def is_image(self) -> bool:
        return self.kind == "image"

    @property
    def is_range(self) -> bool:
        return any(low != high for low, high in self.ranges)

    @property
    def is_flexible(self) -> bool:
        return self.is_range or len(self.enumerated) > 1

    @property
    def is_integer(self) -> bool:
        return self.kind == "int64" or self.dtype.startswith("int")

    @property
    def signature(self) -> str:
        """As `x fp16[2,16]`, with the other shapes that it takes."""
        if self.kind not in ("multiArray", "state", "image"):
            return f"{self.name} {self.kind}"
        dtype = f"{self.dtype} image" if self.is_image else self.dtype
        text = f"{self.name} {dtype}{Words.dims(self.shape)}"
        if self.is_range:
            return f"{text} (range [{','.join(itertools.starmap(self._range_text, self.ranges))}])"
        others = [Words.dims(shape) for shape in self.enumerated if shape != self.shape]
        if others:
            return f"{text} (or {Words.first_few(others, 6, ' ')})"
        return text

    @staticmethod
    def _range_text(low: int | None, high: int | None) -> str:
        if low == high:
            return str(low)
        return f"{low}..{high or ''}"

    def takes(self, shape: list[int]) -> bool:
        if self.kind not in ("multiArray", "image"):
            return False
        if shape == self.shape or shape in self.enumerated:
            return True
        if not shape or len(shape) != len(self.ranges):
            return False
        axes = zip(shape, self.ranges, strict=True)
        return all((low or 0) <= size <= (high or size) for size, (low, high) in axes)


@dataclass
class Timing:
    """The predictions under one choice of compute units."""

    compute_units: str
    median_ms: float | None = None
    min_ms: float | None = None
    max_ms: float | None = None
    error: str | None = None
    spread_ms: float | None = None
    load_ms: float | None = None
    runs_ms: list[float] = field(default_factory=list)
    clock: str | None = None
    loads_ms: list[float] = field(default_factory=list)  # Only Xcode loads a model more than once.

    @classmethod
    def of_runs(cls, units: str, runs_ms: list[float], load_ms: float | None, clock: str) -> Timing:
        """The spread leaves out a tenth of the runs at each end, so that one hiccup does not void every verdict."""
        ordered = sorted(runs_ms)
        tenth = len(ordered) // 10
        spread = ordered[-1 - tenth] - ordered[tenth]
        if len(ordered) < 3:  # Too few runs to show a spread, so a wide one is assumed.
            spread = max(spread, ordered[-1] / 4)
        return cls(
            units,
            median(ordered),
            ordered[0],
            ordered[-1],
            spread_ms=spread,
            load_ms=load_ms,
            runs_ms=runs_ms,
            clock=clock,
        )

    @property
    def is_xcodes(self) -> bool:
        return self.clock == "xcode"

    @property
    def ms(self) -> float:
        """The median, or 0 for a timing that failed."""
        return self.median_ms or 0

    @property
    def spread(self) -> float:
        if self.spread_ms is None:
            return (self.max_ms or 0) - (self.min_ms or 0)
        return self.spread_ms


@dataclass
class Power:
    """Milliwatts by device, of the whole Mac."""

    compute_units: str
    idle_mw: dict[str, float] = field(default_factory=dict)
    busy_mw: dict[str, float] = field(default_factory=dict)
    error: str | None = None


@dataclass
class Machine:
    """What a result was got on."""

    system: str | None = None
    chip: str | None = None
    memory_bytes: int | None = None
    macos: str | None = None
    build: str | None = None
    has_ane: bool | None = None
    virtual: bool = False
    rosetta: bool = False
    on_battery: bool = False
    low_power: bool = False
    throttled: bool = False
    python: str | None = None
    coremltools: str | None = None
    device: str | None = None  # These two are from Xcode's report.
    os: str | None = None

    @property
    def name(self) -> str | None:
        return self.chip or self.device

    @property
    def lacks_ane(self) -> bool:
        return self.has_ane is False

    def allows_ane(self, units: str) -> bool:
        return units not in UNITS_WITHOUT_ANE and not self.lacks_ane

    def is_older_than(self, chip: str | None) -> bool:
        """Given a generation such as "M3". A chip that is not known, or not of the M series, is not called older."""
        found = re.search(r"\bM\d\b", self.name or "")
        return bool(chip and found and found[0] < chip)


@dataclass
class Trace:
    """An Instruments recording."""

    path: str
    template: str


class Plan(NamedTuple):
    """That Core ML has placed a graph's ops. Their devices are on the ops."""

    source: Source
    compute_units: str | None = None  # What it was allowed, where that is known.


class PlanFailure(NamedTuple):
    reason: str
    tried_units: str | None = None  # Set if Core ML itself was asked, and failed.


@dataclass(eq=False)
class Graph:
    """One function of one Core ML model."""

    method: MethodResult
    function: str
    ops: list[Op]
    plan: Plan | PlanFailure | None = None
    part: str | None = None  # "partition 2" of a .pte, or "stage 2" of a pipeline.
    facts: FileFacts = field(default_factory=lambda: FileFacts())
    compile_failure: str | None = None  # What Core ML printed, at a plan or a load.
    prediction_failed: bool = False  # Through a fault of Core ML's.
    extracted: list[str] = field(default_factory=list)

    @property
    def model(self) -> ModelResult:
        return self.method.model

    @property
    def label(self) -> str:
        return Words.join(": ", self.model.name, self.short_label)

    @property
    def short_label(self) -> str:
        """Enough to tell it from the other graphs of its model."""
        return Words.join(", ", self.method.shown_name, self.part)

    @property
    def is_planned(self) -> bool:
        return isinstance(self.plan, Plan)

    @property
    def source(self) -> Source:
        return self.plan.source if isinstance(self.plan, Plan) else "static"

    @property
    def planned_units(self) -> str | None:
        return self.plan.compute_units if isinstance(self.plan, Plan) else None

    @property
    def failure(self) -> PlanFailure | None:
        return self.plan if isinstance(self.plan, PlanFailure) else None

    @property
    def asked_units(self) -> str | None:
        """What Core ML was asked to plan with, whether or not it managed."""
        return self.failure.tried_units if self.failure else self.planned_units

    @property
    def has_failed(self) -> bool:
        """Core ML itself failed on it, at a plan, a load or a prediction."""
        return bool(self.compile_failure or self.prediction_failed or (self.failure and self.failure.tried_units))

    @property
    def has_range(self) -> bool:
        return any(feature.is_range for feature in self.facts.inputs)

    @property
    def states(self) -> list[Feature]:
        return [feature for feature in self.facts.inputs if feature.is_state]

    @property
    def can_be_bisected(self) -> bool:
        """coremltools' bisect_model raises on a multifunction model, and keeps every state in both halves."""
        return not (self.facts.multifunction or self.states)

    @functools.cached_property
    def is_mostly_fp16(self) -> bool:
        return 2 * Tally(self.ops).where(lambda op: op.dtype == "fp16").count > len(self.ops)

    @property
    def app_excludes_ane(self) -> bool:
        return self.facts.app_compute_units in UNITS_WITHOUT_ANE


@dataclass(kw_only=True)
class FileFacts:
    """What the file says of a graph, beside its ops. These are public too, as fields of the saved graph."""

    kind: str = ML_PROGRAM
    opset: str | None = None
    size_bytes: int | None = None
    converter: list[str] = field(default_factory=list)
    inputs: list[Feature] = field(default_factory=list)
    app_compute_units: str | None = None  # What a .pte's own compile spec allows.
    switch_ms: dict[str, float] = field(default_factory=dict)  # From analytics.mil.
    unreadable: bool = False
    defect: str | None = None
    outputs: list[str] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)
    export_route: str | None = None
    multifunction: bool = False
    compile_specs: dict[str, str] = field(default_factory=dict)
    patterns: dict[str, str] = field(default_factory=dict)  # The details of suspects, by name.


@dataclass(eq=False)
class Measurement:
    """The predictions of one function, or of a whole pipeline."""

    graphs: list[Graph]
    timings: list[Timing] = field(default_factory=list)
    power: Power | None = None
    inputs: dict[str, list[int]] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.graphs[0].label


class Step(NamedTuple):
    kind: Literal["coreml", "delegate", "kernel"]
    name: str
    graph: Graph | None = None


@dataclass(eq=False)
class MethodResult:
    """What an app calls: a method of a .pte, a function of a package, or a pipeline."""

    model: ModelResult
    name: str
    is_named: bool = False  # A model's only function goes by the model's name.
    is_pte: bool = False
    steps: list[Step] = field(default_factory=list)
    graphs: list[Graph] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)

    @property
    def shown_name(self) -> str:
        return self.name if self.is_named else ""

    @property
    def label(self) -> str:
        return Words.join(": ", self.model.name, self.shown_name)

    @property
    def is_pipeline(self) -> bool:
        return not self.is_pte and any(graph.part for graph in self.graphs)

    @property
    def outside(self) -> list[Step]:
        """The steps that run outside Core ML."""
        return [step for step in self.steps if step.kind != "coreml"]


@dataclass(eq=False)
class ModelResult:
    """One input file. Its machine is the one that analysed it, which a saved report carries along."""

    name: str
    format: str = "unknown"
    size_bytes: int | None = None
    machine: Machine = field(default_factory=Machine)
    methods: list[MethodResult] = field(default_factory=list)

    def add_method(self, name: str, is_named: bool, is_pte: bool = False) -> MethodResult:
        self.methods.append(MethodResult(self, name, is_named, is_pte))
        return self.methods[-1]

    @property
    def graphs(self) -> list[Graph]:
        return [graph for method in self.methods for graph in method.graphs]

    @property
    def planned(self) -> list[Graph]:
        return [graph for graph in self.graphs if graph.is_planned]

    @property
    def unplanned(self) -> list[Graph]:
        return [graph for graph in self.graphs if not graph.is_planned]

    @property
    def outside(self) -> list[Step]:
        return [step for method in self.methods for step in method.outside]

    @property
    def is_core_ai(self) -> bool:
        return not self.graphs and any(step.name == "CoreAIBackend" for step in self.outside)

    @property
    def measurements(self) -> list[Measurement]:
        return [measurement for method in self.methods for measurement in method.measurements]


@dataclass(frozen=True)
class ResultKind:
    """What a result rests on. Shares and switches compare only between results of one basis."""

    is_plan: bool = False
    chip: str | None = None
    compute_units: str | None = None

    @classmethod
    def of(cls, graph: Graph) -> ResultKind:
        if graph.is_planned:
            return cls(True, graph.model.machine.name, graph.planned_units)
        return cls()

    def __str__(self) -> str:
        if self.is_plan:
            return Words.join(" under ", f"a plan on {self.chip or 'an unnamed machine'}", self.compute_units)
        return "a static check"


@dataclass
class Snapshot:
    """As much of a report as it takes to compare another with it."""

    name: str
    version: str = __version__
    bases: list[ResultKind] = field(default_factory=list)
    chips: list[str | None] = field(default_factory=list)  # Times compare only on one chip.
    sees_causes: bool = False  # An empty plan does not, nor one without the ANE, nor Xcode's report alone.
    causes: dict[str, str] = field(default_factory=dict)  # The type of each one's costliest op, by name.
    refusals: list[str] = field(default_factory=list)  # The causes that a plan and the static check both see.
    present: list[str] = field(default_factory=list)  # The causes, and what lies hidden behind them.
    warnings: list[str] = field(default_factory=list)  # The suspects, and the chips that it needs.
    refused_ops: int = 0
    share: float | None = None
    switches: int | None = None
    outside_steps: int = 0
    size_bytes: int | None = None
    times_ms: dict[str, float] = field(default_factory=dict)

    @property
    def basis_text(self) -> str:
        return " and ".join(map(str, self.bases)) or "a model with no ops"


@dataclass
class Report:
    """The facts of one run. What is concluded from them is in Findings."""

    version: str = __version__
    command: str = ""
    machine: Machine = field(default_factory=Machine)
    models: list[ModelResult] = field(default_factory=list)
    trace: Trace | None = None
    errors: list[str] = field(default_factory=list)
    baseline: Snapshot | None = None

    @property
    def methods(self) -> list[MethodResult]:
        return [method for model in self.models for method in model.methods]

    @property
    def graphs(self) -> list[Graph]:
        return [graph for model in self.models for graph in model.graphs]

    @property
    def measurements(self) -> list[Measurement]:
        return [measurement for model in self.models for measurement in model.measurements]


class Tally:
    """Some ops, counted. Every "n of m" and every share in a report comes from here."""

    def __init__(self, ops: Iterable[Op]) -> None:
        self.ops = list(ops)
        self.count = len(self.ops)

    @classmethod
    def of(cls, graphs: Iterable[Graph]) -> Tally:
        return cls(op for graph in graphs for op in graph.ops)

    def __bool__(self) -> bool:
        return self.count > 0

    def where(self, test: Callable[[Op], object]) -> Tally:
        return Tally(filter(test, self.ops))

    def on(self, device: Device) -> Tally:
        return self.where(lambda op: op.device == device)

    @functools.cached_property
    def placed(self) -> Tally:
        return self.where(lambda op: op.device)

    @functools.cached_property
    def judged(self) -> Tally:
        return self.where(lambda op: op.ane_supported is not None)

    @property
    def supported(self) -> Tally:
        return self.where(lambda op: op.ane_supported)

    @functools.cached_property
    def refused(self) -> Tally:
        return self.where(lambda op: op.is_refused)

    @property
    def off_ane(self) -> Tally:
        return self.where(lambda op: op.is_off_ane)

    @property
    def elsewhere(self) -> Tally:
        """Off the ANE, or forecast to be."""
        return self.where(lambda op: op.is_off_ane or op.forecast == "CPU")

    @functools.cached_property
    def normal(self) -> Tally:
        return self.where(lambda op: op.is_normal)

    @functools.cached_property
    def without_normal(self) -> Tally:
        return self.where(lambda op: not op.is_normal)

    @property
    def flexible(self) -> Tally:
        return self.where(lambda op: None in (op.shape or ()))

    def forecast_on(self, device: Device) -> Tally:
        return self.where(lambda op: op.forecast == device)

    @property
    def stretches(self) -> list[str]:
        """The runs of ops on one device, planned or else forecast, as `ANE x9`."""
        devices = filter(None, (op.device or op.forecast for op in self.ops))
        return [f"{device} x{len(list(run))}" for device, run in itertools.groupby(devices)]

    @property
    def switches(self) -> int:
        return max(len(self.stretches) - 1, 0)

    def needing(self, chip: str) -> Tally:
        return self.where(lambda op: op.needs_chip == chip).without_normal

    @functools.cached_property
    def cost(self) -> float:
        return sum(op.cost or 0 for op in self.ops)

    @functools.cached_property
    def flops(self) -> float:
        return sum(op.flops for op in self.ops)

    def cost_share(self, whole: Tally) -> float | None:
        return self.cost / whole.cost if whole.cost else None

    def flops_share(self, whole: Tally) -> float | None:
        return self.flops / whole.flops if whole.flops else None

    def split(self, key: Callable[[Op], K]) -> dict[K, Tally]:
        return {name: Tally(ops) for name, ops in group_by(self.ops, key).items()}

    def by_type(self) -> list[tuple[str, Tally]]:
        """The costliest type first."""
        groups = self.split(lambda op: op.type).items()
        return sorted(groups, key=lambda group: (-group[1].cost, -group[1].flops, -group[1].count))


# ---- 3. Readers ------------------------------------------------------------------------------------------------------

DAMAGED = "is damaged or cut off. Download or export it again."
LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."
CHUNK = 1 << 20


class Limit(NamedTuple):
    """A model is a stranger's file, so no size in it may run away. docs/reference.md lists the limits."""

    most: int
    what: str

    def check(self, value: int) -> None:
        if value > self.most:
            raise ComputePlanError(
                f"exceeds the limit of {self.most:,} {self.what}, far above real models, so it was not read."
            )


# None of these may ever be lowered: a file that a released version read must stay readable.
MAX_DEPTH = Limit(32, "levels of nesting")
MAX_FILES = Limit(100_000, "files")
MAX_PTE_ENTRIES = Limit(100_000, "methods, steps and segments")
MAX_INDEX = Limit(4 << 20, "bytes of index")  # A zip's directory, a partition's index, a manifest.
MAX_TEXT = Limit(256 << 20, "bytes of text")  # MIL text, or a saved report.
MAX_SPEC = Limit(256 << 20, "bytes of ops")  # A protobuf without its weights.
MAX_OPS = Limit(1_000_000, "ops")
MAX_STATEMENTS = Limit(4_000_000, "ops and constants")
MAX_UNPACKED = Limit(64 << 30, "bytes unpacked")
MAX_ZIPS = Limit(3, "zips inside each other")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn whatever malformed data makes a reader raise into one sentence that starts with the file's name."""
    try:
        yield
    except ComputePlanError as error:
        raise ComputePlanError(f"{name} {error}") from None
    except OSError as error:
        raise ComputePlanError(f"{name} could not be read: {Words.os_error(error)}") from error
    except MemoryError:
        raise ComputePlanError(f"{name} needs more memory to read than there is.") from None
    except Exception as error:  # Each parser and each decompressor has errors of its own.
        raise ComputePlanError(f"{name} {DAMAGED}") from error


# -- Bytes and folders


class Span(NamedTuple):
    """A range of bytes in a file. Models are read and copied through spans, wherever they are embedded."""

    path: Path
    offset: int
    size: int

    @classmethod
    def of_file(cls, path: Path) -> Span:
        return cls(path, 0, path.stat().st_size)

    def part(self, offset: int, size: int) -> Span:
        require(isinstance(offset + size, int), DAMAGED)
        require(0 <= offset <= offset + size <= self.size, DAMAGED)
        return Span(self.path, self.offset + offset, size)

    def head(self, size: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(min(size, self.size))

    def number(self, code: str, at: int) -> int:
        """A little-endian integer, given its code in the struct module."""
        size = struct.calcsize(code)
        return int(struct.unpack("<" + code, self.part(at, size).head(size))[0])

    @property
    def is_lfs_pointer(self) -> bool:
        return self.head(len(LFS_POINTER)) == LFS_POINTER

    @staticmethod
    def decode(data: bytes) -> str:
        return data.decode(json.detect_encoding(data), "replace")

    def text(self, limit: Limit = MAX_TEXT) -> str:
        limit.check(self.size)
        if self.is_lfs_pointer:
            raise ComputePlanError(LFS_ADVICE)
        return self.decode(self.head(self.size))

    def copy_to(self, target: Path) -> None:
        buffer = memoryview(bytearray(CHUNK))
        with self.path.open("rb") as source, target.open("wb") as copy:
            source.seek(self.offset)
            for done in range(0, self.size, CHUNK):
                chunk = buffer[: self.size - done]
                require(source.readinto(chunk) == len(chunk), f"{self.path.name} shrank while it was copied.")
                copy.write(chunk)


class Walk:
    """The files and folders below a root, in natural order, through symlinks, without Finder's litter."""

    def __init__(self, root: Path, descend: Callable[[Path], bool] = lambda _: True) -> None:
        self.root = root
        self.descend = descend
        self.counter = itertools.count(1)

    def __iter__(self) -> Iterator[Path]:
        return self._visit(self.root, (self.root.resolve(),))

    def _visit(self, folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        MAX_DEPTH.check(len(above))
        for path in sorted(folder.iterdir(), key=self._natural_order):
            MAX_FILES.check(next(self.counter))
            if path.name.startswith("._") or path.name in (".DS_Store", "__MACOSX"):
                continue
            if os.path.isfile(path):
                yield path
            elif os.path.isdir(path) and path.resolve() not in above:  # A symlink may lead back up.
                yield path
                if self.descend(path):
                    yield from self._visit(path, (*above, path.resolve()))

    @staticmethod
    def _natural_order(path: Path) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(20), path.name)


class Files(dict[str, Span]):
    """A model's files by relative path. A key that ends in "/" is a folder; a model of one file has the key ""."""

    @classmethod
    def of(cls, root: Path) -> Files:
        if not root.is_dir():
            return cls({"": Span.of_file(root)})
        files = cls()
        for path in Walk(root):
            name = FileName.to_text(path.relative_to(root).as_posix())
            if path.is_dir():
                files[name + "/"] = Span(path, 0, 0)
            else:
                files[name] = Span.of_file(path)
        return files

    @staticmethod
    def checked_path(name: str) -> str:
        """Give back a relative path that a file names, unless it could lead out of the model."""
        if re.match(r"[/\\]|[A-Za-z]:", name) or ".." in re.split(r"[/\\]", name) or "\0" in name:
            raise ComputePlanError(f"names a path outside itself ({name[:80]!r}), so it was not read.")
        MAX_DEPTH.check(name.count("/"))
        return posixpath.normpath(name)

    @property
    def size(self) -> int:
        return sum(span.size for span in self.values())

    def under(self, folder: str) -> Files:
        prefix = folder + "/"
        inner = Files((name.removeprefix(prefix), span) for name, span in self.items() if name.startswith(prefix))
        inner.pop("", None)
        return inner

    def defect(self, needed: Iterable[str]) -> str | None:
        """What is wrong with the first of these files that can't be used."""
        for name in needed:
            if name not in self:
                return f"{name} is missing. Get a complete copy of the model."
            if self[name].is_lfs_pointer:
                return f"{name} {LFS_ADVICE}"
        return None

    def empty(self) -> None:
        """Give back the space of files that are the tool's own."""
        for span in self.values():
            if span.size:
                os.truncate(span.path, 0)

    def copy_to(self, target: Path) -> None:
        """Write the model at a new path, or leave nothing there."""
        with ExitStack() as undo:
            if "" in self:
                target.touch(exist_ok=False)
                undo.callback(target.unlink)
            else:
                target.mkdir()
                undo.callback(shutil.rmtree, target)
            for name, span in self.items():
                path = target / FileName.to_native(name)
                path.parent.mkdir(parents=True, exist_ok=True)
                if name.endswith("/"):
                    path.mkdir(exist_ok=True)
                else:
                    span.copy_to(path)
            undo.pop_all()


# -- A Core ML model as its file has it: Package > Function > Node > Tensor

Shape = tuple[int | None, ...]  # None is a flexible axis.


class Tensor(NamedTuple):
    name: str = ""
    dtype: str = ""
    shape: Shape = ()
    const: bool = False
    ints: tuple[int, ...] = ()  # The value of a small integer constant, such as a kernel size.
    storage: str = ""  # How a weight is compressed, such as "4-bit, blocks of 32".
    per_block: bool = False
    parts: tuple[str, ...] = ()  # The names of what a compressed weight is made from.

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("fp")

    @property
    def longest_axis(self) -> int:
        return max(filter(None, self.shape), default=0)

    @property
    def text(self) -> str:
        return self.dtype and self.dtype + Words.dims(self.shape)


NO_TENSOR = Tensor()


class Analysis(NamedTuple):
    """What Core ML wrote about one op in analytics.mil."""

    backend: str
    ane_supported: bool
    estimates_ms: dict[str, float]
    message: str | None


class Node:
    """An op. The members of a tuple argument are named `values`, `values.1`, `values.2` and so on."""

    def __init__(
        self, op_type: str, args: dict[str, Tensor], outputs: list[Tensor], analysis: Analysis | None = None
    ) -> None:
        self.type = op_type
        self.args = args
        self.outputs = outputs
        self.analysis = analysis
        self.result = outputs[0] if outputs else NO_TENSOR
        self.operands = [tensor for tensor in args.values() if not tensor.const]

    @staticmethod
    def is_constant(op_type: str) -> bool:
        return op_type == "const" or op_type.startswith("constexpr_")

    @staticmethod
    def arg_name(parameter: str, place: int) -> str:
        return f"{parameter}.{place}" if place else parameter

    def arg(self, name: str) -> Tensor:
        return self.args.get(name, NO_TENSOR)

    @property
    def variables(self) -> list[Tensor]:
        return self.operands + self.outputs


@dataclass
class Function:
    """A graph as the file has it."""

    name: str = "main"
    kind: str = ML_PROGRAM
    stage: str = ""  # Its place in a pipeline, such as "2" or "2.1".
    opset: str | None = None
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Feature] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    switch_ms: dict[str, float] = field(default_factory=dict)
    blobs: set[str] = field(default_factory=set)  # The weight files that it names.
    unreadable: str | None = None

    @staticmethod
    def substage(stage: str, index: int) -> str:
        MAX_DEPTH.check(stage.count("."))
        return Words.join(".", stage, str(index + 1))

    @property
    def is_recorded(self) -> bool:
        return any(node.analysis for node in self.nodes)

    def weight_paths(self, folder: str) -> list[str]:
        paths = (posixpath.join(folder, blob.removeprefix("@model_path/")) for blob in sorted(self.blobs))
        return [Files.checked_path(posixpath.normpath(path)) for path in paths]


@dataclass(eq=False)
class Package:
    """One Core ML model, in any of its forms."""

    suffix: str  # Core ML goes by it. A MIL text, which Core ML can't load, has none.
    files: Files
    functions: list[Function]
    inputs: list[Feature] = field(default_factory=list)  # Of the whole model: a pipeline is not fed by stage.
    default: str | None = None  # Set only in a multifunction model.
    converter: list[str] = field(default_factory=list)
    export_route: str | None = None
    defect: str | None = None  # A missing file that Core ML needs and the static check does not.
    aborts_core_ml: bool = False  # The defect is one that Core ML does not survive.

    @property
    def is_compiled(self) -> bool:
        return self.suffix == ".mlmodelc"

    def is_default(self, function: Function) -> bool:
        return self.default in (None, function.name)


class Compression:
    """Tells how the op that unpacks a weight has it stored."""

    @classmethod
    def weight(cls, node: Node, tensor: Tensor) -> Tensor:
        parts = tuple(name for arg in node.args.values() for name in (arg.name, *arg.parts[:4]))
        if "lut" in node.args:
            storage, per_block = cls._palette(node.args["lut"].shape, tensor.shape)
        elif "scale" in node.args:
            storage, per_block = cls._scaled(node, tensor.shape)
        else:
            inner = next((arg for arg in node.args.values() if arg.storage), NO_TENSOR)
            storage = Words.join(", ", inner.storage, "sparse" if "sparse" in node.type else "")
            per_block = inner.per_block
        return tensor._replace(const=True, storage=storage, per_block=per_block, parts=parts)

    @staticmethod
    def _groups(counts: Shape, shape: Shape) -> list[int]:
        """For each axis along which the scales or palettes vary, how many values share one."""
        return [(size or 1) // (count or 1) for count, size in zip(counts, shape, strict=False) if count != 1]

    @classmethod
    def _palette(cls, lut: Shape, shape: Shape) -> tuple[str, bool]:
        """From iOS 18, a table's shape is its count along each axis of the weight, its entries, and their length."""
        entries = lut[-2] if len(lut) > 1 else next(iter(lut), 1)
        name = f"{(entries or 1).bit_length() - 1}-bit palette"
        groups = cls._groups(lut[:-2], shape)
        if len(groups) > 1:
            return f"{name}, blocks of {max(groups)}", True
        if groups:
            return f"{name}, groups of {Words.count(groups[0], 'channel')}", False
        return name, False

    @classmethod
    def _scaled(cls, node: Node, shape: Shape) -> tuple[str, bool]:
        data = node.args.get("data") or node.args.get("nonzero_data") or node.arg("quantized_data")
        name = data.storage or re.sub(r"^u?int(\d+)", r"\1-bit", data.dtype)
        scale = node.args["scale"].shape
        groups = cls._groups(scale, shape)
        if node.type.endswith("blockwise_shift_scale") and groups not in ([], [1]):
            return f"{name}, blocks of {max(groups)}", True
        return f"{name}, per {'channel' if groups else 'tensor'}", data.per_block


class Scope(dict[str, Tensor]):
    """The tensors of a function that is being read, in either form of a program."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def declare(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self[tensor.name] = tensor

    def add(self, node: Node) -> None:
        """Define an op's outputs. A compressed weight is a constant, not an op of the function."""
        if Node.is_constant(node.type):
            self.declare(Compression.weight(node, tensor) for tensor in node.outputs)
        else:
            self.function.nodes.append(node)
            self.declare(node.outputs)


# -- Protobuf: .mlmodel and .mlpackage


class Coremltools:
    """The parts of coremltools that can be had without importing it, which takes seconds."""

    @staticmethod
    @functools.cache
    def folder() -> Path | None:
        spec = importlib.util.find_spec("coremltools")
        if spec and spec.origin:
            return Path(spec.origin).parent
        return None

    @staticmethod
    def version() -> str | None:
        if folder := Coremltools.folder():
            with suppress(OSError, IndexError):
                return str(re.findall(r'__version__ = "(.+?)"', (folder / "version.py").read_text("utf-8"))[0])
        return None

    @staticmethod
    @functools.cache
    def proto(name: str) -> Any:
        folder = Coremltools.folder()
        if folder is None:
            raise ComputePlanError("can't be read without coremltools. Run `pip install coremltools`.")
        package = sys.modules.setdefault("_coremltools_proto", types.ModuleType("_coremltools_proto"))
        package.__path__ = [str(folder / "proto")]
        try:
            return importlib.import_module(f"_coremltools_proto.{name}_pb2")
        except (ImportError, TypeError) as error:  # TypeError is how protobuf rejects code for another version.
            raise ComputePlanError(f"can't be read ({error}). Run `pip install -U coremltools protobuf`.") from error


class Protobuf:
    """Reads a message of Model.proto, seeking past its large leaves: an .mlmodel has its weights inline."""

    VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5  # The wire types.
    LARGE_FIELD = 1 << 16  # A longer field that is not a message holds weights or labels.

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    @classmethod
    def read(cls, span: Span, message_name: str) -> Any:
        if span.is_lfs_pointer:
            raise ComputePlanError(LFS_ADVICE)
        message = getattr(Coremltools.proto("Model"), message_name)()
        with span.path.open("rb") as file:
            file.seek(span.offset)
            data = cls(file)._without_weights(span.offset + span.size, message.DESCRIPTOR)
        message.ParseFromString(data)
        return message

    @staticmethod
    def enum_name(message: Any, name: str) -> str:
        value = message.DESCRIPTOR.fields_by_name[name].enum_type.values_by_number.get(getattr(message, name))
        return str(value.name) if value else "UNKNOWN"

    def _without_weights(self, end: int, descriptor: Any, depth: int = 0) -> bytes:
        MAX_DEPTH.check(depth // 3)  # One level of a model is up to three messages.
        kept = bytearray()
        small_from = at = self.file.tell()  # A run of small fields is passed over, and then kept in one read.
        while at < end:
            tag, size = self._header()
            if size <= self.LARGE_FIELD:
                at = self.file.seek(size, os.SEEK_CUR)
                MAX_SPEC.check(len(kept) + min(at, end) - small_from)
                continue
            stop = self.file.tell() + size
            require(stop <= end, DAMAGED)
            body = b""
            if inner := getattr(descriptor.fields_by_number.get(tag // 8), "message_type", None):
                body = self._without_weights(stop, inner, depth + 1)
            self._keep(kept, small_from, at)
            kept += self._encode(tag) + self._encode(len(body)) + body
            MAX_SPEC.check(len(kept))
            small_from = at = self.file.seek(stop)
        require(at == end, DAMAGED)
        self._keep(kept, small_from, end)
        return bytes(kept)

    def _header(self) -> tuple[int, int]:
        """The next field's tag, and how many of its bytes are still to come."""
        tag = self._varint()
        number, wire_type = divmod(tag, 8)
        require(number, DAMAGED)
        if wire_type == self.BYTES:
            return tag, self._varint()
        if wire_type == self.VARINT:
            self._varint()
            return tag, 0
        return tag, {self.FIXED64: 8, self.FIXED32: 4}[wire_type]

    def _keep(self, kept: bytearray, start: int, stop: int) -> None:
        self.file.seek(start)
        kept += self.file.read(stop - start)

    def _varint(self) -> int:
        value = shift = 0
        while (byte := self.file.read(1)[0]) & 0x80:
            value |= (byte & 0x7F) << shift
            shift += 7
            require(shift < 70, DAMAGED)
        return value | byte << shift

    @classmethod
    def _encode(cls, value: int) -> bytes:
        if value < 0x80:
            return bytes([value])
        return bytes([value & 0x7F | 0x80]) + cls._encode(value >> 7)


class Description:
    """Reads a ModelDescription: inputs, the default function and the converter."""

    INTEGER_CLASS = 0x20000  # An array's type is a class and a width in bits, so it reads in an older coremltools too.
    METADATA = "com.github.apple.coremltools."

    @classmethod
    def fill(cls, package: Package, description: Any) -> None:
        package.inputs = cls.inputs(description)
        described = {function.name: cls.inputs(function) for function in description.functions}
        for function in package.functions:
            if not function.stage:
                function.inputs = described.get(function.name, package.inputs) or function.inputs
        if described:
            package.default = description.defaultFunctionName or next(iter(described))
            order = {name: place for place, name in enumerate(described)}
            package.functions.sort(key=lambda function: order.get(function.name, len(order)))
        metadata = description.metadata.userDefined
        if version := metadata.get(cls.METADATA + "version"):
            package.converter.append(f"coremltools {version}")
        if source := metadata.get(cls.METADATA + "source"):
            package.converter.append(source)
        package.export_route = metadata.get(cls.METADATA + "source_dialect") or None

    @classmethod
    def inputs(cls, description: Any) -> list[Feature]:
        return [cls._feature(described) for described in (*description.input, *description.state)]

    @classmethod
    def _feature(cls, described: Any) -> Feature:
        types_ = described.type
        kind = (types_.WhichOneof("Type") or "unknown").removesuffix("Type")
        feature = Feature(described.name, kind, optional=types_.isOptional)
        if kind == "multiArray":
            cls._fill_array(feature, types_.multiArrayType)
        elif kind == "state":
            cls._fill_array(feature, types_.stateType.arrayType)
        elif kind == "image":
            cls._fill_image(feature, types_.imageType)
        elif kind == "dictionary":
            feature.dtype = (types_.dictionaryType.WhichOneof("KeyType") or "").removesuffix("KeyType")
        require(min(itertools.chain(feature.shape, *feature.enumerated), default=0) >= 0, DAMAGED)
        return feature

    @classmethod
    def _fill_array(cls, feature: Feature, array: Any) -> None:
        number_class = "int" if array.dataType & cls.INTEGER_CLASS else "fp"
        feature.dtype = f"{number_class}{array.dataType & 0xFF}"
        feature.enumerated = [list(choice.shape) for choice in array.enumeratedShapes.shapes]
        feature.ranges = list(map(cls._range, array.shapeRange.sizeRanges))
        lowest = [axis.lowerBound for axis in array.shapeRange.sizeRanges]
        feature.shape = list(array.shape) or next(iter(feature.enumerated), lowest)

    @classmethod
    def _fill_image(cls, feature: Feature, image: Any) -> None:
        feature.dtype = Protobuf.enum_name(image, "colorSpace")
        feature.shape = [image.height, image.width]
        feature.enumerated = [[size.height, size.width] for size in image.enumeratedSizes.sizes]
        if image.HasField("imageSizeRange"):
            feature.ranges = [cls._range(image.imageSizeRange.heightRange), cls._range(image.imageSizeRange.widthRange)]

    @staticmethod
    def _range(axis: Any) -> list[int | None]:
        if axis.upperBound < 0:
            return [axis.lowerBound, None]
        return [axis.lowerBound, axis.upperBound]


class ProgramReader:
    """Reads one function of an ML program from its protobuf."""

    # What model.mil and Core ML's plan call the protobuf's opsets and data types.
    MIL_NAMES: ClassVar = {
        "CoreML5": "ios15",
        "CoreML6": "ios16",
        "CoreML7": "ios17",
        "CoreML8": "ios18",
        "CoreML9": "ios26",
        "float16": "fp16",
        "float32": "fp32",
        "float64": "fp64",
    }

    def __init__(self, function: Function) -> None:
        self.function = function
        self.scope = Scope(function)

    @staticmethod
    def count_ops(source: Any) -> int:
        """Count a function's ops without reading them, so that too large a model is refused quickly."""
        block = source.block_specializations.get(source.opset)
        return sum(not Node.is_constant(op.type) for op in block.operations) if block else 0

    def read(self, source: Any) -> Function:
        require(source.opset in source.block_specializations, DAMAGED)
        block = source.block_specializations[source.opset]
        self.function.opset = self.MIL_NAMES.get(source.opset, source.opset)
        self.function.outputs = list(block.outputs)
        self.scope.declare(map(self._tensor, source.inputs))
        self._read_block(block, 0)
        return self.function

    def _read_block(self, block: Any, depth: int) -> None:
        MAX_DEPTH.check(depth)
        MAX_STATEMENTS.check(len(block.operations))
        self.scope.declare(map(self._tensor, block.inputs))
        for op in block.operations:
            if op.type == "const":
                name = op.outputs[0].name
                self.scope[name] = self._constant(op.attributes["val"], name)
                continue
            args = self._args(op.inputs)
            if Node.is_constant(op.type):  # Before iOS 18, a compressed weight's parts are attributes.
                args.update((key, self._constant(op.attributes[key])) for key in op.attributes)
            self.scope.add(Node(op.type, args, list(map(self._tensor, op.outputs))))
            for nested in op.blocks:
                self._read_block(nested, depth + 1)

    def _args(self, inputs: Any) -> dict[str, Tensor]:
        args = {}
        for parameter in sorted(inputs):  # A protobuf map has another order in each process.
            for place, binding in enumerate(inputs[parameter].arguments):
                args[Node.arg_name(parameter, place)] = self._bound(binding)
        return args

    def _bound(self, binding: Any) -> Tensor:
        if name := binding.name:
            return self.scope.get(name, NO_TENSOR)
        return self._constant(binding.value)

    def _tensor(self, named: Any) -> Tensor:
        return Tensor(named.name, *self._type(named.type))

    def _constant(self, value: Any, name: str = "") -> Tensor:
        dtype, shape = self._type(value.type)
        if value.HasField("blobFileValue"):
            self.function.blobs.add(value.blobFileValue.fileName)
        if dtype == "int32":
            return Tensor(name, dtype, shape, True, tuple(value.immediateValue.tensor.ints.values[:8]))
        return Tensor(name, dtype, shape, True)

    @classmethod
    def _type(cls, value_type: Any) -> tuple[str, Shape]:
        if value_type.HasField("stateType"):
            value_type = value_type.stateType.wrappedType
        if not value_type.HasField("tensorType"):
            return (value_type.WhichOneof("type") or "").removesuffix("Type"), ()
        dtype = Protobuf.enum_name(value_type.tensorType, "dataType").lower()
        axes = value_type.tensorType.dimensions
        shape = tuple(axis.constant.size if axis.HasField("constant") else None for axis in axes)
        return cls.MIL_NAMES.get(dtype, dtype), shape


class SpecReader:
    """Reads an .mlmodel or an .mlpackage."""

    NETWORKS = (NEURAL_NETWORK, "neuralNetworkClassifier", "neuralNetworkRegressor")

    @classmethod
    def read_model(cls, files: Files) -> Package:
        package = cls._read_spec(files, "", ".mlmodel")
        if package.defect:
            package.defect = "the weights are in separate files. Give the .mlpackage that holds this spec."
        return package

    @classmethod
    def read_package(cls, files: Files) -> Package:
        """Find the spec through the manifest by hand: coremltools' load_spec rewrites the user's manifest."""
        cls._require_file(files, "Manifest.json")
        manifest = json.loads(files["Manifest.json"].text(MAX_INDEX))
        paths = {key: "Data/" + Files.checked_path(item["path"]) for key, item in manifest["itemInfoEntries"].items()}
        root = paths[manifest["rootModelIdentifier"]]
        cls._require_file(files, root)
        return cls._read_spec(files, root, ".mlpackage")

    @staticmethod
    def _require_file(files: Files, name: str) -> None:
        if defect := files.defect([name]):
            raise ComputePlanError(f"is incomplete: {defect}")

    @classmethod
    def _read_spec(cls, files: Files, root: str, suffix: str) -> Package:
        spec = Protobuf.read(files[root], "Model")
        package = Package(suffix, files, list(cls._functions(spec)))
        require(package.functions, DAMAGED)
        Description.fill(package, spec.description)
        folder = posixpath.dirname(root)
        package.defect = files.defect(path for function in package.functions for path in function.weight_paths(folder))
        return package

    @classmethod
    def _functions(cls, spec: Any, stage: str = "") -> Iterator[Function]:
        kind = spec.WhichOneof("Type")
        require(kind, "holds no model: it is cut off, or needs a newer coremltools. Download it again, or upgrade.")
        body = getattr(spec, kind)
        inputs = Description.inputs(spec.description)
        if kind.startswith("pipeline"):
            for index, model in enumerate(getattr(body, "pipeline", body).models):
                yield from cls._functions(model, Function.substage(stage, index))
        elif kind == ML_PROGRAM:
            MAX_OPS.check(sum(map(ProgramReader.count_ops, body.functions.values())))
            for name in sorted(body.functions):
                yield ProgramReader(Function(name, stage=stage, inputs=inputs)).read(body.functions[name])
        elif kind in cls.NETWORKS:
            outputs = [described.name for described in spec.description.output]
            yield Function(
                kind=NEURAL_NETWORK, stage=stage, nodes=list(cls._layers(body)), inputs=inputs, outputs=outputs
            )
        else:
            yield Function(kind=kind, stage=stage, inputs=inputs)

    @classmethod
    def _layers(cls, network: Any, depth: int = 0) -> Iterator[Node]:
        MAX_DEPTH.check(depth)
        nested = {"branch": ("ifBranch", "elseBranch"), "loop": ("conditionNetwork", "bodyNetwork")}
        MAX_OPS.check(len(network.layers))
        for layer in network.layers:
            kind = layer.WhichOneof("layer") or "unknown"
            sizes = [size for tensor in layer.outputTensor[:1] for size in tensor.dimValue]
            shape = tuple(size if size >= 0 else None for size in sizes)
            yield Node(kind, {}, [Tensor(name, "", shape) for name in layer.output[:1]])
            for name in nested.get(kind, ()):
                yield from cls._layers(getattr(getattr(layer, kind), name), depth + 1)


# -- MIL text: model.mil and analytics.mil


class MilReader:
    """Reads MIL text. The text is first flattened, so that plain patterns are enough."""

    TYPE = r"(?:state<)?tensor<(\w+),\[([\d?,]*)\]>>?"
    DECLARED = re.compile(rf"(?<![\w<])(?:{TYPE}|(\w+) |(list|dict|tuple)<[^ =()]{{0,200}}?>)([A-Za-z_]\w*)(?![\w<])")
    LITERAL = re.compile(rf"(?:{TYPE}|(\w+))\(\[?([-\d,]{{0,80}})")
    MEMBER = re.compile(r"[(,](\w+(?:<[^()]{0,200}>)?(?:\([^()]*\))?)")  # Of a tuple: a name or a literal.
    OP = re.compile(r"(?:([^=()]*)=)?(\w+)(?:<\w+>)?(?=\()")
    BREAK = re.compile(r"(;|\{(?<=[\w)\]]\{)|\}->\([^()]*\))")  # A block's brace follows a name; a dict's never does.
    KEY = re.compile(r"[,(\[](\w+)=")
    NAME = re.compile(r"\w+")
    NO_OP = re.compile(r"->|=\s*(?:const|tensor_buffer_to|tensor_to_tensor_buffer)")
    TRANSFER_OPS = ("tensor_buffer_to_tensor", "tensor_to_tensor_buffer")  # Inserted by Core ML; in no plan.
    TRANSFER_SUFFIX = "_4D454D5F4F5054"  # On the name that a transfer op displaced.

    def __init__(self, span: Span) -> None:
        self.strings: list[str] = []
        text = span.text()
        # Counted first, since reading them is what takes time and memory.
        MAX_STATEMENTS.check(text.count(";"))
        MAX_OPS.check(text.count(";") - len(self.NO_OP.findall(text)))
        self.text = self._flatten(text)
        self.functions: list[Function] = []
        self.scope = Scope(Function())
        self.depth = 0

    @classmethod
    def read_text(cls, files: Files) -> Package:
        package = Package("", files, cls(files[""]).read())
        if len(package.functions) > 1:
            package.default = package.functions[0].name
        return package

    def read(self) -> list[Function]:
        text = self.text
        require(all(text.count(left) == text.count(right) for left, right in ("()", "[]", "{}")), DAMAGED)
        require(text.startswith("program") and text.endswith("}"), DAMAGED)
        parts = self.BREAK.split(text)
        for statement, end in zip(parts[::2], parts[1::2], strict=False):
            self._read_statement(statement, end)
        require(self.functions, DAMAGED)
        self.functions[0].blobs = {string for string in self.strings if string.startswith("@model_path/")}
        return self.functions

    def _flatten(self, text: str) -> str:
        """Replace each string by its number in self.strings, and drop spacing, blob references and buffer layouts."""
        parts = re.split(r'"([^"\\]*(?:\\.[^"\\]*)*)"?', text, flags=re.DOTALL)
        self.strings = list(map(self._unescape, parts[1::2]))
        parts[1::2] = [f'"{number}"' for number in range(len(self.strings))]
        flat = " ".join("".join(parts).split())
        flat = re.sub(r" ?([,=()\[\]{}<>;]) ?", r"\1", flat)
        flat = re.sub(r"BLOBFILE\((?:[^()]{0,99}\([^()]{0,99}\)){0,9}\)", "BLOB", flat)
        flat = re.sub(r"tensor_buffer<(\w+),shape=(\[[\d?,]*\])[^<>]*>", r"tensor<\1,\2>", flat)
        return flat.replace(self.TRANSFER_SUFFIX, "")

    @staticmethod
    def _unescape(string: str) -> str:
        if "\\" not in string:
            return string
        return re.sub(r"\\(.)", lambda escape: " " if escape[1] in "nrt" else escape[1], string)

    def _read_statement(self, statement: str, end: str) -> None:
        if statement.startswith("func "):
            self._start_function(statement)
        elif self.functions and statement:
            self._read_op(statement)
            if end == "{":  # The statement is, or ends in, the header of a nested block.
                self.scope.declare(self._declared(statement))
                self.depth += 1
                MAX_DEPTH.check(self.depth)
        if end.startswith("}"):
            self.functions[-1].outputs = self.NAME.findall(end)  # The function's own block closes last.
            self.depth -= 1

    def _start_function(self, header: str) -> None:
        match = re.match(r"func (\w+)(?:<(\w+)>)?", header)
        if not match:
            raise ComputePlanError(DAMAGED)
        function = Function(match[1], opset=match[2])
        self.functions.append(function)
        self.scope = Scope(function)
        self.depth = 0
        signature, _, attributes = header[match.end() :].partition(")[")
        function.switch_ms = self._times(re.findall(r"\b((?:Launch|Src)_\w+)=[^()=]{0,99}\(([^()]+)\)", attributes))
        self.scope.declare(self._declared(signature))
        inputs = {}
        for tensor in self.scope.values():
            inputs[tensor.name] = Feature(tensor.name, dtype=tensor.dtype, shape=[axis or 1 for axis in tensor.shape])
        for name in re.findall(r"state<[^<>]*<[^<>]*>>(\w+)", signature):
            inputs[name].kind = "state"
        self._read_flexible_shapes(attributes, inputs)
        function.inputs = list(inputs.values())

    def _read_flexible_shapes(self, attributes: str, inputs: dict[str, Feature]) -> None:
        """FlexibleShapeInformation is a run of tables, each a name and then {input, value} pairs."""
        table = ""
        for number, value in re.findall(r'"(\d+)",(\[[-\d,\[\]]*\])?', attributes):
            name = self.strings[int(number)]
            if value and name in inputs:
                self._set_shape(inputs[name], table, [int(size) for size in re.findall(r"-?\d{1,18}", value)])
            elif name in ("DefaultShapes", "EnumeratedShapes", "RangeDims"):
                table = name

    @staticmethod
    def _set_shape(feature: Feature, table: str, sizes: list[int]) -> None:
        if table == "RangeDims":
            pairs = zip(sizes[::2], sizes[1::2], strict=True)
            feature.ranges = [[abs(low), high if high >= 0 else None] for low, high in pairs]
        elif table == "EnumeratedShapes":
            feature.enumerated.append(list(map(abs, sizes)))
        else:
            feature.shape = list(map(abs, sizes))

    def _read_op(self, text: str) -> None:
        match = self.OP.match(text)
        if not match or not (match[1] or self.KEY.match(text, match.end())):  # Only a block's header.
            require("=" not in text, DAMAGED)
            return
        declaration, op_type = match.groups("")
        outputs = self._declared(declaration)
        require(outputs or not declaration, DAMAGED)
        arguments, _, attributes = text[match.end() :].partition(")[")
        if op_type == "const":
            self._define_constant(outputs[0], attributes)
        elif Node.is_constant(op_type):  # Before iOS 18, a compressed weight's parts are attributes.
            self.scope.add(Node(op_type, self._args(arguments) | self._args("[" + attributes), outputs))
        elif op_type in self.TRANSFER_OPS:
            self.scope.setdefault(outputs[0].name, self._args(arguments).get("input", NO_TENSOR))
        else:
            self.scope.add(Node(op_type, self._args(arguments), outputs, self._analysis(attributes)))

    def _define_constant(self, declared: Tensor, attributes: str) -> None:
        ints = self._value(attributes.partition("val=")[2]).ints if declared.dtype == "int32" else ()
        self.scope[declared.name] = Tensor(declared.name, declared.dtype, declared.shape, True, ints)

    def _declared(self, text: str) -> list[Tensor]:
        found = self.DECLARED.findall(text)
        return [Tensor(name, dtype + scalar + other, self._shape(axes)) for dtype, axes, scalar, other, name in found]

    @staticmethod
    def _shape(axes: str) -> Shape:
        return tuple(None if axis == "?" else min(int(axis), 1 << 63) for axis in axes.split(",") if axis)

    def _pairs(self, text: str) -> dict[str, str]:
        """Split `(a=x,b=y` or `[a=x,b=y`. Each value keeps what follows it, so match values from their start."""
        parts = self.KEY.split(text)
        return dict(zip(parts[1::2], parts[2::2], strict=True))

    def _args(self, text: str) -> dict[str, Tensor]:
        args = {}
        for parameter, value in self._pairs(text).items():
            members = self.MEMBER.findall(value) if value.startswith("(") else [value]
            for place, member in enumerate(members):
                args[Node.arg_name(parameter, place)] = self._value(member)
        return args

    def _value(self, text: str) -> Tensor:
        if text in self.scope:
            return self.scope[text]
        if literal := self.LITERAL.match(text):
            dtype, axes, scalar, numbers = literal.groups("")
            constant = Tensor("", dtype + scalar, self._shape(axes), True)
            if constant.dtype == "int32":
                return constant._replace(ints=tuple(map(int, re.findall(r"-?\d+", numbers))))
            return constant
        if name := self.NAME.match(text):
            return self.scope.get(name[0], NO_TENSOR)
        return NO_TENSOR

    def _analysis(self, text: str) -> Analysis | None:
        if "SelectedBackend=" not in text:
            return None
        attributes = defaultdict(str, self._pairs("[" + text))
        times = re.findall(r'\{"(\d+)",([^{}]+)\}', attributes["EstimatedRuntime"])
        estimates = self._times((self.strings[int(backend)], ms) for backend, ms in times)
        messages = self._quoted(attributes["ValidationMessage"])
        message = dict(zip(messages[::2], messages[1::2], strict=False)).get("ane", "")
        supported = "ane" in self._quoted(attributes["BackendSupport"])
        backend = self._quoted(attributes["SelectedBackend"])[0]
        return Analysis(backend, supported, estimates, Privacy.message(message) if message else None)

    def _quoted(self, text: str) -> list[str]:
        return [self.strings[int(number)] for number in re.findall(r'"(\d+)"', text)]

    @staticmethod
    def _times(pairs: Iterable[tuple[str, str]]) -> dict[str, float]:
        """Milliseconds by name, without those that can't be times."""
        times = {}
        for name, text in pairs:
            ms = float.fromhex(text) if "x" in text.lower() else float(text)
            if 0 <= ms < 1e30:
                times[name] = ms
        return times


# -- Compiled models: .mlmodelc


class CompiledReader:
    """Reads an .mlmodelc. Core ML may still read a part that we can't, so such a part is only marked."""

    MARKS = ("coremldata.bin", "model.mil", "model.espresso.net")
    # The layout of coremldata.bin is undocumented: a model type, a name, a gap, and the ModelDescription.
    NAME_LENGTH_AT, NAME_AT, GAP = 0x1C, 0x24, 32

    def __init__(self, files: Files) -> None:
        self.files = files
        self.needed = ["coremldata.bin"]

    @classmethod
    def read(cls, files: Files) -> Package:
        return cls(files)._package()

    def _package(self) -> Package:
        functions = list(self._functions(self.files, "", ""))
        unstaged = [function for function in functions if not function.stage]
        if any(function.kind == NEURAL_NETWORK for function in unstaged):
            self.needed.append("model.espresso.weights")
        package = Package(".mlmodelc", self.files, functions, functions[0].inputs)
        package.defect = self.files.defect(self.needed)
        package.aborts_core_ml = bool(self.files.defect(["coremldata.bin"]))
        if [function.name for function in unstaged] not in ([], ["main"]):
            package.default = self._default_function() or unstaged[0].name
        with suppress(ComputePlanError), reading("coremldata.bin"):  # Without it, the MIL's own inputs stand.
            Description.fill(package, self._description(self.files["coremldata.bin"]))
        return package

    def _default_function(self) -> str | None:
        with suppress(ComputePlanError), reading("metadata.json"):
            return str(json.loads(self.files["metadata.json"].text(MAX_INDEX))[0]["defaultFunctionName"])
        return None

    def _description(self, data: Span) -> Any:
        size_at = self.NAME_AT + data.number("Q", self.NAME_LENGTH_AT) + self.GAP
        size = data.number("Q", size_at)
        require(size, DAMAGED)
        return Protobuf.read(data.part(size_at + 8, size), "ModelDescription")

    def _functions(self, files: Files, folder: str, stage: str) -> Iterator[Function]:
        """Yield the functions of each stage, and note the weight files that they name."""
        index = 0
        while inner := files.under(f"model{index}"):
            yield from self._functions(inner, f"{folder}model{index}/", Function.substage(stage, index))
            index += 1
        if index:
            return
        try:
            functions = self._read_stage(files)
        except ComputePlanError as error:
            functions = [Function(unreadable=str(error))]
        for function in functions:
            function.stage = stage
            self.needed += function.weight_paths(folder)
            yield function

    @staticmethod
    def _read_stage(files: Files) -> list[Function]:
        if "model.mil" in files:
            with reading("model.mil"):
                return MilReader(files["model.mil"]).read()
        if "model.espresso.net" in files:
            with reading("model.espresso.net"):
                network = Function(kind=NEURAL_NETWORK)
                for layer in json.loads(files["model.espresso.net"].text())["layers"]:
                    network.nodes.append(Node(str(layer["type"]), {}, [Tensor(layer.get("top", "").split(",")[0])]))
                return [network]
        with reading("coremldata.bin"):  # It opens with the number of the model's type in Model.proto.
            number = files["coremldata.bin"].number("I", 0)
            kind = Coremltools.proto("Model").Model.DESCRIPTOR.fields_by_number[number].name
        require(kind not in (ML_PROGRAM, *SpecReader.NETWORKS), "model.mil or model.espresso.net is missing.")
        return [Function(kind=kind)]


# -- ExecuTorch programs: .pte


@dataclass(eq=False)
class Partition:
    """A part of a .pte method that runs in Core ML."""

    BACKEND = "CoreMLBackend"

    package: Package
    function: str | None
    compile_specs: dict[str, str]

    @property
    def functions(self) -> list[Function]:
        wanted = self.function or self.package.default
        return [function for function in self.package.functions if wanted in (None, function.name)]


class Pte(NamedTuple):
    """An ExecuTorch program: what each method calls, in order."""

    methods: dict[str, list[Step | Partition]]


class FlatBuffer:
    """Fields of FlatBuffer tables, read by offset. A table is its position; a slot is its place in the schema."""

    def __init__(self, file: IO[bytes], whole: Span) -> None:
        self.file = file
        self.whole = whole
        self.entries = 0
        self.root = self._unpack("I", 0)

    def _unpack(self, code: str, at: int) -> int:
        self.file.seek(self.whole.part(at, 0).offset)
        return int(struct.unpack("<" + code, self.file.read(struct.calcsize(code)))[0])

    def _find(self, table: int, slot: int) -> int | None:
        """Where a field is. One at its default is absent."""
        layout = table - self._unpack("i", table)
        entry = 4 + 2 * slot
        if entry >= self._unpack("H", layout):
            return None
        offset = self._unpack("H", layout + entry)
        return table + offset if offset else None

    def number(self, table: int, slot: int, code: str) -> int:
        at = self._find(table, slot)
        return 0 if at is None else self._unpack(code, at)

    def child(self, table: int, slot: int) -> int:
        at = self._find(table, slot)
        return -1 if at is None else at + self._unpack("I", at)

    def data(self, table: int, slot: int, width: int = 1) -> Span:
        at = self.child(table, slot)
        if at < 0:
            return self.whole.part(0, 0)
        return self.whole.part(at + 4, self._unpack("I", at) * width)

    def text(self, table: int, slot: int) -> str:
        span = self.data(table, slot)
        self.file.seek(span.offset)
        return self.file.read(min(span.size, 1024)).decode("utf-8", "replace")

    def tables(self, table: int, slot: int) -> list[int]:
        span = self.data(table, slot, 4)
        self.entries += span.size // 4
        MAX_PTE_ENTRIES.check(self.entries)
        start = span.offset - self.whole.offset
        return [at + self._unpack("I", at) for at in range(start, start + span.size, 4)]


class PayloadReader:
    """Reads a partition's payload: a flattened folder, with its JSON index written backwards at the end."""

    FOLDER = 1  # A node's kind.

    @classmethod
    def read(cls, payload: Span) -> Package:
        files = cls._files(payload)
        require(files.size <= payload.size, DAMAGED)  # Overlaps would multiply a copy.
        if compiled := files.under("model.mlmodelc"):
            return CompiledReader.read(compiled)
        return SpecReader.read_package(files.under("model.mlpackage"))

    @staticmethod
    def _index(payload: Span) -> list[Any]:
        for window in (MAX_INDEX.most // 32, MAX_INDEX.most):
            size = min(window, payload.size)
            tail = payload.part(payload.size - size, size).head(size).rstrip(b"\0")  # A large one is padded.
            with suppress(json.JSONDecodeError):
                index, _ = json.JSONDecoder().raw_decode(tail[::-1].decode("utf-8", "replace"))
                return list(index["nodes"])
        raise ComputePlanError(f"has a partition whose index is damaged or over the limit of {MAX_INDEX.most:,} bytes.")

    @classmethod
    def _files(cls, payload: Span) -> Files:
        nodes = cls._index(payload)
        files = Files()
        pending = [("", nodes[-1])]
        while pending:
            folder, parent = pending.pop()
            for name, number in parent["children"].items():
                node = nodes[number]
                path = Files.checked_path(folder + Files.checked_path(name))
                require(len(files) < len(nodes), DAMAGED)  # Or a folder holds itself.
                require(files.keys().isdisjoint({path, path + "/"}), DAMAGED)
                if node["kind"] == cls.FOLDER:
                    files[path + "/"] = payload.part(0, 0)
                    pending.append((path + "/", node))
                else:
                    files[path] = payload.part(node["dataRegion"]["offset"], node["dataRegion"]["size"])
        return files


class PteReader(FlatBuffer):
    """Reads a .pte. The inner classes give the slots of the tables in ExecuTorch's schema/program.fbs."""

    class BundledProgram:  # From another schema: a .pte with its test cases.
        PROGRAM = 2

    class Program:
        PLANS, INLINE_DATA, SEGMENTS, NAMED_DATA = 1, 3, 4, 7

    class ExecutionPlan:
        NAME, CHAINS, OPERATORS, DELEGATES = 0, 5, 6, 7

    class Chain:
        INSTRUCTIONS = 2

    class Instruction:
        TYPE, CALL = 0, 1
        KERNEL_CALL, DELEGATE_CALL = 1, 2  # Values of TYPE. The others only move and free values.

    class Call:
        INDEX = 0

    class Operator:
        NAME, OVERLOAD = 0, 1

    class Delegate:
        ID, PROCESSED, COMPILE_SPECS = 0, 1, 2

    class Processed:
        IN_SEGMENT, INDEX = 0, 1

    class Pair:  # CompileSpec and NamedData.
        KEY, VALUE = 0, 1

    class Segment:
        OFFSET, SIZE = 0, 1

    class InlineData:
        DATA = 0

    PROGRAM_SIZE_AT, SEGMENTS_AT = 16, 24  # In the extended header.

    def __init__(self, file: IO[bytes], whole: Span) -> None:
        super().__init__(file, whole)
        header = whole.head(12)
        require(header[4:8] == b"ET12", "is in a .pte format that this release does not know. Upgrade this tool.")
        self.base = 0
        if header[8:] == b"eh00":
            require(whole.number("Q", self.PROGRAM_SIZE_AT) <= whole.size, DAMAGED)
            self.base = whole.number("Q", self.SEGMENTS_AT)
        self.segments = list(map(self._segment, self.tables(self.root, self.Program.SEGMENTS)))
        inline = self.tables(self.root, self.Program.INLINE_DATA)
        self.inline = [self.data(table, self.InlineData.DATA) for table in inline]
        named = self.tables(self.root, self.Program.NAMED_DATA)
        self.named = {self.text(table, self.Pair.KEY): self.number(table, self.Pair.VALUE, "I") for table in named}
        self.package = functools.cache(PayloadReader.read)  # Methods that share weights share a payload.

    @classmethod
    def read(cls, path: Path) -> Pte:
        with path.open("rb") as file:
            return cls(file, Span.of_file(path))._program()

    @classmethod
    def read_bundled(cls, path: Path) -> Pte:
        with path.open("rb") as file:
            bundle = FlatBuffer(file, Span.of_file(path))
            return cls(file, bundle.data(bundle.root, cls.BundledProgram.PROGRAM))._program()

    def _program(self) -> Pte:
        plans = self.tables(self.root, self.Program.PLANS)
        require(plans, DAMAGED)
        return Pte({self.text(plan, self.ExecutionPlan.NAME): list(self._calls(plan)) for plan in plans})

    def _segment(self, table: int) -> Span:
        size = self.number(table, self.Segment.SIZE, "Q")
        if not size:  # An empty one may lie past the file's end.
            return self.whole.part(0, 0)
        return self.whole.part(self.base + self.number(table, self.Segment.OFFSET, "Q"), size)

    def _calls(self, plan: int) -> Iterator[Step | Partition]:
        callees: dict[int, Sequence[Step | Partition]] = {
            self.Instruction.KERNEL_CALL: list(map(self._kernel, self.tables(plan, self.ExecutionPlan.OPERATORS))),
            self.Instruction.DELEGATE_CALL: list(map(self._delegate, self.tables(plan, self.ExecutionPlan.DELEGATES))),
        }
        for chain in self.tables(plan, self.ExecutionPlan.CHAINS):
            for instruction in self.tables(chain, self.Chain.INSTRUCTIONS):
                kind = self.number(instruction, self.Instruction.TYPE, "B")
                if kind in callees:
                    call = self.child(instruction, self.Instruction.CALL)
                    yield callees[kind][self.number(call, self.Call.INDEX, "I")]

    def _kernel(self, table: int) -> Step:
        name = Words.join(".", self.text(table, self.Operator.NAME), self.text(table, self.Operator.OVERLOAD))
        return Step("kernel", name)

    def _delegate(self, table: int) -> Step | Partition:
        backend = self.text(table, self.Delegate.ID)
        if backend != Partition.BACKEND:
            return Step("delegate", backend)
        processed = self.child(table, self.Delegate.PROCESSED)
        store = self.segments if self.number(processed, self.Processed.IN_SEGMENT, "B") else self.inline
        payload = store[self.number(processed, self.Processed.INDEX, "I")]
        function = None
        if payload.head(4) == b"CMJR":  # A reference to one function of a payload that methods share.
            shared = json.loads(payload.head(MAX_INDEX.most)[4:])
            require(shared["key"] in self.named, "keeps a partition in a separate .ptd file. Export it as one file.")
            payload = self.segments[self.named[shared["key"]]]
            function = shared["functionName"]
        pairs = self.tables(table, self.Delegate.COMPILE_SPECS)
        specs = {self.text(pair, self.Pair.KEY): self.text(pair, self.Pair.VALUE) for pair in pairs}
        return Partition(self.package(payload), function, specs)


# -- Xcode's performance report: .mlperf


@dataclass
class PlannedOp:
    """What a plan says of one op."""

    operator: str
    output: str | None = None
    device: Device | None = None
    ane_supported: bool | None = None
    cost: float | None = None


@dataclass
class PlannedFunction:
    """What a plan says of one function."""

    stage: str
    name: str
    ops: list[PlannedOp]

    @property
    def is_placed(self) -> bool:
        return any(op.device for op in self.ops)


class XcodeReport(NamedTuple):
    """What may be shown of the report. Its serial number, device id, device name and paths are never read."""

    model_name: str
    size_bytes: int | None
    machine: Machine
    units: str
    functions: list[PlannedFunction]
    timing: Timing | None


class XcodeReader:
    """Reads report.json. The layout is that of one real report, of an ML program."""

    FORMAT = "mlperf"
    UNITS = ("cpu_only", "cpu_and_gpu", "all", "cpu_and_ne")  # In the order of MLComputeUnits.
    DEVICES: ClassVar[dict[str, Device]] = {"neuralEngine": "ANE", "gpu": "GPU", "cpu": "CPU"}

    @classmethod
    def read(cls, data: Any) -> XcodeReport:
        results = data["deviceResults"]
        if "program" not in results["modelStructure"]:
            raise ComputePlanError("is Xcode's report of a model that is no ML program, which this release can't read.")
        sources = results["modelStructure"]["program"]["_0"]["functions"]
        functions = [PlannedFunction("", name, list(cls._ops(source["block"]))) for name, source in sources.items()]
        require(functions, DAMAGED)
        MAX_OPS.check(sum(op.device is not None for function in functions for op in function.ops))
        metadata = data.get("modelMetadata", {})
        units = cls.UNITS[Codec.decode(int, data["computeUnit"])]
        return XcodeReport(
            posixpath.basename(metadata.get("fileName", "")) or "model",
            Codec.decode(int, metadata.get("size", 0)) or None,
            cls._machine(data.get("deviceInfo", {}), results),
            units,
            [function for function in functions if function.is_placed] or functions[:1],
            cls._timing(results, units),
        )

    @classmethod
    def _machine(cls, info: Any, results: Any) -> Machine:
        shown = {"device": info.get("modelName"), "os": info.get("osNameAndVersionWithoutBuildNumber")}
        machine = Codec.decode(Machine, shown)
        if devices := results.get("availableComputeDevices"):
            machine.has_ane = "ANE" in map(cls._device, devices)
        return machine

    @classmethod
    def _device(cls, device: Any) -> Device:
        (kind,) = device["deviceType"]
        return cls.DEVICES.get(kind, "unknown")

    @classmethod
    def _ops(cls, block: Any, depth: int = 0) -> Iterator[PlannedOp]:
        MAX_DEPTH.check(depth)
        for operation in block["operations"]:
            fields = {
                "operator": operation["operatorName"],
                "output": next((output["name"] for output in operation["outputs"]), None),
                "cost": (operation.get("cost") or {}).get("weight"),
            }
            op = Codec.decode(PlannedOp, fields)
            if usage := operation.get("deviceUsage"):
                op.device = cls._device(usage["preferred"])
                op.ane_supported = "ANE" in map(cls._device, usage["supported"])
            yield op
            for nested in operation.get("blocks", ()):
                yield from cls._ops(nested, depth + 1)

    @staticmethod
    def _timing(results: Any, units: str) -> Timing | None:
        def ms(work: str) -> list[float]:
            return [1e3 * seconds for seconds in Codec.decode(list[float], results.get(work, {}).get("samples", []))]

        runs_ms = ms("predict")
        if not runs_ms:
            return None
        loads_ms = ms("load")
        timing = Timing.of_runs(units, runs_ms, next(iter(loads_ms), None), "xcode")
        timing.loads_ms = loads_ms
        return timing


# -- Saved reports


class Codec:
    """Records to and from JSON, checked against their type hints."""

    @staticmethod
    def decode(kind: type[T], value: Any) -> T:
        return typing.cast(T, Codec._decoder(typing.cast(Any, kind))(value))

    @staticmethod
    @functools.cache
    def _decoder(hint: Any) -> Callable[[Any], Any]:
        origin = typing.get_origin(hint)
        args = typing.get_args(hint)
        if isinstance(hint, type) and is_dataclass(hint):
            members = {name: Codec._decoder(member) for name, member in typing.get_type_hints(hint).items()}
            return lambda value: hint(**{key: members[key](item) for key, item in value.items() if key in members})
        if origin in (types.UnionType, typing.Union):
            present = Codec._decoder(args[0])
            return lambda value: None if value is None else present(value)
        if origin is list:
            member = Codec._decoder(args[0])
            return lambda value: list(map(member, Codec._exactly(list, value)))
        if origin is dict:
            member = Codec._decoder(args[1])
            return lambda value: {key: member(item) for key, item in value.items()}
        if origin is Literal:
            return lambda value: args[args.index(value)]
        if hint in (int, float):
            return functools.partial(Codec._number, hint)
        return functools.partial(Codec._exactly, hint)

    @staticmethod
    def _exactly(kind: type, value: Any) -> Any:
        require(type(value) is kind, DAMAGED)
        return value

    @staticmethod
    def _number(kind: type, value: Any) -> Any:
        require(type(value) in (int, float) and 0 <= value < 1e40, DAMAGED)
        if kind is float:
            return value
        require(value % 1 == 0, DAMAGED)  # Some JSON tools write 1 as 1.0.
        return int(value)


@dataclass
class SavedModel:
    """A ModelResult without its methods."""

    name: str
    format: str = "unknown"
    size_bytes: int | None = None
    machine: Machine = field(default_factory=Machine)


@dataclass
class SavedGraph:
    """In the JSON, a graph also has the fields of FileFacts."""

    model: str
    label: str
    function: str
    source: Source
    ops: list[Op]
    method: str | None = None
    part: str | None = None
    compute_units: str | None = None
    no_plan: str | None = None
    compile_failure: str | None = None
    prediction_failed: bool = False
    extracted: list[str] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)  # These three cover a whole pipeline, on its first stage.
    timed_inputs: dict[str, list[int]] = field(default_factory=dict)
    power: Power | None = None


@dataclass
class SavedStep:
    """A Step whose graph is an index into the report's graphs."""

    kind: Literal["coreml", "delegate", "kernel"]
    name: str
    graph: int | None = None


@dataclass
class SavedMethod:
    """Only a .pte's methods are saved. The others follow from their graphs."""

    model: str
    name: str
    steps: list[SavedStep]


@dataclass
class SavedReport:
    """In the JSON, a report also has `schema`, `graphs` and `findings`."""

    version: str = __version__
    command: str = ""
    machine: Machine = field(default_factory=Machine)
    models: list[SavedModel] = field(default_factory=list)
    methods: list[SavedMethod] = field(default_factory=list)
    trace: Trace | None = None
    errors: list[str] = field(default_factory=list)
    baseline: Snapshot | None = None


class Schema1:
    """The saved form of a report: flat lists, joined by name and index. No other code knows those joins."""

    NUMBER = 1  # Raised only when an older release could not read a report; a new field does not raise it.

    @classmethod
    def flatten(cls, report: Report) -> dict[str, object]:
        places: dict[Graph | None, int] = {graph: place for place, graph in enumerate(report.graphs)}
        saved = SavedReport(
            report.version,
            report.command,
            report.machine,
            trace=report.trace,
            errors=report.errors,
            baseline=report.baseline,
        )
        saved.models = [
            SavedModel(model.name, model.format, model.size_bytes, model.machine) for model in report.models
        ]
        for method in report.methods:
            if method.is_pte:
                steps = [SavedStep(step.kind, step.name, places.get(step.graph)) for step in method.steps]
                saved.methods.append(SavedMethod(method.model.name, method.name, steps))
        measured = {measurement.graphs[0]: measurement for measurement in report.measurements}
        graphs = [cls._flatten_graph(graph, measured.get(graph, Measurement([]))) for graph in report.graphs]
        return {"schema": cls.NUMBER, **vars(saved), "graphs": graphs}

    @staticmethod
    def _flatten_graph(graph: Graph, measurement: Measurement) -> dict[str, object]:
        saved = SavedGraph(
            graph.model.name,
            graph.label,
            graph.function,
            graph.source,
            graph.ops,
            method=graph.method.name if graph.method.is_pte else None,
            part=graph.part,
            compute_units=graph.asked_units,
            no_plan=graph.failure.reason if graph.failure else None,
            compile_failure=graph.compile_failure,
            prediction_failed=graph.prediction_failed,
            extracted=graph.extracted,
            timings=measurement.timings,
            timed_inputs=measurement.inputs,
            power=measurement.power,
        )
        return vars(saved) | vars(graph.facts)

    @classmethod
    def read(cls, data: Any) -> Report:
        require("schema" in data, f"is JSON, but not a report saved by {PROGRAM}.")
        require(data["schema"] <= cls.NUMBER, f"is a report of a newer schema ({data['schema']}). Upgrade this tool.")
        return cls()._build(Codec.decode(SavedReport, data), data["graphs"])

    def __init__(self) -> None:
        self.models: dict[str, ModelResult] = {}
        self.methods: dict[tuple[str, str, bool], MethodResult] = {}

    def _build(self, saved: SavedReport, graph_objects: list[Any]) -> Report:
        self.models = {model.name: ModelResult(**vars(model)) for model in saved.models}
        methods = [self._method(method.model, method.name, is_named=True, is_pte=True) for method in saved.methods]
        graphs = [self._graph(Codec.decode(SavedGraph, item), Codec.decode(FileFacts, item)) for item in graph_objects]
        for method, saved_method in zip(methods, saved.methods, strict=True):
            for step in saved_method.steps:
                graph = None if step.graph is None else graphs[step.graph]
                require(graph is None or graph.model is method.model, DAMAGED)
                method.steps.append(Step(step.kind, step.name, graph))
        models = list(self.models.values())
        return Report(saved.version, saved.command, saved.machine, models, saved.trace, saved.errors, saved.baseline)

    def _method(self, model_name: str, name: str, is_named: bool, is_pte: bool = False) -> MethodResult:
        model = self.models.setdefault(model_name, ModelResult(model_name))
        key = (model_name, name, is_pte)
        if key not in self.methods:
            self.methods[key] = model.add_method(name, is_named, is_pte)
        return self.methods[key]

    def _graph(self, saved: SavedGraph, facts: FileFacts) -> Graph:
        require(all(len(axis) == 2 for feature in facts.inputs for axis in feature.ranges), DAMAGED)
        require(all(timing.compute_units in UNITS for timing in saved.timings), DAMAGED)
        if saved.method is None:
            is_named = saved.label != Words.join(": ", saved.model, saved.part)
            method = self._method(saved.model, saved.function, is_named)
        else:
            method = self._method(saved.model, saved.method, is_named=True, is_pte=True)
        graph = Graph(method, saved.function, saved.ops, part=saved.part, facts=facts, extracted=saved.extracted)
        graph.compile_failure = saved.compile_failure
        graph.prediction_failed = saved.prediction_failed
        method.graphs.append(graph)
        if saved.source != "static":
            graph.plan = Plan(saved.source, saved.compute_units)
        elif saved.no_plan:
            graph.plan = PlanFailure(saved.no_plan, saved.compute_units)
        if saved.timings or saved.power or saved.timed_inputs:
            method.measurements.append(Measurement([graph], saved.timings, saved.power, saved.timed_inputs))
        elif method.is_pipeline and method.measurements:
            method.measurements[0].graphs.append(graph)
        return graph


# -- What a path holds


Content = Package | Pte | XcodeReport | Report


def read_json(path: Path) -> XcodeReport | Report:
    """The order of Xcode's keys varies, so its report is told from ours only once it is parsed."""
    data = json.loads(Span.of_file(path).text())
    return XcodeReader.read(data) if "deviceResults" in data else Schema1.read(data)


class FileHeader:
    """The little of a file or a folder that tells its format."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.suffix = path.suffix.lower()
        self.is_folder = path.is_dir()
        self.names: set[str] = set()
        self.head = b""
        if self.is_folder:
            self.names = set(os.listdir(path))
        else:
            require(path.exists(), "does not exist. Check the path.")
            require(path.is_file(), "is not a regular file. Save it to disk first.")
            self.head = Span.of_file(path).head(4096)
        self.text = Span.decode(self.head).lstrip()

    def is_package(self) -> bool:
        if self.suffix == ".mlpackage" and self.names & {"Manifest.json", "Data"}:
            return True
        manifest = self.path / "Manifest.json"  # Other things have one too.
        if not os.path.isfile(manifest):
            return False
        return "itemInfoEntries" in Span.decode(Span.of_file(manifest).head(MAX_INDEX.most))

    def is_compiled(self) -> bool:
        folders = (self.path, self.path / "model0") if self.is_folder else ()
        return any(os.path.exists(folder / mark) for folder in folders for mark in CompiledReader.MARKS)

    @staticmethod
    def starting(pattern: bytes) -> Callable[[FileHeader], object]:
        return lambda header: not header.is_folder and re.match(pattern, header.head, re.DOTALL)

    @staticmethod
    def saying(pattern: str) -> Callable[[FileHeader], object]:
        return lambda header: re.match(pattern, header.text)


class Format(NamedTuple):
    """A kind of input: how to tell it, and how to read it or why it is refused."""

    name: str
    matches: Callable[[FileHeader], object]
    read: Callable[[Path], Content] | None = None
    refusal: str = ""
    suffix: str = ""  # Only a model has one. In a folder, the rest is read only where no model is.

    @classmethod
    def refused(cls, matches: Callable[[FileHeader], object], refusal: str) -> Format:
        return cls("refused", matches, refusal=refusal)

    @staticmethod
    def is_suggested_by(name: str) -> bool:
        """Whether a path in a zip looks like that of an input, or of a part of one."""
        suffixes = {posixpath.splitext(part)[1] for part in name.lower().split("/")}
        has_suffix = not suffixes.isdisjoint({*MODEL_SUFFIXES, ".mlperf", ".mil", ".zip"})
        return has_suffix or posixpath.basename(name) in (*CompiledReader.MARKS, "report.json")

    @staticmethod
    def of(path: Path) -> Format:
        """Tell a format from the content, or raise with what the file is instead."""
        header = FileHeader(path)
        found = next((format for format in FORMATS if format.matches(header)), None)
        if found is None:
            wanted = f"{', '.join(MODEL_SUFFIXES)}, analytics.mil or saved report"
            raise ComputePlanError(f"is not a Core ML model, or is damaged. Give a {wanted}.")
        if found.refusal:
            raise ComputePlanError(found.refusal)
        return found


FOREIGN = "is {} file, not a Core ML model. Convert it with coremltools or export it with ExecuTorch first."
CORE_AI = "is for Apple's Core AI, not Core ML, so it has no compute plan. Profile it with Xcode's Core AI instrument."
CORE_AI_SUFFIXES = (".aimodel", ".aimodelc")

# To add an input format, add a row. The first that matches decides.
FORMATS = (
    Format.refused(lambda header: header.suffix in CORE_AI_SUFFIXES, CORE_AI),
    Format(
        "mlpackage", FileHeader.is_package, lambda path: SpecReader.read_package(Files.of(path)), suffix=".mlpackage"
    ),
    Format("mlmodelc", FileHeader.is_compiled, lambda path: CompiledReader.read(Files.of(path)), suffix=".mlmodelc"),
    FOLDER := Format("folder", lambda header: header.is_folder),
    Format.refused(FileHeader.starting(rb"\Z"), "is empty. Download or export it again."),
    Format("pte", FileHeader.starting(rb"....ET\d\d"), PteReader.read, suffix=".pte"),
    Format("pte", FileHeader.starting(rb"....BP08"), PteReader.read_bundled, suffix=".bpte"),
    ZIP := Format("zip", FileHeader.starting(rb"PK(\x03\x04|\x05\x06)")),
    Format.refused(FileHeader.starting(re.escape(LFS_POINTER)), LFS_ADVICE),
    Format.refused(FileHeader.starting(rb"....FT01"), "is a .ptd, which holds only tensors. Give the .pte beside it."),
    Format.refused(
        FileHeader.starting(rb".{257}ustar|\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd"),
        "is a tar archive or a compressed file. Unpack it, as with `tar xf`, and give what it holds.",
    ),
    Format.refused(FileHeader.starting(rb"GGUF"), FOREIGN.format("a GGUF")),
    Format.refused(FileHeader.starting(rb"\x80[\x02-\x05]"), FOREIGN.format("a PyTorch or pickle")),
    Format.refused(FileHeader.starting(rb'....\0\0\0\0\{"'), FOREIGN.format("a safetensors")),
    Format.refused(FileHeader.starting(rb"....TFL3"), FOREIGN.format("a TensorFlow Lite")),
    Format.refused(
        FileHeader.starting(rb"\x08.(\x12(\0|.[A-Za-z][\w .+-]{2,}))?[\x1a\x22\x28\x32\x3a]"), FOREIGN.format("an ONNX")
    ),
    MLMODEL := Format(
        "mlmodel",
        FileHeader.starting(rb"\x08[\x01-\x7f][\x12\x50\x80-\xff]"),
        lambda path: SpecReader.read_model(Files.of(path)),
        suffix=".mlmodel",
    ),
    Format("mil", FileHeader.saying(r"program\s*\("), lambda path: MilReader.read_text(Files.of(path))),
    SAVED_REPORT := Format("report", FileHeader.saying(r"\{"), read_json),
    Format.refused(
        FileHeader.saying(r"## CoreML Profile|=== .* ===\r?\n"),
        "is this tool's Markdown or text, which is for reading. Give the model, or a report kept with --save.",
    ),
    Format.refused(FileHeader.saying("```"), "starts with a Markdown fence. Save only what stands between the fences."),
    Format.refused(FileHeader.saying(r"(?i)<!doctype|<html"), "is a web page. Download the raw file instead."),
)
MODEL_SUFFIXES = [format.suffix for format in FORMATS if format.suffix]


class Zip(io.FileIO):
    """A zip file. Not for extractall, which silently renames the paths that we refuse."""

    ENCRYPTED = 0x1  # Bits of a member's flags.
    UTF8_NAME = 0x800
    SYMLINK = 0xA  # The top four bits of its attributes.

    def read(self, size: int | None = -1, /) -> bytes:
        """zipfile reads a whole directory in one call, so refusing large reads bounds its memory and time."""
        MAX_INDEX.check(size or 0)
        return super().read(size)

    def names_a_model(self) -> bool:
        """So that a data set need not be unpacked to find that it is none."""
        with self._open() as archive:
            return any(map(Format.is_suggested_by, archive.namelist()))

    def unpack(self, target: Path) -> None:
        with self._open() as archive:
            self._check_contents(archive.infolist())
            self._check_room(archive.infolist(), target)
            for member in archive.infolist():
                self._unpack_member(archive, member, target)

    @contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self) as archive:
                yield archive
        except NotImplementedError:
            raise ComputePlanError("uses a compression that Python can't read. Unzip it first.") from None

    def _is_symlink(self, member: zipfile.ZipInfo) -> bool:
        return member.external_attr >> 28 == self.SYMLINK

    def _check_contents(self, members: list[zipfile.ZipInfo]) -> None:
        parts = [member for member in members if Format.is_suggested_by(member.filename) and not member.is_dir()]
        if not parts and any(posixpath.basename(member.filename) == "data.pkl" for member in members):
            raise ComputePlanError(FOREIGN.format("a PyTorch"))
        links = [member.filename for member in parts if self._is_symlink(member)]
        has_linked_part = any(Format.is_suggested_by(posixpath.dirname(link)) for link in links)
        if has_linked_part or 0 < len(links) == len(parts):
            raise ComputePlanError(
                "holds symlinks in place of a model's files. Zip the files themselves, with `zip -r` and no `-y`."
            )
        if any(member.flag_bits & self.ENCRYPTED for member in members):
            raise ComputePlanError("is encrypted. Unzip it first.")

    @staticmethod
    def _check_room(members: list[zipfile.ZipInfo], target: Path) -> None:
        size = sum(member.file_size for member in members)
        MAX_UNPACKED.check(size)
        if size > shutil.disk_usage(target).free:
            raise OSError(errno.ENOSPC, "full")

    def _unpack_member(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo, target: Path) -> None:
        name = member.filename
        if not member.flag_bits & self.UTF8_NAME:  # Finder writes UTF-8 names without the flag that says so.
            name = name.encode("cp437", "replace").decode("utf-8", "replace")
        path = target / FileName.to_native(Files.checked_path(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        if member.is_dir():
            path.mkdir(exist_ok=True)
        elif not self._is_symlink(member):
            with archive.open(member) as source, path.open("wb") as copy:
                shutil.copyfileobj(source, copy, CHUNK)


class FolderSearch:
    """Finds the models below a folder, each once; failing that, its reports and MIL texts, as attached to an issue."""

    NOT_THE_OWNERS = ("site-packages", "node_modules", "__pycache__")
    ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")

    def __init__(self, folder: Path) -> None:
        paths = list(Walk(folder, self._is_searched))  # So that too many are refused before any is opened.
        self.formats = {path: self._format(path) for path in paths}

    def find(self) -> list[Path]:
        models = self._once(list(filter(self._is_model, self.formats)))
        chosen = set(models or filter(self._is_second_best, self.formats))
        return [path for path in self.formats if path in chosen or self._is_zipped_model(path)]

    @staticmethod
    def _format(path: Path) -> Format | None:
        with suppress(ComputePlanError, OSError):
            return Format.of(path)
        return None

    def _is_searched(self, folder: Path) -> bool:
        if folder.name.startswith(".") or folder.name in self.NOT_THE_OWNERS:
            return False
        is_environment = any(os.path.exists(folder / mark) for mark in self.ENVIRONMENT_MARKS)
        return self._format(folder) is FOLDER and not is_environment

    def _is_model(self, path: Path) -> bool:
        found = self.formats[path]
        if found is FOLDER:
            return False
        if path.suffix.lower() in MODEL_SUFFIXES:  # Even if it is none, so that the user hears what is wrong with it.
            return True
        if found is MLMODEL:  # Its few opening bytes could as well be those of a raw tensor.
            return self._reads(path)
        return bool(found and found.suffix)

    @staticmethod
    def _reads(path: Path) -> bool:
        with suppress(ComputePlanError), reading(path.name):
            return bool(SpecReader.read_model(Files.of(path)))
        return False

    def _is_zipped_model(self, path: Path) -> bool:
        if self.formats[path] is not ZIP or path.suffix.lower() != ".zip":
            return False
        unzipped = path.with_suffix("")
        if unzipped in self.formats and self._is_model(unzipped):
            return False
        with suppress(ComputePlanError), reading(path.name), Zip(path) as archive:
            return archive.names_a_model()
        return unzipped.suffix.lower() in MODEL_SUFFIXES  # It is damaged, which matters only if it is a model's.

    def _is_second_best(self, path: Path) -> bool:
        found = self.formats[path]
        if found is None:
            return path.suffix.lower() in CORE_AI_SUFFIXES
        if found is SAVED_REPORT:
            is_in_mlperf = path.name == "report.json" and path.parent.suffix == ".mlperf"
            return is_in_mlperf or bool(re.search(r'"(schema"|deviceResult|deviceInfo")', FileHeader(path).text))
        return found.read is not None and not found.suffix

    @staticmethod
    def _once(models: list[Path]) -> list[Path]:
        """A Hugging Face cache has each file under a hash, and again under its name in each snapshot."""
        seen: set[Path] = set()
        kept = []
        for model in sorted(models, key=lambda path: path.suffix.lower() not in MODEL_SUFFIXES):
            files = {model.resolve()}
            with suppress(ComputePlanError, OSError):  # Reading it will say what is wrong.
                files = {span.path.resolve() for span in Files.of(model).values() if span.size} or files
            if not files <= seen:
                kept.append(model)
            seen |= files
        return kept


# ---- 4. The static check ---------------------------------------------------------------------------------------------

# Measured on an M4 with macOS 27. docs/causes.md gives each rule's source, and each rewrite in PyTorch.
MAX_AXIS = 65_536
MAX_AXIS_BEFORE_M4 = 16_384  # For a height or a width.
REFUSED_INNER_AXIS = 40_000  # 32,768 was accepted; nothing between was tried.
COMPILE_SPECS = "CoreMLBackend.generate_compile_specs"

# -- Following tensors through a function


class FlopCount:
    """How much an op has to do."""

    @staticmethod
    def values(shape: Shape) -> float:
        return min(math.prod((axis or 1 for axis in shape), start=1.0), 1e18)

    @staticmethod
    def inner_axis(node: Node) -> int:
        """The axis that a matmul sums over: of the last two of x, the one that is not the result's rows."""
        rows, columns = (1, 1, *node.arg("x").shape)[-2:]
        result = node.result.shape
        is_transposed = len(result) > 1 and rows != result[-2] and columns == result[-2]
        return (rows if is_transposed else columns) or 1

    @classmethod
    def flops(cls, node: Node) -> float:
        """Roughly the op's arithmetic: two per multiply-add, or else one per output value."""
        if not node.outputs:
            return 0.0
        result = cls.values(node.result.shape)
        if node.type in ("conv", "linear"):
            return 2 * result * cls.values(node.arg("weight").shape[1:])
        if node.type == "conv_transpose":
            return 2 * cls.values(node.arg("x").shape) * cls.values(node.arg("weight").shape[1:])
        if node.type == "matmul":
            return 2 * result * cls.inner_axis(node)
        if node.type == "scaled_dot_product_attention":
            return 4 * result * cls.values(node.arg("key").shape[-2:-1])
        if node.type in ("lstm", "gru", "rnn"):
            weights = sum(cls.values(tensor.shape) for name, tensor in node.args.items() if name.startswith("weight"))
            return 2 * cls.values(node.arg("x").shape[:2]) * weights
        if node.type.startswith("reduce_"):
            return cls.values(node.arg("x").shape)
        return result


class Lineage(NamedTuple):
    """Where a tensor comes from. A set of inputs is a bit mask, so that following it costs the same at each op."""

    values: int = 0  # The inputs and states whose values it depends on.
    shapes: int = 0  # The flexible inputs whose shape it depends on.
    index_origin: str = ""  # For whole numbers and masks: "input", "values", or the op that made them.
    axis_origin: str = ""  # For an oversized axis: "input", or the op that made it so long.

    @classmethod
    def merged(cls, *lineages: Lineage) -> Lineage:
        values = shapes = 0
        index_origin = axis_origin = ""
        for lineage in lineages:
            values |= lineage.values
            shapes |= lineage.shapes
            axis_origin = axis_origin or lineage.axis_origin
            if lineage.index_origin:
                index_origin = max(index_origin, lineage.index_origin, key=cls._precedence)
        return cls(values, shapes, index_origin, axis_origin)

    @staticmethod
    def _precedence(index_origin: str) -> int:
        """What an op such as topk has a hand in can't be made in the app, whatever else goes into it."""
        return {"": 0, "values": 1, "input": 2}.get(index_origin, 3)

    @property
    def origin(self) -> str | None:
        if self.values:
            return self.index_origin or None
        return "shape" if self.shapes else "constant"


class Dataflow:
    """How the tensors of a function hang together. Each pass is linear in the ops."""

    INDEX_MAKERS = ("topk", "reduce_argmax", "reduce_argmin", "argsort", "non_zero", "non_maximum_suppression")
    SLICE_INDICES = ("begin", "end", "size", "stride")

    def __init__(self, function: Function) -> None:
        self.function = function
        self.makers = {tensor.name: node for node in function.nodes for tensor in node.outputs}
        self.bits = {feature.name: 2 << place for place, feature in enumerate(function.inputs)}  # 1 is for chance.
        self.flexible = sum(self.bits[feature.name] for feature in function.inputs if feature.is_flexible)
        self._names: dict[int, list[str]] = {}  # By mask.

    @functools.cached_property
    def lineages(self) -> dict[str, Lineage]:
        # A block's own inputs have no maker. They, and a loop's results, may depend on anything.
        loop = Lineage(sum(self.bits.values()) | 1, index_origin="while_loop")
        unknown = loop if self.type_counts["while_loop"] else loop._replace(index_origin="")
        lineages = defaultdict(
            lambda: unknown, {feature.name: self._of_input(feature) for feature in self.function.inputs}
        )
        for node in self.function.nodes:
            merged = Lineage.merged(*[lineages[tensor.name] for tensor in node.operands])
            if node.type == "while_loop":
                merged = loop
            for tensor in node.outputs:
                lineages[tensor.name] = self._of_output(node, tensor, merged)
        return lineages

    def _of_input(self, feature: Feature) -> Lineage:
        index_origin = "input" if feature.is_integer else ""
        axis_origin = "input" if max(feature.shape, default=0) > MAX_AXIS else ""
        return Lineage(self.bits[feature.name], 0, index_origin, axis_origin)

    def _of_output(self, node: Node, tensor: Tensor, operands: Lineage) -> Lineage:
        values, shapes, index_origin, axis_origin = operands
        if node.type == "shape" and (flexible := (values | shapes) & self.flexible):
            return Lineage(shapes=flexible)
        if node.type.startswith("random_"):
            values |= 1
        if tensor.is_float or not values:
            index_origin = ""
        elif node.type in self.INDEX_MAKERS:
            index_origin = node.type
        else:
            index_origin = index_origin or "values"
        if tensor.longest_axis <= MAX_AXIS:
            return Lineage(values, shapes, index_origin)
        return Lineage(values, shapes, index_origin, axis_origin or node.type)

    def lineage(self, tensors: Iterable[Tensor]) -> Lineage:
        return Lineage.merged(*[self.lineages[tensor.name] for tensor in tensors if not tensor.const])

    def input_names(self, lineage: Lineage) -> list[str]:
        mask = lineage.values | lineage.shapes
        if mask not in self._names:
            self._names[mask] = sorted(name for name, bit in self.bits.items() if bit & mask)
        return self._names[mask]

    @functools.cached_property
    def state_values(self) -> set[str]:
        """The tensors that are written to a state, at once or after further updates."""
        written = set()
        for node in reversed(self.function.nodes):
            if node.type == "write_state":
                written.add(node.arg("data").name)
            elif node.type in ("slice_update", "cast") and node.result.name in written:
                written.add(node.arg("x").name)
        return written

    def data_operands(self, node: Node) -> list[Tensor]:
        """An op's operands, less the indices of a slice inside a model or of a write to a state, which may be int32."""
        is_inner_slice = node.type in ("slice_by_index", "slice_by_size") and len(self.function.nodes) > 1
        if is_inner_slice or (node.type == "slice_update" and node.result.name in self.state_values):
            return [arg for name, arg in node.args.items() if name not in self.SLICE_INDICES and not arg.const]
        return node.operands

    @functools.cached_property
    def slice_indices(self) -> set[str]:
        """The tensors that serve only to make the indices that data_operands leaves out."""
        used: set[str] = set()
        used_as_data = set(self.function.outputs)
        indices = set()
        for node in reversed(self.function.nodes):
            name = node.result.name
            is_only_index = name in used and name not in used_as_data
            if is_only_index and not node.result.is_float and node.type not in self.INDEX_MAKERS:
                indices.add(name)
            else:
                for tensor in self.data_operands(node):
                    used_as_data.add(tensor.name)
            for tensor in node.operands:
                used.add(tensor.name)
        return indices

    @functools.cached_property
    def type_counts(self) -> Counter[str]:
        return Counter(node.type for node in self.function.nodes)

    @functools.cached_property
    def conv1d_tensors(self) -> set[str]:
        convs = (node for node in self.function.nodes if node.type in ("conv", "conv_transpose"))
        return {tensor.name for node in convs for tensor in node.variables if len(tensor.shape) == 3}

    def source(self, tensor: Tensor) -> Node | None:
        """The op that made a tensor's values, looking through a few ops that only cut or relabel them."""
        node = self.makers.get(tensor.name)
        for _ in range(8):
            if node is None or not node.type.startswith(("slice_", "cast", "reshape", "identity")):
                break
            node = self.makers.get(node.arg("update" if node.type == "slice_update" else "x").name)
        return node


class Modules:
    """Places ops in the user's model. No file has source lines, but a weight keeps its module's path in its name."""

    # The converter's own names have a number after `weight` or `bias`, or nothing before it.
    WEIGHT_NAME = re.compile(r"(.+?)_(?:weight|bias)(?!_\d)(?:_|$)")

    def __init__(self, flow: Dataflow) -> None:
        self.places: dict[str, str] = {}  # By an op's first output.
        self.owners: set[str] = set()  # The ops that are in their module, not just next to it.
        owners = [(node, module) for node in flow.function.nodes if (module := self._own_module(node))]
        lookups = {module for node, module in owners if node.type == "gather"}
        for node, module in owners:
            self.places[node.result.name] = module
            if node.type == "gather" or module not in lookups:  # A tied head only borrows the embedding's weight.
                self.owners.add(node.result.name)
        self._spread(flow)

    def _own_module(self, node: Node) -> str | None:
        for tensor in node.args.values():
            for name in (tensor.name, *tensor.parts) if tensor.const else ():
                if found := self.WEIGHT_NAME.match(name.removeprefix("p_")):  # torch.export adds that prefix.
                    return found[1]
        return None

    def _spread(self, flow: Dataflow) -> None:
        """Give every other op the module of the nearest op that has one; of two as near, the earlier."""
        neighbours = defaultdict(list)
        for node in flow.function.nodes if self.places else ():
            for tensor in node.operands:
                if maker := flow.makers.get(tensor.name):
                    neighbours[maker.result.name].append(node.result.name)
                    neighbours[node.result.name].append(maker.result.name)
        neighbours.pop("", None)  # Ops without an output have no name to tell them apart.
        pending = deque(self.places)
        while pending:
            name = pending.popleft()
            for neighbour in neighbours[name]:
                if neighbour not in self.places:
                    self.places[neighbour] = self.places[name]
                    pending.append(neighbour)


# -- Rules: what is refused, and what to do about it


class OpInContext:
    """One op in its function, as a rule sees it."""

    RELABELLING = ("reshape", "reshape_like", "expand_dims", "squeeze", "flatten2d", "identity")

    def __init__(self, node: Node, flow: Dataflow) -> None:
        self.node = node
        self.flow = flow
        self.type = node.type
        self.tensors = flow.data_operands(node) + node.outputs
        # Each op meets every rule, and these two let most rules pass it at a glance.
        self.dtypes = set()
        self.longest_axis = 0
        for tensor in self.tensors:
            self.dtypes.add(tensor.dtype)
            self.longest_axis = max(self.longest_axis, tensor.longest_axis)

    def of_dtype(self, dtype: str) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.dtype == dtype]

    def role(self, tensor: Tensor) -> str:
        return "its output" if tensor in self.node.outputs else "its input"

    @property
    def takes_any_axis(self) -> bool:
        """Published plans have these on the ANE far beyond its limits."""
        return self.type in self.RELABELLING or self.type == "add"


class Offence(NamedTuple):
    """What a rule objects to in an op."""

    detail: str
    tensors: list[Tensor]
    origin: str | None = None
    extent: int | None = None  # The length that decides between fixes.


class Fix(NamedTuple):
    text: str
    pte_text: str = ""  # Where ExecuTorch's way differs from coremltools'.
    when: Callable[[Graph, Op], object] = lambda graph, op: True

    @classmethod
    def by_origin(cls, origins: Sequence[str], text: str) -> Fix:
        return cls(text, when=lambda graph, op: op.origin in origins)


class Advice:
    """A cause or a note. Its name stands in verdicts and in the JSON. The first fix that suits is given."""

    def __init__(self, name: str, reason: str, *fixes: Fix | str) -> None:
        self.name = name
        self.reason = reason
        self.fixes = [Fix(fix) if isinstance(fix, str) else fix for fix in fixes]

    def renamed(self, name: str) -> Advice:
        return Advice(name, self.reason, *self.fixes)

    def fix(self, graph: Graph, op: Op | None = None) -> str:
        for fix in self.fixes:
            if fix.when(graph, op or Op("")):
                return fix.pte_text if graph.method.is_pte and fix.pte_text else fix.text
        return ""


class Rule(Advice):
    """A refusal of an op: `check` is the static check's test, and `message` matches Core ML's words for it."""

    def __init__(
        self,
        name: str,
        reason: str,
        *fixes: Fix | str,
        check: Callable[[OpInContext], Offence | None] | None = None,
        message: str = "",
    ) -> None:
        super().__init__(name, reason, *fixes)
        self.check = check
        self.message = message


class Check:
    """The static check's tests. Each gives the offence, or None."""

    @staticmethod
    def op_type(site: OpInContext) -> Offence:
        node = site.node
        tensors = [tensor for tensor in site.tensors if "int" in tensor.dtype] or site.tensors
        shape = node.arg("x").shape
        axis = next(iter(node.arg("axis").ints), 0)
        extent = shape[axis] if -len(shape) <= axis < len(shape) else None
        detail = f"the ANE has no such op. Its output is {node.result.text}"
        return Offence(detail, tensors, site.flow.lineage(tensors).origin, extent)

    @staticmethod
    def fp32(site: OpInContext) -> Offence | None:
        if "fp32" not in site.dtypes or site.type in ("cast", "while_loop"):  # These only pass it on.
            return None
        tensors = site.of_dtype("fp32")
        return Offence(f"{site.role(tensors[0])} is {tensors[0].text}, and the ANE computes in fp16", tensors)

    @staticmethod
    def per_block(site: OpInContext) -> Offence | None:
        for tensor in site.node.args.values():
            if tensor.per_block:
                return Offence(f"its weight is {tensor.storage}, and the limit is one scale per channel", [tensor])
        return None

    @staticmethod
    def int32(site: OpInContext) -> Offence | None:
        if "int32" not in site.dtypes:
            return None
        tensors = site.of_dtype("int32")
        tensors = [tensor for tensor in tensors if tensor in site.node.outputs] or tensors
        detail = f"{site.role(tensors[0])} is {tensors[0].text}, and the ANE takes no int32"
        if site.node.result.name in site.flow.slice_indices:
            detail = "it makes the int32 indices of a slice or a cache write"
        return Offence(detail, tensors, site.flow.lineage(tensors).origin)

    @staticmethod
    def gather_indices(site: OpInContext) -> Offence | None:
        if site.type != "gather" or site.node.arg("indices").dtype != "int16":
            return None
        indices = site.node.arg("indices")
        detail = f"its indices are {indices.text}, which the ANE's gather does not take"
        return Offence(detail, [indices], site.flow.lineage([indices]).origin)

    @staticmethod
    def long_axis(site: OpInContext) -> Offence | None:
        if site.longest_axis <= MAX_AXIS or site.takes_any_axis:
            return None
        tensors = [tensor for tensor in site.tensors if tensor.longest_axis > MAX_AXIS]
        detail = f"{site.role(tensors[0])} is {tensors[0].longest_axis:,} long, and the limit is {MAX_AXIS:,}"
        return Offence(detail, tensors, site.flow.lineage(tensors).axis_origin or None)

    @staticmethod
    def long_matmul(site: OpInContext) -> Offence | None:
        if site.type == "matmul" and (length := FlopCount.inner_axis(site.node)) >= REFUSED_INNER_AXIS:
            return Offence(f"its inner axis is {length:,} long, and the ANE takes 32,768", site.node.operands)
        return None

    @staticmethod
    def large_conv(site: OpInContext) -> Offence | None:
        """Only stride 1 was measured. Strided kernels, such as a ViT's patches, are not ruled out."""
        if site.type != "conv" or max(site.node.arg("strides").ints, default=1) != 1:
            return None
        weight = site.node.arg("weight")
        kernel = [size or 1 for size in weight.shape[2:]]
        height, width = [1, 1, *kernel][-2:]
        if (height < 32 and width < 16) or (height, width) == (16, 16):
            return None
        return Offence(f"its kernel is {'x'.join(map(str, kernel))}, and the limit is 15 wide and 31 high", [weight])

    @staticmethod
    def wide_pool(site: OpInContext) -> Offence | None:
        if site.type != "max_pool":
            return None
        kernel = site.node.arg("kernel_sizes")
        width = (1, *kernel.ints)[-1]
        if width <= 8 or width in (32, *site.node.arg("x").shape[-1:]):
            return None
        return Offence(f"its kernel is {width} wide, and the limit is 8", [kernel])


# What an op's origin says of it holds whatever its type, so these come first.
ORIGIN_FIXES = (
    Fix.by_origin(["constant"], "compute it once, outside `forward`, and store it as a buffer with `register_buffer`."),
    Fix.by_origin(
        ["while_loop"],
        "unroll the loop for a fixed number of steps. Where it is a recurrent layer, write its cell with `linear`,"
        " `sigmoid` and `tanh`, and the same weights.",
    ),
)
INDEX_FIXES = (
    *ORIGIN_FIXES,
    Fix.by_origin(
        ["input"], "build what these integers are for, such as a mask, in the app, and pass that in as fp16."
    ),
    Fix.by_origin(["values"], "keep these values in floats, with no `.int()` or `.long()`, and select with a mask."),
    Fix.by_origin(
        Dataflow.INDEX_MAKERS,
        "leave it, as the app can't make such indices; or move that op to the model's end, to save the switches.",
    ),
    Fix("store what is constant as a buffer, and build masks and tables in the app, to pass in as fp16."),
)
ASIN = "`2 * atan(x / (1 + sqrt((1 - x) * (1 + x))))`"
COSH = "`(exp(x) + exp(-x)) / 2`"
# To refuse a whole op type, add it here.
REFUSED_OPS: dict[str, tuple[Fix | str, ...]] = {
    "asin": (f"write it as {ASIN}.",),
    "acos": (f"write it as `pi / 2` minus {ASIN}.",),
    "atanh": ("write it as `0.5 * log((1 + x) / (1 - x))`. In fp16, that turns an x as small as 0.0001 into 0.",),
    "cosh": (f"write it as {COSH}, which overflows fp16 beyond 11.",),
    "sinh": (f"write it as `tanh(x)` times {COSH}. `exp(x) - exp(-x)` has a far larger fp16 error near 0.",),
    "tan": ("write it as `sin(x) / cos(x)`, which needs an M3. For older chips, compute it in the app.",),
    "mod": ("write it as `x - y * floor(x / y)` on floats. fp16 is exact only for whole numbers up to 2,000.",),
    "cumsum": (
        Fix(
            "multiply by a constant triangular matrix: `x @ torch.ones(n, n).triu()`, which takes 2 MB at 1,024.",
            when=lambda graph, op: op.dtype == "fp16" and 0 < (op.extent or 0) <= 1024,
        ),
        Fix.by_origin(["input"], "take the running sum in the app, and pass in the mask or table rows that it is for."),
        "take the running sum in the app, or move it to the start or the end of the model.",
    ),
    "band_part": ("select with a constant triangular mask: `torch.where(mask, x, 0.0)`.",),
    "reduce_prod": ("multiply the slices, `math.prod(x.unbind(-1))`, if the axis is short; or else do it in the app.",),
    "reduce_argmax argsort": ("return the scores, and rank them in the app.",),
    "lstm gru rnn": ("unroll the cell into `linear`, `sigmoid` and `tanh`, with the same weights, for a few steps.",),
    "scatter scatter_along_axis scatter_nd": (
        "blend with a mask that the app builds: `x * (1 - mask) + update * mask`.",
    ),
    "crop_resize": ("crop in the app, and pass the crops in.",),
    "non_zero": ("keep a fixed shape with `torch.where(keep, x, 0.0)`, and filter in the app.",),
    "one_hot random_normal range_1d": ("compute it in the app, and pass it in as fp16.",),
    "sliding_windows": ("stack one strided slice for each element of the window.",),
}
OP_RULES = {
    op: Rule(f"{op} op", f"the ANE has no {op} op.", *ORIGIN_FIXES, *fixes, check=Check.op_type)
    for ops, fixes in REFUSED_OPS.items()
    for op in ops.split()
}
FINER_WEIGHTS = (
    " At 4 bits that loses accuracy (one small LLM's perplexity went from 58 to 95), so check it, or take int8 at"
    " nearly twice the size"
)
SPLIT_THE_MODEL = (
    Fix(
        "compress the weights, or split the model with `ct.models.utils.bisect_model`.",
        "quantise the weights, or export the model in several parts.",
        when=lambda graph, op: graph.can_be_bisected,
    ),
    "compress the weights, or export the model in several parts.",
)
FIXED_SHAPES = (
    Fix(
        "make every shape fixed. If that length also tells the model where to write its cache, pass the position as an"
        " input instead, and attend over the whole cache with a mask of its full length.",
        when=lambda graph, op: graph.states,
    ),
    Fix(
        "use fixed shapes, one function or model each, and pad in the app. Enumerated shapes would keep these ops.",
        when=lambda graph, op: any(op.type == "shape" for op in graph.ops),
    ),
    Fix(
        "convert with fixed shapes, one function or model each, and pad in the app. Failing that, try"
        " `ct.EnumeratedShapes` (iOS 18 for several inputs), or load with the `reshapeFrequency` hint `Infrequent`.",
        "export with fixed shapes, one method each, and pad in the app. Failing that, try"
        " `CoreMLBackend.generate_enumerated_shapes_compile_spec` with `CoreMLPartitioner(lower_full_graph=True)`.",
    ),
)

# To add any other rule, add a row. An op is judged by its type first, and then in this order, as is a message.
RULES = (
    Rule(
        "fp32 compute",
        "the ANE does not compute in fp32.",
        Fix(
            "the rest is fp16 already, so look for a finite constant beyond fp16's range, such as -1e9 in a mask"
            " (use -1e4), or for an `op_selector` given with `compute_precision`.",
            "the rest is fp16 already, so look for a finite constant beyond fp16's range, such as -1e9 in a mask"
            " (use -1e4).",
            when=lambda graph, op: graph.is_mostly_fp16,
        ),
        Fix(
            "convert with `ct.convert(..., compute_precision=ct.precision.FLOAT16)`. Values over 65,504 then overflow.",
            f"export with `{COMPILE_SPECS}(compute_precision=ct.precision.FLOAT16)`. Values over 65,504 then overflow.",
        ),
        check=Check.fp32,
        message="fp32",
    ),
    Rule(
        "per-block weights",
        "the weight is compressed per block; the ANE takes that per channel or per tensor.",
        Fix(
            f'set `"granularity": "per_channel"` in `{COMPILE_SPECS}(op_linear_quantizer_config=...)`.{FINER_WEIGHTS}.',
            when=lambda graph, op: "per_block" in graph.facts.compile_specs.get("op_linear_quantizer_config", ""),
        ),
        Fix(
            "compress the original again, with"
            f' `ct.optimize.coreml.OpLinearQuantizerConfig(granularity="per_channel")`.{FINER_WEIGHTS}. For a'
            ' palette, use `ct.optimize.coreml.OpPalettizerConfig(granularity="per_grouped_channel")`.',
            "quantise with torchao's `granularity=PerAxis(0)` in place of `PerGroup` (export_llm:"
            f" `backend.coreml.quantize=c4w backend.coreml.ios=18`).{FINER_WEIGHTS}, or a grouped-channel palette.",
        ),
        check=Check.per_block,
        message="per-cout",
    ),
    INT32 := Rule(
        "int32 tensors", "the ANE takes no int32 tensors.", *INDEX_FIXES, check=Check.int32, message=r"\bint32"
    ),
    GATHER_INDICES := Rule(
        "gather indices",
        "the ANE's gather takes no int16 indices.",
        *INDEX_FIXES,
        check=Check.gather_indices,
        message="gather index",
    ),
    Rule(
        "oversized axis",
        f"an axis is longer than the ANE's limit of {MAX_AXIS:,}.",
        Fix.by_origin(
            ["input"],
            "feed overlapping chunks of at most 16,384 (attention then sees only its chunk), or move the front end"
            " out, into the app or a model of its own.",
        ),
        Fix.by_origin(
            ["linear", "matmul", "conv"],
            "return this head as separate outputs of at most 16,384, and join them only in the app. A tied embedding"
            " is then stored twice.",
        ),
        Fix.by_origin(["concat"], "return the pieces as separate outputs, and join them only in the app."),
        "keep that axis to 16,384 or less: work on shorter chunks, or move this part out of the model.",
        check=Check.long_axis,
        message="not within supported range|Tensor dimensions",
    ),
    Rule(
        "long matmul",
        "the matmul's inner axis is too long for the ANE, which takes 32,768.",
        "split the inner axis into pieces of 16,384, and add the products. The split itself needs an M4.",
        check=Check.long_matmul,
    ),
    Rule(
        "palettised large kernel",
        "the ANE takes no palette on a conv with a large kernel.",
        "leave this conv out of the palettisation, or split its kernel into pieces of at most 15 taps.",
        message="(?i)palettized.*large kernel",
    ),
    Rule(
        "large conv kernel",
        "the conv kernel is too large for the ANE, which takes 15 wide and 31 high.",
        "split the kernel into pieces of at most 15 taps over shifted slices, and add the results. No retraining.",
        check=Check.large_conv,
        message="large kernel",
    ),
    Rule(
        "wide pool kernel",
        "the max_pool kernel is wider than the ANE's limit of 8.",
        "chain smaller pools. At stride 1, widths a and b make exactly a + b - 1, so three of 5 make 13.",
        check=Check.wide_pool,
        message="Pool kernel",
    ),
    # Only Core ML's message names these.
    Rule(
        "slice_update op",
        "the ANE takes no standalone slice_update.",
        "blend with a mask: `x * (1 - mask) + update * mask`.",
        message="standalone slice_update",
    ),
    FLEXIBLE_SHAPE := Rule(
        "flexible shape",
        "the op exists for, or works on, a shape that is not fixed.",
        "give every input and every slice a fixed shape, with one function or model for each size, and pad in the app.",
        message="range shape flexibility|non-constant tensor shape",
    ),
    Rule(
        "padded batch or channels",
        "the ANE pads only the height and the width.",
        "`concat` a constant block of zeros in place of the `pad`.",
        message=r"(?i)padding on the .* dimension",
    ),
    Rule(
        "reversed slice",
        "the ANE takes no slice with a negative step.",
        "reverse the data in the app, or store the weights that follow in reverse order.",
        message="(?i)negative step",
    ),
    NEWER_CHIP := Rule(
        "needs a newer chip",
        "this chip's ANE lacks something that a later one has.",
        Fix.by_origin(["constant"], "compute it once, outside `forward`, and store it with `register_buffer`."),
        "compute it in the app, or replace it with an op that this chip has. A new activation needs retraining.",
        message="doesn't support Neuron",
    ),
    UNSUPPORTED_OP := Rule(
        "unsupported op",
        "the ANE has no such op, whatever its tensors.",
        "move it to the start or the end of the model, or into the app, or build it from simpler ops.",
        message="Unsupported MIL operation|MIL converter not implemented",
    ),
    Rule("weights too large", "the weights exceed the ANE's limit.", *SPLIT_THE_MODEL, message="Weight file size"),
    Rule(
        "inputs and outputs too large",
        "the inputs, outputs and states together exceed the ANE's memory.",
        "shrink the inputs, outputs or states, for example with a shorter context or a smaller batch.",
        message="live io tensor memory",
    ),
    UNRESOLVED_INPUT := Rule(
        "unresolved input",
        "the ANE's compiler can't take one of the op's inputs. That is known only of int32 comparisons.",
        "give the op fp16 inputs, or compute its result in the app.",
        message="Unable to resolve operation input",
    ),
    Rule(
        "unsupported data type",
        "the ANE does not take a data type of this op.",
        "keep the tensor that the message names in fp16, or move the op to the start or the end of the model.",
        message=r"Invalid \w+ tensor format|Unsupported .*type|Output type .* is not supported|only support",
    ),
)
RULE_CHECKS = [(rule, rule.check) for rule in RULES if rule.check]
RULES_BY_NAME = {rule.name: rule for rule in (*OP_RULES.values(), *RULES)}


class Chip(NamedTuple):
    """What only this generation of the ANE, and later ones, take."""

    generation: int
    needed_by: Callable[[OpInContext], object]
    advice: Advice

    @property
    def name(self) -> str:
        return f"M{self.generation}"

    @staticmethod
    def needed_for(ops: Tally) -> list[Chip]:
        return [chip for chip in CHIPS if ops.needing(chip.name)]

    @staticmethod
    def has_long_side(site: OpInContext) -> bool:
        """The last two axes are the height and the width, but a 1-D conv's tensors have channels there."""
        if not MAX_AXIS_BEFORE_M4 < site.longest_axis <= MAX_AXIS or site.takes_any_axis:
            return False
        for tensor in site.tensors:
            sides = tensor.shape[-1:] if tensor.name in site.flow.conv1d_tensors else tensor.shape[-2:]
            if any(side and side > MAX_AXIS_BEFORE_M4 for side in sides):
                return True
        return False


# The newest first.
CHIPS = (
    Chip(
        4,
        Chip.has_long_side,
        Advice(
            "needs an M4",
            f"older chips take a height or a width of at most {MAX_AXIS_BEFORE_M4:,}.",
            Fix(
                "for those, return this head as separate outputs of at most 16,384. A tied embedding is then stored"
                " twice.",
                when=lambda graph, op: op.type == "linear",
            ),
            "for those, work on shorter chunks, so that no such axis is longer.",
        ),
    ),
    Chip(
        3,
        lambda site: site.type in ("sin", "cos"),
        Advice(
            "needs an M3",
            "older chips have no `sin` or `cos`.",
            "for those, build tables of sines in the app. An activation has to be replaced, which needs retraining.",
        ),
    ),
    Chip(
        2,
        lambda site: site.type in ("topk", "resample"),
        Advice(
            "needs an M2",
            "an M1 has no `topk` or `resample`, and `topk` has been slow on later chips too.",
            "for those, move the op to the end of the model, or into the app.",
        ),
    ),
)

# -- Causes that lie in the whole model or in Core ML's choice, and notes

APP_EXCLUSIONS = {
    units: Advice(
        f"compute_units={units}",
        f"the .pte's own compile spec says compute_units={units}, and that is what the app runs with.",
        f"export with `{COMPILE_SPECS}(compute_unit=ct.ComputeUnit.CPU_AND_NE)` (export_llm:"
        " `backend.coreml.compute_units=cpu_and_ne`). From ExecuTorch 1.3, the app can instead load it with"
        " `LoadOptionsBuilder::setComputeUnit`.",
    )
    for units in UNITS_WITHOUT_ANE
}
RANGE_SHAPE = Advice("range shape", "a range shape usually keeps a model off the ANE.", *FIXED_SHAPES)
COMPILE_FAILED = Advice(
    "ANE compile failure",
    "the ANE failed on the whole graph.",
    Fix(
        "halve the model with `ct.models.utils.bisect_model` to find the part that fails.",
        when=lambda graph, op: graph.can_be_bisected and not graph.method.is_pte,
    ),
    Fix(
        "rule out the states, by passing them as inputs and outputs. Then export fewer layers, to find what fails.",
        when=lambda graph, op: graph.states,
    ),
    "export fewer layers, to find the part that fails.",
)
UNEXPLAINED = Advice(
    "unexplained refusal",
    "Core ML gave no reason, and no rule fits.",
    "rewrite these ops with simpler ones, or move them to the start or the end of the model.",
)
TO_ML_PROGRAM = (
    'convert it again as an ML program, with `ct.convert(..., convert_to="mlprogram")`, which can be checked.'
)
OLD_FORMAT = Advice("refused layers", "Core ML gives no reasons for the layers of a neural network.", TO_ML_PROGRAM)
NEEDS_MODEL = Advice(
    "reason not recorded",
    "Xcode's report has no shapes and no reasons.",
    "give the model itself as MODEL, and this report as `--plan`.",
)
NEIGHBOUR = Advice(
    "refused neighbour",
    "switching devices around the refused ops would cost more than the ANE gains.",
    "fix the refused ops above; these should follow them.",
)
TOO_SMALL = Advice(
    "too small for the ANE",
    "the work is too small to repay the switch to the ANE.",
    Fix(
        "bring the steps between the partitions into Core ML, so that they merge.",
        when=lambda graph, op: graph.method.outside and len(graph.method.graphs) > 1,
    ),
    "give each prediction more work (a larger batch, or several models merged), or leave it on the CPU.",
)
PREFERS_GPU = Advice(
    "GPU preferred",
    "Core ML expects the GPU to be faster.",
    Fix(
        "compare with `--benchmark`; to keep the GPU out, load with `compute_units=ct.ComputeUnit.CPU_AND_NE`.",
        "compare with `--benchmark`; to keep the GPU out, use"
        f" `{COMPILE_SPECS}(compute_unit=ct.ComputeUnit.CPU_AND_NE)`.",
    ),
)
PREFERS_CPU = Advice(
    "CPU preferred",
    "Core ML expects the CPU to be faster.",
    Fix(
        "check its choice by timing each of the compute units there.", when=lambda graph, op: graph.source == "recorded"
    ),
    "check its choice with `--benchmark`.",
)
EDGE = Advice("edge ops", "casts, token lookups, slice indices, image scaling or labelling; nothing to fix.")
OVER_1_GB = Advice("over 1 GB", "an iPhone's ANE takes models up to about 1 GB.", *SPLIT_THE_MODEL)
PADDING = Advice(
    "padded last axis",
    "the ANE pads the last axis to 64 bytes, which costs memory but causes no fallback.",
    "if memory is short, put a long axis last.",
)
DEFAULT_SHAPE = Advice("default shape", "the plan is of the shape shown first; other sizes may run elsewhere.")
UNCHECKED = Advice("neural network", "no rule judges its layers.", TO_ML_PROGRAM)
STATEFUL = Advice("states", "they are a frequent cause of failure on the ANE, which only a run on a device shows.")
OUTSIDE = Advice(
    "steps outside Core ML",
    "no plan covers them, and each one interrupts Core ML.",
    Fix(
        "pass each buffer that the model changes as an input and an output, which needs no copy.",
        when=lambda graph, op: all(step.name.startswith("aten::copy_") for step in graph.model.outside),
    ),
    "export with only `CoreMLPartitioner(lower_full_graph=True)` and no `skip_ops_for_coreml_delegation`;"
    " it then names any op that has to be rewritten.",
)

# -- Suspects


class Suspect(NamedTuple):
    """A pattern that made Core ML fail for others. Each has counter-examples, so none is a refusal.

    Its test gives the detail where it applies. One that needs the file is made on each op of a type while reading,
    and saved with the graph.
    """

    advice: Advice
    in_graph: Callable[[Graph], str | None] | None = None
    at_op: tuple[str, Callable[[OpInContext], str | None]] | None = None
    is_rare: bool = False  # Reported once, so it is shown only after a failure, or on request.

    def detail(self, graph: Graph) -> str | None:
        if self.in_graph:
            return self.in_graph(graph)
        return graph.facts.patterns.get(self.advice.name)


class Spot:
    """The suspects' tests."""

    LONG_KEYS = 1024  # The report gives no length, only that global attention failed and sliding windows did not.

    @staticmethod
    def state_width(graph: Graph) -> str | None:
        for state in graph.states:
            if state.shape and state.shape[-1] % 32:
                return f"the state {state.name} is {state.shape[-1]:,} wide, which is no multiple of 32"
        return None

    @staticmethod
    def concat_write(site: OpInContext) -> str | None:
        state = site.node.arg("input").name
        concat = site.flow.source(site.node.arg("data"))
        if concat is None or concat.type != "concat":
            return None
        for member in filter(None, map(site.flow.source, concat.operands)):
            if member.type == "read_state" and member.arg("input").name == state:
                return f"the state {state} is written by `concat`"
        return None

    @staticmethod
    def many_states(graph: Graph) -> str | None:
        return f"{len(graph.states)} states in one model" if len(graph.states) >= 3 else None

    @staticmethod
    def shared_states(graph: Graph) -> str | None:
        return "states in a multifunction model" if graph.states and graph.facts.multifunction else None

    @staticmethod
    def range_shape(graph: Graph) -> str | None:
        return Words.first_few([feature.signature for feature in graph.facts.inputs if feature.is_range])

    @staticmethod
    def long_stride(site: OpInContext) -> str | None:
        stride = max(site.node.arg("strides").ints, default=1)
        return f"a conv_transpose has a stride of {stride}" if stride > 8 else None

    @staticmethod
    def enumerated_norm(site: OpInContext) -> str | None:
        is_enumerated = any(len(feature.enumerated) > 1 for feature in site.flow.function.inputs)
        return "enumerated shapes with `layer_norm`" if is_enumerated else None

    @staticmethod
    def grouped_dilated(site: OpInContext) -> str | None:
        groups = max(site.node.arg("groups").ints, default=1)
        dilation = max(site.node.arg("dilations").ints, default=1)
        is_depthwise = site.node.arg("weight").shape[1:2] == (1,)
        if groups > 1 and dilation > 1 and not is_depthwise:
            return f"a conv has {groups} groups and a dilation of {dilation}"
        return None

    @staticmethod
    def rank_5(graph: Graph) -> str | None:
        return next((f"{op.output} is {op.tensor}" for op in graph.ops if len(op.shape or ()) == 5), None)

    @staticmethod
    def long_attention(site: OpInContext) -> str | None:
        keys = (0, 0, *site.node.arg("key").shape)[-2] or 0
        if keys >= Spot.LONG_KEYS and site.flow.type_counts[site.type] > 1:
            return f"{site.flow.type_counts[site.type]} fused attention ops, with {keys:,} keys"
        return None


AS_INPUTS = "pass it as an input and an output, in place of `register_buffer`."
# To add a suspect, add a row.
SUSPECTS = (
    Suspect(
        Advice(
            "state width",
            "such a state failed in coremltools issue 2631.",
            Fix(
                "pad its last axis to a multiple of 32, and slice it on reading.",
                f"pad its last axis to a multiple of 32 and slice it on reading, or {AS_INPUTS}",
            ),
        ),
        Spot.state_width,
    ),
    Suspect(
        Advice(
            "state written by concat",
            "that has failed to load for several LLMs.",
            "blend with a mask, `cache[:] = cache * (1 - mask) + row * mask`. The rows then form a ring, so where their"
            " order matters, as to a conv, pass the state as an input and an output instead.",
        ),
        at_op=("write_state", Spot.concat_write),
    ),
    Suspect(
        Advice(
            "many states",
            "three or more have failed at predict time on an iPhone.",
            "pack them into one buffer, or pass the small ones as inputs and outputs.",
        ),
        Spot.many_states,
    ),
    Suspect(
        Advice(
            "multifunction states",
            "that has failed to load on an iPhone.",
            Fix(
                "save each function as a package of its own, which stores the weights in each.",
                "give `CoreMLBackend.generate_multimethod_weight_sharing_strategy_compile_spec` the strategy"
                " `DISABLED`, which stores the weights in each method.",
            ),
        ),
        Spot.shared_states,
    ),
    Suspect(RANGE_SHAPE, Spot.range_shape),
    Suspect(
        Advice(
            "conv_transpose stride",
            "a stride of 16 failed in coremltools issue 2450, where 8 ran.",
            "use two layers of a smaller stride, such as 4 and 4 for 16, which needs retraining.",
        ),
        at_op=("conv_transpose", Spot.long_stride),
    ),
    Suspect(
        Advice(
            "enumerated layer_norm",
            "that left the ANE in coremltools issue 1909.",
            "use fixed shapes, one function or model each, or else a range shape.",
        ),
        at_op=("layer_norm", Spot.enumerated_norm),
        is_rare=True,
    ),
    Suspect(
        Advice(
            "grouped dilated conv",
            "that crashed in ExecuTorch issue 11688.",
            "no fix is known. To confirm it, export the model without that layer.",
        ),
        at_op=("conv", Spot.grouped_dilated),
        is_rare=True,
    ),
    Suspect(
        Advice("rank 5", "such tensors failed in FluidAudio pull request 679.", "reshape or split them to rank 4."),
        Spot.rank_5,
        is_rare=True,
    ),
    Suspect(
        Advice(
            "long fused attention",
            "that failed in stablehlo-coreml pull request 89.",
            "write the attention with `matmul` and `softmax`.",
        ),
        at_op=("scaled_dot_product_attention", Spot.long_attention),
        is_rare=True,
    ),
    Suspect(
        Advice("quantised activations", "they have failed on an iPhone.", "quantise only the weights."),
        at_op=("quantize", lambda site: f"{site.node.result.name} is a quantised activation"),
        is_rare=True,
    ),
)

# -- Routes, and our forecast of them


SWITCH_MS = 0.125  # Every recorded launch and switch.


class Route:
    """The cheapest way through some ops, as Core ML finds it, given each one's cost on the ANE and on the CPU."""

    # In switches. Going to the ANE takes a launch too, and a route that ends there has to come back.
    LAUNCH = 1
    TO_ANE = LAUNCH + 1
    TO_CPU = 1

    def __init__(self, costs: Iterable[tuple[float, float]]) -> None:
        on_ane: float = self.LAUNCH  # The prices of the cheapest ways so far that end on each device.
        on_cpu = 0.0
        self.leads = []  # After each op, how much cheaper it is to be on the ANE.
        for ane, cpu in costs:
            if on_cpu + self.TO_ANE < on_ane:
                on_ane = on_cpu + self.TO_ANE
            elif on_ane + self.TO_CPU < on_cpu:
                on_cpu = on_ane + self.TO_CPU
            on_ane += ane
            on_cpu += cpu
            self.leads.append(on_cpu - on_ane)
        self.price = min(on_cpu, on_ane + self.TO_CPU)

    def uses_ane(self) -> list[bool]:
        """For each op. It is worked out from the last, as an op needs less of a lead if the next is on the ANE."""
        backwards = []
        is_on_ane = False
        for lead in reversed(self.leads):
            is_on_ane = lead > (-self.TO_ANE if is_on_ane else self.TO_CPU)
            backwards.append(is_on_ane)
        return backwards[::-1]


class Roofline:
    """Our estimate of what Core ML thinks an op costs on an M4. docs/forecast.md says how it was fitted."""

    SWITCH_NS = SWITCH_MS * 1e6
    # Each is (ANE, CPU), in GB/s or GFLOP/s.
    BYTES = (73.014, 60.845)
    BYTES_BY_TYPE: ClassVar = {
        "relu": (100, 100),
        "add": (53.9, 21.83),
        "mul": (53.9, 21.83),
        "transpose": (68.8, 87.4),
        "concat": (200, 23.0),
        "upsample_bilinear": (198, 1.312),
        "gather": (73.014, 23.05),
    }
    WIDE_ARITHMETIC = (53.9, 63.4)  # add and mul on 4-byte types.
    FLOPS = (16_152, 754.49)
    LINEAR = (580.43, 22.544)
    THIN_CONV = (436.8, 31.37)  # Under 12 flops a byte.
    OTHER_CONV = (7_161, 388.06)
    WIDTHS: ClassVar = {"fp32": 4, "int32": 4, "bool": 1, "int8": 1, "uint8": 1}  # Others take 2 bytes.
    FITTED_TYPES = ("linear", "conv", "conv_transpose")  # Core ML's own rates for these are not public.

    @classmethod
    def cost(cls, node: Node, flops: float) -> dict[str, float]:
        """In switches, so that nobody takes it for a time."""
        size = ane = cpu = 0.0
        for tensor in (*node.args.values(), node.result):
            size += FlopCount.values(tensor.shape) * cls.WIDTHS.get(tensor.dtype, 2)
        for work, (ane_rate, cpu_rate) in cls._bounds(node, size, flops):
            ane = max(ane, work / ane_rate)
            cpu = max(cpu, work / cpu_rate)
        return {"ANE": ane / cls.SWITCH_NS, "CPU": cpu / cls.SWITCH_NS}

    @classmethod
    def _bounds(cls, node: Node, size: float, flops: float) -> list[tuple[float, tuple[float, float]]]:
        """Amounts of work with their rates. The slowest decides."""
        if node.type == "linear":
            return [(flops, cls.LINEAR)]
        if node.type in cls.FITTED_TYPES:
            return [(flops, cls._conv_rates(node, flops / size))]
        if node.type in ("add", "mul") and cls.WIDTHS.get(node.result.dtype) == 4:
            return [(size, cls.WIDE_ARITHMETIC)]
        if node.type == "matmul":
            return [(size, cls.BYTES), (flops, cls.FLOPS)]
        if node.type.endswith("_pool"):
            return [(size, cls.BYTES), (flops * abs(FlopCount.values(node.arg("kernel_sizes").ints)), cls.FLOPS)]
        return [(size, cls.BYTES_BY_TYPE.get(node.type, cls.BYTES))]

    @classmethod
    def _conv_rates(cls, node: Node, flops_per_byte: float) -> tuple[float, float]:
        if flops_per_byte < 12:
            return cls.THIN_CONV
        channels = min(FlopCount.values(tensor.shape[1:2]) for tensor in (node.arg("x"), node.result))
        if channels >= 32 and FlopCount.values(node.arg("weight").shape[2:]) > 1:
            return cls.FLOPS
        return cls.OTHER_CONV


class Forecast:
    """Where we expect Core ML to put the ops of a static result, on an M4 under cpu_and_ne. It is never Core ML's."""

    TIE = 1 - 1e-6  # An op that costs the same on both, as a relu does, stays on the ANE.
    DOUBT = 8  # How far off the fitted rates can be, either way.

    def __init__(self, graph: Graph) -> None:
        self.all = Tally(graph.ops)

    @staticmethod
    def obstacle(graph: Graph) -> str | None:
        """Why a program can have no forecast."""
        if any(op.type == "while_loop" for op in graph.ops):
            return "a loop runs an unknown number of times"
        if any(feature.is_flexible for feature in graph.facts.inputs) or Tally(graph.ops).flexible:
            return "a flexible shape leaves the sizes open"
        return None

    @classmethod
    def make(cls, graph: Graph, function: Function) -> None:
        if function.kind != ML_PROGRAM or cls.obstacle(graph):
            return
        for op, node in zip(graph.ops, function.nodes, strict=True):
            op.forecast_cost = Roofline.cost(node, op.flops)
        for op, is_on_ane in zip(graph.ops, cls(graph).route().uses_ane(), strict=True):
            op.forecast = "ANE" if is_on_ane else "CPU"

    @classmethod
    def of(cls, graph: Graph) -> Forecast | None:
        devices = set(FORECASTS)
        has_costs = all(op.forecast and op.forecast_cost.keys() == devices for op in graph.ops)
        return cls(graph) if graph.ops and has_costs else None

    def route(self, mended: Iterable[Op] = (), scale: float = 1) -> Route:
        """The route if some refused ops were mended, or if the fitted rates were off by a factor."""
        barred = set(self.all.refused.ops).difference(mended)
        costs = []
        for op in self.all.ops:
            factor = scale if op.type in Roofline.FITTED_TYPES else 1
            ane = math.inf if op in barred else op.forecast_cost["ANE"] * self.TIE
            costs.append((ane * factor, op.forecast_cost["CPU"] * factor))
        return Route(costs)

    def moved(self, route: Route) -> Tally:
        """The ops that another route puts on the other device."""
        pairs = zip(self.all.ops, route.uses_ane(), strict=True)
        return Tally(op for op, is_on_ane in pairs if is_on_ane != (op.forecast == "ANE"))

    @functools.cached_property
    def price(self) -> float:
        return self.route().price

    @functools.cached_property
    def _mended(self) -> Route:
        return self.route(self.all.without_normal.ops)

    @functools.cached_property
    def is_close_call(self) -> bool:
        routes = (self.route(scale=scale) for scale in (self.DOUBT, 1 / self.DOUBT))
        return any(2 * self.moved(route).flops > self.all.flops for route in routes)

    @property
    def is_too_small(self) -> bool:
        if self.all.forecast_on("ANE") or self.is_close_call:
            return False
        return not any(self._mended.uses_ane())

    def gain(self, ops: Tally) -> tuple[float, Tally]:
        """What mending some ops would save, now or as the last fix of all, and which ops it would move now."""
        others = set(self.all.without_normal.refused.ops).difference(ops.ops)
        alone = self.route(ops.ops) if others else self._mended
        saving = self.price - alone.price
        if others:
            saving = max(saving, self.route(others).price - self._mended.price)
        return saving, self.moved(alone)


# -- From a function to its ops


class Edges:
    """Finds the ops that are normal off the ANE: edge casts, token lookups, slice indices, image scaling, labelling."""

    # What converters put between token ids and their table, to wrap negative indices and narrow the type.
    INDEX_OPS = ("cast", "greater_equal", "less", "add", "select", "reshape", "squeeze", "expand_dims", "identity")

    def __init__(self, flow: Dataflow) -> None:
        self.function = flow.function
        self.positions: set[int] = set()
        self.table_rows: dict[str, int] = {}  # For each input that feeds a lookup, the rows of its table.
        self._find_lookups()
        self._find_boundary_ops()
        self._find_slice_indices(flow)

    def _find_lookups(self) -> None:
        makers: dict[str, int | None] = {feature.name: None for feature in self.function.inputs}
        for position, node in enumerate(self.function.nodes):
            if node.type != "gather" and node.type not in self.INDEX_OPS:
                continue
            names = [tensor.name for tensor in node.operands]
            if not names or not all(name in makers for name in names):
                continue
            table = node.arg("x")
            if node.type != "gather":
                makers[node.result.name] = position
            elif table.const and len(table.shape) == 2 and table.is_float:
                self.positions.add(position)
                self._walk_to_inputs(names, makers, table.shape[0] or 1)

    def _walk_to_inputs(self, pending: list[str], makers: dict[str, int | None], rows: int) -> None:
        while pending:
            name = pending.pop()
            maker = makers[name]
            if maker is None:
                self.table_rows[name] = min(rows, self.table_rows.get(name, 1 << 31))
            elif maker not in self.positions:
                self.positions.add(maker)
                pending += [tensor.name for tensor in self.function.nodes[maker].operands]

    def _find_boundary_ops(self) -> None:
        function = self.function
        boundary = {feature.name for feature in function.inputs}.union(function.outputs)
        boundary.update(node.arg("probabilities").name for node in function.nodes if node.type == "classify")
        pixels = {feature.name for feature in function.inputs if feature.is_image}
        for position, node in enumerate(function.nodes):
            if node.type in ("mul", "add") and node.arg("x").name in pixels and node.arg("y").const:
                pixels.add(node.result.name)
                boundary.add(node.result.name)
                self.positions.add(position)
            elif node.type in ("cast", "classify") and any(tensor.name in boundary for tensor in node.variables):
                self.positions.add(position)

    def _find_slice_indices(self, flow: Dataflow) -> None:
        """Those that a flexible shape needs are that shape's fault."""
        for position, node in enumerate(self.function.nodes):
            if node.result.name in flow.slice_indices and flow.lineage(node.outputs).origin != "shape":
                self.positions.add(position)


class StaticCheck:
    """Judges the ops of one function from its file alone. No op gets a device."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.flow = Dataflow(function)

    def ops(self) -> list[Op]:
        ops = list(map(self._describe, self.function.nodes))
        if self.function.kind == ML_PROGRAM:
            for position in Edges(self.flow).positions:
                ops[position].edge = True
            for op, node in zip(ops, self.function.nodes, strict=True):
                self._judge(op, OpInContext(node, self.flow))
        return ops

    @staticmethod
    def _describe(node: Node) -> Op:
        result = node.result
        op = Op(node.type, output=result.name or None, dtype=result.dtype or None)
        if result.dtype or result.shape:
            op.shape = list(result.shape)
        return op

    @classmethod
    def _judge(cls, op: Op, site: OpInContext) -> None:
        op.flops = FlopCount.flops(site.node)
        op.needs_chip = cls._chip_needed(site)
        rules = cls._refusals(site)
        op.ane_supported = not rules
        if rules:
            op.reason = rules[0].reason
            op.reason_source = "rules"
            op.rule, *op.further_rules = (rule.name for rule in rules)

    @staticmethod
    def _chip_needed(site: OpInContext) -> str | None:
        for chip in CHIPS:
            if chip.needed_by(site):
                return chip.name
        return None

    @staticmethod
    def _refusals(site: OpInContext) -> list[Rule]:
        if site.type in OP_RULES:
            return [OP_RULES[site.type]]
        return [rule for rule, check in RULE_CHECKS if check(site)]

    def explain(self, ops: list[Op]) -> None:
        """Once it is settled which ops are off the ANE, say where each is, and what of it is refused."""
        for op in ops:
            op.module = op.detail = op.depends_on = op.origin = op.extent = None
            op.in_module = False
            if op.output and op.output in self.flow.makers and op.is_off_ane:
                op.module = self._modules.places.get(op.output)
                op.in_module = op.output in self._modules.owners
                if op.is_refused and self.function.kind == ML_PROGRAM:
                    self._explain_refusal(op, OpInContext(self.flow.makers[op.output], self.flow))

    @functools.cached_property
    def _modules(self) -> Modules:
        return Modules(self.flow)

    def _explain_refusal(self, op: Op, site: OpInContext) -> None:
        offence = self._offence(op.rule, site)
        op.further_origins = {name: self._offence(name, site).origin for name in op.further_rules}
        op.detail = offence.detail
        op.origin = offence.origin
        op.extent = offence.extent
        op.depends_on = self.flow.input_names(self.flow.lineage(offence.tensors))

    def _offence(self, rule_name: str | None, site: OpInContext) -> Offence:
        rule = RULES_BY_NAME.get(rule_name or "")
        if rule and rule.check and (offence := rule.check(site)):
            return offence
        # Only Core ML knows what it objects to.
        return Offence(f"its output is {site.node.result.text}", site.tensors, self.flow.lineage(site.tensors).origin)

    def patterns(self) -> dict[str, str]:
        """The details of the suspects that only the file shows, by name."""
        nodes = group_by(self.function.nodes, lambda node: node.type)
        found = {}
        for suspect in SUSPECTS:
            if suspect.at_op:
                op_type, test = suspect.at_op
                details = (test(OpInContext(node, self.flow)) for node in nodes.get(op_type, ()))
                found[suspect.advice.name] = next(filter(None, details), "")
        return {name: detail for name, detail in found.items() if detail}

    def weights(self) -> list[str]:
        """How the weights are stored, the commonest way first."""
        constants = {arg for node in self.function.nodes for arg in node.args.values() if arg.const}
        sizes: dict[str, float] = defaultdict(float)
        for tensor in constants:
            if tensor.is_float and len(tensor.shape) > 1:
                sizes[tensor.storage or tensor.dtype] += FlopCount.values(tensor.shape)
        return sorted(sizes, key=lambda storage: (-sizes[storage], storage))

    def outputs(self) -> list[str]:
        tensors = {tensor.name: tensor for node in self.function.nodes for tensor in node.outputs}
        return [Words.join(" ", name, tensors.get(name, NO_TENSOR).text) for name in self.function.outputs]


BACKEND_DEVICES: dict[str, Device] = {
    "ane": "ANE",
    "mps_graph": "GPU",
    "bnns": "CPU",
    "classic_cpu": "CPU",
    "mlc": "CPU",
    "e5_minimal_cpu": "CPU",
}


class Placement:
    """Lets Core ML's word on each op overrule the static check's, which remains only as a likely reason."""

    @classmethod
    def recorded(cls, check: StaticCheck) -> list[Op]:
        """The ops of an analytics.mil, with the devices, costs and messages that Core ML wrote."""
        function = check.function
        ops = check.ops()
        analyses = [node.analysis for node in function.nodes if node.analysis]
        total = sum(analysis.estimates_ms.get(analysis.backend, 0) for analysis in analyses)
        # Under compute units without the ANE, "unsupported" says nothing about an op.
        mentions_ane = any(analysis.ane_supported or analysis.message for analysis in analyses)
        ane_allowed = mentions_ane or "Launch_ane_ms" in function.switch_ms
        for op, node in zip(ops, function.nodes, strict=True):
            analysis = node.analysis
            if analysis is None:
                cls._overrule(op, None, None)
                continue
            cls._overrule(op, analysis.ane_supported if ane_allowed else None, analysis.message)
            op.device = BACKEND_DEVICES.get(analysis.backend, "unknown")
            op.backend = analysis.backend
            op.estimates_ms = analysis.estimates_ms
            if total and op.backend in op.estimates_ms:
                op.cost = op.estimates_ms[op.backend] / total
        return ops

    @classmethod
    def planned(cls, plan: list[PlannedOp], static: list[Op], recorded: list[Op], ane_allowed: bool) -> list[Op]:
        """Join a plan to the file's ops and to analytics.mil by output name. The plan wins; misses are fine."""
        twins = {op.output: op for op in recorded if op.output}
        known = twins | {op.output: op for op in static if op.output}
        blank = Op("")
        ops = []
        for row in plan:
            op_type = re.sub(r"^ios\d+\.", "", row.operator)
            if row.device is None and Node.is_constant(op_type):
                continue
            twin = twins.get(row.output or "", blank)
            op = replace(
                known.get(row.output or "", blank),
                type=op_type,
                operator=row.operator,
                output=row.output,
                device=row.device,
                cost=row.cost,
                backend=cls._backend(twin, row.device),
                estimates_ms=twin.estimates_ms,
            )
            cls._overrule(op, row.ane_supported if ane_allowed else None, twin.core_ml_message)
            ops.append(op)
        return ops

    @staticmethod
    def _backend(twin: Op, device: Device | None) -> str | None:
        """The recorded backend if it is of the plan's device, or else that device's quickest."""
        backends = [backend for backend in twin.estimates_ms if BACKEND_DEVICES.get(backend, "") == device]
        if twin.backend in backends:
            return twin.backend
        return min(backends, key=twin.estimates_ms.__getitem__, default=None)

    @staticmethod
    def _overrule(op: Op, supported: bool | None, message: str | None) -> None:
        op.ane_supported = supported
        op.forecast = None
        op.forecast_cost = {}
        if not op.is_refused:
            op.reason = op.reason_source = op.rule = None
            op.further_rules = []
        elif message:
            op.reason = message
            op.reason_source = "coreml"
            guesses = [op.rule, *op.further_rules]
            op.rule = Placement._rule_named_by(message, op)
            op.further_rules = [name for name in guesses if name and name != op.rule]

    @staticmethod
    def _rule_named_by(message: str, op: Op) -> str | None:
        """Our own guess never stands in for a message that no rule knows."""
        rule = next((rule for rule in RULES if rule.message and re.search(rule.message, message)), None)
        if op.type in OP_RULES and rule in (INT32, UNSUPPORTED_OP):  # An argmax is int32 by nature.
            rule = OP_RULES[op.type]
        if rule is UNRESOLVED_INPUT and op.rule == INT32.name:
            rule = INT32
        return rule.name if rule else None

    @staticmethod
    def settle(graph: Graph, function: Function) -> None:
        """Bring what we say of each op into line with the plan, and with the chip that it is of."""
        for op in graph.ops:
            if not graph.model.machine.is_older_than(op.needs_chip):
                continue
            if op.ane_supported:
                op.needs_chip = None
            elif op.is_refused and not op.reason:
                op.rule = NEWER_CHIP.name
                op.reason = f"it needs an {op.needs_chip} or later."
                op.reason_source = "rules"
        StaticCheck(function).explain(graph.ops)


# ---- 5. The Core ML worker -------------------------------------------------------------------------------------------

# Core ML can abort, hang while it holds the GIL, and print to stdout. So it runs in a child process of this file,
# which takes a Request from one JSON file and writes a Reply to another.

WORKER_FLAG = "--worker"

# -- The messages


@dataclass
class Compilation:
    """A model to compile, unless an earlier worker has."""

    source: str
    compiled: str
    alone: str | None = None  # The one function to keep: a plan covers only the default function.


@dataclass
class PlanTask:
    """Plan a model with these compute units."""

    model: Compilation
    units: str


@dataclass
class PlanAnswer:
    """The plan, and whether Core ML lists an ANE."""

    functions: list[PlannedFunction] = field(default_factory=list)
    has_ane: bool | None = None

    @property
    def ops(self) -> list[PlannedOp]:
        return [op for function in self.functions for op in function.ops]


@dataclass
class Feed:
    """What to give one prediction."""

    inputs: list[Feature]
    table_rows: dict[str, int]  # For an input of token ids, the rows of its table.
    npz: str | None = None
    given: list[str] = field(default_factory=list)  # The inputs that the .npz has.


@dataclass
class Prediction:
    """One function of one model, and its inputs."""

    model: Compilation
    function: str | None
    feed: Feed


@dataclass
class PredictTask:
    """Load each model in turn, and time its predictions."""

    predictions: list[Prediction]
    units: str
    warmup: int
    iterations: int
    warmup_seconds: float = 0  # The warm-up lasts at least this long.
    sustain: bool = False  # For --power: after answering, predict until stopped.


@dataclass
class PredictAnswer:
    """The times of a task's last model."""

    load_ms: float = 0
    runs_ms: list[float] = field(default_factory=list)
    clock: str = "wall"


@dataclass
class Request:
    """From the parent: one of these."""

    plan: PlanTask | None = None
    predict: PredictTask | None = None


@dataclass
class Reply:
    """From the worker: the answer to the request, or an error."""

    plan: PlanAnswer = field(default_factory=PlanAnswer)
    predict: PredictAnswer = field(default_factory=PredictAnswer)
    error: str | None = None
    no_library: bool = False
    no_inputs: bool = False  # We could not make them.


class Mailbox:
    """The folder through which a worker and its parent talk. A message is removed by the side that reads it."""

    POLL_SECONDS = 0.005

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.request = folder / "request.json"
        self.reply = folder / "reply.json"
        self.log = folder / "log"

    def post(self, path: Path, message: Request | Reply) -> None:
        """The file appears whole or not at all."""
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(message, default=vars))
        draft.replace(path)

    def take(self, path: Path, kind: type[T]) -> T:
        message = Codec.decode(kind, json.loads(path.read_bytes()))
        path.unlink()
        return message


# -- In the child


def _device_name(device: object) -> str:
    if device is None:
        return "unknown"
    names = {"MLNeuralEngineComputeDevice": "ANE", "MLGPUComputeDevice": "GPU", "MLCPUComputeDevice": "CPU"}
    for base in type(device).__mro__:
        if base.__name__ in names:
            return names[base.__name__]
    return type(device).__name__


class Library:
    """coremltools, with its native library."""

    # coremltools imports each of these if it can, which takes ten times as long as the rest. None is needed here.
    HEAVY_IMPORTS = "torch torchvision torchaudio torchao executorch tensorflow transformers sklearn scipy xgboost"

    def __init__(self) -> None:
        logging.disable(logging.WARNING)  # Its import warnings would crowd out Core ML's last words.
        for name in self.HEAVY_IMPORTS.split():
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
        self.ct = importlib.import_module("coremltools")
        if Words.version(self.ct.__version__) < (8, 2):
            raise ImportError(f"coremltools {self.ct.__version__} is older than 8.2")
        importlib.import_module("coremltools.libcoremlpython")

    def compile(self, model: Compilation) -> str:
        if os.path.exists(model.compiled):
            return model.compiled
        with self._scratch() as folder:
            stem = os.path.join(folder, Path(model.compiled).stem)
            source = model.source
            if model.alone:
                source = stem + ".mlpackage"
                self._save_alone(model.source, model.alone, source)
            os.rename(self.ct.models.utils.compile_model(source, destination_path=stem + ".mlmodelc"), model.compiled)
        return model.compiled

    @staticmethod
    @contextmanager
    def _scratch() -> Iterator[str]:
        """A temp folder that also catches coremltools' own copies of the weights, which it keeps until exit."""
        outer = tempfile.tempdir
        with tempfile.TemporaryDirectory() as folder:
            tempfile.tempdir = folder
            try:
                yield folder
            finally:
                tempfile.tempdir = outer

    def _save_alone(self, source: str, function: str, target: str) -> None:
        descriptor = self.ct.models.utils.MultiFunctionDescriptor()
        descriptor.add_function(source, src_function_name=function, target_function_name="main")
        descriptor.default_function_name = "main"
        with self._scratch(), redirect_stderr(io.StringIO()):  # Its progress bars are not Core ML's last words.
            self.ct.models.utils.save_multifunction(descriptor, target)

    def has_ane(self) -> bool | None:
        with suppress(Exception):
            devices = importlib.import_module("coremltools.models.compute_device").MLComputeDevice
            return "ANE" in map(_device_name, devices.get_all_compute_devices())
        return None

    def load_plan(self, path: str, units: str) -> Any:
        plans = importlib.import_module("coremltools.models.compute_plan").MLComputePlan
        return plans.load_from_path(path, compute_units=self.ct.ComputeUnit[units.upper()])

    def load_model(self, path: str, units: str, function: str | None) -> Any:
        compute_units = self.ct.ComputeUnit[units.upper()]
        return self.ct.models.CompiledMLModel(path, compute_units=compute_units, function_name=function)


class PlanWalker:
    """Turns an MLComputePlan into plain records."""

    def __init__(self, plan: Any) -> None:
        self.plan = plan

    def functions(self, structure: Any, stage: str = "") -> Iterator[PlannedFunction]:
        if structure.program is not None:
            for name, function in structure.program.functions.items():
                yield PlannedFunction(stage, name, list(self._operations(function.block)))
        elif structure.neuralnetwork is not None:
            yield PlannedFunction(stage, "main", list(map(self._layer, structure.neuralnetwork.layers)))
        elif structure.pipeline is not None:
            for index, (_, inner) in enumerate(structure.pipeline.sub_models):
                yield from self.functions(inner, Function.substage(stage, index))

    def _operations(self, block: Any) -> Iterator[PlannedOp]:
        for operation in block.operations:
            usage = self.plan.get_compute_device_usage_for_mlprogram_operation(operation)
            cost = self.plan.get_estimated_cost_for_mlprogram_operation(operation)
            op = self._placed(operation.operator_name, [output.name for output in operation.outputs], usage)
            if cost is not None and 0 <= cost.weight < 1e30:
                op.cost = float(cost.weight)
            yield op
            for nested in operation.blocks or ():
                yield from self._operations(nested)

    def _layer(self, layer: Any) -> PlannedOp:
        usage = self.plan.get_compute_device_usage_for_neuralnetwork_layer(layer)
        return self._placed(layer.type, layer.output_names, usage)

    @staticmethod
    def _placed(operator: str, outputs: list[str], usage: Any) -> PlannedOp:
        op = PlannedOp(operator, next(iter(outputs), None))
        if usage is not None:
            preferred = _device_name(usage.preferred_compute_device)
            op.device = next((device for device in DEVICES if device == preferred), "unknown")
            op.ane_supported = "ANE" in map(_device_name, usage.supported_compute_devices)
        return op


GREY_IMAGES = ("GRAYSCALE", "GRAYSCALE_FLOAT16")  # Any other colour space is fed as RGB.


class InputMaker:
    """Makes the dict that predict takes. Of arrays that is only writable float32, float64 and int32."""

    def __init__(self, feed: Feed) -> None:
        self.np = importlib.import_module("numpy")
        self.random = self.np.random.default_rng(0)
        self.feed = feed

    def make(self) -> dict[str, object]:
        inputs = {}
        for feature in self.feed.inputs:
            is_spare = feature.kind == "sequence" and feature.optional
            if feature.name in self.feed.given:
                inputs[feature.name] = self._convert(feature, self.np.load(self.feed.npz)[feature.name])
            elif not feature.is_state and not is_spare:
                inputs[feature.name] = self._convert(feature, self._invent(feature))
        return inputs

    def _invent(self, feature: Feature) -> Any:
        """Values that a model is sure to accept: attend to everything, start at position 0, stay in the table."""
        name = feature.name.lower()
        shape = feature.shape or [1]
        table_rows = self.feed.table_rows.get(feature.name)
        is_whole = table_rows or feature.is_integer or re.search(r"(^|_)(ids?|tokens?)$", name)
        if feature.is_image:
            return self.random.integers(0, 256, shape if feature.dtype in GREY_IMAGES else [*shape, 3])
        if "mask" in name:
            return self.np.ones(shape)
        if not is_whole:
            return self.random.random(shape, dtype="float32")
        if re.search("pos|type|segment|index|offset", name):
            return self.np.zeros(shape)
        if table_rows:  # Half the table, as some models add an offset; int16 at most, as converters narrow to it.
            return self.random.integers(0, max(1, min(table_rows // 2, 1 << 14)), shape)
        return self.np.ones(shape)

    def _convert(self, feature: Feature, array: Any) -> object:
        if feature.kind == "multiArray":
            floats = "float64" if feature.dtype == "fp64" else "float32"
            return self.np.array(array, dtype="int32" if feature.is_integer else floats, order="C")
        if feature.is_image:
            require(importlib.util.find_spec("PIL"), "An image input needs Pillow. Run `pip install pillow`.")
            pixels = self.np.array(array, dtype="float32" if feature.dtype == "GRAYSCALE_FLOAT16" else "uint8")
            return importlib.import_module("PIL.Image").fromarray(pixels)  # The mode follows from dtype and shape.
        if feature.kind == "dictionary":
            return {1 if feature.dtype == "int64" else "a": 1.0}
        scalars = {"int64": int, "double": float, "string": str}
        require(feature.kind in scalars, f"coremltools can't feed the {feature.kind} input {feature.name}.")
        return scalars[feature.kind](array.item())


class Predictor:
    """A loaded model, its inputs and its clock."""

    def __init__(self, library: Library, prediction: Prediction, units: str, inputs: dict[str, object]) -> None:
        self.inputs = inputs
        self.clock = "wall"
        path = library.compile(prediction.model)
        start = time.perf_counter()
        self.model = library.load_model(path, units, prediction.function)
        self.load_ms = self._elapsed_ms(start, "get_load_duration_in_nano_seconds")
        self.state = None
        if any(feature.is_state for feature in prediction.feed.inputs):
            self.state = self.model.make_state()

    def predict(self) -> float:
        start = time.perf_counter()
        self.model.predict(self.inputs, state=self.state)
        return self._elapsed_ms(start, "get_last_predict_duration_in_nano_seconds")

    def measure(self, task: PredictTask) -> PredictAnswer:
        warm_at = time.monotonic() + task.warmup_seconds
        for _ in range(task.warmup):
            self.predict()
        while time.monotonic() < warm_at:
            self.predict()
        runs_ms = [self.predict() for _ in range(task.iterations)]
        return PredictAnswer(self.load_ms, runs_ms, self.clock)

    def _elapsed_ms(self, start: float, getter: str) -> float:
        """By Core ML's clock, which leaves out the copies, or else by the wall's."""
        ms = (time.perf_counter() - start) * 1e3
        self.clock = "wall"
        with suppress(Exception):  # CompiledMLModel has no public getter.
            ms = getattr(self.model._proxy, getter)() / 1e6
            self.clock = "coreml"
        return ms


class Worker:
    """The child process. It takes plans until it is stopped, as starting one costs more than a small plan."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox = mailbox
        # Core ML frees a prediction's inputs later, on a thread of its own, and crashes if it held the last reference.
        # Plans are kept too, so that a crash in freeing one is not charged to the next.
        self.kept: list[object] = []
        self.predictor: Predictor | None = None  # Kept, so that nothing native is torn down before the reply.

    def serve(self) -> typing.NoReturn:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler can't run while Core ML holds the GIL.
        tempfile.tempdir = str(self.mailbox.folder)
        library = None
        try:
            library = Library()
            request = self._next_request()
            while request.plan:
                self._plan(library, request.plan)
                request = self._next_request()
            if request.predict:
                self._predict(library, request.predict)
        except ComputePlanError as error:
            self.mailbox.post(self.mailbox.reply, Reply(error=str(error), no_inputs=True))
        except Exception as error:
            self.mailbox.post(self.mailbox.reply, Reply(error=self._words(error), no_library=library is None))
        os._exit(0)  # Without running any destructor.

    def _next_request(self) -> Request:
        while not self.mailbox.request.exists():
            time.sleep(Mailbox.POLL_SECONDS)
        return self.mailbox.take(self.mailbox.request, Request)

    def _plan(self, library: Library, task: PlanTask) -> None:
        has_ane = library.has_ane()
        plan = library.load_plan(library.compile(task.model), task.units)
        self.kept.append(plan)
        answer = PlanAnswer(list(PlanWalker(plan).functions(plan.model_structure)), has_ane)
        self.mailbox.post(self.mailbox.reply, Reply(plan=answer))

    def _predict(self, library: Library, task: PredictTask) -> None:
        for prediction in task.predictions:
            inputs = InputMaker(prediction.feed).make()
            self.kept.append(inputs)
            self.predictor = predictor = Predictor(library, prediction, task.units, inputs)
            answer = predictor.measure(task)
        self.mailbox.post(self.mailbox.reply, Reply(predict=answer))
        while task.sustain:
            predictor.predict()

    @staticmethod
    def _words(error: Exception) -> str:
        """An NSError is a printed dictionary. One with more than its description is kept whole, for the cause in it."""
        text = re.sub(r'^\s*\{\s*NSLocalizedDescription = "(.*)";\s*\}\s*$', r"\1", str(error))
        return text.replace('\\"', '"') or repr(error)


# -- In the parent


class Fault(Enum):
    """Whose fault a failed request is."""

    CORE_ML = auto()  # It raised, crashed or was killed.
    TIMEOUT = auto()
    NO_LIBRARY = auto()
    NO_INPUTS = auto()
    NO_START = auto()
    FULL_DISK = auto()


class Outcome(NamedTuple):
    """How a request ended. After a fault, the answers in the reply are empty."""

    reply: Reply
    fault: Fault | None = None
    error: str = ""
    compile_failure: str | None = None

    @property
    def blames_core_ml(self) -> bool:
        return self.fault in (Fault.CORE_ML, Fault.TIMEOUT)


@contextmanager
def child_process(
    command: Sequence[str], output: IO[bytes] | int, env: Mapping[str, str] | None = None, grace: float = 2
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a process for the length of the block, then stop it and all that it started."""
    has_group = command[0] != "sudo"  # sudo remembers a password per terminal session, so it stays in ours.
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT, env=env, start_new_session=has_group
    )
    try:
        yield process
    finally:
        for number, seconds in ((signal.SIGINT, grace), (signal.SIGKILL, 2)):
            with suppress(OSError):
                if has_group:
                    os.killpg(process.pid, number)
                else:
                    process.send_signal(number)
            with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                process.wait(seconds)


class WorkerLog:
    """What a worker printed during one request. Core ML can flood it, so it is read a piece at a time."""

    # Core ML's words for a failed compile, load or prediction. The load often succeeds all the same, on the CPU.
    ANE_FAILURE = (
        r"(MILCompilerForANE|ANECCompile\(.{0,1000}?\) FAILED|ANE model load has failed"
        r"|ANEProgramProcessRequestDirect(\(\))? Failed"
        r"|Failed to build the model execution plan.{0,1000}?error code:? -?14\b).{0,1000}"
    )
    OVERLAP = 4096  # So that a message is found whole where two pieces meet.

    def __init__(self, path: Path, offset: int) -> None:
        self.ane_failure = None
        window = b""
        with path.open("rb") as log:
            log.seek(offset)
            while piece := log.read(CHUNK):
                window = window[-self.OVERLAP :] + piece
                self.ane_failure = self.find_ane_failure(window.decode("utf-8", "replace")) or self.ane_failure
        lines = window[-self.OVERLAP :].decode("utf-8", "replace").strip().splitlines()
        self.last_words = Words.tail(Privacy.message(" ".join(lines[-3:])), 400)

    @classmethod
    def find_ane_failure(cls, text: str) -> str | None:
        if found := re.search(cls.ANE_FAILURE, text):
            return Words.shorten(Privacy.message(found[0]), 300)
        return None


class WorkerProcess:
    """The parent's side of one worker. The process starts at the first request."""

    NO_SPACE = r"No space left on device|Dis[ck] quota exceeded|isn.t enough space"

    def __init__(self, folder: Path, home: Path | None) -> None:
        self.mailbox = Mailbox(folder)
        # -u unbuffers C's stdout too, where Core ML's messages would otherwise be lost in a crash.
        self.command = [sys.executable, "-u", os.path.abspath(__file__), WORKER_FLAG, str(folder)]
        self.variables = {}
        if home:  # Then Core ML's cache, and with it analytics.mil, lands there.
            home.mkdir(exist_ok=True)
            self.variables = {"CFFIXED_USER_HOME": str(home), "TMPDIR": str(folder)}
        self.child: subprocess.Popen[bytes] | None = None
        self.running = ExitStack()
        self.log_offset = 0

    def _start(self) -> subprocess.Popen[bytes]:
        with self.mailbox.log.open("ab") as log:
            process = child_process(self.command, log, os.environ | self.variables, grace=0)  # It has nothing to save.
            child = self.running.enter_context(process)
        # If we are killed, this pipe closes. A shell watches it, since no thread of a hung worker could.
        watch = ["/bin/sh", "-c", f"read line; kill -9 -{child.pid}"]
        guard = subprocess.Popen(watch, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
        self.running.enter_context(guard)
        self.running.callback(guard.kill)
        return child

    @property
    def has_ended(self) -> bool:
        return self.child is not None and self.child.poll() is not None

    def stop(self) -> None:
        self.running.close()
        self.child = None

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self.mailbox.folder, ignore_errors=True)

    def post(self, request: Request) -> None:
        self.mailbox.log.touch()
        self.log_offset = self.mailbox.log.stat().st_size
        self.mailbox.post(self.mailbox.request, request)

    def ask(self, request: Request, timeout: float) -> Outcome:
        self.post(request)
        self.child = self.child or self._start()
        deadline = time.monotonic() + timeout
        while not (self.mailbox.reply.exists() or self.has_ended) and time.monotonic() < deadline:
            time.sleep(Mailbox.POLL_SECONDS)
        return self.outcome(timeout)

    def outcome(self, timeout: float) -> Outcome:
        """Read what the worker has left. One that still runs without a reply is out of time."""
        status = self.child.poll() if self.child else None
        log = WorkerLog(self.mailbox.log, self.log_offset)
        reply = Reply()
        if not self.mailbox.reply.exists():
            fault, error = self._death(status, timeout)
        elif (reply := self.mailbox.take(self.mailbox.reply, Reply)).error:
            fault = self._fault(reply)
            error = Words.shorten(Privacy.message(reply.error), 800)
        else:
            return Outcome(reply, compile_failure=log.ane_failure)
        compile_failure = log.ane_failure or WorkerLog.find_ane_failure(error)
        if log.last_words:
            error += f" Its last words: {log.last_words}"
        if re.search(self.NO_SPACE, error) or shutil.disk_usage(self.mailbox.folder).free < CHUNK:
            return Outcome(reply, Fault.FULL_DISK, Words.sentence(FULL_DISK))
        return Outcome(reply, fault, error, compile_failure)

    @staticmethod
    def _fault(reply: Reply) -> Fault:
        if reply.no_library:
            return Fault.NO_LIBRARY
        return Fault.NO_INPUTS if reply.no_inputs else Fault.CORE_ML

    def _death(self, status: int | None, timeout: float) -> tuple[Fault, str]:
        if self.mailbox.request.exists():
            how = f"within {timeout:g} s; raise --timeout" if status is None else f"(status {status})"
            return Fault.NO_START, f"The Python process that was to call Core ML did not start {how}."
        if status is None:
            advice = "raise --timeout if the model is large"
            return Fault.TIMEOUT, f"Core ML timed out after {timeout:g} s and was stopped; {advice}."
        if status == -signal.SIGKILL:
            return Fault.CORE_ML, "Core ML was killed (SIGKILL), which often means that memory ran out."
        if status < 0:
            names = {number.value: number.name for number in signal.Signals}
            return Fault.CORE_ML, f"Core ML crashed ({names.get(-status, -status)})."
        return Fault.CORE_ML, f"Core ML's process ended with status {status} and no answer."


# ---- 6. The Mac ------------------------------------------------------------------------------------------------------


@contextmanager
def repeating(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    """Repeat an action in the background for the length of the block."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Mac:
    """The system's commands, found on PATH and run without a shell, and what they say of this machine."""

    @staticmethod
    def run(*command: str, timeout: float = 30, grace: float = 2) -> tuple[int, str]:
        """Give the command's status and output, or -1 and what went wrong."""
        try:
            with child_process(command, subprocess.PIPE, grace=grace) as process:
                output, _ = process.communicate(timeout=timeout)
                return process.returncode, output.decode("utf-8", "replace").strip()
        except subprocess.TimeoutExpired:
            return -1, f"{command[0]} did not end within {timeout:g} s."
        except OSError as error:
            return -1, f"{command[0]}: {Words.os_error(error)}"

    @classmethod
    def probe(cls, *command: str) -> str:
        """The answer, or "": no probe is worth losing the report for."""
        status, output = cls.run(*command)
        return output if status == 0 else ""

    @classmethod
    def machine(cls) -> Machine:
        machine = Machine(f"{platform.system()} {platform.machine()}", python=platform.python_version())
        machine.coremltools = Coremltools.version()
        if version := re.search(r"^\d+(\.\d+)*$", cls.probe("sw_vers", "-productVersion"), re.MULTILINE):
            machine.macos = version[0]
            machine.build = cls.probe("sw_vers", "-buildVersion") or None
            cls._note_hardware(machine)
        return machine

    @classmethod
    def _note_hardware(cls, machine: Machine) -> None:
        sysctl = functools.partial(cls.probe, "sysctl", "-n")  # A key at a time, since any may be missing.
        chip = sysctl("machdep.cpu.brand_string")
        machine.chip = chip or None
        with suppress(ValueError):
            machine.memory_bytes = int(sysctl("hw.memsize"))
        machine.virtual = sysctl("kern.hv_vmm_present") == "1" or "(Virtual)" in chip
        machine.rosetta = sysctl("sysctl.proc_translated") == "1"
        if "Intel" in chip and not machine.rosetta:
            machine.has_ane = False

    @classmethod
    def note_conditions(cls, machine: Machine) -> None:
        """Record what can skew a measurement."""
        machine.on_battery |= "'Battery Power'" in cls.probe("pmset", "-g", "batt")
        machine.low_power |= bool(re.search(r"^\s*(low)?powermode\s+1\b", cls.probe("pmset", "-g"), re.MULTILINE))
        # Only Intel Macs print this.
        if limit := re.search(r"CPU_Speed_Limit\s*=\s*(\d+)", cls.probe("pmset", "-g", "therm")):
            machine.throttled |= int(limit[1]) < 100


class PowerMeter:
    """powermetrics, under sudo."""

    SAMPLING = ("-i", "500", "-n", "6", "-b", "1")  # Six half-second samples. With a count, it ends by itself.

    @staticmethod
    @contextmanager
    def authorised() -> Iterator[None]:
        """Ask for the password once, on a terminal only, and keep it from expiring during the long work."""
        status, _ = Mac.run("sudo", "-n", "-v")
        if status and sys.stdin and sys.stdin.isatty():
            print("--power runs powermetrics, and nothing else, under sudo.", file=sys.stderr)
            Mac.run("sudo", "-v", timeout=300)
        with repeating(60, lambda: Mac.run("sudo", "-n", "-v")):
            yield

    @classmethod
    def sample(cls) -> dict[str, float]:
        for samplers in ("cpu_power,gpu_power,ane_power", "cpu_power,gpu_power"):  # The ANE's line is cpu_power's.
            status, output = Mac.run("sudo", "-n", "powermetrics", "--samplers", samplers, *cls.SAMPLING)
            if "unrecognized sampler" not in output:
                break
        readings = cls._parse(output)
        if readings or status == 0:
            return readings
        if "sudo" in output:  # Its own words may name the user and the host.
            raise ComputePlanError(
                "sudo did not let powermetrics run. Run this on a terminal, as an administrator, to give your password."
            )
        raise ComputePlanError(f"powermetrics failed: {Words.tail(Privacy.message(output), 200).rstrip('.')}.")

    @staticmethod
    def _parse(text: str) -> dict[str, float]:
        """The median milliwatts of each device. A line that is cut off has no unit, and is lost."""
        readings = defaultdict(list)
        for sample in text.split("*** Sampled system activity")[1:]:
            totals: dict[str, float] = {}
            engines: dict[str, float] = defaultdict(float)
            for device, engine, mw in re.findall(r"^(ANE|GPU|CPU)( \d+)? Power: (\d+(?:\.\d+)?) mW", sample, re.M):
                if engine:
                    engines[device] += float(mw)
                else:
                    totals.setdefault(device, float(mw))  # The GPU has two lines.
            for device, total in (engines | totals).items():
                readings[device].append(total)
        return {device: median(values) for device, values in readings.items()}


class Xcode:
    """The tools that come only with full Xcode."""

    TIME_LIMIT_STATUS = 54  # xctrace ended the program at the time limit. The trace is good.
    NEEDED = (
        "--trace needs full Xcode, not only its command line tools. Install it, then select it with"
        " `sudo xcode-select -s /Applications/Xcode.app`, or set DEVELOPER_DIR."
    )

    @staticmethod
    def is_installed() -> bool:
        folder = Mac.probe("xcode-select", "-p")  # Asked first: on a bare Mac, xcrun opens an install dialog.
        return bool(folder) and "CommandLineTools" not in folder

    @classmethod
    def trace_template(cls) -> list[str]:
        """The xctrace arguments that record Core ML. Not every Xcode has the Core ML template."""
        require(cls.is_installed(), cls.NEEDED)
        status, templates = Mac.run("xcrun", "xctrace", "list", "templates", timeout=120)
        require(status == 0, f"xctrace did not run ({Words.tail(Privacy.message(templates), 200)}). {cls.NEEDED}")
        if "Core ML" in map(str.strip, templates.splitlines()):
            return ["--template", "Core ML"]
        listed = [line.strip() for line in Mac.probe("xcrun", "xctrace", "list", "instruments").splitlines()]
        instruments = []
        for name in ("Core ML", "Neural Engine"):
            if name in listed:
                instruments += ["--instrument", name]
        require(instruments, "This Xcode has no Core ML template or instrument for --trace. Select a newer one.")
        return ["--template", "Time Profiler", *instruments]

    @classmethod
    def record(cls, template: list[str], path: str, command: list[str], env: dict[str, str], seconds: float) -> None:
        arguments = [*template, "--output", os.path.abspath(path), "--time-limit", f"{math.ceil(seconds)}s"]
        for name, value in env.items():
            arguments += ["--env", f"{name}={value}"]
        arguments += ["--no-prompt", "--launch", "--", *command]
        # After the time limit, or a Ctrl-C, xctrace needs a while to save the trace. A second Ctrl-C does not wait.
        status, output = Mac.run("xcrun", "xctrace", "record", *arguments, timeout=seconds + 300, grace=60)
        if status not in (0, cls.TIME_LIMIT_STATUS) or not os.path.exists(path):
            words = Words.tail(Privacy.message(output, [os.path.abspath(path), command[0]]), 400)
            raise ComputePlanError(f"xctrace failed (status {status}), so any trace it left may be empty: {words}")

    @staticmethod
    def generate_swift(source: str, folder: Path, timeout: float) -> Path | None:
        Mac.run("xcrun", "coremlcompiler", "generate", source, str(folder), "--language", "Swift", timeout=timeout)
        return next(folder.glob("*.swift"), None)


# ---- 7. Collecting ---------------------------------------------------------------------------------------------------


@dataclass
class Options:
    """The flags. docs/reference.md describes each."""

    models: list[str] = field(default_factory=list)
    compute_units: str = "cpu_and_ne"
    function: str | None = None
    static: bool = False
    extract: str | None = None
    timeout: float = 900
    benchmark: bool = False
    warmup: int | None = None
    iterations: int = 10
    shape: list[tuple[str, list[int]]] = field(default_factory=list)
    inputs: str | None = None
    power: bool = False
    trace: str | None = None
    trace_command: list[str] = field(default_factory=list)
    plan: str | None = None
    baseline: str | None = None
    min_ane: float | None = None
    min_ane_compute: float | None = None
    no_regression: bool = False
    show_non_ane: bool = False
    show_ops: bool = False
    format: str = "text"
    save: str | None = None
    given: frozenset[str] = frozenset()  # The fields that the user set, even to their default.

    @property
    def paths(self) -> list[str]:
        others = [self.plan, self.baseline, self.extract, self.inputs, self.trace, self.save, *self.trace_command[:1]]
        return self.models + list(filter(None, others))

    def for_baseline(self, path: str) -> Options:
        """An earlier model is planned and timed as the new one is, and nothing else is done with it."""
        options = Options(
            [path], self.compute_units, self.function, self.static or bool(self.plan), timeout=self.timeout
        )
        if self.benchmark and Format.of(Path(path)) is not SAVED_REPORT:
            return replace(
                options,
                benchmark=True,
                warmup=self.warmup,
                iterations=self.iterations,
                shape=self.shape,
                inputs=self.inputs,
            )
        return options

    @property
    def measurements(self) -> list[str]:
        flags = {"--benchmark": self.benchmark, "--power": self.power, "--trace": self.trace}
        return [flag for flag, is_given in flags.items() if is_given]


class Problems:
    """What was asked for and could not be done. Each problem is told on stderr, and makes the exit status 1."""

    def __init__(self, report: Report, typed_paths: list[str]) -> None:
        self.report = report
        self.typed_paths = typed_paths
        self.texts: list[str] = []

    def add(self, text: str, subject: object = None) -> None:
        """The subject is the record that shows the problem in the report. Without one, it goes under `errors`."""
        if text in self.texts:
            return
        self.texts.append(text)
        if subject is None:
            self.report.errors.append(Privacy.own_message(text, self.typed_paths))

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Let a piece of work fail without costing the rest."""
        try:
            yield
        except ComputePlanError as error:
            self.add(str(error))
        except OSError as error:
            self.add(f"Could not {what}: {Words.os_error(error)}")


class Progress:
    """On a terminal, one line that says what is running and for how long."""

    def __init__(self, what: str, number: int = 1, count: int = 1) -> None:
        self.what = Words.printable(what)
        self.place = f"{number} of {count}"
        self.start = time.monotonic()
        self.cleanup = ExitStack()

    def __enter__(self) -> None:
        if sys.stderr and sys.stderr.isatty():
            self._tick()
            self.cleanup.callback(self._show, "")
            self.cleanup.enter_context(repeating(1, self._tick))

    def __exit__(self, *_: object) -> None:
        self.cleanup.close()

    def _tick(self) -> None:
        line = f"[{self.place}, {time.monotonic() - self.start:.0f} s] {self.what}"
        self._show(line[: shutil.get_terminal_size().columns - 1])

    @staticmethod
    def _show(line: str) -> None:
        with suppress(OSError):
            print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)


class UniqueNames:
    """Numbers a name that is taken. Case does not tell names apart, as on a Mac's disk."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.taken = Counter[str]()

    def take(self, name: str) -> str:
        unique = name
        while self.taken[unique.lower()]:
            self.taken[name.lower()] += 1
            unique = self.pattern.format(name, self.taken[name.lower()])
        self.taken[unique.lower()] += 1
        return unique


@dataclass(eq=False)
class Job:
    """One Core ML model that Core ML can be given, and the graphs of the report that are its functions."""

    package: Package
    name: str  # Safe as a file name.
    in_pte: bool = False
    in_zip: bool = False
    functions: dict[Graph, Function] = field(default_factory=dict)
    copy: Path | None = None  # Ours, once Core ML needs one.
    private_home: bool = False  # A plan taken with one used the ANE, so predictions may have one too.
    place: tuple[int, int] = (1, 1)  # Its number, and how many jobs there are.

    @property
    def model(self) -> ModelResult:
        return next(iter(self.functions)).model

    @property
    def embedded(self) -> bool:
        """Then --extract has something to unpack."""
        return self.in_pte or self.in_zip

    def explain(self, error: str) -> str:
        """A defect of the file may be the cause of Core ML's error."""
        return Words.join(" ", self.package.defect, error)


class Workspace:
    """Where the tool writes: its temp folder, and the folder of --extract."""

    def __init__(self, cleanup: ExitStack, problems: Problems) -> None:
        self.cleanup = cleanup
        self.problems = problems
        self.extract_folder: Path | None = None

    @functools.cached_property
    def temp(self) -> Path:
        folder = tempfile.TemporaryDirectory(prefix=PROGRAM + "-", ignore_cleanup_errors=True)
        return Path(self.cleanup.enter_context(folder)).absolute()

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.temp))

    def copy_for_core_ml(self, job: Job) -> Compilation:
        """Core ML goes by suffix and trips over symlinks, and coremltools rewrites manifests."""
        if job.package.aborts_core_ml:
            raise ComputePlanError(job.package.defect)
        if job.copy is None:
            copy = self.new_folder() / (job.name + job.package.suffix)
            job.package.files.copy_to(copy)
            job.copy = copy
            if job.in_zip:  # What was unzipped is ours too, and is done with.
                job.package.files.empty()
        return Compilation(str(job.copy), str(job.copy.with_suffix(".mlmodelc")))

    def release_source(self, job: Job) -> None:
        """Keep only the compiled model, if there is one."""
        if job.copy and job.package.suffix == ".mlpackage" and job.copy.with_suffix(".mlmodelc").exists():
            shutil.rmtree(job.copy)

    def release(self, job: Job) -> None:
        if job.copy:
            shutil.rmtree(job.copy.parent, ignore_errors=True)
            job.copy = None

    def extract(self, jobs: list[Job], path: str) -> None:
        """Unpack the embedded models. Later steps add to the folder, under names that are checked here too."""
        require(jobs, "There is nothing to extract: no input holds a Core ML model.")
        folder = Path(path)
        require(folder.is_dir() or not os.path.lexists(folder), f"--extract needs a folder, and {path} is not one.")
        folder.mkdir(parents=True, exist_ok=True)
        for existing, job in itertools.product(os.listdir(folder), jobs):
            if self._would_write(job, existing):
                raise ComputePlanError(
                    f"{path} already holds {existing}, and --extract never overwrites. Use another folder."
                )
        self.extract_folder = folder
        for job in jobs:
            if job.embedded:
                with Progress(f"Extracting {job.name}", *job.place):
                    self.keep(job.package.files, job.name + job.package.suffix, job.functions)

    @staticmethod
    def _would_write(job: Job, name: str) -> bool:
        suffixes = r"mlmodelc|analytics\.mil|swift"
        if job.embedded:
            suffixes += "|mlpackage|mlmodel"
        return bool(re.fullmatch(rf"{re.escape(job.name)}(\.[\w-]+)?\.({suffixes})", name, re.IGNORECASE))

    def keep(self, content: Files | Path, name: str, graphs: Iterable[Graph]) -> None:
        """Put a file or a folder where --extract wants it, if it does."""
        if self.extract_folder is None:
            return
        with self.problems.attempt(f"write {name}"):
            files = Files.of(content) if isinstance(content, Path) else content
            files.copy_to(self.extract_folder / name)
            for graph in graphs:
                graph.extracted.append(name)


# -- Read


class ModelBuilder:
    """Turns what a reader gives into a model of the report, and the jobs that it offers."""

    def __init__(self, model: ModelResult, is_zipped: bool) -> None:
        self.model = model
        self.is_zipped = is_zipped
        self.jobs: dict[Package, Job] = {}
        self.op_count = 0

    def add_package(self, package: Package) -> None:
        job = Job(package, FileName.safe(Path(self.model.name).stem), in_zip=self.is_zipped)
        for function in package.functions:
            if not (function.stage and self.model.methods):  # A pipeline's stages are one method.
                self.model.add_method(function.name, is_named=bool(package.default))
            graph = self._add_graph(self.model.methods[-1], job, function)
        self.model.size_bytes = graph.facts.size_bytes
        if self.model.graphs[0].is_planned:
            self.model.machine = Machine()  # Not this one, and the file does not say which.
        if package.suffix:
            self.jobs[package] = job

    def add_pte(self, pte: Pte) -> None:
        for name, calls in pte.methods.items():
            method = self.model.add_method(name, is_named=True, is_pte=True)
            steps: dict[Partition, Step] = {}  # A method may call a partition more than once.
            for call in calls:
                if isinstance(call, Step):
                    method.steps.append(call)
                    continue
                if call not in steps:
                    steps[call] = self._add_partition(method, call, f"partition {len(steps) + 1}")
                method.steps.append(steps[call])

    def add_xcode_report(self, report: XcodeReport) -> None:
        model = self.model
        model.name = f"{report.model_name}.mlperf"
        model.format = XcodeReader.FORMAT
        model.size_bytes = report.size_bytes
        model.machine = report.machine
        ane_allowed = report.machine.allows_ane(report.units)
        for function in report.functions:
            method = model.add_method(function.name, is_named=len(report.functions) > 1)
            ops = Placement.planned(function.ops, [], [], ane_allowed)
            method.graphs.append(Graph(method, function.name, ops, Plan("recorded", report.units)))
        if report.timing:
            model.methods[0].measurements.append(Measurement(model.graphs[:1], [report.timing]))

    def _add_partition(self, method: MethodResult, partition: Partition, part: str) -> Step:
        name = FileName.safe(f"{Path(self.model.name).stem[:30]}_{method.name[:30]}_{part}")
        job = self.jobs.setdefault(partition.package, Job(partition.package, name, in_pte=True))
        graphs = [self._add_graph(method, job, function, part) for function in partition.functions]
        require(graphs, DAMAGED)
        for graph in graphs:
            graph.facts.app_compute_units = partition.compile_specs.get("compute_units", "all").lower()
            graph.facts.compile_specs = partition.compile_specs
        return Step("coreml", Partition.BACKEND, graphs[0])

    def _add_graph(self, method: MethodResult, job: Job, function: Function, part: str = "") -> Graph:
        self.op_count += len(function.nodes)
        MAX_OPS.check(self.op_count)
        if function.stage:
            part = Words.join(", ", part, f"stage {function.stage}")
        check = StaticCheck(function)
        graph = Graph(method, function.name, [], part=part or None, facts=self._facts(job.package, check))
        if function.is_recorded:
            graph.plan = Plan("recorded")
            graph.ops = Placement.recorded(check)
        else:
            graph.ops = check.ops()
            Forecast.make(graph, function)
        check.explain(graph.ops)
        method.graphs.append(graph)
        job.functions[graph] = function
        return graph

    @staticmethod
    def _facts(package: Package, check: StaticCheck) -> FileFacts:
        function = check.function
        return FileFacts(
            kind=function.kind,
            opset=function.opset,
            size_bytes=package.files.size if package.suffix else None,
            converter=package.converter,
            inputs=function.inputs,
            switch_ms=function.switch_ms,
            unreadable=bool(function.unreadable),
            defect=package.defect or function.unreadable,
            outputs=check.outputs(),
            weights=check.weights(),
            export_route=package.export_route,
            multifunction=bool(package.default) and len(package.functions) > 1,
            patterns=check.patterns(),
        )


class Input(NamedTuple):
    """One file, read."""

    report: Report
    jobs: list[Job]
    origin: str  # What tells its model from one of the same name: a saved report's name, or its folder's.
    is_saved: bool = False


class InputPath(NamedTuple):
    """A path to read, and how it was reached."""

    path: Path
    name: str  # For its model.
    shown: str  # For an error: as the user typed it, or by the way there from what the user typed.
    folder: str  # What tells its model from one of the same name.
    zips: int = 0  # How many zips it lies in.

    @classmethod
    def given(cls, typed: str) -> InputPath:
        path = Path(typed)
        name = Privacy.path(typed)
        folder = Privacy.path(path.parent) if path.parent.name else ""
        return cls(path, name, name if os.path.exists(path) else typed, folder)

    def inner(self, path: Path) -> InputPath:
        way = Privacy.without_device_name(FileName.to_text(path.relative_to(self.path).as_posix()))
        folder = posixpath.basename(posixpath.dirname(way))
        return InputPath(path, posixpath.basename(way), f"{self.shown}/{way}", folder, self.zips)


class Loader:
    """Reads each MODEL: a model, a saved report, or each one in a folder or a zip."""

    def __init__(self, machine: Machine, workspace: Workspace, problems: Problems) -> None:
        self.machine = machine
        self.workspace = workspace
        self.problems = problems
        self.inputs: list[Input] = []
        self.aliases: dict[str, str] = {}  # What to call a path whose own name may be private.

    def load(self, paths: list[str]) -> None:
        for number, typed in enumerate(paths, 1):
            place = InputPath.given(typed)
            input_count = len(self.inputs)
            problem_count = len(self.problems.texts)
            with Progress(f"Reading {place.name}", number, len(paths)):
                self._load(place)
            models = [model for part in self.inputs[input_count:] for model in part.report.models]
            if any(model.format == XcodeReader.FORMAT for model in models):  # Also under another suffix.
                self.aliases[typed] = Privacy.XCODE_REPORT
            if len(self.inputs) == input_count and len(self.problems.texts) == problem_count:
                suffixes = ", ".join(MODEL_SUFFIXES)
                self.problems.add(f"{place.shown} holds no model. Give a {suffixes}, or a folder with some.")

    def _load(self, place: InputPath) -> None:
        inner_places = []
        with self.problems.attempt(f"read {place.shown}"), reading(place.shown):
            found = Format.of(place.path)
            if found is ZIP:
                place = self._unzip(place)
                found = Format.of(place.path)
            if found.read:
                model = ModelResult(place.name, found.name, place.path.stat().st_size, self.machine)
                self._add(found.read(place.path), ModelBuilder(model, is_zipped=place.zips > 0), place.folder)
            else:
                inner_places = list(map(place.inner, FolderSearch(place.path).find()))
        for inner in inner_places:
            self._load(inner)

    def _unzip(self, place: InputPath) -> InputPath:
        MAX_ZIPS.check(place.zips + 1)
        folder = self.workspace.new_folder()
        with Zip(place.path) as archive:
            archive.unpack(folder)
        return place._replace(path=folder, name=re.sub(r"(?i)\.zip$", "", place.name), zips=place.zips + 1)

    def _add(self, content: Content, builder: ModelBuilder, folder: str) -> None:
        if isinstance(content, Report):
            self.inputs.append(Input(content, [], builder.model.name, is_saved=True))
            return
        if isinstance(content, Pte):
            builder.add_pte(content)
        elif isinstance(content, XcodeReport):
            builder.add_xcode_report(content)
            folder = content.machine.device or ""
        else:
            builder.add_package(content)
        self.inputs.append(Input(Report(models=[builder.model]), list(builder.jobs.values()), folder))

    def merge_into(self, report: Report) -> list[Job]:
        """Join the inputs into one report, in which no two models share a name, nor two jobs."""
        self._name_models()
        if len(self.inputs) == 1 and self.inputs[0].is_saved:
            saved = self.inputs[0].report
            report.version = saved.version
            report.command = saved.command
            report.machine = saved.machine
            report.baseline = saved.baseline
        jobs = []
        for part in self.inputs:
            report.models += part.report.models
            report.errors += part.report.errors
            report.trace = report.trace or part.report.trace
            jobs += part.jobs
        names = UniqueNames("{}_{}")
        for number, job in enumerate(jobs, 1):
            job.name = names.take(job.name)
            job.place = (number, len(jobs))
        return jobs

    @property
    def fresh_models(self) -> list[ModelResult]:
        return [part.report.models[0] for part in self.inputs if not part.is_saved]

    def _name_models(self) -> None:
        """Where a saved model and a fresh one share a name, the fresh one keeps it."""
        everywhere = Counter(model.name for part in self.inputs for model in part.report.models)
        fresh = Counter(model.name for model in self.fresh_models)
        names = UniqueNames("{} ({})")
        for part in self.inputs:
            namesakes = everywhere if part.is_saved else fresh
            for model in part.report.models:
                if part.origin and namesakes[model.name] > 1:
                    model.name += f" ({part.origin})"
                model.name = names.take(model.name)


# -- Plan


class CoreML:
    """Gives work to workers, and remembers what can't be asked of this Mac."""

    # A planning worker is replaced once it has seen this much, since Core ML may keep the memory, and keeps a cache.
    BYTES_PER_WORKER = 100_000_000

    def __init__(self, machine: Machine, workspace: Workspace, timeout: float) -> None:
        self.machine = machine
        self.workspace = workspace
        self.timeout = timeout
        self.unreachable: str | None = None  # Why no worker can reach Core ML.
        if not os.path.isfile(globals().get("__file__", "")):
            self.unreachable = "A plan runs this script again, so save it to a file first, and run that file."
        self.planners: dict[bool, WorkerProcess] = {}  # By whether it has a private home.
        self.planned_bytes = 0
        self.hung: list[Job] = []  # Those that timed out with the ANE.

    @property
    def prediction_home(self) -> Path:
        """The predictions of a model share Core ML's cache there."""
        return self.workspace.temp / "home"

    def require_reachable(self) -> None:
        if self.unreachable:
            raise ComputePlanError(self.unreachable)

    def require_safe(self, units: str) -> None:
        if self.machine.virtual and units != "cpu_only":
            raise ComputePlanError(
                "This Mac is a virtual machine, where Core ML can hang unless it is kept to the CPU."
                " Use a real Mac, or `--compute_units cpu_only`; for a gate, add `--static`."
            )

    def require_no_timeout(self, job: Job, units: str, is_plan: bool) -> None:
        """One hang costs a .pte only that partition's plan, and a second ends them all. Any ends the ANE's timings."""
        hung = [other for other in self.hung if other.model is job.model]
        is_spared = is_plan and len(hung) == 1 and job not in hung
        if hung and not is_spared and units not in UNITS_WITHOUT_ANE:
            raise ComputePlanError("Not tried, since this model has timed out with the ANE already.")

    def plan(self, job: Job, task: PlanTask, private_home: bool) -> tuple[Outcome, list[Path]]:
        """Give the outcome, and the analytics.mil files that Core ML wrote meanwhile."""
        worker = self._planner(private_home)
        outcome = self._judged(worker.ask(Request(plan=task), self.timeout), job, task.units)
        files = []
        for path in sorted(worker.mailbox.folder.rglob("analytics.mil")):  # Moved, or they would be found again.
            files.append(path.rename(self.workspace.new_folder() / path.name))
        self.planned_bytes += job.package.files.size
        if outcome.fault or outcome.compile_failure or self.planned_bytes > self.BYTES_PER_WORKER:
            self.stop_planners()
        return outcome, files

    def _planner(self, private_home: bool) -> WorkerProcess:
        self.require_reachable()
        if any(worker.has_ended for worker in self.planners.values()):
            self.stop_planners()
        if private_home not in self.planners:
            folder = self.workspace.new_folder()
            self.planners[private_home] = WorkerProcess(folder, folder / "home" if private_home else None)
        return self.planners[private_home]

    def stop_planners(self) -> None:
        for worker in self.planners.values():
            worker.close()
        self.planners.clear()
        self.planned_bytes = 0

    def predictor(self, private_home: bool) -> closing[WorkerProcess]:
        self.require_reachable()
        return closing(WorkerProcess(self.workspace.new_folder(), self.prediction_home if private_home else None))

    def predict(self, job: Job, task: PredictTask, meanwhile: Callable[[], None] | None) -> Outcome:
        """`meanwhile` is called while a sustained task goes on predicting."""
        with self.predictor(job.private_home) as worker:
            outcome = worker.ask(Request(predict=task), self.timeout)
            if meanwhile and not outcome.fault:
                meanwhile()
                if worker.has_ended:
                    outcome = worker.outcome(self.timeout)
        if outcome.fault:  # A cache entry that is half written aborts every later load.
            self.drop_cache()
        return self._judged(outcome, job, task.units)

    def drop_cache(self) -> None:
        shutil.rmtree(self.prediction_home, ignore_errors=True)

    def _judged(self, outcome: Outcome, job: Job, units: str) -> Outcome:
        """Learn from a fault what not to ask again."""
        if outcome.fault is Fault.NO_LIBRARY:
            self.unreachable = (
                f"coremltools can't reach Core ML: it is too old, or lacks its native library ({outcome.error})."
                f" Run this script with `uv run`, or run `{self._pip_command()}`."
            )
            self.require_reachable()
        if outcome.fault is Fault.TIMEOUT and units not in UNITS_WITHOUT_ANE:
            self.hung.append(job)
            warning = "ANECompilerService may still be at work on it, and can fill the disk; see Activity Monitor."
            return outcome._replace(error=f"{outcome.error} {warning}")
        return outcome

    def _pip_command(self) -> str:
        if Words.version(self.machine.python) >= (3, 14):  # There, only a pre-release has the native library.
            return "pip install --pre -U coremltools"
        return "pip install -U --only-binary coremltools coremltools"


class Recording(NamedTuple):
    """A function of an analytics.mil that Core ML wrote while it planned."""

    path: Path | None
    function: Function

    @classmethod
    def matching(cls, function: Function, recordings: list[Recording]) -> Recording:
        """The one that shares most tensors with a function: a pipeline leaves a file for each stage."""
        tensors = {tensor for node in function.nodes for tensor in node.outputs}

        def shared(recording: Recording) -> int:
            return sum(tensor in tensors for node in recording.function.nodes for tensor in node.outputs)

        nothing = cls(None, Function())
        best = max(recordings, key=lambda one: (shared(one), one.function.name == function.name), default=nothing)
        if function.stage and not shared(best):
            return nothing
        return best


class PlanRequest(NamedTuple):
    """One plan to take: of a whole model, or of one of its functions `alone`."""

    job: Job
    alone: str | None
    graphs: list[Graph]

    @classmethod
    def of(cls, job: Job) -> list[PlanRequest]:
        groups = defaultdict(list)
        for graph, function in job.functions.items():
            if function.kind in KINDS_WITH_OPS:
                is_covered = job.package.is_default(function) or job.package.suffix != ".mlpackage"
                groups[None if is_covered else function.name].append(graph)
        requests = [cls(job, alone, graphs) for alone, graphs in groups.items()]
        # The whole model comes last, as its compiled copy may be kept, and would lie beside each function's.
        return sorted(requests, key=lambda request: request.alone is None)

    @property
    def name(self) -> str:
        return Words.join(".", self.job.name, self.alone and FileName.safe(self.alone))


class Planner:
    """Takes Core ML's plans, and gives them to the graphs."""

    def __init__(self, core_ml: CoreML, problems: Problems, units: str) -> None:
        self.core_ml = core_ml
        self.machine = core_ml.machine
        self.workspace = core_ml.workspace
        self.problems = problems
        self.units = units

    @property
    def ane_allowed(self) -> bool:
        return self.machine.allows_ane(self.units)

    def plan(self, job: Job) -> None:
        """Raises what is no fault of this model, but of the Mac."""
        for request in PlanRequest.of(job):
            self._require_able()
            with Progress(f"Planning {request.graphs[0].label}", *job.place):
                self._try(request)

    def _require_able(self) -> None:
        macos = self.machine.macos
        if Words.version(macos) < (14, 4):  # There, coremltools 8 would wait for ever.
            raise ComputePlanError(f"Core ML's plan needs macOS 14.4 or later, and this is {macos}. Update macOS.")
        self.core_ml.require_safe(self.units)
        self.core_ml.require_reachable()

    def _try(self, request: PlanRequest) -> None:
        try:
            self._plan(request)
        except OSError as error:
            self._fail(request, PlanFailure(f"Could not hand it to Core ML: {Words.os_error(error)}"))
        except ComputePlanError as error:
            self.core_ml.require_reachable()
            self._fail(request, PlanFailure(str(error)))

    def _fail(self, request: PlanRequest, failure: PlanFailure) -> None:
        for graph in request.graphs:
            graph.plan = failure
            self.problems.add(f"No plan for {graph.label}: {failure.reason}", graph)

    def _plan(self, request: PlanRequest) -> None:
        job = request.job
        self.core_ml.require_no_timeout(job, self.units, is_plan=True)
        model = self.workspace.copy_for_core_ml(job)
        if request.alone:
            compiled = self.workspace.new_folder() / f"{request.name}.mlmodelc"
            model = Compilation(model.source, str(compiled), request.alone)
        outcome, recordings = self._take(job, PlanTask(model, self.units))
        if not job.package.is_compiled and os.path.exists(model.compiled):
            self.workspace.keep(Path(model.compiled), f"{request.name}.mlmodelc", request.graphs)
        if request.alone:
            shutil.rmtree(model.compiled, ignore_errors=True)
        for graph in request.graphs:
            graph.compile_failure = outcome.compile_failure
        if outcome.fault:
            self._fail(request, PlanFailure(job.explain(outcome.error), self.units if outcome.blames_core_ml else None))
        else:
            self._give(request, outcome.reply.plan, recordings)

    def _take(self, job: Job, task: PlanTask) -> tuple[Outcome, list[Recording]]:
        """Plan with a private home, which yields analytics.mil. Where that answer is in doubt, ask again without."""
        first, files = self.core_ml.plan(job, task, private_home=True)
        recordings = self._recordings(files)
        if first.reply.plan.has_ane:  # A "no" may be the private home's doing.
            self._learn(first.reply.plan)
        if first.fault in (Fault.TIMEOUT, Fault.FULL_DISK) or self._is_credible(first.reply.plan):
            job.private_home |= any(op.device == "ANE" for op in first.reply.plan.ops)
            return first, recordings
        second, _ = self.core_ml.plan(job, task, private_home=False)
        self._learn(second.reply.plan)
        if second.fault and not first.fault:
            if second.fault is Fault.TIMEOUT:
                self.problems.add(f"The plan of {job.model.name} could not be confirmed: {second.error}")
            return first, recordings
        if self._placements(first.reply.plan) != self._placements(second.reply.plan):
            return second, []
        return second._replace(compile_failure=second.compile_failure or first.compile_failure), recordings

    def _learn(self, answer: PlanAnswer) -> None:
        if self.machine.has_ane is None:
            self.machine.has_ane = answer.has_ane

    def _is_credible(self, answer: PlanAnswer) -> bool:
        """An empty plan, or one that rules the ANE out for every op, may be the private home's doing."""
        placed = [op for op in answer.ops if op.device]
        if self.ane_allowed:
            return any(op.ane_supported for op in placed)
        return bool(placed)

    @staticmethod
    def _placements(answer: PlanAnswer) -> Counter[object]:
        return Counter((op.operator, op.output, op.device, op.ane_supported) for op in answer.ops)

    @staticmethod
    def _recordings(files: list[Path]) -> list[Recording]:
        recordings = []
        for path in files:
            with suppress(ComputePlanError), reading(path.name):  # Only the reasons are lost.
                recordings += [Recording(path, function) for function in MilReader(Span.of_file(path)).read()]
        return recordings

    def _give(self, request: PlanRequest, answer: PlanAnswer, recordings: list[Recording]) -> None:
        kept = set()
        for graph in request.graphs:
            function = request.job.functions[graph]
            planned = self._planned_function(request, function, answer)
            if not (planned.is_placed or request.alone or request.job.package.is_default(function)):
                reason = "coremltools plans only the default function of a compiled model; give the .mlpackage."
                graph.plan = PlanFailure(reason)
                continue
            recording = Recording.matching(function, recordings)
            recorded = Placement.recorded(StaticCheck(recording.function))
            graph.ops = Placement.planned(planned.ops, graph.ops, recorded, self.ane_allowed)
            graph.plan = Plan("plan", self.units)
            Placement.settle(graph, function)
            graph.facts.switch_ms = recording.function.switch_ms
            stage = function.stage and f"stage{FileName.safe(function.stage)}"
            name = Words.join(".", request.name, stage, "analytics.mil")
            if recording.path and name not in kept:
                kept.add(name)
                self.workspace.keep(recording.path, name, [graph])

    @staticmethod
    def _planned_function(request: PlanRequest, function: Function, answer: PlanAnswer) -> PlannedFunction:
        offered = [planned for planned in answer.functions if planned.stage == function.stage]
        has_our_name = not (request.alone or function.unreadable)
        if has_our_name:
            offered = [planned for planned in offered if planned.name == function.name]
        return max(offered, key=lambda planned: planned.is_placed, default=PlannedFunction("", "", []))


class PlanJoiner:
    """For --plan: gives a plan that was recorded elsewhere to the graph that it is of."""

    LEAST_LIKENESS = 0.9  # No document promises that a plan has just the file's ops.

    def __init__(self, jobs: list[Job]) -> None:
        require(jobs, "--plan needs the model itself as MODEL, for its shapes and names.")
        self.jobs = {graph: job for job in jobs for graph in job.functions}

    def join(self, plans: list[Graph]) -> None:
        matches = [(plan, graph) for plan in plans if (graph := self._match(plan))]
        require(matches, "The plan given by --plan is of another model, or another export: its ops are not this one's.")
        for plan, graph in matches:
            self._give(plan, graph)

    def _match(self, plan: Graph) -> Graph | None:
        ranks = {graph: self._rank(plan, graph) for graph in self.jobs}
        top = max(ranks.values())
        best = [graph for graph, rank in ranks.items() if rank == top]
        likeness, *_ = top
        if likeness < self.LEAST_LIKENESS:
            return None
        if len(best) > 1:
            labels = Words.first_few([graph.label for graph in best], separator="; ")
            raise ComputePlanError(
                f"The plan fits several graphs ({labels}). Add --function, or record a file as --extract names it."
            )
        return best[0]

    def _rank(self, plan: Graph, graph: Graph) -> tuple[float, bool, bool]:
        """By the share of ops that agree; between twins, by the name of the file and then of the function."""
        ours = {(op.type, op.output): op for op in graph.ops}
        theirs = {(op.type, op.output): op for op in plan.ops if not Node.is_constant(op.type)}
        agreeing = sum(key in ours and self._have_one_shape(op, ours[key]) for key, op in theirs.items())
        is_its_file = plan.model.name.split(".")[0] == self.jobs[graph].name
        return agreeing / max(len(ours), len(theirs), 1), is_its_file, plan.function == graph.function

    @staticmethod
    def _have_one_shape(first: Op, second: Op) -> bool:
        are_known = all(op.shape is not None and None not in op.shape for op in (first, second))
        return first.shape == second.shape or not are_known

    @staticmethod
    def _rows(plan: Graph, graph: Graph) -> list[PlannedOp]:
        """The plan's ops, and with no device those of the file that it lacks, so that they don't drop out of sight."""
        rows = [PlannedOp(op.operator or op.type, op.output, op.device, op.ane_supported, op.cost) for op in plan.ops]
        planned = {(op.type, op.output) for op in plan.ops}
        return rows + [PlannedOp(op.type, op.output) for op in graph.ops if (op.type, op.output) not in planned]

    def _give(self, plan: Graph, graph: Graph) -> None:
        graph.ops = Placement.planned(self._rows(plan, graph), graph.ops, plan.ops, ane_allowed=True)
        graph.plan = Plan("recorded", plan.planned_units)
        graph.facts.switch_ms = plan.facts.switch_ms
        graph.model.machine = plan.model.machine
        graph.method.measurements += [Measurement([graph], measured.timings) for measured in plan.method.measurements]
        Placement.settle(graph, self.jobs[graph].functions[graph])


# -- Time, sample and trace


class Target(NamedTuple):
    """What one prediction runs, a function or a whole pipeline, and where its results go."""

    job: Job
    measurement: Measurement
    feed: Feed


class InputChoice:
    """Applies --shape and --inputs wherever they fit. Each must fit somewhere."""

    def __init__(self, options: Options) -> None:
        self.npz = options.inputs
        self.shapes = dict(options.shape)
        self.arrays = self._load(options.inputs) if options.inputs else {}
        if self.arrays.keys() & self.shapes.keys():
            raise ComputePlanError("--shape and --inputs name the same input. Give it in one of them.")
        self.used: set[str] = set()
        self.offered: list[Feature] = []

    @staticmethod
    def _load(path: str) -> dict[str, Any]:
        import numpy as np

        try:
            with np.load(path) as archive:
                return {name: np.asarray(array) for name, array in archive.items()}
        except OSError as error:
            raise ComputePlanError(f"--inputs {path} could not be read: {Words.os_error(error)}") from error
        except Exception as error:  # numpy passes on whatever zipfile, zlib or its own parser raises.
            raise ComputePlanError(f"--inputs {path} is not an .npz of arrays. Write it with `numpy.savez`.") from error

    def targets(self, jobs: list[Job]) -> list[Target]:
        targets = [target for job in jobs for target in self._targets_of(job)]
        self._require_all_used()
        for target in targets:
            target.measurement.graphs[0].method.measurements.append(target.measurement)
        return targets

    def _targets_of(self, job: Job) -> Iterator[Target]:
        for graph, function in job.functions.items():
            if function.stage:
                yield Target(job, Measurement(list(job.functions)), self._feed(job.package.inputs, function))
                return
            yield Target(job, Measurement([graph]), self._feed(function.inputs, function))

    def _feed(self, inputs: list[Feature], function: Function) -> Feed:
        self.offered += inputs
        chosen = {}
        for feature in inputs:
            shape = self._chosen_shape(feature)
            if shape is not None:
                chosen[feature.name] = shape
        self.used.update(chosen)
        leaders = [(feature, chosen[feature.name]) for feature in inputs if feature.name in chosen]
        shaped = [
            replace(feature, shape=self._follow(feature, chosen.get(feature.name), leaders)) for feature in inputs
        ]
        given = [name for name in chosen if name in self.arrays]
        return Feed(shaped, Edges(Dataflow(function)).table_rows, self.npz and os.path.abspath(self.npz), given)

    def _chosen_shape(self, feature: Feature) -> list[int] | None:
        if feature.name in self.arrays:
            return self._array_shape(feature, self.arrays[feature.name])
        if feature.name in self.shapes and feature.takes(self.shapes[feature.name]):
            return self.shapes[feature.name]
        return None

    @staticmethod
    def _array_shape(feature: Feature, array: Any) -> list[int] | None:
        """The shape that an array gives this input, or None if the input can't take the array."""
        numpy_kinds = "U" if feature.kind == "string" else "biuf"
        if array.dtype.kind not in numpy_kinds:
            return None
        if feature.is_integer and not ((array % 1 == 0) & (abs(array.astype(float)) < 2**31)).all():
            return None
        if feature.kind in ("int64", "double", "string"):
            return [] if array.size == 1 else None
        shape = list(array.shape)
        if feature.is_image and feature.dtype not in GREY_IMAGES:
            if shape[2:] != [3]:
                return None
            shape = shape[:2]
        return shape if feature.takes(shape) else None

    @staticmethod
    def _follow(feature: Feature, shape: list[int] | None, leaders: list[tuple[Feature, list[int]]]) -> list[int]:
        """Enumerated inputs must move together, and twins such as ids and mask do."""
        for leader, lead in leaders:
            if 1 < len(feature.enumerated) == len(leader.enumerated) and lead in leader.enumerated:
                pairs = zip(feature.enumerated, leader.enumerated, strict=True)
                partners = [ours for ours, theirs in pairs if theirs == lead]
                shape = shape or partners[0]
                both = f"{leader.signature} and {feature.signature}"
                require(shape in partners, f"Enumerated shapes go in pairs, by their place in the list: {both}.")
            elif feature.is_range and feature.ranges == leader.ranges:
                shape = shape or lead
        return [size or 1 for size in shape or feature.shape]

    def _require_all_used(self) -> None:
        given = {name: f"--inputs array {name} {a.dtype}{Words.dims(a.shape)}" for name, a in self.arrays.items()}
        given |= {name: f"--shape {name}={Words.dims(shape)[1:-1]}" for name, shape in self.shapes.items()}
        if unused := [text for name, text in given.items() if name not in self.used]:
            takes = "; ".join(dict.fromkeys(feature.signature for feature in self.offered if not feature.is_state))
            raise ComputePlanError(f"{'; '.join(unused)} fits no input. The model takes: {takes or 'none'}.")


class Meter:
    """Runs predictions for --benchmark and --power."""

    WARMUP_RUNS = 3
    WARMUP_SECONDS = 1  # From idle, the ANE needs 0.3 s of work to reach its clock, and is up to 2.8 times slower.

    def __init__(self, core_ml: CoreML, problems: Problems, options: Options) -> None:
        self.core_ml = core_ml
        self.problems = problems
        self.options = options

    def measure(self, target: Target) -> None:
        self.core_ml.stop_planners()  # Nothing else of ours runs during a measurement.
        measurement = target.measurement
        for units in UNITS if self.options.benchmark else ():
            with Progress(f"Timing {units.upper()}: {measurement.label}", *target.job.place):
                measurement.timings.append(self._timing(target, units))
        if self.options.power and self._idle_mw is not None:
            with Progress(f"Sampling power: {measurement.label}", *target.job.place):
                measurement.power = self._power(target, self._idle_mw)
        Mac.note_conditions(self.core_ml.machine)

    def _timing(self, target: Target, units: str) -> Timing:
        try:
            task = self.task([target], units)
            if self.options.warmup is None:
                task.warmup_seconds = self.WARMUP_SECONDS
            answer = self._predict(target, task)
        except ComputePlanError as error:
            timing = Timing(units, error=str(error))
            self.problems.add(f"No {units.upper()} timing for {target.measurement.label}: {error}", timing)
            return timing
        return Timing.of_runs(units, answer.runs_ms, answer.load_ms, answer.clock)

    @functools.cached_property
    def _idle_mw(self) -> dict[str, float] | None:
        with self.problems.attempt("sample power"), Progress("Sampling idle power"):
            return PowerMeter.sample()
        return None

    def _power(self, target: Target, idle_mw: dict[str, float]) -> Power:
        power = Power(self.options.compute_units, idle_mw)
        try:
            task = replace(self.task([target], power.compute_units), sustain=True)
            self._predict(target, task, lambda: power.busy_mw.update(PowerMeter.sample()))
        except ComputePlanError as error:
            power = Power(power.compute_units, idle_mw, error=str(error))
            self.problems.add(f"No power reading for {target.measurement.label}: {error}", power)
        return power

    def _predict(self, target: Target, task: PredictTask, meanwhile: Callable[[], None] | None = None) -> PredictAnswer:
        outcome = self.core_ml.predict(target.job, task, meanwhile)
        graph = target.measurement.graphs[0]
        graph.compile_failure = graph.compile_failure or outcome.compile_failure
        graph.prediction_failed |= outcome.blames_core_ml
        if outcome.fault:
            raise ComputePlanError(target.job.explain(outcome.error))
        return outcome.reply.predict

    def task(self, targets: list[Target], units: str) -> PredictTask:
        self.core_ml.require_safe(units)
        for target in targets:
            self.core_ml.require_no_timeout(target.job, units, is_plan=False)
        warmup = self.WARMUP_RUNS if self.options.warmup is None else self.options.warmup
        return PredictTask(list(map(self._prediction, targets)), units, warmup, self.options.iterations)

    def _prediction(self, target: Target) -> Prediction:
        job, measurement, feed = target
        measurement.inputs = {feature.name: feature.shape for feature in feed.inputs if not feature.is_state}
        graph = measurement.graphs[0]
        is_named = job.package.default and not graph.facts.unreadable
        return Prediction(self.core_ml.workspace.copy_for_core_ml(job), graph.function if is_named else None, feed)


class Tracer:
    """Records an Instruments trace, of our predictions or of the user's command."""

    def __init__(self, meter: Meter, report: Report, path: str) -> None:
        self.meter = meter
        self.options = meter.options
        self.report = report
        self.path = path
        self.template = Xcode.trace_template()

    def trace(self, targets: list[Target]) -> None:
        if self.options.trace_command:
            self._trace_command(*self.options.trace_command)
        elif targets:
            self._trace_predictions(targets)

    def _trace_command(self, program: str, *arguments: str) -> None:
        found = shutil.which(self._app_executable(program) or program)
        if not found:
            raise ComputePlanError(f"--trace can't run {program}: there is no such program.")
        self._record([os.path.abspath(found), *arguments], {})

    @staticmethod
    def _app_executable(bundle: str) -> str | None:
        with suppress(Exception):  # Then it is no app. plistlib passes on whatever its XML parser raises.
            info = plistlib.loads(Path(bundle, "Contents", "Info.plist").read_bytes())
            return os.path.join(bundle, "Contents", "MacOS", info["CFBundleExecutable"])
        return None

    def _trace_predictions(self, targets: list[Target]) -> None:
        request = Request(predict=self.meter.task(targets, self.options.compute_units))
        with self.meter.core_ml.predictor(all(target.job.private_home for target in targets)) as worker:
            with Progress("Loading for the trace"):  # A first run keeps the ANE compile out of the trace.
                outcome = worker.ask(request, self.options.timeout * len(targets))
            if outcome.fault:
                raise ComputePlanError(f"No trace, since the predictions failed: {outcome.error}")
            worker.stop()
            worker.post(request)
            inherited = {name: value for name, value in os.environ.items() if name == "PYTHONPATH"}
            self._record(worker.command, inherited | worker.variables)
            if worker.outcome(0).fault:  # xctrace does not say how its program fared.
                raise ComputePlanError(
                    "The traced predictions did not finish, so the trace may be short. Try a longer --timeout."
                )

    def _record(self, command: list[str], env: dict[str, str]) -> None:
        trace = Trace(Privacy.path(self.path), ", ".join(self.template[1::2]))
        try:
            with Progress("Recording the trace"):
                Xcode.record(self.template, self.path, command, env, self.options.timeout)
        except KeyboardInterrupt:  # The natural way to end the trace of an app.
            if os.path.exists(self.path):
                self.report.trace = trace
            raise
        self.report.trace = trace


class MacWork:
    """The work that takes a Mac. It goes one Core ML model at a time, so that only one's copies are on the disk."""

    def __init__(self, options: Options, core_ml: CoreML) -> None:
        self.options = options
        self.core_ml = core_ml
        self.workspace = core_ml.workspace
        self.problems = self.workspace.problems
        self.planner = Planner(core_ml, self.problems, options.compute_units)
        self.meter = Meter(core_ml, self.problems, options)
        self.writes_swift = bool(self.workspace.extract_folder) and Xcode.is_installed()

    def run(self, report: Report, jobs: list[Job], targets: list[Target]) -> None:
        """What can fail at once, or needs the user, comes before the long work."""
        options = self.options
        tracer = None
        if options.trace:
            with self.problems.attempt("find Xcode"):
                tracer = Tracer(self.meter, report, options.trace)
        with ExitStack() as stack:
            stack.callback(self.core_ml.stop_planners)
            if options.power and targets:
                stack.enter_context(PowerMeter.authorised())
            targets_of = group_by(targets, lambda target: target.job)
            for job in jobs:
                self._work_on(job, targets_of.get(job, []))
                if not tracer or options.trace_command:  # Otherwise one trace is to cover all the models.
                    self.workspace.release(job)
                    self.core_ml.drop_cache()
        if tracer:
            with self.problems.attempt("record the trace"):
                tracer.trace(targets)

    def _work_on(self, job: Job, targets: list[Target]) -> None:
        with self.problems.attempt("plan"):
            self.planner.plan(job)
        if self.writes_swift and not job.package.is_compiled:
            with self.problems.attempt("write the Swift interface"):
                self._write_swift(job)
        self.workspace.release_source(job)
        if (self.options.benchmark or self.options.power) and not self.core_ml.unreachable:
            for target in targets:
                with self.problems.attempt("measure"):
                    self.meter.measure(target)

    def _write_swift(self, job: Job) -> None:
        """It is an extra of --extract, so a failure costs only the file."""
        source = self.workspace.copy_for_core_ml(job).source
        if swift := Xcode.generate_swift(source, self.workspace.new_folder(), self.options.timeout):
            self.workspace.keep(swift, f"{job.name}.swift", job.functions)


class Collector:
    """Fills a report: read, extract, plan, time, sample, trace. An interruption keeps what had finished."""

    def __init__(self, options: Options, cleanup: ExitStack) -> None:
        self.options = options
        self.report = Report()
        self.problems = Problems(self.report, options.paths)
        self.workspace = Workspace(cleanup, self.problems)
        self.jobs: list[Job] = []
        self.aliases: dict[str, str] = {}

    def collect(self) -> None:
        """A wrong option raises before any long work."""
        options = self.options
        machine = self.report.machine = Mac.machine()
        self._read(machine)
        targets = []
        if options.measurements and self.jobs:
            targets = InputChoice(options).targets(self.jobs)
        if options.extract and self.report.models:
            with self.problems.attempt(f"extract to {options.extract}"):
                self.workspace.extract(self.jobs, options.extract)
        if options.plan and self.report.models:
            with self.problems.attempt("use --plan"):
                self._join_plan(options.plan, machine)
        elif machine.macos and not options.static:
            MacWork(options, CoreML(machine, self.workspace, options.timeout)).run(self.report, self.jobs, targets)
        self._note_idle_flags(machine)
        for graph in self.report.graphs:
            if graph.facts.unreadable and not graph.is_planned:
                self.problems.add(f"{graph.label}: {graph.facts.defect}", graph)
        self.jobs.clear()  # They hold each file's own graphs, which take more memory than the report.

    def _read(self, machine: Machine) -> None:
        loader = Loader(machine, self.workspace, self.problems)
        try:
            loader.load(self.options.models)
        finally:  # An interruption keeps the inputs that were read.
            self.jobs = loader.merge_into(self.report)
            self.aliases |= loader.aliases
        for model in loader.fresh_models:
            if model.is_core_ai:
                self.problems.add(f"{model.name} {CORE_AI}", model)
            elif not model.graphs:
                self.problems.add(f"{model.name} has no Core ML partition. Export it with `CoreMLPartitioner`.", model)
        if self.options.function and loader.inputs:
            self._select(self.options.function)

    def _join_plan(self, path: str, machine: Machine) -> None:
        loader = Loader(machine, self.workspace, self.problems)
        loader.load([path])
        self.aliases |= loader.aliases
        recorded = [graph for part in loader.inputs for graph in part.report.graphs if graph.is_planned]
        if loader.inputs:
            require(recorded, "--plan needs Xcode's performance report or an analytics.mil, and this has no plan.")
            PlanJoiner(self.jobs).join(recorded)

    def _select(self, name: str) -> None:
        """Keep only that function or method in each model that has one. Other models stay whole."""
        offered = sorted({method.name for method in self.report.methods})
        require(name in offered, f"No function or method is named {name}. There are: {', '.join(offered)}.")
        for model in self.report.models:
            if chosen := [method for method in model.methods if method.name == name]:
                model.methods = chosen
        kept = set(self.report.graphs)
        for job in self.jobs:
            job.functions = {graph: function for graph, function in job.functions.items() if graph in kept}
        self.jobs = [job for job in self.jobs if job.functions]

    def _note_idle_flags(self, machine: Machine) -> None:
        """Say so where a flag could have no effect."""
        options = self.options
        flags = options.measurements
        if flags and not machine.macos:
            verb = "needs" if len(flags) == 1 else "need"
            self.problems.add(f"{' and '.join(flags)} {verb} macOS, and this is not a Mac.")
        if self.jobs:
            return
        planned_with = {graph.planned_units for graph in self.report.graphs if graph.source == "plan"}
        if "compute_units" in options.given and planned_with and options.compute_units not in planned_with:
            self.problems.add("--compute_units can't change a plan that was taken earlier. Give the model itself.")
        if options.trace_command:
            flags.remove("--trace")
        if flags and machine.macos and self.report.graphs:
            self.problems.add(
                f"There is nothing to run for {' and '.join(flags)}. Give the model itself, not its report."
            )


# ---- 8. Findings -----------------------------------------------------------------------------------------------------

# -- Causes


class Pricer:
    """Prices moving some ops of a plan to the ANE, by Core ML's own estimates."""

    MOST_BACKENDS = 16  # Core ML has six, and a route's time grows with their square.

    def __init__(self, graph: Graph, own_ms: dict[Op, float]) -> None:
        self.switch_ms = graph.facts.switch_ms
        self.own_ms = own_ms
        self.chosen = self._cheapest({op.backend or "": ms} for op, ms in own_ms.items())
        # Our model of the route can beat Core ML's choice a little by itself, which is no gain from a fix.
        self.to_beat = min(self.chosen, self._cheapest(op.estimates_ms for op in own_ms)) * (1 - 1e-9)

    @classmethod
    def of(cls, graph: Graph) -> Pricer | None:
        """There is one only where the estimates cover the graph."""
        own_ms = {op: op.estimates_ms[op.backend] for op in graph.ops if op.backend in op.estimates_ms}
        if any(len(op.estimates_ms) > cls.MOST_BACKENDS for op in own_ms):
            return None
        if own_ms and len(own_ms) >= 0.9 * Tally(graph.ops).placed.count:
            return cls(graph, own_ms)
        return None

    def price(self, moved: Tally) -> tuple[float, float] | None:
        """The route as chosen, and if these ops could run on the ANE at their present cost; None without a gain."""
        choices = {op: op.estimates_ms for op in self.own_ms}
        for op in choices.keys() & moved.ops:
            choices[op] = op.estimates_ms | {"ane": self.own_ms[op]}
        fixed = self._cheapest(choices.values())
        if fixed < self.to_beat and Words.digits(fixed) != Words.digits(self.chosen):
            return self.chosen, fixed
        return None

    def _cheapest(self, choices: Iterable[dict[str, float]]) -> float:
        """The price of a Route, but over any backends, and with the recorded costs of moving between them."""
        move_ms = functools.cache(self._move_ms)
        prices = {"": 0.0}  # Of the cheapest way so far, by the backend that it ends on.
        for times in choices:
            reached = dict.fromkeys(times, math.inf)
            for before, so_far in prices.items():
                for backend, ms in times.items():
                    price = so_far + move_ms(before, backend) + ms
                    if price < reached[backend]:
                        reached[backend] = price
            prices = reached
        if "ane" in prices:
            prices["ane"] += move_ms("ane", "bnns")
        return min(prices.values())

    def _move_ms(self, source: str, target: str) -> float:
        if source == target:
            return 0
        launch = self.switch_ms.get(f"Launch_{target}_ms", SWITCH_MS if target == "ane" else 0)
        if not source:
            return launch
        return launch + self.switch_ms.get(f"Src_{source}_Dest_{target}_ms", SWITCH_MS)


NEGLIGIBLE = 0.01  # Of a graph's work, and of its route's price.
CauseKind = Literal["excluded", "refused", "not chosen", "normal"]
CauseSource = Literal["coreml", "likely", "static", "setting"]


@dataclass
class Cause:
    """Why some ops are off the ANE. Over several graphs, the figures are those of the graph where it costs most."""

    kind: CauseKind
    advice: Advice
    reasons: list[str]
    source: CauseSource
    fix: str
    graph: Graph
    op_count: int
    costliest: list[Op] = field(default_factory=list)
    origin: str | None = None
    depends_on: list[str] = field(default_factory=list)
    graph_count: int = 1
    cost_share: float | None = None
    flops_share: float | None = None
    route_ms: tuple[float, float] | None = None  # As chosen, and if these ops could run on the ANE.
    loss_ms: float | None = None  # The ops' own time plus that saving.
    forecast_gain: float | None = None  # What fixing it saves by our forecast. It only ranks, and is never shown.
    forecast_moved: int | None = None  # How many ops would then join the ANE.
    weight: float = 0.0  # Ranks the causes where there is neither.
    is_negligible: bool = False

    @property
    def name(self) -> str:
        return self.advice.name

    @property
    def is_cheap(self) -> bool:
        """In its own ops, whatever they do to the route."""
        return max(self.cost_share or 0, self.flops_share or 0) < NEGLIGIBLE

    @property
    def tier(self) -> int:
        """A setting comes first, and a consequence follows the causes of it."""
        if self.kind == "excluded":
            return 0
        return {NEIGHBOUR: 2, EDGE: 3}.get(self.advice, 1)


class Ranking:
    """Merges the causes that repeat, and puts the costliest first, by the best measure that they all have."""

    def __init__(self, causes: list[Cause]) -> None:
        self.is_timed = all(cause.loss_ms is not None for cause in causes)
        self.is_forecast = all(cause.forecast_gain is not None for cause in causes if cause.tier == 1)
        groups = group_by(sorted(causes, key=self._order), lambda cause: (cause.kind, cause.name, cause.fix))
        self.causes = sorted(map(self._merge, groups.values()), key=self._order)

    def _order(self, cause: Cause) -> tuple[float, ...]:
        loss = cause.loss_ms if self.is_timed else 0
        gain = cause.forecast_gain if self.is_forecast else 0
        return cause.tier, -(loss or 0), -(gain or 0), -cause.weight, -(cause.flops_share or 0), -cause.op_count

    def _merge(self, alike: list[Cause]) -> Cause:
        whole = replace(alike[0], graph_count=len(alike))
        whole.op_count = sum(cause.op_count for cause in alike)
        whole.weight = sum(cause.weight for cause in alike)
        whole.is_negligible = all(cause.is_negligible for cause in alike)
        if self.is_timed:
            whole.loss_ms = sum(cause.loss_ms or 0 for cause in alike)
        if self.is_forecast:
            whole.forecast_gain = sum(cause.forecast_gain or 0 for cause in alike)
        return whole


class Blame(NamedTuple):
    """What makes ops one finding."""

    advice: Advice
    fix: str
    origin: str | None = None


class Refusals:
    """Sorts the refused ops of a graph into findings. Ops with one origin are one finding."""

    def __init__(self, graph: Graph, refused: Tally) -> None:
        self.graph = graph
        self.refused = refused
        self.renamed = functools.cache(Advice.renamed)
        # The int32 ops that feed a refused op, or that it feeds, go when it goes.
        refused_by_type = refused.where(lambda op: self._rule(op) in OP_RULES.values())
        self.leaders = {self._root(op): op for op in refused_by_type.ops}

    def findings(self) -> dict[Blame, Tally]:
        return self.refused.split(self._blame)

    @staticmethod
    def _rule(op: Op) -> Rule | None:
        return RULES_BY_NAME.get(op.rule or "")

    @staticmethod
    def _root(op: Op) -> tuple[object, ...]:
        """Whole numbers from inputs are told apart by those inputs; others by what made them."""
        if op.origin in ("input", "values"):
            return op.origin, *(op.depends_on or ())
        return (op.origin,)

    def _blame(self, op: Op) -> Blame:
        if op.origin and self._rule(op) in (INT32, GATHER_INDICES):
            op = self.leaders.get(self._root(op), op)
        advice = self._advice(op)
        if advice is RANGE_SHAPE:
            return self._range_blame
        return Blame(advice, advice.fix(self.graph, op), op.origin if isinstance(advice, Rule) else None)

    @functools.cached_property
    def _range_blame(self) -> Blame:
        return Blame(RANGE_SHAPE, RANGE_SHAPE.fix(self.graph), "shape")

    def _advice(self, op: Op) -> Advice:
        rule = self._rule(op)
        if op.origin == "shape" or rule is FLEXIBLE_SHAPE:
            return RANGE_SHAPE if self.graph.has_range else FLEXIBLE_SHAPE
        if rule is UNSUPPORTED_OP:
            return self.renamed(rule, f"{op.type} op")
        if rule:
            return rule
        if op.reason:  # A message that no rule knows is its own cause; sizes in it do not make it another.
            return self.renamed(UNEXPLAINED, re.sub(r"\b\d+\b", "N", op.reason).rstrip("."))
        return self._unexplained

    @functools.cached_property
    def _unexplained(self) -> Advice:
        """The likeliest reason for a refusal that has neither a message nor a rule."""
        graph = self.graph
        if graph.has_range:
            return COMPILE_FAILED if graph.compile_failure else RANGE_SHAPE
        if graph.facts.kind == NEURAL_NETWORK:
            return OLD_FORMAT
        if graph.model.format == XcodeReader.FORMAT:
            return NEEDS_MODEL
        # A failed compile shows as a plan in which no op supports the ANE, for no reason of the ops' own.
        every = Tally(graph.ops)
        all_refused = not every.supported and every.where(lambda op: not op.reason).count > 1
        if graph.compile_failure or all_refused:
            return COMPILE_FAILED
        return UNEXPLAINED


class CauseFinder:
    """Finds why the ops of one graph are off the ANE, and what each cause costs."""

    SMALL_FLOPS = 2 * 512**3  # An fp16 matmul moved to an M4's ANE at this size.
    MOST_PRICED = 12  # Each price walks the whole graph.

    def __init__(self, graph: Graph, forecast: Forecast | None) -> None:
        self.graph = graph
        self.forecast = forecast
        self.all = Tally(graph.ops)
        self.off = self.all.judged.off_ane
        self.pricer = Pricer.of(graph)
        self.guess: CauseSource = "likely" if graph.is_planned else "static"

    def find(self) -> list[Cause]:
        if not self.all:
            return []
        causes = [self._cause("excluded", advice, self.all, "setting") for advice in self._exclusions()]
        refused = self.off.without_normal.refused
        findings = sorted(Refusals(self.graph, refused).findings().items(), key=self._size)
        for place, (blame, ops) in enumerate(findings):
            causes.append(self._refusal(blame, ops, is_priced=place < self.MOST_PRICED))
        if passed_over := self.off.without_normal.supported:
            causes.append(self._cause("not chosen", self._why_not_chosen(passed_over, refused), passed_over, "likely"))
        if self.off.normal:
            causes.append(self._cause("normal", EDGE, self.off.normal, self.guess))
        return causes

    @staticmethod
    def _size(finding: tuple[Blame, Tally]) -> tuple[float, float]:
        _, ops = finding
        return -ops.cost, -ops.flops

    def _cause(self, kind: CauseKind, advice: Advice, ops: Tally, source: CauseSource) -> Cause:
        cause = Cause(kind, advice, [advice.reason], source, advice.fix(self.graph), self.graph, ops.count)
        if kind != "excluded":
            costliest = sorted(ops.ops, key=lambda op: (op.rule != advice.name, -(op.cost or 0), -op.flops))[:5]
            # On macOS 14.5, a plan's weights add up to less than 1.
            cause.costliest = [replace(op, cost=op.cost and op.cost / self.all.cost) for op in costliest]
        cause.cost_share = ops.cost_share(self.all)
        cause.flops_share = ops.flops_share(self.all)
        share = cause.cost_share if self.all.cost else cause.flops_share
        cause.weight = (share or 0) * (self.all.flops or 1)
        if self.pricer:
            cause.loss_ms = sum(self.pricer.own_ms.get(op, 0) for op in ops.ops)
        return cause

    def _refusal(self, blame: Blame, ops: Tally, is_priced: bool) -> Cause:
        cause = self._cause("refused", blame.advice, ops, self.guess)
        cause.fix = blame.fix
        cause.origin = blame.origin
        of_origin = ops.where(lambda op: op.origin == blame.origin)
        cause.depends_on = sorted({name for op in of_origin.ops for name in op.depends_on or ()})
        if messages := Counter(filter(None, (op.core_ml_message for op in ops.ops))):
            cause.reasons = [message for message, _ in messages.most_common()]
            cause.source = "coreml"
        if blame.advice is RANGE_SHAPE:  # At stake is every op on a flexible axis, not just the shape's arithmetic.
            cause.weight += self.all.flexible.flops
        if self.forecast:
            cause.forecast_gain = 0
        if is_priced:
            self._price(cause, ops)
        return cause

    def _price(self, cause: Cause, ops: Tally) -> None:
        """A cheap op can cost much by splitting the route, so only a priced cause is called negligible."""
        if self.pricer:
            cause.route_ms = self.pricer.price(ops)
            chosen, fixed = cause.route_ms or (0, 0)
            cause.loss_ms = (cause.loss_ms or 0) + chosen - fixed
            cause.is_negligible = cause.loss_ms < NEGLIGIBLE * self.pricer.chosen
        elif self.forecast:
            cause.forecast_gain, moved = self.forecast.gain(ops)
            cause.forecast_moved = moved.forecast_on("CPU").count
            cause.is_negligible = cause.is_cheap and cause.forecast_gain < NEGLIGIBLE * self.forecast.price

    def _exclusions(self) -> Iterator[Advice]:
        """The settings that rule the ANE out, whatever the ops are: the .pte's own first, then the plan's."""
        graph = self.graph
        if graph.facts.app_compute_units in APP_EXCLUSIONS:
            yield APP_EXCLUSIONS[graph.facts.app_compute_units]
        placed = self.all.placed
        if graph.source == "plan" and graph.planned_units in UNITS_WITHOUT_ANE:
            setting = f"--compute_units {graph.planned_units}"
            fix = "plan with `--compute_units cpu_and_ne`, and see that the app's compute units allow the ANE too."
            yield Advice(setting, f"{setting} does not allow the ANE.", fix)
        elif placed and graph.model.machine.lacks_ane:
            fix = "run this on Apple silicon, with an arm64 Python."
            yield Advice("the hardware", "this Mac has no ANE (Intel Macs have none).", fix)
        elif placed and not placed.judged and not placed.on("ANE"):
            fix = "record it again with the ANE allowed, or plan the model itself on a Mac."
            yield Advice("the recording's compute units", "it was recorded without the ANE.", fix)

    def _why_not_chosen(self, ops: Tally, refused: Tally) -> Advice:
        """Core ML gives no reason for an op that the ANE supports, so this is an inference."""
        if self.graph.has_range:
            return RANGE_SHAPE
        if refused and (not self.pricer or self.pricer.price(refused)):
            return NEIGHBOUR
        if ops.on("GPU"):
            return PREFERS_GPU
        is_whole = all(op.device or op.type == "identity" for op in self.all.ops)  # A partial plan hides sizes.
        if is_whole and 0 < ops.flops < self.SMALL_FLOPS:
            return TOO_SMALL
        return PREFERS_CPU


# -- Notes and suspects


class Note(NamedTuple):
    """A note or a suspect: what was seen and where, why it matters, and what to do."""

    advice: Advice
    graph: Graph
    detail: str
    op: Op | None = None
    graph_count: int = 1

    @property
    def fix(self) -> str:
        return self.advice.fix(self.graph, self.op)

    @staticmethod
    def merged(notes: Iterable[Note]) -> list[Note]:
        """Each is said once, of the first graph that has it."""
        groups = group_by(notes, lambda note: (note.advice, note.fix)).values()
        return [alike[0]._replace(graph_count=len(alike)) for alike in groups]


class Notes:
    """What is worth knowing of a model, though it refuses no op here. To add a note, yield it from one of these."""

    @staticmethod
    def suspects(model: ModelResult, show_rare: bool) -> Iterator[Note]:
        """Those that no plan rules out."""
        for graph in model.graphs:
            if Tally(graph.ops).on("ANE") and not graph.has_failed:
                continue
            for suspect in SUSPECTS:
                is_shown = show_rare or graph.has_failed or not suspect.is_rare
                if is_shown and (detail := suspect.detail(graph)):
                    yield Note(suspect.advice, graph, detail)

    @classmethod
    def of_model(cls, model: ModelResult, forecasts: dict[Graph, Forecast]) -> Iterator[Note]:
        for graph in model.graphs:
            yield from cls._further_refusals(graph)
            yield from (Note(advice, graph, detail) for advice, detail in cls._of_graph(graph))
            if graph in forecasts and forecasts[graph].is_too_small:
                detail = "our forecast keeps these ops on the CPU, refused or not; check again after any fix"
                yield Note(TOO_SMALL, graph, detail)
        yield from cls._chips(model)
        if model.graphs and model.outside:
            steps = Counter(step.name for step in model.outside).most_common()
            names = [f"{name} x{count}" if count > 1 else name for name, count in steps]
            yield Note(OUTSIDE, model.graphs[0], Words.first_few(names, 5))

    @staticmethod
    def _chips(model: ModelResult) -> Iterator[Note]:
        every = Tally.of(model.graphs)
        for chip in Chip.needed_for(every):
            ops = every.needing(chip.name)
            heaviest = max(ops.ops, key=lambda op: op.flops)
            graph = next(graph for graph in model.graphs if heaviest in graph.ops)
            count = f"{Words.count(ops.count, 'op')} (such as {heaviest.type}, {heaviest.tensor})"
            share = Words.percent(ops.flops_share(every) or 0)
            yield Note(chip.advice, graph, f"{count}, {share} of the arithmetic", heaviest)

    @classmethod
    def _of_graph(cls, graph: Graph) -> Iterator[tuple[Advice, str]]:
        if graph.compile_failure:
            yield COMPILE_FAILED, f"Core ML printed: {graph.compile_failure.rstrip('.')}"
        if graph.is_planned:
            if graph.has_range:
                yield DEFAULT_SHAPE, Spot.range_shape(graph) or ""
        elif graph.states:
            yield STATEFUL, Words.first_few([state.name for state in graph.states])
        elif graph.facts.kind == NEURAL_NETWORK:
            yield UNCHECKED, Words.count(len(graph.ops), "layer")
        size = graph.facts.size_bytes or 0
        if size > 1e9:
            yield OVER_1_GB, f"the Core ML model takes {Words.size(size)}"
        worst = max(graph.ops, key=cls._padding_bytes, default=Op(""))
        if (waste := cls._padding_bytes(worst)) >= 1e6:
            growth = f"{cls._padding_factor(worst):.3g}x its size, {Words.size(waste)} more"
            yield PADDING, f"{worst.output} {worst.tensor} takes {growth}"

    @staticmethod
    def _further_refusals(graph: Graph) -> Iterator[Note]:
        """What the user would otherwise learn only after the first fix."""
        ops = Tally(graph.ops).without_normal.ops
        shown = {op.rule for op in ops}
        further = {name: op for op in ops for name in op.further_rules if name not in shown}
        for name, op in further.items():
            if name in RULES_BY_NAME:
                detail = f"behind its first refusal, {op.place} has this one too"
                yield Note(RULES_BY_NAME[name], graph, detail, replace(op, origin=op.further_origins.get(name)))

    @staticmethod
    def _padding_factor(op: Op) -> float:
        width = op.shape[-1] if op.shape else None
        if op.dtype != "fp16" or op.is_refused or not width or width > 8:
            return 1
        return 32 / width

    @classmethod
    def _padding_bytes(cls, op: Op) -> float:
        factor = cls._padding_factor(op)
        return 2 * FlopCount.values(tuple(op.shape or ())) * (factor - 1) if factor > 1 else 0


# -- Measurements


class AneEvidence(Enum):
    """What a measurement says of the ANE."""

    NOTHING = auto()
    ANE_WORKS = auto()
    POWER_DOUBT = auto()  # Some Macs read 0 mW from a busy ANE, so power alone proves no fallback.
    FALLBACK = auto()


class Verdict(NamedTuple):
    text: str
    sign: AneEvidence = AneEvidence.NOTHING


class PowerJudge:
    """Judges a power reading, in the light of the plan and of the timings."""

    ACTIVE_MW = 20  # An idle ANE reads 0 mW, and a busy one hundreds.

    @classmethod
    def ane_rose(cls, power: Power) -> bool:
        idle = power.idle_mw.get("ANE", 0)
        return power.busy_mw.get("ANE", 0) - idle > max(cls.ACTIVE_MW, idle / 2)

    @classmethod
    def verdict(cls, power: Power, planned: Tally, timed: AneEvidence | None) -> Verdict:
        """`timed` is what the timings say, if there are any."""
        idle = power.idle_mw.get("ANE")
        busy = power.busy_mw.get("ANE")
        if power.error or idle is None or busy is None:
            return Verdict(f"Unavailable: {power.error or 'powermetrics gave no ANE reading.'}")
        if power.compute_units in UNITS_WITHOUT_ANE:
            return Verdict(f"Nothing to judge: --compute_units {power.compute_units} does not allow the ANE.")
        if cls.ane_rose(power):
            return Verdict(f"ANE active: it drew {busy - idle:,.0f} mW more while predicting.", AneEvidence.ANE_WORKS)
        if not power.busy_mw.get("CPU") or power.busy_mw == power.idle_mw:
            return Verdict("Unavailable: the power counters did not move, so a reading of 0 proves nothing.")
        if idle > cls.ACTIVE_MW:
            return Verdict("Unavailable: another program was using the ANE already.")
        return cls._of_idle_ane(planned, timed)

    @staticmethod
    def _of_idle_ane(planned: Tally, timed: AneEvidence | None) -> Verdict:
        if timed is AneEvidence.ANE_WORKS:
            return Verdict(
                "Overruled: the ANE read idle, as a busy one does on some Macs, but the times show it at work."
            )
        if planned.judged and not planned.on("ANE"):
            return Verdict("ANE idle: the model fell back to the CPU or the GPU, as the plan forecast.")
        if timed is AneEvidence.FALLBACK:
            return Verdict(
                "Silent fallback: the ANE stayed idle while predicting, and the times agree.", AneEvidence.FALLBACK
            )
        doubt = (
            "Suspect a silent fallback: the ANE read idle while predicting, though some Macs read 0 mW from a busy one."
        )
        return Verdict(doubt if timed else f"{doubt} Check with --benchmark.", AneEvidence.POWER_DOUBT)


class Comparison:
    """The timings of one thing that an app calls, judged."""

    SWIFT_UNITS: ClassVar = {
        "all": "all",
        "cpu_and_gpu": "cpuAndGPU",
        "cpu_and_ne": "cpuAndNeuralEngine",
        "cpu_only": "cpuOnly",
    }

    def __init__(self, method: MethodResult, parts: list[Measurement]) -> None:
        self.method = method
        self.parts = parts
        self.timings = [self._summed(units) for units in UNITS] if self.is_sum else parts[0].timings
        self.ran = {timing.compute_units: timing for timing in self.timings if timing.ms}
        self.fastest = min(self.ran, key=lambda units: self.ran[units].ms, default=None)
        self.planned = Tally.of(graph for part in parts for graph in part.graphs).placed
        self.verdicts = list(self._verdicts(self.fastest)) if self.fastest else []

    @classmethod
    def of(cls, method: MethodResult) -> Comparison | None:
        parts = method.measurements
        if method.is_pte:  # A partition counts as often as it is called.
            measured = {measurement.graphs[0]: measurement for measurement in parts}
            parts = [measured.get(step.graph, Measurement([step.graph])) for step in method.steps if step.graph]
        is_ours = any(not timing.is_xcodes for part in parts for timing in part.timings)  # Xcode times one setting.
        return cls(method, parts) if is_ours else None

    @property
    def is_sum(self) -> bool:
        return len(self.parts) > 1

    @property
    def sign(self) -> AneEvidence:
        return next(
            (verdict.sign for verdict in self.verdicts if verdict.sign is not AneEvidence.NOTHING), AneEvidence.NOTHING
        )

    def _summed(self, units: str) -> Timing:
        timings = [timing for part in self.parts for timing in part.timings if timing.compute_units == units]
        total = Timing(units, spread_ms=sum(timing.spread for timing in timings))
        if len(timings) < len(self.parts) or any(timing.error for timing in timings):
            return replace(total, error="not every partition was timed.")
        total.median_ms = sum(timing.ms for timing in timings)
        total.min_ms = sum(timing.min_ms or 0 for timing in timings)
        total.max_ms = sum(timing.max_ms or 0 for timing in timings)
        total.load_ms = sum(timing.load_ms or 0 for timing in timings)
        return total

    @staticmethod
    def is_noisy(timing: Timing) -> bool:
        return timing.spread > 0.3 * timing.ms > 0

    def gain(self, quick_units: str, slow_units: str) -> float:
        """How many times faster the first is, or 0 unless the gap exceeds both runs' spread, and 5%."""
        quick = self.ran.get(quick_units)
        slow = self.ran.get(slow_units)
        if quick and slow and slow.ms - quick.ms > max(quick.spread, slow.spread, 0.05 * slow.ms):
            return slow.ms / quick.ms
        return 0

    def are_alike(self, first: str, second: str) -> bool:
        """Neither is faster, in runs steady enough that a real difference would have shown."""
        are_steady = all(units in self.ran and not self.is_noisy(self.ran[units]) for units in (first, second))
        return are_steady and not self.gain(first, second) and not self.gain(second, first)

    @property
    def speedup_over_all(self) -> float | None:
        if self.fastest and "all" in self.ran:
            return self.ran["all"].ms / self.ran[self.fastest].ms
        return None

    def _verdicts(self, fastest: str) -> Iterator[Verdict]:
        yield from self._ane_verdicts()
        yield from map(Verdict, self._verdicts_on_all())
        if (gain := self.gain(fastest, "cpu_and_ne")) >= 2:
            yield Verdict(f"CPU_AND_NE is far slower: it takes {gain:.2f}x the time of {fastest.upper()}.")
        if "all" in self.ran and fastest != "all" and not self.gain(fastest, "all"):
            yield Verdict(f"{fastest.upper()}'s lead over ALL is within the runs' own spread.")

    def _ane_verdicts(self) -> Iterator[Verdict]:
        on_ane = self.planned.on("ANE")
        gain = self.gain("cpu_and_ne", "cpu_only")
        least_gain = 1 if on_ane else 1.5  # Unless the plan uses the ANE, only a wide gap shows it at work.
        if gain > least_gain and not self.method.model.machine.lacks_ane:
            yield Verdict(f"The ANE is working: CPU_AND_NE is {gain:.2f}x faster than CPU_ONLY.", AneEvidence.ANE_WORKS)
        # A few cheap ops on the ANE would not show in the time, so they are no ground for suspicion.
        share = on_ane.cost_share(self.planned) or on_ane.count / max(self.planned.count, 1)
        if share < 0.3 or not self.are_alike("cpu_and_ne", "cpu_only"):
            return
        powers = [part.power for part in self.parts if part.power]
        if any(map(PowerJudge.ane_rose, powers)):
            yield Verdict("The ANE draws power, but is no faster than the CPU here.")
            return
        suspicion = "Suspect a silent fallback: the plan says ANE, but CPU_AND_NE runs like CPU_ONLY."
        yield Verdict(suspicion if powers else f"{suspicion} Check with --power.", AneEvidence.FALLBACK)

    def _verdicts_on_all(self) -> Iterator[str]:
        if gain := self.gain("cpu_and_gpu", "all"):
            is_unusable = self.method.model.machine.lacks_ane or 0 < self.planned.refused.count == self.planned.count
            why = "" if is_unusable else ": switching devices costs more than the ANE gains"
            yield f"CPU_AND_GPU beats ALL by {gain:.2f}x{why}."
        if self.gain("cpu_only", "all") or self.are_alike("cpu_only", "all"):
            if self.gain("cpu_and_gpu", "cpu_only") or self.gain("cpu_and_ne", "cpu_only"):
                yield "ALL is no faster than CPU_ONLY, so ALL chooses badly."
            else:
                yield "ALL is no faster than CPU_ONLY: no accelerator helps."

    @property
    def recommendation(self) -> str | None:
        if not self.fastest:
            return None
        if self.fastest == "all" or "all" not in self.ran or self.gain(self.fastest, "all"):
            return f"Use {self.fastest.upper()}. {self._setting(self.fastest)}."
        return f"Use ALL, as no other is clearly faster. {self._setting('all')}."

    def _setting(self, units: str) -> str:
        name = f"ct.ComputeUnit.{units.upper()}"
        if self.method.is_pte:
            return f"ExecuTorch: `{COMPILE_SPECS}(compute_unit={name})`"
        return f"Swift: `configuration.computeUnits = .{self.SWIFT_UNITS[units]}`; Python: `compute_units={name}`"


class Conditions:
    """Warns of what can skew a measurement."""

    @classmethod
    def warnings(cls, report: Report) -> list[str]:
        measured = [measurement for measurement in report.measurements if measurement.timings or measurement.power]
        machines = [measurement.graphs[0].model.machine for measurement in measured]
        warnings = list(dict.fromkeys(text for machine in machines for text in cls._of_machine(machine)))
        timings = [timing for measurement in measured for timing in measurement.timings if not timing.is_xcodes]
        if noisy := sorted({timing.compute_units.upper() for timing in timings if cls._is_uneven(timing)}):
            remedy = "Close other programs, or raise --warmup and --iterations."
            warnings.append(f"The runs under {', '.join(noisy)} were noisy, which can hide a difference. {remedy}")
        return warnings

    @staticmethod
    def _is_uneven(timing: Timing) -> bool:
        return Comparison.is_noisy(timing) or (timing.max_ms or 0) > 3 * (timing.min_ms or 0)

    @staticmethod
    def _of_machine(machine: Machine) -> list[str]:
        conditions = {
            "The Mac was on battery, which can slow it. Plug it in.": machine.on_battery,
            "Low Power Mode was on, which slows the Mac. Turn it off.": machine.low_power,
            "The Mac was under a thermal limit. Let it cool down.": machine.throttled,
            "This is a virtual machine, with no usable ANE. Measure on a real Mac.": machine.virtual,
            "Python ran under Rosetta, which can skew the times. Use an arm64 Python.": machine.rosetta,
        }
        return [text for text, holds in conditions.items() if holds]


# -- Verdicts


class ModelVerdict:
    """The answer on one model, in a few sentences."""

    def __init__(self, model: ModelResult, causes: list[Cause], suspects: list[Note]) -> None:
        self.model = model
        self.suspects = suspects
        self.graphs = model.graphs
        self.planned = model.planned
        self.main = next((cause for cause in Ranking(causes).causes if cause.kind != "normal"), None)

    @property
    def names_its_model(self) -> bool:
        return not self.graphs or bool(self.app_exclusion)

    @property
    def app_exclusion(self) -> str | None:
        excluded = [graph for graph in self.graphs if graph.app_excludes_ane]
        if not excluded:
            return None
        which = "it" if excluded == self.graphs else f"{len(excluded)} of its {len(self.graphs)} partitions"
        shown = "plan" if excluded[0].is_planned else "static check"
        return (
            f"{self.model.name} was exported with compute_units={excluded[0].facts.app_compute_units},"
            f" so the app never runs {which} on the ANE, whatever the {shown} says."
        )

    @property
    def text(self) -> str:
        if self.model.is_core_ai:
            return f"{self.model.name} {CORE_AI}"
        if not self.graphs:
            return f"{self.model.name} has no Core ML partition, so none of it runs in Core ML."
        if self.app_exclusion:
            return self.app_exclusion
        if self.main and self.main.kind == "excluded":
            return f"No op is on the ANE, because {self.main.reasons[0]}"
        return " ".join(self._sentences())

    def _sentences(self) -> Iterator[str]:
        unplanned = [graph for graph in self.model.unplanned if graph.facts.kind in KINDS_WITH_OPS]
        if unplanned and any(graph.plan for graph in self.graphs):
            yield f"There is no plan for {Words.count(len(unplanned), 'graph')}."
        yield self._placement() if self.planned else self._static_result()
        yield from self._culprit()
        for chip in Chip.needed_for(Tally.of(self.graphs))[:1]:
            yield f"Chips before the {chip.name} refuse more."
        if any(graph.compile_failure for graph in self.graphs):
            yield "Core ML reported a failure of the ANE."
        if self.model.outside:
            yield f"Outside Core ML: {Words.count(len(self.model.outside), 'step')}."

    def _culprit(self) -> Iterator[str]:
        if self.main and self.main.is_negligible:
            yield f"The cause, {self.main.name}, is negligible."
        elif self.main:
            lead = {"coreml": "Main cause", "static": "Main refusal"}.get(self.main.source, "Likely main cause")
            yield f"{lead}: {self.main.name}."
        elif self.suspects:
            yield f"Main suspect: {self.suspects[0].advice.name}."

    @staticmethod
    def without_normal(ops: Tally) -> tuple[Tally, str]:
        if ops.normal and ops.without_normal:
            return ops.without_normal, f", not counting {Words.count(ops.normal.count, 'normal edge op')}"
        return ops, ""

    def _placement(self) -> str:
        every = Tally.of(self.planned)
        if not every.placed:
            return "Core ML's plan is empty, so it says nothing about where the ops run."
        ops, aside = self.without_normal(every.placed)
        text = f"Core ML puts {ops.on('ANE').count:,} of {Words.count(ops.count, 'op')} on the ANE"
        if len(self.planned) == 1 and ops.cost:
            text += f" ({Words.percent(ops.on('ANE').cost / ops.cost)} of the estimated compute)"
        if unplaced := every.count - every.placed.count:
            aside += f"; it gives {unplaced:,} more no device"
        return f"{text}{aside}."

    @functools.cached_property
    def refused_count(self) -> str | None:
        """Of the graphs that have only the static check."""
        judged = Tally.of(self.model.unplanned).judged
        if not judged:
            return None
        ops, aside = self.without_normal(judged)
        if not ops.refused:
            return f"none of {Words.count(ops.count, 'op')}{aside}"
        share = Words.percent(ops.refused.flops_share(ops) or 0)
        return f"{ops.refused.count:,} of {Words.count(ops.count, 'op')} ({share} of the arithmetic){aside}"

    def _static_result(self) -> str:
        if self.refused_count:
            return f"Static check, not Core ML's plan: the ANE refuses {self.refused_count}."
        if any(graph.facts.unreadable for graph in self.graphs):
            return "Its ops could not be read."
        if Tally.of(self.graphs):
            return "Static check only, which has no rules for neural-network layers."
        return "No ops to place."


class Findings:
    """All that is concluded from a report, worked out once. It is never saved as a fact, only shown."""

    def __init__(self, report: Report, options: Options) -> None:
        self.report = report
        self.forecasts = {graph: forecast for graph in report.graphs if (forecast := Forecast.of(graph))}
        self.by_graph = {graph: CauseFinder(graph, self.forecasts.get(graph)).find() for graph in report.graphs}
        self.causes = Ranking(self.causes_of(report.graphs)).causes
        self.real_causes = [cause for cause in self.causes if cause.kind != "normal"]
        suspects = {model: list(Notes.suspects(model, options.show_ops)) for model in report.models}
        self.suspects = Note.merged(itertools.chain(*suspects.values()))
        self.models = {model: ModelVerdict(model, self.causes_of(model.graphs), suspects[model]) for model in suspects}
        self.comparisons = list(filter(None, map(Comparison.of, report.methods)))
        self.power: dict[Measurement, Verdict] = {}
        self.signs: dict[AneEvidence, list[MethodResult]] = defaultdict(list)
        self._judge_measurements()
        self.notes = Note.merged(note for model in report.models for note in Notes.of_model(model, self.forecasts))
        self.warnings = Conditions.warnings(report)

    @functools.cached_property
    def changes(self) -> Changes | None:
        if self.report.baseline is None:
            return None
        return Changes(self.report.baseline, Snapshots(self).take())

    def _judge_measurements(self) -> None:
        """One sign for each method, from all its evidence: the times' if they give one, or else the power's."""
        timed = {comparison.method: comparison.sign for comparison in self.comparisons}
        for method in self.report.methods:
            signs = {timed.get(method)}
            for measurement in method.measurements:
                if measurement.power:
                    planned = Tally.of(measurement.graphs).placed
                    self.power[measurement] = PowerJudge.verdict(measurement.power, planned, timed.get(method))
                    signs.add(self.power[measurement].sign)
            if sign := next((sign for sign in (AneEvidence.FALLBACK, AneEvidence.POWER_DOUBT) if sign in signs), None):
                self.signs[sign].append(method)

    @property
    def measured_verdict(self) -> str:
        wording = {
            AneEvidence.FALLBACK: "The measurements point to a silent fallback{}.",
            AneEvidence.POWER_DOUBT: "Power alone suggests a silent fallback{}, which is not proven.",
        }
        sentences = []
        for sign, methods in self.signs.items():
            where = f" in {Words.first_few([method.label for method in methods])}"
            sentences.append(wording[sign].format(where if len(self.report.methods) > 1 else ""))
        return " ".join(sentences)

    def causes_of(self, graphs: list[Graph]) -> list[Cause]:
        return [cause for graph in graphs for cause in self.by_graph[graph]]

    def word(self, note: Note) -> str:
        """A note or a suspect in a line, without a fix that a cause has given."""
        text = note.detail
        model = f"in {note.graph.model.name}" if len(self.models) > 1 else ""
        others = f"and in {Words.count(note.graph_count - 1, 'more graph')}" if note.graph_count > 1 else ""
        if model or others:
            text += f" ({Words.join(', ', model, others)})"
        text += f". {Words.sentence(note.advice.reason)}"
        if note.fix and all(cause.fix != note.fix for cause in self.causes):
            text += f" Try: {note.fix}"
        return text

    @property
    def note_texts(self) -> list[str]:
        texts = [f"{Words.sentence(note.advice.name)}: {self.word(note)}" for note in self.notes]
        incomplete = (graph for graph in self.report.graphs if graph.facts.defect and not graph.failure)
        defects = {graph.model.name: graph.facts.defect for graph in incomplete}
        return texts + [f"Incomplete file: in {model}, {defect}" for model, defect in defects.items()]

    @property
    def verdict(self) -> str:
        models = self.report.models
        text = " ".join(map(self._model_verdict, models))
        if len(models) > 2:  # One line can't hold them all, so it names the model with the costliest cause.
            worst = self.causes[0].graph.model if self.causes else models[0]
            text = f"{len(models)} models; the summary has each. {self._model_verdict(worst)}"
        return Words.join(" ", text, self.measured_verdict)

    def _model_verdict(self, model: ModelResult) -> str:
        verdict = self.models[model]
        if len(self.models) == 1 or verdict.names_its_model:
            return verdict.text
        return f"{model.name}: {verdict.text}"


class NextSteps:
    """What to do after reading the report."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.report = findings.report
        self.graphs = [graph for graph in self.report.graphs if graph.ops]
        self.settings = self._settings()

    def beside_the_causes(self) -> list[str]:
        """For a report that shows each fix with its cause, and says at its top if it is no plan."""
        return [*self.settings, *self._after_fallback(), *self._next_run()]

    def with_the_first_fix(self) -> list[str]:
        lines = [*self.settings, *self._after_fallback()]
        for fix in self._fixes():
            lines.append(f"{'Then' if lines else 'First'}, for {fix}")
        lines += self._next_run()
        if any(graph.plan is None for graph in self.graphs) and not self.report.errors:
            lines.append(
                "For the real placement, get Core ML's plan: that takes a Mac with Apple silicon, and no --static."
            )
        return lines

    def _settings(self) -> list[str]:
        groups = group_by(self.findings.comparisons, lambda comparison: comparison.recommendation)
        settings = {text: [one.method.label for one in group] for text, group in groups.items() if text}
        if len(settings) == 1:
            return list(settings)
        return [f"{Words.first_few(labels)}: {text}" for text, labels in settings.items()]

    def _after_fallback(self) -> Iterator[str]:
        if AneEvidence.POWER_DOUBT in self.findings.signs and not self.findings.comparisons:
            yield "Check the suspected fallback with `--benchmark`."
        elif self.findings.signs:
            yield "Look for `ANECCompile() FAILED` in the app's log, and record `--trace` to see what runs instead."

    def _fixes(self) -> list[str]:
        """The first fix; and the second too, if the first is only a setting."""
        causes = self.findings.real_causes
        if self.settings:  # Once the compute units are timed, that setting replaces the advice on them.
            causes = [cause for cause in causes if cause.kind != "excluded"]
        if not causes:
            notes = self.findings.suspects + self.findings.notes
            return [f"{note.advice.name}: {note.fix}" for note in notes if note.fix][:1]
        fixes = []
        for cause in causes[: 2 if causes[0].kind == "excluded" else 1]:
            where = f" in {cause.graph.label}" if len(self.report.models) > 1 else ""
            fixes.append(f"{cause.name}{where}: {cause.fix}")
        return fixes

    def _next_run(self) -> Iterator[str]:
        """What to run next, where Core ML was asked and its answer is not the last word."""
        failed = [graph for graph in self.graphs if graph.failure and not graph.facts.defect]
        unplaced = [graph for graph in self.graphs if 2 * Tally(graph.ops).placed.count < len(graph.ops)]
        if any(graph.asked_units in ("all", "cpu_and_ne") for graph in failed):
            yield "Core ML failed to plan. If `--compute_units cpu_only` works, suspect the ANE's or GPU's compiler."
        elif self.report.errors or {graph.source for graph in self.graphs} != {"plan"}:
            return  # Each error has its own remedy.
        elif any(graph.planned_units == "all" for graph in unplaced):
            yield "A plan under `all` is often empty. Try `--compute_units cpu_and_ne`."
        elif unplaced:
            yield "The plan says too little. Add `--benchmark` to measure, or `--static` to see what the ANE refuses."
        elif not (self._fixes() or self.findings.comparisons or self.findings.signs):
            yield self._after_clean_plan()

    def _after_clean_plan(self) -> str:
        step = "Nothing to change in the plan. If the model is still slow, add `--benchmark`"
        if any(graph.facts.app_compute_units == "all" and graph.planned_units != "all" for graph in self.graphs):
            step += ", and `--compute_units all` to plan as the app runs"
        return f"{step}."


# -- Baselines and gates


class Remark(NamedTuple):
    """A sentence for stderr, and the exit status that it calls for."""

    status: int
    text: str


class AneShare:
    """How much of some graphs is on the ANE: by a plan, or as far as the static check does not rule it out."""

    @staticmethod
    def ops(graph: Graph) -> Tally:
        if graph.app_excludes_ane:
            return Tally([])
        if graph.is_planned:
            return Tally(graph.ops).on("ANE")
        return Tally(graph.ops).supported

    @classmethod
    def of(cls, graphs: list[Graph]) -> float | None:
        """The share of the compute, without normal edge ops. Graphs weigh as their arithmetic: costs are per graph."""
        on_ane = total = 0.0
        for graph in graphs:
            work = Tally(graph.ops).without_normal
            share = cls._of_graph(graph, work)
            if share is not None:
                on_ane += share * (work.flops or 1)
                total += work.flops or 1
        return on_ane / total if total else None

    @classmethod
    def _of_graph(cls, graph: Graph, work: Tally) -> float | None:
        if not work.cost:
            return cls.ops(graph).flops_share(work)
        placed_share = work.placed.flops_share(work) or 1  # An op with no device has no cost, but is work too.
        return placed_share * cls.ops(graph).cost / work.cost


class Snapshots:
    """Takes the snapshot of a report."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.report = findings.report
        self.graphs = [graph for graph in self.report.graphs if graph.ops]

    def take(self) -> Snapshot:
        causes = self.findings.real_causes
        refused = Tally.of(self.graphs).without_normal.refused
        warnings = [note.advice.name for note in self.findings.suspects]
        warnings += [chip.advice.name for chip in Chip.needed_for(Tally.of(self.graphs))]
        rules = [name for op in refused.ops for name in (op.rule, *op.further_rules) if name]
        if refused.where(lambda op: op.origin == "shape"):  # Whichever kind of flexible shape it is for.
            rules += [RANGE_SHAPE.name, FLEXIBLE_SHAPE.name]
        sizes = [model.size_bytes for model in self.report.models]
        is_judged = bool(self.graphs) and all(Tally(graph.ops).judged for graph in self.graphs)
        return Snapshot(
            Words.first_few([model.name for model in self.report.models]),
            self.report.version,
            bases=list(dict.fromkeys(map(ResultKind.of, self.graphs))),
            chips=list(dict.fromkeys(model.machine.name for model in self.report.models)),
            sees_causes=is_judged and all(model.format != XcodeReader.FORMAT for model in self.report.models),
            causes={cause.name: self._op_type(cause) for cause in reversed(causes)},
            refusals=[cause.name for cause in causes if self._is_seen_statically(cause)],
            present=sorted({*(cause.name for cause in causes), *rules, *warnings}),
            warnings=warnings,
            refused_ops=refused.count,
            share=AneShare.of(self.graphs) if is_judged else None,
            switches=self._switches(),
            outside_steps=sum(len(model.outside) for model in self.report.models),
            size_bytes=sum(filter(None, sizes)) if all(sizes) else None,
            times_ms=dict(self._times()),
        )

    @staticmethod
    def _op_type(cause: Cause) -> str:
        return cause.costliest[0].type if cause.costliest else ""

    @staticmethod
    def _is_seen_statically(cause: Cause) -> bool:
        if cause.kind == "excluded":
            return cause.advice is APP_EXCLUSIONS.get(cause.graph.facts.app_compute_units or "")
        return cause.origin == "shape" or (isinstance(cause.advice, Rule) and cause.advice.check is not None)

    def _switches(self) -> int | None:
        tallies = [Tally(graph.ops) for graph in self.graphs]
        if tallies and all(tally.stretches for tally in tallies):
            return sum(tally.switches for tally in tallies)
        return None

    def _times(self) -> Iterator[tuple[str, float]]:
        compared = {comparison.method: comparison.timings for comparison in self.findings.comparisons}
        for method in self.report.methods:
            recorded = [timing for measurement in method.measurements for timing in measurement.timings]
            inputs = [shape for measurement in method.measurements[:1] for shape in measurement.inputs.values()]
            for timing in compared.get(method, recorded):
                if timing.ms:  # A time at another shape is another time.
                    shapes = "".join(map(Words.dims, inputs))
                    yield Words.join(" ", method.shown_name, shapes, timing.compute_units.upper()), timing.ms


class Changes:
    """What changed since a baseline. Results of different sources or machines are compared on what they share."""

    TOLERANCE = 0.0005  # A share that is smaller by less does not show in a report.

    def __init__(self, before: Snapshot, after: Snapshot) -> None:
        self.before = before
        self.after = after
        self.is_like_for_like = set(before.bases) == set(after.bases)
        self.compares_causes = before.sees_causes and after.sees_causes
        old = self._comparable_causes(before)
        new = self._comparable_causes(after)
        self.fixed = sorted({name for name in old if name not in after.present})
        self.new = sorted({name for name in new if name not in before.present})
        self.remaining = sorted({name for name in new if name in before.present})

    def _comparable_causes(self, snapshot: Snapshot) -> list[str]:
        if not self.compares_causes:
            return []
        return list(snapshot.causes) if self.is_like_for_like else snapshot.refusals

    @property
    def shares(self) -> tuple[float, float] | None:
        if self.is_like_for_like and self.before.share is not None and self.after.share is not None:
            return self.before.share, self.after.share
        return None

    def lines(self) -> list[str]:
        groups = {"Fixed": self.fixed, "New": self.new, "Remaining": list(map(self._with_move, self.remaining))}
        if self.is_like_for_like:
            groups["Warnings gone"] = self._warnings_only_in(self.before, self.after)
            groups["New warnings"] = self._warnings_only_in(self.after, self.before)
        lines = [f"{title}:  {'; '.join(names)}" for title, names in groups.items() if names]
        if self.compares_causes and not lines:
            lines = ["No cause before, and none now."]
        return [*lines, *self._figures(), *self._caveats()]

    @staticmethod
    def _warnings_only_in(one: Snapshot, other: Snapshot) -> list[str]:
        return [name for name in one.warnings if name not in other.present and name not in one.causes]

    def _with_move(self, name: str) -> str:
        old = self.before.causes.get(name)
        new = self.after.causes.get(name)
        if old and new and old != new:
            return f"{name}, now in the {new}"
        return name

    def _figures(self) -> Iterator[str]:
        before = self.before
        after = self.after
        is_static = after.bases == [ResultKind()]
        if self.shares:
            what = "Arithmetic not refused" if is_static else "Compute on the ANE"
            yield f"{what}:  {' -> '.join(map(Words.percent, self.shares))}"
        if self.is_like_for_like and self.compares_causes:
            yield f"Refused ops:  {before.refused_ops:,} -> {after.refused_ops:,}"
        if self.is_like_for_like and before.switches is not None and after.switches is not None:
            what = "Switches in our forecast" if is_static else "Switches"
            yield f"{what}:  {before.switches:,} -> {after.switches:,}"
        if before.outside_steps != after.outside_steps:
            yield f"Steps outside Core ML:  {before.outside_steps:,} -> {after.outside_steps:,}"
        if before.size_bytes and after.size_bytes:
            yield f"Size:  {Words.size(before.size_bytes)} -> {Words.size(after.size_bytes)}"
        for name, ms in after.times_ms.items():
            if name in before.times_ms and before.chips == after.chips and all(after.chips):
                yield f"Time of {name}:  {Words.digits(before.times_ms[name])} -> {Words.digits(ms)} ms"

    def _caveats(self) -> Iterator[str]:
        if not self.is_like_for_like:
            yield (
                f"The baseline is {self.before.basis_text} and this is {self.after.basis_text},"
                " so only what both can show is compared."
            )
        if not self.compares_causes:
            yield "Causes are not compared, since one of the two results can't show them."
        if self.before.version != self.after.version:
            yield f"The baseline was judged by version {self.before.version}, whose rules differ. Save it again."

    def gate(self) -> Remark:
        if not (self.compares_causes or self.shares):
            return Remark(1, "--no_regression can't judge: neither the causes nor the shares can be compared.")
        faults = [f"a new cause, {name}" for name in self.new]
        old_share, new_share = self.shares or (0, 0)
        if new_share < old_share - self.TOLERANCE:
            faults.append(f"a smaller share for the ANE, {Words.percent(old_share)} -> {Words.percent(new_share)}")
        if self.after.outside_steps > self.before.outside_steps:  # The shares leave these out.
            faults.append("more steps outside Core ML")
        if faults:
            return Remark(3, Words.join(" ", f"--no_regression not met: {'; '.join(faults)}.", *self._caveats()))
        return Remark(0, Words.join(" ", "--no_regression met.", *self._caveats()))


class Gate:
    """Judges one model for --min_ane and --min_ane_compute. Neither suspects nor our forecast count."""

    def __init__(self, model: ModelResult, accepts_static: bool) -> None:
        self.model = model
        self.accepts_static = accepts_static
        is_planned = all(graph.is_planned for graph in model.graphs if graph.ops)
        self.state = "on the ANE" if is_planned else "not ruled out for the ANE"
        self.work = "compute" if is_planned else "arithmetic"

    def min_ane(self, minimum: float) -> Remark:
        model = self.model
        if reason := self._obstacle():
            return Remark(1, f"--min_ane can't judge {model.name}: {reason}")
        every = Tally.of(model.graphs)
        on_ane = sum(AneShare.ops(graph).count for graph in model.graphs)
        total = every.count + len(model.outside)
        share = f"{on_ane:,} of {Words.count(total, 'op')} ({Words.percent(on_ane / total)}) {self.state}"
        if every.normal:
            share += f", counting {Words.count(every.normal.count, 'normal edge op')} as off it"
        remark = self._judge("--min_ane", minimum, on_ane / total, share)
        compute = AneShare.of(model.graphs)
        if remark.status == 0 and compute is not None and compute < 0.5:
            caveat = f"But that is only {Words.percent(compute)} of its {self.work}; see --min_ane_compute."
            return Remark(0, f"{remark.text} {caveat}")
        return remark

    def min_ane_compute(self, minimum: float) -> Remark:
        share = AneShare.of(self.model.graphs)
        reason = self._obstacle()
        if reason or share is None:
            reason = reason or "its ops have no cost to count."
            return Remark(1, f"--min_ane_compute can't judge {self.model.name}: {reason}")
        text = f"{Words.percent(share)} of its {self.work} {self.state}"
        if self.model.outside:
            text += f", not counting {Words.count(len(self.model.outside), 'step')} outside Core ML"
        return self._judge("--min_ane_compute", minimum, share, text)

    def _judge(self, flag: str, minimum: float, share: float, text: str) -> Remark:
        if 100 * share < minimum - 1e-9:
            return Remark(3, f"{flag} {minimum:g} not met: {self.model.name} has {text}.")
        if any(graph.has_range for graph in self.model.unplanned):
            text += ", though its range shape may keep it all off"
        return Remark(0, f"{flag} {minimum:g} met: {self.model.name} has {text}.")

    def _obstacle(self) -> str | None:
        """Why there is nothing to judge the model by."""
        for graph in self.model.graphs:
            if graph.facts.kind in KINDS_WITH_OPS and (reason := self._graph_obstacle(graph)):
                return reason
        return None if Tally.of(self.model.graphs) else "it has no ops to place."

    def _graph_obstacle(self, graph: Graph) -> str | None:
        if graph.is_planned:
            if not Tally(graph.ops).placed:
                return f"the plan of {graph.label} is empty."
            return "this Mac has no ANE." if self.model.machine.lacks_ane else None
        if any(other.source == "recorded" for other in self.model.graphs):
            return f"the recorded plan does not cover {graph.label}."
        if not self.accepts_static:
            return f"{graph.label} has no plan from Core ML. To gate on the static check, add --static."
        if graph.facts.kind == NEURAL_NETWORK or graph.facts.unreadable:
            return f"the static check can't judge the ops of {graph.label}."
        return None


# ---- 9. Rendering ----------------------------------------------------------------------------------------------------

# What the default report shows, so that it fits on a screen.
TOP_ROWS = 8
TOP_CAUSES = 4
TOP_METHODS = 4
TOP_STEPS = 12

# -- What a page is made of


class Lines(NamedTuple):
    """Sentences, one to a line. In Markdown, verbatim ones are a code block and the others a list or a paragraph."""

    rows: list[str]
    verbatim: bool = False


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    numbers: Sequence[int] = ()  # The columns that are aligned to the right.
    top: int | None = None  # Text shows only so many rows; Markdown folds a much longer table away.

    def columns(self, limit: int | None) -> Iterator[tuple[bool, list[str]]]:
        """Each column that is not empty: whether it has numbers, and its header and first cells."""
        for index, title in enumerate(self.header):
            if any(row[index] for row in self.rows):
                yield index in self.numbers, [title, *(row[index] for row in self.rows[:limit])]


class Entry(NamedTuple):
    title: str
    details: list[str]


class Entries(NamedTuple):
    """Numbered items, each with lines of its own."""

    rows: list[Entry]
    top: int | None = None


Block = Lines | Table | Entries


class Section(NamedTuple):
    title: str | None
    blocks: Sequence[Block]
    style: Literal["plain", "folded", "flush"] = "plain"  # Folded in Markdown; flush is not indented in text.

    @property
    def content(self) -> list[Block]:
        return [block for block in self.blocks if block.rows]


class Chain:
    """Writes a sequence with its repeats folded: a, b, a, b, c gives (a > b) x2 > c."""

    LONGEST_UNIT = 64

    @classmethod
    def text(cls, items: Sequence[str], limit: int | None = None) -> str:
        folded = list(cls._fold(items))
        text = " > ".join(folded[:limit])
        if limit and len(folded) > limit:
            text += f" > ... ({len(folded) - limit} more)"
        return text

    @classmethod
    def _fold(cls, items: Sequence[str]) -> Iterator[str]:
        start = 0
        while start < len(items):
            length, times = cls._longest_repeat(items, start)
            if times == 1:
                yield items[start]
            else:
                yield f"({cls.text(items[start : start + length])}) x{times}"
            start += length * times

    @classmethod
    def _longest_repeat(cls, items: Sequence[str], start: int) -> tuple[int, int]:
        best = (1, 1)
        for length in range(1, min(cls.LONGEST_UNIT, (len(items) - start) // 2) + 1):
            unit = items[start : start + length]
            times = 1
            while items[start + times * length : start + (times + 1) * length] == unit:
                times += 1
            if times > 1 and length * times > math.prod(best):
                best = (length, times)
        return best


# -- From the findings to sections


class GraphView:
    """What is shown of one graph by itself."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph = graph
        self.options = options

    def device_lines(self) -> Iterator[Lines]:
        """For a plan, these are byte for byte the lines of ExecuTorch's script of the same name."""
        every = Tally(self.graph.ops)
        if not self.graph.is_planned:
            yield from self._type_list("Refused op types:", every.refused)
            return
        placed = every.placed
        lines = []
        for device in DEVICES:
            if count := placed.on(device).count:
                lines.append(f"{device}: {count:5d} / {placed.count} ({100.0 * count / placed.count:5.1f}%)")
        yield Lines(lines or ["(no dispatched operations found)"], verbatim=True)
        yield from self._type_list("Non-ANE op types:", placed.off_ane)

    def _type_list(self, heading: str, ops: Tally) -> Iterator[Lines]:
        if self.options.show_non_ane and ops:
            counts = Counter(op.operator or op.type for op in ops.ops).most_common()
            yield Lines([heading, *(f"  {count:5d}  {name}" for name, count in counts)], verbatim=True)

    def op_table(self) -> Table:
        header = ["No.", "Op", "Output", "Tensor", "Device", "Forecast", "Cost", "Needs", "Module", "Refused because"]
        ops = self.graph.ops if self.options.show_ops else []
        return Table(header, list(itertools.starmap(self._op_row, enumerate(ops, 1))), (0, 6))

    def _op_row(self, number: int, op: Op) -> list[str]:
        cost = "" if op.cost is None else Words.percent(op.cost)
        device = op.device or ("-" if self.graph.is_planned else "")
        reason = op.core_ml_message or op.detail or op.reason
        if self.graph.is_planned and op.reason_source == "rules":
            reason = f"Likely: {reason}"
        cells = [op.output, op.tensor, device, op.forecast, cost, op.needs_chip, op.module, reason]
        return [str(number), op.type, *(cell or "" for cell in cells)]


class ModelView:
    """Where the ops of one model run. To add a line to a report, yield it from `lines` or from what that calls."""

    def __init__(self, model: ModelResult, findings: Findings, options: Options) -> None:
        self.model = model
        self.findings = findings
        self.options = options
        self.planned = model.planned
        self.static = model.unplanned

    def lines(self, with_counts: bool) -> Lines:
        """The counts are left out where a verdict or a summary gives them."""
        counts = self._counts() if with_counts else ()
        return Lines([*counts, *self._circumstances(), *self._routes(), *self._steps(), *self._extracted()])

    def _counts(self) -> Iterator[str]:
        verdict = self.findings.models[self.model]
        if self.planned:
            yield from self._planned_counts()
        elif any(graph.facts.kind in KINDS_WITH_OPS for graph in self.static):
            remedy = "" if self.model.machine.macos else " For that, run this on a Mac."
            yield f"Static check, not Core ML's plan.{remedy}"
        if verdict.refused_count:
            which = f" in the {Words.count(len(self.static), 'graph')} without a plan" if self.planned else ""
            yield f"Refused by the ANE{which}:  {verdict.refused_count}"
        if verdict.app_exclusion:
            yield verdict.app_exclusion
        if not self.model.graphs:
            yield verdict.text

    def _planned_counts(self) -> Iterator[str]:
        every = Tally.of(self.planned)
        ops, aside = ModelVerdict.without_normal(every.placed)
        if len(self.model.graphs) > 1 and ops:
            yield f"On the ANE:  {ops.on('ANE').count:,} of {Words.count(ops.count, 'op')}{aside}"
        elif ops.cost:
            shares = {device: ops.on(device).cost_share(ops) for device in DEVICES}
            listed = ", ".join(f"{device} {Words.percent(share)}" for device, share in shares.items() if share)
            yield f"Estimated compute:  {listed}{aside}"
        if unplaced := every.count - every.placed.count:
            yield f"Not counted:  {Words.count(unplaced, 'op')} with no device in the plan"

    def _circumstances(self) -> Iterator[str]:
        """Where a graph's plan is from, or what keeps it from having one, each said once."""
        for text, graphs in group_by(self.model.graphs, self._circumstance).items():
            if text and len(graphs) < len(self.model.graphs):
                yield f"{text} (in {Words.first_few([graph.short_label for graph in graphs], separator='; ')})"
            elif text:
                yield text

    @staticmethod
    def _circumstance(graph: Graph) -> str | None:
        if graph.source == "recorded":
            return "This plan is Core ML's, recorded elsewhere."
        if graph.failure:
            return f"No plan: {graph.failure.reason}"
        if graph.facts.kind not in KINDS_WITH_OPS:
            return f"A {graph.facts.kind} model has no ops to place, so there is no plan and no static check."
        if graph.facts.unreadable and not graph.is_planned:
            return f"Its ops could not be read: {graph.facts.defect}"
        return None

    def _routes(self) -> Iterator[str]:
        methods = [method for method in self.model.methods if Tally.of(method.graphs)]
        groups = group_by(methods, self._route)
        groups.pop("", None)
        for route, alike in list(groups.items())[: None if self.options.show_ops else TOP_METHODS]:
            yield route if len(methods) == 1 else f"{route} (in {Words.first_few([method.name for method in alike])})"

    def _route(self, method: MethodResult) -> str:
        graphs = [graph for graph in method.graphs if graph.ops]
        if all(graph.is_planned for graph in graphs):
            if not Tally.of(graphs).placed:
                return ""
            switches = sum(Tally(graph.ops).switches for graph in graphs)
            aside = f"  ({Words.count(switches, 'switch')})" if switches else ""
            return f"Route:  {self._chain(method)}{aside}"
        if all(graph in self.findings.forecasts for graph in graphs):
            is_close = any(self.findings.forecasts[graph].is_close_call for graph in graphs)
            aside = "  (a close call)" if is_close else ""
            return f"Our forecast for an M4:  {self._chain(method)}{aside}"
        obstacles = (Forecast.obstacle(graph) for graph in graphs if not graph.is_planned)
        if obstacle := next(filter(None, obstacles), None):
            return f"No forecast, since {obstacle}."
        return ""

    @staticmethod
    def _chain(method: MethodResult) -> str:
        stretches = []
        for step in method.steps or [Step("coreml", "", graph) for graph in method.graphs]:
            stretches += Tally(step.graph.ops).stretches if step.graph else ["outside"]
        return Chain.text(stretches, TOP_ROWS)

    def _steps(self) -> Iterator[str]:
        """A method that is one partition and nothing else reads like a package."""
        methods = [method for method in self.model.methods if len(method.steps) > 1 or method.outside]
        for chain, alike in group_by(methods, self._step_chain).items():
            yield f"Steps of {Words.first_few([method.name for method in alike])}:  {chain}"

    def _step_chain(self, method: MethodResult) -> str:
        if self.options.show_ops or len(method.steps) <= TOP_STEPS:
            return Chain.text([(step.graph and step.graph.part) or step.name for step in method.steps])
        # Without their numbers, repeated partitions fold.
        return Chain.text(["partition" if step.graph else step.name for step in method.steps], 2 * TOP_STEPS)

    def _extracted(self) -> Iterator[str]:
        if names := list(dict.fromkeys(name for graph in self.model.graphs for name in graph.extracted)):
            yield f"Kept by --extract:  {Words.first_few(names, 4)}"


class TypeTable:
    """The op types of a whole model by device."""

    HEAVY = 0.05

    def __init__(self, model: ModelResult) -> None:
        planned = model.planned
        self.ops = Tally.of(planned).placed or Tally.of(model.unplanned)
        self.has_costs = bool(self.ops.cost) and len(planned) == 1  # Each graph's costs are shares of that graph.

    def table(self, top: int | None) -> Table:
        columns = self._columns()
        groups = sorted(self.ops.by_type(), key=lambda group: self._rank(group[1]))
        rows = []
        for name, ops in groups:
            share = self._share(ops)
            counts = (str(pick(ops).count or ".") for pick in columns.values())
            rows.append([name, *counts, "" if share is None else Words.percent(share)])
        header = ["Op type", *columns, "Cost" if self.has_costs else "Arithmetic"]
        return Table(header, rows, range(1, len(header)), top)

    def _columns(self) -> dict[str, Callable[[Tally], Tally]]:
        if self.ops.placed:
            devices = DEVICES if self.ops.on("unknown") else DEVICES[:3]
            return {device: functools.partial(Tally.on, device=device) for device in devices}
        columns: dict[str, Callable[[Tally], Tally]] = {"Count": lambda ops: ops}
        if all(op.forecast for op in self.ops.ops):
            columns = {
                f"Forecast {device}": functools.partial(Tally.forecast_on, device=device) for device in FORECASTS
            }
        if self.ops.without_normal.refused:
            columns["Refused"] = lambda ops: ops.without_normal.refused
        return columns

    def _rank(self, ops: Tally) -> tuple[bool, ...]:
        """The heavy types come first, then the refused, then whatever else is off the ANE."""
        is_heavy = (self._share(ops) or 0) >= self.HEAVY
        return not is_heavy, not (is_heavy or ops.without_normal.refused), not (is_heavy or ops.elsewhere)

    def _share(self, ops: Tally) -> float | None:
        return ops.cost_share(self.ops) if self.has_costs else ops.flops_share(self.ops)


class SummaryView:
    """A row for each of several models."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings

    def section(self) -> Section:
        report = self.findings.report
        title = "Summary"
        if {graph.source for graph in report.graphs} == {"static"}:
            title += " (static check, not Core ML's plan)"
        header = ["Model", "Source", "Ops", "On ANE", "ANE compute", "Refused", "Outside", "Main cause"]
        return Section(title, [Table(header, list(map(self._row, report.models)), range(2, 7))])

    def _row(self, model: ModelResult) -> list[str]:
        ops = Tally.of(model.graphs).without_normal
        on_ane = compute = ""
        if ops.placed and not model.unplanned:  # Part of a model would mislead.
            share = AneShare.of(model.graphs)
            on_ane = str(ops.on("ANE").count)
            compute = "" if share is None else Words.percent(share)
        sources = " + ".join(sorted({graph.source for graph in model.graphs}))
        refused = str(ops.refused.count) if ops.judged else ""
        main = self.findings.models[model].main
        outside = str(len(model.outside) or "")
        return [model.name, sources, str(ops.count), on_ane, compute, refused, outside, main.name if main else ""]


class CauseView:
    """One cause: what it costs, where it is, where it comes from, and what to try."""

    EXAMPLES = 2

    def __init__(self, cause: Cause, report: Report) -> None:
        self.cause = cause
        self.report = report

    def entry(self, fix: str) -> Entry:
        if self.cause.kind == "excluded":
            return Entry(self._exclusion(), [f"Try: {fix}"])
        return Entry(f"{self._name()}: {self._cost()}", [*self._details(), f"Try: {fix}"])

    def _exclusion(self) -> str:
        cause = self.cause
        if len(self.report.models) > 1:
            return f"Excluded, in {cause.graph.model.name}: {cause.advice.reason}"
        if cause.advice in APP_EXCLUSIONS.values():  # The answer above has said why.
            return f"Excluded by {cause.name}"
        return f"Excluded: {cause.advice.reason}"

    def _name(self) -> str:
        cause = self.cause
        if cause.kind == "not chosen":
            return f"Not chosen (likely reason), {cause.name}"
        if cause.source == "likely" and cause.advice not in (UNEXPLAINED, OLD_FORMAT, NEEDS_MODEL):
            return f"Refused (likely reason), {cause.name}"
        return f"Refused, {cause.name}"

    def _cost(self) -> str:
        cause = self.cause
        text = Words.count(cause.op_count, "op")
        if cause.graph_count > 1:
            text += f" in {cause.graph_count:,} graphs"
        if cause.cost_share is not None:
            text += f", {Words.percent(cause.cost_share)} of the compute"
        elif cause.flops_share is not None:
            text += f", {Words.percent(cause.flops_share)} of the arithmetic"
        if len(self.report.models) > 1:
            text += f" of {cause.graph.label}"
        elif len(self.report.graphs) > 1:
            text += f" of {cause.graph.short_label}"
        return f"{text} (negligible)" if cause.is_negligible else text

    def _details(self) -> Iterator[str]:
        cause = self.cause
        if cause.source == "coreml":
            yield from (f"Core ML says: {message}" for message in cause.reasons[:2])
        elif not any(op.rule for op in cause.costliest) or cause.advice is RANGE_SHAPE:
            yield Words.sentence(cause.advice.reason)
        distinct = group_by(cause.costliest, lambda op: op.detail).values()
        for op, *_ in list(distinct)[: self.EXAMPLES]:
            yield Words.join(": ", op.place, op.detail or op.tensor) + "."
        if origin := self._origin():
            yield origin
        if cause.route_ms:
            before, after = map(Words.digits, cause.route_ms)
            yield f"Fixing it: about {before} -> {after} ms (from Core ML's estimates)"
        if (cause.forecast_moved or 0) > cause.op_count and not cause.is_negligible:
            yield f"Fixing it: by our forecast, {cause.forecast_moved:,} ops would move to the ANE."

    def _origin(self) -> str | None:
        cause = self.cause
        inputs = Words.first_few(cause.depends_on)
        if cause.origin == "constant":
            return "It depends on no input."
        if cause.origin == "shape":
            return f"It comes from the shape of {self._flexible_inputs() or 'a tensor'}."
        if cause.origin == "input":
            noun = "input" if len(cause.depends_on) == 1 else "inputs"
            return f"It comes from the {noun} {inputs}."
        if cause.origin == "values":
            return f"It comes from floats that depend on {inputs}."
        if cause.origin in Dataflow.INDEX_MAKERS and cause.advice in (INT32, GATHER_INDICES):
            aside = ", and the ops themselves cost next to nothing" if cause.is_cheap else ""
            return f"These indices come from {cause.origin}{aside}."
        if cause.origin not in (None, cause.costliest[0].type):
            return f"It comes from a {cause.origin} op."
        return None

    def _flexible_inputs(self) -> str:
        flexible = [feature for feature in self.cause.graph.facts.inputs if feature.is_flexible]
        culprits = [feature for feature in flexible if feature.name in self.cause.depends_on]
        return Words.first_few([feature.signature for feature in culprits or flexible])


class MeasurementsView:
    """The sections of --power, --benchmark and --trace."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.report = findings.report

    def sections(self) -> Iterator[Section]:
        warnings = Lines([f"Warning: {text}" for text in self.findings.warnings])
        if not self.findings.comparisons:
            yield Section("Power Check", [*self._power(), warnings])
            yield Section("Xcode's times", list(self._timings()))
        else:
            yield Section("Power Check", list(self._power()))
            yield Section("Compute Unit Comparison", list(self._timings()))
            yield Section("Fastest Config", [Lines(list(self._fastest())), warnings])
        if self.report.trace:
            yield Section("Trace", [self._trace(self.report.trace)])

    @staticmethod
    def _inputs(measurement: Measurement) -> str:
        inputs = [name + Words.dims(shape) if shape else name for name, shape in measurement.inputs.items()]
        return Words.first_few(inputs, 8) or "no inputs"

    def _power(self) -> Iterator[Block]:
        for measurement in self.report.measurements:
            if power := measurement.power:
                yield Lines(
                    [f"{measurement.label}, under {power.compute_units.upper()} with {self._inputs(measurement)}"]
                )
                states = {"Idle": power.idle_mw, "Predicting": power.busy_mw}
                rows = [[name, *self._milliwatts(readings)] for name, readings in states.items() if readings]
                yield Table(["Whole Mac", "ANE mW", "GPU mW", "CPU mW"], rows, range(1, 4))
                yield Lines([self.findings.power[measurement].text])

    @staticmethod
    def _milliwatts(readings: dict[str, float]) -> list[str]:
        return [f"{readings[device]:,.0f}" if device in readings else "" for device in DEVICES[:3]]

    def _timings(self) -> Iterator[Block]:
        for measurement in self.report.measurements:
            if measurement.timings:
                yield Lines([self._caption(measurement)])
                yield self._timing_table(measurement.timings)
        for comparison in self.findings.comparisons:
            if comparison.is_sum:
                yield Lines([f"{comparison.method.label}, the sum of its partitions"])
                yield self._timing_table(comparison.timings)
        if any(comparison.method.is_pte for comparison in self.findings.comparisons):
            yield Lines(["Only Core ML partitions are timed: the steps between them are left out."])

    def _caption(self, measurement: Measurement) -> str:
        method = measurement.graphs[0].method
        label = f"{method.label}, the whole pipeline" if method.is_pipeline else measurement.label
        first = measurement.timings[0]
        if first.is_xcodes:
            loads = first.loads_ms and f"; the median load took {Words.digits(median(first.loads_ms))} ms"
            return f"{label}, timed by Xcode in {Words.count(len(first.runs_ms), 'run')}{loads or ''}"
        caption = f"{label}, timed with {self._inputs(measurement)}"
        if runs := max(len(timing.runs_ms) for timing in measurement.timings):
            by_wall = any(timing.clock == "wall" for timing in measurement.timings)
            clock = "the wall clock" if by_wall else "Core ML's clock"
            caption += f"; {Words.count(runs, 'run')} each, by {clock}"
        return caption

    @staticmethod
    def _timing_table(timings: list[Timing]) -> Table:
        best = min((timing.ms for timing in timings if timing.ms), default=1)
        rows = []
        for timing in timings:
            times = (timing.median_ms, timing.min_ms, timing.max_ms, timing.load_ms)
            cells = ("" if ms is None else Words.digits(ms) for ms in times)
            relative = f"{timing.ms / best:.2f}x" if timing.ms else ""
            rows.append([timing.compute_units.upper(), *cells, relative, timing.error or ""])
        header = ["Compute units", "Median ms", "Min ms", "Max ms", "First load ms", "Relative", "Failed because"]
        return Table(header, rows, range(1, 6))

    def _fastest(self) -> Iterator[str]:
        for comparison in self.findings.comparisons:
            if not comparison.fastest:
                continue
            line = f"Fastest Config: {comparison.fastest.upper()}"
            if comparison.speedup_over_all and comparison.fastest != "all":
                line += f" ({comparison.speedup_over_all:.2f}x faster than ALL)"
            if len(self.findings.comparisons) > 1:
                line += f" for {comparison.method.label}"
            yield line
            yield from (verdict.text for verdict in comparison.verdicts)

    @staticmethod
    def _trace(trace: Trace) -> Lines:
        return Lines(
            [
                f"Recorded with {trace.template}. Open it in Instruments: `open {shlex.quote(trace.path)}`",
                "Look at the Neural Engine track: a gap inside a prediction is time spent off the ANE.",
                "In an ML program's call stacks, E5RT::Ops::BnnsCpuInferenceOperation is the CPU, and"
                " E5RT::Ops::MpsGraphInferenceOperation the GPU.",
                "In a neural network's, Espresso::BNNSEngine is the CPU, Espresso::MPSEngine the GPU, and"
                " H11ANEServicesThread the ANE.",
            ]
        )


class AboutView:
    """The models, the machine and the command."""

    def __init__(self, report: Report) -> None:
        self.report = report

    def machine_lines(self) -> list[str]:
        models = self.report.models or [ModelResult("", machine=self.report.machine)]
        users = group_by(models, self._machine_line)
        if len(users) == 1:
            return [f"Machine: {line}" for line in users]
        return [
            f"Machine of {Words.first_few([model.name for model in group])}: {line}" for line, group in users.items()
        ]

    def _machine_line(self, model: ModelResult) -> str:
        machine = model.machine
        units = next(filter(None, (graph.asked_units for graph in model.graphs)), None)
        hardware = ", ".join(self._hardware(machine)) or "not recorded"
        return Words.join("; ", hardware, units, machine.coremltools and f"coremltools {machine.coremltools}")

    @staticmethod
    def _hardware(machine: Machine) -> Iterator[str]:
        yield from filter(None, (machine.device, machine.os, machine.chip))
        if machine.memory_bytes:
            yield f"{machine.memory_bytes / 2**30:.0f} GB"
        if machine.macos:
            yield Words.join(" ", f"macOS {machine.macos}", machine.build and f"({machine.build})")
        elif machine.system:
            yield f"{machine.system}, not a Mac"
        flags = {"virtual machine": machine.virtual, "Rosetta": machine.rosetta, "no ANE": machine.lacks_ane}
        yield from (flag for flag, holds in flags.items() if holds)

    def model_lines(self) -> Iterator[str]:
        for model in self.report.models:
            if facts := list(dict.fromkeys(filter(None, self._facts(model)))):
                title = "Model" if len(self.report.models) == 1 else model.name
                yield f"{title}: {Words.first_few(facts, 10, '; ')}"

    @staticmethod
    def _facts(model: ModelResult) -> Iterator[str | None]:
        if model.size_bytes is not None:
            yield Words.size(model.size_bytes)
        every = [graph.facts for graph in model.graphs]
        if weights := list(dict.fromkeys(storage for facts in every for storage in facts.weights)):
            yield f"weights {Words.first_few(weights, separator=' + ')}"
        for facts in every:
            yield facts.opset and f"opset {facts.opset}"
            yield Words.join(", ", *facts.converter, facts.export_route)
            yield facts.app_compute_units and f"compute_units={facts.app_compute_units}"

    def interface_lines(self, limit: int, pattern: str) -> Iterator[str]:
        """The inputs, states and outputs of each method, at most `limit` of each, written into a pattern."""
        methods = [method for method in self.report.methods if method.graphs]
        for method in methods:
            whose = f" of {method.label}" if len(methods) > 1 else ""
            first = method.graphs[0]
            groups = {
                "Inputs": [feature.signature for feature in first.facts.inputs if not feature.is_state],
                "States": [feature.signature for graph in method.graphs for feature in graph.states],
                "Outputs": method.graphs[-1].facts.outputs,
            }
            for title, texts in groups.items():
                if texts:
                    yield f"{title}{whose}: {Words.first_few(list(map(pattern.format, texts)), limit)}"

    def command_blocks(self) -> list[Block]:
        report = self.report
        versions = {PROGRAM: report.version, "coremltools": report.machine.coremltools, "Python": report.machine.python}
        used = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
        return [Lines([report.command] if report.command else [], verbatim=True), Lines([used])]


class Page:
    """The order of the sections: what changed, the answer, the causes, the measurements, the machine."""

    def __init__(self, findings: Findings, options: Options) -> None:
        self.findings = findings
        self.report = findings.report
        self.options = options
        self.about = AboutView(self.report)
        self.next_steps = NextSteps(findings).beside_the_causes()
        self.graphs = [GraphView(graph, options) for graph in self.report.graphs]
        self.models = [ModelView(model, findings, options) for model in self.report.models]

    def text_sections(self) -> Iterator[Section]:
        yield self._changes()
        if len(self.models) == 1:
            yield from self._text_of_one(self.models[0])
        elif self.models:
            yield from self._several()
            yield Section("Findings", self._causes(TOP_CAUSES))
            yield from self._graph_sections()
        yield from MeasurementsView(self.findings).sections()
        yield Section("Not done", [Lines(self.report.errors)])
        verdict = [f"Verdict: {self.findings.measured_verdict}"] if self.findings.signs else []
        steps = [f"Next: {step}" for step in self.next_steps]
        yield Section(None, [Lines(verdict + steps), Lines(list(self._text_footer()))], "flush")

    def _text_of_one(self, view: ModelView) -> Iterator[Section]:
        """A plan of one graph opens as ExecuTorch's script does."""
        answer = [view.lines(with_counts=True), self._type_table(view), *self._causes(TOP_CAUSES)]
        if len(self.graphs) != 1:
            yield Section(view.model.name, answer)
            yield from self._graph_sections()
            return
        (only,) = self.graphs
        if only.graph.is_planned:
            yield Section(only.graph.label, [*only.device_lines(), *answer, only.op_table()])
        else:
            yield Section(view.model.name, [*answer, *only.device_lines(), only.op_table()])

    def _text_footer(self) -> Iterator[str]:
        if len(self.models) == 1:
            yield from self.about.model_lines()
        if len([method for method in self.report.methods if method.graphs]) == 1:
            yield from self.about.interface_lines(3, "{}")
        yield from self.about.machine_lines()

    def markdown_sections(self) -> Iterator[Section]:
        yield self._changes()
        yield Section(None, [Lines([f"Verdict: {self.findings.verdict}"] if self.findings.verdict else [])])
        is_one = len(self.models) == 1
        facts = [*self.models[0].lines(with_counts=False).rows, *self.about.model_lines()] if is_one else []
        yield Section(None, [Lines([*facts, *self.about.machine_lines()])])
        yield Section("Not done", [Lines(self.report.errors)])
        yield Section("Findings", self._causes(2 * TOP_CAUSES))
        yield Section("Next", [Lines(self.next_steps)])
        if is_one:
            device_lines = list(self.graphs[0].device_lines()) if len(self.graphs) == 1 else []
            yield Section("Op types", [*device_lines, self._type_table(self.models[0])])
        elif self.models:
            summary, *models = self._several()
            yield summary
            yield from (section._replace(style="folded") for section in models)
        yield from self._markdown_graphs()
        yield from MeasurementsView(self.findings).sections()
        details = [*([] if is_one else self.about.model_lines()), *self.about.interface_lines(6, "`{}`")]
        yield Section("Inputs, outputs and command", [Lines(details), *self.about.command_blocks()], "folded")

    def _markdown_graphs(self) -> Iterator[Section]:
        """The device lines of all the graphs fold into one block, and each table of ops by itself."""
        lines = []
        for view in self.graphs if len(self.graphs) > 1 else ():
            if rows := [f"  {row}" for block in view.device_lines() for row in block.rows]:
                lines += [f"=== {view.graph.label} ===", *rows]
        yield Section("Each graph", [Lines(lines, verbatim=True)], "folded")
        for view in self.graphs:
            yield Section(f"Every op of {view.graph.label}", [view.op_table()], "folded")

    def _changes(self) -> Section:
        changes = self.findings.changes
        if changes is None:
            return Section(None, [])
        return Section(f"Changes since {changes.before.name}, in {changes.after.basis_text}", [Lines(changes.lines())])

    def _several(self) -> Iterator[Section]:
        yield SummaryView(self.findings).section()
        for view in self.models:
            tables = [self._type_table(view)] if self.options.show_ops else []
            yield Section(view.model.name, [view.lines(with_counts=False), *tables])

    def _graph_sections(self) -> Iterator[Section]:
        for view in self.graphs:
            yield Section(view.graph.label, [*view.device_lines(), view.op_table()])

    def _type_table(self, view: ModelView) -> Table:
        return TypeTable(view.model).table(None if self.options.show_ops else TOP_ROWS)

    def _causes(self, top: int) -> list[Block]:
        findings = self.findings
        entries = []
        numbers: dict[str, int] = {}  # Of the first cause that has each fix.
        for number, cause in enumerate(findings.real_causes, 1):
            first = numbers.setdefault(cause.fix, number)
            entries.append(CauseView(cause, self.report).entry(cause.fix if first == number else f"as for {first}."))
        named = {cause.advice for cause in findings.causes}
        lines = [f"Suspect: {findings.word(note)}" for note in findings.suspects if note.advice not in named]
        lines += [f"Note: {text}" for text in findings.note_texts]
        return [Entries(entries, None if self.options.show_ops else top), Lines(lines)]


# -- Writers


def visible(text: str, limit: int = 2_000) -> str:
    text = Words.printable(text[: limit + 1])
    if len(text) <= limit:
        return text
    return text[: limit - 3] + "..."


class TextWriter:
    WIDEST_COLUMN = 80

    @classmethod
    def write(cls, sections: Iterable[Section]) -> str:
        text = "\n".join(paragraph for section in sections for paragraph in cls._paragraphs(section))
        if text.startswith("==="):  # ExecuTorch's script puts an empty line before each heading.
            return "\n" + text
        return text

    @classmethod
    def _paragraphs(cls, section: Section) -> list[str]:
        indent = "" if section.style == "flush" else "  "
        paragraphs = ["".join(f"{indent}{line}\n" for line in cls._block(block)) for block in section.content]
        if paragraphs and section.title:
            paragraphs[0] = f"=== {visible(section.title)} ===\n{paragraphs[0]}"
        return paragraphs

    @classmethod
    def _block(cls, block: Block) -> Iterator[str]:
        if isinstance(block, Lines):
            yield from map(Words.printable, block.rows)
            return
        if isinstance(block, Table):
            yield from cls._table(block)
        else:
            yield from cls._entries(block)
        if block.top and len(block.rows) > block.top:
            yield f"... and {len(block.rows) - block.top} more (--show_ops lists every op)"

    @staticmethod
    def _entries(entries: Entries) -> Iterator[str]:
        for number, entry in enumerate(entries.rows[: entries.top], 1):
            yield f"{number}. {visible(entry.title)}"
            yield from (f"   {visible(line)}" for line in entry.details)

    @classmethod
    def _table(cls, table: Table) -> Iterator[str]:
        columns = []
        for has_numbers, texts in table.columns(table.top):
            cells = list(map(visible, texts))
            width = min(max(map(len, cells)), cls.WIDEST_COLUMN)
            align = str.rjust if has_numbers else str.ljust
            columns.append([align(cell, width) for cell in cells])
        for row in zip(*columns, strict=True):
            yield "   ".join(row).rstrip()


class Markup:
    """Keeps text from being taken for GitHub's markup, a mention or a link."""

    RISKY = r"""(?x)[`*~$\\\[\]<@#&]                # Markup, maths, HTML, mentions and issue numbers.
        | (?<![^\W_])_ | _(?![^\W_])        # An underscore that is not inside a word.
        | :[\w+-]+: | :// | www\. | (?i:gh)-\d   # Emoji, links and issue numbers."""
    PIECE = r"(?P<opening>\(?)`(?P<code>[^`]+)`(?=[.,;:)]*(?:\s|$))|\S+"  # A code span, or a word.
    BLOCK_START = r"^(\d+(?=[.)](?: |$))|(?=[-+>=]))"  # It would open a list or a quote.

    @classmethod
    def inline(cls, text: str) -> str:
        """Put each risky word into a code span."""
        protected = re.sub(cls.PIECE, cls._protect, visible(text).strip())
        return re.sub(cls.BLOCK_START, r"\1\\", protected)

    @classmethod
    def _protect(cls, piece: re.Match[str]) -> str:
        if piece["code"]:
            return piece["opening"] + cls._code(piece["code"])
        word = piece[0].rstrip(".,;")
        if "(" not in word:
            word = word.rstrip(")")
        if re.search(cls.RISKY, word) and word.strip("()") != "<0.1%":
            return cls._code(word) + piece[0].removeprefix(word)
        return piece[0].replace("<", "&lt;")

    @classmethod
    def _code(cls, text: str) -> str:
        fence = cls.fence(text, 1)
        if "`" in text:
            text = f" {text} "
        return f"{fence}{text}{fence}"

    @staticmethod
    def fence(text: str, least: int) -> str:
        longest_run = max(map(len, re.findall("`+", text)), default=0)
        return "`" * max(least, longest_run + 1)

    @staticmethod
    def folded(summary: str, body: str) -> str:
        """GitHub reads no Markdown in a summary, and makes no mention or link inside <code>."""
        return f"<details><summary><code>{html.escape(visible(summary))}</code></summary>\n\n{body}\n\n</details>"


class MarkdownWriter:
    """Writes at most `keep` folded sections, and as many rows of each block."""

    GITHUB_LIMIT = 65_000  # A comment takes 65,536 characters; the rest is left for the user's own words.

    def __init__(self, keep: int) -> None:
        self.keep = keep

    @classmethod
    def write(cls, title: str, sections: list[Section]) -> str:
        """Write it all if it fits in a GitHub comment, or else ever fewer rows."""
        heading = f"## CoreML Profile: {Markup.inline(title)}"
        for keep in (2000, 500, 100, 24, 6, 1):
            text = "\n\n".join([heading, *cls(keep)._sections(sections)])
            if len(text.encode()) < cls.GITHUB_LIMIT:
                return text + "\n"
        return "\n\n".join([heading, *cls(1)._sections(sections[:1])]) + cls._cut(len(sections) - 1, "section") + "\n"

    @staticmethod
    def _cut(number: int, what: str) -> str:
        if number <= 0:
            return ""
        return f"\n\n*Cut to fit GitHub's limit: {Words.count(number, what)}. `--json` has it all.*"

    def _sections(self, sections: list[Section]) -> Iterator[str]:
        folded = 0
        for section in filter(lambda section: section.content, sections):
            if section.style == "folded":
                folded += 1
                if folded <= self.keep:
                    yield Markup.folded(section.title or "", self._body(section))
            elif section.title:
                yield f"### {Markup.inline(section.title)}\n\n{self._body(section)}"
            else:
                yield self._body(section)
        if folded > self.keep:
            yield self._cut(folded - self.keep, "more folded section").lstrip()

    def _body(self, section: Section) -> str:
        blocks = section.content
        parts = list(map(self._block, blocks[: self.keep + TOP_ROWS]))
        return "\n\n".join(parts) + self._cut(len(blocks) - len(parts), "more block")

    def _block(self, block: Block) -> str:
        rest = self._cut(len(block.rows) - self.keep, "more row")
        if isinstance(block, Lines):
            return self._lines(block) + rest
        if isinstance(block, Entries):
            return self._entries(block) + rest
        return self._table(block, rest)

    def _lines(self, block: Lines) -> str:
        lines = block.rows[: self.keep]
        if block.verbatim:
            text = "\n".join(map(visible, lines))
            fence = Markup.fence(text, 3)
            return f"{fence}text\n{text}\n{fence}"
        if len(block.rows) == 1:
            return Markup.inline(lines[0])
        return "\n".join(f"- {Markup.inline(line)}" for line in lines)

    def _entries(self, block: Entries) -> str:
        items = []
        for number, entry in enumerate(block.rows[: self.keep], 1):
            title = f"{number}. **{Markup.inline(entry.title)}**"
            items.append("\n    - ".join([title, *map(Markup.inline, entry.details)]))
        shown = items[: block.top]
        text = "\n".join(shown)
        if more := items[len(shown) :]:
            text += "\n\n" + Markup.folded(Words.count(len(more), "more cause"), "\n".join(more))
        return text

    def _table(self, table: Table, rest: str) -> str:
        columns = []
        for has_numbers, texts in table.columns(self.keep):
            title, *cells = (Markup.inline(visible(text, 600)).replace("|", "\\|") for text in texts)
            columns.append([title, "--:" if has_numbers else "---", *cells])
        text = "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)) + rest
        if table.top is None or len(table.rows) <= 2 * table.top:
            return text
        titles = ", ".join(column[0] for column in columns)
        return Markup.folded(f"{Words.count(len(table.rows), 'row')}: {titles}", text)


class JsonWriter:
    """The report in schema 1, plus its findings, which are for programs and are worked out anew on reading."""

    @classmethod
    def write(cls, findings: Findings) -> str:
        data = Schema1.flatten(findings.report) | {"findings": cls._findings(findings)}
        text = io.StringIO()  # dumps would hold every piece of the text at once, at several times its size.
        json.dump(data, text, default=vars, indent=1)
        text.write("\n")
        return text.getvalue()

    @classmethod
    def _findings(cls, findings: Findings) -> dict[str, object]:
        return {
            "verdict": findings.verdict,
            "causes": list(map(cls._cause, findings.causes)),
            "suspects": list(map(cls._suspect, findings.suspects)),
            "notes": findings.note_texts,
            "comparisons": list(map(cls._comparison, findings.comparisons)),
            "power": {measurement.label: verdict.text for measurement, verdict in findings.power.items()},
            "warnings": findings.warnings,
            "close_calls": [graph.label for graph, forecast in findings.forecasts.items() if forecast.is_close_call],
            "changes": findings.changes and cls._changes(findings.changes),
            "recommendation": NextSteps(findings).with_the_first_fix(),
        }

    @staticmethod
    def _cause(cause: Cause) -> dict[str, object]:
        return {
            "kind": cause.kind,
            "name": cause.name,
            "reasons": cause.reasons,
            "source": cause.source,
            "fix": cause.fix,
            "graph": cause.graph.label,
            "op_count": cause.op_count,
            "costliest": cause.costliest,
            "origin": cause.origin,
            "depends_on": cause.depends_on,
            "graph_count": cause.graph_count,
            "cost_share": cause.cost_share,
            "flops_share": cause.flops_share,
            "route_ms": cause.route_ms,
            "loss_ms": cause.loss_ms,
            "weight": cause.weight,
            "negligible": cause.is_negligible,
            "forecast_moved": cause.forecast_moved,
        }

    @staticmethod
    def _changes(changes: Changes) -> dict[str, object]:
        return {"fixed": changes.fixed, "new": changes.new, "remaining": changes.remaining, "lines": changes.lines()}

    @staticmethod
    def _suspect(note: Note) -> dict[str, object]:
        return {"name": note.advice.name, "graph": note.graph.label, "detail": note.detail, "fix": note.fix}

    @staticmethod
    def _comparison(comparison: Comparison) -> dict[str, object]:
        return {
            "label": comparison.method.label,
            "timings": comparison.timings,
            "fastest": comparison.fastest,
            "speedup_over_all": comparison.speedup_over_all,
            "verdicts": [verdict.text for verdict in comparison.verdicts],
            "recommendation": comparison.recommendation,
        }


def render(findings: Findings, options: Options) -> str:
    if options.format == "json":
        return JsonWriter.write(findings)
    page = Page(findings, options)
    if options.format == "text":
        return TextWriter.write(page.text_sections())
    title = Words.first_few([model.name for model in findings.report.models]) or "trace"
    return MarkdownWriter.write(title, list(page.markdown_sections()))


# ---- 10. The command and the library ---------------------------------------------------------------------------------


class Arguments:
    """The command line, to Options and back."""

    @classmethod
    def parse(cls, argv: list[str]) -> Options:
        split = argv.index("--") if "--" in argv else len(argv)
        flags = [re.sub(r"^--([a-z_-]+)", cls._spelling, word) for word in argv[:split]]
        parser = cls._parser()
        parsed = vars(parser.parse_intermixed_args(flags))
        given = {key: value for key, value in parsed.items() if value is not None and value is not False}
        given["models"] = given.get("models", []) + given.pop("model_path")
        options = Options(**given, given=frozenset(given))
        if options.trace:
            options.trace_command = argv[split + 1 :]
        else:
            options.models += argv[split + 1 :]
        for complaint in cls._complaints(options):
            parser.error(complaint)
        return options

    @staticmethod
    def _spelling(flag: re.Match[str]) -> str:
        """Take dashes for underscores, and keep the abbreviations that later flags have made ambiguous."""
        name = flag[1].replace("-", "_")
        for released, shortest in (("min_ane", "mi"), ("power", "p"), ("benchmark", "b")):
            if name.startswith(shortest) and released.startswith(name):
                return f"--{released}"
        return f"--{name}"

    @staticmethod
    def _complaints(options: Options) -> Iterator[str]:
        about_models = {"benchmark", "power", "plan", "baseline", "min_ane", "min_ane_compute"}
        needs_model = options.given & about_models or not options.trace_command
        if needs_model and not options.models:
            yield "give a MODEL, such as a .pte, .mlpackage or .mlmodelc"
        if "" in (*options.models, options.save, options.extract, options.trace, options.plan, options.baseline):
            yield "a path is empty"
        if options.static and options.measurements:
            yield "--static runs no Core ML, so it can't go with --benchmark, --power or --trace"
        if options.plan and (options.measurements or options.given & {"static", "compute_units"}):
            yield "--plan is the plan, so it can't go with --static, --compute_units, --benchmark, --power or --trace"
        if options.no_regression and not options.baseline:
            yield "--no_regression needs --baseline"
        if (options.shape or options.inputs) and not options.measurements:
            yield "--shape and --inputs need --benchmark, --power or --trace; a plan is of the default shape"
        if options.trace and not options.trace.rstrip("/").endswith(".trace"):
            yield f"--trace needs a name that ends in .trace, such as {options.trace.rstrip('/')}.trace"

    @classmethod
    def _parser(cls) -> argparse.ArgumentParser:
        parser = argparse.ArgumentParser(
            prog=PROGRAM,
            usage="%(prog)s MODEL... [options]",
            description=__doc__,
            epilog="Each flag also answers to its dashed spelling, such as --compute-units.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        percent = cls._number(float, 0, 100, unit="%")
        seconds = cls._number(float, 0.1, 10**6)
        add = parser.add_argument
        add("models", nargs="*", metavar="MODEL", help="what to analyse")
        add("--model_path", action="append", default=[], metavar="MODEL", help="the same as MODEL")
        add("--compute_units", choices=UNITS, type=str.lower, help="what the plan may use (default: cpu_and_ne)")
        add("--function", metavar="NAME", help="only this function or .pte method")
        add("--static", action="store_true", help="check the file without Core ML")
        add("--plan", metavar="FILE", help="take the plan from Xcode's performance report, or an analytics.mil")
        add("--baseline", metavar="BEFORE", help="say what changed since a saved report or an earlier model")
        add("--timeout", type=seconds, metavar="SECONDS", help="for each piece of work (default: 900)")
        add("--version", action="version", version=f"{PROGRAM} {__version__}")
        add = parser.add_argument_group("gates, which exit 3 if not met").add_argument
        add("--min_ane", type=percent, metavar="PERCENT", help="at least this share of the ops is on the ANE")
        add("--min_ane_compute", type=percent, metavar="PERCENT", help="at least this share of the compute is")
        add("--no_regression", action="store_true", help="no new cause and no smaller share since --baseline")
        output = parser.add_argument_group("output")
        add = output.add_mutually_exclusive_group().add_argument
        add("--markdown", action="store_const", const="markdown", dest="format", help="the form for a GitHub issue")
        add("--json", action="store_const", const="json", dest="format", help="the form for programs")
        add = output.add_argument
        add("--show_non_ane", action="store_true", help="list the op types that are off the ANE")
        add("--show_ops", action="store_true", help="list every op, in order")
        add("--save", metavar="FILE.json", help="also write the JSON, which can be given back as MODEL")
        add("--extract", metavar="DIR", help="keep the extracted and compiled models")
        add = parser.add_argument_group("measurements, on a Mac").add_argument
        add("--benchmark", action="store_true", help="time predictions under each compute unit")
        add(
            "--warmup",
            type=cls._number(int, 0, 10**6),
            metavar="N",
            help="untimed predictions (default: 3, and a second of them)",
        )
        add("--iterations", type=cls._number(int, 1, 10**6), metavar="N", help="timed predictions (default: 10)")
        add("--shape", type=cls._shape, action="append", metavar="NAME=1,3,224,224", help="an input's shape")
        add("--inputs", metavar="FILE.npz", help="input values by name (default: seeded values)")
        add("--power", action="store_true", help="sample ANE power while predicting (needs sudo)")
        add("--trace", metavar="OUT.trace", help="record an Instruments trace; end with `-- COMMAND...` to trace that")
        return parser

    @staticmethod
    def _number(kind: Callable[[str], float], low: float, high: float, unit: str = "") -> Callable[[str], float]:
        def parse(text: str) -> float:
            with suppress(ValueError):
                value = kind(text.removesuffix(unit))
                if low <= value <= high:
                    return value
            noun = "whole number" if kind is int else "number"
            raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} from {low} to {high:,}")

        return parse

    @staticmethod
    def _shape(text: str) -> tuple[str, list[int]]:
        size = r"0*[1-9]\d{0,9}"
        match = re.fullmatch(rf"(.+)=[(\[]?({size}(?: *[,x] *{size})*),?[)\]]?", text)
        if not match:
            raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=1,3,224,224")
        return match[1], list(map(int, re.findall(r"\d+", match[2])))

    @staticmethod
    def quote(options: Options, aliases: dict[str, str]) -> str:
        """The command as a report quotes it: what shaped the result, with file names in place of paths."""
        names = {path: aliases.get(path) or Privacy.path(path) for path in options.paths}
        words = [PROGRAM, *map(names.__getitem__, options.models)]
        defaults = vars(Options())
        planning = ("compute_units", "function", "static", "min_ane", "min_ane_compute", "no_regression", "timeout")
        for flag in (*planning, "benchmark", "warmup", "iterations", "power"):
            value = vars(options)[flag]
            if value is True:
                words.append(f"--{flag}")
            elif value != defaults[flag]:
                words += [f"--{flag}", str(value).removesuffix(".0")]
        for name, shape in options.shape:
            words += ["--shape", f"{name}={Words.dims(shape)[1:-1]}"]
        paths = {"--plan": options.plan, "--baseline": options.baseline, "--inputs": options.inputs}
        paths |= {"--trace": options.trace, "--": next(iter(options.trace_command), None)}
        for flag, path in paths.items():
            if path:
                words += [flag, names[path]]
        return shlex.join(words)


class Outputs:
    """Where the report goes. Nothing of the user's is overwritten, and no model is written into."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def check(self) -> None:
        """Find out before the long work that an output can't be written, or would change an input."""
        for flag, path in (("--save", self.options.save), ("--trace", self.options.trace)):
            if path:
                self._require_outside_models(flag, path)
                self._require_new(flag, path)
        if self.options.extract:
            self._require_outside_models("--extract", self.options.extract)

    def _require_outside_models(self, flag: str, path: str) -> None:
        inputs = list(map(os.path.realpath, filter(None, (*self.options.models, self.options.baseline))))
        target = Path(os.path.realpath(path))
        for folder in (target, *target.parents):
            if os.access(folder, os.R_OK) and folder.is_dir() and any(map(folder.is_relative_to, inputs)):
                require(Format.of(folder) is FOLDER, f"{flag} would write inside {folder.name}. Choose another path.")

    def _require_new(self, flag: str, path: str) -> None:
        if os.path.lexists(path):
            raise ComputePlanError(f"{path} already exists, and {flag} never overwrites. Use a new name.")
        folder = os.path.dirname(os.path.realpath(path))
        will_be_made = self.options.extract and folder == os.path.realpath(self.options.extract)
        is_writable = os.path.isdir(folder) and os.access(folder, os.W_OK)
        require(is_writable or will_be_made, f"{flag} can't write {path}: its folder is missing or read-only.")

    @staticmethod
    def save(path: Path, text: str) -> None:
        with path.open("x", encoding="utf-8") as file:
            try:
                file.write(text)
                file.flush()
            except BaseException:
                path.unlink()
                raise

    @staticmethod
    def show(text: str) -> None:
        """Print as UTF-8 whatever the locale, since the report is for pasting. A reader such as `head` may leave."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        try:
            print(text, end="", flush=True)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
            if error.errno != errno.EPIPE:
                raise

    @staticmethod
    def tell(message: str) -> None:
        try:
            print(f"{PROGRAM}: {Words.printable(message)}", file=sys.stderr)
        except OSError:
            sys.stderr = io.StringIO()  # Or Python's flush at exit would fail too, and change the exit status.


STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")  # Windows lacks the last.


class Command:
    """One run of the command."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.cleanup = ExitStack()
        self.collector = Collector(options, self.cleanup)
        self.report = self.collector.report
        self.problems = self.collector.problems
        self.was_interrupted = False

    def run(self) -> int:
        Outputs(self.options).check()
        self._collect()
        self.report.command = self.report.command or Arguments.quote(self.options, self.collector.aliases)
        findings = Findings(self.report, self.options)
        if self.report.models or self.report.trace:
            self._deliver(findings)
        remarks = list(self._remarks(findings))
        for remark in remarks:
            Outputs.tell(remark.text)
        if self.was_interrupted:
            return 130
        return min((remark.status for remark in remarks if remark.status), default=0)

    def _collect(self) -> None:
        try:
            with self._on_stop_signals(signal.default_int_handler):
                self.collector.collect()
                if self.options.baseline and self.report.models:
                    self._collect_baseline(self.options.baseline)
        except KeyboardInterrupt:
            self.problems.add("Interrupted, so the report has only what had finished.")
            self.was_interrupted = True
        finally:
            with self._on_stop_signals(signal.SIG_IGN):
                self.cleanup.close()

    def _collect_baseline(self, path: str) -> None:
        self.report.baseline = None
        with self.problems.attempt("read --baseline"):
            with reading(f"--baseline {path}"):
                options = self.options.for_baseline(path)
            earlier = Collector(options, self.cleanup)
            earlier.collect()
            self.collector.aliases |= earlier.aliases
            for text in earlier.problems.texts:
                self.problems.add(f"In --baseline: {text}")
            if earlier.report.models:
                name = earlier.aliases.get(path) or Privacy.path(path)
                self.report.baseline = replace(Snapshots(Findings(earlier.report, options)).take(), name=name)

    @staticmethod
    @contextmanager
    def _on_stop_signals(handler: Callable[[int, Any], Any] | signal.Handlers) -> Iterator[None]:
        """Handle Ctrl-C, a closed terminal and a polite kill alike. A signal that is ignored, as by nohup, stays so."""
        with ExitStack() as restore:
            numbers = [getattr(signal, name) for name in STOP_SIGNALS if hasattr(signal, name)]
            for number in numbers:
                if signal.getsignal(number) != signal.SIG_IGN and threading.current_thread() is threading.main_thread():
                    restore.callback(signal.signal, number, signal.signal(number, handler))
            yield

    def _deliver(self, findings: Findings) -> None:
        if self.options.save:
            with self.problems.attempt(f"write {self.options.save}"):
                Outputs.save(Path(self.options.save), JsonWriter.write(findings))
        with self.problems.attempt("print the report"):
            Outputs.show(render(findings, self.options))

    def _remarks(self, findings: Findings) -> Iterator[Remark]:
        options = self.options
        report = self.report
        yield from (Remark(1, text) for text in self.problems.texts)
        for gate in (Gate(model, options.static) for model in report.models):
            if options.min_ane is not None:
                yield gate.min_ane(options.min_ane)
            if options.min_ane_compute is not None:
                yield gate.min_ane_compute(options.min_ane_compute)
        if options.no_regression and findings.changes and report.models:
            yield findings.changes.gate()
        yield from (Remark(0, hint) for hint in self._hints())

    def _hints(self) -> Iterator[str]:
        options = self.options
        report = self.report
        has_kept = any(graph.extracted for graph in report.graphs)
        if self.collector.workspace.extract_folder and not self.problems.texts and not has_kept:
            yield "--extract had nothing to keep: nothing was embedded in a .pte or a zip, or compiled."
        if report.trace and options.trace and os.path.dirname(options.trace):  # The report leaves out its folder.
            yield f"to see the trace, run: open {shlex.quote(options.trace)}"
        if options.format == "text" and report.graphs and sys.stderr.isatty():
            yield "to paste this into a GitHub issue, add --markdown."


def analyze_one(model_path: str | os.PathLike[str], compute_units: Any) -> list[tuple[str, str, str]]:
    """Return (function, operator name, device) for each op that Core ML places, given a ct.ComputeUnit.

    Raises ComputePlanError, a RuntimeError, where there is no plan: a static check is never returned as one.
    """
    with ExitStack() as cleanup:
        collector = Collector(Options([os.fspath(model_path)], compute_units.name.lower()), cleanup)
        collector.collect()
    if collector.problems.texts:
        raise ComputePlanError(" ".join(collector.problems.texts))
    graphs = [graph for graph in collector.report.graphs if graph.is_planned]
    require(graphs, f"There is no compute plan for {model_path}: that takes a Mac, and a model with ops to place.")
    return [(graph.function, op.operator or op.type, op.device) for graph in graphs for op in graph.ops if op.device]


def __getattr__(name: str) -> Any:
    """Build ExecuTorch's _COMPUTE_UNIT_CHOICES on first use, so that importing this file stays quick."""
    if name != "_COMPUTE_UNIT_CHOICES":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    members = importlib.import_module("coremltools").ComputeUnit
    return globals().setdefault(name, {units: members[units.upper()] for units in UNITS})


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. Wrong usage, --help and --version raise SystemExit."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if len(argv) == 2 and argv[0] == WORKER_FLAG:
        Worker(Mailbox(Path(argv[1]))).serve()
    sys.stderr = sys.stderr or io.StringIO()  # If it is closed, print would write its lines into the report.
    try:
        return Command(Arguments.parse(argv)).run()
    except ComputePlanError as error:
        Outputs.tell(str(error))
        return 1
    except MemoryError:
        Outputs.tell("this model needs more memory to report on than there is.")
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
