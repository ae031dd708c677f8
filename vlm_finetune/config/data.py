"""Which rows are trained on, and how they are batched."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from vlm_finetune.config.section import INDEX, INPUTS, NOTHING, PREDICTIONS, RESUME, Section, setting
from vlm_finetune.utils.errors import UserError

Layout = Literal["auto", "messages", "conversations", "texts", "completion", "objects", "alpaca", "text", "columns"]


def _reading(help: str, usage: str) -> Any:
    """Optional text that changes how a row is read, in training and in the commands that open a run."""
    return setting(None, help, INDEX | PREDICTIONS, usage, on_saved_runs=True)


@dataclass(kw_only=True, slots=True)
class DataSettings(Section):
    dataset: str | None = setting(None, "Hub id, file or folder", INPUTS, "--dataset DATASET", is_path=True)
    config: str | None = setting(None, "The subset of a Hub dataset", INPUTS, "--dataset-config NAME")
    revision: str | None = setting(None, "Branch, tag or commit of a Hub dataset", INPUTS)
    split: str = setting("train", "The split, or a slice such as train[:10]", INPUTS, "--split SPLIT")
    mix: list[str | dict[str, Any]] | None = setting(
        None, "A further dataset, mixed in by its size or its weight; repeatable", INPUTS, "--mix DATASET[=WEIGHT]"
    )
    weight: float | None = setting(
        None, "The weight of --dataset in a mix; 1 where others have one", INPUTS, above=0, below=math.inf
    )
    eval_dataset: str | None = setting(None, "Validation rows", NOTHING, "--eval-dataset DATASET", is_path=True)
    eval_split: str | None = setting(None, "The split with the validation rows", NOTHING, "--eval-split SPLIT")
    eval_config: str | None = setting(None, "The subset of an --eval-dataset that differs from --dataset", NOTHING)
    val_fraction: float = setting(
        0.0,
        "Share of the images, documents or groups held out",
        RESUME,
        "--val-fraction",
        minimum=0,
        below=1,
    )
    group_column: str | None = setting(
        None,
        "Rows with the same value in this column stay on one side of --val-fraction, and count as one in intervals",
        INDEX | RESUME,
        "--group-column NAME",
        on_saved_runs=True,
    )
    split_version: Literal[1, 2] = setting(
        2, "The rule for --val-fraction. Runs saved by version 0.1 use 1, which links rows only by image files", NOTHING
    )
    prompt: str | None = _reading("The instruction for rows that have none", "--prompt TEXT")
    system: str | None = _reading("The system turn for rows that have none", "--system TEXT")
    tools: str | None = _reading("The tools of rows that have none, as a JSON list in OpenAI's form", "--tools JSON")
    prompt_first: bool = setting(False, "With plain columns, put the question before the image", INDEX | PREDICTIONS)
    layout: Layout = setting(
        "auto", "How a row's columns make a conversation", INDEX | PREDICTIONS, "--layout", on_saved_runs=True
    )
    folder_layout: Literal["auto", "table", "captions", "classes", "images"] = setting(
        "auto",
        "Where an image folder's answers are: a data file, .txt files, folder names, or nowhere",
        INPUTS,
        "--folder-layout",
        on_saved_runs=True,
    )
    image_column: str | None = _reading(
        "The column with the images; several with commas, or '' for none", "--image-column NAME"
    )
    question_column: str | None = _reading(
        "The column with the question; several with commas", "--question-column NAME"
    )
    answer_column: str | None = _reading("The column with the answer", "--answer-column NAME")
    rejected_column: str | None = _reading("The column with the rejected answer of a pair", "--rejected-column NAME")
    ignore_keys: str | None = _reading(
        "Keys of a row, a turn or a part to leave unread on purpose; several with commas", "--ignore-keys KEYS"
    )
    choice_answers: Literal["auto", "from_0", "from_1", "text", "letter"] = setting(
        "auto", "How an answer names one of a question's options", INDEX, "--choice-answers", on_saved_runs=True
    )
    box_format: Literal["auto", "xywh", "xyxy", "xywh_relative", "xyxy_relative", "yolo"] = setting(
        "auto", "What the numbers of a `bbox` in an `objects` column mean", INDEX, "--box-format", on_saved_runs=True
    )
    boxes_before_exif: bool = setting(False, "Boxes were drawn on images as stored, before EXIF rotation", INDEX)
    one_row_per_question: bool = setting(False, "Make a row of each question and answer in a `texts` column", INDEX)
    video_frames: int = setting(
        8,
        "Most frames taken from a video, evenly spaced",
        INDEX | RESUME | PREDICTIONS,
        "--video-frames N",
        on_saved_runs=True,
        minimum=1,
        below=1025,
    )
    image_root: str | None = setting(
        None, "The folder that image paths start from", INPUTS, "--image-root DIR", is_path=True
    )
    eval_image_root: str | None = setting(None, "The same for --eval-dataset", NOTHING, is_path=True)
    shared_image_root: str | None = setting(
        None, "One more place to look for any dataset's images", INPUTS, is_path=True
    )
    fetch_urls: bool = setting(
        False, "Download the images that the data gives as URLs", INDEX, "--fetch-urls", on_saved_runs=True
    )
    url_seconds: float = setting(30.0, "Time limit for one download", INDEX, above=0, below=86400)
    url_megabytes: float = setting(50.0, "Size limit for one download", INDEX, above=0)
    page: str | None = _reading("The pages of a PDF or TIFF, for rows that choose none; by default all", "--page PAGES")
    max_pages: int = setting(
        32, "Most pages that a row takes of one PDF or TIFF", INDEX, "--max-pages", minimum=1, on_saved_runs=True
    )
    skip_bad_rows: bool = setting(
        False, "Leave bad rows out and list them, instead of stopping", INDEX, "--skip-bad-rows", on_saved_runs=True
    )
    max_length: int | None = setting(
        None, "Token limit for one row; by default the model's context length", INDEX, "--max-length", minimum=2
    )
    truncate: bool = setting(False, "Cut the end off rows over --max-length", INDEX, "--truncate")
    train_on: Literal["answers", "all"] = setting("answers", "Which text carries loss", INDEX | RESUME, "--train-on")
    transform: Callable[..., Any] | None = setting(
        None,
        "Your function that rewrites each record before it is read; it returns a dict, a list of dicts or None",
        INDEX | PREDICTIONS,
        "--transform FILE.py:NAME",
        is_code=True,
    )
    augment: Callable[..., Any] | None = setting(
        None,
        "Your function that changes a training image each time that it is used",
        RESUME,
        "--augment FILE.py:NAME",
        is_code=True,
    )
    collate_fn: Callable[..., Any] | None = setting(
        None,
        "Your function that makes the model's inputs and labels from a list of raw records",
        INDEX | RESUME,
        "--collate-fn FILE.py:NAME",
        is_code=True,
    )
    gbs: int = setting(16, "Rows in one optimizer step, over all devices", RESUME, "--gbs", minimum=1)
    mbs: int | None = setting(None, "Most rows in one forward pass on one device", NOTHING, "--mbs", minimum=1)
    micro_batch_tokens: int | None = setting(
        None, "Most tokens in one forward pass; without --mbs, chosen for the device and the rows", NOTHING, minimum=1
    )
    rehearse: bool | None = setting(None, "Try the largest forward pass before step 1; by default on a GPU", NOTHING)
    group_size: int = setting(8, "Most rows about one image that the sampler keeps together", RESUME, minimum=1)
    workers: int | None = setting(
        None, "Loader processes a device; by default 4 on a GPU, none on a CPU", NOTHING, minimum=0
    )
    fit_groups: bool | None = setting(
        None,
        "End steps between images' groups where possible; by default on, and a resumed run keeps its order",
        RESUME,
    )

    @property
    def has_validation(self) -> bool:
        return bool(self.val_fraction or self.eval_dataset or self.eval_split)

    def resumed_order(self, fits_groups: bool) -> bool:
        if self.fit_groups not in (None, fits_groups):
            was, now = str(fits_groups).lower(), str(not fits_groups).lower()
            raise UserError(f"Cannot resume: data.fit_groups was {was}, and is now {now}. Leave it unset.")
        return fits_groups

    def conflicts(self) -> Iterator[str]:
        if not self.dataset:
            yield "There is no dataset to train on. Pass --dataset."
        if self.val_fraction and (self.eval_dataset or self.eval_split):
            yield "--val-fraction and --eval-dataset or --eval-split both give validation rows. Keep one."
