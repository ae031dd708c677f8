"""Chooses the command, and turns its outcome into an exit status."""

import io
import signal
import sys
from types import ModuleType

from vlm_finetune.commands.cli import check, compare, doctor, evaluate, export, predict, serve, train
from vlm_finetune.commands.cli.parser import Parser
from vlm_finetune.utils.errors import RunError, UserError, full_disk_explained, suggestion

# Each has SUMMARY, add_arguments(parser) and run(arguments).
COMMANDS: dict[str, ModuleType] = {
    "train": train,
    "check": check,
    "evaluate": evaluate,
    "compare": compare,
    "predict": predict,
    "serve": serve,
    "export": export,
    "doctor": doctor,
}


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' rows are printed, and a pipe may not be UTF-8
    try:
        with full_disk_explained():
            return _dispatch(sys.argv[1:] if argv is None else argv)
    except (UserError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


def _dispatch(words: list[str]) -> int:
    named = bool(words) and not words[0].startswith("-")
    name = words[0] if named else "train"
    if name not in COMMANDS:
        raise UserError(f"There is no command {name}. {suggestion(name, COMMANDS)}")
    command = COMMANDS[name]
    if named:
        parser = Parser(prog=f"vlm-finetune {name}", description=command.SUMMARY)
    else:
        listing = "\n".join(f"  {other:<10}{module.SUMMARY}" for other, module in COMMANDS.items())
        parser = Parser(
            prog="vlm-finetune",
            usage="%(prog)s [COMMAND] [FLAGS]",
            description=f"commands (train is the default, and its flags follow):\n{listing}",
        )
    command.add_arguments(parser)
    return command.run(parser.parse(words[named:]))
