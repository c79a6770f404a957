"""The commands and their options."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from dcheckpoint.cli import runs
from dcheckpoint.cli.options import parse_best, parse_splits, parse_storage_option
from dcheckpoint.cli.output import counted, show
from dcheckpoint.cli.program import WANTS_JSON, Exit, Program
from dcheckpoint.errors import CheckpointError
from dcheckpoint.manager.policy import Best, Policy
from dcheckpoint.sizes import format_size
from dcheckpoint.storage import open_store

if TYPE_CHECKING:
    from dcheckpoint.weights.checkpoint import Checkpoint

Options = dict[str, Any]

_COUNT = click.IntRange(min=1)
_STEP = click.option("--step", type=click.IntRange(min=0), metavar="N", help="A run's step, in place of its newest.")
_ALL = click.option("--all", "everything", is_flag=True, help="Print every line.")
_OVERWRITE = click.option(
    "--overwrite", is_flag=True, help="Replace the checkpoint at DST, once the new one is stored."
)
_SPLIT = click.option(
    "--split",
    "splits",
    multiple=True,
    metavar="PATTERN=DIM",
    callback=lambda ctx, option, given: parse_splits(given),
    help="Where tensor-parallel pieces join, if the format does not say. DIM 'none' is a replica. Repeatable.",
)


@click.group(cls=Program, name="dcheckpoint", context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dcheckpoint")
@click.option("--traceback", is_flag=True, help="Show where an error came from.")
def main(traceback: bool) -> None:
    """Look into, compare, copy and export checkpoints, on disk or S3.

    The root of a run stands for its newest step.

    \b
    Exit codes:
      0  done
      1  verify found damage, or diff found differences
      2  wrong usage
      3  the command failed
    """


def _command(function: Callable[..., None]) -> click.Command:
    """Add a command. It gets `as_json`, and `options` for the storage."""

    def note_json(ctx: click.Context, option: click.Parameter, as_json: bool) -> bool:
        ctx.meta[WANTS_JSON] = as_json
        return as_json

    @functools.wraps(function)
    def run(endpoint_url: str | None, options: Options, **arguments: Any) -> None:
        # click would repeat them, and one may be a secret that lacks its -S.
        if extra := click.get_current_context().args:
            hint = ": each KEY=VALUE needs an option before it" * any("=" in text for text in extra)
            raise click.UsageError(f"Got {counted(len(extra), 'unexpected extra argument')}{hint}")
        function(options=options | ({"endpoint_url": endpoint_url} if endpoint_url else {}), **arguments)

    command = main.command(context_settings={"allow_extra_args": True})(run)
    command.params += [
        click.Option(["--endpoint-url"], metavar="URL", help="The S3 server, if not AWS or $AWS_ENDPOINT_URL."),
        click.Option(
            ["-S", "--storage-option", "options"],
            multiple=True,
            metavar="KEY=VALUE",
            callback=lambda ctx, option, given: dict(map(parse_storage_option, given)),
            help="An s3fs or fsspec option, such as profile=prod or anon=true. Repeatable.",
        ),
        click.Option(
            ["--json", "as_json"], is_flag=True, is_eager=True, callback=note_json, help="Print one JSON object."
        ),
    ]
    return command


def _open(path: str, step: int | None, splits: Options | None, options: Options) -> "Checkpoint":
    store = runs.resolve(path, step, options)
    from dcheckpoint.weights.checkpoint import open

    return open(store, splits=splits)


@_command
@click.argument("root")
@click.option("--archive", is_flag=True, help="Ask the archive what it holds, and list the steps that only it has.")
def ls(root: str, archive: bool, options: Options, as_json: bool) -> None:
    """List a run's steps: sizes, metrics and what is archived."""
    report = runs.listing(open_store(root, options), archive, options)
    show(report, runs.listing_lines(report), as_json)


@_command
@click.argument("path")
@_STEP
@click.option("--match", multiple=True, metavar="GLOB", help="List only these names. Repeatable.")
@_ALL
@click.option("--key", help="The model, for the parameter count and the memory estimate.  [default: model]")
@click.option("--dtype", metavar="DTYPE", help="Estimate memory in this dtype, such as bfloat16.")
@click.option("--tp", type=_COUNT, default=1, metavar="N", help="Estimate memory for each of N tensor-parallel ranks.")
@_SPLIT
def inspect(
    path: str,
    step: int | None,
    match: tuple[str, ...],
    everything: bool,
    key: str | None,
    dtype: str | None,
    tp: int,
    splits: Options | None,
    options: Options,
    as_json: bool,
) -> None:
    """Show names, shapes, dtypes, sizes and the memory needed."""
    checkpoint = _open(path, step, splits, options)
    from dcheckpoint.cli.inspecting import inspection, inspection_lines
    from dcheckpoint.exporting.selection import parse_dtype

    report = inspection(checkpoint, key, parse_dtype(dtype) if dtype else None, tp, match)
    show(report, inspection_lines(report, everything), as_json)


@_command
@click.argument("path")
@_STEP
def verify(path: str, step: int | None, options: Options, as_json: bool) -> None:
    """Read every byte, and report any damage."""
    store, skipped = runs.find_step(path, step, options)
    from dcheckpoint.weights.verify import Verdict, verify

    verdict = Verdict([f"passing over {problem}" for problem in skipped] + verify(store).problems)
    where = store.parent()[0].url if skipped else store.url
    summary = f"ok: {store.url}" if verdict.ok else f"{counted(len(verdict.problems), 'problem')} in {where}"
    show({"path": store.url, "ok": verdict.ok, "problems": verdict.problems}, [*verdict.problems, summary], as_json)
    if not verdict.ok:
        raise click.exceptions.Exit(Exit.FINDINGS)


