"""Tables that are easy to misread: each gives its right value, a warning, or names a flag."""

import warnings

import pytest

from seqkit.recipes.errors import InputError, InputWarning
from seqkit.recipes.reading.columns import Columns
from seqkit.recipes.reading.labelled import read_labelled
from seqkit.recipes.reading.lines import read_lines
from seqkit.recipes.reading.unlabelled import read_texts

pytestmark = pytest.mark.filterwarnings("error::seqkit.recipes.InputWarning")

FILMS = [("pos", "good film"), ("neg", "bad film")]
NUMBERED = [("1", "good film"), ("0", "bad film")]
NEWS = '"2","A title","A body"\n'


@pytest.fixture
def labelled(save):
    def read(content, **flags):
        found = read_labelled(save(content), columns=Columns(**flags))
        return [(item.label, item.text) for item in found]

    return read


@pytest.fixture
def new(save):
    def read(content, name="new.csv", **flags):
        found = read_texts(*read_lines(save(content, name)), Columns(labelled=False, **flags))
        return [(item.line, item.text) for item in found]

    return read


@pytest.mark.parametrize(
    ("content", "flags", "want"),
    [
        (NEWS, {"label": "1", "text": "2,3"}, [("2", "A title A body")]),
        (NEWS, {"label": "1", "text": "3,2"}, [("2", "A body A title")]),
        (
            '"1","","b"\n' + NEWS,
            {"label": "1", "text": "2,3"},
            [("1", "b"), ("2", "A title A body")],
        ),
        ("class,title,body\n" + NEWS, {"label": "1", "text": "3"}, [("2", "A body")]),
        ("y,title,more\n" + NEWS, {"text": "title,more"}, [("2", "A title A body")]),
        ("0,1\npos,good film\nneg,bad film\n", {"label": "0", "text": "1"}, FILMS),
        (
            "v1,v2\npos,good film\nneg,bad film\n",
            {"label": "1", "text": "2", "header": "yes"},
            FILMS,
        ),
        ("pos,good film\nneg,bad film\n", {"label": "1", "text": "2", "header": "no"}, FILMS),
        ("1;a, b\n1;c, d\n", {"label": "1", "text": "2"}, [("1", "a, b"), ("1", "c, d")]),
        ("__label__pos good film\n__label__neg bad film\n", {}, FILMS),
        ("good film __label__pos\n\nbad film __label__neg", {}, FILMS),
        ("__label__pos\tgood film\n__label__neg\tbad film\n", {}, FILMS),
        ("__label__1 , a, b\n__label__1 , c, d\n", {}, [("1", ", a, b"), ("1", ", c, d")]),
        ("1 good film\n0 bad film\n", {}, NUMBERED),
        ("1 good , warm\n0 bad\n", {}, [("1", "good , warm"), ("0", "bad")]),
        ("1 good film\n0 bad film\n", {"label": "1", "text": "2"}, NUMBERED),
        ("pos good film\nneg bad film\n", {"label": "1", "text": "2"}, FILMS),
        ("label;text\npos;'good; warm'\n", {"quote": "'"}, [("pos", "good; warm")]),
        ('label,text\n1,"a\n0,b"\n', {"quote": "none"}, [("1", '"a'), ("0", 'b"')]),
        ('label,text\n1,"Reasons:\nthe cast, first"\n', {}, [("1", "Reasons:\nthe cast, first")]),
        ("label,text\n#1,a\n#tag,b\n", {}, [("#1", "a"), ("#tag", "b")]),
    ],
)
def test_what_is_read_with_no_doubt(labelled, content, flags, want):
    assert labelled(content, **flags) == want


