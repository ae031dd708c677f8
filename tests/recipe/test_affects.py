"""Every setting is changed in turn, and what it declares is held to what happens."""

from dataclasses import asdict, fields, replace
from functools import cache
from operator import attrgetter
from typing import Literal, get_args, get_origin

import pytest

from tests.support.runs import make_settings
from vlm_finetune import Family, FinetuneDataModule, ObjectiveNeeds, Settings
from vlm_finetune.commands.train.resume import compared_settings
from vlm_finetune.config.section import INDEX, INPUTS, NOTHING, PREDICTIONS, RESUME, OpenSection, setting
from vlm_finetune.config.types import conforms
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.index.reading import Reader, open_reader
from vlm_finetune.data.index.scan import index_key, scan
from vlm_finetune.data.layouts.requirements import RowRequirements
from vlm_finetune.models.spec import load_spec

DECLARED = list(Settings.all_declared())
# They count only beside another setting.
BESIDE = {
    "model.freeze_vision": {"model__full": True},
    "model.quant_type": {"model__use_4bit": True},
    "model.nested_quant": {"model__use_4bit": True},
}


def another_value(declared):
    if declared.path == "objective.summary":
        return {"description": "Mine", **asdict(ObjectiveNeeds("pair"))}
    if declared.about.is_code:
        return Family if declared.path == "model.family" else print
    kinds = [declared.annotation, *get_args(declared.annotation)]
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    values = [*choices, True, False, 0.25, 5, "other", ["other"], {"other": 1}]
    same = (declared.default, "plain" if declared.path == "model.box_convention" else declared.default)
    return next(value for value in values if conforms(value, declared.annotation) and value not in same)


@pytest.fixture(scope="module")
def keys(tiny_model, dataset):
    """Of the index, of a resume and of a prediction job, for the same model and rows."""
    settings = make_settings(tiny_model, dataset)
    source = open_reader(str(dataset), None, settings).source
    spec = cache(lambda **values: load_spec(replace(settings.model, **values)))
    read = "max_image_tokens", "max_stretch", "family", "box_convention"
    return lambda settings: {
        INDEX: index_key(
            Reader(source, settings.data, purpose=RowRequirements.of(settings.objective)),
            RowEncoder(spec(**{name: getattr(settings.model, name) for name in read}), "answers"),
        ),
        RESUME: compared_settings(settings),
        PREDICTIONS: settings.affecting(PREDICTIONS),
    }


@pytest.mark.parametrize("declared", DECLARED, ids=attrgetter("path"))
def test_a_change_reaches_what_is_declared_and_nothing_else(declared, keys):
    before, after = (make_settings("model", "rows", **BESIDE.get(declared.path, {})) for _ in range(2))
    before.assign(declared.path, declared.default)
    after.assign(declared.path, another_value(declared))
    was, now = keys(before), keys(after)
    changed = {what for what in was if was[what] != now[what]}
    # The checkpoint's own state decides the order of rows, and `check_same_code` compares the user's code.
    is_checked_elsewhere = declared.path == "data.fit_groups" or declared.about.is_code
    checked_elsewhere = {RESUME} & set(declared.about.affects) if is_checked_elsewhere else set()
    assert changed | checked_elsewhere == set(declared.about.affects) - {INPUTS}


class Watched:
    """Notes which settings are read."""

    def __init__(self, section, read):
        self.section, self.read = section, read

    def __getattr__(self, name):
        self.read.add(name)
        return getattr(self.section, name)


def test_all_that_the_scan_reads_is_in_its_key(tiny_model, dataset, tmp_path):
    settings, read = make_settings(tiny_model, dataset, fast__cache_dir=str(tmp_path)), set()
    data = FinetuneDataModule(settings)
    reader = open_reader(str(dataset), None, settings)
    assert len(scan(replace(reader, settings=Watched(settings.data, read)), data.encoder, tmp_path))
    affects = {name: each.about.affects for name, each in settings.data.declared().items() if name in read}
    assert {"layout", "image_column", "truncate"} <= affects.keys()
    assert [name for name, affected in affects.items() if INDEX not in affected] == []


def test_a_resume_compares_every_lora_setting_and_allows_what_the_manual_says():
    resumed = {each.path for each in DECLARED if RESUME in each.about.affects}
    assert {each.path for each in DECLARED if each.path.startswith("lora.")} <= resumed
    assert not {"data.mbs", "model.precision", "optimizer.lr", "data.eval_dataset", "model.name"} & resumed
    assert [path for path in resumed if path.startswith(("trainer.", "schedule.", "fast."))] == ["schedule.factory"]


def test_whatever_names_a_file_or_folder_is_a_path_and_is_not_compared_by_name():
    for each in DECLARED:
        names_a_place = each.about.metavar in ("DIR", "FILE", "DATASET", "MODEL") or each.path.endswith(("dir", "root"))
        assert each.about.is_path or not names_a_place, each.path
        assert not each.about.is_path or each.about.affects in (INPUTS, NOTHING), each.path


def test_nothing_goes_undeclared():
    with pytest.raises(TypeError, match="affects"):
        setting(1, "A new setting")
    sections = Settings.subsections()
    for section in (Settings, *sections.values()):
        assert {each.name for each in fields(section)} - {"extra", *sections} <= section.declared().keys()
        assert not issubclass(section, OpenSection) or section.extra_affects is not None
