"""Takes a deep model apart into blocks, so that those which are alike are traced only once."""

import dataclasses
import functools
from typing import Any, TypeGuard

import jax
from jax import Array

from seqkit._base.arrays import PyTree, Structure, flatten
from seqkit.layers.combinators import Sequential
from seqkit.layers.generation.programs import Programs
from seqkit.layers.language import CausalLM
from seqkit.layers.protocol import Layer

_MOST_LAYERS_IN_A_BLOCK = 3


def is_stack(layer: Layer) -> TypeGuard[Sequential]:
    """Whether a layer is run as its parts. Otherwise it is one block."""
    return _depth(layer) > _MOST_LAYERS_IN_A_BLOCK


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Stepper:
    """A model for decoding. It is quick to flatten, which a stream does for every token.

    Attributes:
        classes: Tells apart the structures of lookalike classes.
    """

    weights: list[Array]
    structure: Structure = dataclasses.field(metadata={"static": True})
    classes: int = dataclasses.field(metadata={"static": True})
    programs: Programs = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, programs: Programs, model: CausalLM) -> "Stepper":
        weights, structure = flatten(model)
        return cls(weights, *_interned(structure, hash(structure)), programs)

    def step(self, state: PyTree, token: Array, seen: Array | None = None) -> tuple[PyTree, Array]:
        """The model's step, with a ``jit`` for each block. Only a search's edits read ``seen``."""
        model = self.structure.unflatten(self.weights)
        if type(model) is CausalLM and is_stack(model.body):
            model = dataclasses.replace(model, body=self._in_blocks(model.body))
        return model.step(state, token)

    def _in_blocks(self, layer: Layer) -> Any:
        if is_stack(layer):
            return Sequential([self._in_blocks(inner) for inner in layer.layers])
        return _Block(self.programs, layer)


@functools.lru_cache(64)
def _interned(structure: Structure, classes: int) -> tuple[Structure, int]:
    """One object for equal structures, which ``jit`` then compares without walking them."""
    return structure, classes


@dataclasses.dataclass(frozen=True)
class _Block:
    programs: Programs
    layer: Layer

    def step(self, state: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        return self.programs.run(_layer_step, self.layer, state, x)

    def zero_state(self, *batch: int, **options: Any) -> PyTree:
        return self.layer.zero_state(*batch, **options)


def _layer_step(layer: Layer, state: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
    return layer.step(state, x)


def _depth(layer: Layer) -> int:
    """How many layers run one after another. A subclass, such as ``Residual``, counts as one."""
    return sum(map(_depth, layer.layers)) if type(layer) is Sequential else 1
