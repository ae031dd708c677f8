"""Builds the plan: a table that says what a run is about to do. No weights are loaded for it."""

from collections.abc import Iterable, Iterator

import torch
from torch import nn

from vlm_finetune.commands.check.boxes import box_warnings, refuse_wrong_scale
from vlm_finetune.commands.check.display import store_in_words
from vlm_finetune.commands.check.notes import (
    data_notes,
    group_warnings,
    model_notes,
    speed_notes,
    start_facts,
    upload_facts,
)
from vlm_finetune.commands.check.overlap import overlap_facts
from vlm_finetune.commands.check.room import strategy_notes
from vlm_finetune.commands.check.shapes import Shapes, count_parameters
from vlm_finetune.commands.check.statistics import mix_statistics, share_in_words, user_code_names
from vlm_finetune.commands.check.workload import estimate_image_work
from vlm_finetune.config import Settings
from vlm_finetune.config.mix import mix_components, weights_of
from vlm_finetune.config.settings import DECLARED
from vlm_finetune.data.fitted_images import FittedImages
from vlm_finetune.data.sources import BUILTINS
from vlm_finetune.data.splits import Split
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.engine.fast_path import candidate_parts
from vlm_finetune.models.devices import device_type, first_device, total_bytes
from vlm_finetune.models.precision import choose_precision, precision_name
from vlm_finetune.training.optimization import describe_optimization
from vlm_finetune.utils.terminal import counted, visible

Fact = tuple[str, str]
"""One line of the plan, as its label and its text."""


def plan_facts(
    data: FinetuneDataModule, outline: nn.Module, device: str | None = None, gpu_gb: float | None = None
) -> list[Fact]:
    """Return the lines of the plan. `outline` is the model on the meta device, with its adapter."""
    settings, spec, train = data.settings, data.encoder.spec, data.splits[0]
    refuse_wrong_scale(train, spec, settings.data)
    trainer = settings.trainer
    device = device or device_type(trainer.accelerator)
    total, trainable = count_parameters(outline)
    dtype, reason = choose_precision(settings.model.precision, device, spec.config)
    gpu_bytes = gpu_gb * 10**9 if gpu_gb else 0
    if not gpu_gb and device == "cuda" and torch.cuda.is_available():
        gpu_bytes = total_bytes(first_device("gpu"))
    shapes = Shapes(outline, data.encoder, settings)
    epochs = data.total_steps / data.sampler.steps_per_epoch
    steps = f"{data.total_steps:,} of {counted(data.sampler.batch_size, settings.objective.needs.unit)}"
    strategy = f", {trainer.strategy_name}" if trainer.strategy_name else ""
    return [
        ("Model", f"{settings.model.name} ({spec.config.model_type})"),
        *_printable(start_facts(spec, settings, outline)),
        *_dataset_facts(data),
        *_printable(overlap_facts(data)),
        *_padding_facts(data),
        *_video_facts(data),
        ("Trainable", f"{trainable:,} of {total:,} parameters ({trainable / total:.2%}), {_method(settings)}"),
        *_vision_facts(data, shapes, dtype.itemsize),
        *_printable(settings.objective.describe()),
        *_printable(_user_code_facts(settings)),
        ("Steps", f"{steps}, {epochs:.3g} epoch(s), {describe_optimization(outline, settings, data.total_steps)}"),
        *_rule_facts(settings),
        ("Devices", f"{trainer.world_size} x {device}{strategy}"),
        ("Precision", f"{precision_name(dtype)}, since {reason}"),
        *upload_facts(settings),
        *(("Warning", visible(warning)) for warning in (*box_warnings(train, spec), *group_warnings(data))),
        *(("Note", note) for note in data_notes(data)),
        *(("Note", note) for note in model_notes(spec, settings, outline)),
        *(("Note", note) for note in speed_notes(data, device)),
        *(("Note", note) for note in (strategy_notes(data, shapes, gpu_bytes) if gpu_bytes else ())),
    ]


def _printable(facts: Iterable[Fact]) -> list[Fact]:
    """Return the facts with their control characters made visible, because they may quote the user's data."""
    return [(label, visible(text)) for label, text in facts]


