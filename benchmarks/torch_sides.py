"""The PyTorch peers: oneDNN on a CPU, cuDNN on a GPU."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import seqkit as sk
from benchmarks.classifier import LAYERS, Batches, count
from benchmarks.measure import Side
from benchmarks.reviews import padded

DEVICE = "cpu" if jax.default_backend() == "cpu" else "cuda"
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True


def _tensor(array: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(array), device=DEVICE)


class _Classifier(torch.nn.Module):
    def __init__(self, params: Any, pack: bool, dtype: torch.dtype) -> None:
        super().__init__()
        cells = params["rnn"].cells
        kind = torch.nn.LSTM if isinstance(cells[0], sk.LSTM) else torch.nn.GRU
        self.rnn, self.pack = kind(cells[0].input_size, cells[0].hidden_size, LAYERS), pack
        weights = sk.interop.to_torch(params["rnn"])
        self.rnn.load_state_dict({name: _tensor(array) for name, array in weights.items()})
        self.rnn.to(DEVICE, dtype).flatten_parameters()
        self.embedding = torch.nn.Parameter(_tensor(params["embedding"]))
        self.output = torch.nn.Parameter(_tensor(params["output"]))

    def forward(self, ids: torch.Tensor, real: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        x = torch.nn.functional.embedding(ids, self.embedding).to(self.rnn.weight_ih_l0.dtype)
        if self.pack:
            y, _ = pad_packed_sequence(self.rnn(pack_padded_sequence(x, lengths, False, False))[0])
        else:
            y, _ = self.rnn(x)
        means = (y * real[..., None]).sum(0, dtype=torch.float32) / real.sum(0)[:, None]
        return torch.nn.functional.softplus(-means @ self.output).mean()


def classifier_side(
    name: str,
    params: Any,
    batches: Batches,
    checked: list[np.ndarray],
    train: bool,
    *,
    pack: bool = False,
    half: bool = False,
) -> Side:
    """Times ``batches``. Its numbers come from the batch ``checked``, which all sides share."""
    model = _Classifier(params, pack, torch.float16 if half else torch.float32)

    def prepare(batch: list[np.ndarray]) -> tuple[torch.Tensor, ...]:
        ids, lengths = padded(batch)
        real = np.arange(ids.shape[1])[:, None] < lengths[None]
        return _tensor(ids.T.copy()), _tensor(real), torch.tensor(lengths)

    def step(inputs: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
        model.zero_grad()
        with torch.set_grad_enabled(train):
            loss = model(*inputs)
        if train:
            loss.backward()
        return [loss, model.embedding.grad] if train else [loss]

    numbers = [tensor.detach().double().norm().item() for tensor in step(prepare(checked))]
    inputs = [prepare(batch) for batch in batches]
    run = _finished(lambda: [step(batch) for batch in inputs])
    tolerance = 1e-3 if DEVICE == "cpu" else 5e-2 if half else 1e-2
    return Side(name, run, count(batches), numbers, tolerance, temp_bytes=_peak_bytes(run))


def pooling_side(values: np.ndarray, lengths: np.ndarray, mode: str) -> Side:
    data, sizes = _tensor(values).requires_grad_(), _tensor(lengths)

    def step() -> list[torch.Tensor]:
        data.grad = None
        loss = torch.segment_reduce(data, mode, lengths=sizes, unsafe=True).square().sum()
        loss.backward()
        return [loss, data.grad]

    numbers = [tensor.detach().double().norm().item() for tensor in step()]
    return Side("torch.segment_reduce", _finished(step), len(values), numbers)


def _finished(run: Callable[[], Any]) -> Callable[[], None]:
    def and_wait() -> None:
        run()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return and_wait


def _peak_bytes(run: Callable[[], None]) -> int | None:
    if DEVICE == "cpu":
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before
