import subprocess

import pytest

from loader import Loader, connect
from tests.loader.outside import held
from tests.remote import Remote


class Served:
    """A service on this machine, in a process of its own, which `do` and `get` reach."""

    def __init__(self, folder, process, name):
        self.folder, self.process, self.name = folder, process, name
        self.arguments = held.arguments(folder)
        process.do("from tests.loader.outside import held", folder=folder, name=name)

    def start(self, loaders="held.loaders(folder)", listen="127.0.0.1:0", **options):
        options = {"workers": 2, "listen": listen, "token": held.TOKEN} | options
        self.process.do(f"service = serve(name, loaders={loaders}, **options)", options=options)
        self.url = self.process.get("service.url")
        self.address = self.url.split("/")[2]
        return self

    def stop(self):
        self.process.do("service.stop()")

    def status(self):
        return self.process.get("service.status()")

    def connect(self, name, /, **overrides):
        return connect(self.url, name, **{"token": held.TOKEN} | overrides)

    def alone(self, name, /, **overrides):
        return Loader(**self.arguments[name] | overrides | {"workers": 0})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """server(name): a service that has yet to be started. All of a module's share a process and its Ray."""
    folder = held.write_data(tmp_path_factory.mktemp("outside"))
    with Remote() as process:
        yield lambda name: Served(folder, process, name)


def make_certificate(folder, name="localhost"):
    """Gives `serve`'s arguments for one that signs itself."""
    folder.mkdir(exist_ok=True)
    certificate, key, kind = folder / "tls.crt", folder / "tls.key", "IP" if name[0].isdigit() else "DNS"
    words = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}"]
    words += ["-addext", f"subjectAltName={kind}:{name}", "-keyout", key, "-out", certificate]
    subprocess.run(words, check=True, capture_output=True)
    return {"tls_certificate": certificate, "tls_key": key}
