"""How a Whisper checkpoint asks to be prompted and decoded."""

from collections.abc import Mapping

from asyncgrad.checkpoint.config import Config
from asyncgrad.checkpoint.generation import REFUSED
from asyncgrad.checkpoint.source import Checkpoint
from asyncgrad.errors import CheckpointError, InputError

DETECTED = -1  # In a prompt: the language token that the model finds most likely.
IMPLEMENTED = ("begin_suppress_tokens", "forced_decoder_ids", "suppress_tokens")
ALSO_REFUSED: dict[str, tuple[object, ...]] = {
    "condition_on_prev_tokens": (False,),
    "force_unique_generate_call": (False,),
    "no_speech_threshold": (None,),
    "repetition_penalty": (1,),
}
# Fine-tuned checkpoints often give their language by name.
_NAMES = """
afrikaans:af albanian:sq amharic:am arabic:ar armenian:hy assamese:as azerbaijani:az bashkir:ba basque:eu
belarusian:be bengali:bn bosnian:bs breton:br bulgarian:bg burmese:my cantonese:yue castilian:es catalan:ca
chinese:zh croatian:hr czech:cs danish:da dutch:nl english:en estonian:et faroese:fo finnish:fi flemish:nl
french:fr galician:gl georgian:ka german:de greek:el gujarati:gu haitian:ht haitian_creole:ht hausa:ha
hawaiian:haw hebrew:he hindi:hi hungarian:hu icelandic:is indonesian:id italian:it japanese:ja javanese:jw
kannada:kn kazakh:kk khmer:km korean:ko lao:lo latin:la latvian:lv letzeburgesch:lb lingala:ln lithuanian:lt
luxembourgish:lb macedonian:mk malagasy:mg malay:ms malayalam:ml maltese:mt mandarin:zh maori:mi marathi:mr
moldavian:ro moldovan:ro mongolian:mn myanmar:my nepali:ne norwegian:no nynorsk:nn occitan:oc panjabi:pa
pashto:ps persian:fa polish:pl portuguese:pt punjabi:pa pushto:ps romanian:ro russian:ru sanskrit:sa
serbian:sr shona:sn sindhi:sd sinhala:si sinhalese:si slovak:sk slovenian:sl somali:so spanish:es
sundanese:su swahili:sw swedish:sv tagalog:tl tajik:tg tamil:ta tatar:tt telugu:te thai:th tibetan:bo
turkish:tr turkmen:tk ukrainian:uk urdu:ur uzbek:uz valencian:ca vietnamese:vi welsh:cy yiddish:yi yoruba:yo
"""
LANGUAGE_CODES = dict(pair.replace("_", " ").split(":") for pair in _NAMES.split())


class SpeechSettings:
    def __init__(self, checkpoint: Checkpoint, vocab_size: int, positions: int) -> None:
        """This blocks."""
        config = self._config = checkpoint.read("generation_config.json")
        if "no_timestamps_token_id" not in config:
            raise CheckpointError(
                f"{config.origin} has no 'no_timestamps_token_id'; "
                "copy that file from the Whisper model that this one was trained from"
            )
        for key, allowed in (REFUSED | ALSO_REFUSED).items():
            if key not in IMPLEMENTED:
                config.choice(key, *allowed)
        self._vocab_size, self._positions = vocab_size, positions
        self.start, self.end = self._id("decoder_start_token_id"), self._id("eos_token_id")
        self.first_timestamp = self._id("no_timestamps_token_id") + 1
        self.latest_start = int(config.number("max_initial_timestamp_index", vocab_size))
        self.suppressed = self._ids("suppress_tokens")
        self.suppressed_first = self._ids("begin_suppress_tokens")
        self.languages, self._tasks = self._named_ids("lang_to_id"), self._named_ids("task_to_id")
        self._forced = self._forced_ids(config if "forced_decoder_ids" in config else checkpoint.config)
        try:
            self.token_limit(len(self.prompt(None, None, True)))
        except InputError as error:
            raise CheckpointError(f"{config.origin} cannot be followed: {error}") from None

    def prompt(self, language: object, task: object, timestamps: bool) -> list[int]:
        """The tokens that start each window, as transformers builds them."""
        language = self._config.get("language") if language is None else language
        task = self._config.get("task") if task is None else task
        chosen = DETECTED if language is None else self._language_id(language)
        tasks = list(self._tasks) or ["transcribe"]
        if task is not None and task not in tasks:
            raise InputError(f"this model's task must be {' or '.join(map(repr, tasks))}, not {task!r:.60}")
        if not self.languages:
            tokens = []
        elif language is None and task is None:
            tokens = self._forced or [DETECTED]
        else:
            tokens = [chosen, *([self._tasks[str(task or "transcribe")]] if self._tasks else [])]
        return [self.start, *tokens] + [self.first_timestamp - 1] * (not timestamps)

    def language_of(self, prompt: list[int]) -> str:
        return next((code for code, token in self.languages.items() if token in prompt), "en")

    def token_limit(self, prompt_length: int) -> int:
        """The most new tokens in one window."""
        most = self._config.size("max_new_tokens", "max_length", default=self._positions)
        return min(most, self._positions - prompt_length)

    def _language_id(self, language: object) -> int:
        name = language.lower().strip("<|>") if isinstance(language, str) else ""
        known = self.languages or {"en": DETECTED}
        if (code := LANGUAGE_CODES.get(name, name)) not in known:
            raise InputError(
                f"this model has no language {language!r:.60}; pass None, or one of {' '.join(sorted(known))}"
            )
        return known[code]

    def _is_id(self, token: object) -> bool:
        return type(token) is int and 0 <= token < self._vocab_size

    def _id(self, key: str) -> int:
        value = self._config[key]
        token: int = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not self._is_id(token):
            raise self._config.invalid(key, "one token id")
        return token

    def _ids(self, key: str) -> list[int]:
        tokens = self._config.get(key, [])
        if not isinstance(tokens, list) or any(type(token) is not int for token in tokens):
            raise self._config.invalid(key, "a list of token ids")
        return list(filter(self._is_id, tokens))  # transformers passes over those outside the vocabulary.

    def _named_ids(self, key: str) -> Mapping[str, int]:
        named = self._config.section(key)
        if not all(map(self._is_id, named.values())):
            raise self._config.invalid(key, "a map from names to token ids")
        return {name.strip("<|>"): token for name, token in named.items()}

    def _forced_ids(self, config: Config) -> list[int]:
        """Older checkpoints spell their prompt as [position, token] pairs. A null language is detected."""
        pairs, tokens = config.get("forced_decoder_ids", []), []
        for position, pair in enumerate(pairs if isinstance(pairs, list) else [pairs], 1):
            match pair:
                case [1, None] if position == 1:
                    tokens.append(DETECTED)
                case [place, token] if place == position and self._is_id(token):
                    tokens += [token] * (token != self.first_timestamp - 1)
                case _:
                    raise config.invalid("forced_decoder_ids", "a token for each position from 1")
        return tokens
