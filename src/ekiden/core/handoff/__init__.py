"""Moving KV pages between workers: the reader pulls, then checks. docs/disaggregation.md has the rules."""
