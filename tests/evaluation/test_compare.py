"""`compare`: several runs on the same rows."""

import json
import shutil
from collections import Counter

import pytest

import vlm_finetune as vf
from tests.support.browser import assert_fits_a_phone
from tests.support.data import draw, read_jsonl, write_jsonl
from tests.support.runs import run_here, train_flags
from vlm_finetune.commands.compare.compare import differing_settings
from vlm_finetune.commands.compare.display import show_comparison
from vlm_finetune.config.recipe.components import SavedCode
from vlm_finetune.engine.vision.encoder import ImageEncoder
from vlm_finetune.runs.saved_run import SavedRun


@pytest.fixture(scope="module")
def barely(tiny_model, dataset, tmp_path_factory):
    """It has hardly moved, has no validation rows, and was trained whole, but for its tower, with --plain."""
    run = tmp_path_factory.mktemp("barely") / "barely"
    flags = ["--max-image-tokens", 4, "--max-steps", 2, "--plain", "--full", "--set", "model.freeze_vision=true"]
    flags += ["--set", "trainer.log_every_n_steps=7"]
    assert run_here(*train_flags(tiny_model, dataset, run, *flags)) == 0
    return run


def test_each_run_scores_as_in_evaluate_and_each_image_is_encoded_once(barely, trained, tmp_path, monkeypatch):
    alone = vf.evaluate(trained, output=tmp_path / "alone.json", max_new_tokens=4)
    encoded, encode = Counter(), ImageEncoder.encode
    monkeypatch.setattr(
        ImageEncoder, "encode", lambda own, pixels, *more: encoded.update(list(pixels)) or encode(own, pixels, *more)
    )
    found = vf.compare([barely, trained], output=tmp_path / "both.json", max_new_tokens=4, cache_dir=tmp_path / "cold")
    assert {encoded[image.digest] for row in found.comparison.first.rows for image in row.images} == {1}
    assert [each["run"] for each in found.runs] == [str(barely), str(trained)]
    for name, score in alone.scores.items():
        own = found.runs[1]["scores"][name]
        assert (own["value"], own["groups"]) == pytest.approx((score["tuned"], score["groups"]), rel=1e-4)
    answers = {each["row"]: each["tuned"] for each in alone.answers}
    assert found.changed and all(each["answers"][1]["answer"] == answers[each["row"]] for each in found.changed)
    assert "on 7 unseen rows" in repr(found)


def test_verdicts_settings_curves_and_changed_rows(barely, trained, dataset, tmp_path, capsys, tab):
    twin, output = shutil.copytree(trained, tmp_path / "<b>twin"), tmp_path / "all.json"
    (tmp_path / "neighbour.py").write_text("def length(answer, reference): return len(reference)")
    (tmp_path / "own.py").write_text("from neighbour import length")
    flags = ["--dataset", dataset, "--output", output, "--max-new-tokens", 12, "--metric", tmp_path / "own.py:length"]
    assert run_here("compare", barely, trained, twin, *flags) == 0
    found, (out, err) = json.loads(output.read_text()), (" ".join(text.split()) for text in capsys.readouterr())
    assert [each["scores"]["exact_match"]["value"] for each in found["runs"]] == [0, 1, 1]
    assert [(pair["runs"], pair["scores"]["loss"]["verdict"], pair["became_right"]) for pair in found["pairs"]] == [
        ([0, 1], "no interval", 13),
        ([0, 2], "no interval", 13),
        ([1, 2], "no interval", 0),
    ]
    assert found["pairs"][0]["scores"]["length"] == {"difference": 0, "interval": None, "verdict": "no interval"}
    assert "<b>twin against run: +0.0 points, with no interval and no verdict" in out
    assert "barely: In 13 of 13 rows, an image, a near copy, the document or the group was in the training data" in err
    assert found["settings"]["optimizer.lr"] == [0.003, 0.01, 0.01]
    assert found["settings"]["trainer.log_every_n_steps"] == [7, None, None]
    assert not {"output_dir", "seed", "evaluation.max_new_tokens"} & found["settings"].keys()

    tab.goto(output.with_suffix(".html").as_uri())
    assert [len(line.get_attribute("points").split()) for line in tab.locator("svg polyline").all()] == [
        2,
        24,
        3,
        24,
        3,
    ]
    assert set(tab.locator("td .note span").all_text_contents()) == {"", "no interval"}
    assert tab.get_by_text("No interval and no verdict: the rows form only 7 independent groups").count() == 1
    assert (tab.locator(".chart").count(), tab.locator("article").count(), tab.locator("b").count()) == (1, 13, 0)
    assert tab.locator("article").first.locator("dt").all_text_contents()[2:5] == ["✗ barely", "✓ run", "✓ <b>twin"]
    assert_fits_a_phone(tab)


