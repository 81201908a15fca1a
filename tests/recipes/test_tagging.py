"""The tagger on spans, in each scheme, and on sentences of any length."""

import csv
import io
import json
import random
from pathlib import Path

import jax
import pytest

import seqkit as sk
from seqkit.recipes import InputError, InputWarning
from seqkit.recipes.cli import main
from seqkit.recipes.options import with_defaults
from seqkit.recipes.reading.tagged import Sentence
from seqkit.recipes.tagging import batches
from seqkit.recipes.tagging.splits import read_splits
from seqkit.recipes.tasks import tag as recipe

# "Ann Lee" and "Bo" are two people, side by side.
WORDS = ["Ann", "Lee", "Bo", "saw", "Rome"]
TAGS = {
    "iob1": ["I-PER", "I-PER", "B-PER", "O", "I-LOC"],
    "iob2": ["B-PER", "I-PER", "B-PER", "O", "B-LOC"],
    "bioes": ["B-PER", "E-PER", "S-PER", "O", "S-LOC"],
    "bilou": ["B-PER", "L-PER", "U-PER", "O", "U-LOC"],
}
LONG = ["B-LOC", "M-LOC", "E-LOC", "O"]
SMALL = {"hidden_dim": 8, "emb_dim": 8, "char_dim": 4, "word_len": 4, "stacked_num": 1}


def splits(*tags, scheme=None, limit=200, strict=False):
    sentences = [Sentence(["a"] * len(row), row, list(range(1, len(row) + 1))) for row in tags]
    files = dict.fromkeys(["train", "dev", "test"], Path("data"))
    return read_splits(files, lambda _: sentences, scheme, limit, strict)


@pytest.mark.parametrize("scheme", TAGS)
def test_the_scheme_is_found_and_the_model_learns_the_same_from_each(scheme):
    found, named = splits(TAGS[scheme])
    assert (named, found["train"][0].tags) == (scheme, TAGS["bioes"])


@pytest.mark.parametrize("tags", [["NOUN", "VERB"], ["O", "O"], ["-LRB-", "S", "I", "NN"]])
def test_other_tags_are_left_as_they_are(tags):
    found, named = splits(tags)
    assert (named, found["test"][0].tags) == ("none", tags)


def test_a_slip_among_span_tags_is_refused_or_named_with_its_line():
    with pytest.raises(InputError, match=r"line 2: 'B_PER' is not a span tag.*--scheme none"):
        splits(*[TAGS["iob2"]] * 5, ["O", "B_PER"])
    with pytest.warns(InputWarning, match="line 2: 'I-LOC' is not valid here in IOB2.*'B-LOC'"):
        splits(TAGS["iob2"], ["O", "I-LOC"])
    assert splits(["O", "B_PER"], scheme="none")[0]["test"][0].tags == ["O", "B_PER"]


def test_spans_get_their_own_defaults_but_keep_a_value_given():
    plain, spans = (with_defaults(recipe.Options(), d) for d in ({}, recipe.SPAN_DEFAULTS))
    assert (plain.hidden_dim, plain.dropout, plain.epochs) == (96, 0.3, 6)
    assert recipe.SPAN_DEFAULTS.items() <= vars(spans).items()
    assert with_defaults(plain, recipe.SPAN_DEFAULTS) == plain


def test_a_long_sentence_is_cut_for_training_and_scored_whole():
    found, _ = splits(["O", "B-X", "I-X", "I-X"], limit=2)
    assert [s.tags for s in found["train"]] == [["O", "S-X"], ["B-X", "E-X"]]
    assert [s.tags for s in found["test"]] == [["O", "B-X", "I-X", "E-X"]]


def test_one_huge_sentence_costs_what_its_words_do():
    known = sk.recipes.Vocabulary("abc")
    short = [batches.encode(["abc"] * n, known, known, 20) for n in range(1, 21)] * 25
    huge = batches.encode(["abc"] * 5000, known, known, 20)
    for shape in (batches.shape_for(short, 32, 20), batches.for_predicting([*short, huge], 20)):
        epoch = list(batches.batches([*short[:9], huge, *short[9:]], shape))
        slots = sum(batch["words"].values.size for batch, _ in epoch)
        assert slots < 1.3 * (5000 + sum(len(example["words"]) for example in short))
        assert sorted(i for _, index in epoch for i in index if i >= 0) == list(range(501))
        assert epoch[-1][1][0] == 9


