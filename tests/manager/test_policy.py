import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dcheckpoint.manager.policy import Best, Policy


def kept(policy, losses):
    steps = [(step, {} if loss is None else {"loss": loss}) for step, loss in enumerate(losses, 1)]
    return sorted(steps[at][0] for at in policy.kept(steps))


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (Policy(), [1, 2, 3, 4, 5, 6, 7, 8]),
        (Policy(keep_last=3), [6, 7, 8]),
        (Policy(keep_every=3), [3, 6, 8]),
        (Policy(keep_best=Best("loss", "min")), [5, 8]),
        (Policy(keep_best=Best("loss", "max", 2)), [7, 8]),
        (Policy(keep_best=Best("loss", "min", 99)), [2, 5, 7, 8]),
        (Policy(keep_best=Best("other", "min")), [8]),
        (Policy(2, 4, Best("loss", "min", 2)), [2, 4, 5, 7, 8]),
    ],
)
def test_rules_combine(policy, expected):
    assert kept(policy, [math.nan, 1.0, None, -math.inf, 1.0, math.inf, 3.0, 2.0]) == expected


@given(
    st.lists(st.none() | st.floats(), min_size=1, max_size=20),
    st.builds(Policy, st.integers(1, 4), st.integers(2, 5), st.builds(Best, st.just("loss"), st.just("min"))),
)
def test_pruning_after_each_step_keeps_what_pruning_once_does(losses, policy):
    left = []
    for step, loss in enumerate(losses, 1):
        left.append((step, {} if loss is None else {"loss": loss}))
        left = [left[at] for at in sorted(policy.kept(left))]
    assert [step for step, _ in left] == kept(policy, losses)
