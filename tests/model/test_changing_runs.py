"""Drawn runs that change several times lose no token. benchmarks/changes.py draws as many as one likes."""

import random
from collections import Counter

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from model_changes import Corpus, carry_out, check, draw_run

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")
CASES = 60


@pytest.mark.timeout(600)
def test_a_run_that_changes_loses_no_token_and_repeats_no_more_than_reported(tmp_path):
    corpus, reached = Corpus(tmp_path), Counter()

    @given(st.sampled_from(range(CASES)))  # so that no release of hypothesis draws other runs
    @settings(max_examples=CASES, phases=[Phase.generate], deadline=None)
    def holds(number):
        run = draw_run(random.Random(number))
        outcome = carry_out(run, corpus)
        check(run, outcome, corpus)
        reached.update(outcome.reached | {"large" if run.is_large else "small"})

    holds()
    assert reached.keys() == {"small", "large", "a dry lane", "a second pass", "workers", "ranks"}
