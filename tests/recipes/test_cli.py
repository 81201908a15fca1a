"""Smoke runs of the recipes, on data small enough to learn in a second."""

import json
import pstats

import numpy as np
import pytest

import seqkit as sk
from seqkit.recipes.cli import main
from tests.helpers import compilations

pytestmark = pytest.mark.usefixtures("with_optax")

SMALL = ["--hidden-dim", "8", "--stacked-num", "1", "--learning-rate", "0.05"]


@pytest.fixture
def reviews(tmp_path):
    rng = np.random.default_rng(0)
    lines = ["Text;Label"]
    for label in ["good", "bad", "dull"] * 60:
        words = [*rng.choice(list("abcd"), rng.integers(6)), label]
        lines.append(f"{' '.join(rng.permutation(words))};{label}")
    (tmp_path / "reviews.csv").write_text("\n".join(lines))
    files = ["--train", str(tmp_path / "reviews.csv"), "--test", str(tmp_path / "reviews.csv")]
    return ["sentiment", *files, *SMALL, "--emb-dim", "8", "--out", str(tmp_path / "out")]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("one two three four five\n" * 200)
    shape = ["--batch-size", "4", "--seq-len", "4", "--num-samples", "16", "--dropout", "0"]
    return [
        "lm",
        "--train",
        str(tmp_path / "text.txt"),
        *SMALL,
        *shape,
        "--out",
        str(tmp_path / "out"),
    ]


def metrics(tmp_path):
    return json.loads((tmp_path / "out" / "metrics.json").read_text())


def test_sentiment_learns_compiles_once_and_keeps_the_best_epoch(reviews, tmp_path, capsys):
    with compilations() as compiled:
        assert main([*reviews, "--epochs", "8", "--use_cprof"]) == 0
    result, printed = metrics(tmp_path), capsys.readouterr()
    assert result["test_accuracy"] > 0.95
    assert result["dev_accuracy"] == max(epoch["dev_accuracy"] for epoch in result["history"])
    assert compiled.count("jit(training_step)") == 1
    assert "tokens/s" in printed.err
    assert printed.out.startswith("test accuracy")
    assert pstats.Stats(str(tmp_path / "out" / "profile.pstats")).total_calls > 0


@pytest.mark.exhaustive
def test_sentiment_with_every_option_changed(reviews, tmp_path, capsys):
    options = "--cell gru --direction bidirectional --pooling mean --dtype bfloat16 --seq-len 5"
    options += " --ngrams 2"
    assert main([*reviews, *options.split(), "--epochs", "8", "--use_nvprof"]) == 0
    assert metrics(tmp_path)["test_accuracy"] > 0.8
    assert "truncated to --seq-len 5" in capsys.readouterr().err
    assert list((tmp_path / "out" / "trace").rglob("*.xplane.pb"))
    model = sk.recipes.load(tmp_path / "out")
    assert model.phrase_counts.any()
    found = model.predict(["a good b", "bad", "c dull", ""])
    assert [item.label for item in found[:3]] == ["good", "bad", "dull"]


@pytest.mark.variants(1)
@pytest.mark.parametrize("loss", ["nce", "sampled", "softmax"])
def test_lm_learns_a_fixed_cycle(text, tmp_path, loss):
    with compilations() as compiled:
        assert main([*text, "--loss", loss, "--epochs", "3"]) == 0
    assert 1 <= metrics(tmp_path)["test_perplexity"] < 1.3
    assert compiled.count("jit(training_step)") == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("more", ["--cell mamba2", "--cell deltanet --sparse", "--cell hybrid"])
def test_lm_trains_matrix_layers_and_sparsely_and_loads_them(text, tmp_path, more):
    assert main([*text, *more.split(), "--hidden-dim", "16", "--out", str(tmp_path / "run")]) == 0
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["test_perplexity"] < 1.5
    model = sk.recipes.load(tmp_path / "run")
    assert model.complete("one two", top_p=0.5) == "one two three four five"


