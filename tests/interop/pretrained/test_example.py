"""examples/finetune.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.interop.pretrained import models

finetune = pytest.importorskip("examples.finetune")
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
