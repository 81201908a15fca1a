"""BERT against transformers: loading, running, training and saving."""

import dataclasses

import jax
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, assert_within, randomised
from tests.interop.pretrained import models
from tests.interop.pretrained.models import change_tensors, configure, reopened, torch, transformers

load, save = sk.interop.load_encoder, sk.interop.save_pretrained
TEXTS = [np.random.default_rng(n).integers(models.WORDS, size=n) for n in (37, 1, 20)]
TYPES = [text % 3 for text in TEXTS]
PACKED = sk.pack(TEXTS, rows=1)
PAIRS = PACKED.with_values((PACKED.values, sk.pack(TYPES, rows=1).values))
run = jax.jit(lambda model, x: model(x)[1])


def hidden(model, text, types=None):
    ids, types = (None if a is None else torch.tensor(np.array([a])) for a in (text, types))
    return model(input_ids=ids, token_type_ids=types).last_hidden_state[0]


def theirs(model, *fields):
    return [hidden(model, *each).detach().numpy() for each in zip(*fields, strict=True)]


@pytest.fixture
def folder(tmp_path):
    models.bert().save_pretrained(tmp_path / "source")
    return tmp_path / "source"


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_hidden_states_of_packed_texts(folder):
    assert_close(sk.unpack(run(load(folder), PACKED)), theirs(models.bert(), TEXTS), 1e-4)


@pytest.mark.exhaustive
def test_token_types_gradients_and_the_way_back(folder, tmp_path):
    source, model = models.bert(), load(folder, scan=True, remat=True)

    def loss(model):
        y = model(PAIRS)[1]
        return jax.numpy.sin(y.values).sum(), y

    gradients, y = jax.jit(jax.grad(loss, has_aux=True))(model)
    assert_close(sk.unpack(y), theirs(source, TEXTS, TYPES), 1e-4)
    sum(hidden(source, *pair).sin().sum() for pair in zip(TEXTS, TYPES, strict=True)).backward()
    # Our gradients reach transformers' layout as a step of 1, saved in place of the weights.
    save(jax.tree.map(np.add, model, gradients), tmp_path / "new", like=folder)
    saved = reopened(tmp_path / "new", transformers.AutoModel)
    for got, (name, old) in zip(saved.parameters(), source.named_parameters(), strict=True):
        want = torch.zeros_like(old) if "pooler" in name else old.grad
        scale = max(1, want.abs().max())
        assert_close(((got - old) / scale).detach().numpy(), (want / scale).numpy(), 1e-4)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("tied", [True, False])
def test_old_names_pretraining_heads_and_new_tokens_are_saved(tied, tmp_path):
    source = models.bert(transformers.BertForPreTraining, tie_word_embeddings=tied)
    source.save_pretrained(like := tmp_path / "source")
    state = {name: tensor.numpy() for name, tensor in source.state_dict().items()}
    old = {
        n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for n, tensor in state.items()
    }
    change_tensors(like, lambda _: old | {"bert.embeddings.position_ids": np.arange(48)[None]})

    words = state["bert.embeddings.word_embeddings.weight"]
    grown, model = np.concatenate([2 * words, words[:2]]), load(like)
    model = jax.tree.map(lambda w: grown if w.shape == words.shape else w, model)
    save(model, tmp_path / "new", like=like)
    saved = reopened(tmp_path / "new", transformers.BertForPreTraining).state_dict()
    want = {
        name: np.concatenate([a, 0 * a[:2]]) if len(a) == models.WORDS else a
        for name, a in state.items()
    }
    want["bert.embeddings.word_embeddings.weight"] = grown
    want |= {"cls.predictions.decoder.weight": grown} if tied else {}
    assert_close({name: a.numpy() for name, a in saved.items()}, want, 0)


