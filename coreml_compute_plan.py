#!/usr/bin/env python3
# /// script
# requires-python = ">=3.10,<3.14"
# dependencies = ["coremltools>=8.2", "numpy"]
# ///
# SPDX-License-Identifier: MIT
"""Show where a Core ML model's ops run, why some are off the Neural Engine (ANE), and what to change.

    python coreml_compute_plan.py model.pte                 the report
    python coreml_compute_plan.py model.pte --markdown      the same, to paste into a GitHub issue
    python coreml_compute_plan.py model.pte --benchmark     with timings under each compute unit
    python coreml_compute_plan.py before.json after.pte     a saved report beside a new one

MODEL is a .pte, .mlpackage, .mlmodelc or .mlmodel, a folder or .zip that holds some, an analytics.mil,
or a saved --json report. On a Mac (macOS 14.4 or later) the placement is Core ML's own, from MLComputePlan.
Elsewhere, or with --static, the file is only checked for ops that the ANE is known to refuse.

Exit status: 0 done, 1 something could not be done, 2 usage, 3 --min_ane not met, 130 interrupted.
"""

from __future__ import annotations

import argparse
import errno
import functools
import importlib
import importlib.util
import io
import itertools
import json
import math
import os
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
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from dataclasses import dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

__version__ = "0.1.0"
__all__ = ["ComputePlanError", "analyze_one", "main"]  # With ExecuTorch's _device_name and _COMPUTE_UNIT_CHOICES.

if sys.version_info < (3, 10):  # noqa: UP036 (the python3 that ships with macOS is 3.9)
    sys.exit("coreml_compute_plan.py needs Python 3.10 to 3.13. With uv, run `uv run coreml_compute_plan.py`.")

# ---- 1. Records ------------------------------------------------------------------------------------------------------

PROGRAM = "coreml-compute-plan"
SCHEMA = 1  # Raised only when an older release could not read a report; a new field does not raise it.
DEVICES = ("ANE", "GPU", "CPU", "unknown")
UNITS = ("all", "cpu_and_gpu", "cpu_and_ne", "cpu_only")  # In upper case, the members of ct.ComputeUnit.
UNITS_WITHOUT_ANE = ("cpu_and_gpu", "cpu_only")
ML_PROGRAM, NEURAL_NETWORK = "mlProgram", "neuralNetwork"
KINDS_WITH_OPS = (ML_PROGRAM, NEURAL_NETWORK)


class ComputePlanError(RuntimeError):
    """A failure whose message tells the user the cause and the remedy."""


@dataclass
class Op:
    """One op of a program, or one layer of a neural network. Records from here to Report are the JSON."""

    type: str
    operator: str | None = None
    output: str | None = None
    device: Literal["ANE", "GPU", "CPU", "unknown"] | None = None
    ane_supported: bool | None = None
    cost: float | None = None
    reason: str | None = None
    reason_source: Literal["coreml", "rules"] | None = None
    rule: str | None = None
    further_rules: list[str] = field(default_factory=list)  # What would still refuse it once `rule` is fixed.
    dtype: str | None = None
    shape: list[int | None] | None = None
    flops: float = 0.0
    edge: bool = False  # Put at the model's edge by the converter, and normal off the ANE.
    backend: str | None = None
    estimates_ms: dict[str, float] = field(default_factory=dict)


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


@dataclass
class Timing:
    compute_units: str
    median_ms: float | None = None
    min_ms: float | None = None
    max_ms: float | None = None
    error: str | None = None
    spread_ms: float | None = None
    load_ms: float | None = None
    runs_ms: list[float] = field(default_factory=list)
    clock: str | None = None


@dataclass
class Power:
    compute_units: str
    idle_mw: dict[str, float] = field(default_factory=dict)
    busy_mw: dict[str, float] = field(default_factory=dict)
    error: str | None = None


@dataclass
class Graph:
    """One function of one Core ML model."""

    model: str
    label: str
    function: str
    source: Literal["plan", "recorded", "static"]
    ops: list[Op]
    timings: list[Timing] = field(default_factory=list)
    method: str | None = None
    part: str | None = None  # "partition 2" of a .pte, or "stage 2" of a pipeline.
    kind: str = ML_PROGRAM
    opset: str | None = None
    size_bytes: int | None = None
    converter: list[str] = field(default_factory=list)
    inputs: list[Feature] = field(default_factory=list)
    compute_units: str | None = None  # What the plan was allowed.
    app_compute_units: str | None = None  # What a .pte's own compile spec allows.
    switch_ms: dict[str, float] = field(default_factory=dict)
    unreadable: bool = False
    defect: str | None = None
    no_plan: str | None = None
    compile_failure: str | None = None
    timed_inputs: dict[str, list[int]] = field(default_factory=dict)
    power: Power | None = None
    extracted: list[str] = field(default_factory=list)


@dataclass
class Step:
    kind: Literal["coreml", "delegate", "kernel"]
    name: str
    graph: int | None = None


@dataclass
class Method:
    model: str
    name: str
    steps: list[Step]


@dataclass
class Machine:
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


@dataclass
class Model:
    """One input file. Its machine is the one that analysed it, which a saved report carries along."""

    name: str
    format: str = "unknown"
    size_bytes: int | None = None
    machine: Machine = field(default_factory=Machine)


@dataclass
class Trace:
    path: str
    template: str


@dataclass
class Report:
    schema: int = SCHEMA
    version: str = __version__
    command: str = ""
    machine: Machine = field(default_factory=Machine)
    models: list[Model] = field(default_factory=list)
    graphs: list[Graph] = field(default_factory=list)
    methods: list[Method] = field(default_factory=list)
    trace: Trace | None = None
    errors: list[str] = field(default_factory=list)


class Span(NamedTuple):
    """A range of bytes in a file. Models are read and copied through spans, wherever they are embedded."""

    path: Path
    offset: int
    size: int


Files = dict[str, Span]  # A model's files by relative path. A key that ends in "/" is a folder.


class Tensor(NamedTuple):
    name: str = ""
    dtype: str = ""
    shape: tuple[int | None, ...] = ()
    const: bool = False
    ints: tuple[int, ...] = ()  # The value of a small integer constant, such as a kernel size.
    per_block: bool = False


class Analysis(NamedTuple):
    """What Core ML wrote about one op in analytics.mil."""

    backend: str
    ane_supported: bool
    estimates_ms: dict[str, float]
    message: str | None


class Node(NamedTuple):
    """An op as the file has it."""

    type: str
    args: dict[str, Tensor]
    outputs: list[Tensor]
    analysis: Analysis | None = None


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


@dataclass
class Package:
    """One Core ML model, in any of its forms."""

    suffix: str
    files: Files
    functions: list[Function]
    inputs: list[Feature] = field(default_factory=list)  # Of the whole model: a pipeline is not fed by stage.
    default: str | None = None  # Set only in a multifunction model.
    converter: list[str] = field(default_factory=list)
    defect: str | None = None  # A missing file that Core ML needs and the static check does not.


class Call(NamedTuple):
    """A step of a .pte method. A Core ML partition has the last four fields too."""

    step: Step
    delegate: int = 0
    package: Package | None = None
    function: str | None = None
    compute_units: str = "all"


# ---- 2. Readers ------------------------------------------------------------------------------------------------------

# A model is a stranger's file. These limits are far above real models; docs/reference.md lists them.
MAX_DEPTH = 32
MAX_ENTRIES = 100_000  # Files in a folder; methods, steps and segments in a .pte.
MAX_INDEX = 4 << 20  # A zip's directory, a partition's index, a manifest.
MAX_TEXT = 256 << 20  # MIL text, a saved report, a protobuf without its weights.
MAX_OPS = 1_000_000
MAX_UNPACKED = 64 << 30
CHUNK = 1 << 20
DAMAGED = "is damaged or cut off. Download or export it again."
LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."

# -- Bytes, names and folders


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ComputePlanError(message)


def _refuse(reason: str | None) -> None:
    _require(not reason, reason or "")


def _limit(value: int, limit: int, what: str) -> None:
    _require(value <= limit, f"exceeds the limit of {limit:,} {what}, far above real models, so it was not read.")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    """Turn whatever malformed data makes a reader raise into one sentence that starts with the file's name."""
    try:
        yield
    except ComputePlanError as error:
        raise ComputePlanError(f"{name} {error}") from None
    except OSError as error:
        raise ComputePlanError(f"{name} could not be read: {_os_reason(error)}") from error
    except MemoryError:
        raise ComputePlanError(f"{name} needs more memory to read than there is.") from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError, struct.error) as error:
        raise ComputePlanError(f"{name} {DAMAGED}") from error


