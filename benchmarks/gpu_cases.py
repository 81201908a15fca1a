"""Work of a size that suits an H100: forward plus backward on 8 rows of 4,096 tokens.

Activations are bfloat16 and weights float32. ``gpu_counts.py`` compiles these cases with no GPU,
and the suite ``gpu_operations`` times them on one.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import seqkit as sk
from benchmarks.measure import Case, Side, jax_side, norms
from benchmarks.reviews import Reviews
from benchmarks.setting import attempt, peer, size

WIDTH, HEADS, CLASSES, MAX_LABELS = size(1024, 16), size(16, 2), size(50_304, 50), size(256, 4)
BF16, F32 = jnp.bfloat16, jnp.float32
Type = jax.ShapeDtypeStruct


class Layout(NamedTuple):
    """A full batch of sequences of one length. A compiled program does not depend on that."""

    rows: int = size(8, 2)
    time: int = size(4096, 32)
    sequences: int = size(64, 4)

    def batch(self) -> sk.Ragged:
        ids = np.arange(self.rows * self.time, dtype=np.int32) // self.length
        ids = ids.reshape(self.rows, self.time)
        return sk.Ragged(1 + ids % 7, ids, np.ones(self.sequences, bool))

    @property
    def length(self) -> int:
        return self.rows * self.time // self.sequences

    def steps(self, *shape: int, dtype: Any = BF16) -> Type:
        return Type((self.rows, self.time, *shape), dtype)


class Work(NamedTuple):
    """``function(batch, *arrays)``, with the types of the arrays that it is differentiated by."""

    function: Callable[..., jax.Array]
    batch: Any
    arrays: tuple[Any, ...]

    def training_step(self, batch: Any, arrays: Any, cotangent: jax.Array) -> Any:
        y, pullback = jax.vjp(functools.partial(self.function, batch), *arrays)
        return y, pullback(cotangent)

    def result_type(self) -> Type:
        return jax.eval_shape(self.function, self.batch, *self.arrays)


def attend(layout: Layout, kernel: str = "xla") -> Work:
    def function(x: sk.Ragged, *qkv: jax.Array) -> jax.Array:
        return sk.attend(*map(x.with_values, qkv), causal=True, kernel=kernel).values

    return Work(function, layout.batch(), (layout.steps(HEADS, 64),) * 3)


def _linear_attention(x: sk.Ragged, q: Any, k: Any, v: Any, log_decay: Any, *beta: Any) -> Any:
    gates = dict(zip(("log_decay", "beta"), map(x.with_values, (log_decay, *beta)), strict=False))
    return sk.linear_attention(*map(x.with_values, (q, k, v)), scale=1, **gates)[1].values


def mamba2(layout: Layout) -> Work:
    key, value = layout.steps(1, size(128, 4)), layout.steps(2 * HEADS, size(64, 4))
    decay = layout.steps(2 * HEADS, dtype=F32)
    return Work(_linear_attention, layout.batch(), (key, key, value, decay))


def delta_rule(layout: Layout, by_channel: bool = False) -> Work:
    head, gate = layout.steps(HEADS, size(128, 4)), layout.steps(HEADS, dtype=F32)
    decay = Type(head.shape, F32) if by_channel else gate
    return Work(_linear_attention, layout.batch(), (head, head, head, decay, gate))


def mamba(layout: Layout) -> Work:
    def function(x: sk.Ragged, layer: sk.Mamba, values: jax.Array) -> jax.Array:
        return layer(x.with_values(values))[1].values

    layer = jax.eval_shape(lambda: sk.Mamba.init(jax.random.key(0), WIDTH))
    return Work(function, layout.batch(), (layer, layout.steps(WIDTH)))


def softmax_loss(layout: Layout) -> Work:
    def function(x: sk.Ragged, features: jax.Array, table: jax.Array) -> jax.Array:
        return sk.OutputHead((table,)).softmax_loss(features, x.values)

    return Work(function, layout.batch(), (layout.steps(WIDTH), Type((CLASSES, WIDTH), F32)))


def ctc_loss(layout: Layout) -> Work:
    def function(batches: tuple[sk.Ragged, sk.Ragged], logits: jax.Array) -> jax.Array:
        return sk.ctc_loss(batches[0].with_values(logits), batches[1], max_labels=MAX_LABELS)

    labels = layout._replace(time=layout.time // 4).batch()
    return Work(function, (layout.batch(), labels), (layout.steps(WIDTH),))


def crf_loss(layout: Layout, tags: int = 17) -> Work:
    def function(x: sk.Ragged, emissions: jax.Array, transitions: jax.Array) -> jax.Array:
        return sk.crf_loss(x.with_values(emissions), x, transitions=transitions)

    return Work(function, layout.batch(), (layout.steps(tags), Type((tags, tags), F32)))


def hybrid_model(layout: Layout) -> Work:
    """A language model of 12 blocks. Every fourth has attention, and the others Mamba-2."""

    def init(key: jax.Array) -> sk.CausalLM:
        def block(i: int) -> list[sk.Residual]:
            is_attention = i == 3
            mixer = (
                sk.Attention.init(key, WIDTH, heads=HEADS)
                if is_attention
                else sk.Mamba2.init(key, WIDTH)
            )
            layers = mixer, sk.MLP.init(key, WIDTH, 4 * WIDTH)
            return [sk.Residual([sk.RMSNorm.init(WIDTH), layer]) for layer in layers]

        four_blocks = sk.Sequential([layer for i in range(4) for layer in block(i)])
        body = sk.Sequential([four_blocks] * 3, scan=True)
        return sk.CausalLM(jnp.zeros((CLASSES, WIDTH), BF16), body)

    model = jax.eval_shape(init, jax.random.key(0))
    return Work(lambda tokens, model: model.loss(tokens), layout.batch(), (model,))


def gpu_operations(reviews: Reviews) -> Iterator[Case]:
    """The sequences have one length, so PyTorch runs them as a batch with no padding."""
    layout, torch = Layout(), peer("torch")
    for build in (attend, ctc_loss, mamba2, delta_rule, softmax_loss, crf_loss, mamba):
        title, work = f"{build.__name__}, {layout.rows} × {layout.time:,}", build(layout)
        arrays, cotangent = _random((work.arrays, work.result_type()))
        if work.function is _linear_attention:  # A decay must be negative, and beta positive.
            arrays = *arrays[:3], -abs(arrays[3]), *map(abs, arrays[4:])
        makers = {"seqkit": functools.partial(_side, "seqkit", work, arrays, cotangent)}
        if build is attend and jax.default_backend() == "gpu":
            on_cudnn = attend(layout, "cudnn")
            makers["cuDNN"] = functools.partial(_side, "seqkit, cuDNN", on_cudnn, arrays, cotangent)
        if torch and build is attend:
            batched = [_by_sequence(layout, a) for a in (*arrays, cotangent)]
            makers["PyTorch"] = functools.partial(torch.flash_attention_side, *batched)
        if torch and build is ctc_loss:
            batched = [_by_sequence(layout, a) for a in (arrays[0], work.batch[1].values)]
            makers["PyTorch"] = functools.partial(torch.ctc_side, *batched, cotangent)
        if sides := [
            s for name, make in makers.items() if (s := attempt(f"{title}: {name}", make))
        ]:
            yield Case(title, sides)


def _random(types: Any) -> Any:
    leaves, structure = jax.tree.flatten(types)
    keys = jax.random.split(jax.random.key(0), len(leaves))
    pairs = zip(keys, leaves, strict=True)
    return structure.unflatten(0.05 * jax.random.normal(key, a.shape, a.dtype) for key, a in pairs)


def _by_sequence(layout: Layout, steps: Any) -> np.ndarray:
    return np.asarray(steps, np.float32).reshape(layout.sequences, -1, *steps.shape[2:])


def _side(name: str, work: Work, arrays: Any, cotangent: jax.Array) -> Side:
    step = jax.jit(work.training_step, compiler_options=sk.compiler_options())
    tokens = jax.tree.leaves(work.batch)[0].size
    side = jax_side(name, step, [(work.batch, arrays, cotangent)], tokens, numbers=norms)
    side.tolerance = 3e-2  # For bfloat16
    return side
