"""Any valid value of any setting comes back from `recipe.json` as it was."""

import json
from operator import attrgetter
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin

from hypothesis import given
from hypothesis import strategies as st

from vlm_finetune import default_recipe
from vlm_finetune.config.recipe import build_settings, load_recipe, saved_settings, to_json
from vlm_finetune.config.recipe.overrides import set_value
from vlm_finetune.config.settings import DECLARED

PLAIN_VALUES = {
    NoneType: st.none(),
    bool: st.booleans(),
    int: st.integers(0, 100),
    float: st.floats(0, 1) | st.floats(0, 1e30),
    str: st.sampled_from(["", "none", "null", "1.50", "007", "true", "[1]", "a=b"]) | st.text(),
}


def values_of(annotation):
    """Return a strategy for the plain values of a type annotation."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return st.one_of(*map(values_of, arguments))
    if origin is Literal:
        return st.sampled_from(arguments)
    if origin is list:
        return st.lists(values_of(arguments[0]), max_size=3)
    return PLAIN_VALUES.get(annotation, st.nothing())


def valid_values(declared):
    candidates = values_of(declared.annotation) | st.just(declared.default)
    return candidates.map(lambda value: declared.default if list(declared.problems(value)) else value)


@given(st.fixed_dictionaries({}, optional={path: valid_values(declared) for path, declared in DECLARED.items()}))
def test_a_saved_recipe_gives_the_same_settings(tmp_path_factory, values):
    recipe = default_recipe()
    for path, value in values.items():
        set_value(recipe, path, value)
    file = tmp_path_factory.mktemp("recipe") / "recipe.json"
    file.write_text(json.dumps(to_json(recipe)))

    reopened = saved_settings(file)
    assert {path: attrgetter(path)(reopened) for path in values} == values
    assert reopened == build_settings(recipe, check_conflicts=False)
    assert to_json(load_recipe(str(file))) == to_json(recipe)
