"""Reading text that arrives in pieces as if it were all there.

Each method is a generator that yields while it waits for more. So nothing that it returns can depend on where the text
was cut. No character is scanned again once it is consumed, and at most a marker's length is held back.
"""

import re
from collections.abc import Callable, Generator

type Waiting[T] = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_IN_STRING = re.compile(r'["\\]')
_OUTSIDE_STRING = re.compile(r'["{}<]')


class Cursor:
    def __init__(self) -> None:
        self.tape: list[str] | None = None  # while it is a list, all that is consumed is added to it
        self._text, self._at, self._ended = "", 0, False

    def feed(self, piece: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + piece, 0, last

    def sees(self, marker: str) -> Waiting[bool]:
        while not self._text.startswith(marker, self._at):
            if self._ended or not marker.startswith(self._text[self._at : self._at + len(marker)]):
                return False
            yield
        return True

    def take(self, *markers: str) -> Waiting[str]:
        """The first of these that comes next, or nothing."""
        for marker in markers:
            if (yield from self.sees(marker)):
                return self._consume(self._at + len(marker))
        return ""

    def space(self) -> Waiting[str]:
        pieces = []
        while True:
            run = _SPACE.match(self._text, self._at)
            assert run
            pieces.append(self._consume(run.end()))
            if self._ended or self._at < len(self._text):
                return "".join(pieces)
            yield

    def rest(self, sink: Sink) -> Waiting[None]:
        while True:
            sink(self._consume(len(self._text)))
            if self._ended:
                return
            yield

    def until(self, marker: str, sink: Sink) -> Waiting[bool]:
        """Pass on the text before the marker, and consume both. Returns whether the marker came."""
        while (found := self._text.find(marker, self._at)) < 0:
            text = self._text
            held = text.find(marker[0], max(self._at, len(text) - len(marker)))
            while held >= 0 and not marker.startswith(text[held:]):
                held = text.find(marker[0], held + 1)
            sink(self._consume(len(text) if held < 0 or self._ended else held))
            if self._ended:
                return False
            yield
        sink(self._consume(found))
        self._consume(found + len(marker))
        return True

    def text_until(self, marker: str) -> Waiting[str | None]:
        pieces: list[str] = []
        return "".join(pieces) if (yield from self.until(marker, pieces.append)) else None

    def close_string(self, sink: Sink) -> Waiting[bool]:
        """Pass on the rest of a JSON string, its closing quote included."""
        while (found := (yield from self._find(_IN_STRING, sink))) == "\\":
            sink(self._consume(self._at + 1))
            while self._at == len(self._text) and not self._ended:
                yield
            sink(self._consume(self._at + 1))
        sink(self._consume(self._at + len(found)))
        return bool(found)

    def close_object(self, sink: Sink) -> Waiting[bool]:
        """Pass on the rest of a JSON object. A tag ends it too, since a model may forget a brace."""
        depth = 1
        while depth:
            if (found := (yield from self._find(_OUTSIDE_STRING, sink))) in ("", "<"):
                return False
            sink(self._consume(self._at + 1))
            if found == '"':
                yield from self.close_string(sink)
            else:
                depth += 1 if found == "{" else -1
        return True

    def _find(self, characters: re.Pattern[str], sink: Sink) -> Waiting[str]:
        """Pass on the text before the first of them, and return that one, unconsumed."""
        while True:
            found = characters.search(self._text, self._at)
            sink(self._consume(found.start() if found else len(self._text)))
            if found or self._ended:
                return found[0] if found else ""
            yield

    def _consume(self, end: int) -> str:
        piece = self._text[self._at : end]
        self._at += len(piece)
        if self.tape is not None:
            self.tape.append(piece)
        return piece
