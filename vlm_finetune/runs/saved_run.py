"""Opens a run folder, or a bare adapter or model, for the commands that use a trained model.

Code that the folder names is never run, unless the user passes --trust-remote-code.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch

from vlm_finetune.config import Settings
from vlm_finetune.config.data import DataSettings
from vlm_finetune.config.init_from import ADAPTER_CONFIG, refuse_code_in, saved_folder
from vlm_finetune.config.mix import KEYS, as_entry, mix_components, mix_problems
from vlm_finetune.config.model import ModelSettings
from vlm_finetune.config.recipe import saved_code, saved_settings
from vlm_finetune.config.recipe.components import SavedCode, load_component
from vlm_finetune.config.recipe.loading import load_saved_code, warn_if_changed
from vlm_finetune.config.run_flags import ANSWERING, WEIGHTS, as_path, assign_flags, checked_flags
from vlm_finetune.config.section import Declared
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.sources.webdataset import shards_matching
from vlm_finetune.models.devices import first_device
from vlm_finetune.models.image_fitting import fitting_of
from vlm_finetune.models.loading import outline_base, quantised_copies
from vlm_finetune.models.lora import adapter_switches_off, copied_modules
from vlm_finetune.models.quantisation import is_prequantised
from vlm_finetune.models.spec import ModelSpec, load_spec
from vlm_finetune.runs.bare_folder import bare_settings, has_processor
from vlm_finetune.runs.folder import RunFolder
from vlm_finetune.runs.hub_model import download, is_hub_name
from vlm_finetune.runs.provenance import Provenance
from vlm_finetune.runs.shared_question import prompt_changes_own_text
from vlm_finetune.utils.errors import UserError, first_line, raise_together
from vlm_finetune.utils.files import read_object
from vlm_finetune.utils.kept_rows import kept_name
from vlm_finetune.utils.terminal import warn_once

TRUST_ADVICE = "If you trust whoever made the run, pass --trust-remote-code."


@dataclass(frozen=True)
class SavedRun:
    """Represents a trained model on disk, with the settings that it was trained with. Make one with `SavedRun.open`."""

    folder: RunFolder
    settings: Settings
    """The run's settings, changed by the command's flags. Their paths are valid from the working directory."""
    provenance: Provenance | None
    flags: Mapping[str, Any]
    """The flags that the command was given, by keyword."""
    is_bare: bool
    """Whether the folder is the result alone, so that nothing is known of its training."""
    trained_data: DataSettings = field(default_factory=DataSettings)
    """The data settings of the recipe alone, without the command's flags and without what the run has recorded."""
    asks_shared_question: bool = False
    """Whether the prompt in `settings` is not the user's, but the question that all training rows had."""
    step: int | None = None
    """The checkpoint whose weights are wanted. None for the run's result."""
    hub_id: str | None = None
    """The name that was given, if the folder is the Hub's copy of a model. Nothing may be written into it."""

    @classmethod
    def open(
        cls,
        path: str | PathLike[str],
        flags: Mapping[str, Any],
        known: list[Declared] = WEIGHTS + ANSWERING,
        may_download: bool = False,
    ) -> Self:
        """Open a run, or raise a `UserError` if it cannot be used. No weights are loaded.

        Args:
            path: A run folder, or the folder of an adapter or a model.
            flags: The command's flags, by keyword.
            known: The flags that the command takes.
            may_download: Whether `path` may be a Hub id.
        """
        flags, hub_id = checked_flags(flags, known), str(path) if may_download and is_hub_name(path) else None
        path = download(hub_id) if hub_id else as_path(path, "The run")
        folder = RunFolder(saved_folder(path, f"The run folder {path}"))
        provenance, is_bare = Provenance.read(folder), not folder.recipe.is_file()
        if is_bare:
            config = folder.path / ADAPTER_CONFIG
            settings = bare_settings(folder.path, read_object(config) if config.exists() else None, flags.get("model"))
        else:
            settings = saved_settings(folder.recipe)
            _relocate(settings, Path(provenance.working_directory) if provenance else Path.cwd())
        trained_data = replace(settings.data)
        settings.trainer = replace(settings.trainer, accelerator="auto", strategy="auto", devices=1, num_nodes=1)
        settings.model.trust_remote_code = settings.model.gradient_checkpointing = False
        if provenance and provenance.base_commit and "model" not in flags:
            settings.model.revision = provenance.base_commit
        settings.data.system = settings.data.system or (provenance.system if provenance else None)
        if provenance and provenance.boxes and settings.data.prompt is None:
            settings.data.prompt = provenance.boxes["prompt"]  # it names the classes
        asks_shared_question = False
        if provenance and provenance.prompt and settings.data.prompt is None and "prompt" not in flags:
            settings.data.prompt, asks_shared_question = provenance.prompt, True
            settings.data.prompt_first |= provenance.images_first is False
        settings.data.tools = settings.data.tools or (provenance.tools if provenance else None)
        assign_flags(settings, flags, known)
        settings.model.use_8bit &= not settings.model.use_4bit
        if "devices" in flags:  # each device gets a whole model
            settings.model.device_map = None
        if not settings.model.trust_remote_code:
            named = {"attn_implementation": settings.model.attn_implementation} | settings.lora.extra
            refuse_code_in(folder.recipe, named, TRUST_ADVICE)
        run = cls(folder, settings, provenance, flags, is_bare, trained_data, asks_shared_question, hub_id=hub_id)
        step = _checkpoint_step(run, str(flags["checkpoint"])) if "checkpoint" in flags else None
        run = replace(run, step=step)
        _load_code(run)
        if step is None and not run.result.is_dir():
            steps = folder.checkpoint_steps()
            other = f", or pass --checkpoint {steps[-1]}" if steps else ""
            raise UserError(
                f"{folder.path} has no {run.result.name}/, so it has not finished. Use --resume on it{other}."
            )
        if flags.get("use_4bit"):
            raise_together(_problems_in_4_bits(run))
        return run

    @cached_property
    def saved_code(self) -> dict[str, SavedCode]:
        """Return the names and digests of the user's own code that the run was trained with, by the setting's path."""
        return {} if self.is_bare else saved_code(self.folder.recipe)

    def name_of(self, dataset: str) -> str:
        """Return the run's name for `dataset` if that is another path to the run's data, or else `dataset` itself.

        The run's subset and its other settings for that data apply only under the run's name.
        """
        names = self._dataset_names()
        if dataset in names:
            return dataset
        for name in names:
            with suppress(OSError, ValueError, RuntimeError):
                same_rows = kept_name(dataset) is not None and kept_name(dataset) == kept_name(name)
                if same_rows or Path(dataset).expanduser().samefile(Path(name).expanduser()):
                    return name
        return dataset

    def settings_for(self, dataset: str | None) -> Settings:
        """Return the settings for reading `dataset`, or the run's own data if that is None.

        Another dataset is read without the settings that describe only the run's data, such as its subset. It gets
        the question of the training rows for its rows that have none.

        Raises:
            UserError: The run's own data needs a transform that the user has neither named nor trusted.
        """
        if not self.asks_shared_question:
            return self._settings_for(dataset, self.settings.data)
        without = self._settings_for(dataset, self.without_shared_question().settings.data)
        split = self.flags.get("split")
        if not split and (dataset is None or dataset in self._dataset_names()):
            return without  # these rows are read exactly as in training
        with_question = self._settings_for(dataset, self.settings.data)
        name = dataset or without.data.eval_dataset or str(without.data.dataset)
        return without if prompt_changes_own_text(name, split, without, with_question) else with_question

    def without_shared_question(self) -> Self:
        """Return the run with no prompt, if its prompt is only the question that its training rows had."""
        if not self.asks_shared_question:
            return self
        prompt_first = self.flags.get("prompt_first", self.trained_data.prompt_first)
        data = replace(self.settings.data, prompt=None, prompt_first=prompt_first)
        return replace(self, settings=replace(self.settings, data=data), asks_shared_question=False)

    def training_settings(self) -> Settings:
        """Return the settings with which training read its rows. Raises `UserError` as `settings_for` does."""
        transform = self._transform_for(is_runs_data=True) if "data.transform" in self.saved_code else None
        objective = saved_settings(self.folder.recipe).objective
        return replace(self.settings, data=replace(self.trained_data, transform=transform), objective=objective)

    def _settings_for(self, dataset: str | None, data: DataSettings) -> Settings:
        """Return the run's settings with `data`, after fitting that to `dataset` as `settings_for` describes."""
        is_runs_data = dataset is None or dataset in self._dataset_names()
        data = replace(data, transform=self._transform_for(is_runs_data))
        if data.mix and self.boxes and "prompt" not in self.flags and is_runs_data:
            # The prompt of the boxes would make questions of another dataset's plain text.
            data = replace(data, prompt=self.trained_data.prompt)
        if dataset:
            parts = [component.data for component in mix_components(data)]
            data = next((part for part in parts if dataset in (part.dataset, part.eval_dataset)), parts[0])
            for flag in ANSWERING:  # the command's flags win over the settings of one dataset in the mix
                if flag.keyword in self.flags and flag.path.startswith("data.") and not flag.about.is_code:
                    data.assign(flag.path.removeprefix("data."), self.flags[flag.keyword])
        if dataset not in (None, data.dataset, data.eval_dataset):
            layout = self.flags.get("folder_layout", "auto")
            data = replace(data, config=None, revision=None, max_length=None, folder_layout=layout)
        if root := self.flags.get("image_root"):
            data = replace(data, eval_dataset=dataset or data.eval_dataset, eval_image_root=root)
            data = data if dataset else replace(data, image_root=root)
        return replace(self.settings, data=replace(data, config=self.flags.get("dataset_config") or data.config))

    def _dataset_names(self) -> list[str]:
        """Return the names of all datasets that the run was trained or validated on."""
        parts = [component.data for component in mix_components(self.settings.data)]
        return [name for part in parts for name in (part.eval_dataset, part.dataset) if name]

    def _transform_for(self, is_runs_data: bool) -> Any:
        """Return the transform that the user has named, or else the run's transform for the run's own data."""
        saved = self.saved_code.get("data.transform")
        if self.settings.data.transform is not None or saved is None:
            return self.settings.data.transform
        if is_runs_data:
            return self._saved_transform
        warn_once(
            f"{self.folder.path} was trained with the transform {saved.name}, and these rows are read without it. "
            "If they need it too, pass --transform."
        )
        return None

    @cached_property
    def _saved_transform(self) -> Any:
        path, is_trusted = "data.transform", self.settings.model.trust_remote_code
        return load_saved_code(path, self.saved_code[path], is_trusted, self.folder.path).value

    @property
    def title(self) -> str:
        """Return the run's folder or the model's Hub id, as reports show it."""
        return self.hub_id or str(self.folder.path)

    @property
    def device(self) -> torch.device:
        return first_device(self.settings.trainer.accelerator)

    @property
    def is_full(self) -> bool:
        return self.settings.model.full

    @property
    def result(self) -> Path:
        """Return the folder with the trained adapter, or with the whole trained model."""
        if self.is_bare:
            return self.folder.path
        return self.folder.model if self.is_full else self.folder.adapter

    @property
    def start_needed(self) -> str | None:
        """Return the run's --init-from, if the checkpoint lacks the processor or frozen weights from there."""
        lacks = not self.result.is_dir() or (self.step is not None and self.settings.model.full_but_for_vision)
        return self.settings.model.init_from if lacks else None

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Return the content of `summary.json`, which is empty until the run has finished."""
        return read_object(self.folder.summary) if self.folder.summary.exists() else {}

    @property
    def result_step(self) -> int | None:
        """Return the step whose weights are in the result. It is None until the run has finished."""
        return self.summary.get("result_step", self.summary.get("steps"))

    @cached_property
    def base_spec(self) -> ModelSpec:
        """Return the description of the base model, with the run's processor."""
        return self._spec(self.settings.model.name)

    @cached_property
    def spec(self) -> ModelSpec:
        """Return the description of the tuned model. A fully trained model needs no base model for it."""
        return self._spec(str(self.result.absolute())) if self.is_full and self.step is None else self.base_spec

    @cached_property
    def encoder(self) -> RowEncoder:
        """Return the encoder that turns rows into tokens as training did."""
        encoder = RowEncoder(self.spec, self.settings.data.train_on)
        encoder.trained_to_reason = self.provenance.reasons if self.provenance else None
        if self.boxes:
            encoder.boxes.name = self.boxes["convention"]
        return encoder

    @property
    def boxes(self) -> dict[str, Any] | None:
        """Return what the run has recorded about the boxes in its answers, or None if they had none."""
        return self.provenance.boxes if self.provenance else None

    def _spec(self, name: str) -> ModelSpec:
        """Describe the model called `name`, with the processor that was saved beside the result."""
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
            advice = TRUST_ADVICE if "trust_remote_code" in str(error) else "Copy the run folder again."
            raise UserError(f"Cannot load the processor in {self.result}: {first_line(error)}\n{advice}") from error
        saved = replace(spec, processor=processor)
        # A processor that another program has saved may lack these two.
        processor.chat_template = processor.chat_template or spec.processor.chat_template
        saved.tokenizer.pad_token = saved.tokenizer.pad_token or spec.tokenizer.pad_token
        return self._with_new_budget(saved, model) if "max_image_tokens" in self.flags and spec.reads_images else saved

    def _with_new_budget(self, saved: ModelSpec, model: ModelSettings) -> ModelSpec:
        """Return the spec with the image budget of the command's flag, and with the run's tokens and padding.

        A budget can only lower a processor's limits. So it is applied to the base model's processor, not the saved one.
        """
        fitting = fitting_of(saved.processor)
        max_stretch = fitting.max_stretch if fitting.canvases else model.max_stretch  # a bare folder has no setting
        processor = load_spec(replace(model, init_from=None, max_stretch=max_stretch)).processor
        processor.tokenizer, processor.chat_template = saved.tokenizer, saved.processor.chat_template
        return replace(saved, processor=processor)


