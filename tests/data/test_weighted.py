"""Seeded properties of a weighted mix's order, and of the rows that a mix holds out."""

import random

import numpy as np
import pytest

from vlm_finetune.data.holding_out import draw_groups
from vlm_finetune.data.index.row_index import NO_IMAGE
from vlm_finetune.data.linked_rows import linked_groups
from vlm_finetune.data.sampler import WeightedSampler, quotas

SEEDS = pytest.mark.parametrize("seed", range(25))


def random_mix(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 60) for _ in range(rng.randint(2, 4))]
    weights = [rng.choice([0.1, 0.5, 1, 3]) for _ in sizes]
    images = np.array(rng.choices(range(NO_IMAGE, rng.randint(0, 30)), k=sum(sizes)))
    return sizes, weights, images


def sampler_of(seed, fits=True, group_size=4):
    sizes, weights, images = random_mix(seed)
    return WeightedSampler(sizes, weights, np.arange(len(images)), images, seed, seed % 9 + 1, group_size, fits)


@SEEDS
def test_a_step_is_the_same_however_it_is_reached(seed):
    steps = list(range(3 * sampler_of(seed).steps_per_epoch))
    forwards, jumping = sampler_of(seed), sampler_of(seed)
    expected = [forwards.rows_of(step).tolist() for step in steps]
    for step in random.Random(seed).sample(steps, min(len(steps), 10)):
        assert jumping.rows_of(step).tolist() == expected[step]


@SEEDS
def test_each_epoch_has_the_shares_and_no_row_repeats_before_the_others_are_seen(seed):
    (sizes, weights, _), sampler = random_mix(seed), sampler_of(seed)
    edges, seen = np.cumsum([0, *sizes]), np.zeros(sum(sizes), dtype=int)
    for epoch in range(4):
        counts = np.histogram(order := sampler.order(epoch), edges - 0.5)[0]
        assert counts.sum() == sum(sizes) and counts.min() >= 1
        assert counts == pytest.approx(np.array(weights) / sum(weights) * sum(sizes), abs=1.5)
        np.add.at(seen, order, 1)
        assert all(np.ptp(own) <= 1 for own in np.split(seen, edges[1:-1]))


@SEEDS
def test_every_start_of_an_epoch_has_the_shares(seed):
    (sizes, _, _), sampler = random_mix(seed), sampler_of(seed, fits=False, group_size=1)
    owners = np.searchsorted(np.cumsum(sizes), sampler.order(1), side="right")
    for dataset, share in enumerate(sampler.shares(sizes)):
        assert np.abs(np.cumsum(owners == dataset) - share * np.arange(1, len(owners) + 1)).max() <= len(sizes) / 2


@SEEDS
def test_the_rows_that_are_checked_are_those_that_the_steps_take(seed):
    sampler = sampler_of(seed)
    enough = sampler.epochs_for_all * sampler.steps_per_epoch
    for steps in (1, sampler.steps_per_epoch + 1, enough + 3):
        taken = set(np.concatenate([sampler.rows_of(step) for step in range(steps)]))
        assert set(sampler.rows_used(steps)) == taken
    assert {row for epoch in range(sampler.epochs_for_all) for row in sampler.order(epoch + 3)} == set(sampler.rows)


def test_rows_about_one_image_share_a_step():
    images = np.repeat(np.arange(300), 4)
    sampler = WeightedSampler([800, 400], [1, 1], np.arange(1200), images, 0, 16, 8, True)
    assert all(len(set(images[sampler.rows_of(step)])) <= 4 for step in range(sampler.steps_per_epoch))


def test_the_order_is_fixed_for_saved_runs():
    sampler = WeightedSampler([7, 2], [1, 1], np.arange(9), np.full(9, NO_IMAGE), 0, 4, 8, True)
    assert [sampler.order(epoch).tolist() for epoch in (0, 1)] == [
        [2, 7, 0, 8, 4, 7, 1, 8, 3],
        [6, 7, 5, 8, 0, 7, 1, 8, 4],
    ]


def test_extreme_weights_leave_each_dataset_a_row():
    assert quotas([1e308, 1e308, 1e-308], 11) == [5, 5, 1]


def hold_out(sizes, fractions, images, owners, seed):
    return draw_groups(linked_groups(sum(sizes), images, owners), sizes, fractions, seed)


@SEEDS
def test_a_mix_holds_out_whole_images_of_each_dataset(seed):
    sizes, _, images = random_mix(seed)
    owners = np.flatnonzero(images != NO_IMAGE)
    held = hold_out(sizes, [0.3] * len(sizes), images[owners], owners, seed)
    assert not set(images[held]) & set(images[~held]) - {NO_IMAGE}

    apart = images[owners] + 100 * np.searchsorted(np.cumsum(sizes), owners, side="right")
    held, start = hold_out(sizes, [0.3] * len(sizes), apart, owners, seed), 0
    for size in sizes:  # with no image in common, each is split as it would be alone
        own = (owners >= start) & (owners < start + size)
        assert (
            held[start : start + size].tolist()
            == hold_out([size], [0.3], apart[own], owners[own] - start, seed).tolist()
        )
        start += size
