"""Stand-ins for the macOS commands that do more than print. The first argument names the one to be."""

import os
import sys
import time

from fake_state import CONFIG, log, path

SAMPLE = """
*** Sampled system activity (Mon Jan  5 10:00:00 2026 +0000) (501.20ms elapsed) ***

CPU Power: {CPU} mW
GPU Power: {GPU} mW
ANE Power: {ANE} mW

GPU Power: {GPU} mW
"""


def fail(status, message):
    print(message, file=sys.stderr)
    sys.exit(status)


def after(arguments, flag):
    return arguments[arguments.index(flag) + 1]


def sudo(arguments):
    ticket = path("ticket")
    if "sudo_refusal" in CONFIG:
        fail(1, CONFIG["sudo_refusal"])
    if CONFIG.get("password") and not os.path.exists(ticket):
        if "-n" in arguments:
            fail(1, "sudo: a password is required")
        with open(ticket, "w") as file:
            file.write(str(os.getsid(0)))
    if CONFIG.get("password"):  # A password counts only in the session where it was typed.
        with open(ticket) as file:
            if file.read() != str(os.getsid(0)):
                fail(1, "sudo: a password is required")
    command = [word for place, word in enumerate(arguments) if place > 1 or word not in ("-n", "-v")]
    if command:
        os.environ["FAKE_ROOT"] = "1"
        main(*command)


def predicting():
    try:
        with open(path("busy")) as file:
            os.kill(int(file.read()), 0)
    except OSError:
        return False
    return True


def powermetrics(arguments):
    if "FAKE_ROOT" not in os.environ:
        fail(1, "powermetrics must be invoked as the superuser")
    for sampler in after(arguments, "--samplers").split(","):
        if sampler not in CONFIG.get("samplers", ["cpu_power", "gpu_power", "ane_power"]):
            fail(64, f"powermetrics: unrecognized sampler: {sampler}")
    if "power_text" in CONFIG:
        print(CONFIG["power_text"], end="")
        return
    idle, busy = {"ANE": 0, "GPU": 5, "CPU": 90}, {"ANE": 1500, "GPU": 8, "CPU": 700}
    readings = CONFIG.get("busy_mw", busy) if predicting() else CONFIG.get("idle_mw", idle)
    sample = "\n".join(line for line in SAMPLE.split("\n") if "ANE" in readings or "ANE" not in line)
    print(sample.format(**readings) * int(after(arguments, "-n")))


def xcode_select(arguments):
    print(CONFIG.get("xcode", "/Applications/Xcode.app/Contents/Developer"))


def xcrun(arguments):
    import subprocess  # The other commands start faster without it.

    if "CommandLineTools" in CONFIG.get("xcode", ""):
        fail(72, f'xcrun: error: unable to find utility "{arguments[0]}"')
    templates = CONFIG.get("templates", ["Core ML", "Time Profiler"])
    if arguments[:2] == ["coremlcompiler", "generate"]:
        stem = os.path.splitext(os.path.basename(arguments[2]))[0]
        with open(os.path.join(arguments[3], stem + ".swift"), "w") as file:
            file.write(f"class {stem} {{}}\n")
    elif arguments[:2] == ["xctrace", "list"]:
        names = templates if arguments[2] == "templates" else CONFIG.get("instruments", ["Core ML", "Neural Engine"])
        print("== Standard ==", *names, sep="\n")
    elif after(arguments, "--template") not in templates:
        fail(33, "Cannot find template matching name")
    else:
        os.mkdir(after(arguments, "--output"))
        settings = [arguments[place + 1].split("=", 1) for place, word in enumerate(arguments) if word == "--env"]
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | dict(settings)
        command = arguments[arguments.index("--launch") + 2 :]
        scratch = path("user_temp") if CONFIG.get("xctrace_ignores_tmpdir") else os.environ["TMPDIR"]
        with open(os.path.join(scratch, "instrumentsXYZ.ktrace"), "wb") as file:
            file.write(bytes(2000))
        try:
            log("recording", variables=variables, command=command)
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}  # xctrace keeps its target's output.
            subprocess.run(command, env=variables | {"FAKE_TRACED": "1"}, check=False, **quiet)
        except KeyboardInterrupt:
            time.sleep(CONFIG.get("xctrace_saves_in", 0))
        open(os.path.join(after(arguments, "--output"), "saved"), "w").close()
        fail(CONFIG.get("xctrace_status", 0), CONFIG.get("xctrace_words", "Output file saved"))


def main(name, *arguments):
    log(name, arguments=arguments)
    globals()[name.replace("-", "_")](list(arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
