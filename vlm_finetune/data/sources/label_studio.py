"""Reads a task from Label Studio's JSON export: its data, and what the annotators wrote or chose."""

from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import ANSWERS, QUESTIONS, chosen_names, plain_name
from vlm_finetune.data.row import BadRow

_READABLE_KINDS = ("text", "choices", "number", "rating", "datetime")


def is_task(fields: dict[str, Any]) -> bool:
    """Return whether a record has the `data` and `annotations` of a Label Studio task."""
    annotations = fields.get("annotations")
    if not isinstance(fields.get("data"), dict) or not isinstance(annotations, list):
        return False
    return all(isinstance(item, dict) and isinstance(item.get("result"), list) for item in annotations)


def task_fields(task: dict[str, Any], settings: DataSettings) -> dict[str, Any] | BadRow:
    """Return a task as flat columns: its data, and one column for each control of the labelling form.

    If there is only one control, its value is the answer. Several annotators give several accepted answers.
    """
    try:
        annotations = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
        found = [_results(annotation["result"], settings) for annotation in annotations]
    except BadRow as problem:
        return problem
    found = [results for results in found if results] or [{}]
    fields = {key: value for key, value in task.items() if key not in ("data", "annotations")} | task["data"]
    controls = dict.fromkeys(name for results in found for name in results)
    names = [name for name in controls if plain_name(name) not in QUESTIONS]
    drafts = [name for name in task["data"] if plain_name(name) in ANSWERS and name not in names]
    if settings.answer_column or not names:
        return fields | found[0]
    if len(names) > 1 or drafts:
        options = " or ".join(names + drafts)
        return BadRow(f"this Label Studio task has more than one answer. Pass --answer-column with {options}.")
    answers = [results.pop(names[0]) for results in found if names[0] in results]
    if len(answers) == 1:
        return fields | found[0] | {"answer": answers[0]}
    return fields | found[0] | {"answers": [answer[0] if _is_single(answer) else answer for answer in answers]}


def _is_single(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 1


def _results(results: list[Any], settings: DataSettings) -> dict[str, Any]:
    """Return one annotator's values by the name of their control. Raise BadRow for a label on a region."""
    found = {}
    for result in results:
        result = result if isinstance(result, dict) else {}
        name, value = str(result.get("from_name")), result.get("value")
        if plain_name(name) in chosen_names(settings.ignore_keys):
            continue
        value = value if isinstance(value, dict) else {}
        kind = next(iter(value), None)
        if len(value) != 1 or kind not in _READABLE_KINDS:
            raise BadRow(
                f"its Label Studio result {name} is a {result.get('type')} of a region, and only what is written or "
                f"chosen for a whole task is read. Write the regions as text, or pass --ignore-keys {name}."
            )
        is_lines = kind == "text" and isinstance(value[kind], list)
        found[name] = "\n".join(map(str, value[kind])) if is_lines else value[kind]
    return found
