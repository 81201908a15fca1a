import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close
from tests.layers.models import KEY, WIDTH, batch, slow


@pytest.mark.variants(2)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("window", "dilation", "groups", "causal"),
    [
        (3, 2, 1, True),
        (4, 1, 2, False),
        (2, 3, 4, False),
        (3, 9, 2, True),
        (1, 1, 1, False),
        (5, 1, 4, True),
    ],
)
def test_it_gives_what_pytorch_gives(window, dilation, groups, causal):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    options = {"dilation": dilation, "groups": groups}
    theirs = torch.nn.Conv1d(WIDTH, 4, window, padding=0 if causal else "same", **options)
    kernel, bias = theirs.weight.permute(2, 1, 0).detach().numpy(), theirs.bias.detach().numpy()
    conv, x = (
        sk.Conv(jnp.asarray(kernel), jnp.asarray(bias), causal=causal, **options),
        batch((7, 1, 3), rows=1),
    )

    def loss(conv):
        y = conv(x)[1]
        return jnp.square(y.values).sum(), y

    gradient, y = jax.jit(jax.grad(loss, has_aux=True))(conv)
    for steps, got in zip(sk.unpack(x), sk.unpack(y), strict=True):
        padding = causal * (window - 1) * dilation, 0
        want = theirs(torch.nn.functional.pad(torch.tensor(steps).T, padding)).T
        want.square().sum().backward()
        assert_close(got, want.detach().numpy())
    assert_close(gradient.kernel, theirs.weight.grad.permute(2, 1, 0).numpy())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options", [{"dilation": 2}, {"groups": 2, "dilation": 2}, {"groups": 4}, {"causal": False}]
)
def test_it_keeps_the_protocol(options):
    sk.check_layer(slow(sk.Conv.init, WIDTH, 4, 3, **options), batch([7]))


def test_its_kernel_is_quantised_adapted_and_merged_back_into_its_own_shape():
    model = sk.Sequential([slow(sk.Conv.init, WIDTH, 4, 3), slow(sk.Conv.init, 4, 4, 2, groups=4)])
    changed = sk.with_lora(sk.quantize(model), sk.init_lora(model, KEY, rank=2))
    assert [conv.kernel.shape for conv in changed.layers] == [(12, 4), (2, 1, 4)]
    assert_close(sk.merge_weights(changed), model, 0.01)


def test_bad_input_is_refused():
    ahead, causal = (sk.Conv.init(KEY, WIDTH, 2, 3, causal=causal) for causal in (False, True))
    with pytest.raises(ValueError, match=r"Conv looks ahead.*stepped.*causal=True"):
        ahead.step(ahead.zero_state(), np.ones(WIDTH))
    with pytest.raises(ValueError, match=r"Conv looks ahead.*initial_state"):
        ahead(batch(), initial_state=ahead.zero_state(3))
    with pytest.raises(ValueError, match=r"initial_state.*\(3, 2, 4\)"):
        causal(batch(), initial_state=causal.zero_state(2))
    with pytest.raises(ValueError, match="outputs is 3, which groups=2 does not divide"):
        sk.Conv.init(KEY, WIDTH, 3, 2, groups=2)
    with pytest.raises(ValueError, match=r"Pass \[window, inputs / groups, outputs\]"):
        sk.Conv(jnp.ones((3, WIDTH)))
