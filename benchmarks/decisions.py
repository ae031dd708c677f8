"""Measures `--choices` and the confidence of JSON fields.

python -m benchmarks.decisions speed RUN --dataset rows.jsonl      # one tree against a row for each choice
python -m benchmarks.decisions fields evaluation.json              # from `evaluate --confidence`
python -m benchmarks.decisions temperature validation.json test.json   # both from `evaluate --choices`
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from vlm_finetune.data.index.reading import read_rows
from vlm_finetune.engine.generation.answerer import answer_rows
from vlm_finetune.engine.generation.choices import Choices
from vlm_finetune.engine.generation.sampling import Sampling
from vlm_finetune.metrics.choice_scores import ChoiceScores
from vlm_finetune.runs.answerer import RunAnswerer
from vlm_finetune.runs.saved_run import SavedRun


def speed(arguments: argparse.Namespace) -> None:
    """Time choosing, and scoring each choice as a row of its own. Both use stored image features."""
    run = SavedRun.open(arguments.run, {})
    rows = [row for _, row in read_rows(arguments.dataset, arguments.split, run.settings_for(arguments.dataset))]
    sampling = Sampling(1, choices=Choices.from_training((row.question, row.answer or "") for row in rows))
    answerer = RunAnswerer(run)
    answerer.images_to_store = None
    answerer.speed_up()
    tree = answerer.network.path
    seconds, answers = {}, {}
    for name, path in (("storing", tree), ("tree", tree), ("rows", tree.without("packing", "the baseline"))):
        answerer.network.path, started = path, time.perf_counter()
        answers[name] = answer_rows(answerer, rows, sampling, run.settings.evaluation.batch_size)
        seconds[name] = time.perf_counter() - started
    gap = max(
        abs(one.confidence - other.confidence) for one, other in zip(answers["tree"], answers["rows"], strict=True)
    )
    print(f"{len(rows)} rows: {seconds['tree']:.1f} s as a tree, and {seconds['rows']:.1f} s as separate rows.")
    print(f"Speed-up: {seconds['rows'] / seconds['tree']:.1f}x. The probabilities differ by {gap:.1e} at most.")


def area_under_curve(confidences: list[float], is_right: list[bool]) -> float:
    """Return the chance that a right value has a higher confidence than a wrong one (AUROC)."""
    values, right = np.array(confidences), np.array(is_right, dtype=bool)
    signs = np.sign(values[right, None] - values[~right])
    return float(signs.mean() + 1) / 2 if signs.size else np.nan


def fields(arguments: argparse.Namespace) -> None:
    """Print how well a field's own confidence, and that of the whole answer, tell its right values from wrong ones."""
    values = [
        (name, own, row["confidence"], row["scores"].get(f"field:{name}") == 1)
        for row in _answers(arguments.evaluation)
        for name, own in row.get("field_confidence", {}).items()
    ]
    print("| Field | Right | By its own confidence | By that of the whole answer |\n| --- | --- | --- | --- |")
    for field in [*dict.fromkeys(value[0] for value in values), "all"]:
        _, own, whole, is_right = map(
            list, zip(*(value for value in values if field in (value[0], "all")), strict=True)
        )
        areas = (area_under_curve(confidences, is_right) for confidences in (own, whole))
        print(f"| {field} | {sum(is_right)} of {len(is_right)} |", *(f"{area:.2f} |" for area in areas))


def temperature(arguments: argparse.Namespace) -> None:
    """Fit one temperature to the validation rows, and print the calibration error of the test rows with it."""
    validation, test = _answers(arguments.validation), _answers(arguments.test)

    def scaled(row: dict[str, Any], value: float) -> dict[str, float]:
        powers = np.array(list(row["probabilities"].values())) ** (1 / value)
        return dict(zip(row["probabilities"], powers / powers.sum(), strict=True))

    def loss(value: float) -> float:
        return -sum(np.log(scaled(row, value).get(row["reference"], 1)) for row in validation)

    for value in (1, min(np.geomspace(0.2, 10, 200), key=loss)):
        chosen = [(row["reference"], row["tuned"], scaled(row, value)[row["tuned"]]) for row in test]
        error = ChoiceScores(dict(enumerate(chosen))).scores["calibration_error"]
        print(f"At a temperature of {value:.2f}, the calibration error of {len(test)} test rows is {error:.1%}.")


def _answers(path: str) -> list[dict[str, Any]]:
    return list(json.loads(Path(path).read_bytes())["answers"])


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    takes = {speed: ("run", "--dataset", "--split"), fields: ("evaluation",), temperature: ("validation", "test")}
    for function, names in takes.items():
        command = commands.add_parser(function.__name__, help=function.__doc__)
        command.set_defaults(function=function)
        for name in names:
            command.add_argument(name)
    arguments = parser.parse_args(words)
    arguments.function(arguments)


if __name__ == "__main__":
    main()
