"""Against other people's files: models that Apple's tools compiled, plans recorded on a Mac, powermetrics captures."""

import csv
import json
import re
from collections import Counter
from statistics import median

import pytest

from tests import xcode
from tests.harness import PTE, SHARED, Mac, idle_power, run, sampled

pytestmark = pytest.mark.skipif(not (SHARED / "recorded").is_dir(), reason="needs the recordings in ../shared")
REAL, RECORDED = SHARED / "real", SHARED / "recorded"
UNITS = {"one_op": "all", "in_context": "cpu_and_ne"}


def each(name, folder, pattern, step=1):
    return pytest.mark.parametrize(
        name, sampled(sorted(folder.glob(pattern)), step), ids=lambda path: f"{path.parent.name}/{path.name}"
    )


def plan_rows(folder, name=None):
    with (folder / "plan.tsv").open() as file:
        return [row for row in csv.DictReader(file, delimiter="\t") if name in (None, row["model"])]


def messages(path):
    """The ANE's message for each op, by a reading that shares nothing with the script's."""
    lines = [
        line for line in path.read_text().splitlines() if "SelectedBackend" in line and "tensor_buffer" not in line
    ]
    found = [re.search(r'ValidationMessage.*?\{"ane", (".*?[^\\]")\}', line) for line in lines]
    return [match and json.loads(match[1]) for match in found]


@each("model", REAL / "models", "*")
def test_real_models_are_read_and_match_apples_histogram(model):
    result = run(model, "--json")
    graphs = result.json["graphs"]
    assert result.status == 0
    assert graphs
    assert not any(graph["unreadable"] for graph in graphs)
    if (model / "metadata.json").exists():
        (metadata,) = json.loads((model / "metadata.json").read_text())
        for function in metadata.get("functions", [metadata]):
            histogram = Counter()
            for name, count in function["mlProgramOperationTypeHistogram"].items():
                histogram[name.split(".")[-1].lower()] += count * ("constexpr" not in name.lower())
            ours = (graph for graph in graphs if function.get("name") in (None, graph["function"]))
            assert Counter(op["type"].replace("_", "") for graph in ours for op in graph["ops"]) == +histogram


@pytest.mark.parametrize("name", ["unified_int8", "unified_palette_4bit"])
def test_a_package_agrees_with_its_compiled_twin(name):
    package, compiled = (
        run(REAL / "models" / f"{name}.{s}", "--json").json["graphs"][0] for s in ("mlpackage", "mlmodelc")
    )
    assert len(package["ops"]) == 48
    for fact in ("ops", "inputs", "outputs", "weights"):
        assert package[fact] == compiled[fact]


def test_the_static_check_agrees_with_the_recorded_labels():
    agreed = []
    for folder in (RECORDED / name for name in UNITS):
        graphs = {graph["model"]: graph for graph in run(*folder.glob("*.mlpackage"), "--json").json["graphs"]}
        for row in (row for row in plan_rows(folder) if row["supported"] != "-"):
            op = graphs[row["model"] + ".mlpackage"]["ops"][int(row["index"])]
            agreed.append(op["ane_supported"] == ("ANE" in row["supported"]))
    assert len(agreed) == 306
    assert sum(agreed) >= 304


@each("model", RECORDED, "*/*.mlpackage", step=3)
def test_a_recorded_plan_comes_out_op_for_op(model, tmp_path):
    rows, analytics = plan_rows(model.parent, model.stem), model.with_suffix(".analytics.mil")
    mac = Mac(tmp_path, replay=rows, **{"analytics": analytics.read_text()} if analytics.exists() else {})
    ops = mac.run(model, "--json", "--compute_units", UNITS[model.parent.name]).ops
    assert [(op["operator"], op["output"], op["device"] or "-", op["ane_supported"], op["cost"]) for op in ops] == [
        (
            row["operator"],
            row["output"],
            row["preferred"],
            None if row["supported"] == "-" else "ANE" in row["supported"],
            None if row["weight"] == "-" else float(row["weight"]),
        )
        for row in rows
    ]
    if analytics.exists():
        assert [op["reason"] for op in ops] == messages(analytics)
        assert [op["backend"] for op in ops] == [op["backend"] for op in run(analytics, "--json").ops]


