"""The training loop's random numbers are the same with and without seeded code in between."""

import random

import numpy as np
import pytest
import torch

from shardmark.pipeline.seeding import seeded


def draw(count):
    return [
        (random.gauss(0, 1), np.random.standard_normal(), np.random.rand(), torch.randn(1).item()) for _ in range(count)
    ]


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_normals_that_were_drawn_ahead_and_refills_survive(kind):
    """Odd counts leave the second normal of a pair waiting, and 600 draws cross several refills of the generator."""

    def run(interrupts):
        random.seed(1), np.random.set_bit_generator(kind(1)), torch.manual_seed(1)
        outer, inner = [], []
        for count in [1, 2, 3] * 100:
            outer += draw(count)
            if interrupts:
                with seeded(7):
                    inner.append(draw(3))
        return outer, inner

    original = np.random.get_bit_generator()
    try:
        (outer, inner), (expected, _) = run(True), run(False)
    finally:
        np.random.set_bit_generator(original)
    assert outer == expected
    assert inner == inner[:1] * 300
