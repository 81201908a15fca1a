"""The output head's options: label smoothing, and classes that the top k leaves out."""

import jax
import jax.numpy as jnp

import seqkit as sk
from tests.contract.operations import WIDTH, Operation, token_ids, weights

PARAMS, SHARE, K = (weights(7, WIDTH), weights(7)), 0.25, 2


def log_probs(params, s):
    return jax.nn.log_softmax(s @ params[0].T + params[1][None])


def smoothed(params, x):
    head, labels = sk.OutputHead(params[:1], params[1]), jnp.where(x.mask, token_ids(x.values), 99)
    losses = head.softmax_loss(x.values, labels, where=x.mask, label_smoothing=SHARE)
    return sk.pool(x.with_values(losses), "sum")


def plain_smoothed(params, s, i):
    target = (1 - SHARE) * jax.nn.one_hot(token_ids(s), 7, dtype=s.dtype) + SHARE / 7
    return -(target * log_probs(params, s)).sum()


def unseen(params, x):
    head, seen = sk.OutputHead(params[:1], params[1]), x.with_values(token_ids(x.values))
    return head.top_k(sk.pool(x, "sum"), K, exclude=seen)[0]


def plain_unseen(params, s, i):
    scores = log_probs(params, s.sum(0)[None])[0]
    return jnp.sort(scores.at[token_ids(s)].set(-jnp.inf), descending=True)[:K]


OPERATIONS = {
    "softmax_loss_smoothed": Operation(smoothed, plain_smoothed, PARAMS),
    "top_k_exclude": Operation(unseen, plain_unseen, PARAMS),
}
VARIANTS = {"softmax_loss_smoothed": "softmax_loss"}
