import collections
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import seqkit as sk
from tests.helpers import assert_close, lists, temp_bytes

LENGTHS = [(60, 20), (7, 0), (0, 0), (5, 5), (1, 1), (33, 9), (3, 4), (0, 1)]


def problem(blank):
    rng = np.random.default_rng(0)
    logits = [3 * rng.normal(size=(n, 4)).astype(np.float32) for n, _ in LENGTHS]
    labels = [(blank + rng.integers(1, 4, n)) % 4 for _, n in LENGTHS]
    labels[3] = (blank + np.array([1, 2, 1, 3, 2])) % 4  # There is just one alignment.
    return sk.pack(logits), sk.pack(labels, rows=2)


def losses_and_gradient(logits, labels, blank):
    def total(values):
        losses = sk.ctc_loss(logits.with_values(values), labels, blank=blank)
        return losses.sum(), losses

    gradient, losses = jax.jit(jax.grad(total, has_aux=True))(logits.values)
    assert losses[-2:].tolist() == [np.inf] * 2
    return losses[:-2], logits.with_values(gradient).to_padded()[0]


@pytest.mark.core
@pytest.mark.variants(1)
@pytest.mark.parametrize(
    ("form", "blank"), [("cpu", 0), ("accelerator", -1), ("cpu", -1)], indirect=["form"]
)
def test_against_pytorch(form, blank):
    torch = pytest.importorskip("torch")
    logits, labels = problem(blank)
    x, steps, y, counts = (
        torch.tensor(np.asarray(a)) for a in (*logits.to_padded(), *labels.to_padded())
    )
    x = x.double().requires_grad_()
    log_probs = x.log_softmax(-1).transpose(0, 1)
    want = torch.nn.functional.ctc_loss(log_probs, y.long(), steps, counts, blank % 4, "none", True)
    want.sum().backward()
    assert_close(
        losses_and_gradient(logits, labels, blank),
        (want[:-2].detach().numpy(), x.grad.numpy()),
        1e-4,
    )


@pytest.mark.usefixtures("with_optax")
def test_against_optax():
    logits, labels = problem(2)
    (x, steps), (y, counts) = jax.tree.map(
        lambda a: a[:-2], (logits.to_padded(), labels.to_padded())
    )
    pads = [1.0 * (np.arange(a.shape[1])[None] >= n[:, None]) for a, n in ((x, steps), (y, counts))]
    with jax.numpy_rank_promotion("allow"):
        want, pull_back = jax.vjp(lambda x: optax.ctc_loss(x, pads[0], y, pads[1], blank_id=2), x)
    losses, gradient = losses_and_gradient(logits, labels, 2)
    assert_close((losses, gradient[:-2]), (want, *pull_back(jnp.ones_like(want))), 1e-4)


@pytest.mark.usefixtures("form")
def test_the_gradient_of_a_long_utterance_keeps_its_precision():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    logits, labels = np.float32(rng.normal(size=(2000, 20))), rng.integers(1, 20, 60)
    x = torch.tensor(logits[:, None]).double().requires_grad_()
    y = torch.tensor(labels[None])
    torch.nn.functional.ctc_loss(x.log_softmax(-1), y, [2000], [60], reduction="sum").backward()
    batch = sk.pack([logits])
    gradient = jax.grad(lambda v: sk.ctc_loss(batch.with_values(v), sk.pack([labels])).sum())
    assert_close(gradient(batch.values)[0, :2000], x.grad[:, 0].numpy(), 2e-3)


@pytest.mark.usefixtures("form")
def test_a_batch_with_no_labels_is_all_blanks():
    logits = sk.pack([np.zeros((3, 2)), np.zeros((0, 2))])
    labels = sk.pack([np.zeros(0, int)] * 2)
    losses, pull_back = jax.vjp(lambda v: sk.ctc_loss(logits.with_values(v), labels), logits.values)
    assert_close(losses, np.array([3 * np.log(2), 0]))
    assert_close(pull_back(jnp.ones(2))[0][logits.mask], np.array([[-0.5, 0.5]] * 3))


@pytest.mark.usefixtures("form")
def test_forbidden_classes_leave_gradients_finite():
    logits = sk.pack([[[0.0, -np.inf, 0.0]] * 2] * 2)
    labels = sk.pack([[1], [2]])
    assert_close(jnp.exp(-sk.ctc_loss(logits, labels)), np.array([0, 0.75]))
    assert np.isfinite(
        jax.grad(lambda v: sk.ctc_loss(logits.with_values(v), labels).sum())(logits.values)
    ).all()


