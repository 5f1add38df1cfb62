"""--benchmark compares what each compute unit returns, and recommends no setting that returns something wrong."""

import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.proto import FeatureTypes_pb2

from tests import builders
from tests.harness import BENCHMARK, PTE, Mac, case

LATENCIES = {"CPU_AND_NE": [1], "ALL": [2], "CPU_AND_GPU": [4], "CPU_ONLY": [8]}
SAME = dict.fromkeys(("all", "cpu_and_gpu", "cpu_and_ne", "cpu_only"), "same")


def benchmark(folder, outputs, model=None, *flags, form="--json"):
    mac = Mac(folder, latencies=LATENCIES, outputs=outputs)
    return mac.run(model or builders.masked(), *BENCHMARK, *flags, form)


def comparison(result):
    (found,) = result.findings["comparisons"]
    return found


def by_units(result, field="outputs"):
    return {timing["compute_units"]: timing[field] for timing in comparison(result)["timings"]}


@builders.model()
def returning(kind):
    """A model whose output `result` is of this kind, beside an ordinary output `scores`."""

    def body(x):
        scores = mb.relu(x=x, name="scores")
        if kind == "integers":
            return scores, mb.reduce_argmax(x=x, axis=1, name="result")
        if kind == "integers as floats":
            return scores, mb.cast(x=mb.reduce_argmax(x=x, axis=1), dtype="fp16", name="result")
        if kind == "picked by integers":
            return scores, mb.gather(x=x, indices=mb.topk(x=x, k=2)[1], axis=1, name="result")
        noise = mb.random_normal(shape=[4, 8], mean=np.float16(0), stddev=np.float16(1))
        return scores, mb.add(x=x, y=noise, name="result")

    return builders.convert(body, builders.spec(4, 8))


@builders.model(".mlmodel")
def painter():
    spec = builders.regressor_spec()
    picture = spec.description.output.add(name="picture").type.imageType
    picture.height, picture.width, picture.colorSpace = 4, 6, FeatureTypes_pb2.ImageFeatureType.RGB
    return spec


@pytest.mark.parametrize(("scale", "verdict"), [(1.002, "same"), (1.19, "same"), (1.21, "differ"), (0, "differ")])
def test_an_error_over_a_fifth_rules_a_setting_out(scale, verdict, tmp_path):
    result = benchmark(tmp_path, {"CPU_AND_NE": {"scale": scale}})
    assert by_units(result) == SAME | {"cpu_and_ne": verdict}
    assert by_units(result, "output_error")["cpu_and_ne"] == pytest.approx(abs(scale - 1), abs=1e-4)
    assert comparison(result)["fastest"] == "cpu_and_ne"
    assert comparison(result)["recommended"] == ("cpu_and_ne" if verdict == "same" else "all")


def test_the_fault_leads_the_verdict_and_points_to_the_comparators(tmp_path):
    out = benchmark(tmp_path, {"CPU_AND_NE": {"scale": 0.5}}, form="--markdown").out
    verdict = out.splitlines()[2]
    assert verdict.startswith("Verdict: The outputs may be wrong under CPU_AND_NE")
    assert "MLModelComparator" in out
    assert "| 50.0% |" in out
    assert "The ANE is working" not in out


@pytest.mark.parametrize("value", ["nan", "inf"])
def test_an_output_that_is_not_finite_rules_a_setting_out(value, tmp_path):
    result = benchmark(tmp_path, {units: {"first": value} for units in ("CPU_AND_NE", "ALL")})
    assert by_units(result) == SAME | {"cpu_and_ne": "not finite", "all": "not finite"}
    assert comparison(result)["recommended"] == "cpu_and_gpu"


def test_nothing_is_recommended_where_every_setting_returns_nan(tmp_path):
    result = benchmark(tmp_path, {"*": {"first": "nan"}})
    assert set(by_units(result).values()) == {"not finite"}
    assert comparison(result)["recommendation"] is None


