"""The LightningDataModule."""

import json
import signal
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from lightning import LightningDataModule
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy
from torch.utils.data import DataLoader, DistributedSampler

from vlm_finetune.config import Settings
from vlm_finetune.data.batch import BatchPlan, Collator, MicroBatch
from vlm_finetune.data.collate import StockCollator
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.index.row_index import Numbers
from vlm_finetune.data.largest_pass import largest_pass
from vlm_finetune.data.partition import Group, PassLimits
from vlm_finetune.data.processor_trial import tried_encoder
from vlm_finetune.data.sampler import StepSampler
from vlm_finetune.data.splits import Limits, Split, load_splits
from vlm_finetune.data.steps import Placement, StepDataset, foreseen_passes
from vlm_finetune.models.devices import device_type
from vlm_finetune.models.precision import compute_dtype
from vlm_finetune.models.spec import load_spec
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import write_atomically

PASS_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 8192}
_LONG_ROW_QUANTILE = 0.9  # a few outliers, which a short run may never reach, must not enlarge every pass
GPU_WORKERS = 4


class FinetuneDataModule(LightningDataModule):
    """Each batch is this rank's share of one optimizer step, divided into forward passes."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        settings.validate()
        self.settings = settings
        self._own_plan = BatchPlan()

    @cached_property
    def encoder(self) -> RowEncoder:
        encoder = tried_encoder(load_spec(self.settings.model), self.settings.data.train_on, self.settings.fast.plain)
        if self.settings.objective.needs.generates:
            encoder.trained_to_reason = self.settings.objective.reasoning
        return encoder

    @cached_property
    def splits(self) -> tuple[Split, Split | None]:
        """The training rows, and the validation rows if there are any."""
        return load_splits(self.encoder, self.settings, self._limits)

    @property
    def plan(self) -> BatchPlan:
        """That of the Trainer's module, if it has one."""
        return getattr(self.trainer and self.trainer.lightning_module, "batch_plan", self._own_plan)

    @property
    def pass_tokens(self) -> int | None:
        return self.plan.pass_tokens or self._own_plan.pass_tokens

    @pass_tokens.setter
    def pass_tokens(self, tokens: int | None) -> None:
        self._own_plan = replace(self._own_plan, pass_tokens=tokens)

    @property
    def sampler(self) -> StepSampler:
        return self.splits[0].sampler(self.settings, self.plan.fits_groups)

    @property
    def total_steps(self) -> int:
        return self.sampler.total_steps(*self._limits)

    @property
    def _limits(self) -> Limits:
        """Those of the Trainer once there is one, and those of the settings until then."""
        if self.trainer is None:
            return self.settings.trainer.max_steps, self.settings.trainer.epoch_limit
        steps, epochs = max(self.trainer.max_steps, 0), max(self.trainer.max_epochs or 0, 0)
        if not steps and not epochs:
            raise UserError("The learning-rate schedule needs an end. Give the Trainer max_steps or max_epochs.")
        return steps, epochs

    def save_skipped_rows(self, path: Path) -> None:
        """List the rows that `data.skip_bad_rows` left out, if there are any, in a JSON Lines file."""
        problems = (problem for split in self.splits if split is not None for problem in split.problems())
        if lines := "".join(json.dumps(asdict(problem)) + "\n" for problem in problems):
            write_atomically(path, lines.encode())

    def prepare_data(self) -> None:
        _ = self.splits

    def setup(self, stage: str) -> None:
        """A `FinetuneModule` arranges all this itself. A module of the user's own relies on it being done here."""
        if self.trainer is not None and self.plan is self._own_plan:
            self.trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]
            sharded = isinstance(self.trainer.strategy, ModelParallelStrategy | DeepSpeedStrategy)
            self._own_plan = replace(self._own_plan, in_lockstep=sharded)

    def on_exception(self, exception: BaseException) -> None:
        # During validation Lightning would leave the training loader's processes, and Python wait for them at exit.
        if self.trainer is not None:
            self.trainer.fit_loop.teardown()

    def use_collator(self, collator: Collator, packed: bool, shares_prefixes: bool) -> None:
        """For a module without a `batch_plan`, as is `keep_order`."""
        self._own_plan = replace(self._own_plan, collator=collator, packed=packed, shares_prefixes=shares_prefixes)

    def keep_order(self, fits_groups: bool) -> None:
        self._own_plan = replace(self._own_plan, fits_groups=self.settings.data.resumed_order(fits_groups))

    def pass_limits(self, device: str, packed: bool = False, shares_prefixes: bool = False) -> PassLimits:
        data, mixes = self.settings.data, self.encoder.spec.family.mixes_image_and_text_rows
        tokens = data.micro_batch_tokens or (None if data.mbs else self.usual_pass_tokens(device))
        objective = self.settings.objective
        group = Group(objective.generations, objective.max_new_tokens) if objective.needs.generates else None
        return PassLimits(data.mbs, tokens, packed, shares_prefixes, mixes, group)

    def usual_pass_tokens(self, device: str) -> int:
        """Long rows have to fit anyway. With some room beside one, rows about a large image still share it."""
        train = self.splits[0]
        long_row = int(np.quantile(train.index.facts["tokens"][train.numbers], _LONG_ROW_QUANTILE))
        return max(PASS_TOKENS[device], long_row + PASS_TOKENS[device] // 4)

    def largest_pass(self, tokens: int | None = None) -> tuple[MicroBatch, int]:
        """Of all ranks, under this budget or else the plan's, with the tokens that it counts against it."""
        dataset = self._dataset(self.splits[0], self.sampler.rows_of, tokens)
        members = largest_pass(dataset.index, self.sampler, self.total_steps, dataset.placement.ranks, dataset.limits)
        rows, cost = max(foreseen_passes(dataset.index, members, self.encoder, dataset.limits), key=itemgetter(1))
        return dataset.collator(rows), cost

    def train_dataloader(self) -> DataLoader[Any]:
        """The steps from the one reached to the end of its epoch."""
        per_epoch, first = self.sampler.steps_per_epoch, self.trainer.global_step if self.trainer else 0
        steps = range(first, min((first // per_epoch + 1) * per_epoch, self.total_steps))
        dataset = replace(self._dataset(self.splits[0], self.sampler.rows_of), last_use=self._last_use)
        return self._loader(dataset, steps)

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        validation, size = self.splits[1], self.settings.data.gbs
        if validation is None:
            return []
        steps = []
        for numbers in validation.by_dataset():  # a step is of one dataset, so that each gets its own figures
            by_image = numbers[np.argsort(validation.index.leading_images(numbers), kind="stable")]
            steps += [by_image[start : start + size] for start in range(0, len(by_image), size)]
        return self._loader(self._dataset(validation, steps.__getitem__), range(len(steps)))

    @property
    def _device_type(self) -> str:
        if self.trainer is None:
            return device_type(self.settings.trainer.accelerator)
        return self.trainer.strategy.root_device.type

    @cached_property
    def _last_use(self) -> Numbers:
        index, per_epoch = self.splits[0].index, self.sampler.steps_per_epoch
        last_use = np.full(index.summary["images"], -1)
        last_epoch = (self.total_steps - 1) // per_epoch
        for epoch in range(
            max(last_epoch - self.sampler.epochs_for_all, 0), last_epoch + 1
        ):  # every image recurs until then
            images, places = index.images_of(self.sampler.order(epoch))
            steps = epoch * per_epoch + places // self.sampler.batch_size
            np.maximum.at(last_use, images[steps < self.total_steps], steps[steps < self.total_steps])
        return last_use

    def _dataset(self, split: Split, rows_of: Any, tokens: int | None = None) -> StepDataset:
        trainer, plan, device = self.trainer, self.plan, self._device_type
        limits = self.pass_limits(device, plan.packed, plan.shares_prefixes)
        limits = replace(limits, tokens=tokens or self.pass_tokens or limits.tokens)
        placement = Placement(trainer.global_rank, trainer.world_size, plan.in_lockstep) if trainer else Placement()
        dtype = compute_dtype(self.settings.model.precision, device, self.encoder.spec.config)
        collator = plan.collator or StockCollator(self.encoder, dtype)
        return StepDataset(split.index, rows_of, self.encoder, collator, limits, placement)

    def _loader(self, dataset: StepDataset, steps: range) -> DataLoader[Any]:
        on_gpu, workers = self._device_type == "cuda", self.settings.data.workers
        return DataLoader(
            dataset,
            batch_size=None,
            sampler=_Steps(steps),
            num_workers=GPU_WORKERS * on_gpu if workers is None else workers,
            pin_memory=on_gpu,
            worker_init_fn=_leave_signals_to_the_trainer,
        )


class _Steps(DistributedSampler[int]):
    """Every rank takes every step. Being a DistributedSampler stops Lightning from dealing them out."""

    def __init__(self, steps: range) -> None:
        self._steps = steps

    def __iter__(self) -> Iterator[int]:
        return iter(self._steps)

    def __len__(self) -> int:
        return len(self._steps)


def _leave_signals_to_the_trainer(_: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach loader processes too, which must outlive the last checkpoint."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
