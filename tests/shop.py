"""Tools for tests in one process, with their effects in plain sight."""

import asyncio
import json

import acc_ray as acc


class Shop:
    def __init__(self):
        self.refunds, self.lookups, self.keys = [], [], []
        self.hang = False  # after the effect, so that a crash finds it done and unrecorded

    def tools(self, **refund_options):
        return acc.tool(effect="read")(self.lookup), acc.tool(effect="write", **refund_options)(self.refund)

    async def lookup(self, key: str) -> str:
        """Look up a key."""
        self.lookups.append(key)
        await self._maybe_hang()
        return f"value-of-{key}"

    async def refund(self, ctx: acc.Context, order: str, cents: int = 100) -> str:
        """Refund an order."""
        self.refunds.append((order, cents))
        self.keys.append(ctx.idempotency_key)
        await self._maybe_hang()
        return f"refunded {order}"

    async def _maybe_hang(self):
        while self.hang:
            await asyncio.sleep(0.01)


BIG = acc.Rule("big-refund", tool="refund", when={"cents": {"gt": 10_000}}, then="ask")


def refunder(prompt):
    """A model that refunds what its input says."""
    last = prompt.messages[-1]
    return "Done." if last["role"] == "tool" else acc.testing.call("refund", **json.loads(last["content"]))
