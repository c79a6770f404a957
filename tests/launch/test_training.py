import shutil

import pytest

from tests.launch.jobs import launch


def train(script, world, root, steps, *options, env=None):
    (output,) = launch(world, [script, root, f"--steps={steps}", *options], env=env)
    return {int(step): float(loss) for _, step, _, loss in map(str.split, output.splitlines())}


def test_the_loss_follows_an_uninterrupted_run_through_every_layout(tmp_path, s3):
    reference, root, losses = train("fsdp.py", 1, tmp_path, 12), s3.new_bucket(), {}
    legs = [("pipeline_parallel.py", 4), ("tensor_parallel.py", 2), ("fsdp.py", 3), ("pipeline_parallel.py", 2)]
    for number, (script, world) in enumerate(legs):
        leg = train(script, world, root, 3 * number + 3, env=s3.env)
        assert min(leg) == 3 * number + 1
        losses |= leg
    assert losses == pytest.approx(reference, abs=1e-4)


def test_the_preemptible_job_resumes_from_its_archive_on_fewer_ranks(tmp_path):
    root, options = tmp_path / "run", ("--every=2", f"--archive={tmp_path / 'far'}")
    reference = train("preemptible.py", 1, tmp_path / "uninterrupted", 6)
    first = train("preemptible.py", 2, root, 3, *options)
    shutil.rmtree(root)
    second = train("preemptible.py", 1, root, 6, *options)
    assert list(second) == [4, 5, 6]
    assert first | second == pytest.approx(reference, abs=1e-4)
