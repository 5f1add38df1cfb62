"""Plans that were recorded elsewhere: Xcode's performance report as MODEL, and --plan."""

import json
import shutil

import pytest

from tests import builders, mil_text, xcode
from tests.harness import CASES, EXAMPLE, PTE, Mac, case, run


@pytest.fixture
def bundle(tmp_path):
    return xcode.write(tmp_path, xcode.rows(run(builders.masked(), "--json").ops, refused=["band_part"]))


@pytest.mark.parametrize("form", ["folder", "file", "zip"])
def test_xcodes_report_gives_its_placement_times_and_device(form, bundle):
    path = bundle / "report.json" if form == "file" else bundle
    if form == "zip":
        path = shutil.make_archive(bundle, "zip", bundle.parent, bundle.name)
    result = run(path, "--json")
    (graph,) = result.json["graphs"]
    assert (result.status, graph["source"], graph["compute_units"]) == (0, "recorded", "cpu_and_ne")
    assert [(op["device"], op["cost"]) for op in graph["ops"]] == [
        (d, 0.2) for d in ("ANE", "ANE", "CPU", "ANE", "ANE")
    ]
    assert [(timing["median_ms"], timing["load_ms"]) for timing in graph["timings"]] == [(2, 400)]
    assert (result.names("causes"), result.names("unchecked")) == (["reason not recorded"], ["precision risks"])
    out = run(path).out
    assert "Machine: iPhone 15 Pro, iOS 18.1;" in out
    assert "median load took 20.0 ms" in out
    assert "Fastest" not in out


@pytest.mark.parametrize("form", [[], ["--markdown"], ["--json"]])
def test_nothing_private_reaches_any_output(form, bundle):
    model = builders.masked()
    for arguments in ([bundle], [bundle, bundle], [model, "--plan", bundle], [model, "--baseline", bundle]):
        result = run(*arguments, *form)
        assert result.status == 0
        for private in ("Owner77", "SERIAL77", "DEVICE77"):
            assert private not in result.out + result.err


def test_a_report_of_a_neural_network_is_not_guessed_at(tmp_path):
    report = json.loads(xcode.text([]))
    report["deviceResults"]["modelStructure"] = {"neuralNetwork": {}}
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert "not an ML program" in run(tmp_path / "report.json").err


def test_plan_brings_the_modules_and_fixes_and_runs_no_core_ml(tmp_path):
    model = CASES / "exports/llm.mlpackage"
    plan = xcode.rows([op for op in run(model, "--json").ops if op["output"]])
    plan[-1] |= {"preferred": "CPU", "supported": "CPU"}
    mac = Mac(tmp_path)
    recording = xcode.write(tmp_path, plan)
    report = mac.run(model, "--plan", recording, "--json").json
    (cause,) = report["findings"]["causes"]
    assert (cause["name"], cause["source"], cause["costliest"][0]["type"]) == ("oversized axis", "likely", "linear")
    joined = run(model, "--plan", recording)
    assert (joined.status, "shares the tied weight of emb" in joined.prose) == (0, True)
    assert report["models"][0]["machine"]["device"] == "iPhone 15 Pro"
    assert report["graphs"][0]["timings"][0]["median_ms"] == 2
    assert mac.calls() == []


def test_plan_takes_an_analytics_mil_with_its_reasons_and_prices(tmp_path):
    (tmp_path / "analytics.mil").write_text(mil_text.analytics())
    result = run(builders.masked(), "--plan", tmp_path / "analytics.mil", "--min_ane", 80, "--json")
    cause = result.named("causes", "band_part op")
    assert (result.status, cause["reasons"], cause["route_ms"]) == (0, [mil_text.REFUSAL], pytest.approx([0.875, 0.5]))


def test_a_pte_gets_the_plan_on_the_partition_that_it_matches(tmp_path):
    second = run(EXAMPLE, "--json").json["graphs"][1]["ops"]
    graphs = run(EXAMPLE, "--plan", xcode.write(tmp_path, xcode.rows(second)), "--json").json["graphs"]
    assert [graph["source"] for graph in graphs] == ["static", "recorded"]


def test_twin_graphs_are_told_apart_by_the_extracted_name_or_not_at_all(tmp_path):
    model = PTE / "two_methods_separate.pte"
    plan = xcode.rows(run(model, "--json").json["graphs"][0]["ops"])
    assert "fits several graphs" in run(model, "--plan", xcode.write(tmp_path, plan)).err
    named = xcode.write(tmp_path, plan, "two_methods_separate_prefill_partition_1")
    graphs = run(model, "--plan", named, "--json").json["graphs"]
    assert [graph["method"] for graph in graphs if graph["source"] == "recorded"] == ["prefill"]


def test_a_plan_of_another_model_is_refused(bundle, tmp_path):
    (tmp_path / "wider.mil").write_text(mil_text.analytics().replace("[1, 16, 16]", "[1, 32, 16]"))
    for model, plan in ((builders.fp32(), bundle), (builders.masked(), tmp_path / "wider.mil")):
        result = run(model, "--plan", plan, "--json")
        assert result.status == 1
        assert "is of another" in result.err
        assert result.json["graphs"][0]["source"] == "static"
    assert "has no plan" in run(builders.masked(), "--plan", builders.masked()).err


def test_ops_that_a_plan_lacks_stay_in_sight_and_off_the_ane(tmp_path):
    model = CASES / "exports/wav2vec2.mlpackage"
    ops = run(model, "--json").ops
    bundle = xcode.write(tmp_path, xcode.rows([op for op in ops if op["ane_supported"]]))
    assert len(run(model, "--plan", bundle, "--json").ops) == len(ops)
    for gate in ("--min_ane", "--min_ane_compute"):
        assert run(model, "--plan", bundle, gate, 99).status == 3


