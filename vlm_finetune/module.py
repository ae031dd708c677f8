"""The LightningModule."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from lightning import Callback, LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from vlm_finetune.config import Settings
from vlm_finetune.data.batch import BatchPlan, MicroBatch, StepBatch
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.setup import load_network, speed_up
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
from vlm_finetune.training.memory_probe import probe_memory
from vlm_finetune.training.objectives import objective_of
from vlm_finetune.training.objectives.base import Objective, StepContext
from vlm_finetune.training.optimization import Schedule, make_optimizer
from vlm_finetune.training.validation import ValidationSums
from vlm_finetune.utils.errors import RunError, UserError
from vlm_finetune.utils.files import seed_of
from vlm_finetune.utils.ranks import AgreedFailure, first_problem, gather, sum_over_ranks


class FinetuneModule(LightningModule):
    """Fit it with a `FinetuneDataModule`. It handles precision, accumulation and clipping itself, by `settings`."""

    network: Network
    parallelism: Parallelism

    def __init__(self, settings: Settings, *, objective: Objective | None = None) -> None:
        super().__init__()
        settings.validate()
        self.settings, self.objective = settings, objective_of(settings, objective)
        self.batch_plan = BatchPlan()
        """The data module reads it."""
        self.automatic_optimization = False
        self.strict_loading = False  # checkpoints hold no frozen weights
        self.latest_metrics: dict[str, float] = {}
        """Of the newest step, and of the validation after it."""
        self.objective_metrics: dict[str, float] = {}
        """What the objective reported for the newest step, under its own names."""
        self.may_answer = True
        """False where nothing will generate, which spares a part of the start-up comparison."""
        self.stop_signal = 0
        """Set on any rank to ask for a stop. After the next step, all ranks have it in `agreed_stop_signal`."""
        self.agreed_stop_signal = 0
        self._loss_scale = LossScale()
        self._starting_weights: StartingWeights | None = None

    @property
    def data(self) -> FinetuneDataModule:
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(datamodule, FinetuneDataModule):
            raise UserError("FinetuneModule needs its data module: trainer.fit(module, FinetuneDataModule(settings)).")
        return datamodule

    def save(self, folder: str | Path) -> None:
        """Write a stock PEFT adapter (with `full`, the model), the processor and a model card. On every rank."""
        if not hasattr(self, "network"):
            raise UserError(
                "There is no model in this process to save. Call save after trainer.fit. With ddp_notebook or "
                "ddp_spawn, which train in other processes, call it from a callback's on_train_end."
            )
        save_result(self.network, self.settings, Path(folder), self.trainer)

    def trainable(self) -> dict[str, nn.Parameter]:
        """By their names in the model, which are the same under every strategy."""
        reshard(self.network)
        return {name: parameter for name, parameter in self.network.base.named_parameters() if parameter.requires_grad}

    def tuned_weights(self) -> dict[str, nn.Parameter]:
        """What a checkpoint holds, by the same names."""
        reshard(self.network)
        return {name: value for name, value in self.network.base.named_parameters() if is_tuned(name, value)}

    def to(self, *args: Any, **kwargs: Any) -> Self:
        with self._split_model_left_in_place():
            return super().to(*args, **kwargs)

    def cpu(self) -> Self:
        with self._split_model_left_in_place():
            return super().cpu()

    @contextmanager
    def _split_model_left_in_place(self) -> Iterator[None]:
        """Lightning moves a module to one device before training, and to the CPU after it."""
        split = self.settings.model.device_map or self.settings.trainer.strategy == "deepspeed"
        if not (split and hasattr(self, "network")):
            yield
            return
        network = self.network
        del self.network
        try:
            yield
        finally:
            self.network = network

    def setup(self, stage: str) -> None:
        # Each epoch's loader starts at the step that has been reached.
        self.trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]

    def configure_model(self) -> None:
        self.parallelism = parallelism_of(self.trainer)  # even where an earlier Trainer has loaded the network
        if hasattr(self, "network"):
            return
        if self.trainer.precision != "32-true":
            raise UserError("Leave the Trainer's precision at its default, and set settings.model.precision.")
        strategy = self.trainer.strategy
        dtype = compute_dtype(self.settings.model.precision, strategy.root_device.type, self.data.encoder.spec.config)
        self._loss_scale = LossScale(2.0**16, is_dynamic=True) if dtype == torch.float16 else LossScale()
        commit = strategy.broadcast(self.data.encoder.spec.commit)  # a branch may move while the ranks start
        settings = replace(self.settings, model=at_commit(self.settings.model, commit))
        load = partial(load_network, self.data.encoder, settings, dtype, strategy.root_device)
        self.network = self.parallelism.shard(load)
        if self.settings.objective.needs_reference:  # now, before a checkpoint replaces them
            self._starting_weights = StartingWeights(self.trainable, self.parallelism.release)

    def configure_callbacks(self) -> list[Callback]:
        scores = ValidationScores()
        return [scores, MetricLogger(scores), *self.objective.callbacks()]

    def configure_optimizers(self) -> Optimizer:
        return make_optimizer(self.trainable(), self.settings)

    def on_fit_start(self) -> None:
        self._schedule = Schedule(self.trainer)  # before a checkpoint can replace the groups' learning rates
        network, device = self.network, self.trainer.strategy.root_device
        self._gradients = self.parallelism.gradients(self, self.trainable())
        speed_up(network, self.settings, "training", first_problem, self._gradients.trial, self.may_answer)
        reshard(network)
        packing = "packing" in network.path, "shared_prefix" in network.path, self.parallelism.in_lockstep
        self.batch_plan = BatchPlan(network.collator(), *packing, fits_groups=self.batch_plan.fits_groups)
        self.peak_before_rehearsal_gb = peak_memory_gb(device)
        self.batch_plan = replace(self.batch_plan, pass_tokens=probe_memory(self.data, network, self.try_pass, device))

    def try_pass(self, batch: MicroBatch) -> None:
        """Forward and backward, as in a step. Its images are stored, and its gradients are thrown away."""
        self.network.images.begin_step(None)
        with self._gradients.trial(), self._passes():
            self.network(batch).sum().backward()

    def _loss(self, batch: MicroBatch) -> Tensor:
        log_probs = self.network(batch)
        return log_probs.sum() * 0 if batch.is_filler else self.objective.loss(log_probs, batch)

    def _prepared(self, batch: StepBatch, step: int | None) -> StepBatch:
        self.network.images.begin_step(None if self.settings.fast.cache_dir else batch.recurring_images)
        context = StepContext(self.settings, self.network, self.parallelism, self._starting_weights, step)
        with torch.no_grad():
            return self.objective.prepare(batch, context)

    def on_train_start(self) -> None:
        self._schedule.start(self.settings, self.data.total_steps, self.data.sampler.steps_per_epoch, self.global_step)
        self.agreed_seconds = 0.0
        """From the start of training to the newest step, by rank 0's clock."""
        self._started = self._idle_since = time.perf_counter()

    def training_step(self, batch: StepBatch | UserError | RunError, batch_index: int) -> None:
        if isinstance(batch, Exception):
            raise batch
        started, step, ranks = time.perf_counter(), self.global_step + 1, self.trainer.world_size
        # Dropout depends on the step alone, so a resumed run repeats it.
        torch.manual_seed(seed_of(self.settings.seed, step, self.global_rank))
        images, scale = self.network.images, self._loss_scale.value
        counted_before = images.encoded, images.reused
        batch = self._prepared(batch, step)
        weight = ranks * scale / self.objective.denominator(batch)  # gradients are averaged over the ranks
        loss = torch.zeros((), device=self.device)
        self._gradients.begin()
        with self._passes():
            for micro_batch in batch.micro_batches:
                share = self._loss(micro_batch) * weight
                self.manual_backward(share)
                loss += share.detach().to(self.device) / (ranks * scale)
        totals = sum_over_ranks(
            self.device,
            loss=loss,
            squared_norm=self._gradients.reduce() / scale**2,
            computed=sum(each.inputs["input_ids"].numel() for each in batch.micro_batches if not each.is_filler),
            encoded=images.encoded - counted_before[0],
            reused=images.reused - counted_before[1],
            stops=bool(self.stop_signal),
            stop_signals=self.stop_signal,
            clock=(time.perf_counter() - self._started) * self.trainer.is_global_zero,
        )
        self.agreed_seconds = totals["clock"]
        self.agreed_stop_signal = round(totals["stop_signals"] / max(totals["stops"], 1))
        learning_rate, norm = self.trainer.optimizers[0].param_groups[0]["lr"], math.sqrt(totals["squared_norm"])
        self._update(step, batch, totals["loss"], norm, scale)
        seconds = time.perf_counter() - self._idle_since
        self.objective_metrics = self.objective.metrics(gather)
        self.latest_metrics = {
            "step": step,
            "epoch": step / self.data.sampler.steps_per_epoch,
            "loss": totals["loss"],
            **self.objective_metrics,
            "lr": learning_rate,
            "grad_norm": norm,
            "supervised_tokens": batch.supervised_tokens,
            "rows": len(batch.row_numbers),
            "tokens": batch.tokens,
            "computed_tokens": round(totals["computed"]),
            "images_encoded": round(totals["encoded"]),
            "images_reused": round(totals["reused"]),
            "step_seconds": seconds,
            "data_wait_seconds": started - self._idle_since,
            "rows_per_second": len(batch.row_numbers) / seconds,
            "tokens_per_second": batch.tokens / seconds,
        }
        # As a tensor on the CPU. Lightning would copy a float to the device, and wait for the update to do so.
        self.log("loss", torch.tensor(totals["loss"]), prog_bar=True, logger=False, batch_size=1)
        self.trainer.should_stop |= step >= self.data.total_steps  # which also has the last step validated
        self._idle_since = time.perf_counter()

    def _update(self, step: int, batch: StepBatch, loss: float, norm: float, scale: float) -> None:
        if math.isfinite(loss) and math.isfinite(norm):
            limit = self.settings.trainer.gradient_clip_val
            self._gradients.apply((min(1.0, limit / (norm + 1e-6)) if limit else 1.0) / scale)
            self._loss_scale.note_good_step()
        elif self._loss_scale.back_off():
            self._gradients.skip()
        else:
            index = self.data.splits[0].index
            places = ", ".join(index.row(number).location for number in batch.row_numbers)
            raise AgreedFailure(
                f"Step {step} has a loss of {loss:.4g} and a gradient norm of {norm:.4g}, and was not applied. "
                f"Try a lower --lr, or another --precision. Its rows: {places}."
            )
        self._schedule.step()

    @contextmanager
    def _passes(self) -> Iterator[None]:
        with self.network.passes(), self.parallelism.passes():
            yield

    def on_validation_epoch_start(self) -> None:
        assert self.data.splits[1]
        self._validation = ValidationSums(self.data.splits[1], self.objective, self.device)

    def validation_step(self, batch: StepBatch | UserError | RunError, batch_index: int) -> None:
        if isinstance(batch, Exception):
            raise batch
        self._validation.begin(batch)
        batch = self._prepared(batch, None)
        with self._passes():
            self._validation.add(batch, [self._loss(micro_batch) for micro_batch in batch.micro_batches])

    def on_validation_epoch_end(self) -> None:
        metrics = self._validation.metrics()
        if not self.trainer.sanity_checking:
            self.latest_metrics |= {f"val_{name}": value for name, value in metrics.items()}
            self.log("val_loss", metrics["loss"], prog_bar=True, logger=False)
        self._idle_since = time.perf_counter()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        kept = set(self.tuned_weights()) | {name for name, value in self.named_parameters() if is_tuned(name, value)}
        checkpoint["state_dict"] = {name: value for name, value in checkpoint["state_dict"].items() if name in kept}
        checkpoint.pop("loops", None)  # the step alone gives the data position, on any number of devices
        checkpoint["lr_schedulers"] = []  # a resumed run replays the schedule up to its step
        checkpoint[STATE_KEY] = {
            "seed": self.settings.seed,
            "loss_scale": asdict(self._loss_scale),
            "fit_groups": self.data.sampler.fits_groups,
            **self.objective.state_dict(),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved_scale = LossScale(**checkpoint[STATE_KEY]["loss_scale"])
        if saved_scale.is_dynamic == self._loss_scale.is_dynamic:
            self._loss_scale = saved_scale
        self.objective.load_state_dict(checkpoint[STATE_KEY])
        order = self.settings.data.resumed_order(checkpoint[STATE_KEY].get("fit_groups", False))
        self.batch_plan = replace(self.batch_plan, fits_groups=order)
        step, loop = checkpoint["global_step"], self.trainer.fit_loop
        loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step
        loop.epoch_loop.batch_progress.total.ready = step
        done = dict.fromkeys(["ready", "started", "processed", "completed"], step // self.data.sampler.steps_per_epoch)
        loop.epoch_progress.current.load_state_dict(done)
