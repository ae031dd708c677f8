"""Logs a run to Weights & Biases. A failure to start refuses the run, and a later failure only gives a warning."""

import os
import re
import shutil
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from vlm_finetune.config import Settings
from vlm_finetune.config.sharing import public_copy, public_recipe
from vlm_finetune.models.devices import device_type
from vlm_finetune.runs.folder import RunFolder
from vlm_finetune.utils.errors import UserError, first_line
from vlm_finetune.utils.files import write_atomically
from vlm_finetune.utils.isolation import environment_variable
from vlm_finetune.utils.ownership import claim_file
from vlm_finetune.utils.terminal import warn

STEP = "trainer/global_step"
FINISH_SECONDS = 900
"""How long a finished job may keep its devices while it uploads. `wandb sync` sends what is left."""
_OFFLINE_ADVICE = "or set WANDB_MODE=offline to keep the logs in the run folder"
# Left to itself, the client also sends what the program prints, its command line, paths and source code, the git
# remote and diff, the list of installed packages, and the name of the host.
_NOTHING_ABOUT_THE_MACHINE: dict[str, Any] = {
    "console": "off",
    "x_disable_meta": True,
    "save_code": False,
    "disable_git": True,
    "x_save_requirements": False,
    "host": "",
    "program": "vlm_finetune",
}


class WandbRefused(UserError):
    """Raised when a W&B run cannot start. No setting of the training is the cause."""


class WandbRun(WandbLogger):
    """Logs to W&B from rank 0. Its W&B run stays open after `fit`, so that the result can be added to it."""

    belongs_to_caller = False
    """Whether the caller of `train` has opened the W&B run. It is then also the caller who finishes it."""
    _has_warned = False

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with self.surviving():
            super().log_metrics(metrics, step)

    def finalize(self, status: str) -> None:
        """Finish the W&B run with an exit code if training has failed or was stopped, unless the caller opened it."""
        if status == "success" or self.belongs_to_caller:
            return
        # Lightning calls this from its handler, and says "failed" for any exception. A stop by a signal has a status.
        exit_code = getattr(sys.exception(), "exit_status", 1)
        with self.surviving():
            if exit_code == 128 + signal.SIGTERM:
                self.experiment.mark_preempting()
            self.experiment.finish(exit_code=exit_code)

    def close(self, summary: Mapping[str, Any], artifact: Path | None) -> None:
        """Add the run's summary, upload the folder `artifact` if there is one, and finish the W&B run."""
        import wandb

        self._has_warned = False  # a lost artifact deserves a warning of its own
        with self.surviving():
            self.experiment.summary.update({name: summary[name] for name in ("best", "train_seconds", "fast_path")})
            if artifact:
                self._log_result(artifact)
        if self.belongs_to_caller:
            return
        with self.surviving():
            self.experiment.finish()
        with self.surviving():
            if wandb.run is None:  # or it would end a run of the caller's own
                wandb.teardown()  # left to the interpreter's exit, a dead service would print a traceback

    def _log_result(self, result: Path) -> None:
        folder = public_copy(result)
        try:  # the client has made its own copy of the files when this call returns
            self.experiment.log_artifact(str(folder), name=f"{result.name}-{self.experiment.id}", type="model")
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def surviving(self) -> Iterator[None]:
        """Turn a failure of W&B in the block into a warning, which is shown only once."""
        try:
            yield
        except Exception as error:  # the client raises all kinds, and none is worth the run
            if not self._has_warned:
                warn(f"W&B failed ({first_line(error)}). The run goes on, and its folder has all metrics and results.")
            self._has_warned = True


def join_wandb_run(experiment: Any, settings: Settings, run: RunFolder, recipe: dict[str, Any]) -> WandbRun:
    """Return a logger for a W&B run that the caller of `train` has opened. The caller's config and charts are kept."""
    logger = WandbRun(experiment=experiment, save_dir=run.path)
    logger.belongs_to_caller = True
    with logger.surviving():
        experiment.config.setdefaults(public_recipe(recipe, with_prompt=settings.wandb.table_rows > 0))
        experiment.define_metric(STEP, hidden=True)
        for group in ("train", "val", "perf"):
            experiment.define_metric(f"{group}/*", step_metric=STEP)
    return logger


def open_wandb_run(settings: Settings, run: RunFolder, recipe: dict[str, Any]) -> WandbRun:
    """Start the W&B run, or continue the one that the run folder names."""
    # The client's own error reports contain tracebacks, and so local paths. They stay off unless the user asks.
    with environment_variable("WANDB_ERROR_REPORTING", os.environ.get("WANDB_ERROR_REPORTING", "false")):
        return _open_wandb_run(settings, run, recipe)


def _open_wandb_run(settings: Settings, run: RunFolder, recipe: dict[str, Any]) -> WandbRun:
    import wandb

    options, id_file = settings.wandb, _claim_id_file(run)
    continued = id_file.read_text(encoding="utf-8").strip() if settings.checkpoint.resume and id_file.exists() else None

    is_in_sweep = "WANDB_SWEEP_ID" in os.environ  # W&B then names the run, or all trials would have one name

    def start(run_id: str | None) -> wandb.Run:
        return wandb.init(
            project=options.project,
            entity=options.entity,
            name=options.name or (None if is_in_sweep else run_name(settings)),
            group=options.group,
            tags=options.tags or None,
            id=run_id,
            resume="allow",
            dir=run.path,
            config=public_recipe(recipe, with_prompt=options.table_rows > 0),
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(quiet=True, finish_timeout=FINISH_SECONDS, **_NOTHING_ABOUT_THE_MACHINE),
        )

    try:
        if wandb.setup().settings.mode in ("online", "shared") and not wandb.login(prompt=False, verify=False):
            raise WandbRefused(
                f"You are not logged in to W&B. Run `wandb login` or set WANDB_API_KEY, {_OFFLINE_ADVICE}."
            )
        try:
            experiment = start(continued or None)
        except wandb.errors.CommError as error:  # a deleted run's id is refused for good, often by a mere timeout
            if not continued:
                raise
            experiment = start(None)
            warn(f"W&B cannot continue the run {continued} ({first_line(error)}). {id_file} now names a new one.")
    except (wandb.Error, ValueError, OSError) as error:
        raise WandbRefused(
            f"W&B cannot start the run: {first_line(error)}\nCheck --wandb-project and your login, {_OFFLINE_ADVICE}."
        ) from error
    write_atomically(id_file, experiment.id.encode())
    experiment.define_metric(STEP, hidden=True)
    experiment.define_metric("*", step_metric=STEP)
    return WandbRun(experiment=experiment, save_dir=run.path)


def _claim_id_file(run: RunFolder) -> Path:
    """Return the file that keeps the id of the W&B run, unless the user has another file of that name."""
    path = run.path / "wandb" / "id.txt"

    def is_our_id(content: bytes) -> bool:
        run_id = content.decode(errors="replace").strip()
        if not re.fullmatch(r"[\w.-]+", run_id):
            return False
        # A start that failed before the first step has left no recipe, but W&B's own folder for that id.
        return run.recipe.exists() or any(path.parent.glob(f"*run-*-{run_id}"))

    return claim_file(path, is_our_id, "id of a W&B run", flag="--output-dir")


def run_name(settings: Settings) -> str:
    """Return the default name of the W&B run, such as `SmolVLM-256M-Instruct-2xcuda-ddp`."""
    trainer, strategy = settings.trainer, settings.trainer.strategy_name or "single"
    return f"{Path(settings.model.name).name}-{trainer.world_size}x{device_type(trainer.accelerator)}-{strategy}"
