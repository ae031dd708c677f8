"""What a run is about to do, worked out without loading weights."""

from collections.abc import Iterator

from torch import nn

from vlm_finetune.data.datamodule import FinetuneDataModule
from vlm_finetune.data.splits import Split
from vlm_finetune.models.precision import compute_dtype, device_type, precision_name
from vlm_finetune.terminal import counted

SLOW_ON_CPU_TOKENS = 256


def plan_facts(data: FinetuneDataModule, outline: nn.Module) -> list[tuple[str, str]]:
    settings, spec, (train, validation) = data.settings, data.encoder.spec, data.splits
    trainer, device = settings.trainer, device_type(settings.trainer.accelerator)
    total = sum(parameter.numel() for parameter in outline.parameters())
    trainable = sum(parameter.numel() for parameter in outline.parameters() if parameter.requires_grad)
    strategy = trainer.strategy if trainer.strategy != "auto" else "ddp" if trainer.world_size > 1 else None
    epochs = data.total_steps / data.sampler.steps_per_epoch
    facts = [
        ("Model", f"{settings.model.name} ({spec.config.model_type})"),
        ("Rows", f"{_size(train)} from {settings.data.dataset}"),
        *([("Validation", _size(validation))] if validation else []),
        (
            "Trainable",
            f"{trainable:,} of {total:,} parameters ({trainable / total:.2%}), LoRA rank {settings.lora.rank}",
        ),
        (
            "Steps",
            f"{data.total_steps:,} of {counted(settings.data.gbs, 'row')}, {epochs:.3g} epoch(s), "
            f"learning rate {settings.learning_rate:g}",
        ),
        ("Devices", f"{trainer.world_size} x {device}" + (f", {strategy}" if strategy else "")),
        ("Precision", precision_name(compute_dtype(settings.model.precision, device))),
    ]
    return facts + [("Note", note) for note in _notes(data, device)]


def _size(split: Split) -> str:
    return f"{counted(len(split), 'row')} about {counted(len(split.distinct_images()), 'image')}"


def _notes(data: FinetuneDataModule, device: str) -> Iterator[str]:
    settings, train = data.settings, data.splits[0]
    ranks, rows = settings.trainer.world_size, min(settings.data.gbs, len(train))
    if rows < ranks:
        yield f"A step has {counted(rows, 'row')}, so {ranks - rows} of the {ranks} devices will idle. Raise --gbs."
    images, budget = data.encoder.image_tokens, settings.model.max_image_tokens
    if images is None or not len(train.distinct_images()):
        return
    largest = images.most_per_image()
    if largest > budget:
        yield f"This model cannot go below {largest} tokens an image, which is over --max-image-tokens {budget}."
    elif device == "cpu" and largest > SLOW_ON_CPU_TOKENS:
        yield f"An image takes up to {largest} tokens, which is slow on a CPU. Try --max-image-tokens 64."
