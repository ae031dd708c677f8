"""Flips a tenth of a dataset's yes/no labels, and counts how many of them an evaluation ranks in its top fifth.

python -m benchmarks.wrong_labels corrupt ROWS.jsonl CORRUPTED.jsonl [--seed 0]
python -m benchmarks.wrong_labels count CORRUPTED.jsonl EVALUATION.json
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

OPPOSITE = {"yes": "no", "no": "yes", "Yes": "No", "No": "Yes"}
FLIPPED_SHARE, TOP_SHARE = 0.1, 0.2


def read_rows(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_bytes().splitlines()))


def corrupt(source: Path, output: Path, seed: int) -> None:
    """Copy the rows to `output`, with some yes/no answers flipped.

    A new column `flipped`, which training does not read, marks those rows.
    """
    rows = read_rows(source)
    closed = [number for number, row in enumerate(rows) if row["answer"] in OPPOSITE]
    flipped = set(random.Random(seed).sample(closed, round(FLIPPED_SHARE * len(closed))))
    for number, row in enumerate(rows):
        row["image"], row["flipped"] = str(source.parent.absolute() / row["image"]), number in flipped
        row["answer"] = OPPOSITE[row["answer"]] if row["flipped"] else row["answer"]
    output.write_text("".join(json.dumps(row) + "\n" for row in rows))


def count(corrupted: Path, evaluation: Path) -> list[str]:
    """Return lines that say how many flipped labels are near the top of the evaluation's `suspect_labels`."""
    rows, suspects = read_rows(corrupted), json.loads(evaluation.read_bytes())["suspect_labels"]
    ranked = [rows[int(suspect["row"].rpartition(":")[2]) - 1] for suspect in suspects]
    lines = []
    for name, among in [
        ("all rows", ranked),
        ("the yes/no rows", [row for row in ranked if row["answer"] in OPPOSITE]),
    ]:
        top = among[: round(TOP_SHARE * len(among))]
        found, flipped = (sum(row["flipped"] for row in part) for part in (top, among))
        lines.append(
            f"{found} of {flipped} flipped labels are in the top fifth of {name} ({len(top)} of {len(among)})."
        )
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["corrupt", "count"])
    parser.add_argument("files", nargs=2, type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    first, second = arguments.files
    if arguments.action == "corrupt":
        corrupt(first, second, arguments.seed)
    else:
        print("\n".join(count(first, second)))
