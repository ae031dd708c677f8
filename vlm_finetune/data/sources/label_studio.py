"""A task of Label Studio's JSON export: its data, and what the annotators wrote or chose."""

from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import ANSWERS, QUESTIONS, chosen_names, plain_name
from vlm_finetune.data.row import BadRow

_WORDS = ("text", "choices", "number", "rating", "datetime")


def is_task(fields: dict[str, Any]) -> bool:
    annotations = fields.get("annotations")
    if not isinstance(fields.get("data"), dict) or not isinstance(annotations, list):
        return False
    return all(isinstance(each, dict) and isinstance(each.get("result"), list) for each in annotations)


def task_fields(task: dict[str, Any], settings: DataSettings) -> dict[str, Any] | BadRow:
    """A column for each control. The only one is the answer, and several annotators give several answers."""
    try:
        found = [_results(each["result"], settings) for each in task["annotations"] if not each.get("was_cancelled")]
    except BadRow as problem:
        return problem
    found = [results for results in found if results] or [{}]
    fields = {key: value for key, value in task.items() if key not in ("data", "annotations")} | task["data"]
    names = [
        name for name in dict.fromkeys(name for each in found for name in each) if plain_name(name) not in QUESTIONS
    ]
    drafts = [name for name in task["data"] if plain_name(name) in ANSWERS and name not in names]
    if settings.answer_column or not names:
        return fields | found[0]
    if len(names) > 1 or drafts:
        options = " or ".join(names + drafts)
        return BadRow(f"this Label Studio task has more than one answer. Pass --answer-column with {options}.")
    answers = [results.pop(names[0]) for results in found if names[0] in results]
    if len(answers) == 1:
        return fields | found[0] | {"answer": answers[0]}
    return fields | found[0] | {"answers": [each[0] if _is_single(each) else each for each in answers]}


def _is_single(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 1


def _results(results: list[Any], settings: DataSettings) -> dict[str, Any]:
    found = {}
    for result in results:
        result = result if isinstance(result, dict) else {}
        name, value = str(result.get("from_name")), result.get("value")
        if plain_name(name) in chosen_names(settings.ignore_keys):
            continue
        value = value if isinstance(value, dict) else {}
        if len(value) != 1 or (kind := next(iter(value))) not in _WORDS:
            raise BadRow(
                f"its Label Studio result {name} is a {result.get('type')} of a region, and only what is written or "
                f"chosen for a whole task is read. Write the regions as text, or pass --ignore-keys {name}."
            )
        is_lines = kind == "text" and isinstance(value[kind], list)
        found[name] = "\n".join(map(str, value[kind])) if is_lines else value[kind]
    return found
