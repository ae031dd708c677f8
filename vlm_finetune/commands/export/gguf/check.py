"""Checks exported GGUF files: it asks llama-server made-up questions, and compares the replies with the model's."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from vlm_finetune.commands.export.base import encoder_with, unquantised
from vlm_finetune.commands.export.gguf.answers import chat_request
from vlm_finetune.commands.export.gguf.server import Command, Server, serving
from vlm_finetune.commands.export.gguf.source import end_of_turn, is_one_tile
from vlm_finetune.commands.export.gguf.template import image_text
from vlm_finetune.commands.export.layered import LayeredModel
from vlm_finetune.commands.export.template import exported_spec
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.layouts import asking_about
from vlm_finetune.data.media.images import inspect_image, load_image
from vlm_finetune.data.row import Row
from vlm_finetune.models.image_fitting import store_fitting
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.runs.weights import check_base
from vlm_finetune.utils.errors import RunError, UserError
from vlm_finetune.utils.terminal import warn

_QUESTION = "What is it?"
_SQUARE_SIZE = (896, 896)  # llama.cpp pads other shapes for some families, which would hide a fault in the features
_WIDE_SIZE = (2400, 800)  # for counting tokens: over any usual budget, and yet few tiles
_LIKELIEST = 20
# These are limits for the mean error of the likeliest tokens' log-probabilities, as a share of the standard
# deviation over the vocabulary.
_NOTICEABLE, _BROKEN = 0.2, 0.6
_CLEARLY_NEARER = 2
"""A reply is clearly nearer to one model than to another if it is this many times as far from the other."""
_BLANK_LINE = "\nAll had the blank line that llama.cpp puts before an image of one tile. It can tip a close answer."

Reply = dict[int, float]
"""The log-probabilities of the likeliest first tokens, by their ids."""


@dataclass(frozen=True)
class Probe:
    """Represents a made-up question, in the forms that the model and the server take."""

    prompt: EncodedRow
    messages: list[dict[str, Any]]
    """The same prompt as a client sends it, without the run's system turn."""


@contextmanager
def probes(run: SavedRun, encoder: RowEncoder) -> Iterator[list[Probe]]:
    """Provide the probes: a question without an image and, for a vision model, the same about each of two images."""
    with TemporaryDirectory() as folder:
        seeds = (0, 1) if run.spec.reads_images else ()
        images = [_draw(Path(folder), seed, _SQUARE_SIZE) for seed in seeds]
        yield [_probe(run, encoder, shown) for shown in ([], *([image] for image in images))]


def _server_encoder(run: SavedRun) -> RowEncoder:
    """Return an encoder that treats images as the exported files do by themselves: unpadded, and all at one size."""
    processor = copy.deepcopy(exported_spec(run).processor)
    if run.spec.reads_images:
        store_fitting(processor, None)
    return encoder_with(processor, run)


@torch.no_grad()
def next_token_log_probs(model: nn.Module, run: SavedRun) -> Tensor:
    """Return the log-probabilities of the token after each probe's prompt, shape (probes, vocabulary).

    The prompts get the blank line that llama.cpp puts before an image of one tile.
    """
    encoder, found = _server_encoder(run), []
    with probes(run, encoder) as asked:
        for prompt in (probe.prompt for probe in asked):
            inputs = {"input_ids": torch.from_numpy(prompt.input_ids)[None]}
            if prompt.images:
                images, specials = [list(map(load_image, prompt.images))], encoder.adds_special_tokens(prompt.text)
                text = prompt.text.replace("<image>", "\n\n<image>") if is_one_tile(run) else prompt.text
                inputs = encoder.spec.processor(
                    text=[text], images=images, add_special_tokens=specials, return_tensors="pt"
                )
            found.append(model.eval()(**inputs, use_cache=False).logits[0, -1].log_softmax(-1))
    return torch.stack(found)


