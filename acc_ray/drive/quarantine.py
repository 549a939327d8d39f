"""What came from outside waits here. An entry is a proposal of the arbiter's, so only a signed answer lets it in."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from acc_ray.core import events as ev
from acc_ray.core.errors import BadInput, OverLimit
from acc_ray.core.values import JsonObject
from acc_ray.drive import bundle
from acc_ray.drive.bundle import Files
from acc_ray.drive.checks import UNSIGNED, problems_of
from acc_ray.drive.genome import MAX_BYTES, Genome, signer_of
from acc_ray.drive.holdings import Holdings, Place
from acc_ray.drive.placing import Placing, place
from acc_ray.governance import secrets
from acc_ray.governance.proposals import ADMIT, PROMOTE, PROPOSER, decision_id, propose
from acc_ray.journal.chain import artifact_digest
from acc_ray.journal.journal import Journal

FILE = "file"  # the source of what an operator brought
WAIVER = "[unsigned]"  # begins the reason of an approval that does without a signature
MAX_PENDING = 1000


@dataclass(frozen=True)
class Arrival:
    files: Files
    source: str
    tier: str
    owner: str = ""


def receive(journal: Journal, holdings: Holdings, arrivals: Sequence[Arrival]) -> list[str]:
    """The ids of their entries. The same files from the same source are the same entry, whatever became of it."""
    ids, pending = [], sum(count for role, *_, count in journal.open_counts() if role == PROPOSER)
    secrets.learn(journal.control().secret_names())
    for each in arrivals:
        identity = [bundle.tree_hash(each.files), each.source, each.tier, each.owner]
        ids.append(id := decision_id(ADMIT, identity))
        if journal.has_decision(id):
            continue
        if (pending := pending + 1) > MAX_PENDING:
            raise OverLimit(f"{MAX_PENDING:,} questions wait already. Answer some in `acc quarantine`, and try again.")
        if "no_secrets" in (problems := problems_of(each.files, holdings.hostile)):
            raise BadInput(f"A genome from {each.source} was not kept. {problems['no_secrets']}")
        args: JsonObject = {"source": each.source, "tier": each.tier, "owner": each.owner, "problems": problems}
        if "signature_valid" not in problems:
            args["signer"] = signer_of(each.files)
        if not {"schema_valid", "size_limit"} & problems.keys():
            genome = Genome.read(each.files)
            args |= {"name": f"{genome.id}@{genome.version}", "hash": genome.hash, "advice": genome.advice}
        held = holdings.live.get(Place(each.tier, each.owner, args.get("name", "").partition("@")[0]))
        verdict = f"It fails {', '.join(problems)}." if problems else "It passes the checks."
        summary = (
            f"The genome {args.get('name', 'of no name')} came from {each.source}, for the tier {each.tier}. {verdict}"
        )
        summary += (
            f" The tier has version {holdings.stored[held].manifest['version']}, and the later one counts."
            if held
            else ""
        )
        archive = bundle.pack(each.files)
        propose(journal, ADMIT, args | {"bundle": artifact_digest(archive)}, summary, identity, [archive])
    return ids


def problems_now(journal: Journal, hostile: Collection[str], args: JsonObject, reason: str = "") -> dict[str, str]:
    secrets.learn(journal.control().secret_names())
    problems = problems_of(bundle.unpack(journal.artifact(args["bundle"]), MAX_BYTES), hostile)
    if (
        args["source"] == FILE
        and reason.startswith(WAIVER)
        and problems.get("signature_valid", "").startswith(UNSIGNED)
    ):
        del problems["signature_valid"]
    return problems


def check(journal: Journal, holdings: Holdings, args: JsonObject, reason: str) -> None:
    if problems := problems_now(journal, holdings.hostile, args, reason):
        can_waive = args["source"] == FILE and problems.get("signature_valid", "").startswith(UNSIGNED)
        advice = " If you vouch for it, approve it with --allow-unsigned." * (can_waive and len(problems) == 1)
        raise BadInput(f"It cannot be let in. {' '.join(f'{name}: {why}' for name, why in problems.items())}{advice}")


def admit(journal: Journal, holdings: Holdings, args: JsonObject, answer: ev.DecisionAnswered) -> None:
    check(journal, holdings, args, answer.reason)
    genome = Genome.read(bundle.unpack(journal.artifact(args["bundle"]), MAX_BYTES))
    place(
        journal, holdings, [Placing(genome, args["tier"], args["owner"], source=args["source"])], "admitted", answer.by
    )


def propose_promotion(journal: Journal, holdings: Holdings, seq: int, tier: str, owner: str) -> str:
    event = holdings.signed(seq)
    name, standing = "{id}@{version}".format(**event.manifest), holdings.standing[event.hash]
    args: JsonObject = {"name": name, "entry": seq, "hash": event.hash, "tier": tier, "owner": owner}
    args |= {"about": event.about, "advice": event.advice, "evaluations": holdings.genome(seq).parts["evaluations"]}
    whose = " It quotes one principal's tasks, and would advise everyone's." * (event.principal is not None)
    summary = f"{name}, with {standing.stars} stars, would go from the tier {event.tier} to {tier}.{whose}"
    args["evidence"] = event.cites
    return propose(journal, PROMOTE, args, summary, [seq, tier, owner, journal.head().control])


def check_promotion(holdings: Holdings, args: JsonObject) -> None:
    if not holdings.is_live(args["entry"]):
        raise BadInput(f"{args['name']} was superseded, removed or forgotten meanwhile. Reject this, and propose anew.")


def promote(journal: Journal, holdings: Holdings, args: JsonObject, answer: ev.DecisionAnswered) -> None:
    check_promotion(holdings, args)
    held = Placing.of(holdings, args["entry"])
    promoted = Placing(held.genome, args["tier"], args["owner"], None, held.cites, held.source)
    place(journal, holdings, [promoted], "promoted", answer.by)
