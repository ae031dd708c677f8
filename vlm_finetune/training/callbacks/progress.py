"""The callback that shows the fast path's verdict and the progress bars."""

import time
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, get_args

from lightning import Callback, LightningModule, Trainer

from vlm_finetune.config.evaluation import ScoreName
from vlm_finetune.engine.fast_path import PARTS, FastPath
from vlm_finetune.metrics.tallies import formatted
from vlm_finetune.training.callbacks.time_left import TimeLeft
from vlm_finetune.utils.terminal import ProgressBar, counted, say, show_facts

if TYPE_CHECKING:
    from vlm_finetune.module import FinetuneModule

_SHOWN = {
    "loss": "loss {:.4f}",
    "reward_accuracy": "ranked rightly {:.0%}",
    "reward": "reward {:.3f}",
    "answer_tokens": "length {:.1f}",
    "rows_per_second": "{:.1f} rows/s",
}


def fast_path_facts(path: FastPath) -> list[tuple[str, str]]:
    facts = [("Fast path", ", ".join(path.on) or "off")]
    for reason in dict.fromkeys(path.off[part] for part in PARTS if part not in path):
        facts.append(("Off", f"{', '.join(part for part in PARTS if path.off.get(part) == reason)}: {reason}"))
    if path.taken:
        facts.append(("Shortcuts", ", ".join(path.taken)))
    facts += [("Off", f"{shortcut}: {reason}") for shortcut, reason in path.dropped.items()]
    if path.errors:
        errors = ", ".join(f"{name} {error:.1e}" for name, error in path.errors.items())
        facts.append(("Checked", f"relative error against the stock pass: {errors}"))
    return facts


def announce_other_ranks(trainer: Trainer) -> None:
    """Say whom rank 0 is about to wait for. No callback runs before that wait, so call this before `fit`."""
    if trainer.is_global_zero and trainer.world_size > 1:
        nodes = f" on {trainer.num_nodes} nodes" if trainer.num_nodes > 1 else ""
        show_facts([("Waiting", f"for all {trainer.world_size} processes{nodes} to start ...")])


class Progress(Callback):
    """For rank 0 only."""

    def __init__(self) -> None:
        self._open = ExitStack()
        self._validating = ExitStack()
        self._said_store_is_full = False

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        show_facts([("Loading", "the model's weights ...")])

    def on_fit_start(self, trainer: Trainer, module: "FinetuneModule") -> None:  # type: ignore[override]
        if not module.settings.fast.plain:
            show_facts([("Checking", "the fast path against the stock pass ...")])

    def on_train_start(self, trainer: Trainer, module: "FinetuneModule") -> None:  # type: ignore[override]
        show_facts(fast_path_facts(module.network.path))
        if tokens := module.data.plan.pass_tokens:
            show_facts([("Passes", f"up to {tokens:,} tokens each; the largest has been tried")])
        say()
        bar = ProgressBar("Step", module.data.total_steps, trainer.global_step, stays=True)
        self._steps = self._open.enter_context(bar)
        self._time_left = TimeLeft(module.data.sampler.steps_per_epoch)
        self._clocks = time.perf_counter(), module.network.images.encoding_seconds

    def on_train_batch_end(self, trainer: Trainer, module: "FinetuneModule", *_: Any) -> None:  # type: ignore[override]
        figures, store = module.latest_metrics, module.network.images.store
        notes = [form.format(figures[name]) for name, form in _SHOWN.items() if name in figures]
        self._steps.advance(note="  ".join(notes), seconds_left=self._seconds_left(module))
        if store and store.is_full and not self._said_store_is_full:
            self._said_store_is_full = True
            say("The feature store is full: further images are encoded each time. fast.cache_gb sets its cap.")

    def _seconds_left(self, module: "FinetuneModule") -> float:
        """Record the time since the step before, with any validation and checkpoint, and estimate the rest."""
        images, (last_time, last_tower_time) = module.network.images, self._clocks
        self._clocks = now, tower_time = time.perf_counter(), images.encoding_seconds
        self._time_left.add_step(now - last_time, tower_time - last_tower_time)
        stores_features = images.store is not None and not images.store.is_full
        return self._time_left.seconds(module.data.total_steps - module.trainer.global_step, stores_features)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._batches = self._validating.enter_context(ProgressBar("Validating", int(sum(batches))))

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._batches.advance()

    def on_validation_end(self, trainer: Trainer, module: "FinetuneModule") -> None:  # type: ignore[override]
        self._validating.close()
        if "val_loss" in (figures := module.latest_metrics):
            scores = [name for name in get_args(ScoreName) if name != "loss" and f"val_{name}" in figures]
            listing = "".join(f", {name} {formatted(name, figures[f'val_{name}'])}" for name in scores)
            own = (name for name in ("reward", "reward_accuracy") if f"val_{name}" in figures)
            listing += "".join(", " + _SHOWN[name].format(figures[f"val_{name}"]) for name in own)
            if cut := int(figures.get("val_answers_cut", 0)):
                listing += f"; {counted(cut, 'answer')} cut at the token limit (evaluation.max_new_tokens)"
            say(f"Step {trainer.global_step}: validation loss {figures['val_loss']:.4f}{listing}")
            for name in validation.index.dataset_names if (validation := module.data.splits[1]) else ():
                apart = {score: figures.get(f"val_{score}/{name}") for score in ("loss", *scores)}
                say(
                    f"  {name}: "
                    + ", ".join(f"{key} {formatted(key, value)}" for key, value in apart.items() if value is not None)
                )

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._open.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self._validating.close()
        self._open.close()
