"""Defines `FinetuneModule`, the LightningModule around a Hugging Face model and its LoRA adapter.

Start reading at `training_step`. One Lightning batch is one whole optimizer step, made of several micro-batches.

- The masking has happened before, in the data module. A micro-batch's `labels` list only the tokens that carry loss.
- `forward` returns the log-probabilities of those tokens, and `Objective.loss` turns them into the loss. The default
  objective is cross-entropy, in `training/objectives/sft.py`. To add a loss, subclass `Objective`.
- The gradients are reduced over the ranks once a step, by `Gradients.reduce` in `training/distributed/gradients.py`.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import torch
from lightning import Callback, LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from vlm_finetune.config import Settings
from vlm_finetune.config.defaults import with_values
from vlm_finetune.config.migrations import values_to_set_on_resume
from vlm_finetune.data.batch import BatchPlan, MicroBatch, StepBatch
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.setup import load_network, speed_up
from vlm_finetune.engine.shared_base import SharedBase
from vlm_finetune.models.lora import is_tuned
from vlm_finetune.models.precision import compute_dtype
from vlm_finetune.models.shards import reshard
from vlm_finetune.models.spec import at_commit
from vlm_finetune.runs.checkpoint_io import STATE_KEY
from vlm_finetune.runs.result import save_result
from vlm_finetune.training.callbacks.efficiency import peak_memory_gb
from vlm_finetune.training.callbacks.loggers import MetricLogger
from vlm_finetune.training.callbacks.scoring import ValidationScores
from vlm_finetune.training.distributed.gradients import LossScale
from vlm_finetune.training.distributed.parallelism import Parallelism, parallelism_of
from vlm_finetune.training.distributed.reference import StartingWeights
from vlm_finetune.training.memory_probe import MemoryPlan, MemoryProbe
from vlm_finetune.training.objectives import objective_of
from vlm_finetune.training.objectives.base import Objective, StepContext
from vlm_finetune.training.optimization import Schedule, logged_groups, make_optimizer, vision_rates
from vlm_finetune.training.validation import ValidationSums
from vlm_finetune.utils.errors import RunError, UserError
from vlm_finetune.utils.files import seed_of
from vlm_finetune.utils.ranks import AgreedFailure, first_problem, gather, sum_over_ranks
from vlm_finetune.utils.terminal import warn

_FIRST_FP16_LOSS_SCALE = 2.0**16


class FinetuneModule(LightningModule):
    """Fine-tunes the model that `settings` name. Fit it together with a `FinetuneDataModule`.

    It uses manual optimization. Precision, gradient accumulation and clipping follow `settings`, and not the Trainer.
    """

    network: Network
    """The model with its forward pass. The Hugging Face model, wrapped by PEFT, is `network.model`."""
    parallelism: Parallelism

    def __init__(self, settings: Settings, *, objective: Objective | None = None) -> None:
        super().__init__()
        settings.validate()
        self.settings = settings
        self.objective = objective_of(settings, objective)
        self.automatic_optimization = False
        self.strict_loading = False  # checkpoints contain no frozen weights
        self.latest_metrics: dict[str, float] = {}
        """The metrics of the newest step, and of the validation after it."""
        self.objective_metrics: dict[str, float] = {}
        """The metrics that the objective reported for the newest step, under its own names."""
        self.may_answer = True
        """False if the run will generate no answers. The start-up comparison then leaves generation out."""
        self.shared_base: SharedBase | None = None
        """Set this before `fit`, to take the base model and the checked fast path from earlier runs."""
        self.stop_signal = 0
        """Set this to a signal's number on any rank to ask for a stop."""
        self.agreed_stop_signal = 0
        """That number on every rank, after the next step."""
        self.agreed_seconds = 0.0
        """The time from the start of training to the newest step, by rank 0's clock. It is the same on every rank."""
        self.memory_plan = MemoryPlan()
        self._batch_plan = BatchPlan()
        self._loss_scale = LossScale()
        self._starting_weights: StartingWeights | None = None

    @property
    def data(self) -> FinetuneDataModule:
        """Return the Trainer's data module."""
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(datamodule, FinetuneDataModule):
            raise UserError("FinetuneModule needs its data module: trainer.fit(module, FinetuneDataModule(settings)).")
        return datamodule

    # Before the first step, in the order in which Lightning calls these hooks

    def configure_callbacks(self) -> list[Callback]:
        scores = ValidationScores()
        return [scores, MetricLogger(scores), *self.objective.callbacks()]

    def setup(self, stage: str) -> None:
        if stage == "validate":  # a later `trainer.validate` may bring a new data module
            self.data.use_plan(self._batch_plan)

    def configure_model(self) -> None:
        """Load the model, add its adapter, and shard it if the strategy asks for that."""
        self.parallelism = parallelism_of(self.trainer)  # a second Trainer may bring another strategy
        if hasattr(self, "network"):
            return
        if self.trainer.precision != "32-true":
            raise UserError("Leave the Trainer's precision at its default, and set settings.model.precision.")
        strategy, encoder = self.trainer.strategy, self.data.encoder
        self.settings = with_values(self.settings, self.data.chosen_defaults(self.settings))
        dtype = compute_dtype(self.settings.model.precision, strategy.root_device.type, encoder.spec.config)
        if dtype == torch.float16:
            self._loss_scale = LossScale(_FIRST_FP16_LOSS_SCALE, is_dynamic=True)
        commit = strategy.broadcast(encoder.spec.commit)  # a branch on the Hub may move while the ranks start
        settings = replace(self.settings, model=at_commit(self.settings.model, commit))
        base = self.shared_base.model(encoder.spec, settings, dtype, strategy.root_device) if self.shared_base else None
        self.network = load_network(encoder, settings, dtype, strategy.root_device, self.parallelism.shard, base)
        if self.settings.objective.needs_reference:  # this must happen before a checkpoint replaces the weights
            self._starting_weights = StartingWeights(self.trainable, self.parallelism.release, self.settings.model.full)

    def configure_optimizers(self) -> Optimizer:
        return make_optimizer(self.trainable(), self.settings, vision_rates(self.network.base, self.settings))

    def on_fit_start(self) -> None:
        """Choose the fast path and the size of a pass, and tell the data module which batches they need."""
        network, device = self.network, self.trainer.strategy.root_device
        self._schedule = Schedule(self.trainer)  # before a checkpoint can replace the groups' learning rates
        self._gradients = self.parallelism.gradients(self, self.trainable())
        self._logged_groups = logged_groups(self.trainer.optimizers[0], network.base)
        memory_probe = MemoryProbe(self.settings, network, device)
        checked = self.shared_base.checked_path(network) if self.shared_base else None
        speed_up(network, self.settings, "training", first_problem, self._gradients.trial, self.may_answer, checked)
        if self.shared_base:
            self.shared_base.remember_path(network)
        reshard(network)

        plan = BatchPlan(network.collator(), "packing" in network.path, "shared_prefix" in network.path)
        self.peak_before_rehearsal_gb = peak_memory_gb(device)
        self.memory_plan = memory_probe.fit(
            largest_pass=lambda tokens: self.data.largest_pass(replace(plan, pass_tokens=tokens)),
            try_pass=self.try_pass,
            most_tokens=self.data.usual_pass_tokens(device.type),
        )
        self._batch_plan = replace(plan, pass_tokens=self.memory_plan.pass_tokens)
        self.data.use_plan(self._batch_plan)  # this is all that the module ever tells the data module

    def try_pass(self, batch: MicroBatch) -> None:
        """Run a forward and a backward pass as a step would, and discard the gradients."""
        self.network.images.begin_step(None if self.settings.data.augment is None else ())
        with self._gradients.trial(), self._passes():
            self.forward(batch).sum().backward()

    def on_train_start(self) -> None:
        self._schedule.start(self.settings, self.data.total_steps, self.data.sampler.steps_per_epoch, self.global_step)
        self._image_count = len(self.data.splits[0].distinct_images())
        self._train_started = self._idle_since = time.perf_counter()

    def on_train_end(self) -> None:
        self.network.gathered.release()

    # One optimizer step

    def forward(self, batch: MicroBatch) -> Tensor:
        """Return the log-probability of each token that carries loss, row after row. Shape: (labels of all rows,).

        `batch.labels.by_row` splits the result into rows. Its negative mean is the loss that transformers computes.
        """
        with self.network.passes():
            log_probs: Tensor = self.network(batch)
        return log_probs

    def training_step(self, batch: StepBatch | UserError | RunError, batch_index: int) -> None:
        """Take one optimizer step. Meanwhile, a thread stores the features of the step's new images."""
        if isinstance(batch, Exception):  # from a loader process
            raise batch
        with self.network.images.writing_in_background(self._image_count):
            self._take_step(batch)

    def _take_step(self, batch: StepBatch) -> None:
        """Run this rank's forward and backward passes, reduce the gradients, and update the weights.

        The step's loss is the sum of the objective's loss over all passes of all ranks, divided by one denominator,
        such as the step's number of supervised tokens. So it does not depend on how the rows were divided.
        """
        started, step, ranks = time.perf_counter(), self.global_step + 1, self.trainer.world_size
        torch.manual_seed(seed_of(self.settings.seed, step, self.global_rank))  # a resumed run repeats its dropout
        images = self.network.images
        encoded_before, reused_before = images.encoded, images.reused
        batch = self._prepare(batch, step)

        # Forward and backward. The factor `ranks` is there because the reduction averages the gradients.
        scale = self._loss_scale.value
        weight = ranks * scale / self.objective.denominator(batch)
        loss = torch.zeros((), device=self.device)
        self._gradients.begin()
        with self._passes():
            for micro_batch in batch.micro_batches:
                weighted_loss = self._summed_loss(micro_batch) * weight
                self._gradients.backward(weighted_loss)
                loss += weighted_loss.detach().to(self.device) / (ranks * scale)

        # Reduce the gradients over the ranks. One more collective sums everything else that the ranks must agree on.
        squared_norm = self._gradients.reduce() / scale**2
        real_passes = [micro_batch for micro_batch in batch.micro_batches if not micro_batch.is_filler]
        totals = sum_over_ranks(
            self.device,
            loss=loss,
            squared_norm=squared_norm,
            computed_tokens=sum(micro_batch.inputs["input_ids"].numel() for micro_batch in real_passes),
            images_encoded=images.encoded - encoded_before,
            images_reused=images.reused - reused_before,
            stopping_ranks=bool(self.stop_signal),
            stop_signals=self.stop_signal,
            seconds=time.perf_counter() - self._train_started if self.trainer.is_global_zero else 0.0,
        )
        self.agreed_seconds = totals["seconds"]
        self.agreed_stop_signal = round(totals["stop_signals"] / max(totals["stopping_ranks"], 1))

        # Clip and update.
        groups = self.trainer.optimizers[0].param_groups
        rates = {name: groups[number]["lr"] for name, number in self._logged_groups.items()}
        self._update_weights(step, batch, totals["loss"], math.sqrt(totals["squared_norm"]))
        self._schedule.step()

        self._record_metrics(step, batch, totals, rates, started)
        self.trainer.should_stop |= step >= self.data.total_steps  # Lightning then also validates the last step
        self._idle_since = time.perf_counter()

    def _prepare(self, batch: StepBatch, step: int | None) -> StepBatch:
        """Do what comes before a step's passes, such as GRPO's generation. `step` is None in validation."""
        if batch.has_local_counts:
            counts = sum_over_ranks(self.device, supervised=batch.supervised_tokens, tokens=batch.tokens)
            supervised, tokens = round(counts["supervised"]), round(counts["tokens"])
            batch = replace(batch, supervised_tokens=supervised, tokens=tokens, has_local_counts=False)
        if step is not None and self.settings.data.augment is not None:
            self.network.images.begin_step(())  # an augmented image never comes again, so its features are not stored
        else:
            self.network.images.begin_step(None if self.settings.fast.cache_dir else batch.recurring_images)
        context = StepContext(self.settings, self.network, self.parallelism, self._starting_weights, step)
        with torch.no_grad():
            return self.objective.prepare(batch, context)

    def _summed_loss(self, batch: MicroBatch) -> Tensor:
        """Return the objective's loss for one micro-batch, as a sum that is not divided yet."""
        log_probs = self.forward(batch)
        if batch.is_filler:
            return log_probs.sum() * 0  # the backward pass must still run, to join the other ranks' collectives
        return self.objective.loss(log_probs, batch)

    def _update_weights(self, step: int, batch: StepBatch, loss: float, grad_norm: float) -> None:
        """Unscale and clip the gradients, and step the optimizer. Gradients that are not finite are never applied."""
        if math.isfinite(loss) and math.isfinite(grad_norm):
            max_norm = self.settings.trainer.gradient_clip_val
            clipping = min(1.0, max_norm / (grad_norm + 1e-6)) if max_norm else 1.0
            self._gradients.apply(clipping / self._loss_scale.value)
            self._loss_scale.note_good_step()
        elif math.isfinite(loss) and self._loss_scale.back_off():  # a smaller scale may keep the gradients in fp16
            self._gradients.skip()
        else:
            index = self.data.splits[0].index
            locations = ", ".join(index.row(number).location for number in batch.row_numbers)
            problem = (
                f"Step {step} has a loss of {loss:.4g} and a gradient norm of {grad_norm:.4g}, and was not applied."
            )
            # In fp16, one unusual image can overflow the forward pass, and no loss scale would cure that.
            if math.isfinite(loss) or not self._loss_scale.excuses_overflow(self.data.total_steps):
                raise AgreedFailure(f"{problem} Try a lower --lr, or another --precision. Its rows: {locations}.")
            if self.trainer.is_global_zero:
                warn(f"{problem} One of its rows overflows fp16: {locations}.")
            self._gradients.skip()

    def _record_metrics(
        self, step: int, batch: StepBatch, totals: dict[str, float], rates: dict[str, float], started: float
    ) -> None:
        """Set `latest_metrics`, from which the callbacks write the progress line, `metrics.jsonl` and the loggers."""
        seconds = time.perf_counter() - self._idle_since
        self.objective_metrics = self.objective.metrics(gather)
        self.latest_metrics = {
            "step": step,
            "epoch": step / self.data.sampler.steps_per_epoch,
            "loss": totals["loss"],
            **self.objective_metrics,
            **rates,
            "grad_norm": math.sqrt(totals["squared_norm"]),
            "supervised_tokens": batch.supervised_tokens,
            "rows": len(batch.row_numbers),
            "tokens": batch.tokens,
            **{name: round(totals[name]) for name in ("computed_tokens", "images_encoded", "images_reused")},
            "step_seconds": seconds,
            "data_wait_seconds": started - self._idle_since,
            "rows_per_second": len(batch.row_numbers) / seconds,
            "tokens_per_second": batch.tokens / seconds,
        }
        # The value is a CPU tensor, because Lightning would copy a float to the device and so wait for the update.
        self.log("loss", torch.tensor(totals["loss"]), prog_bar=True, logger=False, batch_size=1)

    @contextmanager
    def _passes(self) -> Iterator[None]:
        """Wrap forward and backward passes. Inside, the fast path's kernels are on, and DDP's own reduction is off."""
        with self.network.passes(), self.parallelism.passes():
            yield

    # Validation

    def on_validation_epoch_start(self) -> None:
        assert self.data.splits[1]
        self._validation = ValidationSums(self.data.splits[1], self.objective, self.device)

    def validation_step(self, batch: StepBatch | UserError | RunError, batch_index: int) -> None:
        if isinstance(batch, Exception):
            raise batch
        self._validation.begin(batch)
        batch = self._prepare(batch, None)
        with self._passes():
            self._validation.add(batch, [self._summed_loss(micro_batch) for micro_batch in batch.micro_batches])

    def on_validation_epoch_end(self) -> None:
        metrics = self._validation.metrics()
        if not self.trainer.sanity_checking:
            self.latest_metrics |= {f"val_{name}": value for name, value in metrics.items()}
            self.log("val_loss", metrics["loss"], prog_bar=True, logger=False)
        self._idle_since = time.perf_counter()

    # Weights and checkpoints

    def trainable(self) -> dict[str, nn.Parameter]:
        """Return the trainable parameters by their names in the model, which are the same under every strategy."""
        reshard(self.network)
        return {name: parameter for name, parameter in self.network.base.named_parameters() if parameter.requires_grad}

    def tuned_weights(self) -> dict[str, nn.Parameter]:
        """Return the parameters that a checkpoint saves, by their names in the model."""
        reshard(self.network)
        return {name: value for name, value in self.network.base.named_parameters() if is_tuned(name, value)}

    def save(self, folder: str | Path) -> None:
        """Write a stock PEFT adapter, the processor and a model card to `folder`. Call it on every rank.

        With `model.full`, the whole model is written in place of an adapter.
        """
        if not hasattr(self, "network"):
            raise UserError(
                "There is no model in this process to save. Call save after trainer.fit. With ddp_notebook or "
                "ddp_spawn, which train in other processes, call it from a callback's on_train_end."
            )
        save_result(self.network, self.settings, Path(folder), self.trainer)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Leave the frozen weights out of the checkpoint, and add what a resumed run needs."""
        kept = set(self.tuned_weights()) | {name for name, value in self.named_parameters() if is_tuned(name, value)}
        checkpoint["state_dict"] = {name: value for name, value in checkpoint["state_dict"].items() if name in kept}
        checkpoint.pop("loops", None)  # the step alone gives the position in the data, on any number of devices
        checkpoint["lr_schedulers"] = []  # a resumed run replays the schedule up to its step
        checkpoint[STATE_KEY] = {
            "seed": self.settings.seed,
            "loss_scale": asdict(self._loss_scale),
            "fit_groups": self.data.sampler.fits_groups,
            "gbs": self.data.sampler.batch_size,
            **self.objective.state_dict(),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the loss scale and the objective's state, and move Lightning's loop to the checkpoint's step."""
        state, given = checkpoint[STATE_KEY], self.data.settings
        if values := values_to_set_on_resume(given, self.data.chosen_defaults(given), state):
            listing = " and ".join(f"settings.{path} = {value}" for path, value in values.items())
            raise UserError(f"Cannot resume: the checkpoint was trained with other defaults. Set {listing}.")
        saved_order, order = state.get("fit_groups", False), self.data.sampler.fits_groups
        if saved_order != order:  # the rest of the epoch would repeat some rows and miss others
            was, now = str(saved_order).lower(), str(order).lower()
            raise UserError(f"Cannot resume: data.fit_groups was {was}, and is now {now}. Set it to {was}.")
        saved_scale = LossScale(**state["loss_scale"])
        if saved_scale.is_dynamic == self._loss_scale.is_dynamic:
            self._loss_scale = saved_scale
        self.objective.load_state_dict(state)

        step, loop = checkpoint["global_step"], self.trainer.fit_loop
        epochs = step // self.data.sampler.steps_per_epoch
        loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step
        loop.epoch_loop.batch_progress.total.ready = step
        counters = dict.fromkeys(["ready", "started", "processed", "completed"], epochs)
        loop.epoch_progress.current.load_state_dict(counters)

    # Moving between devices

    def to(self, *args: Any, **kwargs: Any) -> Self:
        with self._split_model_left_in_place():
            return super().to(*args, **kwargs)

    def cpu(self) -> Self:
        with self._split_model_left_in_place():
            return super().cpu()

    @contextmanager
    def _split_model_left_in_place(self) -> Iterator[None]:
        """Hide the network during a move, if `device_map` or ZeRO-3 has split it over several devices.

        Lightning moves a module to one device before training, and to the CPU after it.
        """
        is_split = self.settings.model.device_map or self.settings.trainer.strategy == "deepspeed"
        if not (is_split and hasattr(self, "network")):
            yield
            return
        network = self.network
        del self.network
        try:
            yield
        finally:
            self.network = network
