"""Tool calls and reasoning through `check`, training, `evaluate` and `predict`."""

import json
import math
import shutil

import pytest

import vlm_finetune as vf
from tests.support.clients import asker, client, text, user
from tests.support.data import draw, read_jsonl, write_jsonl
from tests.support.families import save_tiny_causal, save_tiny_qwen3_vl
from tests.support.runs import ROOT, assert_same_run, run_here, train_flags
from tests.support.scoring import scores_for
from vlm_finetune.data.row import ToolCall
from vlm_finetune.metrics.tool_calls import calls_text

TOOLS = [{"name": "say", "parameters": {"type": "object", "properties": {"it": {"type": "string"}}}}]
LEARNING = ["--lr", 0.01, "--max-steps", 120, "--full"]


def call(colour):
    return {"name": "say", "arguments": {"it": colour}}


def asking(question, *turns):
    return {"tools": TOOLS, "messages": [{"role": "user", "content": question}, *turns]}


def calling(question, colour, result="yes"):
    turns = [{"role": "assistant", "tool_calls": [call(colour)]}, {"role": "tool", "content": result}]
    return asking(question, *turns, {"role": "assistant", "content": "Many."})


ROWS = [calling("one", "red"), calling("two", "blue"), asking("Say hi.", {"role": "assistant", "content": "Hi!"})]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its own template has no place for tools or reasoning."""
    return save_tiny_causal(tmp_path_factory.mktemp("smollm2"), "llama", initializer_range=0.05)


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    """It knows `ROWS` by heart. The file of its template is gone."""
    folder = tmp_path_factory.mktemp("calls")
    template, rows = (
        shutil.copy(ROOT / "recipes/chatml_with_tools.jinja", folder),
        write_jsonl(folder / "a.jsonl", ROWS),
    )
    flags = ["--chat-template", template, "--eval-dataset", rows, "--monitor", "tool_name", *LEARNING]
    assert run_here(*train_flags(model, rows, folder / "run", *flags, "--set", "trainer.val_check_interval=120")) == 0
    (folder / "chatml_with_tools.jinja").unlink()
    return folder / "run"


def test_a_template_without_tools_is_refused_by_name(model, tmp_path, capsys):
    assert run_here("check", *train_flags(model, write_jsonl(tmp_path / "a.jsonl", ROWS), tmp_path / "run")) == 2
    assert f"the chat template of {model} has no place for tools" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read --chat-template"),
        ("hello", "nothing but a Jinja"),
        ("{% for messages %}", "not valid Jinja"),
    ],
)
def test_a_bad_template_file(content, message, model, tmp_path, capsys):
    if content:
        (tmp_path / "t.jinja").write_text(content)
    rows = write_jsonl(tmp_path / "a.jsonl", ROWS)
    assert run_here("check", *train_flags(model, rows, tmp_path / "run", "--chat-template", tmp_path / "t.jinja")) == 2
    assert message in " ".join(capsys.readouterr().err.split())


def test_a_result_with_an_image_is_checked_and_trains_as_on_the_stock_path(tmp_path, capsys):
    model, image = save_tiny_qwen3_vl(tmp_path / "model"), draw(tmp_path / "a.png", 0).name
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 2048
    (model / "config.json").write_text(json.dumps(config))
    rows = [calling(question, "red", "<image>") | {"images": [image]} for question in ("one", "two")]
    rows = write_jsonl(tmp_path / "a.jsonl", [*rows, *ROWS[1:]])
    capsys.readouterr()
    assert run_here("check", *train_flags(model, rows, tmp_path / "run", "--json")) == 0
    shown = json.loads(capsys.readouterr().out)["rows"][0]
    assert shown["supervised"] == [f"<tool_call>\n{json.dumps(call('red'))}\n</tool_call><|im_end|>", "Many.<|im_end|>"]
    assert "<tool_response>\n<|vision_start|>" in shown["rendered"]
    for name, more in (("fast", []), ("plain", ["--plain"])):
        assert run_here(*train_flags(model, rows, tmp_path / name, "--max-steps", 2, *more)) == 0
    assert "shared_prefix" in json.loads((tmp_path / "fast/summary.json").read_text())["fast_path"]
    assert_same_run(tmp_path / "fast", tmp_path / "plain")


def test_validation_and_evaluate_score_the_calls(run):
    last = read_jsonl(run / "metrics.jsonl")[-1]
    assert [last[f"val_{name}"] for name in ("exact_match", "tool_name", "tool_arguments", "tool_choice")] == [1] * 4
    rows = [ROWS[0], calling("two", "green"), calling("Say hi.", "red"), ROWS[2]]
    scores = vf.evaluate(run, dataset=rows).scores
    expected = {"exact_match": 2 / 4, "tool_name": 2 / 3, "tool_arguments": 1 / 3, "tool_choice": 3 / 4}
    assert {name: scores[name]["tuned"] for name in expected} == pytest.approx(expected)
    assert scores["tool_name"]["base"] == 0


def test_openais_client_gets_calls_and_sends_their_results(run):
    tools, turns = [{"type": "function", "function": TOOLS[0]}], user("one")
    with vf.Server(run, port=0) as server:
        (whole,) = (reply := asker(server)(messages=turns, tools=tools)).choices
        with client(server).chat.completions.stream(model="run", messages=turns) as stream:  # with the run's tools
            (streamed,) = stream.get_final_completion().choices
        for choice in (whole, streamed):
            (made,) = choice.message.tool_calls
            assert (made.function.name, json.loads(made.function.arguments)) == ("say", {"it": "red"})
            assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
        result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "yes"}
        assert text(asker(server)(messages=[*turns, whole.message, result], tools=tools)) == "Many."
        without = asker(server)(messages=turns, tools=[], max_tokens=1)
        assert without.usage.prompt_tokens < reply.usage.prompt_tokens


def test_the_comparison_that_closes_a_run_scores_the_calls(run, tmp_path, capsys):
    rows = write_jsonl(tmp_path / "a.jsonl", ROWS)
    flags = ["--eval-dataset", rows, "--max-steps", 1, "--lr", 1e-9, "--set", "evaluation.compare=true"]
    assert run_here(*train_flags(run / "model", rows, tmp_path / "run", *flags)) == 0
    assert "Exact match on 3 rows: base 100.0%, constant 100.0%, tuned 100.0%" in " ".join(
        capsys.readouterr().out.split()
    )


def test_predict_returns_parsed_calls_that_can_be_trained_on(run, tmp_path, capsys):
    after_result = ROWS[0] | {"messages": ROWS[0]["messages"][:3]}
    rows = write_jsonl(tmp_path / "rows.jsonl", [asking("one"), after_result, asking("Say hi.")])
    assert run_here("predict", run, "--dataset", rows, "--output", tmp_path / "out.jsonl") == 0
    lines = [(line["prediction"], line["predicted_calls"]) for line in read_jsonl(tmp_path / "out.jsonl")]
    assert lines == [("", [call("red")]), ("Many.", []), ("Hi!", [])]
    assert run_here("predict", run, "--dataset", rows, "--output", tmp_path / "out.jsonl") == 0
    assert vf.evaluate(run, dataset=tmp_path / "out.jsonl").scores["exact_match"]["tuned"] == 1
    capsys.readouterr()
    assert run_here("predict", run, "--prompt", "two") == 0  # with the tools that the training rows had in common
    assert json.loads(capsys.readouterr().out) == {"tool_calls": [call("blue")]}
    assert vf.Predictor(run)("one").calls == [call("red")]


def test_calls_earn_rewards_and_form_pairs(run, tmp_path):
    def offered(completions):
        return [float(turn["tool_calls"][0]["function"] == call("red")) for (turn,) in completions]

    rows = [asking("one") | {"answer": [call("red")]}]
    flags = {"init_from": run, "max_steps": 1, "gbs": 1, "max_new_tokens": 80, "temperature": 0.01, "generations": 2}
    rewarded = vf.train(
        dataset=rows, objective="grpo", reward=["tool_name", offered], output_dir=tmp_path / "a", **flags
    )
    assert rewarded.metrics[0]["reward"] == 2
    pairs = [asking("one") | {"chosen": [call("red")], "rejected": [{"name": "shout", "arguments": {}}]}]
    preferring = vf.train(dataset=pairs, objective="dpo", init_from=run, max_steps=1, output_dir=tmp_path / "b")
    assert preferring.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize("template", ["smollm2", "qwen3"])
def test_an_answer_is_scored_apart_from_inline_reasoning(template, tmp_path):
    def rows(thought):
        return [{"question": "one", "answer": f"<think>{thought}</think>\n<answer>red</answer>"}]

    model = save_tiny_causal(tmp_path / "model", "llama", template, initializer_range=0.05)
    run = vf.train(model=model, dataset=rows("two"), output_dir=tmp_path / "run", lr=0.01, max_steps=60, full=True)
    vf.evaluate(run, dataset=rows("three"), output=tmp_path / "out.json", max_new_tokens=50)
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["scores"]["exact_match"]["tuned"], report["answers"][0]["reference"]) == (1, "red")


def test_inline_reasoning_that_a_template_cuts_out_is_refused(tmp_path, capsys):
    model = save_tiny_causal(tmp_path / "model", "llama", "qwen3")
    turns = [{"role": "assistant", "content": "<think>two</think>red"}, {"role": "user", "content": "one"}]
    rows = write_jsonl(tmp_path / "a.jsonl", [{"messages": [turns[1], *turns, turns[0] | {"content": "no"}]}])
    assert run_here("check", *train_flags(model, rows, tmp_path / "run")) == 2
    assert "leaves out the <think> block" in " ".join(capsys.readouterr().err.split())
    assert run_here("check", *train_flags(model, rows, tmp_path / "run", "--ignore-keys", "think")) == 0


@pytest.mark.parametrize(
    ("calls", "exact", "names", "arguments"),
    [
        ([("f", '{"y": "B", "x": 2.0}'), ("f", '{"x": 1, "y": "A"}')], 1, 1, 1),
        ([("f", '{"x": 2, "y": "b"}'), ("f", '{"x": true, "y": "A"}')], 0, 1, 0.5),
        ([("f", '{"x": "1", "y": "A"}')], 0, 0, 0.25),
        ([("f", '{"x": 1, "y": "A", "z": 0}'), ("f", '{"x": 2, "y": "B"}')], 0, 1, 1),
        ([("g", '{"x": 1, "y": "A"}'), ("f", '{"x": 2, "y": "B"}')], 0, 0, 0.5),
    ],
)
def test_scores_of_calls(calls, exact, names, arguments):
    reference = ToolCall("f", '{"x": 1, "y": "A"}'), ToolCall("f", '{"x": 2, "y": "B"}')
    found = scores_for([tuple(ToolCall(*each) for each in calls)], [reference]).totals
    assert found == {"exact_match": exact, "tool_name": names, "tool_arguments": arguments, "tool_choice": 1}


def test_plain_text_that_spells_a_call_is_scored_as_json():
    made = ToolCall("f", '{"x": 1}')
    spelt = calls_text([made])
    as_json = scores_for([spelt], [spelt])
    assert ("tool_name" in as_json.totals, as_json.totals["json_fields"]) == (False, 1)
    assert as_json.leading[:2] == ["json_fields", "json_valid"]
    assert scores_for([spelt], [made]).totals["tool_name"] == 0
    assert scores_for([made], [spelt]).totals["exact_match"] == 0


def test_calls_in_an_unknown_syntax_are_not_scored(model, tmp_path, capsys):
    template = (ROOT / "recipes/chatml_with_tools.jinja").read_text().replace("tool_call>", "invoke>")
    (tmp_path / "own.jinja").write_text(template)
    rows = write_jsonl(tmp_path / "a.jsonl", ROWS)
    flags = train_flags(model, rows, tmp_path / "run", "--chat-template", tmp_path / "own.jinja", "--max-steps", 1)
    assert run_here(*flags, "--plain") == 0
    found = vf.evaluate(tmp_path / "run", rows, max_new_tokens=1, plain=True)
    assert not {"tool_name", "tool_arguments", "tool_choice"} & found.scores.keys()
    assert ["exact_match" in each["scores"] for each in found.answers] == [False, False, True]
    assert json.loads(found.path.read_text())["rows_with_unreadable_calls"] == 2
    assert "not scored: base 2 and tuned 2 of 3" in repr(found) and "calls cannot be scored" in found.page
    with pytest.raises(vf.UserError, match="calls cannot be scored"):
        vf.evaluate(tmp_path / "run", rows, reward="exact_match")
    capsys.readouterr()
    assert run_here(*flags, "--output-dir", tmp_path / "b", "--eval-dataset", rows, "--monitor", "exact_match") == 2
    assert "calls cannot be scored" in " ".join(capsys.readouterr().err.split())