@_command
@click.argument("a")
@click.argument("b")
@click.option("--key", default="", help="Compare only this subtree, such as model.")
@click.option("--key-b", metavar="KEY", help="B's subtree, if it is not the same as A's.")
@click.option("--step-a", type=click.IntRange(min=0), metavar="N", help="A's step, in place of its newest.")
@click.option("--step-b", type=click.IntRange(min=0), metavar="N", help="B's step, in place of its newest.")
@click.option("--atol", type=click.FloatRange(min=0), metavar="X", help="Allow other dtypes, and differences up to X.")
@_ALL
@_SPLIT
def diff(
    a: str,
    b: str,
    key: str,
    key_b: str | None,
    step_a: int | None,
    step_b: int | None,
    atol: float | None,
    everything: bool,
    splits: Options | None,
    options: Options,
    as_json: bool,
) -> None:
    """Compare two checkpoints, of any formats and layouts."""
    if atol != atol:
        raise click.BadParameter("it is not a number", param_hint="--atol")
    left, right = _open(a, step_a, splits, options), _open(b, step_b, splits, options)
    from dcheckpoint.cli.comparing import comparison, comparison_lines

    report = comparison(left.catalog, right.catalog, key.strip("/"), (key if key_b is None else key_b).strip("/"), atol)
    show(report, comparison_lines(report, everything), as_json)
    if not report["equal"]:
        raise click.exceptions.Exit(Exit.FINDINGS)


@_command
@click.argument("src")
@click.argument("dst")
@_STEP
@_OVERWRITE
def copy(src: str, dst: str, step: int | None, overwrite: bool, options: Options, as_json: bool) -> None:
    """Copy a native checkpoint, checked and resumable.

    If it is interrupted, the same command goes on from the last whole file.
    """
    checkpoint = _open(src, step, None, options)
    if checkpoint.format != "native":
        raise CheckpointError(
            f"{checkpoint.catalog.url} has the format {checkpoint.format!r}, and `copy` takes native "
            "checkpoints: convert it with `export --format native`"
        )
    _export(checkpoint, dst, as_json, format="native", overwrite=overwrite, storage_options=options)


@_command
@click.argument("root")
@click.option("--keep-last", type=_COUNT, metavar="N", help="Keep the newest N steps.")
@click.option("--keep-every", type=_COUNT, metavar="N", help="Keep the steps that are multiples of N.")
@click.option(
    "--keep-best",
    metavar="METRIC:min|max[:N]",
    callback=lambda ctx, option, given: parse_best(given),
    help="Keep the best N steps by a metric.",
)
@click.option("--drop-owed", is_flag=True, help="Do not keep steps only because the archive has yet to get them.")
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
def prune(
    root: str,
    keep_last: int | None,
    keep_every: int | None,
    keep_best: Best | None,
    drop_owed: bool,
    dry_run: bool,
    options: Options,
    as_json: bool,
) -> None:
    """Remove a run's old steps, and the debris of dead saves.

    A step stays if any rule keeps it. The newest always stays, and so do the newest good one, which is read
    and checked first, and those that are still owed to the archive. With no rule, only debris goes.
    """
    report = runs.pruning(open_store(root, options), Policy(keep_last, keep_every, keep_best), dry_run, drop_owed)
    show(report, runs.pruning_lines(report), as_json)


@_command
@click.argument("src")
@click.argument("dst")
@click.option("--format", type=click.Choice(["hf", "torch", "native"]), default="hf", show_default=True)
@_STEP
@click.option("--key", help="The subtree to export; '' is everything.  [default: model, or everything for native]")
@click.option("--dtype", metavar="DTYPE", help="Cast floating weights, for example to bfloat16.")
@click.option("--assets", metavar="FOLDER", help="Bring the config and tokenizer files of this folder.")
@click.option("--max-shard-size", metavar="SIZE", help="The size of a file, such as 2GB.")
@click.option("--dequantize", is_flag=True, help="Write plain weights in place of GPTQ, AWQ or FP8.")
@click.option("--lora", metavar="FOLDER", help="Merge this PEFT adapter into the weights.")
@click.option("--lora-config", metavar="PATH", help="Its adapter_config.json, if that lies elsewhere.")
@_OVERWRITE
@_SPLIT
def export(
    src: str,
    dst: str,
    step: int | None,
    dequantize: bool,
    lora: str | None,
    lora_config: str | None,
    splits: Options | None,
    options: Options,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Write a checkpoint for Hugging Face or torch.load, or as native."""
    if lora_config is not None and lora is None:
        raise click.UsageError("--lora-config needs --lora")
    checkpoint = _open(src, step, splits, options)
    from dcheckpoint.exporting.selection import parse_dtype

    if dequantize:
        checkpoint = checkpoint.dequantized(arguments["dtype"] and parse_dtype(arguments["dtype"]))
    if lora is not None:
        checkpoint = checkpoint.merged(_open(lora, None, None, options), config=lora_config, storage_options=options)
    _export(checkpoint, dst, as_json, storage_options=options, **arguments)


def _export(checkpoint: "Checkpoint", path: str, as_json: bool, **arguments: Any) -> None:
    from dcheckpoint.exporting.export import export

    done = export(checkpoint, path, **arguments)
    line = f"{done.path}: {counted(len(done.files), 'file')}, {format_size(done.bytes)} in {done.seconds:.1f} s"
    show({"source": checkpoint.catalog.url, **dataclasses.asdict(done)}, [line], as_json)
