"""A traced function gives what the code that was traced would give, or declines."""

import operator
import weakref
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from geru._base.symbolic import Trace, computed, is_between, maximum, minimum, perform

OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, operator.and_, operator.or_, minimum, maximum),
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
    lambda p, q: p // q if q else -p,
    lambda p, q: p % q if q else abs(p),
    lambda p, q: p * 4 // 2 + q * 8 % 4,
    lambda p, q: 1 << p.bit_length() % 8,
    lambda p, q: min(p, q) if p > 1 else int(q),
    lambda p, q: is_between(p, 3, q),
]
SMALL = st.integers(-3, 9)
STEPS = st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 99), st.integers(0, 99)), max_size=10)


def traced(function, *arguments):
    with closing(Trace()) as trace:
        return trace.function(function(*map(trace.parameter, arguments)))


@settings(derandomize=True, max_examples=1500, deadline=None)
@given(STEPS, st.tuples(SMALL, SMALL), st.tuples(SMALL, SMALL))
def test_a_random_program(steps, constants, first):
    def program(*inputs):
        values = [*inputs, *constants]
        for operation, p, q in steps:
            values.append(operation(values[p % len(values)], values[q % len(values)]) + 0)
        return tuple(values)

    function = traced(program, *first)
    assert function(*first) == program(*first)
    for inputs in np.ndindex(13, 13):
        inputs = [value - 3 for value in inputs]
        assert function(*inputs) in (None, program(*inputs))


def test_it_serves_all_sizes_on_the_same_side_of_a_comparison():
    blocks = traced(lambda n: (n + 255) // 256 if n > 1024 else 1, 2000)
    assert [blocks(n) for n in (1025, 10**9, 1024)] == [5, 3906250, None]


def test_a_guard_that_could_not_fail_is_left_out():
    function = traced(lambda m, n: (m > 1, m == 1, m > 0, n == m, n != 0, (n - 1) * m > 0), 5, 5)
    assert function.__doc__.count("return None") == 2


def test_an_effect_waits_for_the_function_and_the_trace_keeps_no_array():
    array, seen = np.zeros(3), []
    with closing(Trace()) as trace:
        perform(seen.append, length := computed(len, trace.parameter(array)))
        ((effect, arguments),) = trace.effects
        trace.statement(effect, *arguments)
        function = trace.function(True)
    reference = weakref.ref(array)
    del array
    assert (reference(), seen) == (None, [])
    function([1, 2])
    assert seen == [2]
    with pytest.raises(AttributeError):
        length + 1