@each("path", RECORDED, "*/*.analytics.mil")
def test_a_recorded_analytics_file_gives_its_devices_costs_and_messages(path):
    result, rows = run(path, "--json"), plan_rows(path.parent, path.name.split(".")[0])
    assert result.json["graphs"][0]["source"] == "recorded"
    assert [(op["output"], op["device"]) for op in result.ops] == [(row["output"], row["preferred"]) for row in rows]
    assert [op["reason"] for op in result.ops] == messages(path)
    assert sum(op["cost"] for op in result.ops) == pytest.approx(1)
    for op, row in zip(result.ops, rows, strict=True):
        assert row["weight"] == "-" or op["cost"] == pytest.approx(float(row["weight"]), abs=1e-4)


@pytest.mark.parametrize(("name", "route_ms"), [("acos", [0.415, 0.283]), ("band_part", [0.658, 0.283])])
def test_recorded_routes_are_priced_as_the_study_found(name, route_ms):
    cause = run(RECORDED / f"in_context/{name}.analytics.mil", "--json").named("causes", f"{name} op")
    assert cause["route_ms"] == pytest.approx(route_ms, abs=0.001)


def test_a_costly_lookup_on_the_cpu_is_in_the_headline():
    verdict = run(RECORDED / "in_context/embedding.analytics.mil", "--json").findings["verdict"]
    assert re.findall(r"[\d.]+%", verdict) == ["4.1%"]
    assert "which is normal" in verdict


def test_a_compiled_pipelines_image_scaling_is_normal():
    assert run(REAL / "models/yolov8n_pipeline.mlmodelc", "--json").names("causes") == []


@each("metadata", REAL / "models", "*/metadata.json")
def test_apples_own_metadata_never_gets_a_plan_refused(metadata, tmp_path):
    model = metadata.parent
    *others, graph = run(model, "--json").json["graphs"]
    if graph["part"]:
        pytest.skip("no report of Xcode's shows a pipeline")
    bundle = xcode.write(tmp_path, xcode.rows(graph["ops"]), metadata=metadata.read_text(), function=graph["function"])
    result = run(model, "--plan", bundle, "--json")
    assert (result.err, result.json["graphs"][len(others)]["source"]) == ("", "recorded")


def loadable(model):
    return model.suffix in (".mlpackage", ".mlmodel") or (model / "coremldata.bin").exists()


@pytest.mark.parametrize(
    "model",
    [
        *filter(loadable, sorted(REAL.glob("models/*"))),
        *sampled((p for p in sorted(PTE.glob("*.pte")) if b"CoreMLB" in p.read_bytes()), 4),
    ],
    ids=lambda path: path.name,
)
def test_made_inputs_are_accepted(model, tmp_path):
    pytest.importorskip("PIL")
    mac = Mac(tmp_path)
    result = mac.run(model, "--power", "--json")
    assert (result.status, result.json["errors"]) == (0, [])
    targets = sum(bool(graph["timed_inputs"]) for graph in result.json["graphs"])
    assert len(mac.calls("predict")) == targets > 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("binsquare-powermetrics_sample.log", {"CPU": 954, "GPU": 28, "ANE": 0}),
        ("codecarbon-mock_powermetrics_log.txt", None),
        ("tui-sample_output_all.txt", None),
    ],
)
def test_powermetrics_captures_whole_and_cut_off(name, expected, tmp_path):
    text = (REAL / "powermetrics" / name).read_text()
    whole = idle_power(tmp_path / "whole", text)
    assert (whole.keys(), whole["ANE"]) == ({"ANE", "GPU", "CPU"}, 0)
    assert expected in (None, whole)
    assert idle_power(tmp_path / "busy", text.replace("ANE Power: 0 mW", "ANE Power: 1234 mW"))["ANE"] == 1234
    first = re.search(r"^CPU Power: (\d+) mW", text, re.MULTILINE)
    cuts = (first.start() - 20, first.end(1) - 1, first.end(1), first.end() - 1, first.end(), first.end() + 60)
    for cut in cuts if expected else sampled(cuts, 3, start=1):  # The captures are much alike around that line.
        assert idle_power(tmp_path / str(cut), text[:cut]).get("CPU") == (
            float(first[1]) if cut >= first.end() else None
        )