def _problems_in_4_bits(run: SavedRun) -> Iterator[str]:
    """Yield the reasons why the command's --use-4bit cannot load this run."""
    if run.is_full and run.step is not None:
        yield "--use-4bit cannot load a checkpoint of a --full run. Drop --checkpoint, or `export` it and open that."
    if not run.is_full and not adapter_switches_off(run.settings):
        yield "This adapter changes base weights that --use-4bit would round first. `export` it, and open that."
    if is_prequantised(run.spec.config):
        yield f"The model {run.settings.model.name} is quantised already. Drop --use-4bit."
    if not run.is_full and copied_modules(run.settings.lora.extra):
        yield from quantised_copies(outline_base(run.spec, run.settings.model), run.settings)


def _load_code(run: SavedRun) -> None:
    """Put the family and the transform that the user names or trusts into the run's settings.

    The family shapes every answer, so a run that was trained with one does not open without it.
    """
    settings, saved, folder = run.settings, run.saved_code, run.folder.path
    for keyword, path in [("family", "model.family"), ("transform", "data.transform")]:
        if keyword not in run.flags:
            continue
        if keyword == "family" and path not in saved and not run.is_bare:  # `compare` gives one flag to all its runs
            warn_once(f"{folder} was trained without a family of your own, so --family is not used for it.")
            continue
        component = load_component(path, run.flags[keyword])
        settings.assign(path, component.value)
        if path in saved:
            warn_if_changed(path, saved[path], component, folder)
    if "model.family" in saved and "family" not in run.flags:
        is_trusted = settings.model.trust_remote_code
        settings.model.family = load_saved_code("model.family", saved["model.family"], is_trusted, folder).value
    if "data.collate_fn" in saved:
        warn_once(
            f"{folder} was trained with the collate_fn {saved['data.collate_fn'].name}, which only training uses. "
            "Here, prompts are made by the model's chat template. If your records cannot be read, or the collate_fn "
            "added text to them, pass a --transform that turns each record into `messages`."
        )


def refuse_named_code(config: Path) -> None:
    """Raise a `UserError` if a model's or an adapter's config file would make a library load code."""
    refuse_code_in(config, read_object(config), TRUST_ADVICE)


def _relocate(settings: Settings, trained_in: Path) -> None:
    """Make the relative paths in `settings` start from `trained_in`, the working directory of the training run.

    A path that does not exist there is left as it is, so that it starts from the present working directory.
    """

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
            entry | {key: moved(entry[key]) for key in entry if KEYS[key].about.is_path} for entry in entries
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
