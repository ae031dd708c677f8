"""Works out what a run records about its inputs, and writes `sources.json` and `split.json`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from vlm_finetune.commands.check.overlap import trained_rows
from vlm_finetune.config.init_from import InitSource
from vlm_finetune.data.boxes import box_parts
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.holding_out import earlier_record, reader_of
from vlm_finetune.data.index.seen import Seen, SplitRecord
from vlm_finetune.data.row import Row
from vlm_finetune.data.splits import Split
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.metrics.references import scorable
from vlm_finetune.models.signature import weights_signature
from vlm_finetune.runs.folder import FORMAT_VERSION, SOURCES, RunFolder
from vlm_finetune.runs.provenance import Provenance, images_come_first, is_model_labelled, row_digests
from vlm_finetune.runs.shared_question import shared_question
from vlm_finetune.utils.files import write_json

_SAMPLED_ROWS = 5000


def _split_record(data: FinetuneDataModule) -> SplitRecord:
    """Return the rows that this run trains on and holds out, together with those of the runs behind --init-from."""
    train, settings = data.splits[0], data.settings
    earlier = earlier_record(settings.model.init_from)
    held_out, readers = earlier.held_out, frozenset([reader_of(settings)])
    if earlier.trained.link_names:
        readers |= earlier.readers
    if train.drawn is None:
        return SplitRecord(trained_rows(data), held_out, readers=readers)
    held_out |= Seen.of(Split(train.index, train.drawn).links(settings))
    return SplitRecord(
        trained_rows(data), held_out, train.index.summary["digest"], tuple(train.drawn.tolist()), readers
    )


def _prompt_defaults(split: Split, encoder: RowEncoder) -> dict[str, Any]:
    """Return the fields of `Provenance` that shape later prompts and answers, from a sample of each dataset."""
    rows = []
    for numbers in split.by_dataset():
        rows += [split.index.row(number) for number in numbers[:: len(numbers) // _SAMPLED_ROWS + 1]]
    first_turns = [row.turns[0] for row in rows]
    systems = {turn.text if turn.role == "system" and not turn.media else None for turn in first_turns}
    reasoning_rows = sum(map(encoder.reasons_in, (dict(enumerate(rows)) | scorable(rows)).values()))
    return {
        "system": _only(systems),
        "reasons": 2 * reasoning_rows > len(rows),
        "boxes": _box_record(split, rows, encoder.boxes.name),
        "tools": _only({row.tools.text if row.tools else None for row in rows}),
        "layouts": sorted(split.index.summary["layouts"]),
        "images_first": images_come_first(rows),
        "prompt": shared_question(split),
        "model_labelled": is_model_labelled(split),
    }


def _only(values: set[str | None]) -> str | None:
    """Return the value that all rows share, or None if they differ."""
    return values.pop() if len(values) == 1 else None


def _box_record(split: Split, rows: list[Row], convention: str) -> dict[str, Any] | None:
    """Return the `boxes` field of `Provenance`, which says how the answers write boxes. It is None without boxes."""
    parts = [(row, part) for row in rows for part in box_parts(row.turns)]
    if not parts:
        return None
    prompts = {row.question for row, part in parts if part.form == "list"}
    prompt = prompts.pop() if len(prompts) == 1 else None
    most = int(split.index.facts["labels"][split.numbers].max())
    forms = sorted({part.form for _, part in parts})
    numbers = sorted({len(box.corners) for _, part in parts for box in part.boxes})
    # This reads all rows and not the sample, because a single row can change both values.
    images, in_every_answer = set[int](), True
    for row in map(split.index.row, split.numbers):
        answers = [box_parts([turn]) for turn in row.turns if turn.role == "assistant" and turn.trained]
        images.update(box.image for answer in answers for part in answer for box in part.boxes)
        in_every_answer &= bool(answers) and all(answers)
    return {
        "convention": convention,
        "forms": forms,
        "numbers": numbers,
        "prompt": prompt,
        "most_tokens": most,
        "images": sorted(images),
        "in_every_answer": in_every_answer,
    }


class ProvenanceWriter(Callback):
    """Writes `sources.json` and `split.json` on rank 0 when training starts."""

    def __init__(self, run: RunFolder, data: FinetuneDataModule) -> None:
        self._run = run
        spec, (train, validation), settings = data.encoder.spec, data.splits, data.settings
        self._split = _split_record(data)
        trained_on = sorted(self._split.trained.link_names)
        is_drawn = train.drawn is not None
        held_out = row_digests(validation) if validation and is_drawn else None
        defaults = _prompt_defaults(train, data.encoder)
        defaults["rows_digest"] = train.index.summary["digest"]
        start = settings.model.init_from
        # A model that has learnt boxes in the starting run still writes them, even if these rows have none.
        if start and not settings.objective.needs.is_supervised and not defaults["boxes"]:
            boxes = InitSource.find(start).sources.get("boxes")
            defaults["boxes"] = boxes and boxes | {"in_every_answer": False}
        earlier = Provenance.read(run) if settings.checkpoint.resume else None
        defaults["chosen_on"] = earlier and earlier.chosen_on  # a run that `tune` has chosen stays so when it goes on
        self._sources = Provenance(
            str(Path.cwd()), weights_signature(spec), trained_on, spec.commit, held_out, **defaults
        )

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._split.write(self._run.path)
        write_json(self._run.path / SOURCES, {"format_version": FORMAT_VERSION, **asdict(self._sources)})
