"""Trains the same job with TRL and with vlm_finetune, in turn and in fresh processes. See docs/benchmarks.md."""

import argparse
import sys
from collections.abc import Generator, Iterator, Sequence
from importlib.util import find_spec
from itertools import product, starmap
from pathlib import Path
from statistics import median

from benchmarks import versus_generate
from benchmarks.job import Job, add_options, jobs
from benchmarks.measuring import Measured, Record, run_ours, run_trl, show
from vlm_finetune import UserError
from vlm_finetune.engine.fast_path import PARTS
from vlm_finetune.runs.saved_run import SavedRun

# Each variant runs our side again with these flags, and is compared with the same run of TRL.
VARIANTS = {
    **{f"no-{name.replace('_', '-')}": ["--set", f"fast.{name}=false"] for name in (*PARTS, "shortcuts")},
    "no-fit-groups": ["--set", "data.fit_groups=false"],
    "compile": ["--set", "fast.compile=true"],
    "liger": ["--use-liger"],
}
WEAK_CASES = ("one-row-an-image", "train-vision")
CASES = ("warm", "trl-defaults", *WEAK_CASES, *VARIANTS)
COLUMNS = (
    "Run",
    "Training s",
    "Process s",
    "Peak GB",
    "Loss",
    "Machine GFLOP/s",
    "Share reached",
    "Training speed-up",
    "Process speed-up",
    "Memory share",
)
_FORMS = "{:.2f}x", "{:.2f}x", "{:.0%}"
Setting = tuple[int, bool]
"""TRL's loader processes, and whether it has Liger."""


def table(
    job: Job,
    cases: list[str],
    workers: list[int],
    repeats: int = 1,
    liger_only: bool = False,
    record: Record | None = None,
) -> Iterator[list[str]]:
    """Run both sides, and yield each line of the table as soon as it is measured."""
    cache, kept, main_job = f"--cache-dir={job.folder / 'kept'}", record or Record(), job
    ligers = [False]
    if _runs_liger(job):
        ligers = [True] if liger_only else [True, False]
    settings = list(product(workers, ligers))

    def ours(case: str, job: Job, *flags: str) -> Measured:
        return kept.add(f"Ours, {case}", job, job is main_job, run_ours(job, *flags))

    def trl_lines(job: Job, name: str, settings: list[Setting]) -> Generator[list[str], None, tuple[Measured, Setting]]:
        """Yield a line for each of TRL's settings, and return the fastest run with its setting, as the baseline."""
        runs = []
        for count, liger in settings:
            title = f"{name}, {count} workers" + (", Liger" if liger else "")
            runs.append(kept.add(title, job, job is main_job, run_trl(job, count, liger)))
            yield _line(title, runs[-1])
        return min(zip(runs, settings, strict=True), key=lambda pair: pair[0].train_seconds)

    cold = ours("cold", job, cache)
    trl, fastest = yield from trl_lines(job, "TRL", settings)
    yield _line("Ours, cold", cold, trl)
    rounds = [(cold, trl)]
    for number in range(1, repeats):  # the sides take turns to go first, in case the machine's speed drifts
        first = None if number % 2 else ours("cold", job)
        theirs, _ = yield from trl_lines(job, "TRL", [fastest])
        rounds.append((first or ours("cold", job), theirs))
        yield _line("Ours, cold", *rounds[-1])
    if repeats > 1:
        columns = zip(*starmap(_ratios, rounds), strict=True)
        spreads = [_spread(ratios, form) for ratios, form in zip(columns, _FORMS, strict=True)]
        yield [f"Median and range of {repeats}", *[""] * 6, *spreads]
    if job.options.epochs > 1:
        firsts = [theirs.first_epoch_seconds / run.first_epoch_seconds for run, theirs in rounds]
        yield ["First epoch alone", *[""] * 6, _spread(firsts, _FORMS[0]), "", ""]
    for case in cases:
        if case == "trl-defaults":
            rival = kept.add("Defaults of TRL", job, False, run_trl(job, 0, liger=False, defaults=True))
            yield _line("TRL with its defaults", rival)
            yield _line("Ours, against those", cold, rival)
        elif case in WEAK_CASES:
            weak = job.with_one_row_an_image(job.folder / case, train_vision=case == "train-vision")
            rival, _ = yield from trl_lines(weak, f"TRL, {case}", settings)
            yield _line(f"Ours, {case}", ours(case, weak), rival)
        else:
            yield _line(f"Ours, {case}", ours(case, job, *VARIANTS.get(case, [cache])), trl)


