import numpy as np
import pytest

import seqkit as sk
from tests.helpers import lists, sum_cell

grain = pytest.importorskip("grain")


def test_rows_packed_by_grain_keep_their_sequences_and_positions():
    rng = np.random.default_rng(0)
    data = [rng.integers(1, 99, n).astype(np.int32) for n in rng.integers(1, 9, 30)]
    source = grain.MapDataset.source([{"tokens": s} for s in data]).to_iter_dataset()
    packed = grain.experimental.FirstFitPackIterDataset(
        source, length_struct={"tokens": 12}, num_packing_bins=4, max_sequences_per_bin=5
    )
    (batch,) = packed.batch(30)

    x = sk.Ragged.from_packed(batch["tokens"], batch["tokens_segment_ids"], max_per_row=5)

    assert len(x.values) < len(data)
    assert sorted(lists(x)) == sorted(s.tolist() for s in data)
    np.testing.assert_array_equal(x.positions, batch["tokens_positions"])
    _, sums = sk.dynamic_rnn(sum_cell, x, initial_state=0)
    assert lists(sums) == [np.cumsum(s).tolist() for s in lists(x)]
