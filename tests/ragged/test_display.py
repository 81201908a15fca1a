import dataclasses
import re
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import compilations

KEY = jax.random.key(0)


def boxes(x):
    """For each row: the title, colour, left edge and width of each sequence's box."""
    rows = ElementTree.fromstring(x._repr_html_()).iter("g")
    found = [[(r[0].text, r.get("fill"), r.get("x")) for r in row.iter("rect")] for row in rows]
    return [row[1:] for row in found]


def test_a_ragged_prints_as_its_sequences_in_id_order():
    x = sk.Ragged([[9, 7, 1, 2], [3, 9, 9, 9]], [[-1, 3, 0, 0], [1, -1, -1, -1]], [1, 1, 1, 1, 0])
    assert repr(x).splitlines() == [
        "Ragged: 4 sequences (5 ids) of int32, in 2 rows of 4, 50% full",
        *["  0: [1, 2]", "  1: [3]", "  2: []", "  3: [7]"],
    ]
    (first, second), (third,) = boxes(x)
    assert [box[0] for box in (first, second, third)] == [
        *["sequence 3: 1 step", "sequence 0: 2 steps", "sequence 1: 1 step"]
    ]
    assert len({box[1] for box in (first, second, third)}) == 3
    assert float(second[2]) == 2 * float(first[2]) > 0
    assert re.findall(r">(\d+%)<", x._repr_html_()) == ["75%", "25%"]


def test_a_large_batch_gives_a_short_output_and_compiles_nothing():
    ids = np.arange(512 * 2048, dtype=np.int32).reshape(512, 2048) // 2
    x = sk.Ragged(np.ones((512, 2048, 3), np.float32), ids, np.ones(ids.size // 2, bool))
    with compilations() as seen:
        text, picture = repr(x), x._repr_html_()
    assert seen == []
    assert (len(text.splitlines()), text.splitlines()[-1]) == (12, "  ... and 524,278 more")
    assert len(picture) < 250_000
    assert "960 more" in picture


def test_a_traced_or_abstract_ragged_shows_its_types():
    x, seen = sk.pack([[1.0, 2.0]]), []

    def look(y):
        seen.extend([(repr(y), y._repr_html_()), (repr(x.with_values(y.values)), repr(x))])

    jax.jit(look)(x)
    types = "Ragged(values=float32[1, 2], segment_ids=int32[1, 2], segment_mask=bool[1])"
    assert seen == [(types, None), (types, repr(x))]
    assert repr(jax.eval_shape(lambda: x)) == types
    gone = x.with_values(x.values + 1)
    gone.values.delete()
    assert repr(gone) == types


@pytest.mark.parametrize(
    "change", [lambda a: None, lambda a: 0, lambda a: a[None], lambda a: np.zeros(a.shape)]
)
def test_a_ragged_of_placeholders_still_prints(change):
    x = jax.tree.map(change, sk.pack([[1, 2]]))
    assert (repr(x)[:7], x._repr_html_()) == ("Ragged(", None)


@pytest.mark.parametrize(
    "make",
    [
        lambda: sk.pack([[], []]),
        lambda: sk.pack([np.ones((40, 9, 9), jnp.bfloat16)]),
        lambda: sk.pack([[True], [False]]),
        lambda: sk.pack([[np.nan, 1e30, -0.123456]]),
        lambda: sk.pack([[1]]).with_values(None),
        lambda: sk.pack([{"<script>": [1, 2]}]),
        lambda: next(sk.batches([[1]], rows=2, time=3))[0],
    ],
)
def test_odd_batches_print_briefly_and_draw_as_well_formed_markup(make):
    x = make()
    assert repr(x).startswith("Ragged: ")
    assert len(repr(x)) < 300
    assert len(boxes(x)) == len(x.segment_ids)


def test_layers_show_shapes_and_options_but_no_numbers():
    @dataclasses.dataclass(frozen=True)
    class Own(sk.Cell):
        bias: jax.Array

        def step(self, state, projected): ...

    rnn = sk.StackedRNN.init(KEY, 3, 2, cell=sk.GRU, activation=jax.nn.gelu, layer_norm=True)
    assert repr(Own(jnp.ones(2))) == "Own(bias=float32[2])"
    assert repr(sk.OutputHead.init(KEY, 2, 5)) == (
        "OutputHead(weights=(float32[5, 2]), bias=float32[5])"
    )
    for part in ("input_kernel=float32[3, 6]", "activation=gelu", "LayerNorms(input=float32[6]"):
        assert part in repr(rnn)
    assert set(re.findall(r"\d\.\d+", repr(rnn))) == {"0.0"}
