"""Files as people really have them: untidy ones read as the clean one, and wrong ones get a sentence."""

import json
import os
import shutil
import signal
import subprocess
import tarfile
import zipfile

import pytest

from tests import builders, mil_text
from tests.harness import CASES, EXAMPLE, PTE, Mac, command, run, run_process, snapshot

APPLE_DOUBLE = b"\0\5\26\7\0\2\0\0Mac OS X"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, target)
    return target


@pytest.fixture(params=["pte", "mlpackage", "mlmodelc", "mlmodel"])
def clean(request, tmp_path):
    if request.param == "mlmodelc":
        return mil_text.compiled(tmp_path / "clean.mlmodelc", mil_text.long_mil(10))
    return {"pte": EXAMPLE, "mlpackage": builders.masked(), "mlmodel": builders.network()}[request.param]


def assert_same(clean, given, name, **extra):
    """Compare the JSON, in which a longer name moves no column."""
    result = run(given, "--json", **extra)
    expected = run(clean, "--json").out.replace(clean.name, json.dumps(name)[1:-1])
    assert (result.status, result.err) == (0, "")
    assert result.json | {"command": ""} == json.loads(expected) | {"command": ""}


@pytest.mark.parametrize("name", ["M.MLPACKAGE", "m.pte", "m.mlmodelc", "m.zip", "m", "mödel 模型 (1).bin"])
def test_content_decides_not_the_name(clean, name, tmp_path):
    assert_same(clean, copy(clean, tmp_path / "a folder ü" / name), name)


def test_a_trailing_slash_or_a_dot(clean):
    assert_same(clean, f"{clean}/", clean.name)
    if clean.is_dir():
        assert_same(clean, ".", clean.name, cwd=clean)