def test_the_name_of_a_report_that_cannot_be_read_stays_private_too(bundle):
    (bundle / "report.json").write_text('{"deviceResults": 5}')
    for arguments in ([builders.masked(), "--plan", bundle], [builders.masked(), bundle.parent]):
        result = run(*arguments, "--json")
        assert result.status == 1
        assert "Owner77" not in result.out + result.err


def metadata(**changes):
    """The metadata.json that Core ML's compiler would write for builders.masked()."""
    tensor = {"dataType": "Float16", "shape": "[1, 16, 16]", "type": "MultiArray", "hasShapeFlexibility": "0"}
    described = {
        "storagePrecision": changes.get("storage", "Float16"),
        "mlProgramOperationTypeHistogram": {"Ios18.linear": 2, "Ios16.relu": 2, "BandPart": 1} | changes.get("ops", {}),
        "inputSchema": [tensor | {"name": "x"} | changes.get("input", {})],
        "outputSchema": [tensor | {"name": "d"} | changes.get("output", {})],
    }
    return json.dumps([described])


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({}, None),
        ({"input": {"shape": "[1, 32, 16]"}}, "the input x"),
        ({"input": {"dataType": "Float32"}}, "the input x"),
        ({"input": {"hasShapeFlexibility": "1"}}, "the input x"),
        ({"input": {"name": "pixels"}}, "the list of inputs"),
        ({"output": {"shape": "[1, 16, 8]"}}, "the tensor d"),
        ({"storage": "Mixed (Float32, Palettized (4 bits))"}, "the weights"),
        ({"ops": {"Ios18.constexprLutToDense": 2}}, "constexprluttodense"),
    ],
)
def test_an_export_with_the_same_op_names_does_not_get_anothers_plan(changes, difference, tmp_path):
    rows = xcode.rows(run(builders.masked(), "--json").ops)
    bundle = xcode.write(tmp_path, rows, "first_try", metadata=metadata(**changes))
    result = run(builders.masked(), "--plan", bundle, "--json")
    assert (result.status, result.json["graphs"][0]["source"]) == ((1, "static") if difference else (0, "recorded"))
    assert (difference or "") in result.err
    assert "first_try" in (result.err or run(builders.masked(), "--plan", bundle).out)


def test_a_recording_with_another_kernel_size_is_refused(tmp_path):
    def pool(width):
        return f"{mil_text.TENSOR} y = max_pool(x = x, kernel_sizes = tensor<int32, [1]>([{width}]))"

    (tmp_path / "analytics.mil").write_text(mil_text.recording(mil_text.analysed(pool(9), "bnns", bnns=1)))
    for width, status in ((9, 0), (5, 1)):
        model = mil_text.compiled(tmp_path / f"{width}.mlmodelc", mil_text.program(pool(width)))
        assert run(model, "--plan", tmp_path / "analytics.mil").status == status


def plan_flags(folder, graphs, phones=("iPhone 15 Pro", "iPhone 15 Pro")):
    flags = []
    for number, (graph, phone) in enumerate(zip(graphs, phones, strict=True)):
        flags += ["--plan", xcode.write(folder, xcode.rows(graph["ops"]), f"part{number}", phone=phone)]
    return flags


def test_a_repeated_plan_flag_uses_every_file(tmp_path):
    result = run(EXAMPLE, *plan_flags(tmp_path, run(EXAMPLE, "--json").json["graphs"]), "--json")
    assert (result.status, [graph["source"] for graph in result.json["graphs"]]) == (0, ["recorded", "recorded"])


@pytest.mark.parametrize(
    ("partitions", "phones", "words"),
    [((0, 0), ("iPhone 13", "iPhone 13"), "More than one plan"), ((0, 1), ("iPhone 13", "iPhone 16"), "different")],
)
def test_plans_that_do_not_go_together_are_not_merged(partitions, phones, words, tmp_path):
    graphs = run(EXAMPLE, "--json").json["graphs"]
    result = run(EXAMPLE, *plan_flags(tmp_path, [graphs[place] for place in partitions], phones), "--json")
    assert (result.status, [graph["source"] for graph in result.json["graphs"]]) == (1, ["static", "static"])
    assert words in result.err


@pytest.mark.parametrize(
    ("model", "plan", "fits"),
    [
        ("export_enum", "export_enum", True),
        ("export_range", "export_range", True),
        ("export_range", "export_enum", False),
        ("export_enum_other", "export_enum", False),
        ("export_enum", "export_range", False),
    ],
)
def test_a_plan_of_other_enumerated_shapes_or_ranges_is_refused(model, plan, fits):
    result = run(case(model), "--plan", CASES / "gates" / f"{plan}.mlperf", "--json")
    assert (result.status, result.json["graphs"][0]["source"]) == ((0, "recorded") if fits else (1, "static"))
    assert ("the choice of shapes for x" in result.err) != fits


def test_an_op_that_the_plan_leaves_out_keeps_its_place(tmp_path):
    model = case("llm")
    ops = run(model, "--json").ops
    plan = xcode.rows([op for op in ops[:3] + ops[4:] if op["output"]])
    joined = run(model, "--plan", xcode.write(tmp_path, plan), "--json").ops
    assert [op["output"] for op in joined] == [op["output"] for op in ops]
    assert [op["device"] for op in joined[2:5]] == ["ANE", None, "ANE"]


def test_the_device_is_named_without_an_article(tmp_path):
    plan = xcode.rows(run(builders.masked(), "--json").ops)
    verdict = run(xcode.write(tmp_path, plan, phone="MacBook Pro"), "--json").findings["verdict"]
    assert "recorded plan from MacBook Pro puts" in verdict
