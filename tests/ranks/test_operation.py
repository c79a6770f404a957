"""The protocol of rounds, on real ranks and a real store."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import dcheckpoint as dc
from dcheckpoint.errors import DamagedError, StorageError
from dcheckpoint.ranks import Ranks
from dcheckpoint.saving.hooks import SaveHooks
from tests.saving.states import assert_holds, assert_same, failure, layout, part, store_keys, whole
from tests.support.ranks import run_ranks


def total(label="sum", rounds=2, timeout=None, before=lambda round: None):
    """Each round sums the ranks' numbers."""
    ranks = Ranks(timeout=timeout)
    with ranks.begin(label) as operation:
        for number in range(rounds):
            before(number)
            found = operation.agree(ranks.rank, sum, (int, int), last=number == rounds - 1)
    return found


def raising(error, when):
    def before(number):
        if when(number):
            raise error

    return before


def test_an_error_on_any_rank_in_any_round_is_raised_on_all():
    def job(rank):
        keys, errors = store_keys(), []
        for culprit in range(3):
            for at in range(3):
                before = raising(OSError("no luck"), lambda n, wanted=(culprit, at): (rank, n) == wanted)
                assert failure(total, rounds=3, before=before) == f"CheckpointError: rank {culprit}: OSError: no luck"
                assert total() == 3
        mixed = [DamagedError("torn"), DamagedError("torn"), StorageError("down")][rank]
        errors.append(failure(total, before=raising(mixed, lambda n: True)))
        errors.append(failure(total, label=f"save to {rank == 2}"))
        with pytest.raises(dc.CheckpointError, match="ZeroDivisionError"), Ranks().begin("divide") as operation:
            operation.agree(0, lambda numbers: 1 // sum(numbers), (int, int))
        assert total() == 3 and store_keys() == keys
        return tuple(errors)

    ((mixed, labels),) = set(run_ranks(3, job))
    assert mixed == "StorageError: rank 2: down (ranks 0, 1 failed too)"
    assert "rank 0 came to save to False, but rank 2 to save to True" in labels


def test_messages_larger_than_the_store_takes_go_both_ways():
    def job(rank):
        keys, size = store_keys(), (9 << 20) + 1
        with Ranks().begin("swap") as operation:
            found = operation.ask(bytes([rank]) * size, lambda sent: sent[::-1], (bytes, bytes), last=True)
        assert found == bytes([2 - rank]) * size
        text = failure(total, before=raising(StorageError("x" * size), lambda n: rank == 1))
        assert text.startswith("StorageError: rank 1: xxx")
        assert total() == 3 and store_keys() == keys

    run_ranks(3, job)


def test_an_absent_or_late_rank_is_named_and_the_next_operation_works():
    def job(rank):
        for culprit in (0, 2):
            dist.barrier()
            if rank != culprit:
                assert f"rank {culprit} did not arrive within 0.8 s" in failure(total, "a", timeout=0.8)
            dist.barrier()
            assert total("b") == 3
            # This time it comes when the others have gone on to their next call.
            if rank != culprit:
                assert f"rank {culprit} did not arrive" in failure(total, "c", timeout=0.8)
            dist.barrier()
            if rank == culprit:
                assert "gave up waiting for this one" in failure(total, "c")
            assert total("d") == 3

    run_ranks(3, job)


def test_a_rank_that_stops_halfway_is_named_and_hears_of_it():
    def job(rank):
        for culprit in (0, 1):
            ranks = Ranks(timeout=60)
            operation = ranks.begin("sum")

            def run(operation=operation, ranks=ranks, culprit=culprit):
                with operation:
                    operation.meet()
                    if rank == culprit:
                        dist.barrier()
                    else:
                        ranks.timeout = 0.8
                    operation.meet(last=True)

            assert f"rank {culprit} did not answer" in failure(run)
            if rank != culprit:
                dist.barrier()
            assert total() == 3

    run_ranks(3, job)


def test_nobody_times_out_while_some_rank_makes_progress():
    def job(rank):
        for worker in (0, 2):
            ranks = Ranks(timeout=1)
            with ranks.begin("work") as operation:
                ranks.timeout = 60
                operation.meet()
                ranks.timeout = 1
                deadline = time.monotonic() + 1.6
                while rank == worker and time.monotonic() < deadline:
                    operation.beat()
                    time.sleep(0.01)
                operation.meet(last=True)

    run_ranks(3, job)


def test_an_interrupted_rank_goes_at_once_and_the_others_hear_why():
    def job(rank):
        for culprit in (0, 1):
            before = raising(KeyboardInterrupt(), lambda n, culprit=culprit: (rank, n) == (culprit, 1))
            if rank == culprit:
                with pytest.raises(KeyboardInterrupt):
                    total(before=before)
            else:
                assert f"rank {culprit}: sum was interrupted by KeyboardInterrupt" in failure(total, before=before)
            dist.barrier()
            assert total() == 3

    run_ranks(3, job)


@pytest.mark.parametrize("killed_in", [0, 1])
def test_keys_of_a_killed_attempt_do_not_reach_the_next(tmp_path, killed_in):
    """Like torchrun's, the store outlives the attempt, and the new group has the old one's keys."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = store.port

    def ranks_on_the_lasting_store():
        lasting = dist.TCPStore("127.0.0.1", port, is_master=False)
        pytest.MonkeyPatch().setattr(dist.ProcessGroup, "get_group_store", lambda self: lasting)

    def first(rank):
        ranks_on_the_lasting_store()
        with Ranks().begin(f"save to {tmp_path}") as operation:
            if killed_in:
                operation.meet()
            dist.barrier()
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGKILL)).start()
            if rank == 2:
                time.sleep(60)
            operation.meet()

    def second(rank):
        ranks_on_the_lasting_store()
        time.sleep(0.2 * (rank == 0))  # the others find what the dead first rank left
        dc.save(part(2), tmp_path, layout=layout())

    keys = store.num_keys()
    run_ranks(3, first, may_die=range(3))
    assert store.num_keys() > keys
    run_ranks(3, second)
    assert_holds(tmp_path, whole(2))


def test_groups_without_rank_0_save_side_by_side_and_name_ranks_as_the_job_does(tmp_path):
    def job(rank):
        groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
        group, path = groups[rank % 2], tmp_path / str(rank % 2)
        split = dc.Layout(splits={"w": dc.Split(0, rank // 2, 2)})
        dc.async_save({"w": torch.full((2,), rank)}, path, layout=split, group=group).result()
        assert "belongs to" in failure(dc.save, {}, path, group=groups[1 - rank % 2])
        state = {"w": torch.zeros(4, dtype=torch.int64)}
        dc.load(state, path, group=group)
        return state["w"].tolist(), failure(dc.save, {"w": object() if rank > 1 else 0}, path / "b", group=group)

    for rank, (values, error) in enumerate(run_ranks(4, job)):
        assert values == [rank % 2] * 2 + [rank % 2 + 2] * 2
        assert error.startswith(f"CheckpointError: rank {rank % 2 + 2}: w cannot be stored")


def test_a_background_save_commits_while_the_training_thread_waits_on_the_store(tmp_path):
    def job(rank):
        store, waiting = dist.group.WORLD.get_group_store(), threading.Event()
        elsewhere = store.clone()

        class Later(SaveHooks):
            def may_reuse(self, file):
                waiting.wait()
                time.sleep(0.1)
                return False

        future = dc.Saver(layout=layout()).start(part(1), tmp_path, hooks=Later())
        future.add_done_callback(lambda done: elsewhere.set(f"done{rank}", ""))
        waiting.set()
        store.wait([f"done{rank}"])  # as NCCL does, to set up a communicator

    run_ranks(2, job)
    assert_holds(tmp_path, whole(1))


def test_a_job_whose_store_is_a_file(tmp_path):
    def job(rank):
        dist.destroy_process_group()
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
        for seed in (1, 2):
            dc.async_save(part(seed), tmp_path / "a", layout=layout(), overwrite=True).result()
        dc.load(state := part(9, dim=1), tmp_path / "a", layout=layout(1))
        assert_same(state, part(2, dim=1))

    run_ranks(2, job)


def test_sixteen_ranks_save_in_the_background_while_they_run_collectives(tmp_path):
    def job(rank):
        keys = store_keys()
        with dc.Saver(layout=layout()) as saver:
            for seed in (1, 2):
                future = saver.async_save(
                    part(seed) | {"rank": dc.PerRank(rank, group=dist.group.WORLD)}, tmp_path / str(seed)
                )
                done = torch.zeros(1)
                while done < 16:
                    dist.all_reduce(done.fill_(future.done()))
        error = failure(dc.save, {"w": object() if rank in (5, 11) else 0}, tmp_path / "3")
        assert error.startswith("CheckpointError: ranks 5, 11: ")
        state = part(9, dim=1) | {"rank": dc.PerRank(None, group=dist.group.WORLD)}
        dc.load(state, tmp_path / "2", layout=layout(1))
        assert state.pop("rank").obj == rank and store_keys() == keys
        assert_same(state, part(2, dim=1))

    run_ranks(16, job)
    assert_holds(tmp_path / "1", whole(1) | {"rank": 0})


def test_only_some_ranks_pause_and_they_hear_of_any_failure():
    def job(rank):
        keys = store_keys()
        for pauses in ([2, 0, 1], [0, 2, 0]):
            with Ranks().begin("pauses") as operation:
                for last in (False, True):
                    for _ in range(pauses[rank]):
                        operation.pause()
                    assert operation.agree(rank, sum, (int, int), last) == 3
        for culprit in range(3):
            with pytest.raises(dc.CheckpointError, match=f"rank {culprit}: OSError"), Ranks().begin("a") as operation:
                raising(OSError(), lambda failing: failing)(rank == culprit)
                operation.pause()
                pytest.fail("the pause let this rank through")
        assert store_keys() == keys

    run_ranks(3, job)


def test_a_first_rank_that_is_stuck_in_a_decision_points_the_others_to_the_storage():
    def job(rank):
        store = dist.group.WORLD.get_group_store()

        def stall(messages):
            store.wait(["gave up"])
            raise StorageError("down")

        def commit():
            with Ranks(timeout=1).begin("commit") as operation:
                operation.meet()
                operation.agree(None, stall, (None, None), last=True)

        dist.barrier()
        error = failure(commit)
        store.set("gave up", "")
        return error

    first, other = run_ranks(2, job)
    assert first == "StorageError: down" and "may be waiting for the storage" in other
