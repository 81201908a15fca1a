"""Decodes from a prefilled state. ``generate`` and ``generate_stream`` share these programs."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from seqkit._base.arrays import PyTree, mark_invalid, select
from seqkit._base.loops import until
from seqkit.decoding import beams, constants, sampling
from seqkit.decoding.decoders import Decoded, decoded
from seqkit.decoding.problem import Problem, checked
from seqkit.decoding.sampling import Carry, Sampling
from seqkit.layers.generation import blocks, prefill, states
from seqkit.layers.generation.programs import Programs, bucket
from seqkit.layers.generation.prompts import start_of
from seqkit.layers.generation.request import Request
from seqkit.layers.language import CausalLM
from seqkit.ragged import assemble


def generated(request: Request) -> Decoded:
    search = Search(request)
    if request.beams is not None:
        return search.best(*request.beams)
    search.advance(request.max_length)
    return search.result()


class Search:
    """A generation in progress. Making one runs the prefill.

    The buffers have a bucket's size, and ``max_length`` is an argument of the programs.
    """

    problem: Problem
    carry: Carry
    sampling: Sampling | None
    top_k: int | None

    def __init__(self, request: Request) -> None:
        self.request, self.steps = request, 0
        self.programs = programs = Programs.of(request)
        self.start, self.capacity = start_of(programs, request)
        state, unread = self.start.state, self.start.unread
        self.start = self.start._replace(state=None)
        self.positions_left: list[np.ndarray] = []
        if unread is not None:
            with contextlib.ExitStack() as meanwhile:
                if self._is_new():  # The loop takes longest to compile, so start on it at once.
                    self._pose(state)
                    meanwhile.enter_context(self._compiling())
                    state = self.carry.state
                state = prefill.read(programs, request.model, state, unread, request.context)
            self.positions_left = states.positions_left(request.model.body, state)
        self._pose(state)

    def advance(self, steps: int) -> Array:
        """Takes up to ``steps``. Returns the latest tokens, with -1 for a finished sequence."""
        first, self.steps = self.steps, self.steps + steps
        arrays = self.problem, self.sampling, self.carry, first, self.steps
        self.carry, tokens = self.programs.run(_advance, *arrays, top_k=self.top_k)
        self._require_positions(self.carry.found.scores, self.steps)
        return tokens

    def result(self) -> Decoded:
        """What the steps so far have made."""
        arrays = self.problem, self.sampling, self.carry, self.start.in_use
        return self._completed(self.programs.run(_finish, *arrays))

    def best(self, size: int, wanted: int, penalty: ArrayLike) -> Decoded:
        """The result of a whole beam search."""
        arrays = self.problem, self.carry.state, self.start.in_use, penalty, self.request.max_length
        found = self.programs.run(_beam_search, *arrays, size=size, wanted=wanted)
        self._require_positions(found.scores, self.request.max_length)
        return self._completed(found)

    def _require_positions(self, scores: Array, steps: int) -> None:
        """Refuses a sequence that passed its learned positions, and not one that ended in time."""
        for left in self.positions_left:
            if not (left < steps).any():
                continue
            bad = (left < steps) & np.isnan(np.array(scores)).reshape(len(left), -1).any(axis=1)
            if bad.any():
                raise ValueError(
                    f"The model's learned positions leave room for {max(left[bad][0], 0)} new "
                    f"tokens after prompts[{bad.argmax()}], but max_length is "
                    f"{self.request.max_length}. Lower it, or shorten the prompt or the session."
                )

    def _pose(self, state: PyTree) -> None:
        """Sets up the search from ``state``, which is consumed."""
        programs, request, start = self.programs, self.request, self.start
        batch, edits, choice = request.prompts.num_segments, request.edits, request.choice
        room = bucket(request.max_length, batch) if programs.eager else request.max_length
        model = blocks.Stepper.of(programs, request.model)
        arrays = model, state, start.last, start.in_use, start.seen
        options = {"max_length": room, "ends": edits.ends, "with_state": request.with_state}
        problem, self.carry = programs.run(_begin, *arrays, **options)
        edit = edits.for_problem(problem)
        if edit is not None and edit.fingerprint is None and programs.fingerprint is not None:
            self.programs = Programs(None, eager=False)  # process_logits reads a traced value.
            self._pose(constants.join(self.carry.state, problem.fixed.of_state))
            return
        step = jax.tree_util.Partial(blocks.Stepper.step, model)
        self.problem = dataclasses.replace(problem, step=step, edit=edit)
        self.sampling, self.top_k = (
            (None, None) if choice is None else sampling.checked(*choice, batch, problem.vocabulary)
        )

    def _is_new(self) -> bool:
        """Whether the prefill and the loop are both likely to need compiling.

        A wrong guess costs only time. A context would change the state's shapes in the prefill.
        """
        model, batch = self.request.model, self.request.prompts.num_segments
        if self.request.beams is not None or not blocks.is_stack(model.body):
            return False
        calls = _calls(hash(jax.tree.structure(model)), batch, self.capacity)
        return next(calls) == 0 and not model.reads_context

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        arrays = self.problem, self.sampling, self.carry
        with self.programs.compiling(_advance, *arrays, 0, 0, top_k=self.top_k):
            self.programs.run(_finish, *arrays, self.start.in_use)
            yield

    def _completed(self, found: Decoded) -> Decoded:
        """Cuts the tokens down to ``max_length``, and has the state read the last of them."""
        model, x, state = self.request.model, found.tokens, found.state
        eager, length = self.programs.eager, self.request.max_length
        if self.request.with_state and eager:  # The prefill's programs are compiled already.
            used = np.flatnonzero(np.asarray(x.segment_mask))
            last = prefill.chunks(np.asarray(found.last)[used], used, x.segment_mask, self.capacity)
            state = prefill.read(self.programs, model, state, last)
        elif self.request.with_state:
            state = self.programs.run(_read_one, model, state, found.last, x.segment_mask)
        cut = (_cut(a, length) if eager else a[:, :length] for a in (x.values, x.segment_ids))
        return found._replace(tokens=assemble(*cut, x.segment_mask), state=state)


def _cut(rows: Array, length: int) -> Array:
    """Slices on the host, since on the device each length would compile a program."""
    return jax.device_put(np.asarray(rows)[:, :length], rows.sharding if rows.committed else None)


@functools.lru_cache(1024)
def _calls(*kind: int) -> Iterator[int]:
    return itertools.count()


def _begin(
    model: blocks.Stepper,
    donated: PyTree,
    last: Array,
    in_use: Array,
    seen: Array | None,
    *,
    max_length: int,
    ends: tuple[int, ...],
    with_state: bool,
) -> tuple[Problem, Carry]:
    """The problem comes without the weights and the state, which returning it would copy."""
    # A plain function, unlike a pytree's method, is never put under jit.
    step = functools.partial(model.step) if model.programs.fingerprint is None else model.step
    problem = checked(step, donated, last, max_length, ends, ~in_use, with_state, seen)
    bare: dict[str, Any] = {"step": None, "state": None}
    return dataclasses.replace(problem, **bare), sampling.begin(_with_snapshots(problem))


def _with_snapshots(problem: Problem) -> Problem:
    """Only with an end token does the carry keep the states of unused ids. This one never comes."""
    return dataclasses.replace(problem, ends=problem.ends or (problem.vocabulary,))


def _advance(
    problem: Problem,
    options: Sampling | None,
    donated: Carry,
    first: Array,
    stop: Array,
    *,
    top_k: int | None,
) -> tuple[Carry, Array]:
    problem = _with_snapshots(problem)
    step = functools.partial(sampling.advance, problem, options, top_k)
    first, stop = jnp.asarray(first, jnp.int32), jnp.asarray(stop, jnp.int32)
    carry, _ = until(
        lambda both, i: both[0].finished.all() | (i >= both[1]),
        lambda both, i: (step(both[0], first + i), both[1]),
        (donated, stop - first),
        problem.max_length,
    )
    found, finished = sampling.finish(problem, options, carry)
    tokens = mark_invalid(jnp.isnan(found.scores), jnp.where(finished, -1, carry.token))
    return carry, jnp.where(donated.finished, -1, tokens)


def _finish(problem: Problem, options: Sampling | None, carry: Carry, in_use: Array) -> Decoded:
    found, finished = sampling.finish(_with_snapshots(problem), options, carry)
    return decoded(problem, found, finished & in_use, in_use)


def _beam_search(
    problem: Problem,
    state: PyTree,
    in_use: Array,
    penalty: Array,
    limit: Array,
    *,
    size: int,
    wanted: int,
) -> Decoded:
    best = beams.search(dataclasses.replace(problem, state=state), penalty, size, wanted, limit)
    found, finished, exists = beams.results(best, limit)
    in_use = jnp.repeat(in_use, wanted)
    return decoded(problem, found, finished & in_use, exists & in_use, wanted)


def _read_one(model: CausalLM, state: PyTree, tokens: Array, in_use: Array) -> PyTree:
    return select(in_use, jax.vmap(model.step)(state, tokens)[0], state)
