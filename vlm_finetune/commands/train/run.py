"""Takes a training run from its settings to its result. The command line and `vlm_finetune.train` both call this."""

from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from lightning import Callback, Trainer

from vlm_finetune.commands.check.plan import plan_facts
from vlm_finetune.commands.check.room import disk_facts, memory_shortage
from vlm_finetune.commands.check.shapes import Shapes
from vlm_finetune.commands.train.failures import explained_failures, machine_problems, memory_advice
from vlm_finetune.commands.train.hub import prepare_repository, upload
from vlm_finetune.commands.train.lost_ranks import tied_to_launcher
from vlm_finetune.commands.train.observers import attach_observers
from vlm_finetune.commands.train.recorder import RunRecorder
from vlm_finetune.commands.train.resume import check_same_code, run_identity, settings_from_run, step_to_resume
from vlm_finetune.commands.train.summary import finish
from vlm_finetune.commands.train.trainer import build_trainer
from vlm_finetune.config import Settings
from vlm_finetune.config.recipe import saved_settings
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.engine.shared_base import SharedBase
from vlm_finetune.models.loading import outline_model
from vlm_finetune.models.weight_files import weight_files
from vlm_finetune.module import FinetuneModule
from vlm_finetune.runs.checkpoint_io import remove_partial_checkpoint
from vlm_finetune.runs.folder import SKIPPED_ROWS, RunFolder, new_run_folder
from vlm_finetune.runs.provenance import Provenance
from vlm_finetune.training.callbacks.progress import announce_other_ranks
from vlm_finetune.training.nemo import hand_to_exp_manager, nemo_problems
from vlm_finetune.training.objectives.base import Objective
from vlm_finetune.utils.errors import UserError, raise_together
from vlm_finetune.utils.terminal import say, show_facts


class Trained(NamedTuple):
    """Contains what the caller needs to know about a finished run, in order to suggest the next commands."""

    folder: Path
    is_global_zero: bool
    has_validation: bool
    reads_images: bool
    has_clips: bool
    stop_signal: int = 0
    """The number of a signal that came during the last step, and so did not stop the run."""


class TrialOptions(NamedTuple):
    """Contains what `tune` adds to a run that is one of its trials. None of it is saved in the recipe."""

    callbacks: list[Callback]
    """They are called after the run's own callbacks."""
    shared_base: SharedBase | None
    shows_plan: bool


def train(
    settings: Settings, recipe: dict[str, Any], callers_wandb_run: Any = None, trial: TrialOptions | None = None
) -> Trained:
    """Train, and write the run folder. Every rank calls this.

    Rank 0 checks the input and claims the folder before it starts the other ranks.

    Args:
        settings: The settings that were built from the recipe.
        recipe: The same recipe as JSON, which is saved in the run folder.
        callers_wandb_run: A W&B run that a Python caller has opened, and that is to get the metrics.
        trial: Given if the run is one trial of a search.
    """
    raise_together(chain(settings.conflicts(), machine_problems(settings), nemo_problems(settings)))
    trainer = build_trainer(settings.trainer)
    data = FinetuneDataModule(settings)
    run = _choose_folder(trainer, settings)
    with tied_to_launcher(), ExitStack() as stack, explained_failures(settings):
        if trainer.is_global_zero:
            run.check_free(settings.checkpoint.resume)
        if settings.checkpoint.resume:
            check_same_code(run, recipe)
            for path, value in settings_from_run(run, settings).items():
                _assign(settings, recipe, path, value)
            settings.model.revision = _resumed_commit(run, settings) or settings.model.revision
        _assign(settings, recipe, "model.template_date", data.encoder.spec.template_date)
        module = FinetuneModule(settings)
        _assign(settings, recipe, "objective.summary", settings.objective.summary)  # the module has filled it in
        _choose_defaults(data, trainer, recipe)
        if trainer.is_global_zero:
            shows_plan = trial is None or trial.shows_plan
            identity, checkpoint = _prepare(run, data, module.objective, recipe, stack, shows_plan)
            repo = prepare_repository(settings.hub) if settings.hub.repo else None
        else:
            identity, repo = {}, None
            weight_files(data.encoder.spec)  # wait for the download here, where no time-out runs yet
            # Any path will do: rank 0 tells the others which checkpoint it has chosen.
            checkpoint = run.path if settings.checkpoint.resume and run.checkpoint_steps() else None
        recorder = RunRecorder(run, settings.checkpoint, identity, recipe)
        attach_observers(trainer, data, run, recipe, callers_wandb_run)
        trainer.callbacks += [recorder, *(trial.callbacks if trial else [])]  # type: ignore[attr-defined]
        module.shared_base = trial.shared_base if trial else None
        module.may_answer = settings.objective.needs.generates or data.splits[1] is not None
        announce_other_ranks(trainer)
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint)
        finish(module, recorder, is_quiet=trial is not None)
        trainer.strategy.barrier()  # so that every rank's caller finds the summary
        if repo:
            say(f"Uploaded to {upload(run.result, repo)}")
    media = data.encoder.spec.reads_images, data.encoder.meets_clips
    return Trained(recorder.run.path, trainer.is_global_zero, bool(data.splits[1]), *media, module.stop_signal)


