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
    python coreml_compute_plan.py model.pte --bisect            the op at which a failure begins
    python coreml_compute_plan.py new.pte --baseline old.pte    what a change did

MODEL is a .pte, .mlpackage, .mlmodelc or .mlmodel, or a folder or .zip that holds some. It can also be Xcode's
performance report, an analytics.mil, or a report saved with --save.

On a Mac (macOS 14.4 or later), the report shows Core ML's own plan of where each op runs. On other systems, or with
--static, it shows a static check: our search of the file for ops that the ANE is known not to run.

The exit status is 0 when all is done, 1 when something could not be done or judged, 2 for wrong usage, 3 when a
gate is not met, and 130 after an interruption.
"""

from __future__ import annotations

import argparse
import errno
import filecmp
import html
import importlib.util
import io
import json
import logging
import marshal
import math
import os
import platform
import plistlib
import posixpath
import re
import shlex
import shutil
import signal
import string
import struct
import subprocess
import sys
import tempfile
import textwrap
import threading
import traceback
import types
import zipfile
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, fields, is_dataclass, replace
from enum import IntEnum, auto
from functools import cache, cached_property, partial
from importlib import import_module
from itertools import chain, filterfalse, groupby, pairwise, product, takewhile, zip_longest
from os.path import abspath, dirname, exists, expanduser, isdir, isfile, lexists, realpath
from pathlib import Path
from statistics import median
from time import monotonic, perf_counter, sleep
from typing import (
    IO,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    NoReturn,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

__version__ = "0.6.0"
__all__ = ["ComputePlanError", "analyze_one", "main"]  # With ExecuTorch's _device_name and _COMPUTE_UNIT_CHOICES.

if sys.version_info < (3, 10):  # noqa: UP036 (the python3 that ships with macOS is 3.9)
    sys.exit("coreml_compute_plan.py needs Python 3.10 to 3.13. With uv, run `uv run coreml_compute_plan.py`.")

# The main job is to say where each op runs. Search for these names, in this order:
#
#   Collector.collect      runs the steps below.
#   Loader.load            reads the file, by its row of FORMATS, into a Graph whose ops have no device yet.
#   Planner.plan           sends a copy of the model to a worker process, since Core ML can crash or hang.
#   PlanWalker             reads each op's device from Core ML's MLComputePlan, in that worker.
#   OpBuilder.apply_plan   writes those devices on the graph's ops.
#   OpsView.devices        counts them, and prints `ANE: n / m`.
#
# A recorded plan brings its devices with it: see XcodeReader and, for an analytics.mil, OpBuilder.ops_of. Without any
# plan, no op gets a device, and StaticCheck says only which ops the ANE can't run. To add a rule, start at REFUSED_OPS
# or RULES. docs/internals.md explains the words that are used here, and says where each test is.
#
# Contents. Data flows one way, and a section uses only those above it.
#
#  1. Errors and words                   Numbers, lists and names, as a report writes them.
#  2. The report's records               Report > ModelResult > MethodResult > Graph > Op.
#  3. Saved reports                      Those records to JSON and back.
#  4. Readers                            One for each kind of input.
#  5. What we know about the ANE         The limits, the rules and their fixes, as data.
#  6. The static check                   The test of each rule.
#  7. Routes, and our forecast of them   The cheapest way through the ops.
#  8. The worker's messages              Core ML runs only in a child process, the worker.
#  9. Calls into Core ML                 All of them.
# 10. Inside a worker                    Plans, predictions and size inference.
# 11. Running a worker                   Timeouts, crashes, and what Core ML printed.
# 12. The Mac                            System commands: the hardware, power and traces.
# 13. The workspace                      Problems, copies of models, and the pool of workers.
# 14. Loading                            From the paths that the user gave to graphs.
# 15. Planning                           Core ML's plan, or a recorded one, onto those graphs.
# 16. Checking outputs                   The error of one run against another.
# 17. Measuring                          --benchmark and --power.
# 18. Tracing                            --trace.
# 19. Bisecting                          --bisect.
# 20. Collecting                         The order of all that work.
# 21. Findings                           The causes, the warnings, and how much each matters.
# 22. The verdict                        The answer in a few sentences.
# 23. Comparing with a baseline          --baseline, and what makes a function worse.
# 24. Gates                              --min_ane, --min_ane_compute and --no_regression.
# 25. Rendering                          Text, Markdown and JSON.
# 26. The command and the library        Flags, the exit status and the public functions.

# ---- 1. Errors and words ---------------------------------------------------------------------------------------------

PROGRAM = "coreml-compute-plan"
FULL_DISK = "the disk is full. Free some space, or point TMPDIR at another disk."
DAMAGED = "is damaged or cut off. Download or export it again."
CORE_AI = "is for Apple's Core AI, not Core ML, so it has no compute plan. Profile it with Xcode's Core AI instrument."
NO_PARTITION = (
    "has no Core ML partition. Export it with `CoreMLPartitioner`. If you did, Core ML took none of its ops, as"
    " happens when they are bf16."
)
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


def unique(items: Iterable[T]) -> list[T]:
    """Each item once, in order."""
    return list(dict.fromkeys(items))


def without(items: Iterable[T], unwanted: Container[T]) -> tuple[T, ...]:
    return tuple(item for item in items if item not in unwanted)


def common_items(lists: Iterable[list[T]]) -> list[T]:
    """Those that every list has, in the order of the first."""
    first, *others = list(lists) or [[]]
    return [item for item in first if all(item in other for other in others)]


def first_of(items: Iterable[T]) -> T | None:
    return next(iter(items), None)


def names_of(items: Iterable[Any]) -> list[str]:
    return [item.name for item in items]


def flatten(groups: Iterable[Iterable[T]]) -> list[T]:
    return [item for group in groups for item in group]


# -- Numbers, lists and names, as a report writes them


def plural(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith("ch") else "s"
    return f"{number:,} {noun}{ending}"


def agree(number: int, singular: str, several: str) -> str:
    return singular if number == 1 else several


def three_digits(value: float) -> str:
    """Three significant digits, without an exponent."""
    if value <= 0:
        return "0"
    decimals = 2 - math.floor(math.log10(value))
    return f"{value:,.{min(6, max(0, decimals))}f}"


def percent(share: float) -> str:
    """One decimal, which never rounds a few ops away to none or all."""
    if 0 < share < 0.0005:
        return "<0.1%"
    if 0.9995 <= share < 1 - 1e-9:
        return ">99.9%"
    return f"{share:.1%}"


def size_text(size: float) -> str:
    if size < 1000:
        return plural(round(size), "byte")
    rounded = float(f"{size:.3g}")  # Rounded first, so that 999,900 bytes are 1.00 MB and not 1,000 kB.
    power = min(int(math.log10(rounded)) // 3, 3)
    return f"{three_digits(rounded / 1000**power)} {('kB', 'MB', 'GB')[power - 1]}"


def shape_text(shape: Iterable[int | None]) -> str:
    return "[" + ",".join(map(str, shape)).replace("None", "?") + "]"


def first_few(names: Iterable[str], limit: int = 3, separator: str = ", ") -> str:
    """A list that ends in "and 2 more" if it is long."""
    names = list(names)
    shown = separator.join(names[:limit])
    if len(names) > limit:
        return f"{shown} and {len(names) - limit} more"
    return shown


def first_labels(labels: Iterable[str]) -> str:
    """A graph's label can have a comma in it."""
    return first_few(labels, separator="; ")


def listing(names: Iterable[str], conjunction: str = "and") -> str:
    """A whole list, as "a, b and c"."""
    *others, last = names
    return join_given(f" {conjunction} ", ", ".join(others), last)


def counted_listing(names: Iterable[str]) -> str:
    """Each name once, the commonest first, as "linear (2 times), relu"."""
    counts = Counter(names).most_common()
    return first_few([f"{name} ({count:,} times)" if count > 1 else name for name, count in counts], 5)


def join_given(separator: str, *parts: str | None) -> str:
    """Join the parts, leaving out those that are empty or None."""
    return separator.join(filter(None, parts))


def spaced(*parts: str | None) -> str:
    return join_given(" ", *parts)


def shorten(text: str, length: int) -> str:
    """The start of a long text, in whole words."""
    if len(text) <= length:
        return text
    return text[:length].rsplit(" ", 1)[0] + " ..."


def shorten_start(text: str, length: int) -> str:
    """The end of a long text, in whole words."""
    return shorten(text[::-1], length)[::-1]


def as_sentence(text: str) -> str:
    """The text with a capital at its start and a full stop at its end."""
    return text[:1].upper() + text[1:].removesuffix(".") + "."


def as_clause(sentence: str) -> str:
    """A sentence or a title, to stand inside another sentence. A name at its start keeps its capital."""
    clause = sentence.removesuffix(".")
    if clause.startswith(("Core ML", "ANE")):
        return clause
    return clause[:1].lower() + clause[1:]


def times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


def first_sentence(text: str) -> str:
    return re.split(r"(?<=\.) (?=[A-Z])", text)[0]


def printable(text: str) -> str:
    """Spell out control characters, so that a name can't drive the terminal or start a line."""
    if text.isprintable():
        return text
    spaces = "\xa0\u202f\u3000"  # macOS puts these in file names.
    return "".join(char if char.isprintable() or char in spaces else ascii(char)[1:-1] for char in text)


def version_numbers(text: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text or "")))


def os_error_text(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return FULL_DISK
    return f"{error.strerror or error}."


def bug_text(error: Exception) -> str:
    """What to tell the user of an exception that we did not expect."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [f"{frame.name} (line {frame.lineno})" for frame in frames if frame.filename == frames[0].filename]
    message = shorten(Privacy.message(f"{type(error).__name__}: {error}"), 200)
    return (
        f"This is a bug in this script, not in your model. Please report it to {PROGRAM} with these details: version"
        f" {__version__}, Python {platform.python_version()}, {message}, in {' > '.join(ours[-3:])}."
    )


def tell(message: str) -> None:
    try:
        print(f"{PROGRAM}: {printable(message)}", file=sys.stderr)
    except OSError:
        sys.stderr = io.StringIO()  # Or Python's flush at exit would fail too, and change the exit status.


# -- Paths


class FileName:
    """File names between the disk's spelling and the report's, whatever the locale."""

    @staticmethod
    def to_text(name: str) -> str:
        return os.fsencode(name).decode("utf-8", "replace")

    @staticmethod
    def to_native(name: str) -> str:
        return os.fsdecode(name.encode("utf-8", "replace"))

    @staticmethod
    def safe(name: str) -> str:
        """A name from a model, made fit to name a file of ours."""
        return re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")[:80] or "model"


class Privacy:
    """Takes user names and folders out of paths and of other programs' messages, since reports get posted."""

    START = r"(?<![\w.~/-])(?:file://)?"  # So that `head/home/conv1` is no path.
    HOME = re.compile(START + r"/(?:Users|home)/[^/\s\"']+(?:(?: [^/\s\"',.:]+){1,2}(?=/|$))?")
    XCODE_REPORT = "report.mlperf"
    FOLDERS = START + r"/(?:(?:[^/\s\"',.:]+ ){0,2}[^/\s\"']+/)+"  # A folder's name may have spaces.

    @staticmethod
    def path(path: str | Path) -> str:
        """A path's last name, or "~" for a home folder, whose name is the user's."""
        absolute = abspath(path)
        if absolute == abspath(expanduser("~")) or Privacy.HOME.fullmatch(absolute):
            return "~"
        name = FileName.to_text(os.path.basename(absolute))
        return re.sub(r"[^/]*\.mlperf\b", Privacy.XCODE_REPORT, name)  # That may be named after its owner's device.

    @classmethod
    def message(cls, message: str, given_paths: Iterable[str] = ()) -> str:
        """Another program's message, on one line and without folders. `given_paths` may hold any character."""
        message = cls.own_message(message, given_paths)
        for folder, alias in ((os.environ.get("TMPDIR", ""), "/tmp"), (expanduser("~"), "~")):
            if folder.strip("/"):
                message = re.sub(rf"{cls.START}(/private)?{re.escape(folder.rstrip('/'))}(?![\w.-])", alias, message)
        message = cls.HOME.sub("~", " ".join(message.split()))
        return re.sub(cls.FOLDERS, ".../", message)

    @classmethod
    def own_message(cls, message: str, typed_paths: Iterable[str]) -> str:
        """Shorten each path that the user typed, wherever a message quotes it."""
        for path in sorted(typed_paths, key=len, reverse=True):
            if dirname(path.rstrip("/")):
                message = message.replace(path, cls.path(path))
        return message


# ---- 2. The report's records -----------------------------------------------------------------------------------------

# A report is a tree: Report > ModelResult > MethodResult > Graph > Op. Most records are saved as JSON just as they are,
# so their fields are public, and a new field needs a default. docs/reference.md describes each field.

Device = Literal["ANE", "GPU", "CPU", "unknown"]
Source = Literal["plan", "recorded", "static"]
Shapes = dict[str, list[int | None]]  # By the tensor's name. None is an axis of unknown size.
DEVICES: tuple[Device, ...] = get_args(Device)
UNITS = ("all", "cpu_and_gpu", "cpu_and_ne", "cpu_only")  # In upper case, the members of ct.ComputeUnit.
UNITS_WITHOUT_ANE = ("cpu_and_gpu", "cpu_only")
ML_PROGRAM = "mlProgram"
NEURAL_NETWORK = "neuralNetwork"
KINDS_WITH_OPS = (ML_PROGRAM, NEURAL_NETWORK)
CREATE_ML = "Create ML"
# The ops that do nearly all of a model's work, as MIL, neural networks and ExecuTorch's kernels name them.
HEAVY_OP = re.compile(
    r"(?<![a-z])((de)?conv(olution)?(\dd)?|q?linear(?!_activation)|inner_?[pP]roduct|(add|addb|baddb|b)?mm|(add)?mv"
    r"|matmul|batchedMatmul|einsum|attention|sdpa|lstm|(uni|bi)DirectionalLSTM|gru|rnn|simpleRecurrent)(?![a-z\d])"
)
names_heavy_op = cache(HEAVY_OP.search)


@dataclass
class Options:
    """The command's flags. docs/reference.md describes each."""

    models: list[str] = field(default_factory=list)
    compute_units: str = "cpu_and_ne"
    function: str | None = None
    static: bool = False
    extract: str | None = None
    timeout: float = 900
    benchmark: bool = False
    warmup: int | None = None
    iterations: int = 10
    shape: Sequence[tuple[str, list[int]]] = ()
    inputs: str | None = None
    power: bool = False
    bisect: bool = False
    trace: str | None = None
    trace_command: Sequence[str] = ()
    trace_settings: Sequence[str] = ()  # Each NAME=value that stands before that command.
    plan_files: Sequence[str] = ()
    baseline: str | None = None
    min_ane: float | None = None
    min_ane_compute: float | None = None
    no_regression: bool = False
    show_non_ane: bool = False
    show_ops: bool = False
    format: str = "text"
    save: str | None = None
    given: frozenset[str] = frozenset()  # The fields that the user set, even to their default.

    @cached_property
    def names(self) -> dict[str, str]:
        """What a report calls each path that the user typed."""
        others = [
            *self.plan_files,
            self.baseline,
            self.extract,
            self.inputs,
            self.trace,
            self.save,
            *self.trace_command[:1],
        ]
        return {path: Privacy.path(path) for path in self.models + others if path}

    @property
    def measurements(self) -> list[str]:
        """The given flags that run the model, or copies of it, and so need a Mac."""
        flags = {"--benchmark": self.benchmark, "--power": self.power, "--trace": self.trace, "--bisect": self.bisect}
        return [flag for flag, is_given in flags.items() if is_given]

    @property
    def has_gates(self) -> bool:
        return not self.given.isdisjoint({"min_ane", "min_ane_compute", "no_regression"})


class Origin(str):
    """Where a refused tensor comes from: one of the four kinds below, or else the type of the op that made it."""


FROM_CONSTANTS = Origin("constant")  # It depends on no input.
FROM_SHAPE = Origin("shape")  # It is computed from the shape of a flexible input.
FROM_INPUT = Origin("input")  # It holds an input's integers, or has an input's long axis.
FROM_FLOATS = Origin("values")  # It holds integers that the model made from floats.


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
    edge: bool = False  # Such as an input cast or a token lookup, which normally runs on the CPU.
    backend: str | None = None
    estimates_ms: dict[str, float] = field(default_factory=dict)
    module: str | None = None
    in_module: bool = False  # Otherwise it is only next to it.
    detail: str | None = None
    depends_on: list[str] | None = None
    origin: Origin | None = None
    further_origins: dict[str, Origin | None] = field(default_factory=dict)  # For each of further_rules.
    extent: int | None = None
    needs_chip: str | None = None
    forecast: Literal["ANE", "CPU"] | None = None
    # Estimated cost on each device, in multiples of one device switch. For ranking only; not a latency.
    forecast_cost: dict[str, float] = field(default_factory=dict)

    @property
    def is_refused(self) -> bool:
        return self.ane_supported is False

    @property
    def is_off_ane(self) -> bool:
        """Core ML put it on another device or, if it has no device, the ANE refuses it."""
        if self.device:
            return self.device != "ANE"
        return self.is_refused

    @property
    def is_heavy(self) -> bool:
        return bool(names_heavy_op(self.type))

    @property
    def is_normal(self) -> bool:
        return self.edge and self.is_off_ane

    @property
    def core_ml_message(self) -> str | None:
        return self.reason if self.reason_source == "coreml" else None

    @property
    def tensor(self) -> str:
        if self.shape is None:
            return ""
        return join_given("", self.dtype, shape_text(self.shape))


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
    def is_unbounded(self) -> bool:
        return any(high is None for _, high in self.ranges)

    @property
    def largest_shape(self) -> list[int]:
        """Each axis at its largest, or at its default if it has no bound. No one enumerated shape need be so large."""
        if self.is_range:
            return [high or size for size, (_, high) in zip(self.shape, self.ranges, strict=False)]
        return [max(sizes) for sizes in zip(self.shape, *self.enumerated, strict=False)]

    @property
    def is_integer(self) -> bool:
        return self.kind == "int64" or self.dtype.startswith("int")

    @property
    def signature(self) -> str:
        """As `x fp16[2,16]`, with the other shapes that it takes."""
        if self.kind not in ("multiArray", "state", "image"):
            return f"{self.name} {self.kind}"
        dtype = f"{self.dtype} image" if self.is_image else self.dtype
        text = f"{self.name} {dtype}{shape_text(self.shape)}"
        if self.is_range:
            return f"{text} ({self.choices})"
        others = [shape_text(shape) for shape in self.enumerated if shape != self.shape]
        if others:
            return f"{text} (or {first_few(others, 6, ' ')})"
        return text

    @property
    def choices(self) -> str:
        """All the shapes of a flexible input."""
        if self.is_range:
            axes = (str(low) if low == high else f"{low}..{high or ''}" for low, high in self.ranges)
            return f"range [{','.join(axes)}]"
        return " ".join(sorted(set(map(shape_text, self.enumerated))))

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
    runs_ms: Sequence[float] = ()
    clock: str | None = None
    loads_ms: Sequence[float] = ()  # Only Xcode loads a model more than once.
    outputs: Literal["same", "differ", "not finite"] | None = None  # None where they were not compared.
    output_error: float | None = None
    output_reference: str | None = None  # The compute units whose outputs these were compared with.
    agrees_with_gpu: bool = False  # Its outputs differ from the CPU's, but the GPU returned the same.
    largest_output: Literal["compared", "not compared", "all zero"] | None = None
    has_nan: bool = False

    @classmethod
    def of_runs(cls, units: str, runs_ms: Sequence[float], load_ms: float | None, clock: str) -> Timing:
        """The spread leaves out a tenth of the runs at each end, so that one slow run can't hide a real difference."""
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
    def has_bad_outputs(self) -> bool:
        return self.outputs in ("differ", "not finite")

    @property
    def ms(self) -> float:
        """The median, or 0 for a timing that failed."""
        return self.median_ms or 0

    @property
    def spread(self) -> float:
        if self.spread_ms is None:
            return (self.max_ms or 0) - (self.min_ms or 0)
        return self.spread_ms

    @property
    def is_noisy(self) -> bool:
        return self.spread > 0.3 * self.ms > 0


@dataclass
class Power:
    """Milliwatts by device, of the whole Mac."""

    compute_units: str
    idle_mw: dict[str, float] = field(default_factory=dict)
    busy_mw: dict[str, float] = field(default_factory=dict)
    error: str | None = None


@dataclass
class Machine:
    """The computer or device that a result is from."""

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
    free_bytes: int | None = None  # On the disk. Noted only after an empty plan.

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


@dataclass
class Sighting:
    """The ops of a graph that match one rule or precision risk, told by the first of them."""

    name: str
    op_count: int
    place: str
    detail: str
    dtype: str


SymptomKind = Literal["failure", "refusal", "wrong outputs"]


@dataclass
class BisectStep:
    """One copy of a graph that --bisect tried."""

    last_op: int | None  # The number of the op after which it was cut. None for the copy with fixed shapes.
    result: Literal["symptom", "clean", "can't tell"] = "can't tell"
    detail: str = "It did not finish."  # What Core ML said, or why we can't tell.
    output_error: float | None = None  # Against CPU_ONLY, in a search for wrong outputs.


@dataclass
class Bisection:
    """What --bisect saw."""

    symptom: SymptomKind
    compute_units: str
    outcome: Literal["found", "flexible shape", "can't tell"] = "can't tell"
    doubt: Literal["comes and goes", "builds up", "unconfirmed"] | None = None  # Why no step clears an op.
    ops: Sequence[str] = ()  # The outputs of the ops that remain in question.
    op_numbers: Sequence[int] = ()  # Of the same ops.
    steps: list[BisectStep] = field(default_factory=list)
    detail: str = ""  # Which ops those are, or why we can't tell, or the fixed shapes that worked.
    longest_clean: int = 0  # These two are the numbers of the last ops of two cuts.
    shortest_failing: int | None = None
    fixed_shapes: dict[str, list[int]] = field(default_factory=dict)  # Those that worked, by the input's name.

    @property
    def is_of_nan(self) -> bool:
        """It was a search for the first NaN, which CPU_ONLY has too."""
        return self.compute_units == "cpu_only"


# Where a failure came. The last is for one that was only printed, which we see once the predictions are over.
Stage = Literal["compile", "plan", "load", "prediction", "load or prediction"]


@dataclass
class Failure:
    """One call into Core ML that went wrong. The verdict, the gates and --bisect all read failures from these."""

    stage: Stage
    compute_units: str
    kind: Literal["error", "crash", "timeout", "printed"]  # With the last, the call itself worked.
    message: str = ""  # Core ML's error, or how its process ended.
    printed: str | None = None  # What it printed of a failure of the ANE.
    worked_at_second_try: bool = False

    @property
    def is_at_run(self) -> bool:
        return self.stage not in ("compile", "plan")

    @property
    def may_be_the_anes(self) -> bool:
        """A compile takes no compute units, so the ANE has no part in it."""
        return self.stage != "compile" and self.compute_units not in UNITS_WITHOUT_ANE

    @property
    def is_ane_timeout(self) -> bool:
        return self.kind == "timeout" and self.may_be_the_anes

    @property
    def was_survived(self) -> bool:
        return self.kind == "printed" or self.worked_at_second_try


@dataclass
class Internal:
    """Working values of a graph. They are saved under one key, so that none of them becomes a promise."""

    is_traced: bool = False  # Its ops were marked by following their tensors, and not by a guess from their order.
    weight_bytes: int | None = None  # Of its Core ML model's weight files.
    inference_fault: str | None = None  # How size inference ended, if it gave no answer.
    has_stored_integers: bool = False  # Only 0.4.0 filled it.
    can_be_cut: bool = False  # It is one ML program whose protobuf we have, as --bisect needs.
    had_no_symptom: bool = False  # For --bisect to search for.
    large_io: Sequence[str] = ()  # What most of its large inputs and outputs are, which decides their fix.


# What the findings need to know of an op, beyond its fields. A mark has no value.
Figure = Literal[
    # Marks on where it lies.
    "main path",  # The activations pass through it on their way from one heavy op to the next.
    "before the layers",  # It depends on no heavy op, so the app could compute it first.
    "after the layers",  # No heavy op depends on it, so the app could compute it last.
    "in a refused loop",
    # Marks on what we know of it.
    "runs counted",  # It is a loop, and its body's FLOPs are those of all its runs.
    "unsized",  # One of its tensors has an axis of unknown size.
    "strided kernel",  # Its kernel is past the limit, which is known only for convs without a stride.
    # Marks that choose its fix.
    "add",  # These two are a scatter's mode.
    "update",
    "cache write",  # It writes into a tensor that the model takes and gives back, or makes the indices for that.
    "channel scale",
    "flattened",
    "gru cell",  # These two say what a loop's body computes.
    "lstm cell",
    "long input",
    # Values that its fix quotes.
    "convs",
    "inner_axis",
    "kernel",
    "length",
    "matmuls",
    "overflowing",  # The names of its constants that we saw pass fp16's limit.
    "pieces",
    "pools",
    "side",
    "tied to",  # The embedding whose weight it shares.
]
Figures = dict[Figure, int | str]  # A mark has "".
NUMERIC_FIGURES = ("convs", "inner_axis", "length", "matmuls", "pieces")


def figure_texts(figures: Figures) -> dict[str, str]:
    """As a fix quotes them, and as they are saved."""
    return {name: f"{value:,}" if isinstance(value, int) else value for name, value in figures.items()}


@dataclass(eq=False)
class Graph:
    """One function of one Core ML model."""

    method: MethodResult
    function: str
    ops: Tally
    source: Source
    part: str | None = None  # "partition 2" of a .pte, or "stage 2" of a pipeline.
    extracted: list[str] = field(default_factory=list)

    # What Core ML did with it. The devices themselves are on its ops.
    compute_units: str | None = None  # What Core ML was asked to plan with, whether or not it managed.
    no_plan: str | None = None  # Why it has no plan, if it should have had one.
    failures: list[Failure] = field(default_factory=list)
    plan_ms: float | None = None  # How long the plan took, if it allowed the ANE.
    bisection: Bisection | None = None

    # What the file says of it.
    kind: str = ML_PROGRAM
    opset: str | None = None
    size_bytes: int | None = None  # Of the Core ML model that it is in, such as one partition of a .pte.
    converter: Sequence[str] = ()
    inputs: Sequence[Feature] = ()
    app_compute_units: str | None = None  # What a .pte's own compile spec allows.
    switch_ms: dict[str, float] = field(default_factory=dict)  # From analytics.mil.
    unreadable: bool = False
    defect: str | None = None
    outputs: Sequence[str] = ()
    weights: Sequence[str] = ()
    export_route: str | None = None
    multifunction: bool = False
    compile_specs: dict[str, str] = field(default_factory=dict)
    patterns: dict[str, str] = field(default_factory=dict)  # The details of suspects, by name.
    recorded_from: str | None = None  # The model file that Xcode's report names.
    check_failed: bool = False  # The static check began, and did not finish.
    strided_large_kernels: int = 0  # How many convs pass the kernel limit at a stride for which it is not known.
    size_inference: Literal["done", "failed", "compiled"] | None = None  # Only for a flexible input.
    # These three are None where they were not checked, as in a report that an earlier version saved.
    unsized_ops: int | None = None
    risks: list[Sighting] | None = None
    largest_refusals: list[Sighting] | None = None  # What is refused only at the largest allowed shape.
    figures: dict[str, Figures] = field(default_factory=dict)  # By op output.
    leaders: dict[str, str] = field(default_factory=dict)  # Only 0.3.0 filled it.
    internal: Internal = field(default_factory=Internal)

    @property
    def model(self) -> ModelResult:
        return self.method.model

    @property
    def label(self) -> str:
        return join_given(": ", self.model.name, self.short_label)

    @property
    def short_label(self) -> str:
        """Enough to tell it from the other graphs of its model."""
        return join_given(", ", self.method.shown_name, self.part)

    @property
    def is_planned(self) -> bool:
        return self.source != "static"

    @property
    def was_asked(self) -> bool:
        """Core ML was to plan it, whatever came of that."""
        return self.is_planned or bool(self.no_plan)

    @property
    def basis(self) -> str:
        """What its result rests on. Shares compare only between results with the same basis."""
        if self.is_planned:
            return join_given(" under ", f"a plan on {self.model.machine.name or 'some machine'}", self.compute_units)
        return "a static check"

    @property
    def is_placed(self) -> bool:
        """It has a plan that is not empty."""
        return any(op.device for op in self.ops)

    @property
    def has_failed(self) -> bool:
        return bool(self.failures)

    @property
    def has_failed_with_ane(self) -> bool:
        return any(failure.may_be_the_anes for failure in self.failures)

    @property
    def printed_failure(self) -> str | None:
        return first_of(failure.printed for failure in self.failures if failure.printed)

    @property
    def timed_out(self) -> bool:
        """At a plan or a load that allowed the ANE."""
        return any(failure.is_ane_timeout for failure in self.failures)

    @property
    def timings(self) -> list[Timing]:
        return flatten(measurement.timings for measurement in self.method.measurements if measurement.graphs[0] is self)

    @property
    def has_range(self) -> bool:
        return any(feature.is_range for feature in self.inputs)

    @property
    def flexible_inputs(self) -> list[Feature]:
        return [feature for feature in self.inputs if feature.is_flexible]

    @property
    def default_shapes(self) -> str:
        return first_few(f"{feature.name}{shape_text(feature.shape)}" for feature in self.flexible_inputs)

    @property
    def unsized_count(self) -> int:
        """How many ops have a tensor whose size we don't know."""
        if self.unsized_ops is None:
            return len(self.ops.flexible)
        return self.unsized_ops

    @property
    def unsized(self) -> Tally:
        """Those ops. If a saved report has no marks, any flexible op may be one."""
        if not self.unsized_count:
            return Tally()
        return self.marked("unsized") or self.ops.flexible

    @property
    def has_unknown_flops(self) -> bool:
        """A heavy op has an unknown size, so no share of the FLOPs can be told."""
        unsized = self.unsized
        return bool(unsized.flops) and not set(unsized).isdisjoint(self.ops.main_work)

    @property
    def is_from_tensorflow(self) -> bool:
        return any(tool.startswith("tensorflow") for tool in self.converter)

    @property
    def is_from_create_ml(self) -> bool:
        return CREATE_ML in self.converter

    @property
    def states(self) -> list[Feature]:
        return [feature for feature in self.inputs if feature.is_state]

    @property
    def weight_bytes(self) -> int:
        return self.internal.weight_bytes or 0

    @property
    def can_be_split(self) -> bool:
        """coremltools' bisect_model takes a package of one ML program, and keeps every state in both halves."""
        return self.kind == ML_PROGRAM and not (self.multifunction or self.part or self.states)

    @property
    def is_uncompressed(self) -> bool:
        return self.weights[:1] in (["fp16"], ["fp32"])

    @cached_property
    def computes_in_fp16(self) -> bool:
        """Even an fp32 model can have fp16 inputs and states, so ops that only move values don't count."""
        movers = ("cast", "read_state", "slice_", "reshape", "identity")
        was_asked_to = self.compile_specs.get("model_compute_precision") == "float16"
        return was_asked_to or any(op.dtype == "fp16" and not op.type.startswith(movers) for op in self.ops)

    def figures_of(self, op: Op) -> Figures:
        return self.figures.get(op.output or "", {})

    def add_figures(self, op: Op, figures: Figures) -> None:
        if figures:
            self.figures.setdefault(op.output or "", {}).update(figures)

    def mark(self, op: Op, mark: Figure) -> None:
        self.add_figures(op, {mark: ""})

    def marked(self, mark: Figure) -> Tally:
        return self.ops.where(lambda op: mark in self.figures_of(op))

    def refused_at_largest(self, refusal: Sighting) -> Tally:
        """These ops are marked with the rule's name. If a saved report has no marks, any flexible op may be one."""
        return self.marked(cast(Figure, refusal.name)) or self.ops.flexible

    @property
    def uncounted_loops(self) -> Tally:
        """The loops that hold heavy ops, and run an unknown number of times."""
        return self.ops.loops.without(self.marked("runs counted"))

    def place(self, op: Op) -> str:
        """Where to find an op: by its module, or else in Netron by its output. A plan may have left it out."""
        position = f"(op {self.ops.index(op) + 1:,} of {len(self.ops):,})" if op in self.ops else ""
        if op.module and op.in_module:
            return spaced(f"{op.type} in {op.module}", position)
        text = spaced(op.type, op.module and f"next to {op.module}", position)
        if embedding := self.figures_of(op).get("tied to"):
            text = spaced(op.type, f"that shares the tied weight of {embedding}", position)
        if op.output:
            text += spaced(f", whose output is {shorten(op.output, 100)}", op.tensor)
        return text

    @property
    def app_excludes_ane(self) -> bool:
        return self.app_compute_units in UNITS_WITHOUT_ANE


@dataclass(eq=False)
class Measurement:
    """The predictions of one function, or of a whole pipeline."""

    graphs: list[Graph]
    timings: list[Timing] = field(default_factory=list)
    power: Power | None = None
    timed_inputs: dict[str, list[int]] = field(default_factory=dict)
    made_up_inputs: Sequence[str] = ()
    uncompared_outputs: Sequence[str] = ()

    @property
    def label(self) -> str:
        return self.graphs[0].label

    @property
    def has_our_times(self) -> bool:
        return any(timing.ms and not timing.is_xcodes for timing in self.timings)


@dataclass
class Step:
    """One call in a .pte method: to a Core ML partition, another backend or one of ExecuTorch's own kernels."""

    kind: Literal["coreml", "delegate", "kernel"]
    name: str
    graph: Graph | None = None

    @property
    def is_heavy(self) -> bool:
        """Another backend's partition could hold anything."""
        return self.kind == "delegate" or bool(names_heavy_op(self.name))


@dataclass(eq=False)
class MethodResult:
    """What an app calls: a method of a .pte, a function of a package, or a pipeline."""

    model: ModelResult
    name: str
    shown_name: str  # Empty for a model's only function, which goes by the model's name.
    is_pte: bool
    steps: list[Step] = field(default_factory=list)
    graphs: list[Graph] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)

    @property
    def label(self) -> str:
        return join_given(": ", self.model.name, self.shown_name)

    @property
    def is_pipeline(self) -> bool:
        return not self.is_pte and any(graph.part for graph in self.graphs)

    @property
    def ops(self) -> Tally:
        return Tally.of(self.graphs)

    @property
    def timings(self) -> list[Timing]:
        return flatten(measurement.timings for measurement in self.measurements)

    @property
    def has_unknown_work(self) -> bool:
        """No share of its work can be told. Core ML's own costs would serve, but only within one graph."""
        if len(self.graphs) == 1 and self.graphs[0].ops.cost:
            return False
        return any(graph.has_unknown_flops for graph in self.graphs)

    @property
    def outside(self) -> list[Step]:
        """The steps that run outside Core ML."""
        return [step for step in self.steps if step.kind != "coreml"]


@dataclass(eq=False)
class ModelResult:
    """One input file. Its machine is the one that analysed it, which a saved report carries along."""

    name: str
    format: str = "unknown"
    size_bytes: int | None = None  # Of the file or the package on the disk, or what Xcode's report gives.
    machine: Machine = field(default_factory=Machine)
    version: str = __version__  # Of the release that read the model, and whose rules its ops were judged by.
    methods: list[MethodResult] = field(default_factory=list)

    def methods_chosen_by(self, function: str | None) -> list[MethodResult]:
        """--function keeps only that one, in each model that has it. Other models stay whole."""
        return [method for method in self.methods if method.name == function] or self.methods

    def add_method(self, name: str, is_named: bool, is_pte: bool = False) -> MethodResult:
        self.methods.append(MethodResult(self, name, name if is_named else "", is_pte))
        return self.methods[-1]

    @property
    def graphs(self) -> list[Graph]:
        return flatten(method.graphs for method in self.methods)

    @property
    def outside(self) -> list[Step]:
        return flatten(method.outside for method in self.methods)

    @property
    def why_empty(self) -> str:
        """For a .pte without a Core ML partition."""
        if "CoreAIBackend" in names_of(self.outside):
            return CORE_AI
        return NO_PARTITION


@dataclass
class Changes:
    """What changed since a baseline."""

    fixed: Sequence[str] = ()
    new: Sequence[str] = ()
    remaining: Sequence[str] = ()
    out_of_sight: Sequence[str] = ()
    came: Sequence[str] = ()
    went: Sequence[str] = ()
    output_error: float | None = None  # The largest of any function, against the baseline's outputs.
    lines: Sequence[str] = ()


Outcome = Literal["not met", "can't judge", "met"]  # The worst is first.


@dataclass
class GateResult:
    """How one gate came out."""

    flag: str
    outcome: Outcome
    detail: str
    is_error: bool = False  # There was nothing to judge by. That is exit 1, even if another gate is not met.

    @property
    def text(self) -> str:
        return spaced(f"{self.flag}: {self.outcome}.", self.detail)


@dataclass
class Report:
    """The facts of one run. What is concluded from them is in Findings."""

    version: str = __version__
    command: str = ""
    function: str | None = None  # The one that --function chose.
    machine: Machine = field(default_factory=Machine)
    trace: Trace | None = None
    errors: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # The models that could not be read.
    baseline: dict[str, Any] | None = None  # Its name and version. Releases up to 0.4.0 stored more, which is kept.
    baseline_models: Sequence[Any] = ()  # Only those releases filled it.
    models: list[ModelResult] = field(default_factory=list)
    # These two are saved among the findings. They can't be worked out again, since the baseline is not kept.
    changes: Changes | None = None
    gates: list[GateResult] = field(default_factory=list)

    @property
    def methods(self) -> list[MethodResult]:
        return flatten(model.methods for model in self.models)

    @property
    def graphs(self) -> list[Graph]:
        return flatten(model.graphs for model in self.models)

    @property
    def measurements(self) -> list[Measurement]:
        return flatten(method.measurements for method in self.methods)

    @property
    def title(self) -> str:
        return first_few(names_of(self.models)) or "trace"

    def where(self, graphs: Iterable[Graph]) -> str:
        """Name some graphs, as briefly as this report allows. Its only graph needs no name."""
        if len(self.models) > 1:
            return first_labels(graph.label for graph in graphs)
        if len(self.graphs) > 1:
            return first_labels(graph.short_label for graph in graphs)
        return ""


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


class Tally(list[Op]):
    """Some ops, counted. Every "n of m" and every share in a report comes from here."""

    @classmethod
    def of(cls, graphs: Iterable[Graph]) -> Tally:
        return cls(flatten(graph.ops for graph in graphs))

    def where(self, test: Callable[[Op], object]) -> Tally:
        return Tally(filter(test, self))

    def without(self, others: Iterable[Op]) -> Tally:
        return Tally(filterfalse(set(others).__contains__, self))

    def on(self, device: Device) -> Tally:
        return self.where(lambda op: op.device == device)

    @property
    def placed(self) -> Tally:
        return self.where(lambda op: op.device)

    @property
    def judged(self) -> Tally:
        return self.where(lambda op: op.ane_supported is not None)

    @property
    def supported(self) -> Tally:
        return self.where(lambda op: op.ane_supported)

    @property
    def refused(self) -> Tally:
        return self.where(lambda op: op.is_refused)

    @property
    def off_ane(self) -> Tally:
        return self.where(lambda op: op.is_off_ane)

    @property
    def normal(self) -> Tally:
        return self.where(lambda op: op.is_normal)

    @property
    def without_normal(self) -> Tally:
        return self.where(lambda op: not op.is_normal)

    @property
    def heavy(self) -> Tally:
        return self.where(lambda op: op.is_heavy)

    @property
    def main_work(self) -> Tally:
        """The heavy ops, or all of them if none is heavy."""
        return self.heavy or self

    @property
    def unexplained(self) -> Tally:
        """Those that are refused, with no message of Core ML's and no rule of ours to say why."""
        return self.refused.where(lambda op: not op.reason)

    @property
    def is_silently_refused(self) -> bool:
        """Most of the work is, in a plan."""
        silent = self.placed.unexplained
        return (silent.flops_share(self) or silent.work_share(self)) > 0.5

    @property
    def flexible(self) -> Tally:
        return self.where(lambda op: None in (op.shape or ()))

    @property
    def loops(self) -> Tally:
        return self.where(lambda op: op.type == "while_loop")

    def forecast_on(self, device: Device) -> Tally:
        return self.where(lambda op: op.forecast == device)

    @property
    def cost(self) -> float:
        return sum(op.cost or 0 for op in self)

    @property
    def flops(self) -> float:
        return sum(op.flops for op in self)

    def flops_share(self, whole: Tally) -> float | None:
        return self.flops / whole.flops if whole.flops else None

    def work_share(self, whole: Tally) -> float:
        """By the best measure that there is: Core ML's estimated cost, or else the FLOPs, or else the count."""
        if whole.cost:
            return self.cost / whole.cost
        if whole.flops:
            return self.flops / whole.flops
        return len(self) / max(len(whole), 1)

    def split(self, key: Callable[[Op], K]) -> dict[K, Tally]:
        return {name: Tally(ops) for name, ops in group_by(self, key).items()}


# ---- 3. Saved reports ------------------------------------------------------------------------------------------------


field_hints = cache(get_type_hints)


def from_json(kind: type[T], value: Any) -> T:
    """Build a record from JSON, and check each value against its field's type hint."""
    return cast(T, decode_json(kind, value))


def decode_json(hint: Any, value: Any) -> Any:
    if hint in (int, float):
        require(type(value) in (int, float) and 0 <= value < 1e40, DAMAGED)
        require(hint is float or value % 1 == 0, DAMAGED)  # Some JSON tools write 1 as 1.0.
        return int(value) if hint is int else value
    if hint in (Any, type(value)):  # Such as a string, a bool, or a link that the caller has put in.
        return value
    origin = get_origin(hint)
    args = get_args(hint)
    if origin in (types.UnionType, Union):
        return None if value is None else decode_json(args[0], value)
    if origin is Literal:
        return args[args.index(value)]
    if origin in (list, Sequence) and type(value) is list:
        return [decode_json(args[0], item) for item in value]
    if origin is dict:
        return {key: decode_json(args[1], item) for key, item in value.items()}
    if hint is Tally:
        return Tally(decode_json(list[Op], value))
    if hint in (Origin, Path):
        return hint(decode_json(str, value))
    require(is_dataclass(hint), DAMAGED)
    hints = field_hints(hint)  # A field that is not among them is passed over: a later release may have added it.
    return hint(**{name: decode_json(hints[name], item) for name, item in value.items() if name in hints})


class Migration:
    """Works out, for a report that an earlier release saved, the fields that it did not have."""

    @classmethod
    def failures(cls, graph: Any) -> list[dict[str, object]]:
        """Up to 0.5.0, a failure was spread over several fields of its graph."""
        errors = {timing["compute_units"]: timing.get("error") for timing in graph.get("timings", [])}
        by_units = graph.get("internal", {}).get("failures")
        if by_units is None or cls._has_a_stand_in(graph, by_units):
            by_units = cls._failures_up_to_0_4(graph, errors)
        failures = [cls._failure(graph, units, saved, errors.get(units)) for units, saved in by_units.items()]
        if with_ane := first_of(failure for failure in failures if failure["compute_units"] not in UNITS_WITHOUT_ANE):
            with_ane["printed"] = graph.get("compile_failure")
        if stage := cls._stage_of_unlisted_failure(graph, failures):
            failures.append({"stage": stage, "compute_units": graph.get("compute_units") or "all", "kind": "error"})
        return failures

    @staticmethod
    def _failure(graph: Any, units: str, saved: Any, timing_error: str | None) -> dict[str, object]:
        is_plan = saved["stage"] == "plan"
        message = graph.get("no_plan") if is_plan else timing_error
        return {
            "stage": "plan" if is_plan else "load or prediction",
            "compute_units": units,
            "kind": saved.get("fault") or "printed",
            "message": message if message and saved.get("fault") else "",
        }

    @staticmethod
    def _stage_of_unlisted_failure(graph: Any, listed: list[dict[str, object]]) -> Stage | None:
        """0.5.0 listed no failed compile, and only the first failure under each choice of compute units."""
        if graph.get("internal", {}).get("plan_failed") and not listed:
            return "compile"
        has_failed_at_run = any(failure["stage"] != "plan" and failure["kind"] != "printed" for failure in listed)
        if graph.get("prediction_failed") and not has_failed_at_run:
            return "load or prediction"
        return None

    @staticmethod
    def _has_a_stand_in(graph: Any, by_units: Any) -> bool:
        """When 0.5.0 saved a still older report again, it wrote any failure as one that was only printed."""
        claims_printed = any(not failure.get("fault") for failure in by_units.values())
        return claims_printed and not graph.get("compile_failure")

    @staticmethod
    def _failures_up_to_0_4(graph: Any, errors: dict[str, str | None]) -> dict[str, dict[str, str | None]]:
        """In the form of 0.5.0. A graph without a plan then kept its compute units only if Core ML was at fault."""
        failures: dict[str, dict[str, str | None]] = {}
        fault = "timeout" if graph.get("timed_out") else "error"
        if graph.get("prediction_failed"):
            failures = {units: {"stage": "run", "fault": fault} for units, error in errors.items() if error}
        planned_with = graph.get("compute_units")
        if graph.get("no_plan") and planned_with:
            failures[planned_with] = {"stage": "plan", "fault": fault}
        if graph.get("compile_failure"):
            failures.setdefault(planned_with or "all", {"stage": "plan", "fault": None})
        return failures

    @staticmethod
    def complete_bisection(result: Bisection, graph: Graph, measurement: Measurement) -> None:
        """In 0.5.0, the ops in question were one run of ops, and the fixed shapes were those of any measurement."""
        result.op_numbers = list(range(result.longest_clean + 1, result.longest_clean + len(result.ops) + 1))
        if result.outcome == "flexible shape":
            for feature in graph.flexible_inputs:
                result.fixed_shapes[feature.name] = measurement.timed_inputs.get(feature.name, feature.shape)

    @staticmethod
    def note_largest_outputs(measurement: Measurement) -> None:
        """Up to 0.5.0, a timing did not say that. If every output was compared, the largest was too."""
        for timing in measurement.timings:
            if timing.outputs in ("same", "differ") and not timing.largest_output:
                timing.largest_output = "not compared" if measurement.uncompared_outputs else "compared"


class Schema1:
    """The saved form of a report: flat lists, joined by name and index. No other code knows those joins.

    A graph is saved with the fields of its Measurement. That of a whole pipeline goes with the first stage.
    """

    NUMBER = 1  # Raised only when an older release could not read a report; a new field does not raise it.

    @classmethod
    def write(cls, report: Report) -> dict[str, object]:
        indices: dict[Graph | None, int] = {graph: index for index, graph in enumerate(report.graphs)}
        methods = []
        for method in report.methods:
            if method.is_pte:  # The other methods follow from their graphs.
                steps = [vars(step) | {"graph": indices.get(step.graph)} for step in method.steps]
                methods.append({"model": method.model.name, "name": method.name, "steps": steps})
        measured = {measurement.graphs[0]: measurement for measurement in report.measurements}
        return {
            "schema": cls.NUMBER,
            **cls._fields(report, "changes", "gates"),
            "models": [cls._fields(model, "methods") for model in report.models],
            "methods": methods,
            "graphs": [cls._write_graph(graph, measured.get(graph, Measurement([]))) for graph in report.graphs],
        }

    @staticmethod
    def _fields(record: Any, *left_out: str) -> dict[str, object]:
        return {member.name: getattr(record, member.name) for member in fields(record) if member.name not in left_out}

    @classmethod
    def _write_graph(cls, graph: Graph, measurement: Measurement) -> dict[str, object]:
        return {
            "model": graph.model.name,
            "label": graph.label,
            "method": graph.method.name if graph.method.is_pte else None,
            **cls._fields(graph, "method"),
            "figures": {output: figure_texts(figures) for output, figures in graph.figures.items()},
            **cls._failure_fields(graph),
            **cls._fields(measurement, "graphs"),
        }

    @staticmethod
    def _failure_fields(graph: Graph) -> dict[str, object]:
        """Schema 1 also tells of failures in these fields, which follow from the graph's `failures`."""
        fatal = [failure for failure in graph.failures if not failure.was_survived]
        first_by_units: dict[str, object] = {}
        for failure in graph.failures:
            if failure.stage != "compile":
                stage = "run" if failure.is_at_run else "plan"
                fault = None if failure.kind == "printed" else failure.kind
                first_by_units.setdefault(failure.compute_units, {"stage": stage, "fault": fault})
        plan_failed = bool(graph.no_plan) and not all(failure.is_at_run for failure in fatal)
        return {
            "compile_failure": graph.printed_failure,
            "prediction_failed": any(failure.is_at_run for failure in fatal),
            "timed_out": graph.timed_out,
            "internal": vars(graph.internal) | {"plan_failed": plan_failed, "failures": first_by_units},
        }

    def __init__(self) -> None:
        self.models: dict[str, ModelResult] = {}
        self.methods: dict[tuple[str, str, bool], MethodResult] = {}

    def read(self, data: Any) -> Report:
        require("schema" in data, f"is JSON, but not a report saved by {PROGRAM}.")
        require(data["schema"] <= self.NUMBER, f"is a report of a newer schema ({data['schema']}). Upgrade this tool.")
        for saved in data.get("models", []):
            defaults = {"version": data.get("version", __version__)}
            self.models[saved["name"]] = from_json(ModelResult, defaults | saved | {"methods": []})
        steps = {self._method(saved["model"], saved["name"]): saved["steps"] for saved in data.get("methods", [])}
        graphs = dict(enumerate(map(self._graph, data["graphs"])))
        for method in steps:
            for saved in steps[method]:
                graph = None if saved.get("graph") is None else graphs[saved["graph"]]
                require(graph is None or graph.model is method.model, DAMAGED)
                method.steps.append(from_json(Step, saved | {"graph": graph}))
        report = from_json(Report, data | {"models": list(self.models.values())})
        with suppress(Exception):  # A report opens whatever its findings hold.
            findings = data["findings"]
            report.gates = from_json(list[GateResult], findings.get("gates", []))
            report.changes = from_json(Changes, findings["changes"])
        return report

    def _method(self, model_name: str, name: str, is_named: bool = True, is_pte: bool = True) -> MethodResult:
        key = (from_json(str, model_name), from_json(str, name), is_pte)
        if key not in self.methods:
            model = self.models.setdefault(model_name, ModelResult(model_name))
            self.methods[key] = model.add_method(name, is_named, is_pte)
        return self.methods[key]

    @staticmethod
    def _figure(name: str, text: str) -> int | str:
        """The reverse of figure_texts."""
        if name in NUMERIC_FIGURES and re.fullmatch(r"[1-9]\d{0,2}(,\d{3}){0,9}", text):
            return int(text.replace(",", ""))
        return text

    def _graph(self, saved: Any) -> Graph:
        if saved.get("method") is None:
            is_named = saved["label"] != join_given(": ", saved["model"], saved.get("part"))
            method = self._method(saved["model"], saved["function"], is_named, is_pte=False)
        else:
            method = self._method(saved["model"], saved["method"])
        graph = from_json(Graph, saved | {"method": method, "figures": {}})
        for output, texts in from_json(dict[str, dict[str, str]], saved.get("figures", {})).items():
            graph.figures[output] = {cast(Figure, name): self._figure(name, text) for name, text in texts.items()}
        measurement = from_json(Measurement, saved | {"graphs": [graph]})
        require(all(len(axis) == 2 for feature in graph.inputs for axis in feature.ranges), DAMAGED)
        require(all(timing.compute_units in UNITS for timing in measurement.timings), DAMAGED)
        if "failures" not in saved:
            graph.failures = from_json(list[Failure], Migration.failures(saved))
        Migration.note_largest_outputs(measurement)
        if graph.bisection and "op_numbers" not in saved["bisection"]:
            Migration.complete_bisection(graph.bisection, graph, measurement)
        method.graphs.append(graph)
        if measurement.timings or measurement.power or measurement.timed_inputs:
            method.measurements.append(measurement)
        elif method.is_pipeline and method.measurements:
            method.measurements[0].graphs.append(graph)
        return graph


# ---- 4. Readers ------------------------------------------------------------------------------------------------------

LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."
CHUNK = 1 << 20


class Limit(NamedTuple):
    """A bound on some size in a file, so that a broken one can't take all our memory or time."""

    most: int
    what: str

    def check(self, value: int) -> None:
        if value > self.most:
            raise ComputePlanError(f"exceeds this script's limit of {self.most:,} {self.what}, so it was not read.")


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
        raise ComputePlanError(f"{name} could not be read: {os_error_text(error)}") from error
    except MemoryError:
        raise ComputePlanError(f"{name} needs more memory to read than there is.") from None
    except NameError:  # No data can cause one, so it is our bug.
        raise
    except Exception as error:  # Each parser and each decompressor has errors of its own.
        raise ComputePlanError(f"{name} {DAMAGED}") from error


# -- Bytes and folders


@dataclass(frozen=True)
class Span:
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

    @property
    def full_size(self) -> int:
        """The size of the file itself, where this is only a Git LFS pointer to it."""
        stated = re.search(rb"\nsize (\d{1,18})", self.head(1024))
        return int(stated[1]) if stated and self.is_lfs_pointer else self.size

    @staticmethod
    def decode(data: bytes) -> str:
        return data.decode(json.detect_encoding(data), "replace")

    def text(self, limit: Limit = MAX_TEXT) -> str:
        limit.check(self.size)
        require(not self.is_lfs_pointer, LFS_ADVICE)
        return self.decode(self.head(self.size))

    def copy_to(self, target: Path) -> None:
        with target.open("wb") as copy:
            self.write_to(copy)

    def write_to(self, copy: IO[bytes]) -> None:
        buffer = memoryview(bytearray(min(CHUNK, self.size)))
        with self.path.open("rb") as source:
            source.seek(self.offset)
            for done in range(0, self.size, CHUNK):
                chunk = buffer[: self.size - done]
                require(source.readinto(chunk) == len(chunk), f"{self.path.name} shrank while it was copied.")
                copy.write(chunk)


class Blob:
    """One constant in a weight file. Its header has a sentinel, and the size and the offset of its values."""

    SENTINEL = 0xDEADBEEF
    SIZE_AT, OFFSET_AT = 8, 16

    @classmethod
    def at(cls, weight_file: Span, offset: int) -> Span:
        """The values of the constant whose header is there."""
        require(weight_file.number("I", offset) == cls.SENTINEL, DAMAGED)
        size = weight_file.number("Q", offset + cls.SIZE_AT)
        return weight_file.part(weight_file.number("Q", offset + cls.OFFSET_AT), size)

    @classmethod
    def read(cls, weight_file: Span, offset: int, size: int) -> bytes | None:
        """None unless the values are there, at the expected size."""
        with suppress(ComputePlanError):
            values = cls.at(weight_file, offset)
            if values.size == size:
                return values.head(size)
        return None


def walk(root: Path, descend: Callable[[Path], bool] = lambda _: True) -> list[Path]:
    """The files and folders below a root, in natural order. It follows symlinks, and skips Finder's own files."""
    found: list[Path] = []

    def natural_order(path: Path) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(20), path.name)

    def visit(folder: Path, *above: Path) -> None:
        MAX_DEPTH.check(len(above))
        for path in sorted(folder.iterdir(), key=natural_order):
            if path.name.startswith("._") or path.name in (".DS_Store", "__MACOSX"):
                continue
            if isfile(path) or not exists(path):  # The second is a symlink to nothing.
                found.append(path)
            elif isdir(path) and path.resolve() not in above:  # A symlink may lead back up.
                found.append(path)
                if descend(path):
                    visit(path, *above, path.resolve())
            MAX_FILES.check(len(found))

    visit(root, root.resolve())
    return found


class Files(dict[str, Span]):
    """A model's files by relative path. A key that ends in "/" is a folder; a model of one file has the key ""."""

    @classmethod
    def of(cls, root: Path) -> Files:
        if not root.is_dir():
            return cls({"": Span.of_file(root)})
        files = cls()
        for path in walk(root):
            name = FileName.to_text(path.relative_to(root).as_posix())
            if path.is_dir():
                files[name + "/"] = Span(path, 0, 0)
            elif exists(path):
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

    def usable(self, name: str) -> Span:
        if defect := self.defect([name]):
            raise ComputePlanError(f"is incomplete: {defect}")
        return self[name]

    def are_same_as(self, other: Files) -> bool:
        """Compare the contents of two models, each of which lies on the disk by itself."""
        if self.keys() != other.keys():
            return False
        names = [name for name in self if not name.endswith("/")]
        return all(filecmp.cmp(self[name].path, other[name].path, shallow=False) for name in names)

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
# Any other type takes 2 bytes. An image's type is its colour space, and its values are its pixels.
BYTES_PER_VALUE = {"fp32": 4, "int32": 4, "bool": 1, "int8": 1, "uint8": 1, "RGB": 4, "BGR": 4, "GRAYSCALE": 1}


def count_values(shape: Iterable[int | None]) -> float:
    """How many values a tensor holds. An axis of unknown size counts as 1."""
    return min(math.prod((axis or 1 for axis in shape), start=1.0), 1e18)


class Tensor(NamedTuple):
    """A value in a function: an input, a constant, or the output of an op."""

    name: str = ""
    dtype: str = ""
    shape: Shape = ()
    const: bool = False
    ints: tuple[int, ...] = ()  # The value of a small integer constant, such as a kernel size.
    number: float | None = None  # The value of a scalar float constant, such as an exponent.
    floats: tuple[float, ...] = ()  # The values of an fp32 constant that stand in the program itself.
    blob: tuple[str, int] | None = None  # For any other fp32 constant: the name of its weight file, and its offset.
    word: str = ""  # The value of a string constant, such as a scatter's mode.
    storage: str = ""  # How a weight is compressed, such as "4-bit, blocks of 32".
    per_block: bool = False
    channel_scaled: bool = False  # It is a palette with a scale for each channel on top.
    palette_group: int = 0  # How many channels share a palette, if the weight has several.
    parts: tuple[str, ...] = ()  # The names of what a compressed weight is made from.
    loop_variable: int | None = None  # For an input of a nested block: which of them it is.

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("fp")

    @property
    def size(self) -> float:
        return count_values(self.shape)

    @property
    def byte_count(self) -> float:
        return self.size * BYTES_PER_VALUE.get(self.dtype, 2)

    @property
    def longest_axis(self) -> int:
        return max(filter(None, self.shape), default=0)

    @property
    def text(self) -> str:
        return self.dtype and self.dtype + shape_text(self.shape)


NO_TENSOR = Tensor()


class Analysis(NamedTuple):
    """What Core ML wrote about one op in analytics.mil."""

    backend: str
    ane_supported: bool
    estimates_ms: dict[str, float]
    message: str | None


@dataclass(eq=False)
class Node:
    """An op. The members of a tuple argument are named `values`, `values.1`, `values.2` and so on."""

    type: str
    args: dict[str, Tensor]
    outputs: list[Tensor]
    depth: int = 0  # How many loops and branches it lies in.
    analysis: Analysis | None = None

    def __post_init__(self) -> None:
        self.result = self.outputs[0] if self.outputs else NO_TENSOR
        self.name = self.result.name
        self.operands = [tensor for tensor in self.args.values() if not tensor.const]

    @staticmethod
    def is_constant(op_type: str) -> bool:
        return op_type == "const" or op_type.startswith("constexpr_")

    @staticmethod
    def arg_name(parameter: str, index: int) -> str:
        return f"{parameter}.{index}" if index else parameter

    def arg(self, name: str) -> Tensor:
        return self.args.get(name, NO_TENSOR)

    @property
    def activations(self) -> list[Tensor]:
        """Its inputs and outputs, without the constants."""
        return self.operands + self.outputs

    @property
    def is_unsized(self) -> bool:
        return any(None in tensor.shape for tensor in self.activations)


@dataclass(eq=False)
class Function:
    """A graph as the file has it."""

    name: str = "main"
    kind: str = ML_PROGRAM
    stage: str = ""  # Its place in a pipeline, such as "2" or "2.1".
    opset: str | None = None
    nodes: list[Node] = field(default_factory=list)
    inputs: Sequence[Feature] = ()
    outputs: Sequence[str] = ()
    image_outputs: dict[str, str] = field(default_factory=dict)  # The colour space of each, by its name.
    switch_ms: dict[str, float] = field(default_factory=dict)
    blobs: set[str] = field(default_factory=set)  # The weight files that it names.
    overflowing: set[Tensor] = field(default_factory=set)  # The fp32 constants that we saw pass fp16's limit.
    unreadable: str | None = None
    constexpr_counts: Counter[str] = field(default_factory=Counter)  # The ops that unpack compressed weights.
    # For a flexible input: each tensor's shape as coremltools infers it, at the default and at the largest input.
    default_shapes: Shapes | None = None
    largest_shapes: Shapes | None = None

    @staticmethod
    def substage(stage: str, index: int) -> str:
        MAX_DEPTH.check(stage.count("."))
        return join_given(".", stage, str(index + 1))

    @property
    def is_recorded(self) -> bool:
        return any(node.analysis for node in self.nodes)

    @property
    def weights(self) -> list[str]:
        """How the weights are stored, the commonest way first."""
        constants = {arg for node in self.nodes for arg in node.args.values() if arg.const}
        sizes: dict[str, float] = defaultdict(float)
        for tensor in constants:
            if tensor.is_float and len(tensor.shape) > 1:
                sizes[tensor.storage or tensor.dtype] += tensor.size
        return sorted(sizes, key=lambda storage: (-sizes[storage], storage))

    @property
    def fp32_op_count(self) -> int:
        return sum(node.result.dtype == "fp32" and node.type != "cast" for node in self.nodes)

    @property
    def output_tensors(self) -> list[Tensor]:
        tensors = {tensor.name: tensor for node in self.nodes for tensor in node.outputs}
        return [tensors.get(name, Tensor(name)) for name in self.outputs]

    def with_shapes(self, shapes: Shapes) -> Function:
        """A copy whose flexible tensors have the given shapes."""

        def sized(tensor: Tensor) -> Tensor:
            if None in tensor.shape and tensor.name in shapes:
                return tensor._replace(shape=tuple(shapes[tensor.name]))
            return tensor

        nodes = []
        for node in self.nodes:
            args = {name: sized(tensor) for name, tensor in node.args.items()}
            nodes.append(Node(node.type, args, list(map(sized, node.outputs)), node.depth))
        return replace(self, nodes=nodes)

    def locate_blobs(self, folder: str) -> list[str]:
        """Turn the names of its weight files into their paths within the model."""
        paths = (posixpath.join(folder, blob.removeprefix("@model_path/")) for blob in self.blobs)
        self.blobs = {Files.checked_path(posixpath.normpath(path)) for path in paths}
        return sorted(self.blobs)


@dataclass(eq=False)
class Package:
    """One Core ML model, in any of its forms."""

    suffix: str  # Core ML goes by it. A MIL text, which Core ML can't load, has none.
    files: Files
    functions: list[Function]
    inputs: Sequence[Feature] = ()  # Of the whole model: a pipeline is not fed by stage.
    default: str | None = None  # Set only in a multifunction model.
    spec: Span | None = None  # Its protobuf. A compiled model has none.
    header: str = "coremldata.bin"  # The file that describes its functions: its protobuf, if it has one.
    specification: int = 0  # The version of Core ML's format that it needs.
    converter: list[str] = field(default_factory=list)
    export_route: str | None = None
    defect: str | None = None  # A missing file that Core ML needs and the static check does not.
    aborts_core_ml: bool = False  # The defect is one that Core ML does not survive.

    def is_default(self, function: Function) -> bool:
        return self.default in (None, function.name)

    def weight_files(self, stage: str) -> dict[str, Span]:
        """Those that are there, by their last name."""
        paths = flatten(function.blobs for function in self.functions if function.stage == stage)
        return {posixpath.basename(path): self.files[path] for path in paths if path in self.files}

    @cached_property
    def weight_bytes(self) -> Counter[str]:
        """By stage: all the functions of a model count together, but each stage of a pipeline is a model of its own."""
        sizes: Counter[str] = Counter()
        for stage, path in {(function.stage, path) for function in self.functions for path in function.blobs}:
            if path in self.files:
                sizes[stage] += self.files[path].full_size
        return sizes


class Compression:
    """Tells how the op that unpacks a weight has it stored."""

    @classmethod
    def weight(cls, node: Node, tensor: Tensor) -> Tensor:
        parts = tuple(flatten((arg.name, *arg.parts[:4]) for arg in node.args.values()))
        group = max((arg.palette_group for arg in node.args.values()), default=0)
        if "lut" in node.args:
            storage, per_block = cls._palette(node.args["lut"].shape, tensor.shape)
            group = max(cls._groups(node.args["lut"].shape[:-2], tensor.shape), default=0)
        elif "scale" in node.args:
            storage, per_block = cls._scaled(node, tensor.shape)
        else:
            inner = next((arg for arg in node.args.values() if arg.storage), NO_TENSOR)
            storage = join_given(", ", inner.storage, "sparse" if "sparse" in node.type else "")
            per_block = inner.per_block
        # Quantisation scales integers. This scales floats: a palette's values, before or after the lookup.
        scales_a_palette = node.arg("data").is_float and sum(count != 1 for count in node.arg("scale").shape) == 1
        scaled = scales_a_palette or any(arg.channel_scaled for arg in node.args.values())
        return tensor._replace(
            const=True, storage=storage, per_block=per_block, channel_scaled=scaled, palette_group=group, parts=parts
        )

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
            return f"{name}, groups of {plural(groups[0], 'channel')}", False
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

    def declare_block_inputs(self, tensors: Iterable[Tensor]) -> None:
        self.declare(tensor._replace(loop_variable=index) for index, tensor in enumerate(tensors))

    def add(self, node: Node) -> None:
        """Define an op's outputs. A compressed weight is a constant, not an op of the function."""
        if Node.is_constant(node.type):
            self.function.constexpr_counts[node.type] += 1
            self.declare(Compression.weight(node, tensor) for tensor in node.outputs)
        else:
            self.function.nodes.append(node)
            self.declare(node.outputs)


# -- Protobuf: .mlmodel and .mlpackage


class CoremltoolsFiles:
    """The parts of coremltools that can be had without importing it, which takes seconds."""

    @staticmethod
    @cache
    def folder() -> Path | None:
        spec = importlib.util.find_spec("coremltools")
        if spec and spec.origin:
            return Path(spec.origin).parent
        return None

    @staticmethod
    def version() -> str | None:
        if folder := CoremltoolsFiles.folder():
            with suppress(OSError, IndexError):
                return str(re.findall(r'__version__ = "(.+?)"', (folder / "version.py").read_text("utf-8"))[0])
        return None

    @staticmethod
    @cache
    def proto(name: str) -> Any:
        folder = CoremltoolsFiles.folder()
        if folder is None:
            raise ComputePlanError("can't be read without coremltools. Run `pip install coremltools`.")
        package = sys.modules.setdefault("_coremltools_proto", types.ModuleType("_coremltools_proto"))
        package.__path__ = [str(folder / "proto")]
        try:
            return import_module(f"_coremltools_proto.{name}_pb2")
        except (ImportError, TypeError) as error:  # TypeError is how protobuf rejects code for another version.
            raise ComputePlanError(f"can't be read ({error}). Run `pip install -U coremltools protobuf`.") from error


@dataclass
class Protobuf:
    """Reads a message of Model.proto, seeking past its large leaves: an .mlmodel has its weights inline."""

    VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5  # The wire types.
    LARGE_FIELD = 1 << 16  # A longer field that is not a message holds weights or labels.

    file: IO[bytes]

    @classmethod
    def read(cls, span: Span, message_name: str) -> Any:
        require(not span.is_lfs_pointer, LFS_ADVICE)
        message = getattr(CoremltoolsFiles.proto("Model"), message_name)()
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
    CREATE_ML_KEYS = ("com.apple.createml.version", "com.apple.createml.app.version")  # Core ML itself goes by these.

    @classmethod
    def fill(cls, package: Package, description: Any) -> None:
        package.inputs = cls.inputs(description)
        described = {function.name: cls.inputs(function) for function in description.functions}
        images = {feature.name: feature for feature in package.inputs if feature.is_image}
        for function in package.functions:
            if function.stage:  # A compiled stage shows an image as a plain array.
                function.inputs = [images.get(feature.name, feature) for feature in function.inputs]
            else:
                function.inputs = described.get(function.name, package.inputs) or function.inputs
        cls._note_image_outputs(package, description)
        if described:
            package.default = description.defaultFunctionName or next(iter(described))
            order = {name: index for index, name in enumerate(described)}
            package.functions.sort(key=lambda function: order.get(function.name, len(order)))
        metadata = description.metadata.userDefined
        if version := metadata.get(cls.METADATA + "version"):
            package.converter.append(f"coremltools {version}")
        if source := metadata.get(cls.METADATA + "source"):
            package.converter.append(source)
        if any(key in metadata for key in cls.CREATE_ML_KEYS):
            package.converter.append(CREATE_ML)
        package.export_route = metadata.get(cls.METADATA + "source_dialect") or None

    @staticmethod
    def _note_image_outputs(package: Package, description: Any) -> None:
        """A program shows an image as a plain array."""
        described = {function.name: function for function in description.functions}
        for function in package.functions:
            for output in described.get(function.name, description).output:
                if output.type.HasField("imageType"):
                    function.image_outputs[output.name] = Protobuf.enum_name(output.type.imageType, "colorSpace")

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
        require(min(chain(feature.shape, *feature.enumerated), default=0) >= 0, DAMAGED)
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


class ProgramReader(Scope):
    """Reads one function of an ML program from its protobuf, and is the scope of its tensors meanwhile."""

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

    @staticmethod
    def count_ops(source: Any) -> int:
        """Count a function's ops without reading them, so that too large a model is refused quickly."""
        block = source.block_specializations.get(source.opset)
        if block is None:
            return 0
        return sum(not Node.is_constant(op.type) for op in block.operations)

    def read(self, source: Any) -> Function:
        require(source.opset in source.block_specializations, DAMAGED)
        block = source.block_specializations[source.opset]
        self.function.opset = self.MIL_NAMES.get(source.opset, source.opset)
        self.function.outputs = list(block.outputs)
        self.declare(map(self._tensor, source.inputs))
        self._read_block(block, 0)
        return self.function

    def _read_block(self, block: Any, depth: int) -> None:
        MAX_DEPTH.check(depth)
        MAX_STATEMENTS.check(len(block.operations))
        self.declare_block_inputs(map(self._tensor, block.inputs))
        for op in block.operations:
            if op.type == "const":
                name = op.outputs[0].name
                self[name] = self._constant(op.attributes["val"], name)
                continue
            args = self._args(op.inputs)
            if Node.is_constant(op.type):  # Before iOS 18, a compressed weight's parts are attributes.
                args.update((key, self._constant(op.attributes[key])) for key in op.attributes)
            self.add(Node(op.type, args, list(map(self._tensor, op.outputs)), depth))
            for nested in op.blocks:
                self._read_block(nested, depth + 1)

    def _args(self, inputs: Any) -> dict[str, Tensor]:
        args = {}
        for parameter in sorted(inputs):  # A protobuf map has another order in each process.
            for index, binding in enumerate(inputs[parameter].arguments):
                tensor = self.get(binding.name, NO_TENSOR) if binding.name else self._constant(binding.value)
                args[Node.arg_name(parameter, index)] = tensor
        return args

    def _tensor(self, named: Any) -> Tensor:
        return Tensor(named.name, *self.type_of(named.type))

    def _constant(self, value: Any, name: str = "") -> Tensor:
        constant = Tensor(name, *self.type_of(value.type), const=True)
        stored = value.immediateValue.tensor
        if value.HasField("blobFileValue"):
            self.function.blobs.add(value.blobFileValue.fileName)
        if constant.dtype == "int32":
            return constant._replace(ints=tuple(stored.ints.values[:8]))
        if constant.dtype == "string":
            return constant._replace(word="".join(stored.strings.values[:1]))
        if constant.dtype == "fp32" and value.HasField("blobFileValue"):
            blob = value.blobFileValue
            return constant._replace(blob=(posixpath.basename(blob.fileName), blob.offset))
        if constant.dtype == "fp32" and constant.shape:
            return constant._replace(floats=tuple(stored.floats.values[:64]))
        if constant.dtype not in ("fp16", "fp32") or constant.shape:
            return constant
        if len(stored.bytes.values) == 2:  # That is how an fp16 value is stored.
            return constant._replace(number=struct.unpack("<e", stored.bytes.values)[0])
        return constant._replace(number=first_of(stored.floats.values))

    @classmethod
    def type_of(cls, value_type: Any) -> tuple[str, Shape]:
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
        manifest = json.loads(files.usable("Manifest.json").text(MAX_INDEX))
        paths = {key: "Data/" + Files.checked_path(item["path"]) for key, item in manifest["itemInfoEntries"].items()}
        return cls._read_spec(files, paths[manifest["rootModelIdentifier"]], ".mlpackage")

    @staticmethod
    def load(header: Path, function: str) -> Any:
        """The whole spec, to be edited. If it has several functions, that one becomes the default."""
        spec = CoremltoolsFiles.proto("Model").Model.FromString(header.read_bytes())
        if spec.description.functions:
            spec.description.defaultFunctionName = function
        return spec

    @classmethod
    def with_default(cls, header: Path, function: str) -> bytes:
        return bytes(cls.load(header, function).SerializeToString())

    @classmethod
    def _read_spec(cls, files: Files, root: str, suffix: str) -> Package:
        spec = Protobuf.read(files.usable(root), "Model")
        package = Package(suffix, files, list(cls._functions(spec)), spec=files[root], header=root)
        package.specification = spec.specificationVersion
        require(package.functions, DAMAGED)
        Description.fill(package, spec.description)
        folder = posixpath.dirname(root)
        package.defect = files.defect(flatten(function.locate_blobs(folder) for function in package.functions))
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
            outputs = names_of(spec.description.output)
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
            sizes = flatten(tensor.dimValue for tensor in layer.outputTensor[:1])
            shape = tuple(size if size >= 0 else None for size in sizes)
            yield Node(kind, {}, [Tensor(name, "", shape) for name in layer.output[:1]])
            for name in nested.get(kind, ()):
                yield from cls._layers(getattr(getattr(layer, kind), name), depth + 1)


# -- MIL text: model.mil and analytics.mil


class MilReader:
    """Reads MIL text. Its strings and spacing are taken out first, so that regular expressions can read the rest."""

    TYPE = r"(?:state<)?tensor<(\w+),\[([\d?,]*)\]>>?"
    DECLARED = re.compile(rf"(?<![\w<])(?:{TYPE}|(\w+) |(list|dict|tuple)<[^ =()]{{0,200}}?>)([A-Za-z_]\w*)(?![\w<])")
    LITERAL = re.compile(rf"(?:{TYPE}|(\w+))\(\[?([-\d,]{{0,80}})")
    HEX_FLOAT = re.compile(r"(-?(?:inf|0x[\da-f](?:\.[\da-f]*)?p[-+]\d{1,3}))\)")  # As the compiler writes a scalar.
    HEX_FLOAT_IN_LIST = re.compile(r"-?0x[\da-f](?:\.[\da-f]{0,20})?p[-+]\d{1,3}")
    BLOB = re.compile(r"BLOB_(\d+)_(\d+)")  # As _flatten leaves it: the number of the file's name, and the offset.
    MEMBER = re.compile(r"[(,](\w+(?:<[^()]{0,200}>)?(?:\([^()]*\))?)")  # Of a tuple: a name or a literal.
    OP = re.compile(r"(?:([^=()]*)=)?(\w+)(?:<\w+>)?(?=\()")
    BREAK = re.compile(r"(;|\{(?<=[\w)\]]\{)|\}->\([^()]*\))")  # A block's brace follows a name; a dict's never does.
    KEY = re.compile(r"[,(\[](\w+)=")
    NAME = re.compile(r"\w+")
    ESCAPE = re.compile(r"\\(?:[nrt]|(.))")  # A line break or a tab becomes a space.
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
        """Replace each string by its number in self.strings, shorten blob references, and drop spacing and layouts."""
        parts = re.split(r'"([^"\\]*(?:\\.[^"\\]*)*)"?', text, flags=re.DOTALL)
        self.strings = [self.ESCAPE.sub(lambda escape: escape[1] or " ", string) for string in parts[1::2]]
        parts[1::2] = [f'"{number}"' for number in range(len(self.strings))]
        flat = " ".join("".join(parts).split())
        flat = re.sub(r" ?([,=()\[\]{}<>;]) ?", r"\1", flat)
        flat = re.sub(r'BLOBFILE\(path=[^()]{0,99}\("(\d+)"\),offset=[^()]{0,99}\((\d{1,18})\)\)', r"BLOB_\1_\2", flat)
        flat = re.sub(r"BLOBFILE\((?:[^()]{0,99}\([^()]{0,99}\)){0,9}\)", "BLOB", flat)
        flat = re.sub(r"tensor_buffer<(\w+),shape=(\[[\d?,]*\])[^<>]*>", r"tensor<\1,\2>", flat)
        return flat.replace(self.TRANSFER_SUFFIX, "")

    def _read_statement(self, statement: str, end: str) -> None:
        if statement.startswith("func "):
            self._start_function(statement)
        elif self.functions and statement:
            self._read_op(statement)
            if end == "{":  # The statement is, or ends in, the header of a nested block.
                self.scope.declare_block_inputs(self._declared(statement.rpartition("(")[2]))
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
            value = self._value(attributes.partition("val=")[2])
            name, dtype, shape = outputs[0][:3]
            self.scope.declare([value._replace(name=name, dtype=dtype, shape=shape, const=True)])
        elif Node.is_constant(op_type):  # Before iOS 18, a compressed weight's parts are attributes.
            self.scope.add(Node(op_type, self._args(arguments) | self._args("[" + attributes), outputs))
        elif op_type in self.TRANSFER_OPS:
            self.scope.setdefault(outputs[0].name, self._args(arguments).get("input", NO_TENSOR))
        else:
            self.scope.add(Node(op_type, self._args(arguments), outputs, self.depth, self._analysis(attributes)))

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
            for index, member in enumerate(members):
                args[Node.arg_name(parameter, index)] = self._value(member)
        return args

    def _value(self, text: str) -> Tensor:
        if text in self.scope:
            return self.scope[text]
        if literal := self.LITERAL.match(text):
            dtype, axes, scalar, numbers = literal.groups("")
            constant = Tensor("", dtype + scalar, self._shape(axes), True)
            if constant.dtype == "int32":
                return constant._replace(ints=tuple(map(int, re.findall(r"-?\d+", numbers))))
            if constant.is_float and (number := self.HEX_FLOAT.match(text, literal.start(4))):
                return constant._replace(number=float.fromhex(number[1]))
            if constant.dtype == "fp32":
                return self._fp32_array(constant, text[literal.start(4) :].partition(")")[0])
            if constant.dtype == "string":
                return constant._replace(word="".join(self._quoted(text)[:1]))
            return constant
        if name := self.NAME.match(text):
            return self.scope.get(name[0], NO_TENSOR)
        return NO_TENSOR

    def _fp32_array(self, constant: Tensor, values: str) -> Tensor:
        if blob := self.BLOB.match(values):
            return constant._replace(blob=(posixpath.basename(self.strings[int(blob[1])]), int(blob[2])))
        return constant._replace(floats=tuple(map(float.fromhex, self.HEX_FLOAT_IN_LIST.findall(values[:2000]))))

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
    """Reads an .mlmodelc. A stage that we can't read is marked and kept, since Core ML may still plan it."""

    MARKS = ("coremldata.bin", "model.mil", "model.espresso.net")
    # The layout of coremldata.bin is undocumented: a model type, a name, a gap, and the ModelDescription.
    # The gap opens with the specification's version, and the description has its length before it.
    NAME_LENGTH_AT, NAME_AT, GAP = 0x1C, 0x24, 32

    def __init__(self) -> None:
        self.needed = ["coremldata.bin"]

    @classmethod
    def read(cls, files: Files) -> Package:
        return cls()._package(files)

    def _package(self, files: Files) -> Package:
        functions = list(self._functions(files, "", ""))
        unstaged = [function for function in functions if not function.stage]
        if any(function.kind == NEURAL_NETWORK for function in unstaged):
            self.needed.append("model.espresso.weights")
        package = Package(".mlmodelc", files, functions, functions[0].inputs)
        package.defect = files.defect(self.needed)
        package.aborts_core_ml = bool(files.defect(["coremldata.bin"]))
        if names_of(unstaged) not in ([], ["main"]):
            package.default = unstaged[0].name
        with suppress(Exception):  # Without it, the MIL's own inputs stand.
            header = files["coremldata.bin"]
            description = self._description(header)
            Description.fill(package, Protobuf.read(description, "ModelDescription"))
            package.specification = header.number("Q", description.offset - header.offset - 8 - self.GAP)
        return package

    @classmethod
    def _description(cls, header: Span) -> Span:
        size_at = cls.NAME_AT + header.number("Q", cls.NAME_LENGTH_AT) + cls.GAP
        size = header.number("Q", size_at)
        require(size, DAMAGED)
        return header.part(size_at + 8, size)

    @classmethod
    def with_default(cls, header: Path, function: str) -> bytes:
        """coremldata.bin with another default function. Where a protobuf has a field twice, the later one counts."""
        with reading(header.name):
            old = cls._description(Span.of_file(header))
        default = CoremltoolsFiles.proto("Model").ModelDescription(defaultFunctionName=function)
        new: bytes = old.head(old.size) + default.SerializeToString()
        data = header.read_bytes()
        return data[: old.offset - 8] + struct.pack("<Q", len(new)) + new + data[old.offset + old.size :]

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
            self.needed += function.locate_blobs(folder)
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
            kind = CoremltoolsFiles.proto("Model").Model.DESCRIPTOR.fields_by_number[number].name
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


class Pte(dict[str, list[Step | Partition]]):
    """An ExecuTorch program: what each method calls, in order."""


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
    """Reads a .pte."""

    # The slots of the tables in ExecuTorch's schema/program.fbs.
    METHODS, INLINE_DATA, SEGMENTS, NAMED_DATA = 1, 3, 4, 7  # Program
    METHOD_NAME, CHAINS, OPERATORS, DELEGATES = 0, 5, 6, 7  # ExecutionPlan, which is a method
    INSTRUCTIONS = 2  # Chain
    CALL_TYPE, CALL = 0, 1  # Instruction
    CALLEE = 0  # KernelCall and DelegateCall
    OPERATOR_NAME, OVERLOAD = 0, 1  # Operator
    BACKEND, PROCESSED, SPECS = 0, 1, 2  # BackendDelegate
    IN_SEGMENT, DATA_INDEX = 0, 1  # BackendDelegateDataReference
    KEY, VALUE = 0, 1  # CompileSpec and NamedData
    OFFSET, SIZE = 0, 1  # DataSegment
    DATA = 0  # BackendDelegateInlineData
    PROGRAM = 2  # BundledProgram, from another schema: a .pte with its test cases.

    KERNEL_CALL, DELEGATE_CALL = 1, 2  # Values of CALL_TYPE. The others only move and free values.
    PROGRAM_SIZE_AT, SEGMENTS_AT = 16, 24  # In the extended header.

    def __init__(self, file: IO[bytes], whole: Span) -> None:
        super().__init__(file, whole)
        header = whole.head(12)
        require(header[4:8] == b"ET12", "is in a .pte format that this release does not know. Upgrade this tool.")
        self.base = 0
        if header[8:] == b"eh00":
            require(whole.number("Q", self.PROGRAM_SIZE_AT) <= whole.size, DAMAGED)
            self.base = whole.number("Q", self.SEGMENTS_AT)
        self.segments = list(map(self._segment, self.tables(self.root, self.SEGMENTS)))
        inline = self.tables(self.root, self.INLINE_DATA)
        self.inline = [self.data(table, self.DATA) for table in inline]
        named = self.tables(self.root, self.NAMED_DATA)
        self.named = {self.text(table, self.KEY): self.number(table, self.VALUE, "I") for table in named}
        self.package = cache(PayloadReader.read)  # Methods that share weights share a payload.

    @classmethod
    def read(cls, files: Files) -> Pte:
        program = files[""]
        with program.path.open("rb") as file:
            if program.head(8)[4:] == b"BP08":
                bundle = FlatBuffer(file, program)
                program = bundle.data(bundle.root, cls.PROGRAM)
            reader = cls(file, program)
            methods = reader.tables(reader.root, cls.METHODS)
            require(methods, DAMAGED)
            return Pte({reader.text(method, cls.METHOD_NAME): list(reader._calls(method)) for method in methods})

    def _segment(self, table: int) -> Span:
        size = self.number(table, self.SIZE, "Q")
        if not size:  # An empty one may lie past the file's end.
            return self.whole.part(0, 0)
        return self.whole.part(self.base + self.number(table, self.OFFSET, "Q"), size)

    def _calls(self, method: int) -> Iterator[Step | Partition]:
        kernels = []
        for table in self.tables(method, self.OPERATORS):
            name = join_given(".", self.text(table, self.OPERATOR_NAME), self.text(table, self.OVERLOAD))
            kernels.append(Step("kernel", name))
        delegates = list(map(self._delegate, self.tables(method, self.DELEGATES)))
        for instructions in self.tables(method, self.CHAINS):
            for instruction in self.tables(instructions, self.INSTRUCTIONS):
                kind = self.number(instruction, self.CALL_TYPE, "B")
                if kind in (self.KERNEL_CALL, self.DELEGATE_CALL):
                    callee = self.number(self.child(instruction, self.CALL), self.CALLEE, "I")
                    yield kernels[callee] if kind == self.KERNEL_CALL else delegates[callee]

    def _delegate(self, table: int) -> Step | Partition:
        backend = self.text(table, self.BACKEND)
        if backend != Partition.BACKEND:
            return Step("delegate", backend)
        processed = self.child(table, self.PROCESSED)
        store = self.segments if self.number(processed, self.IN_SEGMENT, "B") else self.inline
        payload = store[self.number(processed, self.DATA_INDEX, "I")]
        function = None
        if payload.head(4) == b"CMJR":  # A reference to one function of a payload that methods share.
            shared = json.loads(payload.head(MAX_INDEX.most)[4:])
            require(shared["key"] in self.named, "keeps a partition in a separate .ptd file. Export it as one file.")
            payload = self.segments[self.named[shared["key"]]]
            function = shared["functionName"]
        pairs = self.tables(table, self.SPECS)
        specs = {self.text(pair, self.KEY): self.text(pair, self.VALUE) for pair in pairs}
        return Partition(self.package(payload), function, specs)


# -- Xcode's performance report (.mlperf), and what a recorded plan tells of its model


# A compiled model's metadata has its own names for how weights are stored.
STORAGE_NAMES = {r"fp(\d+)": r"Float\1", r"(\d+)-bit palette.*": r"Palettized (\1 bits)", r"(\d+)-bit, .*": r"Int\1"}


@dataclass
class Traits:
    """What tells one export of a model from another that has the same op names."""

    values: dict[str, str] = field(default_factory=dict)  # Each key reads as a subject, such as "the input x".
    op_counts: Counter[str] = field(default_factory=Counter)  # By op type, in lower case and without underscores.
    storage: str = ""  # How the weights are stored, in the words of a compiled model's metadata.

    def add_inputs(self, inputs: Sequence[Feature]) -> None:
        inputs = [feature for feature in inputs if not feature.is_state]
        if inputs:
            self.values["the list of inputs"] = ", ".join(sorted(names_of(inputs)))
        for feature in inputs:
            if feature.shape:
                kind = "flexible" if feature.enumerated or feature.ranges else "fixed"
                dtype = "image" if feature.is_image else feature.dtype
                self.values[f"the input {feature.name}"] = f"a {kind} {dtype}{shape_text(feature.shape)}"
            if feature.is_flexible and not feature.is_image:  # We don't know how the metadata lists an image's sizes.
                self.values[f"the choice of shapes for {feature.name}"] = feature.choices

    def add_tensor(self, name: str | None, dtype: str | None, shape: Sequence[int | None] | None) -> None:
        if name and dtype and shape:
            self.values[f"the tensor {name}"] = dtype + shape_text(shape)

    def add_settings(self, node: Node) -> None:
        """Add an op's constants: a kernel size by its value, and a weight by its shape and its compression."""
        for name, tensor in node.args.items():
            subject = f"the {name} of {node.name}"
            if tensor.ints and tensor.size <= 6:  # The readers keep only the start of a longer one.
                self.values[subject] = shape_text(tensor.ints)
            elif tensor.const and tensor.is_float and tensor.shape:
                self.values[subject] = shape_text(tensor.shape)
            if tensor.storage:
                self.values[f"the compression of {subject}"] = tensor.storage

    def add_counts(self, counts: Mapping[str, int]) -> None:
        for op_type, count in counts.items():  # The metadata spells reduce_argmax as Ios16.reduceArgmax.
            self.op_counts[op_type.rpartition(".")[2].replace("_", "").lower()] += count

    @classmethod
    def of(cls, graph: Graph, function: Function | None) -> Traits:
        traits = cls()
        for pattern, name in STORAGE_NAMES.items():
            if graph.weights and (found := re.fullmatch(pattern, graph.weights[0])):
                traits.storage = found.expand(name)
        if not (function and function.is_recorded):  # An analytics.mil does not describe its inputs as a model does.
            traits.add_inputs(graph.inputs)
        for op in graph.ops:
            traits.add_tensor(op.output, op.dtype, op.shape)
        for node in (function or Function()).nodes:
            traits.add_settings(node)
        return traits

    def differences(self, recorded: Traits) -> Iterator[str]:
        """How a recording contradicts this model. What only one of the two tells is no contradiction."""
        for subject, ours in self.values.items():
            theirs = recorded.values.get(subject, ours)
            if theirs != ours and "?" not in ours:  # Core ML may record a flexible axis at one of its sizes.
                yield f"{subject} is {theirs} there and {ours} here"
        for op_type in sorted(self.op_counts | recorded.op_counts):
            if recorded.op_counts and self.op_counts[op_type] != recorded.op_counts[op_type]:
                counts = f"{recorded.op_counts[op_type]} there and {self.op_counts[op_type]} here"
                yield f"the count of {op_type} ops is {counts}"
        if recorded.storage and self.storage not in recorded.storage:
            yield f"the weights are {recorded.storage} there and {self.storage} here"


class XcodeReport(NamedTuple):
    """What may be shown of the report. Its serial number, device id, device name and paths are never read."""

    model_name: str
    size_bytes: int | None
    machine: Machine
    units: str
    functions: list[PlannedFunction]
    timing: Timing | None
    traits: dict[str, Traits]  # By function.


class XcodeReader:
    """Reads report.json. The layout is that of two real reports, both of ML programs."""

    FORMAT = "mlperf"
    UNITS = ("cpu_only", "cpu_and_gpu", "all", "cpu_and_ne")  # In the order of MLComputeUnits.
    DEVICES: ClassVar[dict[str, Device]] = {"neuralEngine": "ANE", "gpu": "GPU", "cpu": "CPU"}

    @classmethod
    def read(cls, data: Any) -> XcodeReport:
        results = data["deviceResults"]
        if "program" not in results["modelStructure"]:
            raise ComputePlanError("is Xcode's report of a model that is not an ML program. We can't read that.")
        sources = results["modelStructure"]["program"]["_0"]["functions"]
        functions = [PlannedFunction("", name, list(cls._ops(source["block"]))) for name, source in sources.items()]
        require(functions, DAMAGED)
        MAX_OPS.check(sum(op.device is not None for function in functions for op in function.ops))
        metadata = data.get("modelMetadata", {})
        info = data.get("deviceInfo", {})
        shown = {"device": info.get("modelName"), "os": info.get("osNameAndVersionWithoutBuildNumber")}
        machine = from_json(Machine, shown)
        if devices := results.get("availableComputeDevices"):
            machine.has_ane = "ANE" in map(cls._device, devices)
        units = cls.UNITS[from_json(int, data["computeUnit"])]
        return XcodeReport(
            posixpath.basename(metadata.get("fileName", "")) or "model",
            from_json(int, metadata.get("size", 0)) or None,
            machine,
            units,
            [function for function in functions if function.is_placed] or functions[:1],
            cls._timing(results, units),
            {function.name: cls._traits(metadata.get("rawMetadata", ""), function.name) for function in functions},
        )

    @classmethod
    def _traits(cls, raw_metadata: str, function: str) -> Traits:
        """Read the text of the compiled model's metadata.json. The plan is worth having without it."""
        traits = Traits()
        with suppress(Exception):
            (model,) = json.loads(raw_metadata)
            described = next((entry for entry in model.get("functions", []) if entry["name"] == function), model)
            traits.storage = from_json(str, model.get("storagePrecision", ""))
            traits.add_counts(from_json(dict[str, int], described.get("mlProgramOperationTypeHistogram", {})))
            traits.add_inputs(list(map(cls._feature, described.get("inputSchema", []))))
            for output in map(cls._feature, described.get("outputSchema", [])):
                if not output.enumerated:
                    traits.add_tensor(output.name, output.dtype, output.shape)
        return traits

    @staticmethod
    def _feature(schema: Any) -> Feature:
        dtype = schema.get("dataType", "").lower().replace("float", "fp").replace("double", "fp64")
        feature = Feature(schema["name"], dtype=dtype, shape=json.loads(schema.get("shape", "[]")))
        if schema.get("type") == "Image":
            feature.kind = "image"
            feature.shape = [int(schema["height"]), int(schema["width"])]
        if "1" in (schema.get("hasShapeFlexibility"), schema.get("hasSizeFlexibility")):
            feature.enumerated = json.loads(schema.get("enumeratedShapes", "[]")) or [feature.shape]
            ranges = [] if feature.is_flexible else json.loads(schema.get("shapeRange", "[]"))
            feature.ranges = [[low, high if 0 <= high < 2**31 else None] for low, high in ranges]
        return feature

    @classmethod
    def _device(cls, device: Any) -> Device:
        (kind,) = device["deviceType"]
        return cls.DEVICES.get(kind, "unknown")

    @classmethod
    def _ops(cls, block: Any, depth: int = 0) -> Iterator[PlannedOp]:
        MAX_DEPTH.check(depth)
        for operation in block["operations"]:
            values = {
                "operator": operation["operatorName"],
                "output": first_of(output["name"] for output in operation["outputs"]),
                "cost": (operation.get("cost") or {}).get("weight"),
            }
            op = from_json(PlannedOp, values)
            if usage := operation.get("deviceUsage"):
                op.device = cls._device(usage["preferred"])
                op.ane_supported = "ANE" in map(cls._device, usage["supported"])
            yield op
            for nested in operation.get("blocks", ()):
                yield from cls._ops(nested, depth + 1)

    @staticmethod
    def _timing(results: Any, units: str) -> Timing | None:
        def ms(work: str) -> list[float]:
            return [1e3 * seconds for seconds in from_json(list[float], results.get(work, {}).get("samples", []))]

        runs_ms = ms("predict")
        if not runs_ms:
            return None
        loads_ms = ms("load")
        timing = Timing.of_runs(units, runs_ms, first_of(loads_ms), "xcode")
        timing.loads_ms = loads_ms
        return timing


# -- What a path holds


Content = Package | Pte | XcodeReport | Report


def read_json(files: Files) -> XcodeReport | Report:
    """The order of Xcode's keys varies, so its report is told from ours only once it is parsed."""
    data = json.loads(files[""].text())
    return XcodeReader.read(data) if "deviceResults" in data else Schema1().read(data)


class FileHeader:
    """The first bytes of a file, or the names in a folder, from which its format is told."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.suffix = path.suffix.lower()
        self.is_folder = path.is_dir()
        self.names: set[str] = set()
        self.head = b""
        if self.is_folder:
            self.names = set(os.listdir(path))
        else:
            require(path.exists() or not path.is_symlink(), "is a link to a file that does not exist. Get it again.")
            require(path.exists(), "does not exist. Check the path.")
            require(path.is_file(), "is not a regular file. Save it to disk first.")
            self.head = Span.of_file(path).head(4096)
        self.text = Span.decode(self.head).lstrip()

    def is_package(self) -> bool:
        if self.is_compiled() and "Data" not in self.names:  # A compiled model may have a stray manifest.
            return False
        if self.suffix == ".mlpackage" and self.names & {"Manifest.json", "Data"}:
            return True
        manifest = self.path / "Manifest.json"  # Other things have one too.
        if not isfile(manifest):
            return False
        return "itemInfoEntries" in Span.decode(Span.of_file(manifest).head(MAX_INDEX.most))

    def is_compiled(self) -> bool:
        folders = (self.path, self.path / "model0") if self.is_folder else ()
        return any(exists(folder / mark) for folder in folders for mark in CompiledReader.MARKS)

    def matches(self, test: Callable[[FileHeader], bool] | bytes | str) -> object:
        """A test may also be a pattern for the first bytes, or for the first text."""
        if isinstance(test, bytes):
            return not self.is_folder and re.match(test, self.head, re.DOTALL)
        if isinstance(test, str):
            return re.match(test, self.text)
        return test(self)


class Format(NamedTuple):
    """A kind of input: how to tell it, and how to read it or why it is refused."""

    test: Callable[[FileHeader], bool] | bytes | str
    name: str = ""
    read: Callable[[Files], Content] | None = None
    suffix: str = ""  # Only a model has one. A folder's other inputs are read only if it holds no model.
    refusal: str = ""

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
        found = first_of(format for format in FORMATS if header.matches(format.test))
        if found is None:
            wanted = f"{', '.join(MODEL_SUFFIXES)}, analytics.mil or saved report"
            raise ComputePlanError(f"is not a Core ML model, or is damaged. Give a {wanted}.")
        require(not found.refusal, found.refusal)
        return found


FOREIGN = "is {} file, not a Core ML model. Convert it with coremltools or export it with ExecuTorch first."
CORE_AI_SUFFIXES = (".aimodel", ".aimodelc")

# To add an input format, add a row. The first that matches decides.
FORMATS = (
    Format(lambda header: header.suffix in CORE_AI_SUFFIXES, refusal=CORE_AI),
    Format(FileHeader.is_package, "mlpackage", SpecReader.read_package, ".mlpackage"),
    Format(FileHeader.is_compiled, "mlmodelc", CompiledReader.read, ".mlmodelc"),
    FOLDER := Format(lambda header: header.is_folder, "folder"),
    Format(rb"\Z", refusal="is empty. Download or export it again."),
    Format(rb"....ET\d\d", "pte", PteReader.read, ".pte"),
    Format(rb"....BP08", "pte", PteReader.read, ".bpte"),
    ZIP := Format(rb"PK(\x03\x04|\x05\x06)", "zip"),
    Format(LFS_POINTER, refusal=LFS_ADVICE),
    Format(rb"....FT01", refusal="is a .ptd, which holds only tensors. Give the .pte beside it."),
    Format(
        rb".{257}ustar|\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd",
        refusal="is a tar archive or a compressed file. Unpack it, as with `tar xf`, and give what it holds.",
    ),
    Format(rb"GGUF", refusal=FOREIGN.format("a GGUF")),
    Format(rb"\x80[\x02-\x05]", refusal=FOREIGN.format("a PyTorch or pickle")),
    Format(rb'....\0\0\0\0\{"', refusal=FOREIGN.format("a safetensors")),
    Format(rb"....TFL3", refusal=FOREIGN.format("a TensorFlow Lite")),
    Format(rb"\x08.(\x12(\0|.[A-Za-z][\w .+-]{2,}))?[\x1a\x22\x28\x32\x3a]", refusal=FOREIGN.format("an ONNX")),
    MLMODEL := Format(rb"\x08[\x01-\x7f][\x12\x50\x80-\xff]", "mlmodel", SpecReader.read_model, ".mlmodel"),
    Format(r"program\s*\(", "mil", MilReader.read_text),
    SAVED_REPORT := Format(r"\{", "report", read_json),
    Format(
        r"## CoreML Profile|=== .* ===\r?\n",
        refusal="is this tool's Markdown or text, which is for reading. Give the model, or a report kept with --save.",
    ),
    Format("```", refusal="starts with a Markdown fence. Save only what stands between the fences."),
    Format(r"(?i)<!doctype|<html", refusal="is a web page. Download the raw file instead."),
)
MODEL_SUFFIXES = [format.suffix for format in FORMATS if format.suffix]


class Zip(io.FileIO):
    """A zip file. We unpack it ourselves, since extractall silently renames a path that leads outside it."""

    ENCRYPTED = 0x1  # Bits of a member's flags.
    UTF8_NAME = 0x800
    SYMLINK = 0xA  # The top four bits of its attributes.

    def read(self, size: int | None = -1, /) -> bytes:
        """zipfile reads a whole directory in one call, so refusing large reads bounds its memory and time."""
        MAX_INDEX.check(size or 0)
        return super().read(size)

    def names_a_model(self) -> bool:
        """Judge by the names alone, so that a zipped data set is not unpacked."""
        with zipfile.ZipFile(self) as archive:
            return any(map(Format.is_suggested_by, archive.namelist()))

    def unpack(self, target: Path) -> bool:
        """Write all but the symlinks, which could lead anywhere. Return whether there were any."""
        try:
            with zipfile.ZipFile(self) as archive:
                members = archive.infolist()
                self._check(members, target)
                for member in members:
                    self._unpack_member(archive, member, target)
        except NotImplementedError:
            raise ComputePlanError("uses a compression that Python can't read. Unzip it first.") from None
        return any(map(self._is_symlink, members))

    def _is_symlink(self, member: zipfile.ZipInfo) -> bool:
        return member.external_attr >> 28 == self.SYMLINK

    def _check(self, members: list[zipfile.ZipInfo], target: Path) -> None:
        parts = [member for member in members if Format.is_suggested_by(member.filename) and not member.is_dir()]
        if not parts and any(posixpath.basename(member.filename) == "data.pkl" for member in members):
            raise ComputePlanError(FOREIGN.format("a PyTorch"))
        if any(member.flag_bits & self.ENCRYPTED for member in members):
            raise ComputePlanError("is encrypted. Unzip it first.")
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

    THIRD_PARTY = ("site-packages", "node_modules", "__pycache__")
    ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")

    def __init__(self, folder: Path) -> None:
        self.formats = {path: self._format(path) for path in walk(folder, self._is_searched)}

    def find(self) -> list[Path]:
        models = self._once(list(filter(self._is_model, self.formats)))
        chosen = set(models or filter(self._is_report_or_mil, self.formats))
        return [path for path in self.formats if path in chosen or self._is_zipped_model(path)]

    @staticmethod
    def _format(path: Path) -> Format | None:
        with suppress(ComputePlanError, OSError):
            return Format.of(path)
        return None

    def _is_searched(self, folder: Path) -> bool:
        if folder.name.startswith(".") or folder.name in self.THIRD_PARTY:
            return False
        if folder.suffix.lower() in MODEL_SUFFIXES:  # It is read as a model, so that an empty one gets its error.
            return False
        is_environment = any(exists(folder / mark) for mark in self.ENVIRONMENT_MARKS)
        return self._format(folder) is FOLDER and not is_environment

    def _is_model(self, path: Path) -> bool:
        found = self.formats[path]
        if path.suffix.lower() in MODEL_SUFFIXES:  # Even a broken one, so that the user hears what is wrong with it.
            return True
        if found is MLMODEL:  # Its few opening bytes could as well be those of a raw tensor.
            with suppress(Exception):
                return bool(SpecReader.read_model(Files.of(path)))
            return False
        return bool(found and found.suffix)

    def _is_zipped_model(self, path: Path) -> bool:
        if path.suffix.lower() != ".zip":
            return False
        with suppress(Exception):
            if self.formats[path] is ZIP:
                with Zip(path) as archive:
                    return archive.names_a_model()
        return path.with_suffix("").suffix.lower() in MODEL_SUFFIXES  # A broken zip matters only if named as a model.

    def _is_report_or_mil(self, path: Path) -> bool:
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


# ---- 5. What we know about the ANE -----------------------------------------------------------------------------------

# This section is data, and it is the part that ages fastest. The comment above each row gives its evidence, and
# docs/evidence.md links to the sources. "Measured" means on an M4 with macOS 27, in the ANE microarchitecture study.

# -- Limits

# Measured.
MAX_AXIS = 65_536
MAX_INNER_AXIS = 32_768  # Of a matmul.
REFUSED_INNER_AXIS = 40_000  # No length between these two was tried.
MAX_KERNEL_WIDTH = 15  # Of a conv at stride 1. Other strides were not tried.
MAX_KERNEL_HEIGHT = 31
OTHER_KERNELS = [(16, 16)]  # These ran on the ANE, though they are past the limits above.
WIDEST_MAX_POOL = 8
OTHER_POOL_WIDTHS = [32]  # From Core ML's message: "must be [1-8] or 32".
SMALL_FLOPS = 2 * 512**3  # An fp16 matmul moved to an M4's ANE at this size (Vx issue 436).

MAX_SIDE_BEFORE_M4 = 16_384  # For a height or a width (ane-guide, and an iPhone 13's own message).
MAX_PHONE_BYTES = 1e9  # Of a whole Core ML model, with all its functions (the coremltools guide).
MAX_BYTES_BEFORE_M4 = 1 << 30  # hwnpu: an M1, M2 or M3 ran 0.99 GiB on the ANE, and 1.02 GiB on the CPU.
MAX_WEIGHT_BYTES = 2 << 30  # Core ML's own message. On an M4, 3.3 GB had no op on the ANE (onnxsim pull request 1403).
FP16_MAX = 65_504
MAX_SOFTPLUS_INPUT = math.log(32_768)  # 10.397. KataGo bounds its input there.
# Our choice. Returning 5.7 million scores was 5 ms slower than an argmax in the model; a vocabulary's are far fewer.
MAX_RETURNED_SCORES = 500_000
MAX_UNROLLED_STEPS = 100  # Our choice. A cell has about 20 ops, and a model of 2,024 ops is known to load well.
LARGE_IO_BYTES = 16e6  # 22.7 MB of logits cost an iPhone 16 5 ms a prediction (react-native-executorch issue 1459).
LEAST_PALETTE_GROUP = 8  # The coremltools guide advises groups of 8 or 16 channels.
MOST_VALUES_READ = 1 << 18  # Our choice, of 1 MiB. We look for a value past FP16_MAX only in a constant this small.
FP16_INFINITY_FROM = 1e38  # coremltools turns a constant this large into infinity. A smaller one keeps its op in fp32.
# A version of Core ML's format, its opset, and the macOS that it needs (coremltools' Globals.hpp), newest first.
NEWER_FORMATS = ((10, "ios26", 26), (9, "ios18", 15))
SLOW_LOAD_MS = 30_000  # Our choice: a wait that an app's users would not sit through.
# Published errors against fp32: 2.5% in healthy ANE runs, 14% in a tolerated loss, and 22% or more in broken runs.
MAX_OUTPUT_ERROR = 0.2
HEALTHY_OUTPUT_ERROR = 0.025
MUCH_WORK = 0.1  # Our choice. A verdict leads with older chips that lose this share, and a forecast must differ by it.
LEAST_SHARE = 0.01  # Our choice: ops with less of a model's work are minor, unless they interrupt the ANE.
# Our choice. If the heavy ops on one side of a refused op have less of the work, they can as well stay on the CPU.
LEAST_SHARE_BEYOND_AN_INTERRUPTION = 0.001

# -- Kinds of op

RELABELLING_OPS = ("reshape", "reshape_like", "expand_dims", "squeeze", "flatten2d", "identity")
# Published plans have these on the ANE far past MAX_AXIS: a reshape at 480,000, and an add at 67,072.
ANY_AXIS_OPS = (*RELABELLING_OPS, "add")
LIST_OPS = ("make_list", "list_scatter", "list_read", "list_write", "list_gather", "list_length")  # TensorFlow's loops.
WRITE_OPS = ("slice_update", "scatter", "scatter_along_axis", "scatter_nd")
# These only pass an fp32 tensor on. Casts were measured; the other two compute nothing themselves.
FP32_PASSING_OPS = ("cast", "while_loop", "cond")
INDEX_MAKERS = ("topk", "reduce_argmax", "reduce_argmin", "argsort", "non_zero", "non_maximum_suppression")
# The names of Core ML's backends in analytics.mil.
BACKEND_DEVICES: dict[str, Device] = {
    "ane": "ANE",
    "mps_graph": "GPU",
    "bnns": "CPU",
    "classic_cpu": "CPU",
    "mlc": "CPU",
    "e5_minimal_cpu": "CPU",
}
# What Core ML prints when a compile, a load or a prediction fails on the ANE. The load often succeeds all the same.
ANE_FAILURE = (
    r"(MILCompilerForANE|ANECCompile\(.{0,1000}?\) FAILED|ANE model load has failed"
    r"|ANEProgramProcessRequestDirect(\(\))? Failed"
    r"|Failed to build the model execution plan.{0,1000}?error code:? -?14\b).{0,1000}"
)

# -- Core ML's cost model

SWITCH_MS = 0.125  # Every recorded plan charges this to start the ANE, and to move between two devices.


class Rate(NamedTuple):
    """How fast Core ML expects an op to run, in GB/s or GFLOP/s. docs/forecast.md says how these were fitted."""

    ane: float
    cpu: float


BYTE_RATE = Rate(73.014, 60.845)
BYTE_RATES_BY_TYPE = {
    "relu": Rate(100, 100),
    "add": Rate(53.9, 21.83),
    "mul": Rate(53.9, 21.83),
    "transpose": Rate(68.8, 87.4),
    "concat": Rate(200, 23.0),
    "upsample_bilinear": Rate(198, 1.312),
    "gather": Rate(73.014, 23.05),
    "scaled_dot_product_attention": Rate(73.014, 36),
}
WIDE_ADD_BYTE_RATE = Rate(53.9, 63.4)  # add and mul on 4-byte types.
LAST_AXIS_TRANSPOSE_BYTE_RATE = Rate(68.8, 2.44)
FLOP_RATE = Rate(16_152, 754.49)
LINEAR_FLOP_RATE = Rate(580.43, 22.544)
THIN_CONV_FLOP_RATE = Rate(436.8, 31.37)  # A conv with under 12 FLOPs a byte.
OTHER_CONV_FLOP_RATE = Rate(7_161, 388.06)

# -- The form of a piece of advice

# Every fix ends with one of these, to say what it does to the model's outputs.
HOW_TO_COMPARE = "On a real input, compare the outputs with your source model's."
SAME = "The outputs stay the same."
ROUNDED = "The outputs stay the same, up to rounding."
MAY_CHANGE = f"This can change the outputs. {HOW_TO_COMPARE}"
LOSSY = f"Lower precision can change the outputs. {HOW_TO_COMPARE}"
RETRAIN = "This changes the outputs, so the model needs retraining."
OTHER_DEVICE = "The outputs can change on another device; `--benchmark` compares them."
ONLY_A_TEST = "This is only a test, so your model and its outputs stay as they are."
OR_THE_GPU = (
    "Or leave the model as it is, and let the GPU take this work: load it with the compute units `ALL`. `--benchmark`"
    " compares the times and the outputs."
)


@dataclass(frozen=True, eq=False)
class Fix:
    """One thing to change. The first sentence of its text must stand alone: a possible finding shows no more."""

    text: str
    outputs: str
    code: str = ""  # The heading of its snippet in docs/causes.md.
    worked: str = ""  # The fix in this op's own numbers. Here and in `text`, $name is one of the op's figures.
    pte_text: str = ""  # Replaces `text` for a .pte, where ExecuTorch's way differs from coremltools'.
    offers_gpu: bool = False  # For heavy work that this moves to the ANE only at a price, or not at all.
    origins: Sequence[str | None] = ()  # If there are any, it suits only a tensor of one of these origins.
    mark: Figure | None = None  # If there is one, it suits only an op that has this among its figures.
    when: Callable[[Graph, Op], object] = lambda graph, op: True

    def suits(self, graph: Graph, op: Op) -> bool:
        has_origin = not self.origins or op.origin in self.origins
        has_mark = not self.mark or self.mark in graph.figures_of(op)
        return has_origin and has_mark and bool(self.when(graph, op))


class Advice:
    """A cause, a suspect, a precision risk or a note. A report gives the first of its fixes that suits the model."""

    def __init__(self, name: str, title: str, why: str, *fixes: Fix, message: str = "", brief: str = "") -> None:
        self.name = name  # It stands in the JSON, where a cause's name may never change.
        self.title = title
        self.why = why
        self.fixes = fixes
        self.message = message  # For a refusal: a pattern that matches Core ML's own words for it.
        self.brief = brief  # For a possible finding: one short sentence. In it and in the title, {} is what was seen.


STATIC_EXPORTER = "`examples/apple/coreml/llama/export_static_llm_coreml.py`"
COMPILE_SPECS = "CoreMLBackend.generate_compile_specs"
SHORT_AXIS = f"{MAX_SIDE_BEFORE_M4:,} (which also suits chips before the M4)"

# -- Fixes that several rules share

STORE_AS_BUFFER = Fix(
    "Compute it once, and store it in the model as a constant. In PyTorch, use `register_buffer`.",
    SAME,
    code="int32 arithmetic on no input",
    origins=[FROM_CONSTANTS],
)
ONE_LAYER = "The sample code covers one layer in one direction, so apply it to each layer and each direction in turn."
LEAVE_STEPS_ON_CPU = Fix(
    "Leave this layer off the ANE, or split the model there, so that the parts around it are models of their own."
    f" Unrolling it is worth trying only for a fixed number of steps, up to about {MAX_UNROLLED_STEPS}.",
    SAME,
    offers_gpu=True,
    when=lambda graph, op: not op.extent or op.extent > MAX_UNROLLED_STEPS,
)
UNROLL_IN_KERAS = Fix(
    "Unroll it in the source model, for a fixed number of steps. A recurrent layer of Keras takes `unroll=True`.",
    ROUNDED,
    when=lambda graph, op: graph.is_from_tensorflow,
)
MADE_BY_CREATE_ML = Fix(
    "Create ML made this model, so there is no conversion to repeat. Load it with the compute units that"
    " `--benchmark` finds fastest, which may be the GPU.",
    OTHER_DEVICE,
    when=lambda graph, op: graph.is_from_create_ml,
)
BETWEEN_LAYERS = (
    "If that is too slow, run the model on the GPU, or split it in two there, since the op lies between layers."
)
COMPUTE_FIRST = Fix(
    "Compute it in the app, and pass its result in. It depends only on inputs and constants.",
    ROUNDED,
    mark="before the layers",
)
COMPUTE_LAST = Fix(
    "End the model before it, and compute the rest in the app. Only the outputs depend on it.",
    ROUNDED,
    mark="after the layers",
)
MOVE_OUT = (COMPUTE_FIRST, COMPUTE_LAST, Fix(BETWEEN_LAYERS, OTHER_DEVICE))
REPLACE_ACTIVATION = Fix(
    f"{BETWEEN_LAYERS} If it is an activation, you can instead replace it with another.",
    "Another activation changes the outputs, and needs retraining.",
)
INDEX_FIXES = (
    STORE_AS_BUFFER,
    Fix(
        "Compute in the app what these ops make from an integer input, such as a mask, and pass it in as fp16.",
        ROUNDED,
        code="int32 arithmetic on an input",
        origins=[FROM_INPUT],
    ),
    Fix(
        "Keep these values in floats, with no `.int()` or `.long()`, and select with a mask. fp16 holds whole numbers"
        " exactly only up to 2,048.",
        MAY_CHANGE,
        origins=[FROM_FLOATS],
    ),
    Fix(
        "If the model is too slow, end it before these ops, and run the rest in the app or as a second model."
        " Otherwise leave them, since only the model can compute such indices.",
        SAME,
        origins=INDEX_MAKERS,
    ),
    Fix(
        "Store what is constant in the model. Build masks and tables in the app, and pass them in as fp16.",
        ROUNDED,
        code="int32 arithmetic on an input",
    ),
)
# bisect_model's own check of the outputs fails on a plain coremltools 9.0.
HALVE = (
    '`ct.models.utils.bisect_model("model.mlpackage", "halves", check_output_correctness=False)`. That call fails if'
    " the last op holds over half of the weights, as a vocabulary head may."
)
TO_INT8 = (
    "Quantise the weights to int8, which halves fp16 weights. Use"
    ' `ct.optimize.coreml.OpLinearQuantizerConfig(dtype="int8", granularity="per_channel")`.'
)
SHRINK_THE_MODEL = (
    Fix(
        "Split the model into parts that each stay under that limit, and run them in turn. Halves would still be too"
        " large. If the weights are fp16, quantising them to int8 halves the number of parts.",
        f"Splitting keeps the outputs the same, up to rounding. {LOSSY}",
        when=lambda graph, op: graph.weight_bytes > 2 * MAX_WEIGHT_BYTES,
    ),
    Fix(
        f"{TO_INT8} Or split the model in two with {HALVE}",
        LOSSY,
        when=lambda graph, op: graph.is_uncompressed and graph.can_be_split,
    ),
    Fix(
        f"{TO_INT8} Or split the model into several smaller ones.",
        LOSSY,
        pte_text="Quantise the weights to int8 with torchao and `granularity=PerAxis(0)`, which halves fp16 weights."
        " Or split the model into several smaller ones.",
        when=lambda graph, op: graph.is_uncompressed,
    ),
    Fix(
        f"Split the model in two, and run the halves in turn. Use {HALVE}",
        ROUNDED,
        when=lambda graph, op: graph.can_be_split,
    ),
    Fix("Split the model into several smaller ones, and run them in turn.", ROUNDED),
)
SHRINK_OR_USE_THE_GPU = [replace(fix, offers_gpu=True) for fix in SHRINK_THE_MODEL]
PADDED = "The outputs stay the same only if the model masks the padding, so compare them on a short input."
ONE_SHAPE_EACH = Fix(
    "Use fixed shapes. Make one model or function for each size, and pad the input in the app.",
    PADDED,
    code="Fixed shapes",
)
FIXED_SHAPES = (
    Fix(
        "Use fixed shapes. If a length also tells the model where to write its cache, pass the position as an"
        " input instead, and attend over the whole cache with a mask of its full length.",
        PADDED,
        code="Fixed shapes",
        when=lambda graph, op: graph.states,
    ),
    Fix(
        f"{ONE_SHAPE_EACH.text} Enumerated shapes would not help, since the ops that compute the shape would stay.",
        PADDED,
        code="Fixed shapes",
        when=lambda graph, op: any(op.type == "shape" for op in graph.ops),
    ),
    Fix(
        f"{ONE_SHAPE_EACH.text} If you can't, try `ct.EnumeratedShapes` (iOS 18 for several inputs), or load with the"
        " `reshapeFrequency` hint `Infrequent`.",
        PADDED,
        code="Fixed shapes",
        pte_text="Use fixed shapes. Make one method for each size, and pad the input in the app. If you can't, try"
        " `CoreMLBackend.generate_enumerated_shapes_compile_spec` with `CoreMLPartitioner(lower_full_graph=True)`."
        " For fixed shapes, export_llama takes `--disable_dynamic_shape`.",
    ),
)
BLEND = Fix(
    "If it writes one row, blend with a mask that the app builds: `x * (1 - mask) + update * mask`.",
    SAME,
    code="scatter",
)
SCATTER_FIXES = [
    replace(BLEND, mark="update", origins=[None, FROM_INPUT]),
    Fix(
        "This scatter adds. If it overlaps and adds frames, as an inverse STFT does, write it as a `conv_transpose`"
        " whose stride is the hop. Otherwise multiply by a matrix of zeros and ones that sums the same values.",
        ROUNDED,
        code="Overlap-add",
        mark="add",
    ),
]
LAYERS = ("linear", "matmul", "conv")
SPLIT_HEAD = Fix(
    f"Return this layer's result as separate outputs of at most {SHORT_AXIS}. Join them in the app, and compute there"
    " any op that follows, such as a softmax.",
    SAME,
    code="A vocabulary head",
    worked="Its $length values make $pieces outputs.",
    origins=LAYERS,
    mark="after the layers",
    when=lambda graph, op: "long input" not in graph.figures_of(op),
)
CHUNKED = (
    "Convs give the same outputs if the overlap covers their receptive field. Attention and norms see only their chunk,"
    " so compare the outputs."
)

# -- Refusals of a whole op type

ASIN = "`2 * atan(x / (1 + sqrt((1 - x) * (1 + x))))`"
COSH = "`(exp(x) + exp(-x)) / 2`"
UNROLL_CELL = (
    "Unroll the cell into `linear`, `sigmoid` and `tanh` with the same weights, for a fixed number of steps."
    f" {ONE_LAYER}"
)
RECURRENT_OPS = ("lstm", "gru", "rnn")
LEAVE_ON_CPU = Fix("Leave it on the CPU. Even without this op, there is probably too little work for the ANE.", SAME)
RANKING_FIXES = [
    COMPUTE_FIRST,
    Fix(
        "Return the scores from the model, and rank them in the app.",
        SAME,
        code="argmax and argsort",
        mark="after the layers",
        when=lambda graph, op: op.flops <= MAX_RETURNED_SCORES,
    ),
    Fix(
        "Keep it in the model. Handing this many scores to the app has been slower than ranking them on the CPU.",
        SAME,
        mark="after the layers",
    ),
]
PASS_IN = "Compute it in the app, and pass it in as an fp16 input."
# Each op type with its fixes. Where none suits, MOVE_OUT follows. A row with no comment was measured, so give any other
# its own evidence.
REFUSED_OPS = {
    "asin": [Fix(f"Write it as {ASIN}.", ROUNDED, code="acos and asin")],
    "acos": [Fix(f"Write it as `pi / 2` minus {ASIN}.", ROUNDED, code="acos and asin")],
    "atanh": [
        Fix("Write it as `0.5 * log((1 + x) / (1 - x))`. In fp16, an x of 0.0001 then gives 0.", LOSSY, code="atanh")
    ],
    "cosh": [Fix(f"Write it as {COSH}. In fp16, that overflows once x passes 11.", MAY_CHANGE, code="cosh and sinh")],
    "sinh": [
        Fix(f"Write it as `tanh(x)` times {COSH}. That overflows once x passes 11.", MAY_CHANGE, code="cosh and sinh")
    ],
    "tan": [Fix("Write it as `sin(x) / cos(x)`. An M1 or M2 can't run those on the ANE either.", ROUNDED, code="tan")],
    "mod": [
        Fix("Write it as `x - y * floor(x / y)`. In fp16, that is exact only up to 2,000.", MAY_CHANGE, code="mod")
    ],
    "cumsum": [
        Fix(
            "Put the axis last, and multiply by a constant triangular matrix instead.",
            ROUNDED,
            code="cumsum",
            worked="For a forward, inclusive sum of $length, that is `x @ torch.ones($length, $length).triu()`.",
            when=lambda graph, op: op.dtype == "fp16" and 0 < (op.extent or 0) <= 1024,  # The matrix then takes 2 MB.
        ),
        Fix(
            "Take the running sum in the app, and pass in the mask or the table rows that it is for.",
            ROUNDED,
            code="int32 arithmetic on an input",
            origins=[FROM_INPUT],
        ),
    ],
    "band_part": [Fix("Select with a constant triangular mask: `torch.where(mask, x, 0.0)`.", SAME, code="band_part")],
    "reduce_prod": [
        Fix(
            "If the axis is short, use `math.prod(x.unbind(-1))`. If not, split the model there.",
            ROUNDED,
            code="reduce_prod",
        )
    ],
    "reduce_argmax": RANKING_FIXES,
    "argsort": RANKING_FIXES,
    **{op: [LEAVE_STEPS_ON_CPU, UNROLL_IN_KERAS, Fix(UNROLL_CELL, ROUNDED, code=op)] for op in RECURRENT_OPS},
    "scatter": SCATTER_FIXES,
    "scatter_along_axis": SCATTER_FIXES,
    "scatter_nd": SCATTER_FIXES,  # Inferred from the other scatters.
    "crop_resize": [Fix("Crop and resize in the app, and pass the crops in.", MAY_CHANGE, mark="before the layers")],
    "non_zero": [
        Fix(
            "Keep a fixed shape with `torch.where(keep, x, 0.0)`.",
            "The outputs stay the same only if what follows ignores rows of zeros, as a sum does.",
            code="non_zero",
        )
    ],
    "one_hot": [Fix(PASS_IN, SAME, code="one_hot", mark="before the layers")],
    "range_1d": [
        Fix(f"{PASS_IN} That holds whole numbers exactly only up to 2,048.", MAY_CHANGE, mark="before the layers")
    ],
    "random_normal": [Fix(PASS_IN, "The outputs stay as random as they were.")],
    "sliding_windows": [Fix("Stack one strided slice for each element of the window.", SAME, code="sliding_windows")],
}
OP_RULES = {
    op: Advice(f"{op} op", f"The ANE can't run {op}", f"The ANE has no {op} op.", STORE_AS_BUFFER, *fixes, *MOVE_OUT)
    for op, fixes in REFUSED_OPS.items()
}

# -- Other refusals

NO_CHANNEL_SCALE = Fix(
    "Palettise the original model again, without `enable_per_channel_scale=True`.",
    f"This changes the outputs, and may lose accuracy. {HOW_TO_COMPARE}",
    offers_gpu=True,
)
PER_CHANNEL = (
    "At 4 bits that loses accuracy (one small LLM's perplexity went from 58 to 95); 8 bits lose less, at nearly twice"
    " the size."
)
PER_CHANNEL_FLAGS = (
    "That is `--coreml-quantize c4w` in export_llama, `backend.coreml.quantize=c4w` in export_llm, and"
    " `--linear_quantize c4w` in export_static_llm_coreml."
)
TRY_THE_GPU = (
    "If so, load the model with the compute units `ALL`, so that the GPU takes them, and compare the times and the"
    " outputs with `--benchmark`."
)
DELIBERATE = f"These ops may be fp32 on purpose, to keep the outputs right. {TRY_THE_GPU}"
# A message of Core ML's gets the first rule that matches it. REFUSAL_TESTS has the static check's test of a rule.
RULES = (
    # Measured, and documented by Apple. KataGo keeps chosen ops in fp32 on purpose (its pull request 1205).
    FP32 := Advice(
        "fp32 compute",
        "Ops compute in fp32",
        "The ANE computes only in fp16.",
        MADE_BY_CREATE_ML,
        Fix(
            f"coremltools keeps these ops in fp32 on purpose, since a constant exceeds fp16's limit of {FP16_MAX:,}:"
            " $overflowing. If that is a mask's fill, use -1e4. If it is a variance or a scale, rescale it along with"
            " the layer before it.",
            LOSSY,
            offers_gpu=True,
            mark="overflowing",
            when=lambda graph, op: graph.computes_in_fp16,
        ),
        Fix(
            f"{DELIBERATE} If not, remove what keeps them there: an `op_selector` given with `compute_precision`, or a"
            " cast in the source model.",
            LOSSY,
            pte_text=f"{DELIBERATE} If not, remove the cast in the source model that keeps them there.",
            when=lambda graph, op: graph.computes_in_fp16,
        ),
        Fix(
            "Convert again with `compute_precision=ct.precision.FLOAT16` in `ct.convert`. Any value over"
            f" {FP16_MAX:,} then overflows.",
            LOSSY,
            code="fp32 compute",
            pte_text=f"Export again with `{COMPILE_SPECS}(compute_precision=ct.precision.FLOAT16)`, which is"
            f" `--dtype fp16` in export_static_llm_coreml. Any value over {FP16_MAX:,} then overflows.",
            offers_gpu=True,
        ),
        message="fp32",
    ),
    # Core ML's own message, and the coremltools guide. For palettes, a failed load in CoreML-LLM.
    PER_BLOCK := Advice(
        "per-block weights",
        "Weights are compressed per block",
        "The ANE allows one scale or palette per channel, not per block.",
        replace(NO_CHANNEL_SCALE, mark="channel scale"),
        Fix(
            'Set `"granularity": "per_channel"` in the `op_linear_quantizer_config` of your export.'
            f" {PER_CHANNEL_FLAGS} {PER_CHANNEL}",
            LOSSY,
            offers_gpu=True,
            when=lambda graph, op: "per_block" in graph.compile_specs.get("op_linear_quantizer_config", ""),
        ),
        Fix(
            "Compress the original model again, with"
            ' `ct.optimize.coreml.OpLinearQuantizerConfig(dtype="int8", granularity="per_channel")` or, for a palette,'
            f' `ct.optimize.coreml.OpPalettizerConfig(nbits=4, granularity="per_grouped_channel")`, which needs'
            f" scikit-learn. {PER_CHANNEL}",
            LOSSY,
            code="Per-block weights",
            pte_text="Quantise per channel: give torchao `granularity=PerAxis(0)` in place of `PerGroup`."
            f" {PER_CHANNEL_FLAGS} {PER_CHANNEL}",
            offers_gpu=True,
        ),
        message="per-cout",
    ),
    # Measured. The indices of a slice inside a model, or of a write to a state, may be int32: LLMs ship that way.
    INT32 := Advice(
        "int32 tensors", "Ops work on int32", "The ANE can't run int32 ops.", *INDEX_FIXES, message=r"\bint32"
    ),
    # Measured.
    GATHER_INDICES := Advice(
        "gather indices",
        "A gather has int16 indices",
        "The ANE's gather does not take int16 indices.",
        *INDEX_FIXES,
        message="gather index",
    ),
    # Measured.
    LONG_AXIS := Advice(
        "oversized axis",
        "A tensor axis is too long",
        f"The ANE allows an axis of {MAX_AXIS:,}.",
        Fix(
            "The tensor is flattened only to be reduced, as in a norm. Reduce over its original axes instead, or use a"
            " built-in norm such as `F.layer_norm`.",
            ROUNDED,
            code="A flattening norm",
            mark="flattened",
        ),
        Fix(
            "Move the front end, which shortens the input, into the app or a model of its own. Or feed the input in"
            f" overlapping chunks of at most {SHORT_AXIS}.",
            "Moving the front end keeps the outputs the same. Chunks change them if the model has attention or norms.",
            code="A long input, with the front end apart",
            origins=[FROM_INPUT],
        ),
        SPLIT_HEAD,
        Fix(
            "Return the pieces as separate outputs, and join them only in the app.",
            SAME,
            code="A vocabulary head",
            origins=["concat"],
            mark="after the layers",
            when=SPLIT_HEAD.when,
        ),
        Fix(
            f"Compute this tensor in pieces of at most {SHORT_AXIS}. Give each piece to its own slice of the next"
            " layer's weight, and add the results.",
            ROUNDED,
            origins=[*LAYERS, "concat"],
        ),
        Fix(
            f"Feed the model shorter, overlapping chunks, so that this axis stays within {SHORT_AXIS}.",
            CHUNKED,
            code="A long input, in chunks",
            worked="For an axis of $length, that takes at least $pieces chunks.",
            offers_gpu=True,
        ),
        message="not within supported range|Tensor dimensions",
    ),
    # Measured.
    LONG_MATMUL := Advice(
        "long matmul",
        "A matmul's inner axis is too long",
        f"The ANE allows an inner axis of {MAX_INNER_AXIS:,}.",
        Fix(
            f"Split the inner axis into pieces of at most {SHORT_AXIS}, and add their products. On those older"
            " chips, the split itself leaves the ANE.",
            ROUNDED,
            code="A long matmul",
            worked="An axis of $inner_axis makes $matmuls matmuls.",
        ),
    ),
    # Core ML's own message.
    Advice(
        "palettised large kernel",
        "A conv with a large kernel has a palette",
        "The ANE does not allow a palette on a conv with a large kernel.",
        Fix("Leave this conv out of the palettisation.", "The outputs change, and come closer to the original's."),
        message="(?i)palettized.*large kernel",
    ),
    # Measured.
    LARGE_KERNEL := Advice(
        "large conv kernel",
        "A conv kernel is too large",
        f"The ANE allows a kernel {MAX_KERNEL_WIDTH} wide and {MAX_KERNEL_HEIGHT} high.",
        Fix(
            f"Split the kernel into pieces at most {MAX_KERNEL_WIDTH} long, run each over a shifted slice of the input,"
            " and add the results.",
            ROUNDED,
            code="A large conv kernel",
            worked="A kernel of $kernel makes $convs convs.",
        ),
        message="large kernel",
    ),
    # Measured.
    WIDE_POOL := Advice(
        "wide pool kernel",
        "A max pool is too wide",
        f"The ANE allows a max pool {WIDEST_MAX_POOL} wide.",
        Fix(
            "Replace it with smaller max pools in a row. The sample code covers odd kernels that pad by half.",
            SAME,
            code="A wide max_pool",
            worked="The $kernel pool becomes $pools.",
        ),
        message="Pool kernel",
    ),
    # Each of the rest is known only from Core ML's own message, so the static check has no test for it.
    Advice(
        "slice_update op",
        "The ANE can't run this slice_update",
        "The ANE can't run a slice_update by itself.",
        BLEND,
        message="standalone slice_update",
    ),
    FLEXIBLE_SHAPE := Advice(
        "flexible shape",
        "Ops depend on a flexible shape",
        "These ops compute a shape, or work on one that is not fixed.",
        replace(ONE_SHAPE_EACH, when=lambda graph, op: graph.flexible_inputs),
        Fix("These shapes depend on the model's values. Keep each one fixed, and mask what is unused.", MAY_CHANGE),
        message="range shape flexibility|non-constant tensor shape",
    ),
    Advice(
        "padded batch or channels",
        "A pad is on the batch or the channels",
        "The ANE pads only the height and the width.",
        Fix("Replace the `pad` with a `concat` of the same values.", SAME),
        message=r"(?i)padding on the .* dimension",
    ),
    Advice(
        "reversed slice",
        "A slice runs backwards",
        "The ANE does not allow a slice with a negative step.",
        COMPUTE_FIRST,
        COMPUTE_LAST,
        Fix("Leave the slice out, and store the weights of the layer beside it in reverse order.", MAY_CHANGE),
        message="(?i)negative step",
    ),
    NEWER_CHIP := Advice(
        "needs a newer chip",
        "An op needs a newer chip",
        "This chip's ANE can't run the op, though a later chip's can.",
        STORE_AS_BUFFER,
        COMPUTE_FIRST,
        COMPUTE_LAST,
        REPLACE_ACTIVATION,
        message="doesn't support Neuron",
    ),
    UNSUPPORTED_OP := Advice(
        "unsupported op",
        "The ANE can't run an op type",
        "The ANE has no such op.",
        *MOVE_OUT,
        message="Unsupported MIL operation|MIL converter not implemented",
    ),
    HEAVY_WEIGHTS := Advice(
        "weights too large",
        "The weights are too large",
        "The ANE of an M1, M2 or M3 takes about 1 GB of weights, and that of an M4 takes 2 GB.",
        *SHRINK_OR_USE_THE_GPU,
        message="Weight file size",
    ),
    Advice(
        "inputs and outputs too large",
        "The inputs and outputs are too large",
        "The inputs, outputs and states together exceed the ANE's memory.",
        Fix(
            "Use a smaller batch or a shorter context.",
            "A smaller batch keeps the outputs the same. A shorter context changes them for long inputs.",
            offers_gpu=True,
        ),
        message="live io tensor memory",
    ),
    UNRESOLVED_INPUT := Advice(
        "unresolved input",
        "The ANE can't read an op's input",
        "The ANE's compiler rejects one of the op's inputs. That has been seen only on int32 comparisons.",
        *MOVE_OUT,
        message="Unable to resolve operation input",
    ),
    Advice(
        "unsupported data type",
        "An op has a data type that the ANE lacks",
        "The ANE does not allow one of this op's data types.",
        Fix("Keep the tensor that Core ML's message names in fp16.", LOSSY, offers_gpu=True),
        message=r"Invalid \w+ tensor format|Unsupported .*type|Output type .* is not supported|only support",
    ),
)
ALL_RULES = (*OP_RULES.values(), *RULES)
RULES_BY_NAME = {rule.name: rule for rule in ALL_RULES}
SIZE_RULES = (LONG_AXIS, LONG_MATMUL)  # These can't be checked where a tensor's size is unknown.

# -- Patterns of several refused ops, which are one cause

LOOP = Advice(
    "refused loop",
    "The ANE can't run a loop",
    "A loop counts its runs in int32, so the ANE runs neither the loop nor its body.",
    LEAVE_STEPS_ON_CPU,
    UNROLL_IN_KERAS,
    Fix(f"The loop looks like a GRU. {UNROLL_CELL}", ROUNDED, code="gru", mark="gru cell"),
    Fix(f"The loop looks like an LSTM. {UNROLL_CELL}", ROUNDED, code="lstm", mark="lstm cell"),
    Fix("Unroll the loop: repeat its body in the source model, once for each of a fixed number of steps.", ROUNDED),
)
# Tried on export_llama with ExecuTorch 1.4.1. A report names this cause after the rule that refuses the write.
SELECT_NEW_ROW = "write the new row with a one-hot mask, as `torch.where(one_hot, row, cache)`."
CACHE_WRITE = Advice(
    INT32.name,
    "A cache is written at an int32 position",
    "The model takes this tensor, writes into it and gives it back. The ANE can't do that at a position that varies.",
    Fix(
        f"Build a mask from the position, and {SELECT_NEW_ROW} Or make the cache a state (iOS 18), and write it with a"
        " slice, so that it is no longer passed in and out.",
        SAME,
        code="A cache write",
        pte_text=f"For an LLM, export with ExecuTorch's {STATIC_EXPORTER}, which is made for the ANE and has a runner"
        f" of its own. To keep your exporter, {SELECT_NEW_ROW} Or make the cache a state, with"
        " `CoreMLPartitioner(take_over_mutable_buffer=True)`, if your runtime was built with states. export_llama has"
        ' no flag for either: see "Export a Llama" in this tool\'s docs/causes.md.',
    ),
)
CACHE_WRITE_RULES = (INT32.name, *(f"{op} op" for op in WRITE_OPS))

# -- What older chips refuse


class Chip(NamedTuple):
    """What only this generation of the ANE, and later ones, can run."""

    name: str
    older: Sequence[str]  # The generations before it, the oldest first.
    op_types: Sequence[str]
    advice: Advice


NO_PHONE_DATA = "Only later chips have that op. We don't know which iPhones this applies to."
# From ane-guide, which measured the M1 and M2 and read the M3 and M4 from the compiler's tables. The newest is first.
CHIPS = (
    # The two phones are from published plans. This limit is on sizes, whatever the op's type.
    M4 := Chip(
        "M4",
        ("M1", "M2", "M3"),
        (),
        Advice(
            "needs an M4",
            f"Older chips: {{}} is too long for the ANE of an M1, M2 or M3, which allows {MAX_SIDE_BEFORE_M4:,}",
            f"Those chips allow a height or a width of only {MAX_SIDE_BEFORE_M4:,}. An iPhone 13 has that limit too,"
            " and an iPhone 16 Pro does not. We have no data on other phones.",
            # larql, on an M3 Max: a linear ran with 17,408 outputs, and was refused with 16,512 inputs.
            Fix(
                f"Split this layer's input and weight into pieces of at most {MAX_SIDE_BEFORE_M4:,}, and add the"
                " results. Compute the pieces apart from the start, since those chips can't split so long a tensor.",
                ROUNDED,
                code="A long matmul",
                worked="An input of $length makes $pieces pieces.",
                mark="long input",
            ),
            replace(SPLIT_HEAD, origins=(), when=lambda graph, op: op.type == "matmul"),
            Fix(
                "Ask for an fp16 output, since only the last cast to fp32 is too long. Give `ct.convert` the argument"
                " `outputs=[ct.TensorType(dtype=np.float16)]`, which needs iOS 16.",
                SAME,
                pte_text="Ask for an fp16 output, since only the last cast to fp32 is too long. Return `output.half()`"
                " from the model.",
                mark="after the layers",
                when=lambda graph, op: op.edge and op.type == "cast" and op.dtype == "fp32",
            ),
            replace(COMPUTE_LAST, when=lambda graph, op: not op.is_heavy),
            Fix(
                "For those chips, feed the model shorter, overlapping chunks, or run it on the GPU.",
                CHUNKED,
                code="A long input, in chunks",
            ),
        ),
    ),
    # Taking sin out of a vocoder took an M2 from 570 ms to 22 ms (mobius pull request 61).
    Chip(
        "M3",
        ("M1", "M2"),
        ("sin", "cos"),
        Advice(
            "needs an M3",
            "Older chips: the ANE of an M1 or M2 can't run {}",
            NO_PHONE_DATA,
            COMPUTE_FIRST,
            COMPUTE_LAST,
            REPLACE_ACTIVATION,
        ),
    ),
    Chip(
        "M2",
        ("M1",),
        ("topk", "resample"),
        Advice("needs an M2", "Older chips: the ANE of an M1 can't run {}", NO_PHONE_DATA, *MOVE_OUT),
    ),
)
CHIPS_BY_ADVICE = {chip.advice: chip for chip in CHIPS}

# -- Causes that lie in a setting, in the whole model, or in Core ML's choice

# ExecuTorch loads a partition with the compute units in its compile spec, and export_llama's default is cpu_only.
APP_EXCLUSIONS = {
    units: Advice(
        f"compute_units={units}",
        f"The .pte's setting compute_units={units} rules out the ANE",
        "The app runs it as it was exported, perhaps on purpose. The rest of this report is about a run with the ANE.",
        Fix(
            f"Export again with `{COMPILE_SPECS}(compute_unit=ct.ComputeUnit.CPU_AND_NE)`. That is"
            " `--coreml-compute-units cpu_and_ne` in export_llama, and `backend.coreml.compute_units=cpu_and_ne` in"
            " export_llm. From ExecuTorch 1.3, the app can instead set it at load, with"
            " `LoadOptionsBuilder::setComputeUnit`.",
            OTHER_DEVICE,
        ),
    )
    for units in UNITS_WITHOUT_ANE
}
PLAN_EXCLUSIONS = {
    units: Advice(
        f"--compute_units {units}",
        "The plan was not allowed to use the ANE",
        f"It was made with --compute_units {units}.",
        Fix("Run this again with `--compute_units cpu_and_ne`, and check that your app allows the ANE.", OTHER_DEVICE),
    )
    for units in UNITS_WITHOUT_ANE
}
NO_ANE = Advice(
    "the hardware",
    "This Mac has no ANE",
    "Only Macs with Apple silicon have one.",
    Fix("Run this on Apple silicon, with an arm64 Python.", ONLY_A_TEST),
)
RECORDED_WITHOUT_ANE = Advice(
    "the recording's compute units",
    "The recorded plan was not allowed to use the ANE",
    "It was recorded with compute units that leave the ANE out.",
    Fix("Record it again with the ANE allowed, or run this on a Mac with the model itself.", ONLY_A_TEST),
)
# ExecuTorch's guide, and coremltools issues 2370 and 2825. Against: ane-book ran Phi-4-mini on the ANE with a range.
RANGE_SHAPE = Advice(
    "range shape",
    "An input's shape is a range",
    "A range has kept some models off the ANE, though others run there with one.",
    *FIXED_SHAPES,
    brief="An input's shape is a range, which keeps some models wholly on the CPU.",
)
# In public reports, a failed compile shows as a message, or as a plan in which the ANE supports no op.
COMPILE_FAILED = Advice(
    "ANE compile failure",
    "The ANE failed on the whole model",
    "When that happens, Core ML runs the model on the CPU or the GPU instead, or fails to load it.",
    Fix(
        "Try the fixes of any other findings, or else find the op at fault and rewrite it.", MAY_CHANGE, offers_gpu=True
    ),
)
# sidekick: after a failed compile, Core ML can take an older loader, and use the ANE all the same.
PRINTED_FAILURE = Advice(
    COMPILE_FAILED.name,
    "Core ML printed a failure of the ANE",
    "It may then recover and use the ANE all the same, or run the model elsewhere. `--benchmark` shows which.",
    *COMPILE_FAILED.fixes,
)
UNEXPLAINED = Advice(
    "unexplained refusal",
    "The ANE can't run some ops, for a reason that we don't know",
    "Core ML gave no reason, and none of our rules fits.",
    Fix("Build these ops from simpler ones, or split the model there.", MAY_CHANGE, offers_gpu=True),
)
OLD_FORMAT = Advice(
    "refused layers",
    "The ANE can't run some layers",
    "The model is a neural network, Core ML's older format, for which Core ML gives no reasons.",
    MADE_BY_CREATE_ML,
    Fix(
        'Convert again with `convert_to="mlprogram"` in `ct.convert`. That computes in fp16 by default.',
        LOSSY,
        offers_gpu=True,
    ),
)
NEEDS_MODEL = Advice(
    "reason not recorded",
    "The ANE can't run some ops",
    "Xcode's report does not say why.",
    Fix("Run this on the model itself, with Xcode's report as `--plan`.", ONLY_A_TEST),
)
# Core ML never says why it passed over an op that the ANE can run. These four follow from its cost model.
NEIGHBOUR = Advice(
    "refused neighbour",
    "Other ops follow the refused ones off the ANE",
    "The ANE can run these ops, but switching devices around the refused ones would cost more than it saves.",
    Fix("Fix the ops that the ANE can't run, and these should move with them.", OTHER_DEVICE),
)
TOO_SMALL = Advice(
    "too small for the ANE",
    "There is too little work for the ANE",
    "Switching to the ANE and back would take longer than it saves.",
    Fix(
        "To gain from the ANE, each prediction would need more work, such as a larger batch.",
        MAY_CHANGE,
        pte_text="To gain from the ANE, each partition would need more work. If there are several, bring the steps"
        " between them into Core ML, so that the partitions merge. Or use a larger batch.",
    ),
)
PREFERS_GPU = Advice(
    "GPU preferred",
    "Core ML prefers the GPU",
    "The ANE can run these ops, but Core ML expects the GPU to be faster.",
    Fix(
        "The .pte's own settings keep it off the GPU. To plan it as the app runs it, use `--compute_units cpu_and_ne`.",
        ONLY_A_TEST,
        when=lambda graph, op: graph.app_compute_units == "cpu_and_ne",
    ),
    Fix(
        "If `--benchmark` shows CPU_AND_NE to be faster, load with `compute_units=ct.ComputeUnit.CPU_AND_NE`.",
        OTHER_DEVICE,
        pte_text="If `--benchmark` shows CPU_AND_NE to be faster, export with"
        f" `{COMPILE_SPECS}(compute_unit=ct.ComputeUnit.CPU_AND_NE)`.",
    ),
)
PREFERS_CPU = Advice(
    "CPU preferred",
    "Core ML prefers the CPU",
    "The ANE can run these ops, but Core ML expects the CPU to be faster.",
    Fix("No setting forces them onto the ANE. Leave them, if a timing on the same device is fast enough.", SAME),
)
EDGE = Advice("edge ops", "Normal ops on the CPU", "Casts, token lookups and the like normally run on the CPU.")
NOT_CHOSEN = (NEIGHBOUR, TOO_SMALL, PREFERS_GPU, PREFERS_CPU)
# It replaces a rule's own fixes where the ops are within the ANE's limits at the default shape.
SMALLER_SHAPES = Fix(
    "Allow only smaller shapes, and feed a larger input in overlapping chunks.",
    CHUNKED,
    code="A long input, in chunks",
    offers_gpu=True,
)

# -- What a run showed to fail

CORE_ML_FAILED = Advice(
    "Core ML failed",
    "Core ML failed {}",
    "Your app may fail in the same way.",
    Fix(
        "It may be a passing fault, or the doing of the cache folder that we give Core ML. Run this again, and time the"
        " model with `--benchmark`.",
        ONLY_A_TEST,
        when=lambda graph, op: all(failure.was_survived for failure in graph.failures),
    ),
    Fix(
        "Load it with compute units under which it works, if `--benchmark` finds any. Or find the op at fault, and"
        " rewrite it.",
        MAY_CHANGE,
    ),
)
WRONG_OUTPUTS = Advice(
    "wrong outputs",
    "The outputs may be wrong under {}",
    "Each device rounds and overflows in its own way, and Core ML raises no error for that.",
    Fix(
        "Find the op at which they go wrong. coremltools can help, with `MLModelComparator` or `MLModelValidator` from"
        " `coremltools.models.ml_program.experimental.debugging_utils` (coremltools 8.3 or later).",
        ONLY_A_TEST,
    ),
)
FALLBACK = Advice(
    "silent fallback",
    "The measurements suggest a silent fallback from the ANE",
    "A plan is only Core ML's intention. If a load fails on the ANE, the model runs elsewhere with no error.",
    Fix("Look for `ANECCompile() FAILED` in the app's log, and record `--trace` to see what runs.", ONLY_A_TEST),
)
FAILURES = (COMPILE_FAILED, PRINTED_FAILURE, CORE_ML_FAILED, WRONG_OUTPUTS, FALLBACK)

# -- What --bisect says in place of one of those. The finding keeps its name, and its title is what the search saw.

ATTACH_THE_CUT = "To report the fault, attach the cut that `--extract` keeps. It holds the weights of its ops."
TRY_OTHER_UNITS = "Load the model with other compute units, if any work."
SEARCHED = Advice(
    "",
    "{}",
    "Core ML was given the model cut short at several ops. An op may go wrong only together with those before it.",
    Fix(
        "Write the ops in question in another way, or split the model there and run the rest on a device that works."
        f" {ATTACH_THE_CUT}",
        MAY_CHANGE,
        when=lambda graph, op: graph.bisection and graph.bisection.outcome == "found",
    ),
    Fix(
        f"{TRY_OTHER_UNITS} {ATTACH_THE_CUT}",
        OTHER_DEVICE,
        when=lambda graph, op: graph.bisection and graph.bisection.shortest_failing,
    ),
    Fix(TRY_OTHER_UNITS, OTHER_DEVICE),
)
ERROR_BUILDS_UP = Advice(
    "",
    "{}",
    "Each op rounds in fp16, so some cut always passes our limit first. That may be all, unless the whole model's error"
    " is far beyond those of the cuts, which points to a later op.",
    Fix(
        "Compare the outputs with your source model's. If they are too far off, use other compute units, or keep the"
        " longest chains, such as residual sums and norms, in fp32.",
        MAY_CHANGE,
    ),
)
FIRST_NAN = Advice(
    "",
    "{}",
    f"NaN on the CPU too lies in the model, and not in a device. In fp16, a value over {FP16_MAX:,} becomes infinite,"
    " and arithmetic on that can give NaN.",
    Fix(
        "Check that your source model gives no NaN for these inputs. Then keep the op, and those that make its large"
        " values, in fp32, or scale those values down.",
        MAY_CHANGE,
    ),
)
# Never the call that made the copy: where a cache's position comes from a flexible axis, that ruins the cache.
FLEXIBLE_SHAPE_AT_FAULT = Advice(
    "",
    "The flexible shape is at fault: a copy with fixed shapes works",
    "--bisect made that copy, and no op changed its precision in it.",
    Fix(
        "Export again with fixed shapes, such as {}, and pad the input in the app. If a length also tells the model"
        " where to write its cache, pass the position as an input instead.",
        PADDED,
        code="Fixed shapes",
        when=lambda graph, op: graph.states,
    ),
    Fix("Export again with fixed shapes, such as {}, and pad the input in the app.", PADDED, code="Fixed shapes"),
)

# -- Suspects: patterns that made a load or a prediction fail for others. Each has counter-examples.

UNFUSE_ATTENTION = Fix(
    "Write it with `matmul` and `softmax`, and fill any mask with a finite value such as -1e4. In transformers, load"
    ' with `attn_implementation="eager"`, and make its fill finite too: it uses the lowest float, which can give NaN.',
    "With a finite fill, the outputs should stay the same, but compare them on an input with padding.",
    code="Fused attention with a mask",
    pte_text="Write it with `matmul` and `softmax`, and fill any mask with a finite value such as -1e4. For an LLM,"
    f' ExecuTorch\'s {STATIC_EXPORTER} does that. export_llama has no safe flag for it: see "Export a Llama" in'
    " this tool's docs/causes.md.",
)
STATE_WIDTH_STEP = 32
AS_INPUT_AND_OUTPUT = "pass it as an input and an output, in place of `register_buffer`."
# Several independent reports stand behind each of these.
SUSPECTS = (
    STATE_WIDTH := Advice(
        "state width",
        f"A state's width is not a multiple of {STATE_WIDTH_STEP}",
        "Such a state failed on the ANE in coremltools issue 2631.",
        Fix(
            "Pad its last axis to a multiple of 32. Slice it when you read it.",
            SAME,
            code="A state's width",
            pte_text=f"Pad its last axis to a multiple of 32. Slice it when you read it. Or {AS_INPUT_AND_OUTPUT}",
        ),
        brief="{}, and such widths have failed on the ANE.",
    ),
    # CoreML-LLM's notes on state layouts.
    CONCAT_STATE := Advice(
        "state written by concat",
        "A state is written by concat",
        "Several LLMs that do this have failed to load on the ANE.",
        Fix(
            "Write the new row with a mask: `cache[:] = cache * (1 - mask) + row * mask`.",
            "The rows then form a ring. The outputs stay the same for attention, but not where their order matters, as"
            f" for a conv. There, {AS_INPUT_AND_OUTPUT}",
            code="A state written by concat",
        ),
        brief="A state is written by `concat`, which has kept some models from loading on the ANE.",
    ),
    # CoreML-LLM's multimodal probe. Against: FluidAudio runs 12 states in such a model.
    SHARED_STATES := Advice(
        "multifunction states",
        "A multifunction model has states",
        "Such a model has failed to load on an iPhone.",
        Fix(
            "Save each function as a package of its own. Each package then holds the weights.",
            SAME,
            pte_text="Give `CoreMLBackend.generate_multimethod_weight_sharing_strategy_compile_spec` the strategy"
            " `DISABLED`. Each method then holds the weights.",
        ),
        brief="A multifunction model has states, which has kept one such model from loading on an iPhone.",
    ),
    RANGE_SHAPE,
    # sidekick's decision D15, and coremltools issue 1909. Against: coremltools issue 2370.
    ENUMERATED_SHAPES := Advice(
        "enumerated shapes",
        "An input has enumerated shapes",
        "Several such models have fallen off the ANE. One took 86 ms, against 2.4 ms with a fixed shape.",
        ONE_SHAPE_EACH,
        brief="An input has enumerated shapes, which keeps some models off the ANE.",
    ),
    CHANNEL_SCALE := Advice(
        "per-channel scale",
        "A palette has a scale for each channel",
        "For two people in coremltools pull request 2688, the load then aborted whenever the ANE was allowed.",
        NO_CHANNEL_SCALE,
        brief="A palette was made with `enable_per_channel_scale=True`, which has aborted loads on the ANE.",
    ),
    LONG_STRIDE := Advice(
        "conv_transpose stride",
        "A transposed conv has a long stride",
        "In coremltools issue 2450, an fp32 model failed to load with a stride of 16, and loaded with 8.",
        Fix(
            "If it fails to load, try the GPU, or retrain with two layers of shorter strides, such as 4 and 4 for 16.",
            RETRAIN,
            code="A conv_transpose stride",
        ),
        brief="A transposed conv has a stride over 8, which has kept another model from loading.",
    ),
)
MAX_TRANSPOSE_STRIDE = 8
# CoreML-LLM saw three states fail, but speech-swift runs 28. So this is shown only after Core ML has failed.
MANY_STATES = Advice(
    "many states",
    "The model has many states",
    "Models with three or more have failed on the ANE, though others run with dozens.",
    Fix(
        "Export fewer layers per model, and run the models in turn. Or pack the states into one, or pass the small"
        " ones as inputs and outputs.",
        ROUNDED,
    ),
)
MANY_STATES_COUNT = 3
ALL_SUSPECTS = (*SUSPECTS, MANY_STATES)
STATE_SUSPECTS = (STATE_WIDTH, CONCAT_STATE, SHARED_STATES, MANY_STATES)

# -- Precision risks: patterns that gave wrong outputs in fp16 or on the ANE, with no error

COMPARE_WITH_FP32 = "First compare the outputs with fp32's on a real input, and change nothing if they agree."
KEEP_NORMS_IN_FP32 = "keep the norms in fp32, along with the ops that make their values, and let the GPU take them."
CHECK_AGAIN = "A rewrite can make the outputs worse, so compare them again afterwards."
RISKS = (
    # Run in PyTorch's fp16: every output of flan-t5-small's encoder became zero, and NaN with vector_norm. Also
    # ExecuTorch pull request 19523. In CoreML-LLM's probe of Gemma 4, the ANE flushed tiny squares to zero.
    SUM_OF_SQUARES := Advice(
        "sum of squares",
        "A sum of squares can overflow or vanish",
        "In fp16, a square overflows once a value passes 256, and can become zero for a value under about 0.008. A"
        " norm that is written out then silently gives wrong results. RMSNorm is, and so are GroupNorm and the norms"
        " of TensorFlow once they are converted.",
        Fix(
            f"{COMPARE_WITH_FP32} If they differ, use an `op_selector` to {KEEP_NORMS_IN_FP32}",
            CHECK_AGAIN,
            when=lambda graph, op: graph.is_from_tensorflow,
        ),
        Fix(
            f"{COMPARE_WITH_FP32} If they differ, look at the values that enter the norms in fp32. If some are large"
            f" but none passes {FP16_MAX:,}, build an RMSNorm on `torch.linalg.vector_norm`, and a GroupNorm on"
            f" `F.layer_norm`. If they are tiny, or pass {FP16_MAX:,} as in T5, that can give NaN. Then"
            f" {KEEP_NORMS_IN_FP32}",
            CHECK_AGAIN,
            code="A sum of squares",
        ),
        brief="A sum of squares ({}), as in a norm, can give wrong outputs in fp16 if its values are large or tiny.",
    ),
    # cactus pull request 734, where a fill of -1e4 cured it.
    MASKED_ROW := Advice(
        "masked row",
        "A wholly masked row gives NaN",
        "The softmax of a row in which every score is -inf is NaN, on the CPU too. A padding mask can make such a row.",
        Fix(
            "Fill the masked scores with -1e4 instead.",
            "The outputs stay the same, unless an attention score is in the thousands or a whole row is masked.",
            code="A wholly masked row",
        ),
        brief="A softmax ({}) gives NaN if the mask hides a whole row, since it fills the scores with -inf.",
    ),
    # Run in fp16, op by op: the converted flan-t5-small gave only NaN. coremltools pull request 2669 traces the NaN of
    # other models from transformers to the same constant.
    INFINITE_MASK := Advice(
        "infinite mask",
        "A mask times infinity can give NaN",
        "0 times infinity is NaN. transformers builds masks this way with `torch.finfo(dtype).min`, which coremltools"
        " up to 9.0 turns into infinity in fp16. Later versions don't, but a file that has it stays at risk. The"
        " NaN can show on one device only, so right outputs on another don't clear it.",
        Fix(
            "Multiply by -1e4 instead, or build the mask in the app and pass it in.",
            "The outputs stay the same, unless an attention score is in the thousands.",
            code="An infinite mask",
        ),
    ),
    # coremltools issue 2687 on an M4, and ANEForge issue 113 on an M5.
    SOFTPLUS := Advice(
        "softplus",
        "softplus can drop to zero",
        "On the ANE, softplus silently returns 0 for an input over about 10.4 (coremltools issue 2687). Mish uses it.",
        Fix(
            "Write it as `F.relu(x) + torch.log(1 + torch.exp(-x.abs()))`.",
            "The outputs stay the same, except that in fp16 a result under 0.0005 becomes 0.",
            code="softplus",
        ),
    ),
    LOG_SUM_EXP := Advice(
        "logsumexp",
        "logsumexp can drop to zero",
        "On the ANE, logsumexp silently returns 0 once its sum overflows fp16 (coremltools issue 2690).",
        Fix(
            f"Subtract the maximum first, and add it back afterwards. Over more than {FP16_MAX:,} values, also work in"
            " shorter pieces, and take the logsumexp of their results.",
            ROUNDED,
            code="logsumexp",
        ),
    ),
    # sidekick's decision D25, on an M1 Max. An M4 ignored a constant causal mask too (llm-inference-macOS).
    MASKED_ATTENTION := Advice(
        "fused attention mask",
        "Fused attention can ignore its mask",
        "In other models, the ANE has silently ignored the mask, even a constant or a causal one.",
        UNFUSE_ATTENTION,
    ),
)
POSSIBLE_RISKS = (SUM_OF_SQUARES, MASKED_ROW)  # Many working models have these.
# The largest output of these ops, whatever fp16 value goes in. None is so far from zero that its square overflows.
BOUNDED_OPS = dict.fromkeys(("sigmoid", "tanh", "softmax", "l2_norm", "sin", "cos"), 1) | {"relu6": 6, "log": 12}

# -- Notes

LARGE_MODEL = Advice(
    "over 1 GB",
    "Large model",
    "The ANE of an iPhone, or of an M1, M2 or M3 Mac, takes about 1 GB. That of an M4 takes 2 GB.",
    *SHRINK_OR_USE_THE_GPU,
    brief="{}, and the ANE of an iPhone, or of an M1, M2 or M3 Mac, takes about 1 GB.",
)
# The compile took 40 minutes for one model and under 8 as 32 (coremltools issue 1900). The GPU was the fix in
# speech-swift pull request 466. The cache goes by the compiled model's path (the coremltools guide).
SLOW_LOAD = Advice(
    "slow first load",
    "Slow first load",
    "Your app will wait like that at its first launch, while Core ML compiles for the ANE, and again after an OS"
    " update. Later loads come from a cache.",
    Fix(
        "Load the model in the background, and keep the compiled model at one path. Splitting the model has helped"
        " others, and so has running it on the GPU, which skips this compile.",
        OTHER_DEVICE,
    ),
)
# react-native-executorch issue 1459, and yolo-ios-app 322. ExecuTorch's static LLM exporter is built to avoid this.
LARGE_IO = Advice(
    "large inputs and outputs",
    "Large inputs and outputs",
    "Copying them takes time wherever the ops run: 22.7 MB of logits cost an iPhone 16 5 ms.",
    Fix(
        "Use smaller images if the app allows it, since an image's type can't be made narrower.",
        "Smaller images change the outputs.",
        when=lambda graph, op: "images" in graph.internal.large_io,
    ),
    Fix(
        "If the output is a picture, declare it as a `ct.ImageType`, which takes 4 bytes a pixel in colour and 1 in"
        " grey. Scale it to 0 to 255 in the model first.",
        "The outputs are then rounded to whole numbers.",
        when=lambda graph, op: "picture as an array" in graph.internal.large_io,
    ),
    Fix(
        "Return only the cache's new rows, or make the cache a state (iOS 18).",
        SAME,
        when=lambda graph, op: "cache" in graph.internal.large_io,
    ),
    Fix(
        "Use fp16 inputs and outputs, and return only what the app needs.",
        LOSSY,
        when=lambda graph, op: "fp32" in graph.internal.large_io,
    ),
    Fix("Pass in and return only what the app needs.", SAME),
    brief="{}, which takes time.",
)
# WWDC25-FaceApp, by Xcode's reports from an iPhone 16 Pro. Some such convs did run on the ANE, so it is no refusal.
COMPUTED_WEIGHTS = Advice(
    "computed weights",
    "A layer's weights are computed at each prediction",
    "coremltools works such arithmetic out in advance only for uncompressed weights. In one model it put 90 more ops"
    " on the CPU, and a prediction went from 396 to 493 ms.",
    Fix("Apply that arithmetic to the weights in the source model, before you compress them.", MAY_CHANGE),
    brief="A layer's weights are computed at each prediction, which takes time and can put it on the CPU.",
)
# plantid saw twice the time with the same placement, and the coremltools guide says that more palettes are slower.
SMALL_PALETTES = Advice(
    "small palette groups",
    "Small palette groups",
    "More palettes are slower: one such model took twice the time, with every op on the same device.",
    Fix(
        "Palettise again with a `group_size` of 8 or 16. Start from the original model.",
        f"This changes the outputs, and may lose accuracy. {HOW_TO_COMPARE}",
    ),
    brief=f"The weights have palettes for groups of under {LEAST_PALETTE_GROUP} channels, which can be slow.",
)
# Whisper gained 1.3 times (whisper.cpp pull request 1716) and DistilBERT 6, but a ViT 1.1, and GPT-2 lost. Nearly every
# transformer has the pattern, so it is shown only where a measurement found the ANE in use but no faster than the GPU.
ATTENTION_LAYOUT = Advice(
    "attention layout",
    "The layout of attention",
    "Apple's layout has made some transformers 1.3 to 6 times faster on the ANE. Others gained nothing, and it can"
    " slow the GPU.",
    Fix(
        "Try Apple's layout for attention, from ml-ane-transformers. It has 1x1 convs on `[batch, channels, 1, length]`"
        " in place of `linear` layers, and takes one head at a time.",
        ROUNDED,
    ),
    brief="The ANE is no faster than the GPU here, and attention works on all heads at once.",
)
DEFAULT_SHAPE = Advice(
    "default shape",
    "The plan covers only the default shape",
    "At other shapes, the ops may run elsewhere.",
    Fix("Time the other shapes with `--benchmark --shape`.", ONLY_A_TEST),
    brief="{}, and at others the ops may run elsewhere.",
)
STATEFUL = Advice(
    "states",
    "States",
    "States often fail on the ANE, and only a run on a device can show that.",
    Fix("Check it with `--benchmark`.", ONLY_A_TEST),
    brief="The model keeps state, which has made some models fail on the ANE.",
)
OUTSIDE = Advice(
    "steps outside Core ML",
    "The model runs {} outside Core ML",
    "Core ML's plan does not cover them, and each one interrupts Core ML.",
    Fix(
        "These steps copy back the buffers that the model changes. To save the copies, make the buffers states, with"
        " `CoreMLPartitioner(take_over_mutable_buffer=True)`. Or return only what changed, and store it in the app, as"
        f" ExecuTorch's {STATIC_EXPORTER} does.",
        SAME,
        when=lambda graph, op: all(step.name.startswith("aten::copy_") for step in graph.model.outside),
    ),
    Fix(
        "Export with `CoreMLPartitioner(lower_full_graph=True)` as the only partitioner, and without"
        " `skip_ops_for_coreml_delegation`. That names any op to rewrite, and runs the rest in fp16 by default.",
        LOSSY,
    ),
)


# ---- 6. The static check ---------------------------------------------------------------------------------------------

# -- Following tensors through a function


class FlopCount:
    """A rough count of an op's FLOPs: two for each multiply-add, or else one for each output value."""

    @staticmethod
    def inner_axis(node: Node) -> int:
        """The axis that a matmul sums over: of the last two of x, the one that is not the result's rows."""
        rows, columns = (1, 1, *node.arg("x").shape)[-2:]
        result = node.result.shape
        is_transposed = len(result) > 1 and rows != result[-2] and columns == result[-2]
        return (rows if is_transposed else columns) or 1

    @classmethod
    def of(cls, node: Node) -> float:
        if not node.outputs:
            return 0.0
        result = node.result.size
        if node.type in ("conv", "linear"):
            return 2 * result * count_values(node.arg("weight").shape[1:])
        if node.type == "conv_transpose":
            return 2 * node.arg("x").size * count_values(node.arg("weight").shape[1:])
        if node.type == "matmul":
            return 2 * result * cls.inner_axis(node)
        if node.type == "einsum":  # MIL's einsum always sums over the last axis of its first operand.
            return 2 * result * count_values(node.arg("values").shape[-1:])
        if node.type == "scaled_dot_product_attention":
            return 4 * result * count_values(node.arg("key").shape[-2:-1])
        if node.type in RECURRENT_OPS:
            weights = sum(tensor.size for name, tensor in node.args.items() if name.startswith("weight"))
            return 2 * count_values(node.arg("x").shape[:2]) * weights
        if node.type.startswith("reduce_"):
            return node.arg("x").size
        return result


class Lineage(NamedTuple):
    """Where a tensor comes from. A set of inputs is held as a bit mask, with one bit for each input."""

    values: int = 0  # The inputs and states whose values it depends on.
    shapes: int = 0  # The flexible inputs whose shape it depends on.
    index_origin: str = ""  # For integers and masks: FROM_INPUT, FROM_FLOATS, or the op that made them.
    axis_origin: str = ""  # For an oversized axis: FROM_INPUT, or the op that made it so long.

    @classmethod
    def merged(cls, lineages: Iterable[Lineage]) -> Lineage:
        values = shapes = 0
        index_origin = axis_origin = ""
        for lineage in lineages:
            values |= lineage.values
            shapes |= lineage.shapes
            axis_origin = axis_origin or lineage.axis_origin
            # What the app can't compute outranks what it can, whatever else goes into the indices.
            if index_origin in ("", FROM_INPUT, FROM_FLOATS) and lineage.index_origin not in ("", FROM_INPUT):
                index_origin = lineage.index_origin
            index_origin = index_origin or lineage.index_origin
        return cls(values, shapes, index_origin, axis_origin)

    @property
    def origin(self) -> str:
        if self.values:
            return self.index_origin
        return FROM_SHAPE if self.shapes else FROM_CONSTANTS


class Dataflow:
    """Which op makes and which ops read each tensor of a function, and what follows from that."""

    SLICE_INDICES = ("begin", "end", "size", "stride")
    MOVERS = ("slice_", "cast", *RELABELLING_OPS)  # The starts of the op types that only select or relabel values.
    RANDOM_BIT = 1  # Set on the outputs of random_* ops, so that they are not taken for constants.

    def __init__(self, function: Function) -> None:
        self.function = function
        self.makers = {tensor.name: node for node in function.nodes for tensor in node.outputs}
        self.bits = {feature.name: self.RANDOM_BIT << index for index, feature in enumerate(function.inputs, 1)}
        self.flexible_bits = sum(self.bits[feature.name] for feature in function.inputs if feature.is_flexible)
        self.type_counts = Counter(node.type for node in function.nodes)
        # Many ops depend on the same inputs, and share one list of their names.
        self.input_names = cache(lambda mask: sorted(name for name, bit in self.bits.items() if bit & mask))

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        readers = defaultdict(list)
        for node in self.function.nodes:
            for tensor in node.operands:
                readers[tensor.name].append(node)
        return readers

    @cached_property
    def bodies(self) -> dict[Node, list[Node]]:
        """The ops inside each loop and each branch. They follow it in the function's list."""
        bodies = defaultdict(list)
        around: list[Node] = []
        for node in self.function.nodes:
            around[node.depth :] = [node]
            for outer in around[:-1]:
                bodies[outer].append(node)
        return dict(bodies)

    def runs(self, loop: Node) -> int | None:
        """How often a loop runs, if it counts from one constant to another in steps of 1, as a converted RNN does."""
        test, *body = self.bodies[loop]
        counter = test.arg("x").loop_variable
        if counter is None or test.type != "less" or self.readers[test.name]:
            return None
        start = loop.arg(Node.arg_name("loop_vars", counter)).ints
        limit = test.arg("y").ints
        steps = [node.arg("y").ints for node in body if node.type == "add" and node.arg("x").loop_variable == counter]
        if start and limit and (1,) in steps:
            return max(limit[0] - start[0], 1)
        return None

    @cached_property
    def lineages(self) -> dict[str, Lineage]:
        # A nested block's own inputs have no maker. They, and a loop's results, may depend on anything.
        loop = Lineage(sum(self.bits.values()) | self.RANDOM_BIT, index_origin="while_loop")
        unknown = loop if self.type_counts["while_loop"] else loop._replace(index_origin="")
        lineages = {}
        for feature in self.function.inputs:
            index_origin = FROM_INPUT if feature.is_integer else ""
            axis_origin = FROM_INPUT if max(feature.shape, default=0) > MAX_AXIS else ""
            lineages[feature.name] = Lineage(self.bits[feature.name], 0, index_origin, axis_origin)
        for node in self.function.nodes:
            merged = Lineage.merged(lineages.setdefault(tensor.name, unknown) for tensor in node.operands)
            if node.type == "while_loop":
                merged = loop
            for tensor in node.outputs:
                lineages[tensor.name] = self._of_output(node, tensor, merged)
        return lineages

    def _of_output(self, node: Node, tensor: Tensor, operands: Lineage) -> Lineage:
        values, shapes, index_origin, axis_origin = operands
        if node.type == "shape" and (flexible := (values | shapes) & self.flexible_bits):
            return Lineage(shapes=flexible)
        if node.type.startswith("random_"):
            values |= self.RANDOM_BIT
        if tensor.is_float or not values:
            index_origin = ""
        elif node.type in INDEX_MAKERS:
            index_origin = node.type
        else:
            index_origin = index_origin or FROM_FLOATS
        if tensor.longest_axis <= MAX_AXIS:
            return Lineage(values, shapes, index_origin)
        return Lineage(values, shapes, index_origin, axis_origin or node.type)

    def lineage(self, tensors: Iterable[Tensor]) -> Lineage:
        return Lineage.merged(self.lineages[tensor.name] for tensor in tensors if not tensor.const)

    @cached_property
    def state_values(self) -> set[str]:
        """The tensors that are written to a state, at once or after further updates."""
        written = set()
        for node in reversed(self.function.nodes):
            if node.type == "write_state":
                written.add(node.arg("data").name)
            elif node.type in ("slice_update", "cast") and node.name in written:
                written.add(node.arg("x").name)
        return written

    @cached_property
    def cache_writes(self) -> set[str]:
        """The results of the writes into a tensor that the model takes and gives back, and the indices of those.

        input ---> [cast, reshape or an earlier write] ---> slice_update or scatter ---> [the same] ---> output
        """
        passing = (*WRITE_OPS, "cast", *RELABELLING_OPS)
        nodes = [node for node in self.function.nodes if node.type in passing and node.arg("mode").word != "add"]
        targets = {node.name: node.args.get("data", node.arg("x")).name for node in nodes}
        taken = set(names_of(self.function.inputs))
        for name, target in targets.items():
            if target in taken:
                taken.add(name)
        returned = set(self.function.outputs)
        names = set()
        for node in reversed(self.function.nodes):
            if node.name in returned and node.name in taken and node.name in targets:
                returned.add(targets[node.name])
                if node.type in WRITE_OPS:
                    names.add(node.name)
            if node.name in names:
                names.update(tensor.name for tensor in node.operands if not tensor.is_float)
        return names

    @cached_property
    def cache_outputs(self) -> set[str]:
        """The outputs that give an input back with something written into it, or added to its end.

        input ---> [cast, slice or reshape] ---> a write, select, concat or blend ---> [the same] ---> output
        """
        given_back = {feature.name for feature in self.function.inputs if not feature.is_image}
        updated: set[str] = set()
        for node in self.function.nodes:
            data = {tensor.name for tensor in node.operands if tensor.is_float}
            if data.isdisjoint(given_back):
                continue
            # A blend is `cache * mask + new`, where no layer makes the mask.
            is_masking = node.type == "mul" and len(data) == 2 and data.isdisjoint(self.layer_results)
            is_update = is_masking or node.type in (*WRITE_OPS, "select", "concat")
            passes_update_on = node.type.startswith((*self.MOVERS, "add")) and not data.isdisjoint(updated)
            if is_update or passes_update_on:
                updated.add(node.name)
            if node.name in updated or node.type.startswith(self.MOVERS):
                given_back.add(node.name)
        return updated.intersection(self.function.outputs)

    @cached_property
    def layer_results(self) -> set[str]:
        """The tensors that a heavy op made, or that depend on one of those."""
        names: set[str] = set()
        for node in self.function.nodes:
            is_fed = any(tensor.name in names for tensor in node.operands)
            if names_heavy_op(node.type) or (is_fed and node.type != "shape"):
                names.update(names_of(node.outputs))
        return names

    @cached_property
    def computed_weights(self) -> set[str]:
        """The tensors that ops compute from a float weight and from no input.

        Arithmetic on an integer weight only decompresses it, and a cast or a transpose only moves its values.
        """
        weights = set()
        computed = set()
        for node in self.function.nodes:
            if any(tensor.name not in weights for tensor in node.operands):
                continue
            has_weight = any(
                tensor.const and tensor.is_float and tensor.size >= node.result.size > 1
                for tensor in node.args.values()
            )
            if not (has_weight or node.operands):
                continue
            weights.add(node.name)
            only_moves = node.type.startswith((*self.MOVERS, "transpose"))
            if not only_moves or any(tensor.name in computed for tensor in node.operands):
                computed.add(node.name)
        return computed

    def data_operands(self, node: Node) -> list[Tensor]:
        """An op's operands, without the indices that may be int32: those of an inner slice, or of a state write."""
        is_inner_slice = node.type in ("slice_by_index", "slice_by_size") and len(self.function.nodes) > 1
        if is_inner_slice or (node.type == "slice_update" and node.name in self.state_values):
            return [arg for name, arg in node.args.items() if name not in self.SLICE_INDICES and not arg.const]
        return node.operands

    @cached_property
    def slice_indices(self) -> set[str]:
        """The tensors that serve only to make the indices that data_operands leaves out."""
        used_as_data = set(self.function.outputs)
        indices = set()
        for node in reversed(self.function.nodes):
            name = node.name
            is_only_index = self.readers[name] and name not in used_as_data
            if is_only_index and not node.result.is_float and node.type not in INDEX_MAKERS:
                indices.add(name)
            else:
                used_as_data.update(names_of(self.data_operands(node)))
        return indices

    @cached_property
    def only_reduced(self) -> set[str]:
        """The oversized tensors that end in a reduction, and in nothing else."""
        names: set[str] = set()
        for node in reversed(self.function.nodes):
            name = node.name
            if node.result.longest_axis <= MAX_AXIS or name in self.function.outputs:
                continue
            if all(reader.type.startswith("reduce_") or reader.name in names for reader in self.readers[name]):
                names.add(name)
        return names

    @cached_property
    def conv1d_tensors(self) -> set[str]:
        convs = (node for node in self.function.nodes if node.type in ("conv", "conv_transpose"))
        return {tensor.name for node in convs for tensor in node.activations if len(tensor.shape) == 3}

    def source(self, reader: Node, parameter: str = "x") -> Node:
        """The op that made the values of another op's argument."""
        return self.maker(reader.arg(parameter))

    def maker(self, tensor: Tensor) -> Node:
        """The op that made a tensor's values, looking through a few ops that only slice or relabel them.

        For an input or a constant, that is an op with no type.
        """
        for _ in range(8):
            node = self.makers.get(tensor.name, Node("", {}, [tensor]))
            if not node.type.startswith(self.MOVERS):
                break
            tensor = node.arg("update" if node.type == "slice_update" else "x")
        return node


class Modules:
    """Places ops in the user's model. No file has source lines, but a weight keeps its module's path in its name."""

    # The converter's own names have a number after `weight` or `bias`, and nothing or only `var_7` before it.
    WEIGHT_NAME = re.compile(r"(?!var_\d+_(?:weight|bias))(.+?)_(?:weight|bias)(?!_\d)(?:_|$)")

    # What transformers, Llama and Whisper call their table of tokens. Its lookup may lie outside this graph.
    TOKEN_TABLE = re.compile(r"(^|_)(wte|shared|embed_tokens|(tok|token|word)_embeddings?)$")

    def __init__(self, flow: Dataflow) -> None:
        nodes = flow.function.nodes
        self.uses = Counter(tensor.name for node in nodes for tensor in node.args.values() if tensor.const)
        self.names: dict[str, str | None] = {}  # By an op's first output. None is a module with no name.
        self.owners: set[str] = set()  # The ops that are in their module, and not just next to it.
        self.tied: dict[str, str] = {}  # For an output layer, the embedding whose weight it borrows.
        modules = {node: self._own_module(node) for node in nodes}
        lookups = {module for node, module in modules.items() if node.type.startswith("gather")}
        for node, module in modules.items():
            if module and node.type in LAYERS and (module in lookups or self.TOKEN_TABLE.search(module)):
                self.tied[node.name] = module
                self.names[node.name] = None
            elif module:
                self.owners.add(node.name)
                self.names[node.name] = module
            elif any(tensor.const and tensor.is_float and tensor.size > 1 for tensor in node.args.values()):
                self.names[node.name] = None
        self._spread(flow)

    def locate(self, graph: Graph, op: Op) -> None:
        op.module = self.names.get(op.output or "")
        op.in_module = op.output in self.owners
        if op.output in self.tied:
            graph.add_figures(op, {"tied to": self.tied[op.output]})

    def _own_module(self, node: Node) -> str | None:
        for tensor in node.args.values():
            # The converter merges equal constants, so several modules may share a bias of zeros under one's name.
            is_merged = self.uses[tensor.name] > 1 and len(tensor.shape) < 2
            if is_merged or not tensor.const:
                continue
            for name in (tensor.name, *tensor.parts):
                if found := self.WEIGHT_NAME.match(name.removeprefix("p_")):  # torch.export adds that prefix.
                    return found[1]
        return None

    def _spread(self, flow: Dataflow) -> None:
        """Give each op without weights the module of the nearest op with weights, even if that one has no name."""
        pending = deque(name for name in self.names if name)
        while pending:
            name = pending.popleft()
            node = flow.makers[name]
            makers = [flow.makers[tensor.name] for tensor in node.operands if tensor.name in flow.makers]
            readers = flatten(flow.readers[tensor.name] for tensor in node.outputs)
            for neighbour in makers + readers:
                if neighbour.name and neighbour.name not in self.names:
                    self.names[neighbour.name] = self.names[name]
                    pending.append(neighbour.name)


class Edges:
    """Finds the ops that normally run on the CPU: input and output casts, token lookups, slice indices, and so on."""

    # What converters put between token ids and their table, to wrap negative indices and narrow the type.
    INDEX_OPS = ("cast", "greater_equal", "less", "add", "select", "reshape", "squeeze", "expand_dims", "identity")

    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self.function = flow.function
        self.nodes: set[Node] = set()
        self.table_rows: dict[str, int] = {}  # For each input that feeds a lookup, the rows of its table.
        self._find_lookups()
        self._find_boundary_ops()
        for node in self.function.nodes:
            # Indices that come from a flexible shape are not normal: a fixed shape would remove them.
            if node.name in flow.slice_indices and flow.lineage(node.outputs).origin != FROM_SHAPE:
                self.nodes.add(node)

    def _find_lookups(self) -> None:
        indices = set(names_of(self.function.inputs))
        for node in self.function.nodes:
            if not node.operands or any(tensor.name not in indices for tensor in node.operands):
                continue
            table = node.arg("x")
            if node.type in self.INDEX_OPS:
                indices.add(node.name)
            elif node.type == "gather" and table.const and len(table.shape) == 2 and table.is_float:
                self._walk_to_inputs(node, table.shape[0] or 1)

    def _walk_to_inputs(self, lookup: Node, rows: int) -> None:
        self.nodes.add(lookup)
        pending = list(lookup.operands)
        while pending:
            name = pending.pop().name
            maker = self.flow.makers.get(name)
            if maker is None:
                self.table_rows[name] = min(rows, self.table_rows.get(name, rows))
            elif maker not in self.nodes:
                self.nodes.add(maker)
                pending += maker.operands

    def _find_boundary_ops(self) -> None:
        function = self.function
        boundary = set(names_of(function.inputs)).union(function.outputs)
        boundary.update(node.arg("probabilities").name for node in function.nodes if node.type == "classify")
        pixels = {feature.name for feature in function.inputs if feature.is_image}
        for node in function.nodes:
            if node.type in ("mul", "add") and node.arg("x").name in pixels and node.arg("y").const:
                pixels.add(node.name)
                boundary.add(node.name)
                self.nodes.add(node)
            elif node.type in ("cast", "classify") and any(tensor.name in boundary for tensor in node.activations):
                self.nodes.add(node)


def find_overflowing_constants(function: Function, weight_files: Mapping[str, Span]) -> set[Tensor]:
    """The constants that make coremltools keep an op in fp32. Of a weight file, only small ones are read."""

    def values_of(tensor: Tensor) -> Iterable[float]:
        if tensor.blob is None:
            return (tensor.number or 0, *tensor.floats)
        name, offset = tensor.blob
        if name not in weight_files or tensor.size > MOST_VALUES_READ:
            return ()
        data = Blob.read(weight_files[name], offset, int(tensor.byte_count))
        return memoryview(data or b"").cast("f")

    constants = set()
    for node in function.nodes:
        for parameter, tensor in node.args.items():
            is_trained = parameter.startswith("weight")  # Those are far from the limit, and most of the file.
            if tensor.const and tensor.dtype == "fp32" and not is_trained:
                constants.add(tensor)
    return {
        tensor for tensor in constants if any(FP16_MAX < abs(value) < FP16_INFINITY_FROM for value in values_of(tensor))
    }


class Traffic:
    """What goes into a function and comes out of it at each prediction. A state stays inside Core ML."""

    def __init__(self, flow: Dataflow) -> None:
        function = flow.function
        self.caches = flow.cache_outputs
        self.images = {feature.name for feature in function.inputs if feature.is_image}.union(function.image_outputs)
        taken = [feature for feature in function.inputs if not feature.is_state]
        self.inputs = [Tensor(feature.name, feature.dtype, tuple(feature.shape)) for feature in taken]
        self.outputs = []
        for tensor in function.output_tensors:
            if colour_space := function.image_outputs.get(tensor.name):
                tensor = Tensor(tensor.name, colour_space, tensor.shape[-2:])
            self.outputs.append(tensor)
        self.total_bytes = self._bytes(self.inputs + self.outputs)

    @staticmethod
    def _bytes(tensors: Iterable[Tensor]) -> float:
        return sum(tensor.byte_count for tensor in tensors)

    @property
    def text(self) -> str:
        taken = size_text(self._bytes(self.inputs))
        return f"{taken} go in and {size_text(self._bytes(self.outputs))} come out at each prediction."

    def main_kinds(self) -> list[str]:
        """The kinds of tensor that make up most of it."""
        tensors = self.inputs + self.outputs
        caches = [tensor for tensor in self.outputs if tensor.name in self.caches]
        sizes = {
            "images": self._bytes(tensor for tensor in tensors if tensor.name in self.images),
            "picture as an array": self._bytes(filter(self._is_picture, self.outputs)),
            "cache": 2 * self._bytes(caches),  # It goes in too.
            "fp32": self._bytes(tensor for tensor in tensors if tensor.dtype == "fp32"),
        }
        return [kind for kind, size in sizes.items() if size > self.total_bytes / 2]

    def _is_picture(self, output: Tensor) -> bool:
        """It has one channel or three, and the model takes an image."""
        return bool(self.images) and len(output.shape) == 4 and output.shape[:2] in ((1, 1), (1, 3))


class MainPath:
    """Marks where a graph's ops lie: before its heavy ops, after them, or on the activations' way between them."""

    @classmethod
    def trace(cls, graph: Graph, flow: Dataflow, ops: dict[Node, Op]) -> None:
        makers: dict[str, list[Op]] = defaultdict(list)
        sources = {}
        for node, op in ops.items():
            sources[op] = flatten(makers[tensor.name] for tensor in node.operands)
            if node.type != "shape":  # A shape carries none of its tensor's values.
                for tensor in node.outputs or [node.arg("input")]:  # An op without outputs writes a state.
                    makers[tensor.name] = [op, *map(ops.__getitem__, flow.bodies.get(node, ()))]
        cls._mark(graph, sources)
        graph.internal.is_traced = True

    @classmethod
    def guess(cls, graph: Graph) -> None:
        """Where we can't follow the tensors, we take each op to read the one before it.

        Arithmetic on constants, shapes and integers builds masks and indices, so we take it to lie beside that line.
        """
        sources: dict[Op, list[Op]] = {op: [] for op in graph.ops}
        in_line = [op for op in graph.ops if op.origin not in (FROM_CONSTANTS, FROM_SHAPE, FROM_INPUT, FROM_FLOATS)]
        for earlier, op in pairwise(in_line):
            sources[op] = [earlier]
        cls._mark(graph, sources)

    @staticmethod
    def _work(graph: Graph, op: Op) -> float:
        """How much an op counts as a layer that the activations have to reach."""
        if op.is_heavy and "unsized" in graph.figures_of(op):  # It may be most of the work.
            return math.inf
        if op.is_heavy and op.device == "ANE":  # By Core ML's word, the work goes to the ANE for it, however light.
            return math.inf
        if op.is_heavy:
            return op.flops or 1
        # A token lookup and a state do next to no work, but they too can't move into the app.
        if op.type.endswith("_state") or (op.edge and op.type == "gather"):
            return 1
        return 0

    @classmethod
    def _mark(cls, graph: Graph, sources: dict[Op, list[Op]]) -> None:
        """`sources` has the ops in their order, each with the ops whose results it reads."""
        work = {op: cls._work(graph, op) for op in sources}
        before: dict[Op, float] = defaultdict(float)  # The most work on any way to an op, and on any way from it.
        after: dict[Op, float] = defaultdict(float)
        for op in sources:
            before[op] = max((before[source] + work[source] for source in sources[op]), default=0)
        for op in reversed(sources):
            for source in sources[op]:
                after[source] = max(after[source], after[op] + work[op])
        least = LEAST_SHARE_BEYOND_AN_INTERRUPTION * graph.ops.flops
        for op in (op for op in sources if op.is_off_ane or op.needs_chip or graph.figures_of(op)):
            if not before[op]:
                graph.mark(op, "before the layers")
            if not after[op]:
                graph.mark(op, "after the layers")
            if min(before[op], after[op]) > least:
                graph.mark(op, "main path")


# -- The tests of the rules, the suspects and the precision risks


class OpInContext:
    """One op with its function's dataflow, as a test sees it."""

    def __init__(self, node: Node, flow: Dataflow) -> None:
        self.node = node
        self.flow = flow
        self.type = node.type
        self.arg = node.arg
        self.tensors = flow.data_operands(node) + node.outputs

    def of_dtype(self, dtype: str) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.dtype == dtype]

    def longer_than(self, limit: int) -> list[Tensor]:
        if self.type in ANY_AXIS_OPS:
            return []
        return [tensor for tensor in self.tensors if tensor.longest_axis > limit]

    @property
    def stride(self) -> int:
        return max(self.arg("strides").ints, default=1)

    def role(self, tensor: Tensor) -> str:
        return "Its output" if tensor in self.node.outputs else "Its input"


class Offence(NamedTuple):
    """What a rule objects to in an op."""

    detail: str
    tensors: list[Tensor]
    origin: str = ""
    figures: Figures = {}  # noqa: RUF012 (never changed)
    extent: int | None = None


class RefusalTests(OpInContext):
    """The static check's test of each rule. A test returns the offence, or None."""

    def offences(self) -> dict[Advice, Offence]:
        if self.type in OP_RULES:
            return {OP_RULES[self.type]: self.op_type()}
        return {rule: offence for rule, test in REFUSAL_TESTS.items() if (offence := test(self))}

    def op_type(self) -> Offence:
        tensors = [tensor for tensor in self.tensors if "int" in tensor.dtype] or self.tensors
        shape = self.arg("x").shape
        axis = next(iter(self.arg("axis").ints), 0)
        extent = shape[axis] if -len(shape) <= axis < len(shape) else None
        figures: Figures = {}
        if extent:
            figures["length"] = str(extent)  # A fix quotes it in code, so it must not get commas.
        if (mode := self.arg("mode").word) in ("add", "update"):
            figures[cast(Figure, mode)] = ""
        origin = self.flow.lineage(tensors).origin
        if origin == FROM_CONSTANTS:  # Constant indices don't make its result a constant.
            origin = self.flow.lineage(self.tensors).origin
        return Offence(OP_RULES[self.type].why, tensors, origin, figures, extent)

    def fp32(self) -> Offence | None:
        tensors = self.of_dtype("fp32")
        if not tensors or self.type in FP32_PASSING_OPS:
            return None
        detail = f"{self.role(tensors[0])} is {tensors[0].text}. {FP32.why}"
        overflowing = self.flow.function.overflowing
        if names := [tensor.name or name for name, tensor in self.node.args.items() if tensor in overflowing]:
            return Offence(detail, tensors, figures={"overflowing": first_few(names, 4)})
        return Offence(detail, tensors)

    def per_block(self) -> Offence | None:
        for tensor in self.node.args.values():
            if tensor.per_block:
                marks: Figures = {"channel scale": ""} if tensor.channel_scaled else {}
                return Offence(f"Its weight is stored as {tensor.storage}. {PER_BLOCK.why}", [tensor], figures=marks)
        return None

    def int32(self) -> Offence | None:
        tensors = self.of_dtype("int32")
        if not tensors:
            return None
        tensors = [tensor for tensor in tensors if tensor in self.node.outputs] or tensors
        fact = f"{self.role(tensors[0])} is {tensors[0].text}."
        if self.node.name in self.flow.slice_indices:
            fact = "It computes the int32 indices of a slice."
        return Offence(f"{fact} {INT32.why}", tensors, self.flow.lineage(tensors).origin)

    def gather_indices(self) -> Offence | None:
        indices = self.arg("indices")
        if self.type != "gather" or indices.dtype != "int16":
            return None
        return Offence(GATHER_INDICES.why, [indices], self.flow.lineage([indices]).origin)

    @staticmethod
    def _length_figures(length: int) -> Figures:
        return {"length": length, "pieces": math.ceil(length / MAX_SIDE_BEFORE_M4)}

    def long_axis(self) -> Offence | None:
        tensors = self.longer_than(MAX_AXIS)
        if not tensors:
            return None
        longest = max(tensors, key=lambda tensor: tensor.longest_axis)
        length = longest.longest_axis
        origin = self.flow.lineage(tensors).axis_origin
        figures = self._length_figures(length)
        if origin in RELABELLING_OPS and all(tensor.name in self.flow.only_reduced for tensor in tensors):
            figures["flattened"] = ""
        if names_heavy_op(self.type) and tensors[0] in self.node.operands:
            figures["long input"] = ""
        detail = f"{self.role(longest)} has an axis of {length:,}. The ANE allows {MAX_AXIS:,}."
        return Offence(detail, tensors, origin, figures)

    def long_side(self) -> Offence | None:
        """What needs an M4. The last two axes are the height and the width, but a 1-D conv has its channels there."""
        for tensor in self.longer_than(MAX_SIDE_BEFORE_M4):
            if self.type == "linear" and tensor is self.node.result:  # Its outputs are channels.
                continue
            sides = tensor.shape[-1:] if tensor.name in self.flow.conv1d_tensors else tensor.shape[-2:]
            length = max(side or 1 for side in sides)
            if length > MAX_SIDE_BEFORE_M4 and not self.longer_than(MAX_AXIS):
                detail = f"{self.role(tensor)} is {tensor.text}."
                figures: Figures = {"side": detail, **self._length_figures(length)}
                is_summed_over = tensor is not self.node.result and length == FlopCount.inner_axis(self.node)
                if self.type in ("linear", "matmul") and is_summed_over:
                    figures["long input"] = ""
                return Offence(detail, [tensor], figures=figures)
        return None

    def long_matmul(self) -> Offence | None:
        if self.type != "matmul" or (length := FlopCount.inner_axis(self.node)) < REFUSED_INNER_AXIS:
            return None
        figures: Figures = {"inner_axis": length, "matmuls": math.ceil(length / MAX_SIDE_BEFORE_M4)}
        detail = f"Its inner axis is {length:,} long. The ANE allows {MAX_INNER_AXIS:,}."
        return Offence(detail, self.node.operands, figures=figures)

    def large_kernel(self) -> Offence | None:
        return self.kernel_past_limit() if self.stride == 1 else None

    def kernel_past_limit(self) -> Offence | None:
        """At any stride, though the limit is known only for a stride of 1."""
        if self.type != "conv":
            return None
        weight = self.arg("weight")
        kernel = [size or 1 for size in weight.shape[2:]]
        height, width = [1, 1, *kernel][-2:]
        if width > MAX_KERNEL_WIDTH and (height, width) not in OTHER_KERNELS:
            detail = f"Its kernel is {width} wide. The ANE allows {MAX_KERNEL_WIDTH}."
        elif height > MAX_KERNEL_HEIGHT:
            detail = f"Its kernel is {height} high. The ANE allows {MAX_KERNEL_HEIGHT}."
        else:
            return None
        convs = math.prod(math.ceil(size / MAX_KERNEL_WIDTH) for size in kernel)
        return Offence(detail, [weight], figures={"kernel": "x".join(map(str, kernel)), "convs": convs})

    def wide_pool(self) -> Offence | None:
        if self.type != "max_pool":
            return None
        kernel = self.arg("kernel_sizes")
        width = (1, *kernel.ints)[-1]
        x = self.arg("x")
        is_global = x.shape[-1:] == (width,) and self.node.result.shape[-1:] == (1,)
        if width <= WIDEST_MAX_POOL or width in OTHER_POOL_WIDTHS or is_global:
            return None
        figures: Figures = {}
        keeps_size = x.shape == self.node.result.shape and all(size % 2 for size in kernel.ints)
        if keeps_size and width < MAX_AXIS:
            figures = {"kernel": "x".join(map(str, kernel.ints)), "pools": self._pool_chain(kernel.ints)}
        return Offence(f"Its kernel is {width} wide. The ANE allows {WIDEST_MAX_POOL}.", [kernel], figures=figures)

    @staticmethod
    def _pool_chain(kernel: Sequence[int]) -> str:
        """Pools that do the work of one with odd sides, at stride 1. Their paddings have to add up to its padding."""
        most_padding = (WIDEST_MAX_POOL - 1) // 2
        count = math.ceil(kernel[-1] // 2 / most_padding)
        paddings = Counter(tuple((size // 2 + index) // count for size in kernel) for index in range(count))
        pools = []
        for padding, times in paddings.items():
            size = "x".join(str(2 * side + 1) for side in padding)
            sides = padding[0] if len(set(padding)) == 1 else padding
            pools.append(f"{plural(times, 'pool')} of {size} (stride 1, padding {sides})")
        return listing(pools)


# An op is judged by its type first, and then by these in turn.
REFUSAL_TESTS: dict[Advice, Callable[[RefusalTests], Offence | None]] = {
    FP32: RefusalTests.fp32,
    PER_BLOCK: RefusalTests.per_block,
    INT32: RefusalTests.int32,
    GATHER_INDICES: RefusalTests.gather_indices,
    LONG_AXIS: RefusalTests.long_axis,
    LONG_MATMUL: RefusalTests.long_matmul,
    LARGE_KERNEL: RefusalTests.large_kernel,
    WIDE_POOL: RefusalTests.wide_pool,
}


class PatternTests(OpInContext):
    """The tests of the suspects and precision risks that lie in one op. A test returns what it saw, or None."""

    def concat_state(self) -> str | None:
        state = self.arg("input").name
        concat = self.flow.source(self.node, "data")
        for member in map(self.flow.maker, concat.operands if concat.type == "concat" else ()):
            if member.type == "read_state" and member.arg("input").name == state:
                return f'The state "{state}" is written by `concat`.'
        return None

    def long_stride(self) -> str | None:
        return f"It has a stride of {self.stride}." if self.stride > MAX_TRANSPOSE_STRIDE else None

    def sum_of_squares(self) -> str | None:
        """Match this, unless x is known to be small. The square is `square(x)`, `pow(x, 2)` or `mul(x, x)`.

        x ---> square ---> [add an epsilon, or scale] ---> reduce_mean or reduce_sum
        """
        square = self.node if self.type == "reduce_sum_square" else self.flow.source(self.node)
        if square.type in ("add", "mul", "real_div") and len(square.operands) == 1:  # An epsilon, or a scale.
            square = self.flow.maker(square.operands[0])
        is_square = (
            square.type in ("square", "reduce_sum_square")
            or (square.type == "pow" and square.arg("y").number == 2)
            or (square.type == "mul" and square.arg("x") == square.arg("y"))
        )
        maker = self.flow.source(square)
        if not is_square or self._divides_by_its_peak(maker):
            return None
        if self._subtracts_its_own(maker, "reduce_mean"):  # A norm does that, and it keeps small values small.
            maker = self.flow.source(maker)
        return None if maker.type in BOUNDED_OPS else "It adds up squares."

    def _subtracts_its_own(self, node: Node, reduction_type: str) -> bool:
        """Whether an op is `x - reduction(x)`."""
        reduction = self.flow.source(node, "y")
        return node.type == "sub" and reduction.type == reduction_type and reduction.arg("x") == node.arg("x")

    def log_sum_exp(self) -> str | None:
        count = max(self.arg("x").size / self.node.result.size, 1)
        if count > FP16_MAX:
            return f"Over {count:,.0f} values, its sum can overflow fp16 even if none is above 0."
        if self._subtracts_its_own(self.flow.source(self.node), "reduce_max"):
            return None
        return f"Over {count:,.0f} values, its sum overflows fp16 once they pass {math.log(FP16_MAX / count):.1f}."

    def _divides_by_its_peak(self, node: Node) -> bool:
        """Whether an op is `x / max(abs(x))`, whose values lie between -1 and 1."""
        peak = self.flow.source(node, "y")
        if peak.type in ("maximum", "clip", "add"):  # These keep a divisor away from zero.
            peak = self.flow.source(peak)
        magnitude = self.flow.source(peak)
        has_that_form = (node.type, peak.type, magnitude.type) == ("real_div", "reduce_max", "abs")
        return has_that_form and magnitude.arg("x") == node.arg("x")

    def infinite_mask(self) -> str | None:
        for tensor in self.node.args.values():
            if abs(tensor.number or 0) >= FP16_INFINITY_FROM:
                return f"It multiplies by {join_given(', which is ', tensor.name, f'{tensor.number:.2g}')}."
        return None

    def masked_row(self) -> str | None:
        """Match this, if the mask comes from an input and from no layer. The fill is -inf, or becomes so in fp16.

        mask, fill ---> select ---> [add or scale] ---> softmax
        """
        selects = [self.flow.source(self.node)]
        for _ in range(2):
            selects += [
                self.flow.maker(tensor) for node in selects if node.type in ("add", "mul") for tensor in node.operands
            ]
        for select in selects:
            if select.type != "select" or not self._has_infinite_fill(select):
                continue
            mask = select.arg("cond")
            if mask.const or mask.name in self.flow.layer_results or self._is_looked_up(mask):
                continue
            if inputs := self.flow.input_names(self.flow.lineage([mask]).values):
                return f"Its mask comes from {first_few(inputs)}, and fills the scores with what fp16 holds as -inf."
        return None

    def _has_infinite_fill(self, select: Node) -> bool:
        for branch in (select.arg("a"), select.arg("b")):
            maker = self.flow.maker(branch)
            fill = maker.arg("value") if maker.type in ("fill", "fill_like") else maker.result
            if (fill.number or 0) < -FP16_MAX:
                return True
        return False

    def _is_looked_up(self, mask: Tensor) -> bool:
        """Whether a mask is rows of a constant one, such as a causal mask at the position that an input gives."""
        maker = self.flow.maker(mask)
        if maker.type == "logical_not":
            maker = self.flow.source(maker)
        return maker.result.const or (maker.type.startswith("gather") and maker.arg("x").const)

    def computed_weights(self) -> str | None:
        weight = self.arg("y" if self.type == "matmul" else "weight")
        if weight.name not in self.flow.computed_weights:
            return None
        return f"Its weight is the result of a {self.flow.maker(weight).type} op."

    def masked_attention(self) -> str | None:
        return "It has a mask." if "attn_mask" in self.node.args else None

    def softplus(self) -> str | None:
        """Match any softplus but one whose input is bounded in one of these ways.

        x ---> clip or minimum, at a constant ---+---> [relu or maximum] ---> softplus
        x ---> an op with small outputs ---------+
        """
        maker = self.flow.source(self.node)
        floor = maker.arg("y").number if maker.type == "maximum" else None
        if maker.type == "relu" or (floor is not None and floor <= MAX_SOFTPLUS_INPUT):
            maker = self.flow.source(maker)  # That was the lower half of a clamp.
        bounds = {"clip": [maker.arg("beta")], "minimum": maker.args.values()}.get(maker.type, ())
        numbers = (bound.number for bound in bounds if bound.number is not None)
        if min(numbers, default=BOUNDED_OPS.get(maker.type, math.inf)) <= MAX_SOFTPLUS_INPUT:
            return None
        return f"Nothing keeps its input under {MAX_SOFTPLUS_INPUT:.3f}."

    def channel_scale(self) -> str | None:
        is_scaled = any(tensor.channel_scaled for tensor in self.node.args.values())
        return "Its weight was made with `enable_per_channel_scale=True`." if is_scaled else None

    def small_palettes(self) -> str | None:
        for tensor in self.node.args.values():
            if 0 < tensor.palette_group < LEAST_PALETTE_GROUP and not tensor.per_block:
                return f"Its weight is stored as {tensor.storage}."
        return None

    def attention_layout(self) -> str | None:
        """Match fused attention, or the scores of a written-out one, if it has several heads in one tensor.

        query, key ---> matmul ---> [scale and mask] ---> softmax
        """
        is_attention = self.type != "matmul" or (len(self.node.operands) == 2 and self.flow.type_counts["softmax"])
        heads = count_values(self.node.result.shape[:-2])
        return f"It works on {heads:,.0f} heads at once." if is_attention and heads > 1 else None


# For each suspect, precision risk or note that lies in one op: the op types that can have it, and its test.
PATTERN_TESTS: dict[Advice, tuple[Sequence[str], Callable[[PatternTests], str | None]]] = {
    CONCAT_STATE: (["write_state"], PatternTests.concat_state),
    LONG_STRIDE: (["conv_transpose"], PatternTests.long_stride),
    CHANNEL_SCALE: ([*LAYERS, "conv_transpose", "gather"], PatternTests.channel_scale),
    SMALL_PALETTES: (LAYERS, PatternTests.small_palettes),
    ATTENTION_LAYOUT: (["matmul", "scaled_dot_product_attention"], PatternTests.attention_layout),
    SUM_OF_SQUARES: (["reduce_mean", "reduce_sum", "reduce_sum_square"], PatternTests.sum_of_squares),
    COMPUTED_WEIGHTS: ([*LAYERS, "conv_transpose"], PatternTests.computed_weights),
    MASKED_ROW: (["softmax"], PatternTests.masked_row),
    INFINITE_MASK: (["mul"], PatternTests.infinite_mask),
    SOFTPLUS: (["softplus"], PatternTests.softplus),
    LOG_SUM_EXP: (["reduce_log_sum_exp"], PatternTests.log_sum_exp),
    MASKED_ATTENTION: (["scaled_dot_product_attention"], PatternTests.masked_attention),
}

# -- The check itself


class StaticCheck:
    """Adds what the file shows to a graph. It runs after the plan, so it can't cost the plan, and never overrules it.

    `ops` has the graph's Op for each node of the function, in the same order.
    """

    def __init__(self, graph: Graph, function: Function, ops: list[Op]) -> None:
        self.graph = graph
        self.function = function
        self.is_placed = graph.is_placed
        self.flow = Dataflow(function.with_shapes(function.default_shapes) if function.default_shapes else function)
        self.nodes = dict(zip(ops, self.flow.function.nodes, strict=True))

    @staticmethod
    def is_too_heavy(graph: Graph) -> bool:
        """Its weights keep it all off the ANE: on the chip of its plan, or else on an M4."""
        if graph.ops.on("ANE"):
            return False
        if graph.is_placed and graph.model.machine.is_older_than(M4.name):
            return (graph.size_bytes or 0) > MAX_BYTES_BEFORE_M4
        return graph.weight_bytes > MAX_WEIGHT_BYTES

    def run(self) -> None:
        edges = Edges(self.flow).nodes
        for op, node in self.nodes.items():
            op.edge = node in edges
            op.flops = FlopCount.of(node)
            context = RefusalTests(node, self.flow)
            self._note_chip(op, context)
            self._judge(op, context)
            if context.stride != 1 and context.kernel_past_limit():
                self.graph.strided_large_kernels += 1
                kernel = "x".join(map(str, node.arg("weight").shape[2:]))
                self.graph.add_figures(op, {"strided kernel": f"a kernel of {kernel} and a stride of {context.stride}"})
            if node.is_unsized:
                self.graph.mark(op, "unsized")
            if op.is_refused and node.name in self.flow.cache_writes:
                self.graph.mark(op, "cache write")
            if op.is_off_ane or op.needs_chip:
                self._modules.locate(self.graph, op)
        self.graph.unsized_ops = sum(node.is_unsized for node in self.nodes.values())
        self._find_patterns()
        self._note_large_io()
        if self.function.largest_shapes:
            self._check_largest(Dataflow(self.function.with_shapes(self.function.largest_shapes)))
        ops = {node: op for op, node in self.nodes.items()}
        self._note_loops(ops)
        MainPath.trace(self.graph, self.flow, ops)

    def _note_loops(self, ops: dict[Node, Op]) -> None:
        for loop, body in self.flow.bodies.items():
            if loop.type != "while_loop":
                continue
            runs = ops[loop].extent = self.flow.runs(loop)
            if runs or not any(ops[node].is_heavy for node in body):
                self.graph.mark(ops[loop], "runs counted")
            if cell := self._recurrent_cell(body):
                self.graph.mark(ops[loop], cell)
            for node in body:
                ops[node].flops *= runs or 1
                if ops[loop].is_refused and not ops[node].device:
                    self.graph.mark(ops[node], "in a refused loop")

    @staticmethod
    def _recurrent_cell(body: list[Node]) -> Figure | None:
        """Tell a loop's cell by its gates."""
        counts = Counter(node.type for node in body)
        cells: dict[tuple[int, int], Figure] = {(2, 1): "gru cell", (3, 2): "lstm cell"}
        return cells.get((counts["sigmoid"], counts["tanh"]))

    def _note_chip(self, op: Op, context: RefusalTests) -> None:
        long_side = context.long_side()
        chip = first_of(chip.name for chip in CHIPS if op.type in chip.op_types)
        if long_side:
            chip = M4.name
        if op.ane_supported and self.graph.model.machine.is_older_than(chip):
            return  # Core ML says that an older chip runs it after all.
        op.needs_chip = chip
        if long_side:
            self.graph.add_figures(op, long_side.figures)

    def _judge(self, op: Op, context: RefusalTests) -> None:
        offences = context.offences()
        if not self.graph.is_planned:
            op.ane_supported = not offences
        elif offences and not self.is_placed:  # An empty plan says nothing, so our refusals stand.
            op.ane_supported = False
        if not op.is_refused:
            return
        rule = self._rule(op, list(offences))
        if rule:
            op.rule = rule.name
            if not op.reason:
                op.reason = rule.why
                op.reason_source = "rules"
        for further in offences:
            self.graph.add_figures(op, offences[further].figures)
            if further is not rule:
                op.further_rules.append(further.name)
                op.further_origins[further.name] = Origin(offences[further].origin) or None
        if rule in offences:
            offence = offences[rule]
        else:  # No test of ours objects, so only Core ML knows which of the op's tensors is at fault.
            offence = Offence("", context.tensors, self.flow.lineage(context.tensors).origin)
        op.detail = offence.detail or None
        op.origin = Origin(offence.origin) or None
        op.extent = offence.extent
        lineage = self.flow.lineage(offence.tensors)
        op.depends_on = self.flow.input_names(lineage.values | lineage.shapes)

    def _rule(self, op: Op, guesses: list[Advice]) -> Advice | None:
        """The rule behind a refusal. If Core ML gave a message that no rule knows, our guess does not replace it."""
        message = op.core_ml_message
        if not message:
            is_too_old = self.is_placed and self.graph.model.machine.is_older_than(op.needs_chip)
            return next(iter(guesses), NEWER_CHIP if is_too_old else None)
        rule = first_of(rule for rule in RULES if rule.message and re.search(rule.message, message))
        if op.type in OP_RULES and rule in (INT32, UNSUPPORTED_OP):  # An argmax is int32 by nature.
            return OP_RULES[op.type]
        if rule is UNRESOLVED_INPUT and guesses[:1] == [INT32]:
            return INT32
        return rule

    @cached_property
    def _modules(self) -> Modules:
        return Modules(self.flow)

    def _sighting(self, advice: Advice, details: dict[Op, str]) -> Sighting:
        first = next(iter(details))
        self._modules.locate(self.graph, first)
        return Sighting(advice.name, len(details), self.graph.place(first), details[first], first.dtype or "")

    def _find_patterns(self) -> None:
        risks = []
        for advice, (op_types, test) in PATTERN_TESTS.items():
            by_dtype: dict[str | None, dict[Op, str]] = defaultdict(dict)
            for op, node in self.nodes.items():
                if node.type in op_types and (detail := test(PatternTests(node, self.flow))):
                    by_dtype[op.dtype][op] = detail
            sightings = [self._sighting(advice, details) for details in by_dtype.values()]
            if advice in RISKS:
                risks += sightings
            elif sightings:
                self.graph.patterns[advice.name] = f"{sightings[0].place}. {sightings[0].detail}"
        self.graph.risks = risks

    def _note_large_io(self) -> None:
        traffic = Traffic(self.flow)
        if traffic.total_bytes >= LARGE_IO_BYTES:
            self.graph.patterns[LARGE_IO.name] = traffic.text
            self.graph.internal.large_io = traffic.main_kinds()

    def _check_largest(self, flow: Dataflow) -> None:
        """Find what is refused at the largest allowed shape, and not at the default one."""
        found: dict[Advice, dict[Op, str]] = defaultdict(dict)
        for (op, default), largest in zip(self.nodes.items(), flow.function.nodes, strict=True):
            if largest.is_unsized and not default.is_unsized:
                return  # The largest shape stays unchecked.
            for rule, offence in RefusalTests(largest, flow).offences().items():
                if not op.edge and rule not in RefusalTests(default, self.flow).offences():
                    found[rule][op] = offence.detail
                    self.graph.mark(op, cast(Figure, rule.name))
        is_allowed = all(
            feature.largest_shape in feature.enumerated
            for feature in self.function.inputs
            if len(feature.enumerated) > 1
        )
        if is_allowed or not found:  # A refusal at a shape that no input can have leaves the real ones unchecked.
            self.graph.largest_refusals = [self._sighting(rule, details) for rule, details in found.items()]


# ---- 7. Routes, and our forecast of them -----------------------------------------------------------------------------


class Route:
    """The cheapest way through a graph's ops, found as Core ML finds it.

    Each op has a cost on each backend that can run it. Starting the ANE and changing backends cost extra.
    """

    def __init__(self, costs: Iterable[Mapping[str, float]], switch_ms: Mapping[str, float]) -> None:
        self.switch_ms = switch_ms
        move_ms = cache(self._move_ms)
        prices = {"": 0.0}  # Of the cheapest way so far, by the backend that it ends on.
        self.came_from: list[dict[str, str]] = []  # For each op and backend, the backend of the op before it.
        for cost in costs:
            reached = dict.fromkeys(cost, math.inf)
            came_from = {}
            for before, so_far in prices.items():
                for backend, ms in cost.items():
                    price = so_far + move_ms(before, backend) + ms
                    if price < reached[backend]:
                        reached[backend] = price
                        came_from[backend] = before
            prices = reached
            self.came_from.append(came_from)
        if "ane" in prices:  # The result has to come back from the ANE.
            prices["ane"] += move_ms("ane", "bnns")
        self.last = min(prices, key=prices.__getitem__)
        self.price = prices[self.last]

    def _move_ms(self, source: str, target: str) -> float:
        if source == target:
            return 0
        launch = self.switch_ms.get(f"Launch_{target}_ms", SWITCH_MS if target == "ane" else 0)
        if not source:
            return launch
        return launch + self.switch_ms.get(f"Src_{source}_Dest_{target}_ms", SWITCH_MS)

    def uses_ane(self) -> list[bool]:
        """For each op, whether this route runs it on the ANE."""
        backwards = []
        backend = self.last
        for came_from in reversed(self.came_from):
            backwards.append(backend == "ane")
            backend = came_from[backend]
        return backwards[::-1]


class Roofline:
    """Our estimate of what Core ML thinks an op costs on an M4: its bytes or its FLOPs, over a rate."""

    FITTED_TYPES = ("linear", "conv", "conv_transpose")  # Core ML's own rates for these are not public.

    @classmethod
    def cost(cls, node: Node, flops: float) -> dict[str, float]:
        """The cost on each device, in multiples of one switch, so that nobody takes it for a latency."""
        size = sum(tensor.byte_count for tensor in (*node.args.values(), node.result))
        bounds = cls._bounds(node, size, flops)
        switch_ns = SWITCH_MS * 1e6
        return {
            "ANE": max(work / rate.ane for work, rate in bounds) / switch_ns,
            "CPU": max(work / rate.cpu for work, rate in bounds) / switch_ns,
        }

    @classmethod
    def _bounds(cls, node: Node, size: float, flops: float) -> list[tuple[float, Rate]]:
        """Amounts of work with their rates. The slowest decides."""
        if node.type in ("linear", *RECURRENT_OPS):
            return [(flops, LINEAR_FLOP_RATE)]
        if node.type in cls.FITTED_TYPES:
            return [(flops, cls._conv_rate(node, flops / size))]
        if node.type in ("add", "mul") and BYTES_PER_VALUE.get(node.result.dtype) == 4:
            return [(size, WIDE_ADD_BYTE_RATE)]
        if node.type == "transpose" and node.arg("perm").ints[-1:] not in ((), (-1,), (len(node.result.shape) - 1,)):
            return [(size, LAST_AXIS_TRANSPOSE_BYTE_RATE)]
        if node.type == "matmul":
            return [(size, BYTE_RATE), (flops, FLOP_RATE)]
        if node.type.endswith("_pool"):
            return [(size, BYTE_RATE), (flops * abs(count_values(node.arg("kernel_sizes").ints)), FLOP_RATE)]
        return [(size, BYTE_RATES_BY_TYPE.get(node.type, BYTE_RATE))]

    @staticmethod
    def _conv_rate(node: Node, flops_per_byte: float) -> Rate:
        if flops_per_byte < 12:
            return THIN_CONV_FLOP_RATE
        channels = min(count_values(tensor.shape[1:2]) for tensor in (node.arg("x"), node.result))
        if channels >= 32 and count_values(node.arg("weight").shape[2:]) > 1:
            return FLOP_RATE
        return OTHER_CONV_FLOP_RATE


class Forecast:
    """Where we expect Core ML to put the ops of a static result, on an M4 under cpu_and_ne. It is never Core ML's."""

    ANE_WINS_TIES = 1 - 1e-6  # So that an op that costs the same on both devices, as a relu does, stays on the ANE.
    RATE_ERROR = 8  # How many times too high or too low the fitted rates can be.

    def __init__(self, graph: Graph) -> None:
        self.ops = graph.ops
        self.is_too_heavy = StaticCheck.is_too_heavy(graph)

    @classmethod
    def make(cls, graph: Graph, function: Function) -> None:
        """There is none where the ANE is ruled out, a loop runs, or a shape is flexible."""
        if graph.app_excludes_ane or graph.ops.loops or graph.flexible_inputs or graph.ops.flexible:
            return
        for op, node in zip(graph.ops, function.nodes, strict=True):
            op.forecast_cost = Roofline.cost(node, op.flops)
        for op, is_on_ane in zip(graph.ops, cls(graph).route().uses_ane(), strict=True):
            op.forecast = "ANE" if is_on_ane else "CPU"

    @classmethod
    def of(cls, graph: Graph) -> Forecast | None:
        has_costs = all(op.forecast and op.forecast_cost.keys() == {"ANE", "CPU"} for op in graph.ops)
        return cls(graph) if graph.ops and has_costs else None

    def route(self, fixed: Iterable[Op] = (), scale: float = 1) -> Route:
        """The route if some refused ops were fixed, or if the fitted rates were off by a factor."""
        barred = set(self.ops.refused).difference(fixed)
        costs = []
        for op in self.ops:
            to_ms = SWITCH_MS * (scale if op.type in Roofline.FITTED_TYPES else 1)
            cost = {"bnns": op.forecast_cost["CPU"] * to_ms}
            if op not in barred and not self.is_too_heavy:
                cost["ane"] = op.forecast_cost["ANE"] * to_ms * self.ANE_WINS_TIES
            costs.append(cost)
        return Route(costs, {})

    def moved(self, route: Route) -> Tally:
        """The ops that another route puts on the other device."""
        pairs = zip(self.ops, route.uses_ane(), strict=True)
        return Tally(op for op, is_on_ane in pairs if is_on_ane != (op.forecast == "ANE"))

    @cached_property
    def is_close_call(self) -> bool:
        routes = (self.route(scale=scale) for scale in (self.RATE_ERROR, 1 / self.RATE_ERROR))
        return any(2 * self.moved(route).flops > self.ops.flops for route in routes)

    @property
    def is_held_back_by_refusals(self) -> bool:
        """Much of the work that the ANE can run would go there only if every refusal were fixed."""
        gained = self.moved(self.route(self.ops.without_normal)).forecast_on("CPU").supported
        return (gained.flops_share(self.ops) or 0) >= MUCH_WORK


# ---- 8. The worker's messages ----------------------------------------------------------------------------------------

# Core ML can abort, hang while it holds the GIL, and print to stdout. So it runs in a child process of this file,
# which takes a Request from one JSON file and writes a Reply to another. Shape inference runs there too, since it
# imports all of coremltools, and patches it.

WORKER_FLAG = "--worker"
Process = subprocess.Popen[bytes]
SCRIPT_CODE = sys._getframe().f_code  # A worker starts from this, since a script that was piped in has no file.

# Why a request failed. The first three are Core ML's. "ours" is a bug in this script, or an input that we can't make.
Fault = Literal["error", "crash", "timeout", "ours", "no library", "no start", "full disk"]
SECOND_PREDICTION = " (at the second prediction)"  # On the name of an output of a model with states.


@dataclass
class Compilation:
    """Asks a worker to compile a model from one path to another, unless an earlier worker has."""

    source: str
    compiled: str
    function: str | None = None  # Which of several is meant.
    # With these, the source is first replaced by a copy whose main function is that one, with those inputs fixed.
    function_to_fix: str = ""
    fixed_inputs: Sequence[Feature] = ()

    @classmethod
    def of(cls, source: Path, function: str | None = None) -> Compilation:
        return cls(str(source), str(source.with_suffix(".mlmodelc")), function)


@dataclass
class Feed:
    """What decides the values of a prediction's inputs. Equal feeds give equal values."""

    inputs: Sequence[Feature]  # At the shapes to run with, and without the states.
    table_rows: dict[str, int]  # For an input of token ids, the rows of its table.
    given: list[str]  # The inputs that --inputs has.


@dataclass
class Prediction:
    """One function of one model, and what to feed it."""

    model: Compilation
    feed: Feed
    names: dict[str, str]  # For each input of the feed that this model takes, its own name for it.
    has_states: bool
    npz: str | None


@dataclass
class Sizing:
    """One function whose tensor shapes are to be inferred. The reply has the same record, with the shapes."""

    spec: Span
    weights: dict[str, Span]  # Its weight files, by name.
    stage: str
    function: str
    inputs: Sequence[Feature]
    default_shapes: Shapes | None = None
    largest_shapes: Shapes | None = None


@dataclass
class Request:
    """From the parent: a model to plan, predictions to time, or shapes to infer."""

    units: str = ""
    to_plan: Compilation | None = None
    sizings: Sequence[Sizing] = ()
    predictions: Sequence[Prediction] = ()
    warmup: int = 0
    warmup_seconds: float = 0  # The warm-up lasts at least this long.
    iterations: int = 0
    outputs_file: str | None = None  # Where to save the first prediction's outputs and, with states, the second's.
    sustain: bool = False  # For --power: after answering, predict until stopped.


@dataclass
class Reply:
    """From the worker: the fields that answer the request, or an error."""

    functions: Sequence[PlannedFunction] = ()
    has_ane: bool | None = None
    sizings: Sequence[Sizing] = ()
    load_ms: float = 0  # Of the plan, or of the last model that predicted.
    runs_ms: Sequence[float] = ()
    clock: str = "wall"
    output_shapes: dict[str, list[int]] = field(default_factory=dict)  # Of those in the outputs file, in its order.
    fault: Fault | None = None  # After one, the answers above are empty.
    error: str = ""
    failure: Failure | None = None  # The parent adds it, if the fault is Core ML's or Core ML printed one.

    @property
    def is_core_mls_answer(self) -> bool:
        """It came from Core ML, and in time, even if it is an error."""
        return self.fault in (None, "error", "crash")

    @property
    def is_placed(self) -> bool:
        return any(function.is_placed for function in self.functions)


class Mailbox:
    """The folder through which a worker and its parent talk. A message is removed by the side that reads it."""

    POLL_SECONDS = 0.005

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log = folder / "log"

    @property
    def worker_command(self) -> list[str]:
        """It runs a copy of this script: macOS can keep a traced program from opening a file in ~/Downloads."""
        script = self.folder / "worker.pyc"
        script.write_bytes(importlib.util.MAGIC_NUMBER.ljust(16, b"\0") + marshal.dumps(SCRIPT_CODE))
        # -u unbuffers C's stdout too, where Core ML's messages would otherwise be lost in a crash.
        return [sys.executable, "-u", str(script), WORKER_FLAG, str(self.folder)]

    def take_over_output(self) -> None:
        """For the worker: leave its process id here, and print to the log, even if xctrace started it."""
        (self.folder / f"{os.getpid()}.pid").touch()
        with self.log.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)

    @property
    def stage(self) -> Stage:
        """What the worker is doing. It is kept in a file, so that the parent knows it after a crash."""
        return cast(Stage, (self.folder / "stage").read_text() or "compile")

    @stage.setter
    def stage(self, stage: Stage) -> None:
        (self.folder / "stage").write_text(stage)

    def _path(self, kind: type) -> Path:
        return self.folder / f"{kind.__name__.lower()}.json"

    def has(self, kind: type[Request | Reply]) -> bool:
        return self._path(kind).exists()

    def post(self, message: Request | Reply) -> None:
        """The file appears whole or not at all."""
        draft = self.folder / "draft"
        draft.write_text(
            json.dumps(message, default=lambda value: str(value) if isinstance(value, Path) else vars(value))
        )
        draft.replace(self._path(type(message)))

    def take(self, kind: type[T]) -> T:
        path = self._path(kind)
        message = from_json(kind, json.loads(path.read_bytes()))
        path.unlink()
        return message


# ---- 9. Calls into Core ML -------------------------------------------------------------------------------------------

# Every call into Core ML is in this section, and runs only in a worker. Check a change against the source of
# coremltools, and then with `pytest -m mac` on a Mac.


def import_coremltools() -> Any:
    """coremltools also imports each framework that it finds, which can take ten times as long. We need none of them."""
    logging.disable(logging.WARNING)  # Its import warnings would crowd out what Core ML prints.
    frameworks = "torch torchvision torchaudio torchao executorch tensorflow transformers sklearn scipy xgboost"
    for name in frameworks.split():
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    return import_module("coremltools")


class CoreML:
    """coremltools, with its native library."""

    def __init__(self) -> None:
        self.ct = import_coremltools()
        if version_numbers(self.ct.__version__) < (8, 2):
            raise ImportError(f"coremltools {self.ct.__version__} is older than 8.2")
        import_module("coremltools.libcoremlpython")

    def has_ane(self) -> bool | None:
        with suppress(Exception):
            devices = import_module("coremltools.models.compute_device").MLComputeDevice
            return "ANE" in map(_device_name, devices.get_all_compute_devices())
        return None

    def compile(self, source: str, compiled: str) -> None:
        draft = os.path.join(tempfile.mkdtemp(), Path(compiled).name)  # So that it appears whole or not at all.
        os.rename(self.ct.models.utils.compile_model(source, destination_path=draft), compiled)

    def load_plan(self, compiled: str, units: str) -> Any:
        plans = import_module("coremltools.models.compute_plan").MLComputePlan
        return plans.load_from_path(compiled, compute_units=self.ct.ComputeUnit[units.upper()])

    def load_model(self, compiled: str, units: str, function: str | None) -> LoadedModel:
        compute_units = self.ct.ComputeUnit[units.upper()]
        return LoadedModel(
            self.ct.models.CompiledMLModel(compiled, compute_units=compute_units, function_name=function)
        )


@dataclass
class PlanWalker:
    """Turns an MLComputePlan into plain records. An op's device is read in `_placed`."""

    plan: Any
    only: str | None = None  # The one function to walk.

    def functions(self, structure: Any, stage: str = "") -> Iterator[PlannedFunction]:
        if structure.program is not None:
            for name, function in structure.program.functions.items():
                if self.only in (None, name):
                    yield PlannedFunction(stage, name, list(self._operations(function.block)))
        elif structure.neuralnetwork is not None:
            usage_of = self.plan.get_compute_device_usage_for_neuralnetwork_layer
            layers = structure.neuralnetwork.layers
            ops = [self._placed(layer.type, layer.output_names, usage_of(layer)) for layer in layers]
            yield PlannedFunction(stage, "main", ops)
        elif structure.pipeline is not None:
            for index, (_, inner) in enumerate(structure.pipeline.sub_models):
                yield from self.functions(inner, Function.substage(stage, index))

    def _operations(self, block: Any) -> Iterator[PlannedOp]:
        for operation in block.operations:
            usage = self.plan.get_compute_device_usage_for_mlprogram_operation(operation)
            cost = self.plan.get_estimated_cost_for_mlprogram_operation(operation)
            op = self._placed(operation.operator_name, names_of(operation.outputs), usage)
            if cost is not None and 0 <= cost.weight < 1e30:
                op.cost = float(cost.weight)
            yield op
            for nested in operation.blocks or ():
                yield from self._operations(nested)

    @staticmethod
    def _placed(operator: str, outputs: list[str], usage: Any) -> PlannedOp:
        op = PlannedOp(operator, first_of(outputs))
        if usage is not None:
            preferred = _device_name(usage.preferred_compute_device)
            op.device = next((device for device in DEVICES if device == preferred), "unknown")
            op.ane_supported = "ANE" in map(_device_name, usage.supported_compute_devices)
        return op


def _device_name(device: object) -> str:
    if device is None:
        return "unknown"
    names = {"MLNeuralEngineComputeDevice": "ANE", "MLGPUComputeDevice": "GPU", "MLCPUComputeDevice": "CPU"}
    for base in type(device).__mro__:
        if base.__name__ in names:
            return names[base.__name__]
    return type(device).__name__


@dataclass
class LoadedModel:
    """A CompiledMLModel, and its states if it has any."""

    model: Any
    state: Any = None

    def make_state(self) -> None:
        self.state = self.model.make_state()

    def predict(self, inputs: dict[str, object]) -> dict[str, Any]:
        return dict(self.model.predict(inputs, state=self.state))

    def load_ms(self) -> float | None:
        return self._core_mls_time("get_load_duration_in_nano_seconds")

    def last_prediction_ms(self) -> float | None:
        return self._core_mls_time("get_last_predict_duration_in_nano_seconds")

    def _core_mls_time(self, getter: str) -> float | None:
        with suppress(Exception):  # CompiledMLModel has no public getter.
            return float(getattr(self.model._proxy, getter)()) / 1e6
        return None


# ---- 10. Inside a worker ---------------------------------------------------------------------------------------------

# Worker.serve answers each request: it has Core ML plan or predict, or has coremltools infer sizes.


def mend_reductions() -> None:
    """coremltools 9.0 folds a loaded program's reductions with a numpy.bool as keepdims, which numpy 2.3 refuses."""

    def with_plain_bool(get_operator: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda op: lambda x, axis, keepdims: get_operator(op)(x, axis=axis, keepdims=bool(keepdims))

    with suppress(ImportError, AttributeError):  # A later coremltools may have moved them.
        reductions = import_module("coremltools.converters.mil.mil.ops.defs.iOS15.reduction")
        for reduction in reductions.ReductionAxes.__subclasses__():
            reduction.get_operator = with_plain_bool(reduction.get_operator)


def fix_shapes(model: Compilation) -> None:
    """Replace our copy of a package by one whose main function has fixed shapes."""
    ct = import_coremltools()
    mend_reductions()
    shapes = {feature.name: tuple(feature.shape) for feature in model.fixed_inputs}
    try:
        source = ct.models.MLModel(model.source, skip_model_load=True)
        # It fails unless its result has a main function. Saving removes only our links to the package's files.
        ct.utils.materialize_dynamic_shape_mlmodel(
            source, {"main": shapes}, model.source, source_function_name=model.function_to_fix
        )
    except Exception as error:  # It takes no image input, for one.
        raise RuntimeError(f"coremltools could not fix the shapes: {error}") from error


class ShapeInference:
    """Has coremltools work out every tensor's shape, by loading a function with sizes written into its inputs.

    It replaces two private functions of coremltools, so that no weight is read and no large tensor is computed.
    """

    MOST_VALUES = 4096  # The tensors that shapes are computed from are far smaller.

    def __init__(self) -> None:
        self.ct = import_coremltools()
        self.np = import_module("numpy")
        self.loader: Any = import_module("coremltools.converters.mil.frontend.milproto.load")
        self.types = self.loader.types
        self.load_inline_constant = self.loader._load_const_op
        operation = self.ct.converters.mil.mil.Operation
        compute_values = operation._auto_val

        def compute_small_values(op: Any, output_types: Any) -> Any:
            shapes = [kind.get_shape() for kind in output_types if self.types.is_tensor(kind)]
            if op.op_type != "const" and any(map(self._is_large, shapes)):
                return [None] * len(output_types)
            return compute_values(op, output_types)

        operation._auto_val = compute_small_values
        mend_reductions()

    def _is_large(self, shape: Any) -> bool:
        return count_values(self._known(shape)) > self.MOST_VALUES

    def _known(self, shape: Any) -> list[int | None]:
        """An axis that is still open is a sympy symbol."""
        return [None if getattr(axis, "free_symbols", None) else int(axis) for axis in shape]

    def _load_constant(self, sizing: Sizing, context: Any, op: Any) -> None:
        """Zeros stand in for weights, compressed or not. Shapes can depend on integers, so those are never made up."""
        value = op.attributes["val"]
        for output in op.outputs:
            shape = [axis.constant.size for axis in output.type.tensorType.dimensions]
            if value.HasField("immediateValue") and not self._is_large(shape):
                self.load_inline_constant(context, op)
                return
            builtin = self.types.PROTO_TO_BUILTIN_TYPE[output.type.tensorType.dataType]
            zeros = self.np.broadcast_to(self.np.zeros((), self.types.nptype_from_builtin(builtin)), shape)
            values = zeros
            if op.type == "const" and zeros.dtype.kind in "iu":
                values = self._stored(sizing, value.blobFileValue, zeros)
            constant = self.loader.mb.const(val=zeros if values is None else values)
            if values is None:
                constant._sym_val = None  # Whatever depends on its values then stays unknown, or raises.
            context.register_var_with_name(output.name, constant)

    def _stored(self, sizing: Sizing, blob: Any, like: Any) -> Any:
        """The values of a small constant in a weight file, or None if they are not there."""
        file = sizing.weights.get(posixpath.basename(blob.fileName))
        if file is None or self._is_large(like.shape):
            return None
        data = Blob.read(file, blob.offset, like.nbytes)
        return None if data is None else self.np.frombuffer(data, like.dtype).reshape(like.shape)

    def fill(self, sizing: Sizing) -> None:
        """Each shape that can't be inferred stays None."""
        self.loader._load_const_op = partial(self._load_constant, sizing)
        try:
            spec = Protobuf.read(sizing.spec, "Model")
            for number in filter(None, sizing.stage.split(".")):
                pipeline = getattr(spec, spec.WhichOneof("Type"))
                spec = getattr(pipeline, "pipeline", pipeline).models[int(number) - 1]
            sizing.default_shapes = self._shapes(
                spec, sizing.function, {feature.name: feature.shape for feature in sizing.inputs}
            )
            largest = {feature.name: feature.largest_shape for feature in sizing.inputs}
            sizing.largest_shapes = self._shapes(spec, sizing.function, largest)
        except MemoryError:  # That lies with the machine, and not with the model.
            raise
        except Exception:
            return

    def _shapes(self, spec: Any, name: str, inputs: dict[str, list[int]]) -> Shapes:
        program = self.ct.proto.MIL_pb2.Program(version=1)
        function = program.functions[name]
        function.ParseFromString(spec.mlProgram.functions[name].SerializeToString())
        for named in function.inputs:
            # They are matched from the end, since an image's shape is only its height and width.
            axes = zip(reversed(named.type.tensorType.dimensions), reversed(inputs.get(named.name, [])), strict=False)
            for axis, size in axes:
                axis.constant.size = max(size, 1)
        loaded = self.loader.load_mil_proto(program, spec.specificationVersion).functions[name]
        tensors = [*loaded.inputs.values(), *self._outputs(loaded)]
        return {tensor.name: self._known(tensor.shape) for tensor in tensors if self.types.is_tensor(tensor.sym_type)}

    def _outputs(self, block: Any) -> Iterator[Any]:
        for op in block.operations:
            yield from op.outputs
            for nested in op.blocks:
                yield from self._outputs(nested)


NO_PILLOW = "An image input or output needs Pillow. Run `pip install pillow`."
GREY_IMAGES = ("GRAYSCALE", "GRAYSCALE_FLOAT16")  # Any other colour space is fed as RGB.


class InputMaker:
    """Makes the dict of inputs for predict, whose arrays have to be writable, and float32, float64 or int32."""

    def __init__(self, prediction: Prediction) -> None:
        self.np = import_module("numpy")
        self.prediction = prediction
        self.feed = prediction.feed

    def make(self) -> dict[str, object]:
        inputs = {}
        for feature in self.feed.inputs:
            name = self.prediction.names.get(feature.name)
            is_spare = feature.kind == "sequence" and feature.optional
            if name and feature.name in self.feed.given:
                inputs[name] = self._convert(feature, self.np.load(self.prediction.npz)[feature.name])
            elif name and not is_spare:
                inputs[name] = self._convert(feature, self._invent(feature))
        return inputs

    def _invent(self, feature: Feature) -> Any:
        """Values that a model is sure to accept: attend to everything, start at position 0, stay in the table."""
        name = feature.name.lower()
        random = self.np.random.default_rng(list(feature.name.encode()))  # So that a cut gets the same values.
        shape = feature.shape or [1]
        table_rows = self.feed.table_rows.get(feature.name)
        is_whole = table_rows or feature.is_integer or re.search(r"(^|_)(ids?|tokens?)$", name)
        if feature.is_image:
            return random.integers(0, 256, shape if feature.dtype in GREY_IMAGES else [*shape, 3])
        if "mask" in name:
            return self.np.ones(shape)
        if not is_whole:
            return random.random(shape, dtype="float32")
        if re.search("pos|type|segment|index|offset", name):
            return self.np.zeros(shape)
        if table_rows:  # Half the table, as some models add an offset; int16 at most, as converters narrow to it.
            return random.integers(0, max(1, min(table_rows // 2, 1 << 14)), shape)
        return self.np.ones(shape)

    def _convert(self, feature: Feature, array: Any) -> object:
        if feature.kind == "multiArray":
            floats = "float64" if feature.dtype == "fp64" else "float32"
            return self.np.array(array, dtype="int32" if feature.is_integer else floats, order="C")
        if feature.is_image:
            pixels = self.np.array(array, dtype="float32" if feature.dtype == "GRAYSCALE_FLOAT16" else "uint8")
            return import_module("PIL.Image").fromarray(pixels)  # The mode follows from dtype and shape.
        if feature.kind == "dictionary":
            return {1 if feature.dtype == "int64" else "a": 1.0}
        scalars = {"int64": int, "double": float, "string": str}
        require(feature.kind in scalars, f"coremltools can't feed the {feature.kind} input {feature.name}.")
        return scalars[feature.kind](array.item())


class Predictor:
    """A loaded model, its inputs and its clock."""

    def __init__(self, core_ml: CoreML, prediction: Prediction, units: str, inputs: dict[str, object]) -> None:
        self.inputs = inputs
        self.clock = "wall"
        start = perf_counter()
        self.model = core_ml.load_model(prediction.model.compiled, units, prediction.model.function)
        self.load_ms = self._elapsed_ms(start, self.model.load_ms)
        if prediction.has_states:
            self.model.make_state()
        # Only predictions with the same history compare. The second is the first to read what another wrote.
        self.compared_count = 2 if prediction.has_states else 1
        self.first_outputs: list[dict[str, Any]] = []

    def predict(self) -> float:
        start = perf_counter()
        outputs = self.model.predict(self.inputs)
        if len(self.first_outputs) < self.compared_count:
            self.first_outputs.append(outputs)
        return self._elapsed_ms(start, self.model.last_prediction_ms)

    def measure(self, request: Request) -> Reply:
        warm_at = monotonic() + request.warmup_seconds
        for _ in range(request.warmup):
            self.predict()
        while monotonic() < warm_at:
            self.predict()
        runs_ms = [self.predict() for _ in range(request.iterations)]
        reply = Reply(load_ms=self.load_ms, runs_ms=runs_ms, clock=self.clock)
        if request.outputs_file:
            while len(self.first_outputs) < self.compared_count:
                self.predict()
            with suppress(Exception):  # The times are worth having without the outputs.
                reply.output_shapes = self._save_outputs(request.outputs_file)
        return reply

    def _save_outputs(self, path: str) -> dict[str, list[int]]:
        arrays = {}
        for outputs, suffix in zip(self.first_outputs, ("", SECOND_PREDICTION), strict=False):
            for name, value in outputs.items():
                arrays[name + suffix] = self._as_array(value)
        import_module("numpy").savez(path, *arrays.values())
        return {name: list(array.shape) for name, array in arrays.items()}

    @staticmethod
    def _as_array(value: Any) -> Any:
        if isinstance(value, dict):  # A classifier's scores, by label.
            value = [value[label] for label in sorted(value)]
        elif getattr(value, "mode", None) == "RGBA":  # Core ML adds an opaque alpha to a colour image.
            value = value.convert("RGB")
        return import_module("numpy").asarray([] if value is None else value)

    def _elapsed_ms(self, start: float, core_mls_clock: Callable[[], float | None]) -> float:
        """Use Core ML's own clock if we can, since it leaves out the time that Python takes to copy arrays."""
        wall_ms = (perf_counter() - start) * 1e3
        ms = core_mls_clock()
        if ms is None:
            self.clock = "wall"
            return wall_ms
        self.clock = "coreml"
        return ms


@dataclass
class Worker:
    """The child process. It plans or sizes one model after another, since starting it costs more than a small one."""

    mailbox: Mailbox
    # Core ML frees a prediction's inputs later, on a thread of its own, and crashes if it held the last reference.
    # Plans are kept too, so that a crash in freeing one is not charged to the next.
    kept: list[object] = field(default_factory=list)

    def serve(self) -> NoReturn:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler can't run while Core ML holds the GIL.
        tempfile.tempdir = str(self.mailbox.folder)
        self.mailbox.take_over_output()
        core_ml = None
        try:
            request = self._next_request()
            if request.sizings:
                self._infer_shapes(request)
            core_ml = CoreML()
            while request.to_plan:
                self.mailbox.post(self._plan(core_ml, request.to_plan, request.units))
                request = self._next_request()
            self._predict(core_ml, request)
        except Exception as error:
            self.mailbox.post(self._blame(error) if core_ml else Reply(fault="no library", error=str(error)))
        os._exit(0)  # Core ML can crash while Python frees its objects, so we skip that.

    @staticmethod
    def _blame(error: Exception) -> Reply:
        if type(error) is RuntimeError:  # The native library raises each of Core ML's errors as this.
            # They are printed dictionaries. We unwrap one that has only a description.
            text = re.sub(r'^\s*\{\s*NSLocalizedDescription = "(.*)";\s*\}\s*$', r"\1", str(error))
            return Reply(fault="error", error=text.replace('\\"', '"') or repr(error))
        if isinstance(error, ComputePlanError | OSError | MemoryError):
            return Reply(fault="ours", error=str(error) or repr(error))
        return Reply(fault="ours", error=bug_text(error))

    def _next_request(self) -> Request:
        while not self.mailbox.has(Request):
            if not self.mailbox.folder.exists():  # The parent was stopped just as it started us, and has cleaned up.
                os._exit(1)
            sleep(Mailbox.POLL_SECONDS)
        return self.mailbox.take(Request)

    def _infer_shapes(self, request: Request) -> NoReturn:
        inference = ShapeInference()
        while True:
            for sizing in request.sizings:
                inference.fill(sizing)
            self.mailbox.post(Reply(sizings=request.sizings))
            request = self._next_request()

    def _compile(self, core_ml: CoreML, model: Compilation) -> None:
        self.mailbox.stage = "compile"
        if exists(model.compiled):
            return
        if model.fixed_inputs:
            fix_shapes(model)
        core_ml.compile(model.source, model.compiled)

    def _plan(self, core_ml: CoreML, model: Compilation, units: str) -> Reply:
        reply = Reply(has_ane=core_ml.has_ane())
        self._compile(core_ml, model)
        self.mailbox.stage = "plan"
        start = perf_counter()
        plan = core_ml.load_plan(model.compiled, units)
        reply.load_ms = (perf_counter() - start) * 1e3
        self.kept.append(plan)
        reply.functions = list(PlanWalker(plan, model.function).functions(plan.model_structure))
        if not reply.is_placed:  # Core ML may have planned another function, and then the plan is not empty.
            reply.functions = list(PlanWalker(plan).functions(plan.model_structure))
        return reply

    def _predict(self, core_ml: CoreML, request: Request) -> None:
        for prediction in request.predictions:
            try:
                inputs = InputMaker(prediction).make()
                self.kept.append(inputs)
                self._compile(core_ml, prediction.model)
                self.mailbox.stage = "load"
                # It is kept too, so that nothing native is torn down before the reply.
                self.predictor = Predictor(core_ml, prediction, request.units, inputs)
                self.mailbox.stage = "prediction"
                reply = self.predictor.measure(request)
            except ImportError:  # The native library imports Pillow itself, to return an image.
                require(importlib.util.find_spec("PIL"), NO_PILLOW)
                raise
        self.mailbox.post(reply)
        while request.sustain:
            self.predictor.predict()


# ---- 11. Running a worker --------------------------------------------------------------------------------------------

# The parent's side: it starts and stops the process, and turns a crash, a hang or a printed failure into a Failure.


@contextmanager
def child_process(
    command: Sequence[str], output: IO[bytes] | int, env: Mapping[str, str] | None = None, grace: float = 2
) -> Iterator[Process]:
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
        self.last_words = shorten_start(Privacy.message(" ".join(lines[-3:])), 400)

    @staticmethod
    def find_ane_failure(text: str) -> str | None:
        if found := re.search(ANE_FAILURE, text):
            opening, rest = found[1], found[0].removeprefix(found[1])
            once = opening + rest.partition(opening)[0]  # It may be printed at each prediction, with no line break.
            return shorten(Privacy.message(once), 300)
        return None


class WorkerProcess:
    """The parent's side of one worker. The process starts at the first request."""

    NO_SPACE = r"No space left on device|Dis[ck] quota exceeded|isn.t enough space"

    def __init__(self, folder: Path, home: Path | None, user_temps: Iterable[Path] = ()) -> None:
        self.mailbox = Mailbox(folder)
        self.user_temps = user_temps
        self.variables = {"TMPDIR": str(folder), "TQDM_DISABLE": "1"}  # A progress bar would end up in an error.
        if home:  # Then Core ML's cache, and with it analytics.mil, lands there.
            home.mkdir(exist_ok=True)
            self.variables["CFFIXED_USER_HOME"] = str(home)
        self.child: Process | None = None
        self.running = ExitStack()
        self.log_offset = 0
        self.units = ""  # Of the last request.

    def _start(self) -> Process:
        command = self.mailbox.worker_command
        with self.mailbox.log.open("ab") as log:
            if not hasattr(os, "killpg"):  # Windows, where a worker only infers sizes.
                return self._keep(subprocess.Popen(command, stdout=log, stderr=log))
            child = self.running.enter_context(child_process(command, log, os.environ | self.variables, grace=0))
        # If we are killed, this pipe closes. A shell watches it, since no thread of a hung worker could.
        watch = ["/bin/sh", "-c", f"read line; kill -9 -{child.pid}"]
        self._keep(subprocess.Popen(watch, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True))
        return child

    def _keep(self, process: Process) -> Process:
        self.running.enter_context(process)
        self.running.callback(process.kill)
        return process

    @property
    def has_ended(self) -> bool:
        return self.child is not None and self.child.poll() is not None

    def stop(self) -> None:
        self.running.close()
        self.child = None

    def close(self) -> None:
        self.stop()
        # The GPU leaves a scratch folder for each process in the user's temp folder, whatever TMPDIR says.
        for temp, worker in product(self.user_temps, self.mailbox.folder.glob("*.pid")):
            for scratch in temp.glob(f"com.apple.MetalPerformanceShadersGraph/mpsgraph-{worker.stem}-*"):
                shutil.rmtree(scratch, ignore_errors=True)
        shutil.rmtree(self.mailbox.folder, ignore_errors=True)

    def post(self, request: Request) -> None:
        self.mailbox.log.touch()
        self.log_offset = self.mailbox.log.stat().st_size
        self.units = request.units
        self.mailbox.stage = "compile"
        self.mailbox.post(request)

    def ask(self, request: Request, timeout: float) -> Reply:
        self.post(request)
        self.child = self.child or self._start()
        deadline = monotonic() + timeout
        while not (self.mailbox.has(Reply) or self.has_ended) and monotonic() < deadline:
            sleep(Mailbox.POLL_SECONDS)
        return self.read_reply(timeout)

    def read_reply(self, timeout: float) -> Reply:
        """Read what the worker has left. One that still runs without a reply is out of time."""
        status = self.child.poll() if self.child else None
        log = WorkerLog(self.mailbox.log, self.log_offset)
        if self.mailbox.has(Reply):
            reply = self.mailbox.take(Reply)
            reply.error = shorten(Privacy.message(reply.error), 800)
        else:
            reply = Reply()
            reply.fault, reply.error = self._death(status, timeout)
        reply.failure = self._failure(reply, log)
        if not reply.fault:
            return reply
        if log.last_words:
            reply.error += f" The last thing it printed was: {log.last_words}"
        if re.search(self.NO_SPACE, reply.error) or shutil.disk_usage(self.mailbox.folder).free < CHUNK:
            return Reply(fault="full disk", error=as_sentence(FULL_DISK))
        return reply

    def _failure(self, reply: Reply, log: WorkerLog) -> Failure | None:
        failure = Failure(self.mailbox.stage, self.units, "printed")
        if failure.may_be_the_anes:  # Otherwise the ANE had no part, whatever Core ML printed.
            failure.printed = log.ane_failure or WorkerLog.find_ane_failure(reply.error)
        if reply.fault in ("error", "crash", "timeout"):
            return replace(failure, kind=reply.fault, message=reply.error)
        if not failure.printed:
            return None
        if failure.is_at_run:
            failure.stage = "load or prediction"
        return failure

    def _death(self, status: int | None, timeout: float) -> tuple[Fault, str]:
        if self.child is None:  # xctrace ran it, and does not say how it ended.
            return "ours", "They ended without an answer. If they were still running, raise --timeout."
        if self.mailbox.has(Request):
            how = f"within {timeout:g} s. Raise --timeout" if status is None else f"(status {status})"
            return "no start", f"The Python process that was to call Core ML did not start {how}."
        if status is None:
            return "timeout", f"Core ML timed out after {timeout:g} s. If the model is large, raise --timeout."
        name = {number.value: number.name for number in signal.Signals}.get(-status, -status)
        if name == "SIGKILL":
            return "crash", "Core ML was killed (SIGKILL), which often means that memory ran out."
        if status < 0:
            return "crash", f"Core ML crashed ({name})."
        return "crash", f"Core ML's process ended with status {status} and no answer."


# ---- 12. The Mac -----------------------------------------------------------------------------------------------------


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
    def run(
        *command: str, timeout: float = 30, grace: float = 2, env: Mapping[str, str] | None = None
    ) -> tuple[int, str]:
        """Give the command's status and output, or -1 and what went wrong."""
        try:
            with child_process(command, subprocess.PIPE, env, grace) as process:
                output, _ = process.communicate(timeout=timeout)
                return process.returncode, output.decode("utf-8", "replace").strip()
        except subprocess.TimeoutExpired:
            return -1, f"{command[0]} did not end within {timeout:g} s."
        except OSError as error:
            return -1, f"{command[0]}: {os_error_text(error)}"

    @classmethod
    def probe(cls, *command: str) -> str:
        """The command's output, or "" if it fails, so that a missing fact never costs the report."""
        status, output = cls.run(*command)
        return output if status == 0 else ""

    @classmethod
    def machine(cls) -> Machine:
        machine = Machine(f"{platform.system()} {platform.machine()}", python=platform.python_version())
        machine.coremltools = CoremltoolsFiles.version()
        if version := re.search(r"^\d+(\.\d+)*$", cls.probe("sw_vers", "-productVersion"), re.MULTILINE):
            machine.macos = version[0]
            machine.build = cls.probe("sw_vers", "-buildVersion") or None
            cls._note_hardware(machine)
        return machine

    @classmethod
    def _note_hardware(cls, machine: Machine) -> None:
        sysctl = partial(cls.probe, "sysctl", "-n")  # A key at a time, since any may be missing.
        chip = sysctl("machdep.cpu.brand_string")
        machine.chip = chip or None
        with suppress(ValueError):
            machine.memory_bytes = int(sysctl("hw.memsize"))
        machine.virtual = sysctl("kern.hv_vmm_present") == "1" or "(Virtual)" in chip
        machine.rosetta = sysctl("sysctl.proc_translated") == "1"
        if "Intel" in chip and not machine.rosetta:
            machine.has_ane = False

    @classmethod
    def user_temps(cls) -> set[Path]:
        """The temp folder that macOS gives the user, and the one in TMPDIR, which is usually the same."""
        return set(map(Path, filter(None, (cls.probe("getconf", "DARWIN_USER_TEMP_DIR"), tempfile.gettempdir()))))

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
        for samplers in ("cpu_power,gpu_power,ane_power", "cpu_power,gpu_power"):  # cpu_power has the ANE's line.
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
        raise ComputePlanError(f"powermetrics failed: {shorten_start(Privacy.message(output), 200).rstrip('.')}.")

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


TRACE_WARNING = (
    "Take care before you share this trace. It holds your user name and paths, the traced command's arguments, and"
    " any variable that you gave it."
)


class Xcode:
    """The tools that come only with full Xcode."""

    TIME_LIMIT_STATUS = 54  # xctrace ended the program at the time limit. The trace is good.
    # A trace holds the whole environment of the process that it recorded, so that gets only these variables.
    HARMLESS_VARIABLES = ("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LC_ALL", "LC_CTYPE", "DEVELOPER_DIR")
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
        require(status == 0, f"xctrace did not run ({shorten_start(Privacy.message(templates), 200)}). {cls.NEEDED}")
        if "Core ML" in map(str.strip, templates.splitlines()):
            return ["--template", "Core ML"]
        listed = [line.strip() for line in Mac.probe("xcrun", "xctrace", "list", "instruments").splitlines()]
        instruments = flatten(["--instrument", name] for name in ("Core ML", "Neural Engine") if name in listed)
        require(instruments, "This Xcode has no Core ML template or instrument for --trace. Select a newer one.")
        return ["--template", "Time Profiler", *instruments]

    @classmethod
    def record(
        cls, template: list[str], path: str, command: list[str], settings: list[str], seconds: float, temp: Path
    ) -> None:
        """Trace a command, to which `settings` gives further variables, each as NAME=value."""
        inherited = {name: os.environ[name] for name in cls.HARMLESS_VARIABLES if name in os.environ}
        inherited["TMPDIR"] = str(temp)  # xctrace leaves files of several GB in its temp folder.
        arguments = [*template, "--output", abspath(path), "--time-limit", f"{math.ceil(seconds)}s"]
        arguments += flatten(["--env", setting] for setting in settings)
        arguments += ["--no-prompt", "--launch", "--", *command]
        # After the time limit, or a Ctrl-C, xctrace needs a while to save the trace. A second Ctrl-C does not wait.
        status, output = Mac.run(
            "xcrun", "xctrace", "record", *arguments, timeout=seconds + 300, grace=60, env=inherited
        )
        if status not in (0, cls.TIME_LIMIT_STATUS) or not exists(path):
            words = shorten_start(Privacy.message(output, [abspath(path), command[0]]), 400)
            raise ComputePlanError(f"xctrace failed (status {status}), so any trace it left may be empty: {words}")


# ---- 13. The workspace -----------------------------------------------------------------------------------------------

# What all the work on a model shares: its list of problems, its temp folder, and its workers.


@dataclass
class Problems:
    """What was asked for and could not be done. Each problem is told on stderr, and makes the exit status 1."""

    report: Report
    names: dict[str, str]  # Of the paths that the user typed.
    texts: list[str] = field(default_factory=list)
    bugs: set[str] = field(default_factory=set)  # Those of the texts that are about a bug in this script.
    errors: list[str] = field(default_factory=list)  # Those that no other field of the report shows.

    def add(self, text: str, is_in_report: bool = False) -> None:
        """The problem also goes under the report's `errors`, unless another of its fields shows it already."""
        if text in self.texts:
            return
        self.texts.append(text)
        if not is_in_report:
            self.errors.append(text)
            self.report.errors.append(Privacy.own_message(text, self.names))

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Let a piece of work fail without costing the rest."""
        try:
            yield
        except ComputePlanError as error:
            self.add(str(error))
        except OSError as error:
            self.add(f"Could not {what}: {os_error_text(error)}")
        except MemoryError:
            self.add(f"Could not {what}: there is not enough memory.")
        except Exception as error:
            text = f"Could not {what}. {bug_text(error)}"
            self.bugs.add(text)
            self.add(text)


@contextmanager
def progress(what: str, position: str = "1 of 1") -> Iterator[None]:
    """On a terminal, show one line that says what is running and for how long."""
    start = monotonic()

    def show(line: str) -> None:
        with suppress(OSError):
            print(f"\r\033[K{line[: shutil.get_terminal_size().columns - 1]}", end="", file=sys.stderr, flush=True)

    def tick() -> None:
        show(f"[{position}, {monotonic() - start:.0f} s] {printable(what)}")

    with ExitStack() as cleanup:
        if sys.stderr and sys.stderr.isatty():
            tick()
            cleanup.callback(show, "")
            cleanup.enter_context(repeating(1, tick))
        yield


@dataclass
class UniqueNames:
    """Numbers a name that is taken. Case does not tell names apart, as on a Mac's disk."""

    pattern: str
    taken: Counter[str] = field(default_factory=Counter)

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
    container: Literal["pte", "zip"] | None  # The file that it lies in, from which --extract can unpack it.
    functions: dict[Graph, Function] = field(default_factory=dict)
    copy: Path | None = None  # Ours, once Core ML needs one.
    needs_real_home: bool = False  # A plan worked only in the user's own home, so the predictions run there too.
    position: str = ""  # Among all the jobs, as "2 of 5".

    @property
    def model(self) -> ModelResult:
        return next(iter(self.functions)).model

    def file_name(self, function: str | None) -> str:
        """For a copy that is made for one of several functions, or else for the whole model."""
        return join_given(".", self.name, function and FileName.safe(function))


@dataclass
class Workspace:
    """Where the tool writes: its temp folder, and the folder of --extract."""

    cleanup: ExitStack
    problems: Problems
    needs_files_again: bool  # --bisect copies a model a second time.
    extract_folder: Path | None = None

    @cached_property
    def temp(self) -> Path:
        folder = tempfile.TemporaryDirectory(prefix=PROGRAM + "-", ignore_cleanup_errors=True)
        return Path(self.cleanup.enter_context(folder)).absolute()

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.temp))

    def copy_for_core_ml(self, job: Job) -> Path:
        """Core ML gets a copy: it needs the right suffix and no symlinks, and coremltools rewrites manifests."""
        if job.package.aborts_core_ml:
            raise ComputePlanError(job.package.defect)
        if job.copy is None:
            copy = self.new_folder() / (job.name + job.package.suffix)
            job.package.files.copy_to(copy)
            job.copy = copy
            if job.container == "zip" and not self.needs_files_again:  # The space of what we unzipped is given back.
                for span in job.package.files.values():
                    if span.size:
                        os.truncate(span.path, 0)
        return job.copy

    @contextmanager
    def variant(self, job: Job, name: str, edit: Callable[[Path], bytes]) -> Iterator[Path]:
        """A further copy, with an edited header. Its other files are hard links, if the disk has those.

        Each has a path of its own, since Core ML's cache goes by that.
        """
        with tempfile.TemporaryDirectory(dir=self.temp) as folder:
            copy = Path(folder, name + job.package.suffix)
            shutil.copytree(self.copy_for_core_ml(job), copy, copy_function=self._link_or_copy)
            header = copy / FileName.to_native(job.package.header)
            data = edit(header)
            header.unlink()
            header.write_bytes(data)
            yield copy

    @staticmethod
    def _link_or_copy(source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError:  # As on exFAT, or on a network share.
            shutil.copyfile(source, target)

    def as_default(self, job: Job, name: str, function: str | None) -> AbstractContextManager[Path]:
        """A copy whose default is that function, if the model has several."""
        with_default = SpecReader.with_default if job.package.spec else CompiledReader.with_default
        return self.variant(job, name, partial(with_default, function=function) if function else Path.read_bytes)

    def release(self, job: Job) -> None:
        if job.copy:
            shutil.rmtree(job.copy.parent, ignore_errors=True)
            job.copy = None

    def extract(self, jobs: list[Job], path: str) -> None:
        """Unpack the embedded models. Later steps add to the folder, under names that are checked here too."""
        require(jobs, "There is nothing to extract: no input holds a Core ML model.")
        folder = Path(path)
        require(folder.is_dir() or not lexists(folder), f"--extract needs a folder, and {path} is not one.")
        folder.mkdir(parents=True, exist_ok=True)
        for existing, job in product(os.listdir(folder), jobs):
            suffixes = r"mlmodelc|analytics\.mil|swift|cut\.mlpackage" + ("|mlpackage|mlmodel" if job.container else "")
            if re.fullmatch(rf"{re.escape(job.name)}(\.[\w-]+)?\.({suffixes})", existing, re.IGNORECASE):
                raise ComputePlanError(
                    f"{path} already holds {existing}, and --extract never overwrites. Use another folder."
                )
        self.extract_folder = folder
        for job in jobs:
            if job.container:
                with progress(f"Extracting {job.name}", job.position):
                    self.keep(job.package.files, job.name + job.package.suffix, job.functions)

    def keep(self, content: Files | Path, name: str, graphs: Iterable[Graph]) -> None:
        """Put a file or a folder where --extract wants it, if it does."""
        if self.extract_folder is None:
            return
        with self.problems.attempt(f"write {name}"):
            files = Files.of(content) if isinstance(content, Path) else content
            files.copy_to(self.extract_folder / name)
            for graph in graphs:
                graph.extracted.append(name)


@dataclass
class Dispatcher:
    """Gives work to workers, and remembers what can't be asked of this Mac."""

    machine: Machine
    workspace: Workspace
    timeout: float
    unreachable: str = ""  # Why no worker can reach Core ML.
    planners: dict[bool, WorkerProcess] = field(default_factory=dict)  # By whether it has a private home.
    planned_bytes: int = 0
    hung: list[Job] = field(default_factory=list)  # Those that timed out with the ANE.

    # A worker is replaced once it has planned this many bytes of models, to free Core ML's memory and its cache.
    BYTES_PER_WORKER = 100_000_000

    @property
    def prediction_home(self) -> Path:
        """The predictions of a model share Core ML's cache there."""
        return self.workspace.temp / "home"

    @cached_property
    def user_temps(self) -> set[Path]:
        return Mac.user_temps()

    def require_reachable(self) -> None:
        require(not self.unreachable, self.unreachable)

    def require_safe(self, units: str) -> None:
        if self.machine.virtual and units != "cpu_only":
            raise ComputePlanError(
                "This Mac is a virtual machine, where Core ML can hang unless it is kept to the CPU."
                " Use a real Mac, or `--compute_units cpu_only`. For a gate, use `--static`."
            )

    def require_loadable(self, job: Job) -> None:
        """A model that is too new fails like a broken one, so it must not get as far as Core ML."""
        opsets = {function.opset for function in job.package.functions}
        for specification, opset, macos in NEWER_FORMATS:
            is_needed = job.package.specification >= specification or opset in opsets
            if is_needed and version_numbers(self.machine.macos) < (macos,):
                raise ComputePlanError(
                    f"This model needs macOS {macos} or later, and this is {self.machine.macos}. Update macOS, or"
                    " convert the model for an earlier deployment target."
                )

    def require_no_timeout(self, job: Job, units: str, is_plan: bool) -> None:
        """After one ANE timeout, skip this model's ANE timings but plan its other partitions. After two, stop."""
        hung = [other for other in self.hung if other.model is job.model]
        is_spared = is_plan and len(hung) == 1 and job not in hung
        if hung and not is_spared and units not in UNITS_WITHOUT_ANE:
            raise ComputePlanError("We did not try, since this model has already timed out with the ANE.")

    def plan(self, job: Job, request: Request, private_home: bool) -> tuple[Reply, list[Path]]:
        """Return the reply, and the analytics.mil files that Core ML wrote meanwhile, moved out of its cache."""
        worker = self._planner(private_home)
        reply = self._judged(worker.ask(request, self.timeout), job)
        written = sorted(worker.mailbox.folder.rglob("analytics.mil"))
        files = [path.rename(self.workspace.new_folder() / path.name) for path in written]
        self.planned_bytes += job.package.files.size
        if reply.fault or reply.failure or self.planned_bytes > self.BYTES_PER_WORKER:
            self.stop_planners()
        return reply, files

    def _planner(self, private_home: bool) -> WorkerProcess:
        self.require_reachable()
        if any(worker.has_ended for worker in self.planners.values()):
            self.stop_planners()
        if private_home not in self.planners:
            folder = self.workspace.new_folder()
            self.planners[private_home] = WorkerProcess(
                folder, folder / "home" if private_home else None, self.user_temps
            )
        return self.planners[private_home]

    def stop_planners(self) -> None:
        for worker in self.planners.values():
            worker.close()
        self.planners.clear()
        self.planned_bytes = 0

    def predictor(self, private_home: bool) -> closing[WorkerProcess]:
        self.require_reachable()
        home = self.prediction_home if private_home else None
        return closing(WorkerProcess(self.workspace.new_folder(), home, self.user_temps))

    def predict(self, job: Job, request: Request, meanwhile: Callable[[], None] | None) -> Reply:
        """`meanwhile` is called while a sustained request goes on predicting."""
        with self.predictor(not job.needs_real_home) as worker:
            reply = worker.ask(request, self.timeout)
            if meanwhile and not reply.fault:
                meanwhile()
                if worker.has_ended:
                    reply = worker.read_reply(self.timeout)
        if reply.fault:  # A cache entry that is half written aborts every later load.
            self.drop_cache()
        return self._judged(reply, job)

    def drop_cache(self) -> None:
        shutil.rmtree(self.prediction_home, ignore_errors=True)

    def _judged(self, reply: Reply, job: Job) -> Reply:
        """Learn from a failure what not to ask again."""
        if reply.fault == "no library":
            # From Python 3.14 on, only a pre-release has the native library.
            flags = "--pre -U" if version_numbers(self.machine.python) >= (3, 14) else "-U --only-binary coremltools"
            self.unreachable = (
                f"coremltools can't reach Core ML: it is too old, or lacks its native library ({reply.error})."
                f" Run this script with `uv run`, or run `pip install {flags} coremltools`."
            )
            self.require_reachable()
        if reply.failure and reply.failure.is_ane_timeout:
            self.hung.append(job)
            reply.error += (
                " ANECompilerService may still be at work on it and can fill the disk, so check Activity Monitor."
            )
        return reply


# ---- 14. Loading -----------------------------------------------------------------------------------------------------


class OpBuilder:
    """Makes a graph's ops, and writes on them what Core ML says: the device, the cost, and why it refuses one."""

    @classmethod
    def ops_of(cls, function: Function) -> Tally:
        """An Op for each node. Those of an analytics.mil have their devices already."""
        ops = Tally()
        for node in function.nodes:
            result = node.result
            shape = list(result.shape) if result.dtype or result.shape else None
            ops.append(Op(node.type, output=result.name or None, dtype=result.dtype or None, shape=shape))
        analyses = {op: node.analysis for op, node in zip(ops, function.nodes, strict=True) if node.analysis}
        total = sum(analysis.estimates_ms.get(analysis.backend, 0) for analysis in analyses.values())
        # Under compute units without the ANE, "unsupported" says nothing about an op.
        mentions_ane = any(analysis.ane_supported or analysis.message for analysis in analyses.values())
        ane_allowed = mentions_ane or "Launch_ane_ms" in function.switch_ms
        for op, analysis in analyses.items():
            cls._set_support(op, analysis.ane_supported if ane_allowed else None, analysis.message)
            op.device = BACKEND_DEVICES.get(analysis.backend, "unknown")
            op.backend = analysis.backend
            op.estimates_ms = analysis.estimates_ms
            if total and op.backend in op.estimates_ms:
                op.cost = op.estimates_ms[op.backend] / total
        return ops

    @classmethod
    def apply_plan(cls, graph: Graph, plan: list[PlannedOp], recorded: list[Op], ane_allowed: bool) -> None:
        """Make the plan's ops the graph's. They are joined to the file's ops and to analytics.mil by output name."""
        twins = {op.output: op for op in recorded if op.output}
        unplaced = group_by(reversed(graph.ops), lambda op: op.output or op.type)
        graph.ops = Tally()
        for row in plan:
            op_type = re.sub(r"^ios\d+\.", "", row.operator)
            if row.device is None and Node.is_constant(op_type):
                continue
            twin = twins.get(row.output or "", Op(""))
            namesakes = unplaced.get(row.output or op_type)
            op = namesakes.pop() if namesakes else Op("", output=row.output, dtype=twin.dtype, shape=twin.shape)
            op.type = op_type
            op.operator = row.operator
            op.device = row.device
            op.cost = row.cost
            op.backend = cls._backend(twin, row.device)
            op.estimates_ms = twin.estimates_ms
            cls._set_support(op, row.ane_supported if ane_allowed else None, twin.core_ml_message)
            graph.ops.append(op)

    @staticmethod
    def _backend(twin: Op, device: Device | None) -> str | None:
        """The recorded backend if it is of the plan's device, or else that device's quickest."""
        backends = [backend for backend in twin.estimates_ms if BACKEND_DEVICES.get(backend, "") == device]
        if twin.backend in backends:
            return twin.backend
        return min(backends, key=twin.estimates_ms.__getitem__, default=None)

    @staticmethod
    def _set_support(op: Op, supported: bool | None, message: str | None) -> None:
        op.ane_supported = supported
        if op.is_refused and message:
            op.reason = message
            op.reason_source = "coreml"


class GraphSource(NamedTuple):
    """What a graph was read from, which the static check needs and a report does not keep."""

    function: Function
    ops: list[Op]  # One for each of the function's nodes, in order.
    package: Package


@dataclass
class ModelBuilder:
    """Turns what a reader returns into a model of the report, and the jobs that it offers Core ML."""

    model: ModelResult
    is_zipped: bool
    sources: dict[Graph, GraphSource]  # It adds to these two.
    traits: dict[Graph, Traits]  # From Xcode's report.
    jobs: dict[Package, Job] = field(default_factory=dict)
    op_count: int = 0

    def add_package(self, package: Package) -> None:
        model = self.model
        job = Job(package, FileName.safe(Path(model.name).stem), "zip" if self.is_zipped else None)
        for function in package.functions:
            if not (function.stage and model.methods):  # A pipeline's stages are one method.
                model.add_method(function.name, is_named=bool(package.default))
            graph = self._add_graph(model.methods[-1], job, function)
        model.size_bytes = graph.size_bytes
        if model.graphs[0].is_planned:
            model.machine = Machine()  # An analytics.mil does not say which machine wrote it.
        if package.suffix:
            self.jobs[package] = job

    def add_pte(self, pte: Pte) -> None:
        for name, calls in pte.items():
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
        for function in report.functions:
            method = model.add_method(function.name, is_named=len(report.functions) > 1)
            graph = Graph(method, function.name, Tally(), "recorded", compute_units=report.units)
            graph.recorded_from = report.model_name
            OpBuilder.apply_plan(graph, function.ops, [], report.machine.allows_ane(report.units))
            method.graphs.append(graph)
            self.traits[graph] = report.traits[function.name]
        if report.timing:
            model.methods[0].measurements.append(Measurement(model.graphs[:1], [report.timing]))

    def _add_partition(self, method: MethodResult, partition: Partition, part: str) -> Step:
        name = FileName.safe(f"{Path(self.model.name).stem[:30]}_{method.name[:30]}_{part}")
        job = self.jobs.setdefault(partition.package, Job(partition.package, name, "pte"))
        graphs = [self._add_graph(method, job, function, part) for function in partition.functions]
        require(graphs, DAMAGED)
        for graph in graphs:
            graph.app_compute_units = partition.compile_specs.get("compute_units", "all").lower()
            graph.compile_specs = partition.compile_specs
        return Step("coreml", Partition.BACKEND, graphs[0])

    def _add_graph(self, method: MethodResult, job: Job, function: Function, part: str = "") -> Graph:
        self.op_count += len(function.nodes)
        MAX_OPS.check(self.op_count)
        if function.stage:
            part = join_given(", ", part, f"stage {function.stage}")
        package = job.package
        graph = Graph(
            method,
            function.name,
            OpBuilder.ops_of(function),
            "recorded" if function.is_recorded else "static",
            part or None,
            kind=function.kind,
            opset=function.opset,
            size_bytes=package.files.size if package.suffix else None,
            converter=package.converter,
            inputs=function.inputs,
            switch_ms=function.switch_ms,
            unreadable=bool(function.unreadable),
            defect=package.defect or function.unreadable,
            outputs=[spaced(tensor.name, tensor.text) for tensor in function.output_tensors],
            weights=function.weights,
            export_route=package.export_route,
            multifunction=bool(package.default) and len(package.functions) > 1,
        )
        graph.internal.weight_bytes = package.weight_bytes[function.stage]
        graph.internal.can_be_cut = (
            package.suffix == ".mlpackage" and function.kind == ML_PROGRAM and not function.stage
        )
        if graph.flexible_inputs and not package.spec:
            graph.size_inference = "compiled"
        method.graphs.append(graph)
        job.functions[graph] = function
        self.sources[graph] = GraphSource(function, graph.ops, package)
        return graph


class LoadedFile(NamedTuple):
    """The models that one file gave."""

    report: Report
    folders: list[str]  # The way to it, which tells its model from one of the same name.
    is_saved: bool = False


class InputPath(NamedTuple):
    """A path to read, and how it was reached."""

    path: Path
    name: str  # For its model.
    shown: str  # For an error: as the user typed it, or by the way there from what the user typed.
    folders: list[str]  # Those that it lies in, the outermost first.
    zips: int = 0  # How many zips it lies in.
    unzipped: Sequence[Path] = ()  # The models found beside the zip that it is, or that it lies in.
    hint: str = ""  # What may explain an error in reading it.

    @classmethod
    def typed(cls, typed: str) -> InputPath:
        path = Path(typed)
        name = Privacy.path(typed)
        folders = [Privacy.path(folder) for folder in reversed(path.parents) if folder.name]
        return cls(path, name, name if exists(path) else typed, folders)

    def inner(self, path: Path) -> InputPath:
        steps = [self.path / step for step in reversed(path.relative_to(self.path).parents)][1:]
        way = "".join(f"/{Privacy.path(step)}" for step in [*steps, path])
        # A zip may hold absolute paths, which then lead through its maker's home folder.
        *folders, name = Privacy.HOME.sub("~", way).lstrip("/").split("/")
        shown = "/".join([self.shown, *folders, name])
        return self._replace(path=path, name=name, shown=shown, folders=[*self.folders, self.name, *folders])


class Loader:
    """Reads each MODEL: a model, a saved report, or each one in a folder or a zip."""

    SYMLINK_HINT = "The zip holds symlinks, which we leave out. Zip the files themselves, with `zip -r` and no `-y`."

    def __init__(self, machine: Machine, workspace: Workspace) -> None:
        self.machine = machine
        self.workspace = workspace
        self.problems = workspace.problems
        self.files: list[LoadedFile] = []
        self.jobs: list[Job] = []
        self.sources: dict[Graph, GraphSource] = {}
        self.traits: dict[Graph, Traits] = {}
        self.skipped: list[str] = []
        self.fresh_models: list[ModelResult] = []  # Those that are not from a saved report.

    def load(self, paths: list[str]) -> None:
        for number, typed in enumerate(paths, 1):
            given = InputPath.typed(typed)
            file_count = len(self.files)
            with progress(f"Reading {given.name}", f"{number} of {len(paths)}"):
                self._load(given, must_hold_a_model=True)
            models = flatten(file.report.models for file in self.files[file_count:])
            if any(model.format == XcodeReader.FORMAT for model in models):  # Also under another suffix.
                self.problems.names[typed] = Privacy.XCODE_REPORT

    def _load(self, given: InputPath, must_hold_a_model: bool) -> None:
        inner_paths = None
        with self.problems.attempt(f"read {given.shown}"):
            inner_paths = self._read(given, must_hold_a_model)
        if inner_paths is None:
            self.skipped.append(Privacy.own_message(given.shown, self.problems.names))
        for inner in inner_paths or ():
            self._load(inner, must_hold_a_model=inner.path.suffix.lower() in MODEL_SUFFIXES)

    def _read(self, given: InputPath, must_hold_a_model: bool) -> list[InputPath]:
        """Read a model or a report. For a folder or a zip, return what is to be read in it."""
        try:
            with reading(given.shown):
                found = Format.of(given.path)
                if found is ZIP:
                    given = self._unzip(given)
                    found = Format.of(given.path)
                if not found.read:
                    return self._search(given, must_hold_a_model)
                files = Files.of(given.path)
                twins = (Files.of(path) for path in given.unzipped if path.exists())
                if given.zips and found.suffix and any(map(files.are_same_as, twins)):
                    return []  # It also lies unzipped beside its zip.
                content = found.read(files)
        except ComputePlanError as error:
            raise ComputePlanError(spaced(str(error), given.hint)) from None
        model = ModelResult(given.name, found.name, given.path.stat().st_size, self.machine)
        try:  # This is outside `reading`, so that a bug of ours is not blamed on the file.
            self._add(content, ModelBuilder(model, given.zips > 0, self.sources, self.traits), given.folders)
        except ComputePlanError as error:
            raise ComputePlanError(f"{given.shown} {error}") from None
        return []

    @staticmethod
    def _search(given: InputPath, must_hold_a_model: bool) -> list[InputPath]:
        paths = FolderSearch(given.path).find()
        if must_hold_a_model and not paths:
            raise ComputePlanError(f"holds no model. Give a {', '.join(MODEL_SUFFIXES)}, or a folder with some.")
        if not given.zips:
            given = given._replace(unzipped=[path for path in paths if path.suffix.lower() != ".zip"])
        return list(map(given.inner, paths))

    def _unzip(self, given: InputPath) -> InputPath:
        MAX_ZIPS.check(given.zips + 1)
        folder = self.workspace.new_folder()
        with Zip(given.path) as archive:
            hint = self.SYMLINK_HINT if archive.unpack(folder) else ""
        return given._replace(path=folder, name=re.sub(r"(?i)\.zip$", "", given.name), zips=given.zips + 1, hint=hint)

    def _add(self, content: Content, builder: ModelBuilder, folders: list[str]) -> None:
        if isinstance(content, Report):
            self.files.append(LoadedFile(content, [*folders, builder.model.name], is_saved=True))
            return
        if isinstance(content, Pte):
            builder.add_pte(content)
        elif isinstance(content, XcodeReport):
            builder.add_xcode_report(content)
            folders = [content.machine.device or ""]
        else:
            builder.add_package(content)
        self.files.append(LoadedFile(Report(models=[builder.model]), folders))
        self.fresh_models.append(builder.model)
        self.jobs += builder.jobs.values()

    def merge_into(self, report: Report) -> None:
        """Join the files into one report, in which no two models share a name, nor two jobs."""
        self._name_models()
        if len(self.files) == 1 and self.files[0].is_saved:
            saved = self.files[0].report
            report.version = saved.version
            report.command = saved.command
            report.function = saved.function
            report.machine = saved.machine
            if not self.skipped:  # Its changes and gates say nothing of any other model.
                report.baseline = saved.baseline
                report.baseline_models = saved.baseline_models
                report.changes = saved.changes
                report.gates = saved.gates
        report.skipped += self.skipped
        for file in self.files:
            report.models += file.report.models
            report.errors += file.report.errors
            report.skipped += file.report.skipped
            report.trace = report.trace or file.report.trace
        names = UniqueNames("{}_{}")
        for number, job in enumerate(self.jobs, 1):
            job.name = names.take(job.name)
            job.position = f"{number} of {len(self.jobs)}"

    def _name_models(self) -> None:
        """Where a saved model and a fresh one share a name, the fresh one keeps it."""
        files = {model: file for file in self.files for model in file.report.models}
        for namesakes in group_by(files, lambda model: model.name).values():
            for is_saved, models in group_by(namesakes, lambda model: files[model].is_saved).items():
                if len(namesakes if is_saved else models) > 1:
                    self._tell_apart({model: files[model].folders for model in models})
        names = UniqueNames("{} ({})")
        for model in files:
            model.name = names.take(model.name)

    @staticmethod
    def _tell_apart(ways: dict[ModelResult, list[str]]) -> None:
        """Add to each model's name the innermost folders in which the ways to them differ."""
        added = dict.fromkeys(ways, "")
        shared = len(os.path.commonprefix(list(ways.values()))) if len(ways) > 1 else 0  # noqa: RUF071 (lists)
        for folders in zip_longest(*(reversed(way[shared:]) for way in ways.values())):
            if len(set(folders)) > 1 or len(ways) == 1:
                for model, folder in zip(ways, folders, strict=True):
                    added[model] = join_given("/", folder, added[model])
            if len(set(added.values())) == len(ways):
                break
        for model in filter(added.get, ways):
            model.name += f" ({added[model]})"


@dataclass
class Sizer:
    """Has one worker infer the tensor shapes of each function that has a flexible input, a model at a time."""

    workspace: Workspace
    timeout: float
    worker: WorkerProcess | None = None

    def infer(self, jobs: list[Job]) -> None:
        """If this fails, the report says that the sizes were not checked."""
        functions = {}
        sizings = []
        for job in jobs:
            for graph, function in job.functions.items():
                if job.package.spec and function.kind == ML_PROGRAM and graph.flexible_inputs:
                    graph.size_inference = "failed"  # Until the worker has answered.
                    graph.internal.inference_fault = "did not finish"
                    weights = job.package.weight_files(function.stage)
                    functions[graph] = function
                    sizings.append(Sizing(job.package.spec, weights, function.stage, function.name, function.inputs))
        if not sizings:
            return
        answers, fault = self._ask(sizings)
        for graph in functions:
            graph.internal.inference_fault = fault
        for (graph, function), sizing in zip(functions.items(), answers, strict=False):
            function.default_shapes = sizing.default_shapes
            function.largest_shapes = sizing.largest_shapes
            if sizing.default_shapes:
                graph.size_inference = "done"

    def _ask(self, sizings: Sequence[Sizing]) -> tuple[Sequence[Sizing], str | None]:
        """The answers, or else how the worker failed. The next model then gets a new one."""
        if self.worker is None:
            self.worker = WorkerProcess(self.workspace.new_folder(), home=None)
            self.workspace.cleanup.callback(self.stop)
        with progress("Inferring tensor sizes"):
            reply = self.worker.ask(Request(sizings=sizings), self.timeout)
        if not reply.fault:
            return reply.sizings, None
        has_died = reply.fault not in ("timeout", "no start") or self.worker.has_ended
        self.stop()
        return [], "died" if has_died else f"ran out of time after {self.timeout:g} s, so raise --timeout"

    def stop(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker = None


# ---- 15. Planning ----------------------------------------------------------------------------------------------------


class Planner:
    """Takes Core ML's plans, and gives them to the graphs."""

    def __init__(self, dispatcher: Dispatcher, units: str) -> None:
        self.dispatcher = dispatcher
        self.machine = dispatcher.machine
        self.workspace = dispatcher.workspace
        self.problems = self.workspace.problems
        self.units = units

    @property
    def ane_allowed(self) -> bool:
        return self.machine.allows_ane(self.units)

    def plan(self, job: Job) -> None:
        """A failure of this model is recorded on its graphs. One that lies with the Mac is raised."""
        groups = self._groups(job)
        for function, graphs in groups:
            macos = self.machine.macos
            if version_numbers(macos) < (14, 4):  # There, coremltools 8 would wait for ever.
                raise ComputePlanError(f"Core ML's plan needs macOS 14.4 or later, and this is {macos}. Update macOS.")
            self.dispatcher.require_safe(self.units)
            self.dispatcher.require_reachable()
            try:
                with progress(f"Planning {graphs[0].label}", job.position):
                    self._plan(job, function, graphs, is_last=graphs is groups[-1][1])
            except OSError as error:
                self._fail(graphs, f"Could not hand it to Core ML: {os_error_text(error)}")
            except ComputePlanError as error:
                self.dispatcher.require_reachable()
                self._fail(graphs, str(error))

    @staticmethod
    def _groups(job: Job) -> list[tuple[str | None, list[Graph]]]:
        """The graphs that each plan covers. A plan is of the default function, so any other comes with its name."""
        groups = defaultdict(list)
        for graph, function in job.functions.items():
            if function.kind in KINDS_WITH_OPS:
                is_covered = job.package.is_default(function) or function.unreadable or "" in job.package.files
                groups[None if is_covered else function.name].append(graph)
        # The model as it is comes last, so that its compiled copy is not on the disk while the others are made.
        return sorted(groups.items(), key=lambda group: group[0] is None)

    def _fail(self, graphs: list[Graph], reason: str) -> None:
        for graph in graphs:
            graph.source = "static"
            graph.no_plan = reason
            self.problems.add(f"No plan for {graph.label}: {reason}", is_in_report=True)

    def _plan(self, job: Job, function: str | None, graphs: list[Graph], is_last: bool) -> None:
        self.dispatcher.require_loadable(job)
        self.dispatcher.require_no_timeout(job, self.units, is_plan=True)
        name = job.file_name(function)
        with ExitStack() as stack:
            copy = self.workspace.copy_for_core_ml(job)
            if function:
                copy = stack.enter_context(self.workspace.as_default(job, name, function))
            model = Compilation.of(copy, function)
            reply, files = self.take(job, Request(self.units, to_plan=model))
            if is_last and job.package.spec and exists(model.compiled):  # Each compiled copy has every function.
                self.workspace.keep(Path(model.compiled), f"{name}.mlmodelc", job.functions)
        for graph in graphs:
            graph.compute_units = self.units
            if reply.failure:
                graph.failures.append(reply.failure)
        if reply.fault:
            self._fail(graphs, spaced(job.package.defect, reply.error))
            return
        recordings = self._recordings(files)
        for graph in graphs:
            source = job.functions[graph]
            planned = self.planned_function(source, reply)
            if planned.is_placed or job.package.is_default(source):
                recording = self._recording_of(source, recordings)
                self._give(graph, planned, recording, reply)
                stage = source.stage and f"stage{FileName.safe(source.stage)}"
                if recording:
                    self.workspace.keep(recordings[recording], join_given(".", name, stage, "analytics.mil"), [graph])
            else:
                graph.no_plan = "Core ML plans only a model's default function, and did not take this one for it."

    def take(self, job: Job, request: Request) -> tuple[Reply, list[Path]]:
        """Plan in a private home, which yields analytics.mil and leaves nothing behind.

        An empty or a failed plan may be that home's doing, so only then do we ask again, in the user's own.
        """
        reply, files = self.dispatcher.plan(job, request, private_home=True)
        if not reply.is_placed and reply.is_core_mls_answer:
            second, _ = self.dispatcher.plan(job, request, private_home=False)
            if second.is_placed:
                job.needs_real_home = True
                if reply.failure and not second.failure:  # It may as well be a fault that comes and goes.
                    second.failure = replace(reply.failure, worked_at_second_try=True)
                reply, files = second, []
            elif second.fault == "timeout":
                self.problems.add(f"The second try at a plan of {job.model.name} failed: {second.error}")
            elif second.failure:  # That is the failure which the user's app would meet.
                reply, files = second, []
        if self.machine.has_ane is None:
            self.machine.has_ane = reply.has_ane
        return reply, files

    @staticmethod
    def planned_function(function: Function, reply: Reply) -> PlannedFunction:
        offered = [planned for planned in reply.functions if planned.stage == function.stage]
        if not function.unreadable:  # Or we don't know its name.
            offered = [planned for planned in offered if planned.name == function.name]
        return max(offered, key=lambda planned: planned.is_placed, default=PlannedFunction("", "", []))

    @staticmethod
    def _recordings(files: list[Path]) -> dict[Function, Path]:
        """The functions of some analytics.mil files. A file that we can't read costs only its reasons."""
        recordings: dict[Function, Path] = {}
        for path in files:
            with suppress(Exception):
                recordings |= dict.fromkeys(MilReader(Span.of_file(path)).read(), path)
        return recordings

    @staticmethod
    def _recording_of(function: Function, recordings: Iterable[Function]) -> Function | None:
        """The recording that shares most tensors with a function. A pipeline leaves a file for each stage."""
        tensors = {tensor for node in function.nodes for tensor in node.outputs}

        def shared(recording: Function) -> int:
            return sum(tensor in tensors for node in recording.nodes for tensor in node.outputs)

        best = max(recordings, key=lambda recording: (shared(recording), recording.name == function.name), default=None)
        if best is None or (function.stage and not shared(best)):
            return None
        return best

    def _give(self, graph: Graph, planned: PlannedFunction, recording: Function | None, reply: Reply) -> None:
        graph.source = "plan"
        if self.ane_allowed:
            graph.plan_ms = reply.load_ms
        if not planned.is_placed:
            self.machine.free_bytes = shutil.disk_usage(self.workspace.temp).free
            return
        recorded = OpBuilder.ops_of(recording or Function())
        OpBuilder.apply_plan(graph, planned.ops, recorded, self.ane_allowed)
        if recording:
            graph.switch_ms = recording.switch_ms


class PlanJoiner:
    """For --plan: gives each plan that was recorded elsewhere to the graph that it is of, and to no other."""

    LEAST_LIKENESS = 0.9  # The share of op names that must agree. No document promises that they all do.

    def __init__(self, jobs: list[Job], problems: Problems) -> None:
        require(jobs, "--plan needs the model itself as MODEL, for its shapes and names.")
        self.jobs = {graph: job for job in jobs for graph in job.functions}
        self.problems = problems
        self.matches: dict[Graph, list[Graph]] = defaultdict(list)  # The plans that fit each graph.

    def offer(self, name: str, recordings: dict[Graph, Traits]) -> None:
        """Match the plans of one --plan. It may also hold plans of other models or functions, but one must fit."""
        require(recordings, f"--plan needs Xcode's performance report or an analytics.mil, and {name} has no plan.")
        is_used = False
        for recorded_model in group_by(recordings, lambda recording: recording.model).values():
            pairs = product(recorded_model, self.jobs)
            namesakes = [pair for pair in pairs if self._likeness(*pair) >= self.LEAST_LIKENESS]
            differences = {
                (recording, graph): self._difference(graph, recordings[recording]) for recording, graph in namesakes
            }
            if namesakes and all(differences.values()):
                recording, graph = namesakes[0]
                raise ComputePlanError(
                    f"The plan in {name}{self._origin(recording)} is of another export than {graph.label}:"
                    f" {differences[recording, graph]}. Record the plan again from this export."
                )
            fitting = [pair for pair in namesakes if not differences[pair]]
            for recording, its_pairs in group_by(fitting, lambda pair: pair[0]).items():
                self.matches[self._best(recording, [graph for _, graph in its_pairs])].append(recording)
                is_used = True
        origin = self._origin(next(iter(recordings)))
        require(is_used, f"The plan in {name}{origin} is of another model, or another export: its ops are not these.")

    @staticmethod
    def _origin(recording: Graph) -> str:
        return f", which was recorded from {recording.recorded_from}," if recording.recorded_from else ""

    @staticmethod
    def _likeness(recording: Graph, graph: Graph) -> float:
        ours = {(op.type, op.output) for op in graph.ops}
        theirs = {(op.type, op.output) for op in recording.ops if not Node.is_constant(op.type)}
        return len(ours & theirs) / max(len(ours), len(theirs), 1)

    def _difference(self, graph: Graph, recorded: Traits) -> str | None:
        function = self.jobs[graph].functions[graph]
        traits = Traits.of(graph, function)
        traits.add_counts(Counter(node.type for node in function.nodes) + function.constexpr_counts)
        return first_of(traits.differences(recorded))

    def _best(self, recording: Graph, graphs: list[Graph]) -> Graph:
        """Twins are told apart by the name of the recorded file, and then by that of the function."""

        def rank(graph: Graph) -> tuple[float, bool, bool]:
            is_its_file = recording.model.name.split(".")[0] == self.jobs[graph].name
            return self._likeness(recording, graph), is_its_file, recording.function == graph.function

        ranked = group_by(graphs, rank)
        best = ranked[max(ranked)]
        labels = first_labels(graph.label for graph in best)
        remedy = "Add --function, or record the package under the name that --extract gives it."
        require(len(best) == 1, f"The plan fits several graphs ({labels}). {remedy}")
        return best[0]

    def join(self) -> None:
        for model, graphs in group_by(self.matches, lambda graph: graph.model).items():
            recordings = flatten(self.matches[graph] for graph in graphs)
            machines = {(recording.model.machine.name, recording.model.machine.os) for recording in recordings}
            if len(recordings) > len(graphs):
                label = next(graph.label for graph in graphs if len(self.matches[graph]) > 1)
                self.problems.add(f"More than one plan fits {label}, so none was used. Give one plan for each graph.")
            elif len(machines) > 1:
                self.problems.add(f"The plans for {model.name} are from different devices. Give those of one device.")
            else:
                for graph, recording in zip(graphs, recordings, strict=True):
                    self._give(recording, graph)

    @staticmethod
    def _give(recording: Graph, graph: Graph) -> None:
        rows = [
            PlannedOp(op.operator or op.type, op.output, op.device, op.ane_supported, op.cost) for op in recording.ops
        ]
        planned = {(op.type, op.output) for op in recording.ops}
        for index, op in enumerate(graph.ops):
            if (op.type, op.output) not in planned:  # It keeps its place in the report, with no device.
                rows.insert(index, PlannedOp(op.type, op.output))
        OpBuilder.apply_plan(graph, rows, recording.ops, ane_allowed=True)
        graph.source = "recorded"
        graph.compute_units = recording.compute_units
        graph.failures = [failure for failure in recording.failures if failure.printed]
        graph.switch_ms = recording.switch_ms
        graph.recorded_from = recording.recorded_from
        graph.model.machine = recording.model.machine
        graph.method.measurements += [
            Measurement([graph], measured.timings) for measured in recording.method.measurements
        ]


# ---- 16. Checking outputs --------------------------------------------------------------------------------------------


class OutputSummary(NamedTuple):
    """What one pass over an output shows."""

    is_numeric: bool  # It holds floats, or an image's pixels.
    is_all_zero: bool
    has_nan: bool = False
    infinity_count: int = 0


@dataclass
class SavedOutputs:
    """What one run returned. It stays in a file, since an output can be large. No value of it reaches the report."""

    path: str
    shapes: dict[str, list[int]]  # By the output's name, in the file's order.
    summaries: dict[str, OutputSummary] = field(default_factory=dict)

    def size(self, name: str) -> int:
        return math.prod(self.shapes.get(name, [0]))

    def load(self, name: str, size: int = 0) -> Any:
        """The values in a row. Where the run returned fewer than `size`, the rest are 0."""
        np = import_module("numpy")
        with np.load(self.path) as archive:
            array = archive[f"arr_{list(self.shapes).index(name)}"].ravel()
        return np.pad(array, (0, size - array.size)) if size > array.size else array

    def summary(self, name: str) -> OutputSummary:
        if name not in self.summaries:
            self.summaries[name] = self._summarise(self.load(name))
        return self.summaries[name]

    @staticmethod
    def _summarise(array: Any) -> OutputSummary:
        np = import_module("numpy")
        is_all_zero = array.dtype.kind in "biuf" and not array.any()
        if array.dtype.kind != "f":
            return OutputSummary(array.dtype == np.uint8, is_all_zero)
        return OutputSummary(True, is_all_zero, bool(np.isnan(array).any()), np.count_nonzero(np.isinf(array)))

    def has_nan(self, name: str) -> bool:
        return self.summary(name).has_nan

    def is_all_zero(self, name: str) -> bool:
        return self.summary(name).is_all_zero

    def infinities(self, name: str, size: int = 0) -> Any:
        """The sign of each infinity, and 0 for every other value."""
        np = import_module("numpy")
        if not self.summary(name).infinity_count:
            return np.zeros(max(size, self.size(name)), "int8")
        array = self.load(name, size)
        return np.isposinf(array).astype("int8") - np.isneginf(array)


class OutputKinds:
    """Tells the outputs that can differ between two right runs. Such a one counts only where the runs agree."""

    # Ops whose results can differ between two right runs, in ML programs and in neural networks.
    UNSTEADY_OP = re.compile(r"(?i)random|non_?maximum|arg_?(max|min|sort)|topk|non_?zero")

    def __init__(self, functions: list[Function]) -> None:
        kinds = {node.type for function in functions for node in function.nodes}
        kinds.update(function.kind for function in functions)
        self.has_unsteady_op = any(map(self.UNSTEADY_OP.search, kinds))
        is_one_program = len(functions) == 1 and functions[0].kind == ML_PROGRAM
        self.can_follow_tensors = is_one_program and kinds.isdisjoint({"while_loop", "cond"})
        self.flow = Dataflow(functions[-1])  # A pipeline's outputs come from its last stage.

    def holds_integers(self, name: str) -> bool:
        """Integers or booleans, even if they were cast to floats. A near tie can flip them."""
        dtype = self.flow.maker(Tensor(name.removesuffix(SECOND_PREDICTION))).result.dtype
        return dtype == "bool" or "int" in dtype

    def is_unsteady(self, name: str) -> bool:
        """It depends on random numbers, or on a choice that a near tie can flip."""
        if not self.can_follow_tensors:
            return self.has_unsteady_op
        return name.removesuffix(SECOND_PREDICTION) in self._unsteady_tensors

    @cached_property
    def _unsteady_tensors(self) -> set[str]:
        unsteady: set[str] = set()
        for node in self.flow.function.nodes:
            is_fed = any(tensor.name in unsteady for tensor in node.operands)
            for tensor in node.outputs:
                is_top_values = node.type == "topk" and tensor.is_float  # A tie changes only the indices.
                if is_fed or (self.UNSTEADY_OP.match(node.type) and not is_top_values):
                    unsteady.add(tensor.name)
        return unsteady


class OutputError:
    """The relative error of one output against a reference. We hold no more than those two arrays at a time."""

    NOT_FINITE = 1e30  # The error of an output that is not finite, and the most that any can be.
    FP16_STEP = 2**-14  # fp16's smallest normal number. A difference this small is rounding, even next to zero.
    AGREEMENT = 0.01  # Two values that are this close, for their size, agree.
    # Our choice. Among values in the hundreds, fp16's rounding can leave this much on a value near zero.
    ROUNDING_BESIDE_LARGE_VALUES = 0.05

    def __init__(self, kinds: OutputKinds, run: SavedOutputs, reference: SavedOutputs) -> None:
        self.np = import_module("numpy")
        self.kinds = kinds
        self.run = run
        self.reference = reference

    def of(self, name: str, reference_name: str) -> float | None:
        """None if the two can't be compared."""
        size = max(self.run.size(name), self.reference.size(reference_name))
        expected = self.reference.summary(reference_name)
        if not expected.is_numeric or self.kinds.holds_integers(name):
            is_equal = size and self.np.array_equal(self.reference.load(reference_name), self.run.load(name))
            return 0.0 if is_equal else None
        if expected.infinity_count == size:  # It holds only infinities, or nothing.
            return None
        error = self._of_values(name, reference_name, size)
        if error is None or not self.kinds.is_unsteady(name):
            return error
        infinities = self.run.infinities(name, size), self.reference.infinities(reference_name, size)
        agrees = error <= HEALTHY_OUTPUT_ERROR and self.np.array_equal(*infinities)
        return error if agrees else None

    def _of_values(self, name: str, reference_name: str, size: int) -> float | None:
        """Over all values, or without the large ones that agree, such as a column of -1e4, if that error is larger."""
        expected = self.reference.load(reference_name, size)
        rounding = 1 if expected.dtype == self.np.uint8 else self.FP16_STEP
        expected = self._finite(expected)
        actual = self.run.load(name, size)
        if actual.dtype.kind not in "fiu":
            return None
        gaps = abs(self._finite(actual) - expected)
        del actual
        expected = abs(expected)
        largest_in_dispute = self.np.max(expected + gaps, where=gaps > self.AGREEMENT * expected, initial=0)
        is_small = expected <= largest_in_dispute
        of_small = self._relative(gaps[is_small], expected[is_small], max(rounding, self.ROUNDING_BESIDE_LARGE_VALUES))
        return min(max(of_small, self._relative(gaps, expected, rounding)), self.NOT_FINITE)

    def _finite(self, array: Any) -> Any:
        floats = array.astype(self.np.promote_types(array.dtype, "float16"), copy=False)
        return self.np.nan_to_num(floats, copy=False, posinf=0, neginf=0)

    def _relative(self, gaps: Any, expected: Any, rounding: float) -> float:
        """Gaps no larger than `rounding` never make an error over the limit."""
        gap, size = (math.sqrt(self.np.einsum("i,i", array, array, dtype=float)) for array in (gaps, expected))
        return gap / max(size, rounding * math.sqrt(gaps.size or 1) / MAX_OUTPUT_ERROR)


class OutputCheck:
    """Compares what one model returned under each choice of compute units with what it returned under a reference."""

    REFERENCES = ("cpu_only", "cpu_and_gpu")  # The first whose outputs are finite serves.

    def __init__(self, runs: Mapping[str, SavedOutputs], functions: list[Function]) -> None:
        self.runs = {units: run for units, run in runs.items() if run.shapes}
        self.kinds = OutputKinds(functions)
        self.names = unique(flatten(run.shapes for run in self.runs.values()))
        self.sizes = {name: max(run.size(name) for run in self.runs.values()) for name in self.names}
        self.with_nan: set[str] = set()
        self.not_finite: set[str] = set()
        for name in self.names:
            self._screen(name)
        self.references = [units for units in self.REFERENCES if units in self.runs and units not in self.not_finite]

    def _screen(self, name: str) -> None:
        """Note the compute units under which one output is not finite."""
        with_nan = {units for units, run in self.runs.items() if run.has_nan(name)}
        self.with_nan |= with_nan
        self.not_finite |= with_nan
        if self.kinds.is_unsteady(name) or with_nan == self.runs.keys():
            return
        signs = {units: self.runs[units].infinities(name, self.sizes[name]) for units in without(self.runs, with_nan)}
        # An infinity that every run returns is meant, as in masked scores.
        is_meant = abs(sum(signs.values())) == len(signs)
        self.not_finite.update(units for units in signs if signs[units][~is_meant].any())

    def errors(self, units: str, reference: str) -> dict[str, float]:
        """Of each output that can be compared."""
        measure = OutputError(self.kinds, self.runs[units], self.runs[reference])
        errors = {name: measure.of(name, name) for name in self.names}
        return {name: error for name, error in errors.items() if error is not None}

    def judge(self, measurement: Measurement) -> None:
        """Write the results on the measurement, and on each of its timings."""
        errors = self._errors_by_units()
        for timing in measurement.timings:
            units = timing.compute_units
            timing.has_nan = units in self.with_nan
            if units in self.not_finite:
                timing.outputs = "not finite"
            elif units in errors:
                self._judge_finite(timing, errors[units])
                timing.largest_output = self._largest_output(units, errors[units] if len(errors) > 1 else {})
        compared = common_items(list(by_name) for by_name in errors.values())
        if errors or not self.not_finite:
            uncompared = without(self.names, compared)
            measurement.uncompared_outputs = unique(name.removesuffix(SECOND_PREDICTION) for name in uncompared)

    def _errors_by_units(self) -> dict[str, dict[str, float]]:
        if not self.references:
            return {}
        reference = self.references[0]
        errors = {units: self.errors(units, reference) for units in without(self.runs, {reference, *self.not_finite})}
        # The reference's own outputs count as compared where another run's were compared with them.
        compared = flatten(errors.values()) if errors else self.errors(reference, reference)
        return errors | {reference: dict.fromkeys(compared, 0.0)}

    def _judge_finite(self, timing: Timing, errors: dict[str, float]) -> None:
        if not errors:
            return
        timing.output_reference = self.references[0]
        timing.output_error = max(errors.values())
        timing.outputs = "same" if timing.output_error <= MAX_OUTPUT_ERROR else "differ"
        if timing.outputs == "differ" and "cpu_and_gpu" in self.references:
            against_gpu = self.errors(timing.compute_units, "cpu_and_gpu").values()
            timing.agrees_with_gpu = max(against_gpu, default=math.inf) <= MAX_OUTPUT_ERROR

    def _largest_output(self, units: str, compared: Container[str]) -> Literal["compared", "not compared", "all zero"]:
        largest_size = max(self.sizes.values())
        largest = [name for name, size in self.sizes.items() if size == largest_size]
        if without(largest, compared):
            return "not compared"
        return "all zero" if all(map(self.runs[units].is_all_zero, largest)) else "compared"


# ---- 17. Measuring ---------------------------------------------------------------------------------------------------


@dataclass(eq=False)
class Target:
    """What one prediction runs, a function or a whole pipeline, and where its results go."""

    job: Job
    measurement: Measurement
    feed: Feed
    names: dict[str, str]  # Its own name for each input of the feed. They differ only for a baseline.
    has_states: bool
    outputs: dict[str, SavedOutputs] = field(default_factory=dict)  # By compute units, while --baseline needs them.

    @property
    def graph(self) -> Graph:
        return self.measurement.graphs[0]

    @property
    def functions(self) -> list[Function]:
        return [self.job.functions[graph] for graph in self.measurement.graphs]


def match_names(ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str] | None:
    """Pair two models' inputs, or outputs: by name, and the rest by position, since a new export renames them."""
    if len(ours) != len(theirs):
        return None
    renamed = dict(zip(without(ours, theirs), without(theirs, ours), strict=False))
    return {name: renamed.get(name, name) for name in ours}


class InputChoice:
    """Applies --shape and --inputs wherever they fit. Each must fit somewhere.

    For a baseline, `successors` has the targets of the newer models, whose inputs it takes where it can.
    """

    def __init__(self, options: Options, successors: Sequence[Target] | None = None) -> None:
        self.successors = successors
        self.shapes = dict(options.shape)
        self.arrays = self._load(options.inputs) if options.inputs else {}
        clash = self.arrays.keys() & self.shapes
        require(not clash, "--shape and --inputs name the same input. Give it in one of them.")
        self.used: set[str] = set()
        self.offered: list[Feature] = []

    @staticmethod
    def _load(path: str) -> dict[str, Any]:
        import numpy as np

        try:
            with np.load(path) as archive:
                return {name: np.asarray(array) for name, array in archive.items()}
        except OSError as error:
            raise ComputePlanError(f"--inputs {path} could not be read: {os_error_text(error)}") from error
        except Exception as error:  # numpy passes on whatever zipfile, zlib or its own parser raises.
            raise ComputePlanError(f"--inputs {path} is not an .npz of arrays. Write it with `numpy.savez`.") from error

    def targets(self, jobs: list[Job]) -> list[Target]:
        targets = []
        for job in jobs:
            if job.package.functions[0].stage:  # A pipeline runs as a whole.
                targets.append(self._target(job, list(job.functions), job.package.inputs))
            else:
                targets += [self._target(job, [graph], graph.inputs) for graph in job.functions]
        if self.successors is None:
            self._require_all_used()
        for target in targets:
            target.graph.method.measurements.append(target.measurement)
        return targets

    def _target(self, job: Job, graphs: list[Graph], inputs: Sequence[Feature]) -> Target:
        has_states = any(feature.is_state for feature in inputs)
        inputs = [feature for feature in inputs if not feature.is_state]
        for successor in self._likeliest_successors(graphs[0].method):
            if names := self._names_for(successor.feed, inputs):
                return Target(job, Measurement(graphs), successor.feed, names, has_states)
        feed = self._feed(inputs, job.functions[graphs[0]])
        return Target(job, Measurement(graphs), feed, {name: name for name in names_of(inputs)}, has_states)

    def _likeliest_successors(self, method: MethodResult) -> list[Target]:
        def name_differences(successor: Target) -> tuple[bool, bool]:
            return successor.graph.model.name != method.model.name, successor.graph.method.name != method.name

        return sorted(self.successors or (), key=name_differences)

    @staticmethod
    def _names_for(feed: Feed, inputs: list[Feature]) -> dict[str, str] | None:
        """A model's own name for each input of another's feed, or None unless it takes them all."""
        names = match_names(names_of(feed.inputs), names_of(inputs))
        own = {feature.name: feature for feature in inputs}
        if names is None:
            return None
        for fed in feed.inputs:
            feature = own[names[fed.name]]
            is_same_kind = (feature.kind, feature.is_integer) == (fed.kind, fed.is_integer)
            if not is_same_kind or not (feature.shape == fed.shape or feature.takes(fed.shape)):
                return None
        return names

    def _feed(self, inputs: list[Feature], function: Function) -> Feed:
        self.offered += inputs
        chosen = {}
        for feature in inputs:
            shape = self._array_shape(feature) if feature.name in self.arrays else self.shapes.get(feature.name)
            if shape is not None and (feature.name in self.arrays or feature.takes(shape)):
                chosen[feature.name] = shape
        self.used.update(chosen)
        leaders = [(feature, chosen[feature.name]) for feature in inputs if feature.name in chosen]
        shaped = [
            replace(feature, shape=self._follow(feature, chosen.get(feature.name), leaders)) for feature in inputs
        ]
        table_rows = {}
        with suppress(Exception):  # It only makes better token ids, so it must not cost the plan.
            table_rows = Edges(Dataflow(function)).table_rows
        return Feed(shaped, table_rows, [name for name in chosen if name in self.arrays])

    def _array_shape(self, feature: Feature) -> list[int] | None:
        """The shape that its array gives this input, or None if the input can't take the array."""
        array = self.arrays[feature.name]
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
        """An input with paired enumerated shapes, or with the same ranges, follows the one that the user shaped."""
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
        given = {name: f"--inputs array {name} {a.dtype}{shape_text(a.shape)}" for name, a in self.arrays.items()}
        given |= {name: f"--shape {name}={shape_text(shape)[1:-1]}" for name, shape in self.shapes.items()}
        if unused := [text for name, text in given.items() if name not in self.used]:
            takes = "; ".join(unique(feature.signature for feature in self.offered))
            raise ComputePlanError(f"{'; '.join(unused)} fits no input. The model takes: {takes or 'none'}.")


@dataclass
class Meter:
    """Runs predictions for --benchmark and --power."""

    dispatcher: Dispatcher
    problems: Problems
    options: Options
    keeps_outputs: bool  # So that a model's and its baseline's can be compared.

    WARMUP_RUNS = 3
    WARMUP_SECONDS = 1  # From idle, the ANE needs 0.3 s of work to reach its clock, and is up to 2.8 times slower.

    def measure(self, target: Target) -> None:
        self.dispatcher.stop_planners()  # Nothing else of ours runs during a measurement.
        if self.options.benchmark:
            self._benchmark(target)
        if self.options.power and self._idle_mw is not None:
            with progress(f"Sampling power: {target.graph.label}", target.job.position):
                target.measurement.power = self._power(target, self._idle_mw)
        Mac.note_conditions(self.dispatcher.machine)

    def _benchmark(self, target: Target) -> None:
        measurement = target.measurement
        folder = self.dispatcher.workspace.new_folder()
        for units in UNITS:
            with progress(f"Timing {units.upper()}: {measurement.label}", target.job.position):
                measurement.timings.append(self._timing(target, units, str(folder / f"{units}.npz")))
        with self.problems.attempt("compare the outputs"):
            OutputCheck(target.outputs, target.functions).judge(measurement)
        if not self.keeps_outputs:
            target.outputs.clear()
            shutil.rmtree(folder)

    def _timing(self, target: Target, units: str, outputs_file: str) -> Timing:
        try:
            request = self.request([target], units)
            request.outputs_file = outputs_file
            if self.options.warmup is None:
                request.warmup_seconds = self.WARMUP_SECONDS
            reply = self._predict(target, request)
        except ComputePlanError as error:
            self.problems.add(f"No {units.upper()} timing for {target.graph.label}: {error}", is_in_report=True)
            return Timing(units, error=str(error))
        target.outputs[units] = SavedOutputs(outputs_file, reply.output_shapes)
        return Timing.of_runs(units, reply.runs_ms, reply.load_ms, reply.clock)

    @cached_property
    def _idle_mw(self) -> dict[str, float] | None:
        with self.problems.attempt("sample power"), progress("Sampling idle power"):
            return PowerMeter.sample()
        return None

    def _power(self, target: Target, idle_mw: dict[str, float]) -> Power:
        power = Power(self.options.compute_units, idle_mw)
        try:
            request = replace(self.request([target], power.compute_units), sustain=True)
            self._predict(target, request, lambda: power.busy_mw.update(PowerMeter.sample()))
        except ComputePlanError as error:
            power = Power(power.compute_units, idle_mw, error=str(error))
            self.problems.add(f"No power reading for {target.graph.label}: {error}", is_in_report=True)
        return power

    def _predict(self, target: Target, request: Request, meanwhile: Callable[[], None] | None = None) -> Reply:
        reply = self.dispatcher.predict(target.job, request, meanwhile)
        if reply.failure:
            target.graph.failures.append(reply.failure)
        if reply.fault:
            raise ComputePlanError(spaced(target.job.package.defect, reply.error))  # A defect may be the cause.
        return reply

    def request(self, targets: list[Target], units: str) -> Request:
        self.dispatcher.require_safe(units)
        for target in targets:
            self.dispatcher.require_loadable(target.job)
            self.dispatcher.require_no_timeout(target.job, units, is_plan=False)
        warmup = self.WARMUP_RUNS if self.options.warmup is None else self.options.warmup
        predictions = list(map(self._prediction, targets))
        return Request(units, predictions=predictions, warmup=warmup, iterations=self.options.iterations)

    def _prediction(self, target: Target) -> Prediction:
        feed = target.feed
        graph = target.graph
        target.measurement.timed_inputs = {target.names[feature.name]: feature.shape for feature in feed.inputs}
        target.measurement.made_up_inputs = [own for name, own in target.names.items() if name not in feed.given]
        function = graph.function if target.job.package.default and not graph.unreadable else None
        model = Compilation.of(self.dispatcher.workspace.copy_for_core_ml(target.job), function)
        return Prediction(model, feed, target.names, target.has_states, self._npz)

    @cached_property
    def _npz(self) -> str | None:
        """Our copy of --inputs, which a traced worker can open wherever the user keeps that file."""
        return self.options.inputs and str(shutil.copy(self.options.inputs, self.dispatcher.workspace.new_folder()))


class OutputChange(NamedTuple):
    """How a function's outputs compare with its baseline's."""

    lines: list[str]
    error: float | None = None


class BaselineOutputs:
    """Holds the outputs that --benchmark kept of a model against those of its baseline under CPU_ONLY."""

    def __init__(self, targets: Iterable[Target]) -> None:
        self.targets = group_by(targets, lambda target: target.graph.method)

    def compare(self, before: MethodResult, after: MethodResult, units: str | None) -> OutputChange:
        """`units` are those whose outputs stand for the newer model, if any ran."""
        try:
            old, new = self._targets(before, after)
            require(units in new.outputs, "the model did not run")
            require("cpu_only" in old.outputs, "the baseline did not run under CPU_ONLY")
            require(old.feed == new.feed, "the two take different inputs")
            return self._change(old, new, units or "")
        except ComputePlanError as reason:
            return OutputChange([f"The outputs were not compared with the baseline's, since {reason}."])

    def _targets(self, before: MethodResult, after: MethodResult) -> tuple[Target, Target]:
        require(before.graphs and after.graphs, "one of the two runs outside Core ML")
        require(before in self.targets, "the baseline is a saved report, and not the model itself")
        require(after in self.targets, "this is a saved report, and not the model itself")
        # A partition runs by itself, so its inputs and outputs need not be the model's.
        require(len(self.targets[before]) == len(self.targets[after]) == 1, "a .pte has several partitions")
        require(names_of(before.outside) == names_of(after.outside), "the steps outside Core ML differ")
        return self.targets[before][0], self.targets[after][0]

    @staticmethod
    def _old_names(old: Target, new: Target, run: SavedOutputs) -> dict[str, str]:
        """The baseline's name for each output. Core ML returns them in no order, so the file gives their positions."""
        reference = old.outputs["cpu_only"]
        ours = unique([*new.functions[-1].outputs, *run.shapes])
        theirs = unique([*old.functions[-1].outputs, *reference.shapes])
        names = match_names(
            [name for name in ours if name in run.shapes and not name.endswith(SECOND_PREDICTION)],
            [name for name in theirs if name in reference.shapes and not name.endswith(SECOND_PREDICTION)],
        )
        if not names or any(run.shapes[name] != reference.shapes[old_name] for name, old_name in names.items()):
            raise ComputePlanError("the two return outputs of different shapes, or a different number of them")
        if old.has_states and new.has_states:
            names |= {name + SECOND_PREDICTION: old_name + SECOND_PREDICTION for name, old_name in names.items()}
        return names

    def _change(self, old: Target, new: Target, units: str) -> OutputChange:
        run = new.outputs[units]
        reference = old.outputs["cpu_only"]
        names = self._old_names(old, new, run)
        require(not any(map(reference.has_nan, names.values())), "the baseline's hold NaN under CPU_ONLY")
        require(not all(map(reference.is_all_zero, names.values())), "the baseline's are all zero under CPU_ONLY")
        spoilt = [name for name, old_name in names.items() if self._is_spoilt(run, name, reference, old_name)]
        if spoilt:
            line = f"Under {units.upper()}, {first_few(spoilt)} became NaN or infinite, unlike the baseline's."
            return OutputChange([line], OutputError.NOT_FINITE)
        measure = OutputError(OutputKinds(new.functions), run, reference)
        errors = {name: measure.of(name, old_name) for name, old_name in names.items()}
        error = max((error for error in errors.values() if error is not None), default=None)
        lines = []
        if error is not None:
            inputs = "made-up inputs, which prove little" if new.measurement.made_up_inputs else "your inputs"
            lines.append(
                f"Output error under {units.upper()}, against the baseline under CPU_ONLY: {error:,.1%}, on {inputs}."
            )
        if zeroed := [name for name in names if run.is_all_zero(name) and not reference.is_all_zero(names[name])]:
            lines.append(f"Under {units.upper()}, {first_few(zeroed)} became all zero.")
        if unlike := [name for name in names if errors[name] is None]:
            why = "they are integers or random values that differ, or only infinities"
            lines.append(f"No error can be given for {first_few(unlike)}: {why}.")
        return OutputChange(lines, error)

    @staticmethod
    def _is_spoilt(run: SavedOutputs, name: str, reference: SavedOutputs, old_name: str) -> bool:
        """An infinity that the baseline has too is meant."""
        signs = run.infinities(name)
        return run.has_nan(name) or bool(signs[signs != reference.infinities(old_name)].any())


# ---- 18. Tracing -----------------------------------------------------------------------------------------------------


class Tracer:
    """Records an Instruments trace, of our predictions or of the user's command."""

    def __init__(self, meter: Meter, report: Report, path: str) -> None:
        self.meter = meter
        self.options = meter.options
        self.report = report
        self.path = path
        self.template = Xcode.trace_template()

    def trace_command(self, program: str, *arguments: str) -> None:
        executable = program
        with suppress(Exception):  # Then it is not an app. plistlib passes on whatever its XML parser raises.
            info = plistlib.loads(Path(program, "Contents", "Info.plist").read_bytes())
            executable = os.path.join(program, "Contents", "MacOS", info["CFBundleExecutable"])
        found = shutil.which(executable)
        if not found:
            raise ComputePlanError(f"--trace can't run {program}: there is no such program.")
        self._record([abspath(found), *arguments], {"TMPDIR": tempfile.gettempdir()})  # Its own files are not ours.

    def trace_predictions(self, targets: list[Target]) -> None:
        request = self.meter.request(targets, self.options.compute_units)
        with self.meter.dispatcher.predictor(not any(target.job.needs_real_home for target in targets)) as worker:
            with progress("Loading for the trace"):  # A first run keeps the ANE compile out of the trace.
                reply = worker.ask(request, self.options.timeout * len(targets))
            if reply.fault:
                raise ComputePlanError(f"No trace, since the predictions failed: {reply.error}")
            worker.stop()
            worker.post(request)
            inherited = {name: value for name, value in os.environ.items() if name == "PYTHONPATH"}
            self._record(worker.mailbox.worker_command, inherited | worker.variables)
            if error := worker.read_reply(0).error:
                raise ComputePlanError(f"The traced predictions failed, so the trace may be short. {error}")

    def _record(self, command: list[str], variables: dict[str, str]) -> None:
        settings = [f"{name}={value}" for name, value in variables.items()] + list(self.options.trace_settings)
        temp = self.meter.dispatcher.workspace.new_folder()
        earlier_leftovers = self._leftovers()
        trace = Trace(Privacy.path(self.path), ", ".join(self.template[1::2]))
        try:
            with progress("Recording the trace"):
                Xcode.record(self.template, self.path, command, settings, self.options.timeout, temp)
        except KeyboardInterrupt:  # The natural way to end the trace of an app.
            if exists(self.path):
                self.report.trace = trace
            raise
        finally:
            for path in self._leftovers() - earlier_leftovers:  # It could be another recording's, so it stays.
                tell(f"xctrace left {path} ({size_text(path.stat().st_size)}). Delete it if you don't need it.")
        self.report.trace = trace

    def _leftovers(self) -> set[Path]:
        return set(flatten(temp.glob("*.ktrace") for temp in self.meter.dispatcher.user_temps))


# ---- 19. Bisecting ---------------------------------------------------------------------------------------------------

# A cut is a function up to some op. The promise is that the op at fault is among those that the search leaves in
# question, so a step proves only what it tested. Symptom says what to search for, Cutter makes a cut, Trial has Core ML
# try it, StepJudge says what that proves, and Bisector searches.


ONE_DEVICE_FIRST = ("cpu_and_ne", "cpu_and_gpu", "all")  # The compute units to search under, in order.
CAST_OUTPUT = "_as_cut_output"  # On the name of a tensor that a cut can return only through a cast.


class Symptom(NamedTuple):
    """What --bisect searches for."""

    kind: SymptomKind
    units: str  # Under which it shows.
    failure: Failure | None = None  # For a failure: a cut shows it only by failing in this same way.
    output_error: float | None = None  # For outputs that are wrong, but finite: the whole model's.

    @classmethod
    def of(cls, graph: Graph) -> Symptom | None:
        """The first that a graph shows."""
        failures = [failure for failure in graph.failures if failure.stage != "compile"]
        steady = [failure for failure in failures if not failure.worked_at_second_try]
        if any(failure.kind == "timeout" for failure in failures):  # A compile that we killed delays the next ones.
            return None
        if any(failure.compute_units == "cpu_only" for failure in steady):
            return None
        return cls._failure(steady) or cls._refusal(graph) or cls._wrong_outputs(graph) or cls._failure(failures)

    @classmethod
    def _failure(cls, failures: list[Failure]) -> Symptom | None:
        for units, failure in product(ONE_DEVICE_FIRST, failures):
            if failure.compute_units == units:
                return cls("failure", units, failure)
        return None

    @classmethod
    def _refusal(cls, graph: Graph) -> Symptom | None:
        if graph.ops.is_silently_refused and not StaticCheck.is_too_heavy(graph):
            return cls("refusal", graph.compute_units or "cpu_and_ne")
        return None

    @classmethod
    def _wrong_outputs(cls, graph: Graph) -> Symptom | None:
        wrong = {timing.compute_units: timing for timing in graph.timings if timing.has_bad_outputs}
        if "cpu_only" in wrong:  # An infinity alone is no symptom, since masks hold them on purpose.
            return cls("wrong outputs", "cpu_only") if wrong["cpu_only"].has_nan else None
        for units in ONE_DEVICE_FIRST:
            if units in wrong:
                return cls("wrong outputs", units, output_error=wrong[units].output_error)
        return None

    @property
    def needs_run(self) -> bool:
        """A plan does not show it."""
        return self.failure.is_at_run if self.failure else self.kind == "wrong outputs"

    @property
    def is_nan_on_cpu(self) -> bool:
        return self.units == "cpu_only"

    def is_shown_by(self, failure: Failure | None) -> bool:
        """Whether that is the whole model's failure again: the same signal or message, at the same stage."""
        return bool(failure and self.failure and self._signature(failure) == self._signature(self.failure))

    @staticmethod
    def _signature(failure: Failure) -> tuple[str, str, str]:
        # Paths, addresses and ids differ between two tries.
        words = re.sub(r"\S*(/|\.mlmodelc|0x[\da-f]{6}|[\dA-F]{8}-)\S*", "", spaced(failure.message, failure.printed))
        return failure.stage, failure.kind, words


class Cutter:
    """Cuts one function of a spec short. The new outputs are the tensors that the rest would have read."""

    def __init__(self, header: Path, function: str) -> None:
        self.spec = SpecReader.load(header, function)
        self._drop_other_functions(function)
        self.function = self.spec.mlProgram.functions[function]
        self.block = self.function.block_specializations[self.function.opset]
        self.description = first_of(self.spec.description.functions) or self.spec.description

    @staticmethod
    def endings(function: Function) -> dict[Node, int]:
        """For each op that a cut can end with, how many ops of the outermost block it keeps. A loop is kept whole."""
        inputs = {feature.name for feature in function.inputs if not feature.is_state}
        has_input = has_output = False
        endings = {}
        kept_count = 0
        for node, following in zip_longest(function.nodes, function.nodes[1:]):
            has_input = has_input or not inputs.isdisjoint(names_of(node.operands))
            if node.depth == 0:
                outer = node
                kept_count += 1
                has_output = has_output or any(tensor.dtype not in ("list", "dictionary") for tensor in node.outputs)
            is_inside_a_block = following is not None and following.depth > 0
            # A program should not end on a write to a state (coremltools pull request 2713).
            if has_input and has_output and not is_inside_a_block and outer.type not in ("write_state", "classify"):
                endings[node] = kept_count
        return endings

    def cut(self, kept_count: int) -> bytes:
        """Keep that many ops of the outermost block, not counting constants."""
        operations = self.block.operations
        kept = [(index, op) for index, op in enumerate(operations) if not Node.is_constant(op.type)][:kept_count]
        end = kept[-1][0] + 1
        wanted = {*self._reads(operations[end:]), *self.block.outputs}
        del operations[end:], self.block.outputs[:], self.description.output[:]
        tensors = [result for _, op in kept for result in op.outputs if result.type.HasField("tensorType")]
        # The rest may read nothing but a state or a list, and a model needs an output.
        for result in [tensor for tensor in tensors if tensor.name in wanted] or tensors[-1:]:
            self._add_output(result)
        self._drop_what_is_not_read()
        # A classifier's labels go with its last op, which no cut keeps.
        self.description.predictedFeatureName = self.description.predictedProbabilitiesName = ""
        return bytes(self.spec.SerializeToString())

    def _drop_other_functions(self, function: str) -> None:
        for name in without(self.spec.mlProgram.functions, [function]):
            del self.spec.mlProgram.functions[name]
        described = self.spec.description.functions
        for other in [description for description in described if description.name != function]:
            described.remove(other)

    def _drop_what_is_not_read(self) -> None:
        """That is the constants, the inputs and the states of the ops that were cut off."""
        operations = self.block.operations
        read: set[str] = set()
        for index in reversed(range(len(operations))):
            op = operations[index]
            if Node.is_constant(op.type) and read.isdisjoint(names_of(op.outputs)):
                del operations[index]
            else:
                read.update(self._reads([op]))
        for inputs in (self.function.inputs, self.description.input, self.description.state):
            for unused in [named for named in inputs if named.name not in read]:
                inputs.remove(unused)

    @classmethod
    def _reads(cls, operations: Iterable[Any]) -> Iterator[str]:
        for op in operations:
            yield from (binding.name for argument in op.inputs.values() for binding in argument.arguments)
            for nested in op.blocks:
                yield from chain(cls._reads(nested.operations), nested.outputs)

    def _add_output(self, result: Any) -> None:
        """An output is fp32, int32 or, from iOS 16, fp16. One with a flexible axis is described without a shape."""
        dtype, shape = ProgramReader.type_of(result.type)
        allows_fp16 = self.function.opset != "CoreML5"
        if dtype not in ("fp32", "int32") and not (dtype == "fp16" and allows_fp16):
            result = self._add_cast(result)
        self.block.outputs.append(result.name)
        array = {
            "dataType": Protobuf.enum_name(result.type.tensorType, "dataType"),
            "shape": () if None in shape else shape,
        }
        self.description.output.add(name=result.name, type={"multiArrayType": array})

    def _add_cast(self, source: Any) -> Any:
        """Its dtype is a constant of its own, as coremltools writes it. coremltools 8 can't load one inline."""
        string_type = {"tensorType": {"dataType": "STRING"}}
        fp32 = {"type": string_type, "immediateValue": {"tensor": {"strings": {"values": ["fp32"]}}}}
        dtype = f"{source.name}{CAST_OUTPUT}_dtype"
        self.block.operations.add(
            type="const", attributes={"val": fp32}, outputs=[{"name": dtype, "type": string_type}]
        )
        inputs = {"x": {"arguments": [{"name": source.name}]}, "dtype": {"arguments": [{"name": dtype}]}}
        (result,) = self.block.operations.add(type="cast", inputs=inputs, outputs=[source]).outputs
        result.name += CAST_OUTPUT
        result.type.tensorType.dataType = "FLOAT32"
        return result


class WeightPacker:
    """Leaves in our copy of a cut only the weights that it uses, so that it can be attached to an issue.

    A weight file opens with a count and a version. Each constant has a header, and then its values.
    """

    ALIGNMENT = 64  # Also the size of the file's header, and of a constant's.
    VERSION = 2

    def __init__(self, copy: Path, package: Package) -> None:
        self.copy = copy
        self.package = package
        self.header = copy / FileName.to_native(package.header)

    def pack(self) -> None:
        spec = CoremltoolsFiles.proto("Model").Model.FromString(self.header.read_bytes())
        (function,) = spec.mlProgram.functions.values()
        references = self._references(function.block_specializations[function.opset])
        by_file = group_by(references, lambda reference: posixpath.basename(reference.fileName))
        for path in unique(flatten(function.blobs for function in self.package.functions)):
            file = self.copy / FileName.to_native(path)
            if file.name not in by_file:
                file.unlink(missing_ok=True)
            elif file.exists():
                with suppress(ComputePlanError):  # A file whose layout we don't know stays as it is.
                    self._pack_file(file, by_file[file.name])
        self.header.write_bytes(spec.SerializeToString())
        for extra in self.copy.iterdir():  # Such as ExecuTorch's map of the whole model's ops.
            if extra.is_file() and extra.name != "Manifest.json":
                extra.unlink()

    @classmethod
    def _references(cls, block: Any) -> Iterator[Any]:
        for op in block.operations:
            bound = [binding.value for argument in op.inputs.values() for binding in argument.arguments]
            for value in (*op.attributes.values(), *bound):
                if value.HasField("blobFileValue"):
                    yield value.blobFileValue
            for nested in op.blocks:
                yield from cls._references(nested)

    def _pack_file(self, path: Path, references: list[Any]) -> None:
        source = Span.of_file(path)
        blobs = {reference.offset: Blob.at(source, reference.offset) for reference in references}
        new_offsets = {}
        packed = path.with_suffix(".packed")
        with packed.open("wb") as file:
            file.write(struct.pack("<II", len(blobs), self.VERSION).ljust(self.ALIGNMENT, b"\0"))
            for offset, blob in blobs.items():
                file.write(bytes(-file.tell() % self.ALIGNMENT))
                new_offsets[offset] = file.tell()
                header = bytearray(source.part(offset, self.ALIGNMENT).head(self.ALIGNMENT))
                struct.pack_into("<Q", header, Blob.OFFSET_AT, file.tell() + self.ALIGNMENT)
                file.write(header)
                blob.write_to(file)
        packed.replace(path)  # That leaves alone the file to which ours was a hard link.
        for reference in references:
            reference.offset = new_offsets[reference.offset]


class Trial:
    """Has Core ML try one copy of a graph. A timeout or a full disk ends the search."""

    def __init__(self, meter: Meter, target: Target, model: Compilation) -> None:
        self.meter = meter
        self.dispatcher = meter.dispatcher
        self.target = target
        self.model = model
        self.outputs: dict[str, SavedOutputs] = {}  # By compute units.

    @cached_property
    def function(self) -> Function:
        """That of the copy. A copy with fixed shapes is there only once it has been planned."""
        functions = SpecReader.read_package(Files.of(Path(self.model.source))).functions
        return next(function for function in functions if self.model.function in (None, function.name))

    def plan(self, units: str) -> Reply:
        """Where only the user's own home gives plans, the search goes on there."""
        job = self.target.job
        request = Request(units, to_plan=self.model)
        reply, _ = self.dispatcher.plan(job, request, private_home=not job.needs_real_home)
        is_empty = not (reply.is_placed or reply.fault)
        if is_empty and not job.needs_real_home:
            reply, _ = self.dispatcher.plan(job, request, private_home=False)
            job.needs_real_home = reply.is_placed
        return self.answered(reply)

    def run(self, units: str) -> Reply:
        outputs_file = f"{self.model.source}.{units}.npz"
        request = replace(self.meter.request([self.target], units), outputs_file=outputs_file)
        (prediction,) = request.predictions
        prediction.model = self.model
        prediction.names = {name: name for name in prediction.names if name in names_of(self.function.inputs)}
        prediction.has_states = any(feature.is_state for feature in self.function.inputs)
        reply = self.dispatcher.predict(self.target.job, request, None)
        self.outputs[units] = SavedOutputs(outputs_file, reply.output_shapes)
        return self.answered(reply)

    @staticmethod
    def answered(reply: Reply) -> Reply:
        require(reply.is_core_mls_answer, f"--bisect stopped early: {reply.error}")
        return reply

    def placed_ops(self, plan: Reply) -> Tally:
        """Each op keeps its FLOPs from the whole model, and any reason that the report gives for refusing it."""
        if plan.fault:
            return Tally()
        known = {op.output: op for op in self.target.graph.ops if op.output}
        ops = Tally()
        for row in Planner.planned_function(self.function, plan).ops:
            op = known.get(row.output or "") or Op(row.operator, output=row.output)
            ops.append(replace(op, device=row.device, ane_supported=row.ane_supported, cost=None))
        return ops.placed


@dataclass
class Evidence:
    """What one step saw. It names an op by its first output."""

    step: BisectStep
    placed: Tally = field(default_factory=Tally)  # The copy's ops, on the devices of its plan.
    stayed_on_cpu: bool = False
    compared: Sequence[str] = ()  # In a search for wrong outputs: the tensors that were seen to be right.
    infinite: Sequence[str] = ()  # In a search for NaN: the tensors that hold an infinity.

    @property
    def last_op(self) -> int:
        return self.step.last_op or 0

    @cached_property
    def devices(self) -> dict[str | None, Device | None]:
        return {op.output: op.device for op in self.placed if op.output}


class StepJudge:
    """Says what one try of a copy proves: that the fault lies in it, that it works, or nothing."""

    def __init__(self, trial: Trial, symptom: Symptom, device: Device, step: BisectStep) -> None:
        self.trial = trial
        self.symptom = symptom
        self.device = device  # The one under test.
        self.step = step
        self.evidence = Evidence(step)

    def judge(self) -> Evidence:
        if self.symptom.is_nan_on_cpu:
            self._judge_nan()
        else:
            self._judge_on_device()
        return self.evidence

    def _conclude(self, result: Literal["symptom", "clean", "can't tell"], detail: str = "") -> None:
        self.step.result = result
        self.step.detail = detail

    def _judge_nan(self) -> None:
        """No placement can mislead under CPU_ONLY, so it needs no plan."""
        reply = self.trial.run("cpu_only")
        outputs = self.trial.outputs["cpu_only"]
        if reply.fault or not outputs.shapes:
            self._conclude("can't tell", reply.error or "It returned no outputs.")
        elif any(map(outputs.has_nan, outputs.shapes)):
            self._conclude("symptom", "It returns NaN.")
        else:
            self.evidence.compared = self._tensors(outputs.shapes)
            infinite = (name for name in outputs.shapes if outputs.summary(name).infinity_count)
            self.evidence.infinite = self._tensors(infinite)
            self._conclude("clean")

    @staticmethod
    def _tensors(outputs: Iterable[str]) -> list[str]:
        """The whole model's names for some outputs of a cut."""
        return unique(name.removesuffix(SECOND_PREDICTION).removesuffix(CAST_OUTPUT) for name in outputs)

    def _judge_on_device(self) -> None:
        units = self.symptom.units
        tested = plan = self.trial.plan(units)
        did_compile = not (plan.failure and plan.failure.stage == "compile")
        if self.symptom.needs_run and did_compile:
            tested = self.trial.run(units)
        if not plan.failure:  # After one, a plan shows where the ops fell back to.
            self.evidence.placed = self.trial.placed_ops(plan)
        failure = tested.failure or plan.failure
        if failure and self.symptom.is_shown_by(tested.failure):
            self._blame_unless_the_cpu_fails(failure.printed or failure.message)
        elif failure:
            self._conclude(
                "can't tell", f"It fails in another way, at the {failure.stage}: {failure.printed or failure.message}"
            )
        elif self.symptom.kind == "refusal" and self._is_silently_refused():
            self._blame_unless_the_cpu_fails("The ANE refuses work in it, for no reason that we know.")
        elif self.symptom.kind == "wrong outputs":
            self._judge_outputs()
        else:
            self._clear_if_on_device()

    def _fails_on_cpu(self) -> bool:
        control = self.trial.run if self.symptom.needs_run else self.trial.plan
        error = control("cpu_only").error
        if error:
            self._conclude("can't tell", f"It fails under CPU_ONLY too: {error}")
        return bool(error)

    def _blame_unless_the_cpu_fails(self, detail: str) -> None:
        if not self._fails_on_cpu():
            self._conclude("symptom", detail)

    def _is_silently_refused(self) -> bool:
        """One heavy op is enough, so that the search finds where the refusal begins."""
        ops = self.evidence.placed
        if ops.heavy:
            return bool(ops.heavy.unexplained)
        return len(ops.unexplained) > 1 and not ops.supported

    def _judge_outputs(self) -> None:
        if self._fails_on_cpu():
            return
        units = self.symptom.units
        check = OutputCheck(self.trial.outputs, [self.trial.function])
        if "cpu_only" not in check.references or units not in check.runs:
            self._conclude("can't tell", "It returns no outputs, or they are not finite under CPU_ONLY too.")
            return
        if units in check.not_finite:
            self._conclude("symptom", "Its outputs hold NaN or infinity.")
            return
        errors = check.errors(units, "cpu_only")
        self.step.output_error = max(errors.values(), default=None)
        uncompared = self._tensors(without(check.names, errors))
        self.evidence.compared = without(self._tensors(errors), uncompared)
        if self.step.output_error is None:
            self._conclude("can't tell", "Its outputs could not be compared.")
        elif self.step.output_error > MAX_OUTPUT_ERROR:
            self._conclude("symptom", "Its outputs differ from CPU_ONLY's.")
        else:
            self._clear_if_on_device()

    def _clear_if_on_device(self) -> None:
        """A copy that works proves something only if most of its heavy work ran on the device under test."""
        placed = self.evidence.placed
        work = placed.where(lambda op: not (op.is_refused and op.reason)).main_work
        if work.on(self.device).work_share(work) > 0.5:
            self._conclude("clean")
        elif placed:
            self.evidence.stayed_on_cpu = True
            self._conclude("can't tell", f"Most of its work did not run on the {self.device}.")
        else:
            self._conclude("can't tell", "It got no plan.")


class Clearing:
    """Says which ops a clean cut clears."""

    def __init__(self, graph: Graph, nodes: dict[Op, Node], symptom: Symptom, device: Device) -> None:
        self.graph = graph
        self.nodes = nodes
        self.symptom = symptom
        self.device = device

    def of(self, clean: Evidence, failing: Evidence | None) -> set[Op]:
        ops = Tally(self.graph.ops[: clean.last_op])
        cleared = set(ops)
        if not self.symptom.is_nan_on_cpu:
            # A fault that shows in a plan has itself moved the ops in it.
            failing_devices = failing.devices if failing and self.symptom.needs_run else {}
            cleared = self._tested_on_device(ops, clean, failing_devices)
        if self.symptom.kind == "wrong outputs":
            cleared &= self._went_into(clean.compared, ops)
        return cleared

    def _tested_on_device(self, ops: Tally, clean: Evidence, failing_devices: Mapping[str | None, object]) -> set[Op]:
        """Those that ran on the device under test, or just where the failing cut has them, or can never run there."""
        on_device = [place for place, op in enumerate(ops) if clean.devices.get(op.output) == self.device]
        trailing = set(ops[max(on_device, default=0) :])
        # A cut's last ops can leave the device only because they are last, unless a rule of ours refuses them.
        never = {op for op in self._never_on_device(ops, clean) if op not in trailing or op.rule}
        cleared = set()
        for op in ops:
            here = clean.devices.get(op.output)
            there = failing_devices.get(op.output)
            is_placed_by_failing_cut = there and (there == self.device or self.symptom.units == "all")
            if is_placed_by_failing_cut:
                is_cleared = here == there
            else:
                is_cleared = here == self.device or op in never or (here is not None and here == there)
            if is_cleared:
                cleared.add(op)
        return cleared

    def _never_on_device(self, ops: Tally, clean: Evidence) -> set[Op]:
        """Those that the ANE refuses, that normally run on the CPU, or that are too light to be given a device."""
        refused = {op.output for op in clean.placed.refused} if self.device == "ANE" else set()
        never = set()
        is_in_refused_block = False
        for op in ops:
            if op in self.nodes and self.nodes[op].depth == 0:
                is_in_refused_block = op.output in refused
            has_no_device = op.output not in clean.devices and not op.is_heavy
            if is_in_refused_block or op.output in refused or op.edge or has_no_device:
                never.add(op)
        return never

    def _went_into(self, tensors: Iterable[str], ops: Tally) -> set[Op]:
        """The ops that made some tensors, or whose results went into them."""
        nodes = {self.nodes[op]: op for op in ops if op in self.nodes}
        bodies = Dataflow(Function(nodes=list(nodes))).bodies
        needed = set(tensors)
        found: set[Node] = set()
        for _ in range(2):  # The second prediction reads from a state what a later op wrote at the first.
            for node in reversed(nodes):
                results = node.outputs or [node.arg("input")]  # An op without outputs writes a state.
                if needed.isdisjoint(names_of(results)):
                    continue
                for part in (node, *bodies.get(node, ())):
                    found.add(part)
                    if part.type != "shape":  # A shape carries none of its tensor's values.
                        needed.update(names_of(part.operands))
        return {nodes[node] for node in found}


class Bisector:
    """Searches one graph for the op at which its symptom begins."""

    SPARE_STEPS = 6  # Beyond the log2 of the ops. Each step is a compile for the ANE.
    TRIES = 3  # A fault can come and go, so a copy is trusted only once it has worked so many times running.
    JUMP = 4  # Our choice. An op is at fault only if the error grows this many times faster there than before it.
    MOST_LISTED = 8

    def __init__(self, meter: Meter, target: Target, symptom: Symptom, source: GraphSource) -> None:
        self.meter = meter
        self.workspace = meter.dispatcher.workspace
        self.target = target
        self.job = target.job
        self.graph = target.graph
        self.symptom = symptom
        self.function = source.function
        self.nodes = dict(zip(source.ops, source.function.nodes, strict=True))
        self.function_name = self.job.package.default and self.graph.function  # Only one of several needs its name.
        self.name = self.job.file_name(self.function_name)
        self.device: Device = "ANE"  # The one under test.
        self.result = Bisection(symptom.kind, symptom.units)
        self.failing: Evidence | None = None  # Of the shortest cut with the symptom.
        self.clean: list[Evidence] = []  # Of each try of the longest clean cut, since any other was tried.

    def run(self) -> None:
        if self._fails_on_cpu_too():
            self.graph.internal.had_no_symptom = True
            return
        self._choose_device()
        self.graph.bisection = self.result
        if self.symptom.failure and self.symptom.failure.worked_at_second_try:
            self.result.doubt = "comes and goes"
        try:
            if self._is_cured_by_fixed_shapes():
                return
            self._halve()
            self._confirm()
        except BaseException:  # Ctrl-C, or a step that timed out. The report has the range that was reached.
            self.result.doubt = self.result.doubt or "unconfirmed"
            self._conclude()
            raise
        self._conclude()

    # The whole model

    @contextmanager
    def _whole(self) -> Iterator[Trial]:
        with self.workspace.as_default(self.job, self.name, self.function_name) as copy:
            yield Trial(self.meter, self.target, Compilation.of(copy, self.function_name))

    def _fails_on_cpu_too(self) -> bool:
        """After a benchmark, the report has that answer already."""
        if self.symptom.kind != "failure" or self.symptom.needs_run:
            return False
        with self._whole() as trial:
            request = Request("cpu_only", to_plan=trial.model)
            reply, _ = Planner(self.meter.dispatcher, "cpu_only").take(self.job, request)
        if reply.failure and reply.fault:
            self.graph.failures.append(reply.failure)
        return bool(Trial.answered(reply).fault)

    def _choose_device(self) -> None:
        """Test one device at a time, since a cut that the GPU runs says nothing of the ANE."""
        if self.symptom.units == "all" and not self.symptom.needs_run:  # A benchmark has tried the others already.
            self.symptom = first_of(self._on_one_device()) or self.symptom
        self.result.compute_units = self.symptom.units
        if self.symptom.units == "cpu_and_gpu":
            self.device = "GPU"
        elif self.symptom.units == "all" and self.symptom.kind != "refusal":
            with self._whole() as trial:
                work = trial.placed_ops(trial.plan("all")).main_work
            self.device = "GPU" if work.on("GPU").work_share(work) > 0.5 else "ANE"

    def _on_one_device(self) -> Iterator[Symptom]:
        for units in without(ONE_DEVICE_FIRST, ["all"]):
            with self._whole() as trial:
                plan = trial.plan(units)
                is_refused = self.symptom.kind == "refusal" and units == "cpu_and_ne"
                if self.symptom.is_shown_by(plan.failure) or (
                    is_refused and trial.placed_ops(plan).is_silently_refused
                ):
                    yield self.symptom._replace(units=units)

    # A copy with fixed shapes

    @property
    def _flexible_inputs(self) -> list[Feature]:
        return [feature for feature in self.target.feed.inputs if feature.is_flexible]

    def _is_cured_by_fixed_shapes(self) -> bool:
        if not self._flexible_inputs or self.symptom.is_nan_on_cpu or self.result.doubt:
            return False
        for number in range(self.TRIES):
            result = self._try_fixed_shapes()
            if result == "symptom" and number:
                self.result.doubt = "comes and goes"
            if result != "clean":
                return False
        self.result.outcome = "flexible shape"
        self.result.fixed_shapes = {feature.name: feature.shape for feature in self._flexible_inputs}
        self.result.detail = ", ".join(name + shape_text(shape) for name, shape in self.result.fixed_shapes.items())
        return True

    def _try_fixed_shapes(self) -> str:
        with self.workspace.variant(self.job, f"{self.name}.fixed", Path.read_bytes) as copy:
            model = Compilation.of(copy, self.function_name and "main")
            model = replace(model, function_to_fix=self.graph.function, fixed_inputs=self._flexible_inputs)
            trial = Trial(self.meter, self.target, model)
            evidence = self._step(trial, None)
            if evidence.step.result == "clean" and (other_cure := self._other_cure(trial, evidence)):
                evidence.step.result = "can't tell"
                evidence.step.detail = other_cure
        return evidence.step.result

    def _other_cure(self, trial: Trial, evidence: Evidence) -> str | None:
        """What else could have cured the copy with fixed shapes."""
        if trial.function.fp32_op_count != self.function.fp32_op_count:  # coremltools turns fp32 ops into fp16.
            return "Some ops changed their precision."
        if any(evidence.devices.get(op.output, self.device) != self.device for op in self.graph.ops.on(self.device)):
            return f"Some ops left the {self.device}."
        if self.symptom.kind == "wrong outputs" and without(trial.function.outputs, evidence.compared):
            return "Not all of its outputs could be compared."
        if self.JUMP * (evidence.step.output_error or 0) > (self.symptom.output_error or math.inf):
            return "Its outputs are nearly as far off."
        return None

    # Cuts

    @cached_property
    def _endings(self) -> dict[int, int]:
        """For the number of each op that a cut can end with, how many ops of the outermost block it keeps."""
        endings = Cutter.endings(self.function)
        numbered = enumerate(map(self.nodes.get, self.graph.ops), 1)
        return {number: endings[node] for number, node in numbered if node in endings}

    def _cut(self, last_op: int) -> AbstractContextManager[Path]:
        kept_count = self._endings[last_op]
        return self.workspace.variant(
            self.job, f"{self.name}.cut", lambda header: Cutter(header, self.graph.function).cut(kept_count)
        )

    def _try_cut(self, last_op: int) -> Evidence:
        """Each try has a new path, so that Core ML's cache can't answer for it."""
        with self._cut(last_op) as copy:
            return self._step(Trial(self.meter, self.target, Compilation.of(copy, self.function_name)), last_op)

    def _step(self, trial: Trial, last_op: int | None) -> Evidence:
        step = BisectStep(last_op)
        self.result.steps.append(step)
        what = f"a cut after op {last_op:,}" if last_op else "a copy with fixed shapes"
        tell(f"Bisecting {self.graph.label}, step {len(self.result.steps)}: {what}")
        evidence = StepJudge(trial, self.symptom, self.device, step).judge()
        self.meter.dispatcher.drop_cache()
        return evidence

    def _halve(self) -> None:
        """Even the cut that keeps every op has to show the symptom before it counts, since it is not the model."""
        most_steps = int(math.log2(len(self.graph.ops))) + self.SPARE_STEPS - self.TRIES
        stretches = [sorted(self._endings)]  # The cuts that are worth a try, split at those that could not tell.
        while any(stretches) and len(self.result.steps) < most_steps:
            longest = max(reversed(stretches), key=len)
            place = stretches.index(longest)
            middle = len(longest) // 2
            shorter = [*stretches[:place], longest[:middle]]
            longer = [longest[middle + 1 :], *stretches[place + 1 :]]
            evidence = self._try_cut(longest[middle])
            if evidence.step.result == "symptom":
                self.failing = evidence
                stretches = shorter
            elif evidence.step.result == "clean":
                self.clean = [evidence]
                stretches = longer
            elif evidence.stayed_on_cpu:  # A shorter cut would stay there too.
                stretches = longer
            else:
                stretches = shorter + longer

    def _confirm(self) -> None:
        """Before the longest clean cut clears any op, it has to work three times running."""
        if self.result.doubt or not self.clean:
            return
        if self._error_builds_up():
            self.result.doubt = "builds up"
            return
        deciding = self.clean[0]
        was_tried_last = deciding.step is self.result.steps[-1]
        for _ in range(self.TRIES - was_tried_last):
            evidence = self._try_cut(deciding.last_op)
            if evidence.step.result == "symptom":
                self.failing = evidence
                self.result.doubt = "comes and goes"
                return
            if evidence.step.result != "clean":
                self.result.doubt = "unconfirmed"
                return
            self.clean.append(evidence)

    def _error_builds_up(self) -> bool:
        """Rounding adds up along a model, so some cut always passes the limit first. A fault makes the error jump."""
        clean = self.clean[0]
        if self.failing is None or self.failing.step.output_error is None:
            return False
        expected = (clean.step.output_error or 0) * self.failing.last_op / clean.last_op
        return self.failing.step.output_error < self.JUMP * expected

    # The answer

    def _conclude(self) -> None:
        result = self.result
        in_question = self._ops_in_question()
        numbers = {op: number for number, op in enumerate(self.graph.ops, 1)}
        result.ops = [op.output or op.type for op in in_question]
        result.op_numbers = [numbers[op] for op in in_question]
        if self.failing:
            result.shortest_failing = self.failing.last_op
        if self.clean and result.doubt != "comes and goes":
            result.longest_clean = self.clean[0].last_op
        if self.failing and self.clean and not result.doubt:
            result.outcome = "found"
            result.detail = spaced(self._describe(in_question), self._infinity_before(in_question))
        else:
            result.detail = self._why_it_cannot_tell()
        if self.failing and self.workspace.extract_folder:
            with self._cut(self.failing.last_op) as copy:
                WeightPacker(copy, self.job.package).pack()
                self.workspace.keep(copy, copy.name, [self.graph])

    def _ops_in_question(self) -> Tally:
        """Those of the shortest failing cut that no step has cleared."""
        ops = self.graph.ops
        if self.failing and self._failing_cut_holds_the_fault(self.failing):
            ops = Tally(ops[: self.failing.last_op])
        if self.result.doubt or not self.clean:
            return ops
        clearing = Clearing(self.graph, self.nodes, self.symptom, self.device)
        return ops.without(set.intersection(*(clearing.of(evidence, self.failing) for evidence in self.clean)))

    def _failing_cut_holds_the_fault(self, failing: Evidence) -> bool:
        """Its outputs may be off by rounding alone, unless the error jumped there, or is much of the whole model's."""
        error = failing.step.output_error
        if error is None:
            return True
        if self.clean:
            return not self._error_builds_up()
        return 2 * error > (self.symptom.output_error or math.inf)

    def _describe(self, ops: Tally) -> str:
        modules = Modules(Dataflow(self.function))
        for op in ops:
            modules.locate(self.graph, op)
        if len(ops) > self.MOST_LISTED:
            return f"{len(ops):,} ops, from {self.graph.place(ops[0])}, to {self.graph.place(ops[-1])}."
        if len(ops) > 1:
            return f"One of these: {'; '.join(map(self.graph.place, ops))}."
        (op,) = ops
        inputs = first_few((spaced(tensor.name, tensor.text) for tensor in self.nodes[op].operands), 6)
        return f"{self.graph.place(op)}. It takes {inputs or 'only constants'}, and gives {op.tensor or 'no tensor'}."

    def _infinity_before(self, ops: Tally) -> str | None:
        """NaN often comes from arithmetic on an infinity, and then the overflow is what has to be fixed."""
        clean = self.clean[0]
        nearby = {tensor.name for op in ops if op in self.nodes for tensor in self.nodes[op].operands}
        nearby.add(self.graph.ops[clean.last_op - 1].output or "")
        if infinite := [name for name in clean.infinite if name in nearby]:
            return f"Before that, {first_few(infinite)} already {agree(len(infinite), 'holds', 'hold')} an infinity."
        return None

    def _why_it_cannot_tell(self) -> str:
        steps = self.result.steps
        if self.result.doubt == "comes and goes":
            return "The fault comes and goes: two tries of one copy disagreed, so a cut that works clears no op."
        if self.result.doubt == "builds up":
            errors = sorted(
                (step.last_op, step.output_error or 0)
                for step in steps
                if step.last_op and step.output_error is not None
            )
            sizes = listing(f"{error:.1%} after op {last_op:,}" for last_op, error in errors)
            return f"The error builds up, with no jump at one op. It is {sizes}."
        doubts = (
            f"One step could not tell: {as_sentence(step.detail)}"
            for step in reversed(steps)
            if step.result == "can't tell"
        )
        if self.result.doubt == "unconfirmed":
            return spaced("The range is unconfirmed, since no cut worked three times running.", first_of(doubts))
        if not self.failing:
            return spaced("No cut shows the symptom.", first_of(doubts))
        return spaced("No shorter cut was seen to work.", first_of(doubts))


# ---- 20. Collecting --------------------------------------------------------------------------------------------------


class MacWork:
    """The work that takes a Mac. It goes one Core ML model at a time, so that only one's copies are on the disk."""

    def __init__(self, options: Options, dispatcher: Dispatcher, keeps_outputs: bool) -> None:
        self.options = options
        self.dispatcher = dispatcher
        self.workspace = dispatcher.workspace
        self.problems = self.workspace.problems
        self.planner = Planner(dispatcher, options.compute_units)
        self.meter = Meter(dispatcher, self.problems, options, keeps_outputs)
        self.writes_swift = bool(self.workspace.extract_folder) and Xcode.is_installed()

    def run(self, report: Report, jobs: list[Job], targets: list[Target]) -> None:
        """Look for Xcode and ask for the password first, so that the user need not wait for either."""
        options = self.options
        tracer = None
        if options.trace:
            with self.problems.attempt("find Xcode"):
                tracer = Tracer(self.meter, report, options.trace)
        with ExitStack() as stack:
            stack.callback(self.dispatcher.stop_planners)
            if options.power and targets:
                stack.enter_context(PowerMeter.authorised())
            targets_of = group_by(targets, lambda target: target.job)
            for job in jobs:
                self._work_on(job, targets_of.get(job, []))
                if not tracer or options.trace_command:  # Otherwise one trace is to cover all the models.
                    self.workspace.release(job)
                    self.dispatcher.drop_cache()
        if tracer:
            with self.problems.attempt("record the trace"):
                if options.trace_command:
                    tracer.trace_command(*options.trace_command)
                elif targets:
                    tracer.trace_predictions(targets)

    def bisect(self, target: Target, source: GraphSource) -> None:
        """It comes after the static check, which explains some refusals."""
        graph = target.graph
        require(
            graph.internal.can_be_cut,
            f"--bisect needs one ML program in an .mlpackage or a .pte, and {graph.model.name} is not that.",
        )
        symptom = Symptom.of(graph)
        graph.internal.had_no_symptom = not symptom and (graph.is_placed or graph.has_failed)
        if symptom:
            self.dispatcher.require_no_timeout(target.job, symptom.units, is_plan=False)
            self.workspace.release(target.job)  # A copy that is still there for a trace has lost its package.
            try:
                Bisector(self.meter, target, symptom, source).run()
            finally:
                self.dispatcher.stop_planners()
                self.workspace.release(target.job)

    def _work_on(self, job: Job, targets: list[Target]) -> None:
        with self.problems.attempt("plan"):
            self.planner.plan(job)
        if self.writes_swift and job.package.spec:
            with self.problems.attempt("write the Swift interface"):
                self._write_swift(job)
        if job.copy and job.package.suffix == ".mlpackage" and job.copy.with_suffix(".mlmodelc").exists():
            shutil.rmtree(job.copy)  # From here on, the compiled model is all that is needed.
        if (self.options.benchmark or self.options.power) and not self.dispatcher.unreachable:
            for target in targets:
                with self.problems.attempt("measure"):
                    self.meter.measure(target)

    def _write_swift(self, job: Job) -> None:
        """It is an extra of --extract, so a failure costs only the file."""
        source = str(self.workspace.copy_for_core_ml(job))
        folder = self.workspace.new_folder()
        command = ("xcrun", "coremlcompiler", "generate", source, str(folder), "--language", "Swift")
        Mac.run(*command, timeout=self.options.timeout)
        if swift := first_of(folder.glob("*.swift")):
            self.workspace.keep(swift, f"{job.name}.swift", job.functions)


class Collector:
    """Fills a report: read, extract, plan, measure, and check the file. An interruption keeps what had finished."""

    def __init__(self, options: Options, cleanup: ExitStack, successors: Sequence[Target] | None = None) -> None:
        """For a baseline, `successors` has the targets of the newer models."""
        self.options = options
        self.successors = successors
        self.keeps_outputs = options.benchmark and (successors is not None or bool(options.baseline))
        self.report = Report()
        self.problems = Problems(self.report, options.names)
        self.workspace = Workspace(cleanup, self.problems, options.bisect)
        self.sizer = Sizer(self.workspace, options.timeout)
        self.jobs: list[Job] = []
        self.targets: list[Target] = []
        self.mac_work: MacWork | None = None

    def collect(self) -> None:
        self.report.machine = Mac.machine()
        loader = Loader(self.report.machine, self.workspace)
        try:
            self._read(loader)
            self._ask_core_ml(self.report.machine)
        finally:
            for graph in self.report.graphs:
                if graph in loader.sources:
                    self._check(graph, loader.sources[graph])
                if not graph.internal.is_traced:
                    with self.problems.attempt("finish the static check"):
                        MainPath.guess(graph)
        if self.options.bisect and self.mac_work:
            for target in self.targets:
                with self.problems.attempt("bisect"):
                    self.mac_work.bisect(target, loader.sources[target.graph])
        self.jobs = []  # They hold each file's own graphs, which take more memory than the report.
        if not self.keeps_outputs:
            self.targets.clear()

    def _read(self, loader: Loader) -> None:
        try:
            loader.load(self.options.models)
        finally:
            loader.merge_into(self.report)
        self.jobs = loader.jobs
        for model in loader.fresh_models:
            if not model.graphs:
                self.problems.add(f"{model.name} {model.why_empty}", is_in_report=True)
        if self.options.function and loader.files:
            self._select(self.options.function)
        # This is done now, since what we unzipped is gone once Core ML has its copy.
        for graph, (function, _, package) in loader.sources.items():
            if function.fp32_op_count and graph.computes_in_fp16:
                with self.problems.attempt("read the fp32 constants"):
                    function.overflowing = find_overflowing_constants(function, package.weight_files(function.stage))

    def _ask_core_ml(self, machine: Machine) -> None:
        """A wrong option raises before any long work."""
        options = self.options
        if options.measurements and self.jobs:
            self.targets = InputChoice(options, self.successors).targets(self.jobs)
        if options.extract and self.report.models:
            with self.problems.attempt(f"extract to {options.extract}"):
                self.workspace.extract(self.jobs, options.extract)
        for jobs in group_by(self.jobs, lambda job: job.model).values():
            with self.problems.attempt("infer the tensor sizes"):
                self.sizer.infer(jobs)
        if options.measurements:  # Nothing else of ours runs during a measurement.
            self.sizer.stop()
        if options.plan_files and self.report.models:
            with self.problems.attempt("use --plan"):
                self._join_plans(machine)
        elif machine.macos and not options.static:
            self.mac_work = MacWork(options, Dispatcher(machine, self.workspace, options.timeout), self.keeps_outputs)
            self.mac_work.run(self.report, self.jobs, self.targets)
        if self.successors is None:
            self._note_idle_flags(machine)

    def _check(self, graph: Graph, source: GraphSource) -> None:
        if graph.unreadable and not graph.is_planned:
            self.problems.add(f"{graph.label}: {graph.defect}", is_in_report=True)
        if graph.kind != ML_PROGRAM:
            return
        with self.problems.attempt("finish the static check"):
            graph.check_failed = True  # Until it has finished.
            StaticCheck(graph, source.function, source.ops).run()
            graph.check_failed = False
            if not graph.is_planned:
                Forecast.make(graph, source.function)

    def _join_plans(self, machine: Machine) -> None:
        joiner = PlanJoiner(self.jobs, self.problems)
        for path in self.options.plan_files:
            loader = Loader(machine, self.workspace)
            loader.load([path])
            plans = {}
            for graph in (graph for file in loader.files for graph in file.report.graphs if graph.is_planned):
                function = loader.sources[graph].function if graph in loader.sources else None
                plans[graph] = loader.traits.get(graph) or Traits.of(graph, function)
            if loader.files:
                with self.problems.attempt("use --plan"):
                    joiner.offer(self.options.names[path], plans)
        joiner.join()

    def _select(self, name: str) -> None:
        offered = sorted(set(names_of(self.report.methods)))
        require(name in offered, f"No function or method is named {name}. There are: {', '.join(offered)}.")
        for model in self.report.models:
            model.methods = model.methods_chosen_by(name)
        self.report.function = name
        kept = set(self.report.graphs)
        for job in self.jobs:
            job.functions = {graph: function for graph, function in job.functions.items() if graph in kept}
        self.jobs = [job for job in self.jobs if job.functions]

    def _note_idle_flags(self, machine: Machine) -> None:
        """Say so where a flag could have no effect."""
        options = self.options
        flags = options.measurements
        if flags and not machine.macos:
            verb = agree(len(flags), "needs", "need")
            self.problems.add(f"{' and '.join(flags)} {verb} macOS, and this is not a Mac.")
        if self.jobs:
            return
        planned_with = {graph.compute_units for graph in self.report.graphs if graph.source == "plan"}
        if "compute_units" in options.given and planned_with and options.compute_units not in planned_with:
            self.problems.add("--compute_units can't change a plan that was taken earlier. Give the model itself.")
        if options.trace_command:
            flags.remove("--trace")
        if flags and machine.macos and self.report.graphs:
            self.problems.add(
                f"There is nothing to run for {' and '.join(flags)}. Give the model itself, not its report."
            )


# ---- 21. Findings ----------------------------------------------------------------------------------------------------

# Diagnosis gathers the findings of one function, and Triage decides how much each matters.

# -- What the answer does not cover


class Unchecked(NamedTuple):
    """Something that the answer does not cover."""

    name: str
    label: str  # Of the first graph that it concerns, or of the file.
    detail: str
    at_stake: Sequence[Op] = ()  # The ops that it could keep off the ANE, though we count them as on it.
    hides: Sequence[Advice] = ()  # The findings that it could hide.
    leaves_no_result: bool = False

    @property
    def text(self) -> str:
        return f"Not checked: {self.name}. {self.detail}"

    @staticmethod
    def names(gaps: Iterable[Unchecked]) -> str:
        """The short form, for where the details stand elsewhere."""
        names = unique(names_of(gaps))
        return f"Not checked: {first_few(names, 8, '; ')}." if names else ""

    @staticmethod
    def merged(gaps: Iterable[Unchecked], model: ModelResult) -> Iterator[Unchecked]:
        """Each kind once, with the graphs of the model that it concerns."""
        for first, *others in group_by(gaps, lambda gap: gap.name).values():
            if len(model.graphs) > 1:
                labels = unique(gap.label.removeprefix(f"{model.name}: ") for gap in [first, *others])
                first = first._replace(detail=f"{first.detail} (In {first_labels(labels)}.)")
            yield first


@dataclass
class Coverage:
    """Works out what is unknown about a function. The verdict, the baseline and the gates all read it from here."""

    WHY_UNSIZED: ClassVar = {
        "compiled": "A compiled model does not give the sizes that follow from a flexible input. Run this on the"
        " .mlpackage to have them checked.",
        "failed": "coremltools could not work them out from the flexible input. Try an export with fixed shapes.",
        "done": "They depend on values that the model computes as it runs, or on a loop.",
        None: "The version that saved this report did not infer them. Give the model itself to have them checked.",
    }

    method: MethodResult
    has_recording: bool  # Some part of its model has a recorded plan.

    def gaps(self) -> Iterator[Unchecked]:
        method = self.method
        if steps := [step.name for step in method.outside if step.is_heavy]:
            detail = f"The shares here leave out {counted_listing(steps)}, which may be most of the work."
            yield Unchecked("ops outside Core ML", method.label, detail, method.ops, ALL_RULES)
        for graph in method.graphs:
            if graph.kind in KINDS_WITH_OPS:
                yield from self._of_graph(graph)
        yield from self._outputs()

    def _of_graph(self, graph: Graph) -> Iterator[Unchecked]:
        if obstacle := self._obstacle(graph):
            yield Unchecked(obstacle[0], graph.label, obstacle[1], graph.ops, leaves_no_result=True)
        elif graph.is_placed:
            yield from self._unplaced(graph)
        if graph.kind != ML_PROGRAM or graph.check_failed:
            return
        yield from self._sizes(graph)
        if graph.uncounted_loops and not graph.is_placed:
            detail = "We count its body once, so the loop may hold far more of the work than we say."
            yield Unchecked("how often a loop runs", graph.label, detail, graph.ops)
        if graph.strided_large_kernels and not graph.is_placed:
            yield self._strided_kernels(graph)
        if graph.risks is None or graph.unreadable:
            detail = "Finding patterns that give wrong outputs takes the model itself."
            yield Unchecked("precision risks", graph.label, detail, hides=RISKS)

    @staticmethod
    def _strided_kernels(graph: Graph) -> Unchecked:
        convs = graph.marked("strided kernel")
        sizes = first_of(graph.figures_of(conv)["strided kernel"] for conv in convs) or "a large kernel and a stride"
        others = graph.strided_large_kernels - 1
        subject = f"A conv (and {others:,} more)" if others else "A conv"
        detail = (
            f"{subject} has {sizes}. The ANE's limit for such kernels is not known, so only a plan from a Mac can tell"
            " where it runs."
        )
        at_stake = convs or graph.ops  # A saved report may lack the marks.
        return Unchecked("large kernels with a stride", graph.label, detail, at_stake, [LARGE_KERNEL])

    def _obstacle(self, graph: Graph) -> tuple[str, str] | None:
        """What leaves us with no result for a graph: its name and its detail."""
        if graph.is_planned and not graph.is_placed:
            detail = "Core ML's plan is empty. That is often not the model's fault: it has happened with under 12 GB"
            free = graph.model.machine.free_bytes
            ending = f", and this Mac has {size_text(free)}" if free else ""
            return "where the ops run", f"{detail} of free disk space{ending}."
        unfinished = "our rules", "The static check did not finish, so it may have missed causes and risks."
        if graph.check_failed:
            return unfinished
        if graph.is_planned:
            return None
        if self.has_recording:
            return "parts without a plan", "The recorded plan does not cover them. Give a --plan for each."
        if graph.unreadable:
            return "the ops", f"They could not be read: {graph.defect}"
        if graph.kind == NEURAL_NETWORK:
            detail = "The model is a neural network, Core ML's older format, and our rules are for ML programs."
            if graph.is_from_create_ml:
                return "the layers", f"{detail} On a Mac, Core ML's plan shows where they run."
            return "the layers", f"{detail} {Remedy.of(OLD_FORMAT, graph).text()}"
        return unfinished if graph.ops.judged != graph.ops else None

    @staticmethod
    def _unplaced(graph: Graph) -> Iterator[Unchecked]:
        """A gate counts these ops as off the ANE, so they put it in doubt only if it can't weigh them."""
        # An identity does no work, and a write to a state has no output by which a plan could name it.
        unplaced = graph.ops.where(lambda op: not op.device and op.output and op.type != "identity")
        types = unique(op.type for op in unplaced.heavy + unplaced)
        if unplaced:
            detail = f"Core ML's plan gives {plural(len(unplaced), 'op')} no device: {first_few(types)}."
            cannot_weigh = unplaced.heavy and (graph.unsized_count or not unplaced.heavy.flops)
            hides = () if types == ["cast"] else ALL_RULES  # Core ML often gives a cast none.
            yield Unchecked("ops with no device", graph.label, detail, graph.ops if cannot_weigh else (), hides)

    def _sizes(self, graph: Graph) -> Iterator[Unchecked]:
        at_stake = graph.ops
        hides = [M4.advice, *SIZE_RULES]
        if graph.is_placed:  # Core ML itself knows the sizes.
            at_stake = Tally()
            hides = [M4.advice]
        if fault := graph.internal.inference_fault:  # A model must not pass a gate because the machine was slow.
            detail = f"The process that infers them {fault}."
            yield Unchecked("tensor sizes", graph.label, detail, at_stake, hides, not graph.is_placed)
        elif graph.unsized_count:
            unsized = graph.marked("unsized")
            if at_stake.heavy and unsized and not unsized.heavy:  # We do know the size of nearly all the work.
                at_stake = unsized
            why = self.WHY_UNSIZED[graph.size_inference if graph.flexible_inputs else "done"]
            detail = f"{plural(graph.unsized_count, 'op')} may be too large. {why}"
            yield Unchecked("tensor sizes", graph.label, detail, at_stake, hides)
        elif any(feature.is_unbounded for feature in graph.inputs):
            detail = f"A range has no upper bound, so we judged it at its default shape, {graph.default_shapes}."
            yield Unchecked("the largest shape", graph.label, detail)
        elif graph.size_inference == "done" and graph.largest_refusals is None:
            detail = "We checked the default shape, but a larger one may pass a size limit. Give it as a fixed shape."
            yield Unchecked("the largest shape", graph.label, detail, at_stake, hides)

    def _outputs(self) -> Iterator[Unchecked]:
        timed = [measurement for measurement in self.method.measurements if measurement.has_our_times]
        if not timed:
            return
        label = timed[0].label
        if skipped := flatten(measurement.uncompared_outputs for measurement in timed):
            detail = (
                f"We could not compare {first_few(unique(skipped))}. Integers and random values count only where they"
                " agree, since a near tie can flip them, and infinities are left out."
            )
            yield Unchecked("some outputs", label, detail, hides=[WRONG_OUTPUTS])
        elif any(timing.ms and not timing.outputs for measurement in timed for timing in measurement.timings):
            yield Unchecked(
                "the outputs", label, "They could not be compared between the compute units.", hides=[WRONG_OUTPUTS]
            )
        if made_up := unique(flatten(measurement.made_up_inputs for measurement in timed)):
            detail = f"We made up the inputs ({first_few(made_up)}). Give real ones with `--inputs`."
            yield Unchecked("the outputs on real data", label, detail)


# -- How much of the work is on the ANE


class AneShare:
    """How much of one function is on the ANE: what a plan puts there, or what our static check lets run there."""

    def __init__(self, method: MethodResult, taken_off: Iterable[Op] = ()) -> None:
        """`taken_off` has further ops to count as off the ANE, as for the worst that something unchecked could do."""
        self.method = method
        able = self.able_in(graph for graph in method.graphs if not graph.app_excludes_ane)
        self.on_ane = set(able).difference(taken_off)

    @staticmethod
    def able(graph: Graph) -> Tally:
        """The ops that are on the ANE, or that can be there at every declared shape, if the app allows it."""
        if graph.is_planned or StaticCheck.is_too_heavy(graph):
            return graph.ops.on("ANE")
        at_largest = flatten(map(graph.refused_at_largest, graph.largest_refusals or ()))
        return graph.ops.supported.without(graph.marked("in a refused loop") + at_largest)

    @classmethod
    def able_in(cls, graphs: Iterable[Graph]) -> Tally:
        return Tally(flatten(map(cls.able, graphs)))

    @staticmethod
    def lost_on(chip: str, graphs: Sequence[Graph]) -> Tally:
        """The ops that an older chip can't run on its ANE, though an M4 may."""
        every = Tally.of(graphs)
        if any(graph.weight_bytes > MAX_BYTES_BEFORE_M4 for graph in graphs):
            return every
        newer = [newer.name for newer in CHIPS if chip in newer.older]
        return every.where(lambda op: op.needs_chip in newer)

    def on_chip(self, chip: str) -> AneShare:
        return AneShare(self.method, self.lost_on(chip, self.method.graphs))

    def of_ops(self) -> float | None:
        total = len(self.method.ops) + len(self.method.outside)
        return len(self.on_ane) / total if total else None

    def of_work(self, left_out: Iterable[Op] | None = None) -> float | None:
        """Without the normal ops, by default. Core ML's costs are per graph, so graphs are weighed by their FLOPs.

        It is None where there is no work, or where its size is unknown.
        """
        if self.method.has_unknown_work:
            return None
        left_out = set(self.method.ops.normal if left_out is None else left_out)
        on_ane = total = 0.0
        for graph in self.method.graphs:
            work = graph.ops.without(left_out)
            share = work.where(self.on_ane.__contains__).work_share(work)
            if work.cost:  # An op with no device has no cost, but is work too.
                share *= work.placed.flops_share(work) or 1
            if work.cost or work.flops:
                on_ane += share * (work.flops or 1)
                total += work.flops or 1
        return on_ane / total if total else None

    def of_heavy_ops(self) -> float:
        """By their count. It stands in for the work where that is unknown, and is never shown."""
        main_work = self.method.ops.without_normal.main_work
        return len(self.on_ane.intersection(main_work)) / max(len(main_work), 1)


class WorkMeasure:
    """The measure in which a report gives shares of the work of some graphs, if there is one."""

    def __init__(self, graphs: Sequence[Graph], every: Tally) -> None:
        self.unit: Literal["estimated cost", "FLOPs"] | None = None
        if every.cost and (len(graphs) == 1 or not every.flops):  # The costs of several graphs don't add up.
            self.unit = "estimated cost"
        elif every.flops and not any(graph.has_unknown_flops for graph in graphs):
            self.unit = "FLOPs"
        self.total = self._amount(every)

    def _amount(self, ops: Tally) -> float:
        if self.unit == "estimated cost":
            return ops.cost
        if self.unit == "FLOPs":
            return ops.flops
        return len(ops.heavy)

    def share(self, ops: Tally) -> float:
        """Without a unit, it is the share of the heavy ops, which serves only to put things in order."""
        return self._amount(ops) / (self.total or 1)


# -- A finding


class Importance(IntEnum):
    """How much a finding matters, and so how much of it a report shows. Triage decides it."""

    MINOR = auto()
    POSSIBLE = auto()
    NEEDS_ATTENTION = auto()

    def pick(self, findings: list[Finding]) -> list[Finding]:
        return [finding for finding in findings if finding.importance is self]


MINOR, POSSIBLE, NEEDS_ATTENTION = Importance


class Remedy(NamedTuple):
    """A piece of advice applied to one model: of the fixes that it offers, the first that suits this model."""

    advice: Advice
    fix: Fix | None
    is_pte: bool = False
    is_from_tensorflow: bool = False

    @classmethod
    def of(cls, advice: Advice, graph: Graph, op: Op | None = None) -> Remedy:
        op = op or Op("")
        fix = first_of(fix for fix in advice.fixes if fix.suits(graph, op))
        return cls(advice, fix, graph.method.is_pte, graph.is_from_tensorflow)

    def text(self, figures: Sequence[Figures] = ()) -> str:
        """The fix in whole sentences, worked out for the figures of some ops."""
        fix = self.fix
        if fix is None:
            return ""
        text = fix.pte_text if self.is_pte and fix.pte_text else fix.text
        worked = []
        for values in map(figure_texts, figures):
            with suppress(KeyError):  # This op lacks a figure, so the general words have to do.
                worked.append(string.Template(fix.worked).substitute(values))
        if figures:
            text = string.Template(text).safe_substitute(figure_texts(figures[0]))
        sentences = [text, *unique(worked), fix.outputs]
        if fix.code:
            sample = "Sample code, in PyTorch" if self.is_from_tensorflow else "Sample code"
            sentences.append(f'{sample}: "{fix.code}" in this tool\'s docs/causes.md.')
        if fix.offers_gpu:
            sentences.append(OR_THE_GPU)
        return spaced(*sentences)


class Precedence(NamedTuple):
    """The order of findings that are equally important. It is sorted upwards, so the earlier field decides first."""

    is_unsearched: bool
    leaves_the_plan_standing: bool  # A failure or a setting comes before any op.
    is_warning: bool
    is_consequence: bool
    minus_loss_ms: float  # The costliest comes first, by Core ML's estimates or else by its share of the work.
    minus_work: float


CauseKind = Literal["excluded", "refused", "not chosen", "normal"]
CauseSource = Literal["coreml", "likely", "static", "setting", "experiment"]


@dataclass(eq=False)
class Finding:
    """One thing that a report tells of a graph. Unless it is a Cause, it is a precision risk, a suspect or a note."""

    graph: Graph
    remedy: Remedy
    ops: Tally  # Those that it concerns, if its importance goes by them.
    detail: str = ""  # What was seen, and where. A cause shows that by its ops instead.
    subject: str = ""  # What stands for {} in the words of its advice.
    loss_ms: float | None = None  # By Core ML's estimates: its ops' own time, plus what a better route would save.
    is_searched: bool = False  # It has the result of --bisect.
    others: Sequence[Finding] = ()  # The same finding in further graphs, once they have been merged.
    # Triage sets these, for the whole function or method.
    importance: Importance = MINOR
    work: float = 0.0  # The share that its ops hold, with the bodies of its loops. Shown only if that is known.
    interruptions: int = 0  # How often it interrupts the ANE on the main path.

    @classmethod
    def note(cls, graph: Graph, advice: Advice, detail: str, subject: str = "", ops: Sequence[Op] = ()) -> Finding:
        """Its fix is for the first of the ops. Without a subject, its detail serves as one."""
        return cls(graph, Remedy.of(advice, graph, *ops[:1]), Tally(ops), detail, subject or detail.removesuffix("."))

    @staticmethod
    def merged(findings: Iterable[Finding]) -> list[Finding]:
        """Each finding once, told by the graph where it matters most, and those that matter most first."""
        groups = group_by(sorted(findings, key=Finding.rank), lambda finding: finding.key)
        return sorted((replace(first, others=others) for first, *others in groups.values()), key=Finding.rank)

    def rank(self) -> tuple[int, int, Precedence]:
        return -self.importance, self._place_among_possible(), self.precedence()

    def _place_among_possible(self) -> int:
        """Of possible findings, what can cost the most comes first. The verdict names that one."""
        if self.importance is not POSSIBLE:
            return 0
        tests = (
            self.advice is LARGE_MODEL or (self.advice in CHIPS_BY_ADVICE and self.work >= MUCH_WORK),
            self.advice in (RANGE_SHAPE, ENUMERATED_SHAPES, FLEXIBLE_SHAPE),
            self.advice in RISKS,
            self.advice in ALL_SUSPECTS,
            bool(self.ops),  # Light ops that interrupt the ANE.
            True,
        )
        return tests.index(True)

    def precedence(self) -> Precedence:
        work = self.work
        if self.interruptions:  # However light its ops are.
            work = max(work, LEAST_SHARE)
        if self.advice is RANGE_SHAPE:  # Every op on a flexible axis is at stake, not just those that compute it.
            work += self.graph.ops.flexible.work_share(self.graph.ops)
        return Precedence(
            is_unsearched=not self.is_searched,
            leaves_the_plan_standing=not self.overrides_plan,
            is_warning=not isinstance(self, Cause),
            is_consequence=self.advice in (NEIGHBOUR, EDGE),
            minus_loss_ms=-sum(part.loss_ms or 0 for part in self.parts),
            minus_work=-work,
        )

    @property
    def key(self) -> object:
        """Findings with the same key are reported as one."""
        searched_graph = self.graph if self.is_searched else None  # Each search has a result of its own.
        return self.name, self.remedy.fix, searched_graph

    @property
    def is_refusal(self) -> bool:
        """It is a cause whose ops the ANE can't run."""
        return False

    @property
    def advice(self) -> Advice:
        return self.remedy.advice

    @property
    def name(self) -> str:
        return self.advice.name

    @property
    def title(self) -> str:
        return self.advice.title.replace("{}", self.subject)

    @property
    def brief(self) -> str:
        """The one sentence in which it is told while it is only possible, if its advice has one."""
        return self.advice.brief.replace("{}", self.subject)

    @property
    def parts(self) -> list[Finding]:
        return [self, *self.others]

    @property
    def graphs(self) -> list[Graph]:
        return unique(part.graph for part in self.parts)

    @property
    def overrides_plan(self) -> bool:
        """After a failure, or under a setting that rules the ANE out, it matters less where each op could run."""
        return self.is_searched or self.advice in FAILURES

    @cached_property
    def own_ops(self) -> Tally:
        """Those that break its rule, without those that only go with them, as the ops that use an argmax do."""
        own = self.ops.loops if self.advice is LOOP else self.ops.where(lambda op: op.rule == self.name)
        return own or self.ops

    @property
    def held_ops(self) -> Tally:
        """Its ops, with the body of any loop among them."""
        if self.ops.loops:
            return Tally(unique(self.ops + self.graph.marked("in a refused loop")))
        return self.ops

    @property
    def fix(self) -> str:
        return self.remedy.text([self.graph.figures_of(op) for op in self.ops[:1]])


# -- Causes


@dataclass(eq=False)
class Cause(Finding):
    """Why some ops are off the ANE."""

    kind: CauseKind = "refused"
    source: CauseSource = "static"
    origin: Origin | None = None
    route_ms: tuple[float, float] | None = None  # As Core ML chose it, and if these ops could run on the ANE.
    route_share: float = 0.0  # Its loss, as a share of that route.
    forecast_moved: int | None = None  # How many ops would join the ANE once it is fixed, by our forecast.

    @cached_property
    def costliest(self) -> list[Op]:
        if self.kind == "excluded":
            return []
        return sorted(self.own_ops, key=lambda op: (-(op.cost or 0), -op.flops))[:5]

    @property
    def op_count(self) -> int:
        return sum(len(part.ops) for part in self.parts)

    @property
    def messages(self) -> list[str]:
        """What Core ML said of its ops, the commonest message first."""
        if self.advice is COMPILE_FAILED and self.graph.printed_failure:
            return [self.graph.printed_failure]
        messages = Counter(op.core_ml_message for op in self.ops if self.is_refusal)
        return [message for message, _ in messages.most_common() if message]

    @property
    def depends_on(self) -> list[str]:
        ops = self.ops.where(lambda op: op.origin == self.origin and self.is_refusal)
        return sorted({name for op in ops for name in op.depends_on or ()})

    @property
    def fix(self) -> str:
        return self.remedy.text(self._quoted_figures()).replace("{}", self.subject)

    def _quoted_figures(self) -> list[Figures]:
        """Its fix is worked out for its costliest ops, unless it has to hold for them all."""
        of_every_op = (part.graph.figures_of(op) for part in self.parts for op in part.ops)
        if self.advice is LONG_AXIS:
            return [max(of_every_op, key=self._length, default={})]
        if self.advice is FP32:
            names = unique(str(figures["overflowing"]) for figures in of_every_op if "overflowing" in figures)
            return [{"overflowing": first_few(names)}]
        return [self.graph.figures_of(op) for op in self.costliest]

    @staticmethod
    def _length(figures: Figures) -> int:
        length = figures.get("length")
        return length if isinstance(length, int) else 0

    @property
    def risks(self) -> list[Finding]:
        """The precision risks that its fix would bring: some graphs escape them only because their ops are fp32."""
        graphs = self.graphs if self.advice is FP32 else []
        return Finding.merged(flatten(NoteFinder(graph).risks("fp32") for graph in graphs))

    @property
    def overrides_plan(self) -> bool:
        if self.is_searched:
            return True
        is_setting = self.kind == "excluded" and self.advice is not HEAVY_WEIGHTS
        return is_setting or (self.advice in FAILURES and not self.is_guess)

    @property
    def key(self) -> object:
        return self.kind, super().key

    @property
    def is_refusal(self) -> bool:
        return self.kind == "refused"

    @property
    def is_guess(self) -> bool:
        """We inferred it, since Core ML's plan gave no reason."""
        return self.source == "likely" and self.advice not in (UNEXPLAINED, OLD_FORMAT, NEEDS_MODEL)


class Pricer:
    """Prices moving some ops of a plan to the ANE, by Core ML's own estimates."""

    MOST_BACKENDS = 16  # Core ML has six, and the time to find a route grows with their square.

    def __init__(self, graph: Graph, own_ms: dict[Op, float]) -> None:
        self.switch_ms = graph.switch_ms
        self.own_ms = own_ms
        self.chosen = Route(({op.backend or "": ms} for op, ms in own_ms.items()), self.switch_ms).price
        # Our cheapest route can beat Core ML's choice a little with no fix at all, so a fix has to beat both.
        self.to_beat = min(self.chosen, Route((op.estimates_ms for op in own_ms), self.switch_ms).price) * (1 - 1e-9)

    @classmethod
    def of(cls, graph: Graph) -> Pricer | None:
        """Return None unless Core ML's estimates cover nearly all of the graph."""
        own_ms = {op: op.estimates_ms[op.backend] for op in graph.ops if op.backend in op.estimates_ms}
        if any(len(op.estimates_ms) > cls.MOST_BACKENDS for op in own_ms):
            return None
        if own_ms and len(own_ms) >= 0.9 * len(graph.ops.placed):
            return cls(graph, own_ms)
        return None

    def price(self, moved: Tally) -> tuple[float, float] | None:
        """The route as chosen, and if these ops could run on the ANE at their present cost; None without a gain."""
        choices = {op: op.estimates_ms for op in self.own_ms}
        for op in choices.keys() & moved:
            choices[op] = op.estimates_ms | {"ane": self.own_ms[op]}
        fixed = Route(choices.values(), self.switch_ms).price
        if fixed < self.to_beat and three_digits(fixed) != three_digits(self.chosen):
            return self.chosen, fixed
        return None


class Explainer:
    """Picks the advice for each op of a graph that is off the ANE, and for a setting that keeps them all off."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.ops = graph.ops
        self.is_too_heavy = StaticCheck.is_too_heavy(graph)
        self.flexible_shape = Remedy.of(RANGE_SHAPE if graph.has_range else FLEXIBLE_SHAPE, graph)
        self.unexplained = Remedy.of(self._likeliest_refusal(), graph)
        refused = self.ops.refused
        # The integers that a refused op makes go away with it, so the ops that use them are of its cause.
        makers = (op for op in reversed(refused) if op.type in OP_RULES and op.origin == op.type)
        self.makers: dict[str | None, Op] = {op.type: op for op in makers}
        self.longest_loop = max(refused.loops, key=lambda loop: loop.extent or math.inf, default=None)
        writes = (op for op in graph.marked("cache write") if op.type in WRITE_OPS)
        self.cache_rule = first_of(op.rule for op in writes if op.rule in CACHE_WRITE_RULES)

    def of_refused(self, op: Op) -> tuple[Remedy, Origin | None]:
        """Ops with the same remedy and origin are one cause."""
        return self._of_pattern(op) or self._of_rule(op)

    def _of_pattern(self, op: Op) -> tuple[Remedy, Origin | None] | None:
        """For an op that is part of a refused loop, or of a cache write."""
        if self.longest_loop and ("while_loop" in (op.origin, op.type) or op.type in LIST_OPS):
            return Remedy.of(LOOP, self.graph, self.longest_loop), Origin("while_loop")
        is_cache_write = "cache write" in self.graph.figures_of(op) and op.rule in CACHE_WRITE_RULES
        if is_cache_write and self.cache_rule and op.origin != FROM_SHAPE:
            return Remedy.of(self.named(CACHE_WRITE, self.cache_rule, CACHE_WRITE.title), self.graph), FROM_INPUT
        return None

    def _of_rule(self, op: Op) -> tuple[Remedy, Origin | None]:
        if op.rule in (INT32.name, GATHER_INDICES.name):
            op = self.makers.get(op.origin, op)
        rule = RULES_BY_NAME.get(op.rule or "")
        if op.origin == FROM_SHAPE or rule is FLEXIBLE_SHAPE:
            return self.flexible_shape, FROM_SHAPE
        if rule is FP32:
            return Remedy.of(FP32, self.graph, op), None
        if rule is UNSUPPORTED_OP:
            rule = self.named(rule, f"{op.type} op", f"The ANE can't run {op.type}")
        if rule and self._is_best_left:
            return Remedy(rule, LEAVE_ON_CPU), op.origin
        if rule:
            return Remedy.of(rule, self.graph, op), op.origin
        if op.reason:  # A message that no rule knows is a cause of its own, whatever the sizes in it.
            name = re.sub(r"\b\d+\b", "N", op.reason).rstrip(".")
            return Remedy.of(self.named(UNEXPLAINED, name, f'Core ML says "{name}"'), self.graph), None
        return self.unexplained, FROM_SHAPE if self.unexplained.advice is RANGE_SHAPE else None

    @staticmethod
    @cache  # So that ops with one message share one piece of advice.
    def named(advice: Advice, name: str, title: str) -> Advice:
        return Advice(name, title, advice.why, *advice.fixes)

    def _likeliest_refusal(self) -> Advice:
        """For a refusal that has neither a message nor a rule."""
        graph = self.graph
        if self.is_too_heavy:
            return HEAVY_WEIGHTS
        if graph.printed_failure and not self.ops.on("ANE"):
            return COMPILE_FAILED
        if graph.has_range:
            return RANGE_SHAPE
        if graph.kind == NEURAL_NETWORK:
            return OLD_FORMAT
        if graph.model.format == XcodeReader.FORMAT:
            return NEEDS_MODEL
        # A failed compile shows as a plan in which no op supports the ANE, for no reason of the ops' own.
        all_refused = not self.ops.supported and len(self.ops.unexplained) > 1
        return COMPILE_FAILED if all_refused else UNEXPLAINED

    def of_not_chosen(self, ops: Tally, follows_refusals: bool) -> Advice:
        """Core ML gives no reason for an op that the ANE supports, so this is an inference."""
        if self.is_too_heavy:
            return HEAVY_WEIGHTS
        if self.graph.has_range:
            return RANGE_SHAPE
        if follows_refusals:
            return NEIGHBOUR
        if ops.on("GPU"):
            return PREFERS_GPU
        return TOO_SMALL if self.is_too_small(ops) else PREFERS_CPU

    def is_too_small(self, ops: Tally) -> bool:
        """Whether these ops are too little work to be worth a switch to the ANE, even if it could run them all."""
        is_whole = not self.graph.is_planned or all(op.device or op.type == "identity" for op in self.ops)
        return is_whole and not self.graph.unsized_count and 0 < ops.flops < SMALL_FLOPS

    @cached_property
    def _is_best_left(self) -> bool:
        """Unrolling only adds ops to a model that is too small for the ANE. Any other refusal keeps its fix."""
        refused = self.ops.without_normal.refused
        if not all(op.type in RECURRENT_OPS and "main path" not in self.graph.figures_of(op) for op in refused):
            return False
        return self.is_too_small(self.ops) and not self.ops.on("ANE")

    def exclusions(self) -> Iterator[Advice]:
        """The settings that rule the ANE out, whatever the ops are: the .pte's own first, then the plan's."""
        graph = self.graph
        placed = self.ops.placed
        if graph.app_compute_units in APP_EXCLUSIONS:
            yield APP_EXCLUSIONS[graph.app_compute_units]
        if graph.source == "plan" and graph.compute_units in PLAN_EXCLUSIONS:
            yield PLAN_EXCLUSIONS[graph.compute_units]
        elif placed and graph.model.machine.lacks_ane:
            yield NO_ANE
        elif placed and not placed.judged and not placed.on("ANE"):
            yield RECORDED_WITHOUT_ANE


class CauseFinder:
    """Finds why the ops of one graph are off the ANE, and what each cause costs."""

    MOST_PRICED = 12  # Each price walks the whole graph.

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.explainer = Explainer(graph)
        self.forecast = Forecast.of(graph)
        self.pricer = Pricer.of(graph)
        self.guess: CauseSource = "likely" if graph.is_placed else "static"

    def find(self) -> Iterator[Cause]:
        ops = self.graph.ops
        if self.explainer.is_too_heavy and not self.graph.is_placed:
            detail = f"They take {size_text(self.graph.weight_bytes)}."
            yield replace(self._cause("excluded", HEAVY_WEIGHTS, ops, "static"), detail=detail)
        for advice in self.explainer.exclusions():
            yield self._cause("excluded", advice, ops, "setting")
        off = ops.judged.off_ane
        refused = off.without_normal.refused
        yield from self._refusals(refused)
        yield from map(self._at_largest_shape, self.graph.largest_refusals or ())
        if not_chosen := off.without_normal.supported:
            follows_refusals = refused and (not self.pricer or self.pricer.price(refused))
            advice = self.explainer.of_not_chosen(not_chosen, bool(follows_refusals))
            yield self._cause("not chosen", advice, not_chosen, "likely")
        if off.normal:
            yield self._cause("normal", EDGE, off.normal, self.guess)

    def hidden(self) -> Iterator[Finding]:
        """The refusals that the user would otherwise learn of only after the first fix."""
        once_fixed = {}
        for op in self.graph.ops.without_normal:
            for rule in filter(RULES_BY_NAME.get, op.further_rules):
                twin = replace(op, rule=rule, origin=op.further_origins.get(rule))
                if self.explainer.of_refused(twin) != self.explainer.of_refused(op):  # Or one fix cures both.
                    once_fixed[twin] = op
        for (remedy, _), twins in group_by(once_fixed, self.explainer.of_refused).items():
            ops = Tally(map(once_fixed.__getitem__, twins))
            detail = f"Once its first cause is fixed, this will still hold back {self.graph.place(ops[0])}."
            yield HiddenCause(self.graph, remedy, ops, detail)

    def _cause(self, kind: CauseKind, advice: Advice, ops: Tally, source: CauseSource) -> Cause:
        cause = Cause(self.graph, Remedy.of(advice, self.graph), ops, kind=kind, source=source)
        if self.pricer:
            cause.loss_ms = sum(self.pricer.own_ms.get(op, 0) for op in ops)
        return cause

    def _refusals(self, refused: Tally) -> Iterator[Cause]:
        groups = refused.split(self.explainer.of_refused)
        costliest_first = sorted(groups, key=lambda key: (-groups[key].cost, -groups[key].flops))
        for number, (remedy, origin) in enumerate(costliest_first):
            ops = groups[remedy, origin]
            cause = replace(self._cause("refused", remedy.advice, ops, self.guess), remedy=remedy, origin=origin)
            if cause.messages:
                cause.source = "coreml"
            if number < self.MOST_PRICED:
                self._price(cause)
            yield cause

    def _price(self, cause: Cause) -> None:
        """A cheap op can cost much by splitting the route."""
        if self.pricer and self.pricer.chosen:
            cause.route_ms = self.pricer.price(cause.ops)
            chosen, fixed = cause.route_ms or (0, 0)
            cause.loss_ms = (cause.loss_ms or 0) + chosen - fixed
            cause.route_share = cause.loss_ms / self.pricer.chosen
        elif self.forecast:
            cause.forecast_moved = len(self.forecast.moved(self.forecast.route(cause.ops)).forecast_on("CPU"))

    def _at_largest_shape(self, refusal: Sighting) -> Cause:
        """A plan is of the default shape, so this is always the word of our static check."""
        graph = self.graph
        shapes = first_few(f"{feature.name}{shape_text(feature.largest_shape)}" for feature in graph.flexible_inputs)
        detail = f"At the largest shape, {shapes}: {refusal.detail}"
        remedy = Remedy(RULES_BY_NAME.get(refusal.name, UNEXPLAINED), SMALLER_SHAPES)
        return Cause(graph, remedy, graph.refused_at_largest(refusal), detail, kind="refused")


class HiddenCause(Finding):
    """A refusal of ops that another cause keeps off the ANE already."""

    @property
    def title(self) -> str:
        return f"{self.advice.title}, which another cause hides for now"


# -- Precision risks, suspects and notes


class RiskOnceConverted(Finding):
    """A precision risk that some ops escape only because they are fp32."""

    @property
    def title(self) -> str:
        return f"Once it is converted to fp16, {as_clause(self.advice.title)}"


class NoteFinder:
    """Finds what is worth knowing of a graph, though it may keep no op off the ANE. Add a note in `notes`."""

    SECOND_TRY = "A second try at the plan worked, and this report shows that plan."

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.note = partial(Finding.note, graph)

    def risks(self, dtype: str = "fp16") -> Iterator[Finding]:
        kind = RiskOnceConverted if dtype == "fp32" else Finding
        for risk, seen in product(RISKS, self.graph.risks or ()):
            if (seen.name, seen.dtype) == (risk.name, dtype):
                others = f", and {seen.op_count - 1:,} more like it" if seen.op_count > 1 else ""
                yield kind.note(self.graph, risk, f"{seen.place}{others}. {seen.detail}", plural(seen.op_count, "op"))

    def patterns(self, wanted: Iterable[Advice]) -> Iterator[Finding]:
        """Of some suspects and notes, those that the graph has. For most, the static check left the details on it."""
        details = self.graph.patterns | {advice.name: detail for advice, detail in self._suspects_in_inputs()}
        for advice in wanted:
            if detail := details.get(advice.name):
                yield self.note(advice, detail)

    def _suspects_in_inputs(self) -> Iterator[tuple[Advice, str]]:
        graph = self.graph
        states = graph.states
        if odd := first_of(state for state in states if state.shape and state.shape[-1] % STATE_WIDTH_STEP):
            yield STATE_WIDTH, f'The state "{odd.name}" is {odd.shape[-1]:,} wide.'
        if len(states) >= MANY_STATES_COUNT:
            yield MANY_STATES, f"Its {len(states)} states are {first_few(names_of(states))}."
        if states and graph.multifunction:
            yield SHARED_STATES, f"The function {graph.function} has {plural(len(states), 'state')}."
        if graph.flexible_inputs:
            inputs = first_few(feature.signature for feature in graph.flexible_inputs)
            yield RANGE_SHAPE if graph.has_range else ENUMERATED_SHAPES, f"The model takes {inputs}."

    def notes(self, suspects: list[Finding]) -> Iterator[Finding]:
        graph = self.graph
        yield from self.failures(graph.failures)
        if graph.is_placed and graph.flexible_inputs and not suspects:
            yield self.note(DEFAULT_SHAPE, f"The plan is for the default shape, {graph.default_shapes}.")
        if graph.states and not graph.is_planned and not any(suspect.advice in STATE_SUSPECTS for suspect in suspects):
            yield self.note(STATEFUL, f"The model keeps state in {first_few(names_of(graph.states))}.")
        size = max(graph.size_bytes or 0, graph.weight_bytes)
        if size > MAX_PHONE_BYTES:
            yield self.note(LARGE_MODEL, f"The Core ML model takes {size_text(size)}.")
        yield from self.patterns([COMPUTED_WEIGHTS, LARGE_IO, SMALL_PALETTES])
        yield from self._chips()
        yield from self._slow_load()

    def failures(self, failures: Sequence[Failure]) -> Iterator[Finding]:
        if printed := first_of(failure for failure in failures if failure.printed):
            second_try = self.SECOND_TRY if printed.worked_at_second_try else None
            yield self.note(PRINTED_FAILURE, spaced(as_sentence(f"Core ML printed: {printed.printed}"), second_try))
        others = [failure for failure in failures if not failure.printed]
        sentences = []
        for (stage, message), alike in group_by(others, lambda failure: (failure.stage, failure.message)).items():
            place = f"At the {stage}"
            if stage != "compile":
                place += f" under {listing(unique(failure.compute_units.upper() for failure in alike))}"
            sentences.append(as_sentence(join_given(": ", place, shorten(message, 200))))
            if any(failure.worked_at_second_try for failure in alike):
                sentences.append(self.SECOND_TRY)
        if sentences:
            was_survived = all(failure.was_survived for failure in others)
            outcome = "once, and worked at a second try" if was_survived else "on this model"
            yield self.note(CORE_ML_FAILED, spaced(*sentences), outcome)

    def _chips(self) -> Iterator[Finding]:
        graph = self.graph
        # An op that is refused now counts too, unless a fix would remove it or the chip is its cause already.
        at_stake = graph.ops.without_normal.where(lambda op: op.rule not in (INT32.name, NEWER_CHIP.name))
        by_chip = at_stake.split(lambda op: op.needs_chip)
        for chip in CHIPS:
            if ops := by_chip.get(chip.name):
                ranked = sorted(ops, key=lambda op: (op.edge, "main path" not in graph.figures_of(op), -op.flops))
                place = f"It concerns {plural(len(ops), 'op')}. See {graph.place(ranked[0])}."
                detail = spaced(place, figure_texts(graph.figures_of(ranked[0])).get("side"))
                yield self.note(chip.advice, detail, self._what_needs(chip, ranked), ranked)

    def _what_needs(self, chip: Chip, ops: list[Op]) -> str:
        if chip is not M4:
            return listing(unique(op.type for op in ops), "or")
        length = figure_texts(self.graph.figures_of(ops[0])).get("length")
        return f"an axis of {length}" if length else "a tensor"

    def _slow_load(self) -> Iterator[Finding]:
        graph = self.graph
        loads_ms = [timing.load_ms for timing in graph.timings if graph.model.machine.allows_ane(timing.compute_units)]
        slowest = max(filter(None, [graph.plan_ms, *loads_ms]), default=0)
        if graph.timed_out:
            yield self.note(SLOW_LOAD, "Core ML was still preparing the model for the ANE when we stopped it.")
        elif slowest >= SLOW_LOAD_MS:
            yield self.note(SLOW_LOAD, f"Core ML took {slowest / 1e3:,.0f} s to prepare the model for the ANE.")


class SearchResult:
    """Puts what --bisect saw into the finding that it explains, so that each failure is one finding."""

    def __init__(self, graph: Graph, result: Bisection) -> None:
        self.graph = graph
        self.result = result

    def among(self, findings: list[Finding]) -> tuple[list[Finding], list[Finding]]:
        """The findings that tell of the result, and those that they replace."""
        replaced = list(filter(self._has_the_symptom, findings))
        if not replaced:
            return [], []
        explained = replaced
        unsearched: list[Finding] = []
        if self.result.symptom == "failure":
            explained, unsearched = self._split_failures(replaced)
        symptom = spaced(*(finding.detail for finding in explained if not isinstance(finding, Cause)))
        if self.result.outcome == "flexible shape":
            finding = self._flexible_shape(symptom)
            replaced += [other for other in findings if other.graph is self.graph and other.name == finding.name]
        else:
            finding = self._with_result(explained[0], symptom)
        finding.is_searched = True
        return [replace(told, importance=NEEDS_ATTENTION) for told in (finding, *unsearched)], replaced

    def _has_the_symptom(self, finding: Finding) -> bool:
        if self.result.symptom == "wrong outputs":  # That finding is of a whole method, and stands on its first graph.
            return finding.advice is WRONG_OUTPUTS
        if finding.graph is not self.graph:
            return False
        if self.result.symptom == "refusal":
            return finding.is_refusal and bool(finding.ops.unexplained)
        return finding.advice in (COMPILE_FAILED, PRINTED_FAILURE, CORE_ML_FAILED)

    def _split_failures(self, findings: list[Finding]) -> tuple[list[Finding], list[Finding]]:
        """The findings of what was searched for, and of any other failure, such as one on another device."""
        failures = self.graph.failures
        on_its_device = [failure for failure in failures if failure.compute_units == self.result.compute_units]
        ways = {(failure.stage, failure.message, failure.printed) for failure in on_its_device or failures}
        searched = [failure for failure in failures if (failure.stage, failure.message, failure.printed) in ways]
        causes = [finding for finding in findings if isinstance(finding, Cause)]
        notes = NoteFinder(self.graph)
        return [*causes, *notes.failures(searched)], list(notes.failures(without(failures, searched)))

    def _flexible_shape(self, symptom: str) -> Finding:
        """It takes the name of the suspect that it proves."""
        suspect = RANGE_SHAPE if self.graph.has_range else ENUMERATED_SHAPES
        advice = Explainer.named(FLEXIBLE_SHAPE_AT_FAULT, suspect.name, FLEXIBLE_SHAPE_AT_FAULT.title)
        shapes = first_few((name + shape_text(shape) for name, shape in self.result.fixed_shapes.items()), 8)
        remedy = Remedy.of(advice, self.graph)
        return Cause(self.graph, remedy, self.graph.ops, symptom, shapes, kind="excluded", source="experiment")

    def _with_result(self, finding: Finding, symptom: str) -> Finding:
        advice = SEARCHED
        if self.result.doubt == "builds up":
            advice = ERROR_BUILDS_UP
        elif self.result.is_of_nan:
            advice = FIRST_NAN
        # Our guess of a range does not stand once the search has blamed an op.
        name = UNEXPLAINED.name if finding.advice is RANGE_SHAPE and self.result.outcome == "found" else finding.name
        remedy = Remedy.of(Explainer.named(advice, name, advice.title), self.graph)
        detail = spaced(self.result.detail, symptom and f"The whole model: {as_clause(symptom)}.")
        return replace(finding, graph=self.graph, remedy=remedy, detail=detail, subject=self._headline())

    def _headline(self) -> str:
        """Say what was seen. The fault may need an op's company, so no op is called broken."""
        result = self.result
        works = "has no NaN" if result.is_of_nan else "works"
        goes_wrong = {"failure": "fails", "refusal": "is refused", "wrong outputs": "gives wrong outputs"}[
            result.symptom
        ]
        if result.is_of_nan:
            goes_wrong = "gives NaN"
        clean = result.longest_clean
        failing = result.shortest_failing
        if result.doubt == "comes and goes":
            return f"The model {goes_wrong} only at some tries, so --bisect can't tell at which op"
        if result.doubt == "builds up":
            return "The error in the outputs builds up along the model, so --bisect can't tell at which op"
        if not failing:
            return f"The model {goes_wrong}, but --bisect can't tell at which op"
        if failing == 1:
            return f"Even a cut after op 1 {goes_wrong}, so the fault lies in that op, or in every cut"
        if not clean:
            return f"A cut after op {failing:,} {goes_wrong} too, but --bisect can't tell where that begins"
        seen = f"{works} up to op {clean:,}, and {goes_wrong} once {self._added(clean + 1, failing)} added"
        if result.doubt == "unconfirmed":
            return f"Unconfirmed: the model {seen}"
        first = min(result.op_numbers, default=failing)
        if first <= clean:
            return f"The model {goes_wrong} at one of {len(result.ops):,} ops, between op {first:,} and op {failing:,}"
        return f"The model {seen}"

    def _added(self, first: int, last: int) -> str:
        if first == last:
            return f"op {last:,} ({self.graph.ops[last - 1].type}) is"
        return f"ops {first:,} to {last:,} are"


# -- Measurements


# What a measurement says of the ANE. Some Macs read 0 mW from a busy ANE, so power alone gives only a doubt.
AneEvidence = Literal["nothing", "works", "doubt", "fallback"]


class Observation(NamedTuple):
    """A sentence about a measurement, and what it says of the ANE."""

    text: str
    evidence: AneEvidence = "nothing"


class PowerJudge:
    """Judges a power reading, in the light of the plan and of the timings."""

    ACTIVE_MW = 20  # An idle ANE reads 0 mW, and a busy one hundreds.

    @classmethod
    def ane_rose(cls, power: Power) -> bool:
        idle = power.idle_mw.get("ANE", 0)
        return power.busy_mw.get("ANE", 0) - idle > max(cls.ACTIVE_MW, idle / 2)

    @classmethod
    def observe(cls, power: Power, planned: Tally, timed: AneEvidence | None) -> Observation:
        """`timed` is what the timings say, if there are any."""
        idle = power.idle_mw.get("ANE")
        busy = power.busy_mw.get("ANE")
        if power.error or idle is None or busy is None:
            return Observation(f"Unavailable: {power.error or 'powermetrics gave no ANE reading.'}")
        if power.compute_units in UNITS_WITHOUT_ANE:
            return Observation(f"Nothing to judge: --compute_units {power.compute_units} does not allow the ANE.")
        if cls.ane_rose(power):
            return Observation(f"ANE active: it drew {busy - idle:,.0f} mW more while predicting.", "works")
        if not power.busy_mw.get("CPU") or power.busy_mw == power.idle_mw:
            return Observation("Unavailable: the power counters did not move, so a reading of 0 proves nothing.")
        if idle > cls.ACTIVE_MW:
            return Observation("Unavailable: another program was using the ANE already.")
        return cls._of_idle_ane(planned, timed)

    @staticmethod
    def _of_idle_ane(planned: Tally, timed: AneEvidence | None) -> Observation:
        if timed == "works":
            return Observation(
                "The ANE read as idle, but the times show it at work. Some Macs read 0 mW from a busy ANE."
            )
        if planned.judged and not planned.on("ANE"):
            return Observation("ANE idle: the model fell back to the CPU or the GPU, as the plan says.")
        if timed == "fallback":
            return Observation(
                "Silent fallback: the ANE stayed idle while predicting, and the times agree.", "fallback"
            )
        doubt = (
            "Suspect a silent fallback: the ANE read as idle while predicting. But some Macs read 0 mW from a busy ANE."
        )
        return Observation(doubt if timed else f"{doubt} Check with --benchmark.", "doubt")


class Benchmark:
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
        self.is_sum = len(parts) > 1
        self.has_open_cause = False  # Some refused ops need attention. Diagnosis sets it, once that is known.
        self.timings = parts[0].timings
        if self.is_sum:
            self.timings = [self._summed(units) for units in UNITS]
        self.ran = {timing.compute_units: timing for timing in self.timings if timing.ms}
        self.fastest = min(self.ran, key=lambda units: self.ran[units].ms, default=None)
        self.planned = Tally.of(flatten(part.graphs for part in parts)).placed
        # The GPU and the ANE agree against the CPU. Both compute in fp16, so either side may be the wrong one.
        self.is_disputed = "cpu_and_ne" in self.ran and self.ran["cpu_and_ne"].agrees_with_gpu
        self.observations = list(self._observations(self.fastest)) if self.fastest else []
        telling = (observation.evidence for observation in self.observations if observation.evidence != "nothing")
        self.evidence: AneEvidence = next(telling, "nothing")

    @classmethod
    def of(cls, method: MethodResult) -> Benchmark | None:
        parts = method.measurements
        if method.is_pte:  # A partition counts as often as it is called.
            measured = {measurement.graphs[0]: measurement for measurement in parts}
            parts = [measured.get(step.graph, Measurement([step.graph])) for step in method.steps if step.graph]
        is_ours = any(not timing.is_xcodes for part in parts for timing in part.timings)  # Xcode times one setting.
        return cls(method, parts) if is_ours else None

    def _summed(self, units: str) -> Timing:
        timings = [timing for part in self.parts for timing in part.timings if timing.compute_units == units]
        errors = [timing.error for timing in timings if timing.error]
        if errors or len(timings) < len(self.parts):
            return self._incomplete_sum(units, timings, first_of(errors))
        unverified = (timing.largest_output for timing in timings if timing.largest_output != "compared")
        return replace(
            max(timings, key=self._badness_of_outputs),  # The sum has the outputs of its worst part.
            largest_output=next(unverified, "compared"),
            median_ms=sum(timing.ms for timing in timings),
            min_ms=sum(timing.min_ms or 0 for timing in timings),
            max_ms=sum(timing.max_ms or 0 for timing in timings),
            load_ms=sum(timing.load_ms or 0 for timing in timings),
            spread_ms=sum(timing.spread for timing in timings),
            runs_ms=[],
        )

    def _incomplete_sum(self, units: str, timings: list[Timing], error: str | None) -> Timing:
        """It has no time, but the partitions that did run may still have shown wrong outputs."""
        wrong = [timing for timing in timings if timing.has_bad_outputs]
        worst = max(wrong, key=self._badness_of_outputs, default=Timing(units))
        return Timing(
            units,
            error=spaced("Not every partition was timed.", error),
            outputs=worst.outputs,
            output_error=worst.output_error,
            output_reference=worst.output_reference,
        )

    @staticmethod
    def _badness_of_outputs(timing: Timing) -> tuple[int, float]:
        best_first = ["same", None, "differ", "not finite"]
        return best_first.index(timing.outputs), timing.output_error or 0

    def gain(self, quick_units: str, slow_units: str) -> float:
        """How many times faster the first is, or 0 unless the gap exceeds both runs' spread, and 5%."""
        quick = self.ran.get(quick_units)
        slow = self.ran.get(slow_units)
        if quick and slow and slow.ms - quick.ms > max(quick.spread, slow.spread, 0.05 * slow.ms):
            return slow.ms / quick.ms
        return 0

    def are_alike(self, first: str, second: str) -> bool:
        """Neither is faster, in runs steady enough that a real difference would have shown."""
        are_steady = all(units in self.ran and not self.ran[units].is_noisy for units in (first, second))
        return are_steady and not self.gain(first, second) and not self.gain(second, first)

    @property
    def is_ane_no_faster_than_gpu(self) -> bool:
        """Though it is in use: the times show it at work, or the plan uses it and nothing suggests a fallback."""
        is_planned = self.planned.on("ANE").work_share(self.planned) > 0.5
        is_in_use = self.evidence == "works" or (is_planned and self.evidence != "fallback")
        return (
            is_in_use
            and {"cpu_and_ne", "cpu_and_gpu"} <= self.ran.keys()
            and not self.gain("cpu_and_ne", "cpu_and_gpu")
        )

    @property
    def speedup_over_all(self) -> float | None:
        if self.fastest and "all" in self.ran:
            return self.ran["all"].ms / self.ran[self.fastest].ms
        return None

    def _observations(self, fastest: str) -> Iterator[Observation]:
        yield from self._on_the_ane()
        yield from map(Observation, self._on_all())
        if (gain := self.gain(fastest, "cpu_and_ne")) >= 2:
            yield Observation(f"CPU_AND_NE is far slower: it takes {gain:.2f}x the time of {fastest.upper()}.")
        if "all" in self.ran and fastest != "all" and not self.gain(fastest, "all"):
            yield Observation(f"{fastest.upper()}'s lead over ALL is too small to tell from noise.")
        if doubt := self.doubt_about(fastest):
            yield Observation(f"We can't vouch for {fastest.upper()}, since {doubt}.")

    def doubt_about(self, units: str) -> str | None:
        """Why outputs with no fault that we saw may be wrong all the same."""
        timing = self.ran[units]
        if timing.has_bad_outputs or timing.largest_output == "compared":
            return None
        if timing.largest_output == "all zero":
            return "the model's largest output was all zero"
        return "the model's largest output could not be compared"

    def _on_the_ane(self) -> Iterator[Observation]:
        bad = {units for units, timing in self.ran.items() if timing.has_bad_outputs}
        is_wrong = "cpu_and_ne" in bad and "cpu_only" not in bad  # Otherwise the fault is not the ANE's.
        on_ane = self.planned.on("ANE")
        gain = self.gain("cpu_and_ne", "cpu_only")
        least_gain = 1 if on_ane else 1.5  # Unless the plan uses the ANE, only a wide gap shows it at work.
        if gain > least_gain and not self.method.model.machine.lacks_ane:
            state = "is in use, though its outputs may be wrong" if is_wrong else "is working"
            yield Observation(f"The ANE {state}: CPU_AND_NE is {gain:.2f}x faster than CPU_ONLY.", "works")
        if is_wrong:  # After a fallback to the CPU, they would be the CPU's.
            return
        # A few cheap ops on the ANE would not show in the time, so they are no ground for suspicion.
        share = on_ane.work_share(self.planned)
        if share < 0.3 or not self.are_alike("cpu_and_ne", "cpu_only"):
            return
        powers = [part.power for part in self.parts if part.power]
        if any(map(PowerJudge.ane_rose, powers)):
            yield Observation("The ANE draws power, but is no faster than the CPU here.")
            return
        suspicion = "Suspect a silent fallback: the plan says ANE, but CPU_AND_NE runs like CPU_ONLY."
        yield Observation(suspicion if powers else f"{suspicion} Check with --power.", "fallback")

    def _on_all(self) -> Iterator[str]:
        if gain := self.gain("cpu_and_gpu", "all"):
            yield f"CPU_AND_GPU beats ALL by {gain:.2f}x."
        if self.gain("cpu_only", "all") or self.are_alike("cpu_only", "all"):
            if self.gain("cpu_and_gpu", "cpu_only") or self.gain("cpu_and_ne", "cpu_only"):
                yield "ALL is no faster than CPU_ONLY, so Core ML chooses badly under ALL."
            else:
                yield "ALL is no faster than CPU_ONLY: neither the GPU nor the ANE helps."

    @property
    def output_warning(self) -> str | None:
        bad = group_by((timing for timing in self.timings if timing.has_bad_outputs), lambda timing: timing.outputs)
        names = {fault: listing(timing.compute_units.upper() for timing in bad[fault]) for fault in bad}
        sentences = []
        if "not finite" in bad:
            sentences.append(f"The outputs are wrong under {names['not finite']}: they hold NaN or infinity.")
        if "differ" in bad:
            worst = max(bad["differ"], key=lambda timing: timing.output_error or 0)
            gap = f"from {(worst.output_reference or 'cpu_only').upper()}'s by {worst.output_error or 0:,.0%}"
            if self.is_disputed:
                sentences.append(
                    f"The outputs of the GPU and the ANE agree with each other, but differ {gap}. We can't tell which"
                    " are right, so compare them with your source model's before you choose a setting."
                )
            else:
                sentences.append(f"The outputs are probably wrong under {names['differ']}: they differ {gap}.")
        return " ".join(sentences) or None

    @property
    def recommended(self) -> str | None:
        """The fastest setting whose outputs were seen to be right. ALL is Core ML's default, so it wins a tie."""
        usable = [
            units for units, timing in self.ran.items() if not (timing.has_bad_outputs or self.doubt_about(units))
        ]
        if self.is_disputed or not usable:
            return None
        best = min(usable, key=lambda units: self.ran[units].ms)
        return "all" if "all" in usable and not self.gain(best, "all") else best

    @property
    def recommendation(self) -> str | None:
        units = self.recommended
        if units is None:
            return None
        name = f"ct.ComputeUnit.{units.upper()}"
        choice = f"Use {units.upper()}"
        if self.output_warning:
            choice += ", the best setting without that fault"
        if all(graph.app_compute_units == units for graph in self.method.graphs):
            choice += ", as the .pte already does."
        elif self.method.is_pte:
            choice += f": export with `{COMPILE_SPECS}(compute_unit={name})`."
        else:
            swift = f"configuration.computeUnits = .{self.SWIFT_UNITS[units]}"
            choice += f": that is `{swift}` in Swift, and `compute_units={name}` in Python."
        if self.has_open_cause and (units in UNITS_WITHOUT_ANE or self.gain(units, "cpu_and_ne")):
            choice += " Fixing the cause that keeps ops off the ANE may change that."
        return choice

    @property
    def result(self) -> str:
        """The times, in a sentence."""
        if not self.recommended and self.fastest and (doubt := self.doubt_about(self.fastest)):
            return f"{self.fastest.upper()} is the fastest setting, but we can't vouch for it, since {doubt}."
        if not self.recommended:
            return "The measurements give no setting to recommend."
        best = self.ran[self.recommended]
        return f"The best measured setting is {best.compute_units.upper()}, at {three_digits(best.ms)} ms."


def measurement_warnings(report: Report) -> Iterator[str]:
    """What can have skewed the measurements."""
    measured = [measurement for measurement in report.measurements if measurement.timings or measurement.power]
    for machine in (measurement.graphs[0].model.machine for measurement in measured):
        conditions = {
            "The Mac was on battery, which can slow it. Plug it in.": machine.on_battery,
            "Low Power Mode was on, which slows the Mac. Turn it off.": machine.low_power,
            "The Mac was under a thermal limit. Let it cool down.": machine.throttled,
            "This is a virtual machine, with no usable ANE. Measure on a real Mac.": machine.virtual,
            "Python ran under Rosetta, which can skew the times. Use an arm64 Python.": machine.rosetta,
        }
        yield from (text for text, holds in conditions.items() if holds)
    noisy = set()
    for timing in flatten(measurement.timings for measurement in measured):
        if timing.is_noisy and not timing.is_xcodes:
            noisy.add(timing.compute_units.upper())
    if noisy:
        remedy = "Close other programs, or raise --warmup and --iterations."
        yield f"The runs under {', '.join(sorted(noisy))} were noisy, which can hide a difference. {remedy}"


# -- How much each finding matters


def count_interruptions(are_off_ane: Iterable[bool]) -> int:
    """Given some steps in order, count the runs of them off the ANE that have a step on either side."""
    runs = [is_off for is_off, _ in groupby(are_off_ane)]
    return runs[1:-1].count(True)


class Triage:
    """Decides how much each finding of one function or method matters. Nothing else does, and no forecast has a say."""

    def __init__(self, method: MethodResult, has_fallback: bool) -> None:
        self.method = method
        self.flops = method.ops.flops
        self.has_unknown_work = method.has_unknown_work
        self.main_work = set(method.ops.without_normal.main_work)
        self.has_fallback = has_fallback

    def weigh(self, findings: list[Finding]) -> None:
        has_wrong_outputs = any(finding.advice is WRONG_OUTPUTS for finding in findings)
        for alike in group_by(findings, lambda finding: finding.key).values():
            work = sum(map(self._work, alike))
            interruptions = self.interruptions(alike)
            is_light = self._is_light(alike, work)
            for finding in alike:
                finding.work = work
                finding.interruptions = interruptions
                if isinstance(finding, Cause):
                    finding.importance = self._of_cause(finding, is_light)
                else:
                    finding.importance = self._of_note(finding, is_light, has_wrong_outputs)
        # Where much of the work follows refused ops off the ANE, the costliest of those is what has to be fixed.
        for follower in NEEDS_ATTENTION.pick(findings):
            if follower.advice is NEIGHBOUR:
                refusals = [finding for finding in findings if finding.is_refusal and finding.graph is follower.graph]
                min(refusals, key=Finding.rank).importance = NEEDS_ATTENTION

    def _work(self, finding: Finding) -> float:
        """Its share of the whole method's work, so that a tiny partition makes no large finding."""
        if self.has_unknown_work:
            return len(self.main_work.intersection(finding.held_ops)) / max(len(self.main_work), 1)
        ops = finding.graph.ops
        share_of_graph = finding.held_ops.work_share(ops)
        return share_of_graph * ops.flops / self.flops if self.flops else share_of_graph

    def _is_light(self, alike: list[Finding], work: float) -> bool:
        if self.has_unknown_work:  # Any heavy op may be most of the work.
            return work == 0
        return work < LEAST_SHARE

    def interruptions(self, findings: list[Finding]) -> int:
        """How often some findings make the activations leave the ANE and come back, between two heavy ops."""
        count = 0
        if any(finding.advice is OUTSIDE for finding in findings):
            count = count_interruptions(not step.graph for step in self.method.steps)
        for graph, alike in group_by(findings, lambda finding: finding.graph).items():
            held = set(flatten(finding.held_ops for finding in alike))
            on_path = held.intersection(graph.marked("main path"))
            path = (op for op in graph.ops if op in on_path or (op.is_heavy and op not in held))
            count += count_interruptions(op in held for op in path)
        return count

    @staticmethod
    def _of_cause(cause: Cause, is_light: bool) -> Importance:
        if cause.kind == "normal":
            return MINOR
        is_heavy_loop = cause.ops.loops and cause.held_ops.heavy  # However few of its runs we could count.
        if cause.kind == "excluded" or not is_light or cause.route_share >= LEAST_SHARE or is_heavy_loop:
            return NEEDS_ATTENTION
        if not cause.interruptions:
            return MINOR
        # Detectors that pick their boxes with topk, and models that compute their own shapes, have both run well.
        if cause.origin in ("topk", FROM_SHAPE) and not cause.graph.is_placed:
            return POSSIBLE
        return NEEDS_ATTENTION

    def shows_symptom(self, graph: Graph) -> bool:
        """Whether Core ML or a measurement shows what a suspect does: a failure, or most of the work off the ANE."""
        ops = graph.ops.without_normal.placed.judged
        return graph.has_failed_with_ane or self.has_fallback or ops.off_ane.work_share(ops) > 0.5

    def _of_note(self, note: Finding, is_light: bool, has_wrong_outputs: bool) -> Importance:
        advice = note.advice
        if note.ops:  # It is about older chips, or lies behind another cause, so it does no harm here and now.
            return POSSIBLE if note.interruptions or not is_light else MINOR
        if advice is OUTSIDE:
            has_heavy_step = any(step.is_heavy for step in self.method.outside)
            return NEEDS_ATTENTION if note.interruptions or has_heavy_step else MINOR
        if advice is LARGE_MODEL and StaticCheck.is_too_heavy(note.graph):  # A cause says so already.
            return MINOR
        if advice in POSSIBLE_RISKS:
            return NEEDS_ATTENTION if has_wrong_outputs else POSSIBLE
        if advice in ALL_SUSPECTS:
            return NEEDS_ATTENTION if self.shows_symptom(note.graph) else POSSIBLE
        return NEEDS_ATTENTION if advice in (*RISKS, *FAILURES, SLOW_LOAD) else POSSIBLE


class Diagnosis:
    """All that is concluded about one function, or one method of a .pte."""

    def __init__(self, method: MethodResult, has_recording: bool) -> None:
        self.method = method
        self.ops = method.ops
        self.unchecked = list(Coverage(method, has_recording).gaps())
        self.at_stake = flatten(gap.at_stake for gap in self.unchecked)
        has_no_result = any(gap.leaves_no_result for gap in self.unchecked)
        self.is_mostly_unknown = has_no_result or Tally(self.at_stake).work_share(self.ops) > 0.5
        self.benchmark = Benchmark.of(method)
        timed = self.benchmark.evidence if self.benchmark else None
        self.power = {
            measurement: PowerJudge.observe(measurement.power, Tally.of(measurement.graphs).placed, timed)
            for measurement in method.measurements
            if measurement.power
        }
        self.evidence = {timed, *(observation.evidence for observation in self.power.values())}
        self.triage = Triage(method, "fallback" in self.evidence)
        # A baseline is compared by these alone, since --bisect only explains what they show.
        self.without_bisections = [*self._of_method(), *flatten(map(self._of_graph, method.graphs))]
        self.triage.weigh(self.without_bisections)
        self.findings = self._with_bisections()
        self.attention = Finding.merged(NEEDS_ATTENTION.pick(self.findings))
        if self.benchmark:
            self.benchmark.has_open_cause = any(finding.is_refusal for finding in self.attention)

    def _with_bisections(self) -> list[Finding]:
        searched: list[Finding] = []
        left = self.without_bisections
        for graph in self.method.graphs:
            if graph.bisection:
                told, replaced = SearchResult(graph, graph.bisection).among(self.without_bisections)
                searched += told
                left = list(without(left, replaced))
        return searched + left

    @property
    def has_heavy_ops(self) -> bool:
        return bool(self.ops.heavy) or any(step.is_heavy for step in self.method.outside)

    def _of_method(self) -> Iterator[Finding]:
        method = self.method
        # A finding needs a graph, even for a method that runs wholly outside Core ML.
        graph = first_of(method.graphs + method.model.graphs) or Graph(method, method.name, Tally(), "static")
        note = partial(Finding.note, graph)
        if outside := method.outside:
            detail = f"{method.label} runs {counted_listing(names_of(outside))}."
            yield note(OUTSIDE, detail, plural(len(outside), "step"))
        if self.benchmark and (warning := self.benchmark.output_warning):
            units = (timing.compute_units.upper() for timing in self.benchmark.timings if timing.has_bad_outputs)
            yield note(WRONG_OUTPUTS, warning, listing(units))
        if "fallback" in self.evidence:
            yield note(FALLBACK, "The plan says ANE, but CPU_AND_NE runs like CPU_ONLY.")

    def _suspects_to_look_for(self, graph: Graph) -> Sequence[Advice]:
        if graph.ops.on("ANE") and not self.triage.shows_symptom(graph):  # It does compile for the ANE.
            return ()
        return ALL_SUSPECTS if graph.has_failed_with_ane else SUSPECTS

    def _of_graph(self, graph: Graph) -> Iterator[Finding]:
        if graph.ops:
            causes = CauseFinder(graph)
            yield from causes.find()
            yield from causes.hidden()
        notes = NoteFinder(graph)
        suspects = list(notes.patterns(self._suspects_to_look_for(graph)))
        yield from chain(notes.risks(), suspects, notes.notes(suspects))
        if self.benchmark and self.benchmark.is_ane_no_faster_than_gpu:
            yield from notes.patterns([ATTENTION_LAYOUT])


# ---- 22. The verdict -------------------------------------------------------------------------------------------------


class Verdict:
    """The answer in at most three sentences: where the ops run, and what matters most. A measurement adds one.

    It is about the function that is worst off or, if nothing needs attention, about them all.
    """

    MOST_WORDS = 48  # Spelling out "ANE" once makes it 50.
    LONGEST_TITLE = 80  # One that quotes Core ML can be far longer.
    LONGEST_BRIEF = 120  # One that quotes a name can be.

    def __init__(self, diagnoses: list[Diagnosis]) -> None:
        self.all = diagnoses
        self.models = unique(diagnosis.method.model for diagnosis in diagnoses)
        self.troubled = sorted((diagnosis for diagnosis in diagnoses if diagnosis.attention), key=self._worst_first)
        self.told = self.troubled[:1] or diagnoses
        self.attention = flatten(diagnosis.attention for diagnosis in self.told)
        self.possible = POSSIBLE.pick(list_findings(self.told))
        self.graphs = flatten(diagnosis.method.graphs for diagnosis in self.told)
        self.placed = [graph for graph in self.graphs if graph.is_placed]

    @staticmethod
    def _worst_first(diagnosis: Diagnosis) -> tuple[bool, float]:
        counts = AneShare(diagnosis.method)
        share = counts.of_heavy_ops() if diagnosis.method.has_unknown_work else counts.of_work()
        return not diagnosis.attention[0].overrides_plan, share or 0

    @property
    def text(self) -> str:
        kinds = unique(graph.kind for graph in self.graphs)
        if kinds and set(kinds).isdisjoint(KINDS_WITH_OPS):
            return f"This model is made of {listing(kinds)}, so it has no ops to place on a device."
        placement = self._plan() if self.placed else self._static_result()
        sentences = list(filter(None, [self._lead(), placement, *self._main_finding(), self._rest()]))[:3]
        if len(" ".join(sentences).split()) > self.MOST_WORDS:
            sentences = sentences[:2]
        text = spaced(*sentences, first_of(self._measured()))
        return re.sub(r"(?:(?<=[Tt]he )|(?<=M4's ))ANE\b", "Neural Engine (ANE)", text, count=1)

    @property
    def _subject(self) -> str:
        method = self.told[0].method
        if len(self.told) > 1:
            return "these models" if len(self.models) > 1 else "this model"
        if len(self.models) > 1:
            return method.label
        return f"the function {method.name}" if len(self.all) > 1 else "this model"

    def _lead(self) -> str | None:
        """What comes before where the ops run: a failure, or a setting that rules the ANE out."""
        if self.attention and self.attention[0].overrides_plan:
            return as_sentence(self.attention[0].title)
        if not self.placed and any(graph.was_asked for graph in self.graphs):
            return "Core ML gave no plan."
        return None

    def _plan(self) -> str:
        every = Tally.of(self.placed).placed
        on_ane = every.on("ANE")
        whose = "Core ML's plan"
        if any(graph.source == "recorded" for graph in self.placed):
            whose = join_given(" from ", "Core ML's recorded plan", self.placed[0].model.machine.device)
        if len(self.all) > 1 and len(self.told) == 1:
            whose += f" for {self._subject}"
        text = f"{whose} puts {len(on_ane):,} of {plural(len(every), 'op')} on the ANE"
        if any(graph.ops and not graph.is_placed for graph in self.graphs):
            return f"{text}, but leaves a part out."
        measure = WorkMeasure(self.placed, every)
        if on_ane and len(self.told) == 1 and measure.unit:
            return f"{text}, with {percent(measure.share(on_ane))} of the {measure.unit}."
        return f"{text}."

    def _static_result(self) -> str | None:
        able = AneShare.able_in(self.graphs)
        if any(isinstance(finding, Cause) and not finding.overrides_plan for finding in self.attention):
            return f"By our static check, {self._what_is_refused(able)}."
        if any(graph.has_failed for graph in self.graphs):  # Core ML's word overrules ours.
            return None
        if any(diagnosis.is_mostly_unknown for diagnosis in self.told):
            return f"Our static check can't tell whether {self._subject} can run on the ANE."
        can = "could otherwise" if any(graph.app_excludes_ane for graph in self.graphs) else "can"
        needs_m4 = not set(able).isdisjoint(AneShare.lost_on(M4.older[0], self.graphs))
        subject = self._subject
        if any(diagnosis.method.outside for diagnosis in self.told):
            subject = f"the Core ML part of {subject}"
        runs = f"{subject} {can} run on " + ("an M4's ANE" if needs_m4 else "the ANE")
        if exceptions := list(self._exceptions(able)):
            return f"By our static check, {runs}, except for {listing(exceptions)}."
        return f"By our static check, all of {runs}."

    def _what_is_refused(self, able: Tally) -> str:
        work = Tally.of(self.graphs).without_normal
        able = able.where(lambda op: op.type != "cast")  # A cast can run on the ANE even in an fp32 model.
        measure = WorkMeasure(self.graphs, work)
        share = measure.share(able)
        if not able:
            return f"none of {self._subject} can run on the ANE"
        if share == 0 or (measure.unit and share < LEAST_SHARE):
            return f"almost none of {self._subject} can run on the ANE"
        if measure.unit and share > 1 - LEAST_SHARE:
            return f"a small part of {self._subject} can't run on the ANE"
        amount = "most" if measure.unit and share < 0.5 else "part"
        return f"{amount} of {self._subject} can't run on the ANE"

    def _exceptions(self, able: Tally) -> Iterator[str]:
        """What is off the ANE, or may be, though no cause needs attention."""
        if light := Tally.of(self.graphs).judged.without(able):
            yield plural(len(light), "light op")
        if unchecked := set(able).intersection(flatten(diagnosis.at_stake for diagnosis in self.told)):
            yield f"{plural(len(unchecked), 'op')} that we can't judge"

    def _main_finding(self) -> Iterator[str]:
        """The finding that matters most, even if it is only possible."""
        if finding := first_of(finding for finding in self.attention if not finding.overrides_plan):
            yield self._needs_attention(finding)
        elif self.attention:  # The lead has named it.
            return
        elif self.possible:
            is_unknown = any(diagnosis.is_mostly_unknown for diagnosis in self.told)
            yield self._possible(self.possible[0], "Note that" if is_unknown else "But")
        elif normal := Tally.of(self.placed).normal:
            yield f"Casts, token lookups and the like ({plural(len(normal), 'op')}) stay off it, which is normal."

    def _needs_attention(self, finding: Finding) -> str:
        title = as_clause(shorten(finding.title, self.LONGEST_TITLE))
        if isinstance(finding, Cause):
            return f"{'Likely' if finding.is_guess else 'Main'} cause: {title}."
        if finding.advice in RISKS:
            return f"But its outputs may be wrong: {title}."
        return f"Needs attention: {title}."

    def _possible(self, finding: Finding, opening: str) -> str:
        if finding.advice in CHIPS_BY_ADVICE:
            return self._older_chips(finding, opening)
        brief = finding.brief
        if isinstance(finding, Cause) and not brief:
            return f"{opening} {as_clause(finding.title)}, which interrupts the ANE {times(finding.interruptions)}."
        if not brief or len(brief) > self.LONGEST_BRIEF:
            brief = shorten(finding.title, self.LONGEST_TITLE)
        return f"{opening} {as_clause(brief)}."

    @staticmethod
    def _older_chips(finding: Finding, opening: str) -> str:
        chip = CHIPS_BY_ADVICE[finding.advice]
        chips = f"an {listing(chip.older, 'or')}"
        reason = "a tensor is too long" if chip is M4 else f"the ANE can't run {finding.subject}"
        counts = AneShare(finding.graph.method)
        shares = [counts.on_chip(older).of_work() for older in chip.older]
        best = shares[-1]
        if best is None or finding.work < MUCH_WORK:
            return f"{opening} on {chips}, some ops fall back, since {reason}."
        if best < LEAST_SHARE:
            return f"{opening} on {chips}, almost none of the work can run there: {reason}."
        only = "only" if f"{shares[0]:.0%}" == f"{best:.0%}" else "at most"
        return f"{opening} on {chips}, {only} {best:.0%} of the work can run there: {reason}."

    def _rest(self) -> str | None:
        """That there is more to attend to, or else why this is no all-clear."""
        if len(self.models) > 1 and self.troubled:
            count = len({diagnosis.method.model for diagnosis in self.troubled})
            return f"In all, {count} of {len(self.models)} models {agree(count, 'needs', 'need')} attention."
        if len(self.troubled) > 1:
            return f"In all, {len(self.troubled):,} functions need attention."
        count = len(NEEDS_ATTENTION.pick(list_findings(self.troubled)))
        if count > 1:
            return f"In all, {count} findings need attention."
        gaps = flatten(diagnosis.unchecked for diagnosis in self.told)
        if any(graph.defect for graph in self.graphs):
            return "The file is incomplete."
        if gaps and not self.troubled:
            return f"Not checked: {first_few(unique(names_of(gaps)), 2, '; ')}."
        unnamed = self.possible if self.troubled else self.possible[1:]
        is_only_a_warning = not any(isinstance(finding, Cause) or finding.overrides_plan for finding in self.attention)
        if unnamed and is_only_a_warning:
            return self._possible(unnamed[0], "Also,")
        return None

    def _measured(self) -> Iterator[str]:
        for diagnosis in self.told:
            if diagnosis.benchmark and len(self.told) == 1:
                yield diagnosis.benchmark.result
            elif diagnosis.benchmark:
                yield f"{diagnosis.method.label}: {diagnosis.benchmark.result}"
            elif "doubt" in diagnosis.evidence:
                yield "The power reading hints at a fallback, but does not prove it."


def list_findings(diagnoses: list[Diagnosis]) -> list[Finding]:
    """The findings that a reader is told of, those that matter most first. A note that repeats a cause is left out."""
    told: list[Finding] = []
    for finding in Finding.merged(flatten(diagnosis.findings for diagnosis in diagnoses)):
        cause_names = [earlier.name for earlier in told if isinstance(earlier, Cause)]
        is_repeat = not isinstance(finding, Cause) and finding.name in cause_names
        if finding.advice is not EDGE and not is_repeat:
            told.append(finding)
    return told + flatten(finding.risks for finding in told if isinstance(finding, Cause))


class Findings:
    """All that is concluded from a report, worked out once. It is never saved as a fact, only shown."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.by_model = {model: self._diagnose(model) for model in report.models}
        self.diagnoses = flatten(self.by_model.values())
        self.all = Finding.merged(flatten(diagnosis.findings for diagnosis in self.diagnoses))
        self.listed = list_findings(self.diagnoses)
        self.attention = NEEDS_ATTENTION.pick(self.listed)
        self.benchmarks = [diagnosis.benchmark for diagnosis in self.diagnoses if diagnosis.benchmark]
        self.power = dict(flatten(diagnosis.power.items() for diagnosis in self.diagnoses))
        self.skipped = [Unchecked(name, name, "It could not be read.") for name in report.skipped]
        self.unchecked = flatten(map(self.unchecked_in, report.models)) + self.skipped
        self.warnings = unique(measurement_warnings(report))

    @staticmethod
    def _diagnose(model: ModelResult) -> list[Diagnosis]:
        """A method that only returns a constant, as `get_vocab_size` does, is no function."""
        graphs = model.graphs
        has_recording = any(graph.source == "recorded" for graph in graphs)
        methods = [method for method in model.methods if method.graphs or (graphs and method.steps)]
        return [Diagnosis(method, has_recording) for method in methods]

    def unchecked_in(self, model: ModelResult) -> list[Unchecked]:
        return list(Unchecked.merged(flatten(diagnosis.unchecked for diagnosis in self.by_model[model]), model))

    def verdict(self, models: list[ModelResult]) -> str:
        if diagnoses := flatten(self.by_model[model] for model in models):
            return Verdict(diagnoses).text
        return spaced(*(f"{model.name} {model.why_empty}" for model in models[:1]))

    def incomplete_files(self) -> list[str]:
        """Where a plan failed for that reason, its failure says so."""
        incomplete = (graph for graph in self.report.graphs if graph.defect and not graph.no_plan)
        defects = {graph.model.name: graph.defect for graph in incomplete}
        return [f"Incomplete file: in {model}, {defect}" for model, defect in defects.items()]

    def next_steps(self) -> Iterator[str]:
        """What to run next, where this report is not the last word."""
        graphs = [graph for graph in self.report.graphs if graph.ops]
        unsearched = [graph for graph in graphs if graph.internal.can_be_cut and not graph.bisection]
        symptom = first_of(filter(None, map(Symptom.of, unsearched)))
        if symptom and not any(graph.bisection for graph in graphs):
            flags = "--benchmark --bisect" if symptom.needs_run else "--bisect"
            yield f"To find the op at fault, run this on a Mac with `{flags}`."
        elif not self.report.errors and not all(graph.no_plan for graph in graphs):  # An error has its own remedy.
            yield from self._further_runs(graphs)

    def _further_runs(self, graphs: list[Graph]) -> Iterator[str]:
        plans = [graph for graph in graphs if graph.source == "plan"]
        sparse = [graph for graph in plans if 2 * len(graph.ops.placed) < len(graph.ops)]
        if not all(graph.was_asked for graph in graphs):
            yield f"Run this on a Mac{' without --static' if self.report.machine.macos else ''} to get Core ML's plan."
        elif any(graph.compute_units == "all" for graph in sparse):
            yield "A plan under `all` is often empty. Try `--compute_units cpu_and_ne`."
        elif sparse:
            yield "The plan says too little. Add `--benchmark` to measure the model instead."
        elif self.attention:
            yield "After a fix, add `--baseline` with this model, to see what changed."
        elif self.benchmarks:
            yield "If your app is still slow, record it with `--trace`."
        else:
            how = "add" if plans else "run this on a Mac, on the model itself, with"
            yield f"If the model is slow or its outputs are wrong, {how} `--benchmark`."


# ---- 23. Comparing with a baseline -----------------------------------------------------------------------------------

# Standing is one function as it is compared, Pairing finds its counterpart, and FunctionDiff decides what is worse.


class Severity(IntEnum):
    """How badly a function goes wrong under one choice of compute units."""

    NO_FAULT = auto()
    SURVIVED_FAILURE = auto()
    OUTPUTS_DIFFER = auto()
    NOT_FINITE = auto()
    FAILURE = auto()

    @classmethod
    def by_units(cls, method: MethodResult) -> dict[str, Severity]:
        """The worst that was seen under each choice of compute units that was tried."""
        seen: dict[str, list[Severity]] = defaultdict(list)
        for graph in method.graphs:
            if graph.is_placed and graph.compute_units:
                seen[graph.compute_units].append(cls.NO_FAULT)
            for failure in graph.failures:
                seen[failure.compute_units].append(cls.SURVIVED_FAILURE if failure.was_survived else cls.FAILURE)
        of_outputs = {"differ": cls.OUTPUTS_DIFFER, "not finite": cls.NOT_FINITE}
        for timing in method.timings:
            if timing.ms:
                seen[timing.compute_units].append(of_outputs.get(timing.outputs or "", cls.NO_FAULT))
        return {units: max(severities) for units, severities in seen.items()}

    @property
    def text(self) -> str:
        texts = {
            Severity.SURVIVED_FAILURE: "Core ML now reports a failure",
            Severity.OUTPUTS_DIFFER: "Its outputs now differ",
            Severity.NOT_FINITE: "Its outputs now hold NaN or infinity",
            Severity.FAILURE: "It now fails",
        }
        return texts[self]


class Standing:
    """How one function fares, in the terms in which two are compared."""

    # Each of these is one fault under two names, which an export may trade for each other.
    SAME_FINDING: ClassVar = {GATHER_INDICES.name: INT32.name, FLEXIBLE_SHAPE.name: RANGE_SHAPE.name}

    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis = diagnosis
        self.method = diagnosis.method
        self.ops = diagnosis.ops
        self.flops = self.ops.flops
        self.basis = " and ".join(sorted({graph.basis for graph in self.method.graphs}))
        self.inputs = flatten(graph.inputs for graph in self.method.graphs)
        self.timings = self.method.timings
        self.severities = Severity.by_units(self.method)

    @classmethod
    def all_of(cls, findings: Findings, function: str | None) -> list[Standing]:
        """One for each function that --function keeps, even if it runs in another backend.

        A method that only returns a constant is no function, and nor is a model of a kind that has no ops.
        """
        diagnoses = {diagnosis.method: diagnosis for diagnosis in findings.diagnoses}
        standings = []
        for method in flatten(model.methods_chosen_by(function) for model in findings.report.models):
            if method.steps or any(graph.kind in KINDS_WITH_OPS for graph in method.graphs):
                standings.append(cls(diagnoses.get(method) or Diagnosis(method, has_recording=False)))
        return standings

    # Its findings

    @cached_property
    def findings(self) -> dict[str, Finding]:
        """By name. Of several with one name, the one that matters most stays."""
        findings: dict[str, Finding] = {}
        for finding in Finding.merged(self.diagnosis.without_bisections):
            if finding.advice not in (EDGE, NEEDS_MODEL):
                findings.setdefault(self.SAME_FINDING.get(finding.name, finding.name), finding)
        return findings

    @cached_property
    def causes(self) -> list[Cause]:
        return [finding for finding in self.diagnosis.without_bisections if isinstance(finding, Cause)]

    def importance(self, name: str) -> Importance:
        return self.findings[name].importance if name in self.findings else MINOR

    @property
    def hides_causes(self) -> bool:
        """A failed compile, or a recording without reasons, does not show what else keeps the ops off the ANE."""
        important = (cause for cause in self.causes if cause.importance is NEEDS_ATTENTION)
        return any(cause.advice in (COMPILE_FAILED, NEEDS_MODEL) for cause in important)

    def hid(self, name: str, finding: Finding) -> bool:
        """Whether another cause here could have kept that finding from showing."""
        # Core ML can pass over only the ops that nothing else keeps off the ANE, and we can't foresee a silent refusal.
        if finding.advice in NOT_CHOSEN or (finding.advice is UNEXPLAINED and not self.on_ane):
            return any(cause.importance is NEEDS_ATTENTION for cause in self.causes)
        if self.hides_causes and finding.is_refusal:
            return True
        hidden = (other for other in self.diagnosis.without_bisections if isinstance(other, HiddenCause))
        return name in (self.SAME_FINDING.get(other.name, other.name) for other in hidden if other.importance > MINOR)

    @property
    def faulty_graph_count(self) -> int:
        graphs = self.method.graphs
        return sum(graph.has_failed or any(timing.has_bad_outputs for timing in graph.timings) for graph in graphs)

    @property
    def obstacle(self) -> str | None:
        """Why it can't be compared with anything."""
        if gap := first_of(gap for gap in self.diagnosis.unchecked if gap.leaves_no_result):
            return gap.text
        if self.ops.placed and not self.ops.judged:
            return "Its plan was made without the ANE."
        return None

    # Its work

    @cached_property
    def left_out(self) -> Tally:
        """The ops of minor causes, and edge ops on any device, so that dropping an input cast is no regression."""
        minor = flatten(cause.held_ops for cause in self.causes if cause.importance is MINOR)
        return Tally(self.ops.where(lambda op: op.edge) + minor)

    @cached_property
    def on_ane(self) -> set[Op]:
        return AneShare(self.method).on_ane.difference(self.left_out)

    @cached_property
    def off_ane(self) -> Tally:
        return self.ops.without(self.left_out).without(self.on_ane)

    @cached_property
    def share(self) -> float | None:
        return AneShare(self.method).of_work(self.left_out)

    @property
    def least_share(self) -> float:
        """Its share if all that was not checked were off the ANE."""
        return AneShare(self.method, self.diagnosis.at_stake).of_work(self.left_out) or 0

    @property
    def heavy_off_count(self) -> int:
        """How many heavy ops are off the ANE, in Core ML or outside it."""
        return len(self.off_ane.heavy) + sum(step.is_heavy for step in self.method.outside)

    @cached_property
    def interruptions(self) -> int:
        findings = (finding for finding in self.diagnosis.without_bisections if finding.importance > MINOR)
        return self.diagnosis.triage.interruptions(
            [finding for finding in findings if finding.is_refusal or finding.advice is OUTSIDE]
        )

    # What "Changes" quotes. A name includes all that has to be equal for two values to compare.

    def counts(self) -> dict[str, str]:
        counts = {}
        if self.share is not None:
            counts[f"Work on the ANE by {self.basis}, without minor causes"] = percent(self.share)
        counts["Interruptions of the ANE"] = f"{self.interruptions:,}"
        if size := self.method.model.size_bytes:
            counts["Size"] = size_text(size)
        return counts

    def times(self) -> dict[str, str]:
        benchmark = self.diagnosis.benchmark
        timed_inputs = flatten(measurement.timed_inputs.values() for measurement in self.method.measurements[:1])
        shapes = "".join(map(shape_text, timed_inputs))
        chip = self.method.model.machine.name
        times = {}
        timings = benchmark.timings if benchmark else self.timings  # A benchmark sums up a method's partitions.
        for timing in timings:
            if timing.ms and chip:
                name = spaced("Time of", timing.compute_units.upper(), shapes, f"on {chip}")
                times[name] = f"{three_digits(timing.ms)} ms"
        return times

    # How it is recognised under another name

    @cached_property
    def op_types(self) -> Counter[str]:
        return Counter([*(op.type for op in self.ops), *names_of(self.method.outside)])

    @property
    def fingerprint(self) -> object:
        """It is equal for two functions that differ in nothing that is compared."""
        ops = tuple((op.type, op.tensor, op.flops, op.device, op.cost, op.rule) for op in self.ops)
        findings = frozenset((name, finding.importance) for name, finding in self.findings.items())
        inputs = tuple(feature.signature.removeprefix(feature.name) for feature in self.inputs)
        steps = tuple(names_of(self.method.steps))
        faults = frozenset(self.severities.items()), self.faulty_graph_count
        return ops, findings, inputs, steps, self.interruptions, faults

    def shared_types(self, other: Standing) -> float:
        """The share of their ops that two functions have in common, by type."""
        return (self.op_types & other.op_types).total() / max((self.op_types | other.op_types).total(), 1)

    def likeness(self, other: Standing) -> float:
        less, more = sorted((self.flops + 1, other.flops + 1))
        return self.shared_types(other) + less / more


# How a function stands to the one in the baseline that it is held against.
Kinship = Literal["namesake", "renamed", "new"]


class Pairing:
    """Finds each baseline function's one successor: its namesake, or else the most alike function that is left."""

    LEAST_SHARED_TYPES = 0.5
    NEIGHBOURS = 25  # Only so many functions on either side, by FLOPs, are tried. Or the time would be quadratic.

    def __init__(self, befores: list[Standing], afters: list[Standing], is_one_model: bool) -> None:
        """Two single models were paired by the user, whatever their names."""
        self.pairs: dict[Standing, tuple[Standing, Kinship]] = {}  # By the later function.
        self.missing = dict.fromkeys(befores)  # The baseline's functions that have no successor yet.
        self.unpaired = dict.fromkeys(afters)
        if is_one_model:
            self._pair_equals(lambda standing: standing.method.name, "namesake")
        else:
            self._pair_equals(lambda standing: (standing.method.model.name, standing.method.name), "namesake")
        if len(befores) == len(afters) == 1 and self.unpaired:
            self._pair(befores[0], afters[0], "namesake" if is_one_model else "renamed")
        self._pair_equals(lambda standing: standing.fingerprint, "renamed")
        self._pair_the_most_alike()
        if befores:
            self._hold_new_against_the_most_alike(befores)

    def _hold_new_against_the_most_alike(self, befores: list[Standing]) -> None:
        by_flops = sorted(befores, key=lambda standing: standing.flops)
        for after in self.unpaired:
            self.pairs[after] = max(self._neighbours(after, by_flops), key=after.likeness), "new"

    def _pair(self, before: Standing, after: Standing, kinship: Kinship) -> None:
        self.pairs[after] = before, kinship
        del self.missing[before], self.unpaired[after]

    def _pair_equals(self, key: Callable[[Standing], object], kinship: Kinship) -> None:
        if not (self.missing and self.unpaired):
            return
        waiting = group_by(reversed(self.missing), key)
        for after in list(self.unpaired):
            if equals := waiting.get(key(after)):
                self._pair(equals.pop(), after, kinship)

    def _pair_the_most_alike(self) -> None:
        by_flops = sorted(self.missing, key=lambda standing: standing.flops)
        candidates = []
        for after in self.unpaired:
            for before in self._neighbours(after, by_flops):
                if after.shared_types(before) >= self.LEAST_SHARED_TYPES:
                    candidates.append((before, after))
        for before, after in sorted(candidates, key=lambda pair: -pair[0].likeness(pair[1])):
            if before in self.missing and after in self.unpaired:
                self._pair(before, after, "renamed")

    def _neighbours(self, standing: Standing, by_flops: list[Standing]) -> list[Standing]:
        place = bisect_left(by_flops, standing.flops, key=lambda other: other.flops)
        return by_flops[max(place - self.NEIGHBOURS, 0) : place + self.NEIGHBOURS]


# What became of a finding, as "Changes" words it, and in its order.
Fate = Literal[
    "Fixed",
    "No longer needs attention",
    "New",
    "Still there",
    "Out of sight, so perhaps not fixed",
    "Warnings gone",
    "New warnings",
]


class FunctionDiff:
    """How one function differs from the one in the baseline that it is held against.

    This is where "worse" is decided: each `_judge` method adds its reasons to `worse`, which fail --no_regression, or
    to `doubts`, which keep it from judging. Whatever they read has to be in `Standing.fingerprint` too, or two renamed
    functions could be paired crosswise. docs/reference.md lists the reasons, under "Gates".
    """

    TOLERANCE = 0.01 + 1e-9  # One point of the share on the ANE.

    def __init__(self, before: Standing, after: Standing, kinship: Kinship) -> None:
        self.before = before
        self.after = after
        self.kinship = kinship
        self.has_same_basis = before.basis == after.basis
        self.worse: list[str] = []
        self.doubts: list[str] = []
        self.fates: dict[Fate, list[str]] = defaultdict(list)  # The names of the findings.
        self.newly_possible: list[str] = []
        self.obstacle = after.obstacle or (before.obstacle and f"In the baseline: {before.obstacle}")
        self._judge_backend()
        if not self.obstacle:
            self._judge_findings()
            self._judge_gone_findings()
            self._judge_share()
            self._judge_interruptions()
            self._judge_unknown_work()
            self._judge_flexible_inputs()
        self._judge_faults()
        self._judge_faulty_partitions()
        self._judge_lost_timings()

    def _judge_backend(self) -> None:
        if self.before.method.graphs and not self.after.method.graphs and self.kinship != "new":
            self.worse.append("It has left Core ML.")

    def _judge_findings(self) -> None:
        for name, finding in self.after.findings.items():
            fate = self._fate_of_present(name, finding)
            if fate:
                self.fates[fate].append(finding.name)
            if fate == "New" and finding.importance is NEEDS_ATTENTION:
                # These follow from where a plan puts the ops, which another kind of result may see otherwise.
                is_sure = self.has_same_basis or finding.advice not in (*NOT_CHOSEN, *ALL_SUSPECTS)
                reasons = self.worse if is_sure else self.doubts
                reasons.append(f'The finding "{finding.name}" now needs attention.')
            if finding.importance is POSSIBLE and self.before.importance(name) is MINOR:
                self.newly_possible.append(finding.name)

    def _fate_of_present(self, name: str, finding: Finding) -> Fate | None:
        earlier = self.before.importance(name)
        was_hidden = self.before.hid(name, finding) or self._was_hidden_by_a_worse_fault(finding)
        if finding.importance is NEEDS_ATTENTION and earlier is not NEEDS_ATTENTION and not was_hidden:
            return "New"
        if finding.importance is not NEEDS_ATTENTION and earlier is NEEDS_ATTENTION:
            is_only_hidden = isinstance(finding, HiddenCause) or self._is_unchecked(finding)
            return "Still there" if is_only_hidden else "No longer needs attention"
        if finding.name in names_of(self.after.causes):
            return "Still there" if was_hidden or name in self.before.findings else "New"
        if finding.importance is POSSIBLE and earlier is MINOR and not was_hidden:
            return "New warnings"
        return None

    def _was_hidden_by_a_worse_fault(self, finding: Finding) -> bool:
        """Under compute units with which the baseline failed outright, it showed no outputs and no lesser failure."""
        if finding.advice is WRONG_OUTPUTS:
            faulty = [timing.compute_units for timing in self.after.timings if timing.has_bad_outputs]
        elif finding.advice in (PRINTED_FAILURE, CORE_ML_FAILED):
            faulty = [failure.compute_units for graph in self.after.method.graphs for failure in graph.failures]
        else:
            return False
        return all(self.before.severities.get(units) is Severity.FAILURE for units in faulty)

    def _deepened_faults(self) -> dict[str, Severity]:
        deepened = {}
        for units, severity in self.after.severities.items():
            if severity > self.before.severities.get(units, Severity.NO_FAULT):
                deepened[units] = severity
        return deepened

    def _judge_faults(self) -> None:
        """One finding stands for a fault under any compute units, so it can spread or deepen and keep its name."""
        if not set(self.fates["New"]).isdisjoint(advice.name for advice in FAILURES):
            return
        deepened = self._deepened_faults()
        had_fault = max(self.before.severities.values(), default=Severity.NO_FAULT) > Severity.NO_FAULT
        for severity, all_units in group_by(deepened, deepened.__getitem__).items():
            # A fault of the baseline's may have reached as far, under compute units that it was not tried with.
            is_sure = not had_fault or any(units in self.before.severities for units in all_units)
            reasons = self.worse if is_sure else self.doubts
            reasons.append(f"{severity.text} under {listing(sorted(map(str.upper, all_units)))}.")

    def _judge_faulty_partitions(self) -> None:
        """A fault can also spread within a method. If the partitions are others now, it may only have been split."""
        before = self.before.faulty_graph_count
        after = self.after.faulty_graph_count
        if 0 < before < after:
            has_same_partitions = len(self.before.method.graphs) == len(self.after.method.graphs)
            reasons = self.worse if has_same_partitions else self.doubts
            reasons.append(f"The partitions that fail or give wrong outputs rose from {before:,} to {after:,}.")

    def _judge_lost_timings(self) -> None:
        """A run can also be lost through no failure of Core ML's, as when memory runs out."""
        ran_before = {timing.compute_units for timing in self.before.timings if timing.ms}
        lost = {timing.compute_units for timing in self.after.timings if timing.error} & ran_before
        if unexplained := sorted(
            units.upper() for units in lost if self.after.severities.get(units) is not Severity.FAILURE
        ):
            self.doubts.append(f"It could not be run under {listing(unexplained)}, though the baseline could.")

    def _judge_gone_findings(self) -> None:
        """Across a guessed rename, a finding may be gone only because this is another function."""
        for name, finding in self.before.findings.items():
            if name in self.after.findings or self.kinship == "new":
                continue
            is_unchecked = self._is_unchecked(finding)
            if is_unchecked and finding.importance is NEEDS_ATTENTION:
                self.doubts.append(f'The finding "{finding.name}" may now lie in what was not checked.')
            if self.kinship == "renamed":
                continue
            if is_unchecked or not self._would_show(finding):
                self.fates["Out of sight, so perhaps not fixed"].append(finding.name)
            elif finding.name in names_of(self.before.causes):
                self.fates["Fixed"].append(finding.name)
            elif finding.importance > MINOR:
                self.fates["Warnings gone"].append(finding.name)

    def _is_unchecked(self, finding: Finding) -> bool:
        return any(finding.advice in gap.hides for gap in self.after.diagnosis.unchecked)

    def _would_show(self, finding: Finding) -> bool:
        """Whether the later result would show an earlier finding, if the model still had it."""
        before = self.before
        after = self.after
        if not after.ops:
            return False
        if finding.advice is WRONG_OUTPUTS:
            wrong = {timing.compute_units for timing in before.timings if timing.has_bad_outputs}
            return wrong <= {timing.compute_units for timing in after.timings if timing.largest_output == "compared"}
        if finding.advice is FALLBACK:
            return "works" in after.diagnosis.evidence
        if finding.advice in (CORE_ML_FAILED, PRINTED_FAILURE):
            return all(map(self._was_tried_again, finding.graph.failures))
        if finding.is_refusal and len(after.method.outside) > len(before.method.outside):
            return False  # Its ops may only have left Core ML.
        is_in_the_file = finding.advice in (*REFUSAL_TESTS, *OP_RULES.values(), *APP_EXCLUSIONS.values(), *RISKS)
        return (self.has_same_basis or is_in_the_file) and not after.hides_causes

    def _was_tried_again(self, failure: Failure) -> bool:
        """Whether the call that failed in the baseline was made on the later model, and worked."""
        units = failure.compute_units
        if failure.is_at_run:
            return any(timing.compute_units == units and timing.ms for timing in self.after.timings)
        plans = [graph for graph in self.after.method.graphs if graph.is_placed]
        return any(failure.stage == "compile" or graph.compute_units == units for graph in plans)

    @property
    def _reasons_by_measure(self) -> list[str]:
        """A share from another chip, or from FLOPs of which only one side knows the sizes, is in another measure."""
        is_known_alike = self.before.diagnosis.is_mostly_unknown == self.after.diagnosis.is_mostly_unknown
        return self.worse if self.has_same_basis and is_known_alike else self.doubts

    @property
    def _rise(self) -> float:
        """Of the share on the ANE, or 0 if one of the two is unknown."""
        if self.before.share is None or self.after.share is None:
            return 0
        return self.after.share - self.before.share

    def _judge_share(self) -> None:
        """Pruning lowers the share too, but puts no more work off the ANE."""
        if self._rise < -self.TOLERANCE and self._has_more_work_off_ane():
            shares = f"from {percent(self.before.share or 0)} to {percent(self.after.share or 0)}"
            self._reasons_by_measure.append(f"Its share on the ANE fell {shares}.")

    def _has_more_work_off_ane(self) -> bool:
        before = self.before
        after = self.after
        graphs = before.method.graphs + after.method.graphs
        if before.flops and after.flops and not any(graph.has_unknown_flops for graph in graphs):
            return after.off_ane.flops > before.off_ane.flops
        return True  # We can't weigh the two, so the share has to decide.

    def _judge_interruptions(self) -> None:
        before = self.before.interruptions
        after = self.after.interruptions
        if after > before and self._rise <= self.TOLERANCE:
            self._reasons_by_measure.append(f"The interruptions of the ANE rose from {before:,} to {after:,}.")

    def _judge_unknown_work(self) -> None:
        """What is unchecked may hide a fall, unless it looks as it did before."""
        before = self.before
        after = self.after
        gaps = [gap for gap in after.diagnosis.unchecked if gap.at_stake]
        has_more_at_stake = after.least_share < before.least_share - self.TOLERANCE
        has_changed = after.flops < before.flops or after.inputs != before.inputs
        if gaps and (has_more_at_stake or (has_changed and after.diagnosis.is_mostly_unknown)):
            self.doubts.append(f"Work may have left the ANE unseen. {Unchecked.names(gaps)}")
        is_weighed = before.share is not None and after.share is not None and not after.diagnosis.is_mostly_unknown
        if not is_weighed and after.heavy_off_count > before.heavy_off_count:
            counts = f"from {before.heavy_off_count:,} to {after.heavy_off_count:,}"
            self.doubts.append(f"The heavy ops off the ANE rose {counts}, and we can't weigh them.")

    def _judge_flexible_inputs(self) -> None:
        """A flexible input alone has moved whole models to the CPU, and only a plan can show that."""
        if self.kinship == "new" or all(graph.is_placed for graph in self.after.method.graphs):
            return
        now = [feature.name for feature in self.after.inputs if feature.is_flexible]
        earlier = [feature.name for feature in self.before.inputs if feature.is_flexible]
        gained = without(now, earlier)
        was_fixed = not set(gained).isdisjoint(names_of(self.before.inputs))
        if was_fixed or len(now) > len(earlier):
            self.doubts.append(
                f"The input {first_few(gained or now)} has become flexible, which can move a whole model to the CPU."
                " A static check can't see that."
            )

    def lines(self) -> Iterator[str]:
        label = self.before.method.label
        if self.kinship == "renamed":
            yield f"The baseline has no namesake, so we take it for the successor of {label}."
        if self.kinship == "new":
            yield f"It is new, so we hold it against the most alike function, {label}."
        yield from (f"Worse: {reason}" for reason in self.worse)
        yield from (f"Perhaps worse: {reason}" for reason in self.doubts)
        if self.obstacle:
            yield f"We can't compare the two. {self.obstacle}"
            return
        for fate in get_args(Fate):
            if names := self.fates[fate]:
                yield f"{fate}: {'; '.join(names)}."
        earlier = self.before.counts() | self.before.times()
        times = self.after.times()
        for name, value in (self.after.counts() | times).items():
            if name in earlier and (earlier[name] != value or name in times):
                yield f"{name}: from {earlier[name]} to {value}."


class Comparison:
    """What changed since the baseline. "Changes" shows it, and --no_regression judges it."""

    def __init__(self, earlier: Findings, findings: Findings) -> None:
        self.earlier = earlier.report
        self.report = findings.report
        self.is_one_model = len(self.earlier.models) == len(self.report.models) == 1
        befores = Standing.all_of(earlier, self.report.function)
        self.afters = Standing.all_of(findings, self.report.function)
        pairing = Pairing(befores, self.afters, self.is_one_model)
        self.missing = list(pairing.missing)
        self.diffs = []
        for after in self.afters:
            if after in pairing.pairs:
                before, kinship = pairing.pairs[after]
                self.diffs.append(FunctionDiff(before, after, kinship))

    def each(self, tell: Callable[[FunctionDiff], Iterable[str]]) -> list[str]:
        """What is told of each pair, under the function's name if there are several."""
        if len(self.diffs) == 1:
            return list(tell(self.diffs[0]))
        return [f"{diff.after.method.label}: {text}" for diff in self.diffs for text in tell(diff)]

    def absences(self) -> Iterator[str]:
        """What one of the two sides lacks, so that it could not be compared at all."""
        if self.missing:
            labels = first_labels(standing.method.label for standing in self.missing)
            yield f"This report has no successor to the baseline's {labels}."
        elif not self.diffs:
            yield "The baseline has no function with ops to compare."
        if self.report.skipped:
            yield f"{first_few(self.report.skipped)} could not be read."
        if self.earlier.skipped:
            yield f"In the baseline, {first_few(self.earlier.skipped)} could not be read."

    def caveats(self) -> Iterator[str]:
        for diff in self.diffs:
            if not diff.has_same_basis and diff.after.basis and diff.before.basis:
                bases = f"The baseline is {diff.before.basis} and this is {diff.after.basis}"
                yield f"{bases}, so we compare only what both can show."
                break
        earlier = {model.version for model in self.earlier.models}
        later = {model.version for model in self.report.models}
        if earlier == later:
            return
        if old := sorted(earlier - {__version__}):
            yield f"Version {listing(old)} saved the baseline, and its rules differ. Save the baseline again."
        if old := sorted(later - {__version__}):
            yield f"Version {listing(old)} saved this report, and its rules differ. Give the model itself."

    def changes(self, outputs: BaselineOutputs | None) -> Changes:
        """With `outputs`, each function's are also held against its baseline's."""
        output_changes = self._output_changes(outputs) if outputs else {}
        lines = self.each(lambda diff: [*diff.lines(), *output_changes.get(diff, OutputChange([])).lines])
        lines += self.absences()
        errors = [change.error for change in output_changes.values() if change.error is not None]
        if self._names("Fixed") and not errors:
            lines.append(f"A fix can change the outputs. {HOW_TO_COMPARE}")
        out_of_sight = self._names("Out of sight, so perhaps not fixed")
        present = {finding.name for after in self.afters for finding in after.diagnosis.without_bisections}
        earlier_models = [] if self.is_one_model else names_of(self.earlier.models)
        later_models = [] if self.is_one_model else names_of(self.report.models)
        return Changes(
            fixed=sorted(self._names("Fixed") - out_of_sight - present),  # Only once no function has it.
            new=sorted(self._names("New")),
            remaining=sorted(self._names("Still there") | self._names("No longer needs attention")),
            out_of_sight=sorted(out_of_sight),
            came=list(without(later_models, earlier_models)),
            went=list(without(earlier_models, later_models)),
            output_error=max(errors, default=None),
            lines=[*(lines or ["Nothing that we compare has changed."]), *self.caveats()],
        )

    def _names(self, fate: Fate) -> set[str]:
        return set(flatten(diff.fates[fate] for diff in self.diffs))

    def _output_changes(self, outputs: BaselineOutputs) -> dict[FunctionDiff, OutputChange]:
        changes = {}
        for diff in self.diffs:
            benchmark = diff.after.diagnosis.benchmark
            if benchmark and diff.kinship != "new":
                units = benchmark.recommended or benchmark.fastest
                changes[diff] = outputs.compare(diff.before.method, diff.after.method, units)
        return changes


# ---- 24. Gates -------------------------------------------------------------------------------------------------------


@dataclass
class ShareGate:
    """Judges --min_ane or --min_ane_compute, for each function of a model on its own."""

    flag: str
    minimum: float
    measure: Callable[[AneShare], float | None]
    allows_static: bool

    def judge(self, model: ModelResult, findings: Findings) -> GateResult:
        flag = f"{self.flag} {self.minimum:g}"
        functions = findings.by_model[model]
        judged = [diagnosis for diagnosis in functions if diagnosis.has_heavy_ops] or functions
        results = list(filter(None, map(self._of_function, judged)))
        if (obstacle := self._obstacle(model, functions)) or not results:
            return GateResult(flag, "can't judge", f"{model.name}: {obstacle or 'It has no work to count.'}", True)
        texts = group_by(results, lambda result: result[0])
        outcome = min(texts, key=get_args(Outcome).index)
        sentences = [first_few((text for _, text in texts[outcome]), separator=" ")]
        judged_methods = {diagnosis.method for diagnosis in judged}
        if passed_over := [method.name for method in model.methods if method not in judged_methods]:
            sentences.append(f"We passed over {first_few(passed_over, 8)}, with no heavy op.")
        sentences += [Unchecked.names(findings.unchecked_in(model) + findings.skipped), *findings.incomplete_files()]
        return GateResult(flag, outcome, spaced(*sentences))

    def _obstacle(self, model: ModelResult, functions: list[Diagnosis]) -> str | None:
        if gap := first_of(gap for diagnosis in functions for gap in diagnosis.unchecked if gap.leaves_no_result):
            return gap.text
        if not self.allows_static and any(graph.ops and not graph.is_planned for graph in model.graphs):
            return "There is no plan from Core ML for all of it. To gate on the static check, add --static."
        if model.machine.lacks_ane and any(graph.is_placed for graph in model.graphs):
            return "This Mac has no ANE. Use Apple silicon, or add --static."
        return None

    def _of_function(self, diagnosis: Diagnosis) -> tuple[Outcome, str] | None:
        """None for a function with no work to count."""
        method = diagnosis.method
        counts = AneShare(method)
        share = self.measure(counts)
        if share is None and method.has_unknown_work:
            return self._of_unknown_work(diagnosis, counts)
        if share is None and method.outside:
            return "not met", f"{method.label} runs outside Core ML."
        if share is None:
            return None
        text = self._text(counts, share)
        if self._falls_short(share):
            return "not met", text
        if fault := self._fault(diagnosis):
            return "not met", fault
        if self._falls_short(self.measure(AneShare(method, diagnosis.at_stake)) or 0):
            gaps = (gap.text for gap in diagnosis.unchecked if gap.at_stake)
            return "can't judge", spaced(f"In {method.label}, what is unknown could change the outcome.", *gaps)
        if any(feature.is_unbounded for graph in method.graphs for feature in graph.inputs):
            text += " That is at its default shape, since a range has no upper bound."
        return "met", text

    def _of_unknown_work(self, diagnosis: Diagnosis, counts: AneShare) -> tuple[Outcome, str]:
        """Without the sizes, the share is known only if it is none or all."""
        label = diagnosis.method.label
        if self.minimum and not counts.of_heavy_ops():
            return "not met", f"In {label}, no heavy op runs on the ANE."
        if fault := self._fault(diagnosis):
            return "not met", fault
        if not self.minimum:
            return "met", f"In {label}, the size of the work is unknown, but any share will do."
        if not diagnosis.at_stake and counts.on_ane.issuperset(diagnosis.ops.without_normal):
            return "met", f"In {label}, by Core ML's plan, all of the work will run on the ANE."
        gaps = (gap.text for gap in diagnosis.unchecked if gap.name == "tensor sizes")
        return "can't judge", spaced(f"In {label}, the size of the work is unknown.", *gaps)

    @staticmethod
    def _fault(diagnosis: Diagnosis) -> str | None:
        """What a run showed that outweighs any share."""
        label = diagnosis.method.label
        if any(graph.has_failed_with_ane for graph in diagnosis.method.graphs):
            return f"Core ML failed on {label} with the ANE allowed, so its share can't be relied on."
        if "fallback" in diagnosis.evidence:
            return f"A measurement showed that {label} fell back from the ANE."
        return None

    def _falls_short(self, share: float) -> bool:
        return 100 * share < self.minimum - 1e-9

    def _text(self, counts: AneShare, share: float) -> str:
        method = counts.method
        ops = method.ops
        is_planned = all(graph.is_planned for graph in method.graphs)
        amount = f"{percent(share)} of the {'estimated cost' if ops.cost else 'FLOPs'}"
        warning = ""
        if self.measure is AneShare.of_ops:
            amount = f"{len(counts.on_ane):,} of {plural(len(ops) + len(method.outside), 'op')} ({percent(share)})"
            if (work := counts.of_work()) is not None and work < 0.5 <= share:
                warning = f"They are only {percent(work)} of the work, which --min_ane_compute would judge."
        if is_planned:
            return spaced(f"In {method.label}, by Core ML's plan, {amount} will run on the ANE.", warning)
        result = f"In {method.label}, by our static check, {amount} can run on an M4's ANE."
        return spaced(result, warning, *self._older_chips(counts, share))

    def _older_chips(self, counts: AneShare, share: float) -> Iterator[str]:
        """A static gate is for an M4. Say where an older chip, which can run less, would not meet it."""
        short = {}
        for chip in M4.older:
            older_share = self.measure(counts.on_chip(chip))
            if older_share is not None and older_share < share and self._falls_short(older_share):
                short[chip] = percent(older_share)
        for amount, chips in group_by(short, short.__getitem__).items():
            yield f"On an {listing(chips, 'or')}, only {amount} can, which this gate does not judge."


def judge_regression(comparison: Comparison | None, findings: Findings) -> GateResult:
    """It is met only if every function of the baseline has a successor that could be compared, and none is worse."""
    result = partial(GateResult, "--no_regression")
    if comparison is None:
        return result("can't judge", "The baseline could not be read.", is_error=True)
    absences = list(comparison.absences())
    context = [*comparison.caveats(), Unchecked.names(findings.unchecked), *findings.incomplete_files()]
    if worse := comparison.each(lambda diff: diff.worse):
        return result("not met", spaced(*worse, *absences, *context))
    obstacles = comparison.each(lambda diff: filter(None, [diff.obstacle]))
    if len(obstacles) == len(comparison.diffs):
        return result("can't judge", spaced("Nothing could be compared.", *obstacles[:3], *absences), is_error=True)
    if obstacles:
        return result("can't judge", spaced("Not everything could be compared.", *obstacles[:3], *absences))
    if doubts := absences + comparison.each(lambda diff: diff.doubts):
        return result("can't judge", spaced(*doubts, "If you accept that, save a new baseline.", *context))
    sentences = ["No function is worse than in the baseline."]
    if possible := unique(flatten(diff.newly_possible for diff in comparison.diffs)):
        sentences.append(f"New possible {agree(len(possible), 'finding', 'findings')}: {'; '.join(possible)}.")
    return result("met", spaced(*sentences, *context))


def judge_gates(findings: Findings, comparison: Comparison | None, options: Options) -> Iterator[GateResult]:
    minimums = {"--min_ane": options.min_ane, "--min_ane_compute": options.min_ane_compute}
    for model in findings.report.models:
        for (flag, minimum), measure in zip(minimums.items(), (AneShare.of_ops, AneShare.of_work), strict=True):
            if minimum is not None:
                yield ShareGate(flag, minimum, measure, options.static).judge(model, findings)
    if options.no_regression and findings.report.models:
        yield judge_regression(comparison, findings)


# ---- 25. Rendering ---------------------------------------------------------------------------------------------------

# What the default report shows, so that it fits on a screen.
TOP_OP_TYPES = 8  # Those with an op off the ANE are all shown too, unless one cause holds nearly every op.
NEARLY_EVERY_OP = 0.8
TOP_DEVICE_BLOCKS = 3  # Markdown folds the device lines of more graphs away. The table of op types adds them up.

# -- What a page is made of


Lines = list[str]  # Sentences, one to a line. In Markdown, one is a paragraph and several are a list.


class Verbatim(Lines):
    """Lines that are shown as they are, in a code block."""


@dataclass
class Table:
    """Rows of cells, each cell under the title of its column. A cell may be None, or left out."""

    rows: Sequence[Mapping[str, str | None]]

    def __bool__(self) -> bool:
        return bool(self.rows)

    def columns(self) -> Iterator[tuple[bool, list[str]]]:
        """Each column that is not empty: whether it has numbers, and its title and cells."""
        for title in unique(flatten(self.rows)):
            cells = [row.get(title) or "" for row in self.rows]
            if any(cells):
                yield any(re.fullmatch(r"[<>]?[\d,.]+[%x]?", cell) for cell in cells), [title, *cells]


# Findings by number: a title, and lines such as "Why" by their labels. One that is told in a single line has none.
Entries = dict[int, tuple[str, dict[str, str]]]


Block = Lines | Table | Entries


class Section(NamedTuple):
    """Some blocks under one heading."""

    title: str | None
    blocks: Sequence[Block]
    folded: bool = False  # In Markdown.
    flush: bool = False  # In text, it has no heading and no indent.


# -- From the findings to sections


class OpsView:
    """Each graph's ops, counted by device or listed one by one. It needs no findings."""

    @classmethod
    def devices(cls, graphs: list[Graph], show_non_ane: bool) -> Section:
        """For a plan, these are byte for byte the lines of ExecuTorch's script of the same name."""
        lines = []
        for graph in graphs:
            if rows := [row and f"  {row}" for row in cls._device_lines(graph, show_non_ane)]:
                lines += ["", f"=== {graph.label} ===", *rows]
        return Section("Devices", [Verbatim(lines[1:])], folded=len(graphs) > TOP_DEVICE_BLOCKS, flush=True)

    @staticmethod
    def _device_lines(graph: Graph, show_non_ane: bool) -> Iterator[str]:
        every = graph.ops
        placed = every.placed
        for device in DEVICES:
            if count := len(placed.on(device)):
                yield f"{device}: {count:5d} / {len(placed)} ({100.0 * count / len(placed):5.1f}%)"
        if graph.is_planned and not placed:
            yield "(no dispatched operations found)"
        off_ane = placed.off_ane if graph.is_planned else every.refused
        if show_non_ane and off_ane:
            yield from ["", "Non-ANE op types:"] if graph.is_planned else ["Refused op types:"]
            for name, count in Counter(op.operator or op.type for op in off_ane).most_common():
                yield f"  {count:5d}  {name}"

    @staticmethod
    def every_op(graph: Graph) -> Section:
        rows = []
        for number, op in enumerate(graph.ops, 1):
            reason = op.core_ml_message or op.detail or op.reason
            if graph.is_planned and op.reason_source == "rules":
                reason = f"Likely: {reason}"
            cells = {
                "No.": str(number),
                "Op": op.type,
                "Output": op.output,
                "Tensor": op.tensor,
                "Device": op.device or ("-" if graph.is_planned else None),
                "Forecast": op.forecast,
                "Cost": None if op.cost is None else percent(op.cost),
                "Needs chip": op.needs_chip,
                "Module": op.module,
                "Why it can't run on the ANE": reason,
            }
            rows.append(cells)
        return Section(f"Every op of {graph.label}", [Table(rows)], folded=True)


@dataclass
class StaticView:
    """What a static check has in place of the device lines: how much can run on the ANE of each chip."""

    diagnoses: list[Diagnosis]

    def blocks(self) -> Iterator[Block]:
        rows = []
        forecasts: Lines = []
        for diagnosis in self.diagnoses:
            graphs = [graph for graph in diagnosis.method.graphs if graph.ops.judged and not graph.is_planned]
            name = diagnosis.method.name if len(self.diagnoses) > 1 else None
            if graphs:
                rows += [{"Function": name, **row} for row in self._rows(graphs, diagnosis.at_stake)]
                forecasts += self._forecast(graphs, name)
        yield Table(rows)
        yield forecasts

    @staticmethod
    def _rows(graphs: list[Graph], at_stake: list[Op]) -> Iterator[dict[str, str]]:
        """One row for the M4, and one more for each older chip that differs from the next."""
        every = Tally.of(graphs)
        measure = WorkMeasure(graphs, every)
        able = {M4.name: AneShare.able_in(graphs)}
        for chip in reversed(M4.older):
            able[chip] = able[M4.name].without(AneShare.lost_on(chip, graphs))
        for chips in group_by(able, lambda chip: len(able[chip])).values():
            ops = able[chips[0]]
            bound = "at most " if ops != ops.without(at_stake) else ""
            row = {"Can run on the ANE": ", ".join(reversed(chips)), "Ops": f"{bound}{len(ops):,} of {len(every):,}"}
            if measure.unit:
                row[measure.unit] = bound + percent(measure.share(ops))
            yield row

    @staticmethod
    def _forecast(graphs: list[Graph], function: str | None) -> Iterator[str]:
        """It is told only where Core ML would leave much work on the CPU that the ANE can run."""
        forecasts = list(filter(None, map(Forecast.of, graphs)))
        every = Tally.of(graphs)
        passed_over = AneShare.able_in(graphs).forecast_on("CPU")
        if len(forecasts) < len(graphs) or (passed_over.flops_share(every) or 0) < MUCH_WORK:
            return
        on_ane = every.forecast_on("ANE")
        outcome = "keep it all on the CPU"
        if on_ane:
            outcome = f"put only {percent(on_ane.flops_share(every) or 0)} of the FLOPs on the ANE"
        if any(forecast.is_held_back_by_refusals for forecast in forecasts):
            reason = "switching devices around the ops that the ANE can't run costs more than it saves"
        elif any(forecast.is_close_call for forecast in forecasts):
            reason = "by our rough estimates the CPU is about as fast for this work"
        else:
            reason = "there is too little work to be worth a switch to the ANE"
        yield f"{join_given(' of ', 'Our forecast', function)} for an M4: Core ML may {outcome}, since {reason}."


class ModelView:
    """Where the ops of one model run. To add a line below the findings, yield it from `details`."""

    def __init__(self, model: ModelResult, findings: Findings, show_ops: bool) -> None:
        self.model = model
        self.findings = findings
        self.diagnoses = findings.by_model[model]
        self.placed = [graph for graph in model.graphs if graph.is_placed]
        self.attention = NEEDS_ATTENTION.pick(list_findings(self.diagnoses))
        self.show_ops = show_ops

    def tables(self) -> list[Block]:
        return [*StaticView(self.diagnoses).blocks(), self._type_table()]

    def details(self) -> Iterator[str]:
        model = self.model
        yield from (gap.text for gap in self.findings.unchecked_in(model))
        yield from self._missing_plans()
        if model.graphs and all(graph.internal.had_no_symptom for graph in model.graphs):
            yield (
                "--bisect had no symptom to search for. It leaves out timeouts and failures that CPU_ONLY has too, and"
                " sees a fault at a load or a prediction only with --benchmark."
            )
        if self.show_ops or not model.graphs:
            yield from self._steps()
        if names := unique(flatten(graph.extracted for graph in model.graphs)):
            yield f"--extract kept {first_few(names, 6)}."

    def _missing_plans(self) -> Iterator[str]:
        unplanned = [graph for graph in self.model.graphs if graph.no_plan]
        for reason, graphs in group_by(unplanned, lambda graph: graph.no_plan).items():
            if len(self.model.graphs) > 1:
                yield f"No plan for {first_labels(graph.short_label for graph in graphs)}: {reason}"
            else:
                yield f"No plan: {reason}"

    def _steps(self) -> Iterator[str]:
        for method in self.model.methods:
            if method.outside or len(method.steps) > 1:  # A method that is a single partition reads like a package.
                steps = ((step.graph and step.graph.part) or step.name for step in method.steps)
                yield f"The steps of {method.name} are: {first_few(steps, 100, ' > ')}"

    def _type_table(self) -> Table:
        every = Tally.of(self.placed).placed or Tally.of(self.model.graphs)
        measure = WorkMeasure(self.placed or self.model.graphs, every)
        able = AneShare.able_in(self.model.graphs)
        off_ane = every.without(able).where(lambda op: op.device or op.ane_supported is not None)
        links = self._links()
        is_off = set(off_ane).__contains__
        rows = []
        for name, ops in self._type_groups(every, measure, self._standing_out(every, off_ane, links)).items():
            off = ops.where(is_off)
            numbers = sorted({links[op] for op in off.without_normal if op in links})
            link = join_given(", ", *map(str, numbers), "normal on CPU" if off.normal else None)
            rows.append(self._row(name, ops, off, measure) | {"Finding": link})
        return Table(rows)

    @staticmethod
    def _standing_out(every: Tally, off_ane: Tally, links: dict[Op, int]) -> set[Op]:
        """The ops that earn their type a row: those off the ANE, unless one cause holds nearly every op."""
        if not off_ane or len(off_ane) < NEARLY_EVERY_OP * len(every):
            return set(off_ane)
        ((main_cause, _),) = Counter(map(links.get, off_ane)).most_common(1)
        return {op for op in off_ane if links.get(op) != main_cause}

    def _type_groups(self, every: Tally, measure: WorkMeasure, standing_out: set[Op]) -> dict[str, Tally]:
        """The op types by their share of the work. The light ones are summed up in a last group."""
        by_type = every.split(lambda op: op.type)
        ranked = sorted(by_type, key=lambda name: (-measure.share(by_type[name]), -len(by_type[name])))
        groups = {}
        for place, name in enumerate(ranked):
            if self.show_ops or place < TOP_OP_TYPES or not standing_out.isdisjoint(by_type[name]):
                groups[name] = by_type[name]
        if others := without(ranked, groups):
            groups[f"({plural(len(others), 'other')})"] = Tally(flatten(by_type[name] for name in others))
        return groups

    def _links(self) -> dict[Op, int]:
        """The number of the cause that keeps each op off the ANE. One about the whole model comes second."""
        own: dict[Op, int] = {}
        of_whole_model: dict[Op, int] = {}
        for number, finding in enumerate(self.findings.listed, 1):
            if isinstance(finding, Cause):
                links = of_whole_model if finding.kind == "excluded" else own
                for op in flatten(part.held_ops for part in finding.parts):
                    links.setdefault(op, number)
        return of_whole_model | own

    def _row(self, name: str, ops: Tally, off_ane: Tally, measure: WorkMeasure) -> dict[str, str]:
        counts = {"Count": ops, "Can't run on ANE": off_ane} if ops.judged else {"Count": ops}
        if self.placed:
            counts = {device: ops.on(device) for device in DEVICES if device != "unknown" or ops.on(device)}
        row = {"Op type": name} | {title: f"{len(part):,}" for title, part in counts.items()}
        if measure.unit:
            row[as_sentence(measure.unit).rstrip(".")] = percent(measure.share(ops))
        return row

    def summary_row(self) -> dict[str, str]:
        graphs = self.model.graphs
        every = Tally.of(graphs)
        sources = {"plan": "Core ML's plan", "recorded": "recorded plan", "static": "static check"}
        is_placed = self.placed == graphs and every.placed  # The count of a part would mislead.
        return {
            "Model": self.model.name,
            "Result from": " + ".join(sorted({sources[graph.source] for graph in graphs})),
            "Size": "" if self.model.size_bytes is None else size_text(self.model.size_bytes),
            "Ops": f"{len(every):,}",
            "On ANE": f"{len(every.on('ANE')):,}" if is_placed else "",
            "Can't run on ANE": f"{len(every.without_normal.refused):,}" if every.judged else "",
            "Needs attention": first_few(names_of(self.attention), 2),
            "Not checked": ", ".join(names_of(self.findings.unchecked_in(self.model))),
        }


class FindingsView:
    """The causes, precision risks, suspects and notes, each in proportion to how much it matters."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.report = findings.report
        self.numbers = {finding: number for number, finding in enumerate(findings.listed, 1)}
        self.fixes: dict[str, int] = {}  # For each fix, the number of the first finding that has it.
        self.shown = self._entries(findings.attention)
        self.folded = self._entries(findings.listed[len(findings.attention) :])

    def briefs(self) -> Entries:
        """A line for each possible finding, with the start of its fix, and one that names each minor finding."""
        lines = {}
        for finding in POSSIBLE.pick(self.findings.listed):
            brief = "" if isinstance(finding, Cause) else finding.brief
            place = self._in(finding) if len(self.report.models) > 1 else ""
            lines[finding] = spaced(
                "Possible:", brief or f"{self._headline(finding)}.", first_sentence(finding.fix), place
            )
        for finding in MINOR.pick(self.findings.listed):
            lines[finding] = f"Minor: {finding.title}{self._op_types(finding)}."
        return {self.numbers[finding]: (line, {}) for finding, line in lines.items()}

    @staticmethod
    def _op_types(finding: Finding) -> str:
        """In brackets: how many ops it concerns, and their types unless its title has them."""
        ops = flatten(part.ops for part in finding.parts)
        if not ops:
            return ""
        op_types = unique(op.type for op in ops)
        if set(op_types) <= set(finding.title.split()):
            return f" ({plural(len(ops), 'op')})"
        return f" ({plural(len(ops), 'op')}: {first_few(op_types)})"

    def _in(self, finding: Finding) -> str:
        """The graphs that have a finding, unless all do."""
        is_everywhere = finding.advice is OUTSIDE or len(finding.graphs) == len(self.report.graphs)
        return "" if is_everywhere else f"(In {self.report.where(finding.graphs)}.)"

    def _entries(self, findings: list[Finding]) -> Entries:
        entries = {}
        for finding in findings:
            details = {"Where": spaced(finding.detail, self._in(finding)), "Why": finding.advice.why}
            if isinstance(finding, Cause) and finding.costliest and not finding.is_searched:
                details = {"Where": self._where(finding), "Why": self._why(finding), "Cost": self._cost(finding)}
            entries[self.numbers[finding]] = self._headline(finding), details | {"Fix": self._fix(finding)}
        return entries

    def _headline(self, finding: Finding) -> str:
        """The title, with the size."""
        if finding.is_searched:
            return finding.title
        facts = []
        if isinstance(finding, Cause) and finding.costliest:
            own_count = sum(len(part.own_ops) for part in finding.parts)
            helpers = finding.op_count - own_count
            facts.append(
                join_given(" and ", plural(own_count, "op"), plural(helpers, "supporting op") if helpers else "")
            )
            facts += self._share(finding)
        elif finding.advice in CHIPS_BY_ADVICE:
            facts += [plural(len(finding.ops), "op"), *self._share(finding)]
        if finding.interruptions and (finding.is_refusal or finding.advice in (OUTSIDE, *CHIPS_BY_ADVICE)):
            facts.append(f"interrupts the ANE {times(finding.interruptions)}")
        return f"{finding.title} ({'; '.join(facts)})" if facts else finding.title

    def _share(self, finding: Finding) -> Iterator[str]:
        graph = finding.graph
        unit = WorkMeasure([graph], graph.ops).unit
        if unit and not graph.method.has_unknown_work:
            function = graph.method.name if len(self.findings.by_model[graph.model]) > 1 else ""
            yield join_given(" of ", percent(finding.work), f"the {unit}", function)

    def _fix(self, finding: Finding) -> str:
        fix = finding.fix
        first = self.fixes.setdefault(fix, self.numbers[finding])
        if fix and first != self.numbers[finding]:
            return f"The same as for {first}."
        if isinstance(finding, Cause) and (risks := finding.risks):
            return (
                f"{fix} Take care: once these ops are fp16, {listing(as_clause(risk.advice.title) for risk in risks)}."
            )
        return fix

    def _where(self, cause: Cause) -> str:
        first = cause.costliest[0]
        text = cause.graph.place(first)
        if 1 < len(cause.own_ops) == len(cause.graph.ops.without_normal):
            text = f"every op, such as {text}" if first.rule == cause.name else "every op"
        elif others := set(cause.own_ops) - {first}:
            numbers = (str(number) for number, op in enumerate(cause.graph.ops, 1) if op in others)
            text += f"; also {agree(len(others), 'op', 'ops')} {first_few(numbers, 4)}"
        if graph := self.report.where([cause.graph]):
            text = f"In {graph}: {text}"
        if len(cause.graphs) > 1:
            text += f". Also in {self.report.where(cause.graphs[1:])}"
        return f"{text}."

    def _why(self, cause: Cause) -> str:
        if cause.detail:
            return cause.detail
        sentences = [as_sentence(f"Core ML says: {message}") for message in cause.messages[:2]]
        example = cause.costliest[0]
        detail = example.detail if RULES_BY_NAME.get(example.rule or "") is cause.advice else None
        if detail or not example.core_ml_message:
            sentences.append(as_sentence(detail or cause.advice.why))
        if cause.advice in SIZE_RULES and cause.graph.flexible_inputs:
            sentences.append(f"That is at the default shape, {cause.graph.default_shapes}.")
        guess = "Core ML itself gave no reason." if cause.is_guess else None
        return spaced(*sentences, self._origin(cause), guess)

    @staticmethod
    def _origin(cause: Cause) -> str | None:
        inputs = first_few(cause.depends_on)
        if cause.origin == FROM_CONSTANTS:
            return "Its result depends on no input."
        if cause.origin == FROM_SHAPE:
            flexible = cause.graph.flexible_inputs
            culprits = [feature for feature in flexible if feature.name in cause.depends_on] or flexible
            signatures = first_few(feature.signature for feature in culprits)
            return f"The model takes {signatures}." if signatures else None
        if cause.origin == FROM_INPUT and inputs:
            return f"It comes from the {agree(len(cause.depends_on), 'input', 'inputs')} {inputs}."
        if cause.origin == FROM_FLOATS:
            return f"The integers are made from floats that depend on {inputs}."
        if cause.origin not in (None, FROM_INPUT, cause.costliest[0].type):
            return f"It comes from an earlier {cause.origin} op."
        return None

    @staticmethod
    def _cost(cause: Cause) -> str:
        if not cause.route_ms:
            return ""
        before, after = map(three_digits, cause.route_ms)
        return (
            f"By Core ML's estimates, having these ops on the ANE would take a prediction from {before} to {after} ms."
        )


class MeasurementsView:
    """The sections of --benchmark, --power and --trace."""

    TRACE_HINTS = (
        "Look at the Neural Engine track: a gap inside a prediction is time spent off the ANE.",
        "In an ML program's call stacks, E5RT::Ops::BnnsCpuInferenceOperation is the CPU, and"
        " E5RT::Ops::MpsGraphInferenceOperation the GPU.",
        "In a neural network's, Espresso::BNNSEngine is the CPU, Espresso::MPSEngine the GPU, and"
        " H11ANEServicesThread the ANE.",
    )

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.report = findings.report
        self.summed = flatten(unique(benchmark.parts) for benchmark in findings.benchmarks if benchmark.is_sum)

    def sections(self) -> Iterator[Section]:
        title = "Compute Unit Comparison" if self.findings.benchmarks else "Xcode's times"
        whole = [measurement for measurement in self.report.measurements if measurement not in self.summed]
        yield Section(title, [*self.timings(whole), *self._sums(), list(self._remarks())])
        yield Section("Power Check", list(self._power()))
        yield Section(None, [[f"Warning: {text}" for text in self.findings.warnings]])
        if trace := self.report.trace:
            opening = f"It was recorded with {trace.template}. Open it in Instruments: `open {shlex.quote(trace.path)}`"
            yield Section("Trace", [[TRACE_WARNING, opening, *self.TRACE_HINTS]])

    @staticmethod
    def _inputs(measurement: Measurement) -> str:
        inputs = [name + shape_text(shape) if shape else name for name, shape in measurement.timed_inputs.items()]
        return first_few(inputs, 8) or "no inputs"

    def _power(self) -> Iterator[Block]:
        for measurement in self.report.measurements:
            if power := measurement.power:
                yield [f"{measurement.label}, under {power.compute_units.upper()} with {self._inputs(measurement)}"]
                rows = []
                for state, readings in {"Idle": power.idle_mw, "Predicting": power.busy_mw}.items():
                    if readings:
                        cells = {f"{device} mW": f"{readings[device]:,.0f}" for device in DEVICES if device in readings}
                        rows.append({"Whole Mac": state, **cells})
                yield Table(rows)
                yield [self.findings.power[measurement].text]

    def timings(self, measurements: list[Measurement]) -> Iterator[Block]:
        for measurement in measurements:
            if measurement.timings:
                yield [self._caption(measurement)]
                yield self._timing_table(measurement.timings)

    def _sums(self) -> Iterator[Block]:
        for benchmark in self.findings.benchmarks:
            if benchmark.is_sum:
                yield [f"{benchmark.method.label}, as the sum of its Core ML partitions:"]
                yield self._timing_table(benchmark.timings)
        if any(benchmark.method.outside for benchmark in self.findings.benchmarks):
            yield ["The steps outside Core ML are not timed, so the app will take longer."]

    def _caption(self, measurement: Measurement) -> str:
        method = measurement.graphs[0].method
        label = f"{method.label}, the whole pipeline" if method.is_pipeline else measurement.label
        first = measurement.timings[0]
        if first.is_xcodes:
            caption = f"Xcode timed {label} in {plural(len(first.runs_ms), 'run')}."
            if first.loads_ms:
                caption += f" The median load took {three_digits(median(first.loads_ms))} ms."
            return caption
        caption = f"{label}, timed with {self._inputs(measurement)}"
        if runs := max(len(timing.runs_ms) for timing in measurement.timings):
            by_wall = any(timing.clock == "wall" for timing in measurement.timings)
            clock = "the wall clock" if by_wall else "Core ML's clock"
            caption += f" in {plural(runs, 'run')} each, by {clock}"
        if any(timing.outputs for timing in measurement.timings):
            caption += ", on made-up values" if measurement.made_up_inputs else ", on your values from --inputs"
        return f"{caption}:"

    @staticmethod
    def _timing_table(timings: list[Timing]) -> Table:
        best = min((timing.ms for timing in timings if timing.ms), default=1)
        rows = []
        for timing in timings:
            times = {"Median": timing.median_ms, "Min": timing.min_ms, "Max": timing.max_ms, "Load": timing.load_ms}
            row = {"Compute units": timing.compute_units.upper()}
            row |= {f"{name} ms": "" if ms is None else three_digits(ms) for name, ms in times.items()}
            row["Relative"] = f"{timing.ms / best:.2f}x" if timing.ms else ""
            if timing.output_reference == timing.compute_units:
                row["Output error"] = "(reference)"
            elif timing.output_error is not None:
                row["Output error"] = f"{timing.output_error:,.1%}"
            else:
                row["Output error"] = "NaN or infinity" if timing.has_bad_outputs else ""
            rows.append(row | {"Failed because": timing.error})
        return Table(rows)

    def _remarks(self) -> Iterator[str]:
        for benchmark in self.findings.benchmarks:
            if not benchmark.fastest:
                continue
            line = f"Fastest Config: {benchmark.fastest.upper()}"
            if benchmark.speedup_over_all and benchmark.fastest != "all":
                line += f" ({benchmark.speedup_over_all:.2f}x faster than ALL)"
            if len(self.findings.benchmarks) > 1:
                line += f" for {benchmark.method.label}"
            if benchmark.ran[benchmark.fastest].has_bad_outputs:
                line += ", but its outputs may be wrong"
            yield line
            yield from (observation.text for observation in benchmark.observations)
            yield from filter(None, [benchmark.recommendation])


class AboutView:
    """The models, the machine and the command."""

    @classmethod
    def machine_lines(cls, report: Report) -> Iterator[str]:
        users = group_by(report.models or [ModelResult("", machine=report.machine)], cls._machine)
        for text, models in users.items():
            whose = f" of {first_few(names_of(models))}" if len(users) > 1 else ""
            yield f"Machine{whose}: {text}; {PROGRAM} {report.version}"

    @staticmethod
    def _machine(model: ModelResult) -> str:
        machine = model.machine
        hardware = [machine.device, machine.os, machine.chip]
        if machine.memory_bytes:
            hardware.append(f"{machine.memory_bytes / 2**30:.0f} GB")
        if machine.macos:
            hardware.append(spaced(f"macOS {machine.macos}", machine.build and f"({machine.build})"))
        else:
            hardware.append(machine.system)
        flags = {"virtual machine": machine.virtual, "Rosetta": machine.rosetta, "no ANE": machine.lacks_ane}
        hardware += [flag for flag, holds in flags.items() if holds]
        units = first_of(filter(None, (graph.compute_units for graph in model.graphs)))
        recorded_from = first_few(unique(filter(None, (graph.recorded_from for graph in model.graphs))))
        return join_given(
            "; ",
            join_given(", ", *hardware) or "not recorded",
            units and f"planned for {units}",
            recorded_from and f"recorded by Xcode from {recorded_from}",
            machine.coremltools and f"coremltools {machine.coremltools}",
        )

    @classmethod
    def model_lines(cls, report: Report) -> Iterator[str]:
        """What several models have in common is said once. Their sizes are in the summary."""
        facts = {model: unique(filter(None, cls._facts(model))) for model in report.models}
        if len(facts) == 1:
            ((model, own),) = facts.items()
            size = [] if model.size_bytes is None else [size_text(model.size_bytes)]
            if size or own:
                yield f"Model: {first_few([*size, *own], 10, '; ')}"
            return
        shared = common_items(facts.values())
        if shared:
            yield f"All models: {first_few(shared, 10, '; ')}"
        for own_facts, models in group_by(facts, lambda model: without(facts[model], shared)).items():
            if own_facts:
                yield f"{first_few(names_of(models))}: {first_few(own_facts, 10, '; ')}"

    @staticmethod
    def _facts(model: ModelResult) -> Iterator[str | None]:
        if weights := unique(flatten(graph.weights for graph in model.graphs)):
            yield f"weights {first_few(weights, separator=' + ')}"
        for graph in model.graphs:
            yield graph.opset and f"opset {graph.opset}"
            if converter := join_given(", ", *graph.converter, graph.export_route):
                yield f"converted with {converter}"
            yield graph.app_compute_units and f"compute_units={graph.app_compute_units}"

    @staticmethod
    def interface_lines(report: Report) -> Iterator[str]:
        """The inputs, states and outputs of each method."""
        methods = [method for method in report.methods if method.graphs]
        for method in methods:
            whose = f" of {method.label}" if len(methods) > 1 else ""
            groups = {
                "Inputs": [feature.signature for feature in method.graphs[0].inputs if not feature.is_state],
                "States": [feature.signature for graph in method.graphs for feature in graph.states],
                "Outputs": method.graphs[-1].outputs,
            }
            for title, texts in groups.items():
                if texts:
                    yield f"{title}{whose}: {first_few([f'`{text}`' for text in texts], 6)}"

    @classmethod
    def section(cls, report: Report) -> Section:
        lines = [*cls.model_lines(report), *cls.interface_lines(report)]
        if report.machine.python:
            lines.append(f"Python {report.machine.python}")
        command = Verbatim([report.command] if report.command else [])
        return Section("Model and command", [lines, command], folded=True)


class Page:
    """The order of the sections, in text and Markdown alike: the verdict, the counts, the times, the findings."""

    def __init__(self, findings: Findings, options: Options) -> None:
        self.findings = findings
        self.report = findings.report
        self.options = options
        self.is_text = options.format == "text"
        self.is_long = options.show_ops or not self.is_text  # Text can't fold details away, so it leaves them out.
        self.models = [ModelView(model, findings, options.show_ops) for model in self.report.models]
        self.details = {view: list(view.details()) for view in self.models}
        self.shared_details = common_items(self.details.values())

    def sections(self) -> Iterator[Section]:
        report = self.report
        yield from self._answer()
        yield from self._counts()
        measurements = MeasurementsView(self.findings)
        yield from measurements.sections()
        if report.changes and report.baseline:
            yield Section(f"Changes since {report.baseline.get('name')}", [list(report.changes.lines)])
        found = FindingsView(self.findings)
        yield Section("Findings", [found.shown, found.briefs(), list(self._caveats())])
        yield Section("Not done", [report.errors])
        if self.is_long:
            yield Section("The times of each partition", list(measurements.timings(measurements.summed)), folded=True)
            yield Section("Possible and minor findings in full", [found.folded], folded=True)
            yield AboutView.section(report)
        closing = [] if self.is_long else list(AboutView.model_lines(report))
        closing += AboutView.machine_lines(report)
        how_to_unfold = "--show_ops shows every finding in full." if found.folded and not self.is_long else ""
        if steps := spaced(how_to_unfold, *self.findings.next_steps()):
            closing.append(f"Next: {steps}")
        yield Section(None, [closing], flush=True)
        if self.options.show_ops:  # These come last, since they are what is cut to fit a comment.
            yield from map(OpsView.every_op, report.graphs)

    def _answer(self) -> Iterator[Section]:
        report = self.report
        verdict = self.findings.verdict(report.models)
        answer = [[f"Verdict: {verdict}"] if verdict else [], [f"Gate {gate.text}" for gate in report.gates]]
        devices = OpsView.devices(report.graphs, self.options.show_non_ane)
        if self.is_text and len(report.graphs) == 1 and report.graphs[0].is_planned:
            # It then opens as ExecuTorch's script does: with the graph's label, and its device lines.
            yield from (devices, Section(None, answer))
        else:
            yield from (Section(report.title if self.is_text else None, answer), devices)

    def _counts(self) -> Iterator[Section]:
        if len(self.models) == 1:
            yield Section(None, self.models[0].tables())
            return
        yield Section("Summary", [Table([view.summary_row() for view in self.models])])
        # Models of which there is the same to say share a section.
        alike: list[tuple[list[Block], list[str]]] = []
        for view in self.models:
            blocks = self._own_blocks(view)
            names = first_of(names for same, names in alike if same == blocks)
            if names is None:
                alike.append((blocks, [view.model.name]))
            else:
                names.append(view.model.name)
        for blocks, names in alike:
            title = f"Each of {first_few(names, 6)}" if len(names) > 1 else names[0]
            yield Section(title, blocks, folded=True)

    def _own_blocks(self, view: ModelView) -> list[Block]:
        lines = [self.findings.verdict([view.model]), *without(self.details[view], self.shared_details)]
        if view.attention or self.options.show_ops:
            return [lines, *view.tables()]
        return [lines]

    def _caveats(self) -> Iterator[str]:
        """What the findings leave open for every model. The rest is in each model's own section."""
        yield from (gap.text for gap in self.findings.skipped)
        yield from self.shared_details
        yield from self.findings.incomplete_files()


# -- Writers


def visible(text: str, limit: int = 2_000) -> str:
    """The text with its control characters spelt out, and cut to a length that a reader can take."""
    text = printable(text[: limit + 1])
    if len(text) <= limit:
        return text
    return text[: limit - 3] + "..."


class TextWriter:
    """Writes sections for a terminal."""

    WIDTH = 116  # Without the indent.
    WIDEST_COLUMN = 80

    @classmethod
    def write(cls, sections: Iterable[Section]) -> str:
        text = "\n".join(flatten(cls._paragraphs(section) for section in sections))
        if text.startswith("==="):  # ExecuTorch's script puts an empty line before each heading.
            return "\n" + text
        return text

    @classmethod
    def _paragraphs(cls, section: Section) -> list[str]:
        indent = "" if section.flush else "  "
        paragraphs = ["".join(f"{indent}{line}\n" for line in cls._block(block)) for block in section.blocks if block]
        if paragraphs and section.title and not section.flush:
            paragraphs[0] = f"=== {visible(section.title)} ===\n{paragraphs[0]}"
        return paragraphs

    @classmethod
    def _block(cls, block: Block) -> Iterable[str]:
        if isinstance(block, Verbatim):
            return map(printable, block)
        if isinstance(block, list):
            return flatten(cls._wrap("", line, 2) for line in block)
        return cls._table(block) if isinstance(block, Table) else cls._entries(block)

    @classmethod
    def _wrap(cls, lead: str, text: str, indent: int) -> list[str]:
        """Code in backticks stays on one line, so that it can be copied."""
        glued = re.sub(r"`[^`]*`", lambda code: code[0].replace(" ", "\0"), printable(text))
        wrapper = textwrap.TextWrapper(cls.WIDTH, lead, " " * indent, break_long_words=False, break_on_hyphens=False)
        return [line.replace("\0", " ") for line in wrapper.wrap(glued)]

    @classmethod
    def _entries(cls, entries: Entries) -> Iterator[str]:
        for number, (title, details) in entries.items():
            yield from cls._wrap(f"{number}. ", visible(title), 3)
            for label, text in details.items():
                lead = f"   {label}: ".ljust(11)
                yield from cls._wrap(lead, text, len(lead))

    @classmethod
    def _table(cls, table: Table) -> Iterator[str]:
        columns = []
        for has_numbers, texts in table.columns():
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


class MarkdownWriter:
    """Writes sections for a GitHub comment. What does not fit is cut from the end, where the details are."""

    GITHUB_LIMIT = 65_000  # A comment takes 65,536 characters; the rest is left for the user's own words.
    CUT = "*The rest was cut to fit GitHub's limit. `--json` has it all.*"

    @classmethod
    def write(cls, title: str, sections: Iterable[Section]) -> str:
        lines = [f"## CoreML Profile: {Markup.inline(title)}"]
        room = cls.GITHUB_LIMIT - len(lines[0].encode())
        closing = ""
        for line, closing_after in flatten(cls._section(section) for section in sections if any(section.blocks)):
            room -= len(line.encode()) + 1
            if room < len(closing_after):
                lines.append(f"{closing}\n\n{cls.CUT}")
                break
            lines.append(line)
            closing = closing_after
        return "\n".join(lines) + "\n"

    @classmethod
    def _section(cls, section: Section) -> Iterator[tuple[str, str]]:
        """Each line, with what would close the open markup if the text were cut after it."""
        unfold = ""
        if section.folded:
            unfold = "\n</details>"
            # GitHub reads no Markdown in a summary, and makes no mention or link inside <code>.
            yield f"\n<details><summary><code>{html.escape(visible(section.title or ''))}</code></summary>", unfold
        elif section.title:
            yield f"\n### {Markup.inline(section.title)}", ""
        for block in filter(None, section.blocks):
            yield "", unfold
            if isinstance(block, Verbatim):
                lines = list(map(visible, block))
                fence = Markup.fence("\n".join(lines), 3)
                yield from ((line, f"{fence}\n{unfold}") for line in [f"{fence}text", *lines])
                yield fence, unfold
            else:
                yield from ((line, unfold) for line in cls._block(block))
        if unfold:
            yield unfold, ""

    @classmethod
    def _block(cls, block: Block) -> Iterator[str]:
        if isinstance(block, Table):
            yield from cls._table(block)
        elif isinstance(block, dict):
            for number, (title, details) in block.items():
                yield f"{number}. **{Markup.inline(title)}**" if details else f"{number}. {Markup.inline(title)}"
                yield from (f"    - {Markup.inline(f'{label}: {text}')}" for label, text in details.items() if text)
        elif len(block) == 1:
            yield Markup.inline(block[0])
        else:
            yield from (f"- {Markup.inline(line)}" for line in block)

    @staticmethod
    def _table(table: Table) -> Iterator[str]:
        has_numbers, columns = zip(*table.columns(), strict=True)
        for index, row in enumerate(zip(*columns, strict=True)):
            cells = (Markup.inline(visible(text, 600)).replace("|", "\\|") for text in row)
            yield f"| {' | '.join(cells)} |"
            if index == 0:
                yield f"| {' | '.join('--:' if is_number else '---' for is_number in has_numbers)} |"


class JsonWriter:
    """The report in schema 1, plus its findings, which are for programs and are worked out anew on reading."""

    @classmethod
    def write(cls, report: Report, findings: Findings | None) -> str:
        saved = Schema1.write(report) | {"findings": findings and cls._findings(findings)}
        text = io.StringIO()  # dumps would hold every piece of the text at once, at several times its size.
        json.dump(saved, text, default=vars, indent=1)
        text.write("\n")
        return text.getvalue()

    @classmethod
    def _findings(cls, findings: Findings) -> dict[str, object]:
        report = findings.report
        notes = [
            finding
            for finding in findings.listed
            if not isinstance(finding, Cause) and finding.advice not in (*RISKS, *ALL_SUSPECTS)
        ]
        causes = [finding for finding in findings.all if isinstance(finding, Cause)]
        forecasts = {graph.label: Forecast.of(graph) for graph in report.graphs}
        return {
            "verdict": findings.verdict(report.models),
            "needs_attention": unique(names_of(findings.attention)),
            "causes": list(map(cls._cause, sorted(causes, key=Finding.precedence))),
            "unchecked": [{"name": gap.name, "graph": gap.label, "detail": gap.detail} for gap in findings.unchecked],
            "precision_risks": cls._warnings(findings, RISKS),
            "suspects": cls._warnings(findings, ALL_SUSPECTS),
            "notes": [cls._note_text(note, report) for note in notes] + findings.incomplete_files(),
            "comparisons": list(map(cls._benchmark, findings.benchmarks)),
            "power": {measurement.label: observation.text for measurement, observation in findings.power.items()},
            "warnings": findings.warnings,
            "close_calls": [label for label, forecast in forecasts.items() if forecast and forecast.is_close_call],
            "changes": report.changes,
            "gates": [{"flag": gate.flag, "outcome": gate.outcome, "detail": gate.detail} for gate in report.gates],
            "recommendation": list(cls._recommendation(findings)),
        }

    @classmethod
    def _recommendation(cls, findings: Findings) -> Iterator[str]:
        """What to do, in order: the measured setting, the first fixes, and what to run next."""
        settings = unique(
            spaced(benchmark.output_warning, benchmark.recommendation) for benchmark in findings.benchmarks
        )
        yield from filter(None, settings)
        fixable = [finding for finding in findings.listed if finding.importance > MINOR]
        if any(settings):  # A measured setting replaces the advice on compute units.
            fixable = [
                finding
                for finding in fixable
                if finding.advice not in (*APP_EXCLUSIONS.values(), *PLAN_EXCLUSIONS.values())
            ]
        for finding in fixable[:2]:
            where = f" in {finding.graph.label}" if len(findings.report.models) > 1 else ""
            yield f"For {finding.name}{where}: {cls._whole_fix(finding)}"
        yield from findings.next_steps()

    @staticmethod
    def _whole_fix(finding: Finding) -> str:
        risks = finding.risks if isinstance(finding, Cause) else []
        return spaced(finding.fix, *(f"{risk.title}. {risk.detail} {risk.advice.why} {risk.fix}" for risk in risks))

    @staticmethod
    def _note_text(note: Finding, report: Report) -> str:
        graphs = "" if note.advice is OUTSIDE else report.where(note.graphs)
        title = f"{note.title} (in {graphs}):" if graphs else f"{note.title}:"
        return spaced(title, note.detail, note.advice.why, f"Fix: {note.fix}")

    @classmethod
    def _cause(cls, cause: Cause) -> dict[str, object]:
        every = cause.graph.ops
        method = cause.graph.method
        total_cost = every.cost  # On macOS 14.5, a plan's costs add up to less than 1.
        return {
            "kind": cause.kind,
            "name": cause.name,
            "reasons": cause.messages or [cause.detail or cause.advice.why],
            "source": cause.source,
            "fix": cls._whole_fix(cause),
            "graph": cause.graph.label,
            "op_count": cause.op_count,
            "costliest": [replace(op, cost=op.cost and op.cost / total_cost) for op in cause.costliest],
            "origin": cause.origin,
            "depends_on": cause.depends_on,
            "graph_count": len(cause.graphs),
            "cost_share": cause.ops.work_share(every) if total_cost else None,
            "flops_share": None if cause.graph.has_unknown_flops else cause.ops.flops_share(every),
            "route_ms": cause.route_ms,
            "loss_ms": cause.loss_ms and sum(part.loss_ms or 0 for part in cause.parts),
            "weight": None if method.has_unknown_work else cause.work * (method.ops.flops or 1),
            "negligible": cause.is_refusal and cause.importance is MINOR,
            "forecast_moved": cause.forecast_moved,
        }

    @staticmethod
    def _warnings(findings: Findings, kinds: Sequence[Advice]) -> list[object]:
        notes = (note for note in findings.all if note.advice in kinds and not note.ops)
        return [
            {"name": note.name, "graph": note.graph.label, "detail": note.detail, "fix": note.fix} for note in notes
        ]

    @staticmethod
    def _benchmark(benchmark: Benchmark) -> dict[str, object]:
        verdicts = [benchmark.output_warning, *(observation.text for observation in benchmark.observations)]
        return {
            "label": benchmark.method.label,
            "timings": benchmark.timings,
            "fastest": benchmark.fastest,
            "speedup_over_all": benchmark.speedup_over_all,
            "verdicts": list(filter(None, verdicts)),
            "recommended": benchmark.recommended,
            "recommendation": benchmark.recommendation,
        }


def render(report: Report, findings: Findings | None, options: Options) -> str:
    """Without findings, as after a bug in working them out, the report still has Core ML's plan."""
    if options.format == "json":
        return JsonWriter.write(report, findings)
    if findings:
        sections = list(Page(findings, options).sections())
    else:
        sections = [OpsView.devices(report.graphs, options.show_non_ane), Section("Not done", [report.errors])]
    if options.format == "text":
        return TextWriter.write(sections)
    return MarkdownWriter.write(report.title, sections)


# ---- 26. The command and the library ---------------------------------------------------------------------------------


class Arguments:
    """The command line, to Options and back."""

    @classmethod
    def parse(cls, argv: list[str]) -> Options:
        split = argv.index("--") if "--" in argv else len(argv)
        flags = [re.sub(r"(?<=^--)[a-z_-]+", lambda flag: flag[0].replace("-", "_"), word) for word in argv[:split]]
        parser = cls._parser()
        parsed = vars(parser.parse_intermixed_args(flags))
        given = {key: value for key, value in parsed.items() if value is not None and value is not False}
        given["models"] = given.get("models", []) + given.pop("model_path")
        options = Options(**given, given=frozenset(given))
        if options.trace:
            options.trace_settings = list(takewhile(re.compile(r"\w+=").match, argv[split + 1 :]))
            options.trace_command = argv[split + 1 + len(options.trace_settings) :]
        else:
            options.models += argv[split + 1 :]
        for complaint in cls._complaints(options):
            parser.error(complaint)
        return options

    @staticmethod
    def _complaints(options: Options) -> Iterator[str]:
        about_models = {"benchmark", "power", "bisect", "plan_files", "baseline", "min_ane", "min_ane_compute"}
        needs_model = options.given & about_models or not options.trace_command
        if needs_model and not options.models:
            yield "give a MODEL, such as a .pte, .mlpackage or .mlmodelc"
        if "" in (*options.models, options.save, options.extract, options.trace, *options.plan_files, options.baseline):
            yield "a path is empty"
        if options.static and options.measurements:
            yield "--static runs no Core ML, so it can't go with --benchmark, --power, --trace or --bisect"
        if options.plan_files and (options.measurements or options.given & {"static", "compute_units"}):
            yield "--plan can't go with --static, --compute_units, --benchmark, --power, --trace or --bisect"
        if options.no_regression and not options.baseline:
            yield "--no_regression needs --baseline"
        if (options.shape or options.inputs) and not options.measurements:
            yield "--shape and --inputs need --benchmark, --power, --trace or --bisect; a plan is of the default shape"
        if options.trace and not options.trace.rstrip("/").endswith(".trace"):
            yield f"--trace needs a name that ends in .trace, such as {options.trace.rstrip('/')}.trace"

    @classmethod
    def _parser(cls) -> argparse.ArgumentParser:
        parser = argparse.ArgumentParser(
            prog=PROGRAM,
            usage="%(prog)s MODEL... [options]",
            description=__doc__,
            epilog="Each flag can also be spelt with dashes, such as --compute-units.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        percentage = cls._number(float, 0, 100, unit="%")
        seconds = cls._number(float, 0.1, 10**6)
        add = parser.add_argument
        add("models", nargs="*", metavar="MODEL", help="the model to report on")
        add("--model_path", action="append", default=[], metavar="MODEL", help="the same as MODEL")
        add(
            "--compute_units",
            choices=UNITS,
            type=str.lower,
            help="the devices that Core ML may plan with (default: cpu_and_ne)",
        )
        add("--function", metavar="NAME", help="report only on this function or .pte method")
        add("--static", action="store_true", help="only check the file, without running Core ML")
        add(
            "--plan",
            dest="plan_files",
            action="append",
            metavar="FILE",
            help="use the plan in Xcode's report or an analytics.mil (repeatable)",
        )
        add("--baseline", metavar="BEFORE", help="say what changed since a saved report or an earlier model")
        add(
            "--timeout",
            type=seconds,
            metavar="SECONDS",
            help="the time limit for each plan, timing, trace, cut or size inference (default: 900)",
        )
        add("--version", action="version", version=f"{PROGRAM} {__version__}")
        add = parser.add_argument_group("gates for CI (exit 3 if not met, and 1 if they can't judge)").add_argument
        add("--min_ane", type=percentage, metavar="PERCENT", help="require this share of the ops on the ANE")
        add("--min_ane_compute", type=percentage, metavar="PERCENT", help="require this share of the work on the ANE")
        add("--no_regression", action="store_true", help="require that nothing is worse than in --baseline")
        output = parser.add_argument_group("output")
        add = output.add_mutually_exclusive_group().add_argument
        add(
            "--markdown",
            action="store_const",
            const="markdown",
            dest="format",
            help="print Markdown, for a GitHub issue",
        )
        add("--json", action="store_const", const="json", dest="format", help="print JSON, for programs")
        add = output.add_argument
        add("--show_non_ane", action="store_true", help="list the op types that are off the ANE")
        add("--show_ops", action="store_true", help="list every op, and every finding")
        add("--save", metavar="FILE.json", help="also save the report, to give later as MODEL or --baseline")
        add("--extract", metavar="DIR", help="keep the unpacked and the compiled models in this folder")
        add = parser.add_argument_group("measurements, on a Mac").add_argument
        add("--benchmark", action="store_true", help="time each choice of compute units, and compare their outputs")
        add(
            "--warmup",
            type=cls._number(int, 0, 10**6),
            metavar="N",
            help="the untimed predictions to run first (default: 3 or more, for 1 s)",
        )
        add(
            "--iterations",
            type=cls._number(int, 1, 10**6),
            metavar="N",
            help="how many predictions to time (default: 10)",
        )
        add(
            "--shape",
            type=cls._shape,
            action="append",
            metavar="NAME=1,3,224,224",
            help="run a flexible input at this shape",
        )
        add("--inputs", metavar="FILE.npz", help="real input values, by name (default: made-up values)")
        add("--bisect", action="store_true", help="cut the model to find the op at which a failure or a fault begins")
        add("--power", action="store_true", help="measure the ANE's power draw while predicting (needs sudo)")
        add(
            "--trace",
            metavar="OUT.trace",
            help="record an Instruments trace of the predictions, or of `-- [NAME=value]... COMMAND...`",
        )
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
    def quote(options: Options) -> str:
        """The command as a report quotes it: what shaped the result, with file names in place of paths."""
        names = options.names
        words = [PROGRAM, *map(names.__getitem__, options.models)]
        planning = ("compute_units", "function", "static", "min_ane", "min_ane_compute", "no_regression", "timeout")
        for flag in (*planning, "benchmark", "warmup", "iterations", "power", "bisect"):
            value = getattr(options, flag)
            if value is True:
                words.append(f"--{flag}")
            elif value != getattr(Options, flag):
                words += [f"--{flag}", str(value).removesuffix(".0")]
        for name, shape in options.shape:
            words += ["--shape", f"{name}={shape_text(shape)[1:-1]}"]
        for plan_file in options.plan_files:
            words += ["--plan", names[plan_file]]
        paths = {"--baseline": options.baseline, "--inputs": options.inputs, "--trace": options.trace}
        for flag, path in (*paths.items(), ("--", first_of(options.trace_command))):
            if path:
                words += [flag, names[path]]
        return shlex.join(words)


@dataclass
class Outputs:
    """Where the report goes. Nothing of the user's is overwritten, and no model is written into."""

    options: Options

    def check(self) -> None:
        """Find out before the long work that an output can't be written, or would change an input."""
        options = self.options
        for flag, path in {"--save": options.save, "--trace": options.trace, "--extract": options.extract}.items():
            if path:
                self._require_outside_models(flag, path)
                if flag != "--extract":
                    self._require_new(flag, path)

    def _require_outside_models(self, flag: str, path: str) -> None:
        inputs = list(map(realpath, filter(None, (*self.options.models, self.options.baseline))))
        target = Path(realpath(path))
        for folder in (target, *target.parents):
            if os.access(folder, os.R_OK) and folder.is_dir() and any(map(folder.is_relative_to, inputs)):
                require(Format.of(folder) is FOLDER, f"{flag} would write inside {folder.name}. Choose another path.")

    def _require_new(self, flag: str, path: str) -> None:
        if lexists(path):
            raise ComputePlanError(f"{path} already exists, and {flag} never overwrites. Use a new name.")
        folder = dirname(realpath(path))
        will_be_made = self.options.extract and folder == realpath(self.options.extract)
        is_writable = isdir(folder) and os.access(folder, os.W_OK)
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


STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")  # Windows lacks the last.


class Command:
    """One run of the command."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.cleanup = ExitStack()
        self.collector = Collector(options, self.cleanup)
        self.report = self.collector.report
        self.problems = self.collector.problems
        self.earlier: Report | None = None  # That of --baseline.
        self.baseline_outputs: BaselineOutputs | None = None
        self.was_interrupted = False

    def run(self) -> int:
        Outputs(self.options).check()
        with self._on_stop_signals(signal.default_int_handler):  # So that no half-written file is left either.
            return self._run()

    def _run(self) -> int:
        findings = None
        try:
            self._collect()
            with self.problems.attempt("work out the findings"):  # It may read the outputs in our temp folder.
                findings = self._conclude()
        finally:
            with self._on_stop_signals(signal.SIG_IGN):
                self.cleanup.close()
        self.report.command = self.report.command or Arguments.quote(self.options)
        if self.report.models or self.report.trace:
            self._deliver(findings)
        gates = self.report.gates if self.options.has_gates else []  # Saved ones are only shown.
        for text in [*self.problems.texts, *(gate.text for gate in gates), *self._hints()]:
            tell(text)
        return self._status(gates)

    def _conclude(self) -> Findings:
        """Changes and gates that were saved with the report stay, unless new ones are asked for."""
        options = self.options
        report = self.report
        if options.baseline or options.has_gates:
            report.gates = []
        findings = Findings(report)
        comparison = Comparison(Findings(self.earlier), findings) if self.earlier else None
        if options.baseline:
            report.changes = comparison.changes(self.baseline_outputs) if comparison else None
        report.gates += judge_gates(findings, comparison, options)
        return findings

    def _status(self, gates: list[GateResult]) -> int:
        outcomes = {gate.outcome for gate in gates}
        if self.was_interrupted:
            return 130
        if self.problems.texts or any(gate.is_error for gate in gates):
            return 1
        if "not met" in outcomes:
            return 3
        return 1 if "can't judge" in outcomes else 0

    def _collect(self) -> None:
        try:
            self.collector.collect()
            if self.options.baseline and self.report.models:
                self._collect_baseline(self.options.baseline)
        except KeyboardInterrupt:
            self.problems.add("Interrupted, so the report has only what had finished.")
            self.was_interrupted = True

    def _collect_baseline(self, path: str) -> None:
        self.report.baseline = None
        self.report.baseline_models = []
        with self.problems.attempt("read --baseline"):
            with reading(f"--baseline {path}"):
                options = self._baseline_options(path)
            earlier = Collector(options, self.cleanup, successors=self.collector.targets)
            earlier.sizer = self.collector.sizer
            earlier.collect()
            for text in earlier.problems.errors:  # That Core ML fails on the baseline is a result, and no error.
                self.problems.add(f"In --baseline: {text}")
            if self.options.benchmark:
                self.baseline_outputs = BaselineOutputs(self.collector.targets + earlier.targets)
            if earlier.report.models:
                self.earlier = earlier.report
                name = self.options.names[path] = options.names[path]
                self.report.baseline = {"name": name, "version": earlier.report.version}

    def _baseline_options(self, path: str) -> Options:
        """An earlier model is planned and timed as the new one is, and nothing else is done with it."""
        ours = self.options
        shared = ["compute_units", "function", "timeout"]
        if ours.benchmark and Format.of(Path(path)) is not SAVED_REPORT:
            shared += ["benchmark", "warmup", "iterations", "shape", "inputs"]
        return Options(
            [path], static=ours.static or bool(ours.plan_files), **{name: getattr(ours, name) for name in shared}
        )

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

    def _deliver(self, findings: Findings | None) -> None:
        if self.options.save:
            with self.problems.attempt(f"write {self.options.save}"):
                Outputs.save(Path(self.options.save), self._render(findings, replace(self.options, format="json")))
        with self.problems.attempt("print the report"):
            Outputs.show(self._render(findings, self.options))

    def _render(self, findings: Findings | None, options: Options) -> str:
        with self.problems.attempt("write the findings"):
            return render(self.report, findings, options)
        return render(self.report, None, options)

    def _hints(self) -> Iterator[str]:
        options = self.options
        report = self.report
        has_kept = any(graph.extracted for graph in report.graphs)
        if self.collector.workspace.extract_folder and not self.problems.texts and not has_kept:
            yield "--extract had nothing to keep, since no model was unpacked or compiled."
        if options.given & {"warmup", "iterations"} and not options.measurements:
            yield "--warmup and --iterations have no effect without --benchmark, --power or --trace."
        if options.trace and exists(options.trace):  # Even a failed recording can leave one.
            yield TRACE_WARNING
        if report.trace and options.trace and dirname(options.trace):  # The report leaves out its folder.
            yield f"To see the trace, run: open {shlex.quote(options.trace)}"
        if options.format == "text" and report.graphs and sys.stderr.isatty():
            yield "To paste this into a GitHub issue, add --markdown."


def analyze_one(model_path: str | os.PathLike[str], compute_units: Any) -> list[tuple[str, str, str]]:
    """Return (function, operator name, device) for each op that Core ML places, given a ct.ComputeUnit.

    Raises ComputePlanError, a RuntimeError, where there is no plan: a static check is never returned as one.
    """
    with ExitStack() as cleanup:
        collector = Collector(Options([os.fspath(model_path)], compute_units.name.lower()), cleanup)
        collector.collect()
    graphs = [graph for graph in collector.report.graphs if graph.is_planned]
    problems = collector.problems
    only_our_extras_failed = set(problems.texts) == problems.bugs and graphs == collector.report.graphs
    if problems.texts and not only_our_extras_failed:
        raise ComputePlanError(" ".join(problems.texts))
    require(graphs, f"There is no compute plan for {model_path}: that takes a Mac, and a model with ops to place.")
    return [(graph.function, op.operator or op.type, op.device) for graph in graphs for op in graph.ops if op.device]


def __getattr__(name: str) -> Any:
    """Build ExecuTorch's _COMPUTE_UNIT_CHOICES on first use, so that importing this file stays quick."""
    if name != "_COMPUTE_UNIT_CHOICES":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    members = import_module("coremltools").ComputeUnit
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
        tell(str(error))
        return 1
    except MemoryError:
        tell("There is not enough memory to report on this model.")
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
