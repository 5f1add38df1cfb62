"""A file that is no model, or only part of one, gets a sentence that says what it is."""

import os
import shutil
import tarfile
import zipfile

import pytest

from tests import builders, mil_text
from tests.harness import CASES, EXAMPLE, PTE, run

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def tar(path, mode):
    with tarfile.open(path, mode) as archive:
        archive.add(EXAMPLE, "m.pte")


def damaged_lzma_zip(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:
        archive.write(EXAMPLE, "m.pte")
    data = path.read_bytes()
    path.write_bytes(data[:60] + bytes(40) + data[100:])


def pytorch_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02}")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (LFS, "git lfs pull"),
        (b"", "is empty"),
        (b"\x08\x08\x12\x07pytorch\x1a\x052.1.0\x3a\x00", "ONNX"),
        (b"\x08\x0a\x3a\x02\x12\x00", "ONNX"),
        (b"GGUF\3\0\0\0", "GGUF"),
        (b"\x80\x02\x8a\x0al\xfc", "PyTorch"),
        (pytorch_zip, "PyTorch"),
        (b"<!DOCTYPE html><html>", "web page"),
        ((CASES / "files/constants.ptd").read_bytes(), "only tensors. Give the .pte beside it"),
        (lambda path: tar(path, "w"), "tar archive"),
        (lambda path: tar(path, "w:gz"), "tar archive"),
        (lambda path: path.write_text(run(EXAMPLE, "--markdown").out), "this tool's Markdown"),
        (lambda path: path.write_text(run(EXAMPLE).out), "this tool's Markdown or text"),
        (b'```json\n{"schema": 1}\n```', "Markdown fence"),
        (damaged_lzma_zip, "cut off"),
        (b"hello", "is not a Core ML model"),
        (b'{"a": 1}', "not a report"),
        (b'{"schema": 2, "graphs": 5}', "newer schema"),
        (b'{"schema": 1, "graphs": [{"model": 5}]}', "damaged"),
        (EXAMPLE.read_bytes()[:-100], "cut off"),
        ((PTE / "conv_inline.pte").read_bytes()[:-100], "cut off"),
        (b"PK\x03\x04" + bytes(40), "cut off"),
        (mil_text.long_mil(5).encode()[:-9], "cut off"),
        (lambda path: path.write_bytes(builders.network().read_bytes()[:-9]), "cut off"),
        (os.mkdir, "holds no model"),
        (os.mkfifo, "not a regular file"),
        (lambda path: None, "does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_gets_one_sentence(content, words, tmp_path):
    path = tmp_path / "model.bin"
    content(path) if callable(content) else path.write_bytes(content)
    result = run(path.name, cwd=tmp_path)
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert result.err.startswith("coreml-compute-plan: model.bin ")
    assert words in result.err
    assert ("damaged" in result.err) == (words in ("damaged", "cut off", "is not a Core ML model"))


@pytest.mark.parametrize(("name", "status"), [("model.mlmodel", 1), ("Manifest.json", 1), ("weight.bin", 0)])
def test_a_package_with_a_file_missing_or_left_in_lfs(name, status, tmp_path):
    model = shutil.copytree(builders.masked(), tmp_path / "m.mlpackage")
    part = next(model.rglob(name))
    for spoil, words in ((lambda: part.write_bytes(LFS), "is a Git LFS pointer"), (part.unlink, "is missing")):
        spoil()
        result = run(model)
        assert result.status == status
        assert f"{name} {words}" in result.out + result.err


def test_a_spec_taken_out_of_its_package_points_to_the_package():
    assert "Give the .mlpackage that holds this spec" in run(next(builders.masked().rglob("*.mlmodel"))).out


def test_core_ai_is_named_for_what_it_is(tmp_path):
    (tmp_path / "in" / "m.aimodel").mkdir(parents=True)
    data = (PTE / "xnnpack_only.pte").read_bytes()
    (tmp_path / "m.pte").write_bytes(data.replace(b"\x0e\0\0\0XnnpackBackend", b"\x0d\0\0\0CoreAIBackend\0"))
    for name in ("in/m.aimodel", "in", "m.pte"):
        result = run(tmp_path / name)
        assert result.status == 1
        assert "Xcode's Core AI instrument" in result.err
