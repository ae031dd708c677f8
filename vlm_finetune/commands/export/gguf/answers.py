"""Gets llama-server's answers to the rows on which an export is compared with its run."""

import base64
import io
from collections.abc import Iterator, Sequence
from http.client import HTTPException
from typing import Any

from PIL import Image

from vlm_finetune.commands.export.answers import Question
from vlm_finetune.commands.export.gguf.server import Command, Server, serving
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.media.clips import load_picture
from vlm_finetune.data.row import MediaFile, Row, VideoFile
from vlm_finetune.engine.generation.decode_state import Vocabulary
from vlm_finetune.runs.saved_run import SavedRun


def answers_in_server(command: Command, run: SavedRun, questions: Sequence[Question]) -> Iterator[str | None]:
    """Yield the server's answer to each question, or None for one that it refuses."""
    longest = max(len(run.encoder.encode_prompt(asked.row)) + asked.token_limit for asked in questions)
    with serving(command.for_one_request(longest)) as server:
        for question in questions:
            try:
                tokens = _generate(server, run, question)
            except HTTPException:
                yield None
            else:
                yield Vocabulary(run.encoder, run.encoder.reasons_in(question.row)).answer(tokens)


def chat_request(row: Row, encoder: RowEncoder) -> tuple[dict[str, Any], list[str]]:
    """Return a row's prompt as a client sends it, and its pictures in base64. A video is sent as its frames.

    The pictures are padded, as the code in the model card does it.
    """
    row, images = encoder.boxes.written(row), encoder.image_tokens
    if images:
        row = row.with_images(images.at_budget)  # it says at which size a PDF's page is drawn
    media = (medium for turn in row.prompt for medium in turn.media)
    messages, pictures = encoder.chat.messages(row.prompt), []
    for message in messages:
        if isinstance(message["content"], str):
            continue
        parts = []
        for part in message["content"]:
            if part["type"] == "text":
                parts.append(part)
                continue
            medium = next(media)
            assert images and isinstance(medium, MediaFile), "a row that was read has found its images"
            for picture in medium.as_images() if isinstance(medium, VideoFile) else [medium]:
                pictures.append(_as_base64(images.fitted(load_picture(picture))))
                parts.append({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{pictures[-1]}"}})
        message["content"] = parts
    return {"messages": messages} | ({"tools": row.tools.listed} if row.tools else {}), pictures


def _generate(server: Server, run: SavedRun, question: Question) -> list[int]:
    """Return the answer's tokens. The chat endpoint would give only text, without special tokens such as a box's."""
    request, pictures = chat_request(question.row, run.encoder)
    text = server.ask("/apply-template", request)["prompt"]
    prompt = {"prompt_string": text, "multimodal_data": pictures} if pictures else text
    options = {"n_predict": question.token_limit, "return_tokens": True, "cache_prompt": False}
    return list(server.ask("/completion", {"prompt": prompt, **options})["tokens"])


def _as_base64(picture: Image.Image) -> str:
    content = io.BytesIO()
    picture.save(content, "PNG", compress_level=1)
    return base64.b64encode(content.getvalue()).decode()
