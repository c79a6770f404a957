"""How the program ends: an exit code, and at most one line for an error."""

import contextlib
import enum
import io
import logging
import os
import sys
from typing import Any, NoReturn

import click

from dcheckpoint.cli.output import printable, show
from dcheckpoint.errors import CheckpointError
from dcheckpoint.progress import log

WANTS_JSON = "dcheckpoint.json"
"""The key in a context's `meta` that `--json` sets."""


class Exit(enum.IntEnum):
    FINDINGS = 1
    USAGE = 2
    FAILED = 3
    INTERRUPTED = 130
    PIPE_CLOSED = 141


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(printable(f"warning: {record.getMessage()}"), err=True)


class Program(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            _misused(ctx, error)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        warnings = _Warnings(logging.WARNING)
        log.addHandler(warnings)
        try:
            return super().invoke(ctx)
        except click.exceptions.Exit:
            raise
        except click.UsageError as error:
            _misused(ctx, error)
        except KeyboardInterrupt:
            _fail(ctx, Exit.INTERRUPTED, "interrupted")
        except BrokenPipeError:
            ctx.exit(Exit.PIPE_CLOSED)
        except Exception as error:
            if ctx.params["traceback"]:
                raise
            if isinstance(error, CheckpointError):
                _fail(ctx, Exit.FAILED, _in_our_words(str(error)))
            _fail(ctx, Exit.FAILED, f"{type(error).__name__}: {error} (`dcheckpoint --traceback ...` shows where)")
        finally:
            log.removeHandler(warnings)
            _drop_unwritable_output()


def _in_our_words(message: str) -> str:
    """The library's remedies name its own arguments."""
    message = message.replace("overwrite=True", "--overwrite")
    return f"{message} (`export` has --dequantize)" if ".dequantized(" in message else message


def _drop_unwritable_output() -> None:
    """Or Python would report the same fault again, as it flushes at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _misused(ctx: click.Context, error: click.UsageError) -> NoReturn:
    message = " ".join(error.format_message().split())
    _fail(ctx, Exit.USAGE, f"{message} (see `{(error.ctx or ctx).command_path} --help`)")


def _fail(ctx: click.Context, code: Exit, message: str) -> NoReturn:
    click.echo(printable(f"error: {message}"), err=True)
    if ctx.meta.get(WANTS_JSON):
        with contextlib.suppress(OSError):
            show({"error": message}, (), as_json=True)
    ctx.exit(code)
