"""Quantized layers written the slow and obvious way, with the plain weight that each stands for."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

FIXTURES = Path(__file__).parents[3] / "shared" / "fixtures"
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def fixture(name):
    if not (FIXTURES / name).is_dir():
        pytest.skip("the sample checkpoints are not here")
    return FIXTURES / name, json.loads((FIXTURES / name / "about.json").read_text())


def signed(words):
    return torch.tensor([[(word + 2**31) % 2**32 - 2**31 for word in row] for row in words], dtype=torch.int32)


def pack_rows(values, bits):
    streams = [sum(value << bits * at for at, value in enumerate(row)) for row in values.tolist()]
    return signed([[stream >> 32 * at for at in range(values.shape[1] * bits // 32)] for stream in streams])


def random_layer(outputs, inputs, bits, group_size, act_order=False, seed=0):
    """Values [outputs, inputs], zeros and scales [groups, outputs], each input's group, and the plain weight."""
    random = torch.Generator().manual_seed(seed)
    size = inputs if group_size == -1 else group_size
    groups = (torch.randperm(inputs, generator=random) if act_order else torch.arange(inputs)) // size
    count = -(-inputs // size)
    values = torch.randint(2**bits, (outputs, inputs), generator=random)
    zeros = torch.randint(2**bits, (count, outputs), generator=random)
    zeros[0, :3] = 0
    scales = (torch.rand(count, outputs, generator=random) / 50).half()
    return values, zeros, scales, groups, scales[groups].T.float() * (values - zeros[groups].T)


def pack_gptq(values, zeros, scales, groups, bits, v2=False):
    qzeros = pack_rows((zeros - 1) % 8 if bits == 3 and not v2 else zeros, bits)
    if bits != 3 and not v2:
        ones = sum(1 << at for at in range(0, 32, bits))
        qzeros = signed([[word - ones for word in row] for row in qzeros.tolist()])
    tensors = {"qweight": pack_rows(values, bits).T, "qzeros": qzeros, "scales": scales}
    return tensors if groups is None else tensors | {"g_idx": groups.int()}


def gptq(outputs=64, inputs=128, bits=4, group_size=32, *, act_order=False, g_idx=True, v2=False):
    values, zeros, scales, groups, plain = random_layer(outputs, inputs, bits, group_size, act_order)
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": act_order}
    config["checkpoint_format"] = "gptq_v2" if v2 else "gptq"
    return pack_gptq(values, zeros, scales, groups if g_idx else None, bits, v2), config, plain


def first_gptq(outputs=64, inputs=128):
    values, zeros, scales, _, _ = random_layer(outputs, inputs, 4, -1)
    scales = scales.T.float()
    tensors = {"qweight": pack_rows(values, 4).T, "scales": scales, "zeros": zeros.T * scales}
    return tensors, {"quant_method": "gptq", "bits": 4}, scales * values - tensors["zeros"]


def pack_awq(values, zeros, scales):
    order = [start + at for start in range(0, len(values), 8) for at in AWQ_ORDER]
    return {"qweight": pack_rows(values.T[:, order], 4), "qzeros": pack_rows(zeros[:, order], 4), "scales": scales}


def awq(outputs=64, inputs=128, group_size=32):
    values, zeros, scales, _, plain = random_layer(outputs, inputs, 4, group_size)
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"}
    return pack_awq(values, zeros, scales), config, plain


def fp8(shape=(64, 128), block=None, scale_shape=()):
    random = torch.Generator().manual_seed(0)
    weight = (torch.randn(shape, generator=random) * 30).to(torch.float8_e4m3fn)
    if block is None:
        scale = torch.rand(scale_shape, generator=random)
        return {"weight": weight, "weight_scale": scale}, {"quant_method": "fp8"}, weight.float() * scale
    scale = torch.rand(*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]), generator=random)
    spread = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]
    config = {"quant_method": "fp8", "weight_block_size": block}
    return {"weight": weight, "weight_scale_inv": scale}, config, weight.float() * spread


def write(folder, layer, quantization=None, *, others=None, config=None, file="model.safetensors"):
    """A folder whose module `proj` has the tensors of `layer`."""
    folder.mkdir(exist_ok=True)
    tensors = {f"proj.{leaf}": tensor for leaf, tensor in layer.items()} | (others or {})
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / file)
    config = (config or {}) | ({} if quantization is None else {"quantization_config": quantization})
    (folder / "config.json").write_text(json.dumps(config))
    return folder
