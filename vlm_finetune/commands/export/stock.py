"""Exports merged weights and a processor that stock transformers, vLLM and SGLang can load."""

import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from peft.tuners import lora
from transformers import PreTrainedModel

from vlm_finetune.commands.export.answers import Question
from vlm_finetune.commands.export.base import encoder_with, probe_logits, unquantised
from vlm_finetune.commands.export.layered import LayeredModel
from vlm_finetune.commands.export.shards import save_in_shards
from vlm_finetune.commands.export.template import served_processor, without_text
from vlm_finetune.commands.export.vllm import media_flags, tool_flags
from vlm_finetune.config.recipe.components import absolute_reference
from vlm_finetune.data.collate import StockCollator
from vlm_finetune.engine.generation.decode_state import Vocabulary
from vlm_finetune.engine.generation.generator import greedy_options
from vlm_finetune.engine.self_check import TOLERANCES
from vlm_finetune.models.families.paligemma import PaliGemma
from vlm_finetune.models.precision import DTYPES, compute_dtype, precision_name
from vlm_finetune.runs.answerer import token_limit_of
from vlm_finetune.runs.placement import placed
from vlm_finetune.runs.result import make_config_portable
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.errors import RunError
from vlm_finetune.utils.files import write_json
from vlm_finetune.utils.terminal import warn

_VLLM_TEMPLATE = "vllm_chat_template.jinja"
MOST_LOST = 0.01
"""By default, an export is written in 16 bits only if that loses no more than this share of the adapter."""


class StockExporter:
    """Writes and checks an export in transformers' own format."""

    def problems(self, run: SavedRun) -> Iterator[str]:
        for keyword in ("gguf_type", "llama_cpp"):
            if keyword in run.flags:
                yield f"--{keyword.replace('_', '-')} goes with --format gguf. Add that, or leave it out."

    def choose_dtype(self, model: LayeredModel, run: SavedRun) -> tuple[torch.dtype, str | None]:
        """Choose the export's dtype.

        It is --precision, or else the run's dtype, unless that would round part of the adapter away.
        """
        asked = DTYPES.get(run.flags.get("precision", ""))
        if asked:
            lost = share_lost(model, asked)
            return asked, _loss_note(asked, lost) if lost > MOST_LOST else None
        run_dtype = _training_dtype(run)
        lost = share_lost(model, run_dtype)
        if lost <= MOST_LOST:
            return run_dtype, None
        smaller = f"--precision {precision_name(run_dtype)} would halve their size."
        return torch.float32, f"{_loss_note(run_dtype, lost)} So the weights are in fp32. {smaller}"

    def disk_bytes(self, run: SavedRun, dtype: torch.dtype) -> float:
        return dtype.itemsize

    def precision(self, run: SavedRun, dtype: torch.dtype) -> str:
        return precision_name(dtype)

    def probe(self, model: LayeredModel, run: SavedRun) -> torch.Tensor:
        return probe_logits(model, run.encoder)

    def write(self, merged: LayeredModel, run: SavedRun, dtype: torch.dtype, staged: Path) -> None:
        """Save the weights, a generation config for greedy decoding, and a processor that gives training's prompts."""
        greedy = greedy_options(run.encoder, bool(run.encoder.trained_to_reason))
        # transformers refuses to save sampling or beam options beside greedy ones.
        unset = "temperature", "top_k", "top_p", "min_p", "early_stopping", "length_penalty", "max_length"
        model: PreTrainedModel = merged.model
        model.generation_config.update(**greedy, max_new_tokens=token_limit_of(run), **dict.fromkeys(unset))
        save_in_shards(merged, dtype, staged)
        make_config_portable(staged, model.config)
        processor = served_processor(run)
        processor.save_pretrained(staged)
        if _vllm_adds_image_tokens(run):
            template = without_text(processor.chat_template, str(processor.image_token))
            (staged / _VLLM_TEMPLATE).write_text(template, encoding="utf-8")
        # vLLM and SGLang read no `do_sample`, and would sample at a temperature of 1.
        path = staged / "generation_config.json"
        write_json(path, json.loads(path.read_bytes()) | {"temperature": 0.0})

    def check(self, staged: Path, run: SavedRun, dtype: torch.dtype, expected: torch.Tensor) -> str:
        """Reload the folder with transformers, and compare its logits with the tuned model's."""
        spec, trust = run.spec, run.settings.model.trust_remote_code
        settings = replace(unquantised(run.settings.model), name=str(staged))
        model = LayeredModel.load(replace(spec, name=str(staged), commit=None), settings)
        processor = spec.processor_class.from_pretrained(staged, trust_remote_code=trust)
        processor.chat_template = spec.processor.chat_template  # the probe's rows have no system turn
        found = probe_logits(model, encoder_with(processor, run))
        largest = (found - expected).abs().max().item()
        relative = ((found - expected).norm() / expected.norm()).item()
        if not relative <= TOLERANCES[dtype]:
            if dtype == torch.float32 or not found.isfinite().all():
                fix = "" if dtype == torch.float32 else " Try --precision fp32."
                raise RunError(f"The exported logits differ by {relative:.1e} of their size. Nothing was written.{fix}")
            warn(f"Rounding to {precision_name(dtype)} changes this model noticeably. Try --precision fp32.")
        whose = "the run's" if run.is_full else "the adapter's"
        return f"Reloaded with stock transformers, its logits differ from {whose} by at most {largest:.1e}."

    def require_runner(self, run: SavedRun) -> None:
        """Do nothing, because transformers is always installed."""

    def answers(self, staged: Path, run: SavedRun, questions: Sequence[Question]) -> Iterator[str]:
        """Answer one row at a time with transformers' `generate`, from the export's own processor and settings.

        The images are prepared by the `ImageFitting` in that processor, which is the one in the card's code.
        """
        spec, trust = run.spec, run.settings.model.trust_remote_code
        if run.device.type != "cuda":  # this raises if the export does not fit
            placed(spec, unquantised(run.settings.model), _saved_dtype(staged), run.device)
        # With "auto", the layers that do not fit on the GPUs wait in the host's memory.
        device_map = "auto" if run.device.type == "cuda" else {"": run.device}
        model = spec.auto_class.from_pretrained(staged, dtype="auto", device_map=device_map, trust_remote_code=trust)
        encoder = encoder_with(spec.processor_class.from_pretrained(staged, trust_remote_code=trust), run)
        collate = StockCollator(encoder, model.dtype, "left")
        for question in questions:
            prompt = encoder.encode_prompt(question.row)
            inputs = {name: value.to(run.device) for name, value in collate([prompt]).inputs.items()}
            tokens = model.generate(**inputs, max_new_tokens=question.token_limit)[0].tolist()
            new_tokens = tokens[1 if spec.is_seq2seq else len(prompt) :]
            yield Vocabulary(run.encoder, run.encoder.reasons_in(question.row)).answer(new_tokens)

    def advice(self, run: SavedRun, dtype: torch.dtype) -> Iterator[str]:
        if dtype != torch.float32 and not run.is_full:
            yield f"Merging into {precision_name(dtype)} rounds the weights. Try --precision fp32."

    def usage(self, run: SavedRun) -> None:
        return None

    def how_to_serve(self, run: SavedRun, folder: Path, dtype: torch.dtype) -> str:
        """Return the commands for our server and for vLLM.

        Our server is given the run and not the export, which has neither the run's --prompt nor its box convention.
        """
        given = {name: run.flags[name] for name in ("checkpoint", "model") if name in run.flags}
        trust = ["--trust-remote-code"] if run.settings.model.trust_remote_code else []
        arguments = [str(run.folder.path.absolute()), *(f"--{name}={value}" for name, value in given.items()), *trust]
        if run.flags.get("allow_other_base"):
            arguments.append("--allow-other-base")
        if run.settings.model.family is not None and "family" in run.flags:  # the server needs it too
            family = run.flags["family"]
            arguments += ["--family", absolute_reference(family) if isinstance(family, str) else "FILE.py:NAME"]
        ours = f"Serve it:\n  python -m vlm_finetune serve {shlex.join(arguments)}"
        if run.spec.is_seq2seq:
            return ours
        words = [str(folder.absolute()), *trust]
        if dtype == torch.float32 and _training_dtype(run) != torch.float32:
            words += ["--dtype", "float32"]  # it was chosen to keep the adapter, and vLLM would round it to 16 bits
        if _vllm_adds_image_tokens(run):
            words += ["--chat-template", str(folder.absolute() / _VLLM_TEMPLATE)]
        words += [*media_flags(run), *tool_flags(run)]
        return f"{ours}\nOr, for heavy traffic:\n  vllm serve {shlex.join(words)}"


