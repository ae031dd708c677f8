"""Says where a run from before documents, boxes and reasoning read its data in another way than `evaluate` does."""

from vlm_finetune.data.index.row_index import RowIndex
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.files import read_object
from vlm_finetune.utils.terminal import warn

_SAMPLED_ROWS = 5000


def warn_of_new_reading(run: SavedRun, index: RowIndex) -> None:
    """A recipe lists all the settings of its time, and `data.page` came with those changes."""
    if run.is_bare or "page" in read_object(run.folder.recipe).get("data", {}):
        return
    rows = [index.row(number) for number in range(0, len(index), len(index) // _SAMPLED_ROWS + 1)]
    pages = [image for row in rows for image in row.images if image.page]
    changes = {
        "only the first page of a TIFF": (any(not each.is_scalable and each.page != 1 for each in pages), "--page 1"),
        "no PDF": (any(each.is_scalable for each in pages), "--ignore-keys with the column that names it"),
        "YOLO's files as captions": ("YOLO" in index.summary["format"], "--folder-layout captions"),
        "an answer without the <think> block that its template cuts out, where such a row is now left out": (
            any("--ignore-keys think" in each.problem for each in index.problems()),
            "--ignore-keys think",
        ),
    }
    for reading, (applies, flag) in changes.items():
        if applies:
            warn(f"{run.folder.path} is from an earlier version, which read {reading}. For its rows, pass {flag}.")
