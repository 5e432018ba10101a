"""How a checkpoint asks to be sampled."""

from dataclasses import dataclass

from asyncgrad.checkpoint.config import exists
from asyncgrad.checkpoint.source import Checkpoint

# Options that change the tokens and are not implemented, each with the values that turn it off.
REFUSED: dict[str, tuple[object, ...]] = {
    "bad_words_ids": (None, []),
    "begin_suppress_tokens": (None, []),
    "constraints": (None, []),
    "dola_layers": (None,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "exponential_decay_length_penalty": (None,),
    "force_words_ids": (None, []),
    "forced_bos_token_id": (None,),
    "forced_decoder_ids": (None, []),
    "forced_eos_token_id": (None,),
    "guidance_scale": (1,),
    "max_time": (None,),
    "min_length": (0,),
    "min_new_tokens": (0,),
    "min_p": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beam_groups": (1,),
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "penalty_alpha": (0,),
    "sequence_bias": (None, [], {}),
    "stop_strings": (None, []),
    "suppress_tokens": (None, []),
    "token_healing": (False,),
    "top_h": (None,),
    "typical_p": (1,),
    "watermarking_config": (None,),
}
SAMPLING_TOP_K = 50  # What transformers uses when a checkpoint samples and gives no top_k.


@dataclass(frozen=True)
class GenerationDefaults:
    eos_ids: frozenset[int]
    temperature: float  # 0 is greedy.
    top_k: int  # 0 is off.
    top_p: float
    repetition_penalty: float
    max_tokens: int | None
    max_length: int | None = None  # With the prompt. It counts only where there is no max_tokens.

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "GenerationDefaults":
        # Older checkpoints keep these settings in config.json.
        own = checkpoint.read("generation_config.json")
        config = own if exists(checkpoint.folder / "generation_config.json") else checkpoint.config
        for key, allowed in REFUSED.items():
            config.choice(key, *allowed)
        with_eos = config if "eos_token_id" in config else checkpoint.config
        eos = with_eos.get("eos_token_id", [])
        eos_ids = eos if isinstance(eos, list) else [eos]
        if any(type(token) is not int for token in eos_ids):
            raise with_eos.invalid("eos_token_id", "a token id or a list of them")
        samples = config.choice("do_sample", False, True)
        return cls(
            eos_ids=frozenset(eos_ids),
            temperature=config.number("temperature", 1.0) if samples else 0.0,
            top_k=int(config.number("top_k", SAMPLING_TOP_K if samples else 0)),
            top_p=config.number("top_p", 1.0, most=1),
            repetition_penalty=config.positive("repetition_penalty", 1.0),
            max_tokens=config.size("max_new_tokens") if "max_new_tokens" in config else None,
            # In config.json, it is only the default of 20 that old releases saved with every model.
            max_length=own.size("max_length") if "max_length" in own else None,
        )
