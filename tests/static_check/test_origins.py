"""Following a refused tensor back, the fix that its origin calls for, and what older chips refuse."""

import pytest

from tests import builders, mil_text
from tests.harness import PTE, Mac, case, refusals, run, run_mil
from tests.mil_text import TENSOR, analysed, recording


def check(tmp_path, inputs, *statements, **header):
    return run_mil(tmp_path, mil_text.program(*statements, inputs=inputs, **header))


@pytest.mark.parametrize(
    ("tensor", "source", "words"),
    [
        ("tensor<fp16, [1024, 4]>", "x", "triangular matrix"),
        ("tensor<fp16, [48000, 4]>", "x", "in the app"),
        ("tensor<int32, [16, 4]>", "x", "pass in the mask or the table rows"),
        ("tensor<fp16, [16, 4]>", "tensor<fp16, [16, 4]>([1])", "register_buffer"),
    ],
)
def test_a_cumsum_gets_the_fix_for_its_type_length_and_origin(tensor, source, words, tmp_path):
    (cause,) = refusals(check(tmp_path, f"{tensor} x", f"{tensor} y = cumsum(axis = int32(-2), x = {source})"))
    assert words in cause["fix"]


def test_ops_of_one_origin_are_one_finding_and_of_two_are_two(tmp_path):
    result = check(
        tmp_path,
        "tensor<int32, [4]> pos, tensor<fp16, [4]> x",
        "tensor<int32, [4]> a = mul(x = pos, y = int32(2))",
        "tensor<bool, [4]> b = less(x = a, y = int32(2))",
        "tensor<int32, [1]> c = reduce_argmax(x = x)",
        "tensor<int32, [4]> y = sub(x = c, y = a)",
    )
    found = {cause["name"]: (cause["origin"], cause["op_count"]) for cause in refusals(result)}
    assert found == {"int32 tensors": ("input", 2), "reduce_argmax op": ("reduce_argmax", 2)}
    assert [op["depends_on"] for op in result.ops] == [["pos"], ["pos"], ["x"], ["pos", "x"]]


def test_int32_ops_go_with_a_refused_op_only_if_it_made_their_integers(tmp_path):
    ids = "tensor<int32, [4]>"
    statements = [f"{ids} b = argsort(x = x)", f"{ids} c = add(x = b)", f"{ids} d = mul(x = ids)"]
    statements += [f"{ids} y = cumsum(x = d)"]
    causes = refusals(check(tmp_path, f"{ids} ids, tensor<fp16, [4]> x", *statements, result="c, y"))
    counts = {cause["name"]: cause["op_count"] for cause in causes}
    assert counts == {"argsort op": 2, "int32 tensors": 1, "cumsum op": 1}


def test_a_module_is_named_only_as_far_as_the_next_op_with_weights():
    result = run(case("seg"), "--json")
    modules = {cause["costliest"][0]["type"]: cause["costliest"][0]["module"] for cause in refusals(result)}
    assert modules == {"conv": None, "max_pool": None, "reduce_argmax": "head"}
    assert "max_pool (op 7 of 19), whose output is aten_max_pool2d_default_1_cast_fp16 fp16[1,64,128,128]" in (
        run(case("seg")).prose
    )
    assert "2 pools of 5x5" in result.named("causes", "wide pool kernel")["fix"]


def test_a_bias_that_two_layers_share_names_neither(tmp_path):
    bias = "tensor<fp16, [16]> first_bias = const()[val = tensor<fp16, [16]>([0])]"
    layers = [f"{TENSOR} {name} = linear(bias = first_bias, x = {x})" for name, x in (("a", "x"), ("b", "a"))]
    assert check(tmp_path, f"{TENSOR} x", bias, *layers, f"{TENSOR} y = acos(x = b)").ops[-1]["module"] is None


def test_a_chip_note_shows_the_tensor_at_fault(tmp_path):
    text = mil_text.program("tensor<fp16, [1, 300]> y = topk(x = x)", inputs="tensor<fp16, [1, 20000]> x")
    model = mil_text.compiled(tmp_path / "m", text)
    static = run(model, "--json")
    assert "Its input is fp16[1,20000]" in static.notes("Older chips")[0]


