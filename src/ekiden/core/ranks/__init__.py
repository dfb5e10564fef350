"""How a model and its requests are divided among the ranks of one worker."""
