"""The agent card, and the key that signs it."""

from collections.abc import Mapping
from importlib.metadata import version

from a2a.types import AgentCard
from a2a.utils.signing import create_agent_card_signer
from cryptography.hazmat.primitives.asymmetric import ec
from fastapi import Request
from google.protobuf.json_format import ParseDict
from jwt import PyJWK
from jwt.algorithms import ECAlgorithm

from acc_ray.core.values import JsonObject, digest_of
from acc_ray.gateway.state import State

RPC, REST = "/a2a", "/a2a/rest"
TEXT_TYPES = ("text/plain", "application/json")
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
ALGORITHM = "ES256"  # the one that every A2A library can check


def base_url(state: State, request: Request) -> str:
    return (state.settings.public_url or str(request.base_url)).rstrip("/")


def public_key(state: State) -> JsonObject:
    jwk = ECAlgorithm.to_jwk(_key(state).public_key(), as_dict=True)
    return jwk | {"kid": digest_of(jwk)[:16], "alg": ALGORITHM, "use": "sig"}


def card_of(state: State, request: Request, roles: Mapping[str, str]) -> AgentCard:
    """Roles are named only to those who may call them."""
    url, about = base_url(state, request), "A governed collective of agents."
    skills = roles or {"task": "Does a task. The extended card lists the roles that you may call."}
    fields = {
        "name": state.team.name,
        "description": f"{about} To choose a skill, put its id in the message's metadata as `role`.",
        "version": version("acc-ray"),
        "supportedInterfaces": [
            {"url": url + path, "protocolBinding": binding, "protocolVersion": number}
            for binding, number, path in (("JSONRPC", "1.0", RPC), ("HTTP+JSON", "1.0", REST), ("JSONRPC", "0.3", RPC))
        ],
        "capabilities": {"streaming": True, "pushNotifications": False, "extendedAgentCard": True},
        "securitySchemes": {"bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}},
        "securityRequirements": [{"schemes": {"bearer": {}}}],
        "defaultInputModes": [*TEXT_TYPES, *IMAGE_TYPES],
        "defaultOutputModes": [*TEXT_TYPES],
        "skills": [{"id": id, "name": id, "description": text or id, "tags": ["role"]} for id, text in skills.items()],
    }
    card: AgentCard = ParseDict(fields, AgentCard())
    host, port = request.scope.get("server") or ("", 0)
    if not (state.settings.public_url or (request.url.hostname in (host, "localhost") and request.url.port == port)):
        return card  # anyone can send a Host header, and must not get our signature under an address of theirs
    key = PyJWK(ECAlgorithm.to_jwk(_key(state), as_dict=True))
    where = f"{url}/.well-known/jwks.json"
    return create_agent_card_signer(
        key, {"kid": public_key(state)["kid"], "alg": ALGORITHM, "jku": where, "typ": "JOSE"}
    )(card)


def _key(state: State) -> ec.EllipticCurvePrivateKey:
    return ec.derive_private_key(int.from_bytes(state.card_secret) % 2**255 + 1, ec.SECP256R1())
