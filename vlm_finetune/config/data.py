"""Which rows are trained on, and how they are batched."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from vlm_finetune.config.section import Section, setting
from vlm_finetune.errors import UserError

Layout = Literal["auto", "messages", "conversations", "texts", "completion", "alpaca", "text", "columns"]


@dataclass(kw_only=True, slots=True)
class DataSettings(Section):
    dataset: str | None = setting(None, "Hub id, file or folder", flag="--dataset", metavar="DATASET")
    config: str | None = setting(None, "The subset of a Hub dataset", flag="--dataset-config", metavar="NAME")
    revision: str | None = setting(None, "Branch, tag or commit of a Hub dataset")
    split: str = setting("train", "The split, or a slice such as train[:10]", flag="--split", metavar="SPLIT")
    eval_dataset: str | None = setting(None, "Validation rows", flag="--eval-dataset", metavar="DATASET")
    eval_split: str | None = setting(None, "The split with the validation rows", flag="--eval-split", metavar="SPLIT")
    eval_config: str | None = setting(None, "The subset of an --eval-dataset that differs from --dataset")
    val_fraction: float = setting(
        0.0, "Share of the images held out for validation", flag="--val-fraction", minimum=0, below=1
    )
    prompt: str | None = setting(None, "The instruction for rows that have none", flag="--prompt", metavar="TEXT")
    prompt_first: bool = setting(False, "With plain columns, put the question before the image")
    layout: Layout = setting("auto", "How a row's columns make a conversation", flag="--layout")
    folder_layout: Literal["auto", "table", "captions", "classes", "images"] = setting(
        "auto", "Where an image folder's answers are: a data file, .txt files, folder names, or nowhere"
    )
    image_column: str | None = setting(
        None, "The column with the images; several with commas, or '' for none", flag="--image-column", metavar="NAME"
    )
    question_column: str | None = setting(
        None, "The column with the question", flag="--question-column", metavar="NAME"
    )
    answer_column: str | None = setting(None, "The column with the answer", flag="--answer-column", metavar="NAME")
    one_row_per_question: bool = setting(False, "Make a row of each question and answer in a `texts` column")
    image_root: str | None = setting(None, "The folder that image paths start from", flag="--image-root", metavar="DIR")
    eval_image_root: str | None = setting(None, "The same for --eval-dataset")
    fetch_urls: bool = setting(False, "Download the images that the data gives as URLs", flag="--fetch-urls")
    url_seconds: float = setting(30.0, "Time limit for one download", above=0, below=86400)
    url_megabytes: float = setting(50.0, "Size limit for one download", above=0)
    skip_bad_rows: bool = setting(
        False, "Leave bad rows out and list them, instead of stopping", flag="--skip-bad-rows"
    )
    max_length: int | None = setting(
        None, "Token limit for one row; by default the model's context length", flag="--max-length", minimum=2
    )
    truncate: bool = setting(False, "Cut the end off rows over --max-length", flag="--truncate")
    train_on: Literal["answers", "all"] = setting("answers", "Which text carries loss", flag="--train-on")
    gbs: int = setting(16, "Rows in one optimizer step, over all devices", flag="--gbs", minimum=1)
    mbs: int | None = setting(None, "Most rows in one forward pass on one device", flag="--mbs", minimum=1)
    micro_batch_tokens: int | None = setting(
        None, "Most tokens in one forward pass; without --mbs, chosen for the device and the rows", minimum=1
    )
    rehearse: bool | None = setting(None, "Try the largest forward pass before step 1; by default on a GPU")
    group_size: int = setting(8, "Most rows about one image that the sampler keeps together", minimum=1)
    workers: int | None = setting(None, "Loader processes a device; by default 4 on a GPU, none on a CPU", minimum=0)
    fit_groups: bool | None = setting(
        None, "End steps between images' groups where possible; by default on, and a resumed run keeps its order"
    )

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
