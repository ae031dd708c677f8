"""Defines `FinetuneDataModule`, the LightningDataModule. Each of its batches is one rank's share of one optimizer step.

A row goes through these stages. The paths are under `data/`.

1. Scan (`splits.py`): the dataset is read once, checked, and saved as an index with each row's token counts.
2. Sample (`sampler.py`): the seed and the step number decide which rows a step takes.
3. Divide (`partition.py`): those rows are divided among the ranks, and then into forward passes.
4. Encode and mask (`encoding/encoder.py`): the chat template is applied, and `RowEncoder.loss_mask` marks the tokens
   that carry loss. The prompt, the image tokens and their markers do not.
5. Collate (`collate.py`): the rows of a pass are padded, and their pixels are cast to the run's dtype, such as bf16.

A user's `data.collate_fn` replaces stages 4 and 5 (`custom_collate.py`). `steps.py` runs stages 3 to 5 for one step.
"""

import json
import signal
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from lightning import LightningDataModule
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy
from torch.utils.data import DataLoader, DistributedSampler

from vlm_finetune.config import Settings
from vlm_finetune.config.defaults import chosen_defaults, unchanged_choices, with_values
from vlm_finetune.data.augment import Augmentation, refuse_boxes
from vlm_finetune.data.batch import BatchPlan, MicroBatch
from vlm_finetune.data.collate import StockCollator, row_errors, tried_encoder
from vlm_finetune.data.custom_collate import CollateFnEncoder, collate_fn_conflicts
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.fitted_images import FittedImages
from vlm_finetune.data.index.row_index import Numbers
from vlm_finetune.data.partition import Group, PassLimits
from vlm_finetune.data.passes import foreseen_passes, largest_pass
from vlm_finetune.data.sampler import StepSampler
from vlm_finetune.data.splits import Limits, Split, load_splits
from vlm_finetune.data.steps import Placement, StepDataset, Visit
from vlm_finetune.models.devices import device_type
from vlm_finetune.models.precision import compute_dtype
from vlm_finetune.models.spec import load_spec
from vlm_finetune.utils.errors import UserError, raise_together
from vlm_finetune.utils.files import write_atomically

PASS_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 8192}
"""The usual number of tokens in one forward pass, by device type."""
GPU_WORKERS = 4
_LONG_ROW_QUANTILE = 0.9  # a few outliers, which a short run may never reach, must not enlarge every pass


