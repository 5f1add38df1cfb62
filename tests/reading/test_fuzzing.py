"""Whatever happens to a file, the result is a report or our own error; and JSON survives a round trip."""

import contextlib
import functools
import io
import json
import shutil

import pytest

import coreml_compute_plan as tool
from tests import builders, mil_text, xcode
from tests.harness import CASES, IS_CI, PTE, ROOT

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
EXAMPLES = 150 if IS_CI else 15
seeded = hypothesis.settings(derandomize=True, deadline=None, database=None, max_examples=EXAMPLES)
REPORT = ROOT / "tests" / "reports" / "schema_1_from_the_double.json"


def zipped():
    archive = shutil.make_archive(str(builders.FOLDER / "zipped"), "zip", builders.masked())
    return builders.FOLDER.joinpath(archive).read_bytes()


SAMPLES = {
    "pte": (PTE / "two_methods_shared.pte").read_bytes,
    "inline pte": (PTE / "conv_inline.pte").read_bytes,
    "program": lambda: next(builders.loop().rglob("*.mlmodel")).read_bytes(),
    "pipeline": lambda: builders.two_stages().read_bytes(),
    "mil": lambda: mil_text.long_mil(4).encode(),
    "analytics": lambda: mil_text.analytics().encode(),
    "report": REPORT.read_bytes,
    "zip": zipped,
    "bundled": (CASES / "files" / "bundled.bpte").read_bytes,
    "xcode": lambda: xcode.text(xcode.rows([{"type": "add", "output": "y"}])).encode(),
    "weights": lambda: next((CASES / "reports/llm_block_palette.bad_scaled.mlpackage").rglob("*.mlmodel")).read_bytes(),
    "states": (CASES / "exports" / "cache_by_index.pte").read_bytes,
}


@functools.cache
def sample(kind):
    return SAMPLES[kind]()


def main(data, *flags):
    path = builders.FOLDER / "changed"
    path.write_bytes(data)
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        return tool.main([str(path), "--static", *flags]), out.getvalue(), err.getvalue()


def assert_report_or_error(data):
    status, out, err = main(data, "--json")
    assert (status, bool(err)) in ((0, False), (1, True))
    assert "a bug in this script" not in err
    if out:
        assert json.loads(main(out.encode(), "--json")[1]) == json.loads(out)
        for flags in (["--show_ops"], ["--markdown"]):
            assert main(out.encode(), *flags)[1] == main(data, *flags)[1] != ""


@pytest.mark.parametrize("kind", SAMPLES)
@seeded
@hypothesis.given(st.data())
def test_any_cut(kind, data):
    assert_report_or_error(sample(kind)[: data.draw(st.integers(0, len(sample(kind))))])


@pytest.mark.parametrize("kind", SAMPLES)
@seeded
@hypothesis.given(st.data())
def test_any_changed_bytes(kind, data):
    changed = bytearray(sample(kind))
    places = st.integers(-len(changed), len(changed) - 1)  # Small numbers are favoured: both ends hold the indexes.
    for place, value in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), min_size=1, max_size=3)):
        changed[place] = value
    assert_report_or_error(bytes(changed))


OPS = st.fixed_dictionaries(
    {
        "type": st.text(),
        "output": st.none() | st.text(),
        "device": st.sampled_from([None, "ANE", "GPU", "CPU", "unknown"]),
        "ane_supported": st.none() | st.booleans(),
        "cost": st.none() | st.floats(0, 1),
        "shape": st.none() | st.lists(st.none() | st.integers(0, 2**64)),
    }
)


@seeded
@hypothesis.given(st.lists(OPS))
def test_ops_survive_a_round_trip(ops):
    graph = {"model": "m", "label": "m", "function": "main", "source": "plan", "ops": ops}
    _, out, _ = main(json.dumps({"schema": 1, "graphs": [graph]}).encode(), "--json")
    read = json.loads(out)["graphs"][0]["ops"]
    assert [{key: back[key] for key in op} for op, back in zip(ops, read, strict=True)] == ops
