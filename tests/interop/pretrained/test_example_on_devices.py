"""examples/finetune.py, with the flags that divide the model."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.interop.pretrained import models

tokenizers = pytest.importorskip("tokenizers")


@pytest.mark.release
@pytest.mark.parametrize("flags", [["--fsdp", "2", "--tensor", "2"], ["--tensor", "2", "--lora"]])
def test_a_short_run_learns_and_saves(tmp_path, flags):
    models.make("llama", tie_word_embeddings=True).save_pretrained(folder := tmp_path / "source")
    words = {word: i for i, word in enumerate(["?", "See", "Skip", "it", "."])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    script = Path(__file__).parents[3] / "examples/finetune.py"
    paths = ["--model", folder, "--out", tmp_path / "new"]
    command = [sys.executable, script, *paths, "--steps", "16", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    before, *after = map(float, re.findall(r"held-out loss is ([\d.]+)", result.stdout))
    assert max(after) < before
    assert any((tmp_path / "new").glob("*.safetensors"))
