"""S3's regions, profiles, tokens, proxies and certificates, on mocks. test_stores.py has a real server."""

import json
import pickle
import re
import shutil
import ssl
from datetime import UTC, datetime, timedelta

import pytest

from loader import DataError, Dataset, Loader
from tests.helpers import run
from tests.stores import Front, files_in, s3_at
from workers.io.files import open_file

URL = "s3://data/a"


@pytest.fixture
def front(tmp_path, monkeypatch):
    """`refusal` is asked about each request."""
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a").write_text('{"x": 7}')
    (tmp_path / ".aws").mkdir()
    front = Front(lambda request: front.refusal(request) or files_in(tmp_path)(request))
    front.refusal = lambda request: None
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{front.address}")
    with front:
        yield front


@pytest.fixture
def keys(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "KEYID")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")


def error(status, code, region="", **headers):
    body = f"<Error><Code>{code}</Code><Message>No.</Message><Region>{region}</Region></Error>".encode()
    return status, {name.replace("_", "-"): value for name, value in headers.items()}, body


def signer(request):
    """The key and the region."""
    found = re.search(r"Credential=(\w+)/[0-9]+/([\w-]+)/", request.headers.get("Authorization", ""))
    return found and found.groups()


def only_for(key, region="us-east-1"):
    return lambda request: None if signer(request) == (key, region) else error(403, "AccessDenied")


def expiring(token):
    return lambda request: (
        error(400, "ExpiredToken") if request.headers["X-Amz-Security-Token"] == token else None
    )


def value(data):
    (batch,) = Loader(data, 1, workers=0, timeout=30)
    return batch["x"][0]


@pytest.mark.parametrize(
    ("status", "code"), [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")]
)
def test_a_bucket_is_followed_to_its_region_once(front, keys, monkeypatch, status, code):
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    regions = []

    def refusal(request):
        regions.append(signer(request)[1])
        return regions[-1] != "eu-west-1" and error(
            status, code, "eu-west-1", x_amz_bucket_region="eu-west-1"
        )

    front.refusal = refusal
    assert value(Dataset(URL)) == 7 and regions.count("us-west-2") == 1


def test_a_profile_gives_the_keys_the_region_and_the_endpoint(front, tmp_path, monkeypatch):
    (tmp_path / ".aws/config").write_text(
        f"[profile lab]\nregion = eu-north-1\nendpoint_url = http://{front.address}\n"
        "aws_access_key_id = LAB\naws_secret_access_key = secret\n"
    )
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    # Were the profile's endpoint passed over, the request would still go no further than the mock.
    monkeypatch.setenv("HTTPS_PROXY", f"http://{front.address}")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    front.refusal = only_for("LAB", "eu-north-1")
    pickled = pickle.dumps(Dataset(URL))
    monkeypatch.delenv("AWS_PROFILE")  # as on another node
    assert value(pickle.loads(pickled)) == 7


def test_a_node_that_lacks_the_profile_uses_its_own_credentials(front, tmp_path, monkeypatch):
    (tmp_path / ".aws/credentials").write_text("[default]\naws_access_key_id=NODE\naws_secret_access_key=s")
    monkeypatch.setenv("AWS_PROFILE", "laptop")
    front.refusal = only_for("NODE")
    assert value(Dataset(URL)) == 7


def test_a_proxy_is_used_unless_no_proxy_names_the_host(front, keys, tmp_path, monkeypatch):
    with Front(files_in(tmp_path)) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"http://{proxy.address}")
        assert value(Dataset(URL)) == 7 and front.requests == []
        assert set(proxy.requests) == {f"GET http://{front.address}/data/a"}
        proxy.requests.clear()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert value(Dataset(URL)) == 7 and proxy.requests == []


