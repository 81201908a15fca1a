"""Loading straight into a sharding."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import seqkit as sk
from tests.helpers import assert_close
from tests.interop.pretrained import models
from tests.interop.pretrained.models import reopened, torch

pytestmark = pytest.mark.filterwarnings("ignore:sk.shard replicated")
AXES = {"fsdp": "data", "tensor": "model"}
TEXTS = [np.arange(9), np.arange(30, 35)]


def mesh(role, kind=AxisType.Explicit):
    return jax.set_mesh(jax.make_mesh((2,), (AXES[role],), axis_types=(kind,)))


def saved(name, folder):
    """A model of transformers, and the function that loads it."""
    source = models.bert() if name == "bert" else models.make(name)
    source.save_pretrained(folder)
    return source, sk.interop.load_encoder if name == "bert" else sk.interop.load_pretrained


@pytest.mark.variants(2)
@pytest.mark.parametrize(
    ("name", "role", "kind"),
    [
        ("llama", "fsdp", AxisType.Explicit),
        ("gpt2", "tensor", AxisType.Auto),
        ("qwen3_5", "tensor", AxisType.Explicit),
        ("gemma3", "fsdp", AxisType.Auto),
        ("bert", "fsdp", AxisType.Auto),
        ("bert", "tensor", AxisType.Explicit),
    ],
)
def test_it_gives_what_shard_gives_and_no_device_ever_holds_more_than_its_share(
    name, role, kind, tmp_path, monkeypatch
):
    source, load = saved(name, like := tmp_path / "source")
    # Either of these two functions would put a whole matrix on a device.
    with mesh(role, kind), monkeypatch.context() as patch:
        want = sk.shard(load(like), **{role: AXES[role]})
        patch.setattr(jax, "device_put", refusing_matrices(jax.device_put))
        patch.setattr(jax.numpy, "asarray", refusing_matrices(jax.numpy.asarray))
        got = load(like, **{role: AXES[role]})
    leaves = jax.tree.leaves(got)
    assert [a.sharding for a in leaves] == [a.sharding for a in jax.tree.leaves(want)]
    assert_close(got, want, 0)
    own = sum(a.addressable_shards[0].data.size for a in leaves)
    assert own < 0.75 * sum(a.size for a in leaves)
    sk.interop.save_pretrained(got, tmp_path / "new", like=like)
    pairs = zip(
        reopened(tmp_path / "new", type(source)).parameters(), source.parameters(), strict=True
    )
    assert all(torch.allclose(*pair, atol=1e-6) for pair in pairs)


def refusing_matrices(function):
    def checked(x, *arguments, **options):
        assert not (isinstance(x, np.ndarray) and x.ndim > 1 and x.dtype == np.float32)
        return function(x, *arguments, **options)

    return checked


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "role"), [("gpt2", "tensor"), pytest.param("bert", "fsdp", marks=pytest.mark.release)]
)
def test_a_sharded_model_gives_what_transformers_gives(name, role, tmp_path):
    source, load = saved(name, tmp_path)
    with mesh(role):
        model = load(tmp_path, **{role: AXES[role]})
        got = jax.jit(lambda model, x: model(x)[1])(model, sk.pack(TEXTS))
    want = [source(torch.tensor(text[None]))[0][0].detach().numpy() for text in TEXTS]
    assert_close(sk.unpack(got), want, 1e-4)


def test_the_mesh_and_its_axes_are_checked_before_the_files(tmp_path):
    with pytest.raises(ValueError, match="no current mesh"):
        sk.interop.load_pretrained(tmp_path, fsdp="data")
    with mesh("tensor"), pytest.raises(ValueError, match="fsdp is 'data'"):
        sk.interop.load_pretrained(tmp_path, fsdp="data")
