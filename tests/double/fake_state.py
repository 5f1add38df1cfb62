"""What the doubles share: the fake Mac's settings, and its log of calls. tests/harness.py describes both."""

import json
import os

FOLDER = os.environ["FAKE_MAC"]
with open(os.path.join(FOLDER, "config.json")) as file:
    CONFIG = json.load(file)


def log(call, **details):
    with open(os.path.join(FOLDER, "calls.jsonl"), "a") as file:
        file.write(json.dumps({"call": call, "pid": os.getpid(), **details}) + "\n")
