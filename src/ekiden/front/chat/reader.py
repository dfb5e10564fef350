"""A chat's reply, split into reasoning, the answer and tool calls as it arrives."""

from ekiden.front.chat.calls import Calls
from ekiden.front.chat.cursor import Cursor, Waiting
from ekiden.front.chat.form import Form
from ekiden.front.chat.syntax import AFTER_THINKING, ARGS, CALL_ID, END_THINK, THINK


class Prose:
    """Text whose trailing whitespace is held back, since a marker after it would make it mere layout."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._held: list[str] = []

    def add(self, piece: str) -> None:
        if kept := piece.rstrip():
            self.keep_space()
            self._pieces.append(kept)
        if len(kept) < len(piece):
            self._held.append(piece[len(kept) :])

    def keep_space(self) -> None:
        self._pieces += self._held
        self._held.clear()

    def drop_space(self) -> None:
        self._held.clear()

    def take(self) -> str:
        text = "".join(self._pieces)
        self._pieces.clear()
        return text


class Reader:
    def __init__(self, form: Form, guided: bool) -> None:
        """A `guided` answer may hold a marker as data, so then a reply is either calls or the answer."""
        self._form, self._guided = form, guided
        self._cursor = Cursor()
        self.reasoning, self.answer, self.calls = Prose(), Prose(), Calls(self._cursor, form)
        self._reading = self._read()

    @staticmethod
    def markers(form: Form) -> list[str]:
        """It must see these even if they are special tokens."""
        syntax = form.syntax
        of_calls = [syntax.opener, syntax.closer, ARGS, CALL_ID] if form.functions and not syntax.bare else []
        return of_calls + ([] if form.thinking == "off" else [THINK, END_THINK])

    @property
    def has_enough(self) -> bool:
        """Whether generation can stop."""
        return self._form.ends_at_first_call and self.calls.count > 0 and not self.calls.unfinished

    def feed(self, piece: str) -> None:
        self._cursor.feed(piece, last=False)
        next(self._reading, None)

    def end(self, cut: bool) -> None:
        """What is still undecided becomes text, unless it is the syntax of a call that was `cut` short."""
        opened = self._cursor.tape is not None and not self._form.syntax.bare
        if not (cut and (opened or self.calls.count or self._form.must_call)):
            self._cursor.feed("", last=True)
            next(self._reading, None)

    def _read(self) -> Waiting[None]:
        form, cursor = self._form, self._cursor
        if form.thinking != "off":
            yield from self._read_reasoning()
        if form.functions and (self._guided or form.syntax.bare):
            yield from self._read_leading_calls()
        elif form.functions:
            while self._wants_calls() and (yield from cursor.until(form.syntax.opener, self.answer.add)):
                yield from self._read_calls(form.syntax.opener)
        if self._wants_calls():
            yield from cursor.rest(self.answer.add)
        if not self.calls.count:
            self.answer.keep_space()

    def _wants_calls(self) -> bool:
        return self._form.parallel or not self.calls.count

    def _read_reasoning(self) -> Waiting[None]:
        cursor = self._cursor
        space = yield from cursor.space()
        if not (yield from cursor.take(THINK)) and self._form.thinking == "optional":
            self.answer.add(space)
            return
        yield from cursor.space()
        yield from cursor.until(END_THINK, self.reasoning.add)
        # Whitespace past what the grammar asks for is part of a guided answer.
        yield from cursor.take(AFTER_THINKING) if self._guided else cursor.space()

    def _read_leading_calls(self) -> Waiting[None]:
        syntax = self._form.syntax
        if syntax.bare:
            yield from self._read_calls("")
            return
        while self._wants_calls():
            self.answer.add((yield from self._cursor.space()))
            if not (yield from self._cursor.take(syntax.opener)):
                return
            yield from self._read_calls(syntax.opener)

    def _read_calls(self, opener: str) -> Waiting[None]:
        """Up to the closer. Text that turns out to be no call goes to the answer."""
        cursor, syntax = self._cursor, self._form.syntax
        cursor.tape, called = [opener], False
        while self._wants_calls():
            while (yield from cursor.space()) or (yield from cursor.take(syntax.opener, *"[],;")):
                pass
            closed = yield from cursor.take(syntax.closer)
            if called:
                cursor.tape = []
            if closed or not (yield from self.calls.read_one()):
                break
            self.answer.drop_space()
            cursor.tape, called = [], True
        self.answer.add("".join(cursor.tape))
        cursor.tape = None
