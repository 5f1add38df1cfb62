"""A model is a stranger's file: no name leads out of it, and no size runs away. Each test has 512 MB of memory."""

import json
import os
import resource
import shutil
import struct
import sys
import zipfile

import pytest
from coremltools.proto import MIL_pb2, Model_pb2
from google.protobuf.internal.encoder import _VarintBytes

from tests import builders, mil_text
from tests.harness import IS_CI, PTE, run_process


def capped():
    if sys.platform == "linux":  # macOS does not enforce this limit.
        resource.setrlimit(resource.RLIMIT_AS, (512 << 20, 512 << 20))


def refusal(path, tmp_path):
    before = set(tmp_path.rglob("*"))
    result = run_process(path, "--extract", tmp_path / "out", env={"TMPDIR": str(tmp_path)}, preexec_fn=capped)
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert set(tmp_path.rglob("*")) == before
    return result.err


def pte_with(tmp_path, old, new):
    """conv.pte with a piece of its reversed index replaced by one of the same length."""
    data = (PTE / "conv.pte").read_bytes()
    assert len(old) == len(new)
    assert old[::-1] in data
    (tmp_path / "m.pte").write_bytes(data.replace(old[::-1], new[::-1]))
    return tmp_path / "m.pte"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b'"weight.bin":', b'"../../../x":', "path outside"),
        (b'"weight.bin":', b'"/etc/hosts":', "path outside"),
        (b'"weight.bin":2', b'"weight.bin":6', "damaged"),  # A folder inside itself.
        (b'"offset":737,', b'"offset":-99,', "damaged"),
        (b'"size":1792', b'"size":9999', "damaged"),
    ],
)
def test_a_partitions_index(old, new, words, tmp_path):
    assert words in refusal(pte_with(tmp_path, old, new), tmp_path)


def test_an_index_past_the_limit(tmp_path):
    """The partition is the file's last segment, so it grows with the size that the program gives it."""
    data = (PTE / "conv.pte").read_bytes()
    index = json.dumps({"nodes": [{"children": {}, "name": "x" * (4 << 20)}]}).encode()
    (segments_at,) = struct.unpack_from("<Q", data, 24)
    size = len(data) - segments_at
    program = data[40:segments_at].replace(struct.pack("<Q", size), struct.pack("<Q", size + len(index)))
    (tmp_path / "m.pte").write_bytes(data[:40] + program + data[segments_at:] + index[::-1])
    assert "over the limit" in refusal(tmp_path / "m.pte", tmp_path)


def test_a_pte_with_too_many_entries(tmp_path):
    data = bytearray((PTE / "conv.pte").read_bytes())
    (program,) = struct.unpack_from("<I", data)
    layout = program - struct.unpack_from("<i", data, program)[0]
    methods_field = program + struct.unpack_from("<H", data, layout + 6)[0]
    struct.pack_into("<I", data, methods_field + struct.unpack_from("<I", data, methods_field)[0], 200_000)
    (tmp_path / "m.pte").write_bytes(data + bytes(1 << 20))
    assert "limit of 100,000 methods" in refusal(tmp_path / "m.pte", tmp_path)


@pytest.mark.parametrize("item", ["model.mlmodel", "weights"])
@pytest.mark.parametrize("path", ["../../elsewhere.mlmodel", "/etc/hosts"])
def test_a_manifest_that_points_outside(item, path, tmp_path):
    model = shutil.copytree(builders.masked(), tmp_path / "m.mlpackage")
    shutil.copy(builders.network(), tmp_path / "elsewhere.mlmodel")
    manifest = model / "Manifest.json"
    manifest.write_text(manifest.read_text().replace(f"com.apple.CoreML/{item}", path))
    assert "path outside" in refusal(model, tmp_path)


def test_weights_that_lie_outside(tmp_path):
    model = mil_text.compiled(tmp_path / "m", mil_text.long_mil(1).replace("@model_path/", "@model_path/../"))
    assert "path outside" in refusal(model, tmp_path)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("../../x", "path outside"),
        ("/x", "path outside"),
        ("C:x", "path outside"),
        ("a/" * 40 + "x", "levels of nesting"),
    ],
)
def test_names_in_a_zip(name, words, tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), "x")
    assert words in refusal(tmp_path / "m.zip", tmp_path)


def test_a_symlink_in_a_zip_is_not_followed(tmp_path):
    link = zipfile.ZipInfo("m.mlmodel")
    link.external_attr = 0o120777 << 16
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.writestr(link, str(builders.network()))
    assert "holds symlinks" in refusal(tmp_path / "m.zip", tmp_path)


