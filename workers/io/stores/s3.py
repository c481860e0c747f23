"""S3, through botocore. pyarrow's client can't follow a region, pay for requests or show headers."""

import functools
import io
import os
import re
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from workers.io.stores.base import Entry, Remote, version_of
from workers.io.stores.errors import DeniedError, LastingError, error_of
from workers.io.stores.metadata import CLIENTS_LOCK, INSTANCE_ADVICE, making_client
from workers.io.stores.ranges import Reply, open_by_ranges, stated_size

_CONNECT_SECONDS, _SILENT_SECONDS = 5, 10
_CONNECTIONS = 64
_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_SETTING = re.compile(r"AWS_(?!EC2_METADATA_DISABLED).*|.*_proxy", re.IGNORECASE)  # we set that one at times
_EXPIRED = ("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired")
_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"


class _Client(NamedTuple):
    s3: Any
    is_signed: bool


@dataclass(frozen=True)
class S3Store:
    """Its fields are the options of a URL. With no keys, each node finds its own."""

    access_key: str | None = field(default=None, repr=False)
    secret_key: str | None = field(default=None, repr=False)
    session_token: str | None = field(default=None, repr=False)
    profile: str | None = None
    region: str | None = None
    endpoint_override: str | None = None
    scheme: str = "https"
    tls_ca_file_path: str | None = None
    anonymous: bool = False
    force_virtual_addressing: bool = False
    requester_pays: bool = False
    may_ask_metadata: bool = False

    @property
    def secrets(self) -> list[str]:
        return [each for each in (self.access_key, self.secret_key, self.session_token) if each]

    @property
    def advice(self) -> str:
        paying = "" if self.requester_pays else " If the requester pays, add ?requester_pays=true to the URL."
        role = "" if self.may_ask_metadata else f" {INSTANCE_ADVICE}"
        return f"Check {_KEYS}, the keys in the URL, or the profile.{paying}{role}"

    def open(self, key: str, ahead: int = 0) -> Remote:
        return open_by_ranges(functools.partial(self._get, key), ahead, _version)

    def look(self, key: str) -> Entry | None:
        if key.partition("/")[2] and not key.endswith("/"):
            try:
                return Entry(key, stated_size(functools.partial(self._get, key)))
            except FileNotFoundError:
                pass
        try:
            with self._asking() as s3:
                request = self._listing(key)
                is_there = s3.list_objects_v2(**request, MaxKeys=1).get("Contents") or not request["Prefix"]
        except FileNotFoundError:
            return None
        return Entry(key, None) if is_there else None

    def entries(self, folder: str) -> list[Entry]:
        request, found = self._listing(folder), []
        bucket = request["Bucket"]
        try:
            with self._asking() as s3:
                if not bucket:
                    return [Entry(each["Name"], None) for each in s3.list_buckets()["Buckets"]]
                for page in s3.get_paginator("list_objects_v2").paginate(**request, Delimiter="/"):
                    found += [
                        Entry(
                            f"{bucket}/{each['Key']}",
                            each["Size"],
                            _version_of(each.get("ETag"), each.get("LastModified")),
                        )
                        for each in page.get("Contents", ())
                        if not each["Key"].endswith("/")
                    ]
                    prefixes = [each["Prefix"] for each in page.get("CommonPrefixes", ())]
                    found += [Entry(f"{bucket}/{prefix[:-1]}", None) for prefix in prefixes]
        except FileNotFoundError:
            return []
        return found

    def _listing(self, folder: str) -> dict[str, str]:
        bucket, _, prefix = folder.rstrip("/").partition("/")
        return {"Bucket": bucket, "Prefix": prefix and f"{prefix}/", **self._payer}

    @property
    def _payer(self) -> dict[str, str]:
        return {"RequestPayer": "requester"} if self.requester_pays else {}

    @contextmanager
    def _get(self, key: str, span: str | None) -> Iterator[Reply]:
        bucket, _, name = key.partition("/")
        with self._asking() as s3:
            try:
                answer = s3.get_object(
                    Bucket=bucket, Key=name, **self._payer, **({"Range": span} if span else {})
                )
            except s3.exceptions.ClientError as error:
                if (answer := error.response)["ResponseMetadata"]["HTTPStatusCode"] != 416:
                    raise
        details = answer["ResponseMetadata"]
        with closing(answer.get("Body") or io.BytesIO()) as body:
            yield Reply(details["HTTPStatusCode"], details["HTTPHeaders"], body.read)

    @contextmanager
    def _asking(self) -> Iterator[Any]:
        """Gives the client, and turns its errors into those that `with_retries` goes by."""
        from botocore import exceptions

        is_signed, settings = True, _aws_settings()
        try:
            with CLIENTS_LOCK:
                s3, is_signed = _client(self, os.getpid(), settings)
            yield s3
        except exceptions.ClientError as error:
            raise self._failure(error.response, is_signed) from None
        except (exceptions.SSOError, exceptions.TokenRetrievalError) as error:
            raise DeniedError(str(error), "Run `aws sso login` on that host.") from None
        except (exceptions.ConfigParseError, exceptions.PartialCredentialsError) as error:
            raise LastingError(str(error), "Correct that host's AWS settings.") from None
        except exceptions.ParamValidationError as error:
            raise LastingError(str(error), "Check the URL.") from None
        except exceptions.SSLError as error:
            if "CERTIFICATE_VERIFY_FAILED" not in str(error):
                raise
            raise LastingError(str(error), "Add ?tls_ca_file_path=FILE to the URL, to trust it.") from None

    def _failure(self, response: dict[str, Any], is_signed: bool) -> OSError:
        details, said = response["ResponseMetadata"], response.get("Error", {})
        status, code = details["HTTPStatusCode"], said.get("Code")
        problem = f"the store answered with status {status}, {code}: {said.get('Message') or ''}".rstrip(
            ": ."
        )
        if code in _EXPIRED:
            remedy = "Renew the credentials in ~/.aws on that host, and they are read again."
            if self.session_token:
                remedy = (
                    "Keys in the URL or in AWS_SESSION_TOKEN can't be refreshed. Renew them and make the "
                    "Dataset again, or remove them and use a profile or a role, whose tokens are refreshed."
                )
            return DeniedError(f"the session token has expired ({code})", remedy)
        error = error_of(status, details["HTTPHeaders"], problem)
        if isinstance(error, PermissionError) and not (is_signed or self.anonymous):
            if self.may_ask_metadata:  # whose service may have been busy
                _client.cache_clear()
            lacking = f" for the profile {self.profile!r}" if self.profile else ""
            role = "Or give the machine a role." if self.may_ask_metadata else INSTANCE_ADVICE
            remedy = f"Set {_KEYS}, or put a profile in ~/.aws on every node. {role}"
            return DeniedError(f"no credentials were found there{lacking}, and {problem}", remedy)
        return error


