"""Finds the store of a URL, with the credentials in the URL or in this process's environment."""

import functools
import hashlib
import os
import pickle
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, unquote

from workers.common.errors import ConfigError, suggest
from workers.io.stores.base import Store, Url
from workers.io.stores.filesystems import ArrowStore, FsspecStore, secrets_in
from workers.io.stores.metadata import INSTANCE_ADVICE, uses_instance
from workers.io.stores.s3 import S3Store
from workers.io.stores.urls import Parts, split_url, without_credentials

_S3_VARIABLES = {
    "access_key": ("AWS_ACCESS_KEY_ID",),
    "secret_key": ("AWS_SECRET_ACCESS_KEY",),
    "session_token": ("AWS_SESSION_TOKEN",),
    "profile": ("AWS_PROFILE", "AWS_DEFAULT_PROFILE"),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "endpoint_override": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
}
_S3_FLAGS = ("anonymous", "force_virtual_addressing", "requester_pays")
_S3_OPTIONS = (
    *(name for name in _S3_VARIABLES if name != "profile"),
    *_S3_FLAGS,
    "scheme",
    "tls_ca_file_path",
)
_GCS_OPTIONS = ("anonymous", "endpoint_override", "scheme", "project_id")
_GCS_DEFAULT_CREDENTIALS = "~/.config/gcloud/application_default_credentials.json"
_CONNECT_SECONDS, _SILENT_SECONDS = 5, 10


def url_of(text: str) -> Url:
    parts = split_url(text)
    assert parts is not None
    shown = f"{parts.scheme}://{parts.path}"
    if parts.scheme in ("http", "https"):
        from workers.io.stores.http import HttpStore

        # Files may differ in their queries alone.
        mark = "#" + hashlib.blake2b(parts.query.encode(), digest_size=4).hexdigest() if parts.query else ""
        return Url(shown + mark, HttpStore(parts.scheme, parts.user, parts.query), parts.path)
    if parts.scheme in ("s3", "s3a"):
        return Url(shown, _s3(parts), parts.path)
    if parts.scheme in ("gs", "gcs"):
        return Url(shown, _gcs(parts), parts.path)
    try:
        import fsspec

        filesystem, key = fsspec.core.url_to_fs(text)
    except Exception as error:
        cause = without_credentials(str(error), [parts.user.partition(":")[2]])
        raise ConfigError(
            f"files has a {parts.scheme}:// URL, which can't be opened: {cause}. Schemes other than s3, gs, "
            "http and https need fsspec, and its package for that store."
        ) from None
    key = _with_slash_of(text, key)
    return Url(without_credentials(f"{parts.scheme}://{key}"), _given(filesystem), key)


def urls_in(filesystem: Any) -> Callable[[str], Url]:
    """For the paths of a pyarrow or fsspec filesystem, with or without their scheme."""
    # pyarrow's wrapper would read through fsspec's buffered files, one range at a time.
    filesystem = getattr(getattr(filesystem, "handler", None), "fs", filesystem)
    store = _given(filesystem)

    def url(path: str) -> Url:
        if isinstance(store, ArrowStore):
            key = parts.path if (parts := split_url(path)) else path
            return Url(f"{filesystem.type_name}://{key}", store, key)
        key = _with_slash_of(path, filesystem._strip_protocol(path))
        if split_url(key):  # fsspec's HTTP takes whole URLs
            return Url(without_credentials(key), store, key)
        protocol = filesystem.protocol
        return Url(f"{protocol if isinstance(protocol, str) else protocol[0]}://{key}", store, key)

    return url


def _with_slash_of(path: str, key: str) -> str:
    """fsspec drops a last slash, which makes a glob match only folders."""
    return key + "/" if path.endswith("/") and re.search(r"[*?[]", key) and not key.endswith("/") else key


