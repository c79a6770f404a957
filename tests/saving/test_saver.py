import io
import logging
import os
import stat
import time

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import dcheckpoint as dc
from dcheckpoint import dtypes, progress
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.saving.hooks import SaveHooks
from dcheckpoint.storage import open_store
from tests.saving.states import assert_holds, assert_same, layout, part, store_keys, whole
from tests.support.ranks import run_ranks


def bytes_by_rank(path):
    written = {}
    for file in manifests.read(open_store(path)).files:
        written[file.rank] = written.get(file.rank, 0) + file.size
    return written


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_ranks_save_and_load_under_another_split(where, tmp_path, request):
    server = request.getfixturevalue("s3") if where == "s3" else None
    root, options = (server.new_bucket(), server.options) if server else (tmp_path, None)

    def job(rank):
        keys = store_keys()
        first = dc.save(part(1), f"{root}/a", layout=layout(), storage_options=options)
        second = dc.async_save(part(2), f"{root}/b", layout=layout(), storage_options=options).result()
        for name, seed in (("a", 1), ("b", 2)):
            state = part(9, dim=1)
            dc.load(state, f"{root}/{name}", layout=layout(1), storage_options=options)
            assert_same(state, part(seed, dim=1))
        assert store_keys() == keys
        return first.id, first.bytes, second.id

    assert len(set(run_ranks(3, job))) == 1
    assert_holds(f"{root}/a", whole(1), storage_options=options)


@pytest.mark.parametrize("cap", [2_000, 70_000])
@pytest.mark.parametrize("blocking", [True, False])
def test_files_keep_to_the_cap_and_open_in_safetensors(tmp_path, cap, blocking):
    state = {"big": torch.randn(3, 70, 100), "strided": torch.randn(90, 300).t(), '"\x01' * 150: torch.randn(900)}
    state |= {f"small{n}": torch.randn(n) for n in range(40)}
    blob = os.urandom(100_000)
    with dc.Saver(max_shard_size=cap) as saver:
        (saver.save if blocking else saver.async_save)(state | {"blob": blob}, tmp_path)
    assert max(file.stat().st_size for file in tmp_path.glob("*.safetensors")) <= cap
    found = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    for file in tmp_path.glob("model-*.safetensors"):
        for key, tensor in load_file(file).items():
            name, _, corner = key.partition("%[")
            if name != "%checksums":
                offset = map(int, corner[:-1].split(",")) if corner else [0] * tensor.dim()
                found[name][tuple(slice(at, at + n) for at, n in zip(offset, tensor.shape, strict=True))] = tensor
    assert_same(found, state)
    assert_holds(tmp_path, state | {"blob": blob})


