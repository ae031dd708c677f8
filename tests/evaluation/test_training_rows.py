"""What later commands take from a run's training rows: the constant answers, and the question that all rows share."""

import json
import shutil

import pytest

import vlm_finetune as vf
from tests.support.answers import stock_answers
from tests.support.data import draw, read_jsonl, write_jsonl
from tests.support.runs import own_cache, run_here, train_flags
from vlm_finetune.commands.evaluate.rows import rows_to_score, training_rows
from vlm_finetune.engine.generation.generator import Generator
from vlm_finetune.runs.saved_run import SavedRun

QUESTION = "Name its colour."
QUICK = {"plain": True, "max_new_tokens": 2}


@pytest.fixture(scope="module")
def project(tiny_model, tmp_path_factory):
    """A run on eight images with one question. Six are red, and two are held out."""
    folder = tmp_path_factory.mktemp("project")
    rows = [
        {"image": draw(folder / f"{n}.png", n).name, "question": QUESTION, "answer": "red" if n < 6 else "blue"}
        for n in range(8)
    ]
    flags = ["--val-fraction", 0.25, "--max-steps", 1, "--plain", "--disable-ckpt"]
    flags += ["--set", "hub.card_prompt=true", "--set", "evaluation.compare=true"]
    with own_cache(tmp_path_factory):
        assert run_here(*train_flags(tiny_model, write_jsonl(folder / "rows.jsonl", rows), folder / "run", *flags)) == 0
    return folder


@pytest.fixture
def asked(monkeypatch):
    """The question of each row that a model answers."""
    questions, generate = [], Generator.generate_and_score

    def noted(generator, rows, *arguments):
        questions.extend(row.question for row in rows)
        return generate(generator, rows, *arguments)

    monkeypatch.setattr(Generator, "generate_and_score", noted)
    return questions


def test_the_constant_comes_from_the_trained_rows_and_swapping_generates_nothing(project, tmp_path, asked, tab):
    run = SavedRun.open(project / "run", {})
    trained, held_out = (
        {row.location for row in split.rows()} for split in (training_rows(run), rows_to_score(run, None)[0])
    )
    assert (len(trained), len(held_out), trained & held_out) == (6, 2, set())

    rows = [{"picture": str(project / f"{n}.png"), "colour": "blue" if n else "red"} for n in range(8)]
    flags = {"image_column": "picture", "answer_column": "colour", "monitor": "wer"}
    found = vf.evaluate(project / "run", rows, output=tmp_path / "scores.json", **flags, **QUICK)
    assert asked == [QUESTION] * 16
    assert [found.scores["exact_match"]["constant"], found.scores["loss"]["constant"]] == [1 / 8, None]
    assert sorted(row["swapped_images"] for row in found.answers) == sorted(row["tuned"] for row in found.answers)
    assert "no_better_than_constant" in [finding["name"] for finding in found.findings]
    assert repr(found).startswith("Word error rate on 8 rows") and repr(found).endswith(found.conclusion)
    assert found.conclusion.endswith("so judge the model on new ones.")
    tab.goto((tmp_path / "scores.html").as_uri())
    assert tab.locator("#conclusion").text_content() == found.conclusion
    assert tab.locator("th").all_text_contents()[:5] == ["Score", "Base", "Constant", "Swapped images", "Tuned"]
    with pytest.raises(vf.UserError, match="--monitor map50 does not apply"):
        vf.evaluate(project / "run", monitor="map50", **QUICK)


def test_swapped_answers_are_those_of_stock_transformers(trained, tiny_model, dataset, tmp_path):
    rows = read_jsonl(dataset)
    rows = [rows[0], rows[4]]  # two questions about two images
    given = [row | {"image": str(dataset.parent / row["image"])} for row in rows]
    found = vf.evaluate(trained, given, output=tmp_path / "scores.json", max_new_tokens=8)
    swapped = [row | {"image": other["image"]} for row, other in zip(rows, rows[::-1], strict=True)]
    expected = stock_answers(tiny_model, trained / "adapter", swapped, dataset.parent, 8)
    assert [row["swapped_images"] for row in found.answers] == expected != [row["tuned"] for row in found.answers]
    assert [found.scores["exact_match"][key] for key in ("tuned", "swapped_images")] == [1, 0]
    assert "<fake_token_around_image>" in found.report.tuned.outputs.answers[0].markup


@pytest.mark.parametrize(("kept_rows", "reason"), [(None, "is not on this machine"), (7, "has changed")])
def test_without_the_very_training_rows_there_is_no_constant(project, tmp_path, kept_rows, reason):
    copy = shutil.copytree(project, tmp_path / "copy")
    recipe = copy / "run/recipe.json"
    recipe.write_text(recipe.read_text().replace(str(project / "rows.jsonl"), str(copy / "moved.jsonl")))
    if kept_rows:
        write_jsonl(copy / "moved.jsonl", read_jsonl(project / "rows.jsonl")[:kept_rows])
    found = vf.evaluate(copy / "run", [{"image": str(copy / "0.png"), "answer": "red"}], **QUICK)
    missing = json.loads(found.path.read_text())["missing_controls"]
    assert reason in missing["constant"] and missing["constant"] in repr(found)
    assert "too few different images" in missing["swapped_images"]
    assert [found.scores["exact_match"][key] for key in missing] == [None, None]


def test_rows_by_which_tune_chose_the_run_are_not_called_unseen(project, tmp_path):
    run = shutil.copytree(project / "run", tmp_path / "run")
    sources = json.loads((run / "sources.json").read_text())
    (run / "sources.json").write_text(json.dumps(sources | {"chosen_on": sources["held_out"][:1]}))
    for found in vf.evaluate(run, **QUICK), vf.compare(run, project / "run", output=tmp_path / "both.json", **QUICK):
        assert all("chose this run by its score on 1 of these rows" in text for text in (repr(found), found.page))
        assert "`tune`, which searches" not in found.page
        assert "unseen" not in repr(found) and json.loads(found.path.read_text())["rows_chosen_on"] in (1, [1, 0])


def test_the_shared_question_is_the_prompt_for_rows_that_have_none(project, tmp_path, asked):
    predictor, image = vf.Predictor(project / "run", **QUICK), str(project / "0.png")
    predictor(image=image)
    predictor.predict([{"image": image, "question": "Own?"}, {"image": image}])
    assert asked == [QUESTION, "Own?", QUESTION]
    assert repr(QUESTION) in (project / "run/adapter/README.md").read_text()
    assert run_here("export", project / "run", "--output", tmp_path / "merged", "--check-rows", 0) == 0
    assert f"question = {QUESTION!r}" in (tmp_path / "merged/README.md").read_text()


def test_the_shared_question_does_not_change_how_other_rows_are_read(project, trained, tmp_path):
    run = SavedRun.open(project / "run", {})
    (tmp_path / "rows.csv").write_text(f"{project / '0.png'},Count the cells.,two\n")
    (row,) = rows_to_score(run, str(tmp_path / "rows.csv"))[0].rows()
    assert (row.question, row.answer) == ("Count the cells.", "two")
    (row,) = rows_to_score(run, str(write_jsonl(tmp_path / "text.jsonl", [{"text": "one two three"}])))[0].rows()
    assert row.turns[0].role == "document"
    assert SavedRun.open(trained, {}).settings.data.prompt is None  # its rows have several questions
