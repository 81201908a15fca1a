"""examples/finetune.py and examples/search.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.interop.pretrained import models

finetune = pytest.importorskip("examples.finetune")
search = pytest.importorskip("examples.search")
tokenizers = pytest.importorskip("tokenizers")


@pytest.fixture
def tokenizer():
    words = {word: i for i, word in enumerate(["?", "See", "Skip", "it", "."])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_padding(length=64)
    tokenizer.enable_truncation(2)
    return tokenizer


def test_padding_and_truncation_in_the_tokenizer_are_ignored(tokenizer):
    tokens, answer = finetune.example(tokenizer, "it", 1)
    assert tokens[~answer].tolist() == [0, 0, 3, 0, 0]
    assert tokens[answer].tolist() == [1, 3, 4]


@pytest.mark.parametrize(
    ("flags", "want"), [([0, 0, 0], 0), ([1, 0, 0], 0), ([1, 0, 1], np.log(8))]
)
def test_the_loss_is_a_mean_over_the_answer_tokens_that_are_predicted(flags, want):
    uniform = sk.CausalLM(jnp.zeros((8, 2)), sk.Sequential([]))
    got = jax.jit(finetune.loss)(uniform, sk.pack([[1, 2, 3]]), sk.pack([np.array(flags, bool)]))
    np.testing.assert_allclose(got, want, rtol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("with_optax")
@pytest.mark.parametrize("lora", [False, True])
def test_a_short_run(tokenizer, tmp_path, lora):
    models.make("llama", tie_word_embeddings=True).save_pretrained(folder := tmp_path / "source")
    tokenizer.save(str(folder / "tokenizer.json"))
    with jax.numpy_rank_promotion("allow"):
        before, *after = finetune.main(str(folder), tmp_path / "new", 16, 0.02, lora)
    assert max(after) < before / 2


@pytest.mark.exhaustive
def test_search_ranks_by_the_cosines_of_mean_hidden_states(tokenizer, tmp_path):
    (source := models.bert()).save_pretrained(tmp_path)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    texts = {"See it .": [1, 3, 4], "Skip": [2], "it it Skip See": [3, 3, 2, 1], "See": [1]}
    means = {t: source(models.torch.tensor([ids]))[0][0].mean(0) for t, ids in texts.items()}
    want = [
        (models.torch.cosine_similarity(v, means["See"], 0).item(), t) for t, v in means.items()
    ]
    want = sorted(want, reverse=True)[:3]
    got = search.search(str(tmp_path), "See", list(texts), 3)
    assert [text for _, text in got] == [text for _, text in want]
    np.testing.assert_allclose([score for score, _ in got], [score for score, _ in want], 1e-4)
