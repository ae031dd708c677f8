"""A user's own code in recipes: how it is named, recorded, trusted, and sent to other processes."""

import json
import multiprocessing
import runpy
import shlex
import shutil
import signal
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from operator import attrgetter, methodcaller

import fiddle as fdl
import pytest
import torch

import vlm_finetune as vf
from tests.support.data import read_jsonl, write_jsonl
from tests.support.runs import assert_same_run, column, own_cache, run_here, train_flags
from vlm_finetune.config.recipe import build_settings, to_json
from vlm_finetune.config.recipe.components import CODE_SETTINGS
from vlm_finetune.config.recipe.resolving import resolve_recipe
from vlm_finetune.config.section import INDEX
from vlm_finetune.config.sharing import public_recipe
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.user_code import code_digest, pack, unpack

CODE = """
from pathlib import Path

import fiddle as fdl
import torch

from vlm_finetune import Family, default_recipe

Path(__file__).with_name("has_run").touch()
QUESTION = "What is it?"

def transform(record):
    return {"image": record["picture"], "question": QUESTION, "answer": record["caption"]}

def same_rows(record):
    return dict(transform(record))

def other_rows(record):
    return transform(record) | {"answer": "red"}

class Mine(Family):
    pass

class Broken(torch.optim.SGD):
    def step(self, closure=None):
        return 1 / 0

radam = fdl.Partial(torch.optim.RAdam, lr=1e-3)
faster = fdl.Partial(torch.optim.RAdam, lr=1e-2)
broken = fdl.Partial(Broken, lr=1e-3)

def recipe():
    config = default_recipe()
    config.data.transform = lambda record: transform(record)
    config.optimizer.factory = radam
    return config
"""


def stop_during_first_step(patch):
    patch.setattr(vf.FinetuneModule, "on_train_batch_start", lambda *_: signal.raise_signal(signal.SIGTERM))


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    path = tmp_path_factory.mktemp("private folder") / "mine.py"
    path.write_text(CODE)
    return path


@pytest.fixture(scope="module")
def rows(dataset, code):
    """Records that no layout reads without the transform."""
    records = [row for row in read_jsonl(dataset) if row.get("image")]
    renamed = [{"picture": str(dataset.parent / row["image"]), "caption": row["answer"]} for row in records]
    return write_jsonl(code.with_name("rows.jsonl"), renamed)


@pytest.fixture(scope="module")
def flags(tiny_model, rows):
    return lambda output, *more: train_flags(tiny_model, rows, output, "--plain", "--max-steps", 2, *more)


@pytest.fixture(scope="module")
def named(code):
    return ["--transform", f"{code}:transform", "--family", f"{code}:Mine", f"--optimizer.factory={code}:radam"]


@pytest.fixture(scope="module")
def trained(flags, named, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained") / "run"
    with own_cache(tmp_path_factory):
        assert run_here(*flags(run, *named)) == 0
    return run


@pytest.fixture
def has_run(code, trained):
    """A function that says whether the user's file has been run since this test began."""
    code.with_name("has_run").unlink(missing_ok=True)
    return code.with_name("has_run").exists


@pytest.mark.parametrize("path", CODE_SETTINGS)
def test_every_form_gives_the_real_object_and_the_same_record(path, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("import fiddle as fdl\nto_binary = fdl.Partial(int, base=2)\n")
    forms = [partial(int, base=2), fdl.Partial(int, base=2), fdl.Config(partial, int, base=2)]
    overrides = [(path, form) for form in forms] + [f"{path}={file}:to_binary"]
    recipes = [resolve_recipe(None, {"--dataset": "rows"}, [override]) for override in overrides]
    assert [attrgetter(path)(build_settings(recipe))("11") for recipe in recipes] == [3] * 4
    section, name = path.split(".")
    records = [to_json(recipe)[section][name] for recipe in recipes]
    assert {(record["$code"], record["digest"]) for record in records} == {("builtins.int", code_digest(forms[0]))}
    assert [record["file"] for record in records] == [None, None, None, f"{file}:to_binary"]


SCALER = """
import dataclasses, random, re
FACTOR, RNG, WORD = 2, random.Random(), re.compile("[a-z]+")

def helper(x):
    return x * FACTOR + RNG.random()

@dataclasses.dataclass
class Scaler:
    offset: int = 0

    def __call__(self, xs, power=1):
        return [helper(x) ** power + self.offset for x in xs if x not in {"a", "b"}], WORD

scaler = Scaler(offset=5)
"""


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("= 2,", "= 3,", True),
        ("x * FACTOR", "x / FACTOR", True),
        ("offset=5", "offset=6", True),
        ("power=1", "power=2", True),
        ("a-z", "a-y", True),
        ("def helper(x):", "UNUSED = 1\n\n\ndef helper(x):\n    'A docstring.'\n    # A comment.", False),
    ],
)
def test_the_digest_follows_what_the_code_does(old, new, changes, tmp_path):
    (tmp_path / "one.py").write_text(SCALER)
    (tmp_path / "two.py").write_text(SCALER.replace(old, new))
    one, two = (runpy.run_path(str(tmp_path / name))["scaler"] for name in ("one.py", "two.py"))
    assert (code_digest(one) != code_digest(two)) == changes
    assert code_digest(unpack(pack(one))) == code_digest(one)


