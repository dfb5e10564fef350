"""Which guesses a step checks. A guess counts only if it equals the model's own draw, so none can change an output."""
