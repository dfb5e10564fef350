"""What a checkpoint's `config.json` says about its decoder."""

from ekiden.core.spec.model import Experts, ModelSpec
from ekiden.core.spec.options import apply_options
from ekiden.core.spec.parse import parse_spec

__all__ = ["Experts", "ModelSpec", "apply_options", "parse_spec"]
