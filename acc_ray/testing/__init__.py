"""For tests of your own roles and tools: the real gate, journal and agents in this process, with no Ray."""

from acc_ray.testing.local import LocalCollective, start
from acc_ray.testing.scripted import ScriptedModel, call, say

__all__ = ["LocalCollective", "ScriptedModel", "call", "say", "start"]
