"""The watcher, without torch or pytest, so that any Python can run this file as a script."""

import abc
import collections
import contextlib
import contextvars
import copy
import dataclasses
import dis
import enum
import functools
import io
import itertools
import logging
import math
import os
import random
import sys
import threading
import time
import types

from torch_fake.compiler.frames import bytecode
from torch_fake.compiler.frames.policy import Policy
from torch_fake.compiler.frames.results import ResultBuilder
from torch_fake.compiler.frames.unseen import Unsupported
from torch_fake.compiler.frames.watcher import Watcher

SCALE = 2


def remember(function, *args):
    """Gives a function that makes the same result again, or None if the guards fail."""
    watcher = Watcher(Policy())
    watcher.load_arguments("function", function, args, {}, [])
    builder = ResultBuilder(watcher.world, lambda *_: None)
    result = builder.spell(watcher.run(function, args, {}))
    watcher.world.guard_distinctness()
    guards = watcher.world.guards
    check = guards.build(list(builder.variables))

    def again(*args):
        fetched = check(function, args, {})
        if isinstance(fetched, int):
            return None
        namespace = {**guards.constants, **dict(zip(builder.variables, fetched, strict=True))}
        exec("\n".join(builder.lines), namespace)
        return [eval(result, namespace)]

    return again


def refusal(function, *args):
    try:
        remember(function, *args)
    except Unsupported as error:
        return error
    raise AssertionError(f"line {function.__code__.co_firstlineno} was not refused")


