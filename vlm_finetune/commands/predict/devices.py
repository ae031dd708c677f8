"""Shares the rows of `predict` among devices. This process has the first, and starts one for each of the others."""

import os
import pickle
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, cast

import torch

from vlm_finetune.config.run_flags import PREDICTING, WEIGHTS
from vlm_finetune.data.row import BadRow, Generation, Row
from vlm_finetune.models.devices import device_problems
from vlm_finetune.runs.answerer import Answerer
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.errors import RunError, UserError, raise_together


class OtherDevice:
    """Its process runs `answer_shares`."""

    def __init__(self, number: int, process: "subprocess.Popen[bytes]") -> None:
        self._number, self._process = number, process

    def send(self, message: object) -> None:
        with suppress(BrokenPipeError):  # `receive` says why
            _send(message, cast(IO[bytes], self._process.stdin))

    def receive(self) -> list[Generation]:
        try:
            outcome: list[Generation] | Exception = pickle.load(cast(IO[bytes], self._process.stdout))
        except (EOFError, pickle.UnpicklingError) as error:
            raise RunError(
                f"The process of device {self._number} ended with status {self._process.wait()}. Without a message "
                "above, it was most likely killed for lack of host memory. Try fewer --devices."
            ) from error
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


@contextmanager
def other_devices(
    first: Answerer, count: int, worth_storing: Collection[str] | None, verbose: bool
) -> Iterator[list[OtherDevice]]:
    run, others = first.run, []
    raise_together(device_problems(run.settings.trainer))
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads := max(torch.get_num_threads() // (count + 1), 1))
        for number in range(1, count + 1):
            variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
            if run.device.type == "cuda":
                visible = variables.get("CUDA_VISIBLE_DEVICES")
                variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[number] if visible else str(number)
            process = subprocess.Popen(
                [sys.executable, "-m", "vlm_finetune.commands.cli.device", str(verbose)],
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for this process, which ends the others
            )
            stack.callback(process.communicate)
            stack.callback(process.kill)
            others.append(OtherDevice(number, process))
        flags = {**run.flags, "devices": 1}
        for other in others:
            other.send((run.folder.path, flags, first.sampling, run.encoder.meets_clips, worth_storing, threads))
        yield others


def answer_together(
    first: Answerer, others: Sequence[OtherDevice], rows: Sequence[Row], worth_storing: Collection[str] | None
) -> list[Generation]:
    """Each device takes rows that follow one another, since those tend to share an image."""
    size = -(-len(rows) // (len(others) + 1))
    own, *shares = (rows[start : start + size] for start in range(0, len(rows), size))
    for other, share in zip(others, shares, strict=False):
        other.send(share)
    answers = first.answer(own, worth_storing)
    return answers + [answer for other in others[: len(shares)] for answer in other.receive()]


def answer_shares(requests: IO[bytes], replies: IO[bytes]) -> None:
    """Ends when the first process does."""
    with suppress(EOFError, BrokenPipeError):
        folder, flags, sampling, meets_clips, worth_storing, threads = pickle.load(requests)
        torch.set_num_threads(threads)
        try:
            answerer = Answerer(SavedRun.open(folder, flags, WEIGHTS + PREDICTING), sampling)
            answerer.run.encoder.meets_clips = meets_clips
            answerer.speed_up()
            while True:
                _send(answerer.answer(pickle.load(requests), worth_storing), replies)
        except (UserError, RunError, BadRow) as error:
            _send(error, replies)


def _send(message: Any, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()
