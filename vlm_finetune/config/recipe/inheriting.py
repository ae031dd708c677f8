"""Copies settings into a recipe from the run or the adapter that `--init-from` names."""

from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

from vlm_finetune.config import Settings
from vlm_finetune.config.init_from import InitSource, refuse_code_of_base
from vlm_finetune.config.model import LoraSettings
from vlm_finetune.config.recipe.building import Recipe, build_settings
from vlm_finetune.config.recipe.components import code_in
from vlm_finetune.config.recipe.loading import load_saved_code, saved_code, saved_settings, warn_if_changed
from vlm_finetune.config.recipe.overrides import set_value
from vlm_finetune.config.settings import DECLARED
from vlm_finetune.utils.errors import UserError, raise_together
from vlm_finetune.utils.terminal import warn

# These decide how a prompt looks, so the earlier weights expect them.
_INHERITED_SETTINGS = (
    "model.max_image_tokens",
    "model.max_stretch",
    "model.box_convention",
    "model.family_table",
    "model.template_date",
    "model.always_append_eos",
    "data.prompt",
    "data.suffix",
    "data.system",
    "data.tools",
    "data.prompt_first",
    "data.video_frames",
)
_QUANTISATION = ("model.use_4bit", "model.use_8bit", "model.quant_type", "model.nested_quant")
# These decide which weights the adapter has, so they cannot change.
_SHAPE = (
    *("lora.rank", "lora.alpha", "lora.targets", "lora.modules"),
    *("model.train_vision", "model.train_vision_layers", "model.train_connector"),
)
_NAMES_FOR_PEFT_KEYS = {"r": "rank", "lora_alpha": "alpha", "target_modules": "modules"}
_IGNORED_PEFT_KEYS = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_type", "peft_version", "task_type"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config"),
)


def inherit(recipe: Recipe, named: set[str], is_trusted: bool) -> None:
    """Copy the starting run's settings into the recipe, except those that the user has chosen.

    Args:
        recipe: A recipe with `model.init_from`. A setting that differs from its default counts as chosen.
        named: The paths that flags and overrides have set. They count as chosen too.
        is_trusted: Whether the code that the starting run records may run.
    """
    current = build_settings(recipe, check_conflicts=False)
    assert current.model.init_from
    start = InitSource.find(current.model.init_from)
    earlier = _of_run(start, start.run) if start.run else _of_adapter(start)
    given = named | {path for path, declared in DECLARED.items() if attrgetter(path)(current) != declared.default}
    given |= {f"lora.{name}" for name in current.lora.extra}
    paths = list(_INHERITED_SETTINGS)
    if "model.name" not in given or current.model.name == earlier.model.name:
        paths += ["model.name", "model.revision"]
    if start.is_full:
        paths += ["model.full", "model.freeze_vision", "model.train_connector", "model.train_vision_layers"]
        raise_together(_needs_full(start, current, given))
    elif not current.model.full:
        paths += [*_SHAPE, *(f"lora.{name}" for name in earlier.lora.extra)]
        if not current.model.quantisation_flag:
            paths += _QUANTISATION
        raise_together(_other_shapes(start, current, earlier, given))
    if current.objective.needs.generates:  # its rows have no answers, which would show whether the model is to reason
        paths += ["objective.reasoning"]
    for path in paths:
        if path not in given:
            set_value(recipe, path, _value(earlier, path))
    if not recipe.model.name:
        raise UserError(f"--init-from {start.name} names no base model. Pass --model.")
    if "model.name" not in given:
        refuse_code_of_base(recipe.model.name)
    if start.run:
        _check_code(recipe, start.run, named, is_trusted)


def _check_code(recipe: Recipe, run: Path, named: set[str], is_trusted: bool) -> None:
    """Require the family of the starting run, and warn of its other code that the recipe goes without."""
    components, source = code_in(recipe), f"--init-from {run}"
    for path, saved in saved_code(run / "recipe.json").items():
        if path == "model.family" and path in components:
            warn_if_changed(path, saved, components[path], source)
        elif path in components or path in named:
            continue
        elif path == "model.family":
            set_value(recipe, path, load_saved_code(path, saved, is_trusted, source))
        else:
            warn(f"{source} used {saved.name} as {path}. Code is not inherited, so this run goes without it.")