def _given(filesystem: Any) -> Store:
    is_arrows = hasattr(filesystem, "open_input_file")
    if not is_arrows and not hasattr(filesystem, "cat_file"):
        raise ConfigError(
            f"filesystem is a {type(filesystem).__name__}. Give one of pyarrow.fs or of fsspec, or leave it "
            "out."
        )
    if getattr(filesystem, "protocol", None) == "hf":
        return _hub(filesystem)
    try:
        pickled = pickle.dumps(functools.partial(_itself, filesystem))
    except Exception as error:
        raise ConfigError(
            f"filesystem can't be pickled ({type(error).__name__}), and workers need a copy. Define its "
            "class in a module, and make its connections when they are first used."
        ) from None
    if not is_arrows:
        return FsspecStore(pickled, tuple(secrets_in(filesystem.storage_options)), may_ask_metadata=True)
    arguments = getattr(filesystem, "base_fs", filesystem).__reduce__()[1]
    secrets = tuple(secrets_in(arguments))
    is_anonymous = any(isinstance(each, dict) and each.get("anonymous") for each in arguments)
    return ArrowStore(pickled, secrets, may_ask_metadata=not (secrets or is_anonymous))


def _hub(filesystem: Any) -> Store:
    from workers.io.stores.hub import HubStore

    # Its own pickle holds its listings, and not the endpoint that HF_ENDPOINT gave it.
    options = filesystem.storage_options | {"endpoint": filesystem.endpoint}
    kind: Callable[..., Any] = type(filesystem)
    recipe = pickle.dumps(functools.partial(kind, **options))
    advice = "Set HF_TOKEN on every node, to a token that may read it."
    return HubStore(recipe, tuple(secrets_in(options)), False, advice)


def _itself(filesystem: Any) -> Any:
    return filesystem


def _s3(parts: Parts) -> Store:
    options = _options(parts, _S3_OPTIONS)
    if parts.user and not options.get("anonymous"):
        options["access_key"], _, options["secret_key"] = map(unquote, parts.user.partition(":"))
    has_own_keys = "access_key" in options or options.get("anonymous")
    for name, variables in _S3_VARIABLES.items():
        values = [value for variable in variables if (value := os.environ.get(variable, "").strip())]
        if values and (name in ("profile", "region", "endpoint_override") or not has_own_keys):
            options.setdefault(name, values[0])
    if bool(options.get("access_key")) != bool(options.get("secret_key")):
        raise ConfigError(
            "files has an s3:// URL with only one of its two keys. Set both AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or neither."
        )
    return S3Store(**options, may_ask_metadata=uses_instance())


def _make_s3(bucket: str, options: dict[str, Any]) -> Any:
    """The pickles of b43a76d and earlier name this."""
    from pyarrow import fs

    if "region" not in options:
        region = "us-east-1" if "endpoint_override" in options else fs.resolve_s3_region(bucket)
        options = options | {"region": region}
    once = fs.AwsStandardS3RetryStrategy(max_attempts=1)
    return fs.S3FileSystem(
        **options, connect_timeout=_CONNECT_SECONDS, request_timeout=_SILENT_SECONDS, retry_strategy=once
    )


def _gcs(parts: Parts) -> Store:
    options = _options(parts, _GCS_OPTIONS)
    default_key_file = os.path.expanduser(_GCS_DEFAULT_CREDENTIALS)
    key_file = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or default_key_file
    # With no file of credentials, Google's library would ask the metadata service.
    options.setdefault("anonymous", not (os.path.exists(key_file) or uses_instance()))
    advice = f"Set GOOGLE_APPLICATION_CREDENTIALS on every node. {INSTANCE_ADVICE}"
    return ArrowStore(pickle.dumps(functools.partial(_make_gcs, options)), (), False, advice)


def _make_gcs(options: dict[str, Any]) -> Any:
    from pyarrow import fs

    return fs.GcsFileSystem(**options, retry_time_limit=timedelta(seconds=1))  # by default, 15 minutes


def _options(parts: Parts, known: tuple[str, ...]) -> dict[str, Any]:
    options: dict[str, Any] = {"anonymous": True} if parts.user == "anonymous" else {}
    for name, value in parse_qsl(parts.query.replace("+", "%2B")):
        if name not in known:
            advice = suggest(name, known)
            raise ConfigError(f"files has a {parts.scheme}:// URL with an unknown option. {advice}")
        options[name] = value.lower() in ("1", "true") if name in _S3_FLAGS else value
    return options
