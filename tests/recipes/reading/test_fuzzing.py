"""Seeded random inputs. Each gives examples or an ``InputError``, and a valid one its own rows."""

import bz2
import csv
import gzip
import io
import lzma
import random

import pytest

from seqkit.recipes.errors import InputError
from seqkit.recipes.reading.columns import Columns
from seqkit.recipes.reading.corpus import read_corpus
from seqkit.recipes.reading.labelled import read_labelled
from seqkit.recipes.reading.lines import read_lines
from seqkit.recipes.reading.tagged import read_tagged
from seqkit.recipes.reading.unlabelled import read_sentences, read_texts
from seqkit.recipes.tagging.splits import read_splits

pytestmark = pytest.mark.filterwarnings("ignore::seqkit.recipes.InputWarning")

TRIALS = 600
PIECES = [
    *'\n\n\n\r\t,,;| ""\'#_-[]{}:\\\0\ufeff\u2028\xa0\xb2\xe9\u597d012',
    *["text", "label", "pos", "O", "B-X", "I-", "__label__", "-DOCSTART-", "#N/A", "null", "\t_"],
]
SEEDS = [
    'label,text,,\npos,"a, b",,\nneg,c,d,\npos,"e\nf",,\n',
    "pos\ta\nneg\tb\npos\tc\nneg\td\n",
    "text\na\nb\n",
    '"1","a","b"\n"2","c","d"\n',
    '{"text": "a", "label": 1}\n{"text": "b", "label": 0}\n',
    '[{"text": "a", "label": 1},\n{"text": "b", "label": 0}]',
    "__label__1 a b\n__label__0 c\n",
    "1 a b\n0 c\n",
    "-DOCSTART- X O\n\na N B-X\nb N I-X\n\nc V O\n",
    "# a\n1\ta\t_\tN" + "\t_" * 6 + "\n2\tb\t_\tV" + "\t_" * 6 + "\n",
    "",
]


def mangled(rng):
    text = rng.choice(SEEDS)
    for _ in range(rng.choice([0, 1, 1, 2, 4, 12])):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(PIECES) * rng.randint(0, 2) + text[at + rng.randint(0, 3) :]
    data = text.encode(rng.choice(["utf-8"] * 8 + ["utf-16", "utf-16-be"]))
    data = rng.choice([bytes] * 17 + [gzip.compress, bz2.compress, lzma.compress])(data)
    at = rng.randint(0, len(data))
    return rng.choice([data] * 18 + [data[:at], data[:at] + rng.randbytes(1) + data[at + 1 :]])


def flags(rng, **more):
    text, label = rng.choice(
        [(None, None)] * 4 + [("2", "1"), ("2,3", "1"), ("1", "2"), ("1", None)]
    )
    quote, header = rng.choice([None, None, "'", "none"]), rng.choice([None, None, "yes", "no"])
    return Columns(text, label, quote, header, **more)


def tagged(path, rng):
    columns = rng.choice([(None, None)] * 3 + [(2, 1), (None, 2), (9, None)])
    files = dict.fromkeys(["train", "dev", "test"], path)
    splits, _ = read_splits(files, lambda p: read_tagged(*read_lines(p), *columns), None, 1)
    assert all(len(s.words) == len(s.tags) > 0 for s in splits["test"])
    return splits["train"]


READERS = {
    "labelled": lambda path, rng: read_labelled(path, columns=flags(rng)),
    "new_texts": lambda path, rng: read_texts(*read_lines(path), flags(rng, labelled=False)),
    "tagged": tagged,
    "new_sentences": lambda path, rng: read_sentences(*read_lines(path), None, ["O"]),
    "corpus": lambda path, rng: read_corpus([path, path, path], None)["train"],
}


@pytest.mark.parametrize("reader", READERS)
def test_any_input_gives_examples_or_one_line(save, reader):
    rng, messages = random.Random(reader), []
    for _ in range(TRIALS):
        try:
            assert READERS[reader](save(mangled(rng)), rng)
        except InputError as error:
            messages.append(str(error))
    assert all("data.csv" in message and "\n" not in message for message in messages)
    assert 0.02 < len(messages) / TRIALS < 0.95


@pytest.mark.parametrize("separator", ",;|\t")
def test_what_the_csv_module_writes_is_read_back(save, separator):
    rng = random.Random(separator)
    pieces = [piece for piece in PIECES if piece not in ("\r", "\0", "\ufeff")]
    for _ in range(TRIALS // 4):
        rows = [(rng.choice("ab"), "".join(["x", *rng.choices(pieces, k=5)])) for _ in range(4)]
        quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        writer = csv.writer(out := io.StringIO(), delimiter=separator, quoting=quoting)
        writer.writerows([("label", "text"), *rows])
        assert [(e.label, e.text) for e in read_labelled(save(out.getvalue()))] == rows
