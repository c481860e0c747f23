"""Tokens, TLS and limits, tried with plain `pyarrow.flight`, and a service that comes back changed."""

import gc
import itertools
import json
import os
import pickle
import re
import shutil
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from pyarrow import flight

from loader import ConfigError, Dataset, Loader, StateError, WorkerError, connect, serve
from loader.flight.client.address import ServiceAddress
from loader.flight.client.feed import Feed
from loader.flight.server.guards import MOST_CALLS_AT_ONCE, MOST_TASKS_OF_A_HOST, Limits
from loader.serving.config import read_service
from tests.cluster import running_cluster
from tests.helpers import ROOT, digests, python_command, run
from tests.loader.outside import held
from tests.loader.outside.conftest import make_certificate
from tests.loader.outside.held import TOKEN
from tests.loader.service.conftest import Service, command, write_config
from tests.remote import Remote, take

needs_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")

REQUEST = {"version": 1, "service": "guarded", "loader": "train"}


def bearing(token=TOKEN):
    return flight.FlightCallOptions(timeout=20, headers=[(b"authorization", f"Bearer {token}".encode())])


@pytest.fixture(scope="module")
def served(server):
    service = server("guarded").start(
        "{'train': held.loaders(folder)['mixed'], **held.loaders(folder, 'table')}"
    )
    yield service
    service.stop()


@pytest.fixture
def client(served):
    """Meanwhile another trainer is in the middle of an epoch, which must come out right."""
    with flight.connect(f"grpc://{served.address}") as plain, served.connect("train", prefetch=1) as other:
        batches = other.forever()
        seen = take(batches, 3)
        yield plain
        assert seen + take(batches, 60) == take(served.alone("mixed").forever(), 63)
        assert other.stats()["retries"] == 0


@pytest.mark.ray
def test_the_manuals_plain_client_gets_the_batches_without_importing_us(served):
    (script,) = re.findall(
        r"^```py\n(.*?)^```", (ROOT / "docs/protocol.md").read_text(), re.DOTALL | re.MULTILINE
    )
    script = script.replace("localhost:8815", served.address)
    script = script.replace('"service": "tokens"', '"service": "guarded"')
    script += "import sys; assert 'loader' not in sys.modules\n"
    printed = run(
        python_command(script + "print(json.dumps(state))"), SHARDLOADER_SERVICE_TOKEN=TOKEN
    ).splitlines()
    alone = served.alone("mixed", batch_size=32, rank=0, world_size=2)
    steps = itertools.islice(alone.forever(), 10)
    assert printed[:-1] == [f"{b.epoch} {b.step} {b['tokens'].shape} {b['tokens'].sum()}" for b in steps]
    assert json.loads(printed[-1]) == alone.state_dict()


@pytest.mark.ray
def test_every_call_needs_the_token(served, client):
    body = json.dumps(REQUEST).encode()

    def exchange(options):
        writer, reader = client.do_exchange(flight.FlightDescriptor.for_command(body), options)
        with writer:
            return reader.read_chunk()

    calls = [
        lambda options: list(client.do_action(("ping", b'{"version": 1, "service": "guarded"}'), options)),
        lambda options: client.do_get(flight.Ticket(body), options).read_chunk(),
        exchange,
        lambda options: client.list_actions(options),
    ]
    for call in calls:
        assert call(bearing())
        for options in (None, bearing(TOKEN[:-1]), bearing(TOKEN + "x"), bearing("")):
            with pytest.raises(flight.FlightUnauthenticatedError):
                call(options)
    with pytest.raises(ConfigError, match="refuses the token") as raised:
        served.connect("train", token=TOKEN.upper())
    assert TOKEN.upper() not in str(raised.value)


