"""Grammars on their way to the sampler. `runner.grammar` follows them from there."""
