import torch
from safetensors.torch import save_file

import dcheckpoint as dc


def test_counts_sizes_and_memory(cli, tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(10, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 10, bias=False))
    model[2].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.arange(3)).sum().backward()
    optimizer.step()
    dc.save({"model": model, "optimizer": optimizer, "loss": float("nan")}, tmp_path)
    report = cli("inspect", tmp_path, "--dtype", "bf16", "--tp", 2, "--json")
    assert report["parameters"] == 40 + 8
    assert report["bytes_by_key"] == {"model": (48 + 8) * 4 + 8, "optimizer": 48 * 4}
    assert report["memory"]["bytes_per_rank"] == (20 + 8 + 8) * 2 + 8
    assert {row["name"]: row["tied_to"] for row in report["tensors"]}["model/2.weight"] == "model/0.weight"
    text = cli("inspect", tmp_path)
    assert all(part in text for part in ["0.weight", "[10, 4]", "float32", "loss  = nan", "1 rank"])


def test_many_tensors_fold_into_a_few_lines(cli, tmp_path):
    tensors = {f"layers.{a}.experts.{b}.weight": torch.zeros(2) for a in range(30) for b in range(100)}
    save_file(tensors | {f"other{n}": torch.zeros(1) for n in range(500)}, tmp_path / "model.safetensors")
    lines = cli("inspect", tmp_path).splitlines()
    assert lines[1].split() == ["layers.{0..29}.experts.{0..99}.weight", "[2]", "float32", "x3,000"]
    assert len(lines) < 80 and "441 more lines" in lines[61]
    assert len(cli("inspect", tmp_path, "--all").splitlines()) > 3500
    assert len(cli("inspect", tmp_path, "--match", "*.7.experts.1?.*", "--json")["tensors"]) == 10


def test_a_quantized_model_counts_as_its_plain_weights(cli, tmp_path):
    packed = {"qweight": torch.zeros(2, 8, dtype=torch.int32), "qzeros": torch.zeros(1, 1, dtype=torch.int32)}
    packed["scales"] = torch.ones(1, 8, dtype=torch.float16)
    save_file({f"fc.{name}": tensor for name, tensor in packed.items()}, tmp_path / "model.safetensors")
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": -1}')
    report = cli("inspect", tmp_path, "--json")
    assert (report["quantization"]["method"], report["parameters"]) == ("gptq", 16 * 8)
    assert report["memory"]["bytes_per_rank"] == 64 + 4 + 16
    assert cli("inspect", tmp_path, "--dtype", "float32", "--json")["memory"]["bytes_per_rank"] == 16 * 8 * 4
    cli("export", tmp_path, tmp_path / "plain", "--dequantize", "--dtype", "bf16")
    assert [(row["name"], row["dtype"]) for row in cli("inspect", tmp_path / "plain", "--json")["tensors"]] == [
        ("model/fc.weight", "bfloat16")
    ]
    assert not (tmp_path / "plain/quantize_config.json").exists()