def test_a_classifier_is_named_and_saved_back_with_the_files_of_sentence_transformers(tmp_path):
    source = models.bert(kind := transformers.BertForSequenceClassification)
    source.save_pretrained(like := tmp_path / "source")
    (like / "1_Pooling").mkdir()
    for name in (names := ["modules.json", "1_Pooling/config.json"]):
        (like / name).write_text(name)
    with pytest.warns(UserWarning, match=r"classifier\.bias and 1 more, which are ignored"):
        model = load(like, compute_dtype="bfloat16")
    save(model, new := tmp_path / "new", like=like)
    assert all(map(torch.equal, reopened(new, kind).parameters(), source.parameters()))
    assert [(new / name).read_text() for name in names] == names
    with pytest.raises(ValueError, match="options differ"):
        save(dataclasses.replace(model, layers=model.layers[:-1]), tmp_path / "other", like=like)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "roberta"}, "model_type='roberta'.*only 'bert'"),
        ({"model_type": "llama"}, "Use load_pretrained"),
        ({"is_decoder": True}, "is_decoder=True"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type='relative_key'"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"num_attention_heads": 5}, "5 heads"),
        ({"type_vocab_size": 2}, "token_type_embeddings.weight has shape"),
        ({"max_position_embeddings": 64}, "position_embeddings.weight has shape"),
        ({"num_hidden_layers": 1}, r"holds bert\.encoder\.layer\.1\..*no place"),
    ],
)
def test_an_unsupported_or_wrong_option_is_refused_by_name(folder, changes, message):
    configure(folder, **changes)
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.exhaustive
def test_bad_input_is_an_error_or_under_jit_nan_in_that_text_alone(folder):
    model, long = load(folder), sk.pack([np.zeros(n, int) for n in (49, 1, 8)], rows=1)
    for x, kind, message in [
        (long, ValueError, "position 48"),
        (PACKED.with_values((PACKED.values, PACKED.values)), ValueError, "3 token types"),
        (PACKED.with_values({"ids": PACKED.values}), TypeError, "a pair"),
    ]:
        with pytest.raises(kind, match=message):
            model(x)
    assert [np.isnan(y).all() for y in sk.unpack(run(model, long))] == [True, False, False]
    assert np.isfinite(sk.unpack(run(model, long))[2]).all()


@pytest.mark.exhaustive
def test_peft_loads_our_adapters_and_so_do_we(folder, tmp_path):
    peft, model = pytest.importorskip("peft"), load(folder)
    adapters = randomised(sk.init_lora(model, jax.random.key(0), rank=2), scale=0.2)
    sk.interop.save_adapter(adapters, tmp_path / "new", like=folder)
    assert_close(sk.interop.load_adapter(tmp_path / "new", like=folder), adapters, 0)
    want = theirs(peft.PeftModel.from_pretrained(models.bert(), tmp_path / "new"), TEXTS)
    merged = sk.merge_weights(sk.with_lora(model, adapters))
    assert_close(sk.unpack(run(merged, PACKED)), want, 1e-4)


@pytest.mark.exhaustive
def test_the_input_layer_steps_as_it_runs(folder):
    (layer, norm, _), text = load(folder).layers, TEXTS[0][:3]
    want = models.bert().embeddings(torch.tensor(text[None]), torch.tensor(text[None] % 3))
    state = layer.zero_state()
    for token, row in zip(text, want[0].detach().numpy(), strict=True):
        state, y = layer.step(state, (token, token % 3))
        assert_close(norm.step((), y)[1], row, 1e-5)


@pytest.mark.release
def test_mixed_precision_quantisation_and_export(folder):
    model = load(folder)
    want = run(model, PACKED).values
    half = run(load(folder, compute_dtype="bfloat16"), PACKED).values
    assert half.dtype == "bfloat16"
    assert_within(half, want, 2**-5)
    assert_within(run(sk.quantize(model), PACKED).values, want, 2**-5)
    saved = jax.export.export(run)(model, PACKED).serialize()
    assert_close(jax.export.deserialize(saved).call(model, PACKED).values, want)


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "BertModel"),
        ("intfloat/e5-small-v2", "BertModel"),
        ("google-bert/bert-base-uncased", "BertForPreTraining"),
    ],
)
def test_the_published_weights(name, kind, tmp_path):
    tokenizer, kind = transformers.AutoTokenizer.from_pretrained(name), getattr(transformers, kind)
    given = tokenizer(["Who directed it?", "A dull film."], ["Nobody knows.", "Skip it, I say."])
    ids, types = (sk.pack(each, rows=1) for each in (given.input_ids, given.token_type_ids))
    source, model = kind.from_pretrained(name), load(name, scan=True)
    want = theirs(source.base_model, given.input_ids, given.token_type_ids)
    assert_close(sk.unpack(run(model, sk.zip((ids, types)))), want, 1e-4)
    save(model, tmp_path, like=name)
    assert all(map(torch.equal, reopened(tmp_path, kind).parameters(), source.parameters()))
