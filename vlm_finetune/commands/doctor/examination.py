"""Runs the trials of `doctor` one after another, and prints each result as soon as it is known."""

import copy
import gc
import math
import platform
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from rich.table import Column, Table

from vlm_finetune.commands.doctor import modes, random_qwen
from vlm_finetune.commands.doctor.trial_model import TrialModel
from vlm_finetune.config import Settings
from vlm_finetune.data.index.parallel import core_count
from vlm_finetune.engine.fast_path import STOCK, FastPath
from vlm_finetune.models.devices import device_problems, device_type
from vlm_finetune.models.precision import precision_name
from vlm_finetune.utils.errors import raise_together
from vlm_finetune.utils.terminal import console, counted, say, show_facts

IMAGES = 2
CPU_IMAGE_TOKENS, GPU_IMAGE_TOKENS = 64, 256
_MODES = {"4bit": "4-bit", "liger": "Liger", "two_processes": "2 ranks"}


def examine(settings: Settings, model: str | None, report: dict[str, Any]) -> None:
    """Run all trials, and write their results into `report`. `model` is the user's model, or None for the built-in one.

    If a trial raises, `report` keeps the earlier results. Its key `right` is set last, and says whether all is well.
    """
    report["devices"] = list(_devices())
    show_facts(("Device", device) for device in report["devices"])
    raise_together(device_problems(settings.trainer))
    with TemporaryDirectory() as name:
        built_in = _with_built_in_model(settings, Path(name))
        is_finite = _try_model(built_in, model, report)
        # The other trials need the first GPU too, and a large --model may have filled it.
        gc.collect()
        torch.cuda.empty_cache()
        with modes.two_processes(built_in, IMAGES * random_qwen.QUESTIONS_AN_IMAGE, Path(name)) as two_processes:
            findings = modes.four_bits(built_in), modes.liger(built_in), two_processes()
    report["modes"] = dict(zip(_MODES, map(asdict, findings), strict=True))
    show_facts((_MODES[mode], "{verdict}: {detail}".format(**found)) for mode, found in report["modes"].items())
    report["right"] = is_finite and all(finding.verdict != "wrong" for finding in findings)


def _try_model(built_in: Settings, model: str | None, report: dict[str, Any]) -> bool:
    """Load `model` or the built-in one, and report its fast path and speed. Return whether a step on it is finite."""
    settings = copy.deepcopy(built_in)
    settings.model.name = model or built_in.model.name
    loaded = TrialModel(settings)
    path = _examine_model(loaded, model, report)
    fast, plain = loaded.tokens_per_second(path), loaded.tokens_per_second(STOCK)
    report["tokens_per_second"] = {"fast": fast, "plain": plain}
    rows = f"{counted(len(loaded.rows), 'row')} about {counted(len(_images(loaded)), 'new image')}"
    show_facts([("Speed", f"{fast:,.0f} tokens a second, against {plain:,.0f} with --plain, over {rows}")])
    loss, gradient = loaded.step(path)
    is_finite = math.isfinite(loss) and bool(0 < gradient.norm() < math.inf)
    if not is_finite:
        say(f"A step has a loss of {loss:.4g} and a gradient norm of {gradient.norm():.4g}. Try --precision fp32.")
    return is_finite


def _devices() -> Iterator[str]:
    """Yield a line that describes the machine, and then one for each GPU."""
    yield f"{platform.system()} on {platform.machine()}, {counted(core_count(), 'CPU core')}"
    for number in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu, runtime = torch.cuda.get_device_properties(number), torch.version.cuda or torch.version.hip
        yield f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB, capability {gpu.major}.{gpu.minor}, runtime {runtime}"
    if torch.backends.mps.is_available():
        yield "an Apple GPU"


def _with_built_in_model(settings: Settings, folder: Path) -> Settings:
    """Save a small random model and some rows for it in `folder`, and return a copy of the settings that uses them."""
    settings, on_cpu = copy.deepcopy(settings), device_type(settings.trainer.accelerator) == "cpu"
    settings.model.name = str(random_qwen.save_model(folder / "model", random_qwen.SMALL))
    settings.model.max_image_tokens = CPU_IMAGE_TOKENS if on_cpu else GPU_IMAGE_TOKENS
    settings.data.dataset = str(random_qwen.write_rows(folder / "data", IMAGES))
    settings.fast.cache_dir = str(folder / "cache")
    return settings


def _examine_model(loaded: TrialModel, model: str | None, report: dict[str, Any]) -> FastPath:
    """Make the start-up comparison, report each part and shortcut, and return the fast path that has passed."""
    network = loaded.network
    report["model"] = f"{model or 'built in, small and random'} ({network.encoder.spec.config.model_type})"
    report["precision"], report["precision_reason"] = precision_name(network.dtype), loaded.why_precision
    precision = f"{report['precision']} on {network.device.type}: {loaded.why_precision}"
    show_facts([("Model", report["model"]), ("Precision", precision)])
    path = loaded.verified_path()
    report |= {"fast_path": path.on, "shortcuts": path.taken, "verdicts": loaded.check_results(path)}
    errors = (Column(f"{name} error", justify="right") for name in ("Logit", "Loss", "Gradient"))
    table = Table("Part or shortcut", "Result", *errors)
    reasons = []
    for name, result in report["verdicts"].items():
        measured = ("" if error is None else f"{error:.1e}" for error in (result["errors"] or {}).values())
        table.add_row(name, "on" if result["on"] else "off", *measured)
        if not result["on"]:
            reasons.append(("Off", f"{name}: {result['reason']}. {result['mend']}"))
    console.print(table)
    show_facts(reasons)
    return path


def _images(loaded: TrialModel) -> set[str]:
    """Return the digests of the distinct images in the trial's rows."""
    return {image.digest for row in loaded.rows for image in row.images}
