"""The fuzzers' harnesses on seeded random bytes. Any failure but a leaveout.Error fails the test."""

import random

import pytest

from fuzz import graphs
from fuzz.choices import Choices
from fuzz.harnesses import HARNESSES, is_accepted


@pytest.mark.parametrize("name", HARNESSES)
def test_input_is_accepted_or_refused_with_a_leaveout_error(name):
    source = random.Random(0)
    outcomes = [is_accepted(HARNESSES[name], source.randbytes(256)) for _ in range(1500)]
    assert 10 < sum(outcomes) < len(outcomes)


def test_every_operator_is_run_or_refused_with_a_leaveout_error():
    source = random.Random(0)
    cases = [(name, rows) for name in graphs.OPERATORS for rows in (1, 2, 1, 2)]
    made = [(graphs.made_up(Choices(source.randbytes(256)), [name]), rows) for name, rows in cases]
    assert sum(is_accepted(graphs.run, *case) for case in made) > len(graphs.OPERATORS)