@pytest.mark.ray
def test_a_malformed_or_excessive_request_is_refused(served, client):
    state = served.alone("mixed").state_dict()
    for change, message in [
        (b"", "isn't JSON"),
        (b"\x80\x04cos\nsystem\n.", "isn't JSON"),
        (b"[" * 100_000, "isn't JSON"),
        (b"[]", "top level"),
        (b" " * (5 << 20), "the limit is 4,194,304"),
        ({"version": 2}, "Upgrade shardloader"),
        ({"service": "other"}, "is 'guarded', not 'other'"),
        ({"loader": "../../etc/passwd"}, "has no loader"),
        ({"files": "/etc/passwd"}, "wrong at files"),
        ({"rank": "0"}, "wrong at rank"),
        ({"rank": 2}, "There is no rank 2"),
        ({"world_size": 2**40}, "wrong at world_size"),
        ({"job": "x" * 10_000}, "wrong at job"),
        ({"options": {"dataset": {"files": "/etc"}}}, "can't be overridden"),
        ({"options": {"collate": "os.system"}}, "can't be overridden"),
        ({"options": {"seed": "1"}}, "seed is '1'"),
        ({"options": {"batching": {"eval": {}}}}, "Give a class and its arguments"),
        ({"options": {"batching": {"Packed": {"field": "tokens", "length": 2**30}}}}, "packs up to"),
        ({"options": {"batch_size": 2**40}}, "rows in all"),
        ({"options": {"batch_size": 2**20}}, "sends up to"),
        ({"state": {"version": 4}}, "not a loader's state"),
        ({"state": state | {"consumed": 10**9}}, "outside the data"),
    ]:
        body = change if isinstance(change, bytes) else json.dumps(REQUEST | change).encode()
        for call in (
            lambda body: list(client.do_action(("describe", body), bearing())),
            lambda body: client.do_get(flight.Ticket(body), bearing()).read_all(),
        ):
            with pytest.raises(flight.FlightServerError, match=message):
                call(body)
    for action, change, message in [
        ("run", {}, "no action 'run'"),
        ("plan", {"question": "advanced", "number": 2**60}, "plans up to"),
        ("heartbeat", {}, "is wrong at"),
    ]:
        with pytest.raises(flight.FlightServerError, match=message):
            list(client.do_action((action, json.dumps(REQUEST | change).encode()), bearing()))
    with pytest.raises(flight.FlightServerError, match="share must be"):
        client.do_get(flight.Ticket(json.dumps(REQUEST | {"share": [0, 0, 0]})), bearing()).read_all()


@pytest.mark.ray
def test_a_connection_that_calls_too_often_is_refused_and_others_are_not(served, client):
    with pytest.raises(flight.FlightUnavailableError, match="Slow down"):
        for _ in range(50 * MOST_CALLS_AT_ONCE):
            list(client.do_action(("ping", b'{"version": 1, "service": "guarded"}'), bearing()))
    assert digests(served.connect("table")) == digests(served.alone("table"))


def test_a_host_has_only_its_share_of_an_endpoints_tasks():
    limits = Limits()
    releases = [limits.admit_task(f"ipv4:10.0.0.1:{port}") for port in range(MOST_TASKS_OF_A_HOST)]
    with pytest.raises(flight.FlightUnavailableError, match="of one host's"):
        limits.admit_task("ipv4:10.0.0.1:9")
    limits.admit_task("ipv4:10.0.0.2:9")
    releases[0]()
    limits.admit_task("ipv4:10.0.0.1:9")


@pytest.mark.ray
def test_a_paused_trainers_session_is_closed_and_goes_on_later(served):
    """In the service's own process, where the time can be shortened."""
    served.process.do(
        """if True:
        import pickle
        from loader.cluster import admin
        from loader.flight.server import held as holding, requests, sending
        sending.IDLE_SECONDS, opened = 0.0001, []
        loader = holding.HeldLoader(admin._ask("guarded", "spec"), "train")
        ticket = requests.Ticket(**request, share=[1, 3, 5], steps=20)
        sender, steps = sending.Sender(lambda: opened.append(1) or loader, ticket, lambda: int), []
        for sent in sender.messages():
            steps += [each["state"] for each in __import__("json").loads(sent.message.metadata)["steps"]]
            time.sleep(0.4)
        """,
        request=REQUEST,
    )
    steps, opened = served.process.get("steps, len(opened)")
    alone = served.alone("mixed")
    expected = [
        alone.state_dict()
        for number, _ in zip(range(34), alone.forever(), strict=False)
        if 1 <= number % 5 <= 3
    ]
    assert [state | each for state, each in zip(expected, steps, strict=False)] == expected[:20] and len(
        steps
    ) == 20
    assert opened > 1


@pytest.mark.ray
def test_the_token_is_in_no_log_status_or_message(served, client):
    with pytest.raises(flight.FlightError):
        list(client.do_action(("describe", b"{}"), bearing()))
    shown = command("status", "guarded")
    assert served.address in shown.stdout and TOKEN not in shown.stdout + json.dumps(served.status())
    folder = Path(served.process.get("str(__import__('loader').cluster.connect.CONNECTION.local_ray.folder)"))
    logs = [path for path in folder.rglob("*") if path.is_file()]
    assert len(logs) > 10 and not [path for path in logs if TOKEN.encode() in path.read_bytes()]


