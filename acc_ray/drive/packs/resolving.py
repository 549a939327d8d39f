"""Choosing one version of each pack, so that every range holds."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from graphlib import CycleError, TopologicalSorter
from itertools import count

from acc_ray.core.errors import BadInput, NotFound
from acc_ray.drive.packs.catalogs import Listing, Shop
from acc_ray.drive.packs.pack import Dependency, Pack
from acc_ray.drive.versions import is_in, order_of

MAX_TRIES = 500


def resolve(
    wishes: Sequence[Dependency], given: Sequence[Pack], installed: Mapping[str, Pack], shop: Shop, upgrade: bool
) -> list[Pack]:
    """Those to install. What is installed stays if it fits, unless an upgrade names it."""
    fetch, tries, misses = cache(Listing.fetch), count(), list[str]()
    renewed = {wish.name for wish in wishes} if upgrade else set()

    def candidates(wish: Dependency) -> Iterator[Pack]:
        held = [pack for pack in [installed.get(wish.name)] if pack and is_in(pack.manifest.version, wish.version)]
        if wish.name not in renewed:
            yield from held
        for listed in shop.versions_of(wish.name):
            is_newer = not held or order_of(listed.version) > order_of(held[0].manifest.version)
            if is_newer and is_in(listed.version, wish.version):
                yield fetch(listed)
        yield from held

    def solve(left: Sequence[Dependency], chosen: dict[str, Pack]) -> dict[str, Pack] | None:
        if not left:
            staying = (pack for name, pack in installed.items() if name not in chosen)
            needs = ((pack, need) for pack in staying for need in pack.manifest.depends_on if need.name in chosen)
            broken = [
                f"{need.name}@{need.version}, which {pack} needs" for pack, need in needs if not _fits(chosen, need)
            ]
            misses.extend(broken)
            return None if broken else chosen
        if next(tries) > MAX_TRIES:
            raise BadInput(f"No choice of versions was found in {MAX_TRIES} tries. Name narrower ranges.")
        wish, *rest = left
        if wish.name in chosen and _fits(chosen, wish):
            return solve(rest, chosen)
        for pack in () if wish.name in chosen else candidates(wish):
            if found := solve([*rest, *pack.manifest.depends_on], chosen | {wish.name: pack}):
                return found
        misses.append(f"{wish.name}@{wish.version or '*'}")
        return None

    needs = [*wishes, *(need for pack in given for need in pack.manifest.depends_on)]
    if (chosen := solve(needs, {pack.manifest.name: pack for pack in given})) is None:
        where = ", ".join(each.id for each in shop.catalogs) or "none is set up: see .acc/catalogs.yaml"
        raise NotFound(f"No version that can be had fits {misses[0]}. Catalogs: {where}.")
    _check_whole({**installed, **chosen})
    return [pack for name, pack in chosen.items() if name not in installed or installed[name].archive != pack.archive]


def _fits(chosen: Mapping[str, Pack], wish: Dependency) -> bool:
    return is_in(chosen[wish.name].manifest.version, wish.version)


def _check_whole(packs: Mapping[str, Pack]) -> None:
    try:
        TopologicalSorter({name: [d.name for d in pack.manifest.depends_on] for name, pack in packs.items()}).prepare()
    except CycleError as error:
        raise BadInput(f"These packs depend on each other: {' → '.join(error.args[1])}.") from None
    for pack in packs.values():
        for pinned in pack.manifest.signed_dep_closure:
            if pinned.name in packs and packs[pinned.name].sha256 != pinned.sha256:
                raise BadInput(f"{pack} was signed with another build of {pinned.name}. Install its {pinned.version}.")
