"""Draws files, programs, clusters and restarts, and compares each run with plain datasets and plain Python.

``python benchmarks/model.py`` draws more cases, and makes a failing one simpler.
"""

from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st
from model_answer import NoAnswer
from model_checks import describe, failures
from model_draws import draw_numbered_case, quick_numbers
from model_faults import KNOWN_FAULTS, MENDED, unexplained
from model_reach import CONDITIONS, conditions_reached
from model_steps import Pack, Tokenize
from model_tokens import draw_token_case, quick_token_numbers, tokenize_as_chat
from model_trials import trial_of
from token_files import LAYOUTS

DRAWS = 56
TOKEN_DRAWS = 20


class StillFaulty(Exception):
    """An example fails in the way in which it is known to. Any other failure is not an expected one."""


@pytest.mark.timeout(900)
def test_drawn_cases_keep_the_promises():
    reached = Counter()

    # A case is drawn from its number. So no release of hypothesis and no edit of src/ changes the cases.
    @settings(max_examples=DRAWS, phases=[Phase.generate])
    @given(st.sampled_from(quick_numbers(DRAWS)))
    def keeps_the_promises(number):
        case = draw_numbered_case(number)
        note(f"{case}\nTo make it simpler: python benchmarks/model.py --case {number}")
        try:
            with trial_of(case) as trial:
                reached.update(conditions_reached(trial))
                broken = unexplained(trial, failures(trial))
        except NoAnswer:
            return
        assert not broken, describe(broken)

    keeps_the_promises()
    print(dict(reached))
    assert [name for name in CONDITIONS if not reached[name]] == []
    for name in ("small source", "large source", "resume with dry lanes", "resume in a second pass"):
        assert reached[name] >= 3, reached


@pytest.mark.timeout(900)
def test_drawn_cases_with_token_files_and_chats_keep_the_promises():
    reached = set()

    @settings(max_examples=TOKEN_DRAWS, phases=[Phase.generate])
    @given(st.sampled_from(quick_token_numbers(TOKEN_DRAWS)))
    def keeps_the_promises(number):
        case = draw_token_case(number)
        note(f"{case}\nTo repeat it: python benchmarks/model.py --tokens --case {number}")
        with suppress(NoAnswer), trial_of(case) as trial:
            reached.update(
                conditions_reached(trial), *(vars(step).values() for step in case.program.find(Tokenize, Pack))
            )
            assert not (broken := failures(trial)), describe(broken)

    keeps_the_promises()
    assert {*LAYOUTS, tokenize_as_chat, "truncate", "drop", "large source", "small source", "Mix"} - reached == set()


def expected_to_fail(fault):
    mark = pytest.mark.xfail(reason=fault.reason, raises=StillFaulty, strict=True)
    return pytest.param(fault, id=fault.name, marks=mark)


@pytest.mark.parametrize("fault", [expected_to_fail(fault) for fault in KNOWN_FAULTS])
def test_known_fault(fault):
    with trial_of(fault.example) as trial:
        broken = failures(trial)
        assert not unexplained(trial, broken), describe(broken)
        if broken.keys() & fault.excuses:
            assert fault.applies_to(trial)
            raise StillFaulty(describe(broken))


@pytest.mark.parametrize("case", MENDED.values(), ids=MENDED)
def test_a_mended_fault_stays_mended(case):
    with trial_of(case) as trial:
        broken = failures(trial)
    assert not broken, describe(broken)
