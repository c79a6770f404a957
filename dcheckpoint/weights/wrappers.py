"""The levels that DDP and `torch.compile` add to the names in a plain `state_dict()`."""

from collections.abc import Collection

from dcheckpoint.formats.catalog import Catalog
from dcheckpoint.torch_private import COMPILED_CHILD
from dcheckpoint.weights.renamed import renamed


def unwrapped(catalog: Catalog, top: str, wanted: Collection[str] = ()) -> Catalog:
    """`catalog` without those levels in the names below `top`. DDP's stays if one of the names `wanted` has it."""

    def uncompiled(name: str) -> str:
        return top + f".{name.removeprefix(top)}".replace(f".{COMPILED_CHILD}.", ".")[1:]

    below = [name for name in catalog.tensors if name.startswith(top)]
    clean, ddp = [uncompiled(name) for name in below], f"{top}module."
    strips = bool(clean) and all(name.startswith(ddp) and name not in wanted for name in clean)
    if not strips and clean == below:
        return catalog

    def rename(name: str) -> str:
        if not name.startswith(top):
            return name
        name = uncompiled(name)
        return top + name.removeprefix(ddp) if strips and name.startswith(ddp) else name

    return renamed(catalog, rename)
