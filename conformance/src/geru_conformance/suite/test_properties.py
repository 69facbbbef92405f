"""Seeded random calls: shapes, strides, offsets, types, aliasing and chains."""

import numpy as np
from hypothesis import given, seed
from hypothesis import strategies as st
from pytest import mark

from geru_conformance._arrays import Layout
from geru_conformance._rig import QUANTIZED, REAL_TYPES, TYPES

pytestmark = [mark.clause("properties"), mark.parametrize("number", range(5))]

SIZES = st.sampled_from([5, 16, 33, 64, 1, 2, 130, 256, 0]) | st.integers(3, 70)
NUMBERS = st.sampled_from([0.75, -1.5, 1.0, 0.0])
LAYOUTS = st.just(Layout()) | st.builds(
    Layout,
    order=st.sampled_from([(), (-2, -1), (-3,)]),
    steps=st.sampled_from([(), (), (2,), (-1,), (1, -2)]),
    padding=st.integers(0, 8),
    offset=st.integers(0, 8),
)


class Drawer:
    def __init__(self, rig, draw, types):
        self.rig, self.draw = rig, draw
        rig.generator = np.random.default_rng(draw(st.integers(0, 99)))
        self.dtype = self.one_of(t for t in types if rig.place.has(t))
        self.batch = tuple(draw(st.lists(st.integers(1, 3), max_size=2)))
        self.m, self.n = draw(SIZES), draw(SIZES)
        self.shape = (*self.batch, self.m, self.n)
        self.matrix = rig.random(self.shape, self.dtype, draw(LAYOUTS))

    def one_of(self, options):
        return self.draw(st.sampled_from(list(options)))

    def operand(self, *own):
        """An array with these last axes, and batch axes that broadcast."""
        others = [t for t in (TYPES if "complex" in self.dtype else REAL_TYPES) if self.rig.place.has(t)]
        batch = [self.one_of([size, 1]) for size in self.batch[self.draw(st.integers(0, len(self.batch))) :]]
        return self.rig.random((*batch, *own), self.one_of([self.dtype, self.dtype, *others]), self.draw(LAYOUTS))

    def scalar(self, *own):
        return self.operand(*own) if self.draw(st.booleans()) else self.draw(NUMBERS)

    def vectors(self):
        """`x` and `y`, at times cut out of the matrix itself."""
        if self.m and self.n and self.one_of([False, False, False, True]):
            return self.matrix[..., -1], self.matrix[..., 0, :]
        return self.operand(self.m), self.operand(self.n)

    def output(self, shape, types):
        return self.rig.output(shape, self.one_of(t for t in types if self.rig.place.has(t)), self.draw(LAYOUTS))


def for_random(number, test):
    @seed(number)
    @given(st.data())
    def run(data):
        test(data.draw)

    run()


def test_updates(rig, number):
    def test(draw):
        d = Drawer(rig, draw, TYPES)
        out = d.output(d.shape, [d.dtype]) if draw(st.booleans()) else None
        rig.update(d.matrix, *d.vectors(), d.scalar(), beta=d.scalar(), out=out, op=d.one_of(["geru", "gerc"]))

    for_random(number, test)


def test_chains(rig, number):
    def test(draw):
        d = Drawer(rig, draw, REAL_TYPES)
        makers = [
            lambda: (d.one_of(["scale", "bias", "residual"]), d.scalar(d.one_of([1, d.m]), d.one_of([d.n, 1]))),
            lambda: d.one_of([("relu",), ("silu",), ("tanh",), ("gelu", "none"), ("gelu", "tanh"), ("clamp", -1, 0.5)]),
            lambda: (
                "reduce",
                d.one_of(["sum", "mean", *["max", "min"] * bool(d.n)]),
                d.output(d.shape[:-1], REAL_TYPES[1:]),
            ),
        ]
        steps, out = [d.one_of(makers)() for _ in range(draw(st.integers(1, 5)))], None
        if draw(st.booleans()):
            steps.append(("quantize", d.one_of([0.03, 1.0])))
            out = d.output(d.shape, QUANTIZED)
        rig.update(d.matrix, *d.vectors(), d.scalar(), steps=steps, out=out)

    for_random(number, test)


def test_steps(rig, number):
    def test(draw):
        d = Drawer(rig, draw, TYPES[1:])
        rest = {name: d.operand(d.n) for name in ("probe", "query") if not draw(st.booleans())}
        if d.batch and draw(st.booleans()):
            rest["index"] = rig.array(draw(st.permutations(range(-1, d.batch[0] + 1)))[: d.batch[0]], "int32")
        decay = d.scalar(*d.one_of([(1, 1), (d.m, 1), (1, d.n)]))
        rig.step(d.matrix, *d.vectors(), d.scalar(), decay=decay, **rest)

    for_random(number, test)
