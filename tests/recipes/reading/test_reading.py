import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile

import pytest

from seqkit.recipes.errors import InputError
from seqkit.recipes.reading.columns import Columns
from seqkit.recipes.reading.labelled import read_labelled
from seqkit.recipes.reading.splits import read_splits
from seqkit.recipes.text import Vocabulary, tokenize

ROWS = [
    ("pos", '"Great" film, really; see it'),
    ("neg", 'A 12" bore'),
    ("pos", "Très bon"),
    ("meh", '"It opens a quote'),
    ("neg", 'and closes one"'),
    ("pos", "1234"),
]


def table(rows=ROWS, header=("label", "text"), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(filter(None, [header, *rows]))
    return out.getvalue()


JSON_LINES = "".join(json.dumps({"Text": t, "id": 1, "Label": k}) + "\n\n" for k, t in ROWS)
SAME = {
    "csv": table(),
    "quote_all": table(quoting=csv.QUOTE_ALL),
    "semicolons_crlf_bom": "\ufeff" + table(delimiter=";", lineterminator="\r\n"),
    "old_mac": table(lineterminator="\r"),
    "pipes": table(delimiter="|"),
    "quoted_tsv": table(delimiter="\t"),
    "unquoted_tsv": "label\ttext\n" + "".join(f"{k}\t{t}\n" for k, t in ROWS),
    "swapped_upper_case": table([row[::-1] for row in ROWS], (" REVIEW", "Sentiment ")),
    "more_columns": table([(i, *row, "") for i, row in enumerate(ROWS)], ("", "label", "text", "")),
    "title_and_blank_rows": "sep=,\nMy reviews\n,\n" + table().replace("\n", "\n\n,\n"),
    "no_header": table(header=None),
    "joined_files": table(ROWS[:3]) + "\ufeff" + table(ROWS[3:]),
    "label_spellings": table(
        [(f" {k.title()}. " if i % 2 else k, t) for i, (k, t) in enumerate(ROWS)]
    ),
    "json_lines": JSON_LINES,
    "json_array": json.dumps([{"text": t, "label": k} for k, t in ROWS], indent=2),
    "bzip2": bz2.compress(table().encode()),
    "xz": lzma.compress(table().encode()),
    "gzip": gzip.compress(table().encode()),
    "utf16": table(delimiter="\t").encode("utf-16"),
}


def pairs(examples):
    return [(item.label, item.text) for item in examples]


@pytest.mark.parametrize("kind", SAME)
def test_every_way_of_saving_reads_the_same(save, kind):
    assert pairs(read_labelled(save(SAME[kind]))) == ROWS


def test_two_stray_quotes_in_an_unquoted_tsv_join_no_rows(save):
    path = save('label\ttext\n0\t"one\n1\ttwo\n0\tthree"\n')
    assert pairs(read_labelled(path)) == [("0", '"one'), ("1", "two"), ("0", 'three"')]


@pytest.mark.parametrize("delimiter", ",\t")
def test_quoted_line_breaks_long_texts_and_empty_texts(save, delimiter):
    rows = [("a", "one\n\ntwo, three"), ("b", "x" * 200_000), ("a", "")]
    examples = read_labelled(save(table(rows, delimiter=delimiter)))
    assert (pairs(examples), [item.line for item in examples]) == (rows, [2, 5, 6])


def test_numbers_as_labels_agree_across_formats(save):
    texts = (
        "label,text\n1.0,a\n+1,b\nTRUE,c\n",
        '{"label": 1, "text": "a"}\n{"label": true, "text": ""}',
    )
    labels = [[item.label for item in read_labelled(save(text))] for text in texts]
    assert labels == [["1", "1", "true"], ["1", "true"]]


def test_named_columns_and_encoding(save):
    path = save(table(header=("note", "avis")).encode("cp1252"))
    assert pairs(read_labelled(path, "train", Columns("avis", "note"), "cp1252")) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", ": holds no examples"),
        ("label,text\n", ": holds no examples"),
        ("label,text\n1,\n0, \n", ": every text is empty"),
        ("label,text\n1,a\n0,b, c\n", "line 3: has 3 fields, not 2"),
        ("label\ttext\n1\ta\nb\n", "line 3: has 1 field, not 2"),
        ('label,text\n1,a\n0,"b\n1,c\n', "line 3: a quoted field does not end"),
        ("label,text\n1,a\n,b\n", "line 3: has no label"),
        ("a,b,c\n1,2,3\n", "line 1: no 'text' or 'label' among 'a', 'b', 'c'.*--text-column"),
        ("note,avis\n" + "".join(f"{i % 2},t{i}\n" for i in range(9)), "line 1: no 'text'"),
        ("text,rating,sentiment\na,1,pos\n", "line 1: the label could be 'rating' or 'sentiment'"),
        ("label,text\n1,a\n0,caf\xe9\n".encode("cp1252"), "line 3: byte 0xe9.*--encoding"),
        ('{"text": "a", "label": 1}\n{"text": "b"\n', "line 2: is not JSON"),
        ('{"text": "a", "label": 1}\n{"text": "b"}\n', "line 2: no 'label'"),
        ('{"text": null, "label": 1}\n', "line 1: the text is 'null'"),
        ('{"text": "a", "label": [1, 2]}\n', "line 1: the label is"),
        ('[{"text": "a", "label": 1},\n2]', "line 2: is not a JSON object"),
        ('[{"text": "a", "label": 1},', "array that it does not close"),
        (gzip.compress(table().encode())[:-12], "damaged or cut short"),
        (b"\xd0\xcf\x11\xe0 and so on", "Is it a spreadsheet"),
        (b"{\\rtf1\\ansi label,text", "rich text"),
    ],
)
def test_a_broken_file_gets_one_line_with_its_name_line_and_cause(save, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read_labelled(save(content))
    assert "data.csv" in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.fixture
def acl_imdb(tmp_path):
    root = tmp_path / "aclImdb"
    names = [
        f"{s}/{k}/{i}_1.txt" for s in ("train", "test") for k in ("neg", "pos") for i in (0, 1)
    ]
    for name in [
        *names,
        "train/unsup/0_0.txt",
        "train/urls_pos.txt",
        "train/pos/._0_1.txt",
        "README",
    ]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    with tarfile.open(tmp_path / "aclImdb_v1.tar.gz", "w:gz") as archive:
        archive.add(root, "aclImdb")
    return tmp_path


@pytest.mark.parametrize("name", ["aclImdb", "aclImdb_v1.tar.gz", "aclImdb/test", "."])
def test_acl_imdb(acl_imdb, name):
    want = [(k, f"test/{k}/{i}_1.txt") for k in ("neg", "pos") for i in (0, 1)]
    assert pairs(read_labelled(acl_imdb / name, "test")) == want


def test_acl_imdb_brings_its_own_test_set(acl_imdb):
    splits, classes = read_splits([acl_imdb / "aclImdb_v1.tar.gz", None, None], Columns(), None, 0)
    assert classes == ["neg", "pos"]
    assert [len(examples) for examples in splits.values()] == [2, 2, 4]
    with pytest.raises(InputError, match="needs --test"):
        read_splits([acl_imdb / "aclImdb/train", None, None], Columns(), None, 0)


def test_the_held_out_tenth_has_every_class_of_a_sorted_file(save):
    path = save(table([(i // 100, f"text {i}") for i in range(300)]))
    splits, _ = read_splits([path, None, path], Columns(), None, 0)
    assert sorted(item.label for item in splits["dev"]) == sorted("012" * 10)
    assert sorted(splits["train"] + splits["dev"]) == sorted(splits["test"])


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        (ROWS, [("positive", "a")], r"test.csv, line 2: the label 'positive' is not in the train"),
        ([("a", "x"), ("a", "y")], ROWS, "every label is 'a'"),
        ([(i, "x") for i in range(50)], ROWS, "50 different labels"),
    ],
)
def test_splits_that_do_not_fit_together(save, train, test, message):
    paths = save(table(train), "train.csv"), None, save(table(test), "test.csv")
    with pytest.raises(InputError, match=message):
        read_splits(paths, Columns(), None, 0)


def test_tokens_in_other_scripts():
    assert tokenize("Отличный фильм! 很好。बहुत अच्छी 👍👍") == [
        *["отличный", "фильм", "!", "很", "好", "。", "बहुत", "अच्छी", "👍", "👍"]
    ]


def test_invisible_characters_part_words_and_are_no_tokens():
    assert tokenize("\ufeffone\u200btwo\x00") == ["one", "two"]


def test_the_vocabulary_is_by_frequency_with_unknown_first():
    vocabulary = Vocabulary.count([["b", "a", "<unk>"], ["a", "c", "b", "a"]], size=3)
    assert vocabulary.tokens == ["<unk>", "a", "b"]
    assert vocabulary.encode(["b", "c", "a"]).tolist() == [2, 0, 1]
