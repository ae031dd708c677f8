"""Trains on two processes, which `doctor` starts with torchrun. It runs one training step with each strategy."""

import json
import sys
from pathlib import Path

from vlm_finetune.commands.train.api import train

STRATEGIES = {"ddp": "DDP", "fsdp2": "FSDP2"}


def main(folder: Path, keywords: str) -> None:
    """Train into one subfolder for each strategy. `keywords` has the other arguments of `train`, as JSON."""
    for strategy in STRATEGIES:
        train(**json.loads(keywords), strategy=strategy, output_dir=folder / strategy)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
