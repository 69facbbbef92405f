"""The numpy backend, broken on purpose in one way at a time. FAULT picks the way."""

import functools
import os

import numpy as np
from numpy.lib.stride_tricks import as_strided

import geru
from geru._numpy.backend import NumpyBackend
from geru._ops.buffer import ACCEPT_AT, DRAFT, ReadOperands
from geru.plugin import Compiled, example, perform

#: Each fault, and the clause that must catch it.
FAULTS = {}


def caught_by(clause):
    def register(function):
        FAULTS[function.__name__] = clause
        return function

    return register


def none(launch, problem, *operands):
    launch(*operands)


@caught_by("layouts")
def ignores_a_stride(launch, problem, a, x, *rest):
    launch(a, as_strided(x, x.shape, (*x.strides[:-1], x.itemsize)), *rest)


@caught_by("shapes")
def writes_past_an_edge(launch, problem, a, *rest):
    launch(a, *rest)
    if a.size and a.flags.c_contiguous:
        as_strided(a, (a.size + 1,), (a.itemsize,))[-1] = 0


@caught_by("update")
def conjugates_the_wrong_vector(launch, problem, a, x, y, *rest):
    launch(a, *((x.conj(), y.conj()) if problem.conjugate else (x, y)), *rest)


@caught_by("precision")
def rounds_twice(launch, problem, a, x, y, alpha, beta, out):
    term = np.zeros_like(a)
    launch(term, x, y, alpha, 0.0, term)
    launch(a, x, y, 0.0, beta, out)
    out += term


@caught_by("precision")
def narrows_alpha(launch, problem, a, x, y, alpha, *rest):
    launch(a, x, y, float(np.float32(alpha)), *rest)


@caught_by("layouts")
def updates_a_copy(launch, problem, a, x, y, alpha, beta, out):
    launch(a, x, y, alpha, beta, np.ascontiguousarray(out))


@caught_by("shapes")
def skips_the_last_tile(launch, problem, a, x, y, alpha, beta, out):
    n = a.shape[-1] // 128 * 128 or a.shape[-1]
    launch(a[..., :n], x, y[..., :n], alpha, beta, out[..., :n])


@caught_by("reduce")
def leaks_padding_into_a_reduction(launch, problem, *operands):
    launch(*operands)
    for role, operand in zip(problem.roles, operands, strict=True):
        if "max" in role.name and problem.shape[-1] % 32:
            np.maximum(operand, 0, out=operand)


@caught_by("zeros")
def skips_a_zero_in_y(launch, problem, a, x, y, *rest):
    kept = a[..., y == 0].copy()
    launch(a, x, y, *rest)
    a[..., y == 0] = kept


@caught_by("zeros")
def multiplies_by_a_zero_beta(launch, problem, a, x, y, alpha, beta, out):
    launch((a * np.asarray(beta)[..., None, None]).astype(a.dtype), x, y, alpha, 1.0, out)


@caught_by("update")
def scales_x_in_place(launch, problem, a, x, y, alpha, *rest):
    x *= alpha
    launch(a, x, y, 1.0, *rest)


_first_alpha = {}


@caught_by("repeatability")
def remembers_a_number(launch, problem, a, x, y, alpha, *rest):
    launch(a, x, y, _first_alpha.setdefault(problem, alpha), *rest)


_seen = set()


@caught_by("properties")
def forgets_beta_when_warm(launch, problem, a, x, y, alpha, beta, *rest):
    launch(a, x, y, alpha, 1.0 if problem in _seen and isinstance(beta, float) else beta, *rest)
    _seen.add(problem)


@caught_by("index")
def wraps_a_negative_index(launch, problem, a, *rest):
    launch(a, *rest[:-1], np.where(rest[-1] == -1, len(a) - 1, rest[-1]))


@caught_by("quantize")
def does_not_saturate(launch, problem, a, x, y, alpha, beta, out, *rest):
    launch(a, x, y, alpha, beta, out, *rest)
    if out.dtype == np.float16:
        out[abs(out) == 65504] *= 2


@caught_by("deferred")
def reads_without_the_decays(launch, problem, *operands):
    if problem.recipe == "read":
        operands = ReadOperands(*operands)
        operands = operands._replace(decays=np.ones_like(operands.decays))
    launch(*operands)


@caught_by("deferred")
def folds_a_matrix_that_is_not_due(launch, problem, a, x, y, alpha, *rest):
    launch(a, x, y, np.ones_like(alpha) if problem.recipe == "fold" else alpha, *rest)


@caught_by("deferred-steps")
def sorts_the_index_of_a_deferred_step(launch, problem, *operands):
    if problem.recipe.startswith("step_append"):
        operands = [np.sort(own) if np.ndim(own) == 1 and own.dtype.kind == "i" else own for own in operands]
    launch(*operands)


@caught_by("drafts")
def accepts_every_draft(launch, problem, *operands):
    if problem.recipe.startswith("accept"):
        operands = [own * 0 + 64 if k == ACCEPT_AT.counts else own for k, own in enumerate(operands)]
    launch(*operands)


@caught_by("drafts")
def keeps_drafts_after_a_step(launch, problem, *operands):
    counts = operands[-2:] if problem.recipe.startswith("step_append") else ()
    held = [own // DRAFT for own in counts]
    launch(*operands)
    for own, drafts in zip(counts, held, strict=True):
        own[...] = own % DRAFT + DRAFT * drafts


class Broken(NumpyBackend):
    symbolic_sizes = os.environ.get("FAULT") == "keeps_its_first_size"

    def configs(self, problem):
        if os.environ["FAULT"] == "refuses_everything":
            raise geru.Unsupported("not today")
        if os.environ["FAULT"] == "refuses_float16" and problem.a.dtype == "float16":
            raise geru.Unsupported("no float16")
        if os.environ["FAULT"] == "refuses_steps" and problem.recipe.startswith("step"):
            raise geru.Unsupported("no steps")
        return super().configs(problem)

    def compile(self, problem, config):
        good, fault = super().compile(problem, config), globals().get(os.environ["FAULT"], none)

        def launch(stream, *operands):
            with np.errstate(all="ignore"):
                fault(lambda *changed: good.launch(stream, *changed), problem, *operands)

        m = example(problem.shape[-2])

        def launch_at_most_the_first_size(stream, a, x, y, alpha, beta, out, *extras):
            launch(stream, a[..., :m, :], x[..., :m], y, alpha, beta, out[..., :m, :], *extras)

        is_faulty = self.symbolic_sizes and problem.recipe == "geru"
        return Compiled(functools.partial(perform, launch_at_most_the_first_size if is_faulty else launch), good.source)
