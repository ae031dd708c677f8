"""Defines `GgufExporter`, which writes a language model and its vision projector as two GGUF files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from vlm_finetune.commands.export.answers import Question
from vlm_finetune.commands.export.gguf.answers import answers_in_server
from vlm_finetune.commands.export.gguf.check import base_log_probs, check_in_server, next_token_log_probs
from vlm_finetune.commands.export.gguf.converter import architectures, convert, find_converter, find_quantiser, quantise
from vlm_finetune.commands.export.gguf.server import PROGRAM, Command, find_server
from vlm_finetune.commands.export.gguf.source import is_one_tile, language_architectures, model_class, write_source
from vlm_finetune.commands.export.layered import LayeredModel
from vlm_finetune.models.families.gemma import Gemma4
from vlm_finetune.models.families.qwen import Qwen2VL
from vlm_finetune.runs.card import Usage
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.imports import require

# For these model types the converter expects layers that predict several tokens, which transformers does not load.
_WITH_DRAFT_LAYERS = ("qwen3_5", "qwen3_next")
_BYTES_ON_DISK = {"f16": 2, "q8_0": 1 + 2 / 32, "q4_k_m": 2 + 0.65}
"""What the output takes for each weight. q8_0 has a 16-bit scale for each 32 weights, and q4_k_m is made from f16."""


class GgufExporter:
    """Writes and checks an export in llama.cpp's format."""

    def problems(self, run: SavedRun) -> Iterator[str]:
        if "precision" in run.flags:
            yield "--format gguf takes --gguf-type f16, q8_0 or q4_k_m, in place of --precision."
        try:
            reason = _why_llama_cpp_cannot_run(run)
            if reason:
                what = f"{run.settings.model.name} is a {run.spec.config.model_type}"
                yield f"{what}, {reason}. Export it without --format gguf."
            elif _type(run) == "q4_k_m":
                find_quantiser(_converter(run).parent)
        except UserError as missing:
            yield str(missing)

    def choose_dtype(self, model: LayeredModel, run: SavedRun) -> tuple[torch.dtype, None]:
        """Return fp32, which the converter always reads. --gguf-type says what it writes."""
        return torch.float32, None

    def disk_bytes(self, run: SavedRun, dtype: torch.dtype) -> float:
        """Count the converter's input and its output."""
        return dtype.itemsize + _BYTES_ON_DISK[_type(run)]

    def precision(self, run: SavedRun, dtype: torch.dtype) -> str:
        return _type(run)

    def probe(self, model: LayeredModel, run: SavedRun) -> torch.Tensor:
        with model.running() as running:
            return next_token_log_probs(running, run) if _server(run) else torch.empty(0)

    def write(self, merged: LayeredModel, run: SavedRun, dtype: torch.dtype, staged: Path) -> None:
        script, (model, projector) = _converter(run), _files(run, staged)
        flags = ["--outtype", _converted_type(run), f"--model-name={run.folder.path.resolve().name}"]
        has_drafts = run.spec.config.model_type.startswith(_WITH_DRAFT_LAYERS) and b"--no-mtp" in script.read_bytes()
        architecture = next(name for name in language_architectures(run) if name in architectures(script)[0])
        with TemporaryDirectory(dir=staged) as folder:  # the system's temporary folder may be too small
            source = Path(folder)
            write_source(merged, run, architecture, source)
            converted = model if _converted_type(run) == _type(run) else source / "model.gguf"
            convert(script, source, converted, *flags, *(["--no-mtp"] if has_drafts else []))
            if converted != model:
                quantise(find_quantiser(script.parent), converted, model, _type(run))
            if run.spec.reads_images:
                convert(script, source, projector, *flags, "--mmproj")

    def check(self, staged: Path, run: SavedRun, dtype: torch.dtype, expected: torch.Tensor) -> str:
        if not _server(run):
            return f"The files are unchecked, since {PROGRAM} is not installed. docs/export.md shows how to get it."
        return check_in_server(local_command(run, staged), run, expected, base_log_probs(run))

    def require_runner(self, run: SavedRun) -> None:
        if not _server(run):
            raise UserError(f"{PROGRAM} is not installed.")

    def answers(self, staged: Path, run: SavedRun, questions: Sequence[Question]) -> Iterator[str | None]:
        return answers_in_server(local_command(run, staged), run, questions)

    def advice(self, run: SavedRun, dtype: torch.dtype) -> Iterator[str]:
        if _type(run) != "f16":
            yield f"{_type(run)} rounds the weights coarsely. Export with --gguf-type f16 to avoid that."
        if run.spec.reads_images:
            yield "llama.cpp prepares images in its own way. An export without --format gguf keeps that of training."

    def usage(self, run: SavedRun) -> Usage:
        return Usage("gguf", _type(run), f"```bash\n{_command(run, Path(), PROGRAM)}\n```")

    def how_to_serve(self, run: SavedRun, folder: Path, dtype: torch.dtype) -> str:
        return f"Serve it:\n  {local_command(run, folder.absolute())}"