def _runs_liger(job: Job) -> bool:
    return job.device == "cuda" and job.options.objective == "sft" and find_spec("liger_kernel") is not None


def _line(name: str, run: Measured, trl: Measured | None = None) -> list[str]:
    """Return a run's table line, with its ratios to TRL's run if that is given."""
    cells = [f"{run.train_seconds:.1f}", f"{run.process_seconds:.1f}", f"{run.memory_gb:.2f}", f"{run.loss:.2f}"]
    cells.append(f"{run.rate / 1e9:,.0f}")
    if trl is None:
        return [name, *cells, "", "", "", ""]
    if run.trainable_parameters != trl.trainable_parameters:
        sys.exit(f"We trained {run.trainable_parameters:,} parameters, and TRL {trl.trainable_parameters:,}.")
    share = f"{run.operations / run.train_seconds / run.rate:.0%}" if run.operations else ""
    return [name, *cells, share, *map(str.format, _FORMS, _ratios(run, trl))]


def _ratios(run: Measured, trl: Measured) -> tuple[float, float, float]:
    """Return the speed-ups over TRL in training and as a process, and the share of TRL's memory."""
    return (
        trl.train_seconds / run.train_seconds,
        trl.process_seconds / run.process_seconds,
        run.memory_gb / trl.memory_gb,
    )


def _spread(values: Sequence[float], form: str) -> str:
    """Return the median of the values as text, followed by their range if there are several."""
    ends = f" ({form.format(min(values))} to {form.format(max(values))})" if len(values) > 1 else ""
    return form.format(median(values)) + ends


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--objective", default="sft", choices=["sft", "dpo", "grpo"])
    parser.add_argument("--repeats", type=int, default=3, help="How often each side runs from an empty cache")
    parser.add_argument("--cases", nargs="*", choices=CASES, help="Beside the cold run; by default all that apply")
    parser.add_argument("--trl-workers", type=int, nargs="+", help="TRL tries each; by default 0 and 2, or 8 on a GPU")
    parser.add_argument("--trl-liger-only", action="store_true", help="Where Liger runs, leave out TRL without it")
    parser.add_argument("--json", type=Path, help="A file that gets each run's results as soon as the run ends")
    parser.add_argument("--evaluate", metavar="RUN", help="Time `evaluate` on this run against stock generate instead")
    arguments = parser.parse_args(words)
    run = SavedRun.open(arguments.evaluate, {}) if arguments.evaluate else None
    if run:
        arguments.model, arguments.prompt = run.settings.model.name, run.settings.data.prompt
        arguments.max_image_tokens = run.settings.model.max_image_tokens
    record = Record(arguments.json)
    for job in jobs(arguments):
        if run:
            show(f"{len(job.rows):,} rows", job, versus_generate.COLUMNS, versus_generate.table(job, run))
            continue
        cases = _cases_that_apply(job) if arguments.cases is None else arguments.cases
        workers = arguments.trl_workers or ([8] if job.device == "cuda" else [0, 2])
        lines = table(job, cases, workers, arguments.repeats, arguments.trl_liger_only, record)
        show(f"{len(job.rows):,} rows, {arguments.epochs} epochs", job, COLUMNS, lines)


def _cases_that_apply(job: Job) -> list[str]:
    left_out = [] if _runs_liger(job) else ["liger"]
    left_out += [] if any(row.images for row in job.rows) else ["no-vision-cache", *WEAK_CASES]
    left_out += [] if job.options.objective == "sft" else WEAK_CASES
    return [case for case in CASES if case not in left_out]


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"Error: {error}")
