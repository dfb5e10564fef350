"""The process that holds a model and speaks token ids."""
