"""Lists the small `builtin:` datasets of the shipped recipes, and draws each one when it is first used."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from filelock import FileLock

from vlm_finetune.data.demo.invoices import invoice_rows
from vlm_finetune.data.demo.shapes import shape_rows
from vlm_finetune.data.demo.tool_calls import depot_rows
from vlm_finetune.data.demo.video import motion_rows
from vlm_finetune.data.demo.vqa import parcel_pairs, parcel_rows
from vlm_finetune.utils.files import staged_folder

VERSION = 1
BUILTINS: dict[str, Callable[[Path], Sequence[Mapping[str, object]]]] = {
    "builtin:parcels": parcel_rows,
    "builtin:parcel-pairs": parcel_pairs,
    "builtin:motion": motion_rows,
    "builtin:invoices": invoice_rows,
    "builtin:shapes": shape_rows,
    "builtin:depot": depot_rows,
}
"""Each function writes its dataset's media into a folder, and returns the rows."""


def builtin_file(dataset: str, cache: Path) -> Path:
    """Return the JSON Lines file of a `builtin:` dataset, and draw the dataset first if it is not cached."""
    name = dataset.partition(":")[2]
    folder = cache / f"{name}-{VERSION}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f".vlm_finetune.{name}.lock"):
        if not folder.is_dir():
            with staged_folder(folder) as staged:
                lines = (json.dumps(row) + "\n" for row in BUILTINS[dataset](staged))
                (staged / f"{name}.jsonl").write_text("".join(lines))
    return folder / f"{name}.jsonl"
