"""Files as people really have them: an untidy one reads as the clean one."""

import json
import os
import shutil
import subprocess
import zipfile

import pytest

from tests import builders, mil_text
from tests.harness import CASES, EXAMPLE, case, run, snapshot

APPLE_DOUBLE = b"\0\5\26\7\0\2\0\0Mac OS X"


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


def test_a_bundled_program_gives_the_report_of_its_pte(tmp_path):
    data = (CASES / "files/bundled.bpte").read_bytes()
    (tmp_path / "inner.pte").write_bytes(data[data.index(b"ET12") - 4 :])
    assert run(CASES / "files/bundled.bpte", "--json").ops == run(tmp_path / "inner.pte", "--json").ops != []


def test_a_compiled_model_with_a_stray_manifest_is_read():
    result = run(case("stray_manifest"), "--json")
    assert (result.status, result.json["models"][0]["format"], bool(result.ops)) == (0, "mlmodelc", True)
