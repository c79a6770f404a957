"""After a load that met damage, a load of an older step gives what it would have given alone."""

import gc
import weakref

import pytest
import torch
from torch import nn

import dcheckpoint as dc
from dcheckpoint.errors import DamagedError, NotFoundError
from dcheckpoint.loading import Attempts, undo
from tests.saving.states import failure
from tests.support.compare import assert_same
from tests.support.ranks import run_ranks

MARK = 12345.678


def ballast(value):
    """Its end lies in the last block that is read, so that all else has been written when damage shows there."""
    return torch.full((2_200_000,), float(value))


def save_damaged(state, path, marked=True, **options):
    """Save `state` and a ballast. A rank that is `marked` flips a bit of its own."""
    dc.save(state | {"z": dc.PerRank(ballast(MARK if marked else 0), on_resize="keep")}, path, **options)
    pattern = ballast(MARK)[:4].numpy().tobytes()
    for file in path.glob("*.safetensors") if marked else ():
        if (at := (data := file.read_bytes()).rfind(pattern)) >= 0:
            file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


def with_ballast(state, value=0):
    return state | {"z": state.get("z") or dc.PerRank(ballast(value), on_resize="keep")}


def plain(state):
    return {key: value.obj if isinstance(value, dc.PerRank) else value for key, value in state.items()}


def fall_back(make, folder, **options):
    """Load the damaged step and then the older one, and compare with a load of the older one alone."""
    state, expected = with_ballast(make()), with_ballast(make())
    attempts = Attempts(state, **options)
    with pytest.raises(DamagedError, match="a checksum of bytes"):
        attempts.load(folder / "newer")
    report = attempts.load(folder / "older", last=True)
    alone = dc.load(expected, folder / "older", **options)
    assert_same(plain(state), plain(expected))
    assert (report.missing, report.skipped) == (alone.missing, alone.skipped)
    return state


def save_both(folder, older, newer):
    dc.save(with_ballast(older, 1), folder / "older")
    save_damaged(newer, folder / "newer")


def filled(value, size=4):
    return torch.full((size,), float(value))


def trainer(seed, layers=2, steps=1):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 * (seed + 1))
    for _ in range(steps):
        model(torch.randn(2, 3)).sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer, "count": seed}


class History:
    """It saves only the rows that are in use, and a load leaves the others as they are."""

    def __init__(self, value, used):
        self.rows, self.used = filled(value), used

    def state_dict(self):
        return {"rows": self.rows[: self.used]}

    def load_state_dict(self, state):
        self.rows[: len(state["rows"])] = state["rows"]


class Copying:
    """Its state dict holds a copy, so a load that fails has not changed it."""

    def __init__(self, value):
        self.own = filled(value)

    def state_dict(self):
        return {"own": self.own.clone()}

    def load_state_dict(self, state):
        self.own = state["own"]


@pytest.fixture
def no_backup(monkeypatch):
    """Every tensor is then like one that is too large for the backup."""
    monkeypatch.setattr(undo, "BACKUP_BYTES", 0)


def test_entries_that_the_older_step_lacks_keep_their_live_values(tmp_path):
    def odd(value):
        grid = torch.full((4, 6), float(value))
        return {
            "expanded": filled(value, 1).expand(3, 5),
            "strided": grid[::2, 1:4].T,
            "fp8": grid.to(torch.float8_e4m3fn)[:, ::2],
            "conjugate": torch.full((3,), value * 1j).conj(),
            "scalar": torch.tensor(value),
            "empty": torch.empty(0, 3),
        }

    save_both(tmp_path, trainer(1, layers=1), trainer(2) | odd(2))
    state = fall_back(lambda: trainer(0) | odd(7), tmp_path, strict=False)
    assert_same(state["model"][1], trainer(0)["model"][1])
    assert_same({key: state[key] for key in odd(7)}, odd(7))


def test_an_object_keeps_what_the_older_step_does_not_give_it(tmp_path):
    save_both(tmp_path, {"history": History(1, used=2)}, {"history": History(2, used=4)})
    assert fall_back(lambda: {"history": History(7, used=4)}, tmp_path)["history"].rows.tolist() == [1, 1, 7, 7]


def test_what_the_older_step_sets_or_drops_needs_no_backup(tmp_path, no_backup):
    def make(seed, steps, best, queue):
        loose = {"best": best(), "stats": {"best": best()}, "queue": [filled(seed) for _ in range(queue)]}
        return trainer(seed, steps=steps) | loose

    for queue in (0, 1):
        folder = tmp_path / str(queue)
        save_both(folder, make(1, 0, lambda: None, queue), make(2, 1, lambda: filled(2), 2))
        state = fall_back(lambda: make(0, 1, lambda: filled(0), 2), folder)
        assert not state["optimizer"].state and state["best"] is None and len(state["queue"]) == queue


def test_a_copy_in_a_state_dict_needs_no_backup(tmp_path, no_backup):
    save_both(tmp_path, {}, {"object": Copying(2)})
    assert_same(fall_back(lambda: {"object": Copying(7)}, tmp_path, strict=False)["object"].own, filled(7))


def test_master_weights_follow_the_older_step(tmp_path, no_backup):
    def half(seed):
        return {"model": trainer(seed)["model"].bfloat16()}

    save_both(tmp_path, half(1), half(2))
    state = with_ballast(half(0))
    masters = {parameter.detach().float(): parameter for parameter in state["model"].parameters()}
    attempts = Attempts(state, layout=dc.Layout(masters=masters))
    assert failure(attempts.load, tmp_path / "newer").startswith("DamagedError")
    attempts.load(tmp_path / "older")
    assert_same(list(masters), [parameter.float() for parameter in half(1)["model"].parameters()])


