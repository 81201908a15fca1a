"""An output layer over many classes, with the exact softmax loss and the sampled losses."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from seqkit._base import checks
from seqkit._base.arrays import as_index, is_concrete, mark_invalid, select
from seqkit._base.division import Division
from seqkit._base.summary import layer_repr
from seqkit.ops.lookup import require_ids
from seqkit.ops.losses import sampled, vocabulary
from seqkit.ops.losses.candidates import Arrays, as_tuple, check_output_layer
from seqkit.ops.losses.classes import Layer, Pairs
from seqkit.ops.losses.noise import Noise
from seqkit.ragged import Ragged, mark_broken
from seqkit.ragged.sharding import on_every_device

Source = Callable[..., Array] | Array | Literal["tied"] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class OutputHead:
    """An output layer over many classes, with one weight matrix for each input and one bias.

    Attributes:
        weights: A matrix ``[classes, width]`` for each input. None marks a tied matrix, which is
            stored elsewhere among the parameters, such as an embedding, and is supplied by ``tie``.
        bias: ``[classes]``, or None.

    Examples:
        >>> embedding = jnp.ones((100, 8))
        >>> head = sk.OutputHead.init(jax.random.key(0), (8, 3), 100, weights=("tied", None))
        >>> head.tie(embedding).log_probs((jnp.ones((5, 8)), jnp.ones((5, 3)))).shape
        (5, 100)
    """

    weights: tuple[Array | None, ...]
    bias: Array | None = None

    __repr__ = layer_repr

    @classmethod
    def init(
        cls,
        key: Array,
        input_sizes: int | Sequence[int],
        num_classes: int,
        *,
        weights: Source | tuple[Source, ...] = None,
        bias: ArrayLike | bool = True,
        dtype: DTypeLike = jnp.float32,
    ) -> OutputHead:
        """Initialises a head.

        Args:
            key: The random key for the initialisers.
            input_sizes: The width of the input, or a width for each input.
            num_classes: How many classes there are.
            weights: For all inputs, or in a tuple for each: None for small normal values, an
                initialiser ``(key, shape, dtype)``, a matrix to start from, or "tied".
            bias: True starts at ``-log(num_classes)``, so that the scores sum to about 1, as NCE
                needs. An array ``[classes]``, such as unigram log-probabilities, starts there.
                False leaves the bias out.
            dtype: The dtype of the parameters.
        """
        sizes = list(input_sizes) if isinstance(input_sizes, Sequence) else [input_sizes]
        num_classes = checks.integer("num_classes", num_classes)
        sources = weights if isinstance(weights, tuple | list) else [weights] * len(sizes)
        if len(sources) != len(sizes):
            raise ValueError(
                f"weights has {len(sources)} entries. Pass {len(sizes)}, one for each input."
            )
        keys = jax.random.split(key, len(sizes))
        shapes = [(num_classes, checks.integer("input_sizes", size)) for size in sizes]
        matrices = tuple(map(_matrix, sources, keys, shapes, [dtype] * len(sizes)))
        if bias is False:
            return cls(matrices, None)
        start = jnp.full(num_classes, -math.log(num_classes)) if bias is True else jnp.asarray(bias)
        checks.shape("bias", start, (num_classes,), "[classes]")
        return cls(matrices, start.astype(dtype))

    def tie(self, *matrices: Array) -> OutputHead:
        """The head with its tied matrices filled in, in order. Call it inside the loss.

        Each matrix then stays one parameter, whose gradient is the sum over its uses.
        """
        gaps = sum(matrix is None for matrix in self.weights)
        if len(matrices) != gaps:
            raise ValueError(
                f"tie got {len(matrices)} matrices. Pass {gaps}, one for each tied input."
            )
        given = iter(matrices)
        return OutputHead(tuple(next(given) if w is None else w for w in self.weights), self.bias)

    def division(self) -> Division:
        """Tensor parallelism divides the weights by class."""
        return Division({"weights": 0, "bias": 0})

    def logits(self, inputs: Arrays) -> Array:
        """The logits of every class, ``[..., classes]``, in float32 or wider."""
        xs, ws, bias = check_output_layer(inputs, self._matrices(), self.bias)
        return vocabulary.logits(Layer(ws, bias), xs)

    def log_probs(self, inputs: Arrays, *, score: sampled.Score = "exp") -> Array:
        """Normalised log-probabilities ``[..., classes]``, for the ``score`` used in training."""
        checks.choice("score", score, ("exp", "sigmoid"))
        logits = self.logits(inputs)
        return jax.nn.log_softmax(jax.nn.log_sigmoid(logits) if score == "sigmoid" else logits)

    def softmax_loss(
        self,
        inputs: Arrays,
        labels: Array,
        *,
        where: ArrayLike | None = None,
        label_smoothing: float | Array = 0.0,
    ) -> Array:
        """The cross-entropy ``-log_probs[label]`` of each example, and zero outside ``where``.

        It runs an online softmax over blocks of classes, so it needs no array ``[..., classes]``.
        A label out of range, or a flag other than 0 or 1, raises an error, or under ``jit`` makes
        that example's loss NaN.

        Args:
            inputs: ``[..., width]``, or a tuple with one for each matrix.
            labels: Integers ``[...]``.
            where: ``[...]``, false for examples to leave out.
            label_smoothing: From 0 to 1: the share of the target that is spread evenly over all
                classes, the label included, as in PyTorch and Optax. It may be traced.
        """
        smoothing = _smoothing(label_smoothing)
        xs, ws, bias = check_output_layer(inputs, self._matrices(), self.bias)
        batch, size = xs[0].shape[:-1], ws[0].shape[0]
        labels = checks.integers("labels", labels)
        checks.shape("labels", labels, batch, "one for each example")
        active = checks.mask("where", where, batch, "one flag for each example")
        checks.in_range("labels", labels, size, f"There are {size} classes.", where=active)
        (index, bad), xs = as_index(labels, size), select(jnp.asarray(active), xs)
        losses = vocabulary.softmax_losses(Layer(ws, bias), xs, index, smoothing)
        losses = jnp.where(active, jnp.where(bad, jnp.nan, losses), 0)
        return checks.nan_for_invalid_flags(losses, where)

    def top_k(
        self, inputs: Arrays, k: int, *, score: sampled.Score = "exp", exclude: Ragged | None = None
    ) -> tuple[Array, Array]:
        """The ``k`` highest of ``log_probs`` and their classes, each ``[..., k]``, best first.

        Like ``softmax_loss``, it works in blocks. Ties go to the lower class.

        Args:
            inputs: ``[..., width]``, or a tuple with one for each matrix.
            k: How many classes to return.
            score: As in ``log_probs``.
            exclude: Classes never to return, such as the items that a user has seen: one sequence
                for each example of inputs ``[examples, width]``. The others' log-probabilities do
                not change. If fewer than ``k`` possible classes remain, the last places hold
                ``-inf`` and the class -1.

        Examples:
            >>> head = sk.OutputHead((jnp.zeros((4, 1)),), jnp.arange(4.0))
            >>> head.top_k(jnp.ones((2, 1)), 2, exclude=sk.pack([[3], [1, 2, 3]]))[1].tolist()
            [[2, 1], [0, -1]]
        """
        checks.choice("score", score, ("exp", "sigmoid"))
        xs, ws, bias = check_output_layer(inputs, self._matrices(), self.bias)
        if checks.integer("k", k) > ws[0].shape[0]:
            raise ValueError(
                f"k is {k}, but there are {ws[0].shape[0]} classes. Pass at most that many."
            )
        if exclude is None:
            return vocabulary.top_k(Layer(ws, bias), xs, int(k), score == "sigmoid")
        pairs, faulty = _excluded(exclude, xs[0].shape, ws[0].shape[0])
        found = vocabulary.top_k(Layer(ws, bias), xs, int(k), score == "sigmoid", pairs)
        return mark_invalid(faulty, found)

    def nce_loss(
        self,
        inputs: Arrays,
        labels: ArrayLike,
        *,
        key: Array,
        noise: Noise,
        num_samples: int,
        **options: Any,
    ) -> Array:
        """``sk.nce_loss``, with ``num_samples`` draws from ``noise`` that the batch shares."""
        return sampled.nce_loss(inputs, labels, **self._drawn(key, noise, num_samples), **options)

    def sampled_softmax_loss(
        self,
        inputs: Arrays,
        labels: ArrayLike,
        *,
        key: Array,
        noise: Noise,
        num_samples: int,
        **options: Any,
    ) -> Array:
        """``sk.sampled_softmax_loss``, with noise drawn as in ``nce_loss``."""
        drawn = self._drawn(key, noise, num_samples)
        return sampled.sampled_softmax_loss(inputs, labels, **drawn, **options)

    def _drawn(self, key: Array, noise: Noise, num_samples: int) -> dict[str, Any]:
        if not hasattr(noise, "sample"):
            raise TypeError(
                f"noise is a {type(noise).__name__}. Pass a distribution such as sk.UnigramNoise, "
                "or give ids to sk.nce_loss with head.weights and head.bias."
            )
        return {
            "weights": self._matrices(),
            "bias": self.bias,
            "noise": noise.sample(key, checks.integer("num_samples", num_samples)),
            "noise_log_probs": noise.log_probs,
        }

    def _matrices(self) -> tuple[Array, ...]:
        if any(matrix is None for matrix in self.weights):
            raise ValueError("The head has a tied input. Supply the matrix: head.tie(embedding).")
        return as_tuple("weights", self.weights)


def _smoothing(share: Any) -> Array | float | None:
    """Checks ``label_smoothing``. None stands for a known 0, and NaN for a bad traced value."""
    if not isinstance(share, int | float | np.number | np.ndarray | jax.Array) or np.ndim(share):
        raise TypeError(f"label_smoothing is {share!r}. Pass one number from 0 to 1.")
    if not is_concrete(share):
        traced = jnp.asarray(share, float)
        return jnp.where((traced >= 0) & (traced <= 1), traced, jnp.nan)
    if not 0 <= float(share) <= 1:
        raise ValueError(f"label_smoothing is {share}. Pass a number from 0 to 1, such as 0.1.")
    return float(share) or None


@on_every_device
def _excluded(exclude: Ragged, shape: tuple[int, ...], size: int) -> tuple[Pairs, Array]:
    """Checks ``exclude``. Returns its pairs, and which examples have a bad class or layout."""
    require_ids("exclude", exclude, size, f"There are {size} classes.")
    checks.shape("exclude.values", exclude.values, exclude.segment_ids.shape, "[rows, time]")
    if shape[:-1] != (exclude.num_segments,):
        raise ValueError(
            f"exclude has {exclude.num_segments} sequences, but inputs has shape {shape}. "
            "Pass inputs [examples, width], and one sequence for each example."
        )
    classes, bad = as_index(exclude.values, size)
    pairs = Pairs(jnp.ravel(exclude.segment_ids), classes.ravel())
    faults = jax.ops.segment_sum(bad.ravel().astype(float), pairs.examples, shape[0])
    return pairs, mark_broken(faults, exclude) != 0


def _matrix(source: Source, key: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array | None:
    if isinstance(source, str):
        checks.choice("weights", source, ("tied",))
        return None
    if source is None:
        source = jax.nn.initializers.normal(0.1 * shape[1] ** -0.5)
    matrix = jnp.asarray(source(key, shape, dtype) if callable(source) else source, dtype)
    checks.shape("weights", matrix, shape, "[classes, width]")
    return matrix
