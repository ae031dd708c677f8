import ast
import ctypes
import json
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import fiddle as fdl
import numpy as np
import pandas
import pytest
from lightning import Callback
from PIL import Image

import vlm_finetune as vf
from tests.support.data import read_jsonl
from tests.support.global_state import global_state
from tests.support.runs import assert_same_run


class InStepTwo(Callback):
    network = None

    def __init__(self, action):
        self.action = action

    def on_before_backward(self, trainer, module, loss):
        InStepTwo.network = weakref.ref(module.network.base)
        if trainer.global_step == 1 and self.action:
            action, self.action = self.action, None
            for number in action.split():
                signal.raise_signal(signal.Signals[number])


def in_step_two(signals=""):
    return {"trainer.callbacks": [fdl.Config(InStepTwo, signals)]}


@pytest.fixture
def rows(dataset):
    def opened(name):
        return name and Image.open(dataset.parent / name).copy()

    return pandas.DataFrame(
        row | ({"images": list(map(opened, row["images"]))} if "images" in row else {"image": opened(row.get("image"))})
        for row in read_jsonl(dataset)
    )


def test_rows_in_memory_train_as_the_command_does_and_leave_no_trace(
    rows, keywords, by_command, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ctypes.CDLL, "mallopt", lambda *_: pytest.fail("the allocator was set"), raising=False)
    before = global_state()
    run = vf.train(rows, eval_dataset=rows, set=in_step_two(), **keywords)
    assert global_state() == before
    assert InStepTwo.network() is None
    assert_same_run(run.folder, by_command)
    assert Path(run) == run.folder == next((tmp_path / "runs").iterdir())
    assert run.metrics == read_jsonl(run.folder / "metrics.jsonl")
    assert run.summary["loss"] == run.metrics[-1]["loss"]
    assert "Next:" not in capsys.readouterr().out


def test_it_works_off_the_main_thread(dataset, keywords, by_command, tmp_path):
    with ThreadPoolExecutor() as pool:
        run = pool.submit(vf.train, dataset, eval_dataset=dataset, output_dir=tmp_path, **keywords).result()
    assert_same_run(run.folder, by_command)


@pytest.mark.parametrize(
    ("signals", "raised", "saved"),
    [("SIGINT", KeyboardInterrupt, 1), ("SIGTERM", vf.RunError, 1), ("SIGINT SIGINT", KeyboardInterrupt, 0)],
)
def test_a_stopped_run_raises_and_resumes(rows, keywords, by_command, tmp_path, signals, raised, saved):
    keywords = keywords | {"dataset": rows, "eval_dataset": rows, "output_dir": tmp_path}
    before = global_state()
    with pytest.raises(raised) as stop:
        vf.train(**keywords, set=in_step_two(signals))
    assert global_state() == before
    assert InStepTwo.network() is None
    assert len(list(tmp_path.glob("checkpoints/step-00000002"))) == str(stop.value).count("resume=True") == saved
    assert_same_run(vf.train(**keywords, resume=True).folder, by_command)


def test_the_recipe_yields_to_keywords_and_they_to_set(dataset, keywords, tmp_path):
    recipe = vf.default_recipe()
    recipe.seed, recipe.lora.rank, recipe.data.gbs = 5, 2, 9
    keywords = keywords | {"max_steps": np.int64(1), "lr": None, "learning_rate": 0.5, "plain": True}
    run = vf.train(dataset, recipe=recipe, set={"seed": 7}, seed=6, output_dir=tmp_path, **keywords)
    saved = json.loads((run.folder / "recipe.json").read_text())
    assert (saved["seed"], saved["lora"]["rank"], saved["data"]["gbs"], saved["optimizer"]["lr"]) == (7, 2, 4, 0.5)
    assert recipe.seed == 5


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"epoch": 1}, "Did you mean epochs?"),
        ({"epoch": None}, "Did you mean epochs?"),
        ({"gbs": 0}, "--gbs .* at least 1"),
        ({"epochs": 1.5}, "whole number"),
        ({"num_train_epochs": 1.5}, "whole number"),
        ({"full": "no"}, "true or false"),
        ({"precision": "half"}, "one of auto"),
        ({"set": {"lora.rnak": 8}}, "Did you mean lora.rank?"),
        ({"set": "lora.rank=8"}, "takes a dict"),
        ({"recipe": {"seed": 1}}, "not dict"),
        ({"dataset": []}, "no rows"),
        ({"dataset": [{"question": "Q", "answer": "A"}, {"question": "Q"}]}, "row 2"),
    ],
)
def test_wrong_input_raises(dataset, keywords, tmp_path, wrong, message):
    with pytest.raises(vf.UserError, match=message):
        vf.train(**keywords | {"dataset": dataset, "output_dir": tmp_path} | wrong)
    assert not any(tmp_path.iterdir())


def test_type_checkers_see_every_public_name():
    package = Path(vf.__file__).parent
    imports = [node for node in ast.parse((package / "__init__.pyi").read_text()).body if hasattr(node, "names")]
    homes = {name.asname: node.module for node in imports for name in node.names}
    assert homes.keys() == set(vf.__all__)
    assert [name for name, home in homes.items() if getattr(vf, name) is not getattr(import_module(home), name)] == []
    assert (package / "py.typed").exists()
