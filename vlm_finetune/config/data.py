"""Declares the settings that say which rows are trained on, how they are read, and how they are batched."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from vlm_finetune.config.section import INDEX, INPUTS, NOTHING, PREDICTIONS, RESUME, Section, setting

Layout = Literal["auto", "messages", "conversations", "texts", "completion", "objects", "alpaca", "text", "columns"]


def _reading(help: str, usage: str) -> Any:
    """Declare an optional text that changes how a row is read, in training and in the commands that open a run."""
    return setting(None, help, INDEX | PREDICTIONS, usage, on_saved_runs=True)


@dataclass(kw_only=True, slots=True)
class DataSettings(Section):
    """Contains the settings of the datasets and of the batches."""

    dataset: str | None = setting(
        None, "The rows to train on: a Hub id, a file or a folder", INPUTS, "--dataset DATASET", is_path=True
    )
    config: str | None = setting(None, "The subset of a Hub dataset", INPUTS, "--dataset-config NAME")
    revision: str | None = setting(None, "The branch, tag or commit of a Hub dataset", INPUTS)
    split: str = setting("train", "The split to train on, or a slice such as train[:10]", INPUTS, "--split SPLIT")
    mix: list[str | dict[str, Any]] | None = setting(
        None,
        "A further dataset to train on, drawn in proportion to its size or to WEIGHT; repeatable",
        INPUTS,
        "--mix DATASET[=WEIGHT]",
    )
    weight: float | None = setting(
        None,
        "The weight of --dataset in a mix; by default 1 if another dataset has a weight",
        INPUTS,
        above=0,
        below=math.inf,
    )
    eval_dataset: str | None = setting(
        None, "The rows to validate on: a Hub id, a file or a folder", NOTHING, "--eval-dataset DATASET", is_path=True
    )
    eval_split: str | None = setting(None, "The split with the validation rows", NOTHING, "--eval-split SPLIT")
    eval_config: str | None = setting(
        None, "The subset of --eval-dataset, if that is another dataset than --dataset", NOTHING
    )
    val_fraction: float = setting(
        0.0,
        "The share of the images, documents or groups that is set aside for validation",
        RESUME,
        "--val-fraction",
        minimum=0,
        below=1,
    )
    group_column: str | None = setting(
        None,
        "Rows with the same value in this column stay on one side of --val-fraction, and count as one in "
        "confidence intervals",
        INDEX | RESUME,
        "--group-column NAME",
        on_saved_runs=True,
    )
    split_version: Literal[1, 2] = setting(
        2,
        "The version of the rule for --val-fraction; runs of release 0.1 use 1, which links rows only by "
        "their image files",
        NOTHING,
    )
    prompt: str | None = _reading("The instruction for rows that have none", "--prompt TEXT")
    suffix: str | None = _reading("A line to add to every question, such as a request to be brief", "--suffix TEXT")
    system: str | None = _reading("The system message for rows that have none", "--system TEXT")
    tools: str | None = _reading("The tools for rows that have none, as a JSON list in OpenAI's format", "--tools JSON")
    prompt_first: bool = setting(
        False, "Put the question before the image, for rows with plain columns", INDEX | PREDICTIONS
    )
    layout: Layout = setting(
        "auto", "How the columns of a row make a conversation", INDEX | PREDICTIONS, "--layout", on_saved_runs=True
    )
    folder_layout: Literal["auto", "table", "captions", "classes", "images"] = setting(
        "auto",
        "Where the answers for a folder of images are: in a data file, in .txt files, in the folder names, or nowhere",
        INPUTS,
        "--folder-layout",
        on_saved_runs=True,
    )
    ignore_files: str | None = setting(
        None,
        "The files in a dataset's folder that are to be left unread, as patterns such as '*.json'; separate several "
        "with commas",
        INPUTS,
        "--ignore-files PATTERNS",
        on_saved_runs=True,
    )
    reading_version: Literal[1, 2] = setting(
        2,
        "The version of the rules for reading; runs of release 0.1 use 1, which passes over unread files and columns",
        INDEX,
    )
    image_column: str | None = _reading(
        "The column with the images; separate several with commas, or give '' for none", "--image-column NAME"
    )
    question_column: str | None = _reading(
        "The column with the question; separate several with commas", "--question-column NAME"
    )
    answer_column: str | None = _reading("The column with the answer", "--answer-column NAME")
    rejected_column: str | None = _reading(
        "The column with the rejected answer of a preference pair", "--rejected-column NAME"
    )
    ignore_keys: str | None = _reading(
        "The keys of a row, a turn or a part that are to be left unread; separate several with commas",
        "--ignore-keys KEYS",
    )
    choice_answers: Literal["auto", "from_0", "from_1", "text", "letter"] = setting(
        "auto",
        "How the answer to a multiple-choice question names its option",
        INDEX,
        "--choice-answers",
        on_saved_runs=True,
    )
    box_format: Literal["auto", "xywh", "xyxy", "xywh_relative", "xyxy_relative", "yolo"] = setting(
        "auto", "What the numbers of a `bbox` in an `objects` column mean", INDEX, "--box-format", on_saved_runs=True
    )
    coordinates_as_written: bool = setting(
        False,
        "Train coordinates that are typed in the text as they are, even if the model has another scale",
        NOTHING,
        "--coordinates-as-written",
    )
    boxes_before_exif: bool = setting(False, "Read boxes as drawn on the stored image, before its EXIF rotation", INDEX)
    one_row_per_question: bool = setting(
        False, "Make a separate row of each question and answer in a `texts` column", INDEX
    )
    video_frames: int = setting(
        8,
        "The most frames that are taken from a video, evenly spaced",
        INDEX | RESUME | PREDICTIONS,
        "--video-frames N",
        on_saved_runs=True,
        minimum=1,
        below=1025,
    )
    image_root: str | None = setting(
        None, "The folder that image paths start from", INPUTS, "--image-root DIR", is_path=True
    )
    eval_image_root: str | None = setting(
        None, "The folder that the image paths of --eval-dataset start from", NOTHING, is_path=True
    )
    shared_image_root: str | None = setting(
        None, "One more folder in which to look for the images of any dataset", INPUTS, is_path=True
    )
    fetch_urls: bool = setting(
        False, "Download the images that the data gives as URLs", INDEX, "--fetch-urls", on_saved_runs=True
    )
    url_seconds: float = setting(30.0, "The time limit for one download, in seconds", INDEX, above=0, below=86400)
    url_megabytes: float = setting(50.0, "The size limit for one download, in megabytes", INDEX, above=0)
    page: str | None = _reading(
        "The pages to read from a PDF or TIFF, for rows that name none; by default all", "--page PAGES"
    )
    max_pages: int = setting(
        32,
        "The most pages that a row may take from one PDF or TIFF",
        INDEX,
        "--max-pages",
        minimum=1,
        on_saved_runs=True,
    )
    skip_bad_rows: bool = setting(
        False, "Leave bad rows out and list them, instead of stopping", INDEX, "--skip-bad-rows", on_saved_runs=True
    )
    max_length: int | None = setting(
        None, "The most tokens in one row; by default the model's context length", INDEX, "--max-length", minimum=2
    )
    truncate: bool = setting(False, "Cut off the end of rows that are longer than --max-length", INDEX, "--truncate")
    train_on: Literal["answers", "all"] = setting(
        "answers",
        "Which tokens the loss is computed on: those of the answers, or all text",
        INDEX | RESUME,
        "--train-on",
    )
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
    gbs: int | None = setting(
        None,
        "The global batch size: the rows in one optimizer step, over all devices; by default it follows from the rows",
        RESUME,
        "--gbs",
        minimum=1,
    )
    mbs: int | None = setting(
        None, "The micro-batch size: the most rows in one forward pass on one device", NOTHING, "--mbs", minimum=1
    )
    micro_batch_tokens: int | None = setting(
        None,
        "The most tokens in one forward pass; without --mbs, it is chosen to suit the device and the rows",
        NOTHING,
        minimum=1,
    )
    rehearse: bool | None = setting(
        None, "Try the largest forward pass before the first step; by default only on a GPU", NOTHING
    )
    group_size: int = setting(8, "The most rows about one image that the sampler keeps together", RESUME, minimum=1)
    workers: int | None = setting(
        None,
        "The number of data loader processes for each device; by default 4 on a GPU and 0 on a CPU",
        NOTHING,
        minimum=0,
    )
    fit_groups: bool | None = setting(
        None,
        "Keep the rows about one image in one step where possible; on by default, and a resumed run keeps its order",
        RESUME,
    )

    @property
    def has_validation(self) -> bool:
        return bool(self.val_fraction or self.eval_dataset or self.eval_split)

    def conflicts(self) -> Iterator[str]:
        if not self.dataset:
            yield "There is no dataset to train on. Pass --dataset."
        if self.val_fraction and (self.eval_dataset or self.eval_split):
            yield "--val-fraction and --eval-dataset or --eval-split both give validation rows. Keep one."
