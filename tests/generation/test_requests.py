"""Requests that come and go, as a server's do."""

from collections import defaultdict

import pytest
import torch

from tests.support.data import draw
from tests.support.generating import asking, passes_of
from vlm_finetune import UserError
from vlm_finetune.engine.generation.generator import Generator, Sampling


def drain(generator, *tickets):
    """The events until each of these tickets has had its last. After that, none may come."""
    events = defaultdict(list)
    while not all(any(event.generation or event.error for event in events[ticket]) for ticket in tickets):
        for event in generator.advance():
            events[event.ticket].append(event)
    assert generator.advance() == []
    return events


@pytest.mark.parametrize("path", ["fast", "plain"])
def test_each_request_gets_its_own_answer_in_pieces_that_add_up(path, fast, rows, request):
    """A random model writes single bytes, so that characters are often cut in two."""
    samplings = [Sampling(20), Sampling(2), Sampling(30, 2.0, seed=1), Sampling(9, 1.0, 0.5), Sampling(9, schema={})]
    generator = Generator(request.getfixturevalue(path), batch_size=3)
    tickets = [generator.submit(*pair) for pair in zip(rows, samplings, strict=True)]
    events = drain(generator, *tickets)
    for ticket, row, sampling in zip(tickets, rows, samplings, strict=True):
        (alone,), (*earlier, last) = Generator(fast).generate([row], sampling), events[ticket]
        assert last.generation.token_ids == alone.token_ids
        assert "".join(event.text for event in events[ticket]) == alone.text
        assert not any(event.generation for event in earlier)
    assert (len(events[tickets[2]]) > 5) == (path == "fast")


def test_waiting_request_takes_the_place_of_one_that_ends_or_is_cancelled(fast, rows):
    generator = Generator(fast, batch_size=2)
    long, dropped, never, *short = (generator.submit(rows[2], Sampling(limit)) for limit in (7, 50, 50, 3, 3))
    with passes_of(fast) as sizes:
        generator.advance()
        for ticket in (never, dropped, dropped):
            generator.cancel(ticket)
        events = drain(generator, long, *short)
    prompt = len(fast.encoder.encode_prompt(rows[2]))
    assert sizes == [prompt, 2, prompt, 2, 2, 2, 2, 1]
    assert len(events[long][-1].generation.token_ids) == 7
    assert not {dropped, never} & events.keys()


@pytest.mark.parametrize("path", ["fast", "plain"])
def test_bad_request_fails_alone(path, rows, tmp_path, request):
    generator = Generator(request.getfixturevalue(path))
    good = generator.submit(rows[0], Sampling(3))
    for row, schema, message in [
        (asking("one " * 600), None, "reads 512 at most"),
        (asking("<image>"), None, "part of an image"),
        (rows[0], {"type": "thing"}, "cannot guide"),
    ]:
        with pytest.raises(UserError, match=message):
            generator.submit(row, Sampling(3, schema=schema))
    draw(tmp_path / "gone.png", 7, (41, 43))  # like no other image, whose stored features would answer for it
    bad = generator.submit(asking(tmp_path / "gone.png", "What?"), Sampling(3))
    (tmp_path / "gone.png").unlink()
    events = drain(generator, good, bad)
    assert isinstance(events[bad][-1].error, UserError)
    assert len(events[good][-1].generation.token_ids) == 3


def test_failed_step_spares_those_that_wait(fast, rows, monkeypatch):
    generator = Generator(fast, batch_size=1)
    first, second = (generator.submit(row, Sampling(3)) for row in rows[:2])

    def too_large(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(fast, "decode", too_large)
        (event,) = generator.advance()
    assert (event.ticket, type(event.error)) == (first, torch.OutOfMemoryError)
    *_, last = drain(generator, second)[second]
    assert last.generation.token_ids == Generator(fast).generate(rows[1:2], 3)[0].token_ids