def test_an_infinity_that_every_setting_returns_is_no_fault(tmp_path):
    assert by_units(benchmark(tmp_path, {"*": {"first": "-inf"}})) == SAME


@pytest.mark.parametrize(
    ("settings", "cpu"),
    [
        ({"outputs": {"CPU_ONLY": {"first": "nan"}}}, "not finite"),
        ({"faults": [{"do": "abort", "stage": "predict", "units": "CPU_ONLY"}]}, None),
    ],
)
def test_the_gpu_is_the_reference_where_the_cpu_cannot_be(settings, cpu, tmp_path):
    result = Mac(tmp_path, latencies=LATENCIES, **settings).run(builders.masked(), *BENCHMARK, "--json")
    assert by_units(result) == SAME | {"cpu_only": cpu}
    assert by_units(result, "output_reference")["cpu_and_ne"] == "cpu_and_gpu"


def test_where_the_gpu_and_the_ane_agree_against_the_cpu_no_side_is_taken(tmp_path):
    result = benchmark(tmp_path, {"CPU_ONLY": {"scale": 3}})
    assert by_units(result, "agrees_with_gpu")["cpu_and_ne"]
    assert comparison(result)["recommended"] is None
    assert "The outputs of the GPU and the ANE agree with each other" in result.notes("The outputs may be wrong")[0]


def test_outputs_unlike_the_cpus_are_not_taken_for_a_fallback_to_it(tmp_path):
    result = Mac(tmp_path, outputs={"CPU_AND_NE": {"scale": 0}}).run(builders.masked(), *BENCHMARK)
    assert "probably wrong" in result.out
    assert "fallback" not in result.out


@pytest.mark.parametrize("kind", ["integers", "integers as floats", "picked by integers", "random"])
def test_an_output_that_may_differ_in_right_runs_is_left_out_and_named(kind, tmp_path):
    result = benchmark(tmp_path / "a", {"CPU_AND_NE": {"scale": 5, "only": "result"}}, returning(kind))
    assert by_units(result) == SAME
    assert "result" in result.named("unchecked", "some outputs")["detail"]
    result = benchmark(tmp_path / "b", {"CPU_AND_NE": {"scale": 5, "only": "scores"}}, returning(kind))
    assert by_units(result) == SAME | {"cpu_and_ne": "differ"}


@pytest.mark.parametrize("rows", [0, 2])
def test_a_float_output_that_is_cut_short_differs(rows, tmp_path):
    result = benchmark(tmp_path, {"CPU_AND_NE": {"rows": rows}}, returning("picked by integers"))
    assert by_units(result) == SAME | {"cpu_and_ne": "differ"}


def test_an_output_that_is_all_infinite_is_not_called_the_same(tmp_path):
    result = benchmark(tmp_path, {"*": {"scale": float("inf")}})
    assert set(by_units(result).values()) == {None}
    assert "some outputs" in result.names("unchecked")


def test_outputs_that_go_wrong_are_a_regression(tmp_path):
    benchmark(tmp_path / "a", {}, None, "--save", tmp_path / "before.json")
    gate = ["--baseline", tmp_path / "before.json", "--no_regression"]
    assert benchmark(tmp_path / "b", {}, None, *gate).status == 0
    assert benchmark(tmp_path / "c", {"ALL": {"first": "nan"}}, None, *gate).status == 3


def test_a_setting_that_crashed_is_in_the_verdict_and_beside_a_gate(tmp_path):
    mac = Mac(tmp_path, faults=[{"do": "abort", "stage": "load", "units": "CPU_AND_NE"}])
    findings = mac.run(builders.masked(), *BENCHMARK, "--min_ane", 50, "--json").findings
    assert findings["verdict"].startswith("Core ML failed")
    assert "Core ML failed" in findings["gates"][0]["detail"]
    assert findings["gates"][0]["outcome"] == "not met"