def _training_dtype(run: SavedRun) -> torch.dtype:
    """Return the dtype that the run was trained in or, for a bare folder, the one that this machine would choose."""
    trained_in = DTYPES.get(run.summary.get("precision", ""))
    return trained_in or compute_dtype(run.settings.model.precision, run.device.type, run.spec.config)


def _saved_dtype(folder: Path) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, json.loads((folder / "config.json").read_bytes())["dtype"])
    return dtype


def _loss_note(dtype: torch.dtype, lost: float) -> str:
    return f"Merging into {precision_name(dtype)} rounds away {lost:.0%} of what the adapter changes in the weights."


def _vllm_adds_image_tokens(run: SavedRun) -> bool:
    """Return whether vLLM puts the image tokens before the prompt itself, and leaves the template's placeholder in."""
    return isinstance(run.spec.family, PaliGemma)


@torch.no_grad()
def share_lost(model: LayeredModel, dtype: torch.dtype) -> float:
    """Return the share of the adapter's change to the weights that merging into `dtype` would round away.

    A weight does not move at all if its change is under half the distance to the next number of that type. So a small
    adapter shrinks towards the base model, while a large one only gains unbiased noise. This measures the shrinking:
    it projects the change that survives onto the whole change. `model` is not yet merged.
    """
    if dtype == torch.float32:
        return 0.0
    surviving = whole = 0.0
    for layer in model.model.modules():
        if isinstance(layer, lora.Linear | lora.Embedding | lora.ParamWrapper):
            with model.reading(layer):
                weight = getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))
                change = layer.get_delta_weight(layer.active_adapters[0])
                rounded_change = (weight + change).to(dtype).float() - weight.to(dtype).float()
            surviving += (rounded_change * change).sum().item()
            whole += change.square().sum().item()
    return max(1 - surviving / whole, 0.0) if whole else 0.0
