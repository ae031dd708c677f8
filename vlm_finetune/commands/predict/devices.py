"""Shares the rows of `predict` among devices.

This process uses the first device, and starts one child process for each other device.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from math import ceil
from typing import IO, Any, cast

import torch

from vlm_finetune.config.run_flags import PREDICTING, WEIGHTS
from vlm_finetune.data.row import BadRow, Generation, Row
from vlm_finetune.engine.generation.answerer import OnToken
from vlm_finetune.engine.generation.sampling import Sampling
from vlm_finetune.models.devices import device_problems
from vlm_finetune.runs.answerer import RunAnswerer
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.errors import RunError, UserError, out_of_memory_explained, raise_together
from vlm_finetune.utils.user_code import pack, unpack


class OtherDevice:
    """Represents the connection to one child process, which runs `answer_shares` on its own device."""

    def __init__(self, number: int, process: "subprocess.Popen[bytes]") -> None:
        self._number, self._process = number, process

    def send(self, message: object) -> None:
        with suppress(BrokenPipeError):  # `receive` reports why the process has ended
            _send(message, cast(IO[bytes], self._process.stdin))

    def receive(self) -> list[Generation]:
        """Wait for the child's answers and return them. Raise the child's error if it had one."""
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


class MultiDeviceAnswerer:
    """Answers rows by dividing each batch among several copies of a saved run, one on each device."""

    def __init__(self, first: RunAnswerer, others: Sequence[OtherDevice]) -> None:
        self._first, self._others = first, others

    def answer(self, rows: Sequence[Row], sampling: Sampling, on_token: OnToken | None = None) -> list[Generation]:
        """Return one answer for each row. Each device takes neighbouring rows, because they often share an image."""
        size = ceil(len(rows) / (len(self._others) + 1))
        first_share, *other_shares = (rows[start : start + size] for start in range(0, len(rows), size))
        busy = self._others[: len(other_shares)]
        for device, share in zip(busy, other_shares, strict=True):
            device.send((share, sampling))
        answers = self._first.answer(first_share, sampling, on_token)
        return answers + [answer for device in busy for answer in device.receive()]

    def identity(self) -> dict[str, Any]:
        """Return the digests and settings that decide the run's answers.

        The number of devices does not change the answers.
        """
        return self._first.identity()


@contextmanager
def on_devices(first: RunAnswerer, count: int, verbose: bool) -> Iterator[MultiDeviceAnswerer]:
    """Yield an answerer that uses `count` devices, of which `first` is one. The child processes end with the block."""
    run = first.run
    raise_together(device_problems(run.settings.trainer))
    with ExitStack() as stack:
        threads = max(torch.get_num_threads() // count, 1)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        others = []
        for number in range(1, count):
            variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
            if run.device.type == "cuda":
                visible = variables.get("CUDA_VISIBLE_DEVICES")
                variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[number] if visible else str(number)
            process = subprocess.Popen(
                [sys.executable, "-m", "vlm_finetune.commands.cli.device", str(verbose)],
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C reaches only this process, which then ends the others
            )
            stack.callback(process.communicate)
            stack.callback(process.kill)
            others.append(OtherDevice(number, process))
        flags = pack({**run.flags, "devices": 1}) if others else None  # they may contain a lambda, which pickle refuses
        for device in others:
            device.send((run.folder.path, flags, run.encoder.meets_clips, first.images_to_store, threads))
        first.speed_up()
        yield MultiDeviceAnswerer(first, others)


def answer_shares(requests: IO[bytes], replies: IO[bytes]) -> None:
    """Run the main loop of a child process: load the run, and answer rows until the parent closes the pipe."""
    with suppress(EOFError, BrokenPipeError):
        folder, flags, meets_clips, images_to_store, threads = pickle.load(requests)
        torch.set_num_threads(threads)
        try:
            with out_of_memory_explained():
                answerer = RunAnswerer(SavedRun.open(folder, unpack(flags), WEIGHTS + PREDICTING))
                answerer.images_to_store = images_to_store
                answerer.run.encoder.meets_clips = meets_clips
                answerer.speed_up()
                while True:
                    rows, sampling = pickle.load(requests)
                    _send(answerer.answer(rows, sampling), replies)
        except (UserError, RunError, BadRow) as error:
            _send(error, replies)


def _send(message: Any, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()
