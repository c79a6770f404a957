"""These run only where there is a GPU."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dcheckpoint as dc
from dcheckpoint import dtypes
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")

MIB = 1 << 20


def bits(tensor):
    return tensor.detach().view(dtypes.BITS_AS[tensor.dtype.itemsize]).cpu()


def random_bits(dtype, *shape):
    data = torch.randint(
        0, 2 if dtype == torch.bool else 256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8
    )
    return data.cuda().view(dtype)


def trained(seed, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(512, 2048), nn.BatchNorm1d(2048), nn.Dropout(), nn.Linear(2048, 512)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    return {"model": model, "optimizer": optimizer, "rng": dc.RNG()}


def step(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(64, 512, device="cuda")).square().mean().backward()
    state["optimizer"].step()


def keep_busy():
    torch.cuda._sleep(300_000_000)


@pytest.mark.parametrize("blocking", [True, False])
def test_every_dtype_and_view_comes_back_on_either_device(tmp_path, blocking):
    saved = {"scalar": torch.tensor(3.0).cuda(), "empty": torch.empty(0, 3).cuda(), "host": torch.randn(5)}
    saved["large"] = random_bits(torch.float32, 3000, 4001)
    saved["large, transposed"] = saved["large"].T[1:]
    for name, dtype in dtypes.BY_NAME.items():
        saved[name], saved[name + " again"] = random_bits(dtype, 7, 6), random_bits(dtype, 9)[1:]
        saved[name + " strided"] = random_bits(dtype, 7, 6)[1::2, 1:4]
    dc.save(saved, tmp_path) if blocking else dc.async_save(saved, tmp_path).result()
    for device, transposed in [("cuda", False), ("cuda", True), ("cpu", False)]:
        loaded = {}
        for name, tensor in saved.items():
            flipped = transposed and tensor.ndim == 2
            new = torch.empty(tensor.shape[::-1] if flipped else tensor.shape, dtype=tensor.dtype, device=device)
            loaded[name] = new.T if flipped else new
        dc.load(loaded, tmp_path)
        for name, tensor in saved.items():
            assert torch.equal(bits(loaded[name]), bits(tensor)), (name, device, transposed)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True, "lr": torch.tensor(1e-3)}])
def test_a_resumed_run_is_bit_identical(tmp_path, options):
    first = trained(0, **copy.deepcopy(options))
    step(first)
    dc.save(first, tmp_path)
    step(first)
    second = trained(1, **copy.deepcopy(options))
    dc.load(second, tmp_path)
    step(second)
    for name, tensor in first["model"].state_dict().items():
        assert torch.equal(second["model"].state_dict()[name], tensor), name


@pytest.mark.parametrize("blocking", [True, False])
def test_a_save_holds_what_was_queued_before_it_and_nothing_after(tmp_path, blocking):
    tensor = torch.zeros(64 * MIB, device="cuda")
    torch.cuda.synchronize()
    with dc.Saver() as saver, torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        tensor.fill_(1)
        (saver.save if blocking else saver.async_save)({"t": tensor}, tmp_path)
        tensor.fill_(2)
    assert dc.open(tmp_path)["t"].read().eq(1).all()


def test_a_load_comes_after_what_was_queued_before_it(tmp_path):
    dc.save({"t": torch.ones(MIB)}, tmp_path)
    tensor = torch.zeros(MIB, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        tensor.fill_(2)
        dc.load({"t": tensor}, tmp_path)
        assert tensor.eq(1).all()


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_overlap_saves_the_step_that_was_queued(tmp_path, options):
    state = trained(0, **options)
    with dc.Saver(overlap=True) as saver:
        for number in range(3):
            keep_busy()
            step(state)
            expected = {name: tensor.clone() for name, tensor in state["model"].state_dict().items()}
            future = saver.async_save(state, tmp_path / str(number))
            step(state)
            future.result()
            saved = dc.open(tmp_path / str(number))
            assert all(torch.equal(saved[f"model/{name}"].read(), tensor.cpu()) for name, tensor in expected.items())


def test_overlap_waits_for_a_write_on_another_stream(tmp_path):
    state = trained(0) | {"seen": torch.zeros(3, device="cuda")}
    step(state)
    torch.cuda.synchronize()
    with dc.Saver(overlap=True) as saver:
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            keep_busy()
            state["model"][0].weight.fill_(1)
            state["seen"].fill_(1)
        saver.async_save(state, tmp_path)
    assert all(dc.open(tmp_path)[name].read().eq(1).all() for name in ("model/0.weight", "seen"))


def test_overlapped_saves_reserve_no_more_memory_than_the_first(tmp_path):
    state = trained(0)
    step(state)
    reserved = []
    with dc.Saver(overlap=True) as saver:
        for number in range(8):
            saver.async_save(state, tmp_path / str(number)).result()
            reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]


def test_a_stream_that_is_restored_before_cuda_starts_outlasts_an_earlier_seed(tmp_path):
    torch.manual_seed(1)
    torch.randn(3, device="cuda")
    dc.save({"rng": dc.RNG()}, tmp_path)

    def job(rank):
        torch.manual_seed(2)
        assert not torch.cuda.is_initialized()
        dc.load({"rng": dc.RNG()}, tmp_path)
        return torch.randn(3, device="cuda").tolist()

    assert run_ranks(1, job) == [torch.randn(3, device="cuda").tolist()]


def test_saving_and_loading_take_little_gpu_memory(tmp_path):
    state = {f"t{n}": torch.randn(128, 128, device="cuda") for n in range(4000)}
    state["transposed"] = torch.randn(16384, 8192, device="cuda").T
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    dc.save(state, tmp_path / "a")
    dc.async_save(state, tmp_path / "b").result()
    dc.load(state, tmp_path / "b")
    assert torch.cuda.max_memory_allocated() - before < 128 * MIB


def test_replicas_are_compared_on_the_gpu(tmp_path):
    def job(rank):
        torch.manual_seed(0)
        shapes = {"same": (3000, 3001), "one bit": (3000, 3001), "two signs": (64, 64), "swapped": (8192,)}
        state = {name: torch.randn(shape).cuda() for name, shape in shapes.items()}
        state["either device"] = torch.randn(77).to("cuda" if rank else "cpu")
        state["strided"] = torch.randn(40, 50).cuda()
        if rank:
            state["one bit"].view(torch.int32)[-1, -1] ^= 1
            state["two signs"][3, [1, 3]] *= -1
            state["swapped"] = state["swapped"].view(2, -1).flip(0).flatten()
            state["strided"] = state["strided"].T.contiguous().T
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        dc.save(state, tmp_path)
        assert torch.cuda.max_memory_allocated() - before < 128 * MIB
        loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
        dc.load(loaded, tmp_path)
        assert all(torch.equal(loaded[name], tensor) for name, tensor in state.items())

    run_ranks(2, job)
    assert set(dc.open(tmp_path).catalog.versions) == {"one bit", "two signs", "swapped"}


def test_fsdp2_with_nccl_alone_loads_from_the_meta_device(tmp_path):
    def job(rank):
        from torch.distributed.fsdp import fully_shard

        dist.destroy_process_group()
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0))
        states = []
        for device in ("cuda", "meta"):
            with torch.device(device):
                model = fully_shard(nn.Sequential(nn.Linear(512, 33), nn.BatchNorm1d(33), nn.Linear(33, 5)))
            states.append({"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "rng": dc.RNG()})
        step(states[0])
        with dc.CheckpointManager(tmp_path) as manager:
            manager.save(1, states[0])
        step(states[0])
        with dc.CheckpointManager(tmp_path) as manager:
            assert manager.restore(states[1]) == 1
        step(states[1])
        pairs = zip(*(state["model"].parameters() for state in states), strict=True)
        assert all(torch.equal(a.to_local(), b.to_local()) for a, b in pairs)

    run_ranks(1, job)


@pytest.mark.parametrize("built_on", ["meta", "cpu"])
def test_a_device_map_places_each_module(tmp_path, built_on):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    dc.save(model, tmp_path)
    with torch.device(built_on):
        placed = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    dc.load(placed, tmp_path, device_map={"0": 0, "1": "cpu"})
    assert [p.device.type for p in placed.parameters()] == ["cuda", "cuda", "cpu", "cpu"]
    assert all(torch.equal(a.cpu(), b) for a, b in zip(placed.parameters(), model.parameters(), strict=True))


def test_conjugate_and_negative_views_are_saved_as_their_values(tmp_path):
    tensor = torch.randn(2000, 2000, dtype=torch.complex64, device="cuda")
    state = {"conjugate": tensor.conj(), "negative": tensor.conj().imag}
    dc.async_save(state, tmp_path).result()
    assert all(torch.equal(dc.open(tmp_path)[name].read().cuda(), view) for name, view in state.items())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_rank_on_the_second_gpu_leaves_the_first_alone(tmp_path):
    def job(rank):
        torch.cuda.set_device(1)
        state = trained(0) | {"large": torch.ones(64 * MIB, device="cuda")}
        for parameter in state["model"].parameters():
            parameter.grad = torch.ones_like(parameter)
        state["optimizer"].step()
        with dc.Saver(overlap=True) as saver:
            saver.save(state, tmp_path / "a")
            saver.async_save(state, tmp_path / "b")
        dc.load(state, tmp_path / "b")
        assert not torch._C._cuda_hasPrimaryContext(0)

    run_ranks(1, job)