def local_command(run: SavedRun, folder: Path) -> Command:
    """Return the command that serves the folder on this machine. The same command is checked and printed."""
    server = _server(run)
    command = _command(run, folder, server or PROGRAM)
    return command.with_projector_on_blas() if server and run.spec.reads_images else command


def _command(run: SavedRun, folder: Path, server: str) -> Command:
    model, projector = _files(run, folder)
    images = ["--mmproj", str(projector), *_budget_flags(run)] if run.spec.reads_images else []
    return Command([server, "--model", str(model), *images, "--jinja", "--temp", "0"])


def _budget_flags(run: SavedRun) -> list[str]:
    """Return the server's flags for the run's image token budget, which the projector's file cannot store."""
    processor, family, flags = run.spec.processor, run.spec.family, {}
    images = processor.image_processor
    if isinstance(family, Qwen2VL):
        area = (images.patch_size * images.merge_size) ** 2
        flags["--image-min-tokens"] = max(images.size["shortest_edge"] // area, 1)
        flags["--image-max-tokens"] = images.size["longest_edge"] // area
    elif is_one_tile(run):  # later builds would tile the image at its own size
        flags["--image-max-tokens"] = processor.image_seq_len
    return [str(word) for pair in flags.items() for word in pair]


def _why_llama_cpp_cannot_run(run: SavedRun) -> str | None:
    """Return the end of a sentence that says why llama.cpp cannot run this model, or None if it can.

    The known cases are tested first: they need no converter, and the converter lists some of them as supported.
    """
    spec, config = run.spec, run.spec.config
    if spec.is_seq2seq:
        return f"and {PROGRAM} runs no seq2seq model"
    if config.model_type == "mllama" or (config.model_type == "llava" and config.vision_config.model_type != "pixtral"):
        return "whose vision tower llama.cpp's converter does not take"
    if isinstance(spec.family, Gemma4) and spec.reads_images:
        return "whose replies to images in llama.cpp differ from those in transformers"
    script = _converter(run)
    require("sentencepiece", "gguf", "llama.cpp's converter")
    languages, projectors = architectures(script)
    if languages.isdisjoint(language_architectures(run)) or (spec.reads_images and model_class(run) not in projectors):
        return f"which {script} does not list, though a newer one may"
    return None


def _converter(run: SavedRun) -> Path:
    return find_converter(run.flags.get("llama_cpp"))


def _server(run: SavedRun) -> str | None:
    return find_server(_converter(run).parent)


def _type(run: SavedRun) -> str:
    return str(run.flags.get("gguf_type", "f16"))


def _converted_type(run: SavedRun) -> str:
    """Return the type that the converter writes. The vision projector keeps it, since it suffers most from rounding."""
    return "f16" if _type(run) == "q4_k_m" else _type(run)


def _files(run: SavedRun, folder: Path) -> tuple[Path, Path]:
    """Return the paths of the language model's file and of the vision projector's file."""
    return folder / f"model-{_type(run)}.gguf", folder / f"mmproj-model-{_converted_type(run)}.gguf"
