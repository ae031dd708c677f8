"""Checks a GPU machine under one deadline: its tests, `doctor`, bf16 gradients, our time against TRL, and a 7B shape.

It downloads nothing. This process imports no library, since the wheels are not installed yet and imports take time.
"""

import argparse
import json
import os
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.stages import Outcome, Stage, run_stages
from benchmarks.wheels import ROOT, WHEELS

TARGET_SPEED_UP = 4
TARGET_EPOCHS = 3
# The seconds of each stage under the default deadline of fifteen minutes. They include the time to import the
# libraries, which each stage but the first does once, and the benchmark three times.
SHARES = {"wheels": 20, "tests": 100, "doctor": 70, "gradients": 90, "benchmark": 200, "large": 110, "ordinary": 300}
_CLOSING_SECONDS = 5  # to delete the model and the wheels' folder


def plan(arguments: argparse.Namespace, others: list[str], output: Path, scratch: Path) -> list[Stage]:
    """Return the stages to run, in order. `others` are the flags that go to `benchmarks.versus_trl`."""
    job = [f"--folder={scratch}", f"--images={arguments.images}", f"--gbs={arguments.gbs}"]
    if arguments.small:
        job.append("--small")
    install = ["--no-index", "--no-deps", "--no-cache-dir", "--no-compile", "--disable-pip-version-check"]
    wheels = sorted(map(str, WHEELS.glob("*.whl")))
    modules = {
        "wheels": ["pip", "install", *install, "--root-user-action=ignore", f"--target={scratch / 'site'}", *wheels],
        "tests": ["pytest", str(ROOT / "tests" / "gpu"), "--verbose", "--durations=5", "-p", "no:cacheprovider"],
        "doctor": ["vlm_finetune", "doctor", "--output", str(output / "doctor.json")],
        "gradients": ["benchmarks.gpu_job", "gradients", *job],
        "benchmark": ["benchmarks.gpu_job", "benchmark", *job, f"--json={output / 'benchmark.json'}", *others],
        "large": ["benchmarks.gpu_job", "large", *job],
        "ordinary": ["benchmarks.gpu_job", "ordinary", *job],
    }
    left_out = {"wheels": not wheels, **dict.fromkeys(("benchmark", "large", "ordinary"), arguments.check_only)}
    return [
        Stage(name, [sys.executable, "-m", *words], SHARES[name])
        for name, words in modules.items()
        if not left_out.get(name) and name in ("wheels", *arguments.stages)
    ]


def against_target(path: Path, small: bool) -> str:
    """Return a text that compares the results of `benchmarks.versus_trl --json` with the speed target.

    The file may be missing or incomplete, if the benchmark ran out of time.
    """
    target = f"The target on an H100 is {TARGET_SPEED_UP}x TRL with Liger, at no more peak memory"
    found = json.loads(path.read_text()) if path.exists() else {"runs": []}
    ours = sorted((run for run in found["runs"] if run["name"] == "Ours, cold"), key=lambda run: run["train_seconds"])
    theirs = [run for run in found["runs"] if run["name"].startswith("TRL") and run["is_main_job"]]
    if not (ours and theirs):
        return f"{target}: not measured."
    cold = ours[len(ours) // 2]
    trl = min(theirs, key=lambda run: ("Liger" not in run["name"], run["train_seconds"]))
    speed_up = trl["train_seconds"] / cold["train_seconds"]
    result = "met" if speed_up >= TARGET_SPEED_UP and cold["memory_gb"] <= trl["memory_gb"] else "MISSED"
    if small or "Liger" not in trl["name"] or found["epochs"] != TARGET_EPOCHS:
        result = f"not judged, as that takes the full model, Liger and {TARGET_EPOCHS} epochs"
    sides = (f"{run['name']}: {run['train_seconds']:.1f} s, {run['memory_gb']:.2f} GB" for run in (cold, trl))
    return f"{'. '.join(sides)}. That is {speed_up:.2f}x on {found['device']}.\n{target}: {result}."


def _parse(words: list[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to benchmarks.versus_trl.")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu"), help="Earlier results there are replaced")
    parser.add_argument("--seconds", type=float, default=sum(SHARES.values()), help="The deadline")
    parser.add_argument("--stages", nargs="+", choices=list(SHARES)[1:], default=list(SHARES))
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--gbs", type=int, default=16)
    parser.add_argument("--small", action="store_true", help="A shrunken model, with which a CPU will do")
    parser.add_argument("--check-only", action="store_true", help="Leave the timing out")
    return parser.parse_known_args(words)


def main(words: list[str] | None = None) -> int:
    """Run the stages, write `summary.txt`, and return 0 if all of them passed."""
    arguments, others = _parse(words)
    output = arguments.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    for name in ("summary.txt", "doctor.json", "benchmark.json", *(f"{stage}.log" for stage in SHARES)):
        (output / name).unlink(missing_ok=True)

    def report(result: Outcome | str) -> None:
        with (output / "summary.txt").open("a", encoding="utf-8") as summary:
            print(result, file=summary)
        print(result, flush=True)

    passed = True
    with TemporaryDirectory() as name:
        scratch = Path(name)
        paths = filter(None, [str(ROOT), str(scratch / "site"), os.environ.get("PYTHONPATH")])
        variables = {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1", "TMPDIR": name}
        variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # an image's own plugins import large libraries
        stages = plan(arguments, others, output, scratch)
        for outcome in run_stages(stages, arguments.seconds - _CLOSING_SECONDS, output, variables):
            report(outcome)
            passed &= outcome.status == 0
    report(against_target(output / "benchmark.json", arguments.small))
    return 0 if passed else 1


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # these do not reach a stage's own process group
        signal.signal(number, signal.default_int_handler)
    sys.exit(main())
