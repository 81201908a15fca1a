import importlib

import jax
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def modelling(name):
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def mamba2(**options):
    sizes = {"hidden_size": 8, "num_heads": 4, "head_dim": 4, "state_size": 3, "chunk_size": 16}
    return modelling("mamba2").Mamba2Mixer(transformers.Mamba2Config(**sizes, **options), 0)


def qwen3_next(**options):
    sizes = {"num_key_heads": 2, "num_value_heads": 4, "key_head_dim": 3, "value_head_dim": 5}
    sizes = {f"linear_{name}": size for name, size in sizes.items()}
    config = transformers.Qwen3NextConfig(hidden_size=8, **sizes, **options)
    return modelling("qwen3_next").Qwen3NextGatedDeltaNet(config, 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "make",
    [
        lambda: mamba2(n_groups=1),
        lambda: mamba2(n_groups=2, use_bias=True, use_conv_bias=False, time_step_limit=(0.3, 1.0)),
        qwen3_next,
    ],
)
def test_a_layer_matches_in_values_and_gradients(make):
    torch.manual_seed(0)
    module = make().eval()
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    data = [torch.randn(n, 8, requires_grad=True) for n in (100, 1, 37)]
    want = [module(steps[None])[0] for steps in data]
    sum(y.sin().sum() for y in want).backward()

    layer, x = sk.interop.from_transformers(module), sk.pack([s.detach().numpy() for s in data])
    y, pull_back = jax.vjp(lambda values: layer(x.with_values(values))[1].values, x.values)
    assert_close(sk.unpack(x.with_values(y)), [each.detach().numpy() for each in want], 1e-4)
    (gradient,) = pull_back(np.cos(y))
    assert_close(sk.unpack(x.with_values(gradient)), [s.grad.numpy() for s in data], 1e-4)


@pytest.mark.parametrize(
    ("model", "function", "decay"),
    [
        ("qwen3_next", "torch_chunk_gated_delta_rule", ()),
        ("kimi_linear", "chunk_kimi_delta_attention", (4,)),
    ],
)
def test_linear_attention_matches_the_chunked_delta_rules(model, function, decay):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 100, 3, 4) / 3
    g, beta, initial = (
        -torch.rand(2, 100, 3, *decay),
        torch.rand(2, 100, 3),
        torch.randn(2, 3, 4, 4),
    )
    theirs = getattr(modelling(model), function)
    y, state = theirs(q, k, v, g, beta, initial_state=initial, output_final_state=True)
    q, k, v, g, beta = (sk.Ragged.from_padded(a.numpy()) for a in (q, k, v, g, beta))
    got = sk.linear_attention(q, k, v, log_decay=g, beta=beta, initial_state=initial.numpy())
    assert_close((got[0], got[1].values), (state.numpy(), y.numpy()))


def test_what_does_not_convert_is_named():
    with pytest.raises(TypeError, match=r"is a Sequential.*get_submodule\('1'\)"):
        sk.interop.from_transformers(torch.nn.Sequential(torch.nn.ReLU(), mamba2(n_groups=1)))
    with pytest.raises(ValueError, match="hidden_act='gelu'"):
        sk.interop.from_transformers(qwen3_next(hidden_act="gelu"))


def test_a_mamba2_whose_norm_is_not_grouped_is_refused():
    module = mamba2(n_groups=2)
    del module.norm.group_size
    with pytest.raises(ValueError, match="its norm is not grouped"):
        sk.interop.from_transformers(module)


def test_a_subclass_converts_unless_it_has_its_own_forward():
    module = mamba2(n_groups=1)
    module.__class__ = type("Mine", (type(module),), {})
    assert isinstance(sk.interop.from_transformers(module), sk.Mamba2)
    type(module).forward = lambda self, x: x
    with pytest.raises(TypeError, match="is a Mine"):
        sk.interop.from_transformers(module)
