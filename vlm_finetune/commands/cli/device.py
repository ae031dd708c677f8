"""Defines the entry point of the process for each further device of `predict --devices`.

See `commands.predict.devices`.
"""

import os
import sys

from vlm_finetune.commands.cli.libraries import load_libraries


def main(verbose: bool) -> None:
    """Answer the rows that arrive on stdin, and send the answers to stdout."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must stay out of the replies
    load_libraries(verbose)
    from vlm_finetune.commands.predict.devices import answer_shares

    answer_shares(sys.stdin.buffer, replies)


if __name__ == "__main__":
    main(sys.argv[1] == "True")