def test_a_librarys_class_is_sent_by_name():
    assert unpack(pack(partial(torch.optim.RAdam, lr=1e-3))).func is torch.optim.RAdam


def test_settings_reach_a_spawned_process_with_their_code(tmp_path):
    (tmp_path / "neighbour_of_mine.py").write_text("def shout(text):\n    return text.upper()\n")
    (tmp_path / "mine.py").write_text("import neighbour_of_mine\nf = lambda record: neighbour_of_mine.shout(record)\n")
    given = {"--dataset": "rows", "--transform": f"{tmp_path}/mine.py:f", "--collate-fn": lambda examples: {"a", "b"}}
    data = build_settings(resolve_recipe(None, given, [])).data
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.submit(methodcaller("affecting", INDEX), data).result()
    assert found == data.affecting(INDEX)
    assert found["--transform"].startswith("<lambda>@")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config.optimizer = fdl.Partial(torch.optim.SGD, lr=1e-5)", "your own code to config.optimizer.factory"),
        ("config.optimizer.factory = fdl.Config(torch.optim.SGD, lr=1e-5)", "use fdl.Partial"),
        ("config.data.augment = 3", "--augment (data.augment) must be a function"),
        ("config.data.augment = 'flip'", "Write it as FILE.py:FUNCTION"),
    ],
)
def test_a_wrong_component_is_explained(line, message, tmp_path, capsys):
    head = "import fiddle as fdl, torch, vlm_finetune\ndef recipe():\n    config = vlm_finetune.default_recipe()"
    (tmp_path / "mine.py").write_text(f"{head}\n    {line}\n    return config")
    assert run_here("--recipe", tmp_path / "mine.py", "--lr", 0.1, "--print-recipe") == 2
    assert message in capsys.readouterr().err


def test_a_json_recipe_cannot_trust_itself(code, has_run, tmp_path, capsys):
    document = {"model": {"trust_remote_code": True}, "data": {"dataset": "x", "transform": f"{code}:transform"}}
    (tmp_path / "recipe.json").write_text(json.dumps(document))
    assert run_here("--recipe", tmp_path / "recipe.json", "--print-recipe") == 2
    assert not has_run()
    assert run_here("--recipe", tmp_path / "recipe.json", "--print-recipe", "--trust-remote-code") == 0
    assert has_run()


def test_a_run_is_not_continued_or_repeated_without_its_code(trained, flags, code, has_run, capsys):
    recipe = ["--recipe", trained / "recipe.json"]
    for words in (recipe, [*recipe, "--resume"], flags(trained, "--resume")):
        assert run_here(*words) == 2
        message = capsys.readouterr().err
        assert shlex.join(["--transform", f"{code}:transform"]) in message
        assert shlex.join(["--set", f"optimizer.factory={code}:radam"]) in message
    assert not has_run()


