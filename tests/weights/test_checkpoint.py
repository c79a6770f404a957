import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import dcheckpoint as dc
from tests.support.ranks import run_ranks

CUBE = torch.arange(60).view(3, 4, 5)
BOUND = st.none() | st.integers(-6, 6)
INDEX = st.integers(-3, 2) | st.builds(slice, BOUND, BOUND, st.none() | st.integers(1, 3)) | st.none()


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    file = tmp_path_factory.mktemp("cube") / "model.safetensors"
    save_file({"cube": CUBE}, file)
    return dc.open(file)["model/cube"]


def training(seed):
    torch.manual_seed(seed)
    model = torch.nn.ModuleDict({"old": torch.nn.Linear(3, 2), "head": torch.nn.Linear(2, 1)})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 + seed)
    model.head(model.old(torch.randn(3))).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "progress": {"step": 7 + seed}}


@pytest.fixture
def saved(tmp_path):
    dc.save(training(0), tmp_path / "step")
    return tmp_path / "step"


@given(st.lists(INDEX, max_size=3), st.none() | st.integers(0, 3))
def test_a_lazy_tensor_slices_like_a_tensor(cube, index, ellipsis_at):
    if ellipsis_at is not None:
        index.insert(ellipsis_at, ...)
    assert torch.equal(cube[tuple(index)], CUBE[tuple(index)])


@pytest.mark.parametrize("index", [3, (0, -5), (0, 0, 0, 0), (..., 0, ...), True, [0, 1]])
def test_an_index_that_names_no_box_is_refused(cube, index):
    with pytest.raises((IndexError, TypeError)):
        cube[index]


def test_a_checkpoint_is_a_mapping(saved):
    checkpoint, state = dc.open(saved), training(0)
    assert checkpoint.format == "native"
    assert checkpoint.quantization is None
    assert checkpoint["progress/step"] == 7
    assert torch.equal(checkpoint["model/old.weight"].read(), state["model"].old.weight)
    assert checkpoint.optimizer_map["model/old.bias"] == {"step": False, "exp_avg": True, "exp_avg_sq": True}
    assert not [name for name in checkpoint if "%" in name]
    assert checkpoint.get("model/old.wieght") is None
    with pytest.raises(dc.CheckpointError, match=r"nearest names are model/old\.weight"):
        checkpoint["model/old.wieght"]


def test_optimizer_state_follows_a_renamed_parameter(saved):
    model = torch.nn.ModuleDict({"new": torch.nn.Linear(3, 2)})
    optimizer, before = torch.optim.AdamW(model.parameters(), lr=5), training(0)
    names = {"model/old.weight": "model/new.weight", "model/old.bias": "model/new.bias"}
    view = dc.open(saved).renamed(lambda name: names.get(name) if name.startswith("model/") else name)
    dc.load({"model": model, "optimizer": optimizer}, view)
    assert torch.equal(model.new.weight, before["model"].old.weight)
    torch.testing.assert_close(optimizer.state[model.new.weight], before["optimizer"].state[before["model"].old.weight])
    assert optimizer.param_groups[0]["lr"] == 0.1


def test_two_entries_cannot_get_one_name(saved):
    with pytest.raises(dc.CheckpointError, match="both"):
        dc.open(saved).renamed(lambda name: name.replace("head", "old"))


def test_no_view_hides_that_ranks_differed(tmp_path):
    def job(rank):
        torch.manual_seed(rank)
        expert = torch.nn.ModuleDict({key: torch.nn.Linear(2, 2, bias=False) for key in ("w1", "w2", "w3")})
        dc.save(torch.nn.ModuleDict({"experts": torch.nn.ModuleList([expert])}), tmp_path)
        return expert.w1.weight.detach()

    held, checkpoint = run_ranks(2, job), dc.open(tmp_path)
    torch.testing.assert_close([version.read() for version in checkpoint.versions("model/experts.0.w1.weight")], held)
    fused = {"experts.gate_up_proj": torch.zeros(1, 4, 2), "experts.down_proj": torch.zeros(1, 2, 2)}
    for attempt in (checkpoint["model/experts.0.w1.weight"].read, lambda: dc.load({"model": fused}, checkpoint)):
        with pytest.raises(dc.CheckpointError, match="differed between the ranks"):
            attempt()


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_verify_names_a_damaged_file(saved, damage):
    assert dc.verify(saved).ok
    file = max(saved.glob("*.safetensors"), key=lambda file: file.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.unlink()
    if damage != "remove":
        file.write_bytes(data if damage == "flip" else data[:100])
    (problem,) = dc.verify(saved).problems
    assert file.name in problem


def test_verify_reads_other_formats_too(tmp_path):
    file = tmp_path / "model.safetensors"
    assert not dc.verify(file).ok
    save_file({"cube": CUBE}, file)
    assert dc.verify(file).ok
    file.write_bytes(file.read_bytes()[:-8])
    assert "cut short" in dc.verify(file).problems[0]