def test_a_state_that_drifts_raises_no_alarm(tmp_path):
    assert by_units(benchmark(tmp_path, {"*": {"drift": 1}}, PTE / "stateful.pte")) == SAME


@pytest.mark.parametrize("flags", [[], ["--warmup", 0, "--iterations", 1]])
@pytest.mark.parametrize(("change", "verdict"), [({"drift": 1}, "differ"), ({"drift": "nan"}, "not finite")])
def test_a_prediction_that_reads_what_an_earlier_one_wrote_is_compared_too(change, verdict, flags, tmp_path):
    result = benchmark(tmp_path, {"CPU_AND_NE": change}, PTE / "stateful.pte", *flags)
    assert by_units(result) == SAME | {"cpu_and_ne": verdict}


def test_a_random_output_does_not_agree_where_one_setting_has_an_infinity(tmp_path):
    outputs = {"*": {"constant": [1, 0]}, "CPU_AND_NE": {"only": "result", "constant": [1, float("inf")]}}
    assert comparison(benchmark(tmp_path, outputs, returning("random")))["recommended"] == "all"


def test_no_setting_is_recommended_whose_largest_output_is_all_zero(tmp_path):
    result = benchmark(tmp_path, {"*": {"scale": 0}})
    assert (comparison(result)["fastest"], comparison(result)["recommended"]) == ("cpu_and_ne", None)
    assert "CPU_AND_NE is the fastest setting, but we can't vouch for it" in result.findings["verdict"]
    assert "all zero" in result.findings["verdict"]


def test_a_setting_that_had_no_other_to_be_compared_with_is_not_recommended(tmp_path):
    faults = [{"do": "raise", "stage": "load", "units": units} for units in ("ALL", "CPU_AND_NE", "CPU_AND_GPU")]
    result = Mac(tmp_path, faults=faults).run(builders.masked(), *BENCHMARK, "--json")
    assert (comparison(result)["fastest"], comparison(result)["recommended"]) == ("cpu_only", None)


@builders.model()
def labels_and_a_score():
    def body(x):
        return mb.reduce_argmax(x=x, axis=1, name="labels"), mb.reduce_mean(x=x, axes=[0, 1], keep_dims=True)

    return builders.convert(body, builders.spec(8, 8))


@pytest.mark.parametrize(
    ("flipped", "recommended", "uncompared"),
    [
        ([], "cpu_and_ne", []),
        (["CPU_AND_NE"], "all", ["labels"]),
        (["CPU_AND_NE", "ALL", "CPU_AND_GPU"], None, ["labels"]),
    ],
)
def test_integers_count_as_compared_only_where_they_equal_the_references(flipped, recommended, uncompared, tmp_path):
    result = benchmark(tmp_path, {units: {"only": "labels", "first": 0.1} for units in flipped}, labels_and_a_score())
    assert (comparison(result)["recommended"], result.json["graphs"][0]["uncompared_outputs"]) == (
        recommended,
        uncompared,
    )
    assert "wrong outputs" not in result.attention


@pytest.mark.parametrize("model", [painter, builders.classifier])
@pytest.mark.parametrize(("scale", "verdict"), [(0.995, "same"), (0.5, "differ")])
def test_images_and_class_scores_are_compared(model, scale, verdict, tmp_path):
    assert by_units(benchmark(tmp_path, {"CPU_AND_NE": {"scale": scale}}, model())) == SAME | {"cpu_and_ne": verdict}


def test_one_wrong_partition_rules_the_setting_out_for_the_whole_method(tmp_path):
    model = case("seg_parts")
    (output,) = Mac(tmp_path / "a").run(model, "--json").json["graphs"][0]["outputs"][:1]
    result = benchmark(tmp_path / "b", {"CPU_AND_NE": {"scale": 0, "only": output.split()[0]}}, model)
    assert (by_units(result)["cpu_and_ne"], comparison(result)["recommended"]) == ("differ", "all")


