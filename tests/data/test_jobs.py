"""`ResumableLoader` in real jobs: how well it shuffles, on real ranks, and through signals."""

import collections
import itertools
import os
import random

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import dcheckpoint as dc
from tests.support.ranks import run_ranks


def epochs_of(length, count):
    loader = dc.ResumableLoader(range(length), length, epochs=count, collate_fn=tuple)
    return list(loader)


@pytest.mark.parametrize("length", [3, 4, 5])
def test_each_order_of_a_small_dataset_is_as_likely(length):
    orders = list(itertools.permutations(range(length)))
    counts = collections.Counter(epochs_of(length, 100 * len(orders)))
    chi_square, freedom = sum((counts[order] - 100) ** 2 / 100 for order in orders), len(orders) - 1
    assert counts.keys() == set(orders) and chi_square < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("length", [65_536, 65_537])
def test_a_large_epoch_shows_no_trace_of_the_datasets_order_or_the_last_epochs(length):
    first, second = map(np.array, epochs_of(length, 2))
    assert sorted(first) == sorted(second) == list(range(length))
    for one, other in [(first, np.arange(length)), (first, second), (first[1:], first[:-1])]:
        assert abs(np.corrcoef(one, other)[0, 1]) < 4 / length**0.5


class Noisy:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()])


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_job_whose_every_process_is_signalled_goes_on_as_if_never_stopped(tmp_path):
    def job(rank, root, stop_at):
        options = {
            "num_workers": 1,
            "persistent_workers": True,
            "worker_init_fn": lambda _: (tmp_path / "init").touch(),
        }
        loader, seen = dc.ResumableLoader(Noisy(), 2, **options), []
        state = {"data": loader, "total": torch.zeros(1)}
        with dc.CheckpointManager(root, every=None) as manager:
            done = manager.restore(state) or 0
            for step, batch in zip(range(done + 1, 13), loader, strict=False):
                seen.append(batch.tolist())
                if step == stop_at:
                    processes = [*psutil.Process().children(), psutil.Process()]
                    os.system("kill -TERM " + " ".join(str(process.pid) for process in processes))
                dist.barrier()
                manager.save(step, state)
                if manager.preempted:
                    break
        return seen

    whole = run_ranks(2, job, tmp_path / "whole", None)
    first, rest = run_ranks(2, job, tmp_path / "run", 4), run_ranks(2, job, tmp_path / "run", None)
    assert [before + after for before, after in zip(first, rest, strict=True)] == whole
    assert 4 <= len(first[0]) < 12 and (tmp_path / "init").exists()


def test_ranks_share_by_their_group_and_resume_under_another(tmp_path):
    def job(rank, groups, batch_size, steps):
        own = [dist.new_group(ranks) for ranks in groups][[rank in ranks for ranks in groups].index(True)]
        state = {"data": dc.ResumableLoader(range(11), batch_size, group=own, epochs=2)}
        with dc.CheckpointManager(tmp_path) as manager:
            done = manager.restore(state) or 0
            batches = [batch.tolist() for batch in itertools.islice(state["data"], steps)]
            manager.save(done + 1, state)
        return batches

    first, twin, second, _ = run_ranks(4, job, [[0, 2], [1, 3]], 2, 2)
    assert first == twin
    later = run_ranks(3, job, [[0, 1, 2]], 3, None)
    stream = itertools.chain(*epochs_of(11, 2))
    for step in [*zip(first, second, strict=True), *zip(*later, strict=True)]:
        taken = sorted(itertools.chain(*step))
        assert taken == sorted(itertools.islice(stream, len(taken)))
    assert not list(stream)


def test_the_trainers_random_streams_are_left_alone():
    def draws(batches):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)
        assert len(list(itertools.islice(dc.ResumableLoader(Noisy(), 2), batches))) == batches
        return Noisy()[0].tolist()

    assert draws(3) == draws(0)


def test_drop_last_gives_only_full_steps():
    assert [len(batch) for batch in dc.ResumableLoader(range(7), 3, epochs=2, drop_last=True)] == [3] * 4


@pytest.mark.parametrize(
    ("dataset", "options", "cause"),
    [
        (iter(range(3)), {}, "map-style"),
        ([], {}, "empty"),
        (range(3), {"sampler": [0]}, "sampler"),
        (range(3), {"in_order": False}, "in_order"),
        (range(3), {"epochs": -1}, "epochs"),
    ],
)
def test_bad_arguments_are_named(dataset, options, cause):
    with pytest.raises(dc.CheckpointError, match=cause):
        dc.ResumableLoader(dataset, 1, **options)


def test_a_run_that_was_saved_without_a_loader_takes_one_on(tmp_path):
    dc.save({"w": torch.ones(1)}, tmp_path)
    state = {"w": torch.zeros(1), "data": dc.ResumableLoader(range(3), 1)}
    dc.load(state, tmp_path, ignore="data")
    assert state["w"] == 1
