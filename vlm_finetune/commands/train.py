"""The `train` command."""

import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vlm_finetune.commands.closing import finish
from vlm_finetune.commands.observers import attach_observers
from vlm_finetune.commands.plan import plan_facts
from vlm_finetune.config import Settings
from vlm_finetune.data.datamodule import FinetuneDataModule
from vlm_finetune.errors import UserError
from vlm_finetune.models.loading import outline_model
from vlm_finetune.terminal import error_console, say, show_facts
from vlm_finetune.training.failures import explained_failures
from vlm_finetune.training.module import FinetuneModule
from vlm_finetune.training.progress import Progress
from vlm_finetune.training.ranks import AgreedFailure, tied_to_launcher
from vlm_finetune.training.recorder import RunRecorder, Stopped
from vlm_finetune.training.resume import find_resume_point, run_identity
from vlm_finetune.training.run_folder import RunFolder, new_run_folder
from vlm_finetune.training.trainer import build_trainer


def train(settings: Settings, recipe: dict[str, Any]) -> int:
    """Every rank runs this. Rank 0 checks the input and claims the folder before it starts the others."""
    trainer = build_trainer(settings.trainer)
    data = FinetuneDataModule(settings)
    run = RunFolder(Path(settings.output_dir).expanduser()) if settings.output_dir else new_run_folder()
    with tied_to_launcher(), ExitStack() as stack:
        if trainer.is_global_zero:
            recorder, checkpoint = _prepare(run, data, recipe, stack)
            trainer.callbacks.append(Progress())  # type: ignore[attr-defined]
        else:
            data.prepare_data()
            recorder = RunRecorder(run, settings.checkpoint, {}, recipe)
            checkpoint = (
                run.path if settings.checkpoint.resume and run.checkpoint_steps() else None
            )  # rank 0 says which
        attach_observers(trainer, data, run, recipe)
        trainer.callbacks.append(recorder)  # type: ignore[attr-defined]
        try:
            with explained_failures(settings):
                module = FinetuneModule(settings)
                trainer.fit(module, datamodule=data, ckpt_path=checkpoint)
                finish(module, recorder)
        except (Stopped, AgreedFailure) as ending:
            # The other ranks leave quietly: Lightning would answer their failure by killing rank 0 unheard.
            return _report(ending, recorder) if trainer.is_global_zero else 0
    return 0


def _prepare(
    run: RunFolder, data: FinetuneDataModule, recipe: dict[str, Any], stack: ExitStack
) -> tuple[RunRecorder, Path | None]:
    settings, resume = data.settings, data.settings.checkpoint.resume
    run.check_free(resume)
    facts = plan_facts(data, outline_model(data.encoder.spec, settings))
    identity = run_identity(data)
    stack.enter_context(run.locked())
    run.check_free(resume)  # another run may have come and gone while the data was read
    point = find_resume_point(run, identity) if resume else None
    if point and point.step > data.total_steps:
        raise UserError(
            f"{run.path} has done {point.step} steps, more than the {data.total_steps} asked for. Raise the limit."
        )
    if resume:
        facts.append(("Resume", f"after step {point.step}" if point else "no checkpoint yet, so starting afresh"))
    say("Plan", "bold")
    show_facts([*facts, ("Output", str(run.path))])
    return RunRecorder(run, settings.checkpoint, identity, recipe), point.path if point else None


def _report(ending: Stopped | AgreedFailure, recorder: RunRecorder) -> int:
    if not isinstance(ending, Stopped):
        raise ending
    error_console.print(str(ending))
    if recorder.run.checkpoint_steps():
        recipe = shlex.quote(str(recorder.run.recipe))
        error_console.print(f"To continue:\n  python -m vlm_finetune --recipe {recipe} --resume")
    return ending.exit_status