def _of_run(start: InitSource, run: Path) -> Settings:
    """Return the settings of a finished run, completed by what the run has recorded about its model and rows."""
    settings, sources = saved_settings(run / "recipe.json"), start.sources
    trained_in = Path(sources.get("working_directory", Path.cwd()))
    base = trained_in / Path(settings.model.name).expanduser()
    if trained_in != Path.cwd() and base.is_dir():
        settings.model.name = str(base)
    settings.model.revision = sources.get("base_commit") or settings.model.revision
    settings.data.system = settings.data.system or sources.get("system")
    settings.data.tools = settings.data.tools or sources.get("tools")
    settings.objective.reasoning = bool(sources.get("reasons"))
    return settings


def _of_adapter(start: InitSource) -> Settings:
    """Return the settings that a PEFT adapter's config stands for."""
    settings, config = Settings(), start.adapter_config
    kind = config.get("peft_type")
    if kind != "LORA":
        raise UserError(f"--init-from {start.name} is an adapter of type {kind}. Only LoRA can be trained on.")
    settings.model.name, settings.model.revision = config.get("base_model_name_or_path") or "", config.get("revision")
    # Keys at PEFT's default are left out, so that an older PEFT, which does not know some of them, accepts the rest.
    shape = {
        key: value for key, value in config.items() if key not in _IGNORED_PEFT_KEYS and not _is_default(key, value)
    }
    settings.lora = LoraSettings.collect(**{_NAMES_FOR_PEFT_KEYS.get(key, key): value for key, value in shape.items()})
    if isinstance(settings.lora.modules, list):
        settings.lora.modules.sort()  # PEFT saves a set
    problems = [*settings.value_problems(), *settings.lora.conflicts()]
    raise_together(f"--init-from {start.name} cannot be used: {problem}" for problem in problems)
    return settings


def _is_default(key: str, value: Any) -> bool:
    """Return whether `value` is PEFT's default for this key of an adapter's config."""
    usual = {"bias": "none", "init_lora_weights": True}
    return value in (None, "", [], {}) or value is False or value == usual.get(key)


def _needs_full(start: InitSource, current: Settings, given: set[str]) -> Iterator[str]:
    """Yield a message for each chosen setting that needs an adapter, although the starting run has none."""
    asked = [path for path in sorted(given) if path.startswith("lora.")]
    if current.model.quantisation_flag:
        asked.append(current.model.quantisation_flag)
    if "model.full" in given and not current.model.full:
        asked.append("model.full=false")
    for name in asked:
        yield (
            f"{name} is for an adapter, and --init-from {start.name} has trained the whole model. "
            f"Drop it, or train a new adapter on those weights with --model {start.folder}."
        )


def _other_shapes(start: InitSource, current: Settings, earlier: Settings, given: set[str]) -> Iterator[str]:
    """Yield a message for each chosen setting that would give the adapter another shape than it has."""
    for path in sorted(given):
        if path in _SHAPE or (path.startswith("lora.") and path not in DECLARED):
            wanted, found = _value(current, path), _value(earlier, path)
            if wanted != found and (found is not None or not _is_default(path.removeprefix("lora."), wanted)):
                label = DECLARED[path].label if path in DECLARED else path
                has = "was trained without that setting" if found is None or found is False else f"has {found}"
                yield (
                    f"{label} is {wanted}, and the adapter of --init-from {start.name} {has}. An adapter keeps its "
                    "shape: drop the setting, or `export` the adapter and pass the result as --model."
                )


def _value(settings: Settings, path: str) -> Any:
    return attrgetter(path)(settings) if path in DECLARED else settings.lora.extra.get(path.removeprefix("lora."))
