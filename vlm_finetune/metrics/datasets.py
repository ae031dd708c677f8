"""The scores of each dataset of a mixed run, apart from the others."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vlm_finetune.data.linked_rows import positions_by_dataset
from vlm_finetune.metrics.outputs import Comparison, Outputs


def by_dataset(comparison: Comparison) -> dict[str, Comparison]:
    """Empty unless the rows are a mixed run's own."""
    return {
        name: replace(
            comparison,
            rows=[comparison.rows[place] for place in places],
            base=outputs_at(comparison.base, places),
            tuned=outputs_at(comparison.tuned, places),
        )
        for name, places in positions_by_dataset(comparison.rows).items()
    }


def outputs_at(outputs: Outputs, places: list[int]) -> Outputs:
    """Every field holds something for each row: in an array, or in a dict by its place."""

    def taken(held: Any) -> Any:
        if isinstance(held, Mapping):
            return {new: held[old] for new, old in enumerate(places) if old in held}
        return held[places]

    return Outputs(**{name: taken(held) for name, held in vars(outputs).items()})
