"""The docs, the example and the package as a whole."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import pytest

import seqkit as sk
from examples import reverse, sensors, speech
from tests.helpers import flax_nnx
from tools import api, signatures

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = ROOT / "docs" / "reference.md"


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.variants(1)
@pytest.mark.usefixtures("with_optax")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_on_a_page_run_and_their_assertions_hold(page):
    assert "assert " in "".join(examples(page))
    for peer in re.findall(r"import .*\b(torch|keras)\b", "".join(examples(page))):
        pytest.importorskip(peer)
    if "nnx" in "".join(examples(page)):
        flax_nnx()
    with jax.numpy_rank_promotion("allow"):
        exec(compile("\n".join(examples(page)), str(page), "exec"), {"__name__": __name__})


def test_every_public_name_is_in_the_docs_and_every_link_leads_somewhere():
    text = "".join(page.read_text() for page in PAGES if page != REFERENCE)
    named = re.findall(r"\bsk\.(?:interop\.|recipes\.)?\w+", text)
    assert set(named) - {"sk.interop", "sk.recipes", "sk.__version__"} == set(
        dict(signatures.public())
    )
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_public_signatures_and_flags_are_those_of_the_snapshot():
    stored, current = signatures.SNAPSHOT.read_text("utf-8"), signatures.snapshot()
    assert not signatures.broken(stored, current), "These changes break programs"
    assert current == stored, "To record what was added, run: make api"


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("sk.f(a, *, b=1)", "sk.f(a, c=2, *, d=(), b=1)", False),
        ("sk.f(a, *, b)", "sk.f(a=0, b=1, **more)", False),
        ("sk.f(a)", "sk.g(a)", True),
        ("sk.f(a, b=1)", "sk.f(a)", True),
        ("sk.f(a, b=1)", "sk.f(a, b=2)", True),
        ("sk.f(a, b=None)", "sk.f(a, b)", True),
        ("sk.f(a, b=1)", "sk.f(a, *, b=1)", True),
        ("sk.f(a, b=1)", "sk.f(a, c=0, b=1)", True),
        ("sk.f(a)", "sk.f(a, *, b)", True),
        ("sk.f(a)", "sk.f(a, /)", True),
        ("sk.f(a, *more)", "sk.f(a, b=0, *more)", True),
        ("sk.f(a, **more)", "sk.f(a)", True),
        ("sk.C.size", "sk.C.size()", True),
        ("lm --cell {a,b} = a", "lm --cell {a,c,b} = a", False),
        ("lm --cell {a,b} = a", "lm --cell {a} = a", True),
        ("lm --cell {a,b} = a", "lm --cell {a,b} = b", True),
        ("lm --cell", "lm --cell {a,b}", True),
        ("lm --cell", "tag --cell", True),
    ],
)
def test_which_changes_to_a_signature_break_programs(old, new, breaks):
    assert signatures.broken(old, new) == [old] * breaks


def test_make_api_does_not_record_a_removal(monkeypatch, tmp_path):
    stored = signatures.snapshot() + "sk.removed(x)\n"
    monkeypatch.setattr(signatures, "SNAPSHOT", tmp_path / "signatures.txt")
    signatures.SNAPSHOT.write_text(stored, "utf-8")
    with pytest.raises(SystemExit, match=r"sk\.removed\(x\)"):
        signatures.update()
    assert signatures.SNAPSHOT.read_text("utf-8") == stored


def test_the_reference_lists_every_public_name_once_and_each_has_a_docstring():
    listed = re.findall(r"^::: seqkit(\S+)", REFERENCE.read_text("utf-8"), re.MULTILINE)
    public = dict(signatures.public())
    assert sorted(f"sk{name}" for name in listed) == sorted(public)
    assert [name for name, value in public.items() if not value.__doc__] == []


def test_the_page_of_flags_is_up_to_date():
    assert api.flags() == api.FLAGS.read_text("utf-8"), "Run: make api"


def test_the_version_is_that_of_the_package_and_of_the_changelog():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    newest = re.search(r"^## (\d\S+)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
    assert sk.__version__ == project["version"] == newest[1]


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_stored_as_run_from_the_top_with_its_pictures(path):
    cells = [c for c in json.loads(path.read_text("utf-8"))["cells"] if c["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in out.get("data", {}) for cell in cells for out in cell["outputs"])


def test_importing_changes_no_setting_starts_no_backend_and_loads_nothing_heavy():
    program = """
import sys, jax, numpy
before = dict(jax.config.values)
import seqkit
assert before.items() <= jax.config.values.items()
jax.config.update("jax_num_cpu_devices", 3)  # This raises once a backend has started.
seqkit.interop.from_torch({"weight_ih": numpy.ones((4, 1)), "weight_hh": numpy.ones((4, 1))})
assert not {"flax", "optax", "orbax", "pooch", "torch", "keras", "paddle"} & set(sys.modules)
assert "jax.experimental.pallas" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


@pytest.mark.release
@pytest.mark.usefixtures("with_optax")
def test_the_encoder_and_decoder_example_learns_to_reverse_short_sequences(monkeypatch):
    monkeypatch.setattr(reverse, "LONGEST", 4)
    with jax.numpy_rank_promotion("allow"):
        assert reverse.main(train=8000, test=100, epochs=3) > 0.9


@pytest.mark.release
@pytest.mark.usefixtures("with_optax")
def test_short_runs_of_the_examples_on_sensors_and_speech(tmp_path):
    with jax.numpy_rank_promotion("allow"):
        assert sensors.main(sensors=500, epochs=1) < 0.5
        assert speech.main(steps=200, picture=tmp_path / "alignment.png") < 0.2