def base_log_probs(run: SavedRun) -> Tensor | None:
    """Load the base model and return its `next_token_log_probs`, or None if the run has none that can be loaded."""
    if run.is_bare and run.is_full and "model" not in run.flags:
        return None
    try:
        check_base(run)
        base = LayeredModel.load(run.base_spec, unquantised(run.settings.model))
    except UserError:  # a run that trained all weights can outlive its base model
        return None
    with base.running() as running:
        return next_token_log_probs(running, run)


def check_in_server(command: Command, run: SavedRun, tuned: Tensor, base: Tensor | None) -> str:
    """Run the files in llama-server, and return what was found. Warns of a doubt, and raises `RunError` on a fault.

    `tuned` and `base` are the `next_token_log_probs` of those models.
    """
    encoder = _server_encoder(run)
    with probes(run, encoder) as asked, TemporaryDirectory() as folder:
        wide = [_probe(run, encoder, [_draw(Path(folder), 0, _WIDE_SIZE)])] if run.spec.reads_images else []
        longest = max(len(probe.prompt) for probe in asked + wide)
        with serving(command.for_one_request(longest)) as server:
            _check_end_of_turn(server, run)
            for probe in asked:
                _check_prompt(server, run, probe)
            replies = [_likeliest(server, run, probe) for probe in asked + wide][: len(asked)]
    finding = judge_replies(replies, tuned, base)
    return finding + _BLANK_LINE if is_one_tile(run) else finding


def judge_replies(replies: list[Reply], tuned: Tensor, base: Tensor | None) -> str:
    """Compare llama-server's replies to the probes with the two models' own. The first probe has no image."""
    gaps = [_gap(*pair) for pair in zip(replies, tuned, strict=True)]
    shares = [gap / row.std().item() for gap, row in zip(gaps, tuned, strict=True)]
    if not shares[0] <= _BROKEN:
        raise _failed(f"gives log-probabilities that are {gaps[0]:.2g} from the tuned model's")
    found = f"Run in llama-server, its log-probabilities differ from the tuned model's by {gaps[0]:.2g} on text"
    if len(replies) > 1:
        _check_images(replies[1:], tuned[1:])
        if not max(shares[1:]) <= _NOTICEABLE + _CLEARLY_NEARER * shares[0]:  # the text shows what rounding does
            raise _failed(
                f"computes other image features than the tuned model: its log-probabilities are {max(gaps[1:]):.2g} "
                f"from that model's on images, and only {gaps[0]:.2g} on text"
            )
        found += f" and {max(gaps[1:]):.2g} on images, which it tells apart"
    if not max(shares) <= _NOTICEABLE:
        warn("llama.cpp changes this model's replies noticeably. Try it on your own rows before you rely on it.")
    if base is None:
        return f"{found}. There is no base model to compare it with."
    return f"{found}. {_compare_with_base(replies, gaps, base)}"


def _check_images(replies: list[Reply], tuned: Tensor) -> None:
    """Require that each reply is clearly nearer to the tuned model's on its own image than on the other one."""
    if replies[0] == replies[1]:
        raise _failed("gives the same reply to two different images")
    same = sum(map(_gap, replies, tuned))
    other = sum(map(_gap, replies, tuned.flip(0)))
    if not same * _CLEARLY_NEARER < other:
        raise _failed(
            f"does not see images as the tuned model does: its log-probabilities are {same / 2:.2g} from that "
            f"model's on the same image, and {other / 2:.2g} on another image"
        )


def _compare_with_base(replies: list[Reply], gaps: list[float], base: Tensor) -> str:
    """Raise if the files reply like the base model, where llama.cpp's own error is small enough to tell."""
    base_gaps = list(map(_gap, replies, base))
    for to_tuned, to_base in zip(gaps, base_gaps, strict=True):
        if to_base * _CLEARLY_NEARER < to_tuned:
            raise _failed(
                f"replies as the base model does: its log-probabilities are {to_base:.2g} from the base model's, "
                f"and {to_tuned:.2g} from the tuned model's"
            )
    if sum(gaps) >= sum(base_gaps):
        warn(
            "The export is no nearer to the tuned model than to the base model: llama.cpp's own error is as large as "
            "the effect of training. Try --gguf-type f16, or train for longer."
        )
    on_images = f" and {max(base_gaps[1:]):.2g} on images" if len(replies) > 1 else ""
    return f"They differ from the base model's by {base_gaps[0]:.2g} on text{on_images}."


