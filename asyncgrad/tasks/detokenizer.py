"""Turn generated tokens into text that is safe to show as it arrives."""

import codecs
from collections.abc import Iterable, Sequence

from asyncgrad.errors import InputError, InputTypeError
from asyncgrad.tasks.tokenizer import Tokenizer, check_text

MAX_STOPS = 256  # Each is sought after every token, on the thread that all requests share.


class Detokenizer:
    """The pieces from `push` and then `flush` join to the text after the prompt, up to a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        if not isinstance(stop, Iterable):
            raise InputTypeError(f"stop must be a str or a list of them, not {type(stop).__name__}")
        self._stops = [
            check_text(text, "a stop string") for text in ([stop] if isinstance(stop, str) else stop)
        ]
        if len(self._stops) > MAX_STOPS:
            raise InputError(f"there are over {MAX_STOPS} stop strings; give fewer")
        if "" in self._stops:
            raise InputError("a stop string is empty, so it would end the text at once; remove it")
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        for token_id in prompt_ids[-3:]:  # A prompt of ids may end up to three bytes into a character.
            self._utf8.decode(tokenizer.token_bytes(token_id))
        self._at_start = not any(map(tokenizer.token_bytes, prompt_ids))
        self._held = ""
        self.stopped = False

    def push(self, token_id: int) -> str:
        """The text that this token makes final."""
        if self.stopped:
            return ""
        text = self._utf8.decode(self._tokenizer.token_bytes(token_id))
        if self._at_start and text:
            # SentencePiece marks every word with a space, which a text's first word does not keep.
            self._at_start = False
            if not self._tokenizer.decode([token_id]).startswith(" "):
                text = text.removeprefix(" ")
        return self._release(self._held + text) if self._stops else text

    def flush(self) -> str:
        """The text held back for a stop string that never came. An unfinished character is dropped."""
        text, self._held = self._held, ""
        return text

    def _release(self, text: str) -> str:
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        end = len(text)
        for stop in self._stops:
            start = text.find(stop[0], max(len(text) - len(stop), 0))
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1)
            if 0 <= start < end:
                end = start
        self._held = text[end:]
        return text[:end]
