"""Where a job stops when it is told to, what reaches the archive then, and what `on_event` hears."""

import os
import signal
import threading
import time

import pytest
import torch

import dcheckpoint as dc
from dcheckpoint.errors import StorageError
from dcheckpoint.manager.steps import list_steps
from dcheckpoint.storage import open_store
from tests.manager.runs import blocked, eventually, folders, model_at, numbers, restored, state_at, train
from tests.support.proxy import Proxy
from tests.support.ranks import Job, run_ranks


def test_only_the_given_signals_are_taken_and_only_from_the_first_save(tmp_path):
    def job(rank):
        def taken():
            return [
                name for name in ("SIGTERM", "SIGUSR1", "SIGHUP") if callable(signal.getsignal(signal.Signals[name]))
            ]

        found = []
        for index, options in enumerate([{}, {"signals": ()}, {"signals": "SIGHUP"}]):
            with dc.CheckpointManager(tmp_path / str(index), every=None, **options) as manager:
                manager.restore(state_at(0))
                assert taken() == []
                manager.save(1, state_at(1))
                found.append(taken())
                for name in taken()[-1:]:
                    signal.raise_signal(signal.Signals[name])
                assert manager.save(2, state_at(2)) == manager.preempted == bool(taken())
        return found

    assert run_ranks(1, job) == [[["SIGTERM", "SIGUSR1"], [], ["SIGHUP"]]]


def test_a_handler_that_comes_in_the_middle_of_the_loop_takes_nothing_away(tmp_path):
    def job(rank):
        heard = []
        with dc.CheckpointManager(tmp_path, every=None) as manager:
            manager.save(1, state_at(1))
            signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
            manager.save(2, state_at(2))
            signal.raise_signal(signal.SIGTERM)
            manager.save(3, state_at(3))
        return heard, manager.steps()

    assert run_ranks(1, job) == [([1], [3])]


