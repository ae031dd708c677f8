import random
from itertools import groupby

import numpy as np
import pytest

from vlm_finetune.data.holding_out import draw_groups
from vlm_finetune.data.index.row_index import NO_IMAGE
from vlm_finetune.data.linked_rows import linked_groups
from vlm_finetune.data.partition import PassLimits, RowCost, partition
from vlm_finetune.data.sampler import StepSampler, epoch_order


def random_images(seed):
    rng = random.Random(seed)
    return np.array(rng.choices(range(NO_IMAGE, rng.randint(0, 15)), k=rng.randint(1, 60)))


@pytest.mark.parametrize("fits_groups", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_each_epoch_uses_each_row_once(seed, fits_groups):
    images, size = random_images(seed), seed % 9 + 1
    rows = 3 * np.arange(len(images))
    sampler = StepSampler(rows, images, seed, size, 4, fits_groups)
    for epoch in (2, 0):
        steps = [sampler.rows_of(epoch * sampler.steps_per_epoch + step) for step in range(sampler.steps_per_epoch)]
        assert sorted(np.concatenate(steps)) == rows.tolist()
        assert all(len(step) == size for step in steps[:-1])


@pytest.mark.parametrize("fitted_to", [None, 8])
@pytest.mark.parametrize("seed", range(25))
def test_rows_about_one_image_are_neighbours(seed, fitted_to):
    images = random_images(seed)
    runs = [image for image, _ in groupby(images[epoch_order(images, seed, 0, 60, fitted_to)]) if image != NO_IMAGE]
    assert len(runs) == len(set(runs))


def test_one_image_cannot_fill_many_steps_in_a_row():
    images = np.concatenate([np.zeros(500, dtype=int), np.arange(1, 2001)])
    runs = [len(list(run)) for _, run in groupby(images[epoch_order(images, 0, 0, group_size=8)])]
    assert 8 <= max(runs) <= 24


@pytest.mark.parametrize("size", [8, 16, 50])
@pytest.mark.parametrize("seed", range(5))
def test_fitted_steps_cut_far_fewer_groups_and_move_them_little(seed, size):
    images = np.repeat(np.arange(1000), np.random.RandomState(seed).randint(1, 7, 1000))
    shuffled, fitted = (images[epoch_order(images, seed, 0, 8, fitted_to)] for fitted_to in (None, size))
    cuts = [np.sum(order[size::size] == order[size - 1 : -1 : size]) for order in (shuffled, fitted)]
    assert cuts[1] < cuts[0] / 5
    before, after = (np.argsort([image for image, _ in groupby(order)]) for order in (shuffled, fitted))
    assert np.abs(after - before).max() < 32


def test_fitting_leaves_rows_without_neighbours_in_their_order():
    images = np.array([*range(30), *[NO_IMAGE] * 30])
    assert epoch_order(images, 0, 0, 8, fitted_to=8).tolist() == epoch_order(images, 0, 0, 8).tolist()


def test_order_never_changes_between_releases():
    images = np.array([0, 0, 0, 1, 1, NO_IMAGE, 2, 0, NO_IMAGE])
    assert [epoch_order(images, 5, epoch, 3).tolist() for epoch in (0, 1)] == [
        [4, 3, 5, 0, 6, 1, 7, 2, 8],
        [5, 0, 1, 2, 4, 3, 7, 6, 8],
    ]
    images = np.repeat(np.arange(8), [3, 3, 2, 2, 1, 1, 3, 1])
    assert epoch_order(images, 5, 0, 3, fitted_to=4).tolist() == [15, 2, 1, 0, 10, 3, 4, 5, 14, 12, 13, 11, 6, 7, 9, 8]


@pytest.mark.parametrize("seed", range(25))
def test_held_out_rows_share_no_image_with_the_rest(seed):
    rng = random.Random(seed)
    shown = [rng.sample(range(60), k=rng.choice([0, 1, 1, 2])) for _ in range(40)]
    owners = np.array([row for row, images in enumerate(shown) for _ in images])
    images = np.array([image for each in shown for image in each])
    held = draw_groups(linked_groups(len(shown), images, owners), [len(shown)], [0.25], seed)
    assert 0 < held.sum() < len(shown)
    assert not set(images[held[owners]]) & set(images[~held[owners]])


@pytest.mark.parametrize("seed", range(40))
def test_partition_keeps_every_row_and_every_limit(seed):
    rng = random.Random(seed)
    rows = [
        RowCost(number, image, 50 + rng.randint(1, 40), 0 if image == NO_IMAGE else 50, image, image_count=count)
        for number, image in enumerate(random_images(seed))
        for count in [0 if image == NO_IMAGE else rng.randint(1, 2)]
    ]
    packed, mixes = rng.random() < 0.5, rng.random() < 0.5
    limits = PassLimits(rng.choice([None, 1, 3]), rng.choice([None, 60, 300]), packed, packed, mixes)
    ranks = rng.randint(1, 9)
    shares = partition(rows, ranks, limits)
    passes = [members for share in shares for members in share]
    assert len(shares) == ranks
    assert sorted(row.number for members in passes for row in members) == list(range(len(rows)))
    for members in passes:
        assert 0 < len(members) <= (limits.rows or len(rows))
        assert len(members) == 1 or limits.cost(members) <= (limits.tokens or 10**9)
        assert mixes or len({row.image_count for row in members}) == 1


SHARING = PassLimits(packed=True, shares_prefixes=True)


def test_an_image_stays_on_one_rank_and_ranks_get_equal_work():
    rows = [
        RowCost(8 * image + n, image, 110, 100, image)
        for image, size in enumerate([6, 1, 5, 2, 4, 3])
        for n in range(size)
    ]
    shares = [share[0] for share in partition(rows, 3, SHARING)]
    assert [SHARING.cost(share) for share in shares] == [270, 270, 270]
    assert sum(len({row.image for row in share}) for share in shares) == 6


def test_an_image_is_divided_rather_than_leave_ranks_idle():
    rows = [RowCost(number, 0, 300, 100, 0) for number in range(8)]
    assert [len(share[0]) for share in partition(rows, 4, SHARING)] == [2, 2, 2, 2]
