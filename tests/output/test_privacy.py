"""A report is posted in public: it shows no folder or user, and hiding them alters no name and no word."""

import json
import shutil
import zipfile

import pytest

from tests import builders, mil_text
from tests.harness import EXAMPLE, Mac, run
from tests.mil_text import TENSOR, analysed, recording


@pytest.mark.parametrize("home", ["jo99", "Jo van der Berg, Jr."])
def test_core_mls_errors_lose_their_folders(home, tmp_path):
    words = (
        "Can't open {path}, {home}/Library, /Users/Zed Smith/a, /Volumes/My Disk/b or /private/var/folders/ab/T/x.bin"
    )
    mac = Mac(tmp_path, faults=[{"do": "raise", "stage": "plan", "words": words}])
    graph = mac.run(builders.masked(), "--json", env={"HOME": str(tmp_path / home)}).json["graphs"][0]
    assert graph["no_plan"] == "Can't open .../masked.mlmodelc, ~/Library, ~/a, .../b or .../x.bin"


@pytest.mark.parametrize("user", ["data", "index", "gone"])
def test_a_user_name_that_is_a_word_changes_no_word(user, tmp_path):
    messages = ["Unsupported tensor data type: int32", "Unsupported gather index type"]
    ops = (analysed(f"{TENSOR} y = op(x = x)", "bnns", message, bnns=1) for message in messages)
    (tmp_path / "m.mil").write_text(recording(*ops))
    result = run("m.mil", "gone.pte", "--json", cwd=tmp_path, env={"USER": user, "HOME": f"/Users/{user}"})
    assert [op["reason"] for op in result.ops] == messages
    assert [op["rule"] for op in result.ops] == ["int32 tensors", "gather indices"]
    assert result.json["errors"] == ["gone.pte does not exist. Check the path."]


def test_a_name_that_looks_like_a_path_stays_whole(tmp_path):
    names = ["head/home/conv1", "/home/conv2", "/tmp/a/b"]
    ops = [{"type": "conv", "output": name} for name in names]
    graph = {"model": "m", "label": "m", "function": "main", "source": "static", "ops": ops}
    (tmp_path / "r.json").write_text(json.dumps({"schema": 1, "graphs": [graph]}))
    assert [op["output"] for op in run(tmp_path / "r.json", "--json").ops] == names
    for name in names:
        assert name in run(tmp_path / "r.json", "--show_ops").out


@pytest.mark.parametrize("flag", ["--model_path", "--extract"])
@pytest.mark.parametrize("form", ["--json", "--markdown"])
def test_a_mistyped_path_is_quoted_as_typed_but_not_in_the_report(flag, form):
    path = "/dev/null/Secret Client/m.pte"
    result = run(EXAMPLE, flag, path, form)
    assert path in result.err
    assert "m.pte" in result.out
    assert "Secret" not in result.out


def test_the_home_folder_does_not_name_the_user(tmp_path):
    home = tmp_path / "jo99"
    home.mkdir()
    mil_text.compiled(tmp_path / "m", mil_text.long_mil(1))
    shutil.copytree(tmp_path / "m", home / "m")
    assert "jo99" not in run(home, home / "m", tmp_path / "m", "--json", env={"HOME": str(home)}).out


def test_sudos_refusal_does_not_name_the_user(tmp_path):
    result = Mac(tmp_path, sudo_refusal="Sorry, user jo99 may not run sudo on jos-mac.").run(EXAMPLE, "--power")
    assert "sudo did not let powermetrics run" in result.out
    assert "jo99" not in result.out


def test_xctrace_does_not_give_away_the_traces_folder(tmp_path):
    trace = tmp_path / "Acme Corp, Inc." / "out.trace"
    trace.parent.mkdir()
    mac = Mac(tmp_path, xctrace_status=2, xctrace_words=f"Could not save {trace}")
    assert "Could not save out.trace" in mac.run(builders.masked(), "--trace", trace).out


def test_searching_above_the_home_folder_does_not_name_the_user(tmp_path):
    home = tmp_path / "users" / "jo99"
    for folder in (home, home.with_name("shared")):
        folder.mkdir(parents=True)
        shutil.copy(EXAMPLE, folder / "m.pte")
    (home / "cut.pte").touch()
    result = run(home.parent, "--json", env={"HOME": str(home)})
    assert len(result.json["models"]) == 2
    assert "jo99" not in result.out


def test_every_trace_comes_with_a_warning(tmp_path):
    result = Mac(tmp_path).run("--trace", "out.trace", "--", "true", cwd=tmp_path)
    assert "Take care before you share" in result.prose
    assert "Take care before you share" in result.err


def test_a_failed_trace_that_leaves_a_file_warns_too(tmp_path):
    assert "Take care" in Mac(tmp_path, xctrace_status=2).run("--trace", "o.trace", "--", "true", cwd=tmp_path).err


def test_an_unreadable_model_in_a_zip_of_absolute_paths_does_not_name_the_user(tmp_path):
    with zipfile.ZipFile(tmp_path / "models.zip", "w") as archive:
        archive.writestr("Users/jo99/work/broken.pte", "not a model")
        archive.write(EXAMPLE, "Users/jo99/work/good.pte")
    result = run(tmp_path / "models.zip", "--json")
    assert result.json["skipped"] == ["models.zip/~/work/broken.pte"]
    assert "jo99" not in result.out + result.err
