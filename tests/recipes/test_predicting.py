"""Saved models on new text, from the command line and from Python."""

import csv
import io
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import seqkit as sk
from seqkit.recipes.cli import main
from seqkit.recipes.predictions import Labelled, Labels, Tagged, Tags

pytestmark = pytest.mark.usefixtures("saved")

TEXTS = ["good, très good", "bad"]
FILES = {
    "lines.txt": "good, très good\r\n\r\n bad \r\n",
    "table.csv": 'Reviews of May\n\nid;Review\n1;"good, très good"\n2;bad\n',
    "column.csv": 'text\n"good, très good"\nbad\n',
    "unquoted_column.csv": "text\ngood, très good\nbad\n",
    "trailing_commas.csv": 'text,\n"good, très good",\nbad,\n',
    "labelled.tsv": "label\ttext\n\tgood, très good\nneg\tbad\n",
    "records.jsonl": '{"text": "good, très good"}\n{"id": 2, "text": "bad"}\n',
}


def table(text):
    return list(csv.reader(io.StringIO(text)))


def predicted(capsys, recipe, *arguments):
    assert main([recipe, "--infer_only", "--out", recipe, *arguments]) == 0
    return table(capsys.readouterr().out)


@pytest.mark.parametrize("source", [*FILES, "-", "--text"])
def test_every_source_of_text_gives_the_same_predictions(source, capsys, monkeypatch):
    content = FILES.get(source, FILES["lines.txt"]).encode()
    Path(source).write_bytes(content)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    arguments = ["--text", *TEXTS] if source == "--text" else ["--input", source]
    header, *rows = predicted(capsys, "sentiment", *arguments)
    assert header == ["text", "label", "p(neg)", "p(pos)"]
    assert [row[:2] for row in rows] == [[TEXTS[0], "pos"], [TEXTS[1], "neg"]]


def test_each_prediction_can_be_matched_to_its_row(capsys):
    Path("new.csv").write_text('id,text\n1,good\n,\n\n3,"bad\nfilm"\n4,bad\n')
    header, *rows = predicted(capsys, "sentiment", "--input", "new.csv", "--line-numbers")
    assert header[:2] == ["line", "text"]
    assert [row[:2] for row in rows] == [["2", "good"], ["3", ""], ["5", "bad\nfilm"], ["7", "bad"]]


def test_many_texts_come_back_in_order_each_as_if_alone():
    model = sk.recipes.load("sentiment")
    kinds = ["bad " * 9, "good", "", "unheard of", "the film bad"]
    alone = {text: model.predict([text])[0] for text in kinds}
    for got in model.predict(kinds * 60):
        assert got.probabilities == pytest.approx(alone[got.text].probabilities, abs=1e-5)
    assert [got.text for got in model.predict(kinds * 60)] == kinds * 60
    assert model.predict([]) == []
    with pytest.raises(TypeError, match="one string"):
        model.predict("good")
    with pytest.raises(TypeError, match=r"texts\[1\] is nan"):
        model.predict(["good", float("nan")])


def test_the_tagger_takes_strings_words_and_untagged_conllu(capsys):
    long = ["abcabcabcably"] * 30
    got = sk.recipes.load("tag").predict(["cably abing", "", ["abing"], long])
    assert got[:3] == [(["cably", "abing"], ["LY", "ING"]), ([], []), (["abing"], ["ING"])]
    assert got[3] == (long, ["LY"] * 30)
    Path("new").write_text("# one\n1\tcably" + "\t_" * 8 + "\n2\tabing" + "\t_" * 8 + "\n")
    want = [["sentence", "word", "tag"], ["1", "cably", "LY"], ["1", "abing", "ING"]]
    assert predicted(capsys, "tag", "--input", "new") == want


def test_a_saved_language_model_continues_a_prompt(capsys):
    arguments = ["--prompt", "one two", "--temperature", "0", "--max-words", "2"]
    assert predicted(capsys, "lm", *arguments) == [["one two three four"]]


def test_predictions_go_to_a_file_that_is_not_replaced_unasked(capsys):
    arguments = ["--text", "très good", "--predictions", "new/out.csv"]
    assert predicted(capsys, "sentiment", *arguments) == []
    assert table(Path("new/out.csv").read_text("utf-8-sig"))[1][:2] == ["très good", "pos"]
    assert main(["sentiment", "--infer-only", "--out", "sentiment", *arguments]) == 1
    assert "--overwrite" in capsys.readouterr().err


HOSTILE = ["=1+1", " @SUM(A1)", "+x", "-2+3", "\tx", "<script>alert(1)</script>", "$a$ & b"]


@pytest.mark.parametrize("text", HOSTILE)
def test_user_text_stays_text_in_csv_and_html(text):
    for found in (Labels([Labelled(text, text, {text: 1.0})]), Tags([Tagged([text], [text])])):
        found.to_csv(out := io.StringIO())
        cells = [cell for cell in table(out.getvalue())[1] if text in cell]
        assert cells == [text if text[0] in "<$" else "'" + text] * 2
        page = ElementTree.fromstring(found._repr_html_())
        assert ["".join(cell.itertext()) for cell in page.iter("td")].count(text) == 2
        assert not list(page.iter("script"))


def test_a_negative_label_is_left_as_it_is():
    Labels([Labelled("a;=b", "-1", {})]).to_csv(out := io.StringIO())
    assert out.getvalue().splitlines()[1] == '"a;=b","-1"'


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--infer-only --text a", "Pass its folder as --out"),
        ("--infer-only --out sentiment", "either --text or --input"),
        ("--infer-only --out nowhere --text a", "holds no saved run"),
        ("--infer-only --out tag --text a", "holds a run of tag"),
        ("--infer-only --out sentiment --text a --cell gru", "trained with --cell lstm"),
        ("--infer-only --out sentiment --test reviews.csv", "--test is for training"),
        ("--infer-only --out sentiment --input reviews.csv --text-column x", "no 'x' among"),
        ("--text a", "Pass --infer-only too"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys):
    assert main(["sentiment", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
