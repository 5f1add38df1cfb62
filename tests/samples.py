"""The whole reports that hold our wording. `python -m tests.samples` writes them again."""

import re
import tempfile
from pathlib import Path

from tests.harness import ANE_FAILURE, BENCHMARK, CASES, FAST_ON_THE_ANE, ROOT, Mac, case, run

WORDING = ROOT / "tests" / "wording"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SAMPLE = re.compile(r"(<!-- sample: (.*?) -->\n```text\n)(.*?)(\n```)", re.DOTALL)

# Each has the double's settings, or None for a static check, and the command's arguments.
REPORTS = {
    "planned": ({"refused": ["reduce_argmax"]}, [case("seg")]),
    "timed": (
        {"latencies": FAST_ON_THE_ANE, "outputs": {"CPU_AND_NE": {"scale": 0}}},
        [case("et19523_rmsnorm.bad"), *BENCHMARK],
    ),
    "partitions": (None, [case("seg_parts")]),
    "failed_compile": ({"refused": "*", "faults": [ANE_FAILURE]}, [CASES / "reports/ct2631_state_width.bad.mlpackage"]),
    "failed_gate": (None, [case("pools2"), "--baseline", case("pools1"), "--no_regression"]),
}


def portable(text):
    """A report without the lines that depend on the machine that runs the tests."""
    return [line for line in text.strip("\n").splitlines() if not re.match(r"(- )?(Machine|Python 3)", line)]


def report(name, folder):
    settings, arguments = REPORTS[name]
    runner = run if settings is None else Mac(folder, **settings).run
    return "\n".join(portable(runner(*arguments, "--markdown").out)) + "\n"


def sample(arguments):
    return "\n".join(portable(run(*arguments.split(), cwd=ROOT).out))


def main():
    for name in REPORTS:
        with tempfile.TemporaryDirectory() as folder:
            (WORDING / f"{name}.md").write_text(report(name, Path(folder)), encoding="utf-8")
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        text = SAMPLE.sub(lambda found: found[1] + sample(found[2]) + found[4], text)
        page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
