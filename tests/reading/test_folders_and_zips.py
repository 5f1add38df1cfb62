"""Folders and zips are searched as their owner would: each model once, and nothing that isn't one."""

import os
import shutil
import zipfile
from pathlib import Path
from unittest import mock

import pytest

from tests import builders
from tests.harness import CASES, EXAMPLE, PTE, run


def names(path):
    result = run(path, "--json")
    assert (result.status, result.err) == (0, "")
    return [model["name"] for model in result.json["models"]]


def zip_up(model, target):
    return shutil.make_archive(target, "zip", model.parent, model.name)


def test_a_hugging_face_cache_gives_each_model_once_under_its_name(tmp_path):
    first = tmp_path / "snapshots" / "abc"
    shutil.copytree(builders.masked(), first / "m.mlpackage")
    shutil.copy(EXAMPLE, first / "m.pte")
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate([path for path in first.rglob("*") if path.is_file()]):
        path.symlink_to(os.path.relpath(path.rename(tmp_path / "blobs" / f"{number:040x}"), path.parent))
    shutil.copytree(first, first.with_name("def"), symlinks=True)
    assert names(tmp_path) == ["m.mlpackage", "m.pte"]


def test_what_is_no_model_is_passed_over(tmp_path):
    (tmp_path / "models").mkdir()
    shutil.copy(EXAMPLE, tmp_path / "models" / "m.pte")
    (tmp_path / "Manifest.json").write_text('{"name": "an extension"}')
    for name in ("tensor.raw", "constants.ptd"):
        shutil.copy(CASES / "files" / name, tmp_path)
    zip_up(CASES / "files" / "tensor.raw", tmp_path / "data")
    (tmp_path / "broken.zip").write_bytes(b"PK\x03\x04")
    (tmp_path / "env" / "lib").mkdir(parents=True)
    (tmp_path / "env" / "pyvenv.cfg").touch()
    shutil.copy(builders.network(), tmp_path / "env" / "lib")
    assert names(tmp_path) == ["m.pte"]


def test_an_unreadable_subfolder_is_passed_over(tmp_path):
    """Permissions don't bind root, so the refusal is acted out."""
    shutil.copy(EXAMPLE, tmp_path / "m.pte")
    (tmp_path / "locked").mkdir()
    listdir = os.listdir

    def refuse(path):
        if os.path.basename(path) == "locked":
            raise PermissionError(13, "Permission denied")
        return listdir(path)

    with mock.patch("os.listdir", refuse):
        assert names(tmp_path) == ["m.pte"]


def test_an_error_about_a_file_in_a_folder_says_which(tmp_path):
    (tmp_path / "in" / "old").mkdir(parents=True)
    shutil.copy(EXAMPLE, tmp_path / "in" / "m.pte")
    (tmp_path / "in" / "old" / "m.pte").touch()
    assert run(tmp_path / "in", "--json").json["errors"] == ["in/old/m.pte is empty. Download or export it again."]


def test_a_zip_is_judged_by_its_models(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.write(EXAMPLE, "m.pte")
        archive.writestr("calibration_data.pkl", b"\x80\x02}")
        archive.writestr("checkpoint/data.pkl", b"\x80\x02}")
    assert names(tmp_path / "m.zip") == ["m.pte"]


def test_a_zipped_model_is_read_inside_a_folder_or_a_zip_but_not_beside_itself(tmp_path):
    folder = tmp_path / "in"
    zip_up(builders.masked(), folder / "masked.mlpackage")
    assert names(folder) == ["masked.mlpackage"]
    assert names(zip_up(folder, tmp_path / "outer")) == ["masked.mlpackage"]
    shutil.copytree(builders.masked(), folder / "masked.mlpackage")
    assert names(folder) == ["masked.mlpackage"]


def test_a_zip_of_a_package_with_a_linked_file_says_so(tmp_path):
    link = zipfile.ZipInfo("m.mlpackage/Data/com.apple.CoreML/weights/weight.bin")
    link.external_attr = 0o120777 << 16
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.writestr("m.mlpackage/Manifest.json", "{}")
        archive.writestr(link, "../../blobs/abc")
    assert "holds symlinks" in run(tmp_path / "m.zip").err


def test_a_model_and_its_zip_are_one_model_but_a_zip_of_another_is_not_skipped(tmp_path):
    shutil.copytree(builders.masked(), tmp_path / "models" / "w.mlpackage")
    zip_up(tmp_path / "models", tmp_path / "models")
    zip_up(tmp_path / "models" / "w.mlpackage", tmp_path / "w")
    assert names(tmp_path) == ["w.mlpackage"]
    shutil.copy(EXAMPLE, tmp_path / "m.pte")
    with zipfile.ZipFile(tmp_path / "m.pte.zip", "w") as archive:
        archive.write(PTE / "conv.pte", "m.pte")
    assert names(tmp_path) == ["m.pte", "m.pte (m.pte)", "w.mlpackage"]


def test_a_zip_whose_weights_are_a_symlink_is_still_checked(tmp_path):
    model = shutil.copytree(builders.masked(), tmp_path / "m.mlpackage")
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        for path in filter(os.path.isfile, model.rglob("*")):
            member = zipfile.ZipInfo(str(path.relative_to(tmp_path)))
            member.external_attr = (0o120777 if path.name == "weight.bin" else 0o100644) << 16
            archive.writestr(member, path.read_bytes())
    assert names(tmp_path / "m.zip") == ["m.mlpackage"]


@pytest.mark.parametrize(
    ("name", "make"),
    [("empty.mlpackage", os.mkdir), ("gone.pte", lambda path: path.symlink_to("nowhere")), ("cut.pte", Path.touch)],
)
def test_a_model_that_cannot_be_read_is_an_error_and_unchecked(name, make, tmp_path):
    (tmp_path / "in").mkdir()
    shutil.copy(PTE / "conv.pte", tmp_path / "in")
    make(tmp_path / "in" / name)
    result = run(tmp_path / "in", "--static", "--min_ane", 1, "--json")
    assert (result.status, [gap["graph"] for gap in result.findings["unchecked"]]) == (1, [f"in/{name}"])
    assert name in result.findings["gates"][0]["detail"]
    for flags in ([], ["--markdown"]):
        assert f"Not checked: in/{name}" in run(tmp_path / "in", *flags).out
