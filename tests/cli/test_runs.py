import contextlib
import shutil

import pytest
import torch
from click.testing import CliRunner

import dcheckpoint as dc
from dcheckpoint.cli import main
from dcheckpoint.errors import StorageError


def steps(report, section="steps"):
    return [row["step"] for row in report[section]]


def test_ls_gives_sizes_and_metrics(cli, run):
    report = cli("ls", run, "--json")
    assert steps(report) == [10, 20, 30, 40]
    assert [row["metrics"]["loss"] for row in report["steps"]] == [0.5, 0.25, None, 0.75]
    folder = next(run.glob("step-*10-*"))
    assert report["steps"][0]["bytes"] == sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    assert "loss=0.25" in cli("ls", run)
    assert len(cli("ls", folder, "--json")["steps"]) == 1


def test_ls_lists_a_damaged_step_with_the_others(cli, run):
    (next(run.glob("step-*20-*")) / "manifest.json").write_text("{")
    assert ["damaged" in line for line in cli("ls", run).splitlines()[1:]] == [False, True, False, False]


def test_ls_says_what_is_archived(cli, tmp_path):
    with dc.CheckpointManager(tmp_path / "run", keep_last=1, archive=tmp_path / "archive") as manager:
        for step in (1, 2, 3):
            manager.save(step, {"w": torch.ones(1)})
    cli("prune", tmp_path / "run", "--keep-last", 1)
    report = cli("ls", tmp_path / "run", "--json")
    assert (report["archive"], steps(report), report["steps"][0]["archived"]) == (str(tmp_path / "archive"), [3], True)
    rows = cli("ls", tmp_path / "run", "--archive", "--json")["steps"]
    assert [(row["step"], row["local"], row["abandoned"]) for row in rows] == [(n, n == 3, False) for n in (1, 2, 3)]
    shutil.rmtree(rows[-1]["path"])
    assert str(tmp_path / "archive") in cli("inspect", tmp_path / "run", code=3)


def test_a_root_stands_for_the_step_that_a_job_would_resume(cli, run, tmp_path):
    def weight(*options):
        cli("export", run, tmp_path / "out.pt", "--format", "torch", "--overwrite", *options)
        return torch.load(tmp_path / "out.pt")["w"][0]

    assert (weight(), weight("--step", 20)) == (40, 20)
    assert "it has 40, 30, 20, 10" in cli("verify", run, "--step", 25, code=3)
    with dc.CheckpointManager(run) as manager:
        manager.restore({"model": {"w": torch.zeros(4)}}, step=10)
        manager.save(11, {"model": {"w": torch.full((4,), 11.0)}})
    assert weight() == 11
    assert [row["abandoned"] for row in cli("ls", run, "--json")["steps"]] == [False, True, True, True, False]


def test_prune(cli, run, tmp_path):
    rules = ["--keep-last", 1, "--keep-best", "loss:min"]
    assert steps(cli("prune", run, *rules, "--dry-run", "--json"), "removed") == [10, 30]
    assert steps(cli("prune", run, "--json"), "kept") == [10, 20, 30, 40]
    assert "removed step 30" in cli("prune", run, *rules)
    assert steps(cli("ls", run, "--json")) == [20, 40]
    assert "not the root of a run" in cli("prune", tmp_path, "--keep-last", 1, code=3)


def test_a_metric_that_no_step_has_prunes_nothing(cli, run):
    assert "loss" in cli("prune", run, "--keep-best", "los:min", code=3)
    assert steps(cli("ls", run, "--json")) == [10, 20, 30, 40]


def test_a_lost_step_is_named_by_each_command(cli, run, tmp_path):
    shutil.rmtree(next(run.glob("step-*40-*")))
    assert "passing over step 40" in cli("verify", run, code=1)
    result = CliRunner().invoke(main, ["export", str(run), str(tmp_path / "out.pt"), "--format", "torch"])
    assert result.exit_code == 0 and "warning: passing over step 40" in result.stderr
    assert torch.load(tmp_path / "out.pt")["w"][0] == 30
    next(run.glob("step-*20-*/model-*")).unlink()
    assert [line.split()[-2] for line in cli("ls", run).splitlines()[1:]] == ["-", "damaged", "-", "missing"]


def test_a_root_does_not_stand_for_a_step_with_nan(cli, run, tmp_path):
    with dc.CheckpointManager(run) as manager:
        manager.restore({})
        manager.save(50, {"model": {"w": torch.full((4,), torch.nan)}})
    assert cli("ls", run, "--json")["steps"][-1]["flaws"] == ["NaN"]
    assert "step-00000040" in cli("export", run, tmp_path / "out.pt", "--format", "torch", "--json")["source"]
    assert "step 50, which has NaN in model/w" in cli("verify", run, code=1)
    assert steps(cli("prune", run, "--keep-last", 1, "--json"), "kept") == [40, 50]


@pytest.mark.parametrize("remote", [False, True])
def test_ls_calls_archived_only_what_the_archive_has(cli, run, tmp_path, s3, remote):
    next(run.glob("step-*30-*/model-*")).write_text("torn")
    far = (
        {"archive": s3.new_bucket(), "archive_storage_options": s3.options} if remote else {"archive": tmp_path / "far"}
    )

    def archived_after(step, **options):
        with contextlib.suppress(StorageError), dc.CheckpointManager(run, **far, **options) as manager:
            manager.restore({})
            manager.save(step, {"w": torch.ones(1)})
        return [row["step"] for row in cli("ls", run, "--json")["steps"] if row["archived"]]

    assert archived_after(50) == [10, 20, 40, 50]
    assert archived_after(60, archive_keep_last=2) == [50, 60]


def test_ls_shows_a_metric_that_came_later(cli, run):
    with dc.CheckpointManager(run, every=None) as manager:
        manager.save(manager.restore({}), {}, metrics={"accuracy": 0.5})
    assert cli("ls", run, "--json")["steps"][-1]["metrics"] == {"loss": 0.75, "accuracy": 0.5}
    assert steps(cli("prune", run, "--keep-best", "accuracy:max", "--json"), "kept") == [40]