def _version(reply: Reply) -> int:
    modified = reply.headers.get("last-modified")
    return _version_of(reply.headers.get("etag"), parsedate_to_datetime(modified) if modified else None)


def _version_of(tag: str | None, modified: datetime | None) -> int:
    """In the form that pyarrow's client gives, so that a file has one version however it is reached."""
    marks = [tag, modified and f"{modified:%Y-%m-%dT%H:%M:%SZ}"]
    return version_of(*(str(mark.encode()) for mark in marks if mark))


def _aws_settings() -> tuple[object, ...]:
    """What botocore reads just once. When that changes, as when keys are renewed, a new client is made."""
    names = sorted(name for name in os.environ if _SETTING.fullmatch(name))
    paths = [os.path.expanduser(os.environ.get(name, default)) for name, default in _FILES.items()]
    times = [os.stat(path).st_mtime_ns if os.path.exists(path) else None for path in paths]
    return *((name, os.environ.get(name)) for name in names), *paths, *times


@functools.lru_cache(maxsize=16)  # counted, since each keeps sockets open
def _client(store: S3Store, process: int, settings: tuple[object, ...]) -> _Client:
    with making_client(store.may_ask_metadata):
        return _new_client(store)


def _new_client(store: S3Store) -> _Client:
    import botocore.config
    import botocore.session

    # A node that lacks the trainer's profile goes by its own settings.
    session = botocore.session.Session({"profile": (None, None, None, None)})
    profiles = (store.profile, os.environ.get("AWS_PROFILE"), os.environ.get("AWS_DEFAULT_PROFILE"))
    if profile := next((each for each in profiles if each in session.available_profiles), None):
        session.set_config_variable("profile", profile)
    if store.access_key:
        session.set_credentials(store.access_key, store.secret_key, store.session_token)
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_time)
    is_signed = not store.anonymous and session.get_credentials() is not None
    config = botocore.config.Config(
        signature_version=None if is_signed else botocore.UNSIGNED,
        connect_timeout=_CONNECT_SECONDS,
        read_timeout=_SILENT_SECONDS,
        max_pool_connections=_CONNECTIONS,
        retries={"mode": "standard", "total_max_attempts": 1},
        s3={"addressing_style": "virtual"} if store.force_virtual_addressing else None,
        response_checksum_validation="when_required",  # some servers send the whole file's with a part
    )
    endpoint = store.endpoint_override
    trusted = store.tls_ca_file_path or session.get_config_variable("ca_bundle")
    s3 = session.create_client(
        "s3",
        region_name=store.region or session.get_config_variable("region") or "us-east-1",
        endpoint_url=f"{store.scheme}://{endpoint}" if endpoint and "://" not in endpoint else endpoint,
        use_ssl=store.scheme != "http",
        verify=trusted or os.environ.get("REQUESTS_CA_BUNDLE") or ssl.get_default_verify_paths().cafile,
        config=config,
    )
    return _Client(s3, is_signed)


def _time(value: Any) -> datetime:
    """botocore's own parser would take most of the time of a listing."""
    from botocore.utils import parse_timestamp

    try:
        return parsedate_to_datetime(value) if "," in value else datetime.fromisoformat(value)
    except (ValueError, TypeError):
        parsed: datetime = parse_timestamp(value)
        return parsed
