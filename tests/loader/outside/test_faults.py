"""A head, two worker nodes and four outside trainers, each in a network of its own, with TLS between them."""

import itertools
import shutil
import signal
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from loader import Loader
from tests.cluster import join, processes_of_node, running_cluster
from tests.helpers import eventually, frozen, run
from tests.loader.outside import held
from tests.loader.outside.conftest import make_certificate
from tests.loader.service.test_losing_nodes import kill_all
from tests.network import needs_network_namespace, switched_hosts
from tests.remote import Remote, take

pytestmark = [
    pytest.mark.ray,
    needs_network_namespace,
    pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate"),
]

ADDRESSES = [f"10.99.2.{number}" for number in range(1, 8)]
HEAD, NODES, TRAINERS = 0, (1, 2), range(3, 7)
URL = f"grpc+tls://{ADDRESSES[HEAD]}:8815/main"
NAMES = ("noisy", "table", "stream")
OPTIONS = {"noisy": {"last_batch": "roll_over"}, "table": {"lanes": 4, "shuffle_window": 20}, "stream": {}}
STEPS = 80  # more than a trainer can have in hand


class Site:
    def __init__(self, folder, hosts, cleanup):
        self.hosts, self._cleanup = hosts, cleanup
        self._folder, self._tls = held.write_data(folder / "data"), make_certificate(folder, ADDRESSES[HEAD])
        self._running = cleanup(ExitStack())
        self.trainers, self._expected = [None] * 4, []
        for rank in range(4):
            given = {name: held.arguments(self._folder)[name] | OPTIONS[name] for name in NAMES}
            self._expected.append(
                [Loader(**each, rank=rank, world_size=4, workers=0).forever() for each in given.values()]
            )

    def start_cluster(self):
        settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "TEST_HEAD_IP": ADDRESSES[HEAD]}
        self.cluster = self._running.enter_context(running_cluster(0, network=self.hosts[HEAD], **settings))
        for node in NODES:
            self._running.enter_context(join(self.cluster, self.hosts[node], ADDRESSES[node], node))
        self.admin = self._running.enter_context(Remote(self.hosts[HEAD], **self.cluster))
        self.admin.do(
            "import ray; ray.init(_node_ip_address=address, logging_level=40, log_to_driver=False)\n"
            "from tests.loader.outside import held\n"
            "service = serve('main', loaders=held.loaders(folder, *names), **options)",
            address=ADDRESSES[HEAD],
            folder=self._folder,
            names=NAMES,
            options={
                "workers": {"count": 2, "cpus": 1},
                "listen": "0.0.0.0:8815",
                "token": held.TOKEN,
                "wait": 90,
            }
            | self._tls,
        )
        assert self.admin.get("service.url") == URL

    def kill_cluster(self):
        kill_all([each for node in (HEAD, *NODES) for each in processes_of_node(self.cluster, node)])
        self._running.close()

    def start_trainer(self, rank, states=()):
        variables = {
            "SHARDLOADER_SERVICE_TOKEN": held.TOKEN,
            "RANK": rank,
            "WORLD_SIZE": 4,
            "GRPC_VERBOSITY": "NONE",
        }
        trainer = self.trainers[rank] = self._cleanup(Remote(self.hosts[TRAINERS[rank]], **variables))
        trainer.do(
            "from loader.flight.client import receiver, routes\n"
            "receiver._MOST_SILENCE, routes._REST_SECONDS = 4.0, 1.0\n"
            "loaders = [connect(url, key, tls_ca=ca, job='job', **each) for key, each in options.items()]\n"
            "for loader, state in zip(loaders, states): loader.load_state_dict(state)\n"
            "loops = [each.forever() for each in loaders]",
            url=URL,
            ca=self._tls["tls_certificate"],
            options=OPTIONS,
            states=states,
        )

    def begin(self, ranks=range(4), steps=STEPS):
        for rank in ranks:
            self.trainers[rank].begin("[take(each, steps) for each in loops]", steps=steps)

    def check(self, ranks=range(4), steps=STEPS):
        for rank in ranks:
            assert self.trainers[rank].result() == [take(each, steps) for each in self._expected[rank]]

    def train(self, ranks=range(4), steps=STEPS):
        self.begin(ranks, steps)
        self.check(ranks, steps)

    def await_nodes(self, *nodes):
        """Until every trainer takes the divisible loader's steps from just these."""

        def are_in_use():
            self.train(steps=5)
            found = [each.get("sorted(dict(loaders[0]._session._receiver._route))") for each in self.trainers]
            return found == [[f"{ADDRESSES[node]}:8815" for node in nodes]] * 4

        eventually(are_in_use, 90)

    def pids(self, node):
        return [each.pid for each in processes_of_node(self.cluster, node)]

    def endpoint_pid(self, node):
        endpoints = self.admin.get("service.status()['endpoints']")
        return next(each["pid"] for each in endpoints if each["address"] == f"{ADDRESSES[node]}:8815")

    def bytes_sent(self, host):
        lines = run([*self.hosts[host], "cat", "/proc/net/dev"]).splitlines()
        return next(int(line.split()[9]) for line in lines if "wire:" in line)

    @contextmanager
    def partitioned(self, host, others):
        """Frames to a wrong address vanish. A downed link would give errors at once, which is easier."""
        pairs = [pair for other in others for pair in itertools.permutations((host, other))]
        for one, other in pairs:
            run(
                [
                    *self.hosts[one],
                    "ip",
                    "neighbour",
                    "replace",
                    ADDRESSES[other],
                    "lladdr",
                    "02:00:00:00:00:01",
                    "dev",
                    "wire",
                ]
            )
        yield
        for one, other in pairs:
            run([*self.hosts[one], "ip", "neighbour", "del", ADDRESSES[other], "dev", "wire"])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The tests go on with one run of training, in their order."""
    with ExitStack() as stack:
        site = Site(
            tmp_path_factory.mktemp("site"),
            stack.enter_context(switched_hosts(*ADDRESSES)),
            stack.enter_context,
        )
        site.start_cluster()
        for rank in range(4):
            site.start_trainer(rank)
        yield site


def test_batches_come_from_the_workers_nodes_and_not_through_the_head(site):
    site.await_nodes(*NODES)
    site.train()
    before = [site.bytes_sent(host) for host in (HEAD, *NODES)]
    site.train(steps=100)
    head, *nodes = (site.bytes_sent(host) - then for host, then in zip((HEAD, *NODES), before, strict=True))
    assert head < sum(nodes) / 4 < min(nodes)
    assert not any(each.get("'ray' in __import__('sys').modules") for each in site.trainers)


def test_an_endpoint_that_is_killed_or_frozen(site):
    psutil.Process(site.endpoint_pid(1)).send_signal(signal.SIGKILL)
    site.train()
    site.await_nodes(*NODES)
    with frozen(site.endpoint_pid(2)):
        site.train()
        site.await_nodes(1)
    site.await_nodes(*NODES)


def test_a_node_that_is_frozen_or_cut_off(site):
    with frozen(*site.pids(1)):
        site.train()
    site.await_nodes(*NODES)
    with site.partitioned(2, TRAINERS):
        site.train()
        with site.partitioned(1, TRAINERS):
            site.train()
            site.await_nodes(HEAD)
    site.await_nodes(*NODES)


def test_a_head_that_is_frozen_or_cut_off(site):
    site.train()
    with frozen(*site.pids(HEAD)):
        site.train()
    with site.partitioned(HEAD, TRAINERS):
        site.train()
    site.await_nodes(*NODES)


def test_a_trainer_that_is_frozen_cut_off_or_killed(site):
    with frozen(site.trainers[0].pid), site.partitioned(TRAINERS[1], (HEAD, *NODES)):
        site.begin([0, 1])
        site.train([2, 3], 120)
    site.check([0, 1])
    states = site.trainers[3].get("[each.state_dict() for each in loaders]")
    site.trainers[3].end()
    site.train([0, 1, 2])
    site.start_trainer(3, states)
    site.train()


def test_a_lost_node_and_then_the_whole_cluster(site):
    kill_all(processes_of_node(site.cluster, 2))
    site.train()
    site.kill_cluster()
    assert site.trainers[0].get("loaders[0].state_dict()")["epoch"]
    site.begin()
    site.start_cluster()
    site.check()
    site.await_nodes(*NODES)
