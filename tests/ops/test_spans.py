"""Spans and their scores, against seqeval and brute force."""

import itertools

import jax
import numpy as np
import pytest

import seqkit as sk

LETTERS = {"iob1": "BI", "iob2": "BI", "bioes": "BIES", "bilou": "BILU", "bmes": "BMES"}


def tag_set(scheme):
    return ["O", *(f"{letter}-{kind}" for kind in ("A", "B-2") for letter in LETTERS[scheme])]


def noisy_pairs(tags):
    """Any tag may follow any other, as in the output of a model with no CRF."""
    rng = np.random.default_rng(0)
    true = [rng.integers(len(tags), size=size) for size in rng.integers(0, 12, 200)]
    return true, [np.where(rng.random(len(s)) < 0.8, s, rng.permutation(s)) for s in true]


def named(sequences, tags):
    return [[tags[i] for i in ids] for ids in sequences]


@pytest.mark.parametrize("scheme", ["iob2", "bioes"])
def test_scores_equal_seqeval_for_every_type(scheme):
    metrics = pytest.importorskip("seqeval.metrics")
    true, found = (named(ids, tag_set(scheme)) for ids in noisy_pairs(tag_set(scheme)))
    want, got = (
        metrics.classification_report(true, found, output_dict=True),
        sk.span_f1(true, found),
    )
    assert list(got.by_type) == ["A", "B-2"]
    for name, scores in {"micro avg": got, **got.by_type}.items():
        ours = scores.precision, scores.recall, scores.f1, scores.support
        assert ours == pytest.approx(tuple(want[name].values()), abs=1e-12)


@pytest.mark.parametrize("scheme", ["iob2", "bilou"])
def test_counts_on_the_device_give_the_same_scores_in_any_layout(scheme):
    tags = tag_set(scheme)
    true, found = noisy_pairs(tags)
    counts = jax.jit(lambda a, b: sk.span_counts(a, b, tags=tags))(
        sk.pack(true, time=32), sk.pack(found, time=13)
    )
    want = sk.span_f1(named(true, tags), named(found, tags))
    assert sk.SpanScores.from_counts(counts, tags=tags) == want


def layouts(length):
    """Every way of laying typed spans over so many steps."""
    if length == 0:
        return [[]]
    ending = itertools.product(("A", "B-2"), range(length))
    return layouts(length - 1) + [
        [*rest, (kind, start, length)] for kind, start in ending for rest in layouts(start)
    ]


@pytest.mark.parametrize("scheme", LETTERS)
@pytest.mark.parametrize("length", [1, 4])
def test_the_allowed_paths_are_exactly_those_that_some_spans_give(scheme, length):
    tags = tag_set(scheme)
    written = {tuple(sk.span_tags(s, length, scheme=scheme)): s for s in layouts(length)}
    assert [sk.find_spans(path) for path in written] == layouts(length)
    scores = sk.allowed_transitions(tags, scheme="iob1" if scheme == "iob1" else None)
    paths = np.array(list(itertools.product(range(len(tags)), repeat=length)))
    total = scores["transitions"][paths[:, :-1], paths[:, 1:]].sum(axis=1)
    total += scores["start"][paths[:, 0]] + scores["end"][paths[:, -1]]
    assert {tuple(path) for path in named(paths[total == 0], tags)} == set(written)


def test_iob1_marks_a_start_only_after_a_span_of_the_same_type():
    spans = [("A", 0, 2), ("A", 2, 3), ("", 3, 4)]
    assert sk.span_tags(spans, 5, scheme="iob1") == ["I-A", "I-A", "B-A", "I", "O"]


def test_no_spans_at_all_score_zero():
    ids = sk.pack([[0, 0], []])
    counted = sk.SpanScores.from_counts(sk.span_counts(ids, ids, tags=["O"]), tags=["O"])
    assert counted == sk.span_f1([["O"]], [["O"]]) == sk.SpanScores(0, 0, 0, 0, {})


def test_an_id_out_of_range_under_jit_invalidates_only_its_sequence_and_gives_no_score():
    count = jax.jit(lambda x: sk.span_counts(x, x, tags=["O", "B"]))
    counts = count(sk.pack([[1, 2], [1]], time=3))
    np.testing.assert_array_equal(counts[:, 0], [[np.nan] * 3, [1] * 3])
    with pytest.raises(ValueError, match="holds NaN"):
        sk.SpanScores.from_counts(counts, tags=["O", "B"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sk.find_spans(["NOUN"]), "'NOUN' is no span tag"),
        (lambda: sk.span_f1(["O", "B-A"], ["O", "O"]), "one string"),
        (lambda: sk.span_f1([[0]], [[0]]), "Pass the tags' names"),
        (lambda: sk.span_f1([["O"]], [["O", "O"]]), r"true\[0\] has 1 tags"),
        (lambda: sk.span_f1([["O"]], []), "predicted has 0"),
        (lambda: sk.span_f1(sk.pack([[0]]), sk.pack([[0]])), "use sk.span_counts"),
        (lambda: sk.span_tags([("A", 0, 2), ("B", 1, 3)], 3), "overlaps"),
        (lambda: sk.span_tags([("A", 0, 4)], 3), "outside the 3 steps"),
        (lambda: sk.allowed_transitions(["S-A"], scheme="iob2"), "letter S, which iob2 lacks"),
        (lambda: sk.span_counts(sk.pack([[1]]), sk.pack([[0]]), tags=["O"]), "There are 1 tags"),
        (lambda: sk.SpanScores.from_counts(np.zeros((2, 3)), tags=["B-A"]), "has 1 types"),
    ],
)
def test_mistakes_name_their_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("scheme", LETTERS)
def test_strict_scores_equal_seqevals_on_the_host_and_on_the_device(scheme):
    """seqeval has no BMES, so it is given the same tags in BIOES."""
    metrics, schemes = map(pytest.importorskip, ("seqeval.metrics", "seqeval.scheme"))
    tags, ids = tag_set(scheme), noisy_pairs(tag_set(scheme))
    theirs = [named(each, [tag.replace("M-", "I-") for tag in tags]) for each in ids]
    kind = getattr(schemes, {"bioes": "IOBES", "bmes": "IOBES"}.get(scheme, scheme.upper()))
    want = metrics.classification_report(*theirs, mode="strict", scheme=kind, output_dict=True)
    options = {"strict": True, "scheme": scheme if scheme == "iob1" else None}
    got = sk.span_f1(*(named(each, tags) for each in ids), **options)
    for name, scores in {"micro avg": got, **got.by_type}.items():
        ours = scores.precision, scores.recall, scores.f1, scores.support
        assert ours == pytest.approx(tuple(want[name].values()), abs=1e-12)
    counts = sk.span_counts(*(sk.pack(each, rows=3) for each in ids), tags=tags, **options)
    assert sk.SpanScores.from_counts(counts, tags=tags) == got


def test_bmes_is_one_span_and_strictness_drops_one_that_begins_inside():
    assert sk.find_spans(["B-LOC", "M-LOC", "E-LOC"]) == [("LOC", 0, 3)]
    pair = [["B-X", "I-X"]], [["I-X", "I-X"]]
    assert (sk.span_f1(*pair).f1, sk.span_f1(*pair, strict=True).f1) == (1, 0)
    with pytest.raises(ValueError, match="Pass strict=True"):
        sk.span_f1(*pair, scheme="iob2")
