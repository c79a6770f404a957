"""Every kind of tensor is stored exactly, or refused by name."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

import dcheckpoint as dc
from dcheckpoint.dtypes import BITS_AS, BY_NAME
from tests.support.compare import assert_same
from tests.support.ranks import run_ranks


def test_every_dtype_and_shape(tmp_path):
    def state(seed):
        generator = torch.Generator().manual_seed(seed)
        found = {}
        for name, dtype in BY_NAME.items():
            raw = torch.randint(2 if dtype is torch.bool else 256, (3, 4 * dtype.itemsize), generator=generator)
            matrix = raw.to(torch.uint8).view(dtype)
            found[name] = [
                matrix,
                matrix.clone().T,
                matrix.clone()[1, 2:3] if name == "F4" else matrix.clone()[1, 2],
                torch.empty(0, 3, dtype=dtype),
            ]
        return found

    def raw(found):
        return {name: [t.view(BITS_AS[t.dtype.itemsize]) for t in tensors] for name, tensors in found.items()}

    dc.save(state(0), tmp_path / "blocking")
    dc.async_save(state(0), tmp_path / "async").result()
    for name in ("blocking", "async"):
        live = state(1)
        dc.load(live, tmp_path / name)
        assert_same(raw(live), raw(state(0)))


VIEWS = {
    "transposed": lambda: torch.rand(4, 6).T,
    "strided": lambda: torch.rand(9, 9)[1::2, 2::3],
    "channels last": lambda: torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "expanded": lambda: torch.rand(1, 3).expand(4, 3),
    "conjugate": lambda: torch.rand(4, dtype=torch.complex64).conj(),
    "negative": lambda: torch.rand(4, dtype=torch.complex64).conj().imag,
    "diagonal": lambda: torch.rand(4, 4).diagonal(),
    "inference": torch.inference_mode()(lambda: torch.rand(3)),
    "with a gradient": lambda: torch.rand(3, requires_grad=True),
}


def test_views_save_and_load_their_own_elements(tmp_path):
    saved = {name: make() for name, make in VIEWS.items()}
    dc.save(saved, tmp_path / "blocking")
    dc.async_save(saved, tmp_path / "async").result()
    for name in ("blocking", "async"):
        views, dense = (
            {n: make() for n, make in VIEWS.items()},
            {n: torch.empty(t.shape, dtype=t.dtype) for n, t in saved.items()},
        )
        dc.load(dict(views), tmp_path / name)
        dc.load(dense, tmp_path / name)
        assert_same([views, dense], [saved, saved])


def test_views_of_one_storage_are_not_ties(tmp_path):
    def views(base):
        return {"whole": base, "turned": base.T, "row": base[0], "bits": base.view(torch.int32)}

    saved, base = torch.rand(3, 3), torch.zeros(5, 3)
    dc.save(views(saved), tmp_path)
    assert_same({name: tensor.read() for name, tensor in dc.open(tmp_path).items()}, views(saved))
    dc.load(views(base[1:4]), tmp_path)
    assert_same(base, nn.functional.pad(saved, (0, 0, 1, 1)))


def test_an_expanded_view_refuses_values_that_do_not_repeat(tmp_path):
    dc.save({"x": torch.rand(4, 3)}, tmp_path)
    with pytest.raises(dc.CheckpointError, match="x is an expanded view"):
        dc.load({"x": torch.zeros(1, 3).expand(4, 3)}, tmp_path)


def test_ties_are_stored_once_and_never_merged_silently(tmp_path):
    def model(tied):
        layers = nn.Sequential(nn.Linear(200, 200, bias=False), nn.Linear(200, 200, bias=False))
        if tied:
            layers[1].weight = layers[0].weight
        return layers

    tied, apart = model(True), model(False)
    dc.save(tied, tmp_path / "tied")
    dc.save(apart, tmp_path / "apart")
    assert sum(file.stat().st_size for file in (tmp_path / "tied").iterdir()) < 1.2 * tied[0].weight.nbytes
    dc.load(apart, tmp_path / "tied")
    assert_same(apart, tied)
    with pytest.raises(dc.CheckpointError, match=r"model/0.weight and model/1.weight are one tensor here"):
        dc.load(tied, tmp_path / "apart")
    assert_same(tied, apart)


class Unknown(torch.Tensor):
    pass


def stand_in():
    parameter = nn.Parameter(torch.empty(0))
    parameter.ds_id, parameter.ds_numel = 0, 6
    return parameter


def freed():
    tensor = torch.ones(3)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ones(3, device="meta"), "meta device"),
        (lambda: torch.ones(3).as_subclass(Unknown), "Unknown, a tensor subclass"),
        (lambda: nn.UninitializedParameter(), "lazy module"),
        (lambda: torch.ones(3).to_sparse(), "sparse"),
        (lambda: torch.ones(3, dtype=torch.complex128), "no complex128"),
        (stand_in, "ZeRO-3 stand-in"),
        (freed, "freed"),
    ],
)
def test_refusals_name_the_tensor(tmp_path, make, cause):
    with pytest.raises(dc.CheckpointError, match=f"extra/culprit.*{cause}"):
        dc.save({"extra": {"culprit": make()}}, tmp_path / "refused")
    if "complex" not in cause:
        dc.save({"extra": {"culprit": torch.ones(3)}}, tmp_path / "sound")
        with pytest.raises(dc.CheckpointError, match=f"extra/culprit.*{cause}"):
            dc.load({"extra": {"culprit": make()}}, tmp_path / "sound")


def test_uneven_empty_and_unsound_dtensors(tmp_path):
    def job(rank):
        mesh = init_device_mesh("cpu", (3,))
        torch.manual_seed(0)
        whole = {"uneven": torch.rand(7, 2), "empty shard": torch.rand(2, 4), "one": torch.rand(1, 1)}
        whole |= {"empty": torch.rand(0, 4), "scalar": torch.rand(())}

        def spread(tensors, dim):
            return {n: distribute_tensor(t, mesh, [Shard(dim) if t.ndim else Replicate()]) for n, t in tensors.items()}

        dc.save(spread(whole, 0), tmp_path / "rows")
        live = spread({name: torch.zeros_like(tensor) for name, tensor in whole.items()}, 1)
        dc.load(live, tmp_path / "rows")
        assert_same(live, whole)
        assert_same({name: tensor.read() for name, tensor in dc.open(tmp_path / "rows").items()}, whole)

        last = DeviceMesh("cpu", [2])
        dc.save({"apart": distribute_tensor(whole["uneven"], last, [Shard(0)])}, tmp_path / "apart")
        apart = distribute_tensor(torch.zeros(7, 2), last, [Shard(1)])
        dc.load({"apart": apart}, tmp_path / "apart")
        assert rank < 2 or torch.equal(apart.to_local(), whole["uneven"])

        partial = DTensor.from_local(torch.ones(7, 2), mesh, [Partial()])
        lying = DTensor.from_local(torch.ones([1, 3, 3][rank], 2), mesh, [Shard(0)], shape=(7, 2), stride=(2, 1))
        for tensor, cause in ((partial, "placement Partial"), (lying, "but the local tensor has the shape")):
            with pytest.raises(dc.CheckpointError, match=f"uneven.*{cause}"):
                dc.save({"uneven": tensor}, tmp_path / "refused")
            with pytest.raises(dc.CheckpointError, match=f"uneven.*{cause}"):
                dc.load({"uneven": tensor}, tmp_path / "rows")
        with pytest.raises(dc.CheckpointError, match="uneven"):  # each rank infers another global shape
            dc.save({"uneven": DTensor.from_local(torch.ones(rank + 1), mesh, [Shard(0)])}, tmp_path / "refused")

    run_ranks(3, job)


def quantized(seed, config):
    from torchao.quantization import quantize_

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 64))
    quantize_(model, config)
    return model


def test_torchao_weights(tmp_path):
    from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig

    x = torch.rand(2, 64)
    for name, config in (("int8", Int8WeightOnlyConfig()), ("fp8", Float8WeightOnlyConfig())):
        saved, live = quantized(0, config), quantized(1, config)
        dc.save(saved, tmp_path / name)
        dc.load(live, tmp_path / name)
        assert_same(live(x), saved(x))
    with pytest.raises(dc.CheckpointError, match=r"model/0.weight was saved as Int8"):
        dc.load(live, tmp_path / "int8")
    with pytest.raises(dc.CheckpointError, match=r"model/0.weight is a tensor subclass"):
        dc.load(nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 64)), tmp_path / "int8")


def test_torchao_under_fsdp2(tmp_path):
    """Float8 training wraps each weight, and the 8-bit optimizer each moment."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.optim import AdamW8bit

    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(128, 128))
    dc.save(plain, tmp_path / "plain")

    def job(rank):
        torch.compiler.set_stance("force_eager")
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        wrapped = fully_shard(convert_to_float8_training(nn.Sequential(nn.Linear(128, 128)), config=config))
        dc.load(wrapped, tmp_path / "plain")
        dc.save(wrapped, tmp_path / "wrapped")

        def train(model, optimizer):
            model(torch.ones(2, 128)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        pairs = [(m, AdamW8bit(m.parameters())) for m in (fully_shard(copy.deepcopy(plain)) for _ in range(2))]
        train(*pairs[0])
        dc.save(dict(zip(("model", "optimizer"), pairs[0], strict=True)), tmp_path / "8bit")
        dc.load(dict(zip(("model", "optimizer"), pairs[1], strict=True)), tmp_path / "8bit")
        for pair in pairs:
            train(*pair)
        assert_same(pairs[1][0], pairs[0][0])

    run_ranks(2, job)
    live = nn.Sequential(nn.Linear(128, 128))
    dc.load(live, tmp_path / "wrapped")
    assert_same(live, plain)
    with pytest.raises(dc.CheckpointError, match=r"optimizer/model/0.weight/exp_avg"):
        dc.load({"model": live, "optimizer": AdamW8bit(live.parameters())}, tmp_path / "8bit")