def test_an_empty_model_is_filled_once_and_the_first_memory_is_freed(tmp_path):
    save_both(tmp_path, trainer(1), trainer(2))
    with torch.device("meta"):
        state = trainer(0, steps=0)
    before = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    made, alive = [], []

    def watch(done, total):
        if not made:
            known = set(map(id, before))
            made.extend(weakref.ref(t) for t in gc.get_objects() if type(t) is torch.Tensor and id(t) not in known)
        alive.append(sum(tensor is not None and tensor.shape == (3, 3) for tensor in (ref() for ref in made)))

    attempts = Attempts(with_ballast(state), progress=watch)
    assert failure(attempts.load, tmp_path / "newer").startswith("DamagedError")
    assert all(parameter.is_meta for parameter in state["model"].parameters())
    attempts.load(tmp_path / "older")
    assert alive[0] >= 6 and alive[-1] == 0
    assert_same([state["model"], state["optimizer"]], [trainer(1)["model"], trainer(1)["optimizer"]])


def test_several_failures_in_a_row_and_patterns_from_an_iterator(tmp_path):
    save_both(tmp_path, {"a": filled(1), "c": filled(1)}, {"a": filled(3), "b": filled(3), "c": filled(3)})
    save_damaged({"a": filled(2), "b": filled(2)}, tmp_path / "between")
    state = with_ballast({name: filled(7) for name in "abc"})
    attempts = Attempts(state, strict=False, ignore=iter(["c"]))
    for name, kind in (("newer", DamagedError), ("pruned", NotFoundError), ("between", DamagedError)):
        with pytest.raises(kind):
            attempts.load(tmp_path / name)
    attempts.load(tmp_path / "older")
    assert [state[name].tolist() for name in "abc"] == [[1] * 4, [7] * 4, [7] * 4]


def test_the_smallest_are_backed_up_and_the_rest_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(undo, "BACKUP_BYTES", 100)

    def make(value):
        return {"in": {"large": filled(value, 24)}, "small": filled(value), "both": filled(value, 30)}

    save_both(tmp_path, {"in": {}, "both": filled(1, 30)}, make(2))
    state = with_ballast(make(7))
    attempts = Attempts(state, strict=False)
    failure(attempts.load, tmp_path / "newer")
    error = failure(attempts.load, tmp_path / "older")
    assert error.startswith("CheckpointError") and "overwritten in/large, which" in error and "restore(step=N)" in error
    assert_same(state["small"], filled(7))


def test_a_file_that_one_rank_misses_stops_all_before_any_write(tmp_path):
    dc.save({"step": 1}, tmp_path / "older")

    def job(rank):
        undo.BACKUP_BYTES = 0
        dc.save({"step": 2, "own": dc.PerRank(filled(rank))}, tmp_path / "newer")
        if rank:
            next((tmp_path / "newer").glob("*-00001-*")).unlink()
        torch.distributed.barrier()
        state = {"step": 0, "own": dc.PerRank(filled(7))}
        attempts = Attempts(state, strict=False)
        assert failure(attempts.load, tmp_path / "newer").startswith("DamagedError")
        attempts.load(tmp_path / "older")
        assert_same(plain(state), {"step": 1, "own": filled(7)})

    run_ranks(2, job)


def test_nothing_follows_a_load_that_had_begun_to_hand_over_states(tmp_path):
    class Reader(Copying):
        def load_state_dict(self, state):
            dc.open(tmp_path / "its own files")

    dc.save({"first": Copying(1), "reader": Reader(1)}, tmp_path)
    attempts = Attempts({"first": Copying(0), "reader": Reader(0)})
    assert failure(attempts.load, tmp_path).startswith("NotFoundError")
    assert failure(attempts.load, tmp_path).startswith("CheckpointError: Cannot fall back")


def test_ranks_that_saw_no_damage_go_back_too(tmp_path):
    def make(value, on_resize="keep"):
        own = trainer(value)
        return {
            "shared": filled(value),
            "cursor": dc.PerRank(Copying(value), on_resize),
            "position": dc.PerRank(filled(value), on_resize),
            "own model": dc.PerRank(own["model"], on_resize),
            "own optimizer": dc.PerRank(own["optimizer"], on_resize),
        }

    dc.save(with_ballast(make(1)), tmp_path / "older")

    def job(rank):
        save_damaged(make(2 + rank), tmp_path / "newer", marked=rank == 1)
        torch.distributed.barrier()
        state = fall_back(lambda: make(7 + rank), tmp_path)
        assert_same(plain(state), plain(with_ballast(make(7 + rank) | {"shared": state["shared"]})))
        assert_same(state["shared"], filled(1))

        undo.BACKUP_BYTES = undo.BACKUP_BYTES if rank else 0
        attempts = Attempts(with_ballast(make(7)))
        failure(attempts.load, tmp_path / "newer")
        refusal = failure(attempts.load, tmp_path / "older")

        undo.BACKUP_BYTES = 0
        first = lambda saved: saved[0]  # noqa: E731
        state = fall_back(lambda: make(7, first) | {"z": dc.PerRank(ballast(0), first)}, tmp_path)
        assert_same(state["own model"].obj, trainer(1)["model"])
        return refusal

    for error in run_ranks(2, job):
        assert error.startswith("CheckpointError: rank 0: Cannot fall back") and "position" in error
