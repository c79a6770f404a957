"""Making an s3fs client from the user's options and the AWS settings."""

import asyncio
import functools
import os
import weakref
from collections.abc import Mapping
from typing import Any

import s3fs
from aiobotocore.session import AioSession
from botocore.credentials import RefreshableCredentials
from botocore.loaders import create_loader

from dcheckpoint.storage.s3_transport import Receive, Session, perform

STALL = 30.0
"""Seconds without a byte after which a request counts as failed."""

_descriptions = functools.cache(create_loader)
"""botocore's descriptions of the S3 protocol under a data path: constants, which each session would parse for 0.1 s."""


class Connection:
    """A client with the endpoint and credentials that the settings give now. It disconnects when it is dropped."""

    def __init__(self, options: Mapping[str, Any], patience: float) -> None:
        system = s3fs.S3FileSystem(**_settings(options, min(STALL, patience / 2)))
        if system.session is None:
            system.session = AioSession(**system.kwargs)
            system.session.register_component(
                "data_loader", _descriptions(system.session.get_config_variable("data_path"))
            )
        system.connect(timeout=max(patience, STALL))  # a `credential_process` may never answer
        weakref.finalize(self, _disconnect, system, os.getpid()).atexit = False
        self._system, self._s3 = system, system.s3
        self.endpoint: str = self._s3.meta.endpoint_url
        self.stall: float = self._s3.meta.config.read_timeout

    def has_same_credentials(self, other: "Connection") -> bool:
        """Whether both surely sign with the same keys. Those of a role are fetched anew for each client."""
        mine, theirs = self._s3._get_credentials(), other._s3._get_credentials()
        if any(found is None or isinstance(found, RefreshableCredentials) for found in (mine, theirs)):
            return mine is theirs
        return (mine.access_key, mine.secret_key, mine.token) == (theirs.access_key, theirs.secret_key, theirs.token)

    def request(self, method: str, params: Mapping[str, Any], receive: Receive | None, limit: float) -> dict[str, Any]:
        """Send one request, with those of the user's extra parameters that it takes. `limit` is `perform`'s."""
        system, meta = self._system, self._s3.meta
        taken = meta.service_model.operation_model(meta.method_to_api_mapping[method]).input_shape.members
        extras = {key: value for key, value in {**system.s3_additional_kwargs, **system.req_kw}.items() if key in taken}
        if "Body" in params:
            params["Body"].seek(0)
        return perform(
            system.loop, functools.partial(getattr(self._s3, method), **{**extras, **params}), receive, limit
        )


def _disconnect(system: s3fs.S3FileSystem, process: int) -> None:
    # s3fs does this too, but its objects are in cycles, so that their sockets would pile up first.
    if process == os.getpid():
        asyncio.run_coroutine_threadsafe(system.s3.close(), system.loop)


def _settings(options: Mapping[str, Any], stall: float) -> dict[str, Any]:
    """s3fs's arguments: the user's, over defaults that suit large transfers."""
    config: dict[str, Any] = {
        "connect_timeout": stall,  # urllib3 applies this one to sending too
        "read_timeout": stall,
        "max_pool_connections": 64,
        "retries": {"total_max_attempts": 1},
    }
    for name in ("request_checksum_calculation", "response_checksum_validation"):
        if f"AWS_{name.upper()}" not in os.environ:
            config[name] = "when_required"
    config |= options.get("config_kwargs") or {}
    config["s3"] = {"payload_signing_enabled": False, **(config.get("s3") or {})}
    config["http_session_cls"] = Session
    return {**options, "config_kwargs": config, "skip_instance_cache": True, "use_listings_cache": False}
