import pytest
import torch
from torch import nn

import dcheckpoint as dc
from tests.formats.writers import assert_holds, moments_of, torch_training, trained


def stepped(parameters, kind=torch.optim.Adam):
    optimizer = kind(parameters, lr=0.1)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return optimizer


def opened(tmp_path, **state):
    torch.save({key: held.state_dict() for key, held in state.items()}, tmp_path / "f")
    return dc.open(tmp_path / "f")


def test_names_are_inferred_past_buffers_and_ties(tmp_path):
    expected = torch_training(tmp_path)
    checkpoint = dc.open(tmp_path / "last.pt")
    assert_holds(checkpoint, expected)
    assert checkpoint.optimizer_map["model/layers.1.bias"] == {"step": False, "exp_avg": True, "exp_avg_sq": True}
    assert checkpoint.catalog.by_position == {"optimizer"}
    assert checkpoint.catalog.positions["optimizer"] == [[f"model/{n}" for n, _ in trained()[0].named_parameters()]]
    assert checkpoint["optimizer/model/embed.weight/%options"]["lr"] == 0.02


def test_groups_by_kind_of_parameter(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    optimizer = stepped([{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)])
    assert_holds(opened(tmp_path, model=model, optimizer=optimizer), moments_of(model, optimizer))


@pytest.mark.parametrize(
    "choose",
    [
        pytest.param(lambda model: model[1].parameters(), id="a part of a uniform model"),
        pytest.param(lambda model: [{"params": part.parameters()} for part in (model[6:], model[:6])], id="halves"),
        pytest.param(
            lambda model: [
                {"params": [p for name, p in sorted(model.named_parameters()) if name.endswith(kind)]}
                for kind in ("weight", "bias")
            ],
            id="groups sorted by name",
        ),
    ],
)
def test_names_are_never_guessed(tmp_path, choose):
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(12)))
    checkpoint = opened(tmp_path, model=model, optimizer=stepped(choose(model)))
    assert all(name.isdecimal() for name in checkpoint.optimizer_map)
    assert checkpoint.optimizer_map["0"] == {"step": False, "exp_avg": True, "exp_avg_sq": True}


def test_twin_models_are_ambiguous_unless_one_is_an_average(tmp_path):
    model, twin = nn.Linear(3, 4), nn.Linear(3, 4)
    optimizer = stepped(model.parameters())
    assert set(opened(tmp_path, actor=twin, critic=model, optimizer=optimizer).optimizer_map) == {"0", "1"}
    found = opened(tmp_path, net_ema=twin, net=model, optimizer=optimizer)
    assert_holds(found, moments_of(model, optimizer, "optimizer/net/"))


def test_param_names_settle_it(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    optimizer = stepped(list(model.named_parameters())[::-1])
    checkpoint = opened(tmp_path, net=model, optimizer=optimizer)
    assert_holds(checkpoint, moments_of(model, optimizer, "optimizer/net/"))
    assert not checkpoint.catalog.by_position


def test_factored_states_are_not_moments(tmp_path):
    model = nn.Linear(3, 4)
    checkpoint = opened(tmp_path, model=model, optimizer=stepped(model.parameters(), torch.optim.Adafactor))
    assert checkpoint.optimizer_map == {
        "model/weight": {"step": False, "row_var": False, "col_var": False},
        "model/bias": {"step": False, "variance": True},
    }


def test_optimizer_alone_in_its_file(tmp_path):
    optimizer = trained()[1]
    torch.save(optimizer.state_dict(), tmp_path / "f")
    assert_holds(dc.open(tmp_path / "f"), {"optimizer/1/exp_avg": optimizer.state_dict()["state"][1]["exp_avg"]})
