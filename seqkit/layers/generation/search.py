"""Decodes from a prefilled state. ``generate`` and ``generate_stream`` share these programs."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from seqkit._base.arrays import PyTree, mark_invalid, select
from seqkit._base.loops import until
from seqkit.decoding import beams, sampling
from seqkit.decoding.decoders import Decoded, decoded
from seqkit.decoding.problem import Problem, checked
from seqkit.decoding.sampling import Carry, Sampling
from seqkit.layers.generation import prefill
from seqkit.layers.generation.edits import Edits
from seqkit.layers.generation.programs import Programs, bucket
from seqkit.layers.generation.prompts import Request, prefilled
from seqkit.layers.language import CausalLM
from seqkit.ragged import assemble


class Choice(NamedTuple):
    """How a token is chosen, as the user gave it. With no ``key`` it is greedy."""

    key: Array | None
    temperature: ArrayLike
    top_k: int | None
    top_p: ArrayLike | None


class Search:
    """A generation in progress. Making one runs the prefill.

    The buffers have a bucket's size, and ``max_length`` is an argument of the programs.
    """

    def __init__(
        self, model: CausalLM, request: Request, choice: Choice, edits: Edits, with_state: bool
    ) -> None:
        self.programs = programs = Programs.of(model, request.context, request, choice, edits)
        self.model, self.max_length, self.steps = model, request.max_length, 0
        (state, last, self.in_use, seen), self.capacity = prefilled(programs, model, request)
        batch, room = last.shape[0], self.max_length
        if programs.eager:
            room = bucket(room, batch)
        options = {"max_length": room, "ends": edits.ends, "with_state": with_state}
        problem, self.carry = programs.run(_begin, model, state, last, self.in_use, seen, **options)
        edit = edits.for_problem(problem)
        self.problem = dataclasses.replace(problem, step=_step_of(model), edit=edit)
        self.loops = Programs(None, False) if edit and edit.fingerprint is None else programs
        self.sampling: Sampling | None = None
        self.top_k: int | None = None
        if (key := choice.key) is not None:
            self.sampling, self.top_k = sampling.checked(key, *choice[1:], batch, problem.vocabulary)

    def advance(self, steps: int) -> Array:
        """Takes up to ``steps``. Returns the latest tokens, with -1 for a finished sequence."""
        first, self.steps = self.steps, self.steps + steps
        arrays = self.problem, self.sampling, self.carry, first, self.steps
        self.carry, tokens = self.loops.run(_advance, *arrays, top_k=self.top_k)
        return tokens

    def result(self) -> Decoded:
        """What the steps so far have made."""
        arrays = self.problem, self.sampling, self.carry, self.in_use
        return self._completed(self.loops.run(_finish, *arrays))

    def best(self, size: int, wanted: int, penalty: ArrayLike) -> Decoded:
        """The result of a whole beam search."""
        arrays = self.problem, self.carry.state, self.in_use, penalty, self.max_length
        return self._completed(self.loops.run(_beam_search, *arrays, size=size, wanted=wanted))

    def _completed(self, found: Decoded) -> Decoded:
        """Cuts the tokens down to ``max_length``, and has the state read the last of them."""
        x, state = found.tokens, found.state
        if not self.loops.eager:
            if self.problem.with_state:
                state = self.programs.run(_read_one, self.model, state, found.last, x.segment_mask)
            values, ids = (a[:, : self.max_length] for a in (x.values, x.segment_ids))
            return found._replace(tokens=assemble(values, ids, x.segment_mask), state=state)
        if self.problem.with_state:  # The prefill's programs are compiled already.
            used = np.flatnonzero(np.asarray(x.segment_mask))
            last = prefill.chunks(np.asarray(found.last)[used], used, x.segment_mask, self.capacity)
            state = prefill.read(self.programs, self.model, state, last)
        # On the device, each max_length would compile a slice.
        values, ids = (np.asarray(a)[:, : self.max_length] for a in (x.values, x.segment_ids))
        tokens = assemble(*jax.device_put((values, ids)), x.segment_mask)
        return found._replace(tokens=tokens, state=state)


def _step(model: CausalLM, state: PyTree, token: Array, seen: Any = None) -> tuple[PyTree, Array]:
    """``seen`` is the search's context, which only its edits read."""
    return model.step(state, token)


def _step_of(model: CausalLM) -> jax.tree_util.Partial:
    return jax.tree_util.Partial(_step, model)


def _begin(
    model: CausalLM,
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
    problem = checked(_step_of(model), donated, last, max_length, ends, ~in_use, with_state, seen)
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
