"""What each of the two processes of `doctor` runs under torchrun. See `doctor.modes`."""

import json
import sys

from vlm_finetune.api import train


def main(runs: str) -> None:
    """Train each of `runs` in turn. It is a JSON list that holds the keywords of `train` for each run."""
    for keywords in json.loads(runs):
        train(**keywords)


if __name__ == "__main__":
    main(sys.argv[1])