def test_runs_that_held_out_different_rows_keep_their_own_prompts(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_jsonl(
        tmp_path / "rows.jsonl", [{"image": draw(tmp_path / f"{n}.png", n).name, "text": "no"} for n in range(8)]
    )
    for name, path, seed, prompt in [("a", "rows.jsonl", 0, "Say hi."), ("b", tmp_path / "rows.jsonl", 1, "Which?")]:
        flags = ["--val-fraction", 0.4, "--max-steps", 1, "--seed", seed, "--prompt", prompt, "--max-image-tokens", 4]
        assert run_here(*train_flags(tiny_model, path, name, *flags)) == 0
    found = vf.compare("a", "b", max_new_tokens=1)
    held = [json.loads((tmp_path / name / "sources.json").read_text())["trained_on"] for name in "ab"]
    assert [each["rows_seen_in_training"] for each in found.runs] == [0, len(set(held[1]) - set(held[0]))] != [0, 0]
    assert "b: In " in repr(found) and "a: In " not in repr(found)
    rows = [read_jsonl(tmp_path / "rows.jsonl")[int(row.location[-1]) - 1] for row in found.comparison.first.rows]
    alone = vf.evaluate("b", rows, max_new_tokens=1).scores["loss"]["tuned"]
    assert found.runs[1]["scores"]["loss"]["value"] == pytest.approx(alone, rel=1e-4)


def test_all_runs_are_scored_on_a_mixs_validation_rows(barely, tiny_model, dataset, unseen, tmp_path, capsys):
    flags = ["--mix", unseen, "--val-fraction", 0.3, "--seed", 1, "--max-steps", 1, "--max-image-tokens", 4]
    flags += ["--val-scores", "--set", "evaluation.max_new_tokens=1"]
    assert run_here(*train_flags(tiny_model, dataset, tmp_path / "mixed", *flags)) == 0
    found = vf.compare(barely, tmp_path / "mixed", output=tmp_path / "a.json", max_new_tokens=1)
    rows, alone = found.comparison.first.rows, vf.evaluate(tmp_path / "mixed", max_new_tokens=1).datasets
    assert len(rows) == len(json.loads((tmp_path / "mixed/sources.json").read_text())["held_out"])
    assert {row.location.rpartition(":")[0] for row in rows} == {str(dataset), str(unseen)}
    assert found.datasets.keys() == alone.keys() and len(alone) == 2
    last = read_jsonl(tmp_path / "mixed/metrics.jsonl")[-1]
    cut = {name: own["runs"][1]["answers_cut"] for name, own in found.datasets.items()}
    assert cut == {name: last[f"val_answers_cut/{name}"] for name in alone} and all(cut.values())
    capsys.readouterr()
    show_comparison(found.comparison)
    assert capsys.readouterr().out.count("Exact match ") == 4  # three tables, and the headline
    for name, own in found.datasets.items():
        before, after = (run["scores"]["loss"]["value"] for run in own["runs"])
        assert (own["rows"], after) == pytest.approx(
            (alone[name]["rows"], alone[name]["scores"]["loss"]["tuned"]), rel=1e-4
        )
        assert own["pairs"][0]["scores"]["loss"]["difference"] == pytest.approx(after - before)
        assert f"{after:.3f}" in found.page.partition(f"<h2>Scores on {name}</h2>")[2].partition("</table>")[0]


def test_prompts_alone_are_compared_by_a_reward(barely, trained, dataset, tmp_path, tab):
    def length(completions, **_):
        return [len(turns[0]["content"]) for turns in completions]

    rows = [{"question": "Say hi."}, {"question": "What is it?", "image": str(dataset.parent / "0.png")}]
    found = vf.compare(barely, trained, dataset=rows, reward=length, output=tmp_path / "a.json", max_new_tokens=12)
    assert found.runs[1]["scores"]["reward"]["value"] == (len("Hi!") + len("A grid. 0")) / 2
    assert next((each["reference"], each["answers"][1]["answer"]) for each in found.changed) == (None, "Hi!")
    tab.goto(found.path.with_suffix(".html").as_uri())
    assert tab.locator("article").first.locator("dt").all_text_contents() == ["Question", "barely", "run", "Row"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "required: RUN"),
        (["nowhere"], "nowhere does not exist"),
        (["run"], "had no validation rows"),
        (["run", "--output", "run/recipe.json"], "is not an earlier comparison"),
    ],
)
def test_wrong_input(barely, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").symlink_to(barely)
    assert run_here("compare", "run", *words) == 2
    assert message in capsys.readouterr().err


def test_runs_that_differ_only_in_the_users_code_show_it(trained, tmp_path):
    runs = [SavedRun.open(trained, {})]
    for digest in ("a" * 16, "b" * 16):
        shutil.copytree(trained, tmp_path / digest, ignore=shutil.ignore_patterns("checkpoints"))
        path = tmp_path / digest / runs[0].folder.recipe.name
        recipe = json.loads(path.read_text())
        recipe["data"]["augment"] = SavedCode("flip", digest).to_json()
        path.write_text(json.dumps(recipe))
        runs.append(SavedRun.open(path.parent, {}))
    assert differing_settings(runs) == {"data.augment": [None, "flip@aaaaaaaa", "flip@bbbbbbbb"]}
