"""Times whole steps with every shortcut, and without each in turn, in one process. See docs/benchmarks.md."""

import argparse
import random
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np
from lightning import Callback

from benchmarks.job import Job, add_options, jobs
from benchmarks.measuring import show
from vlm_finetune import FinetuneDataModule, FinetuneModule, Settings, UserError
from vlm_finetune.commands.cli.allocator import suit_allocator
from vlm_finetune.commands.train.trainer import build_trainer
from vlm_finetune.engine.fast_path import FastPath

COLUMNS = ("Without", "Step s", "Longer by", "95% interval")
NOTHING, ANY = "nothing", "any shortcut"


class Alternation(Callback):
    """Switches the fast path before each step, and records the steps' times.

    Each round takes one step on each path, in a new order. The first round only warms up.
    """

    def __init__(self, rounds: int, only: Sequence[str] = (), never: Sequence[str] = ()) -> None:
        self._rounds, self._only, self._never = rounds, only, never
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        path = _without(module.network.path, *self._never)
        self._paths = {NOTHING: path, ANY: replace(path, shortcuts=())}
        self._paths |= {name: _without(path, name) for name in path.taken}
        names = [name for name in self._paths if not self._only or name in (NOTHING, *self._only)]
        self._turns = [
            name for seed in range(1 + self._rounds) for name in random.Random(seed).sample(names, len(names))
        ]
        self._warm_up = len(names)

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        module.network.path = self._paths[self._turns[trainer.global_step]]
        with module.network.passes():  # a real run sets this up only once, so it must not be timed
            pass

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if trainer.global_step > self._warm_up:
            seconds = module.latest_metrics["step_seconds"] - module.latest_metrics["data_wait_seconds"]
            self.seconds[self._turns[trainer.global_step - 1]].append(seconds)
        trainer.should_stop = trainer.global_step == len(self._turns)


def _without(path: FastPath, *names: str) -> FastPath:
    return replace(path, shortcuts=tuple(name for name in path.taken if name not in names))


def step_settings(job: Job, new_images: bool) -> Settings:
    """Return settings under which every step trains on the same rows, which are the job's first."""
    options, settings = job.options, job.settings
    rows = job.write_rows(job.rows[: options.gbs], job.folder / "step.jsonl")
    return replace(
        settings,
        data=replace(settings.data, dataset=str(rows), split="train", prompt=None, gbs=options.gbs),
        model=replace(settings.model, precision=options.precision),
        trainer=replace(settings.trainer, accelerator=options.accelerator, max_steps=10**4),
        fast=replace(settings.fast, cache_gb=0 if new_images else None),
    )


def table(settings: Settings, alternation: Alternation) -> Iterator[list[str]]:
    """Train, and yield a table line for each path, with its step time and its slowdown against all shortcuts."""
    trainer = build_trainer(settings.trainer)
    trainer.callbacks.append(alternation)  # type: ignore[attr-defined]
    trainer.fit(FinetuneModule(settings), datamodule=FinetuneDataModule(settings))
    with_all = alternation.seconds.pop(NOTHING)
    yield [NOTHING, f"{median(with_all):.2f}", "", ""]
    for name, seconds in sorted(alternation.seconds.items()):
        slowdowns = np.divide(seconds, with_all) - 1
        medians = np.median(np.random.default_rng(0).choice(slowdowns, (2000, len(slowdowns))), axis=1)
        middle, (low, high) = np.median(slowdowns), np.quantile(medians, [0.025, 0.975])
        yield [name, f"{median(seconds):.2f}", f"{middle:.1%}", f"{low:.1%} to {high:.1%}"]


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--only", nargs="+", default=(), metavar="SHORTCUT", help="Measure no others")
    parser.add_argument("--never", nargs="+", default=(), metavar="SHORTCUT", help="Leave these off throughout")
    parser.add_argument("--new-images", action="store_true", help="Encode the images in every step")
    arguments = parser.parse_args(words)
    for job in jobs(arguments):
        settings = step_settings(job, arguments.new_images)
        suit_allocator(settings.trainer)
        show(
            f"{arguments.gbs} rows a step",
            job,
            COLUMNS,
            table(settings, Alternation(arguments.rounds, arguments.only, arguments.never)),
        )


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"Error: {error}")
