"""Stop strings, found in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._stops, self._keep_stop = sorted(stops), keep_stop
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
        certain = self._first_beginning(text)
        self.held = text[certain:]
        return text[:certain]

    def _first_match(self, text: str, seen: int) -> tuple[int, int, str] | None:
        if not (present := [stop for stop in self._stops if stop in text]):
            return None
        # The one that ends first, because that does not depend on where the tokens were cut.
        starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in present)
        return min(((start + len(stop), start, stop) for start, stop in starts if start >= 0), default=None)

    def _first_beginning(self, text: str) -> int:
        """From where the rest of the text could still grow into a stop string."""
        stops = self._stops
        for start, char in enumerate(text):
            if char in self._initials:
                # If any begins with the tail, the first that sorts after it does.
                at = bisect_left(stops, tail := text[start:])
                if at < len(stops) and stops[at].startswith(tail):
                    return start
        return len(text)