def _dataset_facts(data: FinetuneDataModule) -> Iterator[Fact]:
    """Yield the lines about each dataset. In a mix, they stand under a heading with that dataset's share."""
    train, validation = data.splits
    shares = mix_statistics(data)
    if shares:
        basis = "weights" if weights_of(data.settings.data) else "sizes"
        yield "Mix", f"{_size(train)} from {len(shares)} datasets, in proportion to their {basis}"
    for dataset in mix_components(data.settings.data):
        part = train.parts[dataset.name]
        facts = [("Rows", f"{_size(part)} from {_origin(part, dataset.data.dataset)}"), *_recognised(part)]
        if validation:
            facts += _validation_facts(validation.parts.get(dataset.name), part)
        if not shares:
            yield from facts
            continue
        if dataset.data.prompt is not None:
            facts.append(("Prompt", visible(repr(dataset.data.prompt))))
        yield "Dataset", share_in_words(dataset.name, shares[dataset.name])
        yield from (("", f"{label}: {text}") for label, text in facts)


def _size(split: Split) -> str:
    """Return the split's numbers of rows and of images, in words."""
    return f"{counted(len(split), 'row')} about {counted(len(split.distinct_images()), 'image')}"


def _origin(split: Split, name: str | None) -> str:
    """Return the name of the split's dataset, with its format unless it is a built-in dataset."""
    summary = split.index.summary
    return f"{name}" if name in BUILTINS else f"{summary['source']} ({summary['format']})"


def _recognised(split: Split) -> Iterator[Fact]:
    """Yield what the scan guessed about a dataset: its layouts and columns, and the folder of its images."""
    summary, pieces = split.index.summary, []
    for name, layout in summary["layouts"].items():
        row_count = f" in {counted(layout['rows'], 'row')}" if len(summary["layouts"]) > 1 else ""
        pieces.append(f"{name} ({', '.join(layout['columns'])}){row_count}")
    if summary["unread_columns"]:
        pieces.append(f"ignored, not read: {', '.join(summary['unread_columns'])}")
    yield "Layout", visible("; ".join(pieces))
    if summary["image_roots"]:
        yield "Image root", ", ".join(summary["image_roots"])


def _validation_facts(validation: Split | None, train: Split) -> Iterator[Fact]:
    """Yield the lines about one dataset's validation rows, without repeating what was said of its training rows."""
    if not validation:
        yield "Validation", "none"
    elif validation.index.folder == train.index.folder:
        yield "Validation", _size(validation)
    else:
        yield "Validation", f"{_size(validation)} from {_origin(validation, None)}"
        yield from (fact for fact in _recognised(validation) if fact not in set(_recognised(train)))


def _padding_facts(data: FinetuneDataModule) -> Iterator[Fact]:
    counts = FittedImages.stored_in(data.encoder.spec.processor)
    if counts and counts.padded:
        images = f"{counts.padded:,} of {counted(counts.total, 'training image')}"
        yield "Padding", f"{images}, which the processor would distort (model.max_stretch); later commands pad too"


def _rule_facts(settings: Settings) -> Iterator[Fact]:
    """Yield a line with the values that the rules have chosen, as the flags that would give them."""
    flags = [f"{DECLARED[path].about.flag or '--' + path}={value:g}" for path, value in settings.chosen_by_rule.items()]
    if flags:
        yield "Chosen", f"{' '.join(flags)}, by the rules for this data and model"


def _video_facts(data: FinetuneDataModule) -> Iterator[Fact]:
    if data.encoder.meets_clips:
        how = "through the model's video processor" if data.encoder.video_tokens else "as images, without their times"
        yield "Video", f"up to {counted(data.settings.data.video_frames, 'frame')} a clip (--video-frames), {how}"


def _vision_facts(data: FinetuneDataModule, shapes: Shapes, itemsize: int) -> Iterator[Fact]:
    """Yield a line if only the end of the vision side is trained. The features stored before it are large."""
    if shapes.cut is None:
        return
    layers = len(shapes.cut.tail_blocks)
    text = "trains the connector" + (f" and {counted(layers, 'layer')} at the end of the tower" if layers else "")
    path = candidate_parts(data.encoder.spec, data.settings, shapes.trains_whole_tower)
    store = estimate_image_work(data, shapes, path, itemsize).store if "vision_cache" in path else None
    yield "Vision", f"{text}, from stored features: {store_in_words(store)}" if store and store["images"] else text


def _user_code_facts(settings: Settings) -> Iterator[Fact]:
    if names := user_code_names(settings):
        yield "Your code", ", ".join(f"{path} is {name}" for path, name in names.items())


def _method(settings: Settings) -> str:
    """Return how the model is trained, such as "LoRA rank 16 on nf4 weights"."""
    model = settings.model
    if model.full:
        return "no adapter"
    lora = f"LoRA rank {settings.lora.rank}"
    if model.use_4bit:
        return f"{lora} on {model.quant_type} weights"
    return f"{lora} on int8 weights" if model.use_8bit else lora
