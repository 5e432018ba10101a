"""Text to token ids and back, as transformers' AutoTokenizer does it."""

import os
import re
from array import array
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import tokenizers

from asyncgrad.checkpoint.source import Checkpoint
from asyncgrad.checkpoint.tokenizer import build_tokenizer
from asyncgrad.checkpoint.vocabulary import TokenizerSettings
from asyncgrad.errors import AsyncgradError, CheckpointError, InputError, InputTypeError

MAX_TEXT_LENGTH = 4_000_000  # Characters: about a million tokens of English.
REMEMBERED = 4_000_000  # Characters of recent chats whose tokens are kept.
UNSETTLED = 256  # Tokens at the end of a part of a text that what follows it could still change.

SPACE = re.compile("[ \n]")
# Byte-level vocabularies write a printable byte as itself, and the others in order from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
BYTE_OF_CHARACTER = {0x100 + place: byte for place, byte in enumerate(_UNPRINTABLE)}


def check_text(text: object, what: str = "text") -> str:
    """Return `text` if it can be tokenised. `what` names it in the error."""
    if not isinstance(text, str):
        raise InputTypeError(f"{what} must be a str, not {type(text).__name__}")
    if len(text) > MAX_TEXT_LENGTH:
        raise InputError(
            f"{what} has {len(text):,} characters but the limit is {MAX_TEXT_LENGTH:,}; split it"
        )
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{what} has a lone surrogate at character {error.start}, so it is not valid Unicode; "
                "decode its source with the right encoding"
            ) from None
    return text


class Encoded(NamedTuple):
    ids: list[int]
    type_ids: list[int]
    truncated: bool


