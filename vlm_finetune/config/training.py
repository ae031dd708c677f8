"""Declares the settings of the optimizer, the schedule, the Trainer, checkpoints and the fast path."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal

from vlm_finetune.config.section import NOTHING, RESUME, OpenSection, Section, setting


@dataclass(frozen=True)
class OptimizerKind:
    """Says where the class of a built-in optimizer is, and which arguments it always gets."""

    module: str
    class_name: str
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def needs_bitsandbytes(self) -> bool:
        return self.module == "bitsandbytes.optim"

    @property
    def works_on_shards(self) -> bool:
        """Return whether the optimizer can update sharded weights.

        One that keeps its state by block or by row cannot.
        """
        return self.module == "torch.optim"


def _bitsandbytes(class_name: str) -> OptimizerKind:
    return OptimizerKind("bitsandbytes.optim", class_name)


OPTIMIZERS = {
    "adamw": OptimizerKind("torch.optim", "AdamW"),
    "adam": OptimizerKind("torch.optim", "Adam"),
    "sgd": OptimizerKind("torch.optim", "SGD"),
    "adagrad": OptimizerKind("torch.optim", "Adagrad"),
    "rmsprop": OptimizerKind("torch.optim", "RMSprop"),
    "adafactor": OptimizerKind(
        "transformers.optimization", "Adafactor", {"scale_parameter": False, "relative_step": False}
    ),
    "adamw_8bit": _bitsandbytes("AdamW8bit"),
    "paged_adamw_8bit": _bitsandbytes("PagedAdamW8bit"),
    "paged_adamw_32bit": _bitsandbytes("PagedAdamW32bit"),
    "lion_8bit": _bitsandbytes("Lion8bit"),
    "lion_32bit": _bitsandbytes("Lion32bit"),
    "paged_lion_8bit": _bitsandbytes("PagedLion8bit"),
    "paged_lion_32bit": _bitsandbytes("PagedLion32bit"),
}
"""The optimizers that `optimizer.name` takes, under the names that transformers' `--optim` gives them."""
SYNONYMS = {"adamw_torch": "adamw", "adamw_torch_fused": "adamw", "adamw_hf": "adamw", "adamw_bnb_8bit": "adamw_8bit"}


@dataclass(kw_only=True, slots=True)
class OptimizerSettings(OpenSection):
    """Contains the settings of the optimizer. Any other argument of the optimizer's class can be set beside these."""

    extra_affects = NOTHING
    name: Literal[*OPTIMIZERS, *SYNONYMS] = setting(  # type: ignore[valid-type]
        "adamw",
        "The optimizer, by the name that transformers gives it",
        RESUME,
        saved_as=("optimizer.name", "canonical_name"),
    )
    lr: float | None = setting(
        None,
        "The peak learning rate; by default it follows from the model's width and the kind of training",
        NOTHING,
        "--lr",
        minimum=0,
        below=float("inf"),
    )
    vision_lr: float | None = setting(
        None,
        "The peak learning rate of the vision tower and the connector; by default it follows --lr",
        NOTHING,
        "--vision-lr",
        minimum=0,
        below=float("inf"),
    )
    connector_lr_share: float = setting(
        0.1, "Without --vision-lr, the connector's learning rate beside LoRA, as a share of --lr", NOTHING, minimum=0
    )
    weight_decay: float = setting(0.0, "The optimizer's weight decay", NOTHING, minimum=0)
    factory: Callable[..., Any] | None = setting(
        None, "Your function that makes the optimizer from a list of parameter groups", RESUME, is_code=True
    )

    @property
    def canonical_name(self) -> str:
        return SYNONYMS.get(self.name, self.name)

    @property
    def kind(self) -> OptimizerKind:
        """Return the built-in optimizer that `name` stands for."""
        # Validation reads the class's arguments even where it is about to refuse the name.
        return OPTIMIZERS.get(self.canonical_name, OPTIMIZERS["adamw"])

    def upstream(self) -> Callable[..., Any]:
        return getattr(import_module(self.kind.module), self.kind.class_name)

    def reserved(self) -> dict[str, str]:
        return {"params": "lora.targets"}

    def conflicts(self) -> Iterator[str]:
        if self.factory is not None and self.canonical_name != "adamw":
            yield "optimizer.factory and optimizer.name both choose the optimizer. Keep one."


