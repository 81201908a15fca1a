"""A language model's log-probabilities, with and without a start token."""

import jax
import jax.numpy as jnp
import numpy as np

from tests import reference
from tests.contract import operations
from tests.contract.operations import Operation, token_ids

MODEL = operations.OPERATIONS["causal_lm"].params


def scoring(start):
    def run(model, x):
        scores = model.log_probs(x.with_values(token_ids(x.values)), start=start)
        return scores.with_values(scores.values[..., None].astype(x.values.dtype)) * x

    def plain(model, s, i):
        ids = token_ids(s)
        read = jnp.concatenate([jnp.array([start or 0], jnp.int32), ids])[:-1]
        logits = reference.mlp(model.body, model.embedding[read]) @ model.embedding.T
        scores = jax.nn.log_softmax(logits)[np.arange(len(s)), ids]
        return (scores.at[:1].set(0) if start is None else scores)[:, None] * s

    return Operation(run, plain, MODEL)


OPERATIONS = {"log_probs": scoring(2), "log_probs_no_start": scoring(None)}
VARIANTS = {"log_probs_no_start": "log_probs"}
