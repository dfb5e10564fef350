"""Stop strings, found in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._stops, self._keep_stop = stops, keep_stop
        self._initials = {stop[0] for stop in stops}
        self.held = ""  # the end of the text so far, while it could still become a stop string
        self.found: str | None = None

    def feed(self, piece: str, armed: bool) -> str:
        """The text that is now certain to be output. A stop string that ends while not `armed` is ordinary text."""
        text, seen = self.held + piece, len(self.held)
        if self._initials.isdisjoint(text):
            return text
        if armed and (match := self._first_match(text, seen)):
            end, start, self.found = match
            self.held = ""
            return text[: end if self._keep_stop else start]
        certain = next((start for start in range(len(text)) if self._could_grow(text[start:])), len(text))
        self.held = text[certain:]
        return text[:certain]

    def _first_match(self, text: str, seen: int) -> tuple[int, int, str] | None:
        # The one that ends first, because that does not depend on where the tokens were cut.
        starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops)
        return min(((start + len(stop), start, stop) for start, stop in starts if start >= 0), default=None)

    def _could_grow(self, tail: str) -> bool:
        return tail[0] in self._initials and any(stop.startswith(tail) for stop in self._stops)
