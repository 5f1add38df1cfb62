"""--no_regression: what it compares with what, what fails it, and what it excuses in an older release's report."""

import json
import shutil

import pytest

from tests import builders, mil_text
from tests.harness import EXAMPLE, PTE, Mac, case, released, run

WIDE = "tensor<fp16, [1, 256, 64, 64]>"


def against(baseline, model):
    return run(model, "--static", "--baseline", baseline, "--no_regression", "--json")


def detail(result):
    (gate,) = result.findings["gates"]
    return gate["detail"]


def chain(path, *kinds):
    """Ops in a row, in which each `conv` is heavy and each `wide` is a conv that the ANE refuses."""
    kernels = {"conv": "256, 256, 3, 3", "wide": "256, 4, 1, 17"}
    statements = []
    for number, kind in enumerate(kinds):
        call = f"conv(weight = tensor<fp16, [{kernels[kind]}]>([1]), " if kind in kernels else f"{kind}("
        statements.append(f"{WIDE} t{number + 1} = {call}x = t{number})")
    path.write_text(mil_text.program(*statements, inputs=f"{WIDE} t0", result=f"t{len(kinds)}"))
    return path


def folder(path, **models):
    for name, model in models.items():
        shutil.copytree(case(model), path / f"{name}.mlpackage")
    return path


def as_saved_by(version, model, path, **op_fields):
    """Our report of a model, as a release that refused none of its ops would have saved it."""
    report = run(model, "--json").json | {"version": version}
    for graph in report["graphs"]:
        del graph["internal"], graph["figures"]
        for op in graph["ops"]:
            op |= {"ane_supported": True, "rule": None, "reason": None, "reason_source": None} | op_fields
    path.write_text(json.dumps(report))
    return path


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize(
    ("before", "after", "outcome"),
    [
        ("largest_before", "largest_after", "not met"),
        ("functions1", "functions2", "met"),
        ("functions1", "functions2_bad", "not met"),
        ("scores", "scores_argmax", "met"),
        ("scores", "scores_argmax_inside", "not met"),
        ("folder_before", "folder_renamed_bad", "not met"),
        ("folder_before", "folder_added_bad", "not met"),
        ("folder_before", "folder_renamed_good", "met"),
        ("folder_before", "folder_added_good", "met"),
        ("folder_before", "folder_renamed_known", "met"),
        ("mask_finite", "mask_infinite", "met"),
    ],
)
def test_the_cases(before, after, outcome, is_saved, tmp_path):
    baseline = case(before)
    if is_saved:
        baseline = tmp_path / "before.json"
        run(case(before), "--save", baseline)
    assert against(baseline, case(after)).gates == [outcome]


def test_what_is_new_is_named_though_it_fails_nothing():
    assert "does not have the function large" in detail(against(case("functions1"), case("functions2")))
    assert "does not have extra.mlpackage" in detail(against(case("folder_before"), case("folder_added_good")))
    for before, after, name in (
        ("mask_finite", "mask_infinite", "infinite mask"),
        ("scores", "scores_argmax", "argmax"),
    ):
        sentence = detail(against(case(before), case(after)))
        assert name in sentence
        assert "nothing worse" not in sentence


def test_a_new_model_may_have_a_cause_that_the_baseline_has_as_badly(tmp_path):
    before = folder(tmp_path / "before", first="pool13")
    assert against(before, folder(tmp_path / "after", first="pool13", second="pools2")).gates == ["met"]


def test_a_renamed_model_is_told_from_an_added_one_by_its_work(tmp_path):
    before = folder(tmp_path / "before", kept="pools1", head="pool5")
    after = folder(tmp_path / "after", kept="pools1", head_v2="pool13", extra="banned_logit")
    assert detail(against(before, after)).startswith("head_v2.mlpackage: There is a new cause")


def test_each_function_is_held_against_its_own_earlier_self(tmp_path):
    report = run(case("functions2"), "--json").json
    (pool,) = (op for op in report["graphs"][1]["ops"] if op["rule"])
    pool |= {"ane_supported": True, "rule": None}
    (tmp_path / "before.json").write_text(json.dumps(report))
    assert detail(against(tmp_path / "before.json", case("functions2"))).startswith("functions2.mlpackage: large: ")