@pytest.mark.parametrize("counts", ["steps", "micro-batches", "micro-batches, and keeps its gradients"])
@pytest.mark.parametrize("alarm", ["stop", "timer"])
def test_a_job_resumed_from_any_moment_of_an_accumulation_ends_as_if_never_stopped(tmp_path, counts, alarm):
    def job(rank):
        def run(root, stop_at):
            torch.manual_seed(0)
            model = torch.nn.Linear(4, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            state = {"model": model, "optimizer": optimizer, "batch": 0}
            with dc.CheckpointManager(root, every="0.3s" if alarm == "timer" and stop_at else None) as manager:
                manager.restore(state)
                while (batch := state["batch"] + 1) <= 24:
                    model(torch.full((4,), batch / 24)).square().backward()
                    state["batch"] = batch
                    if batch % 4 == 0:
                        optimizer.step()
                        optimizer.zero_grad(set_to_none="keeps" not in counts)
                    if alarm == "stop" and batch == stop_at and rank == 1:
                        manager.request_stop()
                    time.sleep(0.4 * (alarm == "timer" and batch == stop_at))
                    torch.distributed.barrier()
                    if manager.save(batch // 4 if counts == "steps" else batch, state):
                        assert batch % 4 == 0
                        return None
            return model.weight

        whole = run(tmp_path / "whole", None)
        for stop_at in (2, 5, 7, 8):
            assert run(tmp_path / str(stop_at), stop_at) is None
            assert torch.equal(run(tmp_path / str(stop_at), None), whole)

    run_ranks(2, job)


@pytest.mark.parametrize("skipped", [(), (1, 2), (2, 3)])
def test_gradients_that_are_cleared_only_at_the_start_of_a_step_delay_nothing(tmp_path, skipped):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with dc.CheckpointManager(tmp_path, every=None) as manager:
        for step in range(1, 12):
            optimizer.zero_grad()
            if step not in skipped:
                model(torch.ones(4)).backward()
                optimizer.step()
            if step == 6:
                manager.request_stop()
            manager.save(step, {"model": model, "optimizer": optimizer})
    assert manager.steps() == [6]


def test_micro_batches_that_all_carry_the_coming_steps_number_stop_at_the_last(tmp_path):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with dc.CheckpointManager(tmp_path, every=None) as manager:
        for batch in range(1, 40):
            model(torch.ones(4)).backward()
            if batch % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
            if batch == 13:
                manager.request_stop()
            if manager.save((batch + 3) // 4, {"model": model, "optimizer": optimizer}):
                break
    assert batch == 16


def test_a_due_step_whose_number_comes_with_its_first_micro_batch_is_saved_after_its_last(tmp_path):
    model, saved = torch.nn.Linear(4, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
    with dc.CheckpointManager(tmp_path, every=5) as manager:
        for batch in range(1, 44):
            model(torch.ones(4)).backward()
            if batch % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
            if manager.save((batch + 3) // 4, {"model": model, "optimizer": optimizer}):
                saved.append(batch)
    assert (saved, manager.steps()) == ([20, 40], [5, 10])


def test_sigterm_ends_a_rank_that_is_stuck_after_its_peer_has_died(tmp_path):
    def job(rank):
        with dc.CheckpointManager(tmp_path) as manager:
            manager.save(1, state_at(1))
            manager.wait()
            torch.distributed.barrier()
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            torch.distributed.group.WORLD.get_group_store().wait(["never"])  # as a collective of NCCL's does

    started = Job(2, job)
    try:
        started.processes[1].join(60)
        started.processes[0].terminate()
        started.processes[0].join(20)
        assert started.processes[0].exitcode == -signal.SIGTERM
    finally:
        started.kill()


def test_a_loop_that_polls_with_one_step_during_an_evaluation_is_stopped(tmp_path):
    with dc.CheckpointManager(tmp_path, every=None) as manager:
        for step in (1, 2, 3, 3, 3):
            manager.save(step, state_at(step))
        manager.request_stop()
        assert manager.save(3, state_at(3)) and manager.preempted


def test_the_last_step_is_archived_before_a_backlog_and_before_save_returns(tmp_path, s3):
    far = s3.new_bucket()

    def job(rank, options):
        with dc.CheckpointManager(tmp_path, every=None, archive=far, archive_storage_options=options) as manager:
            manager.restore(state_at(0))
            manager.save(40, state_at(40))
            manager.request_stop()
            manager.save(41, state_at(41))
            return [step.step for step in list_steps(open_store(far, options))]

    train(tmp_path, range(1, 40))
    with Proxy(s3.endpoint, latency=0.02) as proxy:
        for archived in run_ranks(2, job, proxy.options):
            assert archived[-1] == 41 and len(archived) < 10


@pytest.mark.parametrize("preempted", [False, True])
def test_a_slow_archive_is_waited_for_past_the_timeout(tmp_path, s3, preempted):
    far = s3.new_bucket()
    with Proxy(s3.endpoint, bandwidth=4e6) as proxy:
        options = {"archive": far, "archive_storage_options": proxy.options | {"config_kwargs": {"read_timeout": 60}}}
        with dc.CheckpointManager(tmp_path, timeout=3, max_shard_size="1MB", **options) as manager:
            manager.restore({})
            if preempted:
                manager.request_stop()
            manager.save(1, model_at(1, size=4_000_000))
    assert dc.verify(f"{far}/{folders(tmp_path)[0].name}", storage_options=s3.options).ok


def test_an_upload_shows_progress_before_it_ends(s3):
    with Proxy(s3.endpoint, bandwidth=1e6) as proxy:
        store = open_store(s3.new_bucket(), proxy.options)
        upload = threading.Thread(target=store.child("step").put, args=("file", bytes(64 << 20)))
        upload.start()
        eventually(store.bytes_sent)
        assert store.bytes_sent() < 64 << 20
        proxy.bandwidth = None
        upload.join()
    assert store.bytes_sent() == 64 << 20


def test_an_archive_that_takes_bytes_and_then_refuses_them_is_given_up(tmp_path, s3):
    with Proxy(s3.endpoint) as proxy:
        proxy.inject((403, "<Error><Code>AccessDenied</Code></Error>"), r"^PUT \S+manifest", times=10**6)
        with pytest.raises(StorageError, match=r"Step 1 is .* not archived"):
            train(tmp_path, [1], archive=s3.new_bucket(), archive_storage_options=proxy.options, timeout=1.5)


def test_catching_up_takes_no_more_listings_for_more_steps(tmp_path, s3):
    listings = []
    for count in (4, 24):
        train(tmp_path / str(count), range(1, count))
        with Proxy(s3.endpoint) as proxy:
            far = {"archive": s3.new_bucket(), "archive_storage_options": proxy.options}
            train(tmp_path / str(count), [count], every=None, **far)
            listings.append(sum("prefix=journal" in head for head in proxy.heads))
        assert len(list_steps(open_store(far["archive"], s3.options))) == count - 1
    assert 0 < listings[1] <= listings[0] + 2


def test_on_event_hears_of_everything_on_the_first_rank(tmp_path):
    root, far = tmp_path / "run", tmp_path / "far"

    def job(rank):
        events = []
        options = {"archive": far, "keep_last": 1, "archive_keep_last": 1, "on_event": events.append}
        with dc.CheckpointManager(root, **options) as manager:
            for step in (1, 2):
                manager.save(step, state_at(step))
                manager.wait()
                assert rank or ("saved", step) in [(event.kind, event.step) for event in events]
                eventually(lambda step=step: list(root.glob(f"journal/step-{step:08}*.archived")))
            with pytest.raises(dc.CheckpointError):
                manager.save(3, {"unknown": object()})
            manager.restore(state_at(0))
        return events

    events, others = run_ranks(2, job)
    assert others == []
    assert sorted((event.step, event.kind, event.tier) for event in events) == [
        (1, "archived", "archive"),
        (1, "pruned", "archive"),
        (1, "pruned", "root"),
        (1, "saved", "root"),
        (2, "archived", "archive"),
        (2, "restored", "root"),
        (2, "saved", "root"),
        (3, "failed", "root"),
    ]
    size = sum(file.stat().st_size for file in folders(root)[0].glob("*.safetensors"))
    for event in events:
        assert event.bytes == (0 if event.kind == "failed" else size) and 0 <= event.stall <= event.seconds > 0
        assert (event.stall > 0) == (event.kind in ("saved", "restored", "failed"))
        assert ("unknown" in (event.error or "")) == (event.kind == "failed")


def test_on_event_can_use_the_manager_and_neither_holds_up_nor_fails_a_save(tmp_path, caplog):
    go_on, paths = threading.Event(), []

    def listen(event):
        go_on.wait()
        paths.append(manager.path(event.step))
        raise RuntimeError("the tracker is down")

    with dc.CheckpointManager(tmp_path, on_event=listen) as manager:
        for step in (1, 2, 3):
            manager.save(step, state_at(step))
        go_on.set()
    assert paths == list(map(str, folders(tmp_path))) and "the tracker is down" in caplog.text
    assert restored(tmp_path) == 3


def test_on_event_hears_of_failures_in_the_background(tmp_path):
    events = []
    with dc.CheckpointManager(tmp_path / "run", archive=tmp_path / "far", on_event=events.append) as manager:
        with blocked(tmp_path / "run"), pytest.raises(StorageError):
            manager.save(1, state_at(1))
            manager.wait()
        assert [(event.kind, event.step, event.tier) for event in events] == [("failed", 1, "root")]
        with blocked(tmp_path / "far"):
            manager.save(2, state_at(2))
            eventually(lambda: any((event.kind, event.tier) == ("failed", "archive") for event in events))
    assert numbers(tmp_path / "far") == [2]
