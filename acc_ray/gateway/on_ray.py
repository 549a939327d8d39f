"""The gateway as an application of Ray Serve: `import_path: acc_ray.gateway.on_ray:build`."""

from functools import partial
from typing import Any

from acc_ray.client.launch import connect
from acc_ray.config.gateway import Gateway
from acc_ray.core.spec import Spec
from acc_ray.core.values import JsonObject
from acc_ray.runtime.serve import ingress


class Arguments(Spec):
    collective: str
    replicas: int = 1
    gateway: Gateway = Gateway()


def build(arguments: JsonObject) -> Any:
    """Each replica finds the collective by its name on the cluster."""
    given = Arguments(**arguments)
    return ingress(partial(_app, given), given.replicas, given.gateway.max_concurrent_total)


def _app(given: Arguments) -> Any:
    from acc_ray.gateway.app import make_app
    from acc_ray.gateway.state import State

    return make_app(State(connect(given.collective), given.gateway, None))