def _assign(settings: Settings, recipe: dict[str, Any], path: str, value: Any) -> None:
    """Change a setting, also in the recipe that will be saved, so that this recipe still repeats the run."""
    settings.assign(path, value)
    section, _, name = path.rpartition(".")
    (recipe.setdefault(section, {}) if section else recipe)[name] = value


def _choose_defaults(data: FinetuneDataModule, trainer: Trainer, recipe: dict[str, Any]) -> None:
    """Scan the data, and fill in what the user has left to the rules: in the settings, the recipe and the Trainer."""
    settings = data.settings
    for path, value in data.fill_defaults().items():
        _assign(settings, recipe, path, value)
    trainer.fit_loop.max_epochs = settings.trainer.max_epochs or -1
    trainer.fit_loop.epoch_loop.max_steps = settings.trainer.max_steps or -1


def _choose_folder(trainer: Trainer, settings: Settings) -> RunFolder:
    """Return the run's folder: that of NeMo's experiment, --output-dir, or a new one under runs/."""
    named = RunFolder(Path(settings.output_dir).expanduser()) if settings.output_dir else None
    if settings.nemo.exp_manager:
        settings.checkpoint.resume |= settings.nemo.resume_if_exists
        if named and trainer.is_global_zero:
            named.check_free(settings.checkpoint.resume)  # before NeMo writes into it
        return RunFolder(hand_to_exp_manager(trainer, settings.nemo, named.path if named else None))
    if named:
        return named
    if settings.checkpoint.resume:
        raise UserError("--resume needs the run's folder. Pass --output-dir, or --recipe RUN/recipe.json.")
    return new_run_folder()


def _resumed_commit(run: RunFolder, settings: Settings) -> str | None:
    """Return the model's commit that the run started from, unless another model or revision is asked for now."""
    provenance = Provenance.read(run)
    if not (provenance and provenance.base_commit and run.recipe.is_file()):
        return None
    before, now = saved_settings(run.recipe).model, settings.model
    return provenance.base_commit if (before.name, before.revision) == (now.name, now.revision) else None


def _prepare(
    run: RunFolder,
    data: FinetuneDataModule,
    objective: Objective,
    recipe: dict[str, Any],
    stack: ExitStack,
    shows_plan: bool,
) -> tuple[dict[str, Any], Path | None]:
    """Check all input, lock the folder and show the plan. Return the run's identity, and the checkpoint to resume."""
    settings, resume = data.settings, data.settings.checkpoint.resume
    shapes = Shapes(outline_model(data.encoder.spec, settings), data.encoder, settings)
    if shortage := memory_shortage(data, shapes):  # before `run_identity` downloads the weights
        raise UserError(f"{shortage}\n{memory_advice(settings)}")
    facts = [*plan_facts(data, shapes.outline), *disk_facts(settings, shapes, run.path)]
    objective.check(data.splits[0])
    identity = run_identity(data)
    stack.enter_context(run.locked())
    run.check_free(resume)  # another run may have come and gone while the data was read
    step = step_to_resume(run, identity, recipe) if resume else None
    if step and step > data.total_steps:
        raise UserError(
            f"{run.path} has done {step} steps, more than the {data.total_steps} asked for. Raise the limit."
        )
    if resume:
        facts.append(("Resume", f"after step {step}" if step else "no checkpoint yet, so starting afresh"))
    data.save_skipped_rows(run.path / SKIPPED_ROWS)
    for leftover in run.partial_checkpoints():
        remove_partial_checkpoint(leftover)
    if shows_plan:
        say("Plan", "bold")
        show_facts([*facts, ("Output", str(run.path))])
    return identity, run.checkpoint(step) if step else None
