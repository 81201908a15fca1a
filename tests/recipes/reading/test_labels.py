"""Labels that are not what they seem."""

import pytest

from seqkit.recipes.errors import InputWarning
from seqkit.recipes.reading.columns import Columns
from seqkit.recipes.reading.labelled import read_labelled
from seqkit.recipes.reading.splits import read_splits

TABLE = "text\tlabel\n" + "good film\t1\nbad film\t0\n" * 10


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("so so\t0,1\n" * 3, "line 22.*'0,1' seems to be several"),
        ("Total\t2\n", "line 22.*only example"),
    ],
)
def test_a_doubtful_class_is_named_with_its_line(save, rows, message):
    files = save(TABLE + rows, "train.tsv"), None, save(TABLE, "test.tsv")
    with pytest.warns(InputWarning, match=message):
        read_splits(files, Columns(), None, 0)


@pytest.mark.parametrize("mark", ",;|\t")
def test_fasttexts_prefix_decides_whatever_the_texts_hold(save, mark):
    path = save(f"__label__pos good film{mark} thanks\n__label__neg bad film{mark} sorry\n" * 5)
    assert read_labelled(path)[0][:2] == (f"good film{mark} thanks", "pos")
