"""Collectives in one process, with a wire between them that a test can cut and tap."""

from helpers import Cast, said, stop_and_replay, until

import acc_ray as acc

EXPERT = acc.Role("expert", purpose="Knows.", memory=False)
CLERK = acc.Role("clerk", delegates=["hub/expert"], memory=False)


class World:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self.is_cut, self.lose, self.carried = False, lambda to: False, []

    def start(self, name, *roles, home=None, options=None, **scripts):
        model, roles = Cast(scripts), [role.but(instructions=f"<{role.name}>") for role in roles]
        team = acc.testing.start(roles, model, name=name, home=self._folder / (home or name), **options or {})
        self._stack.callback(stop_and_replay, team)
        team.scripts = model.scripts
        return team

    def pair(self, clerk=CLERK, expert=EXPERT, script=said, experts=said, **invite):
        hub, edge = (
            self.start("hub", expert, EXPERT.but(name="boss"), expert=experts),
            self.start("edge", clerk, clerk=script),
        )
        edge.join(hub.invite("edge", ["expert"], **invite))
        until(lambda: edge.peers()[0].link == "up")
        return hub, edge

    def cut(self, edge):
        self.is_cut = True
        until(lambda: edge.peers()[0].link == "down")
