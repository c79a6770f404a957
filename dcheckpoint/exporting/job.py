"""What was asked of an export, and how that meets what its folder holds already."""

import re
from dataclasses import dataclass

import torch

from dcheckpoint.errors import ExistsError, some
from dcheckpoint.exporting import assets, hugging_face
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats import native
from dcheckpoint.formats.catalog import Catalog
from dcheckpoint.storage import Store
from dcheckpoint.weights.quantized.settings import declared

WEIGHTS = {
    stem: re.compile(rf"({stems})(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
    for stem, stems in {hugging_face.MODEL: "model|pytorch_model", hugging_face.ADAPTER: "adapter_model"}.items()
}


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


def assets_of(job: Job, present: set[str]) -> dict[str, bytes]:
    """Those asked for, or else the source's own, or else the config that waits in the target."""
    if job.assets is not None:
        return assets.gather(job.assets)
    if assets.are_beside(job.source):
        return assets.gather(job.source.store)
    configs = present & {assets.CONFIG, assets.ADAPTER_CONFIG}
    return {name: job.target.read(name, assets.SIZE_LIMIT) for name in configs}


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


def news(job: Job, texts: dict[str, bytes], present: set[str]) -> tuple[dict[str, bytes], list[str]]:
    """Those of `texts` that the target does not hold yet, and its files that they replace or make untrue."""
    there = {name for name in texts if name in present or ("/" in name and job.target.stat(name))}
    fresh = {name: text for name, text in texts.items() if name not in there or not job.target.holds(name, text)}
    changed = sorted(there & fresh.keys())
    misleading = {*assets.QUANTIZER_FILES, assets.ADAPTER_CONFIG} if assets.CONFIG in texts else set()
    stale = sorted(present & misleading - texts.keys())
    # A config that was taken from the target is only brought up to date.
    from_target = job.assets.url == job.target.url if job.assets else not assets.are_beside(job.source)
    if not job.overwrite and (others := stale + ([] if from_target else changed)):
        raise ExistsError(f"{job.target.url} holds another {some(others)}. Pass overwrite=True to replace it")
    return fresh, changed + stale