def test_a_denial_offers_requester_pays_which_then_holds_for_reading_and_listing(front, keys):
    def refusal(request):
        if request.headers["x-amz-request-payer"] != "requester":
            return error(403, "AccessDenied")
        listing = b"<ListBucketResult><Contents><Key>a</Key><Size>8</Size></Contents></ListBucketResult>"
        return "list-type" in request.path and (200, {}, listing)

    front.refusal = refusal
    with pytest.raises(DataError, match=r"add \?requester_pays=true to the URL"):
        Dataset("s3://data")
    assert value(Dataset("s3://data?requester_pays=true")) == 7


def test_an_expired_token_is_named_at_once_and_not_shown(front, keys, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "stale-token")
    front.refusal = expiring("stale-token")
    with pytest.raises(DataError, match=r"session token has expired .* Renew them and make the") as caught:
        Dataset(URL)
    assert len(front.requests) == 1 and "stale-token" not in str(caught.value)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "new-token")
    assert value(Dataset(URL)) == 7


def test_credentials_that_are_renewed_in_their_file_are_read_again(front, tmp_path):
    lines = "[default]\naws_access_key_id = A\naws_secret_access_key = s\naws_session_token = {}\n"
    (tmp_path / ".aws/credentials").write_text(lines.format("first"))
    data = Dataset(URL)
    assert value(data) == 7
    front.refusal = expiring("first")
    with pytest.raises(DataError, match=r"token has expired .* Renew the credentials in ~/.aws"):
        value(data)
    (tmp_path / ".aws/credentials").write_text(lines.format("second"))
    assert value(data) == 7


def test_a_profiles_token_is_refreshed_before_it_expires(front, tmp_path):
    def issue(token, minutes):
        ends = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()
        keys = {"AccessKeyId": "A", "SecretAccessKey": "s", "SessionToken": token, "Expiration": ends}
        (tmp_path / "issued").write_text(json.dumps({"Version": 1} | keys))

    (tmp_path / ".aws/config").write_text(f"[default]\ncredential_process = cat {tmp_path}/issued\n")
    issue("first", 2)
    data = Dataset(URL)
    assert value(data) == 7
    issue("second", 60)
    front.refusal = expiring("first")
    assert value(data) == 7


def test_with_no_credentials_a_public_bucket_is_read_and_a_denial_says_how_to_use_the_role(
    front, monkeypatch
):
    def metadata_service(request):
        keys = {
            "AccessKeyId": "ROLE",
            "SecretAccessKey": "s",
            "Token": "t",
            "Expiration": "2999-01-01T00:00:00Z",
        }
        return 200, {}, json.dumps(keys).encode() if request.path.endswith("/trainer") else b"trainer"

    with Front(metadata_service) as metadata:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://{metadata.address}")
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        assert value(Dataset(URL)) == 7
        front.refusal = only_for("ROLE")
        with pytest.raises(
            DataError, match=r"no credentials were found .* SHARDLOADER_INSTANCE_CREDENTIALS=1"
        ):
            Dataset(URL)
        assert metadata.requests == []
        monkeypatch.setenv("SHARDLOADER_INSTANCE_CREDENTIALS", "1")
        assert value(Dataset(URL)) == 7


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_a_servers_own_certificate_is_refused_until_its_file_is_given(tmp_path, keys):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a").write_text('{"x": 7}')
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out ca -subj /CN=test -addext"
    run([*command.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path)
    front, context = Front(files_in(tmp_path)), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca", tmp_path / "key")
    front.socket = context.wrap_socket(front.socket, server_side=True)
    with front:
        url = f"{URL}?endpoint_override={front.address}"
        with pytest.raises(DataError, match=r"Add \?tls_ca_file_path=FILE"):
            Dataset(url)
        assert value(Dataset(f"{url}&tls_ca_file_path={tmp_path}/ca")) == 7


def test_an_index_that_was_made_through_pyarrow_still_holds(front, keys):
    stamps = []
    for data in (Dataset(URL), Dataset("data/a", filesystem=s3_at(front.address))):
        with open_file(data._op.paths[0]) as file:
            stamps.append(file.stamp)
    assert stamps[0] == stamps[1] and stamps[0].version
