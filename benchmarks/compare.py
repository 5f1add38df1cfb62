"""Time whole processes side by side with ExecuTorch's scripts, and print a Markdown table.

Usage: python -m benchmarks.compare MODEL.pte... [--runs 11]

Run it from the project's root, on Linux, in an environment that also has torch and executorch, and GNU time.
The plan rows go through the test double, so they measure the tools' own overhead and nothing of Core ML.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests import builders, mil_text
from tests.harness import SCRIPT, Mac, case

PEER = "executorch.examples.apple.coreml.scripts"
OURS = [sys.executable, str(SCRIPT)]


def once(command: list[str], scratch: Path, env: dict[str, str]) -> tuple[float, float]:
    """Seconds and peak megabytes. GNU time reads the peak, since a child of ours would inherit this process's."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    os.sync()
    start = time.perf_counter()
    timed = ["/usr/bin/time", "-f", "%M", "-o", "peak", *command]
    subprocess.run(timed, cwd=folder, env=os.environ | env, capture_output=True, check=True)
    seconds, kilobytes = time.perf_counter() - start, int((folder / "peak").read_text())
    shutil.rmtree(folder)
    return seconds, kilobytes * 1024 / 1e6


def compare(work: str, commands: dict[str, list[str]], runs: int, scratch: Path, env: dict[str, str]) -> None:
    """Run the commands in turn, so that a slow minute hits them all. The first round only warms the caches."""
    rounds = [[once(command, scratch, env) for command in commands.values()] for _ in range(runs + 1)][1:]
    first = statistics.median(results[0][0] for results in rounds)
    for name, results in zip(commands, zip(*rounds, strict=True), strict=True):
        seconds, megabytes = zip(*results, strict=True)
        median, span = statistics.median(seconds), f"{min(seconds):.2f}-{max(seconds):.2f}"
        relative = f"{median / first:.1f}x" if median >= first else f"1/{first / median:.1f}"
        print(f"| {work} | {name} | {median:.2f} | {span} | {max(megabytes):,.0f} | {relative} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--runs", type=int, default=11)
    arguments = parser.parse_args()
    print("| Work | Command | Median s | Range s | Peak MB | Relative |\n|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)

        def row(work: str, commands: dict[str, list[str]], env: dict[str, str] | None = None) -> None:
            compare(work, commands, arguments.runs, scratch, env or {})

        for model in arguments.models:
            path = str(model.resolve())
            unpack = [sys.executable, "-m", f"{PEER}.extract_coreml_models", "-m", path]
            row(f"Read {model.name}", {"ExecuTorch, unpack": unpack, "ours": [*OURS, path]})
        flags = ["--model_path", str(builders.masked())]
        peer = [sys.executable, "-m", f"{PEER}.coreml_compute_plan", *flags]
        row("Plan a package", {"ExecuTorch": peer, "ours": [*OURS, *flags]}, Mac(scratch).env)
        packages = {
            "ours, 4 functions, 8 MB": builders.heavy(4),
            "ours, 16 functions, 8 MB": builders.heavy(16),
            "ours, 4 functions, 75 MB": builders.heavy(4, width=6144),
        }
        plans = {name: [*OURS, str(path)] for name, path in packages.items()}
        row("Plan each function", plans, Mac(scratch / "functions").env)
        checks = {}
        for count in (5_000, 50_000):
            package = mil_text.long_package(scratch / f"{count}.mlpackage", count)
            checks[f"ours, {count:,} ops"] = [*OURS, str(package)]
        row("Check a package", checks)
        folder_of_ten = case("ten_enum")
        sized = {"ours, 1 model": folder_of_ten / "m0.mlpackage", "ours, 10 models": folder_of_ten}
        row("Infer sizes", {name: [*OURS, str(path)] for name, path in sized.items()})
        outputs = {"ours, 8 kB": case("banned_logit"), "ours, 103 MB": case("large_output")}
        timing = ["--benchmark", "--warmup", "1", "--iterations", "1"]
        mac = Mac(scratch / "outputs", outputs={"*": {"whole": True}, "CPU_AND_NE": {"scale": -1}})
        row("Compare outputs", {name: [*OURS, str(path), *timing] for name, path in outputs.items()}, mac.env)


if __name__ == "__main__":
    main()