@pytest.mark.exhaustive
def test_a_hybrid_learns_the_same_on_the_kernels_as_in_plain_jax(text, tmp_path, native_kernels):
    def train(kernel):
        how = f"--cell hybrid --hidden-dim 16 --epochs 1 --overwrite --kernel {kernel}"
        assert main([*text, *how.split()]) == 0
        return metrics(tmp_path)

    native, plain = train("native"), train("xla")
    assert (native["kernel"], plain["kernel"]) == ("native", "chunked")
    assert native["test_perplexity"] == pytest.approx(plain["test_perplexity"], rel=0.01)


def test_lm_carries_state_across_chunks(text, tmp_path):
    """In chunks of one step, only the carried state can tell which "a" this is."""
    (tmp_path / "text.txt").write_text("a a b\n" * 200)
    assert main([*text, "--seq-len", "1", "--loss", "softmax", "--epochs", "3"]) == 0
    assert metrics(tmp_path)["test_perplexity"] < 1.2


def test_text_with_no_spaces_is_learned_by_characters(text, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("今天天气很好\n" * 200, encoding="utf-8")
    assert main(text) == 1
    assert "Pass --tokenizer characters" in capsys.readouterr().err
    how = "--tokenizer characters --epochs 4 --prompt 今天天 --temperature 0"
    assert main([*text, *how.split()]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == "今天天气很好"


@pytest.mark.variants(1)
@pytest.mark.parametrize(
    "how", ["--temperature 0", "--temperature 0.1", "--beam-size 2 --cell mingru"]
)
def test_lm_continues_a_prompt(text, capsys, how):
    assert main([*text, "--epochs", "3", "--prompt", "one two", *how.split()]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == "one two three four five"


@pytest.mark.exhaustive
def test_the_tagger_tags_unseen_words_by_their_spelling(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("train", "test"):
        lines = []
        for length in rng.integers(1, 6, 200):
            lines += ["# text", "1-2" + "\t_" * 9]
            for i, ending in enumerate(rng.choice(["ly", "ing"], length), 1):
                word = "".join(rng.choice(list("abcdefh"), rng.integers(3, 9))) + ending
                lines.append(f"{i}\t{word}\t_\t{ending.upper()}" + "\t_" * 6)
            lines.append("")
        (tmp_path / name).write_text("\n".join(lines))
    files = [f"--{name}={tmp_path / name}" for name in ("train", "test", "out")]
    sizes = "--emb-dim 4 --char-dim 8 --word-len 8 --batch-size 8 --epochs 2"
    with compilations() as compiled:
        assert main(["tag", *files, *SMALL, *sizes.split()]) == 0
    assert metrics(tmp_path)["test_accuracy"] > 0.95
    assert compiled.count("jit(training_step)") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sentiment --train missing.csv --test missing.csv", "missing.csv: No such file"),
        ("sentiment --test x.csv", "need --train"),
        ("sentiment --epochs 0", "--epochs is 0"),
        ("lm --hidden-dim 2000000000", "and at most 100000000"),
        ("sentiment --quote ,", "--quote is ','. Pass one character"),
        ("sentiment --dropout 1", "--dropout is 1.0"),
        (f"sentiment --out {__file__}", "cannot be written to"),
        ("tag", "needs --train and --test"),
        ("lm --sparse --loss softmax", "Leave out --sparse"),
        ("lm --cell mamba2 --kernel fused", "Pass auto, native or xla"),
        ("lm --kernel xla", "is --kernel scan"),
        ("lm --process-id 0", "go together"),
        ("lm --train missing.txt", "missing.txt: No such file"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_status(arguments, message, capsys):
    assert main(arguments.split(maxsplit=2 if "--out" in arguments else -1)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("on_cpu", "given", "taken"),
    [(True, {}, (32, 4e-3)), (False, {}, (128, 1e-2)), (False, {"batch_size": 8}, (8, 4e-3))],
)
def test_a_gpu_gets_a_larger_batch_unless_the_user_chose(on_cpu, given, taken, monkeypatch):
    monkeypatch.setattr("seqkit._base.hardware.on_cpu", lambda: on_cpu)
    monkeypatch.setattr("seqkit.recipes.tasks.sentiment.run", lambda options: options)
    options = sk.recipes.train("sentiment", **given)
    assert (options.batch_size, options.learning_rate) == taken
