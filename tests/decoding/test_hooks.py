"""What generation adds to a search: edited scores, and a length limit that is data."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from seqkit.decoding import beams, problem, sampling
from tests.helpers import assert_close, randomised

TABLE = randomised(jnp.zeros((4, 4)), scale=2)


def bigrams(table, max_length, end=None, context=None):
    def step(count, token, *_):
        return count + 1, table[token]

    return problem.checked(step, jnp.zeros(3), [1, 2, 3], max_length, end, None, True, context)


def test_an_edit_decides_the_choice_but_not_the_score_and_barring_everything_is_nan():
    def only(logits, tokens, t, allowed):
        return jnp.where(jnp.arange(4) == allowed + t, logits, -jnp.inf)

    @jax.jit
    def run(allowed):
        edited = dataclasses.replace(bigrams(TABLE, 2, context=allowed), edit=only)
        return sampling.extend(edited)[0], beams.search(edited, 0.0, 2, 1)

    greedy, beam = run(jnp.array([0, 2, 3]))
    log_probs = np.asarray(jax.nn.log_softmax(TABLE))
    want = np.array([log_probs[1, 0] + log_probs[0, 1], log_probs[2, 2] + log_probs[2, 3]])
    assert greedy.tokens[:2].tolist() == beam.tokens[:2, 0].tolist() == [[0, 1], [2, 3]]
    assert_close((greedy.scores[:2], beam.scores[:2, 0]), (want, want))
    assert np.isnan(greedy.scores[2])


@pytest.mark.exhaustive
def test_a_traced_limit_acts_as_max_length_does_under_grad_too():
    def run(table, max_length, limit):
        best = beams.search(bigrams(table, max_length, end=0), 1.0, 3, 2, limit)
        found, finished, _ = beams.results(best, 3)
        return found.scores.sum(), (found._replace(tokens=found.tokens[:, :3]), finished)

    with_gradient = jax.jit(jax.grad(run, has_aux=True), static_argnums=1)
    want = with_gradient(TABLE, 3, None)
    assert_close(with_gradient(TABLE, 6, 3), want)
    assert_close(jax.jit(run, static_argnums=1)(TABLE, 6, 3)[1], want[1])
