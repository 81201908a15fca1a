"""Chats with a published language model in the terminal.

Run it with ``python examples/chat.py``, and leave with Ctrl-D. Answers appear as they are made, and
each turn prefills only its new tokens. ``--bits 8`` quantises the weights. It needs
``transformers`` for the tokenizer and the chat template, but not PyTorch.
"""

import argparse
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from transformers import AutoTokenizer

import seqkit as sk


class Chat:
    """A conversation. ``options`` go to ``sk.generate_stream``."""

    def __init__(self, model: sk.CausalLM, tokenizer: Any, **options: Any) -> None:
        self.model, self.tokenizer, self.options = model, tokenizer, options
        self.messages: list[dict[str, str]] = []
        # The latest states, each beside the tokens that it has read.
        self.sessions: list[tuple[list[int], Any]] = []
        self.prefilled = 0

    def answer(
        self, question: str, key: jax.Array | None = None, stop: Sequence[str] = ()
    ) -> Iterator[str]:
        """Yields the answer piece by piece. It ends early after any of the ``stop`` strings."""
        self.messages.append({"role": "user", "content": question})
        tokens = self.tokenizer.apply_chat_template(
            self.messages, add_generation_prompt=True, return_dict=False
        )
        # The template or the tokenizer may not give an answer the tokens that the model chose.
        # Then the turn starts from the state before that answer.
        usable = [(read, state) for read, state in self.sessions if tokens[: len(read)] == read]
        read, state = usable[-1] if usable else ([], None)
        prompt = tokens[len(read) :]
        stream = sk.generate_stream(
            self.model, [prompt], state=state, with_state=True, key=key, **self.options
        )
        new, text = [], ""
        for (token,) in stream:
            new.append(int(token))
            longer = self.tokenizer.decode(new, skip_special_tokens=True)
            if not longer.endswith("\N{REPLACEMENT CHARACTER}"):  # A character may span tokens.
                yield longer[len(text) :]
                text = longer
            if any(string in text for string in stop):
                break
        found = stream.result()
        ending = found.last.tolist() if found.finished[0] else []
        self.sessions = [*usable[-1:], (tokens + new + ending, found.state)]
        self.messages.append({"role": "assistant", "content": text})
        self.prefilled = len(prompt)


def start(name: str, bits: int | None = None, **options: Any) -> Chat:
    model, tokenizer = sk.interop.load_pretrained(name), AutoTokenizer.from_pretrained(name)
    if tokenizer.chat_template is None:
        raise SystemExit(f"{name} has no chat template. Pass an instruction-tuned --model.")
    model = model if bits is None else sk.quantize(model, bits=bits)
    return Chat(model, tokenizer, end=sk.interop.load_end_tokens(name), **options)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bits", type=int, choices=(4, 8), help="quantise the weights")
    parser.add_argument("--max-length", type=int, default=256, help="tokens in an answer, at most")
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    parser.add_argument("--repetition-penalty", type=float, default=1.0)
    parser.add_argument("--stop", nargs="+", default=[], help="end an answer after any of these")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args(argv)
    names = "max_length", "temperature", "repetition_penalty"
    chat = start(given.model, given.bits, **{name: getattr(given, name) for name in names})
    key = jax.random.key(given.seed)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if not (question := input("> ").strip()):
                continue
            turn = jax.random.fold_in(key, len(chat.messages)) if given.temperature else None
            for piece in chat.answer(question, turn, given.stop):
                print(piece, end="", flush=True)
            print("\n")
    print()


if __name__ == "__main__":
    main()
