"""Opens a run folder, or a bare adapter or model, for evaluate, predict and export. No code that it names is run."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch

from vlm_finetune.config import Settings
from vlm_finetune.config.init_from import ADAPTER_CONFIG, saved_folder
from vlm_finetune.config.mix import KEYS, as_entry, mix_components, mix_problems
from vlm_finetune.config.named_code import refuse_code_in
from vlm_finetune.config.recipe import saved_settings
from vlm_finetune.config.run_flags import ANSWERING, WEIGHTS, as_path, checked_flags
from vlm_finetune.config.section import Declared
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.sources.webdataset import shards_matching
from vlm_finetune.models.devices import first_device
from vlm_finetune.models.spec import ModelSpec, load_spec
from vlm_finetune.runs.bare_folder import bare_settings, has_processor
from vlm_finetune.runs.folder import RunFolder
from vlm_finetune.runs.provenance import Provenance
from vlm_finetune.utils.errors import UserError, first_line, raise_together
from vlm_finetune.utils.files import read_object
from vlm_finetune.utils.kept_rows import kept_name

TRUST_ADVICE = "If you trust whoever made the run, pass --trust-remote-code."


@dataclass(frozen=True)
class SavedRun:
    folder: RunFolder
    settings: Settings
    """The run's own, with paths that hold from here, and the command's flags on top."""
    provenance: Provenance | None
    flags: Mapping[str, Any]
    """Those that were given, by their keywords."""
    is_bare: bool
    """Whether the folder is the result alone, so that nothing is known of its training."""
    step: int | None = None
    """The checkpoint whose weights are wanted. None for the run's result."""

    @classmethod
    def open(
        cls, path: str | PathLike[str], flags: Mapping[str, Any], known: list[Declared] = WEIGHTS + ANSWERING
    ) -> Self:
        """`flags` are by their keywords, and `known` holds those that the caller takes."""
        flags, path = checked_flags(flags, known), as_path(path, "The run")
        folder = RunFolder(saved_folder(path, f"The run folder {path}"))
        provenance, is_bare = Provenance.read(folder), not folder.recipe.is_file()
        if is_bare:
            config = folder.path / ADAPTER_CONFIG
            settings = bare_settings(folder.path, read_object(config) if config.exists() else None, flags.get("model"))
        else:
            settings = saved_settings(folder.recipe)
            _relocate(settings, Path(provenance.working_directory) if provenance else Path.cwd())
        settings.trainer = replace(settings.trainer, accelerator="auto", strategy="auto", devices=1, num_nodes=1)
        settings.model.trust_remote_code = settings.model.gradient_checkpointing = False
        if provenance and provenance.base_commit and "model" not in flags:
            settings.model.revision = provenance.base_commit
        settings.data.system = settings.data.system or (provenance.system if provenance else None)
        if provenance and provenance.boxes and settings.data.prompt is None:
            settings.data.prompt = provenance.boxes["prompt"]  # it names the classes
        settings.data.tools = settings.data.tools or (provenance.tools if provenance else None)
        for flag in known:
            if flag.keyword in flags and "." in flag.path:
                settings.assign(flag.path, flags[flag.keyword])
        if "devices" in flags:  # each holds a whole model
            settings.model.device_map = None
        if not settings.model.trust_remote_code:
            named = {"attn_implementation": settings.model.attn_implementation} | settings.lora.extra
            refuse_code_in(folder.recipe, named, TRUST_ADVICE)
        run = cls(folder, settings, provenance, flags, is_bare)
        if "checkpoint" in flags and (step := _checkpoint_step(run, str(flags["checkpoint"]))) is not None:
            return replace(run, step=step)
        if not run.result.is_dir():
            other = f", or pass --checkpoint {steps[-1]}" if (steps := folder.checkpoint_steps()) else ""
            raise UserError(
                f"{folder.path} has no {run.result.name}/, so it has not finished. Use --resume on it{other}."
            )
        return run

    def name_of(self, dataset: str) -> str:
        """The run's own spelling, for another path to its data. Its subset and other settings go with that name."""
        datasets = [each.data for each in mix_components(self.settings.data)]
        own = [name for each in datasets for name in (each.eval_dataset, each.dataset) if name]
        for name in [] if dataset in own else own:
            with suppress(OSError, ValueError, RuntimeError):
                same_rows = kept_name(dataset) is not None and kept_name(dataset) == kept_name(name)
                if same_rows or Path(dataset).expanduser().samefile(Path(name).expanduser()):
                    return name
        return dataset

    def settings_for(self, dataset: str | None) -> Settings:
        """For reading these rows: the run's, less what holds only for its own dataset."""
        data = self.settings.data
        own = [name for each in mix_components(data) for name in (each.data.dataset, each.data.eval_dataset)]
        if data.mix and self.boxes and "prompt" not in self.flags and dataset in (None, *own):
            # The prompt of the boxes would make questions of another dataset's plain text.
            data = replace(data, prompt=saved_settings(self.folder.recipe).data.prompt)
        if dataset and data.mix:
            datasets = [each.data for each in mix_components(data)]
            data = next((each for each in datasets if dataset in (each.dataset, each.eval_dataset)), datasets[0])
            flags = [each for each in ANSWERING if each.keyword in self.flags and each.path.startswith("data.")]
            data = replace(data, **{each.path.removeprefix("data."): self.flags[each.keyword] for each in flags})
        if dataset not in (None, data.dataset, data.eval_dataset):
            layout = self.flags.get("folder_layout", "auto")
            data = replace(data, config=None, revision=None, max_length=None, folder_layout=layout)
        if root := self.flags.get("image_root"):
            data = replace(data, eval_dataset=dataset or data.eval_dataset, eval_image_root=root)
            data = data if dataset else replace(data, image_root=root)
        return replace(self.settings, data=replace(data, config=self.flags.get("dataset_config") or data.config))

    @property
    def device(self) -> torch.device:
        return first_device(self.settings.trainer.accelerator)

    @property
    def is_full(self) -> bool:
        return self.settings.model.full

    @property
    def result(self) -> Path:
        return self.folder.path if self.is_bare else self.folder.model if self.is_full else self.folder.adapter

    @property
    def start_needed(self) -> str | None:
        """--init-from, where a checkpoint lacks what came from there: the processor, or frozen weights."""
        lacks = not self.result.is_dir() or (self.step is not None and self.settings.model.full_but_for_vision)
        return self.settings.model.init_from if lacks else None

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Empty until the run has finished."""
        return read_object(self.folder.summary) if self.folder.summary.exists() else {}

    @property
    def result_step(self) -> int | None:
        """The step whose weights the result holds. None until the run has finished."""
        return self.summary.get("result_step", self.summary.get("steps"))

    @cached_property
    def base_spec(self) -> ModelSpec:
        return self._spec(self.settings.model.name)

    @cached_property
    def spec(self) -> ModelSpec:
        """Of the tuned model. Full weights need no base model."""
        return self._spec(str(self.result.absolute())) if self.is_full and self.step is None else self.base_spec

    @cached_property
    def encoder(self) -> RowEncoder:
        encoder = RowEncoder(self.spec, self.settings.data.train_on)
        encoder.trained_to_reason = self.provenance.reasons if self.provenance else None
        if self.boxes:
            encoder.boxes.name = self.boxes["convention"]
        return encoder

    @property
    def boxes(self) -> dict[str, Any] | None:
        return self.provenance.boxes if self.provenance else None

    def _spec(self, name: str) -> ModelSpec:
        model = self.settings.model
        if self.result.is_dir():
            model = replace(model, chat_template=None)  # the result's processor has it, wherever the file is now
        if not model.trust_remote_code and (Path(name) / "config.json").is_file():
            refuse_named_code(Path(name) / "config.json")
        try:
            spec = load_spec(replace(model, name=name, init_from=self.start_needed))
        except UserError as error:
            if "trust_remote_code" in str(error):
                raise UserError(f"The model {name} ships Python code of its own. {TRUST_ADVICE}") from error
            raise
        if not self.result.is_dir() or (self.is_bare and not has_processor(self.result, spec.reads_images)):
            return spec
        try:
            processor = spec.processor_class.from_pretrained(self.result, trust_remote_code=model.trust_remote_code)
        except (OSError, ValueError, ImportError) as error:
            mend = TRUST_ADVICE if "trust_remote_code" in str(error) else "Copy the run folder again."
            raise UserError(f"Cannot load the processor in {self.result}: {first_line(error)}\n{mend}") from error
        saved = replace(spec, processor=processor)
        # One that another program saved may lack these.
        processor.chat_template = processor.chat_template or spec.processor.chat_template
        saved.tokenizer.pad_token = saved.tokenizer.pad_token or spec.tokenizer.pad_token
        return saved


def refuse_named_code(config: Path) -> None:
    refuse_code_in(config, read_object(config), TRUST_ADVICE)


def _relocate(settings: Settings, trained_in: Path) -> None:
    """A relative path means what it meant in training. Where that is gone, it starts from here."""

    def moved(name: str | None) -> str | None:
        with suppress(OSError):
            if name and trained_in != Path.cwd():
                found = trained_in / Path(name).expanduser()
                return str(found) if found.exists() or shards_matching(found) else name
        return name

    for path in (declared.path for declared in Settings.all_declared() if declared.about.is_path):
        settings.assign(path, moved(attrgetter(path)(settings)))
    if settings.data.mix:
        raise_together(mix_problems(settings.data))
        entries = map(as_entry, settings.data.mix)
        settings.data.mix = [
            each | {key: moved(each[key]) for key in each if KEYS[key].about.is_path} for each in entries
        ]
    if settings.fast.cache_dir and not Path(settings.fast.cache_dir).expanduser().is_dir():
        settings.fast.cache_dir = None


def _checkpoint_step(run: SavedRun, wanted: str) -> int | None:
    """Return the step that --checkpoint names, or None where only the run's result has that step's weights."""
    steps, path = run.folder.checkpoint_steps(), run.folder.path
    if wanted == "best":
        if not run.summary.get("best"):
            raise UserError(f"{path} has no best checkpoint: that needs a finished run with validation rows.")
        wanted = str(run.summary["best"]["step"])
    elif wanted == "last" and (steps or run.summary):
        wanted = str(max([*steps, run.summary.get("steps", 0)]))
    if wanted.isdecimal() and int(wanted) in steps:
        return int(wanted)
    if wanted == str(run.result_step):
        return None
    kept = f"It has those of steps {', '.join(map(str, steps))}." if steps else "It has none."
    raise UserError(f"{path} has no checkpoint of step {wanted}. {kept}")