@pytest.mark.parametrize(
    ("before", "after", "outcome"),
    [
        ("conv conv", "conv conv acos acos acos acos acos acos acos", "met"),  # The share falls by a minor cause.
        ("conv conv acos", "acos conv conv acos", "met"),  # The switches rise with one.
        ("conv conv acos", "conv acos conv", "not met"),
        ("wide wide wide conv acos", "conv acos", "met"),
        ("wide conv conv" + " tan" * 9, "wide wide conv conv" + " tan" * 9, "not met"),
    ],
)
def test_minor_causes_count_in_no_rule_until_they_cut_the_main_path(before, after, outcome, tmp_path):
    assert against(chain(tmp_path / "a", *before.split()), chain(tmp_path / "b", *after.split())).gates == [outcome]


def test_a_minor_refusal_at_the_largest_shape_fails_nothing(tmp_path):
    report = run(case("largest_after"), "--json").json
    (graph,) = report["graphs"]
    graph["figures"] = {graph["ops"][1]["output"]: {"oversized axis": ""}}  # The upsampling alone, and off the path.
    graph["ops"][1]["flops"] = 1
    (tmp_path / "after.json").write_text(json.dumps(report))
    assert against(case("largest_before"), tmp_path / "after.json").gates == ["met"]


# Against an older release


@pytest.mark.parametrize(
    ("report", "model", "outcome"),
    [
        ("0.2.0_pool5", "pool13", "not met"),
        ("0.3.0_pool5", "pool13", "not met"),
        ("0.3.0_largest_before", "largest_after", "not met"),
        ("0.2.0_long_enum", "llm", "not met"),  # Its head is too wide at any shape.
        ("0.2.0_pool13", "pool13", "met"),
        ("0.2.0_oversized_enum", "oversized_enum", "met"),
        ("0.2.0_long_enum", "long_enum", "met"),
        ("0.3.0_pad5_enum", "pad5_enum", "met"),
        ("0.3.0_pruned_flexible", "pruned_flexible", "met"),
        ("0.3.0_gru_loop", "gru_loop", "met"),
        ("0.3.0_yolov5_2526_pools", "yolov5_2526_pools.bad", "met"),
        ("llm", "llm", "met"),
        ("wav2vec2", "wav2vec2", "met"),
    ],
)
def test_only_what_a_release_could_not_see_is_excused(report, model, outcome):
    assert against(released(report), case(model)).gates == [outcome]


@pytest.mark.parametrize(
    ("model", "version", "outcome"),
    [
        ("llm_block_palette.bad", "0.1.0", "met"),
        ("llm_block_palette.bad", "0.2.0", "not met"),
        ("llm_int4_per_block", "0.1.0", "not met"),
    ],
)
def test_a_rule_is_excused_only_for_the_ops_and_the_releases_that_it_lacked(model, version, outcome, tmp_path):
    assert against(as_saved_by(version, case(model), tmp_path / "old.json"), case(model)).gates == [outcome]


@pytest.mark.parametrize(("version", "outcome"), [("0.2.0", "met"), ("0.3.0", "not met")])
def test_a_pool_as_wide_as_its_input_is_excused_against_a_release_that_took_it_for_global(version, outcome, tmp_path):
    model = tmp_path / "model.mil"
    model.write_text(
        mil_text.program(f"{mil_text.TENSOR} y = max_pool(kernel_sizes = tensor<int32, [1]>([16]), x = x)")
    )
    assert against(as_saved_by(version, model, tmp_path / "old.json"), model).gates == [outcome]


def test_the_same_size_and_names_do_not_excuse_a_move_to_fp32(tmp_path):
    for dtype in ("fp16", "fp32"):
        (tmp_path / dtype).write_text(mil_text.program(f"tensor<{dtype}, [1, 16]> y = relu(x = x)"))
    assert against(as_saved_by("0.3.0", tmp_path / "fp16", tmp_path / "old.json"), tmp_path / "fp32").gates == [
        "not met"
    ]


