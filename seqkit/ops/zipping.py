"""``sk.zip`` and ``sk.unzip``: between a pytree of batches and a batch of pytrees."""

import jax

from seqkit._base.arrays import PyTree, flatten, select
from seqkit.ragged import Ragged, laid_out_like, mark_broken, require_ragged


def zip(batches: PyTree) -> Ragged:
    """Combines batches into one, whose steps are pytrees of their steps.

    Args:
        batches: A dict, tuple or other pytree of batches, in any layouts. A sequence whose lengths
            differ is an error, or under ``jit`` becomes NaN.

    Returns:
        Sequences laid out like the first batch (in a dict, by sorted key), zero at padding.

    Examples:
        >>> x = sk.zip({"item": sk.pack([[7, 8], [9]]), "price": sk.pack([[1, 2], [3]], rows=1)})
        >>> x.values["price"].tolist()
        [[1, 2], [3, 0]]
    """
    leaves = jax.tree.leaves_with_path(batches, _is_batch)
    named = [("batches" + jax.tree_util.keystr(path), leaf) for path, leaf in leaves]
    if not named:
        raise ValueError(f"batches is {batches!r}. Pass a dict or tuple of at least one Ragged.")
    for name, leaf in named:
        if not _is_batch(leaf):
            raise TypeError(
                f"{name} is a {type(leaf).__name__}, not a Ragged. For one value per sequence, "
                "pass sk.expand(array, x), or leave it out and give it to dynamic_rnn as context."
            )
    parts = [laid_out_like(name, leaf, *named[0]) for name, leaf in named]
    values = flatten(batches, _is_batch)[1].unflatten([part.values for part in parts])
    return mark_broken(parts[0].with_values(select(parts[0].mask, values)), *parts)


def unzip(x: Ragged) -> PyTree:
    """Splits a batch whose steps are pytrees into a batch for each leaf, all in its layout.

    Examples:
        >>> item, price = sk.unzip(sk.pack([([7, 8], [1, 2]), ([9], [3])]))
        >>> sk.pool(price, "sum").tolist()
        [3, 3]
    """
    require_ragged("x", x)
    return mark_broken(jax.tree.map(x.with_values, select(x.mask, x.values)), x)


def _is_batch(node: object) -> bool:
    return isinstance(node, Ragged)
