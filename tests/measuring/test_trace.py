"""--trace, through the double's xctrace."""

import plistlib
import signal
import sys

import pytest

from tests import builders
from tests.harness import Mac


def recorded(mac):
    return next(call["arguments"] for call in mac.calls("xcrun") if "record" in call["arguments"])


def test_a_trace_of_the_predictions(tmp_path):
    mac = Mac(tmp_path, xctrace_status=54)
    result = mac.run(builders.masked(), "--trace", "out.trace", cwd=tmp_path)
    assert result.status == 0
    assert (tmp_path / "out.trace").is_dir()
    assert len(mac.calls("predict")) == 2
    assert len({call["home"] for call in mac.calls("load")}) == 1  # The untraced load warms the traced one's cache.
    assert recorded(mac)[2:4] == ["--template", "Core ML"]
    for words in ("open out.trace", "Neural Engine track", "BnnsCpuInferenceOperation", "MPSEngine"):
        assert words in result.out
    again = mac.run(builders.masked(), "--trace", "out.trace", cwd=tmp_path)
    assert again.status == 1
    assert "already exists" in again.err


def test_a_trace_of_any_command_on_an_xcode_without_the_template(tmp_path):
    mac = Mac(tmp_path, templates=["Time Profiler"])
    program = (sys.executable, "-c", "import sys; open(sys.argv[1], 'w')", tmp_path / "ran", "--keep-dashes")
    result = mac.run("--trace", tmp_path / "out.trace", "--", *program)
    assert result.status == 0
    assert (tmp_path / "ran").exists()
    assert recorded(mac)[3:8] == ["Time Profiler", "--instrument", "Core ML", "--instrument", "Neural Engine"]
    assert recorded(mac)[-1] == "--keep-dashes"
    assert str(tmp_path) not in result.out
    assert f"open {tmp_path}/out.trace" in result.err


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"xcode": "/Library/Developer/CommandLineTools"}, "xcode-select -s"),
        ({"templates": ["Time Profiler"], "instruments": []}, "no Core ML template or instrument"),
        ({"xctrace_status": 2, "xctrace_words": "Run issues were detected"}, "Run issues were detected"),
        ({"faults": [{"do": "raise", "stage": "load", "words": "No load."}]}, "the predictions failed: No load."),
        ({"faults": [{"do": "abort", "stage": "load"}]}, "crashed (SIGABRT)"),
    ],
)
def test_a_failed_trace_does_not_cost_the_plan(settings, words, tmp_path):
    mac = Mac(tmp_path, **settings)
    result = mac.run(builders.masked(), "--trace", tmp_path / "out.trace")
    assert result.status == 1
    assert words in result.err
    assert "ANE:     5 / 5" in result.out
    assert bool(mac.calls("xcrun")) == ("xcode" not in settings)


def test_ctrl_c_lets_xctrace_save_and_reports_the_trace(tmp_path):
    mac = Mac(tmp_path, xctrace_saves_in=3)
    process = mac.start("--trace", "out.trace", "--", "sleep", "100", cwd=tmp_path)
    mac.wait_for("recording")
    process.send_signal(signal.SIGINT)
    out, _ = process.communicate(timeout=100)
    assert process.returncode == 130
    assert "open out.trace" in out
    assert (tmp_path / "out.trace/saved").exists()
    mac.assert_clean()


def test_an_app_bundle_is_traced_through_its_executable(tmp_path):
    contents = tmp_path / "My.app" / "Contents"
    (contents / "MacOS").mkdir(parents=True)
    (contents / "Info.plist").write_bytes(plistlib.dumps({"CFBundleExecutable": "Main"}))
    (contents / "MacOS" / "Main").write_text("#!/bin/sh\ntouch ran\n")
    (contents / "MacOS" / "Main").chmod(0o755)
    assert Mac(tmp_path).run("--trace", "out.trace", "--", "My.app", cwd=tmp_path).status == 0
    assert (tmp_path / "ran").exists()
