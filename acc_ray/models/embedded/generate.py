"""Generation: SmolLM2's chat format, sampling, and decoding under a JSON Schema."""

import asyncio
import json
import re
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, apply_token_bitmask_inplace, fill_next_token_bitmask

from acc_ray.core.errors import ContextOverflow, ModelError
from acc_ray.core.models import Model
from acc_ray.core.prompts import Message, OnText, Prompt, Reply, size_of
from acc_ray.core.values import Json, JsonObject
from acc_ray.models.embedded.files import prepare
from acc_ray.models.embedded.network import Network, Scores

DEFAULT_MAX_TOKENS = 512
LEAST_ROOM = 64
PREFILL_CHUNK = 256
REPEAT_PENALTY = 1.1  # free text only: a small model that always takes the likeliest token goes in circles
_INSIDE_MARKER = re.compile(r"(?<=<)(?=\||[a-z_]+>)")  # split there, no text can spell a control token
_BOUNDS: dict[str, JsonObject] = {
    "string": {"maxLength": 1000},
    "array": {"maxItems": 32},
    "integer": {"minimum": -(10**15), "maximum": 10**15},
}


class Embedded:
    """Serves one call at a time, on its own thread."""

    def __init__(self, model: Model) -> None:
        folder = prepare(model.model)
        config = json.loads((folder / "config.json").read_bytes())
        self._network = Network(folder, config)
        vocabulary = (folder / "tokenizer.json").read_text(encoding="utf-8")
        self._tokenizer = LLTokenizer(vocabulary, n_vocab=config["vocab_size"], eos_token=config["eos_token_id"])
        self._open, self._close = self._tokenizer.tokenize_str("<|im_start|><|im_end|>", parse_special=True)
        self._mask = allocate_token_bitmask(1, self._tokenizer.vocab_size)
        self._random = np.random.default_rng()
        self._thread = ThreadPoolExecutor(1, "model")

    async def reply(self, prompt: Prompt, on_text: OnText | None = None) -> Reply:
        if prompt.images:
            raise ModelError("The embedded model cannot see images. Give the role a model that can.")
        loop, abandoned = asyncio.get_running_loop(), threading.Event()

        def tell(text: str) -> None:
            if on_text and not abandoned.is_set():
                on_text(text)

        def tell_from_thread(text: str) -> None:
            loop.call_soon_threadsafe(tell, text)

        try:
            return await loop.run_in_executor(self._thread, self._generate, prompt, tell_from_thread, abandoned.is_set)
        finally:
            abandoned.set()

    async def stream(self, prompt: Prompt, texts_too: bool = True) -> AsyncIterator[str | Reply]:
        """The text so far, again and again, and then the reply."""
        texts: asyncio.Queue[str | None] = asyncio.Queue()
        call = asyncio.create_task(self.reply(prompt, texts.put_nowait if texts_too else None))
        call.add_done_callback(lambda _: texts.put_nowait(None))
        try:
            while (text := await texts.get()) is not None:
                yield text
            yield await call
        finally:
            call.cancel()

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _generate(self, prompt: Prompt, on_text: OnText, abandoned: Callable[[], bool]) -> Reply:
        window = self._network.window
        if size_of(prompt.messages) > window * 16 or len(tokens := self._encode(prompt.messages)) > window - LEAST_ROOM:
            raise ContextOverflow(f"The prompt does not fit the embedded model's window of {window:,} tokens.")
        limit = min(prompt.max_tokens or DEFAULT_MAX_TOKENS, window - len(tokens))
        matcher = self._matcher(prompt.schema) if prompt.schema else None
        sequence = self._network.sequence_for(tokens)
        unread, written, finished = tokens[len(sequence.tokens) :], list[int](), False
        while not finished and len(written) < limit and not abandoned():
            scores = self._network.extend(sequence, unread[:PREFILL_CHUNK])
            if unread := unread[PREFILL_CHUNK:]:
                continue
            if (token := self._choose(scores, written, matcher, prompt.temperature)) == self._tokenizer.eos_token:
                finished = True
                break
            unread = [token]
            if matcher:  # what the schema forces next is read in one pass instead of being guessed token by token
                matcher.consume_token(token)
                matcher.consume_tokens(forced := matcher.compute_ff_tokens())
                if matcher.is_error():
                    raise ModelError(f"The embedded model cannot follow this schema: {matcher.get_error()[:300]}")
                unread, finished = [token, *forced], matcher.is_stopped()
            written += unread
            on_text(self._tokenizer.decode_str(written).rstrip("\N{REPLACEMENT CHARACTER}"))
        return Reply(self._tokenizer.decode_str(written), (), len(tokens), len(written), truncated=not finished)

    def _encode(self, messages: list[Message]) -> list[int]:
        tokens: list[int] = []
        for message in messages:
            pieces = _INSIDE_MARKER.split(f"{message['role']}\n{message['content']}")
            text = [token for piece in pieces for token in self._tokenizer.tokenize_str(piece)]
            tokens += [self._open, *text, self._close, *self._tokenizer.tokenize_str("\n")]
        return [*tokens, self._open, *self._tokenizer.tokenize_str("assistant\n")]

    def _matcher(self, schema: JsonObject) -> LLMatcher:
        grammar = LLMatcher.grammar_from_json_schema(
            _bounded(schema),
            overrides={
                "whitespace_flexible": False,
                "item_separator": ", ",
                "key_separator": ": ",
                "coerce_one_of": True,
                "lenient": True,  # the answer is validated in full afterwards
            },
        )
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise ModelError(f"The embedded model cannot follow this schema: {matcher.get_error()[:300]}")
        return matcher

    def _choose(self, scores: Scores, written: list[int], matcher: LLMatcher | None, temperature: float | None) -> int:
        if matcher:
            fill_next_token_bitmask(matcher, self._mask)
            apply_token_bitmask_inplace(scores, self._mask)
        elif written:
            used = scores[0, written]
            scores[0, written] = np.where(used > 0, used / REPEAT_PENALTY, used * REPEAT_PENALTY)
        if temperature:
            return int((scores / temperature + self._random.gumbel(size=scores.shape)).argmax())
        return int(scores.argmax())


def _bounded(schema: Json) -> Json:
    """A small model does not stop by itself: give every open-ended value an end, and objects no extra keys."""
    if isinstance(schema, list):
        return [_bounded(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {key: value if key in ("enum", "const", "default") else _bounded(value) for key, value in schema.items()}
    kind = schema.get("type")
    if kind == "object" and "properties" in schema:
        return {"additionalProperties": False} | inner
    is_open = isinstance(kind, str) and not any(key.startswith(("min", "max", "enum", "const")) for key in schema)
    return _BOUNDS.get(str(kind), {}) | inner if is_open else inner
