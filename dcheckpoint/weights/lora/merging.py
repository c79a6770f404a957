"""Matching an adapter's tensors to its base's."""

import re
from collections.abc import Mapping

from dcheckpoint import dtypes
from dcheckpoint.errors import CheckpointError, MismatchError, nearest, some
from dcheckpoint.formats.catalog import Catalog, StoredTensor
from dcheckpoint.progress import log
from dcheckpoint.weights.derived import require_agreed
from dcheckpoint.weights.lora.base import Base
from dcheckpoint.weights.lora.naming import PREFIX, as_adapter
from dcheckpoint.weights.lora.settings import Settings
from dcheckpoint.weights.lora.tensors import Bias, DoraByColumn, DoraByRow, Lora

_FACTOR = re.compile(r"(.+)\.(lora_(?:[AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector))(?:(?<=vector)\.weight)?")
_SPARE_BIAS = re.compile(r"\.(original_module|modules_to_save)\.")
"""With bias="all", peft saves the biases of a copied module again, under their names in the live model."""
_MAGNITUDE, _BIAS = "lora_magnitude_vector", "lora_B.bias"


def merged(catalog: Catalog, adapter: Catalog, settings: Settings) -> Catalog:
    """`catalog` as peft's `merge_and_unload` would leave it. This reads none of the adapter's tensors."""
    if packed := [name for name, tensor in catalog.tensors.items() if tensor.never_cast]:
        raise CheckpointError(
            f"an adapter cannot be merged into weights that are still quantized ({some(packed, 2)}). "
            "Merge it into .dequantized(dtype)"
        )
    factors, whole = _sorted(adapter)
    weights = [f"{module}.weight" for module in factors]
    base = Base(catalog, weights, [*weights, *whole])
    for name, tensor in whole.items():
        own = settings.saves_whole(name)
        if not own and base.get(name) is None:
            raise _no_base(catalog, base, name, name)
        base.set(name, tensor, untie=own and not settings.keeps_ties)
    # In a model the embedding comes before the head that is tied to it, and DoRA's updates do not commute.
    for module in sorted(factors, key=lambda module: "lora_embedding_A" not in factors[module]):
        _merge(catalog, base, module, factors[module], settings)
    if tied := [name for name in weights if base.is_tied(name)]:
        log.warning(
            "the adapter changes tied weights (%s). As in peft's merge, each update goes to every tensor of the tie, "
            "so the merged model can differ from the one that was trained",
            some(tied),
        )
    return base.catalog()


def _sorted(adapter: Catalog) -> tuple[dict[str, dict[str, StoredTensor]], dict[str, StoredTensor]]:
    """Each module's LoRA tensors, and the tensors that replace the base's."""
    found = as_adapter(adapter) or adapter
    require_agreed(found, found.tensors)
    factors: dict[str, dict[str, StoredTensor]] = {}
    whole: dict[str, StoredTensor] = {}
    for stored, tensor in found.tensors.items():
        name = stored.partition("/")[2].removeprefix(PREFIX)
        if match := _FACTOR.fullmatch(name):
            factors.setdefault(match[1], {})[match[2]] = tensor
        elif not _SPARE_BIAS.search(name):
            whole[name.replace(".base_layer.", ".")] = tensor
    if not factors:
        raise CheckpointError(f"{adapter.url} is not a LoRA adapter: it holds no lora_A or lora_B tensors")
    return factors, whole


def _no_base(catalog: Catalog, base: Base, owner: str, name: str) -> MismatchError:
    close = nearest(base.stored_name(name), catalog.tensors)
    return MismatchError(
        f"the adapter's {owner} finds no {base.stored_name(name)} in {catalog.url}"
        + (f"; the nearest names are {', '.join(close)}" if close else "")
        + ". Check that this is the adapter's base, or give it the adapter's names with .renamed()"
    )


def _merge(catalog: Catalog, base: Base, module: str, parts: Mapping[str, StoredTensor], settings: Settings) -> None:
    name, embedding = f"{module}.weight", any("embedding" in part for part in parts)
    pair = ("lora_embedding_A", "lora_embedding_B") if embedding else ("lora_A.weight", "lora_B.weight")
    expected = {*pair, *[_MAGNITUDE] * settings.dora}
    if parts.keys() - {_BIAS} != expected:
        raise MismatchError(
            f"the adapter has {some(sorted(parts))} for {module}, and by {settings.where} it should have "
            f"{some(sorted(expected))}"
        )
    weight, a, b, rank = base.get(name), parts[pair[0]], parts[pair[1]], settings.rank_of(module)
    if weight is None:
        raise _no_base(catalog, base, f"{module}.{pair[0]}", name)
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise CheckpointError(f"{module} has LoRA for a convolution, which cannot be merged here. Use peft")
    if not a.shape[0] == b.shape[1] == rank > 0:
        raise MismatchError(
            f"the factors of {module} are {list(a.shape)} and {list(b.shape)}, but {settings.where} says r={rank}"
        )
    outputs, inputs = b.shape[0], a.shape[1]
    # peft keeps one fan_in_fan_out for all layers, and saves what the last of them needed.
    square_is_transposed = outputs == inputs and (settings.fan_in_fan_out or base.is_among_transposed(name))
    transposed = embedding or square_is_transposed or weight.shape != (outputs, inputs)
    if weight.shape != ((inputs, outputs) if transposed else (outputs, inputs)) or weight.dtype.itemsize == 1:
        raise MismatchError(
            f"the adapter's {module} has {inputs} inputs and {outputs} outputs, and does not fit "
            f"{base.stored_name(name)}, which is {dtypes.label(weight.dtype)} {list(weight.shape)}"
        )
    for part in parts.keys() & {_MAGNITUDE, _BIAS}:
        if parts[part].shape != (outputs,):
            raise MismatchError(f"the adapter's {module}.{part} is {list(parts[part].shape)}, not [{outputs}]")
    scale = settings.scale_of(module)
    lora = Lora(weight, a, b, scale, transposed)
    base.set(name, (DoraByColumn if transposed else DoraByRow)(lora, parts[_MAGNITUDE]) if settings.dora else lora)
    if _BIAS in parts:
        bias = base.get(f"{module}.bias")
        if bias is None or bias.shape != (outputs,):
            raise _no_base(catalog, base, f"{module}.{_BIAS}", f"{module}.bias")
        base.set(f"{module}.bias", Bias(bias, parts[_BIAS], scale))
