import shutil
import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

import dcheckpoint as dc
from dcheckpoint.manager import steps
from dcheckpoint.manager.journal import Line, Mark, Order, Step
from dcheckpoint.storage import open_store
from dcheckpoint.threads import run_all
from tests.manager.runs import restored, state_at, train
from tests.support.proxy import Proxy


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 3), st.integers(1, 4)), min_size=1, max_size=8), st.data())
def test_the_current_line_is_the_newest_steps_ancestry_whatever_was_pruned(jobs, data):
    parents, lines = {}, []
    for epoch, (resume, gap, saves) in enumerate(jobs, 1):
        parent = list(parents)[resume % len(parents)] if parents else None
        first = (parent.step if parent else 0) + gap + 1
        lines.append(Line(epoch, f"{epoch:06}", first, parent.order if parent else None))
        for serial in range(saves):
            step = Step(first + serial, Order(epoch, serial + 1, f"{epoch:06}"))
            parents[step], parent = parent, step
    ancestry = [parent]
    while parents[ancestry[-1]]:
        ancestry.append(parents[ancestry[-1]])
    left = {parent, *data.draw(st.sets(st.sampled_from(list(parents))))}
    assert {step for step in steps.trace(left, lines) if not step.abandoned} == left.intersection(ancestry)


def test_listing_imports_no_torch(tmp_path):
    train(tmp_path, [1, 2, 3])
    train(tmp_path, [2], resume=1)
    code = (
        "import sys; from dcheckpoint.manager import retention, steps; from dcheckpoint.storage import open_store\n"
        "root = open_store(sys.argv[1]); found = steps.list_steps(root)\n"
        "print([(s.step, s.abandoned) for s in found], steps.details(root, found[0]).size > 2048)\n"
        "print([s.step for s in retention.prune(root, retention.Policy(1)).kept], 'torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=True).stdout
    assert output.splitlines() == ["[(1, False), (3, True), (2, False)] True", "[2] False"]


def test_a_root_is_told_from_other_folders(tmp_path):
    train(tmp_path / "run", [1], archive=tmp_path / "far")
    dc.save(state_at(1), tmp_path / "loose" / "step-00000001")
    found = [steps.is_run(open_store(tmp_path / name)) for name in ("run", "far", "loose", "absent")]
    assert found == [True, True, False, False]
    assert steps.archive_of(open_store(tmp_path / "run")) == str(tmp_path / "far")
    assert steps.archive_of(open_store(tmp_path / "far")) is None


def test_step_folders_are_a_run_without_their_journal(tmp_path):
    train(tmp_path, [1, 2, 3])
    train(tmp_path, [2], resume=1)
    shutil.rmtree(tmp_path / "journal")
    assert restored(tmp_path) == 2
    assert train(tmp_path, [3]) == [1, 2, 3]


def test_the_newest_of_a_thousand_steps_takes_a_handful_of_requests(s3):
    root = s3.new_bucket()
    train(root, [5000], storage_options=s3.options)
    older = [Step(step, Order(0, step, "abcdef")) for step in range(1, 1002)]
    keys = [key for step in older for key in (f"{step.folder}/manifest.json", f"journal/{Mark.DONE.on(step)}")]
    run_all(keys, lambda key, _: s3.client.put_object(Bucket=root[5:], Key=key, Body=b""), 4)
    with Proxy(s3.endpoint) as proxy:
        found = steps.list_steps(open_store(root, proxy.options))
        assert [step.step for step in found] == [*range(1, 1002), 5000]
        assert proxy.counts(reset=True)["requests"] <= 4
        assert restored(root, storage_options=proxy.options) == 5000
        assert proxy.counts()["requests"] <= 15
