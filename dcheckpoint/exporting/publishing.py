"""Putting a Hugging Face model in a folder, so that at every moment the folder holds a whole model or what it held.

Readers take `model.safetensors` if it is there, and otherwise the index. A first export writes that file last.

An overwrite cannot replace several shards at once. It writes them to a hidden folder, and switches to them with an
index that names them there. Then nothing reads the usual names, so the shards can take those, and the usual index
follows. A config that changes along with the weights names that index in `transformers_weights` until the switch is
made, so that transformers goes over to both in one write.
"""

import itertools
import re
from collections.abc import Callable, Collection

from dcheckpoint.exporting import assets, leftovers
from dcheckpoint.exporting.assets import CONFIG
from dcheckpoint.exporting.hugging_face import MODEL, Weights
from dcheckpoint.exporting.job import AssetChanges, first_export
from dcheckpoint.formats.source import METADATA_LIMIT, Folder
from dcheckpoint.memory import Buffer
from dcheckpoint.saving.writing import Image, write_images
from dcheckpoint.storage import Store, removal

_STAGE = re.compile(r"\.dcheckpoint-export-\d+")


def publish(
    folder: Folder, weights: Weights, changes: AssetChanges, dead: Collection[str], progress: Callable[[int], object]
) -> None:
    """Write a model to a folder that holds none, but may hold the `dead` shards of one."""
    target = folder.store
    tags = [f"of-{len(weights.images):05}"] if weights.sharded else []
    removal.remove(target, dead)
    with leftovers.marking(target, folder.files, tags), first_export(target, changes, list(weights.sizes)):
        write_images(target, weights.images, progress)
        if weights.sharded:
            target.put(weights.index_name, weights.index())
    _clear_stages(folder, keep=())


def replace(
    folder: Folder, weights: Weights, changes: AssetChanges, old: Collection[str], progress: Callable[[int], object]
) -> None:
    """Replace the model whose files are `old`. Until its bytes are stored, an error changes nothing."""
    target = folder.store
    in_use = _stages_in_use(folder, weights)
    _clear_stages(folder, keep=in_use)
    names = (f".dcheckpoint-export-{number}" for number in itertools.count(1))
    stage = next(name for name in names if name not in {*in_use, *folder.files} and not target.is_link(name))
    # peft reads no index. And where one file is all that changes, replacing it is the switch.
    by_index = weights.stem == MODEL and (weights.sharded or bool(changes.new or changes.outdated))
    by_config = by_index and CONFIG in changes.new
    interim_index = weights.index(f"{stage}/")

    with leftovers.staging(target, stage) as staged:
        write_images(staged, weights.images, progress)
        if by_config:
            staged.put(weights.index_name, interim_index)

    removal.remove(target, [name for name in changes.outdated if not (by_config and name == CONFIG)])
    if by_config:
        target.put(CONFIG, assets.with_weights_file(changes.new[CONFIG], f"{stage}/{weights.index_name}"))
    if by_index:
        target.put(weights.index_name, interim_index)
        removal.remove(target, [weights.single_name])
    else:
        _place(staged, target, weights)
    changes.write(target)

    removal.remove(target, set(old) - {weights.index_name if by_index else weights.single_name})
    removal.remove(target, leftovers.marks(folder.files))
    if by_index:
        _place(staged, target, weights)
        if weights.sharded:
            target.put(weights.index_name, weights.index())
        else:
            removal.remove(target, [weights.index_name])
    leftovers.clear_stage(target, stage)
    _clear_stages(folder, keep=set(folder.folders) - in_use)


def _stages_in_use(folder: Folder, weights: Weights) -> set[str]:
    """The hidden folders in which the folder's model lies, if an overwrite was killed after its switch."""
    if not any(map(_STAGE.fullmatch, folder.folders)):
        return set()
    texts = [folder.store.read(name, METADATA_LIMIT) for name in (CONFIG, weights.index_name) if name in folder.files]
    return {stage for text in texts for stage in _STAGE.findall(text.decode(errors="replace"))}


def _clear_stages(folder: Folder, keep: Collection[str]) -> None:
    for name in folder.folders:
        if _STAGE.fullmatch(name) and name not in keep and not folder.store.is_link(name):
            leftovers.clear_stage(folder.store, name)


def _place(staged: Store, target: Store, weights: Weights) -> None:
    """Give the staged files their usual names as well."""
    for image in weights.images:
        if not target.link(staged, image.name, image.name):
            _copy(staged, target, image.name, image.size)
    target.sync()


def _copy(source: Store, target: Store, name: str, size: int) -> None:
    with source.open(name) as reader:

        def fill(buffer: Buffer, shift: int, start: int, stop: int) -> None:
            reader.read_into(buffer.view[start + shift :], start, stop - start)

        write_images(target, [Image(name, size, b"", fill)], lambda count: None)
