"""The docs, the example and the package as a whole."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import seqkit as sk
from examples import reverse

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LAYERS = ["ops", "rnn", "interop", "recipes"]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.usefixtures("with_optax")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_on_a_page_run_and_their_assertions_hold(page):
    assert "assert " in "".join(examples(page))
    with jax.numpy_rank_promotion("allow"):
        exec(compile("\n".join(examples(page)), str(page), "exec"), {"__name__": __name__})


def test_every_public_name_is_in_the_docs_and_every_link_leads_somewhere():
    text = "".join(page.read_text() for page in PAGES)
    assert set(re.findall(r"\bsk\.(\w+)", text)) == set(sk.__all__)
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_imports_run_one_way():
    def rank(parts):
        return LAYERS.index(parts[1]) if len(parts) > 1 and parts[1] in LAYERS else -1

    for path in (ROOT / "seqkit").rglob("*.py"):
        if not path.name.startswith("__"):
            nodes = ast.walk(ast.parse(path.read_text()))
            modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
            highest = max(rank(module.split(".")) for module in ["", *modules])
            assert highest <= rank(path.relative_to(ROOT).parts), path


def test_importing_changes_no_setting_and_starts_no_backend():
    program = """
import jax
before = dict(jax.config.values)
import seqkit
assert before.items() <= jax.config.values.items()
jax.config.update("jax_num_cpu_devices", 3)  # This raises once a backend has started.
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


@pytest.mark.usefixtures("with_optax")
def test_the_encoder_and_decoder_example_runs():
    with jax.numpy_rank_promotion("allow"):
        assert 0 <= reverse.main(train=100, test=4, epochs=1) <= 1
