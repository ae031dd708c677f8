"""Chooses the command, and turns its outcome into an exit status."""

import io
import signal
import sys

from vlm_finetune.commands.cli import doctor, saved_runs, train
from vlm_finetune.commands.cli.libraries import is_first_rank
from vlm_finetune.commands.cli.parser import Parser
from vlm_finetune.utils.errors import RunError, UserError, full_disk_explained, out_of_memory_explained, suggestion
from vlm_finetune.utils.terminal import heartbeat

COMMANDS = {
    "train": train.TRAIN,
    "tune": train.TUNE,
    "check": train.CHECK,
    "evaluate": saved_runs.EVALUATE,
    "compare": saved_runs.COMPARE,
    "predict": saved_runs.PREDICT,
    "serve": saved_runs.SERVE,
    "export": saved_runs.EXPORT,
    "doctor": doctor.DOCTOR,
}


def main(argv: list[str] | None = None) -> int:
    """Run the command that `argv` names, and return the exit status: 0 if done, 2 for wrong input, else a failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' rows are printed, and a pipe may not be UTF-8
    try:
        with full_disk_explained(), out_of_memory_explained():
            return _dispatch(sys.argv[1:] if argv is None else argv)
    except (UserError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


def _dispatch(words: list[str]) -> int:
    """Parse the words and run their command. Without a command's name, they are the flags of `train`."""
    is_named = bool(words) and not words[0].startswith("-")
    name, flags = (words[0], words[1:]) if is_named else ("train", words)
    if name not in COMMANDS:
        raise UserError(f"There is no command {name}. {suggestion(name, COMMANDS)}")
    command = COMMANDS[name]
    if is_named:
        parser = Parser(prog=f"vlm-finetune {name}", description=command.summary)
    else:
        listing = "\n".join(f"  {other:<10}{COMMANDS[other].summary}" for other in COMMANDS)
        parser = Parser(
            prog="vlm-finetune",
            usage="%(prog)s [COMMAND] [FLAGS]",
            description=f"commands (train is the default, and its flags follow):\n{listing}",
        )
    command.add_arguments(parser)
    parser.set_defaults(words=words)  # for a command that has to say how to repeat it
    arguments = parser.parse(flags)
    if is_first_rank():
        heartbeat.start()
    try:
        return command.run(arguments)
    finally:
        heartbeat.stop()