@pytest.mark.parametrize(("bad", "message"), [(0, "That is the blank"), (3, "There are 3 classes")])
def test_a_bad_label_is_an_error_or_nan(bad, message):
    logits, labels = sk.pack([np.zeros((2, 3))] * 2), sk.pack([[bad], [1]], rows=1)
    with pytest.raises(ValueError, match=message):
        sk.ctc_loss(logits, labels)
    assert np.isnan(jax.jit(sk.ctc_loss)(logits, labels)).tolist() == [True, False]


@pytest.mark.parametrize("blank", [0, 3])
def test_decoding(blank):
    logits, _ = problem(blank)
    want = [
        [k for k, _ in itertools.groupby(s.argmax(-1)) if k != blank] for s in sk.unpack(logits)
    ]
    assert lists(sk.ctc_decode(logits, blank=blank)) == want


def test_a_nan_is_not_decoded_or_scored_as_a_label():
    found = sk.ctc_decode(sk.pack([[[np.nan, 0]], [[0, 1]]]))
    assert sk.edit_distance(found, sk.pack([[1], [1]])).tolist() == [-(2**31), 0]


def every_path(logits, blank=0):
    """For each text, the log-probability and the classes of each path that spells it."""
    log_probs, found = np.float64(jax.nn.log_softmax(logits)), collections.defaultdict(list)
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        text = tuple(k for k, _ in itertools.groupby(path) if k != blank)
        found[text].append((log_probs[range(len(path)), path].sum(), path))
    return found


def small(blank=0):
    rng = np.random.default_rng(blank)
    return [np.float32(2 * rng.normal(size=(n, 3))) for n in (6, 0, 1, 5, 4, 6, 3, 2)]


@pytest.mark.variants(1)
@pytest.mark.parametrize("blank", [0, 2])
def test_the_loss_and_the_alignment_against_every_path(blank):
    texts = [[1, 1, 2], [], [], [2, 1], [1, 1, 1], [2, 2, 2], [1, 2, 1], [1, 2, 1]]
    texts, logits = [[(k + blank) % 3 for k in text] for text in texts], small(blank)
    batch = sk.pack(logits, rows=2), sk.pack(texts, rows=1)
    losses = jax.jit(functools.partial(sk.ctc_loss, blank=blank, max_labels=3))(*batch)
    scores, positions = sk.ctc_align(*batch, blank=blank)
    for i, own in enumerate(lists(positions)):
        paths = every_path(logits[i], blank)[tuple(texts[i])]
        score, path = max(paths, default=(-np.inf, (blank,) * len(own)))
        assert tuple(blank if k < 0 else texts[i][k] for k in own) == path
        assert_close((scores[i], -losses[i]), (score, np.logaddexp.reduce([s for s, _ in paths])))
        assert not paths or [k for k, _ in itertools.groupby(own) if k >= 0] == [
            *range(len(texts[i]))
        ]


def test_a_tie_gives_one_whole_path():
    _, positions = sk.ctc_align(sk.pack([np.zeros((7, 3))]), sk.pack([[1, 1, 2]]))
    assert [k for k, _ in itertools.groupby(lists(positions)[0]) if k >= 0] == [0, 1, 2]


@pytest.mark.parametrize("operation", [sk.ctc_loss, sk.ctc_align])
def test_a_transcript_past_max_labels_is_an_error_or_nan(operation):
    batch = sk.pack([np.zeros((4, 3))] * 2), sk.pack([[1, 2, 1], [1, 2]])
    bounded = functools.partial(operation, max_labels=2)
    with pytest.raises(ValueError, match="max_labels is 2, but a sequence has 3"):
        bounded(*batch)
    assert np.isnan(jax.tree.leaves(jax.jit(bounded)(*batch))[0]).tolist() == [True, False]


@pytest.mark.exhaustive
@pytest.mark.parametrize("operation", [sk.ctc_loss, sk.ctc_align])
def test_memory_follows_the_frames(operation):
    def total(logits, labels):
        return jax.tree.leaves(operation(logits, labels, max_labels=20))[0].sum()

    def memory(count):
        batch = sk.pack([np.zeros((100, 5))] * count, rows=2), sk.pack([[1] * 20] * count, rows=2)
        return temp_bytes(jax.grad(total, allow_int=True), *batch)

    assert memory(40) <= 12 * memory(4)


