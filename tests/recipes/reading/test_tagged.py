import pytest

from seqkit.recipes.errors import InputError
from seqkit.recipes.reading.lines import read_lines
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
