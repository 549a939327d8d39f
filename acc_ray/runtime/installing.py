"""Installing packs, and carrying out what a person has decided about the drive. The arbiter does, or else a client."""

from collections.abc import Sequence
from pathlib import Path

from acc_ray.core import events as ev
from acc_ray.core.catalogs import Supply
from acc_ray.core.control import Control
from acc_ray.core.errors import AccError, BadInput, JournalError, ToolError
from acc_ray.core.mcp import McpServer
from acc_ray.core.roles import Role, ToolSpec
from acc_ray.core.values import JsonObject
from acc_ray.drive import quarantine
from acc_ray.drive.holdings import Holdings
from acc_ray.drive.packs.catalogs import Shop
from acc_ray.drive.packs.pack import Dependency, Pack, wish_in
from acc_ray.drive.packs.resolving import resolve
from acc_ray.drive.packs.roles import Offering
from acc_ray.governance.gate import check_patterns
from acc_ray.governance.proposals import ADMIT, INSTALL
from acc_ray.governance.wasm import Policy
from acc_ray.journal.journal import Journal
from acc_ray.runtime.deployment import Deployment
from acc_ray.tools.code import PortableCode
from acc_ray.tools.pinning import Pinner
from acc_ray.tools.reach import check_reach


class Installation:
    """Everything is fetched and checked before anything is written."""

    def __init__(
        self,
        journal: Journal | None,
        supply: Supply,
        wishes: Sequence[Dependency],
        given: Sequence[Pack] = (),
        declared: Sequence[Role] = (),
        upgrade: bool = False,
        renew: bool = False,
    ) -> None:
        self._control, self._supply = journal.control() if journal else Control(), supply
        held = {n: Pack.open(journal.artifact(p.artifact), p.signer) for n, p in self._control.packs.items() if journal}
        self.packs = resolve(wishes, given, held, Shop(supply.catalogs), upgrade)
        self._signed = {name: self._control.declared_role(name) for name in self._control.roles}
        offering = Offering(held | {pack.manifest.name: pack for pack in self.packs}, supply)
        self.roles = offering.roles(declared, self._signed, self.packs, renew)
        self.artifacts, self.notes = [*offering.artifacts, *(pack.archive for pack in self.packs)], offering.notes

    def events(self, by: str) -> list[ev.PackInstalled]:
        return [ev.PackInstalled(p.manifest.name, p.manifest.version, p.sha256, p.signer, by) for p in self.packs]

    def deployment(self, home: Path, by: str) -> Deployment:
        """Of the packs' roles alone."""
        signed, folder = self._signed, Path(self._supply.folder)

        def offered(server: McpServer) -> list[ToolSpec]:
            return next(filter(None, (role.tools_of(server) for role in signed.values())), [])

        models = self._supply.models or next(((role.model, *role.fallbacks) for role in signed.values()), ())
        purposes = {role.name: role.purpose for role in (*signed.values(), *self.roles)}
        pinner = Pinner(
            PortableCode(), models, folder, offered, purposes, self._control.offers, bool(self._supply.catalogs)
        )
        pinned = [*map(pinner.pin, self.roles)]
        check_reach(
            [*(signed | {role.name: role for role in pinned}).values()], [home, folder / "roles", folder / ".acc"]
        )
        for role in pinned:
            check_patterns(Policy.load(home / "cache"), role)
        definitions = [role.model_dump(mode="json") for role in pinned]
        return Deployment(definitions, {}, self.artifacts, None, by=by, overrides=True, packs=self.events(by))

    def sign(self, journal: Journal, by: str) -> None:
        deployment = self.deployment(journal.home.path, by)
        for workspace in filter(None, (role["workspace"] for role in deployment.roles)):
            Path(workspace).mkdir(parents=True, exist_ok=True)
        deployment.sign(journal)


def infuse(journal: Journal, name: str, by: str) -> str:
    """For a role whose proposal was approved. A version that fits and is installed stays."""
    try:
        found = Installation(journal, journal.control().supply or Supply(""), [wish_in(name)])
        found.sign(journal, by)
    except JournalError:
        raise
    except AccError as error:
        raise ToolError(f"nothing was installed. {error}") from None
    roles = ", ".join(role.name for role in found.roles) or "none"
    return f"Approved and done: {name} is installed. " + (f"New roles: {roles}." if found.packs else "It was before.")


def check(journal: Journal, asked: ev.DecisionRequested, reason: str) -> None:
    """Before an approval, so that what fails stays pending."""
    holdings = Holdings(journal).catch_up(journal.control())
    if asked.tool == ADMIT:
        quarantine.check(journal, holdings, asked.args, reason)
    elif asked.tool == INSTALL:
        _of_entry(journal, holdings, asked.args).deployment(journal.home.path, "")
    else:
        quarantine.check_promotion(holdings, asked.args)


def carry_out(journal: Journal, asked: ev.DecisionRequested, answer: ev.DecisionAnswered) -> None:
    """Doing it twice changes nothing more."""
    holdings = Holdings(journal).catch_up(journal.control())
    if asked.tool == INSTALL:
        _of_entry(journal, holdings, asked.args).sign(journal, answer.by)
    else:
        (quarantine.admit if asked.tool == ADMIT else quarantine.promote)(journal, holdings, asked.args, answer)


def _of_entry(journal: Journal, holdings: Holdings, args: JsonObject) -> Installation:
    if args["hash"] in holdings.hostile:
        raise BadInput("It cannot be let in. known_hostile: It was rejected as hostile before.")
    return Installation(journal, Supply(**args["supply"]), (), [Pack.open(journal.artifact(args["bundle"]))])
