"""What a drafter's `config.json` says, and whether it fits its target."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct, structs

from ekiden.core.config import Positive
from ekiden.core.errors import StartupError
from ekiden.core.spec.model import ModelSpec
from ekiden.core.spec.parse import parse_spec


class DrafterSpec(Struct, frozen=True):
    folder: str
    spec: ModelSpec  # its `vocab_size` is that of its head
    taps: tuple[int, ...] = ()  # for an EAGLE-3 head: the target's layers whose outputs it reads


class _EagleConfig(Struct):
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] | None = None
    use_aux_hidden_state: bool = True


class _Head(Struct):
    vocab_size: Positive
    draft_vocab_size: Positive | None = None
    target_hidden_size: Positive | None = None
    eagle_config: _EagleConfig | None = None


def parse_draft_model(folder: str, values: Mapping[str, Any]) -> DrafterSpec:
    if "draft_vocab_size" in values:
        raise StartupError("it is an EAGLE-3 head; set decoding_type to Eagle3")
    return DrafterSpec(folder, parse_spec(values))


def parse_eagle_head(folder: str, values: Mapping[str, Any], target: ModelSpec) -> DrafterSpec:
    # The last is a layer's input to some servers and its output to others, so neither reading is safe.
    for key in ("speculators_model_type", "norm_before_residual", "norm_before_fc", "eagle_aux_hidden_state_layer_ids"):
        if values.get(key):
            raise StartupError(f"an EAGLE-3 head with {key!r} is not supported")
    try:
        head = msgspec.convert(values, _Head)
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json: {error}") from None
    as_llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "tie_word_embeddings": False}
    spec = parse_spec({**values, **as_llama})
    if spec.layers != 1:
        raise StartupError(f"num_hidden_layers is {spec.layers}; an EAGLE-3 head has 1")
    for name, ours, theirs in (
        ("vocab_size", head.vocab_size, target.vocab_size),
        ("hidden_size", head.target_hidden_size or spec.hidden_size, target.hidden_size),
    ):
        if ours != theirs:
            raise StartupError(f"it is for a model whose {name} is {ours}, and this one's is {theirs}")
    config = head.eagle_config or _EagleConfig()
    if not config.use_aux_hidden_state:
        raise StartupError("an EAGLE-3 head with 'use_aux_hidden_state: false' is not supported")
    taps = tuple(sorted(config.eagle_aux_hidden_state_layer_ids or (1, target.layers // 2 - 1, target.layers - 4)))
    if taps[0] < 0 or taps[-1] >= target.layers:
        raise StartupError(f"it reads layers {list(taps)}, and the model has {target.layers}")
    return DrafterSpec(folder, structs.replace(spec, vocab_size=head.draft_vocab_size or head.vocab_size), taps)
