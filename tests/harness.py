"""Run the command as a user does: off a Mac, or on a fake one."""

import contextlib
import io
import json
import marshal
import os
import re
import shlex
import signal
import subprocess
import sys
import time
import types
from pathlib import Path
from unittest import mock

import coreml_compute_plan
from tests import forking

ROOT = Path(__file__).resolve().parent.parent
SCRIPT = ROOT / "coreml_compute_plan.py"
EXAMPLE = ROOT / "examples" / "mixer.pte"
PTE = ROOT / "tests" / "models"
CASES = ROOT / "tests" / "cases"
DOUBLE = ROOT / "tests" / "double"
SHARED = ROOT.parent / "shared"  # Other people's models and recordings. The tests that read it skip without it.
COMMANDS = ("sudo", "powermetrics", "xcode-select", "xcrun")
SYSCTL = {"machdep.cpu.brand_string": "Apple M4", "hw.memsize": str(16 << 30), "kern.hv_vmm_present": "0"}
PMSET = {"batt": "Now drawing from 'AC Power'", "-g": " lowpowermode         0", "therm": "Note: No thermal warning"}
BENCHMARK = ("--benchmark", "--warmup", "2")  # By default, each timing warms up for a second.
FAST_ON_THE_ANE = {"ALL": [3], "CPU_AND_NE": [2], "CPU_AND_GPU": [6], "CPU_ONLY": [14]}  # Latencies.
ANE_FAILURE = {"do": "noise", "stage": "plan", "words": "MILCompilerForANE error: ANECCompile() FAILED"}  # A fault.
IS_CI = bool(os.environ.get("CI"))  # There, the slowest tests run too, and seeded ones try all their examples.
NOT_A_MAC = {"PATH": os.devnull}  # Then sw_vers does not answer, even on a Mac.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
PROBE = coreml_compute_plan.Mac.probe
PROBED = {}  # What a fake Mac's probes printed, by the probe's text and its arguments.
WORKER_CODE = marshal.dumps(coreml_compute_plan.SCRIPT_CODE)  # The script would make this again for each worker.
MARSHALLED = types.SimpleNamespace(dumps=lambda code: WORKER_CODE)


def seeds(usual, in_ci):
    """The seeds of a property. SEEDS=500 in the environment tries so many."""
    return range(int(os.environ.get("SEEDS") or (in_ci if IS_CI else usual)))


def sampled(values, step, start=0):
    """Parameters that are much alike: all of them in CI, and elsewhere one in every `step`."""
    return list(values) if IS_CI else list(values)[start::step]


class Result:
    def __init__(self, status, out, err):
        assert "Traceback" not in err, err
        assert "a bug in this script" not in err or os.environ.get("EXPECT_A_BUG"), err
        self.status, self.out, self.err = status, out, err

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    @property
    def ops(self):
        return [op for graph in self.json["graphs"] for op in graph["ops"]]

    @property
    def findings(self):
        return self.json["findings"]

    @property
    def prose(self):
        """The text report on one line, so that a phrase is found wherever it was wrapped."""
        return " ".join(self.out.split())

    @property
    def visible(self):
        """The Markdown report without its tables and what it folds away."""
        unfolded = re.sub(r"<details>.*?</details>", "", self.out, flags=re.DOTALL)
        return "\n".join(line for line in unfolded.splitlines() if not line.startswith("|")).strip()

    @property
    def attention(self):
        return self.findings["needs_attention"]

    def names(self, kind):
        """The names of the causes, suspects, precision_risks or unchecked things, without the normal ops."""
        return [item["name"] for item in self.findings[kind] if item.get("kind") != "normal"]

    def named(self, kind, name):
        (item,) = (item for item in self.findings[kind] if item["name"] == name)
        return item

    def notes(self, title=""):
        return [note for note in self.findings["notes"] if note.startswith(title)]

    @property
    def gates(self):
        return [gate["outcome"] for gate in self.findings["gates"]]