def test_pieces_give_the_text_of_the_whole():
    first, second = (sk.pack([np.eye(3)[best], np.eye(3)[[0, 1]]]) for best in ([1, 1], [1, 2]))
    assert lists(sk.ctc_decode(second, previous=sk.pool(first, "last").argmax(1))) == [[2], [1]]
    with pytest.raises(ValueError, match=r"previous.*There are 3 classes"):
        sk.ctc_decode(second, previous=[3, 0])
    found = jax.jit(sk.ctc_decode)(second, previous=np.array([3, 0]))
    assert lists(found) == [[-(2**31)], [1]]


TABLE = np.float32(np.random.default_rng(0).normal(size=(5, 5, 5)))


def trigram(before, token):
    return token, jnp.asarray(TABLE)[before, token]


def added(text, start=4, end=3):
    tokens, table = [0, start, *text, end], np.float64(jax.nn.log_softmax(TABLE))
    return 0.7 * sum(table[*tokens[i : i + 3]] for i in range(len(tokens) - 2)) + 0.9 * len(text)


@pytest.mark.parametrize("blank", [0, 2])
@pytest.mark.parametrize("with_model", [False, True])
def test_a_beam_that_holds_every_prefix_finds_the_likeliest_text(with_model, blank):
    logits = small(blank)
    model = {"step": trigram, "state": jnp.zeros(8, int), "start": 4, "end": 3, "weight": 0.7}
    options = model | {"bonus": 0.9} if with_model else {}
    search = jax.jit(lambda x: sk.ctc_beam_search(x, beam_size=64, blank=blank, **options))
    found = search(sk.pack(logits, rows=2))
    for own, text, score in zip(logits, lists(found.tokens), found.scores, strict=True):
        best = max(
            (np.logaddexp.reduce([s for s, _ in paths]) + with_model * added(each), list(each))
            for each, paths in every_path(own, blank).items()
        )
        assert text == best[1]
        assert_close(score, best[0])


def plain_search(logits, size):
    beam = {(): np.array([1.0, 0.0])}
    for frame in np.float64(jax.nn.softmax(logits)):
        new = collections.defaultdict(lambda: np.zeros(2))
        for text, (gap, label) in beam.items():
            new[text] += (gap + label) * frame[0], label * frame[text[-1]] if text else 0
            for k in range(1, len(frame)):
                new[(*text, k)][1] += (gap + label * (text[-1:] != (k,))) * frame[k]
        beam = dict(sorted(new.items(), key=lambda item: -item[1].sum())[:size])
    text, both = next(iter(beam.items()))
    return list(text), np.log(both.sum())


@pytest.mark.parametrize("size", [1, 5])
def test_a_narrow_beam_is_that_of_a_plain_loop(size):
    logits, _ = problem(0)
    found = sk.ctc_beam_search(logits, beam_size=size)
    texts, scores = zip(*(plain_search(each, size) for each in sk.unpack(logits)), strict=True)
    assert lists(found.tokens) == list(texts)
    assert_close(found.scores, np.array(scores))


def test_a_language_model_of_ours_can_guide_the_search():
    model = sk.CausalLM(jnp.zeros((3, 2)), sk.StackedRNN.init(jax.random.key(0), 2, 2))
    x = sk.pack(small())
    found = sk.ctc_beam_search(
        x, beam_size=3, step=model.step, state=model.zero_state(8), bonus=np.log(3)
    )
    plain = sk.ctc_beam_search(x, beam_size=3)
    assert lists(found.tokens) == lists(plain.tokens)
    assert_close(found.scores, plain.scores)
    with pytest.raises(ValueError, match="step scores 3 tokens, but there are 5 classes"):
        sk.ctc_beam_search(
            sk.pack([np.ones((1, 5))]), beam_size=1, step=model.step, state=model.zero_state(1)
        )


def test_a_nan_is_not_searched_or_aligned_as_a_label():
    x = sk.pack([[[0, 1], [np.nan, 0]], [[0, 1]]], rows=1)
    found, (scores, path) = sk.ctc_beam_search(x, beam_size=2), sk.ctc_align(x, sk.pack([[1], [1]]))
    assert np.isnan([found.scores, scores]).tolist() == [[True, False]] * 2
    assert (lists(found.tokens), lists(path)) == ([[-(2**31)] * 2, [1]], [[-(2**31)] * 2, [0]])
