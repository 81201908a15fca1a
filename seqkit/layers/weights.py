"""Changes the type of a model's weight matrices: quantisation, LoRA, and back to arrays."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import KeyPath, keystr

from seqkit._base import checks, meshes
from seqkit._base.arrays import is_concrete, is_weight_type, wide
from seqkit.layers.conv import kernels_as_matrices, kernels_as_windows
from seqkit.layers.dense import NOT_MATRICES
from seqkit.ops.matmul import as_arrays, shares
from seqkit.ops.matmul.lora import Adapter, LoRA
from seqkit.ops.matmul.quantized import Quantized, quantize_matrix

Model = TypeVar("Model")
Where: TypeAlias = Callable[[str, Any], bool] | None


def quantize(model: Model, *, bits: int = 8, where: Where = None) -> Model:
    """The same model with ``Quantized`` matrices, for inference or as the base of LoRA.

    Only weights are quantised, not activations. Each group of 32 weights along the inputs has one
    bfloat16 scale, so a weight takes 8.5 or 4.5 bits. Matrices that are already quantised stay as
    they are, so two calls can mix 8 and 4 bits.

    Args:
        model: A layer, any other pytree, or one matrix ``[inputs, outputs]``.
        bits: 8 or 4.
        where: ``where(path, weight)`` picks the matrices. A path is a string such as
            ``".body.layers[0].query_kernel"``. By default: every field whose name ends in
            ``kernel``, but for grouped and depthwise convolutions,
            and the embedding and the head.

    Examples:
        >>> mlp = sk.MLP.init(jax.random.key(0), 32, 64)
        >>> sk.quantize(mlp, bits=4, where=lambda path, _: "gate" in path).gate_kernel
        Quantized(float32[32, 64], bits=4)
    """
    if checks.integer("bits", bits) not in (4, 8):
        raise ValueError(f"bits is {bits}. Pass 8 or 4.")
    picked = _picked(model, where, lambda path: _is_projection(path) or _is_table(path))

    def quantized(path: KeyPath, weight: Any) -> Any:
        if (name := keystr(path)) not in picked or isinstance(weight, Quantized):
            return weight
        if is_weight_type(weight):
            raise TypeError(
                f"model{name} is a {type(weight).__name__}, not an array. Call sk.merge_weights "
                "first, or quantise the base before sk.with_lora."
            )
        result = quantize_matrix(meshes.gathered(weight), int(bits), int(_is_table(path)))
        if is_concrete(result) and np.isnan(result.scales).any():
            raise ValueError(f"model{name} is not finite in float32. Repair it, or leave it out.")
        return shares.following(weight, result)

    if all(isinstance(weight, Quantized) for weight in picked.values()):
        raise ValueError(
            "The matrices are already quantised. Quantise the original model, since rounding twice "
            "adds error, or call sk.merge_weights first."
        )
    return _map_weights(quantized, model)


def init_lora(
    model: object, key: Array, *, rank: int, alpha: float | None = None, where: Where = None
) -> dict[str, Adapter]:
    """New LoRA adapters (Hu et al., 2021) for a model. They change nothing until they are trained.

    An adapter adds ``alpha / rank * a @ b`` to its matrix. ``a`` starts uniform within
    ``inputs ** -0.5`` and ``b`` at zero, as in PEFT. Both are float32 or wider.

    Args:
        model: A layer or any other pytree. Its matrices may be quantised.
        key: The random key.
        rank: The inner size of each update.
        alpha: By default ``rank``, which gives a scale of 1.
        where: Picks the matrices, as in ``quantize``. By default, all projections, and not the
            embedding or the head.

    Returns:
        The adapters alone, as a dict from each matrix's path. Train them through ``with_lora``.

    Examples:
        >>> sk.init_lora(sk.MLP.init(jax.random.key(0), 8, 16), jax.random.key(1), rank=2)[
        ...     ".gate_kernel"
        ... ]
        Adapter(a=float32[8, 2], b=float32[2, 16], scale=1.0)
    """
    rank = checks.integer("rank", rank)
    if alpha is not None and not 0 < alpha < np.inf:
        raise ValueError(f"alpha is {alpha}. Pass a finite number above 0.")
    scale = 1.0 if alpha is None else float(alpha) / rank

    def adapter(weight: Any, key: Array) -> Adapter:
        (inputs, outputs), dtype = weight.shape, wide(weight.dtype)
        a = jax.random.uniform(key, (inputs, rank), dtype, -(inputs**-0.5), inputs**-0.5)
        return shares.following(weight, Adapter(a, jnp.zeros((rank, outputs), dtype), scale))

    picked = _picked(model, where, _is_projection)
    keys = jax.random.split(key, len(picked))
    return dict(zip(picked, map(adapter, picked.values(), keys), strict=True))


def with_lora(model: Model, adapters: Mapping[str, Adapter]) -> Model:
    """The model with its adapters attached. Call it inside the loss, and differentiate by them.

    The sum of a matrix and its update is never formed, and a matrix that has an adapter is frozen:
    no gradient is computed for it.

    Examples:
        >>> mlp = sk.quantize(sk.MLP.init(jax.random.key(0), 8, 16))
        >>> adapters = sk.init_lora(mlp, jax.random.key(1), rank=2)
        >>> def loss(adapters):
        ...     return sk.with_lora(mlp, adapters).step((), jnp.ones(8))[1].sum()
        >>> jax.grad(loss)(adapters)[".output_kernel"].b.shape
        (2, 8)
    """
    if not isinstance(adapters, Mapping):
        raise TypeError(
            f"adapters is a {type(adapters).__name__}. Pass the model first, and then the dict "
            "that sk.init_lora returns."
        )
    matrices = {keystr(path): weight for path, weight in _matrices(model)}
    for name, adapter in adapters.items():
        if name not in matrices:
            raise ValueError(
                f"adapters has {name!r}, but the model has no such matrix. Pass the model that the "
                "adapters were made for."
            )
        check_adapter(name, adapter, matrices[name].shape)

    def adapted(path: KeyPath, weight: Any) -> Any:
        adapter = adapters.get(keystr(path))
        return weight if adapter is None else LoRA(lax.stop_gradient(weight), adapter)

    return _map_weights(adapted, model)


def merge_weights(model: Model) -> Model:
    """The same model with plain arrays: adapters are added in, and quantised matrices expanded.

    Your own weight types become arrays too. Each array has its weight's ``dtype``, so merging into
    a bfloat16 base rounds the update.

    Examples:
        >>> sk.merge_weights(sk.quantize(jnp.array([[1.0], [0.5]]), bits=4)).tolist()
        [[1.0], [0.5]]
    """
    return kernels_as_windows(as_arrays(model))


def check_adapter(name: str, adapter: object, shape: tuple[int, ...]) -> None:
    """Checks that ``adapters[name]`` is an adapter for a matrix of this shape."""
    if not isinstance(adapter, Adapter):
        raise TypeError(
            f"adapters[{name!r}] is a {type(adapter).__name__}. Pass what sk.init_lora returns."
        )
    a, b = adapter.a.shape, adapter.b.shape
    if len(a) != 2 or (a[0], b) != (shape[0], (a[1], shape[1])):
        raise ValueError(
            f"adapters[{name!r}] has factors {a} and {b}, but the matrix is {shape}. Pass the "
            "model that the adapters were made for."
        )


def _map_weights(change: Callable[[KeyPath, Any], Any], model: Model) -> Model:
    changed = jax.tree.map_with_path(change, kernels_as_matrices(model), is_leaf=is_weight_type)
    return kernels_as_windows(changed)


def _matrices(model: object) -> list[tuple[KeyPath, Any]]:
    model = kernels_as_matrices(model)
    return [
        (path, weight)
        for path, weight in jax.tree.leaves_with_path(model, is_leaf=is_weight_type)
        if len(getattr(weight, "shape", ())) == 2
        and jnp.issubdtype(weight.dtype, jnp.floating)
        and _field(path) not in NOT_MATRICES
    ]


def _picked(model: object, where: Where, default: Callable[[KeyPath], bool]) -> dict[str, Any]:
    if where is not None and not callable(where):
        raise TypeError(f"where is a {type(where).__name__}. Pass a function (path, weight).")
    matrices = _matrices(model)
    picked = {
        keystr(path): weight
        for path, weight in matrices
        if (default(path) if where is None else where(keystr(path), weight))
    }
    if not matrices:
        raise ValueError(
            f"model is a {type(model).__name__} with no matrix of floats. Pass a layer."
        )
    if not picked:
        raise ValueError(
            f"None of the model's matrices was picked. Pass a where(path, weight) that is true for "
            f"some. Their paths are like {keystr(matrices[-1][0])!r}."
        )
    return picked


def _field(path: KeyPath) -> str:
    """The name of the last attribute or dict key of a path."""
    return keystr(path[-1:], simple=True)


def _is_projection(path: KeyPath) -> bool:
    return not path or _field(path).endswith("kernel")


def _is_table(path: KeyPath) -> bool:
    """Whether a matrix is an embedding or an output head's, with a row for each class."""
    in_head = path[-2:-1] == (jax.tree_util.GetAttrKey("weights"),)
    return in_head or _field(path) == "embedding"