def case(name):
    """A model or a folder of models from tests/cases, by its name. Only namesakes need their suffix."""
    models = (model for model in CASES.glob(f"*/{name}*") if model.suffix != ".mlperf")
    (found,) = (model for model in models if name in (model.stem, model.name))
    return found


def released(name):
    """A report that a released version saved, by the end of its name."""
    return ROOT / "tests" / "reports" / f"schema_1_{name}.json"


def refusals(result):
    return [cause for cause in result.json["findings"]["causes"] if cause["kind"] == "refused"]


def command(*arguments, script=None):
    return [sys.executable, str(script or forking.compiled_script()), *map(str, arguments)]


def run(*arguments, env=None, cwd="."):
    """Run the command in this process."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(cwd)
        stack.enter_context(mock.patch.dict(os.environ, NOT_A_MAC | (env or {})))
        stack.enter_context(mock.patch("tempfile.tempdir", None))
        stack.enter_context(mock.patch("subprocess.Popen", forking.popen))
        stack.enter_context(mock.patch.object(coreml_compute_plan, "marshal", MARSHALLED))
        stack.enter_context(mock.patch("sys.stdin", io.StringIO()))
        out = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        err = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        try:
            status = coreml_compute_plan.main([str(argument) for argument in arguments])
        except SystemExit as usage:
            status = usage.code
    return Result(status, out.getvalue(), err.getvalue())


def run_mil(folder, text):
    """Run the command with --json on a MIL text."""
    (folder / "model.mil").write_text(text)
    return run(folder / "model.mil", "--json")


def run_process(*arguments, env=None, script=None, **extra):
    """Run the command as a process of its own, for what belongs to one: limits, locales, streams and imports."""
    env = os.environ | NOT_A_MAC | (env or {})
    extra.setdefault("stdin", subprocess.DEVNULL)
    words = command(*arguments, script=script)
    done = subprocess.run(words, env=env, capture_output=True, encoding="utf-8", timeout=300, **extra)
    return Result(done.returncode, done.stdout, done.stderr)


def alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def snapshot(path):
    """Everything about a file or a folder that reading it must leave alone."""
    paths = [path, *sorted(path.rglob("*"))] if path.is_dir() else [path]
    return [(p, p.stat().st_mtime_ns, p.stat().st_ino, p.is_file() and p.read_bytes()) for p in paths]


class Mac:
    """A fake Mac. Nothing that it reports is a result of Core ML's.

    Settings for Core ML: refused (op types, or "*"), those of the placement and rounding (see fake_program.py),
    weight, placed (constant types that get a device), replay (rows of a plan.tsv), analytics (the file's text,
    in which {model} is the model's name), ane, library, pillow, broken_python, latencies (ms per compute unit),
    load_ms, ramp (the ANE starts slow), clock, outputs (see fake_outputs.py), keeps_default (it plans the first
    function, whatever the default), odd_structure (one that the script does not expect), and faults.

    A fault is a dict with `do`: abort, kill, hang, raise, exhaust (the memory), noise, flood, empty, refuse (a plan
    supports no op on the ANE), or corrupt, nan or inf (what the outputs then hold). `words` is what Core ML says. These
    narrow it: stage (compile, plan, load, predict, or open, where a forked worker opens a file), units, private,
    traced, model (a part of its path), op (an output that the function must have), on (the device that this op must run
    on), depth and most_ops (how many ops it must have), flexible, and spares (which tries it spares, in turn).

    Settings for the commands: macos, sysctl, pmset, password, sudo_refusal, samplers, idle_mw, busy_mw, power_text,
    xcode, templates, instruments, xctrace_status, xctrace_words, xctrace_saves_in, xctrace_ignores_tmpdir.
    """

    def __init__(self, tmp_path, **settings):
        self.folder = tmp_path / "mac"
        self.temp = self.folder / "temp"
        self.temp.mkdir(parents=True)
        self.user_temp = self.folder / "user_temp"  # macOS's own for this user, which TMPDIR does not move.
        self.user_temp.mkdir()
        self.home = self.folder / "home"
        self.can_hang = any(fault["do"] == "hang" for fault in settings.get("faults", []))
        self.skipped_seconds = 0
        (self.folder / "config.json").write_text(json.dumps(settings))
        (self.folder / "calls.jsonl").touch()
        for name in COMMANDS:
            program = f'"{sys.executable}" -S "{DOUBLE}/fake_commands.py" {name}'
            self.install(name, f'FAKE_MAC="{self.folder}" exec {program} "$@"')
        self.install_probe("getconf", {"DARWIN_USER_TEMP_DIR": f"{self.user_temp}/"})
        self.install_probe("sw_vers", {"-productVersion": settings.get("macos", "27.0.1"), "-buildVersion": "26A434"})
        self.install_probe("sysctl", SYSCTL | settings.get("sysctl", {}))
        self.install_probe("pmset", PMSET | settings.get("pmset", {}))
        self.env = {
            "PATH": f"{self.folder}{os.pathsep}{os.defpath}",
            "PYTHONPATH": str(DOUBLE),
            "FAKE_MAC": str(self.folder),
            "TMPDIR": str(self.temp),
        }

    def install(self, name, script):
        (self.folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / name).chmod(0o755)

    def install_probe(self, name, answers):
        """A command that prints the answer to its last argument, or fails."""
        cases = "".join(f"*{key}) echo {shlex.quote(answer)};; " for key, answer in answers.items() if answer)
        self.install(name, f'case "$*" in {cases}*) echo unknown >&2; exit 1;; esac')

    def run(self, *arguments, env=None, runner=run, **extra):
        with (
            mock.patch.object(coreml_compute_plan.Mac, "probe", self.probe),
            mock.patch.object(coreml_compute_plan, "monotonic", self.clock if self.can_hang else time.monotonic),
        ):
            result = runner(*arguments, env=self.env | (env or {}), **extra)
        self.assert_clean()
        return result

    def probe(self, name, *arguments):
        """A command from install_probe prints what its text says, so each text is run once."""
        key = (self.folder / name).read_text(), arguments
        if name in COMMANDS or key not in PROBED:
            PROBED[key] = PROBE(name, *arguments)
        return PROBED[key]

    def clock(self):
        """The command's time, which flies while a worker hangs. So only a hang times out, and at once."""
        if any(alive(call["pid"]) for call in self.calls("hang")):
            self.skipped_seconds += 3600
        return time.monotonic() + self.skipped_seconds

    def start(self, *arguments, ignoring=(), **extra):
        def set_signals():  # Left alone, they are the test run's own, and a background job ignores Ctrl-C.
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN if number in ignoring else signal.SIG_DFL)

        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        env = os.environ | self.env
        return subprocess.Popen(command(*arguments), env=env, text=True, preexec_fn=set_signals, **streams | extra)

    def calls(self, name=None):
        calls = map(json.loads, (self.folder / "calls.jsonl").read_text().split("\n")[:-1])  # Whole lines only.
        return [call for call in calls if name in (None, call["call"])]

    def wait_for(self, name):
        deadline = time.monotonic() + 120
        while not self.calls(name):
            assert time.monotonic() < deadline, f"{name} never happened"
            time.sleep(0.05)

    def assert_clean(self):
        assert list(self.temp.iterdir()) == []
        scratches = {int(folder.name.split("-")[1]) for folder in self.user_temp.glob("*/mpsgraph-*")}
        assert scratches.isdisjoint(call["pid"] for call in self.calls())
        assert [call for call in self.calls() if alive(call["pid"])] == []


def idle_power(folder, text):
    """What the command makes of this output of powermetrics."""
    return Mac(folder, power_text=text).run(PTE / "conv.pte", "--power", "--json").json["graphs"][0]["power"]["idle_mw"]
