"""Lists the flags that save memory. `check` tries them, and a run that is out of memory suggests them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vlm_finetune.commands.check.memory import chooses_checkpointing
from vlm_finetune.config import Settings

FEWEST_IMAGE_TOKENS = 64
NODE_DEVICES = 8


@dataclass(frozen=True)
class Remedy:
    """Represents one way to save memory, as the flags that a user would pass."""

    flags: str
    settings: dict[str, Any]
    """The settings that the flags change, by path."""
    harm: str | None = None
    """Why the loss changes, or None if it stays the same."""

    def __str__(self) -> str:
        return f"{self.flags} ({self.harm or 'the loss stays the same'})"


def memory_remedies(settings: Settings, half: str | None, device: str, image_budget: int) -> Iterator[list[Remedy]]:
    """Yield the remedies that apply to this run, with the least harmful first.

    Each item lists the forms of one remedy, from the mildest to the strongest. `half` is the 16-bit precision to offer,
    or None to offer none.
    """
    model, trainer, optimizer, mbs = settings.model, settings.trainer, settings.optimizer.kind, settings.data.mbs
    if settings.fast.plain:
        yield [Remedy("dropping --plain", {"fast.plain": False})]
    if mbs != 1:
        yield [Remedy(f"--mbs {rows}", {"data.mbs": rows}) for rows in _halves(mbs or 2, 1)]
    if not (model.gradient_checkpointing or chooses_checkpointing(settings, device)):
        yield [Remedy("--gradient-checkpointing", {"model.gradient_checkpointing": True})]
    if settings.fast.keep_gathered:
        yield [Remedy("--set fast.keep_gathered=false", {"fast.keep_gathered": False})]
    if not (model.use_8bit or model.device_map) and optimizer.works_on_shards:
        yield _sharding(settings)
    if half:
        harm = "arithmetic is in 16 bits" + (", in which some models overflow" if half == "fp16" else "")
        yield [Remedy(f"--precision {half}", {"model.precision": half}, harm)]
    may_round_state = not (trainer.shards or optimizer.needs_bitsandbytes or settings.optimizer.factory)
    if model.full and may_round_state:
        yield [_rounded_state("paged_adamw_8bit")]
    if model.full and not model.freeze_vision and not model.train_vision:
        yield [Remedy("--freeze-vision", {"model.freeze_vision": True}, "the vision side is not trained")]
    if model.train_vision and not model.full and not model.init_from:
        yield [Remedy("dropping --train-vision", {"model.train_vision": False}, "the tower is not trained")]
    if model.train_vision_layers and not model.init_from:
        yield [Remedy("--train-vision-layers 0", {"model.train_vision_layers": 0}, "the tower is not trained")]
    if smaller := list(_smaller_weights(settings)):
        yield smaller
    if not model.nested_quant and model.use_4bit:
        yield [Remedy("--set model.nested_quant=true", {"model.nested_quant": True}, "the 4-bit scales are rounded")]
    if not model.full and may_round_state:
        yield [_rounded_state("adamw_8bit")]
    if budgets := _halves(image_budget, FEWEST_IMAGE_TOKENS):
        harm = "images lose detail"
        yield [Remedy(f"--max-image-tokens {limit}", {"model.max_image_tokens": limit}, harm) for limit in budgets]


def _rounded_state(name: str) -> Remedy:
    return Remedy(f"--set optimizer.name={name}", {"optimizer.name": name}, "the optimizer's state is rounded")


def _sharding(settings: Settings) -> list[Remedy]:
    """Return the ways to shard the weights over more devices, or over more nodes if one node has no more devices."""
    trainer = settings.trainer
    flag, strategy = ("", {}) if trainer.shards else ("--strategy fsdp2 ", {"trainer.strategy": "fsdp2"})
    first = trainer.devices * (2 if trainer.shards or trainer.world_size == 1 else 1)
    counts = [count for count in (first, 2 * first, 4 * first) if count <= NODE_DEVICES]
    if not counts:
        nodes = trainer.num_nodes * (2 if trainer.shards else 1)
        return [Remedy(f"{flag}--num-nodes {nodes}", strategy | {"trainer.num_nodes": nodes})]
    return [Remedy(f"{flag}--devices {count}", strategy | {"trainer.devices": count}) for count in counts]


def _smaller_weights(settings: Settings) -> Iterator[Remedy]:
    """Yield the ways to make the weights smaller: LoRA in place of --full, and then 4-bit weights."""
    model = settings.model
    if model.full and model.init_from:  # The earlier run decides which adapter is possible, if any.
        return
    if model.full:
        yield Remedy("dropping --full", {"model.full": False}, "only a LoRA adapter is trained")
    if not model.use_4bit and settings.trainer.strategy != "deepspeed":
        old = "--full" if model.full else model.quantisation_flag
        changes = {"model.use_4bit": True} | ({"model.full": False, "model.use_8bit": False} if old else {})
        harm = ("only a LoRA adapter is trained, and " if model.full else "") + "the frozen weights are rounded"
        yield Remedy("--use-4bit" + (f" in place of {old}" if old else ""), changes, harm)


def _halves(number: int, least: int) -> list[int]:
    """Return half of the number, a quarter of it and so on, down to `least`."""
    half = max(number // 2, least)
    return [half, *_halves(half, least)] if number > least else []
