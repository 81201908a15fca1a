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
from seqkit.recipes.options import settled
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
SMALL = {"hidden_dim": 8, "emb_dim": 8, "char_dim": 4, "word_len": 4, "stacked_num": 1}


def splits(*tags, scheme=None, limit=200):
    sentences = [Sentence(["a"] * len(row), row, list(range(1, len(row) + 1))) for row in tags]
    files = dict.fromkeys(["train", "dev", "test"], Path("data"))
    return read_splits(files, lambda _: sentences, scheme, limit)


@pytest.mark.parametrize("scheme", TAGS)
def test_the_scheme_is_found_and_the_model_learns_the_same_from_each(scheme):
    found, named = splits(TAGS[scheme])
    assert (named, found["train"][0].tags) == (scheme, TAGS["bioes"])


@pytest.mark.parametrize("tags", [["NOUN", "VERB"], ["O", "O"], ["-LRB-", "S", "I", "NN"]])
def test_other_tags_are_left_as_they_are(tags):
    found, named = splits(tags)
    assert (named, found["test"][0].tags) == ("none", tags)


def test_a_slip_among_span_tags_is_refused_or_named_with_its_line():
    with pytest.raises(InputError, match=r"line 2: 'B_PER' is no span tag.*--scheme none"):
        splits(*[TAGS["iob2"]] * 5, ["O", "B_PER"])
    with pytest.warns(InputWarning, match="line 2: 'I-LOC' cannot stand here in IOB2.*'B-LOC'"):
        splits(TAGS["iob2"], ["O", "I-LOC"])
    assert splits(["O", "B_PER"], scheme="none")[0]["test"][0].tags == ["O", "B_PER"]


def test_spans_get_their_own_defaults_but_keep_a_value_given():
    plain, spans = (settled(recipe.Options(), d) for d in ({}, recipe.SPAN_DEFAULTS))
    assert (plain.hidden_dim, plain.dropout, plain.epochs) == (96, 0.3, 6)
    assert recipe.SPAN_DEFAULTS.items() <= vars(spans).items()
    assert settled(plain, recipe.SPAN_DEFAULTS) == plain


def test_a_long_sentence_is_cut_for_training_and_scored_whole():
    found, _ = splits(["O", "B-X", "I-X", "I-X"], limit=2)
    assert [s.tags for s in found["train"]] == [["O", "S-X"], ["B-X", "E-X"]]
    assert [s.tags for s in found["test"]] == [["O", "B-X", "I-X", "E-X"]]


def test_one_huge_sentence_costs_what_its_words_do():
    known = sk.recipes.Vocabulary("abc")
    short = [batches.encode(["abc"] * n, known, known, 20) for n in range(1, 21)] * 25
    huge = batches.encode(["abc"] * 5000, known, known, 20)
    for shape in (batches.fitting(short, 32, 20), batches.for_predicting([*short, huge], 20)):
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
