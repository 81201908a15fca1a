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
HALF = torch.bfloat16 if DEVICE == "cpu" else torch.float16
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True


def _tensor(array: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(array), device=DEVICE)


def _twin(rnn: sk.StackedRNN, dtype: torch.dtype) -> torch.nn.RNNBase:
    first = rnn.cells[0]
    kind = torch.nn.LSTM if isinstance(first, sk.LSTM) else torch.nn.GRU
    twin = kind(first.input_size, first.hidden_size, LAYERS)
    twin.load_state_dict({name: _tensor(a) for name, a in sk.interop.to_torch(rnn).items()})
    twin.to(DEVICE, dtype).flatten_parameters()
    return twin


class _Classifier(torch.nn.Module):
    def __init__(self, params: Any, pack: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.rnn, self.pack = _twin(params["rnn"], dtype), pack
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
    model = _Classifier(params, pack, HALF if half else torch.float32)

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
    tolerance = 5e-2 if half else 1e-3 if DEVICE == "cpu" else 1e-2
    return Side(name, run, count(batches), numbers, tolerance, temp_bytes=_peak_bytes(run))


def one_sequence_sides(rnn: sk.StackedRNN, values: np.ndarray) -> list[Side]:
    """``nn.LSTM`` and, for a single step, the same layers as ``nn.LSTMCell``s."""
    module, x = _twin(rnn, torch.float32), _tensor(values[:, None])
    zero = torch.zeros(LAYERS, 1, module.hidden_size, device=DEVICE)
    cells = [torch.nn.LSTMCell(cell.input_size, cell.hidden_size) for cell in rnn.cells]
    for cell, weights in zip(cells, module.all_weights, strict=True):
        cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh = weights
    first, state = x[0], (zero[0], zero[0])

    def by_cells() -> torch.Tensor:
        h = first
        for cell in cells:
            h, _ = cell(h, state)
        return h

    ways = {"PyTorch": lambda: module(x, (zero, zero))[0]}
    ways |= {"PyTorch LSTMCell": by_cells} if len(values) == 1 else {}
    runs = {name: torch.inference_mode()(way) for name, way in ways.items()}
    return [
        Side(name, _finished(run), len(values), [run().double().norm().item()], 1e-2)
        for name, run in runs.items()
    ]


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
