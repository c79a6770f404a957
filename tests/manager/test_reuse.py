import itertools
import random

import pytest
import torch

import dcheckpoint as dc
from dcheckpoint.manager.retention import Policy, prune
from dcheckpoint.storage import open_store
from tests.manager.runs import assert_tuned, blank_tuned, damage, disk_use, folders, inodes, train, tuned, weights
from tests.support.proxy import Proxy
from tests.support.ranks import run_ranks

BASE = 200_000


def assert_apart_and_whole(root):
    for older, newer in itertools.pairwise(folders(root)):
        assert inodes(older).isdisjoint(inodes(newer)), (older.name, newer.name)
    for folder in folders(root):
        state = blank_tuned()
        dc.load(state, folder)
        assert_tuned(state, int(folder.name.split("-")[1]))


@pytest.mark.parametrize("keep_last", [None, 1, 2, 3])
def test_from_the_third_save_on_a_frozen_base_is_not_written(tmp_path, keep_last):
    train(tmp_path, [1, 2], tuned, keep_last=keep_last)
    for step in range(3, 7):
        before = set().union(*map(inodes, folders(tmp_path)))
        train(tmp_path, [step], tuned, keep_last=keep_last)
        assert next(folders(tmp_path, step)[0].glob("frozen-*")).stat().st_ino in before
        assert_apart_and_whole(tmp_path)
    assert disk_use(tmp_path) < 2.5 * BASE


def test_content_decides_whatever_requires_grad_says(tmp_path):
    state = tuned(1)
    state["model"].base.requires_grad_()
    with dc.CheckpointManager(tmp_path / "idle") as manager:
        for step in range(1, 6):
            manager.save(step, state)
    assert disk_use(tmp_path / "idle") < 2.5 * BASE
    state = tuned(1)
    with dc.CheckpointManager(tmp_path / "edited") as manager:
        for step in range(1, 5):
            state["model"].base.detach().numpy()[777] = step // 4
            manager.save(step, state)
        assert dc.open(manager.path(4))["model/base"][777] == 1


def test_a_damaged_file_is_not_carried_forward(tmp_path):
    train(tmp_path, [1, 2, 3], tuned)
    damage(folders(tmp_path, 3)[0])
    with dc.CheckpointManager(tmp_path) as manager:
        manager.restore(blank_tuned(), step=2)
        manager.save(4, tuned(4))
        manager.save(5, tuned(5))
    assert [dc.verify(folder).ok for folder in folders(tmp_path)] == [False, True, False, True, True]


@pytest.mark.parametrize(
    "rules",
    [
        {"keep_last": 2, "keep_every": 4},
        {"keep_last": 1, "keep_every": 2},
        {"keep_last": 2, "keep_every": 3, "keep_best": ("loss", "min", 3)},
    ],
    ids=str,
)
def test_retention_makes_no_neighbours_that_share(tmp_path, rules):
    draw = random.Random(1)
    with dc.CheckpointManager(tmp_path, **rules) as manager:
        for step in range(1, 26):
            manager.save(step, tuned(step), metrics={"loss": draw.random()})
            manager.wait()
            for older, newer in itertools.pairwise(folders(tmp_path)):
                assert inodes(older).isdisjoint(inodes(newer)), (older.name, newer.name)
    assert_apart_and_whole(tmp_path)
    assert disk_use(tmp_path) < (5.9 if "keep_best" in rules else 4.5) * BASE


def test_prune_by_hand_makes_none_either(tmp_path):
    train(tmp_path, range(1, 11), tuned)
    prune(open_store(tmp_path), Policy(keep_every=2))
    assert len(folders(tmp_path)) == 5
    assert_apart_and_whole(tmp_path)


def test_every_rank_reuses_its_own_files(tmp_path):
    def job(rank):
        base = torch.nn.ParameterList(weights(index, 500_000) for index in range(4)).requires_grad_(False)
        train(tmp_path, range(1, 7), lambda step: {"base": base, "adapter": weights(step)}, max_shard_size="1MB")

    run_ranks(2, job)
    assert list(folders(tmp_path, 6)[0].glob("frozen-00001-*"))
    assert disk_use(tmp_path) < 2.1 * 8_000_000
    assert dc.verify(folders(tmp_path, 6)[0]).ok


def test_on_s3_the_server_copies(s3):
    root = s3.new_bucket()
    train(root, [1], tuned, storage_options=s3.options)
    with Proxy(s3.endpoint) as proxy:
        assert train(root, [2, 3], tuned, keep_last=1, storage_options=proxy.options) == [3]
        assert proxy.counts()["uploaded"] < BASE / 4
    state = blank_tuned()
    with dc.CheckpointManager(root, storage_options=s3.options) as manager:
        assert_tuned(state, manager.restore(state))


def test_where_nothing_links_the_files_are_written(tmp_path):
    assert train(f"memory://{tmp_path.name}", [1, 2, 3], tuned, keep_last=2) == [2, 3]
    state = blank_tuned()
    with dc.CheckpointManager(f"memory://{tmp_path.name}") as manager:
        assert_tuned(state, manager.restore(state))
