"""Shows a run's progress in the terminal: the optimizations in use, the progress bars and each validation."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import fmean
from typing import TYPE_CHECKING, Any, get_args

from lightning import Callback, LightningModule, Trainer

from vlm_finetune.config.evaluation import ScoreName
from vlm_finetune.engine.fast_path import PARTS, FastPath
from vlm_finetune.metrics.tallies import formatted
from vlm_finetune.utils.terminal import ProgressBar, counted, say, show_facts

if TYPE_CHECKING:
    from vlm_finetune.module import FinetuneModule

RECENT_STEPS = 20
_SHOWN = {
    "loss": "loss {:.4f}",
    "reward_accuracy": "ranked rightly {:.0%}",
    "reward": "reward {:.3f}",
    "answer_tokens": "length {:.1f}",
    "rows_per_second": "{:.1f} rows/s",
}


def fast_path_facts(path: FastPath) -> list[tuple[str, str]]:
    """Return labelled lines that say which optimizations are on, why the others are off, and the measured error."""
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
    """Print that rank 0 is waiting for the other processes. No callback runs that early, so call this before `fit`."""
    if trainer.is_global_zero and trainer.world_size > 1:
        nodes = f" on {trainer.num_nodes} nodes" if trainer.num_nodes > 1 else ""
        show_facts([("Waiting", f"for all {trainer.world_size} processes{nodes} to start ...")])


def _memory_facts(module: "FinetuneModule") -> Iterator[tuple[str, str]]:
    """Yield the plan's lines about how the run has fitted itself to the device's memory."""
    plan, gathered = module.memory_plan, module.network.gathered
    if plan.checkpointed_layers:
        why = "as asked" if module.settings.model.gradient_checkpointing else "so that the largest pass fits"
        yield "Memory", f"{plan.checkpointed_layers} of {plan.layers} layers are checkpointed, {why}"
    if plan.pass_tokens:
        yield "Passes", f"up to {plan.pass_tokens:,} tokens each; the largest has been tried"
    if gathered.kept:
        yield "Gathered", f"{gathered.kept} of {gathered.total} sharded layers stay gathered between passes"


class Progress(Callback):
    """Prints what the run is doing, and draws the progress bars. Attach it on rank 0 only."""

    def __init__(self) -> None:
        self._open = ExitStack()
        self._validating = ExitStack()
        self._said_store_is_full = False
        self._clocks = 0.0, 0.0
        """The time at the end of the last step, and the vision tower's seconds up to then."""

    def setup(self, trainer: Trainer, module: "FinetuneModule", stage: str) -> None:  # type: ignore[override]
        if not (module.shared_base and module.shared_base.is_loaded):
            show_facts([("Loading", "the model's weights ...")])

    def on_fit_start(self, trainer: Trainer, module: "FinetuneModule") -> None:  # type: ignore[override]
        was_checked = module.shared_base and module.shared_base.checked_path(module.network)
        if not (module.settings.fast.plain or was_checked) and module.settings.data.collate_fn is None:
            show_facts([("Checking", "the fast path against the stock pass ...")])

    def on_train_start(self, trainer: Trainer, module: "FinetuneModule") -> None:  # type: ignore[override]
        show_facts(fast_path_facts(module.network.path))
        show_facts(list(_memory_facts(module)))
        say()
        bar = ProgressBar("Step", module.data.total_steps, trainer.global_step, stays=True)
        self._steps = self._open.enter_context(bar)
        self._time_left = TimeLeft(module.data.sampler.steps_per_epoch)
        self._clocks = time.perf_counter(), module.network.images.encoding_seconds

    def on_train_batch_end(self, trainer: Trainer, module: "FinetuneModule", *_: Any) -> None:  # type: ignore[override]
        metrics, store = module.latest_metrics, module.network.images.store
        notes = [form.format(metrics[name]) for name, form in _SHOWN.items() if name in metrics]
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

    def on_validation_start(self, trainer: Trainer, module: "FinetuneModule") -> None:  # type: ignore[override]
        self._tower_time_before_validation = module.network.images.encoding_seconds
        batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._batches = self._validating.enter_context(ProgressBar("Validating", int(sum(batches))))

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._batches.advance()

    def on_validation_end(self, trainer: Trainer, module: "FinetuneModule") -> None:  # type: ignore[override]
        self._validating.close()
        # Later steps do not encode the validation images again, so the estimate leaves that time out.
        encoding = module.network.images.encoding_seconds - self._tower_time_before_validation
        self._clocks = self._clocks[0] + encoding, self._clocks[1] + encoding
        if "val_loss" in module.latest_metrics:
            _print_validation(module)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._open.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self._validating.close()
        self._open.close()


def _print_validation(module: "FinetuneModule") -> None:
    """Print the loss and the scores of the newest validation, and in a mix one more line for each dataset."""
    metrics, validation = module.latest_metrics, module.data.splits[1]
    scores = [name for name in get_args(ScoreName) if name != "loss" and f"val_{name}" in metrics]
    line = f"Step {module.global_step}: validation loss {metrics['val_loss']:.4f}"
    for name in scores:
        line += f", {name} {formatted(name, metrics[f'val_{name}'])}"
    for name in ("reward", "reward_accuracy"):
        if f"val_{name}" in metrics:
            line += ", " + _SHOWN[name].format(metrics[f"val_{name}"])
    if cut := int(metrics.get("val_answers_cut", 0)):
        line += f"; {counted(cut, 'answer')} cut at the token limit (evaluation.max_new_tokens)"
    say(line)
    for dataset in validation.index.dataset_names if validation else ():
        values = {name: metrics.get(f"val_{name}/{dataset}") for name in ("loss", *scores)}
        texts = [f"{name} {formatted(name, value)}" for name, value in values.items() if value is not None]
        say(f"  {dataset}: {', '.join(texts)}")


class TimeLeft:
    """Estimates how long the remaining training steps will take.

    The vision tower's time is counted separately, because it ends once the features of all images are stored. The
    first epoch can take several times as long as a later one, so the mean time of a step would mislead.
    """

    def __init__(self, steps_per_epoch: int) -> None:
        self._steps_per_epoch = steps_per_epoch
        self._steps = 0
        self._other_seconds, self._timed_steps = 0.0, 0
        self._recent_tower_seconds: deque[float] = deque(maxlen=RECENT_STEPS)

    def add_step(self, seconds: float, tower_seconds: float) -> None:
        """Record a step that took `seconds`, of which `tower_seconds` went into encoding and storing images."""
        if self._steps == self._steps_per_epoch:  # from here on, the stored features are used
            self._recent_tower_seconds.clear()
        if self._steps in (1, self._steps_per_epoch):  # the first step warms up, and the first epoch decodes images
            self._other_seconds, self._timed_steps = 0.0, 0
        self._steps += 1
        self._timed_steps += 1
        self._other_seconds += seconds - tower_seconds
        self._recent_tower_seconds.append(tower_seconds)

    def seconds(self, steps_left: int, stores_features: bool) -> float:
        """Return the estimate for the remaining steps. At least one step must have been recorded."""
        steps_with_tower = steps_left
        if stores_features and self._steps <= self._steps_per_epoch:
            steps_with_tower = min(steps_left, self._steps_per_epoch - self._steps)
        other_seconds = steps_left * self._other_seconds / self._timed_steps
        return other_seconds + steps_with_tower * fmean(self._recent_tower_seconds)