def _draw(folder: Path, seed: int, size: tuple[int, int]) -> Path:
    """Draw a reddish image for the seed 0 and a bluish one for 1. It is smooth, so any filter scales it alike."""
    colours = np.random.RandomState(seed).randint(0, 128, (4, 4, 3), dtype=np.uint8)
    colours[..., 2 * seed] += 128
    path = folder / f"{seed}.png"
    Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC).save(path)
    return path


def _probe(run: SavedRun, encoder: RowEncoder, images: list[Path]) -> Probe:
    data = run.settings.data
    turn = asking_about(list(map(inspect_image, images)), _QUESTION, data.prompt_first)
    row = Row("probe", (turn,))
    return Probe(encoder.encode_prompt(row.with_system(data.system)), chat_request(row, encoder)[0]["messages"])


def _check_end_of_turn(server: Server, run: SavedRun) -> None:
    """Raise unless the server stops at the token that ends an answer in training."""
    forced = [[run.spec.tokenizer.convert_tokens_to_ids(end_of_turn(run)), 1000]]
    if server.ask("/completion", {"prompt": _QUESTION, "n_predict": 2, "logit_bias": forced})["stop_type"] != "eos":
        raise _failed(f"does not end an answer at {end_of_turn(run)}")


def _check_prompt(server: Server, run: SavedRun, probe: Probe) -> None:
    """Raise unless the server renders the probe to the same text as training does."""
    found = re.sub(r"<__media\w*__>", "[image]", server.ask("/apply-template", {"messages": probe.messages})["prompt"])
    wanted, bos = probe.prompt.text, run.spec.tokenizer.bos_token or ""
    if probe.prompt.images:
        image, before, after = image_text(run.encoder)
        wanted = wanted.replace(image, f"{before}[image]{after}")
    if found.removeprefix(bos) != wanted.removeprefix(bos):  # it may add the BOS later, which the count of tokens shows
        raise _failed(f"makes the prompt {found!r}, and training made {wanted!r}")


def _likeliest(server: Server, run: SavedRun, probe: Probe) -> Reply:
    """Ask the server for the likeliest first tokens. Warn if its prompt has another length than training's."""
    options: dict[str, Any] = {"max_tokens": 1, "logprobs": True, "top_logprobs": _LIKELIEST, "cache_prompt": False}
    # The log-probabilities come from before this bias. It picks a whole character, for which alone they are reported.
    options |= {"logit_bias": [[run.spec.tokenizer("a", add_special_tokens=False)["input_ids"][-1], 1000]]}
    reply = server.ask("/v1/chat/completions", {"messages": probe.messages, **options})
    found, wanted = reply["usage"]["prompt_tokens"], len(probe.prompt)
    blank_line_tokens = 1 if probe.prompt.images and is_one_tile(run) else 0
    if found != wanted + blank_line_tokens:
        about = next((f"an image of {image.width}x{image.height}" for image in probe.prompt.images), "text")
        warn(f"A prompt with {about} has {found} tokens in llama.cpp and {wanted} in training, so answers may differ.")
    likeliest = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    return {token["id"]: token["logprob"] for token in likeliest}


def _gap(found: Reply, expected: Tensor) -> float:
    """Return the mean absolute difference between a reply's log-probabilities and `expected`, shape (vocabulary,)."""
    values = torch.tensor([torch.nan if value is None else value for value in found.values()])  # JSON has no NaN
    return (values - expected[list(found)]).abs().mean().item()


def _failed(what: str) -> RunError:
    return RunError(f"With the exported files, llama-server {what}. Nothing was written.")