class FinetuneDataModule(LightningDataModule):
    """Loads a run's dataset, and yields one `StepBatch` for each optimizer step.

    It knows nothing about the LightningModule. It makes stock padded batches until `use_plan` asks for another kind.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        settings.validate()
        raise_together(collate_fn_conflicts(settings))
        self.settings = settings
        self.plan = BatchPlan()

    def use_plan(self, plan: BatchPlan) -> None:
        """Make this kind of micro-batch from now on. `FinetuneModule` calls it once, before the first step."""
        self.plan = plan

    # The rows

    @cached_property
    def encoder(self) -> RowEncoder:
        """Return the object that turns a row into tokens and a loss mask.

        It has the model's processor, and no weights.
        """
        settings = self.settings
        if settings.data.collate_fn is not None:  # it gets the images as they are, so later commands must not pad them
            return CollateFnEncoder(load_spec(replace(settings.model, max_stretch=None)), settings.data.collate_fn)
        encoder = tried_encoder(load_spec(settings.model), settings.data.train_on, settings.fast.plain)
        if settings.objective.needs.generates:
            encoder.trained_to_reason = settings.objective.reasoning
        return encoder

    @cached_property
    def splits(self) -> tuple[Split, Split | None]:
        """Return the training rows, and the validation rows if there are any. The first use scans the dataset."""
        train, validation = load_splits(self.encoder, self._on_devices(self.settings), self._limits_of_trainer)
        if self._augmentation:
            refuse_boxes(map(train.index.row, train.numbers))
        if self.encoder.image_tokens and self.settings.data.collate_fn is None:
            FittedImages.of(train, self.encoder).store_in(self.encoder.spec.processor)
        return train, validation

    def chosen_defaults(self, settings: Settings) -> dict[str, Any]:
        """Return the values that the rules give these rows and this model, for what `settings` leave open."""
        train = self.splits[0]
        return chosen_defaults(self._on_devices(settings), len(train), self.encoder.spec.width, train.is_broad)

    def fill_defaults(self) -> dict[str, Any]:
        """Write the rules' values into this module's settings, and return the changed settings by their paths."""
        chosen = self.chosen_defaults(self.settings)
        changed = chosen | {"chosen_by_rule": unchanged_choices(self.settings) | chosen}
        for path, value in changed.items():
            self.settings.assign(path, value)
        return changed

    @property
    def sampler(self) -> StepSampler:
        """Return the object that says which training rows each step takes."""
        return self.splits[0].sampler(self._filled_settings)

    @property
    def total_steps(self) -> int:
        trainer = self._filled_settings.trainer
        return self.sampler.total_steps(*(self._limits_of_trainer or (trainer.max_steps, trainer.max_epochs)))

    def save_skipped_rows(self, path: Path) -> None:
        """List the rows that `data.skip_bad_rows` left out, if there are any, in a JSON Lines file."""
        problems = (problem for split in self.splits if split is not None for problem in split.problems())
        lines = "".join(json.dumps(asdict(problem)) + "\n" for problem in problems)
        if lines:
            write_atomically(path, lines.encode())

    def check_augment(self) -> None:
        """Raise a `UserError` if `data.augment` cannot work on the training rows. It is tried on one image."""
        if self._augmentation is None:
            return
        train = self.splits[0]
        refuse_boxes(map(train.index.row, train.numbers))
        row = next((row for row in map(train.index.row, train.numbers) if row.images), None)
        if row:
            with row_errors(row.location):
                self._augmentation.apply(row.images[0], self.settings.seed)

    # Lightning's hooks

    def prepare_data(self) -> None:
        _ = self.splits

    def setup(self, stage: str) -> None:
        if self.trainer is not None:  # each epoch needs a new loader, which starts at the step that has been reached
            self.trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]

    def train_dataloader(self) -> DataLoader[Any]:
        """Return a loader for the steps from the current one to the end of its epoch."""
        per_epoch = self.sampler.steps_per_epoch
        first = self.trainer.global_step if self.trainer else 0
        end = min((first // per_epoch + 1) * per_epoch, self.total_steps)
        dataset = replace(self._train_dataset(self.plan), last_use=self._last_use)
        return self._loader(dataset, range(first, end))

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        """Return a loader for the validation rows, in which the rows about one image are neighbours."""
        validation, size = self.splits[1], self.sampler.batch_size
        if validation is None:
            return []
        steps = []
        for numbers in validation.by_dataset():  # a step takes rows of one dataset, so that each gets its own metrics
            by_image = numbers[np.argsort(validation.index.leading_images(numbers), kind="stable")]
            steps += [by_image[start : start + size] for start in range(0, len(by_image), size)]
        return self._loader(self._dataset(validation, steps.__getitem__, self.plan), range(len(steps)))

    def on_exception(self, exception: BaseException) -> None:
        # After an error in validation, Lightning leaves the training loader's processes running, and Python would wait
        # for them at exit.
        if self.trainer is not None:
            self.trainer.fit_loop.teardown()

    # The size of a forward pass

    def pass_limits(self, device: str, packed: bool = False, shares_prefixes: bool = False) -> PassLimits:
        """Return the limits that the settings put on one training pass on this type of device."""
        data, objective = self.settings.data, self.settings.objective
        return PassLimits(
            rows=data.mbs,
            tokens=data.micro_batch_tokens or (None if data.mbs else self.usual_pass_tokens(device)),
            packed=packed,
            shares_prefixes=shares_prefixes,
            mixes_image_and_text_rows=self.encoder.spec.family.mixes_image_and_text_rows,
            group=Group(objective.generations, objective.max_new_tokens) if objective.needs.generates else None,
            shares_images=data.augment is None,
        )

    def usual_pass_tokens(self, device: str) -> int:
        """Return the default token budget of one pass.

        A long row has to fit anyway. With some room beside it, several rows about one large image still share a pass.
        """
        train = self.splits[0]
        long_row = int(np.quantile(train.index.facts["tokens"][train.numbers], _LONG_ROW_QUANTILE))
        return max(PASS_TOKENS[device], long_row + PASS_TOKENS[device] // 4)

    def largest_pass(self, plan: BatchPlan | None = None) -> tuple[MicroBatch, int]:
        """Return the run's largest micro-batch on any rank and its cost in tokens, under `plan` or the current plan."""
        dataset = self._train_dataset(plan or self.plan)
        index, limits = dataset.index, dataset.limits
        members = largest_pass(index, self.sampler, self.total_steps, dataset.placement.ranks, limits)
        if limits.group:
            rows, cost = max(foreseen_passes(index, members, self.encoder, limits), key=lambda found: found[1])
            return dataset.collator(rows), cost
        visits = [Visit(0, position, row.number) for position, row in enumerate(members)]
        return dataset.micro_batch(visits), limits.cost(members)

    # Building the datasets and loaders

    def _train_dataset(self, plan: BatchPlan) -> StepDataset:
        return replace(self._dataset(self.splits[0], self.sampler.rows_of, plan), augmentation=self._augmentation)

    def _dataset(self, split: Split, rows_of: Callable[[int], Numbers], plan: BatchPlan) -> StepDataset:
        device = self._device_type
        limits = self.pass_limits(device, plan.packed, plan.shares_prefixes)
        limits = replace(limits, tokens=plan.pass_tokens or limits.tokens)
        dtype = compute_dtype(self.settings.model.precision, device, self.encoder.spec.config)
        collator = plan.collator or StockCollator(self.encoder, dtype)
        seed = self.settings.seed
        return StepDataset(split.index, rows_of, self.encoder, collator, dtype, limits, self._placement, seed)

    def _loader(self, dataset: StepDataset, steps: range) -> DataLoader[Any]:
        on_gpu, workers = self._device_type == "cuda", self.settings.data.workers
        if workers is None:
            workers = GPU_WORKERS if on_gpu else 0
        return DataLoader(
            dataset,
            batch_size=None,  # each item is a whole step already
            sampler=_Steps(steps),
            num_workers=workers,
            pin_memory=on_gpu,
            worker_init_fn=_ignore_stop_signals,
        )

    @property
    def _augmentation(self) -> Augmentation | None:
        function = self.settings.data.augment
        return None if function is None else Augmentation(function)

    @property
    def _placement(self) -> Placement:
        if self.trainer is None:
            return Placement()
        is_sharded = isinstance(self.trainer.strategy, ModelParallelStrategy | DeepSpeedStrategy)
        return Placement(self.trainer.global_rank, self.trainer.world_size, in_lockstep=is_sharded)

    @property
    def _device_type(self) -> str:
        if self.trainer is None:
            return device_type(self.settings.trainer.accelerator)
        return self.trainer.strategy.root_device.type

    @property
    def _filled_settings(self) -> Settings:
        """Return the settings with the rules' values. The caller's own object stays open, for use with other data."""
        return with_values(self.settings, self.chosen_defaults(self.settings))

    def _on_devices(self, settings: Settings) -> Settings:
        """Return the settings with the Trainer's number of devices, once there is a Trainer. The rules need it."""
        if self.trainer is None:
            return settings
        return with_values(settings, {"trainer.devices": self.trainer.world_size, "trainer.num_nodes": 1})

    @property
    def _limits_of_trainer(self) -> Limits | None:
        """Return the Trainer's most steps and most epochs, once there is a Trainer."""
        if self.trainer is None:
            return None
        steps, epochs = max(self.trainer.max_steps, 0), max(self.trainer.max_epochs or 0, 0)
        if not steps and not epochs:
            raise UserError("The learning-rate schedule needs an end. Give the Trainer max_steps or max_epochs.")
        return steps, epochs

    @cached_property
    def _last_use(self) -> Numbers:
        """Return, for each image, the last step that needs it.

        Until that step, its vision features are worth storing.
        """
        index, sampler, total_steps = self.splits[0].index, self.sampler, self.total_steps
        last_use = np.full(index.summary["images"], -1)
        last_epoch = (total_steps - 1) // sampler.steps_per_epoch
        first_epoch = max(last_epoch - sampler.epochs_for_all, 0)  # every image of an earlier epoch comes again
        for epoch in range(first_epoch, last_epoch + 1):
            images, positions = index.images_of(sampler.order(epoch))
            steps = epoch * sampler.steps_per_epoch + positions // sampler.batch_size
            np.maximum.at(last_use, images[steps < total_steps], steps[steps < total_steps])
        return last_use


class _Steps(DistributedSampler[int]):
    """Gives every step to every rank. It is a `DistributedSampler` only so that Lightning does not replace it."""

    def __init__(self, steps: range) -> None:
        self._steps = steps

    def __iter__(self) -> Iterator[int]:
        return iter(self._steps)

    def __len__(self) -> int:
        return len(self._steps)


def _ignore_stop_signals(_: int) -> None:
    """Make a loader process ignore Ctrl-C and SIGTERM, because it must live until the last checkpoint is saved."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
