"""The `predict` command."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from vlm_finetune.config.section import PREDICTIONS
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.index.reading import read_rows
from vlm_finetune.data.layouts import asking_about
from vlm_finetune.data.media.images import inspect_image, load_image
from vlm_finetune.data.row import BadRow, Row
from vlm_finetune.data.sources import Record
from vlm_finetune.errors import UserError
from vlm_finetune.forward.setup import speed_up
from vlm_finetune.generation.generator import OPEN_LIMIT, Generator
from vlm_finetune.inference.prediction_file import PredictionFile
from vlm_finetune.models.signature import weights_signature
from vlm_finetune.saved_runs.saved_run import SavedRun
from vlm_finetune.saved_runs.weights import open_network
from vlm_finetune.terminal import ProgressBar, counted, say, track, warn


def predict_one(run: SavedRun, images: Sequence[str]) -> int:
    data, limit = run.settings.data, _limit(run)
    if data.prompt is None:
        raise UserError("The run has no instruction of its own. Pass --prompt with the question.")
    try:
        files = [inspect_image(_image_path(name)) for name in images]
        row = Row("--image", (asking_about(files, data.prompt, data.prompt_first),))
        _check(run.encoder, row)
        for image in row.images:
            load_image(image)
    except BadRow as problem:
        raise UserError(f"Cannot answer the question: {problem}") from problem
    (answer,) = Generator(open_network(run)).generate([row], limit)
    print(answer.text)
    _warn_of_cuts(not answer.finished, limit)
    return 0


def predict_rows(run: SavedRun, dataset: str, output: Path) -> int:
    settings, limit = run.settings_for(dataset), _limit(run)
    # Not inherited from the run: unless it is asked for, every input row gets its line.
    settings.data.skip_bad_rows = run.flags.get("skip_bad_rows", False)
    if output.suffix.lower() != ".jsonl":
        raise UserError(f"--output {output} must end in .jsonl.")
    if output.resolve() == Path(dataset).expanduser().resolve():
        raise UserError(f"--output {output} is the dataset itself. Choose another.")
    check = partial(_check, run.encoder)
    rows = partial(read_rows, dataset, run.flags.get("split"), settings, check=check)
    with PredictionFile.opened(output, _job(run, limit)) as file:
        total, seen, recurring = 0, set[str](), set[str]()
        for record, row in track(rows(), "Reading rows"):  # all bad rows are named before any weight loads
            file.check_next(record, row)
            total += 1
            for image in row.images:
                (recurring if image.digest in seen else seen).add(image.digest)
        done = file.continue_after()
        if done:
            say(f"{output} already has {done:,} of the {counted(total, 'row')}, which are kept.")
        if done < total:
            _answer(run, islice(rows(), done, None), file, ProgressBar("Answering", total, done), recurring, limit)
    say(f"{counted(total, 'prediction')} in {output}")
    return 0


def _answer(
    run: SavedRun,
    rows: Iterator[tuple[Record, Row]],
    file: PredictionFile,
    bar: ProgressBar,
    recurring: set[str],
    limit: int,
) -> None:
    network, cut = open_network(run), 0
    speed_up(network, run.settings, "generation")
    with bar:
        while batch := list(islice(rows, run.settings.evaluation.batch_size)):
            network.images.begin_step(None if run.settings.fast.cache_dir else recurring)
            answers = Generator(network).generate([row for _, row in batch], limit)
            file.append(batch, [answer.text for answer in answers])
            cut += sum(not answer.finished for answer in answers)
            bar.advance(len(batch))
    _warn_of_cuts(cut, limit)


def _limit(run: SavedRun) -> int:
    """A run's own limit may have been cut to fit its validation answers, so it only ever raises ours."""
    return run.flags.get("max_new_tokens") or max(run.settings.evaluation.max_new_tokens or 0, OPEN_LIMIT)


def _check(encoder: RowEncoder, row: Row) -> None:
    tokens, room = len(encoder.encode_prompt(row)), encoder.spec.context_length
    if room and tokens >= room:
        raise BadRow(f"its prompt has {tokens:,} tokens, and the model reads {room:,} at most. Shorten it.")


def _image_path(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(
            f"--image {name} " + ("is a folder. Pass it as --dataset." if path.is_dir() else "does not exist.")
        )
    return path


def _job(run: SavedRun, limit: int) -> dict[str, Any]:
    """All that decides the answers, apart from the rows."""
    settings = replace(run.settings, evaluation=replace(run.settings.evaluation, max_new_tokens=limit))
    folder = run.result if run.step is None else run.folder.checkpoint(run.step)
    return {
        "weights": _digests(folder.glob("*.safetensors")),
        "--model": weights_signature(run.spec),
        "processor or config": [run.spec.processor.chat_template, _digests(run.result.glob("*config.json"))],
        **settings.affecting(PREDICTIONS),
    }


def _digests(paths: Iterable[Path]) -> list[str]:
    digests = []
    for path in sorted(paths):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests


def _warn_of_cuts(count: int, limit: int) -> None:
    if count:
        warn(f"{counted(count, 'answer')} had not ended at the token limit. Raise --max-new-tokens, now {limit}.")