@pytest.mark.parametrize(("old_size", "outcome"), [(3 << 30, "met"), (1 << 30, "not met")])
def test_weights_that_were_too_large_already_are_no_regression(old_size, outcome, tmp_path):
    report = run(case("pool5"), "--json").json
    report["graphs"][0]["internal"]["weight_bytes"] = 3 << 30
    (tmp_path / "now.json").write_text(json.dumps(report))
    old = json.loads(released("0.3.0_pool5").read_text())
    old["graphs"][0]["size_bytes"] = old_size
    (tmp_path / "old.json").write_text(json.dumps(old))
    assert against(tmp_path / "old.json", tmp_path / "now.json").gates == [outcome]


@pytest.mark.parametrize(("refused", "status"), [(["band_part"], 0), (["band_part", "relu"], 3)])
def test_a_plan_that_lost_ops_since_a_release_is_judged_though_the_file_is_the_same(refused, status, tmp_path):
    flags = ["--baseline", released("0.3.0_from_the_double"), "--no_regression"]
    mac = Mac(tmp_path, refused=refused, analytics=mil_text.analytics())
    assert mac.run(builders.masked(), case("et19523_rmsnorm.bad"), *flags).status == status


def test_a_cause_that_a_release_only_named_otherwise_is_not_new(tmp_path):
    mac = Mac(tmp_path, refused=["band_part"])
    report = mac.run(builders.masked(), "--json").json | {"version": "0.1.0"}
    report["graphs"][0]["ops"][2] |= {"rule": None, "reason": "Some message.", "reason_source": "coreml"}
    (tmp_path / "old.json").write_text(json.dumps(report))
    assert mac.run(builders.masked(), "--baseline", tmp_path / "old.json", "--no_regression").status == 0


@pytest.mark.parametrize("version", ["from_the_double", "0.2.0_from_the_double", "0.3.0_folder_with_gates"])
def test_a_report_of_each_release_serves_as_its_own_baseline(version):
    assert against(released(version), released(version)).gates == ["met"]


def test_a_pte_is_compared_method_by_method():
    assert against(PTE / "two_methods_separate.pte", PTE / "two_methods_shared.pte").gates == ["met"]
    assert against(EXAMPLE, EXAMPLE).gates == ["met"]


@pytest.mark.parametrize(("side", "outcome"), [("?", "met"), ("1", "not met")])
def test_static_shares_are_not_compared_where_only_one_has_unknown_sizes(side, outcome, tmp_path):
    before = chain(tmp_path / "before.mil", "wide", "conv")
    shrunk = before.read_text().replace(f"{WIDE} t2", f"tensor<fp16, [1, 256, {side}, {side}]> t2")
    (tmp_path / "after.mil").write_text(shrunk)
    assert against(before, tmp_path / "after.mil").gates == [outcome]


def test_a_model_that_was_split_in_parts_is_held_against_its_whole_self(tmp_path):
    before = chain(tmp_path / "whole.mil", "wide", *["conv"] * 4)
    for name, kinds in {"same": ["wide", "conv", "conv"], "worse": [*["wide"] * 9, "conv", "conv"]}.items():
        (tmp_path / name).mkdir()
        chain(tmp_path / name / "first.mil", *kinds)
        chain(tmp_path / name / "second.mil", "conv", "conv")
    assert against(before, tmp_path / "same").gates == ["met"]
    assert "share fell" in detail(against(before, tmp_path / "worse"))


def test_this_releases_own_baseline_excuses_no_new_cause_in_the_same_op(tmp_path):
    """The op was off the ANE before too, but for a light reason. Only an older release may have misnamed that."""
    before = chain(tmp_path / "before.mil", "conv", "wide", "conv")
    after = tmp_path / "after.mil"
    after.write_text(before.read_text().replace(f"{WIDE} t2", f"{WIDE.replace('fp16', 'fp32')} t2"))
    after.write_text(after.read_text().replace("x = t2", "x = t1").replace("1, 17]", "1, 15]"))
    assert "fp32 compute" in detail(against(before, after))
    assert against(before, after).gates == ["not met"]


def test_a_failed_gate_names_its_baseline_for_when_it_is_opened_with_another():
    assert "The baseline was pools1.mlpackage." in detail(against(case("pools1"), case("pools2")))