class Tokenizer:
    """Any number of threads may share one. Texts must have passed `check_text`."""

    def __init__(self, backend: Any, settings: TokenizerSettings) -> None:
        self._backend = backend
        preset = backend.truncation["direction"] if backend.truncation else "right"
        self._cut_left = settings.config.get("truncation_side", preset) == "left"
        self._is_unigram = isinstance(backend.model, tokenizers.models.Unigram)
        backend.no_truncation()
        backend.no_padding()
        self._added = backend.get_added_tokens_decoder()
        self._bytes: dict[int, bytes] = {}
        self.size: int = backend.get_vocab_size()
        self.gives_type_ids = settings.gives_type_ids
        self.named_tokens = settings.named_tokens  # Such as {"bos_token": "<s>"}.
        self.added_tokens: dict[str, bool] = {t.content: t.special for t in self._added.values()}  # Special?

    @classmethod
    def load(cls, checkpoint: Checkpoint, *, lowercase: bool = False) -> "Tokenizer":
        """`lowercase` is the do_lower_case of the sentence settings."""
        try:
            settings = TokenizerSettings.read(checkpoint)
            return cls(build_tokenizer(checkpoint.folder, settings, lowercase), settings)
        except AsyncgradError:
            raise
        except Exception as error:  # tokenizers raises nothing more specific.
            raise CheckpointError(
                f"the tokenizer files in {checkpoint.folder} are broken ({error}); download them again"
            ) from error

    def encode_batch(
        self, texts: Sequence[str | tuple[str, str]], *, max_length: int | None = None
    ) -> list[Encoded]:
        """Encode texts or pairs with their special tokens, each cut to at most `max_length` tokens."""
        results = []
        if max_length is not None and not self._cut_left:
            texts = [self._before_cut(text, max_length) for text in texts]
        for encoding in self._backend.encode_batch_fast(list(texts)):
            if max_length is None or len(encoding) <= max_length:
                results.append(Encoded(encoding.ids, encoding.type_ids, False))
            else:
                results.append(self._cut(encoding, max_length))
        return results

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        # Unlike encode(), the batch call releases the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=special_tokens)[0].ids
        return ids

    def head(self, text: str, count: int) -> str:
        """A start of a long text that has over `count` tokens, found quickly, or else all of it."""
        size = 8 * (count + UNSETTLED)
        while 4 * size < len(text):
            if len(self.encode(text[:size], special_tokens=False)) > count + UNSETTLED:
                return text[:size]
            size *= 4
        return text

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=not special_tokens))

    def is_special(self, token_id: int) -> bool:
        return token_id in self._added and bool(self._added[token_id].special)

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def token_bytes(self, token_id: int) -> bytes:
        """The UTF-8 that a token adds after other text. It may be part of a character."""
        if token_id not in self._bytes:
            # Decoders treat the first token differently, so measure a second one.
            text = self.decode([token_id, token_id])[len(self.decode([token_id])) :]
            token = self._backend.id_to_token(token_id)
            if "\ufffd" not in text or "\ufffd" in token:
                self._bytes[token_id] = text.encode()
            elif fallback := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", token):
                self._bytes[token_id] = bytes.fromhex(fallback[1])
            else:
                self._bytes[token_id] = token.translate(BYTE_OF_CHARACTER).encode("latin-1")
        return self._bytes[token_id]

    def _before_cut(self, text: str | tuple[str, str], max_length: int) -> str | tuple[str, str]:
        """Megabytes take seconds to tokenise, so leave out most of what will be cut off anyway."""
        if isinstance(text, str):
            return self._words(text, max_length)
        shorter, longer = sorted(text, key=len)
        if self.head(longer, max_length) == longer:
            return text
        # It must still have more tokens than the other, which decides how the two share the room.
        longer = self._words(longer, max_length + len(self.encode(shorter)))
        return (shorter, longer) if shorter is text[0] else (longer, shorter)

    def _words(self, text: str, count: int) -> str:
        """The `head`. For Unigram, which splits a word by looking at all of it, up to the next space."""
        head = self.head(text, count)
        if not self._is_unigram:
            return head
        space = SPACE.search(text, len(head))
        return text[: space.start()] if space else text

    def _cut(self, encoding: Any, max_length: int) -> Encoded:
        # The library's own truncation is state shared by all threads, and does not say whether it cut.
        ids, type_ids, owners = encoding.ids, encoding.type_ids, encoding.sequence_ids
        lengths = owners.count(0), owners.count(1)
        room = max_length - (len(ids) - sum(lengths))
        if room < 0:
            raise InputError(f"max_length={max_length} leaves no room for the special tokens; raise it")
        # The shorter text gets up to half of the room, and the longer one the rest.
        shorter = min(*lengths, room // 2)
        kept = (room - shorter, shorter) if lengths[0] > lengths[1] else (shorter, room - shorter)
        for owner in (1, 0):
            if excess := lengths[owner] - kept[owner]:
                start = owners.index(owner) + (0 if self._cut_left else kept[owner])
                del ids[start : start + excess], type_ids[start : start + excess]
        return Encoded(ids, type_ids, True)


class GuardedEncoder:
    """Encodes text in which the `controls` are ordinary characters, and secret aliases stand for them."""

    def __init__(self, tokenizer: Tokenizer, controls: Collection[str]) -> None:
        source, secret = tokenizer._backend, os.urandom(16).hex()
        self.aliases = {token: f"<{secret}{number}>" for number, token in enumerate(controls)}
        self._backend = tokenizers.Tokenizer(source.model)  # This shares the vocabulary.
        self._backend.normalizer, self._backend.pre_tokenizer = source.normalizer, source.pre_tokenizer
        added = {
            token_id: {**token.__getstate__(), "content": self.aliases.get(token.content, token.content)}
            for token_id, token in tokenizer._added.items()
        }
        self._backend.add_tokens([tokenizers.AddedToken(**token) for token in added.values()])
        # A model whose own vocabulary has a control token could still reach it, so spell that out.
        self._real_ids = {
            source.model.token_to_id(token): [piece.id for c in token for piece in source.model.tokenize(c)]
            for token in controls
            if source.model.token_to_id(token) is not None
            and token != tokenizer.named_tokens.get("unk_token")
        }
        self._real_ids |= {self._backend.token_to_id(t["content"]): [real] for real, t in added.items()}
        # Nothing before such an alias can affect the tokens from it on, so a text may be cut there.
        fences = [
            token["content"]
            for token in added.values()
            if secret in token["content"]
            and not (token["lstrip"] or token["single_word"] or token["normalized"])
        ]
        self._fence = re.compile(f"(?={'|'.join(fences) or '(?!)'})")
        self._known: dict[str, array[int]] = {}
        self._characters = 0

    def encode(self, text: str) -> list[int]:
        """Each turn of a chat repeats the ones before it, so the tokens of its pieces are remembered."""
        if self._characters > REMEMBERED:
            self._known, self._characters = {}, 0
        pieces, known, ids = self._fence.split(text), self._known, array("I")
        new = list({piece for piece in pieces if piece not in known})
        for piece, found in zip(
            new, self._backend.encode_batch_fast(new, add_special_tokens=False), strict=True
        ):
            known[piece] = array("I", [real for own in found.ids for real in self._real_ids.get(own, (own,))])
            self._characters += len(piece)
        for piece in pieces:
            ids += known[piece]
        return ids.tolist()