def test_random_numbers_are_not_called_constant(tmp_path):
    (cause,) = refusals(check(tmp_path, f"{TENSOR} x", f"{TENSOR} y = random_normal(shape = tensor<int32, [1]>([4]))"))
    assert "buffer" not in cause["fix"]


def test_a_loops_counters_are_the_loops_fault():
    (cause,) = refusals(run(builders.loop(), "--json"))
    assert cause["origin"] == "while_loop"
    assert "Unroll" in cause["fix"]


def test_slice_indices_refuse_nothing_inside_a_model_but_an_index_used_as_data_does(tmp_path):
    inputs = f"tensor<int32, [3]> pos, {TENSOR} x"
    begin = "tensor<int32, [3]> begin = add(x = pos, y = int32(1))"
    cut = f"{TENSOR} y = slice_by_size(begin = begin, x = x)"
    assert refusals(check(tmp_path, inputs, begin, cut)) == []
    assert refusals(check(tmp_path, inputs, begin, cut, result="y, begin"))[0]["op_count"] == 1
    assert refusals(check(tmp_path, inputs, cut.replace("= begin", "= pos")))[0]["op_count"] == 1
    assert refusals(check(tmp_path, inputs, begin, cut.replace("slice_by_size", "slice_update")))[0]["op_count"] == 2


@pytest.mark.parametrize(("op", "supported"), [("reshape", True), ("expand_dims", True), ("add", True), ("pad", False)])
def test_some_ops_take_any_axis(op, supported, tmp_path):
    tensor = "tensor<fp16, [1, 480000]>"
    (found,) = check(tmp_path, f"{tensor} x", f"{tensor} y = {op}(x = x)").ops
    assert (found["ane_supported"], found["needs_chip"]) == (supported, None)


@pytest.mark.parametrize(
    ("op", "shape", "chip"),
    [
        ("relu", [1, 8, 16384, 16384], None),
        ("relu", [1, 8, 16385, 4], "M4"),
        ("relu", [1, 65536], "M4"),
        ("relu", [1, 65536, 4, 4], None),
        ("conv", [1, 20000, 8], None),
        ("conv", [1, 8, 20000], "M4"),
        ("reshape", [1, 20000], None),
        ("cos", [4], "M3"),
        ("sin", [20000], "M4"),
        ("resample", [4], "M2"),
    ],
)
def test_the_chip_that_an_op_needs(op, shape, chip, tmp_path):
    tensor = f"tensor<fp16, {shape}>"
    assert check(tmp_path, f"{tensor} x", f"{tensor} y = {op}(x = x)").ops[0]["needs_chip"] == chip


@pytest.mark.parametrize(
    ("chip", "refused", "needs", "causes"),
    [
        ("Apple M4", [], "M3", []),
        ("Apple M2 Pro", [], None, []),  # Core ML's word overrules ours.
        ("Apple M2 Pro", ["sin"], "M3", ["needs a newer chip"]),
    ],
)
def test_chips_beside_a_plan(chip, refused, needs, causes, tmp_path):
    model = mil_text.compiled(tmp_path / "m", mil_text.program(f"{TENSOR} a = relu(x = x)", f"{TENSOR} y = sin(x = a)"))
    result = Mac(tmp_path, sysctl={"machdep.cpu.brand_string": chip}, refused=refused).run(model, "--json")
    assert result.ops[1]["needs_chip"] == needs
    assert [cause["name"] for cause in refusals(result)] == causes
    assert bool(result.notes("Older chips")) == bool(needs and not causes)


@pytest.mark.parametrize(
    ("weight", "module"),
    [
        ("net_encoder_3_conv_bias_to_fp16", "net_encoder_3_conv"),
        ("p_m_lm_head_weight_to_fp16", "m_lm_head"),
        ("weight_19_to_fp16", None),
        ("linear_14_bias_0_to_fp16", None),
        ("const_102", None),
        ("var_2_weight_to_fp16", None),
    ],
)
def test_a_module_is_read_from_a_weights_name_through_its_compression(weight, module, tmp_path):
    ops = check(
        tmp_path,
        f"{TENSOR} x",
        f"tensor<int8, [16, 16]> {weight} = const()[val = tensor<int8, [16, 16]>([1])]",
        f"tensor<fp16, [16, 16]> w = constexpr_blockwise_shift_scale(data = {weight}, scale = fp16(1))",
        f"{TENSOR} a = linear(weight = w, x = x)",
        f"{TENSOR} b = relu(x = a)",
        f"{TENSOR} y = acos(x = b)",
    ).ops
    assert [(op["module"], op["in_module"]) for op in ops] == [(None, False), (None, False), (module, False)]