class Color(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Point:
    x: int
    y: object = None


class Slotted:
    __slots__ = ("x",)


Pair = collections.namedtuple("Pair", "left right")


def make_state():
    class Base:
        shared = 1

        def method(self):
            return self.number

    class State(Base):
        def method(self):
            return super().method() + 1

        @property
        def doubled(self):
            return 2 * self.number

        @classmethod
        def of_class(cls):
            return cls.shared

        def __getattr__(self, name):
            if name.startswith("__"):
                raise AttributeError(name)
            return self.table[name]

        def __getitem__(self, index):
            return self.items[index]

        def __add__(self, other):
            return self.number + other

        def __call__(self):
            return self.number

    state = State()
    state.number, state.items, state.table, state.members = 1, [1, 2], {"a": 1}, {1}
    state.points, state.nested = [Point(1)], {"a": [[1]]}
    state.slotted, state.local, state.queue = Slotted(), threading.local(), collections.deque([1])
    state.slotted.x = state.local.x = 1
    state.space, state.pair = types.SimpleNamespace(x=1), Pair([1], 2)
    state.stream, state.counter, state.defaults = io.StringIO(), itertools.count(), collections.defaultdict(int)
    state.push = state.items.append
    return state


def change_everything(state):
    type(state).__mro__[1].shared = state.number = state.items[0] = state.table["a"] = state.points[0].x = 5
    state.nested["a"][0][0] = state.slotted.x = state.local.x = state.queue[0] = state.space.x = 5
    state.pair.left[0] = 5
    state.members.add(5)


def in_a_generator(state):
    def values():
        yield from state.items
        yield state.number

    return sum(values())


def after_an_error(state):
    try:
        state.table["missing"]
    except KeyError:
        return state.number
    finally:
        len(state.items)


def in_a_with_block(state):
    @contextlib.contextmanager
    def manager():
        yield state.points[0]

    with manager() as point, contextlib.suppress(ValueError):
        return point.x


def in_a_loop(state):
    total = index = 0
    while index < 2:
        first, *_ = state.items
        total += first
        index += 1
    for key, rows in state.nested.items():
        total += rows[0][0] + len(key)
    return total


def from_a_stack(state):
    stack = [state.items]
    return stack.pop()[0]


def by_matching(state):
    match state.items:
        case [1, _]:
            return "one"
    return "other"


def by_importing(state):
    from os.path import sep

    return sep * state.number


READS = [
    lambda s: s.number, lambda s: s.shared, lambda s: s.method(), lambda s: s.doubled, lambda s: s.of_class(),
    lambda s: s.a, lambda s: s[0], lambda s: s + 1, lambda s: s(), lambda s: s.items[0], lambda s: s.items[-2],
    lambda s: s.items[:1], lambda s: sum(s.items), lambda s: [*s.items], lambda s: s.table.get("a"),
    lambda s: {**s.table}, lambda s: dict(**s.table), lambda s: max(*s.items), lambda s: 5 in s.members,
    lambda s: [p.x for p in s.points], lambda s: {p.x: 1 for p in s.points}, lambda s: next(iter(s.points)).x,
    lambda s: sorted(s.points, key=lambda p: p.x)[0].x, lambda s: list(s.nested.values())[-1][0][0],
    lambda s: Point(0, s.items).y[0], lambda s: Point(0, s).y.number, lambda s: (s.items if s else None)[0],
    lambda s: (None or s.items)[0], lambda s: getattr(s, "num" + "ber"), lambda s: getattr(s, f"{'num'}ber"),
    lambda s: vars(s)["number"], lambda s: s.slotted.x, lambda s: s.local.x, lambda s: s.queue[0],
    lambda s: s.space == types.SimpleNamespace(x=1), lambda s: s.pair.left[0], lambda s: f"{s.items}",
    lambda s: functools.partial(math.pow, 2)(s.number), lambda s: list(map(lambda v: v + s.number, [1])),
    lambda s: copy.deepcopy(s.nested), lambda s: copy.copy(s.points[0]), lambda s: s.points[0] == Point(1),
    lambda s: Pair(Color.RED.value, Point(s.number)), lambda s: 0 < s.number < 3,
    in_a_generator, after_an_error, in_a_with_block, in_a_loop, by_matching, by_importing, from_a_stack,
    lambda s: getattr(s, "__absent__", s.points[0]).x,
]  # fmt: skip


def test_whatever_is_read_is_guarded():
    for read in READS:
        state = make_state()
        where = f"line {read.__code__.co_firstlineno}, number {READS.index(read)}"
        try:
            again = remember(read, state)
        except Unsupported as error:
            raise AssertionError(f"{where}: {error}") from None
        before = read(state)
        assert again(state) == [before], where
        change_everything(state)
        assert read(state) != before and again(state) is None, where


def test_what_is_not_read_is_free_to_change():
    state = make_state()
    again = remember(lambda s: s.table["a"] + s.items[1] + len(s.points), state)
    state.number, state.table["b"], state.items[0], state.points[0], state.new = 9, 9, 9, 9, 9
    assert again(state) == [4]


def assigns(state):
    state.number += 1


def deletes(state):
    del state.table["a"]


def extends(state):
    items = state.items
    items += [3]


def extends_unseen(state):
    holder = list(state.nested.values())
    holder[len(holder) * 0] += [3]


def assigns_slice(state):
    state.items[:1] = [7]


def assigns_unseen(state):
    next(iter(state.points)).x = 7


def assigns_global(state):
    global SCALE
    SCALE += 1


def cleans_up(state):
    try:
        try:
            state.items.append(3)
        finally:
            state.number = 7
    finally:
        state.table.clear()


def swallows(state):
    while True:
        try:
            return state.items.pop()
        except BaseException:
            continue


def leaves_a_with_block(state):
    @contextlib.contextmanager
    def manager():
        try:
            yield
        finally:
            state.number = 7

    with manager():
        print("hello", file=state.stream)


def assigns_class_attribute(state):
    type(state).shared = 7


EFFECTS = [
    assigns, deletes, extends, extends_unseen, assigns_slice, assigns_unseen, assigns_global, cleans_up, swallows,
    leaves_a_with_block, assigns_class_attribute,
    lambda s: s.items.append(3), lambda s: list.append(s.items, 3), lambda s: s.push(3), lambda s: s.members.add(3),
    lambda s: s.table.setdefault("b", 1), lambda s: setattr(s, "number", 7), lambda s: object.__setattr__(s, "a", 7),
    lambda s: vars(s).update(number=7), lambda s: list(map(s.items.append, [3])), lambda s: s.queue.popleft(),
    lambda s: delattr(s, "number"),
    lambda s: next(iter(s.nested.values())).append(3), lambda s: Point(0, s.items).y.append(3),
    lambda s: functools.partial(s.items.append, 3)(), lambda s: s.stream.write("a"), lambda s: next(s.counter),
    lambda s: [next(iter([s.stream])).write("a")], lambda s: list(zip(s.counter, "a", strict=False)),
    lambda s: s.defaults["a"], lambda s: list(map(print, [1])), lambda s: random.random(), lambda s: random.Random(),
    lambda s: random.randint(0, 9), lambda s: time.time(), lambda s: os.environ.update(A_NAME="1"), lambda s: globals(),
    lambda s: (value for value in s.items), lambda s: lambda: s, lambda s: eval("s.items.pop()"),
]  # fmt: skip


def snapshot(state):
    shown = {name: value for name, value in vars(state).items() if name not in ("slotted", "local", "stream", "push")}
    return repr(shown), state.stream.getvalue(), state.shared, SCALE, random.getstate(), dict(os.environ)


def test_nothing_is_changed():
    for effect in EFFECTS:
        state = make_state()
        before, tracer = snapshot(state), sys.gettrace()
        refusal(effect, state)
        assert snapshot(state) == before, effect.__code__.co_firstlineno
        assert sys.gettrace() is tracer


def test_a_refusal_names_the_object_and_the_line():
    error = refusal(assigns, make_state())
    assert error.reason == "the frame changes args[0].number"
    assert error.place == (__file__, assigns.__code__.co_firstlineno + 1)


def test_closures_defaults_and_globals():
    global SCALE
    offset = 1

    def read(extra=[1]):  # noqa: B006
        return (lambda: offset * SCALE + extra[0])()

    def write():
        def inner():
            nonlocal offset
            offset += 1

        inner()

    again = remember(read)
    assert again() == [3]
    offset = 2
    assert again() is None
    offset, SCALE = 1, 2.0
    assert again() is None
    SCALE = 2
    assert again() == [3]
    read.__defaults__[0][0] = 0
    assert again() is None
    assert "nonlocal variable offset" in refusal(write).reason and offset == 1


def test_objects_made_during_the_call_may_change():
    def build(items):
        total, point = 0, Point(0, [])

        def add(value):
            nonlocal total
            total += value

        for item in items:
            add(item)
            point.y.append({"item": item})
        point.x = total
        return point, point.y, items

    again, items = remember(build, [1, 2]), [1, 2]
    ((point, rows, returned),) = again(items)
    assert point == Point(3, [{"item": 1}, {"item": 2}]) and rows is point.y and returned is items
    assert again(items)[0][0] is not point


def test_equal_values_of_other_types_and_aliases_differ():
    again = remember(lambda *values: values, 1, 0.0, float("nan"))
    assert again(1, 0.0, float("nan"))
    assert not again(True, 0.0, float("nan")) and not again(1, -0.0, float("nan"))
    one = []
    assert remember(lambda a, b: a is b, [], [])(one, one) is None
    assert remember(lambda a, b: a is b, one, one)([], []) is None


def test_a_memoised_function_runs_once_and_a_quiet_logger_is_no_effect():
    calls, logger = [], logging.Logger("quiet", logging.INFO)

    @functools.cache
    def square(number):
        calls.append(number)
        return number * number

    again = remember(lambda: (logger.debug("hello"), square(3))[1])
    assert again() == [9] and calls == [3]
    logger = logging.Logger("loud", logging.DEBUG)
    assert again() is None


def test_a_context_variable_may_be_set_for_a_while():
    variable = contextvars.ContextVar("variable", default=1)

    def briefly():
        before, token = variable.get(), variable.set(5)
        try:
            return before + variable.get()
        finally:
            variable.reset(token)

    again = remember(briefly)
    assert again() == [6]
    assert "context variable" in refusal(lambda: variable.set(2) and None).reason and variable.get() == 1
    variable.set(3)
    assert again() is None


def test_long_arguments_are_followed():
    namespace = {f"g{index}": index for index in range(300)}
    exec(f"def total():\n return {' + '.join(namespace)}", namespace)
    again = remember(namespace["total"])
    assert again() == [sum(range(300))]
    namespace["g299"] = 0
    assert again() is None


def test_the_classes_that_are_caught_at_each_place():
    def here():
        frame = sys._getframe(1)
        return bytecode.read(frame.f_code).caught.get(frame.f_lasti, set())

    def nested():
        yield here()
        try:
            with contextlib.nullcontext():
                try:
                    yield here()
                    raise OSError
                except (OSError, dataclasses.FrozenInstanceError):
                    yield here()
                except:  # noqa: E722
                    pass
                finally:
                    yield here()
        except KeyError as error:
            raise ValueError from error
        yield here()

    inner = {"OSError", "FrozenInstanceError", "BaseException", "KeyError"}
    assert list(nested()) == [set(), inner, {"KeyError"}, {"KeyError"}, set()]


def test_the_functions_that_may_return_true():
    never, maybe = [lambda: None, lambda: False], [lambda: True, lambda x: x, lambda x: x or None, lambda x: x and 0]
    assert [bytecode.may_return_true(each.__code__) for each in never + maybe] == [False] * 2 + [True] * 4


def test_truth_hashes_and_virtual_subclasses_are_guarded():
    class Plain:
        pass

    class Interface(abc.ABC):  # noqa: B024
        pass

    value = Plain()
    assert remember(lambda v: hash(v), value)(Plain()) is None
    is_true, is_one = remember(lambda v: 1 if v else 0, value), remember(lambda v: isinstance(v, Interface), value)
    assert (is_true(value), is_one(value)) == ([1], [False])
    Plain.__len__ = lambda self: 0
    Interface.register(Plain)
    assert (is_true(value), is_one(value)) == (None, None)


def test_each_value_of_a_large_table_is_guarded():
    table = {str(index): index for index in range(1000)}
    again = remember(lambda: sum(table.values()))
    assert again() == [sum(range(1000))]
    table["500"] = 0
    assert again() is None


def test_depths_stay_within_what_the_compiler_reserved():
    for module in (collections, contextlib, dataclasses, dis, logging):
        with open(module.__file__, encoding="utf-8") as file:
            pending = [compile(file.read(), module.__file__, "exec")]
        for code in pending:
            pending += [each for each in code.co_consts if isinstance(each, types.CodeType)]
            depths = [step.depth for step in bytecode.read(code).steps.values()]
            assert min(depths) >= 0 and max(depths) <= max(code.co_stacksize, 1), code


if __name__ == "__main__":
    for name, test in list(globals().items()):
        if name.startswith("test_"):
            test()
    print("passed on", sys.version.split()[0])
