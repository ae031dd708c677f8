"""Rewards, the rows that they get, and what a run says about its answers."""

import json
import random

import pytest
import torch

import vlm_finetune as vf
from tests.support import rewards
from tests.support.data import read_jsonl, write_jsonl
from tests.support.families import BUILDERS
from tests.support.reference import relative_error
from tests.support.runs import column, make_settings, run_here
from tests.support.steps import one_step
from tests.support.wandb_log import offline_wandb, read_records, series
from vlm_finetune import FinetuneModule, UserError
from vlm_finetune.config.objective import NamedReward, reward_list
from vlm_finetune.data.encoding.branches import continued
from vlm_finetune.data.partition import PassLimits
from vlm_finetune.data.passes import answer_passes
from vlm_finetune.data.row import Generation, Row, Turn
from vlm_finetune.engine.tree.collate import tree_of
from vlm_finetune.metrics.references import Reply, reply_of
from vlm_finetune.metrics.rewards import Rewards


def totals(given, texts, reference="red", **columns):
    turns = (Turn.of("user", "What is it?"), *([Turn.of("assistant", reference)] if reference else []))
    row, named = Row("rows.jsonl:3", turns, columns=columns), Rewards(list(map(NamedReward.parse, reward_list(given))))
    named.check([row])
    return [each.total for each in named(row, [Generation([1], text, True) for text in texts])]


@pytest.mark.parametrize("shows_reasoning", [True, False])
def test_a_function_gets_the_reasoning_and_can_log(shows_reasoning):
    def thinks_first(completions, log_metric, log_extra):
        log_metric("answers", len(completions))
        return [float("</think>" in turns[0]["content"]) for turns in completions]

    named = Rewards(list(map(NamedReward.parse, reward_list([thinks_first, "exact_match"]))), shows_reasoning)
    row = Row("here", (Turn.of("user", "Q"), Turn.of("assistant", "red")))
    named.check([row])
    (found,) = named(row, [Generation([1], "red", True, with_reasoning="I look.</think>red")])
    assert (found.parts, found.logged) == ({"thinks_first": shows_reasoning, "exact_match": 1}, {"answers": 1})


async def awaited(completions):
    return [2, 3]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("exact_match", [1, 0]),
        (["exact_match=2", "cer=-0.5"], [2 + 0.5 * 2 / 3, 0.5 / 3]),
        ("json_valid", [0, 0]),
        ({awaited: 0.5, "exact_match": 1}, [2, 1.5]),
        (lambda completions, size, **_: torch.tensor(size), [7, 7]),
        (lambda reference, completions: [reference[0] in each[0]["content"] for each in completions], [0, 1]),
    ],
)
def test_values(given, expected):
    assert totals(given, ["Red.", "reds"], size=7) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (lambda completions: [0, float("nan")], "rows.jsonl:3: .* nan to the answer 'b'"),
        (lambda completions: [0], "rows.jsonl:3: .* 1 value"),
        (lambda completions: 0.5, "rows.jsonl:3: .* Return a list"),
        (lambda completions: [None, None], "rows.jsonl:3: no reward applies"),
        (lambda completions: {}["key"], "rows.jsonl:3: .*KeyError"),
        (lambda completions, sizes: [0, 0], "takes sizes.*Did you mean size"),
        ("exact_mach", "Did you mean exact_match"),
        ("json_fields", "no score that applies"),
        ("gone.py:reward", "gone.py does not exist"),
    ],
)
def test_faults_are_named(given, cause):
    with pytest.raises(UserError, match=cause):
        totals(given, ["a", "b"], size=7)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--objective", "grpo"], "needs a --reward"),
        (["--reward", "chrf"], "is for --objective grpo"),
        (["--beta", 0.1], "(objective.beta) is for"),
        (["--objective", "dpo", "--beta", 0], "above 0"),
        (["--objective", "grpo", "--reward", "chrf=high"], "weight must be a number"),
        (["--objective", "grpo", "--reward", "chrf", "--train-on", "all"], "answers alone"),
        (["--objective", "grpo", "--reward", "chrff"], "Did you mean chrf"),
    ],
)
def test_check_refuses(tiny_model, prompts, capsys, words, cause):
    assert run_here("check", "--model", tiny_model, "--dataset", prompts, *words) == 2
    assert cause in capsys.readouterr().err


def test_rows_without_answers_give_a_function_their_columns(tiny_model, prompts, tmp_path, capsys):
    image, seen = str(prompts.parent / "0.png"), []
    rows = [
        {"messages": [{"role": "user", "content": f"<image>Is it {n}?"}], "images": [image], "n": n} for n in (1, 2)
    ]

    def mine(completions, n, prompts, completion_ids, **_):
        seen.append((n, prompts[0], completions[0][0]["role"], len(completion_ids)))
        return rewards.vowels(completions)

    options = {"model": tiny_model, "objective": "grpo", "generations": 2, "max_new_tokens": 4, "precision": "fp32"}
    run = vf.train(rows, reward=mine, max_steps=1, output_dir=tmp_path / "run", **options)
    assert sorted(seen) == [([n, n], [{"role": "user", "content": f"Is it {n}?"}], "assistant", 2) for n in (1, 2)]
    assert vf.evaluate(run, rows, reward=mine).scores.keys() == {"reward"}
    with pytest.raises(UserError, match="no answers to score against"):
        vf.evaluate(run, rows)
    with pytest.raises(UserError, match="has no answer"):
        vf.train(rows, reward="chrf", **options)
    solved = write_jsonl(tmp_path / "solved.jsonl", [row | {"solution": "yes"} for row in rows])
    assert run_here("check", "--model", tiny_model, "--dataset", solved, "--objective", "grpo", "--reward", "chrf") == 0


