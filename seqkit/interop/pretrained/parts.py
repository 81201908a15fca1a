"""The building blocks that the model families share."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from seqkit.interop.pretrained.config import Config, require_known
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.rope import rotary
from seqkit.layers.attention import Attention
from seqkit.layers.combinators import Sequential
from seqkit.layers.containers import exact_structure
from seqkit.layers.linear import LayerNorm
from seqkit.layers.protocol import Layer
from seqkit.layers.stateless import MLP, RMSNorm, Stepwise

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "gelu_tanh")


class Parts(NamedTuple):
    """A model as its family lays it out.

    Attributes:
        blocks: The layers that make up each of the checkpoint's layers.
        norm: The final norm, if there is one.
        tied: Whether the output head shares the embedding's weights.
        scales: The factors that multiply the embeddings and the logits.
        first: The layers before the blocks.
        uneven: Whether the last group of blocks may be shorter than the others.
        ignored: Glob patterns of the tensors that are left out with a warning, and saved back.
        unneeded: The same, without a warning.
        buffers: Those of constants that older files hold, such as masks. They are not saved back.
    """

    blocks: Sequence[Sequence[Layer]]
    norm: Layer | None
    tied: bool
    scales: tuple[float, float] = (1.0, 1.0)
    first: Sequence[Layer] = ()
    uneven: bool = False
    ignored: Sequence[str] = ()
    unneeded: Sequence[str] = ()
    buffers: Sequence[str] = ()

    def body(self, remat: bool = False, scan: bool = False) -> Sequential:
        """Groups the blocks by the shortest pattern that repeats, so that they can be scanned."""
        forms, count = [exact_structure(block) for block in self.blocks], len(self.blocks)
        periods = (n for n in range(1, count + 1) if self.uneven or count % n == 0)
        period = next(n for n in periods if forms[n:] == forms[:-n])
        groups = [
            Sequential([r for block in self.blocks[i : i + period] for r in block], remat=remat)
            for i in range(0, count, period)
        ]
        whole = count // period
        before, after = ([Stepwise(Times(s))] if s != 1 else [] for s in self.scales)
        stack = Sequential(groups[:whole], scan=scan), *groups[whole:]
        norm = [] if self.norm is None else [self.norm]
        return Sequential([*before, *self.first, *stack, *norm, *after])


class Family(NamedTuple):
    """How to read one ``model_type``.

    Attributes:
        build: Makes the plan, from the options and the tensors under ``root``.
        root: The module that holds everything but the output head.
        embedding: The embedding's module, inside ``root``.
        options: Gives the text model's options under Llama's names, from the whole config.
        head: The output head's module.
        per_token: The other tensors that have a row for each token, and are not loaded.
        conv1d: Glob patterns of the matrices that are stored ``[inputs, outputs]``.
        peft_root: What PEFT's names have in place of ``root`` and its dot, if that differs.
        encoder: Whether it is an encoder, and not a causal language model.
    """

    build: Callable[[Config, Names], Parts]
    root: str = "model"
    embedding: str = "embed_tokens"
    options: Callable[[Config], Config] = Config.replace
    head: str = "lm_head"
    per_token: Sequence[str] = ()
    conv1d: Sequence[str] = ()
    peft_root: str | None = None
    encoder: bool = False


Mixer = Callable[[Config, Names], Layer]
NumberedMixer = Callable[[Config, Names, int], Layer]
"""A mixer whose options depend on the index of its layer."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Times:
    """Multiplies by a constant. As a pytree it can be serialised, which a function cannot."""

    factor: float = dataclasses.field(metadata={"static": True})

    def __call__(self, x: Array) -> Array:
        return x * self.factor


def layers(config: Config, root: Names, module: str = "layers") -> list[Names]:
    """Each layer's tensors. It stops at the first missing layer, however many the config has."""
    count, start, found = config.size("num_hidden_layers"), (root / module).prefix, []
    stored = {name.removeprefix(start).partition(".")[0] for name in root.shapes or ()}
    for i in range(count):
        if str(i) not in stored:
            raise ValueError(
                f"The checkpoint lacks {start}{i}.*, but config.json has {count} layers. "
                "Correct it."
            )
        found.append(root / module / i)
    return found


def layer_types(config: Config, default: Sequence[str]) -> Sequence[str]:
    found, count = config.get("layer_types", default), config.size("num_hidden_layers")
    if len(found) != count:
        raise ValueError(
            f"config.json has {len(found)} layer_types for {count} layers. Correct it."
        )
    return found


