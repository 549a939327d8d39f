"""An invite: one line that carries a collective's keys, and a secret with which one other can have its own pinned."""

import base64

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from acc_ray.core.errors import BadInput
from acc_ray.core.events import Card, Value
from acc_ray.core.keys import Key, is_signed
from acc_ray.core.values import digest_of

PREFIX = "acc-invite-"
MAX_CHARS = 200_000


class Invite(Value, frozen=True):
    host: Card
    guest: str
    offers: dict[str, str]  # the purpose of each role
    secret: bytes

    @property
    def key(self) -> Key:
        return Key("invite", Ed25519PrivateKey.from_private_bytes(self.secret))

    def ticket_for(self, card: Card) -> bytes:
        """It is of use to that card alone, so unlike the invite it can be stored and sent."""
        return self.key.sign(_claim(card))

    def __str__(self) -> str:
        content = msgspec.json.encode(self)
        return PREFIX + base64.urlsafe_b64encode(content).decode().rstrip("=") + "." + digest_of(content)[:8]


def read_invite(text: object) -> Invite:
    """Mail and editors break long lines, so white space does not count."""
    line = "".join(text[:MAX_CHARS].split()).lstrip("\ufeff") if isinstance(text, str) else ""
    coded, _, check = line.removeprefix(PREFIX).partition(".")
    try:
        if line.startswith(PREFIX) and digest_of(content := base64.urlsafe_b64decode(coded + "==="))[:8] == check:
            return msgspec.json.decode(content, type=Invite)
    except ValueError:
        pass
    raise BadInput(
        f"That is not a whole invite. Copy all of what `acc peers invite` printed, from {PREFIX} on. "
        "A file has to be UTF-8, and is given as `acc peers join - < FILE`."
    )


def is_ticket(invite_key: str, card: Card, ticket: bytes) -> bool:
    return is_signed(invite_key, _claim(card), ticket)


def _claim(card: Card) -> bytes:
    return digest_of(["ticket", card]).encode()