def _os_reason(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "the disk is full. Free some space, or point TMPDIR at another disk."
    return f"{error.strerror or error}."


def _hide_paths(text: str) -> str:
    """Take home and temp folders out of a text that is meant to be posted."""
    if "/" not in text:
        return text
    for folder, alias in ((os.environ.get("TMPDIR", ""), "$TMPDIR"), (os.path.expanduser("~"), "~")):
        if len(folder := folder.rstrip("/")) > 1:
            text = re.sub(rf"(?<![\w.])(/private)?{re.escape(folder)}(?![\w.-])", alias, text)
    text = re.sub(r"/(Users|home)/[^/\s\"'\\]+", "~", text)
    text = re.sub(r"(?<![\w.])(/private)?/(var/folders/[\w+-]+/[\w+-]+(/[TC0])?|(var/)?tmp)(?![\w.-])", "$TMPDIR", text)
    return re.sub(r"\$TMPDIR(/[^/\s\"'\\]+)*/", ".../", text)  # Only the file's name means anything to a reader.


def _scrub(message: str) -> str:
    """Make another program's message fit to post: one line, with no private folder and no user name."""
    message = _hide_paths(" ".join(message.split()))
    for user in {os.environ.get("USER"), os.environ.get("LOGNAME"), os.path.basename(os.path.expanduser("~"))}:
        if user:
            message = re.sub(rf"(?<!\w){re.escape(user)}(?!\w)", "$USER", message)
    return message


def _printable(text: str) -> str:
    """Spell out control characters, so that a name can't drive the terminal or start a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\xa0\u202f\u3000" else ascii(c)[1:-1] for c in text)


def _whole(path: Path) -> Span:
    return Span(path, 0, path.stat().st_size)


def _part(span: Span, offset: int, size: int) -> Span:
    _require(isinstance(offset + size, int) and 0 <= offset <= offset + size <= span.size, DAMAGED)
    return Span(span.path, span.offset + offset, size)


def _head(span: Span, size: int = 512) -> bytes:
    with span.path.open("rb") as file:
        file.seek(span.offset)
        return file.read(min(size, span.size))


def _decode(data: bytes) -> str:
    """Decode UTF-8, or the UTF-16 that Windows tools save, with or without a byte order mark."""
    return data.decode(json.detect_encoding(data), "replace")


def _text(span: Span, limit: int = MAX_TEXT) -> str:
    _limit(span.size, limit, "bytes of text")
    _require(not _head(span).startswith(LFS_POINTER), LFS_ADVICE)
    return _decode(_head(span, limit))


def _inside(name: str) -> str:
    """Give back a relative path that a file names, unless it could lead out of the model."""
    safe = not name.startswith("/") and ".." not in re.split(r"[/\\]", name) and "\0" not in name
    _require(safe, f"names a path outside itself ({name[:80]!r}), so it was not read.")
    _limit(name.count("/"), MAX_DEPTH, "levels of nesting")
    return posixpath.normpath(name)


def _under(files: Files, folder: str) -> Files:
    prefix = folder + "/"
    return {name[len(prefix) :]: span for name, span in files.items() if name.startswith(prefix) and name != prefix}


def _utf8(name: str) -> str:
    """A file's name as text, whatever the locale. _native is the way back."""
    return os.fsencode(name).decode("utf-8", "replace")


def _file_name(path: str) -> str:
    return _utf8(os.path.basename(os.path.abspath(path)))


def _native(name: str) -> str:
    return os.fsdecode(name.encode("utf-8", "replace"))


def _walk(root: Path, descend: Callable[[Path], bool]) -> Iterator[Path]:
    """Yield the files and folders below root in natural order, through symlinks, without Finder's litter."""
    count = itertools.count(1)

    def visit(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        _limit(len(above), MAX_DEPTH, "levels of nesting")
        for path in sorted(folder.iterdir(), key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(20), p.name)):
            _limit(next(count), MAX_ENTRIES, "files")
            if path.name.startswith("._") or path.name in (".DS_Store", "__MACOSX"):
                continue
            if path.is_file():
                yield path
            elif path.is_dir() and path.resolve() not in above:
                yield path
                if descend(path):
                    yield from visit(path, (*above, path.resolve()))

    return visit(root, (root.resolve(),))


def _folder_files(root: Path) -> Files:
    files = {}
    for path in _walk(root, lambda _: True):
        name = _utf8(path.relative_to(root).as_posix())
        files.update({name + "/": Span(path, 0, 0)} if path.is_dir() else {name: _whole(path)})
    return files


def _copy(files: Files, target: Path) -> None:
    """Write a model at a new path, or leave nothing there. A model of one file has the single key ""."""
    if "" in files:
        target.touch(exist_ok=False)
    else:
        target.mkdir()
    buffer = memoryview(bytearray(CHUNK))
    try:
        for name, span in files.items():
            path = target / _native(name)
            (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
            if name.endswith("/"):
                continue
            with span.path.open("rb") as source, path.open("wb") as copy:
                source.seek(span.offset)
                for done in range(0, span.size, CHUNK):
                    chunk = buffer[: min(CHUNK, span.size - done)]
                    _require(source.readinto(chunk) == len(chunk), f"{span.path.name} shrank while it was copied.")
                    copy.write(chunk)
    except BaseException:
        target.unlink() if "" in files else shutil.rmtree(target)
        raise


class _ZipFileBytes(io.FileIO):
    """zipfile reads a whole directory in one call, so refusing large reads bounds its memory and time."""

    def read(self, size: int | None = -1, /) -> bytes:
        _limit(size or 0, MAX_INDEX, "bytes of index")
        return super().read(size)


def _unzip(path: Path, target: Path) -> None:
    import zipfile
    import zlib

    try:
        with _ZipFileBytes(path) as file, zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            _require(not any(m.filename.endswith("data.pkl") for m in members), _foreign("a PyTorch"))
            _require(not any(m.flag_bits & 1 for m in members), "is encrypted. Unzip it first.")
            size = sum(member.file_size for member in members)
            _limit(size, MAX_UNPACKED, "bytes unpacked")
            if size > shutil.disk_usage(target).free:
                raise OSError(errno.ENOSPC, "full")
            for member in members:
                name = member.filename
                if not member.flag_bits & 0x800:  # Finder writes UTF-8 names without the flag that says so.
                    name = name.encode("cp437", "replace").decode("utf-8", "replace")
                copy = target / _native(_inside(name))
                (copy if member.is_dir() else copy.parent).mkdir(parents=True, exist_ok=True)
                if not member.is_dir() and member.external_attr >> 28 != 0xA:  # 0xA: a symlink, which is left out.
                    with archive.open(member) as source, copy.open("wb") as out:
                        shutil.copyfileobj(source, out, CHUNK)
    except NotImplementedError:
        raise ComputePlanError("uses a compression that Python can't read. Unzip it first.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ComputePlanError(DAMAGED) from error


# -- What a path holds


def _foreign(what: str) -> str:
    return f"is {what} file, not a Core ML model. Convert it with coremltools or export it with ExecuTorch first."


# The first match decides. A value with a space in it is the reason to refuse the file.
_SIGNATURES = (
    (rb"\Z", "is empty. Download or export it again."),
    (rb"....ET\d\d", "pte"),
    (rb"PK(\x03\x04|\x05\x06)", "zip"),
    (re.escape(LFS_POINTER), LFS_ADVICE),
    (rb"GGUF", _foreign("a GGUF")),
    (rb"\x80[\x02-\x05]", _foreign("a PyTorch or pickle")),
    (rb'....\0\0\0\0\{"', _foreign("a safetensors")),
    (rb"....TFL3", _foreign("a TensorFlow Lite")),
    (rb"\x08.(\x12(\0|.[A-Za-z][\w .+-]{2,}))?[\x1a\x22\x28\x32\x3a]", _foreign("an ONNX")),
    (rb"\x08[\x01-\x7f][\x12\x50\x80-\xff]", "mlmodel"),
)
_MODEL_SUFFIXES = (".pte", ".mlpackage", ".mlmodelc", ".mlmodel")
_COMPILED_MARKS = {"coremldata.bin", "model.mil", "model.espresso.net"}


def _kind(path: Path) -> str:
    """Tell a file's or a folder's kind from its content, or raise with what it is instead."""
    if path.is_dir():
        names = set(os.listdir(path))
        if "Manifest.json" in names or (path.suffix.lower() == ".mlpackage" and "Data" in names):
            return "mlpackage"
        staged = any((path / "model0" / mark).exists() for mark in _COMPILED_MARKS)
        return "mlmodelc" if names & _COMPILED_MARKS or staged else "folder"
    _require(path.exists(), "does not exist. Check the path.")
    _require(path.is_file(), "is not a regular file. Save it to disk first.")
    head = _head(_whole(path), 4096)
    for pattern, kind in _SIGNATURES:
        if re.match(pattern, head, re.DOTALL):
            _require(" " not in kind, kind)
            return kind
    text = _decode(head).lstrip()
    if text.startswith(("program", "{")):
        return "report" if text[0] == "{" else "mil"
    _require(not text.lower().startswith(("<!doctype", "<html")), "is a web page. Download the raw file instead.")
    raise ComputePlanError(
        f"is not a Core ML model, or is damaged. Give a {', '.join(_MODEL_SUFFIXES)}, analytics.mil or saved report."
    )


def _find_models(folder: Path) -> list[Path]:
    """The models below a folder; failing that, its reports and MIL texts, as in a zip attached to an issue."""
    models, texts = [], []
    for path in _walk(folder, lambda p: not p.name.startswith(".") and os.access(p, os.R_OK) and _kind(p) == "folder"):
        kind = None
        with suppress(ComputePlanError, OSError):
            kind = _kind(path)
        # What only its suffix calls a model is kept too, so that the user hears what is wrong with it.
        if f".{kind}" in _MODEL_SUFFIXES or (kind != "folder" and path.suffix.lower() in _MODEL_SUFFIXES):
            models.append(path)
        elif kind == "mil" or (kind == "report" and '"schema"' in _decode(_head(_whole(path)))):
            texts.append(path)
    _require(models or texts, f"holds no model. Give a {', '.join(_MODEL_SUFFIXES)}, or a folder with some.")
    return models or texts


# -- Ops, from either form of a program


def _is_constant(op_type: str) -> bool:
    return op_type == "const" or op_type.startswith("constexpr_")


def _add_node(function: Function, scope: dict[str, Tensor], node: Node) -> None:
    """Define an op's outputs. A compressed weight is a constant, not an op of the function."""
    outputs = node.outputs
    if not _is_constant(node.type):
        function.nodes.append(node)
    elif outputs:
        per_block = "lut" not in node.type and any(arg.per_block for arg in node.args.values())
        if node.type.endswith("blockwise_shift_scale") and "scale" in node.args:
            # Per-channel scales vary along one axis only, and there have one value per channel.
            axes = zip(node.args["scale"].shape, outputs[0].shape, strict=False)
            varying = [scales == size for scales, size in axes if scales != 1]
            per_block = varying not in ([], [True])
        outputs = [tensor._replace(const=True, per_block=per_block) for tensor in outputs]
    for tensor in outputs:
        scope[tensor.name] = tensor


# -- Protobuf: .mlmodel and .mlpackage

_DTYPES = {"float16": "fp16", "float32": "fp32", "float64": "fp64"}
_NETWORKS = (NEURAL_NETWORK, "neuralNetworkClassifier", "neuralNetworkRegressor")
_LARGE_FIELD = 1 << 16  # A longer field that is not a message holds weights or labels.


@functools.cache
def _coremltools_folder() -> Path | None:
    spec = importlib.util.find_spec("coremltools")
    return Path(spec.origin).parent if spec and spec.origin else None


@functools.cache
def _proto(name: str) -> Any:
    """Import a module of coremltools/proto alone; coremltools itself takes seconds to import."""
    folder = _coremltools_folder()
    if folder is None:
        raise ComputePlanError("can't be read without coremltools. Run `pip install coremltools`.")
    package = sys.modules.setdefault("_coremltools_proto", types.ModuleType("_coremltools_proto"))
    package.__path__ = [str(folder / "proto")]
    try:
        return importlib.import_module(f"_coremltools_proto.{name}_pb2")
    except (ImportError, TypeError) as error:  # TypeError is how protobuf rejects code for another version.
        raise ComputePlanError(f"can't be read ({error}). Run `pip install -U coremltools protobuf`.") from error


def _varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ComputePlanError(DAMAGED)


def _to_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _to_varint(value >> 7)


def _without_weights(file: IO[bytes], end: int, descriptor: Any, depth: int = 0) -> bytes:
    """Read a protobuf message, seeking past its large leaves: an .mlmodel has its weights inline."""
    _limit(depth // 3, MAX_DEPTH, "levels of nesting")  # One level of a model is up to three messages.
    kept = bytearray()
    while file.tell() < end:
        tag = _varint(file)
        kept += _to_varint(tag)
        _require(tag >> 3 and tag & 7 in (0, 1, 2, 5), DAMAGED)
        if tag & 7 != 2:
            kept += _to_varint(_varint(file)) if tag & 7 == 0 else file.read(8 if tag & 7 == 1 else 4)
            continue
        size = _varint(file)
        stop = file.tell() + size
        _require(stop <= end, DAMAGED)
        if size <= _LARGE_FIELD:
            body = file.read(size)
        else:
            inner = getattr(descriptor.fields_by_number.get(tag >> 3), "message_type", None)
            body = _without_weights(file, stop, inner, depth + 1) if inner else b""
            file.seek(stop)
        kept += _to_varint(len(body)) + body
        if len(kept) > MAX_TEXT:
            _limit(len(kept), MAX_TEXT, "bytes of ops")
    return bytes(kept)


def _read_message(span: Span, name: str) -> Any:
    _require(not _head(span).startswith(LFS_POINTER), LFS_ADVICE)
    message = getattr(_proto("Model"), name)()
    with span.path.open("rb") as file:
        file.seek(span.offset)
        data = _without_weights(file, span.offset + span.size, message.DESCRIPTOR)
    try:
        message.ParseFromString(data)
    except importlib.import_module("google.protobuf.message").DecodeError as error:
        raise ComputePlanError(DAMAGED) from error
    return message


def _enum_name(message: Any, name: str) -> str:
    value = message.DESCRIPTOR.fields_by_name[name].enum_type.values_by_number.get(getattr(message, name))
    text: str = value.name.lower() if value else "unknown"
    return _DTYPES.get(text, text)


def _proto_feature(described: Any) -> Feature:
    kind = described.type.WhichOneof("Type") or "unknownType"
    feature = Feature(described.name, kind.removesuffix("Type"), optional=described.type.isOptional)
    detail, ranges = getattr(described.type, kind, None) or described.type, []
    if feature.kind in ("multiArray", "state"):
        array = detail.arrayType if feature.kind == "state" else detail
        # The code is a class and a width in bits, so it also reads where coremltools is older than the type.
        feature.dtype = f"{'int' if array.dataType & 0x20000 else 'fp'}{array.dataType & 0xFF}"
        feature.shape = list(array.shape)
        feature.enumerated = [list(choice.shape) for choice in array.enumeratedShapes.shapes]
        ranges = array.shapeRange.sizeRanges
    elif feature.kind == "image":
        feature.dtype, feature.shape = _enum_name(detail, "colorSpace").upper(), [detail.height, detail.width]
        feature.enumerated = [[size.height, size.width] for size in detail.enumeratedSizes.sizes]
        if detail.HasField("imageSizeRange"):
            ranges = [detail.imageSizeRange.heightRange, detail.imageSizeRange.widthRange]
    elif feature.kind == "dictionary":
        feature.dtype = (detail.WhichOneof("KeyType") or "").removesuffix("KeyType")
    feature.ranges = [[axis.lowerBound, axis.upperBound if axis.upperBound >= 0 else None] for axis in ranges]
    if not feature.shape:
        feature.shape = feature.enumerated[0] if feature.enumerated else [axis.lowerBound for axis in ranges]
    _require(min(itertools.chain(feature.shape, *feature.enumerated), default=0) >= 0, DAMAGED)
    return feature


def _proto_features(description: Any) -> list[Feature]:
    return [_proto_feature(described) for described in (*description.input, *description.state)]


def _describe(package: Package, description: Any) -> None:
    """Fill in what a ModelDescription knows: inputs, the default function and the converter."""
    package.inputs = _proto_features(description)
    described = {function.name: _proto_features(function) for function in description.functions}
    for function in package.functions:
        if not function.stage:
            function.inputs = described.get(function.name, package.inputs) or function.inputs
    if described:
        package.default = description.defaultFunctionName or next(iter(described))
        order = {name: place for place, name in enumerate(described)}
        package.functions.sort(key=lambda function: order.get(function.name, len(order)))
    for key, prefix in (("version", "coremltools "), ("source", "")):
        if value := description.metadata.userDefined.get(f"com.github.apple.coremltools.{key}"):
            package.converter.append(prefix + value)


@functools.lru_cache(maxsize=4096)
def _proto_type(serialized: bytes) -> tuple[str, tuple[int | None, ...]]:
    value_type = _proto("MIL").ValueType.FromString(serialized)
    if value_type.HasField("stateType"):
        value_type = value_type.stateType.wrappedType
    if not value_type.HasField("tensorType"):
        return (value_type.WhichOneof("type") or "").removesuffix("Type"), ()
    axes = value_type.tensorType.dimensions
    shape = tuple(axis.constant.size if axis.HasField("constant") else None for axis in axes)
    return _enum_name(value_type.tensorType, "dataType"), shape


def _proto_tensor(named: Any) -> Tensor:
    return Tensor(named.name, *_proto_type(named.type.SerializeToString()))


def _proto_constant(value: Any, function: Function) -> Tensor:
    dtype, shape = _proto_type(value.type.SerializeToString())
    if value.HasField("blobFileValue"):
        function.blobs.add(value.blobFileValue.fileName)
    ints = value.immediateValue.tensor.ints.values[:8] if dtype == "int32" and shape else ()
    return Tensor("", dtype, shape, True, tuple(ints))


def _proto_block(block: Any, function: Function, scope: dict[str, Tensor], depth: int = 0) -> None:
    _limit(depth, MAX_DEPTH, "levels of nesting")
    _limit(len(block.operations), 4 * MAX_OPS, "ops and constants")
    scope.update((named.name, _proto_tensor(named)) for named in block.inputs)
    for op in block.operations:
        if op.type == "const":
            scope[op.outputs[0].name] = _proto_constant(op.attributes["val"], function)
            continue
        args = {}
        for parameter in op.inputs:
            for place, binding in enumerate(op.inputs[parameter].arguments):
                tensor = scope.get(binding.name, Tensor()) if binding.name else _proto_constant(binding.value, function)
                args[f"{parameter}.{place}" if place else parameter] = tensor
        if _is_constant(op.type):  # Before iOS 18, a compressed weight's parts are attributes.
            args.update((key, _proto_constant(op.attributes[key], function)) for key in op.attributes)
        _add_node(function, scope, Node(op.type, args, [_proto_tensor(named) for named in op.outputs]))
        for nested in op.blocks:
            _proto_block(nested, function, scope, depth + 1)


def _proto_layers(network: Any, depth: int = 0) -> Iterator[Node]:
    _limit(depth, MAX_DEPTH, "levels of nesting")
    for layer in network.layers:
        kind = layer.WhichOneof("layer") or "unknown"
        shapes = [tuple(size if size >= 0 else None for size in tensor.dimValue) for tensor in layer.outputTensor]
        yield Node(kind, {}, [Tensor(name, "", shapes[0] if shapes else ()) for name in layer.output[:1]])
        for name in {"branch": ("ifBranch", "elseBranch"), "loop": ("conditionNetwork", "bodyNetwork")}.get(kind, ()):
            yield from _proto_layers(getattr(getattr(layer, kind), name), depth + 1)


def _substage(stage: str, index: int) -> str:
    _limit(stage.count("."), MAX_DEPTH, "levels of nesting")
    return f"{stage}.{index + 1}".lstrip(".")


def _proto_functions(spec: Any, stage: str = "") -> Iterator[Function]:
    kind = spec.WhichOneof("Type")
    _require(kind, "holds no model: it is cut off, or needs a newer coremltools. Download it again, or upgrade.")
    body, inputs = getattr(spec, kind), _proto_features(spec.description)
    if kind.startswith("pipeline"):
        for index, model in enumerate(getattr(body, "pipeline", body).models):
            yield from _proto_functions(model, _substage(stage, index))
    elif kind == ML_PROGRAM:
        for name in sorted(body.functions):
            source = body.functions[name]
            _require(source.opset in source.block_specializations, DAMAGED)
            block = source.block_specializations[source.opset]
            # The spec's CoreML5 is what model.mil and the plan call ios15.
            opset = re.sub(r"^CoreML([5-9])$", lambda m: f"ios{26 if m[1] == '9' else int(m[1]) + 10}", source.opset)
            function = Function(name, kind, stage, opset, inputs=inputs, outputs=list(block.outputs))
            _proto_block(block, function, {named.name: _proto_tensor(named) for named in source.inputs})
            yield function
    elif kind in _NETWORKS:
        yield Function(kind=NEURAL_NETWORK, stage=stage, nodes=list(_proto_layers(body)), inputs=inputs)
    else:
        yield Function(kind=kind, stage=stage, inputs=inputs)


def _defect(files: Files, needed: Iterable[str]) -> str | None:
    for name in needed:
        if name not in files:
            return f"{name} is missing. Get a complete copy of the model."
        if _head(files[name]).startswith(LFS_POINTER):
            return f"{name} {LFS_ADVICE}"
    return None


def _blob_paths(function: Function, folder: str) -> list[str]:
    names = (posixpath.join(folder, blob.removeprefix("@model_path/")) for blob in sorted(function.blobs))
    return [_inside(posixpath.normpath(name)) for name in names]


def _read_spec(files: Files, root: str, suffix: str) -> Package:
    spec = _read_message(files[root], "Model")
    package = Package(suffix, files, list(_proto_functions(spec)))
    _require(package.functions, DAMAGED)
    _describe(package, spec.description)
    package.defect = _defect(files, (p for f in package.functions for p in _blob_paths(f, posixpath.dirname(root))))
    if package.defect and not root:
        package.defect = "the weights are in separate files. Give the .mlpackage that holds this spec."
    return package


def _read_mlpackage(files: Files) -> Package:
    """Find the spec through the manifest by hand: coremltools' load_spec rewrites the user's manifest."""
    if defect := _defect(files, ["Manifest.json"]):
        raise ComputePlanError(f"is incomplete: {defect}")
    manifest = json.loads(_text(files["Manifest.json"], MAX_INDEX))
    paths = {key: "Data/" + _inside(item["path"]) for key, item in manifest["itemInfoEntries"].items()}
    root = paths[manifest["rootModelIdentifier"]]
    if defect := _defect(files, [root]):
        raise ComputePlanError(f"is incomplete: {defect}")
    return _read_spec(files, root, ".mlpackage")


# -- MIL text: model.mil and analytics.mil

# The text is first brought to a form in which plain patterns are enough: see _flatten_mil.
_MIL_TYPE = r"(?:state<)?tensor<(\w+),\[([\d?,]*)\]>>?"
_MIL_DECLARED = re.compile(
    rf"(?<![\w<])(?:{_MIL_TYPE}|(\w+) |(list|dict|tuple)<[^ =()]{{0,200}}?>)([A-Za-z_]\w*)(?![\w<])"
)
_MIL_LITERAL = re.compile(rf"(?:{_MIL_TYPE}|(\w+))\(\[?([\d,]{{0,80}})")
_MIL_OP = re.compile(r"(?:([^=()]*)=)?(\w+)(?:<\w+>)?(?=\()")
_MIL_BREAK = re.compile(r"(;|\{(?<=[\w)\]]\{)|\}->\([^()]*\))")  # A block's brace follows a name; a dict's never does.
_MIL_KEY = re.compile(r"[,(\[](\w+)=")
_MIL_NAME = re.compile(r"\w+")
_TRANSFER_OPS = ("tensor_buffer_to_tensor", "tensor_to_tensor_buffer")  # Inserted by Core ML; in no plan.
_TRANSFER_SUFFIX = "_4D454D5F4F5054"  # On the name that a transfer op displaced.


def _flatten_mil(text: str) -> tuple[str, list[str]]:
    """Replace each string by its number in a list, and drop spacing, blob references and buffer layouts."""
    parts = re.split(r'"([^"\\]*(?:\\.[^"\\]*)*)"?', text, flags=re.DOTALL)
    strings = [re.sub(r"\\(.)", lambda m: " " if m[1] in "nrt" else m[1], s) if "\\" in s else s for s in parts[1::2]]
    parts[1::2] = (f'"{number}"' for number in range(len(strings)))
    flat = " ".join("".join(parts).split())
    for mark in ",=()[]{}<>;":
        flat = flat.replace(" " + mark, mark).replace(mark + " ", mark)
    flat = re.sub(r"BLOBFILE\((?:[^()]{0,99}\([^()]{0,99}\)){0,9}\)", "BLOB", flat)
    flat = re.sub(r"tensor_buffer<(\w+),shape=(\[[\d?,]*\])[^<>]*>", r"tensor<\1,\2>", flat)
    return flat.replace(_TRANSFER_SUFFIX, ""), strings


@functools.lru_cache(maxsize=4096)
def _mil_shape(axes: str) -> tuple[int | None, ...]:
    return tuple(None if axis == "?" else min(int(axis), 1 << 63) for axis in axes.split(",") if axis)


def _mil_declared(text: str) -> list[Tensor]:
    found = _MIL_DECLARED.findall(text)
    return [Tensor(name, dtype or scalar or other, _mil_shape(axes)) for dtype, axes, scalar, other, name in found]


def _mil_pairs(text: str) -> dict[str, str]:
    """Split `(a=x,b=y` or `[a=x,b=y`. Each value keeps what follows it, so match values from their start."""
    parts = _MIL_KEY.split(text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def _mil_value(text: str, scope: dict[str, Tensor]) -> Tensor:
    if literal := _MIL_LITERAL.match(text):
        dtype = literal[1] or literal[3]
        ints = tuple(int(n) for n in literal[4].split(",") if n) if dtype == "int32" and literal[2] else ()
        return Tensor("", dtype, _mil_shape(literal[2] or ""), True, ints)
    name = _MIL_NAME.match(text)
    return scope.get(name[0] if name else "", Tensor())


def _mil_args(text: str, scope: dict[str, Tensor]) -> dict[str, Tensor]:
    args = {}
    for parameter, value in _mil_pairs(text).items():
        members = re.findall(r"[(,](\w+(?:<[^()]{0,200}>)?(?:\([^()]*\))?)", value) if value[:1] == "(" else [value]
        for place, member in enumerate(members):
            args[f"{parameter}.{place}" if place else parameter] = _mil_value(member, scope)
    return args


def _mil_number(text: str) -> float:
    value = float.fromhex(text) if "x" in text.lower() else float(text)
    return value if 0 <= value < 1e30 else math.nan


def _mil_analysis(attributes: dict[str, str], strings: list[str]) -> Analysis:
    def quoted(key: str) -> list[str]:
        return [strings[int(number)] for number in re.findall(r'"(\d+)"', attributes.get(key, ""))]

    times = re.findall(r'\{"(\d+)",([^{}]+)\}', attributes.get("EstimatedRuntime", ""))
    estimates = {strings[int(backend)]: ms for backend, text in times if not math.isnan(ms := _mil_number(text))}
    messages = quoted("ValidationMessage")
    message = dict(zip(messages[::2], messages[1::2], strict=False)).get("ane")
    supported = "ane" in quoted("BackendSupport")
    return Analysis(quoted("SelectedBackend")[0], supported, estimates, _scrub(message) if message else None)


def _mil_function(header: str, strings: list[str], scope: dict[str, Tensor]) -> Function:
    match = re.match(r"func (\w+)(?:<(\w+)>)?", header)
    if not match:
        raise ComputePlanError(DAMAGED)
    signature, _, attributes = header[match.end() :].partition(")[")
    function = Function(match[1], opset=match[2])
    for key, number in re.findall(r"\b((?:Launch|Src)_\w+)=[^()=]{0,99}\(([^()]+)\)", attributes):
        if not math.isnan(ms := _mil_number(number)):
            function.switch_ms[key] = ms
    inputs, states = {}, re.findall(r"state<[^<>]*<[^<>]*>>(\w+)", signature)
    for tensor in _mil_declared(signature):
        scope[tensor.name] = tensor
        kind = "state" if tensor.name in states else "multiArray"
        inputs[tensor.name] = Feature(tensor.name, kind, tensor.dtype, [axis or 1 for axis in tensor.shape])
    table = ""  # FlexibleShapeInformation is a run of tables, each a name and then {input, value} pairs.
    for number, value in re.findall(r'"(\d+)",(\[[-\d,\[\]]*\])?', attributes):
        name = strings[int(number)]
        if not value:
            table = name if name in ("DefaultShapes", "EnumeratedShapes", "RangeDims") else table
        elif name in inputs:
            sizes = [int(size) for size in re.findall(r"-?\d{1,18}", value)]
            if table == "RangeDims":
                pairs = zip(sizes[::2], sizes[1::2], strict=True)
                inputs[name].ranges = [[abs(low), high if high >= 0 else None] for low, high in pairs]
            elif table == "EnumeratedShapes":
                inputs[name].enumerated.append([abs(size) for size in sizes])
            else:
                inputs[name].shape = [abs(size) for size in sizes]
    function.inputs = list(inputs.values())
    return function


def _mil_statement(text: str, function: Function, scope: dict[str, Tensor], strings: list[str]) -> None:
    """Read one op. What stands before a brace may also be, or end in, the header of a nested block."""
    match = _MIL_OP.match(text)
    if not match or not (match[1] or _MIL_KEY.match(text, match.end())):
        _require("=" not in text, DAMAGED)
        return
    outputs = _mil_declared(match[1] or "")
    _require(outputs or not match[1], DAMAGED)
    arguments, _, rest = text[match.end() :].partition(")[")
    if match[2] == "const":
        scope[outputs[0].name] = outputs[0]._replace(const=True, ints=_mil_value(rest.partition("val=")[2], {}).ints)
    elif match[2] not in _TRANSFER_OPS:
        analysis = _mil_analysis(_mil_pairs("[" + rest), strings) if "SelectedBackend=" in rest else None
        _add_node(function, scope, Node(match[2], _mil_args(arguments, scope), outputs, analysis))


def _read_mil(span: Span) -> list[Function]:
    text, strings = _flatten_mil(_text(span))
    balanced = all(text.count(left) == text.count(right) for left, right in ("()", "[]", "{}"))
    _require(balanced and text.startswith("program") and text.endswith("}"), DAMAGED)
    _limit(text.count(";"), 4 * MAX_OPS, "ops and constants")
    functions: list[Function] = []
    scope: dict[str, Tensor] = {}
    parts, depth = _MIL_BREAK.split(text), 0
    for statement, end in zip(parts[::2], parts[1::2], strict=False):
        if statement.startswith("func "):
            scope, depth = {}, 0
            functions.append(_mil_function(statement, strings, scope))
        elif functions and statement:
            _mil_statement(statement, functions[-1], scope, strings)
            if end == "{":
                scope.update((tensor.name, tensor) for tensor in _mil_declared(statement))
                _limit(depth := depth + 1, MAX_DEPTH, "levels of nesting")
        if end.startswith("}"):
            functions[-1].outputs, depth = _MIL_NAME.findall(end), depth - 1  # The function's own block closes last.
    _require(functions, DAMAGED)
    functions[0].blobs = {string for string in strings if string.startswith("@model_path/")}
    return functions


# -- Compiled models: .mlmodelc


def _compiled_stage(files: Files) -> list[Function]:
    if "model.mil" in files:
        with _reading("model.mil"):
            return _read_mil(files["model.mil"])
    if "model.espresso.net" in files:
        with _reading("model.espresso.net"):
            layers = json.loads(_text(files["model.espresso.net"]))["layers"]
            nodes = [Node(str(layer["type"]), {}, [Tensor(layer.get("top", "").split(",")[0])]) for layer in layers]
            return [Function(kind=NEURAL_NETWORK, nodes=nodes)]
    with _reading("coremldata.bin"):  # It opens with the number of the model's type in Model.proto.
        (number,) = struct.unpack("<I", _head(files["coremldata.bin"], 4))
        kind = _proto("Model").Model.DESCRIPTOR.fields_by_number[number].name
    _require(kind != ML_PROGRAM and kind not in _NETWORKS, "model.mil or model.espresso.net is missing.")
    return [Function(kind=kind)]


def _compiled_functions(files: Files, needed: list[str], folder: str = "", stage: str = "") -> Iterator[Function]:
    """Yield the functions of each stage, and add the weight files that they name to `needed`."""
    if not _under(files, "model0"):
        try:
            functions = _compiled_stage(files)
        except ComputePlanError as error:  # Core ML may still read what we can't.
            functions = [Function(unreadable=str(error))]
        for function in functions:
            function.stage = stage
            needed += _blob_paths(function, folder)
            yield function
    for index in itertools.count():
        if not (inner := _under(files, f"model{index}")):
            return
        yield from _compiled_functions(inner, needed, f"{folder}model{index}/", _substage(stage, index))


def _read_mlmodelc(files: Files) -> Package:
    needed = ["coremldata.bin"]
    package = Package(".mlmodelc", files, list(_compiled_functions(files, needed)))
    if any(function.kind == NEURAL_NETWORK and not function.stage for function in package.functions):
        needed.append("model.espresso.weights")
    package.defect, package.inputs = _defect(files, needed), package.functions[0].inputs
    names = [function.name for function in package.functions if not function.stage]
    if names not in ([], ["main"]):
        package.default = names[0]
        with suppress(ComputePlanError), _reading("metadata.json"):
            package.default = str(json.loads(_text(files["metadata.json"], MAX_INDEX))[0]["defaultFunctionName"])
    with suppress(ComputePlanError), _reading("coremldata.bin"):  # An undocumented layout, so the MIL is the way back.
        data = files["coremldata.bin"]
        start = 0x24 + struct.unpack("<Q", _head(_part(data, 0x1C, 8)))[0] + 32
        (size,) = struct.unpack("<Q", _head(_part(data, start, 8)))
        _require(size, DAMAGED)
        _describe(package, _read_message(_part(data, start + 8, size), "ModelDescription"))
    return package


def _read_package(path: Path, kind: str) -> Package:
    if kind == "mlmodel":
        return _read_spec({"": _whole(path)}, "", ".mlmodel")
    if kind == "mil":
        return Package(".mil", {"": _whole(path)}, _read_mil(_whole(path)))
    return (_read_mlpackage if kind == "mlpackage" else _read_mlmodelc)(_folder_files(path))


# -- ExecuTorch programs: .pte


class _FlatBuffer:
    """Fields of FlatBuffer tables, read by offset. A table is its position; a slot is its place in the schema."""

    def __init__(self, file: IO[bytes], whole: Span) -> None:
        self.file, self.whole, self.entries = file, whole, 0

    def unpack(self, code: str, at: int) -> int:
        _part(self.whole, at, 0)
        self.file.seek(at)
        return int(struct.unpack("<" + code, self.file.read(struct.calcsize(code)))[0])

    def find(self, table: int, slot: int) -> int | None:
        layout = table - self.unpack("i", table)
        offset = self.unpack("H", layout + 4 + 2 * slot) if 4 + 2 * slot < self.unpack("H", layout) else 0
        return table + offset if offset else None

    def number(self, table: int, slot: int, code: str) -> int:
        at = self.find(table, slot)
        return 0 if at is None else self.unpack(code, at)

    def child(self, table: int, slot: int) -> int:
        at = self.find(table, slot)
        return -1 if at is None else at + self.unpack("I", at)

    def data(self, table: int, slot: int, width: int = 1) -> Span:
        at = self.child(table, slot)
        return _part(self.whole, 0, 0) if at < 0 else _part(self.whole, at + 4, self.unpack("I", at) * width)

    def text(self, table: int, slot: int) -> str:
        span = self.data(table, slot)
        self.file.seek(span.offset)
        return self.file.read(min(span.size, 1024)).decode("utf-8", "replace")

    def tables(self, table: int, slot: int) -> list[int]:
        span = self.data(table, slot, 4)
        self.entries += span.size // 4
        _limit(self.entries, MAX_ENTRIES, "methods, steps and segments")
        return [at + self.unpack("I", at) for at in range(span.offset, span.offset + span.size, 4)]


def _payload_index(payload: Span) -> list[Any]:
    """A flattened folder ends in its JSON index, written backwards and sometimes padded with zeros."""
    for window in (MAX_INDEX // 32, MAX_INDEX):
        size = min(window, payload.size)
        tail = _head(_part(payload, payload.size - size, size), size).rstrip(b"\0")
        with suppress(json.JSONDecodeError):
            return list(json.JSONDecoder().raw_decode(tail[::-1].decode("utf-8", "replace"))[0]["nodes"])
    raise ComputePlanError(f"has a partition whose index is damaged or over the limit of {MAX_INDEX:,} bytes.")


def _read_payload(payload: Span) -> Package:
    nodes = _payload_index(payload)
    files: Files = {}
    pending = [("", nodes[-1])]
    while pending:
        folder, parent = pending.pop()
        for name, number in parent["children"].items():
            node, path = nodes[number], _inside(folder + _inside(name))
            _require(len(files) < len(nodes) and path not in files and path + "/" not in files, DAMAGED)
            if node["kind"] == 1:
                files[path + "/"] = _part(payload, 0, 0)
                pending.append((path + "/", node))
            else:
                files[path] = _part(payload, node["dataRegion"]["offset"], node["dataRegion"]["size"])
    _require(sum(span.size for span in files.values()) <= payload.size, DAMAGED)  # Overlaps would multiply a copy.
    if compiled := _under(files, "model.mlmodelc"):
        return _read_mlmodelc(compiled)
    return _read_mlpackage(_under(files, "model.mlpackage"))


class _Pte(_FlatBuffer):
    """An ExecuTorch program. The slot numbers follow its schema/program.fbs."""

    def __init__(self, file: IO[bytes], whole: Span) -> None:
        super().__init__(file, whole)
        header = _head(whole, 12)
        _require(header[4:8] == b"ET12", "is in a .pte format that this release does not know. Upgrade this tool.")
        self.program = self.unpack("I", 0)
        base = 0
        if header[8:] == b"eh00":
            _part(whole, 0, self.unpack("Q", 16))
            base = self.unpack("Q", 24)
        places = [(self.number(s, 0, "Q"), self.number(s, 1, "Q")) for s in self.tables(self.program, 4)]
        self.segments = [_part(whole, base + offset if size else 0, size) for offset, size in places]
        self.inline = [self.data(table, 0) for table in self.tables(self.program, 3)]
        self.named = {self.text(table, 0): self.number(table, 1, "I") for table in self.tables(self.program, 7)}
        self.package = functools.cache(_read_payload)  # Methods that share weights share a payload.

    def methods(self) -> dict[str, list[Call]]:
        plans = self.tables(self.program, 1)
        _require(plans, DAMAGED)
        return {self.text(plan, 0): list(self.calls(plan)) for plan in plans}

    def calls(self, plan: int) -> Iterator[Call]:
        kernels = [".".join(filter(None, (self.text(op, 0), self.text(op, 1)))) for op in self.tables(plan, 6)]
        delegates = [self.delegate(table, index) for index, table in enumerate(self.tables(plan, 7))]
        for chain in self.tables(plan, 5):
            for instruction in self.tables(chain, 2):
                kind = self.number(instruction, 0, "B")
                if kind in (1, 2):  # KernelCall and DelegateCall; the others only move and free values.
                    index = self.number(self.child(instruction, 1), 0, "I")
                    yield Call(Step("kernel", kernels[index])) if kind == 1 else delegates[index]

    def delegate(self, table: int, index: int) -> Call:
        backend = self.text(table, 0)
        if backend != "CoreMLBackend":
            return Call(Step("delegate", backend))
        reference, function = self.child(table, 1), None
        payload = (self.segments if self.number(reference, 0, "B") else self.inline)[self.number(reference, 1, "I")]
        if _head(payload, 4) == b"CMJR":
            shared = json.loads(_head(payload, MAX_INDEX)[4:])
            _require(shared["key"] in self.named, "keeps a partition in a separate .ptd file. Export it as one file.")
            payload, function = self.segments[self.named[shared["key"]]], shared["functionName"]
        specs = {self.text(spec, 0): self.text(spec, 1) for spec in self.tables(table, 2)}
        units = specs.get("compute_units", "all").lower()
        return Call(Step("coreml", backend), index, self.package(payload), function, units)


def _read_pte(path: Path) -> dict[str, list[Call]]:
    with path.open("rb") as file:
        return _Pte(file, _whole(path)).methods()


# -- Saved reports


@functools.cache
def _converter(hint: Any) -> Callable[[Any], Any]:
    """Build the function that checks a JSON value against a type hint and makes records of its objects."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if isinstance(hint, type) and is_dataclass(hint):
        members = {name: _converter(member) for name, member in typing.get_type_hints(hint).items()}
        return lambda value: hint(**{key: members[key](item) for key, item in value.items() if key in members})
    if origin in (types.UnionType, typing.Union):
        present = _converter(args[0])
        return lambda value: None if value is None else present(value)
    inner = _converter(args[-1]) if origin in (list, dict) else str

    def convert(value: Any) -> Any:
        if origin is Literal:
            _require(value in args, DAMAGED)
        elif hint in (int, float):
            _require(type(value) in (int, float) and 0 <= value < 1e40 and (hint is float or value % 1 == 0), DAMAGED)
            return int(value) if hint is int else value  # Some JSON tools write 1 as 1.0.
        else:
            _require(type(value) is (origin or hint), DAMAGED)
        if origin is dict:
            return {key: inner(item) for key, item in value.items()}
        return [inner(item) for item in value] if origin is list else value

    return convert


def _read_report(path: Path) -> Report:
    data = json.loads(_text(_whole(path)))
    _require("schema" in data, f"is JSON, but not a report saved by {PROGRAM}.")
    _require(data["schema"] <= SCHEMA, f"is a report of a newer schema ({data['schema']}). Upgrade this tool.")
    _require("graphs" in data, DAMAGED)
    report: Report = _converter(Report)(data)
    names = [graph.model for graph in report.graphs] + [method.model for method in report.methods]
    models = {model.name: model for model in report.models}
    report.models = [models.get(name) or Model(name) for name in dict.fromkeys([*models, *names])]
    for method in report.methods:
        for step in method.steps:
            _require(step.graph is None or report.graphs[step.graph].model == method.model, DAMAGED)
    for graph in report.graphs:
        _require(all(len(axis) == 2 for feature in graph.inputs for axis in feature.ranges), DAMAGED)
        _require(all(timing.compute_units in UNITS for timing in graph.timings), DAMAGED)
    return report


# ---- 3. ANE rules ----------------------------------------------------------------------------------------------------

# Measured on an M4 with macOS 27; older chips refuse more. docs/causes.md gives each rule's source.
MAX_AXIS = 65_536
REFUSED_INNER_AXIS = 40_000  # 32,768 was accepted; nothing between was tried.
_COMPILE_SPECS = "CoreMLBackend.generate_compile_specs"


class Rule(NamedTuple):
    """A cause. `name` stands in verdicts and in the JSON; `message` matches Core ML's words for it."""

    name: str
    reason: str
    fix: str
    pte_fix: str = ""  # Where ExecuTorch's way differs from coremltools'.
    refuses: Callable[[Node], bool] | None = None
    message: str = ""


def _variables(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.args.values() if not tensor.const] + node.outputs


def _arg(node: Node, name: str) -> Tensor:
    return node.args.get(name, Tensor())


def _inner_axis(node: Node) -> int:
    """The axis that a matmul sums over: of the last two of x, the one that is not the result's rows."""
    rows, columns = (1, 1, *_arg(node, "x").shape)[-2:]
    result = node.outputs[0].shape if node.outputs else ()
    return (rows if len(result) > 1 and rows != result[-2] and columns == result[-2] else columns) or 1


def _large_conv(node: Node) -> bool:
    """Only stride 1 was measured. Strided kernels, such as a ViT's patches, are not ruled out."""
    height, width = (size or 1 for size in (1, 1, *_arg(node, "weight").shape[2:])[-2:])
    large = height >= 32 or (width >= 16 and (height, width) != (16, 16))
    return large and max(_arg(node, "strides").ints, default=1) == 1


def _wide_pool(node: Node) -> bool:
    width = (1, *_arg(node, "kernel_sizes").ints)[-1]
    return width > 8 and width not in (32, *_arg(node, "x").shape[-1:])


_REFUSED_OPS = {
    "acos asin": "build it from `atan` and `sqrt`, which the ANE takes, or move it out of the model.",
    "atanh cosh sinh": "build it from `exp` and `log`, which the ANE takes.",
    "tan": "write it as `sin(x) / cos(x)`.",
    "mod": "write it as `x - y * floor(x / y)`.",
    "cumsum": "multiply by a constant triangular matrix of ones.",
    "band_part": "multiply by a constant triangular mask.",
    "reduce_prod": "write it as `exp(sum(log(x)))` if x is positive, or multiply slices.",
    "reduce_argmax argsort": "return the scores and rank them in the app, or use `topk`, which the ANE takes.",
    "lstm gru rnn": "unroll the cell into `linear`, `sigmoid` and `tanh` ops, with its state as inputs and outputs.",
    "scatter scatter_along_axis scatter_nd": "blend with a mask instead: `x * (1 - mask) + update * mask`.",
    "crop_resize": "crop outside the model, or use `resample`, which the ANE takes.",
    "non_zero": "keep a fixed shape and multiply by a mask.",
    "one_hot random_normal range_1d": "compute it in the app and pass it in as an fp16 input.",
    "sliding_windows": "use a strided `conv`, or slices and `concat`.",
}
_OP_RULES = {
    op: Rule(f"{op} op", f"the ANE has no {op} op.", fix) for ops, fix in _REFUSED_OPS.items() for op in ops.split()
}
# Tried in this order after _OP_RULES; the first that refuses an op names its cause.
_RULES = (
    Rule(
        "fp32 compute",
        "the ANE does not compute in fp32.",
        "convert with `ct.convert(..., compute_precision=ct.precision.FLOAT16)`.",
        f"export with `{_COMPILE_SPECS}(compute_precision=ct.precision.FLOAT16)`.",
        lambda node: node.type != "cast" and any(tensor.dtype == "fp32" for tensor in _variables(node)),
        "fp32",
    ),
    Rule(
        "per-block weights",
        "the weight is quantised per block; the ANE takes per-channel or per-tensor scales.",
        'quantise with `ct.optimize.coreml.OpLinearQuantizerConfig(granularity="per_channel")`, or palettise.',
        f'set `"granularity": "per_channel"` in `{_COMPILE_SPECS}(op_linear_quantizer_config=...)`'
        " (export_llama: `--coreml-quantize c4w`).",
        lambda node: any(tensor.per_block for tensor in node.args.values()),
        "per-cout",
    ),
    Rule(
        "int32 tensors",
        "the ANE takes no int32 tensors.",
        "do index and mask arithmetic in the app, or precompute it, and pass the result in as fp16.",
        refuses=lambda node: any(tensor.dtype == "int32" for tensor in _variables(node)),
        message=r"\bint32",
    ),
    Rule(
        "gather indices",
        "the ANE's gather takes no int16 indices.",
        "make the indices constant, or use `gather_along_axis` (`torch.gather`), which takes them.",
        refuses=lambda node: node.type == "gather" and _arg(node, "indices").dtype == "int16",
        message="gather index",
    ),
    Rule(
        "oversized axis",
        f"an axis is longer than the ANE's limit of {MAX_AXIS:,}.",
        "split the layer, such as a vocabulary head, into pieces of at most 16,384, and keep their outputs apart.",
        refuses=lambda node: any((axis or 0) > MAX_AXIS for tensor in _variables(node) for axis in tensor.shape),
        message="Tensor dimensions",
    ),
    Rule(
        "long matmul",
        "the matmul's inner axis is too long for the ANE, which takes 32,768.",
        "split the inner axis and add the partial products.",
        refuses=lambda node: node.type == "matmul" and _inner_axis(node) >= REFUSED_INNER_AXIS,
    ),
    Rule(
        "large conv kernel",
        "the conv kernel is too large for the ANE, which takes 15 wide and 31 high.",
        "split the kernel into pieces at most 15 wide and 31 high, and add their results.",
        refuses=lambda node: node.type == "conv" and _large_conv(node),
        message="large kernel",
    ),
    Rule(
        "wide pool kernel",
        "the max_pool kernel is wider than the ANE's limit of 8.",
        "chain smaller pools: at stride 1, two of width 8 equal one of width 15.",
        refuses=lambda node: node.type == "max_pool" and _wide_pool(node),
        message="Pool kernel",
    ),
    Rule(
        "slice_update op",
        "the ANE takes no standalone slice_update.",
        "build the result with `concat`, or blend with a mask.",
        message="standalone slice_update",
    ),
)
_RULES_BY_NAME = {rule.name: rule for rule in (*_OP_RULES.values(), *_RULES)}

# Causes that lie in the whole model or in Core ML's choice, not in one op.
RANGE_SHAPE = Rule(
    "range shape",
    "a range shape usually keeps a model off the ANE.",
    "list the shapes you need: `ct.convert(..., inputs=[ct.TensorType(shape=ct.EnumeratedShapes([...]))])`.",
    "list the shapes you need: `CoreMLBackend.generate_enumerated_shapes_compile_spec`,"
    " with `CoreMLPartitioner(lower_full_graph=True)`.",
)
COMPILE_FAILED = Rule(
    "ANE compile failure",
    "the ANE compiler failed on the whole graph.",
    "halve the model with `ct.models.utils.bisect_model` to find the part that fails; suspect states first.",
    "export fewer layers to find the part that fails; rule out states with"
    " `CoreMLPartitioner(take_over_mutable_buffer=False)`.",
)
OVER_1_GB = Rule(
    "over 1 GB",
    "an iPhone's ANE takes models up to about 1 GB.",
    "compress the weights, or split the model with `ct.models.utils.bisect_model`.",
    f"quantise with `{_COMPILE_SPECS}(op_linear_quantizer_config=...)`, or export the model in several parts.",
)
STRAY_FP32 = _RULES[0]._replace(
    fix="the rest is fp16 already, so look for what kept these ops in fp32: a constant beyond fp16's range"
    " (use -1e4 in masks), or an `op_selector` given with `compute_precision`.",
    pte_fix="",
)
PADDING = Rule("padded last axis", "the ANE pads the last axis to 64 bytes.", "put a long axis last.")
OUTSIDE = Rule(
    "steps outside Core ML",
    "no plan covers them, and each one interrupts Core ML.",
    "export with only `CoreMLPartitioner(lower_full_graph=True)` and no `skip_ops_for_coreml_delegation`;"
    " it then names any op that has to be rewritten.",
)
UNEXPLAINED = Rule(
    "unexplained refusal",
    "Core ML gave no reason, and no rule fits.",
    "rewrite these ops with simpler ones, or move them to the start or the end of the model.",
)
OLD_FORMAT = Rule(
    "refused layers",
    "Core ML gives no reasons for the layers of a neural network.",
    'convert again with `ct.convert(..., convert_to="mlprogram")`, for which it does.',
)
NEIGHBOUR = Rule(
    "refused neighbour",
    "switching devices around the refused ops would cost more than the ANE gains.",
    "fix the refused ops above; these should follow them.",
)
TOO_SMALL = Rule(
    "too small for the ANE",
    "the work is too small to repay the switch to the ANE.",
    "give each prediction more work (a larger batch, or several models merged), or leave it on the CPU.",
)
PREFERS_GPU = Rule(
    "GPU preferred",
    "Core ML expects the GPU to be faster.",
    "compare with `--benchmark`; to keep the GPU out, load with `compute_units=ct.ComputeUnit.CPU_AND_NE`.",
    f"compare with `--benchmark`; to keep the GPU out, use `{_COMPILE_SPECS}(compute_unit=ct.ComputeUnit.CPU_AND_NE)`.",
)
PREFERS_CPU = Rule("CPU preferred", "Core ML expects the CPU to be faster.", "check its choice with `--benchmark`.")
EDGE = Rule("edge ops", "casts, token lookups, image scaling or labelling at the model's edge; nothing to fix.", "")

_BACKEND_DEVICES: dict[str, Literal["ANE", "GPU", "CPU", "unknown"]] = {"ane": "ANE", "mps_graph": "GPU"}
_BACKEND_DEVICES.update(dict.fromkeys(("bnns", "classic_cpu", "mlc", "e5_minimal_cpu"), "CPU"))
# What converters put between token ids and their table, to wrap negative indices and narrow the type.
_INDEX_OPS = ("cast", "greater_equal", "less", "add", "select", "reshape", "squeeze", "expand_dims", "identity")


def _size(shape: Iterable[int | None]) -> float:
    size = 1.0
    for axis in shape:
        size = min(size * (axis or 1), 1e18)
    return size


def _flops(node: Node) -> float:
    """Roughly the op's arithmetic: two per multiply-add, or else one per output value."""
    result, weight = _size(node.outputs[0].shape) if node.outputs else 0.0, _arg(node, "weight").shape
    if node.type in ("conv", "linear"):
        return 2 * result * _size(weight[1:])
    if node.type == "conv_transpose":
        return 2 * _size(_arg(node, "x").shape) * _size(weight[1:])
    if node.type == "matmul":
        return 2 * result * _inner_axis(node)
    if node.type == "scaled_dot_product_attention":
        return 4 * result * _size(_arg(node, "key").shape[-2:-1])
    if node.type in ("lstm", "gru", "rnn"):
        weights = sum(_size(tensor.shape) for name, tensor in node.args.items() if name.startswith("weight"))
        return 2 * _size(_arg(node, "x").shape[:2]) * weights
    return _size(_arg(node, "x").shape) if node.type.startswith("reduce_") else result


def _lookups(function: Function) -> tuple[set[int], dict[str, int]]:
    """Find the token lookups: their ops' positions, and for each input that feeds one, the table's rows."""
    origin: dict[str, int | None] = {feature.name: None for feature in function.inputs}
    positions: set[int] = set()
    rows: dict[str, int] = {}
    for position, node in enumerate(function.nodes):
        if node.type != "gather" and node.type not in _INDEX_OPS:
            continue
        names = [tensor.name for tensor in node.args.values() if not tensor.const]
        if not node.outputs or not names or not all(name in origin for name in names):
            continue
        table = _arg(node, "x")
        if node.type != "gather":
            origin[node.outputs[0].name] = position
        elif table.const and len(table.shape) == 2 and table.dtype.startswith("fp"):
            positions.add(position)
            for name in names:  # Walks back to the inputs, as the list grows.
                if (source := origin[name]) is None:
                    rows[name] = min(rows.get(name, 1 << 31), table.shape[0] or 1)
                elif source not in positions:
                    positions.add(source)
                    names += [tensor.name for tensor in function.nodes[source].args.values() if not tensor.const]
    return positions, rows


def _edges(function: Function) -> set[int]:
    """The positions of the ops that converters put at a model's edge: casts, lookups, image scaling, labelling."""
    positions, _ = _lookups(function)
    boundary = {feature.name for feature in function.inputs}.union(function.outputs)
    boundary.update(_arg(node, "probabilities").name for node in function.nodes if node.type == "classify")
    pixels = {feature.name for feature in function.inputs if feature.kind == "image"}
    for position, node in enumerate(function.nodes):
        if node.type in ("mul", "add") and _arg(node, "x").name in pixels and _arg(node, "y").const:
            pixels.update(tensor.name for tensor in node.outputs)
            positions.add(position)
        elif node.type in ("cast", "classify") and any(
            t.name in boundary or t.name in pixels for t in _variables(node)
        ):
            positions.add(position)
    return positions


def _settle(op: Op, supported: bool | None, message: str | None) -> None:
    """Let Core ML's word on an op overrule the static check's, which remains only as a likely reason."""
    op.ane_supported = supported
    if supported is not False:
        op.reason, op.reason_source, op.rule, op.further_rules = None, None, None, []
    elif message:
        op.reason, op.reason_source = message, "coreml"
        named = next((rule.name for rule in _RULES if rule.message and re.search(rule.message, message)), None)
        if named and not (named == "int32 tensors" and op.type in _OP_RULES):  # An argmax is int32 by nature.
            op.rule, op.further_rules = named, [name for name in (op.rule, *op.further_rules) if name and name != named]


def _static_check(function: Function) -> list[Op]:
    """Make a function's ops, marking those that the ANE is known to refuse. No op gets a device."""
    edges, ops = _edges(function), []
    for position, node in enumerate(function.nodes):
        first = node.outputs[0] if node.outputs else Tensor()
        op = Op(node.type, output=first.name or None, dtype=first.dtype or None)
        op.shape = list(first.shape) if first.dtype or first.shape else None
        if function.kind == ML_PROGRAM:
            op.flops, op.edge = _flops(node), position in edges
            rules = (
                [_OP_RULES[op.type]] if op.type in _OP_RULES else [r for r in _RULES if r.refuses and r.refuses(node)]
            )
            op.ane_supported = not rules
            if rules:
                op.reason, op.reason_source, op.rule = rules[0].reason, "rules", rules[0].name
                op.further_rules = [rule.name for rule in rules[1:]]
        ops.append(op)
    return ops


def _recorded_ops(function: Function) -> list[Op]:
    """Make the ops of an analytics.mil, with the devices, costs and messages that Core ML wrote."""
    ops = _static_check(function)
    analyses = [node.analysis for node in function.nodes]
    total = sum(a.estimates_ms.get(a.backend, 0) for a in analyses if a)
    # Under compute units without the ANE, "unsupported" says nothing about an op.
    ane_allowed = "Launch_ane_ms" in function.switch_ms or any(a and (a.ane_supported or a.message) for a in analyses)
    for op, analysis in zip(ops, analyses, strict=True):
        _settle(op, analysis.ane_supported if analysis and ane_allowed else None, analysis and analysis.message)
        if analysis:
            op.device = _BACKEND_DEVICES.get(analysis.backend, "unknown")
            op.backend, op.estimates_ms = analysis.backend, analysis.estimates_ms
            op.cost = op.estimates_ms[op.backend] / total if total and op.backend in op.estimates_ms else None
    return ops


# ---- 4. Core ML worker -----------------------------------------------------------------------------------------------

# Core ML can abort, hang while it holds the GIL, and print to stdout. So each piece of work is a child process of
# this file, which takes its task from one JSON file and answers through another.

WORKER_FLAG = "--worker"
# coremltools imports each of these if it can, which takes ten times as long as the rest. None is needed here.
_HEAVY_IMPORTS = "torch torchvision torchaudio torchao executorch tensorflow transformers sklearn scipy xgboost"
_DEVICE_CLASSES = {"MLNeuralEngineComputeDevice": "ANE", "MLGPUComputeDevice": "GPU", "MLCPUComputeDevice": "CPU"}
_IMAGE_MODES = {"GRAYSCALE": "L", "GRAYSCALE_FLOAT16": "F"}  # Any other colour space is fed as RGB.
# Core ML frees a prediction's inputs later, on a thread of its own, and crashes if it held the last reference.
# The last model is kept too, so that nothing native is torn down before the answer is written.
_KEPT_ALIVE: dict[object, object] = {}

Task = dict[str, Any]

# -- In the child


def _device_name(device: object) -> str:
    if device is None:
        return "unknown"
    names = (_DEVICE_CLASSES.get(base.__name__) for base in type(device).__mro__)
    return next(filter(None, names), type(device).__name__)


def _import_coremltools() -> Any:
    import logging

    logging.disable(logging.WARNING)  # Its import warnings would crowd out Core ML's last words.
    for name in _HEAVY_IMPORTS.split():
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    ct = importlib.import_module("coremltools")
    if [int(part) for part in re.findall(r"\d+", ct.__version__)[:2]] < [8, 2]:
        raise ImportError(f"coremltools {ct.__version__} is older than 8.2")
    importlib.import_module("coremltools.libcoremlpython")
    return ct


def _compiled(ct: Any, task: Task) -> str:
    """Compile the task's source, or one function of it, unless an earlier worker has."""
    source, compiled = str(task["source"]), str(task["compiled"])
    if not os.path.exists(compiled):
        utils, scratch = ct.models.utils, os.path.join(tempfile.mkdtemp(), Path(compiled).stem)
        if task.get("alone"):  # A plan covers only the default function.
            descriptor = utils.MultiFunctionDescriptor()
            descriptor.add_function(source, src_function_name=task["alone"], target_function_name="main")
            descriptor.default_function_name = "main"
            with redirect_stderr(io.StringIO()):  # Its progress bars are not Core ML's last words.
                utils.save_multifunction(descriptor, source := scratch + ".mlpackage")
        os.rename(utils.compile_model(source, destination_path=scratch + ".mlmodelc"), compiled)
    return compiled


def _operations(block: Any) -> Iterator[Any]:
    for operation in block.operations:
        yield operation
        for nested in operation.blocks or ():
            yield from _operations(nested)


def _plan_row(operator: str, outputs: list[str], usage: Any, cost: Any = None) -> list[Any]:
    device = supported = None
    if usage is not None:
        device = _device_name(usage.preferred_compute_device)
        device = device if device in DEVICES else "unknown"
        supported = any(_device_name(candidate) == "ANE" for candidate in usage.supported_compute_devices)
    weight = float(cost.weight) if cost is not None and 0 <= cost.weight < math.inf else None
    return [operator, outputs[0] if outputs else None, device, supported, weight]


def _plan_rows(plan: Any, structure: Any, stage: str = "") -> Iterator[tuple[str, str, list[list[Any]]]]:
    """Yield the stage, the name and the rows of each function in a model's structure."""
    if structure.program is not None:
        usage = plan.get_compute_device_usage_for_mlprogram_operation
        cost = plan.get_estimated_cost_for_mlprogram_operation
        for name, function in structure.program.functions.items():
            ops = _operations(function.block)
            rows = [_plan_row(op.operator_name, [o.name for o in op.outputs], usage(op), cost(op)) for op in ops]
            yield stage, name, rows
    elif structure.neuralnetwork is not None:
        usage, layers = plan.get_compute_device_usage_for_neuralnetwork_layer, structure.neuralnetwork.layers
        yield stage, "main", [_plan_row(layer.type, layer.output_names, usage(layer)) for layer in layers]
    elif structure.pipeline is not None:
        for index, (_, inner) in enumerate(structure.pipeline.sub_models):
            yield from _plan_rows(plan, inner, _substage(stage, index))


def _plan_task(ct: Any, task: Task) -> dict[str, Any]:
    has_ane = None
    with suppress(Exception):
        devices = importlib.import_module("coremltools.models.compute_device").MLComputeDevice.get_all_compute_devices()
        has_ane = "ANE" in map(_device_name, devices)
    plans = importlib.import_module("coremltools.models.compute_plan").MLComputePlan
    plan = plans.load_from_path(_compiled(ct, task), compute_units=ct.ComputeUnit[task["units"].upper()])
    return {"has_ane": has_ane, "functions": list(_plan_rows(plan, plan.model_structure))}


def _made_array(feature: Feature, table_rows: int | None, random: Any) -> Any:
    """Make values that a model is sure to accept: attend to everything, start at position 0, stay in the table."""
    import numpy as np

    name, shape = feature.name.lower(), feature.shape or [1]
    whole = feature.dtype.startswith("int") or feature.kind == "int64" or re.search(r"(^|_)(ids?|tokens?)$", name)
    if feature.kind == "image":
        return random.integers(0, 256, shape if feature.dtype in _IMAGE_MODES else [*shape, 3])
    if "mask" in name:
        return np.ones(shape)
    if (whole or table_rows) and re.search("pos|type|segment|index|offset", name):
        return np.zeros(shape)
    if table_rows:  # Half the table, as some models add an offset; int16 at most, as converters narrow to it.
        return random.integers(0, max(1, min(table_rows // 2, 1 << 14)), shape)
    return np.ones(shape) if whole else random.random(shape, dtype=np.float32)


def _input_value(feature: Feature, array: Any) -> Any:
    """Convert to what predict takes. Of arrays that is only writable float32, float64 and int32."""
    import numpy as np

    if feature.kind == "multiArray":
        dtype = np.int32 if feature.dtype.startswith("int") else np.float64 if feature.dtype == "fp64" else np.float32
        return np.array(array, dtype=dtype, order="C")
    if feature.kind == "image":
        _require(importlib.util.find_spec("PIL"), "An image input needs Pillow. Run `pip install pillow`.")
        pixels = np.array(array, dtype=np.float32 if _IMAGE_MODES.get(feature.dtype) == "F" else np.uint8)
        return importlib.import_module("PIL.Image").fromarray(pixels)  # The mode follows from dtype and shape.
    if feature.kind == "dictionary":
        return {1 if feature.dtype == "int64" else "a": 1.0}
    scalar = {"int64": int, "double": float, "string": str}.get(feature.kind)
    if scalar is None:
        raise ComputePlanError(f"coremltools can't feed the {feature.kind} input {feature.name}.")
    return scalar(array.item())


def _load(ct: Any, target: Task) -> tuple[Callable[[], tuple[float, str]], float]:
    """Load a model and make its inputs. Give a function that times one prediction, and the load's milliseconds."""
    import numpy as np

    features, random = [Feature(**feature) for feature in target["inputs"]], np.random.default_rng(0)
    given = np.load(target["npz"]) if target["given"] else {}
    inputs = {}
    for feature in features:
        if feature.name in target["given"]:
            inputs[feature.name] = _input_value(feature, given[feature.name])
        elif feature.kind != "state" and not (feature.kind == "sequence" and feature.optional):
            made = _made_array(feature, target["table_rows"].get(feature.name), random)
            inputs[feature.name] = _input_value(feature, made)
    _KEPT_ALIVE[id(inputs)] = inputs

    def clocked(start: float, getter: str) -> tuple[float, str]:
        wall = (time.perf_counter() - start) * 1e3
        with suppress(Exception):  # CompiledMLModel has no public getter. Core ML's clock leaves out the copies.
            return getattr(model._proxy, getter)() / 1e6, "coreml"
        return wall, "wall"

    def predict() -> tuple[float, str]:
        start = time.perf_counter()
        model.predict(inputs, state=state)
        return clocked(start, "get_last_predict_duration_in_nano_seconds")

    path, units = _compiled(ct, target), ct.ComputeUnit[target["units"].upper()]
    start = time.perf_counter()
    model = ct.models.CompiledMLModel(path, compute_units=units, function_name=target["function"])
    load_ms, _ = clocked(start, "get_load_duration_in_nano_seconds")
    state = model.make_state() if any(feature.kind == "state" for feature in features) else None
    _KEPT_ALIVE["model"] = model, state
    return predict, load_ms


def _predict_task(ct: Any, task: Task) -> dict[str, Any]:
    parent = os.getppid()
    for target in task["targets"]:
        predict, load_ms = _load(ct, target)
        runs = [predict() for _ in range(task["warmup"] + task["iterations"])][task["warmup"] :]
    if task.get("sustain"):  # For --power: say that the load is over, then predict until stopped or orphaned.
        Path(task["sustain"]).touch()
        while os.getppid() == parent:
            predict()
    return {"load_ms": load_ms, "runs_ms": [ms for ms, _ in runs], "clock": runs[0][1]}


def _work(task_file: Path) -> None:
    """Do one task, write the answer beside it, and leave without running any destructor."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler can't run while Core ML holds the GIL.
    tempfile.tempdir = str(task_file.parent)
    task, ct = json.loads(task_file.read_bytes()), None
    try:
        ct = _import_coremltools()
        answer = (_predict_task if "targets" in task else _plan_task)(ct, task)
    except Exception as error:  # An NSError is a printed dictionary, whose cause may lie in a nested error.
        text = re.sub(r'^\s*\{\s*NSLocalizedDescription = "(.*)";\s*\}\s*$', r"\1", str(error))
        answer = {"error": text.replace('\\"', '"') or repr(error), "no_library": ct is None}
    task_file.with_name("answer.json").write_text(json.dumps(answer))
    os._exit(0)


# -- In the parent


class Outcome(NamedTuple):
    answer: dict[str, Any]
    error: str | None = None
    timed_out: bool = False
    compile_failure: str | None = None


@contextmanager
def _child(
    command: Sequence[str], output: Any, group: bool = True, grace: float = 2, **extra: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a process for the length of the block, then stop it and, if it has its own group, all that it started."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(command, start_new_session=group, **streams | extra)
    try:
        yield process
    finally:
        for number, seconds in ((signal.SIGINT, grace), (signal.SIGKILL, 2)):
            with suppress(OSError):
                os.killpg(process.pid, number) if group else process.send_signal(number)
            with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                process.wait(seconds)


def _worker_command(task: Task, folder: Path) -> list[str]:
    (folder / "task.json").write_text(json.dumps(task))
    # -u unbuffers C's stdout too, where Core ML's messages would otherwise be lost in a crash.
    return [sys.executable, "-u", os.path.abspath(__file__), WORKER_FLAG, str(folder / "task.json")]


def _private_home(folder: Path) -> dict[str, str]:
    """The variables that send Core ML's cache, and with it analytics.mil, into a worker's folder."""
    (folder / "home").mkdir(exist_ok=True)
    return {"CFFIXED_USER_HOME": str(folder / "home"), "TMPDIR": str(folder)}


def _outcome(folder: Path, status: int | None, timeout: float) -> Outcome:
    """Read what a worker left. A status of None means that it ran out of time."""
    words: deque[str] = deque(maxlen=3)
    failure, answer = None, None
    with (folder / "log").open(encoding="utf-8", errors="replace") as log:
        for line in filter(str.strip, log):
            words.append(line)
            if found := re.search(r"MILCompilerForANE|ANECCompile\(\) FAILED", line):
                failure = _scrub(line[found.start() :])[:300]
    with suppress(FileNotFoundError, ValueError):
        answer = json.loads((folder / "answer.json").read_bytes())
    if answer is not None:
        error = _scrub(answer.get("error", ""))[:800]
    elif status is None:
        error = f"Core ML timed out after {timeout:g} s and was stopped; raise --timeout if the model is large."
    elif status == -signal.SIGKILL:
        error = "Core ML was killed (SIGKILL), which often means that memory ran out."
    elif status < 0:
        error = f"Core ML crashed ({next((s.name for s in signal.Signals if s == -status), -status)})."
    else:
        error = f"Core ML's process ended with status {status} and no answer."
    if error and words:
        error += f" Its last words: {_scrub(' '.join(words))[-400:]}"
    return Outcome(answer or {}, error or None, answer is None and status is None, failure)


def _run_worker(
    task: Task, folder: Path, private: bool, timeout: float, meanwhile: Callable[[], None] | None = None
) -> Outcome:
    """Run a task in a child. A sustained one is stopped when `meanwhile`, called once it is ready, returns."""
    ready, deadline = folder / "ready", time.monotonic() + timeout
    command = _worker_command(task | {"sustain": meanwhile and str(ready)}, folder)
    environment = os.environ | (_private_home(folder) if private else {})
    with (folder / "log").open("wb") as log, _child(command, log, env=environment) as process:
        while process.poll() is None and time.monotonic() < deadline and not ready.exists():
            time.sleep(0.02)
        if meanwhile and ready.exists():
            meanwhile()
            if process.poll() is None:  # It predicted throughout, which is all the answer there is.
                (folder / "answer.json").write_text("{}")
        status = process.poll()
    return _outcome(folder, status, timeout)


# ---- 5. The Mac ------------------------------------------------------------------------------------------------------

POWER_SAMPLES, POWER_INTERVAL_MS = 6, 500
XCTRACE_TIME_LIMIT = 54  # Its exit status when it ends the program at the time limit. The trace is good.
_NEEDS_XCODE = (
    "--trace needs full Xcode, not only its command line tools. Install it, then select it with"
    " `sudo xcode-select -s /Applications/Xcode.app`, or set DEVELOPER_DIR."
)


def _system(*command: str, timeout: float = 30, grace: float = 2) -> tuple[int, str]:
    """Run a system command, found on PATH. Give its status and its output, or -1 and what went wrong."""
    try:
        # sudo remembers a password per terminal session, so it stays in ours.
        with _child(command, subprocess.PIPE, group=command[0] != "sudo", grace=grace) as process:
            output = process.communicate(timeout=timeout)[0]
            return process.returncode, output.decode("utf-8", "replace").strip()
    except subprocess.TimeoutExpired:
        return -1, f"{command[0]} did not end within {timeout:g} s."
    except OSError as error:
        return -1, f"{command[0]}: {_os_reason(error)}"


def _ask(*command: str) -> str:
    """A probe's answer, or "": no probe is worth losing the report for."""
    status, output = _system(*command)
    return output if status == 0 else ""


def _coremltools_version() -> str | None:
    with suppress(OSError):
        folder = _coremltools_folder()
        found = folder and re.search(r'__version__ = "(.+?)"', (folder / "version.py").read_text("utf-8"))
        return found[1] if found else None
    return None


def _machine() -> Machine:
    import platform

    machine = Machine(f"{platform.system()} {platform.machine()}", python=platform.python_version())
    machine.coremltools = _coremltools_version()
    version = re.search(r"^\d+(\.\d+)*$", _ask("sw_vers", "-productVersion"), re.MULTILINE)
    if version:
        machine.macos, machine.build = version[0], _ask("sw_vers", "-buildVersion") or None
        keys = ("machdep.cpu.brand_string", "hw.memsize", "kern.hv_vmm_present", "sysctl.proc_translated")
        chip, memory, virtual, translated = (_ask("sysctl", "-n", key) for key in keys)  # Any key may be missing.
        machine.chip, machine.memory_bytes = chip or None, int(memory) if memory.isdecimal() else None
        machine.virtual, machine.rosetta = virtual == "1" or "(Virtual)" in chip, translated == "1"
        machine.has_ane = False if "Intel" in chip and not machine.rosetta else None
    return machine


def _note_conditions(machine: Machine) -> None:
    """Record what can skew a measurement."""
    machine.on_battery |= "'Battery Power'" in _ask("pmset", "-g", "batt")
    machine.low_power |= bool(re.search(r"^\s*(low)?powermode\s+1\b", _ask("pmset", "-g"), re.MULTILINE))
    limit = re.search(r"CPU_Speed_Limit\s*=\s*(\d+)", _ask("pmset", "-g", "therm"))
    machine.throttled |= bool(limit and int(limit[1]) < 100)


@contextmanager
def _every(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    """Repeat an action in the background for the length of the block."""

    def repeat() -> None:
        while not done.wait(seconds):
            action()

    done, thread = threading.Event(), threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def _sudo_ready() -> Iterator[None]:
    """Ask for the password once, on a terminal only, and keep it from expiring during the long work."""
    if _system("sudo", "-n", "-v")[0] and sys.stdin and sys.stdin.isatty():
        print("--power runs powermetrics, and nothing else, under sudo.", file=sys.stderr)
        _system("sudo", "-v", timeout=300)
    with _every(60, lambda: _system("sudo", "-n", "-v")):
        yield


def _parse_power(text: str) -> dict[str, float]:
    """The median milliwatts of each device in powermetrics' text. A line that is cut off has no unit, and is lost."""
    from statistics import median

    readings: dict[str, list[float]] = {}
    for sample in text.split("*** Sampled system activity")[1:]:
        lines = re.findall(r"^(ANE|GPU|CPU)( \d+)? Power: (\d+(?:\.\d+)?) mW", sample, re.MULTILINE)
        for device in dict.fromkeys(line[0] for line in lines):
            totals = [float(mw) for name, engine, mw in lines if name == device and not engine]  # The GPU has two.
            engines = [float(mw) for name, engine, mw in lines if name == device and engine]
            readings.setdefault(device, []).append(totals[0] if totals else sum(engines))
    return {device: median(values) for device, values in readings.items()}


def _sample_power() -> dict[str, float]:
    for samplers in ("cpu_power,gpu_power,ane_power", "cpu_power,gpu_power"):  # The ANE's line comes with cpu_power.
        count = ("-i", str(POWER_INTERVAL_MS), "-n", str(POWER_SAMPLES))  # With a count, it ends by itself.
        status, output = _system("sudo", "-n", "powermetrics", "--samplers", samplers, *count, "-b", "1")
        if "unrecognized sampler" not in output:
            break
    readings = _parse_power(output)
    advice = " Run this on a terminal, where sudo can ask for your password." if "sudo" in output else ""
    _require(readings or status == 0, f"powermetrics failed: {_scrub(output)[-200:].rstrip('.')}.{advice}")
    return readings


def _has_xcode() -> bool:
    folder = _ask("xcode-select", "-p")  # Asked first: on a bare Mac, xcrun opens an install dialog.
    return bool(folder) and "CommandLineTools" not in folder


def _trace_template() -> list[str]:
    """The xctrace arguments that record Core ML with this Xcode. Not every Xcode has the Core ML template."""
    _require(_has_xcode(), _NEEDS_XCODE)
    status, templates = _system("xcrun", "xctrace", "list", "templates", timeout=120)
    _require(status == 0, f"xctrace did not run ({_scrub(templates)[-200:]}). {_NEEDS_XCODE}")
    if "Core ML" in map(str.strip, templates.splitlines()):
        return ["--template", "Core ML"]
    listed = [line.strip() for line in _ask("xcrun", "xctrace", "list", "instruments").splitlines()]
    instruments = [word for name in ("Core ML", "Neural Engine") if name in listed for word in ("--instrument", name)]
    _require(instruments, "This Xcode has no Core ML template or instrument for --trace. Select a newer one.")
    return ["--template", "Time Profiler", *instruments]


def _record_trace(template: list[str], path: str, command: list[str], env: dict[str, str], seconds: float) -> None:
    arguments = [*template, "--output", os.path.abspath(path), "--time-limit", f"{math.ceil(seconds)}s", "--no-prompt"]
    arguments += [word for name, value in env.items() for word in ("--env", f"{name}={value}")]
    # After the time limit, or a Ctrl-C, xctrace needs a while to save the trace. A second Ctrl-C does not wait.
    status, output = _system(
        "xcrun", "xctrace", "record", *arguments, "--launch", "--", *command, timeout=seconds + 300, grace=60
    )
    recorded = status in (0, XCTRACE_TIME_LIMIT) and os.path.exists(path)
    _require(recorded, f"xctrace failed (status {status}), so any trace it left may be empty: {_scrub(output)[-400:]}")


# ---- 6. Collecting ---------------------------------------------------------------------------------------------------


@dataclass
class Options:
    models: list[str] = field(default_factory=list)
    compute_units: str = "cpu_and_ne"
    function: str | None = None
    static: bool = False
    extract: str | None = None
    timeout: float = 900
    benchmark: bool = False
    warmup: int = 3
    iterations: int = 10
    shape: list[tuple[str, list[int]]] = field(default_factory=list)
    inputs: str | None = None
    power: bool = False
    trace: str | None = None
    trace_command: list[str] = field(default_factory=list)
    min_ane: float | None = None
    show_non_ane: bool = False
    show_ops: bool = False
    format: str = "text"
    save: str | None = None


def _measurements(options: Options) -> list[str]:
    return [f"--{flag}" for flag in ("benchmark", "power", "trace") if getattr(options, flag)]


@dataclass
class Job:
    """One Core ML model, and the graphs of the report that are its functions."""

    package: Package
    name: str  # Safe as a file name.
    embedded: bool  # In a .pte or a zip, so --extract has something to unpack.
    graphs: list[tuple[Function, Graph]] = field(default_factory=list)
    source: Path | None = None  # Our copy, once Core ML needs one.
    private_home: bool = False


@dataclass
class Target:
    """What one prediction runs: a function, or a whole pipeline. Its results go on its first graph."""

    job: Job
    graph: Graph
    inputs: list[Feature]
    table_rows: dict[str, int]
    given: list[str] = field(default_factory=list)  # The inputs that --inputs has.


@dataclass
class Run:
    """The state of one command. The report grows in place, so an interruption keeps what had finished."""

    options: Options
    cleanup: ExitStack
    report: Report = field(default_factory=Report)
    jobs: list[Job] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    extract: Path | None = None
    no_library: str | None = None

    @functools.cached_property
    def temp(self) -> Path:
        folder = tempfile.mkdtemp(prefix=PROGRAM + "-")
        self.cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        return Path(folder).absolute()

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.temp))

    def fail(self, message: str, shown: bool = False) -> None:
        """Note something asked for that could not be done, in the report too unless it is `shown` there already."""
        if message not in self.failures:
            self.failures.append(message)
            if not shown:
                self.report.errors.append(_scrub(message))

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Let a piece of work fail without costing the rest."""
        try:
            yield
        except ComputePlanError as error:
            self.fail(str(error))
        except OSError as error:
            self.fail(f"Could not {what}: {_os_reason(error)}")

    @contextmanager
    def worker(self, task: Task, private: bool, **extra: Any) -> Iterator[tuple[Outcome, Path]]:
        """Run a worker, and keep its folder, which may hold gigabytes of cache, only for the block."""
        folder = self.folder()
        outcome = Outcome({}, self.no_library)
        if not self.no_library:
            outcome = _run_worker(task, folder, private, self.options.timeout, **extra)
        if outcome.answer.get("no_library"):
            self.no_library = (
                f"coremltools can't reach Core ML: it is too old, or lacks its native library ({outcome.error})."
                " On Python 3.13 or lower, run `pip install -U --only-binary coremltools coremltools`."
            )
        _refuse(self.no_library)
        yield outcome, folder
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _progress(what: str, number: int = 1, count: int = 1) -> Iterator[None]:
    """On a terminal, keep one line that says what is running and for how long."""
    if not sys.stderr.isatty():
        yield
        return

    def show(done: bool = False) -> None:
        line = f"[{number} of {count}, {time.monotonic() - start:.0f} s] {_printable(what)}"
        with suppress(OSError):
            print("\r\033[K" + ("" if done else line[:width]), end="", file=sys.stderr, flush=True)

    start, width = time.monotonic(), shutil.get_terminal_size().columns - 1
    show()
    try:
        with _every(1, show):
            yield
    finally:
        show(done=True)


# -- Read


class Loaded(NamedTuple):
    """One input, read: a report of its own, and the work that it offers."""

    report: Report
    jobs: list[Job]
    origin: str = ""  # What tells it from a model of the same name: a saved report's name, or its folder's.
    saved: bool = False


def _safe_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")[:80] or "model"


def _make_graph(model: str, package: Package, function: Function, method: str | None = None, part: str = "") -> Graph:
    recorded = any(node.analysis for node in function.nodes)
    part = ", ".join(filter(None, (part, function.stage and f"stage {function.stage}")))
    detail = ", ".join(filter(None, (method or (package.default and function.name), part)))
    return Graph(
        model,
        f"{model}: {detail}" if detail else model,
        function.name,
        "recorded" if recorded else "static",
        _recorded_ops(function) if recorded else _static_check(function),
        method=method,
        part=part or None,
        kind=function.kind,
        opset=function.opset,
        size_bytes=None if package.suffix == ".mil" else sum(span.size for span in package.files.values()),
        converter=package.converter,
        inputs=function.inputs,
        switch_ms=function.switch_ms,
        unreadable=bool(function.unreadable),
        defect=package.defect or function.unreadable,
    )


def _load_pte(path: Path, name: str, report: Report) -> list[Job]:
    jobs: dict[int, Job] = {}
    op_count = 0
    for method_name, calls in _read_pte(path).items():
        method = Method(name, method_name, [])
        report.methods.append(method)
        first_graph: dict[int, int] = {}  # By delegate: a method may call a partition more than once.
        for call in calls:
            if (package := call.package) and call.delegate not in first_graph:
                first_graph[call.delegate] = len(report.graphs)
                part, wanted = f"partition {len(first_graph)}", call.function or package.default
                job_name = _safe_name(f"{Path(name).stem[:30]}_{method_name[:30]}_{part}")
                job = jobs.setdefault(id(package), Job(package, job_name, embedded=True))
                functions = [f for f in package.functions if wanted in (None, f.name)]
                _require(functions, DAMAGED)
                for function in functions:
                    _limit(op_count := op_count + len(function.nodes), MAX_OPS, "ops")
                    graph = _make_graph(name, package, function, method_name, part)
                    graph.app_compute_units = call.compute_units
                    job.graphs.append((function, graph))
                    report.graphs.append(graph)
            method.steps.append(replace(call.step, graph=first_graph[call.delegate] if package else None))
    return list(jobs.values())


def _load_model(run: Run, path: Path, name: str, kind: str, zipped: bool) -> Loaded:
    if kind == "report":
        return Loaded(_read_report(path), [], name, saved=True)
    model = Model(name, kind, path.stat().st_size, run.report.machine)
    report = Report(models=[model])
    if kind == "pte":
        return Loaded(report, _load_pte(path, name, report))
    package = _read_package(path, kind)
    _limit(sum(len(function.nodes) for function in package.functions), MAX_OPS, "ops")
    if kind == "mil" and len(package.functions) > 1:
        package.default = package.functions[0].name
    report.graphs = [_make_graph(name, package, function) for function in package.functions]
    model.size_bytes = report.graphs[0].size_bytes
    if report.graphs[0].source == "recorded":
        model.machine = Machine()  # Not this one, and the file does not say which.
    job = Job(package, _safe_name(Path(name).stem), zipped, list(zip(package.functions, report.graphs, strict=True)))
    return Loaded(report, [] if kind == "mil" else [job])


def _load_path(run: Run, path: Path, name: str, zipped: bool = False, root: Path | None = None) -> list[Loaded]:
    """Read one MODEL: a model, or each model in a folder or a zip."""
    with run.attempt(f"read {name}"):
        with _reading(name):
            kind = _kind(path)
            _require(not (root and kind == "zip"), "is a zip or a PyTorch file, not a model. Give it by itself.")
            if kind == "zip":
                _unzip(path, folder := run.folder())
                path, zipped, kind = folder, True, _kind(folder)
                name = name[:-4] if name.lower().endswith(".zip") else name
            if kind != "folder":
                loaded = _load_model(run, path, name, kind, zipped)
                parent = "" if path.parent in (root, run.temp if zipped else None) else _scrub(_utf8(path.parent.name))
                return [loaded._replace(origin=loaded.origin or parent)]
            paths = _find_models(path)
        return [loaded for inner in paths for loaded in _load_path(run, inner, _utf8(inner.name), zipped, path)]
    return []


def _unique(name: str, taken: Counter[str], pattern: str) -> str:
    """Number a name that is taken. Case does not tell names apart, as on a Mac's disk."""
    unique = name
    while taken[unique.lower()]:
        taken[name.lower()] += 1
        unique = pattern.format(name, taken[name.lower()])
    taken[unique.lower()] += 1
    return unique


def _merge(run: Run, inputs: list[Loaded]) -> None:
    """Join the inputs into one report, in which no two models share a name."""
    report, taken = run.report, Counter[str]()
    clashes = Counter(model.name for loaded in inputs for model in loaded.report.models)
    fresh = Counter(model.name for loaded in inputs if not loaded.saved for model in loaded.report.models)
    if len(inputs) == 1 and inputs[0].saved:
        report.version, report.command = inputs[0].report.version, inputs[0].report.command
        report.machine = inputs[0].report.machine
    for part, jobs, origin, saved in inputs:
        names = {}
        for model in part.models:
            name = (
                f"{model.name} ({origin})" if origin and (clashes if saved else fresh)[model.name] > 1 else model.name
            )
            names[model.name] = model.name = _unique(name, taken, "{} ({})")
        for graph in part.graphs:
            graph.label, graph.model = graph.label.replace(graph.model, names[graph.model], 1), names[graph.model]
        for method in part.methods:
            method.model = names[method.model]
            for step in method.steps:
                step.graph = None if step.graph is None else step.graph + len(report.graphs)
        report.models += part.models
        report.graphs += part.graphs
        report.methods += part.methods
        report.errors += part.errors
        report.trace = report.trace or part.trace
        run.jobs += jobs
    taken.clear()
    for job in run.jobs:
        job.name = _unique(job.name, taken, "{}_{}")


def _select_function(run: Run, name: str) -> None:
    """Keep only that function or method in each model that has one. Other models stay whole."""
    report = run.report
    offered = [(m.model, m.name) for m in report.methods] + [(g.model, g.method or g.function) for g in report.graphs]
    models = {model for model, offer in offered if offer == name}
    _require(models, f"No function or method is named {name}. There are: {', '.join(sorted({o[1] for o in offered}))}.")
    kept = [i for i, g in enumerate(report.graphs) if g.model not in models or (g.method or g.function) == name]
    places = {old: new for new, old in enumerate(kept)}
    report.graphs = [report.graphs[index] for index in kept]
    report.methods = [method for method in report.methods if method.model not in models or method.name == name]
    for step in (step for method in report.methods for step in method.steps if step.graph is not None):
        step.graph = places.get(step.graph or 0)
    identities = set(map(id, report.graphs))
    for job in run.jobs:
        job.graphs = [(function, graph) for function, graph in job.graphs if id(graph) in identities]
    run.jobs = [job for job in run.jobs if job.graphs]


def _read_inputs(run: Run) -> None:
    inputs = []
    for number, given in enumerate(run.options.models, 1):
        name = _file_name(given)
        with _progress(f"Reading {name}", number, len(run.options.models)):
            inputs += _load_path(run, Path(given), name if os.path.exists(Path(given)) else given)
    _merge(run, inputs)
    for model in (model for loaded in inputs if not loaded.saved for model in loaded.report.models):
        if not any(graph.model == model.name for graph in run.report.graphs):
            run.fail(f"{model.name} has no Core ML partition. Export it with `CoreMLPartitioner`.", shown=True)
    if run.options.function and inputs:
        _select_function(run, run.options.function)


# -- Extract


def _extract(run: Run, folder: Path) -> None:
    """Unpack the embedded models. Later steps add to the folder, under names that are checked here too."""
    _require(run.jobs, "There is nothing to extract: no input holds a Core ML model.")
    _require(folder.is_dir() or not os.path.lexists(folder), f"--extract needs a folder, and {folder} is not one.")
    folder.mkdir(parents=True, exist_ok=True)
    for existing, job in itertools.product(os.listdir(folder), run.jobs):
        ours = r"(\.[\w-]+)?\.(mlmodelc|analytics\.mil|swift" + (r"|mlpackage|mlmodel)" if job.embedded else ")")
        clash = re.fullmatch(re.escape(job.name) + ours, existing, re.IGNORECASE)
        _require(not clash, f"{folder / existing} already exists, and --extract never overwrites. Use another folder.")
    run.extract = folder
    for number, job in enumerate(run.jobs, 1):
        if job.embedded:
            with _progress(f"Extracting {job.name}", number, len(run.jobs)):
                _keep(run, job.package.files, job.name + job.package.suffix, [graph for _, graph in job.graphs])


def _keep(run: Run, content: Files | Path, name: str, graphs: list[Graph]) -> None:
    if run.extract:
        with run.attempt(f"write {name}"):
            if isinstance(content, Path):
                content = _folder_files(content) if content.is_dir() else {"": _whole(content)}
            _copy(content, run.extract / name)
            for graph in graphs:
                graph.extracted.append(name)


def _locate(run: Run, job: Job) -> Task:
    """Give Core ML a copy: it goes by suffix, trips over symlinks, and coremltools rewrites manifests."""
    package = job.package
    # Core ML aborts on a folder without coremldata.bin. Any other defect is named if the work then fails.
    _require(not (package.defect or "").startswith("coremldata.bin"), package.defect or "")
    if job.source is None:
        source = run.folder() / (job.name + package.suffix)
        _copy(package.files, source)
        job.source = source
    return {"source": str(job.source), "compiled": str(job.source.with_suffix(".mlmodelc"))}


def _generate_swift(run: Run, job: Job) -> None:
    """Add the model's Swift interface to --extract. It is an extra, so a failure costs only the file."""
    if job.package.suffix != ".mlmodelc":
        folder, source = run.folder(), _locate(run, job)["source"]
        command = ("xcrun", "coremlcompiler", "generate", source, str(folder), "--language", "Swift")
        _system(*command, timeout=run.options.timeout)
        for swift in itertools.islice(folder.glob("*.swift"), 1):
            _keep(run, swift, f"{job.name}.swift", [graph for _, graph in job.graphs])


# -- Plan


def _vm_refusal(machine: Machine, units: str) -> str | None:
    if machine.virtual and units not in UNITS_WITHOUT_ANE:
        return "This Mac is a virtual machine, where Core ML can hang when the ANE is allowed."
    return None


def _ane_allowed(run: Run) -> bool:
    return run.options.compute_units not in UNITS_WITHOUT_ANE and run.report.machine.has_ane is not False


def _read_analytics(folder: Path) -> list[tuple[Path, Function]]:
    found = []
    for path in sorted(folder.rglob("analytics.mil")):
        with suppress(ComputePlanError), _reading(path.name):  # Only the reasons are lost.
            found += [(path, function) for function in _read_mil(_whole(path))]
    return found


def _take_plan(run: Run, job: Job, task: Task) -> tuple[Outcome, list[tuple[Path, Function]]]:
    """Plan with a private home, which yields analytics.mil. Where that answer is in doubt, ask again without it."""
    with run.worker(task, private=True) as (first, folder):
        analytics = [(Path(shutil.copy(path, run.folder())), function) for path, function in _read_analytics(folder)]
    machine = run.report.machine
    if machine.has_ane is None and first.answer.get("has_ane"):
        machine.has_ane = True
    rows = [row for _, _, rows in first.answer.get("functions", ()) for row in rows]
    ane_allowed = _ane_allowed(run)
    if first.timed_out or any(device and (supported or not ane_allowed) for _, _, device, supported, _ in rows):
        job.private_home |= any(row[2] == "ANE" for row in rows)
        return first, analytics
    with run.worker(task, private=False) as (second, _):
        if machine.has_ane is None:
            machine.has_ane = second.answer.get("has_ane")
    if second.error and not first.error:
        return first, analytics
    placements = [
        sorted(json.dumps(row[:4]) for f in o.answer.get("functions", ()) for row in f[2]) for o in (first, second)
    ]
    if placements[0] != placements[1]:
        return second, []
    return second._replace(compile_failure=second.compile_failure or first.compile_failure), analytics


def _planned_ops(rows: list[list[Any]], static: list[Op], recorded: list[Op], ane_allowed: bool) -> list[Op]:
    """Join the plan's rows to the file's ops and to analytics.mil by output name. The plan wins; misses are fine."""
    reasons = {op.output: op for op in recorded if op.output}
    known = reasons | {op.output: op for op in static if op.output}
    ops = []
    for operator, output, device, supported, cost in rows:
        op_type = re.sub(r"^ios\d+\.", "", operator)
        if device is None and _is_constant(op_type):
            continue
        op = replace(known.get(output) or Op(""), type=op_type, operator=operator, output=output, device=device)
        twin = reasons.get(output) or Op("")
        _settle(op, supported if ane_allowed else None, twin.reason if twin.reason_source == "coreml" else None)
        backends = [backend for backend in twin.estimates_ms if _BACKEND_DEVICES.get(backend) == device]
        backend = (
            twin.backend if twin.backend in backends else min(backends, key=twin.estimates_ms.__getitem__, default=None)
        )
        op.cost, op.backend, op.estimates_ms = cost, backend if device else None, twin.estimates_ms
        ops.append(op)
    return ops


def _matching_analytics(function: Function, analytics: list[tuple[Path, Function]]) -> tuple[Path | None, Function]:
    """The recorded function that shares most tensors with this one: a pipeline leaves a file for each stage."""
    tensors = {tensor for node in function.nodes for tensor in node.outputs}

    def likeness(candidate: tuple[Path, Function]) -> tuple[int, bool]:
        shared = sum(tensor in tensors for node in candidate[1].nodes for tensor in node.outputs)
        return shared, candidate[1].name == function.name

    best = max(analytics, key=likeness, default=None)
    return best if best and (likeness(best)[0] or not function.stage) else (None, Function())


def _plan_graphs(run: Run, job: Job, graphs: list[tuple[Function, Graph]], alone: str | None) -> None:
    """Take one plan, of the whole model or of one function `alone`, and give it to the graphs that it covers."""
    units, name = run.options.compute_units, f"{job.name}.{_safe_name(alone)}" if alone else job.name
    task: Task = _locate(run, job) | {"units": units, "alone": alone}
    if alone:
        task["compiled"] = str(run.folder() / f"{name}.mlmodelc")
    outcome, analytics = _take_plan(run, job, task)
    compiled = Path(task["compiled"])
    if job.package.suffix != ".mlmodelc" and compiled.exists():
        _keep(run, compiled, f"{name}.mlmodelc", [graph for _, graph in graphs])
    if alone:
        shutil.rmtree(compiled, ignore_errors=True)
    for _, graph in graphs:
        graph.compile_failure, graph.compute_units = outcome.compile_failure, units if outcome.error else None
    _require(not outcome.error, " ".join(filter(None, (job.package.defect, outcome.error))))
    kept = set()
    for function, graph in graphs:
        offered = {key: rows for stage, key, rows in outcome.answer["functions"] if stage == function.stage}
        rows = offered.get(function.name, [])
        if alone or function.unreadable:  # Then the plan's name for it is not ours.
            rows = max(offered.values(), key=lambda rows: any(row[2] for row in rows), default=[])
        if job.package.default not in (None, function.name) and not alone and not any(row[2] for row in rows):
            graph.no_plan = "coremltools plans only the default function of a compiled model; give the .mlpackage."
            continue
        path, recorded = _matching_analytics(function, analytics)
        graph.ops = _planned_ops(rows, graph.ops, _recorded_ops(recorded), _ane_allowed(run))
        graph.source, graph.compute_units, graph.switch_ms, graph.no_plan = "plan", units, recorded.switch_ms, None
        filename = f"{name}{'.stage' + _safe_name(function.stage) if function.stage else ''}.analytics.mil"
        if path and filename not in kept:
            kept.add(filename)
            _keep(run, path, filename, [graph])


def _plan_all(run: Run) -> None:
    machine = run.report.machine
    work: dict[tuple[int, str | None], list[tuple[Function, Graph]]] = {}
    for index, job in enumerate(run.jobs):
        for function, graph in job.graphs:
            if function.kind in KINDS_WITH_OPS:
                separate = job.package.default not in (None, function.name) and job.package.suffix == ".mlpackage"
                work.setdefault((index, function.name if separate else None), []).append((function, graph))
    if work:
        # Below 14.4, coremltools 8 would wait for the plan for ever.
        too_old = [int(part) for part in (machine.macos or "0").split(".")] < [14, 4]
        _require(not too_old, f"Core ML's plan needs macOS 14.4 or later, and this is {machine.macos}. Update macOS.")
        refusal = _vm_refusal(machine, run.options.compute_units)
        _require(not refusal, f"{refusal} Use a real Mac, or `--compute_units cpu_and_gpu` or `cpu_only`.")
    last_of_job = dict(work.keys())
    for number, ((index, alone), graphs) in enumerate(work.items(), 1):
        try:
            with _progress(f"Planning {graphs[0][1].label}", number, len(work)):
                _plan_graphs(run, run.jobs[index], graphs, alone)
        except (ComputePlanError, OSError) as error:
            if run.no_library:
                raise
            for _, graph in graphs:
                graph.no_plan = f"Could not copy it: {_os_reason(error)}" if isinstance(error, OSError) else str(error)
                run.fail(f"No plan for {graph.label}: {graph.no_plan}", shown=True)
        job, needed = run.jobs[index], run.extract or _measurements(run.options)
        if job.source and last_of_job[index] == alone and not needed:  # Chunks of a model would pile up on the disk.
            shutil.rmtree(job.source.parent, ignore_errors=True)


# -- Time, sample and trace


def _signature(feature: Feature) -> str:
    """An input as `x fp16[2,16]`, with the other shapes that it takes."""
    if feature.kind not in ("multiArray", "state", "image"):
        return f"{feature.name} {feature.kind}"
    text = f"{feature.name} {feature.dtype}{' image' if feature.kind == 'image' else ''}{_dims(feature.shape)}"
    if _is_range(feature):
        axes = (str(low) if low == high else f"{low}..{high or ''}" for low, high in feature.ranges)
        return f"{text} (range [{','.join(axes)}])"
    others = [_dims(shape) for shape in feature.enumerated if shape != feature.shape]
    more = f" and {len(others) - 6} more" if len(others) > 6 else ""
    return f"{text} (or {' '.join(others[:6])}{more})" if others else text


def _dims(shape: Iterable[int | None]) -> str:
    return f"[{','.join('?' if axis is None else str(axis) for axis in shape)}]"


def _is_range(feature: Feature) -> bool:
    return any(low != high for low, high in feature.ranges)


def _takes_shape(feature: Feature, shape: list[int]) -> bool:
    within = len(shape) == len(feature.ranges) > 0 and all(
        (low or 0) <= size <= (size if high is None else high)
        for size, (low, high) in zip(shape, feature.ranges, strict=True)
    )
    return feature.kind in ("multiArray", "image") and (within or shape in (feature.shape, *feature.enumerated))


def _array_shape(feature: Feature, array: Any) -> list[int] | None:
    """The shape that an array of --inputs gives this input, or None if the input can't take the array."""
    shape, whole = list(array.shape), feature.kind == "int64" or feature.dtype.startswith("int")
    if array.dtype.kind not in ("U" if feature.kind == "string" else "biuf"):
        return None
    if whole and not ((array % 1 == 0).all() and abs(array.astype(float)).max(initial=0) < 2**31):
        return None
    if feature.kind in ("int64", "double", "string"):
        return [] if array.size == 1 else None
    if feature.kind == "image" and feature.dtype not in _IMAGE_MODES:
        shape = shape[:2] if shape[2:] == [3] else []
    return shape if _takes_shape(feature, shape) else None


def _load_arrays(path: str | None) -> dict[str, Any]:
    if not path:
        return {}
    import numpy as np

    try:
        with np.load(path) as archive:
            return {name: np.asarray(array) for name, array in archive.items()}
    except OSError as error:
        raise ComputePlanError(f"--inputs {path} could not be read: {_os_reason(error)}") from error
    except Exception as error:  # numpy passes on whatever zipfile, zlib or its own parser raises.
        raise ComputePlanError(f"--inputs {path} is not an .npz of arrays. Write it with `numpy.savez`.") from error


def _follow_shapes(target: Target, chosen: dict[str, list[int]]) -> None:
    """Give the inputs their shapes. Enumerated inputs must move together, and twins such as ids and mask do."""
    leaders = [(feature, chosen[feature.name]) for feature in target.inputs if feature.name in chosen]
    inputs = []
    for feature in target.inputs:
        shape = chosen.get(feature.name)
        for leader, lead in leaders:
            if 1 < len(feature.enumerated) == len(leader.enumerated) and lead in leader.enumerated:
                matches = [f for f, a in zip(feature.enumerated, leader.enumerated, strict=True) if a == lead]
                shape = shape or matches[0]
                both = f"{_signature(leader)} and {_signature(feature)}"
                _require(shape in matches, f"Enumerated shapes go in pairs, by their place in the list: {both}.")
            elif _is_range(feature) and feature.ranges == leader.ranges:
                shape = shape or lead
        inputs.append(replace(feature, shape=[size or 1 for size in shape or feature.shape]))
    target.inputs = inputs


def _targets(run: Run) -> list[Target]:
    """What to predict with. --shape and --inputs apply wherever they fit, and must fit somewhere."""
    targets = []
    for job in run.jobs:
        whole = bool(job.graphs[0][0].stage)
        for function, graph in job.graphs[:1] if whole else job.graphs:
            targets.append(Target(job, graph, job.package.inputs if whole else function.inputs, _lookups(function)[1]))
    arrays, shapes = _load_arrays(run.options.inputs), dict(run.options.shape)
    unused = {name: f"--inputs array {name} {array.dtype}{_dims(array.shape)}" for name, array in arrays.items()}
    _require(not unused.keys() & shapes, "--shape and --inputs name the same input. Give it in one of them.")
    unused |= {name: f"--shape {name}={_dims(shape)[1:-1]}" for name, shape in shapes.items()}
    takes = dict.fromkeys(_signature(f) for target in targets for f in target.inputs if f.kind != "state")
    for target in targets:
        chosen = {f.name: shapes[f.name] for f in target.inputs if _takes_shape(f, shapes.get(f.name, [-1]))}
        for feature in target.inputs:
            if feature.name in arrays and (shape := _array_shape(feature, arrays[feature.name])) is not None:
                chosen[feature.name] = shape
                target.given.append(feature.name)
        _follow_shapes(target, chosen)
        unused = {name: text for name, text in unused.items() if name not in chosen}
    _require(not unused, f"{'; '.join(unused.values())} fits no input. The model takes: {'; '.join(takes) or 'none'}.")
    return targets


def _predict_request(run: Run, targets: list[Target], units: str) -> Task:
    options, requests = run.options, []
    _refuse(_vm_refusal(run.report.machine, units))
    for target in targets:
        target.graph.timed_inputs = {f.name: f.shape for f in target.inputs if f.kind != "state"}
        request = {"inputs": [vars(feature) for feature in target.inputs], "table_rows": target.table_rows}
        function = target.graph.function if target.job.package.default and not target.graph.unreadable else None
        npz = options.inputs and os.path.abspath(options.inputs)
        requests.append(
            _locate(run, target.job)
            | request
            | {"units": units, "function": function, "npz": npz, "given": target.given}
        )
    return {"targets": requests, "warmup": options.warmup, "iterations": options.iterations}


def _predict(run: Run, target: Target, units: str, **extra: Any) -> dict[str, Any]:
    with run.worker(_predict_request(run, [target], units), target.job.private_home, **extra) as (outcome, _):
        target.graph.compile_failure = target.graph.compile_failure or outcome.compile_failure
    _require(not outcome.error, " ".join(filter(None, (target.job.package.defect, outcome.error))))
    return outcome.answer


def _timing(units: str, runs_ms: list[float], load_ms: float, clock: str) -> Timing:
    """The spread leaves out a tenth of the runs at each end, so that one hiccup does not void every verdict."""
    from statistics import median

    ordered, tenth = sorted(runs_ms), len(runs_ms) // 10
    spread = ordered[-1 - tenth] - ordered[tenth]
    if len(ordered) < 3:  # Too few runs to show a spread, so a wide one is assumed.
        spread = max(spread, ordered[-1] / 4)
    return Timing(units, median(ordered), ordered[0], ordered[-1], None, spread, load_ms, runs_ms, clock)


def _benchmark(run: Run, targets: list[Target]) -> None:
    for number, (target, units) in enumerate(itertools.product(targets, UNITS), 1):
        try:
            with _progress(f"Timing {units.upper()}: {target.graph.label}", number, len(targets) * len(UNITS)):
                target.graph.timings.append(_timing(units, **_predict(run, target, units)))
        except ComputePlanError as error:
            target.graph.timings.append(Timing(units, error=str(error)))
            run.fail(f"No {units.upper()} timing for {target.graph.label}: {error}", shown=True)


def _measure_power(run: Run, targets: list[Target]) -> None:
    with _progress("Sampling idle power"):
        idle = _sample_power()
    for number, target in enumerate(targets, 1):
        power = Power(run.options.compute_units, idle)
        try:
            with _progress(f"Sampling power: {target.graph.label}", number, len(targets)):
                _predict(run, target, power.compute_units, meanwhile=lambda p=power: p.busy_mw.update(_sample_power()))
        except ComputePlanError as error:
            power.busy_mw, power.error = {}, str(error)
            run.fail(f"No power reading for {target.graph.label}: {error}", shown=True)
        target.graph.power = power


def _traced_worker(run: Run, targets: list[Target], folder: Path) -> tuple[list[str], dict[str, str]]:
    """The command and variables that predict for a trace. A first run keeps the ANE compile out of the trace."""
    _refuse(run.no_library)
    task = _predict_request(run, targets, run.options.compute_units)
    private = all(target.job.private_home for target in targets)
    with _progress("Loading for the trace"):
        error = _run_worker(task, folder, private, run.options.timeout * len(targets)).error
    _require(not error, f"No trace, since the predictions failed: {error}")
    (folder / "answer.json").unlink()
    inherited = {name: os.environ[name] for name in ("PYTHONPATH",) if name in os.environ}
    return _worker_command(task, folder), inherited | (_private_home(folder) if private else {})


def _trace(run: Run, targets: list[Target], template: list[str], path: str) -> None:
    given, folder = run.options.trace_command, run.folder()
    if given and not shutil.which(given[0]):
        raise ComputePlanError(f"--trace can't run {given[0]}: there is no such program.")
    program = [os.path.abspath(shutil.which(name) or name) for name in given[:1]]
    command, env = (program + given[1:], {}) if given else _traced_worker(run, targets, folder)
    trace = Trace(_file_name(path) if os.path.isabs(path) else _utf8(path), ", ".join(template[1::2]))
    try:
        with _progress("Recording the trace"):
            _record_trace(template, path, command, env, run.options.timeout)
    except KeyboardInterrupt:  # The natural way to end the trace of an app.
        run.report.trace = trace if os.path.exists(path) else None
        raise
    run.report.trace = trace
    finished = given or not _outcome(folder, None, 0).error  # xctrace does not say how its program fared.
    _require(finished, "The traced predictions did not finish, so the trace may be short. Try a longer --timeout.")


def _work_on_mac(run: Run, targets: list[Target]) -> None:
    """What can fail at once, or needs the user, comes before the long work."""
    options, template = run.options, None
    if options.trace:
        with run.attempt("find Xcode"):
            template = _trace_template()
    if options.power and targets:
        run.cleanup.enter_context(_sudo_ready())
    with run.attempt("plan"):
        _plan_all(run)
    if run.extract and _has_xcode():
        for job in run.jobs:
            with run.attempt("write the Swift interface"):
                _generate_swift(run, job)
    for wanted, measure in ((options.benchmark, _benchmark), (options.power, _measure_power)):
        if wanted and targets and not run.no_library:
            with run.attempt("measure"):
                measure(run, targets)
            _note_conditions(run.report.machine)
    if options.trace and template and (targets or options.trace_command):
        with run.attempt("record the trace"):
            _trace(run, targets, template, options.trace)


def _collect(run: Run) -> None:
    """Fill the run's report: read, extract, plan, time, sample, trace. A wrong option raises before any work."""
    options = run.options
    machine = run.report.machine = _machine()
    _read_inputs(run)
    asked = _measurements(options)
    targets = _targets(run) if asked and run.jobs else []
    if options.extract and run.report.models:
        with run.attempt(f"extract to {options.extract}"):
            _extract(run, Path(options.extract))
    if machine.macos and not options.static:
        _work_on_mac(run, targets)
    elif asked:
        run.fail(f"{' and '.join(asked)} need{'s' * (len(asked) == 1)} macOS, and this is not a Mac.")
    needs_model = [flag for flag in asked if not (flag == "--trace" and options.trace_command)]
    planned_with = {graph.compute_units for graph in run.report.graphs if graph.source == "plan"}
    if planned_with and not run.jobs and options.compute_units not in (Options.compute_units, *planned_with):
        run.fail("--compute_units can't change a plan that was taken earlier. Give the model itself.")
    if machine.macos and needs_model and run.report.graphs and not targets:
        run.fail(f"There is nothing to run for {' and '.join(needs_model)}. Give the model itself, not its report.")
    for graph in run.report.graphs:
        if graph.unreadable and graph.source == "static":
            run.fail(f"{graph.label}: {graph.defect}", shown=True)


def analyze_one(model_path: str | os.PathLike[str], compute_units: Any) -> list[tuple[str, str, str]]:
    """Return (function, operator name, device) for each op that Core ML places, given a ct.ComputeUnit.

    Raises ComputePlanError, a RuntimeError, where there is no plan: a static check is never returned as one.
    """
    with ExitStack() as cleanup:
        run = Run(Options([os.fspath(model_path)], compute_units.name.lower()), cleanup)
        _collect(run)
    _require(not run.failures, " ".join(run.failures))
    graphs = [graph for graph in run.report.graphs if graph.source != "static"]
    _require(graphs, f"There is no compute plan for {model_path}: that takes a Mac, and a model with ops to place.")
    return [(g.function, op.operator or op.type, op.device) for g in graphs for op in g.ops if op.device]


def __getattr__(name: str) -> Any:
    """Build ExecuTorch's _COMPUTE_UNIT_CHOICES on first use, so that importing this file stays quick."""
    if name != "_COMPUTE_UNIT_CHOICES":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    members = importlib.import_module("coremltools").ComputeUnit
    return globals().setdefault(name, {units: members[units.upper()] for units in UNITS})


# ---- 7. Findings -----------------------------------------------------------------------------------------------------

SWITCH_MS = 0.125  # Every recorded launch and switch. Used only where analytics.mil does not give its own.
SMALL_FLOPS = 2 * 512**3  # An fp16 matmul moved to an M4's ANE at this size.
ACTIVE_MW = 20  # An idle ANE reads 0 mW, and a busy one hundreds.
_AGAINST_PLAN = "the plan says ANE"  # In each verdict where a measurement contradicts the plan.
_SWIFT_UNITS = {"all": "all", "cpu_and_gpu": "cpuAndGPU", "cpu_and_ne": "cpuAndNeuralEngine", "cpu_only": "cpuOnly"}


@dataclass
class Cause:
    """Why some ops are off the ANE. Over several graphs, the figures are those of the graph where it costs most."""

    kind: Literal["excluded", "refused", "not chosen", "normal"]
    name: str
    reasons: list[str]
    source: Literal["coreml", "likely", "static", "setting"]
    fix: str
    graph: str
    op_count: int
    costliest: list[Op]
    graph_count: int = 1
    cost_share: float | None = None
    flops_share: float | None = None
    route_ms: tuple[float, float] | None = None  # As chosen, and if these ops could run on the ANE.
    loss_ms: float | None = None  # The ops' own time plus that saving.
    weight: float = 0.0  # Ranks the causes where there are no times.


@dataclass
class Comparison:
    """The timings of one thing that an app calls: a function, a pipeline, or a .pte method."""

    label: str
    timings: list[Timing]
    fastest: str | None = None
    speedup_over_all: float | None = None
    verdicts: list[str] = field(default_factory=list)
    recommendation: str | None = None


@dataclass
class Findings:
    verdict: str
    causes: list[Cause]
    notes: list[str]
    comparisons: list[Comparison]
    power: dict[str, str]
    warnings: list[str]
    recommendation: list[str]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def _digits(value: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{value:,.{min(6, max(0, 2 - math.floor(math.log10(value))))}f}" if value > 0 else "0"


def _percent(share: float) -> str:
    """One decimal, which never rounds a few ops away to none or all."""
    return "<0.1%" if 0 < share < 0.0005 else ">99.9%" if 0.9995 <= share < 1 - 1e-9 else f"{share:.1%}"


def _some(names: Sequence[str], limit: int = 3) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def _tensor(op: Op) -> str:
    return "" if op.shape is None else f"{op.dtype or ''}{_dims(op.shape)}"


def _placed(ops: Iterable[Op]) -> list[Op]:
    return [op for op in ops if op.device]


def _off_ane(op: Op) -> bool:
    return op.device != "ANE" if op.device else op.ane_supported is False


def _share(part: Iterable[Op], whole: Iterable[Op], measure: Literal["cost", "flops"]) -> float | None:
    total = sum(getattr(op, measure) or 0 for op in whole)
    return sum(getattr(op, measure) or 0 for op in part) / total if total else None


def _core(ops: list[Op]) -> list[Op]:
    return [op for op in ops if not (op.edge and _off_ane(op))]


def _has_range(graph: Graph) -> bool:
    return any(map(_is_range, graph.inputs))


def _is_stage(graph: Graph) -> bool:
    """A pipeline is measured whole, so what its first stage holds covers all of them."""
    return bool(graph.part) and graph.method is None


def _fix(rule: Rule, graph: Graph) -> str:
    return rule.pte_fix if graph.method is not None and rule.pte_fix else rule.fix


def _by_model(report: Report) -> list[tuple[Model, list[Graph], list[Method]]]:
    groups: dict[str, tuple[Model, list[Graph], list[Method]]] = {m.name: (m, [], []) for m in report.models}
    for graph in report.graphs:
        groups[graph.model][1].append(graph)
    for method in report.methods:
        groups[method.model][2].append(method)
    return list(groups.values())


def _outside(methods: Iterable[Method]) -> list[Step]:
    return [step for method in methods for step in method.steps if step.kind != "coreml"]


# -- Routes


def _folded(items: Sequence[str]) -> list[str]:
    """Fold repeats: a, b, a, b, c gives (a > b) x2, c."""
    folded, start = [], 0
    while start < len(items):
        length, times = 1, 1
        for size in range(1, min(64, (len(items) - start) // 2) + 1):
            repeats, unit = 1, items[start : start + size]
            while items[start + repeats * size : start + (repeats + 1) * size] == unit:
                repeats += 1
            if repeats > 1 and size * repeats > length * times:
                length, times = size, repeats
        text = " > ".join(_folded(items[start : start + length])) if length > 1 else items[start]
        folded.append(f"({text}) x{times}" if times > 1 else text)
        start += length * times
    return folded


def _stretches(ops: list[Op]) -> list[str]:
    return [f"{device} x{len(list(run))}" for device, run in itertools.groupby(op.device for op in _placed(ops))]


def _cheapest(choices: Iterable[dict[str, float]], switch_ms: dict[str, float]) -> float:
    """Price the cheapest route as Core ML does, given each op's possible backends and its time on them."""

    @functools.cache
    def move(source: str, target: str) -> float:
        launch = switch_ms.get(f"Launch_{target}_ms", SWITCH_MS * (target == "ane"))
        switch = switch_ms.get(f"Src_{source}_Dest_{target}_ms", SWITCH_MS) if source else 0
        return 0 if source == target else launch + switch

    best = {"": 0.0}
    for times in choices:
        best = {to: ms + min([so_far + move(at, to) for at, so_far in best.items()]) for to, ms in times.items()}
    return min(so_far + (move(at, "bnns") if at == "ane" else 0) for at, so_far in best.items())


def _pricer(graph: Graph) -> Callable[[list[Op]], tuple[float, float] | None] | None:
    """Make the function that prices moving some ops to the ANE, if Core ML's estimates cover the graph."""
    ops = [op for op in graph.ops if op.backend in op.estimates_ms]
    if not ops or len(ops) < 0.9 * len(_placed(graph.ops)):
        return None
    own = [op.estimates_ms[op.backend or ""] for op in ops]
    chosen = _cheapest(({op.backend or "": ms} for op, ms in zip(ops, own, strict=True)), graph.switch_ms)
    # Our model of the route can beat Core ML's choice a little by itself, which is no gain from a fix.
    to_beat = min(chosen, _cheapest((op.estimates_ms for op in ops), graph.switch_ms)) * (1 - 1e-9)

    def price(moved: list[Op]) -> tuple[float, float] | None:
        identities = set(map(id, moved))
        pairs = zip(ops, own, strict=True)
        choices = (op.estimates_ms | {"ane": ms} if id(op) in identities else op.estimates_ms for op, ms in pairs)
        fixed = _cheapest(choices, graph.switch_ms)
        return (chosen, fixed) if fixed < to_beat and _digits(fixed) != _digits(chosen) else None

    return price


# -- Causes


def _exclusions(graph: Graph, machine: Machine) -> list[Rule]:
    """The settings that rule the ANE out, whatever the ops are: the .pte's own first, then the plan's."""
    rules = []
    if graph.app_compute_units in UNITS_WITHOUT_ANE:
        setting = f"compute_units={graph.app_compute_units}"
        fix = f"export with `{_COMPILE_SPECS}(compute_unit=ct.ComputeUnit.CPU_AND_NE)`"
        reason = f"the .pte's own compile spec says {setting}, and that is what the app runs with."
        rules.append(Rule(setting, reason, f"{fix} (export_llama: `--coreml-compute-units cpu_and_ne`)."))
    placed = _placed(graph.ops)
    if graph.compute_units in UNITS_WITHOUT_ANE:
        setting = f"--compute_units {graph.compute_units}"
        fix = "plan with `--compute_units cpu_and_ne`, and see that the app's compute units allow the ANE too."
        rules.append(Rule(setting, f"{setting} does not allow the ANE.", fix))
    elif placed and machine.has_ane is False:
        fix = "run this on Apple silicon, with an arm64 Python."
        rules.append(Rule("the hardware", "this Mac has no ANE (Intel Macs have none).", fix))
    elif placed and all(op.ane_supported is None and op.device != "ANE" for op in placed):
        reason, fix = "it was recorded without the ANE.", "plan the model itself, with `--compute_units cpu_and_ne`."
        rules.append(Rule("the recording's compute units", reason, fix))
    return rules if graph.ops else []


def _why_not_chosen(graph: Graph, ops: list[Op], blocked: bool) -> Rule:
    """Core ML gives no reason for an op that the ANE supports, so this is an inference."""
    if _has_range(graph):
        return RANGE_SHAPE
    if blocked:
        return NEIGHBOUR
    if any(op.device == "GPU" for op in ops):
        return PREFERS_GPU
    whole = all(op.device or op.type == "identity" for op in graph.ops)  # A partial plan says little of sizes.
    return TOO_SMALL if whole and 0 < sum(op.flops for op in ops) < SMALL_FLOPS else PREFERS_CPU


def _why_refused(graph: Graph, op: Op, unexplained: Rule, mostly_fp16: bool) -> Rule:
    if rule := _RULES_BY_NAME.get(op.rule or ""):
        return STRAY_FP32 if mostly_fp16 and rule.name == STRAY_FP32.name else rule
    if op.reason:  # A message that no rule knows is its own cause; sizes in it do not make it another.
        rule = RANGE_SHAPE if _has_range(graph) else UNEXPLAINED
        return rule._replace(name=re.sub(r"\d+", "N", op.reason).rstrip(".")[:60])
    return unexplained


def _refusals(graph: Graph) -> dict[Rule, list[Op]]:
    """The refused ops by cause, without the normal ones."""
    # A failed compile shows as a plan in which no op supports the ANE, for no reason of the ops' own.
    all_refused = not any(op.ane_supported for op in graph.ops) and sum(not op.reason for op in graph.ops) > 1
    unexplained = UNEXPLAINED
    if graph.kind == NEURAL_NETWORK and not _has_range(graph):
        unexplained = OLD_FORMAT
    elif _has_range(graph) and not graph.compile_failure:
        unexplained = RANGE_SHAPE
    elif graph.compile_failure or all_refused:
        unexplained = COMPILE_FAILED
    mostly_fp16 = 2 * sum(op.dtype == "fp16" for op in graph.ops) > len(graph.ops)
    groups: dict[Rule, list[Op]] = {}
    for op in graph.ops:
        if op.ane_supported is False and _off_ane(op) and not op.edge:
            groups.setdefault(_why_refused(graph, op, unexplained, mostly_fp16), []).append(op)
    return groups


def _graph_causes(graph: Graph, machine: Machine) -> list[Cause]:
    exclusions, price = _exclusions(graph, machine), _pricer(graph)
    total_cost, total_flops = sum(op.cost or 0 for op in graph.ops), sum(op.flops for op in graph.ops)

    def cause(kind: Any, rule: Rule, ops: list[Op], source: Any, route: tuple[float, float] | None = None) -> Cause:
        said = Counter(op.reason for op in ops if op.reason and op.reason_source == "coreml" and kind == "refused")
        reasons = [message for message, _ in said.most_common()] or [rule.reason]
        costliest = sorted(ops, key=lambda op: (-(op.cost or 0), -op.flops))[:5] if kind != "excluded" else []
        # On macOS 14.5, a plan's weights add up to less than 1.
        costliest = [replace(op, cost=op.cost and op.cost / total_cost) for op in costliest]
        source = "coreml" if said else source
        found = Cause(kind, rule.name, reasons, source, _fix(rule, graph), graph.label, len(ops), costliest)
        found.cost_share = sum(op.cost or 0 for op in ops) / total_cost if total_cost else None
        found.flops_share = sum(op.flops for op in ops) / total_flops if total_flops else None
        found.weight = ((found.cost_share if total_cost else found.flops_share) or 0) * (total_flops or 1)
        if price:
            found.route_ms = route
            found.loss_ms = sum(op.estimates_ms.get(op.backend or "", 0) for op in ops)
            found.loss_ms += route[0] - route[1] if route else 0
        return found

    causes = [cause("excluded", rule, graph.ops, "setting") for rule in exclusions]
    off = [op for op in graph.ops if _off_ane(op) and op.ane_supported is not None]
    groups, source = _refusals(graph), "static" if graph.source == "static" else "likely"
    ranked = sorted(groups.items(), key=lambda group: -sum(op.cost or 0 for op in group[1]))
    for place, (rule, ops) in enumerate(ranked):  # Each price walks the whole graph, hence the bound.
        causes.append(cause("refused", rule, ops, source, price(ops) if price and place < 40 else None))
    if passed_over := [op for op in off if op.ane_supported and not op.edge]:
        refused = [op for ops in groups.values() for op in ops]
        blocked = bool(refused) and (not price or price(refused) is not None)
        causes.append(cause("not chosen", _why_not_chosen(graph, passed_over, blocked), passed_over, "likely"))
    if edges := [op for op in off if op.edge]:
        causes.append(cause("normal", EDGE, edges, source))
    return causes


def _ranked(causes: list[Cause]) -> list[Cause]:
    """Merge the causes that repeat, and put the costliest first. A consequence follows the causes of it."""
    timed = all(cause.loss_ms is not None for cause in causes)

    def loss(cause: Cause) -> tuple[float, float, int]:
        return (cause.loss_ms or 0) if timed else cause.weight, cause.flops_share or 0, cause.op_count

    merged: dict[tuple[str, ...], Cause] = {}
    for cause in sorted(causes, key=loss, reverse=True):
        first = merged.setdefault((cause.kind, cause.name, cause.fix), replace(cause, graph_count=0))
        if first.graph_count:
            first.op_count, first.weight = first.op_count + cause.op_count, first.weight + cause.weight
            first.loss_ms = (first.loss_ms or 0) + (cause.loss_ms or 0) if timed else first.loss_ms
        first.graph_count += 1
    tiers = {NEIGHBOUR.name: 2, EDGE.name: 3}
    by_loss = sorted(merged.values(), key=loss, reverse=True)
    return sorted(by_loss, key=lambda cause: 0 if cause.kind == "excluded" else tiers.get(cause.name, 1))


def _main_cause(causes: list[Cause]) -> Cause | None:
    return next((cause for cause in _ranked(causes) if cause.kind != "normal"), None)


def _graph_notes(graph: Graph) -> Iterator[tuple[Rule, str]]:
    if graph.compile_failure:
        yield COMPILE_FAILED, f"Core ML printed: {graph.compile_failure.rstrip('.')}"
    if ranged := [_signature(feature) for feature in graph.inputs if _is_range(feature)]:
        planned = "a plan describes" if graph.source == "static" else "this plan describes"
        yield RANGE_SHAPE, f"{_some(ranged)}; {planned} the default shape, shown first"
    if (graph.size_bytes or 0) > 1e9:
        yield OVER_1_GB, f"the Core ML model takes {_bytes(graph.size_bytes or 0)}"
    further = {name: op for op in _core(graph.ops) for name in op.further_rules if name in _RULES_BY_NAME}
    for name, op in further.items():
        yield _RULES_BY_NAME[name], f"besides its {op.rule}, this too refuses {op.output} {_tensor(op)}"
    padded = []
    for op in graph.ops:
        if op.dtype == "fp16" and op.shape and 0 < (op.shape[-1] or 0) <= 8 and op.ane_supported is not False:
            padded.append((2 * _size(op.shape) * (32 / (op.shape[-1] or 1) - 1), op))
    waste, op = max(padded, key=lambda pair: pair[0], default=(0, Op("")))
    if waste >= 1e6 and op.shape:
        factor = 32 / (op.shape[-1] or 1)
        yield PADDING, f"{op.output} {_tensor(op)} takes {factor:.3g}x its size, {_bytes(waste)} more"


def _bytes(size: float) -> str:
    unit = min(int(math.log10(max(size, 1))) // 3, 3)
    return f"{_digits(size / 1000**unit)} {('B', 'kB', 'MB', 'GB')[unit]}"


def _notes(report: Report, causes: list[Cause]) -> tuple[list[str], list[str]]:
    """The notes on the models, each said once, and their fixes."""
    found: dict[tuple[Rule, str], list[tuple[str, str]]] = {}
    for graph in report.graphs:
        for rule, detail in _graph_notes(graph):
            found.setdefault((rule, _fix(rule, graph)), []).append((graph.label, detail))
    for model, graphs, methods in _by_model(report):
        if graphs and (steps := Counter(step.name for step in _outside(methods))):
            names = [f"{name} x{count}" if count > 1 else name for name, count in steps.most_common()]
            found.setdefault((OUTSIDE, OUTSIDE.fix), []).append((model.name, _some(names, 5)))
    notes, given = [], {cause.fix for cause in causes}
    for (rule, fix), ((label, detail), *others) in found.items():
        where = f" (in {label}{f' and {len(others)} more' if others else ''})" if len(report.graphs) > 1 else ""
        notes.append(f"{_sentence(rule.name)}: {detail}{where}. {_sentence(rule.reason)}")
        notes[-1] += "" if fix in given else f" Try: {fix}"
    defects = {graph.model: graph.defect for graph in report.graphs if graph.defect and not graph.no_plan}
    notes += [f"Incomplete file: in {model}, {defect}" for model, defect in defects.items()]
    return notes, [f"{_sentence(rule.name)}: {fix}" for rule, fix in found]


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


# -- Measurements


def _spread(timing: Timing) -> float:
    return (timing.max_ms or 0) - (timing.min_ms or 0) if timing.spread_ms is None else timing.spread_ms


def _faster(quick: Timing | None, slow: Timing | None) -> float:
    """How many times faster the first is, or 0 unless the gap exceeds both runs' spread, and 5%."""
    if not (quick and slow and quick.median_ms and slow.median_ms):
        return 0
    clear = slow.median_ms - quick.median_ms > max(_spread(quick), _spread(slow), 0.05 * slow.median_ms)
    return slow.median_ms / quick.median_ms if clear else 0


def _noisy(timing: Timing) -> bool:
    return _spread(timing) > 0.3 * (timing.median_ms or 0) > 0


def _alike(first: Timing | None, second: Timing | None) -> bool:
    """Neither is faster, in runs steady enough that a real difference would have shown."""
    steady = first and second and not _noisy(first) and not _noisy(second)
    return bool(steady) and not _faster(first, second) and not _faster(second, first)


def _ane_rose(power: Power) -> bool:
    idle = power.idle_mw.get("ANE", 0)
    return power.busy_mw.get("ANE", 0) - idle > max(ACTIVE_MW, idle / 2)


def _timing_verdicts(ran: dict[str, Timing], best: Timing, graphs: list[Graph], has_ane: bool) -> Iterator[str]:
    every, gpu, ane, cpu = map(ran.get, UNITS)
    ops = _placed(op for graph in graphs for op in graph.ops)
    on_ane = [op for op in ops if op.device == "ANE"]
    # Unless the plan uses the ANE, only a wide gap shows it at work.
    if has_ane and (ratio := _faster(ane, cpu)) > (1 if on_ane else 1.5):
        yield f"The ANE is working: CPU_AND_NE is {ratio:.2f}x faster than CPU_ONLY."
    # A few cheap ops on the ANE would not show in the time, so they are no ground for suspicion.
    if (_share(on_ane, ops, "cost") or len(on_ane) / max(len(ops), 1)) >= 0.3 and _alike(ane, cpu):
        powers = [graph.power for graph in graphs if graph.power]
        check = "" if powers else " Check with --power."
        suspicion = f"Suspect a silent fallback: {_AGAINST_PLAN}, but CPU_AND_NE runs like CPU_ONLY.{check}"
        yield "The ANE draws power, but is no faster than the CPU here." if any(map(_ane_rose, powers)) else suspicion
    if ratio := _faster(gpu, every):
        usable = has_ane and not (ops and all(op.ane_supported is False for op in ops))
        yield f"CPU_AND_GPU beats ALL by {ratio:.2f}x{': switching devices costs more than the ANE gains' * usable}."
    if _faster(cpu, every) or _alike(cpu, every):
        helped = _faster(gpu, cpu) or _faster(ane, cpu)
        yield "ALL is no faster than CPU_ONLY" + (", so ALL chooses badly." if helped else ": no accelerator helps.")
    if (ratio := _faster(best, ane)) >= 2:
        yield f"CPU_AND_NE is far slower: it takes {ratio:.2f}x the time of {best.compute_units.upper()}."
    if every and best is not every and not _faster(best, every):
        yield f"{best.compute_units.upper()}'s lead over ALL is within the runs' own spread."


def _setting(units: str, pte: bool) -> str:
    name = f"ct.ComputeUnit.{units.upper()}"
    if pte:
        return f"ExecuTorch: `{_COMPILE_SPECS}(compute_unit={name})`"
    return f"Swift: `configuration.computeUnits = .{_SWIFT_UNITS[units]}`; Python: `compute_units={name}`"


def _compare(label: str, timings: list[Timing], graphs: list[Graph], machine: Machine) -> Comparison:
    ran = {timing.compute_units: timing for timing in timings if timing.median_ms}
    if not ran:
        return Comparison(label, timings)
    best, every = min(ran.values(), key=lambda timing: timing.median_ms or 0), ran.get("all")
    speedup = (every.median_ms or 0) / (best.median_ms or 1) if every else None
    verdicts = list(_timing_verdicts(ran, best, graphs, machine.has_ane is not False))
    units = best.compute_units if _faster(best, every) or not every else "all"
    why = "" if units == best.compute_units else ", as no other is clearly faster"
    advice = f"Use {units.upper()}{why}. {_setting(units, graphs[0].method is not None)}."
    return Comparison(label, timings, best.compute_units, speedup, verdicts, advice)


def _summed(graphs: list[Graph]) -> list[Timing]:
    sums = []
    for units in UNITS:
        parts = [timing for graph in graphs for timing in graph.timings if timing.compute_units == units]
        total = Timing(units, spread_ms=sum(map(_spread, parts)))
        if len(parts) < len(graphs) or any(part.error for part in parts):
            total.error = "not every partition was timed."
        else:
            for name in ("median_ms", "min_ms", "max_ms", "load_ms"):
                setattr(total, name, sum(getattr(part, name) or 0 for part in parts))
        sums.append(total)
    return sums


def _comparisons(report: Report) -> list[Comparison]:
    comparisons = []
    for model, graphs, methods in _by_model(report):
        for method in methods:
            called = [report.graphs[step.graph] for step in method.steps if step.graph is not None]
            if any(graph.timings for graph in called):
                timings = called[0].timings if len(called) == 1 else _summed(called)
                comparisons.append(_compare(f"{model.name}: {method.name}", timings, called, model.machine))
        for graph in graphs:
            if graph.timings and graph.method is None:
                label, covered = (model.name, graphs) if _is_stage(graph) else (graph.label, [graph])
                comparisons.append(_compare(label, graph.timings, covered, model.machine))
    return comparisons


def _power_verdict(power: Power, planned: list[Op]) -> str:
    idle, busy = power.idle_mw.get("ANE"), power.busy_mw.get("ANE")
    if power.error or idle is None or busy is None:
        return f"Unavailable: {power.error or 'powermetrics gave no ANE reading.'}"
    if power.compute_units in UNITS_WITHOUT_ANE:
        return f"Nothing to judge: --compute_units {power.compute_units} does not allow the ANE."
    if _ane_rose(power):
        return f"ANE active: it drew {busy - idle:,.0f} mW more while predicting."
    if not power.busy_mw.get("CPU") or power.busy_mw == power.idle_mw:
        return "Unavailable: the power counters did not move, so a reading of 0 proves nothing."
    if idle > ACTIVE_MW:
        return "Unavailable: another program was using the ANE already."
    if any(op.device == "ANE" for op in planned):
        return f"Silent fallback: the ANE stayed idle while predicting, although {_AGAINST_PLAN}."
    if any(op.ane_supported is not None for op in planned):
        return "ANE idle: the model fell back to the CPU or the GPU, as the plan forecast."
    return "Silent fallback: the ANE stayed idle while predicting."


def _warnings(report: Report) -> list[str]:
    conditions = {
        "on_battery": "The Mac was on battery, which can slow it. Plug it in.",
        "low_power": "Low Power Mode was on, which slows the Mac. Turn it off.",
        "throttled": "The Mac was under a thermal limit. Let it cool down.",
        "virtual": "This is a virtual machine, with no usable ANE. Measure on a real Mac.",
        "rosetta": "Python ran under Rosetta, which can skew the times. Use an arm64 Python.",
    }
    machines = [model.machine for model, graphs, _ in _by_model(report) if any(g.timings or g.power for g in graphs)]
    warnings = [text for name, text in conditions.items() if any(getattr(machine, name) for machine in machines)]
    timings = [timing for graph in report.graphs for timing in graph.timings]
    noisy = {t.compute_units.upper() for t in timings if _noisy(t) or (t.max_ms or 0) > 3 * (t.min_ms or 0)}
    if noisy:
        remedy = "Close other programs, or raise --warmup and --iterations."
        warnings.append(f"The runs under {', '.join(sorted(noisy))} were noisy, which can hide a difference. {remedy}")
    return warnings


# -- Verdicts


def _app_exclusion(model: Model, graphs: list[Graph]) -> str | None:
    excluded = [graph for graph in graphs if graph.app_compute_units in UNITS_WITHOUT_ANE]
    if not excluded:
        return None
    which = "it" if len(excluded) == len(graphs) else f"{len(excluded)} of its {len(graphs)} partitions"
    shown = "static check" if excluded[0].source == "static" else "plan"
    return (
        f"{model.name} was exported with compute_units={excluded[0].app_compute_units}, so the app never runs {which}"
        f" on the ANE, whatever the {shown} below says."
    )


def _placement(graphs: list[Graph]) -> str:
    """Where the ops run, in a sentence. Ops at the edge that are off the ANE stay out of the figures."""
    planned = [graph for graph in graphs if graph.source != "static"]
    ops = _placed(op for graph in planned for op in graph.ops)
    if planned and not ops:
        return "Core ML's plan is empty, so it says nothing about where the ops run."
    if not planned:
        ops = [op for graph in graphs for op in graph.ops if op.ane_supported is not None]
    if not ops:
        if any(graph.unreadable for graph in graphs):
            return "Its ops could not be read."
        layers = any(graph.ops for graph in graphs)
        return "Static check only, which has no rules for neural-network layers." if layers else "No ops to place."
    core = _core(ops) or ops
    off = [op for op in core if _off_ane(op)]
    aside = f", not counting {_count(len(ops) - len(core), 'normal edge op')}" if len(core) < len(ops) else ""
    if not planned:
        share = f" ({_percent(_share(off, core, 'flops') or 0)} of the arithmetic)" if off else ""
        refused = f"{len(off):,}" if off else "none"
        return (
            f"Static check, not Core ML's plan: the ANE refuses {refused} of {_count(len(core), 'op')}{share}{aside}."
        )
    cost = _share(off, core, "cost") if len(planned) == 1 else None
    share = "" if cost is None else f" ({_percent(1 - cost)} of the estimated compute)"
    if unplaced := sum(len(graph.ops) for graph in planned) - len(ops):
        aside += f"; it gives {unplaced:,} more no device"
    return f"Core ML puts {len(core) - len(off):,} of {_count(len(core), 'op')} on the ANE{share}{aside}."


def _verdict(model: Model, graphs: list[Graph], methods: list[Method], causes: list[Cause]) -> str:
    if not graphs:
        return f"{model.name} has no Core ML partition, so none of it runs in Core ML."
    main = _main_cause(causes)
    if excluded := _app_exclusion(model, graphs):
        return excluded
    if main and main.kind == "excluded":
        return f"No op is on the ANE, because {main.reasons[0]}"
    parts = [_placement(graphs)]
    unplanned = [graph for graph in graphs if graph.source == "static" and (graph.ops or graph.unreadable)]
    if unplanned and any(graph.no_plan or graph.source != "static" for graph in graphs):
        parts.append(f"Core ML gave no plan for {_count(len(unplanned), 'graph')}.")
    if main:
        lead = {"coreml": "Main cause", "static": "Main refusal"}.get(main.source, "Likely main cause")
        parts.append(f"{lead}: {main.name}.")
    elif any(graph.source == "static" and _has_range(graph) for graph in graphs):
        parts.append("Its range shape may still keep it off the ANE.")
    if any(graph.compile_failure for graph in graphs):
        parts.append("The ANE compiler reported a failure.")
    if outside := _outside(methods):
        parts.append(f"Outside Core ML: {_count(len(outside), 'step')}.")
    return " ".join(parts)


def _next_step(report: Report, has_advice: bool) -> str | None:
    """What to run next, where the report is not the last word."""
    graphs = [graph for graph in report.graphs if graph.ops]
    if any(graph.no_plan and graph.compute_units in ("all", "cpu_and_ne") and not graph.defect for graph in graphs):
        return "Core ML failed to plan. If `--compute_units cpu_only` works, suspect the ANE's or GPU's compiler."
    if report.machine.macos and (report.errors or any(graph.no_plan for graph in graphs)):
        return None  # Each error has its own remedy.
    if any(graph.source == "static" for graph in graphs):
        return "For the real placement, get Core ML's plan: that takes a Mac with Apple silicon, and no --static."
    if any(2 * len(_placed(graph.ops)) < len(graph.ops) for graph in graphs):
        return "The plan says too little. Add `--benchmark` to measure, or `--static` to see what the ANE refuses."
    if has_advice or not graphs or any(graph.timings for graph in graphs):
        return None
    differs = any(graph.app_compute_units == "all" != graph.compute_units for graph in graphs)
    also = ", and `--compute_units all` to plan as the app runs" if differs else ""
    return f"Nothing to change in the plan. If the model is still slow, add `--benchmark`{also}."


def _recommendation(report: Report, findings: Findings, note_fixes: list[str], fell_back: bool) -> list[str]:
    settings: dict[str, list[str]] = {}
    for comparison in findings.comparisons:
        if comparison.recommendation:
            settings.setdefault(comparison.recommendation, []).append(comparison.label)
    lines = [text if len(settings) == 1 else f"{_some(labels)}: {text}" for text, labels in settings.items()]
    if fell_back:
        lines.append("Look for `ANECCompile() FAILED` in the app's log, and record `--trace` to see what runs instead.")
    # Once the compute units are timed, the setting above replaces the advice on them.
    real = [c for c in findings.causes if c.kind != "normal" and not (settings and c.kind == "excluded")]
    for cause in real[:2] if real and real[0].kind == "excluded" else real[:1]:
        where = f" in {cause.graph}" if len(report.models) > 1 else ""
        lines.append(f"{'Then' if lines else 'First'}, for {cause.name}{where}: {cause.fix}")
    lines += [] if real else note_fixes[:1]
    return [*lines, *filter(None, [_next_step(report, bool(lines))])]


def _findings(report: Report) -> tuple[Findings, dict[str, list[Cause]]]:
    """The report's findings, and each graph's own causes by its label."""
    by_graph, verdicts, power = {}, {}, {}
    for model, graphs, methods in _by_model(report):
        by_graph.update({graph.label: _ranked(_graph_causes(graph, model.machine)) for graph in graphs})
        own = [cause for graph in graphs for cause in by_graph[graph.label]]
        verdicts[model.name] = _verdict(model, graphs, methods, own)
        for graph in graphs:
            if graph.power:
                covered = graphs if _is_stage(graph) else [graph]
                power[graph.label] = _power_verdict(graph.power, _placed(op for g in covered for op in g.ops))
    every = [cause for causes in by_graph.values() for cause in causes]
    causes, comparisons = _ranked(every), _comparisons(report)
    named = {
        name: text if len(verdicts) == 1 or text.startswith(name) else f"{name}: {text}"
        for name, text in verdicts.items()
    }
    verdict = " ".join(named.values())
    if len(named) > 2:  # One line can't hold them all, so it names the model with the costliest cause.
        worst = next((g.model for g in report.graphs if causes and g.label == causes[0].graph), next(iter(named)))
        verdict = f"{len(named)} models; the summary has each. {named[worst]}"
    measured = [*power.values(), *(text for comparison in comparisons for text in comparison.verdicts)]
    if fell_back := any(_AGAINST_PLAN in text for text in measured):
        verdict += " The measurements point to a silent fallback."
    notes, fixes = _notes(report, causes)
    findings = Findings(verdict, causes, notes, comparisons, power, _warnings(report), [])
    findings.recommendation = _recommendation(report, findings, fixes, fell_back)
    return findings, by_graph


def _cannot_gate(model: Model, graphs: list[Graph], static: bool) -> str | None:
    """Why --min_ane has nothing to judge this model by."""
    for graph in graphs:
        if graph.kind not in KINDS_WITH_OPS:
            continue
        if graph.source == "static" and not static:
            return f"{graph.label} has no plan from Core ML. To gate on the static check, add --static."
        if graph.source == "static" and (graph.kind == NEURAL_NETWORK or graph.unreadable):
            return f"the static check can't judge the ops of {graph.label}."
        if graph.source != "static" and not _placed(graph.ops):
            return f"the plan of {graph.label} is empty."
        if graph.source != "static" and model.machine.has_ane is False:
            return "this Mac has no ANE."
    return None if any(graph.ops for graph in graphs) else "it has no ops to place."


def _gate(report: Report, minimum: float, static: bool) -> Iterator[tuple[int, str]]:
    """Yield an exit status and a sentence for each model."""
    for model, graphs, methods in _by_model(report):
        if reason := _cannot_gate(model, graphs, static):
            yield 1, f"--min_ane can't judge {model.name}: {reason}"
            continue
        allowed = [graph for graph in graphs if graph.app_compute_units not in UNITS_WITHOUT_ANE]
        on = sum(
            bool(op.ane_supported) if g.source == "static" else op.device == "ANE" for g in allowed for op in g.ops
        )
        total = sum(len(graph.ops) for graph in graphs) + len(_outside(methods))
        state = "not ruled out for the ANE" if any(graph.source == "static" for graph in graphs) else "on the ANE"
        met = 100 * on >= minimum * total - 1e-9
        edges = sum(len(graph.ops) - len(_core(graph.ops)) for graph in graphs)
        share = f"{on:,} of {_count(total, 'op')} ({_percent(on / total)}) {state}"
        share += f", counting {_count(edges, 'normal edge op')} as off it" if edges else ""
        yield 0 if met else 3, f"--min_ane {minimum:g} {'met' if met else 'not met'}: {model.name} has {share}."


# ---- 8. Rendering ----------------------------------------------------------------------------------------------------

GITHUB_LIMIT = 65_000  # A comment takes 65,536 characters; the rest is left for the user's own words.
TOP_ROWS, TOP_CAUSES, TOP_STEPS = 8, 4, 12  # What the default report shows, so that it fits on a screen.
MAX_LINE = 2_000


class Lines(NamedTuple):
    """Sentences, one to a line. In Markdown, verbatim ones are a code block and the others a list or a paragraph."""

    lines: list[str]
    verbatim: bool = False


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    numbers: range = range(0)  # The columns that are aligned to the right.
    top: int | None = None  # Text shows only so many rows; Markdown folds a longer table away.


class Entries(NamedTuple):
    """A heading over counted items, each with lines of its own."""

    heading: str
    entries: list[tuple[int, str, list[str]]]
    top: int | None = None


Block = Lines | Table | Entries


class Section(NamedTuple):
    title: str | None
    blocks: list[Block]
    style: Literal["plain", "folded", "flush"] = "plain"  # Folded in Markdown; flush is not indented in text.


# -- From the report to sections


def _tally(heading: str, names: list[str]) -> Lines:
    return Lines([heading, *(f"  {count:5d}  {name}" for name, count in Counter(names).most_common())], verbatim=True)


def _device_lines(ops: list[Op], show_non_ane: bool) -> Iterator[Block]:
    """These lines are byte for byte those of ExecuTorch's script of the same name."""
    counts, total = Counter(str(op.device) for op in ops), len(ops)
    lines = [
        f"{name}: {counts[name]:5d} / {total} ({100.0 * counts[name] / total:5.1f}%)"
        for name in DEVICES
        if name in counts
    ]
    yield Lines(lines or ["(no dispatched operations found)"], verbatim=True)
    off = [op.operator or op.type for op in ops if op.device != "ANE"]
    if show_non_ane and off:
        yield _tally("Non-ANE op types:", off)


def _by_type(ops: list[Op]) -> list[tuple[str, list[Op]]]:
    groups: dict[str, list[Op]] = {}
    for op in ops:
        groups.setdefault(op.type, []).append(op)
    return sorted(
        groups.items(), key=lambda g: [-sum(op.cost or 0 for op in g[1]), -sum(op.flops for op in g[1]), -len(g[1])]
    )


def _chain(items: list[str], limit: int | None) -> str:
    shown = _folded(items)
    return " > ".join(shown[:limit]) + (f" > ... ({len(shown) - limit} more)" if limit and len(shown) > limit else "")


def _compute_shares(ops: list[Op]) -> str:
    shares = {name: _share((op for op in ops if op.device == name), ops, "cost") for name in DEVICES}
    return ", ".join(f"{name} {_percent(share)}" for name, share in shares.items() if share)


def _plan_blocks(graph: Graph, options: Options) -> Iterator[Block]:
    ops = _placed(graph.ops)
    yield from _device_lines(ops, options.show_non_ane)
    lines = []
    if ops:
        devices = [name for name in DEVICES if name != "unknown" or any(op.device == name for op in ops)]
        total, rows = sum(op.cost or 0 for op in ops), []
        for name, group in _by_type(ops):
            counts = Counter(str(op.device) for op in group)
            cost = _percent(sum(op.cost or 0 for op in group) / total) if total else ""
            rows.append([name, *(str(counts.get(device, ".")) for device in devices), cost])
        yield Table(["Op type", *devices, "Cost"], rows, range(1, 6), TOP_ROWS)
        if total:
            lines.append(f"Estimated compute (without switches):  {_compute_shares(ops)}")
        if 0 < len(core := _core(ops)) < len(ops):
            on_ane = sum(op.device == "ANE" for op in core)
            compute = f"; compute {shares}" if (shares := _compute_shares(core)) else ""
            lines.append(f"Without the normal edge ops:  {on_ane} of {_count(len(core), 'op')} on the ANE{compute}")
        route = _stretches(ops)
        lines.append(f"Route:  {_chain(route, TOP_ROWS)}   ({_count(len(route) - 1, 'switch')})")
    if len(ops) < len(graph.ops):
        lines.append(f"Not counted: {_count(len(graph.ops) - len(ops), 'op')} with no device in the plan.")
    if graph.source == "recorded":
        lines.append("Recorded by Core ML elsewhere, and read from its analytics.mil.")
    yield Lines(lines)


def _static_blocks(graph: Graph, on_mac: bool, options: Options) -> Iterator[Block]:
    if graph.kind not in KINDS_WITH_OPS:
        yield Lines([f"This is a {graph.kind} model: it has no ops to place, so there is no plan and no static check."])
        return
    caveat = ", not Core ML's plan." if on_mac else "; run this on a Mac for Core ML's real plan."
    lines = [f"Static check of the file{caveat}"]
    lines += [f"No plan: {graph.no_plan}"] if graph.no_plan else []
    ops, refused = graph.ops, [op for op in graph.ops if op.ane_supported is False]
    if graph.unreadable:
        lines.append(f"Its ops could not be read: {graph.defect}")
    elif graph.kind == NEURAL_NETWORK:
        lines.append(f"A neural network of {_count(len(ops), 'layer')}. The static check has no rules for layers.")
    else:
        shares = f" ({_percent(len(refused) / len(ops))})" if refused else ""
        shares += f", an estimated {_percent(_share(refused, ops, 'flops') or 0)} of the arithmetic" if refused else ""
        if normal := len(ops) - len(_core(ops)):
            shares += f"; {normal} of them {'is' if normal == 1 else 'are'} normal at the model's edge"
        rest = " The rest is not ruled out; Core ML may still choose the CPU." if len(refused) < len(ops) else ""
        lines.append(f"Refused by the ANE: {len(refused) or 'none'} of {_count(len(ops), 'op')}{shares}.{rest}")
    yield Lines(lines)
    if options.show_non_ane and refused:
        yield _tally("Refused op types:", [op.type for op in refused])
    if graph.kind == NEURAL_NETWORK:
        yield Table(["Layer type", "Count"], [[n, str(len(g))] for n, g in _by_type(ops)], range(1, 2), 3 * TOP_ROWS)


def _op_table(graph: Graph) -> Table:
    rows = []
    for number, op in enumerate(graph.ops, 1):
        cost = "" if op.cost is None else _percent(op.cost)
        device = op.device or ("" if graph.source == "static" else "-")
        reason = f"{'Likely: ' * (op.reason_source == 'rules' and graph.source != 'static')}{op.reason or ''}"
        rows.append([str(number), op.type, op.output or "", _tensor(op), device, cost, reason])
    return Table(["No.", "Op", "Output", "Tensor", "Device", "Cost", "Refused because"], rows, range(0, 6, 5))


def _graph_section(graph: Graph, model: Model, options: Options) -> Section:
    static = graph.source == "static"
    blocks = list(_static_blocks(graph, bool(model.machine.macos), options) if static else _plan_blocks(graph, options))
    if graph.extracted:
        blocks.append(Lines([f"Kept by --extract: {', '.join(graph.extracted)}"]))
    return Section(graph.label, [*blocks, _op_table(graph)] if options.show_ops else blocks)


def _steps_section(report: Report, model: Model, graphs: list[Graph], methods: list[Method], full: bool) -> Section:
    lines = []
    for method in (method for method in methods if method.steps):
        numbered = full or len(method.steps) <= TOP_STEPS  # Without their numbers, repeated partitions fold.
        parts = (None if step.graph is None else report.graphs[step.graph].part for step in method.steps)
        names = [(p if numbered else "partition") if p else s.name for s, p in zip(method.steps, parts, strict=True)]
        lines.append(f"{method.name}: {_chain(names, None if full else 2 * TOP_STEPS)}")
    outside = Counter(str(step.kind) for step in _outside(methods))
    for kind, where in (("kernel", "in ExecuTorch's own CPU kernels"), ("delegate", "in another backend")):
        if count := outside[kind]:
            lines.append(f"{_count(count, 'step')} run{'s' * (count == 1)} outside Core ML, {where}.")
    if units := sorted({graph.app_compute_units for graph in graphs if graph.app_compute_units}):
        lines.append(f"The app runs with the file's own compile spec: compute_units={', '.join(units)}.")
    return Section(model.name, [Lines(lines if graphs else [*lines, "There is no Core ML partition to analyse."])])


def _summary_row(names: list[str], graphs: list[Graph], methods: list[Method], causes: list[Cause]) -> list[str]:
    sources = {graph.source for graph in graphs}
    ops = [op for graph in graphs for op in graph.ops]
    placed = _placed(ops) if "static" not in sources else []  # A total over only some graphs would mislead.
    on_ane = [op for op in placed if op.device == "ANE"]
    compute = _share(on_ane, placed, "cost") if len(graphs) == 1 else None
    judged = any(op.ane_supported is not None for op in ops)
    return [
        *names,
        " + ".join(sorted(sources)),
        str(len(ops)),
        f"{len(on_ane)} ({_percent(len(on_ane) / len(placed))})" if placed else "",
        "" if compute is None else _percent(compute),
        str(sum(op.ane_supported is False for op in ops)) if judged else "",
        str(len(_outside(methods)) or ""),
        cause.name if (cause := _main_cause(causes)) else "",
    ]


def _summary_section(report: Report, by_graph: dict[str, list[Cause]]) -> Section:
    """A row per graph, under totals for each method and model that has several."""

    def add(names: list[str], graphs: list[Graph], methods: list[Method]) -> None:
        rows.append(_summary_row(names, graphs, methods, [cause for g in graphs for cause in by_graph[g.label]]))

    rows: list[list[str]] = []
    for model, graphs, methods in _by_model(report):
        groups: dict[str, list[Graph]] = {method.name: [] for method in methods if method.steps}
        for graph in graphs:
            unnamed = graph.label == model.name or graph.part  # A model's only function, or a pipeline's stage.
            groups.setdefault(graph.method or ("" if unnamed else graph.function), []).append(graph)
        if len(groups) > 1:
            add([model.name, "total", ""], graphs, methods)
        for name, group in groups.items():
            own = [method for method in methods if method.name == name]
            if len(group) != 1:
                add([model.name, name, "total"], group, own)
            for graph in group:
                add([model.name, name, graph.part or ""], [graph], own if len(group) == 1 else [])
    if len(report.models) > 2:
        add(["total", "", ""], report.graphs, report.methods)
    header = ["Model", "Method", "Graph", "Source", "Ops", "On ANE", "ANE compute", "Refused", "Outside", "Main cause"]
    static = report.graphs and all(graph.source == "static" for graph in report.graphs)
    return Section("Summary" + " (static check, not Core ML's plan)" * bool(static), [Table(header, rows, range(4, 9))])


def _cause_entry(cause: Cause, several: bool, markdown: bool) -> tuple[int, str, list[str]]:
    kind = {"not chosen": "Supported but not chosen"}.get(cause.kind, cause.kind.title())
    inferred = cause.source == "likely" and cause.name not in (EDGE.name, UNEXPLAINED.name, OLD_FORMAT.name)
    likely = " (likely reason)" if inferred else ""
    lines = [f"Also: {reason}" for reason in cause.reasons[1:3]]
    if several and cause.kind != "excluded":
        lines.append(f"In {f'{cause.graph_count:,} graphs; most in ' * (cause.graph_count > 1)}{cause.graph}:")
    for op in cause.costliest[: 1 if cause.kind == "normal" else 3 if markdown else 2]:
        facts = (op.output and op.output[:100], op.type, _tensor(op), _percent(op.cost) if op.cost else None)
        lines.append(("`{}`" if markdown else "{}").format("  ".join(filter(None, facts))))
    if cause.route_ms:
        before, after = map(_digits, cause.route_ms)
        lines.append(f"Fixing it: about {before} -> {after} ms (from Core ML's estimates)")
    elif cause.kind != "excluded" and cause.cost_share is not None:
        lines.append(f"Cost: {_percent(cause.cost_share)} of the compute (Core ML's estimate)")
    elif cause.kind != "excluded" and cause.flops_share is not None:
        lines.append(f"Cost: {_percent(cause.flops_share)} of the arithmetic (a rough estimate)")
    return cause.op_count, f"{kind}{likely}: {cause.reasons[0]}", [*lines, f"Try: {cause.fix}"] if cause.fix else lines


def _cause_blocks(report: Report, findings: Findings, options: Options) -> list[Block]:
    sources = {cause.source for cause in findings.causes if cause.kind == "refused"}
    basis = {"coreml": "Core ML's reasons", "static": "static rules"}
    said = " and ".join(text for source, text in basis.items() if source in sources)
    markdown = options.format == "markdown"
    entries = [_cause_entry(cause, len(report.graphs) > 1, markdown) for cause in findings.causes]
    top = None if options.show_ops else 2 * TOP_CAUSES if markdown else TOP_CAUSES
    heading = f"Why ops are off the ANE{f' ({said})' if said else ''}:"
    return [Entries(heading, entries, top), Lines([f"Note: {note}" for note in findings.notes])]


def _timing_table(timings: list[Timing]) -> Table:
    best, rows = min((timing.median_ms for timing in timings if timing.median_ms), default=1), []
    for timing in timings:
        times = (timing.median_ms, timing.min_ms, timing.max_ms, timing.load_ms)
        relative = f"{timing.median_ms / best:.2f}x" if timing.median_ms else ""
        cells = ("" if ms is None else _digits(ms) for ms in times)
        rows.append([timing.compute_units.upper(), *cells, relative, timing.error or ""])
    header = ["Compute units", "Median ms", "Min ms", "Max ms", "First load ms", "Relative", "Failed because"]
    return Table(header, rows, range(1, 6))


def _timed_with(graph: Graph) -> str:
    return _some([name + _dims(shape) * bool(shape) for name, shape in graph.timed_inputs.items()], 8) or "no inputs"


def _timing_sections(report: Report, findings: Findings) -> Iterator[Section]:
    tables: list[Block] = []
    for graph in (graph for graph in report.graphs if graph.timings):
        label = f"{graph.model}, the whole pipeline" if _is_stage(graph) else graph.label
        runs = max(len(timing.runs_ms) for timing in graph.timings)
        clock = "the wall clock" if any(timing.clock == "wall" for timing in graph.timings) else "Core ML's clock"
        method = f"; {_count(runs, 'run')} each, by {clock}" if runs else ""
        tables += [Lines([f"{label}, timed with {_timed_with(graph)}{method}"]), _timing_table(graph.timings)]
    lines = []
    for comparison in findings.comparisons:
        if not any(comparison.timings is graph.timings for graph in report.graphs):
            tables += [Lines([f"{comparison.label}, the sum of its partitions"]), _timing_table(comparison.timings)]
        if comparison.fastest:
            speedup = comparison.speedup_over_all
            gain = f" ({speedup:.2f}x faster than ALL)" if speedup and comparison.fastest != "all" else ""
            where = f" for {comparison.label}" if len(findings.comparisons) > 1 else ""
            lines += [f"Fastest Config: {comparison.fastest.upper()}{gain}{where}", *comparison.verdicts]
    if any(graph.timings and graph.method is not None for graph in report.graphs):
        tables.append(Lines(["Only Core ML partitions are timed: the steps between them are left out."]))
    yield Section("Compute Unit Comparison", tables)
    yield Section("Fastest Config", [Lines(lines), Lines([f"Warning: {text}" for text in findings.warnings if tables])])


def _power_section(report: Report, findings: Findings) -> Section:
    blocks: list[Block] = []
    for graph in report.graphs:
        if power := graph.power:
            states = (("Idle", power.idle_mw), ("Predicting", power.busy_mw))
            rows = [[name, *(f"{mw[d]:,.0f}" if d in mw else "" for d in DEVICES[:3])] for name, mw in states if mw]
            blocks.append(Lines([f"{graph.label}, under {power.compute_units.upper()} with {_timed_with(graph)}"]))
            blocks.append(Table(["Whole Mac", "ANE mW", "GPU mW", "CPU mW"], rows, range(1, 4)))
            blocks.append(Lines([findings.power[graph.label]]))
    warnings = [] if findings.comparisons else [f"Warning: {text}" for text in findings.warnings]
    return Section("Power Check", [*blocks, Lines(warnings)])


def _trace_section(trace: Trace | None) -> Section:
    if not trace:
        return Section(None, [])
    lines = [
        f"Recorded with {trace.template}. Open it in Instruments: `open {shlex.quote(trace.path)}`",
        "Look at the Neural Engine track: a gap inside a prediction is time spent off the ANE.",
        "In call stacks, H11ANEServicesThread is the ANE, Espresso::MPSEngine the GPU, Espresso::BNNSEngine the CPU.",
    ]
    return Section("Trace", [Lines(lines)])


def _machine_lines(report: Report) -> list[str]:
    users: dict[str, list[str]] = {}
    for model, graphs, _ in _by_model(report) or [(Model("", machine=report.machine), [], [])]:
        machine = model.machine
        memory = machine.memory_bytes and f"{machine.memory_bytes / 2**30:.0f} GB"
        system = f"macOS {machine.macos}" if machine.macos else machine.system and f"{machine.system}, not a Mac"
        flags = (
            machine.virtual and "virtual machine",
            machine.rosetta and "Rosetta",
            machine.has_ane is False and "no ANE",
        )
        parts = (machine.chip, memory, f"{system} ({machine.build})" if machine.build else system, *flags)
        hardware = ", ".join(part for part in parts if part) or "Machine not recorded"
        units = next((graph.compute_units for graph in graphs if graph.compute_units), None)
        line = "; ".join(filter(None, (hardware, units, machine.coremltools and f"coremltools {machine.coremltools}")))
        users.setdefault(line, []).append(model.name)
    return [line if len(users) == 1 else f"{_some(names)}: {line}" for line, names in users.items()]


def _model_section(report: Report) -> Section:
    lines = []
    for model, graphs, _ in _by_model(report):
        size = "" if model.size_bytes is None else _bytes(model.size_bytes)
        kinds = (f"opset {graph.opset}" if graph.opset else graph.kind for graph in graphs)
        facts = dict.fromkeys((size, *kinds, *(tool for graph in graphs for tool in graph.converter)))
        lines.append(f"{model.name}: {_some([fact for fact in facts if fact] or ['no details'], 8)}")
        entries = {graph.method or graph.function: graph for graph in reversed(graphs)}  # Each one's first graph.
        for name, graph in reversed(entries.items()):
            for title, state in (("Inputs", False), ("States", True)):
                if found := [f"`{_signature(f)}`" for f in graph.inputs if (f.kind == "state") == state]:
                    lines.append(f"{title}{f' of {name}' * (len(entries) > 1)}: {_some(found, 6)}")
    return Section("Model", [Lines(lines)], "folded" if len(lines) > TOP_STEPS else "plain")


def _command_section(report: Report) -> Section:
    versions = {PROGRAM: report.version, "coremltools": report.machine.coremltools, "Python": report.machine.python}
    used = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    return Section("Command", [Lines([report.command] if report.command else [], verbatim=True), Lines([used])])


def _sections(report: Report, options: Options) -> list[Section]:
    """Text opens as ExecuTorch's script does and ends with the verdict. Markdown leads with the verdict."""
    (findings, by_graph), groups = _findings(report), _by_model(report)
    graphs = [_graph_section(graph, model, options) for model, own, _ in groups for graph in own]
    summary = [_summary_section(report, by_graph)] if len(graphs) > 1 or report.methods else []
    steps = [_steps_section(report, *group, full=options.show_ops) for group in groups if group[2]]
    causes = _cause_blocks(report, findings, options)
    measured = [_power_section(report, findings), *_timing_sections(report, findings), _trace_section(report.trace)]
    not_done = Section("Not done", [Lines(report.errors)])
    verdict = [f"Verdict: {findings.verdict}"] if findings.verdict else []
    advice = Section("Recommendation", [Lines(findings.recommendation)])
    if options.format == "text":
        first = Section(None, [Lines([text for m, own, _ in groups if (text := _app_exclusion(m, own))])], "flush")
        why = Section("Findings" if summary else None, causes)
        last = Section(None, [Lines([*verdict, *_machine_lines(report)])], "flush")
        measured += [advice] if findings.comparisons or findings.power else []
        return [first, *summary, *steps, *graphs, why, *measured, not_done, last]
    if len(graphs) == 1:  # Then a summary would only repeat the findings.
        causes, graphs, summary = [*graphs[0].blocks, *causes], [], []
    style: Literal["plain", "folded"] = "folded" if len(steps) > 2 else "plain"
    steps = [Section(f"Steps of {section.title}", section.blocks, style) for section in steps]
    graphs = [section._replace(style="folded") for section in graphs]
    about = [Section("Machine", [Lines(_machine_lines(report))]), _model_section(report), *summary, *steps]
    found = [Section("Findings", causes), *graphs, *measured, advice]
    return [Section(None, [Lines(verdict)]), *about, not_done, *found, _command_section(report)]


# -- Writers


def _visible(text: str, limit: int = MAX_LINE) -> str:
    text = _printable(_hide_paths(text))
    return text if len(text) <= limit else text[: limit - 3] + "..."


def _content(section: Section) -> list[Block]:
    return [block for block in section.blocks if (block.lines if isinstance(block, Lines) else block[1])]


def _columns(table: Table, rows: list[list[str]]) -> list[tuple[bool, list[str]]]:
    """The header and rows by column, without the columns that are empty. True marks one of numbers."""
    used = [index for index in range(len(table.header)) if any(row[index] for row in table.rows)]
    return [(index in table.numbers, [row[index] for row in (table.header, *rows)]) for index in used]


def _text_block(block: Block) -> list[str]:
    if isinstance(block, Lines):
        return [_visible(line, MAX_TEXT) for line in block.lines]
    more = len(block[1]) - len(block[1][: block.top])
    rest = [f"... and {more} more (--show_ops lists every op)"] if more else []
    if isinstance(block, Entries):
        lines = [block.heading]
        for count, title, details in block.entries[: block.top]:
            lines += [f"  {count:5d}  {_visible(title)}", *(f"{'':9}{_visible(line)}" for line in details)]
        return lines + rest
    columns = []
    for number, cells in _columns(block, block.rows[: block.top]):
        cells = [_visible(cell) for cell in cells]
        width = min(max(map(len, cells)), 80)
        columns.append([cell.rjust(width) if number else cell.ljust(width) for cell in cells])
    return ["   ".join(row).rstrip() for row in zip(*columns, strict=True)] + rest


def _write_text(sections: list[Section]) -> str:
    paragraphs = []
    for section in sections:
        indent = "" if section.style == "flush" else "  "
        texts = ["".join(f"{indent}{line}\n" for line in _text_block(block)) for block in _content(section)]
        if texts and section.title:
            texts[0] = f"=== {_visible(section.title)} ===\n{texts[0]}"
        paragraphs += texts
    text = "\n".join(paragraphs)
    return "\n" + text if text.startswith("===") else text


def _fence(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def _markdown_inline(text: str) -> str:
    """Put each word that GitHub could take for markup, a mention or a link into a code span."""

    def protect(match: re.Match[str]) -> str:
        opening, code, word = match[1] or "", match[2], match[3]
        content = code or word.rstrip(".,;")
        risky = r"[`*~$\\\[\]<@#&]|(?<![^\W_])_|_(?![^\W_])|:[\w+-]+:|://|www\.|(?i:gh)-\d"
        if word and (not re.search(risky, content) or content.strip("()") == "<0.1%"):
            return word.replace("<", "&lt;")
        fence, pad = _fence(content, 1), " " * ("`" in content)
        return f"{opening}{fence}{pad}{content}{pad}{fence}{word[len(content) :] if word else ''}"

    text = re.sub(r"(\(?)`([^`]+)`(?=[.,;:)]*(?:\s|$))|(\S+)", protect, _visible(text).strip())
    return re.sub(r"^(\d+(?=[.)](?: |$))|(?=[-+>=]))", r"\1\\", text)  # Or it would open a list or a quote.


def _details(summary: str, body: str) -> str:
    """GitHub reads no Markdown in a summary, and makes no mention or link inside <code>."""
    import html

    return f"<details><summary><code>{html.escape(_visible(summary))}</code></summary>\n\n{body}\n\n</details>"


def _cut(number: int, what: str) -> str:
    return f"\n\n*Cut to fit GitHub's limit: {_count(number, what)}. `--json` has it all.*" if number > 0 else ""


def _markdown_block(block: Block, keep: int) -> str:
    items = block.lines if isinstance(block, Lines) else block[1]
    rest = _cut(len(items) - keep, "more row")
    if isinstance(block, Lines):
        if block.verbatim:
            text = "\n".join(_visible(line) for line in block.lines[:keep])
            return f"{_fence(text, 3)}text\n{text}\n{_fence(text, 3)}{rest}"
        return "\n".join("- " * (len(items) > 1) + _markdown_inline(line) for line in block.lines[:keep]) + rest
    if isinstance(block, Entries):
        entries = [
            "\n  - ".join([f"- **{_count(count, 'op')}.** {_markdown_inline(title)}", *map(_markdown_inline, details)])
            for count, title, details in block.entries[:keep]
        ]
        folded = entries[block.top :] if block.top else []
        more = "\n\n" + _details(_count(len(folded), "more cause"), "\n".join(folded)) if folded else ""
        return f"**{block.heading}**\n\n" + "\n".join(entries[: block.top]) + more + rest
    columns = []
    for number, cells in _columns(block, block.rows[:keep]):
        head, *body = (_markdown_inline(_visible(cell, 600)).replace("|", "\\|") for cell in cells)
        columns.append([head, "--:" if number else "---", *body])
    table = "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)) + rest
    long = len(items) > (block.top or 2 * TOP_STEPS)
    return _details(f"{_count(len(items), 'row')}: {', '.join(c[0] for c in columns)}", table) if long else table


def _markdown_sections(sections: list[Section], keep: int) -> Iterator[str]:
    """Write at most `keep` folded sections, and as many rows of each block."""
    folded = 0
    for section in sections:
        blocks = _content(section)
        folded += section.style == "folded"
        if blocks and (section.style != "folded" or folded <= keep):
            parts = [_markdown_block(block, keep) for block in blocks[: keep + TOP_ROWS]]
            body = "\n\n".join(parts) + _cut(len(blocks) - len(parts), "more block")
            if section.style == "folded":
                yield _details(section.title or "", body)
            else:
                yield f"### {_markdown_inline(section.title)}\n\n{body}" if section.title else body
    if folded > keep:
        yield _cut(folded - keep, "more folded section").lstrip()


def _write_markdown(title: str, sections: list[Section]) -> str:
    """Write it all if it fits in a GitHub comment, or else ever fewer rows."""
    heading = f"## CoreML Profile: {_markdown_inline(title)}"
    for keep in (2000, 500, 200, 100, 50, 24, 12, 6, 3, 1):
        text = "\n\n".join([heading, *_markdown_sections(sections, keep)]) + "\n"
        if len(text.encode()) < GITHUB_LIMIT:
            return text
    return "\n\n".join([heading, *_markdown_sections(sections[:1], 1)]) + _cut(len(sections) - 1, "section") + "\n"


def _write_json(report: Report) -> str:
    """The records as they are, plus the findings, which are for programs and are worked out anew on reading."""
    data = vars(report) | {"findings": _findings(report)[0]}
    return _hide_paths(json.dumps(data, default=vars, indent=1)) + "\n"


def _render(report: Report, options: Options) -> str:
    if options.format == "json":
        return _write_json(report)
    sections = _sections(report, options)
    if options.format == "text":
        return _write_text(sections)
    return _write_markdown(_some([model.name for model in report.models]) or "trace", sections)


# ---- 9. Command line -------------------------------------------------------------------------------------------------


def _bounded(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if low <= (value := kind(text.removesuffix("%"))) <= high:
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number from {low} to {high:,}")

    return parse


def _shape_argument(text: str) -> tuple[str, list[int]]:
    match = re.fullmatch(r"(.+)=[(\[]?(0*[1-9]\d{0,9}(?: *[,x] *0*[1-9]\d{0,9})*),?[)\]]?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=1,3,224,224")
    return match[1], [int(size) for size in re.findall(r"\d+", match[2])]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        usage="%(prog)s MODEL... [options]",
        description=__doc__,
        epilog="Each flag also answers to its dashed spelling, such as --compute-units.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="what to analyse")
    add("--model_path", action="append", default=[], metavar="MODEL", help="the same as MODEL")
    add("--compute_units", choices=UNITS, type=str.lower, help="what the plan may use (default: cpu_and_ne)")
    add("--function", metavar="NAME", help="only this function or .pte method")
    add("--static", action="store_true", help="check the file without Core ML")
    add("--min_ane", type=_bounded(float, 0, 100), metavar="PERCENT", help="exit 3 if fewer of the ops are on the ANE")
    add("--timeout", type=_bounded(float, 0.1, 10**6), metavar="SECONDS", help="for each piece of work (default: 900)")
    add("--version", action="version", version=f"{PROGRAM} {__version__}")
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
    add("--warmup", type=_bounded(int, 0, 10**6), metavar="N", help="untimed predictions (default: 3)")
    add("--iterations", type=_bounded(int, 1, 10**6), metavar="N", help="timed predictions (default: 10)")
    add("--shape", type=_shape_argument, action="append", metavar="NAME=1,3,224,224", help="an input's shape")
    add("--inputs", metavar="FILE.npz", help="input values by name (default: seeded values)")
    add("--power", action="store_true", help="sample ANE power while predicting (needs sudo)")
    add("--trace", metavar="OUT.trace", help="record an Instruments trace; end with `-- COMMAND...` to trace that")
    return parser


def _parse(argv: list[str]) -> Options:
    split = argv.index("--") if "--" in argv else len(argv)
    flags = [re.sub(r"^--([a-z-]+)", lambda m: "--" + m[1].replace("-", "_"), word) for word in argv[:split]]
    parser = _parser()
    given = {key: value for key, value in vars(parser.parse_intermixed_args(flags)).items() if value is not None}
    given["models"] = given.get("models", []) + given.pop("model_path")
    options = Options(**given)
    (options.trace_command if options.trace else options.models).extend(argv[split + 1 :])
    measuring = _measurements(options)
    if not options.models and (not options.trace_command or options.benchmark or options.power or options.min_ane):
        parser.error("give a MODEL, such as a .pte, .mlpackage or .mlmodelc")
    if "" in (*options.models, options.save, options.extract, options.trace):
        parser.error("a path is empty")
    if options.static and measuring:
        parser.error("--static runs no Core ML, so it can't go with --benchmark, --power or --trace")
    if (options.shape or options.inputs) and not measuring:
        parser.error("--shape and --inputs need --benchmark, --power or --trace; a plan is of the default shape")
    if options.trace and not (trace := options.trace.rstrip("/")).endswith(".trace"):
        parser.error(f"--trace needs a name that ends in .trace, such as {trace}.trace")
    return options


def _command_line(options: Options) -> str:
    """The command as a report quotes it: what shaped the result, with file names in place of paths."""
    words, defaults = [PROGRAM, *map(_file_name, options.models)], Options()
    planning = ("compute_units", "function", "static", "min_ane", "timeout")
    for flag in (*planning, "benchmark", "warmup", "iterations", "power"):
        if (value := getattr(options, flag)) != getattr(defaults, flag):
            words += [f"--{flag}"] if value is True else [f"--{flag}", str(value).removesuffix(".0")]
    for input_name, shape in options.shape:
        words += ["--shape", f"{input_name}={_dims(shape)[1:-1]}"]
    for flag, path in (("--inputs", options.inputs), ("--trace", options.trace)):
        words += [flag, _file_name(path)] if path else []
    return shlex.join([*words, "--", _file_name(options.trace_command[0])] if options.trace_command else words)


def _check_outputs(options: Options) -> None:
    """Find out before the long work that an output can't be written, or would change an input."""
    inputs = [Path(os.path.realpath(model)) for model in options.models]
    for flag, path in (("--save", options.save), ("--trace", options.trace), ("--extract", options.extract)):
        if not path:
            continue
        target = Path(os.path.realpath(path))
        for folder in (target, *target.parents):
            if os.access(folder, os.R_OK) and folder.is_dir() and any(map(folder.is_relative_to, inputs)):
                _require(_kind(folder) == "folder", f"{flag} would write inside {folder.name}. Choose another path.")
        if flag != "--extract":
            _require(not os.path.lexists(path), f"{path} already exists, and {flag} never overwrites. Use a new name.")
            writable = os.path.isdir(target.parent) and os.access(target.parent, os.W_OK)
            writable |= bool(options.extract) and str(target.parent) == os.path.realpath(options.extract or "")
            _require(writable, f"{flag} can't write {path}: its folder is missing or read-only.")


@contextmanager
def _on_signals(handler: Callable[[int, Any], Any] | signal.Handlers) -> Iterator[None]:
    """Handle Ctrl-C, a closed terminal and a polite kill alike. A signal that is ignored, as by nohup, stays so."""
    with ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN and threading.current_thread() is threading.main_thread():
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _gather(options: Options) -> tuple[Run, bool]:
    """Collect the report and clean up. Also say whether the user interrupted it."""
    run = Run(options, ExitStack(), Report(command=_command_line(options)))
    try:
        with _on_signals(signal.default_int_handler):
            _collect(run)
        return run, False
    except KeyboardInterrupt:
        run.fail("Interrupted, so the report has only what had finished.")
        return run, True
    finally:
        with _on_signals(signal.SIG_IGN):
            run.cleanup.close()


def _save(path: Path, text: str) -> None:
    with path.open("x", encoding="utf-8") as file:
        try:
            file.write(text)
            file.flush()
        except BaseException:
            path.unlink()
            raise


def _print_report(text: str) -> None:
    """Print as UTF-8 whatever the locale, since the report is for pasting. A reader such as `head` may leave early."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        print(text, end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        if error.errno != errno.EPIPE:
            raise


def _tell(message: str) -> None:
    with suppress(OSError):
        print(f"{PROGRAM}: {_printable(message)}", file=sys.stderr)


def _deliver(run: Run) -> list[tuple[int, str]]:
    """Save and print the report. Give the exit statuses that it calls for, each with its sentence."""
    options, report = run.options, run.report
    if report.models or report.trace:
        if options.save:
            with run.attempt(f"write {options.save}"):
                _save(Path(options.save), _write_json(report))
        with run.attempt("print the report"):
            _print_report(_render(report, options))
    remarks = [] if options.min_ane is None else list(_gate(report, options.min_ane, options.static))
    if run.extract and not run.failures and not any(graph.extracted for graph in report.graphs):
        remarks.append((0, "--extract had nothing to keep: nothing was embedded in a .pte or a zip, or compiled."))
    if report.trace and options.trace and os.path.isabs(options.trace):  # The report leaves out its folder.
        remarks.append((0, f"to see the trace, run: open {shlex.quote(options.trace)}"))
    return [(1, failure) for failure in run.failures] + remarks


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == [WORKER_FLAG]:
        _work(Path(argv[1]))
    options = _parse(argv)
    try:
        _check_outputs(options)
        run, interrupted = _gather(options)
        results = _deliver(run)
    except ComputePlanError as error:
        _tell(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    for _, sentence in results:
        _tell(sentence)
    if options.format == "text" and run.report.graphs and sys.stderr.isatty():
        _tell("to paste this into a GitHub issue, add --markdown.")
    return 130 if interrupted else min((status for status, _ in results if status), default=0)


if __name__ == "__main__":
    sys.exit(main())