def layer_type(config: Config, index: int, slides: bool) -> str:
    """A layer's kind of attention. ``slides`` decides if the config has no ``layer_types``."""
    kinds = "full_attention", "sliding_attention"
    if "layer_types" not in config:
        return kinds[slides]
    return require_known("layer_types", layer_types(config, ())[index], kinds)


def window(config: Config, kind: str) -> int | None:
    """The sliding window of a layer of that ``layer_type``."""
    if kind == "full_attention":
        return None
    return config.with_defaults(sliding_window=4096).size("sliding_window")


def norm(names: Names, module: str, epsilon: float, offset: float = 0.0) -> RMSNorm:
    return RMSNorm(names.weight(module, offset=offset), epsilon)


def layer_norm(names: Names, module: str, epsilon: float) -> LayerNorm:
    return LayerNorm(names.weight(module), names.tensor(f"{module}.bias"), epsilon=epsilon)


def even_heads(config: Config) -> int:
    """The number of attention heads, in a family where they share out the width."""
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    if width % heads:
        raise ValueError(f"config.json has {heads} heads for a width of {width}. Correct it.")
    return heads


def activation(config: Config, option: str = "hidden_act") -> str:
    return _ACTIVATIONS[config.one_of(option, _ACTIVATIONS, "silu")]


def mlp(config: Config, names: Names, bias: bool = False, option: str = "hidden_act") -> MLP:
    shape = config.size("intermediate_size"), config.size("hidden_size")
    names.require(up_proj=shape, gate_proj=shape, down_proj=shape[::-1])
    return MLP(
        **names.linear("input", "up_proj", bias),
        **names.linear("gate", "gate_proj", bias),
        **names.linear("output", "down_proj", bias),
        activation=activation(config, option),
    )


def ungated_mlp(
    config: Config, names: Names, first: str, second: str, hidden: int, option: str = "hidden_act"
) -> MLP:
    """Two modules with biases. ``option`` is the one that names the activation between them."""
    shape = hidden, config.size("hidden_size")
    names.require(**{first: shape, second: shape[::-1]})
    return MLP(
        **names.linear("input", first, True),
        **names.linear("output", second, True),
        activation=activation(config, option),
    )


def attention(
    config: Config,
    names: Names,
    *,
    rope_base: float = 1e4,
    rotary_fraction: float | None = None,
    gated: bool = False,
    output: str = "o_proj",
    **changes: Any,
) -> Attention:
    """Llama's attention, with a family's differences.

    Args:
        config: The model's options.
        names: The tensors of the attention module.
        rope_base: The family's default, as in ``rotary``.
        rotary_fraction: Likewise.
        gated: Whether ``q_proj`` holds each head's output gates after that head's queries.
        output: The module of the output projection.
        **changes: Fields of ``Attention`` to replace.
    """
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    size, bias = config.size("head_dim", width // heads or 1), config.get("attention_bias", False)
    key_shape = config.size("num_key_value_heads", heads) * size, width
    names.require(q_proj=((1 + gated) * heads * size, width), k_proj=key_shape, v_proj=key_shape)
    names.require(**{output: (width, heads * size)})

    rope, rope_size, factor = rotary(config, size, rope_base, rotary_fraction)
    fields = {
        **names.linear("query", "q_proj", bias),
        **names.linear("key", "k_proj", bias),
        **names.linear("value", "v_proj", bias),
        **names.linear("output", output, bias),
        "rope": rope,
        "rope_size": rope_size,
        "scale": None,
    } | changes
    if gated:
        rows = np.arange(2 * heads * size).reshape(heads, 2, size)
        fields |= names.linear("query", "q_proj", bias, rows[:, 0].ravel())
        fields |= names.linear("gate", "q_proj", bias, rows[:, 1].ravel())
    if factor != 1 and isinstance(fields["rope"], tuple):
        rotated = np.arange(size) < 2 * len(fields["rope"])
        if rotary_fraction is None or rotated.all():
            fields["scale"] = factor * (fields["scale"] or size**-0.5)
        else:
            # The factor applies only to the rotary dimensions. Rotation is linear, so it can go
            # into the gain of the queries' norm, which has an entry for each dimension.
            names.require(q_norm=(size,))
            scale = np.where(rotated, factor, 1)
            fields["query_gain"] = dataclasses.replace(fields["query_gain"], scale=scale)
    return Attention(**fields, heads=heads)
