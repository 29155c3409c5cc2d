"""numpy's generator is saved and restored exactly, whatever the training loop does with it in between."""

import random

import numpy as np
import pytest

from shardmark.pipeline.seeding import PrivateGenerators, seeded

USES = [
    lambda: None,
    np.random.rand,
    np.random.standard_normal,
    lambda: np.random.bytes(4),  # one raw number
    lambda: np.random.bytes(4 * 623),
    lambda: np.random.bytes(4 * 624),  # a whole table
    lambda: np.random.seed(3),
    lambda: np.random.set_bit_generator(np.random.MT19937(4)),
    lambda: np.random.set_bit_generator(np.random.PCG64(5)),
]


@pytest.fixture(autouse=True)
def default_generator():
    original = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.MT19937(1))
    yield
    np.random.set_bit_generator(original)


def test_the_loop_draws_the_same_numbers_with_seeded_code_in_between():
    uses = random.Random(0).choices(USES, weights=[30, 10, 10, 20, 10, 10, 5, 4, 1], k=3000)

    def run(interrupts):
        np.random.set_bit_generator(np.random.MT19937(1))
        results = []
        for use in uses:
            results.append(use())
            if interrupts:
                with seeded(7):
                    np.random.standard_normal()
        return results

    assert run(True) == run(False)


def test_seeded_code_draws_what_follows_its_seed():
    expected = np.random.RandomState(7).standard_normal(3).tolist()
    for use in USES[:-1]:
        use()
        with seeded(7):
            assert np.random.standard_normal(3).tolist() == expected


def test_private_generators_and_the_loop_each_go_on_where_they_stopped():
    np.random.seed(1)
    private, inner, outer = PrivateGenerators(), [], []
    np.random.seed(2)
    for count in [0, 1, 2, 0, 0, 3] * 200:
        with private.active():
            inner += np.random.standard_normal(count).tolist()
        outer += np.random.standard_normal(3 - count).tolist()
    assert inner == np.random.RandomState(1).standard_normal(len(inner)).tolist()
    assert outer == np.random.RandomState(2).standard_normal(len(outer)).tolist()


def test_a_generator_that_nobody_uses_is_read_once(monkeypatch):
    """Reading it for every block of rows would slow a cheap map by a quarter."""
    reads, get_state = [], np.random.get_state
    monkeypatch.setattr(np.random, "get_state", lambda legacy: reads.append(legacy) or get_state(legacy))
    for seed in range(10):
        with seeded(seed):
            np.random.rand()
    assert len(reads) == 1
