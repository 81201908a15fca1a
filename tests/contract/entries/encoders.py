"""The layers of encoders and of convolutional models."""

import jax
import jax.numpy as jnp
import numpy as np

import seqkit as sk
from tests.contract.operations import KEY, SEGMENTS, WIDTH, Operation, token_ids, weights
from tests.contract.pretending import ACCELERATOR
from tests.helpers import randomised

LEFT, RIGHT = 1, 2
ENCODER = sk.Sequential(
    [
        sk.Conv.init(KEY, WIDTH, 2 * WIDTH, 2, groups=WIDTH, causal=False),
        sk.LayerNorm.init(2 * WIDTH, epsilon=0.1),
        sk.Attention.init(KEY, 2 * WIDTH, heads=1, rope=None, causal=False, window=(LEFT, RIGHT)),
        sk.Linear.init(KEY, 2 * WIDTH, 2),
    ]
)
STREAM = (
    sk.Embedding.init(KEY, 3, WIDTH, max_positions=64),
    sk.Conv.init(KEY, WIDTH, 2, 2, dilation=2),
)


def plain_encoder(model, s, i):
    conv, norm, attention, linear = model.layers
    now = jnp.repeat(s, 2, axis=1)
    later = jnp.concatenate([now, jnp.zeros((1, 2 * WIDTH), s.dtype)])[1:]
    h = now * conv.kernel[0] + later * conv.kernel[1] + conv.bias[None]
    h = jax.nn.standardize(h, epsilon=norm.epsilon) * norm.gain[None] + norm.bias[None]
    if len(s):
        near = np.tri(len(s), k=RIGHT, dtype=bool) & ~np.tri(len(s), k=-LEFT - 1, dtype=bool)
        scores = h @ attention.query_kernel @ (h @ attention.key_kernel).T / (2 * WIDTH) ** 0.5
        h = jax.nn.softmax(scores, where=near) @ h @ attention.value_kernel
    return h @ attention.output_kernel @ linear.kernel + linear.bias[None]


def stream(params, x):
    (embedding, conv), initial = params
    done = x.values[..., 0] > 0.8
    vectors = embedding(x.with_values(token_ids(x.values)), done=done)[1].values
    x = x.with_values(x.values + vectors.astype(x.values.dtype))
    return conv(x, initial_state=initial, done=done)


def plain_stream(params, s, i):
    (embedding, conv), initial = params
    state, position, outputs = initial[i], 0, [jnp.zeros((0, 2), s.dtype)]
    for step, token in zip(s, token_ids(s), strict=True):
        h = step + embedding.embedding[token] + embedding.positions[position]
        outputs.append((state[0] @ conv.kernel[0] + h @ conv.kernel[1] + conv.bias)[None])
        state = jnp.where(step[0] > 0.8, 0, jnp.stack([state[1], h]))
        position = jnp.where(step[0] > 0.8, 0, position + 1)
    return state, jnp.concatenate(outputs)


_ENCODER = Operation(lambda model, x: model(x)[1], plain_encoder, randomised(ENCODER))
OPERATIONS = {
    "encoder": _ENCODER,
    "encoder_accelerator": _ENCODER._replace(patches=ACCELERATOR),
    "embedding_conv_done": Operation(
        stream, plain_stream, (randomised(STREAM), weights(SEGMENTS, 2, WIDTH))
    ),
}
VARIANTS = {"encoder_accelerator": "encoder"}
