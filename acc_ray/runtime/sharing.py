"""Genomes over the bridge. A peer that holds a grant is offered each until it confirms, and puts it in quarantine."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from itertools import islice

import msgspec

from acc_ray.bridge import messages as said
from acc_ray.bridge.contact import Contact
from acc_ray.core.control import Control
from acc_ray.core.errors import BadInput
from acc_ray.core.grants import is_in_force
from acc_ray.drive import bundle, quarantine
from acc_ray.drive.genome import MAX_BYTES
from acc_ray.drive.holdings import SWARM, Holdings
from acc_ray.drive.lending import PEER, covered, exported
from acc_ray.journal.journal import Journal

AT_ONCE, MAX_WAITING, MAX_OFFER_BYTES = 20, 100, 500_000
OFFER_AGAIN, LOOK_AGAIN = 5.0, 30.0  # the second for a genome that has come to meet a grant's min_eval
log = logging.getLogger(__name__)


class Sharing:
    def __init__(self, journal: Journal, contact_of: Callable[[str], Contact | None]) -> None:
        self._journal, self._contact_of, self._holdings = journal, contact_of, Holdings(journal)
        self._arrived: dict[tuple[str, str], said.Offer] = {}
        self._taken: dict[str, set[int]] = {}
        self._looked: dict[str, tuple[int, float]] = {}  # the control version, and when to look again
        self._open: dict[str, set[int]] = {}  # offered, and not confirmed

    def hear(self, peer: str, messages: Sequence[said.Gift]) -> None:
        for message in messages:
            if isinstance(message, said.Offer) and len(self._arrived) < MAX_WAITING:
                self._arrived[peer, message.id] = message
            elif isinstance(message, said.Taken) and message.entry in self._open.get(peer, ()):
                self._open[peer].discard(message.entry)
                self._taken[peer].add(message.entry)
                if not self._open[peer]:
                    self._looked.pop(peer, None)

    async def look(self, control: Control) -> None:
        await asyncio.to_thread(self._holdings.catch_up, control)
        now = time.time()
        holders = {grant.holder for grant in control.grants.values() if is_in_force(control, grant, now)}
        for peer in (holder.removeprefix(PEER) for holder in holders if holder.startswith(PEER) and not control.stop):
            version, due = self._looked.get(peer, (0, 0))
            if (version != control.version or now > due) and (contact := self._contact_of(peer)) and contact.is_up:
                offers = await asyncio.to_thread(self._offers, control, contact)
                self._open[peer] = {offer.entry for offer in offers}
                self._looked[peer] = control.version, now + (OFFER_AGAIN if offers else LOOK_AGAIN)
                for offer in offers if self._journal.head().control == control.version else ():
                    contact.send(offer)
        while self._arrived:
            offer = self._arrived.pop(key := next(iter(self._arrived)))
            await asyncio.to_thread(self._receive, key[0], offer)
            if contact := self._contact_of(key[0]):
                contact.send(said.Taken(f"taken {offer.entry}", 0, offer.entry))

    def _offers(self, control: Control, contact: Contact) -> list[said.Offer]:
        peer, db = contact.card.name, self._journal.db
        file = f"drive-{contact.card.key[:16]}.cursor"
        kept = msgspec.json.decode(db.read_file(file) or b"[]", type=set[int])
        if (taken := self._taken.get(peer, set()) | kept) != kept:
            db.write_file(file, msgspec.json.encode(taken))
        self._taken[peer] = set()
        grants = (grant for grant in control.grants.values() if grant.holder == PEER + peer)
        due = (
            seq for grant in grants for seq in covered(control, self._holdings, grant, time.time()) if seq not in taken
        )
        packed = ((seq, bundle.pack(exported(self._journal, control, self._holdings, seq))) for seq in due)
        fitting = (
            said.Offer(f"offer {seq}", 0, seq, archive) for seq, archive in packed if len(archive) <= MAX_OFFER_BYTES
        )
        return [*islice(fitting, AT_ONCE)]

    def _receive(self, peer: str, offer: said.Offer) -> None:
        try:
            arrival = quarantine.Arrival(bundle.unpack(offer.bundle, MAX_BYTES), PEER + peer, SWARM)
            quarantine.receive(self._journal, self._holdings, [arrival])
        except BadInput as error:
            log.warning("A genome from %s was dropped: %s", peer, error)