def test_equal_rewards_cost_no_backward_pass_and_are_warned_of(flags, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(FinetuneModule, "manual_backward", lambda *_: pytest.fail("There is nothing to learn."))
    assert run_here(*flags("grpo", tmp_path, "--reward", rewards.named(rewards.constant))) == 0
    assert column(tmp_path, "equal_groups") == [1] * 4
    assert column(tmp_path, "computed_tokens") == [0] * 4
    assert "Raise --max-new-tokens" in " ".join("".join(capsys.readouterr()).split())


def test_a_saved_run_runs_its_reward_file_only_when_told(flags, tmp_path, capsys):
    mark, file = tmp_path / "ran", tmp_path / "mine.py"
    file.write_text(f"open({str(mark)!r}, 'w').close()\nfrom tests.support.rewards import vowels\n")
    reward, run = ["--reward", f"{file}:vowels"], tmp_path / "run"
    assert run_here(*flags("grpo", run, *reward, "--max-steps", 1, "--trust-remote-code")) == 0
    resume = ["--recipe", run / "recipe.json", "--resume"]

    def runs_it(*words, status=0):
        mark.unlink(missing_ok=True)
        assert run_here(*words) == status
        return mark.exists()

    assert not runs_it(*resume, status=2)
    assert f"--reward {file}:vowels" in capsys.readouterr().err
    assert not runs_it("check", *resume[:2], status=2)
    assert not runs_it("evaluate", run)
    assert not runs_it("export", run, "--output", tmp_path / "merged")
    assert runs_it(*resume, *reward, "--max-steps", 2)
    assert runs_it(*resume, "--trust-remote-code", "--max-steps", 3)
    assert runs_it("evaluate", run, *reward)
    scores = json.loads((run / "evaluation.json").read_text())["scores"]
    assert scores["reward"]["tuned"] == pytest.approx(column(run, "val_reward")[-1])


def test_the_terminal_and_wandb_show_rewards_and_answers(flags, tmp_path, capsys, monkeypatch):
    with offline_wandb(monkeypatch, tmp_path):
        assert run_here(*flags("grpo", tmp_path, "--wandb-project", "tests", "--wandb-rows", 8, "--max-steps", 2)) == 0
    (records,) = read_records(tmp_path)
    for name in ("reward", "answer_tokens", "equal_groups", "answers_cut", "redrawn_tokens"):
        assert list(series(records, f"train/{name}").values()) == pytest.approx(column(tmp_path, name))
    table = json.loads(next(tmp_path.glob("wandb/*/files/media/table/train/answers*")).read_text())
    assert table["columns"] == ["images", "question", "reference", "answer", "reward", "cut"]
    assert any(line[-1] for line in table["data"])  # a random model seldom ends its answer
    output = capsys.readouterr().out
    assert "  reward " in output and "[cut at the token limit]" in output


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "mllama", "t5"])
def test_drawn_answers_have_the_stock_gradients(family, prompts, tmp_path):
    model, rows = BUILDERS[family](tmp_path / "model"), prompts
    if family == "t5":
        rows = write_jsonl(tmp_path / "rows.jsonl", [row | {"image": None} for row in read_jsonl(prompts)])
    values = {"objective__name": "grpo", "objective__generations": 3, "objective__max_new_tokens": 5}
    values |= {"objective__rewards": [rewards.named(rewards.vowels)]}
    _, found = one_step(make_settings(model, rows, **values))
    _, expected = one_step(make_settings(model, rows, fast__plain=True, data__mbs=1, **values))
    assert max(relative_error(found[name], expected[name]) for name in expected) < 1e-4


@pytest.mark.parametrize("seed", range(10))
def test_passes_hold_each_answer_once_and_within_the_budget(tiny_model, prompts, seed):
    data, rng = vf.FinetuneDataModule(make_settings(tiny_model, prompts)), random.Random(seed)
    asked, answers = [data.encoder.encode_prompt(row) for row in data.splits[0].rows()], []
    for prompt in rng.sample(asked, 4):
        for _ in range(rng.randint(1, 5)):
            tokens = rng.choices(range(40, 43), k=rng.randint(1, 6))
            answers.append(continued(prompt, tokens, data.encoder))
            assert answers[-1].labels()[1].tolist() == tokens
    limits = PassLimits(tokens=rng.randint(40, 200), packed=True, shares_prefixes=True)
    passes = answer_passes(answers, limits)
    assert sorted(cost.number for members in passes for cost in members) == list(range(len(answers)))
    for members in passes:
        _, tree = tree_of([answers[cost.number] for cost in members], data.encoder.spec.image_token_id, True)
        assert len(members) == 1 or len(tree) <= limits.tokens


def test_a_box_run_keeps_its_convention_through_grpo(flags, tiny_model, prompts, tmp_path):
    row = {"image": str(prompts.parent / "0.png"), "objects": {"bbox": [[4, 4, 20, 20]], "category": ["cell"]}}
    first = vf.train([row], model=tiny_model, max_steps=1, box_format="xyxy", output_dir=tmp_path / "boxes").folder
    assert run_here(*flags("grpo", tmp_path / "run", "--init-from", first, "--max-steps", 1)) == 0
    before, after = (json.loads((run / "sources.json").read_text())["boxes"] for run in (first, tmp_path / "run"))
    assert before["forms"] == ["list"]
    assert after == before | {"in_every_answer": False}


def test_reasoning_that_was_cut_is_no_answer():
    assert reply_of(Generation([1], "It may be red", False, cut_in_reasoning=True)) == Reply("")
