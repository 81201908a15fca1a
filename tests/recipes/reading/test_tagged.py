import json

import pytest

from seqkit.recipes.errors import InputError, InputWarning
from seqkit.recipes.reading.lines import read_lines
from seqkit.recipes.reading.sentences import read_json_sentences
from seqkit.recipes.reading.tagged import read_tagged
from seqkit.recipes.reading.unlabelled import read_sentences

WANT = [(["Ann", "Lee", "left"], ["B-PER", "I-PER", "O"]), (["#", '"'], ["O", "O"])]
THREE = 'Ann NNP B-PER\nLee NNP I-PER\nleft VBD O\n\n# # O\n" " O\n'
SAME = {
    "conll_2000": THREE,
    "conll_2003": "-DOCSTART- -X- O\n\n" + THREE.replace("\n\n", "\n\n-DOCSTART- -X- O\n\n"),
    "wnut": 'Ann\tB-PER\nLee\tI-PER\nleft\tO\n\t\n#\tO\n"\tO\n\t\n',
    "aligned": THREE.replace(" ", "  \t "),
    "windows": ("\ufeff" + THREE.replace("\n", " \r\n")).encode("utf-16-le"),
    "comments": "# id = 1\n# The first\tof the two\n" + THREE.replace("\n\n", "\n\n\n# id =2\n"),
}


@pytest.fixture
def read(save):
    def read(content, word=None, tag=None, name="upos"):
        return [s[:2] for s in read_tagged(*read_lines(save(content, "data")), word, tag, name)]

    return read


def word(number, tag="NOUN"):
    return f"{number}\tform\t_\t{tag}\tNN" + "\t_" * 5 + "\n"


@pytest.mark.parametrize("kind", SAME)
def test_every_column_file_reads_the_same_to_train_and_to_predict_on(read, save, kind):
    assert read(SAME[kind]) == WANT
    found = read_sentences(*read_lines(save(SAME[kind])), None, ["O"])
    assert [words for _, words in found] == [words for words, _ in WANT]


def test_other_columns_and_words_with_spaces(read):
    assert read(THREE, tag=2)[0][1] == ["NNP", "NNP", "VBD"]
    assert read("B-X a\nO b\n", word=2, tag=1) == [(["a", "b"], ["B-X", "O"])]
    assert read("in\tO\nNew York\tB-LOC\nnow\tO\n")[0][0] == ["in", "New York", "now"]


@pytest.mark.parametrize("name", ["data.txt", "data.conllu"])
def test_a_column_file_is_read_the_same_under_any_name(save, name):
    file = read_lines(save("# id = 1\n1\tOslo\tB-LOC\n2\tfroze\tO\n\n0\tSo\tO\n", name))
    want = [(["Oslo", "froze"], ["B-LOC", "O"]), (["So"], ["O"])]
    assert [sentence[:2] for sentence in read_tagged(*file, 2, 3)] == want
    assert read_sentences(*file, 2, ["O"]) == [(2, ["Oslo", "froze"]), (5, ["So"])]
    with pytest.raises(InputError, match="--word-column"):
        read_tagged(*file, None, None)
    assert [s[:2] for s in read_tagged(*read_lines(save(THREE, name)), None, None)] == WANT


def test_damaged_conllu_is_recognised_by_its_name(save):
    for text in (word(1).replace("\t", " "), "1\n" + word(2) + word(3)):
        with pytest.raises(InputError, match=r"line 1: has 1 field\. CoNLL-U has 10"):
            read_tagged(*read_lines(save(text, "data.conllu")), None, None)


def test_conllu_skips_comments_ranges_and_empty_nodes(read):
    text = "# one\n" + word("1-2", "_") + word(1) + word(2, "VERB") + word("2.1") + "\n" + word(1)
    assert [tags for _, tags in read(text)] == [["NOUN", "VERB"], ["NOUN"]]
    assert read(word(1), name="xpos") == read(word(1), tag=5) == [(["form"], ["NN"])]


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("Ann left\nSo did I\n", [(1, "Ann left"), (2, "So did I")]),
        ("Ann\nleft\n\nSo\n", [(1, ["Ann", "left"]), (4, ["So"])]),
    ],
)
def test_new_sentences_are_lines_of_prose_or_lists_of_words(save, text, want):
    assert read_sentences(*read_lines(save(text)), None, ["O"]) == want


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing here\n", "holds no sentences"),
        (word(1) + "2 form NOUN\n", "line 2: has 1 field"),
        (word(1) + word(3), "line 2: the word's number is '3', not 2"),
        (word(1, "_"), "line 1: has nothing in column 4"),
        ("a\nb\n", "Give each line a word and a tag"),
        (THREE + "alone O\n", "line 7: does not have the 3 columns"),
        ("a O\nb #N/A\n", "line 2: '#N/A' is a spreadsheet's error"),
        ("1 a O\n2 b O\n", "--word-column"),
        ("".join(f"O word{i}\n" for i in range(30)), "--word-column"),
    ],
)
def test_a_broken_file(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tO\nb\tO\n\tO\n", "line 3.*Its word is missing"),
        ("go to Oslo\tO O B-LOC\n" * 2 + "to Oslo\tO B-LOC\n", "line 3.*a whole sentence"),
    ],
)
def test_a_line_that_does_not_fit_is_told_why(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_json_with_tags_as_names_or_as_numbers(save):
    def read(*options, **fields):
        record = json.dumps({"tokens": ["to", "Oslo"], **fields})
        return read_json_sentences(*read_lines(save(f"{record}\n\n{record}\n")), *options)

    want = (["to", "Oslo"], ["O", "B-LOC"], [3, 3])
    assert (
        read(tags=["O", "B-LOC"])[1]
        == read(None, "O,B-LOC", ner_tags=[0, 1], pos=[5, 6])[1]
        == want
    )
    assert read("b", a=[5, 6], b=["O", "B-LOC"])[1] == want
    with pytest.warns(InputWarning, match="--tag-names"):
        assert read(ner_tags=[0, 1])[0].tags == ["0", "1"]
    for options, fields, message in [
        ((), {"a": [5, 6], "b": [0, 1]}, "--tag-field"),
        ((), {"tags": ["O"]}, "a tag for each word"),
        ((None, "O,B-LOC"), {"tags": [0, -100]}, "a tag is '-100'"),
        ((), {"tokens": ["to", None]}, "a list of words"),
    ]:
        with pytest.raises(InputError, match=f"line 1.*{message}"):
            read(*options, **fields)