def test_the_forecast_places_the_recorded_ops():
    folder = RECORDED / "in_context"
    graphs = {graph["model"]: graph for graph in run(*folder.glob("*.mlpackage"), "--json").json["graphs"]}
    placed = [row for row in plan_rows(folder) if row["preferred"] != "-"]
    ops = [graphs[row["model"] + ".mlpackage"]["ops"][int(row["index"])] for row in placed]
    assert len(ops) == 95
    assert sum(op["forecast"] == row["preferred"] for op, row in zip(ops, placed, strict=True)) >= 90


def test_a_real_report_of_xcodes_is_read():
    result = run(REAL / "xcode_ipad_m2_report.json", "--json")
    assert [(op["type"], op["device"], op["ane_supported"]) for op in result.ops] == [("add", "CPU", True)]
    assert result.json["models"][0]["machine"]["device"] == "iPad Air 11-inch (M2)"
    assert "REDACTED" not in result.out


@each("model", RECORDED, "in_context/*.mlpackage")
def test_a_recorded_plan_in_xcodes_form_gives_its_devices_alone_and_joined(model, tmp_path):
    rows = plan_rows(model.parent, model.stem)
    bundle = xcode.write(tmp_path, rows)
    plans = [[bundle], [model, "--plan", bundle]]
    if model.with_suffix(".analytics.mil").exists():
        plans.append([model, "--plan", model.with_suffix(".analytics.mil")])
    for arguments in plans:
        assert [op["device"] or "-" for op in run(*arguments, "--json").ops] == [row["preferred"] for row in rows]


SHIPPED = {
    "parakeet_eou_encoder": [],
    "parakeet_eou_joint": [],
    "mobileclip_text": [],
    "katago_29x29": [],
    "SAM2_1SmallMaskDecoderFLOAT16": [],
    "all-MiniLM-L6-v2": [],
    "yolo11n": [],
    "whisper_tiny_encoder": [],
    "gapfill_unet": [],
    "SAM2_1SmallImageEncoderFLOAT16": [],
    "distilbert_ane": ["fp32 compute"],
    "deepfilternet3": ["refused loop"],
}


def shipped(name):
    (model,) = REAL.glob(f"*/{name}.*")
    return model


@pytest.mark.parametrize("name", SHIPPED)
def test_a_model_that_ships_in_an_app_raises_only_what_matters(name):
    assert run(shipped(name), "--json").attention == SHIPPED[name]


def test_the_pastes_of_models_that_ship_are_short():
    words = {}
    for name, attention in SHIPPED.items():
        lines = run(shipped(name), "--markdown").visible.splitlines()
        words[name] = sum(len(line.split()) for line in lines if "Incomplete file" not in line)
        assert words[name] <= (300 if attention else 150)
    assert median(words.values()) <= 100


def test_a_shipped_models_loops_hold_their_bodies_work():
    assert "15.5% of the FLOPs" in run(shipped("deepfilternet3")).prose


def test_katagos_bounded_softplus_is_no_risk():
    assert run(shipped("katago_29x29"), "--json").names("precision_risks") == []


def test_a_shipped_models_loops_are_called_loops():
    assert "can't run a loop (5 ops and 25 supporting ops" in run(shipped("deepfilternet3")).prose
