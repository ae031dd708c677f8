"""The `export` command."""

import gc
import json
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from peft import PeftModel
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.errors import RunError, UserError, first_line
from vlm_finetune.files import PARTIAL_SUFFIX
from vlm_finetune.forward.comparison.probe import probe_rows
from vlm_finetune.forward.comparison.verify import TOLERANCES
from vlm_finetune.forward.network import Network
from vlm_finetune.generation.generator import OPEN_LIMIT, greedy_options
from vlm_finetune.models.devices import device_type
from vlm_finetune.models.portable_config import make_config_portable
from vlm_finetune.models.precision import DTYPES, compute_dtype, precision_name
from vlm_finetune.models.quantisation import is_prequantised
from vlm_finetune.saved_runs.card import model_card
from vlm_finetune.saved_runs.saved_run import SavedRun
from vlm_finetune.saved_runs.weights import load_tuned_model
from vlm_finetune.terminal import say, warn


def export(run: SavedRun, output: Path) -> int:
    """Merging and both forward passes are in fp32 on the CPU, so weights are rounded once, as they are written."""
    settings = run.settings.model
    if is_prequantised(run.spec.config):
        raise UserError(
            f"{settings.name} is quantised, so nothing can be merged into it. Pass its original as --model."
        )
    dtype = DTYPES.get(run.flags.get("precision") or run.summary.get("precision", "")) or compute_dtype(
        settings.precision, device_type("auto"), run.spec.config
    )
    with _filled(output) as staged:
        whole = replace(settings, use_4bit=False, use_8bit=False, device_map=None, attn_implementation=None)
        model = load_tuned_model(run, whole, torch.float32, torch.device("cpu"))
        expected = _probe_logits(model, run.encoder)
        _write(model.merge_and_unload(safe_merge=True) if isinstance(model, PeftModel) else model, run, dtype, staged)
        del model
        gc.collect()
        found = _probe_logits(*_reloaded(staged, run))
        largest, relative = (found - expected).abs().max().item(), ((found - expected).norm() / expected.norm()).item()
        if not relative <= TOLERANCES[dtype]:
            if dtype == torch.float32 or not found.isfinite().all():
                mend = "" if dtype == torch.float32 else " Try --precision fp32."
                raise RunError(
                    f"The exported logits differ by {relative:.1e} of their size. Nothing was written.{mend}"
                )
            warn(f"Rounding to {precision_name(dtype)} changes this model noticeably. Try --precision fp32.")
        steps = run.step or run.summary.get("steps")
        model_card(run.spec, run.settings, dtype, steps, exported=True).save(staged / "README.md")
    say(f"Wrote {precision_name(dtype)} weights, the processor and a model card to {output}.", "bold")
    whose = "the run's" if run.is_full else "the adapter's"
    say(f"Reloaded with stock transformers, its logits differ from {whose} by at most {largest:.1e}.")
    if settings.quantisation_flag:
        say(f"Both had unquantised base weights. The run had {settings.quantisation_flag}, so some answers may change.")
    if run.spec.is_seq2seq:
        say("transformers serve takes no seq2seq model. The folder's README.md shows how to generate with it.")
    else:
        trust = " --trust-remote-code" * settings.trust_remote_code
        say("Serve it:\n  pip install 'transformers[serving]'")
        say(f"  transformers serve {shlex.quote(str(output.absolute()))}{trust}")
    return 0


def _write(model: PreTrainedModel, run: SavedRun, dtype: torch.dtype, folder: Path) -> None:
    # transformers refuses to save sampling or beam options beside greedy ones.
    unset = dict.fromkeys(["temperature", "top_k", "top_p", "min_p", "early_stopping", "length_penalty", "max_length"])
    model.generation_config.update(**greedy_options(run.encoder), max_new_tokens=OPEN_LIMIT, **unset)
    for parameter in model.parameters():  # and not the buffers
        parameter.data = parameter.data.to(dtype)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config.dtype = dtype
    model.save_pretrained(folder)
    make_config_portable(folder, model.config)
    run.spec.processor.save_pretrained(folder)
    # vLLM and SGLang read no `do_sample`, and would sample at a temperature of 1.
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"temperature": 0.0}, indent=2) + "\n", encoding="utf-8")


def _reloaded(folder: Path, run: SavedRun) -> tuple[nn.Module, RowEncoder]:
    spec, trust = run.spec, run.settings.model.trust_remote_code
    model = spec.auto_class.from_pretrained(folder, dtype=torch.float32, trust_remote_code=trust)
    processor = spec.processor_class.from_pretrained(folder, trust_remote_code=trust)
    return model, RowEncoder(replace(spec, processor=processor), run.encoder.train_on)


@torch.no_grad()
def _probe_logits(model: nn.Module, encoder: RowEncoder) -> Tensor:
    """Of a row with an image, if the model takes any, and of one without."""
    network = Network(model.eval(), encoder, torch.float32)
    with TemporaryDirectory() as folder:
        rows = probe_rows(encoder, Path(folder))
        return torch.cat([network.label_logits(network.collator()([row])) for row in (rows[0], rows[-1])])


@contextmanager
def _filled(output: Path) -> Iterator[Path]:
    """Files reach `output` only once all are written and checked. It may be a mount point, so it is not replaced."""
    staged, existed = output / f".export{PARTIAL_SUFFIX}", output.exists()
    try:
        if existed and (not output.is_dir() or set(output.iterdir()) - {staged}):
            raise UserError(f"{output} exists and is not an empty folder. Choose a new --output.")
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
    except OSError as error:
        raise UserError(f"Cannot write to {output}: {error.strerror}. Choose another --output.") from error
    try:
        yield staged
        for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):
            if path.suffix == ".safetensors":  # written for the owner alone, and a server is often another user
                shutil.copymode(staged / "config.json", path)
            path.rename(output / path.name)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {output}: {first_line(error)}. Free some space, or choose another.") from error
    finally:
        shutil.rmtree(staged, ignore_errors=True)
        if not existed:
            with suppress(OSError):
                output.rmdir()  # only if it is still empty
