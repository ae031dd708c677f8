"""What a run is about to do, worked out without loading weights."""

from collections.abc import Iterator

from torch import nn

from vlm_finetune.commands.check.boxes import box_warnings
from vlm_finetune.commands.check.notes import model_notes, start_facts, upload_facts
from vlm_finetune.commands.check.overlap import overlap_facts
from vlm_finetune.commands.check.shapes import count_parameters
from vlm_finetune.commands.check.statistics import mix_statistics, share_in_words
from vlm_finetune.config import Settings
from vlm_finetune.config.mix import mix_components, weights_of
from vlm_finetune.data.sources import BUILTINS
from vlm_finetune.data.splits import Split
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.models.devices import device_type
from vlm_finetune.models.precision import choose_precision, precision_name
from vlm_finetune.runs.folder import SKIPPED_ROWS
from vlm_finetune.utils.terminal import counted, visible

SLOW_ON_CPU_TOKENS = 256
_UNITS = {"sft": "row", "dpo": "pair", "grpo": "prompt"}


def plan_facts(data: FinetuneDataModule, outline: nn.Module, device: str | None = None) -> list[tuple[str, str]]:
    settings, spec, (train, validation) = data.settings, data.encoder.spec, data.splits
    trainer, device = settings.trainer, device or device_type(settings.trainer.accelerator)
    total, trainable = count_parameters(outline)
    dtype, reason = choose_precision(settings.model.precision, device, spec.config)
    epochs, unit = data.total_steps / data.sampler.steps_per_epoch, _UNITS[settings.objective.name]
    facts = [
        ("Model", f"{settings.model.name} ({spec.config.model_type})"),
        *((label, visible(text)) for label, text in start_facts(spec, settings, outline)),
        *(_mix(data) if train.parts else _rows(train, validation, settings.data.dataset)),
        *((label, visible(text)) for label, text in overlap_facts(data)),
        *_video(data),
        (
            "Trainable",
            f"{trainable:,} of {total:,} parameters ({trainable / total:.2%}), {_method(settings)}",
        ),
        *_objective(settings),
        (
            "Steps",
            f"{data.total_steps:,} of {counted(settings.data.gbs, unit)}, {epochs:.3g} epoch(s), "
            f"learning rate {settings.learning_rate:g}",
        ),
        (
            "Devices",
            f"{trainer.world_size} x {device}" + (f", {trainer.strategy_name}" if trainer.strategy_name else ""),
        ),
        ("Precision", f"{precision_name(dtype)}, since {reason}"),
        *upload_facts(settings),
    ]
    facts += [("Warning", visible(warning)) for warning in (*box_warnings(train, spec), *_group_warnings(data))]
    return facts + [
        ("Note", note) for note in (*_data_notes(data), *model_notes(spec, settings, outline), *_notes(data, device))
    ]


def _rows(train: Split, validation: Split | None, name: str | None) -> Iterator[tuple[str, str]]:
    yield "Rows", f"{_size(train)} from {_origin(train, name)}"
    yield from _recognised(train)
    yield from _validation(validation, train) if validation else ()


def _mix(data: FinetuneDataModule) -> Iterator[tuple[str, str]]:
    train, validation = data.splits
    by = "weights" if weights_of(data.settings.data) else "sizes"
    yield "Mix", f"{_size(train)} from {len(train.parts)} datasets, in proportion to their {by}"
    for name, figures in mix_statistics(data).items():
        yield "Dataset", share_in_words(name, figures)
        own = validation.parts.get(name) if validation else None
        facts = list(_rows(train.parts[name], own, figures["dataset"]))
        facts += [("Validation", "none")] * bool(validation and not own)
        facts += [("Prompt", visible(repr(figures["prompt"])))] * (figures["prompt"] is not None)
        yield from (("", f"{label}: {text}") for label, text in facts)


def _size(split: Split) -> str:
    return f"{counted(len(split), 'row')} about {counted(len(split.distinct_images()), 'image')}"


def _origin(split: Split, name: str | None) -> str:
    summary = split.index.summary
    return f"{name}" if name in BUILTINS else f"{summary['source']} ({summary['format']})"