@pytest.mark.ray
def test_trainers_wait_for_a_stopped_service_and_say_what_has_changed(server, caplog, monkeypatch):
    monkeypatch.setattr("loader.flight.client.calls._WARNING_SECONDS", 0.2)
    service, holding = (
        server("again"),
        "{{'train': Loader(held.arguments(folder)['mixed']['dataset']{}, 8, {})}}",
    )
    service.start(holding.format(".map(held.with_noise)", "shuffle=True"), workers=1)
    trainers = [service.connect("train", prefetch=1, timeout=60) for _ in range(3)]
    patient, changed, other_data = (each.forever() for each in trainers)
    impatient = service.connect("train", timeout=1)
    seen, _, _ = (take(batches, 3) for batches in (patient, changed, other_data))
    service.stop()
    assert trainers[0].state_dict()["consumed"] == 24
    with pytest.raises(WorkerError, match=r"again has not answered in 1 s.*raise timeout"):
        len(impatient)
    assert caplog.text.count("again doesn't answer") == 1 and "answers again" not in caplog.text

    service.start(
        holding.format(".map(held.with_object)", "shuffle=True, seed=3"), service.address, workers=1
    )
    with pytest.raises(
        StateError, match=r"seed was 0, and is 3;.* field 'thing' was absent.* the code of \S*with_noise"
    ):
        take(changed, 500)
    service.stop()
    service.start(
        holding.format(".select(range(149, -1, -1)).map(held.with_noise)", "shuffle=True"),
        service.address,
        workers=1,
    )
    with pytest.raises(StateError, match="than when this loader connected: it began on other data"):
        take(other_data, 500)
    service.stop()

    options = {"workers": 1, "listen": service.address, "token": TOKEN}
    again = holding.format(".map(held.with_noise)", "shuffle=True")
    service.process.begin(
        f"time.sleep(1) or globals().update(service=serve(name, loaders={again}, **options))", options=options
    )
    data = service.arguments["mixed"]["dataset"].map(held.with_noise)
    assert seen + take(patient, 500) == take(Loader(data, 8, shuffle=True, workers=0).forever(), 503)
    assert "again answers again" in caplog.text
    service.process.result()
    service.stop()


@pytest.mark.ray
def test_a_url_with_tls_for_a_service_with_none_is_refused_without_waiting(served):
    with pytest.raises(ConfigError, match=r"answers without TLS\. Begin the URL with grpc://"):
        connect(served.url.replace("grpc", "grpc+tls"), "train", token=TOKEN)


@pytest.mark.parametrize("address", ["127.0.0.1:8815/corpus", "grpc://secret@127.0.0.1:8815/corpus"])
def test_an_address_in_place_of_a_name_is_told_apart(address):
    shown = command("status", address)
    assert "looks like an address" in shown.stderr and "secret" not in shown.stderr
    with pytest.raises(ConfigError, match="grpc://HOST:PORT/NAME"):
        connect(address.removeprefix("grpc://"), "train")


@pytest.mark.ray
def test_a_feed_that_failed_frees_its_connection_with_no_collection_of_cycles(served, cleanup):
    address = ServiceAddress.parsed(served.url, "not-the-token-of-this-service", None)

    def threads_after(failures):
        for _ in range(failures):
            with pytest.raises(ConfigError, match="refuses the token"):
                Feed(address, address.head, b"{}", None, None).take(20)
        return len(os.listdir("/proc/self/task"))

    gc.disable()
    cleanup(ExitStack()).callback(gc.enable)
    before = threads_after(1)
    assert threads_after(30) < before + 15


@needs_openssl
@pytest.mark.ray
def test_tls_needs_a_certificate_that_the_trainer_trusts(server, tmp_path, monkeypatch):
    ours, other = make_certificate(tmp_path / "ours"), make_certificate(tmp_path / "other")
    service = server("secure").start("held.loaders(folder, 'mixed')", "localhost:0", workers=1, **ours)
    assert service.url.startswith("grpc+tls://localhost:")
    assert digests(service.connect("mixed", tls_ca=ours["tls_certificate"])) == digests(
        service.alone("mixed")
    )
    for url, roots in [
        (service.url, other["tls_certificate"]),
        (service.url, None),
        (service.url.replace("localhost", "127.0.0.1"), ours["tls_certificate"]),
        (service.url.replace("+tls", ""), None),
    ]:
        with pytest.raises(WorkerError, match="scheme and tls_ca"):
            connect(url, "mixed", token=TOKEN, tls_ca=roots, timeout=0.3)
    monkeypatch.setenv("SSL_CERT_FILE", str(ours["tls_certificate"]))
    assert len(service.connect("mixed"))

    with pytest.raises(ConfigError, match="can't listen on localhost"):
        server("second").start("{}", service.address, workers=1)
    service.process.do("from loader.cluster import names; running = names.services()")
    assert "second" not in service.process.get("running")
    service.stop()
    assert "secure" not in service.process.get("names.services()")


