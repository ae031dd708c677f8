"""Defines the names that datasets usually give their columns. In each tuple, the most likely name comes first."""

import re
from functools import lru_cache

from vlm_finetune.config.data import DataSettings

IMAGES = (
    *("images", "image", "image_path", "image_paths", "image_file", "image_files", "image_name", "image_url"),
    *("image_urls", "img", "img_path", "file_name", "file_names", "filename", "photo", "picture"),
)
DOCUMENTS = ("pdf", "pdfs", "pdf_path", "pdf_file", "document", "documents", "document_path", "file", "path")
"""These columns count as images only if they name a PDF or an image, and the row has no other image."""
VIDEOS = (
    *("videos", "video", "video_path", "video_paths", "video_file", "video_files", "video_filename", "video_name"),
    *("video_url", "video_urls", "clip_path", "clip_file"),
)
QUESTIONS = ("question", "prompt", "query", "instruction", "prefix", "problem", "input")
ASKERS = ("user", "human")
"""These columns are questions only beside an `assistant` column. In other rows they name a person."""
ANSWERS = (
    *("answer", "response", "completion", "suffix", "output", "assistant", "target", "ground_truth"),
    *("multiple_choice_answer", "answers", "solution", "label"),
)
ANSWER_LISTS = ("answers", "gt_answers", "direct_answers", "accepted_answers", "reference_answers")
"""These columns are lists in which each item is a correct answer."""
RARE_ANSWERS = ("gt_parse", "gt_parses", *ANSWER_LISTS[1:], "labels", "choice")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
CAPTIONS = ("caption", "captions", "text", "description", "transcription")
CHATS = {"messages": ("messages", "contents"), "conversations": ("conversations", "conversation"), "texts": ("texts",)}
PREDICTION = "prediction"
IMAGE_ROOT = "image_root"
OBJECTS = "objects"
ALL_CLASSES = "all_classes"
"""The column with all classes of a detection dataset. The default prompt for objects lists them."""


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Return a column's name in a normal form, so that `Image Path `, `image-path` and `image_path` are equal."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().casefold())


def chosen_names(choice: str | None) -> list[str]:
    """Return the plain names in a flag's comma-separated value."""
    return [plain_name(name) for name in (choice or "").split(",") if name.strip()]


def ignored_files(settings: DataSettings) -> list[str]:
    """Return the glob patterns in --ignore-files."""
    return [pattern.strip() for pattern in (settings.ignore_files or "").split(",") if pattern.strip()]


def chosen_columns(settings: DataSettings) -> list[str]:
    """Return the plain names of all columns that the user's flags name."""
    single = (settings.question_column, settings.answer_column, settings.group_column)
    whole = [plain_name(name) for name in single if name]
    return [*whole, *chosen_names(settings.question_column), *chosen_names(settings.image_column)]


def known_names(settings: DataSettings) -> set[str]:
    """Return the column names that have a meaning: the usual ones, and those that the user's flags name."""
    chats = [name for names in CHATS.values() for name in names]
    usual = [*IMAGES, *VIDEOS, *QUESTIONS, *ANSWERS, *CAPTIONS, *ASKERS, *chats, PREDICTION, "system", "history"]
    return {*usual, *chosen_columns(settings)}
