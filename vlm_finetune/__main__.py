"""Runs the command line, as `python -m vlm_finetune`."""

import sys

from vlm_finetune.commands.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
