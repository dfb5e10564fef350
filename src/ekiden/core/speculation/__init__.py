"""Which guesses a step checks. A guess counts only if it equals the model's own draw, so none can change an output."""

from ekiden.core.config import SpeculativeConfig

_USUAL_LENGTHS = {"SA": 15, "NGram": 15, "Draft_Target": 4, "Eagle3": 3}


def draft_length(config: SpeculativeConfig) -> int:
    return _USUAL_LENGTHS[config.decoding_type] if config.max_draft_len is None else config.max_draft_len
