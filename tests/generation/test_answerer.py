"""The one loop that turns rows into answers, with a model and with an answerer that has none."""

import json

import pytest
import torch

from tests.support.generating import asking, passes_of
from vlm_finetune.commands.predict.output_file import PredictionFile, prediction_job
from vlm_finetune.data.row import Generation
from vlm_finetune.data.sources import Record
from vlm_finetune.engine.generation.answerer import RowBatch, answer_batches, answer_rows
from vlm_finetune.engine.generation.generator import Generator, Sampling
from vlm_finetune.engine.generation.network_answerer import NetworkAnswerer
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.terminal import ProgressBar


class Echo:
    """The least that an `Answerer` needs. It has no model, scores nothing and reports no tokens."""

    def __init__(self, name="echo"):
        self.name, self.batches = name, []

    def answer(self, rows, sampling, on_token=None):
        self.batches.append(rows)
        return [Generation([], row.question.upper(), True) for row in rows]

    def identity(self):
        return {"endpoint": self.name}


def test_answers_come_in_order_and_an_image_stays_in_one_batch(rows):
    echo = Echo()
    answers = answer_rows(echo, rows, Sampling(1), batch_size=1)
    assert [answer.text for answer in answers] == [row.question.upper() for row in rows]
    assert echo.batches == [[rows[0], rows[3], rows[1], rows[4]], [rows[2]]]


def test_only_an_answerer_that_can_score_does_so_and_the_bar_counts_each_answer_once(fast, rows):
    references = {7: [fast.encoder.encode(rows[0]), fast.encoder.encode(rows[1])], 9: [fast.encoder.encode(rows[2])]}
    batch, bar = RowBatch({7: rows[0], 8: rows[3]}, references), ProgressBar("Answering", 4)
    ((model, echo),) = answer_batches([NetworkAnswerer(fast, 4, None), Echo()], [batch], Sampling(3), bar)
    assert (bar.done, echo.log_probs, list(echo.answers), list(model.answers)) == (4, {}, [7, 8], [7, 8])
    for position, sequences in references.items():
        for sequence, found in zip(sequences, model.log_probs[position], strict=True):
            (alone,) = Generator(fast).generate_and_score([], 1, [sequence])[1]
            torch.testing.assert_close(found, alone, atol=1e-4, rtol=1e-4)


def test_scoring_takes_no_pass_of_its_own(fast, rows):
    answerer = NetworkAnswerer(fast, 4, None)
    with passes_of(fast) as passes:
        answerer.answer_and_score(rows[:1], Sampling(1), [fast.encoder.encode(rows[0])])
    assert len(passes) == 1


def test_the_base_model_reuses_the_image_features_of_the_tuned_one(fast, rows, monkeypatch):
    monkeypatch.setattr(fast.images, "store", None)
    tuned = NetworkAnswerer(fast, 4, None)
    base = NetworkAnswerer(fast, 4, None, without_adapter=True, reuses_features=True)
    before = fast.images.encoded
    (results,) = answer_batches([tuned, base], [RowBatch(dict(enumerate(rows)))], Sampling(6))
    assert fast.images.encoded - before == 2
    tuned_tokens, base_tokens = ([answer.token_ids for answer in result.answers.values()] for result in results)
    with fast.model.disable_adapter():
        assert tuned_tokens != base_tokens == [answer.token_ids for answer in Generator(fast).generate(rows, 6)]


def test_a_file_is_continued_only_by_an_answerer_with_the_same_identity(fast, tmp_path):
    record, row = Record("rows:1", {"question": "hi"}), asking("hi")

    def write(answerer, name):
        with PredictionFile.opened(tmp_path / name, prediction_job(answerer, Sampling(1), False)) as file:
            file.check_next(record, row)
            done = file.continue_after()
            if not done:
                file.append([(record, row)], answerer.answer([row], Sampling(1)))
        return done

    assert [write(Echo(), "echo.jsonl"), write(Echo(), "echo.jsonl")] == [0, 1]
    assert json.loads((tmp_path / "echo.jsonl").read_text())["prediction"] == "HI"
    with pytest.raises(UserError, match="another endpoint"):
        write(Echo("other"), "echo.jsonl")
    write(NetworkAnswerer(fast, 1, None), "memory.jsonl")
    with pytest.raises(UserError, match="other weights"):
        write(NetworkAnswerer(fast, 1, None), "memory.jsonl")
