"""Runs and times the `evaluate` command, as our side of `benchmarks.versus_generate`.

The total covers the start-up comparison and the answering. The time in the vision tower is also reported alone.
"""

import json
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from vlm_finetune.commands.cli.main import main
from vlm_finetune.engine.vision.encoder import ImageEncoder


def evaluate(output: Path, words: list[str]) -> None:
    """Run `evaluate` with these arguments, and write its answers, times and peak memory to `summary.json`."""
    timings, module = {"seconds": 0.0, "tower_seconds": 0.0}, import_module("vlm_finetune.commands.evaluate.evaluate")
    collect_outputs = module.collect_outputs

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            started, result = time.perf_counter(), function(*args)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            timings[name] += time.perf_counter() - started
            return result

        return call

    def answer(*args: Any) -> Any:
        with patch.object(ImageEncoder, "encode", timed("tower_seconds", ImageEncoder.encode)):
            return timed("seconds", collect_outputs)(*args)

    output.mkdir()
    timed_speed_up = timed("seconds", module.speed_up)
    with patch.object(module, "collect_outputs", answer), patch.object(module, "speed_up", timed_speed_up):
        status = main(["evaluate", *words, f"--output={output / 'evaluation.json'}"])
        if status:
            sys.exit(status)
    found = json.loads((output / "evaluation.json").read_text(encoding="utf-8"))
    texts = {name: [row[name] for row in found["answers"]] for name in ("base", "tuned")}
    peak = torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_initialized() else None
    summary = {**timings, **texts, "limit": found["max_new_tokens"], "peak_memory_gb": peak}
    (output / "summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    evaluate(Path(sys.argv[1]), sys.argv[2:])