def test_a_read_only_folder_with_finders_litter_is_left_alone(clean, tmp_path):
    folder = copy(clean, tmp_path / "in" / clean.name).parent
    for path in [folder, *folder.rglob("*")]:
        if path != folder:
            path.with_name("._" + path.name).write_bytes(APPLE_DOUBLE)
        if path.is_dir():
            (path / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    subprocess.run(["chmod", "-R", "a-w", folder], check=True)
    before = snapshot(folder)
    assert_same(clean, folder, clean.name)
    assert snapshot(folder) == before
    subprocess.run(["chmod", "-R", "u+w", folder], check=True)


def test_symlinks_as_in_a_hugging_face_cache(clean, tmp_path):
    model = copy(clean, tmp_path / "snapshots" / "abc" / clean.name)
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate([p for p in model.parent.rglob("*") if p.is_file()]):
        blob = path.rename(tmp_path / "blobs" / str(number))
        path.symlink_to(os.path.relpath(blob, path.parent))
    (model.parent / "loop").symlink_to(".")
    assert_same(clean, model, clean.name)
    assert_same(clean, model.parent, clean.name)


def test_a_zip_as_finder_makes_it(clean, tmp_path):
    model = copy(clean, tmp_path / "in" / f"é{clean.suffix}")
    with zipfile.ZipFile(tmp_path / "Archive.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(model.parent.rglob("*")):
            name = path.relative_to(model.parent)
            archive.write(path, str(name).replace("é", "??"))
            archive.writestr(f"__MACOSX/{name.with_name('._' + name.name)}".replace("é", "??"), APPLE_DOUBLE)
    data = (tmp_path / "Archive.zip").read_bytes()
    (tmp_path / "Archive.zip").write_bytes(data.replace(b"??." + clean.suffix[1:].encode(), model.name.encode()))
    (tmp_path / "temp").mkdir()
    assert_same(clean, tmp_path / "Archive.zip", model.name, env={"TMPDIR": str(tmp_path / "temp")})
    assert os.listdir(tmp_path / "temp") == []


def test_a_folder_of_chunks_is_read_in_natural_order(tmp_path):
    for name in ("chunk10.mlpackage", "chunk2.mlpackage", "old/chunk2.mlpackage"):
        copy(builders.masked(), tmp_path / name)
    (tmp_path / "config.json").write_text("{}")
    models = [model["name"] for model in run(tmp_path, "--json").json["models"]]
    assert models == ["chunk2.mlpackage", "chunk10.mlpackage", "chunk2.mlpackage (old)"]


RESAVES = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "one line": lambda text: text.replace("\n", " ").encode(),
    "spread out": lambda text: ("\n" + text.replace(", ", " ,\n\t").replace("[", " [ ").replace(")[", ") [")).encode(),
}


@pytest.mark.parametrize("resave", RESAVES)
def test_text_as_an_editor_saves_it(resave, tmp_path):
    saved = run(builders.small_matmul(), "--json").json | {"findings": None}
    del saved["graphs"][0]["outputs"]  # An editor would leave the brackets inside these strings alone.
    report = json.dumps(saved, indent=1)
    for text in (mil_text.long_mil(10), mil_text.analytics(), report.replace(", not", " not")):
        (tmp_path / "file").write_text(text)
        expected = run(tmp_path / "file", "--show_ops")
        (tmp_path / "file").write_bytes(RESAVES[resave](text))
        assert (expected.status, run(tmp_path / "file", "--show_ops").out) == (0, expected.out)


def test_a_locale_without_utf_8(tmp_path):
    model = copy(builders.masked(), tmp_path / "modèle 模型.mlpackage")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert run_process(model, env=ascii_only).out == run(model).out
    assert "=== modèle 模型.mlpackage ===\n  ANE:" in Mac(tmp_path).run(model, env=ascii_only, runner=run_process).out


def test_a_reader_that_leaves_early(tmp_path):
    (tmp_path / "m.mil").write_text(mil_text.long_mil(3000))
    process = subprocess.Popen(
        command(tmp_path / "m.mil", "--show_ops"), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    process.stdout.readline()
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 0)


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
    model = copy(builders.masked(), tmp_path / "m.mlpackage")
    part = next(model.rglob(name))
    for spoil, words in ((lambda: part.write_bytes(LFS), "is a Git LFS pointer"), (part.unlink, "is missing")):
        spoil()
        result = run(model)
        assert result.status == status
        assert f"{name} {words}" in result.out + result.err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_under_stdout():
    with open("/dev/full", "w") as full:
        done = subprocess.run(command(EXAMPLE, "--static"), stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1
    assert "the disk is full" in done.stderr


def test_a_write_that_fails_midway_leaves_no_part_and_keeps_the_report(tmp_path):
    import resource

    def small_files_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    result = run_process(EXAMPLE, "--extract", tmp_path, "--save", tmp_path / "r.json", preexec_fn=small_files_only)
    assert result.status == 1
    assert os.listdir(tmp_path) == []
    assert "cumsum" in result.out
    assert "Could not write mixer_forward_partition_1.mlpackage" in result.err


def test_a_spec_taken_out_of_its_package_points_to_the_package():
    assert "Give the .mlpackage that holds this spec" in run(next(builders.masked().rglob("*.mlmodel"))).out


def test_a_bundled_program_gives_the_report_of_its_pte(tmp_path):
    data = (CASES / "files/bundled.bpte").read_bytes()
    (tmp_path / "inner.pte").write_bytes(data[data.index(b"ET12") - 4 :])
    assert run(CASES / "files/bundled.bpte", "--json").ops == run(tmp_path / "inner.pte", "--json").ops != []


def test_core_ai_is_named_for_what_it_is(tmp_path):
    (tmp_path / "in" / "m.aimodel").mkdir(parents=True)
    data = (PTE / "xnnpack_only.pte").read_bytes()
    (tmp_path / "m.pte").write_bytes(data.replace(b"\x0e\0\0\0XnnpackBackend", b"\x0d\0\0\0CoreAIBackend\0"))
    for name in ("in/m.aimodel", "in", "m.pte"):
        result = run(tmp_path / name)
        assert result.status == 1
        assert "Xcode's Core AI instrument" in result.err


def test_without_what_windows_lacks(monkeypatch, tmp_path):
    for module, name in ((signal, "SIGHUP"), (signal, "SIGKILL"), (os, "killpg"), (os, "setsid"), (os, "fork")):
        monkeypatch.delattr(module, name)
    result = run(EXAMPLE, builders.masked(), "--extract", tmp_path, "--save", tmp_path / "r.json", "--markdown")
    assert (result.status, result.err) == (0, "")
    assert "cumsum" in result.out


@pytest.mark.parametrize("redirection", ["2>&-", "2</dev/null"])
def test_a_closed_stderr_does_not_cost_the_report(redirection):
    arguments = command(EXAMPLE, "--static", "--min_ane", "100", "--json")
    done = subprocess.run(["/bin/sh", "-c", f'"$@" {redirection}', "sh", *arguments], stdout=subprocess.PIPE)
    assert done.returncode == 3
    assert json.loads(done.stdout)["graphs"]
