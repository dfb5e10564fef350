"""`ekiden simulate`: the real scheduler, handoff and router serve a trace, with a formula in place of the model."""