@pytest.mark.exhaustive
@pytest.mark.usefixtures("with_optax")
def test_spans_are_learned_scored_as_seqeval_does_and_listed(tmp_path, capsys):
    seqeval = pytest.importorskip("seqeval.metrics")
    rng = random.Random(0)
    parts = [list(zip(WORDS, TAGS["iob1"], strict=True))[a:b] for a, b in [(0, 3), (2, 3), (4, 5)]]
    parts[1] = [("Bo", "I-PER")]
    train = [[*rng.choice(parts), ("saw", "O"), *rng.choice(parts)] for _ in range(200)]
    test = [*train[:20], [("Rome", "I-ORG"), ("saw", "O")], [("saw", "I-PER")]]
    for name, sentences in (("train", train), ("test", test)):
        blocks = ("".join(f"{word} NN {tag}\n" for word, tag in s) for s in sentences)
        (tmp_path / name).write_text("\n".join(["-DOCSTART- -X- O\n", *blocks]))
    paths = {name: tmp_path / name for name in ("train", "test", "out")}
    result = sk.recipes.train("tag", **paths, **SMALL, batch_size=8, epochs=3, learning_rate=0.05)

    model, metrics = result.model, json.loads((paths["out"] / "metrics.json").read_text())
    true = [[tag for _, tag in sentence] for sentence in test]
    found = [s.tags for s in model.predict([[word for word, _ in sentence] for sentence in test])]
    assert found[:20] == true[:20]
    assert metrics["options"]["dropout"] == recipe.SPAN_DEFAULTS["dropout"]
    assert 0.9 < metrics["test_f1"] == pytest.approx(seqeval.f1_score(true, found))
    assert metrics["dev_f1"] == max(epoch["dev_f1"] for epoch in metrics["history"])
    report = seqeval.classification_report(true, found, output_dict=True, zero_division=0)
    assert list(metrics["test_by_type"]) == ["LOC", "ORG", "PER"]
    for name, scores in metrics["test_by_type"].items():
        assert scores["f1"] == pytest.approx(report[name]["f1-score"])
        assert scores["support"] == report[name]["support"]

    assert main(["tag", "--infer-only", f"--out={paths['out']}", "--text", " ".join(WORDS)]) == 0
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header == ["sentence", "word", "tag", "type", "span"]
    assert [row[2] for row in rows] == TAGS["iob1"]
    spans = [["PER", "Ann Lee"], ["PER", "Bo"], ["LOC", "Rome"]]
    assert [row[3:] for row in rows if row[3]] == spans

    # However much the weights like it, a span cannot start with its end, so none of these shows.
    liked = jax.tree.map(lambda leaf: 0 * leaf, model.params)
    liked["crf"]["start"] += 50 * (jax.numpy.arange(len(model.tags)) == model.tags.index("E-PER"))
    liked["crf"]["end"] += 1 * (jax.numpy.arange(len(model.tags)) == model.tags.index("O"))
    model.params.update(liked)
    assert model.predict([["Lee"]])[0].spans == []


def test_bmes_is_found_however_rare_its_middle_is():
    found, named = splits(LONG, *[TAGS["bioes"]] * 50)
    assert (named, found["train"][0].tags) == ("bmes", ["B-LOC", "I-LOC", "E-LOC", "O"])


def test_strict_scoring_drops_a_true_span_that_breaks_the_scheme():
    with pytest.warns(InputWarning, match="--strict scores no such span"):
        found, _ = splits(["B-X", "O", "B-X", "O", "I-X"], strict=True)
    assert [found[name][0].tags[-1] for name in ("train", "test")] == ["S-X", "O"]
    with pytest.raises(InputError, match="--strict is for tags such as B-PER"):
        splits(["NOUN"], strict=True)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("with_optax")
def test_bare_tags_as_numbers_in_json_are_scored_and_predicted_as_spans(tmp_path, capsys):
    line = {"id": "0", "tokens": ["Old", "Mill", "floods"], "pos": [1, 1, 2], "ner_tags": [1, 1, 0]}
    (data := tmp_path / "data.jsonl").write_text((json.dumps(line) + "\n") * 30)
    options = {**SMALL, "train": data, "test": data, "tag_names": "O,location-GPE"}
    sk.recipes.train("tag", **options, epochs=1, batch_size=10**6)
    assert "pass --scheme io" in capsys.readouterr().err
    result = sk.recipes.train(
        "tag", **options, scheme="io", learning_rate=0.05, out=tmp_path / "run"
    )
    assert result.metrics["test_f1"] == 1
    (found,) = result.model.predict(["Old Mill floods"])
    assert found.tags == ["location-GPE", "location-GPE", "O"]
    assert found.spans == [("location-GPE", 0, 2, "Old Mill")]
    assert main(["tag", "--infer-only", "--out", str(tmp_path / "run"), "--input", str(data)]) == 0
    assert capsys.readouterr().out.count('"Old Mill"') == 30
