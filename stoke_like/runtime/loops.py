"""The loops that the running code is in, and a way to act when one has finished its body.

A script makes no call to us between the end of its loop's body and the start of the next, and by
the next call it has moved its counters and drawn a batch. So the loop is found in the bytecode, and
a trace function, like a debugger's, waits for its turn.
"""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import attrs

#: A place in a program's run: the code and line of each frame, outermost first.
Place = tuple[tuple[CodeType, int], ...]

_STORES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")


@attrs.frozen(eq=False)
class Loop:
    """A `for` or `while` loop that is running."""

    frame: FrameType
    #: The calls that led to `frame`.
    callers: Place
    lines: range
    #: The offset of the instruction that it jumps back to.
    start: int
    #: The variable of `for name in ...`, or None.
    name: str | None

    def contains(self, place: Place) -> bool:
        """Whether `place` is in this loop, or in a function that it calls."""
        depth = len(self.callers)
        if len(place) <= depth or place[:depth] != self.callers:
            return False
        code, line = place[depth]
        return code is self.frame.f_code and line in self.lines

    def counter(self) -> int | None:
        """The value of the loop's variable, if that is an integer."""
        value = (self.frame.f_globals | dict(self.frame.f_locals)).get(self.name or "")
        return value if type(value) is int else None


def place() -> Place:
    """Return the place of the caller."""
    return _place_of(sys._getframe(1))


def running_loops() -> list[Loop]:
    """Return the loops around the caller, innermost first, without those of this package."""
    loops = []
    for frame in _outwards(sys._getframe(1)):
        if frame.f_globals.get("__name__", "").partition(".")[0] != "stoke_like":
            around = [loop for loop in _loops_in(frame) if frame.f_lineno in loop.lines]
            loops += sorted(around, key=lambda loop: -loop.lines.start)
    return loops


class EndOfBody:
    """Calls `action` once, when `loop` is about to take its next item or test its condition.

    What `action` raises is raised in the loop. Nothing is called if the loop is left before that.
    """

    def __init__(self, loop: Loop, action: Callable[[], object]) -> None:
        self._loop: Loop | None = loop
        self._action = action
        self._previous: tuple[Any, Any] = sys.gettrace(), loop.frame.f_trace
        loop.frame.f_trace = self._trace
        sys.settrace(_trace_no_other_frame)

    def cancel(self) -> None:
        """Stop waiting, and give a debugger its trace functions back."""
        loop, self._loop = self._loop, None
        if loop is not None:
            sys.settrace(self._previous[0])
            loop.frame.f_trace = self._previous[1]

    def _trace(self, frame: FrameType, event: str, _: object) -> None:
        if (loop := self._loop) is None:
            return
        if event == "line" and (frame.f_lineno == loop.lines.start or frame.f_lasti == loop.start):
            self.cancel()
            self._action()
        elif frame.f_lineno not in loop.lines or (event == "return" and not _can_resume(frame)):
            self.cancel()


def _trace_no_other_frame(*_: object) -> None:
    """Python calls a frame's own trace function only while the thread has one too."""


def _can_resume(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _place_of(frame: FrameType | None) -> Place:
    return tuple((each.f_code, each.f_lineno) for each in _outwards(frame))[::-1]


def _loops_in(frame: FrameType) -> list[Loop]:
    """Find the loops of a frame's code by their backward jumps."""
    code = [each for each in dis.get_instructions(frame.f_code) if each.opname != "EXTENDED_ARG"]
    # From Python 3.12 on, the exception handlers follow all other code, and jump back into it.
    moved = [each.offset for each in code if each.opname == "PUSH_EXC_INFO"]
    handlers = moved[0] if moved and sys.version_info >= (3, 12) else sys.maxsize
    loops: dict[int, Loop] = {}
    for jump in code:
        if "JUMP_BACKWARD" not in jump.opname or "NO_INTERRUPT" in jump.opname:
            continue
        body = [each for each in code if jump.argval <= each.offset <= jump.offset]
        is_for = body[0].opname == "FOR_ITER"
        if jump.offset > handlers and not (is_for and jump.argval > handlers):
            continue
        if header := _lines(body[:2] if is_for else [body[0], *_repeated_test(body)]):
            name = body[1].argval if is_for and body[1].opname in _STORES else None
            # Up to the next statement, so as to cover a handler that ends the body.
            last = max(_lines(body))
            others = _lines([each for each in code if each.offset < handlers])
            stop = min((line for line in others if line > last), default=max(_lines(code)) + 1)
            # A `continue` is an earlier jump of the same loop.
            lines = range(min(header), stop if jump.argval < handlers else last + 1)
            loops[lines.start] = Loop(frame, _place_of(frame.f_back), lines, jump.argval, name)
    return list(loops.values())


def _repeated_test(body: list[dis.Instruction]) -> Iterator[dis.Instruction]:
    """Yield the end of a `while` loop's body, where its test is repeated, last first."""
    first = min(_lines(body[:1]), default=0)
    for each in reversed(body):
        if each.opname.startswith(("RETURN", "RERAISE")) or max(_lines([each]), default=0) >= first:
            return
        yield each


def _lines(code: list[dis.Instruction]) -> list[int]:
    return [each.positions.lineno for each in code if each.positions and each.positions.lineno]