MESSAGES = {
    "Invalid output tensor format: fp32": "fp32 compute",
    "Unsupported tensor data type: int32": "int32 tensors",
    'type int32 for "box_indices" is not supported. only support UInt16.': "int32 tensors",
    "Invalid input tensor format: uint32": "unsupported data type",
    "Output type int8 is not supported.": "unsupported data type",
    "Unsupported gather index type": "gather indices",
    "ANE does not support range shape flexibility": "flexible shape",
    "Found non-constant tensor shape": "flexible shape",
    'Unable to resolve operation input "y".': "unresolved input",
    "Tensor dimensions N1D1C1H1W65537 are not within supported range": "oversized axis",
    "Error: conv with large kernel does not meet decomposition preconditions": "large conv kernel",
    "Palettized weight with large kernel is not supported": "palettised large kernel",
    "Invalid Pool kernel width (15), must be [1-8] or 32.": "wide pool kernel",
    "Constant padding on the channel dimension is not supported": "padded batch or channels",
    "Slice has an invalid negative step": "reversed slice",
    "This platform doesn't support Neuron ZinIrNeuronType::kSin": "needs a newer chip",
    'Unsupported MIL operation "novel".': "novel op",
    "MIL converter not implemented": "novel op",
    "Weight file size 3000000000 exceeds the maximum": "weights too large",
    "The live io tensor memory footprint of 9 GB exceeds the limit": "inputs and outputs too large",
    "ANE only support per-cout/per-tensor quantization": "per-block weights",
    "Cannot support standalone slice_update": "slice_update op",
}


def findings(tmp_path, message, statement=f"{TENSOR} y = novel(x = x)"):
    return run_mil(tmp_path, recording(analysed(statement, "bnns", message, bnns=1))).json["findings"]


@pytest.mark.parametrize("message", MESSAGES)
def test_each_kind_of_message_gets_its_cause_and_fix(message, tmp_path):
    (cause,) = findings(tmp_path, message)["causes"]
    assert (cause["name"], cause["reasons"], cause["source"]) == (MESSAGES[message], [message], "coreml")
    assert cause["fix"]


def test_an_unresolved_input_of_an_int32_op_is_the_int32(tmp_path):
    found = findings(tmp_path, "Unable to resolve operation input", "tensor<int32, [4]> y = less(x = x)")
    assert [cause["name"] for cause in found["causes"]] == ["int32 tensors"]


def test_an_unknown_message_is_never_cut(tmp_path):
    message = "A refusal that nobody has seen before, which goes on for a good deal more than sixty characters."
    assert findings(tmp_path, message)["needs_attention"] == [message.rstrip(".")]


@pytest.mark.parametrize("how", ["noise", "raise"])
@pytest.mark.parametrize(
    "words",
    [
        "MILCompilerForANE error: failed to compile",
        "ANECCompile(/var/mobile/Library/Caches/com.apple.aned/tmp/A/) FAILED: err=(CompilationFailure)",
        "ANE model load has failed for on-device compiled macho",
        "ANEProgramProcessRequestDirect Failed with status=0x1d",
        "Failed to build the model execution plan using a model architecture file with error code: -14.",
    ],
)
def test_each_form_of_an_ane_failure_is_recognised(words, how, tmp_path):
    mac = Mac(tmp_path, faults=[{"do": how, "stage": "plan", "words": words}])
    (graph,) = mac.run(builders.masked(), "--json").json["graphs"]
    assert graph["compile_failure"].startswith(words[:12])


def test_a_pte_is_told_of_the_quantiser_that_it_was_made_with(tmp_path):
    assert "op_linear_quantizer_config" in run(PTE / "llm_int4_cpu_only.pte").out
    data = (PTE / "llm_int4_cpu_only.pte").read_bytes()
    (tmp_path / "m.pte").write_bytes(data.replace(b"op_linear_quantizer_config", b"some_other_compile_setting"))
    assert "PerAxis(0)" in run(tmp_path / "m.pte").out
