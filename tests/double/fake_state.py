"""What the doubles share: the fake Mac's settings, and its log of calls. tests/harness.py describes both."""

import json
import os

CONFIG = {}


def path(name):
    return os.path.join(os.environ["FAKE_MAC"], name)


def load():
    """Read the settings. A forked worker does so again, since it belongs to another test's Mac."""
    with open(path("config.json")) as file:
        CONFIG.clear()
        CONFIG.update(json.load(file))


def log(call, **details):
    with open(path("calls.jsonl"), "a") as file:
        file.write(json.dumps({"call": call, "pid": os.getpid(), **details}) + "\n")


load()
