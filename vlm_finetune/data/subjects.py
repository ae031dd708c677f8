"""What a row is about, which decides what is resampled together and what counts as seen in training."""

from collections.abc import Sequence

from vlm_finetune.data.row import Row
from vlm_finetune.files import fingerprint


def subjects_of(row: Row) -> list[str]:
    """The digests of its images. For a row without any, the digest of its prompt."""
    return [image.digest for image in row.images] or [fingerprint([turn.text for turn in row.prompt])]


def group_key(row: Row) -> str:
    """Return a key that is the same for rows that are not independent, so that intervals resample them together.

    The key is the row's --group-column value if it has one, or else all its images together, or else its prompt.
    The pages of one PDF or TIFF count as that file.
    """
    if row.group is not None:
        return f"group {row.group}"
    files = {image.document or image.digest for image in row.images}
    return " ".join(sorted(files or subjects_of(row)))


def by_subject(rows: Sequence[Row]) -> list[list[int]]:
    """The places of the rows about each first image, in order of appearance."""
    groups: dict[str, list[int]] = {}
    for place, row in enumerate(rows):
        groups.setdefault(subjects_of(row)[0], []).append(place)
    return list(groups.values())


def batches_by_subject(rows: Sequence[Row], size: int) -> list[list[int]]:
    """Places in `rows`, at most `size` together. An image's rows are divided only if they outnumber a batch."""
    batches: list[list[int]] = []
    for group in by_subject(rows):
        for piece in (group[start : start + size] for start in range(0, len(group), size)):
            if batches and len(batches[-1]) + len(piece) <= size:
                batches[-1] += piece
            else:
                batches.append(piece)
    return batches


def places_by_dataset(rows: Sequence[Row]) -> dict[str, list[int]]:
    """Empty for rows that are not of a mixed run."""
    places: dict[str, list[int]] = {}
    for place, row in enumerate(rows):
        if row.dataset:
            places.setdefault(row.dataset, []).append(place)
    return places
