"""Each message of Core ML's about an op or a failed compile is recognised, and an unknown one is kept whole."""

import pytest

from tests import builders
from tests.harness import Mac, run_mil
from tests.mil_text import TENSOR, analysed, recording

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
