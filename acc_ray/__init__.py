"""Durable, governed collectives of LLM agents on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from acc_ray import testing as testing
    from acc_ray.client.backup import restore as restore
    from acc_ray.client.batch import Batch as Batch
    from acc_ray.client.collective import Collective as Collective
    from acc_ray.client.launch import connect as connect
    from acc_ray.client.launch import start as start
    from acc_ray.client.launch import verify as verify
    from acc_ray.client.oversight import Decision as Decision
    from acc_ray.client.plans import PlanRun as PlanRun
    from acc_ray.client.session import Session as Session
    from acc_ray.client.session import SessionInfo as SessionInfo
    from acc_ray.client.standing import StandingTask as StandingTask
    from acc_ray.client.task import Task as Task
    from acc_ray.client.task import TaskError as TaskError
    from acc_ray.client.task import TaskWaiting as TaskWaiting
    from acc_ray.core.a2a import A2aAgent as A2aAgent
    from acc_ray.core.errors import AccError as AccError
    from acc_ray.core.errors import BadInput as BadInput
    from acc_ray.core.errors import ModelError as ModelError
    from acc_ray.core.errors import NoRoleFits as NoRoleFits
    from acc_ray.core.errors import NotFound as NotFound
    from acc_ray.core.errors import NotRunning as NotRunning
    from acc_ray.core.errors import OutcomeUnknown as OutcomeUnknown
    from acc_ray.core.errors import QueueFull as QueueFull
    from acc_ray.core.golden import Golden as Golden
    from acc_ray.core.hooks import Hook as Hook
    from acc_ray.core.mcp import McpServer as McpServer
    from acc_ray.core.mcp import McpTool as McpTool
    from acc_ray.core.memories import Index as Index
    from acc_ray.core.models import Model as Model
    from acc_ray.core.models import Serving as Serving
    from acc_ray.core.peers import Nats as Nats
    from acc_ray.core.pii import Pii as Pii
    from acc_ray.core.plans import Plan as Plan
    from acc_ray.core.plans import Step as Step
    from acc_ray.core.results import Result as Result
    from acc_ray.core.roles import Budget as Budget
    from acc_ray.core.roles import Role as Role
    from acc_ray.core.roles import Sandbox as Sandbox
    from acc_ray.core.roles import Setpoints as Setpoints
    from acc_ray.core.rules import Rule as Rule
    from acc_ray.drive.genome import Genome as Genome
    from acc_ray.tools.tool import Context as Context
    from acc_ray.tools.tool import tool as tool

# Names load on first use, so that `acc --help` and each actor pay only for what they need.
_NAMES_IN = {
    "client.backup": ["restore"],
    "client.batch": ["Batch"],
    "client.collective": ["Collective"],
    "client.launch": ["connect", "start", "verify"],
    "client.oversight": ["Decision"],
    "client.session": ["Session", "SessionInfo"],
    "client.plans": ["PlanRun"],
    "client.standing": ["StandingTask"],
    "client.task": ["Task", "TaskError", "TaskWaiting"],
    "core.a2a": ["A2aAgent"],
    "core.golden": ["Golden"],
    "core.hooks": ["Hook"],
    "core.errors": [
        "AccError",
        "BadInput",
        "ModelError",
        "NoRoleFits",
        "NotFound",
        "NotRunning",
        "OutcomeUnknown",
        "QueueFull",
    ],
    "core.mcp": ["McpServer", "McpTool"],
    "core.memories": ["Index"],
    "core.models": ["Model", "Serving"],
    "core.peers": ["Nats"],
    "core.pii": ["Pii"],
    "core.plans": ["Plan", "Step"],
    "core.results": ["Result"],
    "core.roles": ["Budget", "Role", "Sandbox", "Setpoints"],
    "core.rules": ["Rule"],
    "drive.genome": ["Genome"],
    "tools.tool": ["Context", "tool"],
}
_MODULE_OF = {name: module for module, names in _NAMES_IN.items() for name in names}


def __getattr__(name: str) -> object:
    if name == "testing":
        return import_module("acc_ray.testing")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'acc_ray' has no attribute {name!r}")
    return getattr(import_module(f"acc_ray.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*_MODULE_OF, "testing"])