@pytest.mark.parametrize(
    ("content", "want", "doubt"),
    [
        (
            'label,text\n1,"Reasons:\n1, the cast\n2, the plot"\n',
            [("1", "Reasons:\n1, the cast\n2, the plot")],
            "line 2: a quoted field takes in lines that look like rows.*--quote none",
        ),
        ('text,label\na,1\n"b,0\nc, d,1\ne",0\n', [("1", "a"), ("0", "b,0\nc, d,1\ne")], "line 3"),
        ('label\ttext\n0\t"a\n1\tb"\n', [("0", '"a'), ("1", 'b"')], "line 2: a quote is read as"),
        (
            'label\ttext\n0\t"a\nb\tc"\n0\td\n',
            [("0", "a\nb\tc"), ("0", "d")],
            "line 2: a quoted field takes in",
        ),
        (
            "label,text,,\nneg,bad,,\npos,good, and warm,\npos,a,b,c\n",
            [("neg", "bad"), ("pos", "good, and warm"), ("pos", "a,b,c")],
            r"line 3: the text spills.*2 such rows",
        ),
        ("My films\nlabel,text\npos,good film\nneg,bad film\n", FILMS, "line 2: is taken as the"),
        ("pos good film\nneg bad film\n" * 2, FILMS * 2, "first word is taken as its label"),
    ],
)
def test_what_is_read_with_a_warning(labelled, content, want, doubt):
    with pytest.warns(InputWarning, match=doubt):
        assert labelled(content) == want


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (NEWS, {}, "'2', 'A title', 'A body'. Give a name, or a position from 1"),
        (NEWS, {"label": "1", "text": "4"}, "no '4' among"),
        (NEWS, {"label": "1", "text": "0"}, "no '0' among"),
        ("v1,v2\nham,a\nspam,b\n", {"label": "1", "text": "2"}, "line 1: .*--header yes or no"),
        ("label;text\npos;'good; warm'\n", {}, 'line 2: has 3 fields, not 2.*--quote "\'"'),
        ("pos;'good; warm'\nneg;'bad'\n", {}, '--quote "\'"'),
        ("text,label,,\ngood, and warm,pos,\n", {}, "line 2: has 3 fields, not 2"),
        ("__label__a __label__b good\n", {}, "line 1: has 2 words with __label__"),
        ("__label__a good\nbad\n", {}, "line 2: has 0 words with __label__"),
        ("It was good\nWe left early\nA bore\n", {}, "no 'text' or 'label'"),
        *(
            (f"label,text\npos,a\n{error},b\n", {}, "line 3: .* is a spreadsheet's error")
            for error in ("#DIV/0!", "#N/A", "#NAME?", "#REF!", "#WERT!", "#NV", "Err:502", "####")
        ),
    ],
)
def test_what_is_refused_names_the_flag_or_the_line(labelled, content, flags, message):
    with pytest.raises(InputError, match=message):
        labelled(content, **flags)


@pytest.mark.parametrize(("separator", "mark"), [("\t", ","), ("\t", ";"), (";", ","), (",", "|")])
def test_punctuation_in_the_texts_is_not_blamed_as_the_separator(labelled, separator, mark):
    """The layout of CoLA: four columns and no header."""
    want = [("1", f"Well{mark} it rained."), ("0", "Rained it."), ("1", f"a{mark} b{mark} c")]
    content = "".join(separator.join(["ab12", label, "", text]) + "\n" for label, text in want)
    with pytest.raises(InputError, match=r"among 'ab12', '1', '', 'Well.*a position from 1"):
        labelled(content)
    assert labelled(content, label="2", text="4") == want


def test_a_broken_row_is_reported_for_the_real_separator(labelled):
    content = "1;a, b\n0;c\n1;d\n0;e;f\n"
    for flags in ({}, {"label": "1", "text": "2"}):
        with pytest.raises(InputError, match=r"line 4: has 3 fields, not 2.*holds ';'"):
            labelled(content, **flags)


@pytest.mark.parametrize("row", ["2,review,bad film", "2,text,bad film", "2,Comment,"])
def test_a_row_is_never_taken_for_the_header(new, row):
    content = f"id,kind,feedback\n1,mail,good film\n{row}\n3,mail,fine\n"
    with pytest.raises(InputError, match="line 1: no 'text' among 'id', 'kind', 'feedback'"):
        new(content)
    assert [line for line, _ in new(content, text="feedback")] == [2, 3, 4]


@pytest.mark.parametrize(
    "content", ["id,text\n1,a\n,\n3,b\n", "id,text\n1,a\n2,\n3,b\n,\n", "text\na\n\nb\n\n"]
)
def test_an_empty_row_keeps_its_place_among_new_texts(new, content):
    assert new(content) == [(2, "a"), (3, ""), (4, "b")]


def test_new_texts_know_their_lines(new):
    assert new('id,text\n1,"a\nb"\n\n2,c\n') == [(2, "a\nb"), (5, "c")]
    assert new(NEWS, text="2,3") == [(1, "A title A body")]
    assert new("a\nb\n", text="1", header="no") == [(1, "a"), (2, "b")]
    assert new("y,title,more\n" + NEWS, likely_text="title,more") == [(2, "A title A body")]
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert new("a\n\nb\n\n", "new.txt") == [(1, "a"), (3, "b")]
    assert "has 1 blank line with no prediction" in str(caught[0].message)