@needs_openssl
def test_a_service_listens_only_with_a_token_and_beyond_loopback_with_tls(tmp_path, monkeypatch):
    tls, other = make_certificate(tmp_path), make_certificate(tmp_path / "other")
    loader = Loader(Dataset.from_arrays([1]), 1, rank=0)
    for options, message in [
        ({"listen": "127.0.0.1:1"}, "need a token"),
        ({"listen": "127.0.0.1:1", "token": "short"}, "16 to 1,024"),
        ({"listen": "8815"}, "Give HOST:PORT"),
        ({"listen": "grpc://localhost:1"}, "Give HOST:PORT"),
        ({"listen": "0.0.0.0:1", "token": TOKEN}, "without TLS"),
        ({"listen": "[::]:1", "token": TOKEN, "allow_plaintext": "no"}, "True or False"),
        ({"listen": "localhost.example:1", "token": TOKEN}, "without TLS"),
        ({"token": TOKEN}, "Give listen too"),
        ({"listen": "0.0.0.0:1", "tls_key": tls["tls_key"]}, "without tls_certificate"),
        ({"listen": "0.0.0.0:1", **tls, "tls_key": other["tls_key"]}, "its own key"),
        ({"listen": "0.0.0.0:1", **tls, "tls_key": tmp_path / "none"}, "can't be read"),
        ({"listen": "0.0.0.0:1", **tls, "tls_key": tls["tls_key"].read_text()}, "Give the file's path"),
        ({"workers": {"mx": 2}}, "Did you mean 'max'"),
        ({"loaders": {"train": loader}}, "rank=0, which a service doesn't hold"),
        ({"loaders": {"train": loader.dataset}}, "has a Dataset under 'train'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            serve("refused", **options)
    config = write_config(
        tmp_path, name="a", listen="0.0.0.0:1", tls_certificate="tls.crt", tls_key="tls.key"
    )
    monkeypatch.setenv("SHARDLOADER_SERVICE_TOKEN", TOKEN)
    spec = read_service(config)
    assert spec.listen.tls[1] == tls["tls_key"].read_bytes() and spec == read_service(config)
    assert TOKEN.encode() not in pickle.dumps(spec) and "BEGIN" not in repr(spec)
    with pytest.raises(ConfigError, match="can't hold the token") as raised:
        read_service(write_config(tmp_path, name="b", token=TOKEN))
    assert TOKEN not in str(raised.value)


@pytest.mark.parametrize(
    "url", ["http://a:1/b", "grpc://a/b", "grpc://a:1", f"grpc://{TOKEN}@a:1/b", f"grpc://a:1/b?t={TOKEN}"]
)
def test_a_wrong_url_is_refused_without_being_shown(url):
    with pytest.raises(ConfigError, match="HOST:PORT/NAME") as raised:
        connect(url, "train", token=TOKEN)
    assert TOKEN not in str(raised.value)


@pytest.mark.ray
def test_a_large_service_outlives_its_starter_its_manager_and_its_endpoint(cleanup):
    cluster, values = cleanup(running_cluster(1)), np.arange(100_000)
    with Remote(**cluster) as starter, socket.create_server(("127.0.0.1", 0)) as free:
        options = {"workers": 1, "listen": f"127.0.0.1:{free.getsockname()[1]}", "token": TOKEN}
        free.close()
        url = starter.get(
            "serve('big', loaders={'a': Loader(Dataset.from_arrays(x), 9)}, **options).url",
            x=values,
            options=options,
        )
    service = Service("big", cluster)
    cleanup(service.admin)
    batches = cleanup(connect(url, "a", token=TOKEN, prefetch=1)).forever()
    seen = take(batches, 5)
    for pid in (service.status()["endpoints"][0]["pid"], service.manager_pid()):
        os.kill(pid, signal.SIGKILL)
    assert seen + take(batches, 200) == take(Loader(Dataset.from_arrays(values), 9, workers=0).forever(), 205)
    assert service.status()["loaders"] == ["a"]