def _recognised(split: Split) -> Iterator[tuple[str, str]]:
    summary = split.index.summary
    layouts = [
        f"{name} ({', '.join(layout['columns'])})"
        + (f" in {counted(layout['rows'], 'row')}" * (len(summary["layouts"]) > 1))
        for name, layout in summary["layouts"].items()
    ]
    unread = [f"ignored, not read: {', '.join(summary['unread_columns'])}"] if summary["unread_columns"] else []
    yield "Layout", visible("; ".join(layouts + unread))
    if summary["image_roots"]:
        yield "Image root", ", ".join(summary["image_roots"])


def _validation(validation: Split, train: Split) -> Iterator[tuple[str, str]]:
    if validation.index.folder == train.index.folder:
        yield "Validation", _size(validation)
        return
    yield "Validation", f"{_size(validation)} from {_origin(validation, None)}"
    yield from (fact for fact in _recognised(validation) if fact not in set(_recognised(train)))


def _objective(settings: Settings) -> Iterator[tuple[str, str]]:
    own = settings.objective
    if own.name == "dpo":
        added = f", and {own.sft_weight:g} of the supervised loss" * bool(own.sft_weight)
        yield "Objective", f"DPO against the starting model, {own.dpo_loss} loss, beta {own.effective_beta:g}{added}"
    elif own.name == "grpo":
        drawn = f"{own.generations} answers of up to {own.max_new_tokens} tokens at temperature {own.temperature:g}"
        yield "Objective", f"GRPO, {drawn}, KL weight {own.effective_beta:g}"
        yield "Reward", visible(" + ".join(f"{each.weight:g} x {each.source}" for each in own.named_rewards))


def _method(settings: Settings) -> str:
    model = settings.model
    if model.full:
        return "no adapter"
    base = f" on {model.quant_type} weights" if model.use_4bit else " on int8 weights" if model.use_8bit else ""
    return f"LoRA rank {settings.lora.rank}{base}"


def _group_warnings(data: FinetuneDataModule) -> Iterator[str]:
    train = data.splits[0]
    for dataset, part in zip(mix_components(data.settings.data), train.parts.values() or [train], strict=True):
        column = dataset.data.group_column
        if column and len(ungrouped := part.index.rows_without_group()):
            yield (
                f"--group-column {column} is missing or empty in {counted(len(ungrouped), 'row')} of "
                f"{part.index.summary['source']}, first at {part.index.row(ungrouped[0]).location}. "
                "Only their images or their prompt link such rows to others."
            )


def _data_notes(data: FinetuneDataModule) -> Iterator[str]:
    parts = [part for split in data.splits if split is not None for part in split.parts.values() or [split]]
    summaries = {part.index.folder: part.index.summary for part in parts}
    for summary in summaries.values():
        source = summary["source"]
        if summary["bad_rows"] and data.settings.data.skip_bad_rows:
            yield f"Skipped: {counted(summary['bad_rows'], 'bad row')} of {source}. A run lists them in {SKIPPED_ROWS}."
        if summary["truncated_rows"]:
            yield f"Truncated: {counted(summary['truncated_rows'], 'row')} of {source}."
        if summary["unused_predictions"]:
            yield (
                f"In {counted(summary['unused_predictions'], 'row')} of {source}, the prediction differs from the "
                "answer. The answer is used; to use the prediction, pass --answer-column prediction."
            )


def _video(data: FinetuneDataModule) -> Iterator[tuple[str, str]]:
    if data.encoder.meets_clips:
        how = "through the model's video processor" if data.encoder.video_tokens else "as images, without their times"
        yield "Video", f"up to {counted(data.settings.data.video_frames, 'frame')} a clip (--video-frames), {how}"


def _notes(data: FinetuneDataModule, device: str) -> Iterator[str]:
    settings, train = data.settings, data.splits[0]
    ranks, rows = settings.trainer.world_size, min(settings.data.gbs, len(train))
    if rows < ranks:
        yield f"A step has {counted(rows, 'row')}, so {ranks - rows} of the {ranks} devices will idle. Raise --gbs."
    images, budget = data.encoder.image_tokens, settings.model.max_image_tokens
    if images is None or not len(train.distinct_images()):
        return
    if data.encoder.meets_clips and data.encoder.video_tokens:
        return  # a frame has no tiles
    largest = images.most_per_image()
    if largest > budget:
        yield f"This model cannot go below {largest} tokens an image, which is over --max-image-tokens {budget}."
    elif device == "cpu" and largest > SLOW_ON_CPU_TOKENS:
        yield f"An image takes up to {largest} tokens, which is slow on a CPU. Try --max-image-tokens 64."
