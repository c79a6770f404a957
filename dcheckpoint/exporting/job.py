"""What was asked of an export, and how that meets what its folder holds already."""

import contextlib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch

from dcheckpoint.errors import CheckpointError, ExistsError, some
from dcheckpoint.exporting import assets, hugging_face
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats import native
from dcheckpoint.formats.catalog import Catalog
from dcheckpoint.storage import Store, removal
from dcheckpoint.weights.quantized.settings import declared

_SHARD, _INDEX = r"(-\d+-of-\d+)?", r"(\.index\.json)?"

WEIGHTS = {
    hugging_face.MODEL: re.compile(rf"(model{_SHARD}\.safetensors|pytorch_model{_SHARD}\.bin){_INDEX}"),
    hugging_face.ADAPTER: re.compile(rf"adapter_model{_SHARD}\.(safetensors|bin){_INDEX}"),
}
"""The files in which transformers and peft look for weights."""


@dataclass(frozen=True)
class Job:
    source: Catalog
    target: Store
    key: str | None
    dtype: torch.dtype | None
    assets: Store | None
    cap: int | None
    overwrite: bool

    @property
    def what(self) -> str:
        return f"export to {self.target.url}"


@dataclass(frozen=True)
class AssetChanges:
    """How an export changes the config, tokenizer and other small files of its folder."""

    new: dict[str, bytes]
    """The files to write."""
    replaced: list[str]
    """The files that are there, and are written anew or removed."""
    outdated: list[str]
    """Those of them that would be untrue of the new weights. They go first, so that no reader mixes the two."""

    def write(self, target: Store) -> None:
        for name, text in self.new.items():
            target.put(name, text)


def assets_of(job: Job, present: set[str]) -> dict[str, bytes]:
    """Those asked for, or else the source's own, or else the config that waits in the target."""
    if job.assets is not None:
        texts = assets.gather(job.assets)
    elif assets.are_beside(job.source):
        texts = assets.gather(job.source.store)
    else:
        configs = present & {assets.CONFIG, assets.ADAPTER_CONFIG}
        texts = {name: job.target.read(name, assets.SIZE_LIMIT) for name in configs}
    if assets.CONFIG in texts:
        texts[assets.CONFIG] = assets.with_weights_file(texts[assets.CONFIG], None)
    return texts


def redirecting_config(job: Job, present: set[str]) -> dict[str, bytes]:
    """If the target's config sends transformers to weights under another name: that config, no longer doing so."""
    if assets.CONFIG not in present:
        return {}
    config = job.target.read(assets.CONFIG, assets.SIZE_LIMIT)
    plain = assets.with_weights_file(config, None)
    return {} if plain == config else {assets.CONFIG: plain}


def true_assets(job: Job, catalog: Catalog, texts: dict[str, bytes]) -> dict[str, bytes]:
    quantized = assets.is_quantized(catalog.tensors)
    if quantized and not assets.name_quantizer(texts) and (settings := declared(job.source)):
        texts = assets.with_quantizer(texts, settings.method, settings.options)
    # A published model's config says in which dtype it is meant to run, and that stands while its weights do.
    as_published = job.assets is None and job.source.format == "hf"
    kept = quantized or (as_published and not assets.name_quantizer(texts))
    return assets.made_true(
        texts, job.dtype or (None if kept else assets.main_dtype(catalog.tensors.values())), quantized
    )


def refuse_others(job: Job, present: set[str], kind: str) -> None:
    """Beside a checkpoint of another kind, readers would take the wrong one, or both."""
    marks = {**WEIGHTS, native.FORMAT: re.compile(re.escape(manifests.NAME))}
    others = [name for other, mark in marks.items() if other != kind for name in present if mark.fullmatch(name)]
    if others:
        raise ExistsError(
            f"{job.target.url} holds another kind of checkpoint ({some(sorted(others), 2)}): choose another folder"
        )
    folder, name = job.target.parent()
    if not present and name and not job.target.remote and folder.stat(name):
        raise ExistsError(f"{job.target.url} is a file, and this export is a folder: choose another path")


def asset_changes(job: Job, texts: dict[str, bytes], present: set[str]) -> AssetChanges:
    """Compare the files `texts` with what the target holds, and refuse a change that was not asked for."""
    target = job.target
    there = {name for name in texts if name in present or ("/" in name and target.stat(name))}
    new = {name: text for name, text in texts.items() if name not in there or not target.holds(name, text)}
    changed = sorted(there & new.keys())
    misleading = {*assets.QUANTIZER_FILES, assets.ADAPTER_CONFIG} if assets.CONFIG in texts else set()
    stale = sorted(present & misleading - texts.keys())
    # A config that was taken from the target is only brought up to date.
    from_target = job.assets.identity() == target.identity() if job.assets else not assets.are_beside(job.source)
    foreign = [] if from_target else changed
    if not job.overwrite and (others := stale + foreign):
        raise ExistsError(f"{target.url} holds another {some(others)}. Pass overwrite=True to replace it")
    for folder in {name.rpartition("/")[0] for name in new}:
        if removal.leads_outside(target, folder):
            raise ExistsError(f"{target.where(folder)} is a link, and an export changes nothing behind one: remove it")
    untrue = [name for name in foreign if not assets.mean_the_same(target.read(name, assets.SIZE_LIMIT), new[name])]
    return AssetChanges(new, changed + stale, untrue + stale)


@contextlib.contextmanager
def first_export(target: Store, changes: AssetChanges, files: Collection[str] = ()) -> Iterator[None]:
    """Write the assets ahead of the weights. If the block fails, remove its `files`, last first, and undo that."""
    before = {name: target.read(name, assets.SIZE_LIMIT) for name in changes.replaced}
    try:
        removal.remove(target, before.keys() - changes.new.keys())
        changes.write(target)
        yield
    except BaseException:
        with contextlib.suppress(CheckpointError):
            removal.remove(target, [*reversed([*files]), *(changes.new.keys() - before.keys())])
            for name, text in before.items():
                target.put(name, text)
        raise