@dataclass(kw_only=True, slots=True)
class ScheduleSettings(Section):
    """Contains the settings of the learning-rate schedule."""

    name: Literal["linear", "cosine", "constant"] = setting(
        "linear", "How the learning rate decays after the warm-up", NOTHING
    )
    warmup_steps: int | None = setting(
        None, "The number of steps over which the learning rate rises to its peak", NOTHING, minimum=0
    )
    warmup_fraction: float | None = setting(
        None,
        "The length of the warm-up, as a share of all steps; by default a rule chooses it",
        NOTHING,
        minimum=0,
        below=1,
    )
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
    """Contains the settings of the devices and of the run's length.

    Any other argument of Lightning's `Trainer` can be set.
    """

    extra_affects = NOTHING
    strategy: Literal["auto", "ddp", "fsdp2", "deepspeed"] = setting(
        "auto",
        "How the devices share the work; auto means one device, or DDP if there are several",
        NOTHING,
        "--strategy",
    )
    accelerator: Literal["auto", "gpu", "cpu", "mps"] = setting(
        "auto", "The kind of device to run on", NOTHING, "--accelerator"
    )
    devices: int = setting(
        1, "The number of devices on each machine, or of processes on a CPU", NOTHING, "--devices", minimum=1
    )
    num_nodes: int = setting(1, "The number of machines", NOTHING, "--num-nodes", minimum=1)
    max_steps: int | None = setting(
        None,
        "The number of optimizer steps; without --epochs, the data is repeated as often as needed",
        NOTHING,
        "--max-steps",
        minimum=1,
        below=10**13,
    )
    max_epochs: int | None = setting(
        None,
        "The number of passes over the data; by default it follows from the rows, unless --max-steps is given",
        NOTHING,
        "--epochs",
        minimum=1,
        below=10**9,
    )
    gradient_clip_val: float | None = setting(
        1.0, "The norm to which gradients are clipped; 0 or none turns clipping off", NOTHING, minimum=0
    )
    timeout_minutes: float = setting(
        30.0, "How many minutes a rank waits for the others before the run fails", NOTHING, above=0
    )

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes

    @property
    def strategy_name(self) -> str | None:
        """Return the name of the strategy, with `auto` resolved. It is None for a plain run on one device."""
        if self.strategy != "auto":
            return self.strategy
        return "ddp" if self.world_size > 1 else None

    @property
    def shards(self) -> bool:
        """Return whether the strategy splits the weights among the ranks."""
        return self.strategy in ("fsdp2", "deepspeed")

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
    """Contains the settings that say when checkpoints are saved, and which weights become the run's result."""

    every_steps: int | None = setting(None, "Save a checkpoint every N steps", NOTHING, "--save-every", minimum=1)
    every_minutes: float | None = setting(
        15.0, "Save a checkpoint when this many minutes have passed without one", NOTHING, above=0
    )
    keep: int = setting(
        3, "How many of the newest checkpoints are kept, in addition to the best one", NOTHING, minimum=1
    )
    disabled: bool = setting(False, "Save no checkpoints; the result is still saved", NOTHING, "--disable-ckpt")
    resume: bool = setting(False, "Continue the run in --output-dir, or start it if there is none", NOTHING, "--resume")
    result: Literal["auto", "best", "last"] = setting(
        "auto",
        "Which step's weights become the result; auto means the best with --monitor or --patience, and else the last",
        NOTHING,
    )


@dataclass(kw_only=True, slots=True)
class FastSettings(Section):
    """Contains the switches for the optimizations of the fast path, and the settings of the cache."""

    plain: bool = setting(
        False, "Use transformers' stock forward pass, with padding and without any optimization", NOTHING, "--plain"
    )
    vision_cache: bool = setting(True, "Encode each distinct image only once", NOTHING)
    packing: bool = setting(True, "Run a micro-batch as one sequence, without padding", NOTHING)
    shared_prefix: bool = setting(True, "Compute a prefix that several rows share only once", NOTHING)
    sparse_logits: bool = setting(True, "Compute logits only for tokens that have a label, in chunks", NOTHING)
    shortcuts: bool = setting(True, "Use faster kernels that give the same results, such as fused LoRA layers", NOTHING)
    compile: bool = setting(False, "Apply torch.compile to the language model's MLPs and norms", NOTHING)
    keep_gathered: bool | None = setting(
        None, "Keep FSDP2's layers gathered between passes; by default as many as there is room for", NOTHING
    )
    cache_dir: str | None = setting(
        None, "The folder for stored vision features and indexes of rows", NOTHING, "--cache-dir DIR", is_path=True
    )
    cache_gb: float | None = setting(
        None,
        "The size limit of the cache in GB; by default 20 GB or half the free disk, whichever is less",
        NOTHING,
        minimum=0,
    )
