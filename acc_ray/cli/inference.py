"""`inference up`, `status`, `down` and `render`."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

import acc_ray as acc
from acc_ray.cli.output import AsJson, note, say, say_json, say_rows

if TYPE_CHECKING:
    from acc_ray.models.served import Route


def up(
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for the models to start.")] = 1800,
    as_json: AsJson = False,
) -> None:
    """Serve the models that have `backend: serve`. Exits with 1 unless all have started."""
    from acc_ray.client.inference import Inference

    try:
        routes = Inference().up(timeout)
    except acc.NotRunning:
        note("No Ray cluster is running, so the collective starts with one of its own. `acc down` ends both.")
        acc.start(standing=True).close()
        routes = Inference().up(timeout)
    _report(routes, as_json)


def status(as_json: AsJson = False) -> None:
    """Show each served model and its route. Exits with 1 unless all are ready or asleep."""
    from acc_ray.client.inference import Inference

    _report(Inference().status(), as_json)


def down() -> None:
    """Stop serving the models, and free their GPUs."""
    from acc_ray.client.inference import Inference

    try:
        was_up = Inference().down()
    except acc.NotRunning:
        was_up = False
    say("The models are no longer served." if was_up else "No model is served.")


def render(as_json: AsJson = False) -> None:
    """Print the configuration of Ray Serve, for `serve deploy` or a RayService. It needs nothing running."""
    from ruamel.yaml import YAML

    from acc_ray.client.inference import Inference

    config = Inference().config()
    say_json(config) if as_json else YAML().dump(config, sys.stdout)


def _report(routes: Sequence["Route"], as_json: bool) -> None:
    say_rows("Served models", routes, as_json, "No model is served.")
    raise typer.Exit(not routes or any(route.state not in ("ready", "asleep") for route in routes))