def test_made_up_inputs_are_named_as_proving_little(tmp_path):
    np.savez(tmp_path / "real.npz", x=np.ones((1, 16, 16)))
    assert benchmark(tmp_path / "a", {}).names("unchecked") == ["the outputs on real data"]
    assert benchmark(tmp_path / "b", {}, None, "--inputs", tmp_path / "real.npz").names("unchecked") == []


def test_the_comparison_loads_nothing_more_and_keeps_values_out_of_the_report(tmp_path):
    mac = Mac(tmp_path, outputs={"CPU_AND_NE": {"scale": 2}})
    out = mac.run(builders.masked(), *BENCHMARK, "--json").out
    assert len(mac.calls("load")) == 4
    assert "0.731" not in out
    assert "1.462" not in out


@pytest.mark.parametrize(("scale", "verdict"), [(-1, "differ"), (0, "differ"), (1.005, "same"), (1.1, "same")])
@pytest.mark.parametrize(("name", "constant"), [("banned_logit", [2, -1e4]), ("opaque_alpha", [1, 255])])
def test_large_values_that_agree_hide_no_wrong_ones(name, constant, scale, verdict, tmp_path):
    outputs = {"*": {"constant": constant, "whole": True}, "CPU_AND_NE": {"scale": scale}}
    assert by_units(benchmark(tmp_path, outputs, case(name))) == SAME | {"cpu_and_ne": verdict}


def test_rounding_near_zero_beside_large_values_is_no_difference(tmp_path):
    outputs = {"*": {"constant": [2, 200], "scale": 0.02}, "CPU_AND_NE": {"scale": -1}}
    assert by_units(benchmark(tmp_path, outputs, case("banned_logit"))) == SAME


def test_the_opaque_alpha_of_a_dark_image_is_no_agreement(tmp_path):
    result = benchmark(tmp_path, {"*": {"scale": 0.1}, "CPU_AND_NE": {"scale": 0, "first": 1}}, painter())
    assert by_units(result, "output_error")["cpu_and_ne"] > 1


def test_an_infinity_beside_a_shared_one_is_a_fault_of_that_setting_alone(tmp_path):
    outputs = {"*": {"constant": [2, "-inf"]}, "CPU_AND_NE": {"scale": float("inf")}}
    assert by_units(benchmark(tmp_path, outputs)) == SAME | {"cpu_and_ne": "not finite"}


@builders.model(".mlmodel")
def tagger():
    spec = builders.regressor_spec()
    spec.description.output.add(name="score").type.doubleType.SetInParent()
    spec.description.output.add(name="tags").type.sequenceType.stringType.SetInParent()
    return spec


@pytest.mark.parametrize("units", ["ALL", "CPU_ONLY", "*"])
@pytest.mark.parametrize("change", [{"none": True}, {"rows": 0}])
def test_an_output_that_is_none_or_an_empty_sequence_is_left_out(change, units, tmp_path):
    result = benchmark(tmp_path, {units: change | {"only": "tags"}}, tagger())
    assert (result.status, by_units(result)) == (0, SAME)
    assert result.json["graphs"][0]["uncompared_outputs"] == ["tags"]


def test_scores_that_one_setting_does_not_return_differ(tmp_path):
    assert by_units(benchmark(tmp_path, {"CPU_AND_NE": {"none": True}})) == SAME | {"cpu_and_ne": "differ"}


@pytest.mark.parametrize("model", [painter, builders.image])
def test_an_image_without_pillow_says_what_to_install(model, tmp_path):
    result = Mac(tmp_path, pillow=False).run(model(), *BENCHMARK, "--json")
    (graph,) = result.json["graphs"]
    assert {timing["error"] for timing in graph["timings"]} == {
        "An image input or output needs Pillow. Run `pip install pillow`."
    }
    assert not graph["prediction_failed"]
