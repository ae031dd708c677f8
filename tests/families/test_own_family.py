"""`model.family`: a family from the user's own file replaces the built-in one."""

import pickle
import shlex
from pathlib import Path

import pytest
import torch

from tests.support import own_family
from tests.support.ranks import train_on_ranks
from tests.support.runs import column, make_settings, run_here, train_flags
from tests.support.steps import one_step
from vlm_finetune.engine.vision.encoder import feature_fingerprint
from vlm_finetune.models.families.idefics import Idefics
from vlm_finetune.models.loading import load_base_model
from vlm_finetune.models.spec import load_spec
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.user_code import load_object

SOURCE = Path(own_family.__file__).read_text(encoding="utf-8")


def family_from(file, more=""):
    """Load the example as the command line does, with more members at the end of its class."""
    file.write_text(SOURCE + more, encoding="utf-8")
    return load_object(f"{file}:OneTile", "--family")


def spec_with(model, family):
    return load_spec(make_settings(model, "unused", model__family=family, model__max_image_tokens=8).model)


def test_budget_applies_and_a_wrong_method_is_caught_by_the_comparison(tiny_model, dataset, tmp_path):
    family = family_from(tmp_path / "wrong.py", "\n    def finish_logits(self, config, logits): return 1.01 * logits\n")
    values = {"model__family": family, "model__max_image_tokens": 8}
    module, _ = one_step(make_settings(tiny_model, dataset, **values))
    stock, _ = one_step(make_settings(tiny_model, dataset, fast__plain=True, **values))
    assert module.network.path.on == ["vision_cache", "packing", "shared_prefix"]
    assert module.latest_metrics["loss"] == pytest.approx(stock.latest_metrics["loss"], rel=1e-4)
    encoder = module.network.encoder
    rows = [encoder.encode(row) for row in module.data.splits[0].rows()]
    image_tokens = sum(int((row.input_ids == encoder.spec.image_token_id).sum()) for row in rows)
    assert image_tokens == 4 * sum(len(row.images) for row in rows) > 0  # one tile for each image


def test_code_enters_the_keys_of_the_index_and_of_the_feature_store(tiny_model, tmp_path):
    model = load_base_model(spec_with(tiny_model, None), make_settings(tiny_model, "unused").model, torch.float32)

    def keys(more):
        spec = spec_with(tiny_model, family_from(tmp_path / "family.py", more))
        return spec.token_fingerprint(), feature_fingerprint(model, spec, torch.float32)

    assert keys("") == keys("# only a comment\n")
    assert not set(keys("")) & set(keys("\n    def least_width(self, processor, height): return 9\n"))


def test_error_names_its_line_in_a_worker_too(tiny_model, tmp_path):
    family = family_from(tmp_path / "broken.py", "    def least_width(self, processor, height): return 1 / 0\n")
    spec = spec_with(tiny_model, family())
    sent = pickle.loads(pickle.dumps(spec))
    assert sent.token_fingerprint() == spec.token_fingerprint()
    for copy in (spec, sent):
        with pytest.raises(UserError, match=rf"broken\.py:{len(SOURCE.splitlines()) + 1}: ZeroDivisionError"):
            copy.family.least_width(copy.processor, 10)


def test_run_on_two_ranks_resumes_and_opens_with_its_family(tiny_model, dataset, tmp_path, capsys):
    family = "--family", f"{own_family.__file__}:OneTile"

    def flags(name, *more):
        common = "--max-image-tokens", 8, "--save-every", 1, "--set", "schedule.name=constant"
        return train_flags(tiny_model, dataset, tmp_path / name, *family, *common, *more)

    assert run_here("check", *flags("checked")) == 0
    assert "family_table" not in capsys.readouterr().out
    assert run_here(*flags("whole", "--max-steps", 2)) == 0
    train_on_ranks(2, *flags("sharded", "--max-steps", 1, "--strategy", "fsdp2"))
    train_on_ranks(2, *flags("sharded", "--max-steps", 2, "--strategy", "ddp", "--resume"))
    assert column(tmp_path / "sharded", "loss") == pytest.approx(column(tmp_path / "whole", "loss"), rel=1e-4)
    evaluate = "evaluate", tmp_path / "whole", "--dataset", dataset, "--max-new-tokens", 2
    assert run_here(*evaluate) == 2
    assert run_here(*evaluate, *family) == 0
    assert run_here("export", tmp_path / "whole", "--output", tmp_path / "merged", "--check-rows", 0, *family) == 0
    printed = capsys.readouterr().out.partition("Serve it:\n")[2].splitlines()[0]
    assert shlex.split(printed)[-2:] == list(family)


def test_anything_but_a_family_is_refused(tiny_model):
    with pytest.raises(UserError, match=r"must be a subclass of vlm_finetune\.Family .* not builtins\.dict"):
        spec_with(tiny_model, dict)


def test_checks_for_unknown_models_stay_on_unless_a_builtin_family_is_extended(tiny_model):
    assert not spec_with(tiny_model, own_family.OneTile).has_builtin_family
    assert spec_with(tiny_model, type("Extended", (Idefics,), {})).has_builtin_family
