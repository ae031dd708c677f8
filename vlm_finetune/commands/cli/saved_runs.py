"""Implements the command lines of `evaluate`, `compare`, `predict`, `serve` and `export`, which open a saved run."""

import argparse
import signal
import sys
from functools import partial
from typing import Any

from vlm_finetune.commands.cli.libraries import load_libraries
from vlm_finetune.commands.cli.parser import Command, add_run_flags, given_run_flags
from vlm_finetune.config.run_flags import EVALUATING, EXPORTING, PREDICTING, SERVING
from vlm_finetune.config.training import TrainerSettings
from vlm_finetune.utils.errors import UserError


def _prepare_to_answer(arguments: argparse.Namespace) -> None:
    """Load the libraries, and set the memory allocator up for the device that will generate answers."""
    load_libraries(arguments.verbose)
    from vlm_finetune.commands.cli.allocator import suit_allocator

    suit_allocator(TrainerSettings(accelerator=arguments.accelerator or "auto"))


def _add_scoring_flags(parser: argparse.ArgumentParser, default_output: str) -> None:
    """Add the flags that `evaluate` and `compare` share."""
    parser.add_argument("--dataset", metavar="DATASET", help="The rows to score: a Hub id, a file or a folder")
    parser.add_argument(
        "--output",
        metavar="FILE.json",
        help=f"The file for the scores, with an HTML page beside it; by default {default_output}, "
        "or a name of its own if that file is about something else",
    )
    parser.add_argument(
        "--metric",
        action="append",
        metavar="FILE.py:FUNCTION",
        help="A score of your own, from function(answer, reference); repeatable",
    )
    add_run_flags(parser, EVALUATING)


def _scoring_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords for the functions `evaluate` and `compare`."""
    shared = {name: getattr(arguments, name) for name in ("dataset", "metric", "output", "verbose")}
    return given_run_flags(arguments, EVALUATING) | shared


def _evaluate(arguments: argparse.Namespace) -> int:
    keywords = _scoring_keywords(arguments)
    _prepare_to_answer(arguments)
    from vlm_finetune.commands.evaluate.evaluate import evaluate
    from vlm_finetune.metrics.display import show_conclusion, show_confidence, show_labels, show_scores
    from vlm_finetune.utils.terminal import say

    found = evaluate(arguments.run, **keywords)
    for show in (show_scores, show_confidence, show_labels, show_conclusion):
        show(found.report)
    say(f"Scores and answers: {found.path}\nPage with every row: {found.path.with_suffix('.html')}")
    return 0


def _add_compare_flags(parser: argparse.ArgumentParser) -> None:
    _add_scoring_flags(parser, "comparison.json")
    parser.add_argument("others", metavar="RUN", nargs="+", help="The runs that are compared with the first one")


def _compare(arguments: argparse.Namespace) -> int:
    keywords = _scoring_keywords(arguments)
    _prepare_to_answer(arguments)
    from vlm_finetune.commands.compare.compare import compare
    from vlm_finetune.commands.compare.display import show_comparison
    from vlm_finetune.utils.terminal import say

    found = compare(arguments.run, *arguments.others, **keywords)
    show_comparison(found.comparison)
    say(f"Scores and changed rows: {found.path}\nPage with every row: {found.path.with_suffix('.html')}")
    return 0


def _add_predict_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dataset", metavar="DATASET", help="The rows to answer: a Hub id, a file or a folder")
    parser.add_argument(
        "--output", metavar="FILE", help="With --dataset: each row and its prediction, as .jsonl, .csv or .parquet"
    )
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="Print the answer about this image; repeatable"
    )
    parser.add_argument(
        "--video", action="append", default=[], metavar="FILE", help="Print the answer about this clip; repeatable"
    )
    add_run_flags(parser, PREDICTING)


def _predict(arguments: argparse.Namespace) -> int:
    if arguments.dataset and (arguments.image or arguments.video):
        raise UserError(f"--dataset and --{'image' if arguments.image else 'video'} both give the input. Keep one.")
    if bool(arguments.dataset) != bool(arguments.output):
        raise UserError("--dataset and --output go together. The answer to --image or --prompt alone is printed.")
    if not (arguments.dataset or arguments.image or arguments.video or arguments.prompt):
        raise UserError("There is nothing to answer. Pass --dataset and --output, or --image, --video or --prompt.")
    flags = given_run_flags(arguments, PREDICTING)
    _prepare_to_answer(arguments)
    from vlm_finetune.commands.predict.predictor import Predictor
    from vlm_finetune.utils.terminal import counted, error_console, heartbeat, say, visible

    predictor = Predictor(arguments.run, lazy=True, verbose=arguments.verbose, **flags)
    if arguments.dataset:
        total = predictor.predict_to_file(arguments.dataset, arguments.output)
        say(f"{counted(total, 'prediction')} in {arguments.output}")
    else:
        answer = predictor(image=arguments.image, video=arguments.video)
        heartbeat.stop()
        print(answer)
        if arguments.confidence:
            error_console.print(f"Confidence: {answer.confidence:.4g}")
        for name, probability in (answer.probabilities or answer.field_confidence or {}).items():
            error_console.print(f"  {probability:.4f}  {visible(name)}", markup=False)
    return 0


def _serve(arguments: argparse.Namespace) -> int:
    flags = given_run_flags(arguments, SERVING)
    load_libraries(arguments.verbose)
    from vlm_finetune.commands.serve.server import serve

    serve(arguments.run, verbose=arguments.verbose, **flags)
    return 0


def _add_export_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", required=True, metavar="DIR", help="A new or empty folder")
    add_run_flags(parser, EXPORTING)


def _export(arguments: argparse.Namespace) -> int:
    flags = given_run_flags(arguments, EXPORTING)
    load_libraries(arguments.verbose)
    from vlm_finetune.commands.cli.allocator import return_large_blocks
    from vlm_finetune.commands.export.export import export
    from vlm_finetune.utils.terminal import say

    return_large_blocks()
    # By default SIGTERM would leave the staged files behind, and llama.cpp's processes running.
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        written = export(arguments.run, arguments.output, verbose=arguments.verbose, **flags)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    contents = "GGUF weights" if flags.get("format") == "gguf" else "weights, the processor"
    say(f"Wrote {written.precision} {contents} and a model card to {arguments.output}.", "bold")
    say("\n".join(written.notes))
    return 0


EVALUATE = Command(
    "Score the base and the tuned model by what they generate; by default on the run's validation rows",
    partial(_add_scoring_flags, default_output="RUN/evaluation.json"),
    _evaluate,
)
COMPARE = Command(
    "Score several runs on the same rows, and say which differences are more than noise", _add_compare_flags, _compare
)
PREDICT = Command("Answer the rows of a dataset, a folder of images, or one question", _add_predict_flags, _predict)
SERVE = Command(
    "Answer OpenAI's chat requests as predict would, with a page to try the base and the tuned model",
    partial(add_run_flags, flags=SERVING),
    _serve,
)
EXPORT = Command(
    "Merge a run into weights that stock transformers loads, or into GGUF files for llama.cpp",
    _add_export_flags,
    _export,
)