def test_a_zip_that_unpacks_too_far(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.writestr("m.pte", "x")
        archive.filelist[0].file_size = 1 << 40
    assert "bytes unpacked" in refusal(tmp_path / "m.zip", tmp_path)


def test_a_zip_whose_directory_is_too_large(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        for number in range(100):
            archive.writestr(f"{number:060000}", "")
    assert "bytes of index" in refusal(tmp_path / "m.zip", tmp_path)


@pytest.mark.parametrize("start", [b"program(1.3)", b'{"schema": 1'])
def test_text_past_the_limit_is_not_read(start, tmp_path):
    (tmp_path / "big").write_bytes(start + b" " * 5000)
    os.truncate(tmp_path / "big", 1 << 30)
    assert "bytes of text" in refusal(tmp_path / "big", tmp_path)


def test_deep_nesting_in_each_format(tmp_path):
    spec = inner = Model_pb2.Model(specificationVersion=1)
    for _ in range(40):
        inner = inner.pipeline.models.add()
    blocks = "int32 a = cond(pred = x) block() {" * 40 + "} -> (a);" * 40
    (tmp_path / "m.mlmodel").write_bytes(spec.SerializeToString())
    (tmp_path / "m.mil").write_text(mil_text.program(blocks))
    (tmp_path / "m.json").write_text('{"schema": ' + "[" * 100_000)
    (tmp_path / "folder" / ("a/" * 40)).mkdir(parents=True)
    for name in ("m.mlmodel", "m.mil", "folder"):
        assert "limit of 32 levels" in refusal(tmp_path / name, tmp_path)
    assert "damaged" in refusal(tmp_path / "m.json", tmp_path)


def test_inline_weights_are_never_read(tmp_path):
    """The last field of the last layer is a sparse gigabyte."""

    def field(number, body, more=0):
        return _VarintBytes(number << 3 | 2) + _VarintBytes(len(body) + more) + body

    size, body = 1 << 30, b""
    for number in (1, 20, 140, 1, 500):  # floatValue, weights, innerProduct, layers, neuralNetwork
        body = field(number, body, size)
    (tmp_path / "m.mlmodel").write_bytes(b"\x08\x01" + body)
    os.truncate(tmp_path / "m.mlmodel", len(body) + 2 + size)
    assert [op["type"] for op in run_process(tmp_path / "m.mlmodel", "--json", preexec_fn=capped).ops] == [
        "innerProduct"
    ]


def test_fields_on_both_sides_of_inline_weights_are_kept(tmp_path):
    spec = Model_pb2.Model(specificationVersion=4, isUpdatable=True)
    for name, count in (("a", 4), ("b", 50_000), ("c", 4), ("d", 50_000), ("e", 4)):
        product = {"inputChannels": count, "hasBias": True, "weights": {"floatValue": [0.0] * count}}
        spec.neuralNetwork.layers.add(name=name, output=[name], innerProduct=product, isUpdatable=True)
    (tmp_path / "m.mlmodel").write_bytes(spec.SerializeToString())
    ops = run_process(tmp_path / "m.mlmodel", "--json", preexec_fn=capped).ops
    assert [(op["type"], op["output"]) for op in ops] == [("innerProduct", name) for name in "abcde"]


def test_a_model_past_the_op_limit_is_refused_before_it_is_read(tmp_path):
    """Its first op is one that the reader would stop at, with another message."""
    spec = Model_pb2.Model(specificationVersion=9)
    function = spec.mlProgram.functions["main"]
    function.opset = "CoreML8"
    block = function.block_specializations["CoreML8"]
    block.operations.add(type="const")
    relu = MIL_pb2.Block(operations=[{"type": "relu"}]).SerializeToString()
    block.MergeFromString(relu * 1_000_001)
    (tmp_path / "m.mlmodel").write_bytes(spec.SerializeToString())
    (tmp_path / "m.mil").write_text(mil_text.program("= =", *["fp16 y = relu(x = x)"] * 1_000_001))
    for name in ("m.mlmodel", "m.mil"):
        assert "limit of 1,000,000 ops" in refusal(tmp_path / name, tmp_path)


def test_zips_inside_each_other(tmp_path):
    data = b""
    for _ in range(5):
        with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
            archive.writestr("m.zip", data)
        data = (tmp_path / "m.zip").read_bytes()
    assert "limit of 3 zips" in refusal(tmp_path / "m.zip", tmp_path)


@pytest.mark.skipif(not IS_CI, reason="reads 108,000 ops; set CI to run it")
def test_what_the_first_release_read_is_still_read(tmp_path):
    """Version 0.2.0 refused each of these."""
    body = "".join(f"fp16 y{number} = relu(x = x);" for number in range(9_000))
    inputs = ", ".join(f"fp16 x{number}" for number in range(2_001))
    programs = {
        "ops": "".join(f"func f{number}<ios18>(fp16 x) {{ {body} }} -> (y0);" for number in range(12)),
        "functions": "".join(f"func f{number}<ios18>(fp16 x) {{ }} -> (x);" for number in range(10_001)),
        "inputs": f"func main<ios18>({inputs}) {{ }} -> (x0);",
        "text": "func main<ios18>(fp16 x) { } -> (x);" + " " * (41 << 20),
    }
    for name, functions in programs.items():
        (tmp_path / name).write_text(f"program(1.3) {{ {functions} }}")
        result = run_process(tmp_path / name)
        assert (name, result.status, result.err) == (name, 0, "")


def test_a_classifier_may_have_any_number_of_labels(tmp_path):
    spec = Model_pb2.Model(specificationVersion=4)
    spec.neuralNetworkClassifier.stringClassLabels.vector.extend(map(str, range(300_000)))
    (tmp_path / "m.mlmodel").write_bytes(spec.SerializeToString())
    assert run_process(tmp_path / "m.mlmodel").status == 0


def test_thousands_of_backends_are_not_priced(tmp_path):
    times = {f"backend{number}": 1 for number in range(2000)}
    op = mil_text.analysed(f"{mil_text.TENSOR} y = acos(x = x)", "backend0", "No.", **times)
    (tmp_path / "m.mil").write_text(mil_text.recording(op, op))
    assert run_process(tmp_path / "m.mil", preexec_fn=capped).status == 0