def test_a_resume_refuses_only_the_changes_that_change_training(trained, flags, named, code, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run")
    refused = {
        "optimizer.factory was torch.optim.radam.RAdam, and its code": f"--optimizer.factory={code}:faster",
        "data.transform was transform, and its code": f"--transform={code}:other_rows",
        "data.augment was not set": f"--augment={code}:transform",
    }
    for message, change in refused.items():
        assert run_here(*flags(run, *named, "--resume", change)) == 2
        assert message in capsys.readouterr().err
    assert (
        run_here(*flags(run, "--resume", "--trust-remote-code", f"--transform={code}:same_rows", "--max-steps", 3)) == 0
    )
    assert column(run, "step") == [1, 2, 3]


@pytest.mark.parametrize("in_a_recipe", [False, True])
def test_the_printed_resume_command_works(in_a_recipe, trained, flags, named, code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(code.parent)  # the code is first named by a relative path
    words = ["--recipe", "mine.py", *named[2:4]] if in_a_recipe else [w.replace(str(code), "mine.py") for w in named]
    with monkeypatch.context() as patch:
        stop_during_first_step(patch)
        assert run_here(*flags(tmp_path / "run", *words)) == 143
    printed = shlex.split(capsys.readouterr().err.partition("To continue:")[2])
    assert printed[:3] == ["python", "-m", "vlm_finetune"]
    assert run_here(*printed[3:]) == 0
    assert_same_run(tmp_path / "run", trained)
    trusted = SavedRun.open(tmp_path / "run", {"trust_remote_code": True})
    assert trusted.settings_for(None).data.transform({"picture": "a", "caption": "b"})["answer"] == "b"


def test_an_opened_run_needs_only_the_code_that_shapes_its_answers(trained, code, rows, dataset, has_run, capsys):
    with pytest.raises(vf.UserError, match=r"Mine, as model\.family.*--family"):
        SavedRun.open(trained, {})
    assert not has_run()
    run = SavedRun.open(trained, {"family": f"{code}:Mine"})
    assert run.settings.model.family.__name__ == "Mine"
    assert run.settings.optimizer.factory is None
    for own in (None, str(rows)):
        with pytest.raises(vf.UserError, match=r"transform, as data\.transform.*--transform"):
            run.settings_for(own)
    assert run.settings_for(str(dataset)).data.transform is None
    assert "read without it" in capsys.readouterr().err

    def transform(record):
        return {"image": record["picture"], "question": "What is it?"}

    predictor = vf.Predictor(trained, family=f"{code}:Mine", transform=transform, max_new_tokens=2, plain=True)
    assert len(predictor.predict(rows)) == 9
    assert "differs from the transform" in capsys.readouterr().err


def test_init_from_needs_the_family_and_inherits_no_other_code(trained, has_run, capsys):
    start = ["--init-from", trained, "--dataset", "rows", "--print-recipe"]
    assert run_here(*start) == 2
    assert "--family" in capsys.readouterr().err
    assert not has_run()
    assert run_here(*start, "--trust-remote-code") == 0
    printed = capsys.readouterr()
    recipe = json.loads(printed.out)
    assert recipe["model"]["family"]["$code"] == "Mine"
    assert (recipe["data"]["transform"], recipe["optimizer"]["factory"]) == (None, None)
    assert "as data.transform. Code is not inherited" in printed.err


def test_what_is_shared_names_no_file_of_the_code(trained):
    public = public_recipe(json.loads((trained / "recipe.json").read_text()), with_prompt=True)
    assert (public["data"]["transform"], public["model"]["family"]) == ("transform", "Mine")
    for text in (json.dumps(public), (trained / "adapter/README.md").read_text()):
        assert "private folder" not in text and "mine.py" not in text


def test_an_error_during_training_names_the_users_line(flags, named, code, tmp_path, capsys):
    assert run_here(*flags(tmp_path, *named, f"--optimizer.factory={code}:broken")) == 2
    line = CODE.split("\n").index("        return 1 / 0") + 1
    assert f"{code}:{line}: ZeroDivisionError" in capsys.readouterr().err


def test_a_lambda_reaches_the_ranks_of_a_python_call(trained, tiny_model, rows, code, tmp_path):
    question = "What is it?"
    run = vf.train(
        rows,
        transform=lambda record: {"image": record["picture"], "question": question, "answer": record["caption"]},
        family=f"{code}:Mine",
        set={"optimizer.factory": fdl.Partial(torch.optim.RAdam, lr=1e-3)},
        model=tiny_model,
        output_dir=tmp_path,
        accelerator="cpu",
        precision="fp32",
        plain=True,
        gbs=4,
        max_steps=2,
        devices=2,
    )
    assert_same_run(run.folder, trained)
