"""The options of config.json as published models spell them, and those that must be refused."""

import jax
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, randomised
from tests.interop.pretrained import models
from tests.interop.pretrained.models import configure, reopened, transformers
from tests.interop.pretrained.test_families import DOCUMENTS, PACKED, ours, theirs

peft = pytest.importorskip("peft")
load = sk.interop.load_pretrained
MIXED = ["full_attention", "sliding_attention"]
OLD_GEMMA = {"rope_theta": 70.0, "rope_local_base_freq": 9.0, "sliding_window_pattern": 2}
OLD_GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}


def attentions(model):
    leaves = jax.tree.leaves(model, lambda node: isinstance(node, sk.Attention))
    return [leaf for leaf in leaves if isinstance(leaf, sk.Attention)]


@pytest.mark.parametrize(
    ("name", "without", "changes", "windows"),
    [
        ("qwen2", ["layer_types"], {}, [None, 5]),
        ("qwen2", ["layer_types"], {"use_sliding_window": False}, [None, None]),
        (
            "qwen3",
            ["layer_types"],
            {"use_sliding_window": True, "max_window_layers": 0},
            [None] * 2,
        ),
        ("qwen3", ["layer_types"], models.LATER_WINDOW | {"max_window_layers": 0}, [5, 5]),
        ("mistral", [], {"sliding_window": None}, [None, None]),
        ("mistral", ["sliding_window"], {}, [4096, 4096]),
        ("mistral", [], {"layer_types": MIXED}, [None, 5]),
        ("mistral", [], {"model_type": "ministral", "layer_types": MIXED[::-1]}, [5, None]),
        ("gemma3", ["layer_types", "rope_parameters"], OLD_GEMMA, [5, None]),
        ("gemma3", ["layer_types", "rope_parameters", "query_pre_attn_scalar"], {}, [5, 5]),
    ],
)
def test_windows_and_rotary_options_are_read_as_transformers_reads_them(
    name, without, changes, windows, tmp_path
):
    models.make(name).save_pretrained(tmp_path)
    configure(tmp_path, without, **changes)
    layers, source = attentions(load(tmp_path)), reopened(tmp_path).model
    assert [layer.window for layer in layers] == windows
    for layer, block in zip(layers, source.layers, strict=True):
        module = block.self_attn
        assert layer.window == getattr(module, "sliding_window", source.config.sliding_window)
        if name == "gemma3":
            want = getattr(source.rotary_emb, f"{module.layer_type}_inv_freq")
            got = layer.rope if isinstance(layer.rope, tuple) else layer.rope ** -np.r_[0:1:0.25]
            np.testing.assert_allclose([*got, layer.scale], [*want, module.scaling], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma3", {"hidden_activation": "mish"}, "hidden_activation='mish'"),
        ("gemma3", {"rope_parameters": {"rope_type": "linear"}}, "rope_parameters='rope_type'"),
        ("gemma3", {"rope_scaling": {"rope_type": "dynamic"}}, "rope_type='dynamic'"),
        ("qwen2", {"use_sliding_window": False}, "use_sliding_window=False"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 2}, "layer_types='chunked_attention'"),
        ("mistral", {"sliding_window": 0}, "sliding_window=0"),
        ("mistral", {"layer_types": MIXED[:1]}, "1 layer_types for 2 layers"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention=True"),
        ("gpt2", {"activation_function": "quick_gelu"}, "activation_function='quick_gelu'"),
        ("gpt2", {"n_head": 3}, "3 heads for a width of 16"),
    ],
)
def test_an_option_that_would_be_computed_wrongly_is_refused(name, changes, message, tmp_path):
    models.make(name).save_pretrained(tmp_path)
    configure(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.exhaustive
def test_gemma3_scans_its_whole_groups_and_runs_the_rest_after_them(tmp_path):
    source = models.make("gemma3", num_hidden_layers=5, layer_types=(MIXED * 3)[1:])
    source.save_pretrained(tmp_path)
    model = load(tmp_path, scan=True, remat=True)
    _, groups, rest, _ = model.body.layers
    assert (groups.scan, len(groups.layers), len(attentions(rest))) == (True, 2, 1)
    assert_close(ours(model), theirs(source), 1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("published_names", [True, pytest.param(False, marks=pytest.mark.release)])
def test_gemma3_beside_a_vision_encoder(published_names, tmp_path):
    vision = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8}
    vision |= {"num_attention_heads": 2, "patch_size": 2, "image_size": 4}
    text = models.COMMON | models.GEMMA
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    source = models.randomised(transformers.Gemma3ForConditionalGeneration(config))
    source.save_pretrained(like := tmp_path / "source", save_original_format=published_names)
    with pytest.warns(UserWarning, match="multi_modal_projector.* more, which are ignored"):
        model = load(like)
    assert_close(ours(model), theirs(source), 1e-4)
    sk.interop.save_pretrained(model, tmp_path / "new", like=like)
    states = (each.state_dict() for each in (reopened(tmp_path / "new"), source))
    assert_close(*({name: a.numpy() for name, a in state.items()} for state in states), 1e-6)

    adapters = randomised(sk.init_lora(model, jax.random.key(0), rank=2), scale=0.2)
    sk.interop.save_adapter(adapters, tmp_path / "adapter", like=like)
    assert_close(sk.interop.load_adapter(tmp_path / "adapter", like=like), adapters, 0)
    adapted = peft.PeftModel.from_pretrained(source, tmp_path / "adapter")
    assert_close(ours(sk.merge_weights(sk.with_lora(model, adapters))), theirs(adapted), 1e-4)


@pytest.mark.exhaustive
def test_gpt2_as_it_was_published_with_masks_and_no_prefix(tmp_path):
    source = models.make("gpt2", scale_attn_weights=False, scale_attn_by_inverse_layer_idx=False)
    source.transformer.save_pretrained(like := tmp_path / "source")
    masks = {"h.0.attn.bias": np.ones((1, 1, 48, 48), bool), "h.0.attn.masked_bias": np.zeros(())}
    models.change_tensors(like, lambda tensors: tensors | masks)
    model = load(like, scan=True)
    assert_close(ours(model), theirs(source), 1e-4)
    sk.interop.save_pretrained(model, tmp_path / "new", like=like)
    assert_close(theirs(reopened(tmp_path / "new")), theirs(source), 0)
    # The batch has the shape of PACKED, but its first document is longer than the 48 positions.
    long = sk.pack([np.zeros(n, int) for n in (49, 2, 8)], rows=1, time=PACKED.values.shape[1])
    assert [np.isnan(y).any() for y in ours(model, long)] == [True] + [False] * len(DOCUMENTS[1:])
