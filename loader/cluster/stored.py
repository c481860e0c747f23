"""Keeps a service's loaders on the head, and out of its actors' arguments.

Ray puts large arguments in the object store, where they are lost with the process that gave them. The actor
could then never be restarted.
"""

import pickle
import secrets
from dataclasses import replace

from loader.cluster import ray_private
from loader.cluster.spec import ServiceSpec


def without_loaders(spec: ServiceSpec) -> ServiceSpec:
    if spec.loaders and not spec.loaders_key:
        spec = replace(spec, loaders_key=f"{spec.name}/{secrets.token_hex(8)}")
        ray_private.store(spec.loaders_key, pickle.dumps(spec.loaders))
    return replace(spec, loaders={})


def with_loaders(spec: ServiceSpec) -> ServiceSpec:
    return (
        replace(spec, loaders=pickle.loads(ray_private.fetch(spec.loaders_key))) if spec.loaders_key else spec
    )


def forget_loaders(service: str) -> None:
    ray_private.forget(f"{service}/")
