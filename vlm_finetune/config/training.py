"""The optimizer, the schedule, the Trainer and checkpoints."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

from vlm_finetune.config.optimizers import OPTIMIZERS, SYNONYMS, OptimizerKind
from vlm_finetune.config.section import NOTHING, RESUME, OpenSection, Section, setting

DEFAULT_EPOCHS = 3


@dataclass(kw_only=True, slots=True)
class OptimizerSettings(OpenSection):
    """Any other argument of the optimizer's class can be set beside these."""

    extra_affects = NOTHING
    name: Literal[*OPTIMIZERS, *SYNONYMS] = setting(  # type: ignore[valid-type]
        "adamw", "The optimizer", RESUME, saved_as=("optimizer.name", "canonical_name")
    )
    lr: float | None = setting(
        None,
        "Peak learning rate; by default 2e-4, or 2e-5 with --full. For DPO and GRPO, 2e-5, or 1e-6 with --full",
        NOTHING,
        "--lr",
        minimum=0,
        below=float("inf"),
    )
    weight_decay: float = setting(0.0, "Weight decay", NOTHING, minimum=0)
    factory: Callable[..., Any] | None = setting(
        None, "Your function that makes the optimizer from a list of parameter groups", RESUME, is_code=True
    )

    @property
    def canonical_name(self) -> str:
        return SYNONYMS.get(self.name, self.name)

    @property
    def kind(self) -> OptimizerKind:
        # Validation reads the class's arguments even where it is about to refuse the name.
        return OPTIMIZERS.get(self.canonical_name, OPTIMIZERS["adamw"])

    def upstream(self) -> Callable[..., Any]:
        return getattr(import_module(self.kind.module), self.kind.class_name)

    def reserved(self) -> dict[str, str]:
        return {"params": "lora.targets"}


@dataclass(kw_only=True, slots=True)
class ScheduleSettings(Section):
    name: Literal["linear", "cosine", "constant"] = setting(
        "linear", "How the learning rate decays after warm-up", NOTHING
    )
    warmup_steps: int = setting(0, "Steps over which the learning rate rises to its peak", NOTHING, minimum=0)
    warmup_fraction: float = setting(0.0, "The same, as a share of all steps", NOTHING, minimum=0, below=1)
    factory: Callable[..., Any] | None = setting(
        None,
        "Your function that makes the learning-rate scheduler from the optimizer and the number of steps",
        RESUME,
        is_code=True,
    )

    def conflicts(self) -> Iterator[str]:
        if self.warmup_steps and self.warmup_fraction:
            yield "schedule.warmup_steps and schedule.warmup_fraction both set the warm-up. Keep one."


@dataclass(kw_only=True, slots=True)
class TrainerSettings(OpenSection):
    """Any other argument of Lightning's `Trainer` can be set beside these."""

    extra_affects = NOTHING
    strategy: Literal["auto", "ddp", "fsdp2", "deepspeed"] = setting(
        "auto", "auto is one device, or DDP where there are several", NOTHING, "--strategy"
    )
    accelerator: Literal["auto", "gpu", "cpu", "mps"] = setting("auto", "The kind of device", NOTHING, "--accelerator")
    devices: int = setting(1, "Devices on each node; on a CPU, processes", NOTHING, "--devices", minimum=1)
    num_nodes: int = setting(1, "Machines", NOTHING, "--num-nodes", minimum=1)
    max_steps: int | None = setting(
        None, "Optimizer steps; alone, it repeats the data", NOTHING, "--max-steps", minimum=1, below=10**13
    )
    max_epochs: int | None = setting(
        None,
        f"Passes over the data; {DEFAULT_EPOCHS} unless --max-steps is given",
        NOTHING,
        "--epochs",
        minimum=1,
        below=10**9,
    )
    gradient_clip_val: float | None = setting(
        1.0, "Largest gradient norm; 0 or none turns clipping off", NOTHING, minimum=0
    )
    timeout_minutes: float = setting(
        30.0, "How long a rank waits for the others before the run fails", NOTHING, above=0
    )

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes

    @property
    def strategy_name(self) -> str | None:
        """What `auto` stands for. None for one device."""
        return self.strategy if self.strategy != "auto" else "ddp" if self.world_size > 1 else None

    @property
    def shards(self) -> bool:
        return self.strategy in ("fsdp2", "deepspeed")

    @property
    def epoch_limit(self) -> int | None:
        return self.max_epochs or (None if self.max_steps else DEFAULT_EPOCHS)

    def upstream(self) -> Callable[..., Any]:
        from lightning import Trainer

        return Trainer

    def reserved(self) -> dict[str, str]:
        return {
            "precision": "--precision",
            "accumulate_grad_batches": "--gbs and --mbs",
            "gradient_clip_algorithm": "trainer.gradient_clip_val, which clips by norm",
            "enable_checkpointing": "--disable-ckpt",
            "use_distributed_sampler": "--gbs; rows are always shared out among the ranks",
            "limit_train_batches": "--max-steps, or a slice such as --split 'train[:100]'",
            "limit_val_batches": "a slice such as --eval-split 'test[:100]'",
            "overfit_batches": "a slice such as --split 'train[:8]'",
            "reload_dataloaders_every_n_epochs": "--seed; rows are shuffled anew each epoch",
        }


@dataclass(kw_only=True, slots=True)
class CheckpointSettings(Section):
    every_steps: int | None = setting(None, "Save a checkpoint every N steps", NOTHING, "--save-every", minimum=1)
    every_minutes: float | None = setting(
        15.0, "Save a checkpoint when this long has passed without one", NOTHING, above=0
    )
    keep: int = setting(3, "How many of the newest checkpoints are kept, beside the best", NOTHING, minimum=1)
    disabled: bool = setting(False, "Save no checkpoints; the result is still saved", NOTHING, "--disable-ckpt")
    resume: bool = setting(False, "Continue the run in --output-dir, or start it if there is none", NOTHING, "--resume")
    result: Literal["auto", "best", "last"] = setting(
        "auto", "Whose weights the result holds; auto means the best with --monitor or --patience", NOTHING
    )
