"""A short slice of scripts/chaos, and proof that its checks can fail."""

import random
import shutil
from collections import Counter

import pytest

import dcheckpoint as dc
from scripts.faults.jobs import Run, live
from scripts.faults.kills import finish, kill_often
from scripts.faults.servers import restart_server, through_proxy
from scripts.faults.states import Arrangement, Lost, Trainee, Wrong
from tests.support.ranks import Job


@pytest.mark.parametrize(
    ("scenario", "count", "counted"),
    [(kill_often, 5, "kills"), (through_proxy, 2, "jobs"), (restart_server, 1, "restarts")],
)
def test_nothing_is_lost_wrong_or_hung(tmp_path, s3, scenario, count, counted):
    tally = Counter()
    scenario(count, random.Random(0), s3, tmp_path, tally)
    assert tally[counted] == count


def test_a_lost_step_and_a_wrong_value_are_noticed(tmp_path):
    run, arrangement = Run(str(tmp_path / "run"), tmp_path / "diary"), Arrangement("replicas", 1)
    finish(Job(1, live, run, 0, arrangement, 2))
    run.audit(everything=True)
    newest = max((tmp_path / "run").glob("step-*"))
    trainee = Trainee(arrangement, 0, run.width)
    trainee.become((0, 2))
    trainee.state["model"].blocks[3].qkv.data[-1, -1] += 1
    dc.save(trainee.state, newest, overwrite=True)
    with pytest.raises(Wrong, match=r"blocks\.3\.qkv"):
        run.audit()
    shutil.rmtree(newest)
    with pytest.raises(Lost):
        run.audit()
