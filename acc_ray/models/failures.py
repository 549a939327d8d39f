"""What a model server's answer means: try again, wait, shrink the prompt, or give up."""

import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

from acc_ray.core.errors import ContextOverflow, ModelBusy, ModelError, ModelUnavailable, NoNativeCalls
from acc_ray.core.models import Model
from acc_ray.governance import secrets

MAX_RETRY_AFTER = 3600
_OVERFLOW = re.compile(r"context[ _](length|window|size)|maximum model length|too many tokens|prompt is too long", re.I)
_OUT_OF_CREDIT = re.compile(r"insufficient_quota|spend_limit")
_NO_TOOLS = re.compile(r"does not support tools|enable-auto-tool-choice|requires --jinja|thought_signature")
_NOT_FOUND = {"ollama": "the model's name against `ollama list`", "anthropic": "the model's name"}


def api_key(model: Model) -> str | None:
    key = next(filter(None, map(secrets.read, model.key_names)), None)
    if model.key_names and not key:
        raise ModelError(secrets.missing(model.key_names[-1]))
    if key and not (key.isascii() and key.isprintable()):
        raise ModelError(f"{model.key_names[-1]} holds more than a key. Put the key alone in it, on one line.")
    return key


def of_status(model: Model, status: int, text: str, headers: Mapping[str, str]) -> ModelError:
    message = f"The model {model} answered {status}: {masked(model, text)}"
    if status == 429 and "Request too large" in text:  # for the account's rate, so no wait would help
        return ContextOverflow(message)
    if status == 429 and not _OUT_OF_CREDIT.search(text):
        return ModelBusy(message, _retry_after(headers))
    if status in (400, 422, 500) and _NO_TOOLS.search(text):
        return NoNativeCalls(f"{message} Set tool_calls to auto or schema.")
    if status == 413 or (status in (400, 422, 500) and _OVERFLOW.search(text)):
        return ContextOverflow(message)
    if status in (408, 409) or status >= 500:
        return ModelUnavailable(message, _retry_after(headers))
    if 300 <= status < 400:
        place = masked(model, headers.get("Location", "another address"))
        return ModelError(f"The model {model} redirects to {place}, which is not followed. Correct base_url.")
    not_found = _NOT_FOUND.get(model.backend, "the model's name, and that base_url ends in /v1")
    hints = {401: "api_key_env", 403: "api_key_env", 404: not_found}
    return ModelError(f"{message} Check {hints[status]}." if status in hints else message)


def unreachable(model: Model, error: BaseException) -> ModelError:
    cause = masked(model, error) or f"no answer in {model.request_timeout_s:g} s"
    return ModelUnavailable(f"The model {model} cannot be reached: {cause}. Is its server up?")


def unusable(model: Model, error: object) -> ModelError:
    return ModelUnavailable(f"The model {model} sent no usable reply: {masked(model, error)}.")


def masked(model: Model, said: object) -> str:
    """Servers echo a wrong key, errors name a proxy with its password, and this text goes into the journal."""
    text = secrets.mask(re.sub(r"://[^/\s]{1,500}@", "://", str(said)))
    for key in filter(None, map(secrets.read, model.key_names)):  # however short
        text = text.replace(key, "[key]")
    return text.strip()[:500]


def _retry_after(headers: Mapping[str, str]) -> float | None:
    value = headers.get("Retry-After", "")
    try:
        seconds = float(value) if value[:1].isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return None
    return min(max(seconds, 0), MAX_RETRY_AFTER)
