"""Chooses where an evaluation or a comparison is saved, and writes its JSON file and its page."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

from vlm_finetune.config.run_flags import as_path
from vlm_finetune.data.row import Row
from vlm_finetune.data.splits import Split
from vlm_finetune.runs.endpoint import Endpoint
from vlm_finetune.runs.provenance import row_digests
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.files import fingerprint, read_object, write_atomically, write_json
from vlm_finetune.utils.ownership import claim_file, claim_json, json_with, may_replace, page_titled
from vlm_finetune.utils.terminal import say

Document = dict[str, Any]
Model = SavedRun | Endpoint
_LONGEST_NAME_PART = 60


@dataclass(frozen=True)
class ReportKind:
    """Describes the files of one kind of report: an evaluation or a comparison."""

    name: str
    """The stem of the default file, and in title case the start of the page's title."""
    keys: tuple[str, ...]
    """The keys by which its JSON file is recognised."""
    topic: Callable[[Document], Any]
    """Returns what a JSON file is about: the names of its dataset and its checkpoints."""
    answers: Callable[[Document], list[Document]]
    """Returns the entries of a JSON file that say which models answered, and what they answered."""

    def is_repeat(self, earlier: Document, later: Document) -> bool:
        """Tell whether two reports have the same inputs and the same answers, so that one may replace the other."""

        def said(document: Document) -> list[Any]:
            return [
                (*map(entry.get, ("model", "base", "tuned", "answer")), list(entry.get("probabilities") or ()))
                for entry in self.answers(document)
            ]

        return earlier.get("inputs_digest") == later["inputs_digest"] and said(earlier) == said(later)


EVALUATION = ReportKind(
    "evaluation",
    ("format_version", "scores", "answers", "dataset", "checkpoint"),
    lambda document: (document["dataset"], document["checkpoint"], document.get("untuned")),
    lambda document: [document, *document["answers"]],
)
COMPARISON = ReportKind(
    "comparison",
    ("format_version", "runs", "pairs", "dataset"),
    lambda document: (document["dataset"], [(run["run"], run["checkpoint"]) for run in document["runs"]]),
    lambda document: [*document["runs"], *(answer for row in document["answers"] for answer in row["answers"])],
)


def inputs_digest(models: Sequence[Model], rows: Sequence[Split | list[Row]]) -> str:
    """Return a digest that changes with the rows and the servers, and when a run has been trained further or anew."""
    runs = [model for model in models if isinstance(model, SavedRun)]
    trainings = [(run.result_step, run.summary.get("loss")) for run in runs]
    weights = [(str(run.folder.path.resolve()), run.step) for run in runs]
    servers = [model.url for model in models if isinstance(model, Endpoint)]
    digests = [sorted(row_digests(some) if isinstance(some, Split) else map(repr, some)) for some in rows]
    return fingerprint(weights, trainings, digests, *_reductions(models[0]), *servers)


def name_parts(runs: Sequence[Model], dataset: str | None) -> list[str]:
    """Return the words for a default file name: the dataset, its subset and split, and the weights."""
    flags = runs[0].flags
    rows = [Path(dataset).absolute().stem if dataset else None, flags.get("dataset_config"), flags.get("split")]
    steps = dict.fromkeys(f"step-{run.step}" for run in runs if isinstance(run, SavedRun) and run.step is not None)
    return [*([part for part in rows if part] or ["validation"]), *steps, *_reductions(runs[0])]


def with_reductions(description: str, run: Model) -> str:
    """Add the flags that change the answers to a dataset's description, so that their report replaces no other."""
    reductions = _reductions(run)
    return f"{description} ({', '.join(reductions)})" if reductions else description


def _reductions(run: Model) -> list[str]:
    """Return a word for each flag that makes the model answer in another way than it was trained to."""
    tokens = run.flags.get("max_image_tokens")
    words = {"use_4bit": "4bit", "max_image_tokens": f"{tokens}-image-tokens", "choices": "choices"}
    return [word for keyword, word in words.items() if run.flags.get(keyword)]


class ReportFiles:
    """Contains the JSON file and the page of one report.

    The constructor refuses a path that cannot be written, so that no answers are generated in vain.
    """

    def __init__(self, kind: ReportKind, output: str | PathLike[str] | None, folder: Path, words: list[str]) -> None:
        """Prepare to save a report at `output`, or without that in `folder`.

        `words` go into its name, to tell it from other reports there.
        """
        self._kind, self._folder = kind, folder
        self._suffix = "-".join(re.sub(r"\W+", "-", word).strip("-")[:_LONGEST_NAME_PART] for word in words)
        self._is_our_page = page_titled(f"{kind.name.title()} of ")
        self._output = as_path(output, "--output") if output else None
        path = self._output or _first_unused(self._default_paths())
        claim_json(path, kind.keys, kind.name)
        claim_file(path.with_suffix(".html"), self._is_our_page, kind.name)

    def write(self, document: Document, page: str) -> Path:
        """Write both files, and return the path of the JSON file."""
        # The default name is chosen only now, because another command may have taken one while this one answered.
        path = self._output or self._default_path_for(document)
        write_atomically(path.with_suffix(".html"), page.encode())  # the page is first, so that no JSON file lacks one
        write_json(path, document)
        return path

    def _default_paths(self) -> Iterator[Path]:
        """Yield the default names in order of preference: the plain name, then names with the suffix and a number."""
        yield self._folder / f"{self._kind.name}.json"
        yield from _numbered(self._folder / f"{self._kind.name}-{self._suffix}.json")

    def _default_path_for(self, document: Document) -> Path:
        """Return the file of an earlier report on the same dataset and checkpoints, or else the first unused name."""
        for path in self._default_paths():
            has_users_file = not may_replace(path, json_with(*self._kind.keys))
            if has_users_file or not may_replace(path.with_suffix(".html"), self._is_our_page):
                continue
            earlier = read_object(path) if path.exists() and path.stat().st_size else None
            if earlier is None or self._kind.is_repeat(earlier, document):
                break
            if self._kind.topic(earlier) == self._kind.topic(document):
                _set_aside(path)
                break
        return path


def _set_aside(path: Path) -> None:
    """Rename a report whose rows, weights or answers have changed, so that the new one can take its name."""
    kept = _first_unused(_numbered(path.with_stem(f"{path.stem}-earlier")))
    if path.with_suffix(".html").exists():
        path.with_suffix(".html").rename(kept.with_suffix(".html"))
    path.rename(kept)
    say(f"The earlier {path.name} may have other rows, weights or answers, so it is kept as {kept}.")


def _numbered(path: Path) -> Iterator[Path]:
    """Yield the path, and then the path with -2, -3 and so on after its stem."""
    yield path
    for number in count(2):
        yield path.with_stem(f"{path.stem}-{number}")


def _first_unused(paths: Iterator[Path]) -> Path:
    """Return the first path at which there is neither a JSON file nor a page."""
    return next(path for path in paths if not os.path.lexists(path) and not os.path.lexists(path.with_suffix(".html")))
