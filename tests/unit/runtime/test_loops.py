"""Finding the end of a loop's body, in the shapes that Python's compiler gives to loops."""

import contextlib
import textwrap

import pytest

from stoke_like.runtime import loops

# Each calls `step` and then `rest` in every round. The third `step` asks for the end of the body.
SHAPES = [
    "for i in range(9): step(); rest()",
    "for i, _ in enumerate(\n    range(9)\n):\n    step()\n    rest(\n    )",
    "for i in range(9):\n    if step():\n        rest()\n        continue\n    rest()",
    "for i in range(9):\n    step()\n    rest()\n    if i > 7:\n        break\nelse:\n    pass",
    "for i in range(9):\n    step()\n    for j in range(2):\n        pass\n    rest()",
    "for i in range(9):\n    for j in range(2):\n        pass\n    step()\n    rest()",
    "for i in range(9):\n    with suppress(KeyError):\n        step()\n        {}[0]\n    rest()",
    "for i in range(9):\n    with suppress():\n        step()\n        rest()",
    "for i in range(9):\n    try:\n        {}[step()]\n    except KeyError:\n        rest()",
    "for i in range(9):\n    try:\n        step()\n    finally:\n        rest()",
    "for i in range(9):\n    try:\n        {}[0]\n    except KeyError:\n        step()\n    rest()",
    "with suppress():\n    pass\nfor i in range(9):\n    step()\n    rest()",
    "try:\n    {}[0]\nexcept KeyError:\n    for i in range(9):\n        step()\n        rest()",
    "for i in range(9):\n    step()\n" + "    i += 1\n" * 200 + "    rest()",
    "while len(events) < 30:\n    step()\n    rest()",
    "while (\n    len(events) < 30\n    and step\n):\n    step()\n    rest()",
    "while True:\n    step()\n    rest()\n    if len(events) > 30:\n        break",
    "while True:\n    if len(events) > 9:\n        break\n    step()\n    if rest():\n        pass",
    "while True:\n    step()\n    rest()\n    if len(events) < 30:\n        continue\n    break",
    "while True:\n    try:\n        step()\n        rest()\n    except KeyError:\n        break",
    "while True:\n    for i in range(9):\n        step()\n        rest()\n    break",
    "while True:\n    step()\n    for j in range(2):\n        j == 1 and rest()",
    "while (x := [events.append(0), events.pop()]):\n    step()\n    rest()",
    "with suppress():\n    while True:\n        step()\n        rest()\n    step()",
    "while True:\n    with suppress():\n        step()\n    if rest():\n        break",
    "while True:\n    with suppress():\n        step()\n    with suppress():\n        rest()",
    "while True:\n    max(0,\n        step())\n    if not rest():\n        continue\n    break",
    "while step:\n    with suppress():\n        step()\n    if rest():\n        break",
    "[(step(), rest()) for i in range(9)]",
]


class Ended(BaseException):
    pass


def end():
    raise Ended


@pytest.mark.parametrize("in_a_function", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=range(len(SHAPES)))
def test_the_action_comes_between_two_rounds(shape, in_a_function):
    events, waiting = [], []

    def step():
        events.append("step")
        assert len(events) < 40
        if len(events) == 5:
            waiting.append(loops.EndOfBody(loops.running_loops()[0], end))
        return True

    if in_a_function:
        shape = f"def train():\n{textwrap.indent(shape, '    ')}\ntrain()"
    names = {"events": events, "step": step, "rest": lambda: events.append("rest")}
    try:
        with pytest.raises(Ended):
            exec(shape, names | {"suppress": contextlib.suppress})
    finally:
        for each in waiting:
            each.cancel()
    assert events == ["step", "rest"] * 3


@pytest.mark.parametrize("test", ["True", "look"])
@pytest.mark.parametrize("ending", ["look = look", "if look:\n        break", "look and look"])
def test_a_loop_at_the_start_of_another_is_told_from_it(test, ending):
    def look():
        inner, outer, *_ = loops.running_loops()
        raise Ended(inner.lines.start, outer.lines.start)

    with pytest.raises(Ended) as ended:
        exec(f"while {test}:\n    for i in range(2):\n        look()\n    {ending}", {"look": look})
    assert ended.value.args == (2, 1)
