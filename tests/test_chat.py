"""``examples/chat.py``."""

import io

import jax.numpy as jnp
import pytest

import seqkit as sk

transformers = pytest.importorskip("transformers")

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["My name is Ada. What is the capital of France?", "Name three fruits.", "Who am I?"]


class Digits:
    """A tokenizer whose template gives the conversation these tokens, turn by turn."""

    def apply_chat_template(self, messages, **options):
        return [[2], [2, 1, 0, 5], [2, 1, 0, 5, 4, 0, 2]][len(messages) // 2]

    def decode(self, tokens, **options):
        return "".join(map(str, tokens))


@pytest.mark.exhaustive
def test_a_turn_reuses_the_latest_state_whose_tokens_still_begin_the_conversation():
    from examples.chat import Chat

    countdown = sk.CausalLM(jnp.eye(6), sk.Stepwise(lambda x: jnp.roll(x, -1)))
    chat = Chat(countdown, Digits(), end=0, max_length=9)
    assert list(chat.answer("2")) == ["1"]
    assert ("".join(chat.answer("5", stop=["43"])), chat.prefilled) == ("43", 1)
    assert ("".join(chat.answer("2")), chat.prefilled) == ("1", 4)


@pytest.mark.release
def test_in_float32_the_answers_are_those_of_transformers():
    torch = pytest.importorskip("torch")
    from examples.chat import start

    theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    chat = start(NAME, max_length=40)
    for turn, question in enumerate(QUESTIONS):
        "".join(chat.answer(question))
        given = chat.tokenizer.apply_chat_template(
            chat.messages[:-1], add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        want = theirs.generate(**given, max_new_tokens=40, do_sample=False)[0].tolist()
        assert chat.sessions[-1][0] == want
        assert turn == 0 or chat.prefilled < 20
    for options in ({"do_sample": False}, {"num_beams": 3, "length_penalty": 0.0}):
        controls = {"repetition_penalty": 1.3, "min_new_tokens": 12, "max_new_tokens": 12}
        want = theirs.generate(**given, **controls, **options)[0, -12:].tolist()
        found = sk.generate(
            chat.model,
            given["input_ids"].tolist(),
            max_length=12,
            min_length=12,
            repetition_penalty=1.3,
            end=chat.options["end"],
            beam_size=options.get("num_beams"),
        )
        assert sk.unpack(found.tokens)[0].tolist() == want


@pytest.mark.release
def test_it_chats_in_a_terminal_at_8_bits(monkeypatch, capsys):
    from examples.chat import main

    monkeypatch.setattr("sys.stdin", io.StringIO(f"{QUESTIONS[0]}\n\nAnd of Italy?\n"))
    main(["--bits", "8", "--max-length", "24"])
    first, second = capsys.readouterr().out.split("> > ")
    assert "Paris" in first
    assert "Rome" in second
