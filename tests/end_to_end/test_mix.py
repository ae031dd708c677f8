"""`--mix`, from the flags to the evaluation."""

import json
import shutil

import pytest

import vlm_finetune as vf
from tests.support.data import draw, read_jsonl, write_jsonl
from tests.support.ranks import train_on_ranks
from tests.support.runs import assert_same_run, column, make_settings, run_here, train_flags
from vlm_finetune.config.mix import as_entry, names_of

MIX = (
    *("--mix", "photos=2", "--mix", "chat.csv", "--set", "data.mix.photos.prompt=Describe it."),
    *("--set", "data.mix.chat.question_column=q", "--set", "data.mix.chat.answer_column=a"),
    *("--image-root", "pictures", "--val-fraction", 0.25, "--max-steps", 4, "--save-every", 2),
    *("--set", "evaluation.max_new_tokens=2"),
)
NAMES = ["asked", "photos", "chat"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three layouts. Two of the photos are also asked about."""
    folder = tmp_path_factory.mktemp("mix")
    names = [draw(folder / "pictures" / f"{seed}.png", seed).name for seed in range(8)]
    rows = [{"image": name, "question": asked, "answer": name} for name in names for asked in ("What?", "Which?")]
    write_jsonl(folder / "asked.jsonl", rows)
    for seed in range(6, 10):
        draw(folder / "photos" / f"{seed}.png", seed).with_suffix(".txt").write_text(f"a grid {seed}")
    (folder / "chat.csv").write_text("q,a\n" + "".join(f"Say {n}.,{n}\n" for n in range(4)))
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.fixture(scope="module")
def run(tiny_model, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert run_here(*train_flags(tiny_model, "asked.jsonl", "run", *MIX, "--val-scores")) == 0
    return folder / "run"


def said(capsys):
    return " ".join("".join(capsys.readouterr()).split())


def test_without_weights_a_mix_has_the_steps_of_one_file(tiny_model, dataset, tmp_path):
    rows = read_jsonl(dataset)
    first, second = (write_jsonl(tmp_path / f"{n}.jsonl", own) for n, own in enumerate([rows[:5], rows[5:]]))
    mixed = make_settings(tiny_model, first, data__mix=[str(second)], data__image_root=str(dataset.parent))

    def steps(settings):
        settings.data.gbs, data = 4, vf.FinetuneDataModule(settings)
        return [[data.splits[0].index.row(n).turns for n in data.sampler.rows_of(step)] for step in range(8)]

    assert steps(mixed) == steps(make_settings(tiny_model, dataset))


def test_check_shows_each_datasets_share_and_reading(tiny_model, capsys):
    flags = train_flags(tiny_model, "asked.jsonl", "unused", *MIX, "--set", "data.val_fraction=0")
    assert run_here("check", *flags, "--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert {name: (each["rows"], each["share"]) for name, each in found["datasets"].items()} == {
        "asked": (16, 0.25),
        "photos": (4, 0.5),
        "chat": (4, 0.25),
    }
    assert found["train"]["images"] == 10
    longer = ("--set", "data.weight=0.2", "--max-steps", 60)  # it takes several epochs to reach every image
    assert run_here("check", *flags, *longer, "--json", "--rows", 0) == 0
    assert json.loads(capsys.readouterr().out)["fast_path"]["image_encodings"]["fast"] == 10
    assert sum("Describe it." in row["rendered"] for row in found["rows"]) == 4
    assert run_here("check", *flags, "--report", "check.html") == 0
    text = said(capsys)
    assert "photos: 50% of the rows and" in text and "each row is seen about 2 time(s)" in text
    assert "Prompt: 'Describe it.'" in text and "Layout: columns (q, a)" in text


def test_validation_and_evaluate_agree_on_each_dataset_from_any_folder(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_here("evaluate", run) == 0
    found, last = json.loads((run / "evaluation.json").read_text()), read_jsonl(run / "metrics.jsonl")[-1]
    assert list(found["datasets"]) == NAMES and found["rows_seen_in_training"] == 0
    for name, own in found["datasets"].items():
        assert own["rows"] == sum(each["dataset"] == name for each in found["answers"])
        for score in ("loss", "exact_match"):
            assert own["scores"][score]["tuned"] == pytest.approx(last[f"val_{score}/{name}"], rel=1e-4)
        assert f"Scores on {name}" in (run / "evaluation.html").read_text()
    assert len({last[f"val_loss/{name}"] for name in NAMES}) == 3
    assert found["scores"]["loss"]["tuned"] == pytest.approx(last["val_loss"], rel=1e-4)
    assert "All datasets together" in said(capsys)
    alone = vf.evaluate(run, run.parent / "photos", output=tmp_path / "photos.json")
    assert {each["question"] for each in alone.answers} == {"Describe it."} and not alone.datasets


def test_a_resume_on_other_devices_is_the_same_run(run, tmp_path, capsys):
    shutil.copytree(run, copy := tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints" / "step-00000004")
    resume = ("--recipe", copy / "recipe.json", "--resume")
    assert run_here(*resume, "--set", "data.mix.photos.weight=3") == 2
    assert "The weights of --mix was [1.0, 2.0, 1.0], and is now [1.0, 3, 1.0]" in said(capsys)
    assert run_here(*resume, "--set", "data.mix.photos.prompt=Other.") == 2
    assert "its content has changed" in said(capsys)
    train_on_ranks(2, *resume, "--strategy", "fsdp2", "--set", "evaluation.scores=false")
    assert_same_run(copy, run)
    assert column(copy, "val_loss/chat") == pytest.approx(column(run, "val_loss/chat"), rel=1e-4)


def test_python_mixes_pairs_in_memory_with_their_own_validation_rows(tiny_model, tmp_path):
    def pairs(*seeds):
        return [{"image": f"pictures/{n}.png", "question": "What?", "chosen": f"{n}", "rejected": "no"} for n in seeds]

    mix = [pairs(2), {"dataset": pairs(3, 4), "eval_dataset": pairs(5, 6, 7), "name": "more", "weight": 2}]
    flags = {"model": tiny_model, "objective": "dpo", "max_steps": 2, "lr": 0.01, "precision": "fp32"}
    last = vf.train(pairs(0, 1), eval_dataset=pairs(1), mix=mix, output_dir=tmp_path, **flags).metrics[-1]
    for name in ("val_loss", "val_reward_margin"):
        assert last[name] == pytest.approx((last[f"{name}/rows"] + 3 * last[f"{name}/more"]) / 4)
    assert "val_loss/mix1" not in last
    assert [each["rows"] for each in vf.evaluate(tmp_path, max_new_tokens=1).datasets.values()] == [1, 3]


def test_grpo_reports_each_datasets_reward_where_a_step_repeats_a_row(tiny_model, tmp_path):
    more = ("--objective", "grpo", "--reward", "anls", "--generations", 2, "--max-new-tokens", 2, "--gbs", 12)
    assert run_here(*train_flags(tiny_model, "asked.jsonl", tmp_path, *MIX, *more, "--max-steps", 1)) == 0
    (line,) = read_jsonl(tmp_path / "metrics.jsonl")
    assert line["rows"] == 12 and all(line[f"val_loss/{name}"] == -line[f"val_reward/{name}"] for name in NAMES)


def test_a_damaged_image_that_only_a_later_epoch_takes_is_named_before_step_1(tiny_model, tmp_path, capsys):
    images = [draw(tmp_path / "many" / f"{seed}.png", seed, (200, 200)) for seed in range(6)]
    for image in images:
        image.with_suffix(".txt").write_text("a grid")
        image.write_bytes(image.read_bytes()[:-100])
    more = ("--mix", f"{tmp_path / 'many'}=0.001", "--prompt", "What?", "--epochs", 4, "--image-root", "pictures")
    assert run_here(*train_flags(tiny_model, "asked.jsonl", tmp_path / "run", *more)) == 2
    text = said(capsys)
    assert "many has 4 bad rows" in text and "--set data.mix.many." in text


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--mix photos=0", "data.mix.photos.weight must be above 0"),
        ("--mix photos=nan", "must be above 0"),
        ("--mix photos=30%", "the weight must be a number"),
        ("--mix absent.jsonl=2", "absent.jsonl does not exist"),
        ("--mix photos", "--set data.mix.photos."),
        ("--mix photos --set data.mix.foto.prompt=a", "NAME is one of: photos"),
        ("--mix photos --set data.mix.photos.promt=a", "Did you mean prompt?"),
        ("--mix photos --set data.mix.photos.gbs=2", "It applies to the whole run"),
        ("--mix photos --set data.mix.asked.prompt=a", "asked is --dataset itself"),
        ("--mix photos --set data.mix.photos.name=a/b", "a word that no other has"),
        ("--set data.weight=2", "Add one, or drop it"),
    ],
)
def test_wrong_input_is_named(tiny_model, capsys, more, message):
    assert run_here(*train_flags(tiny_model, "asked.jsonl", "unused", "--image-root", "pictures", *more.split())) == 2
    assert message in said(capsys)


def test_names_and_weights_as_they_are_typed(folder):
    (folder / "year=2024").mkdir()
    assert as_entry("year=2024") == {"dataset": "year=2024"}
    assert as_entry("year=2024 = .5") == {"dataset": "year=2024", "weight": 0.5}
    entries = [*map(as_entry, ["b/train.jsonl", "s/cc-{00..09}.tar", "t/*.tar", "org/set"]), {"dataset": "org/set"}]
    assert names_of("a/train.jsonl", entries) == ["a_train", "b_train", "cc", "t", "set", "set_6"]
