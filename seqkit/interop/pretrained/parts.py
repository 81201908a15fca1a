"""What the families are put together from."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array

from seqkit.interop.pretrained.config import Config
from seqkit.interop.pretrained.links import Names
from seqkit.interop.pretrained.rope import rotary
from seqkit.layers.attention import Attention
from seqkit.layers.combinators import Residual, Sequential
from seqkit.layers.protocol import Layer
from seqkit.layers.stateless import MLP, RMSNorm, Stepwise

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "gelu_tanh")


class Parts(NamedTuple):
    """A model as its family lays it out.

    Attributes:
        embedding: The tensor's name.
        blocks: The residuals of each of the checkpoint's layers.
        norm: The last one.
        tied: Whether the head is the embedding.
        scales: What multiplies the embeddings, and what the logits.
        ignored: Patterns of the tensors that are no part of the language model.
    """

    embedding: str
    blocks: Sequence[Sequence[Residual]]
    norm: RMSNorm
    tied: bool
    scales: tuple[float, float] = (1.0, 1.0)
    ignored: Sequence[str] = ()

    def body(self, remat: bool = False, scan: bool = False) -> Sequential:
        """The blocks are in the shortest groups that repeat, so that one group can be scanned."""
        forms = [[type(residual.layers[-1]) for residual in block] for block in self.blocks]
        count = len(forms)
        period = next(n for n in range(1, count + 1) if forms[:n] * (count // n) == forms)
        groups = [
            Sequential([r for block in self.blocks[i : i + period] for r in block], remat=remat)
            for i in range(0, count, period)
        ]
        first, last = ([Stepwise(Times(s))] if s != 1 else [] for s in self.scales)
        return Sequential([*first, Sequential(groups, scan=scan), self.norm, *last])


Family = Callable[[Config], Parts]
Mixer = Callable[[Config, Names], Layer]


@dataclasses.dataclass(frozen=True)
class Times:
    factor: float

    def __call__(self, x: Array) -> Array:
        return x * self.factor


def norm(names: Names, module: str, epsilon: float, offset: float = 0.0) -> RMSNorm:
    return RMSNorm(names.weight(module, offset=offset), float(epsilon))


def activation(config: Config) -> str:
    return _ACTIVATIONS[config.one_of("hidden_act", _ACTIVATIONS, "silu")]


def mlp(config: Config, names: Names, bias: bool = False) -> MLP:
    return MLP(
        **names.linear("input", "up_proj", bias),
        **names.linear("gate", "gate_proj", bias),
        **names.linear("output", "down_proj", bias),
        activation=activation(config),
    )


def head_size(config: Config) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def attention(
    config: Config, names: Names, base: float = 1e4, share: float | None = None, **changes: Any
) -> Attention:
    """Llama's, but for the ``changes``. ``base`` and ``share`` are as in ``rotary``."""
    bias, size = config.get("attention_bias", False), head_size(config)
    rope, rope_size, factor = rotary(config, size, base, share)
    fields = {
        **names.linear("query", "q_proj", bias),
        **names.linear("key", "k_proj", bias),
        **names.linear("value", "v_proj", bias),
        **names.linear("output", "o_proj", bias),
        "rope": rope,
        "rope_size": rope_size,
        "scale": None,
    } | changes
    if factor != 1 and fields["rope"] is not None:
        fields["scale"] = factor * (fields["scale"] or size**-0.5)
    return Attention(**fields, heads=config["num_attention_heads"])


def kinds(config: Config, default: Sequence[str], name: str = "layer_types") -> Sequence[str]:
    found, count = config.get(name, default), config["num_hidden_layers"]
    if len(found) != count:
        raise ValueError(f"config.json has {len(found)} {name} for {count} layers. Correct it.")
    return found
