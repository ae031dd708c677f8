"""On any chats, the prefix tree gives the loss and the gradients of stock transformers' padded batch."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.forward.test_equivalence import check_against_stock
from tests.support.data import chat, draw

# Few words and few images, so that rows often begin alike, repeat each other or differ only in an image.
TEXTS = st.lists(st.sampled_from(["one", "two", "red"]), min_size=1, max_size=3).map(" ".join)
IMAGES = st.lists(st.sampled_from(["0.png", "1.png", "4.png"]), max_size=2)


@st.composite
def chats(draw):
    turns, images = [], []
    for shown, question, answer in draw(st.lists(st.tuples(IMAGES, TEXTS, TEXTS), min_size=1, max_size=2)):
        turns += [draw(st.permutations([None] * len(shown) + [question])), answer]
        images += shown
    return chat(*turns, images=images)


@settings(max_examples=12)
@given(rows=st.lists(chats(), min_size=2, max_size=6), pass_tokens=st.sampled_from([60, 2000]))
def test_the_tree_equals_the_stock_pass(tiny_model, tmp_path_factory, rows, pass_tokens):
    folder = tmp_path_factory.mktemp("chats")
    for seed in (0, 1, 4):
        draw(folder / f"{seed}.png", seed)
    module = check_against_stock(tiny_model, rows, folder, data__micro_batch_tokens=pass_tokens)
    assert "shared_prefix" in module.network.path
