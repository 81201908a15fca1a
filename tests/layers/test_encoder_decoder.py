"""One Transformer encoder-decoder trains, steps and searches as ``torch.nn.Transformer`` does."""

import itertools

import jax
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, lists, randomised, temp_bytes

translation = pytest.importorskip("benchmarks.translation")  # It needs Optax.

WORDS = 5
SOURCES = [[1, 2, 3, 4, 0, 2], [4], [3, 3, 1]]
TARGETS = [[0, 4], [0, 1, 2, 3, 3], [0, 2, 2]]
SOURCE, TARGET = sk.pack(SOURCES, rows=2, time=7), sk.pack(TARGETS, rows=1)


def shapes(width=8, layers=1):
    return jax.eval_shape(lambda: translation.translator(WORDS, width, 2, layers, longest=8))


MODEL = randomised(shapes())


@pytest.fixture(scope="module")
def peer():
    pytest.importorskip("torch")
    return pytest.importorskip("benchmarks.torch_transformer")


def torch_batch(peer, sources, targets):
    return peer.Batch.of(
        [(np.array(s), np.array(t)) for s, t in zip(sources, targets, strict=True)]
    )


@pytest.mark.parametrize("layers", [1, pytest.param(2, marks=pytest.mark.release)])
def test_the_loss_and_every_gradient_on_packed_rows(peer, layers):
    model = randomised(shapes(layers=layers))
    twin = peer.Twin(model)
    (want := twin(torch_batch(peer, SOURCES, TARGETS))).backward()
    loss, grads = jax.jit(jax.value_and_grad(translation.Translator.loss))(model, SOURCE, TARGET)
    assert_close(loss, want.item())
    assert_close(peer.state_dict(grads), {n: p.grad.cpu() for n, p in twin.named_parameters()})


@pytest.mark.exhaustive
def test_a_beam_that_holds_every_prefix_finds_pytorchs_best_continuation(peer):
    texts = np.array(list(itertools.product(range(WORDS), repeat=3)))
    twin, scores = peer.Twin(MODEL), []
    for source in SOURCES:
        batch = torch_batch(peer, [source] * len(texts), texts)
        log_probs = twin.logits(batch).log_softmax(1).gather(1, batch.labels[:, None])
        scores.append(log_probs.reshape(len(texts), 3).sum(1).detach().cpu().numpy())
    memory = jax.jit(lambda: MODEL.encoder(SOURCE)[1])()
    found = sk.generate(MODEL.decoder, [[0]] * 3, context=memory, max_length=3, beam_size=WORDS**2)
    assert lists(found.tokens) == texts[np.argmax(scores, axis=1)].tolist()
    assert_close(found.scores, np.max(scores, axis=1))


@pytest.mark.exhaustive
def test_samples_score_as_in_training_with_an_empty_source_too():
    @jax.jit
    def both(model, source, prompts):
        memory = model.encoder(source)[1]
        key = jax.random.key(0)
        found = sk.generate(model.decoder, prompts, context=memory, max_length=4, key=key)
        return found.scores, -model.decoder.loss(found.tokens, start=0, context=memory)

    assert_close(*both(MODEL, sk.pack([[1, 2, 3], [], [4]], rows=1), sk.pack([[0]] * 3)))


def beam_bytes(length, batch=2, width=64):
    """The temporary memory of a search, and the size of its sources' keys and values."""
    decoder = shapes(width).decoder
    memory = sk.pack([np.zeros((length, width), np.float32)] * batch)
    prompts = sk.pack([[0]] * batch)

    def prefill(decoder, memory):
        start = decoder.zero_state(batch, max_length=8)
        return decoder.features(prompts, initial_state=start, context=memory)[0]

    def search(decoder, state):
        return sk.beam_search(decoder.step, state, 1, beam_size=4, max_length=6).scores

    state = jax.eval_shape(prefill, decoder, memory)
    return np.array([temp_bytes(search, decoder, state), 2 * memory.values.nbytes])


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernels", [True, False])
def test_a_beam_of_4_copies_no_part_of_a_source_ten_times_as_long(kernels):
    """A copy for each beam would be 4 times the keys and values. Plain JAX holds the scores."""
    measure = beam_bytes if kernels else sk.without_kernels()(beam_bytes)
    temporary, projected = measure(1000) - measure(100)
    assert temporary < 0.25 * projected
