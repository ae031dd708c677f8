"""Whatever the rows and the limits, the partition gives each row to one pass, and no pass is over a limit."""

from hypothesis import given
from hypothesis import strategies as st

from vlm_finetune.data.index.row_index import NO_IMAGE
from vlm_finetune.data.partition import PassLimits, RowCost, partition

IMAGE_TOKENS = 8


@st.composite
def steps(draw):
    """Draw the rows of one step. Rows about the same image begin with the same tokens."""
    shapes = st.tuples(st.sampled_from([NO_IMAGE, 0, 1, 2, 3]), st.integers(1, 60), st.integers(1, 2))
    rows = []
    for number, (image, text_tokens, branches) in enumerate(draw(st.lists(shapes, min_size=1, max_size=24))):
        image_count = int(image != NO_IMAGE)
        prefix = IMAGE_TOKENS * image_count
        rows.append(RowCost(number, image, prefix + text_tokens, prefix, image, branches, prefix, image_count))
    return rows


def computed_tokens(rows, limits):
    """Count a pass's tokens by listing them, without the partition's own formula."""
    sequences = [(row, branch) for row in rows for branch in range(row.branches)]
    if not limits.packed:
        return len(sequences) * max(row.tokens for row in rows)
    tokens = set()
    for row, branch in sequences:
        for position in range(row.tokens):
            is_shared = limits.shares_prefixes and position < row.prefix_tokens
            tokens.add((row.image, position) if is_shared else (row.number, branch, position))
    return len(tokens)


LIMITS = st.builds(
    PassLimits,
    rows=st.none() | st.integers(1, 6),
    tokens=st.none() | st.integers(1, 300),
    packed=st.booleans(),
    shares_prefixes=st.booleans(),
    mixes_image_and_text_rows=st.booleans(),
)


@given(steps(), st.integers(1, 8), LIMITS)
def test_each_row_is_in_one_pass_within_the_limits(rows, ranks, limits):
    shares = partition(rows, ranks, limits)
    passes = [one_pass for share in shares for one_pass in share]
    assert len(shares) == ranks
    assert sorted(row.number for one_pass in passes for row in one_pass) == list(range(len(rows)))
    for one_pass in passes:
        assert 1 <= len(one_pass) <= (limits.rows or len(rows))
        if limits.tokens and len(one_pass) > 1:  # a single row gets its pass, however long it is
            assert computed_tokens(one_pass, limits) <= limits.tokens
        if not limits.mixes_image_and_text_rows:
            assert len({row.image_count for row in one_pass}) == 1


@given(steps(), st.integers(1, 8), LIMITS)
def test_no_rank_is_idle_while_another_has_several_images(rows, ranks, limits):
    shares = partition(rows, ranks, limits)
    if not all(shares):
        for share in shares:
            assert len({row.image for one_pass in share for row in one_pass}) <= 1
