"""`tui`."""

import sys

import acc_ray as acc
from acc_ray.core.errors import BadInput, check_installed


def tui() -> None:
    """Watch and steer the collective in this terminal."""
    check_installed("tui", "textual")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise BadInput("This needs a terminal. Over SSH, pass -t.")
    from acc_ray.client.channel import operator_name
    from acc_ray.console.seat import Jobs, Seat
    from acc_ray.core.access import Caller, capability
    from acc_ray.tui.app import Console

    with acc.connect(attach=False) as team:
        Console(Seat(team, Caller(operator_name(None), frozenset([capability("operator", "*")])), Jobs())).run()