def test_every_dtype_opens_in_safetensors(tmp_path):
    bits = torch.randint(2, (4, 16), dtype=torch.uint8)
    state = {name: bits.clone().view(dtype) for name, dtype in dtypes.BY_NAME.items()}
    dc.save(state | {"__metadata__": torch.tensor(3.0)}, tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    stock, ours = load_file(file), dc.open(tmp_path)
    for name, tensor in state.items():
        for found in (stock[name], ours[name].read()):
            assert found.dtype == tensor.dtype and torch.equal(found.view(torch.uint8), bits)
    assert ours["__metadata__"].read() == 3


def test_replicas_are_stored_once_and_all_ranks_write(tmp_path):
    many = {f"w{n}": torch.full((100, 100), float(n)) for n in range(30)}

    def huge():
        return {"w": torch.arange(13 << 20, dtype=torch.int32).view(2, -1)}

    def job(rank):
        dc.save(many, tmp_path / "many")
        dc.async_save(huge(), tmp_path / "huge").result()

    run_ranks(3, job)
    for name, state in (("many", many), ("huge", huge())):
        share = sum(tensor.nbytes for tensor in state.values()) / 3
        assert bytes_by_rank(tmp_path / name) == pytest.approx(dict.fromkeys(range(3), share), rel=0.02)
        assert_holds(tmp_path / name, state)


def test_a_saver_follows_every_change_between_saves(tmp_path):
    def states(rank):
        a, b = torch.arange(6.0), torch.arange(6.0) + 10
        yield {"a": a, "b": b}
        yield {"a": a + 1, "b": b + 1}  # other storage
        yield {"a": a + rank, "b": b}  # one differs
        yield {"a": a + 2 * rank, "b": b + 1}
        yield {"a": a + (rank == 2), "b": b}  # on other ranks
        yield {"a": a, "b": b + rank}  # the other differs
        yield {"a": a, "b": b}
        yield {"a": a, "b": a}  # tied
        yield {"a": a, "b": a if rank else b}
        yield {"a": a.view(2, 3), "b": b}
        yield {"a": a.view(3, 2).t(), "b": b}
        yield {"a": a[: 3 + (rank == 1)], "b": b}  # one rank's shape
        yield {"a": a.double() if rank == 2 else a, "b": b}
        yield {"a": a, "b": b} | ({"c": b + 5} if rank == 1 else {})
        yield {"a": a[:0], "step": rank}

    def job(rank):
        with dc.Saver() as saver:
            for number, state in enumerate(states(rank)):
                (saver.save if number % 3 == 0 else saver.async_save)(state, tmp_path / str(number))

    run_ranks(3, job)
    for rank in range(3):
        for number, state in enumerate(states(rank)):
            stored = dc.open(tmp_path / str(number))
            held = {name: stored.versions(name)[rank] for name in stored}
            assert_same({name: value for name, value in held.items() if value is not None}, state)
            assert dc.verify(tmp_path / str(number)).ok


class Slow(SaveHooks):
    def before_write(self, store):
        time.sleep(0.3)


def test_a_save_holds_the_values_of_its_call(tmp_path):
    def job(rank):
        state = part(1) | {"list": [1, 2]}
        future = dc.Saver(layout=layout()).start(state, tmp_path, hooks=Slow())
        state["split"].zero_()
        state["same"].untyped_storage().resize_(0)
        state["list"].append(3)
        state.clear()
        dist.all_reduce(torch.ones(1))
        future.result()

    run_ranks(2, job)
    assert_holds(tmp_path, whole(1) | {"list": [1, 2]})


def test_saves_to_one_path_commit_in_the_order_of_their_calls(tmp_path):
    def job(rank):
        futures = [dc.Saver(layout=layout()).start(part(1), tmp_path, hooks=Slow())]
        futures += [dc.async_save(part(seed), tmp_path, layout=layout(), overwrite=True) for seed in (2, 3)]
        return [future.result().id for future in futures]

    ids = run_ranks(2, job)[0]
    assert_holds(tmp_path, whole(3))
    assert all(ids[-1] in file.name for file in tmp_path.glob("*.safetensors"))


def test_files_get_the_modes_of_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        dc.save(whole(), tmp_path / "a" / "b")
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o750), (False, 0o640)}


class Stderr(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal


@pytest.mark.parametrize("is_terminal", [True, False])
def test_one_rank_draws_a_bar_on_a_terminal_and_logs_a_line_elsewhere(tmp_path, is_terminal):
    def job(rank):
        logged, patch = io.StringIO(), pytest.MonkeyPatch()
        progress.log.addHandler(logging.StreamHandler(logged))
        progress.log.setLevel(logging.INFO)
        patch.setattr(progress, "_QUIET_SECONDS", 0)
        patch.setattr("sys.stderr", stderr := Stderr(is_terminal))
        dc.save(part(), tmp_path, layout=layout())
        dc.load(part(), tmp_path, layout=layout())
        return stderr.getvalue(), logged.getvalue()

    (drawn, logged), second = run_ranks(2, job)
    assert second == ("", "")
    if is_terminal:
        assert "save to" in drawn and "load from" in drawn and "100%" in drawn and not logged
    else:
        saved, loaded = logged.splitlines()
        assert saved.startswith(f"save to {tmp_path}: ") and "kB in " in saved and saved.endswith("B/s)")
        assert loaded.startswith(f"load from {tmp_path}: ") and not drawn
