"""The PyTorch peers: oneDNN on a CPU, cuDNN on a GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import seqkit as sk
from benchmarks.classifier import LAYERS, Batches, count
from benchmarks.measure import Side
from benchmarks.reviews import padded
from benchmarks.setting import on_cpu, uses_tf32

DEVICE = "cpu" if jax.default_backend() == "cpu" else "cuda"
HALF = torch.bfloat16 if on_cpu() else torch.float16
if DEVICE == "cuda" and not torch.cuda.is_available():
    raise RuntimeError("This build of PyTorch cannot use the GPU.")
# PyTorch multiplies float32 in TF32 exactly when JAX does.
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = uses_tf32()


def _tensor(array: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(array), device=DEVICE)


def _twin(rnn: sk.StackedRNN, dtype: torch.dtype) -> torch.nn.RNNBase:
    first = rnn.cells[0]
    kind = torch.nn.LSTM if isinstance(first, sk.LSTM) else torch.nn.GRU
    twin = kind(first.input_size, first.hidden_size, len(rnn.cells))
    twin.load_state_dict({name: _tensor(a) for name, a in sk.interop.to_torch(rnn).items()})
    twin.to(DEVICE, dtype).flatten_parameters()
    return twin


class _Batch(NamedTuple):
    """All that can be made before a step is, so that only the model is timed."""

    ids: torch.Tensor | PackedSequence
    places: torch.Tensor
    """Which slots are real or, for a ``PackedSequence``, whose each token is."""
    lengths: torch.Tensor

    @staticmethod
    def of(sequences: list[np.ndarray], pack: bool) -> "_Batch":
        ids, lengths = padded(sequences)
        if pack:
            owners = np.broadcast_to(np.arange(len(ids))[:, None], ids.shape)
            ids, owners = (
                pack_padded_sequence(_tensor(a.T.copy()), lengths.tolist(), enforce_sorted=False)
                for a in (ids, owners)
            )
            return _Batch(PackedSequence(ids.data, ids.batch_sizes), owners.data, _tensor(lengths))
        real = np.arange(ids.shape[1])[:, None] < lengths[None]
        # cuDNN's persistent algorithm needs a batch that divides by 8.
        ids = ids if on_cpu() else np.pad(ids, ((0, -len(ids) % 8), (0, 0)))
        return _Batch(_tensor(ids.T.copy()), _tensor(real), _tensor(lengths))


class _Classifier(torch.nn.Module):
    def __init__(self, params: Any, dtype: torch.dtype) -> None:
        super().__init__()
        rnn, self.dtype = params["rnn"], dtype
        # PyTorch picks cuDNN's persistent algorithm only for a module of one layer.
        stacks = [rnn] if on_cpu() else [sk.StackedRNN((cell,)) for cell in rnn.cells]
        self.layers = torch.nn.ModuleList(_twin(stack, dtype) for stack in stacks)
        self.embedding = torch.nn.Parameter(_tensor(params["embedding"]))
        self.output = torch.nn.Parameter(_tensor(params["output"]))

    def forward(self, batch: _Batch) -> torch.Tensor:
        ids, places, lengths = batch
        packed = isinstance(ids, PackedSequence)
        x = torch.nn.functional.embedding(ids.data, self.embedding).to(self.dtype)
        x = PackedSequence(x, ids.batch_sizes) if packed else x
        for layer in self.layers:
            x, _ = layer(x)
        if packed:
            sums = self.output.new_zeros(len(lengths), len(self.output))
            sums = sums.index_add(0, places, x.data.float())
        else:
            x = x if x.shape[1] == len(lengths) else x[:, : len(lengths)]
            sums = (x * places[..., None]).sum(0, dtype=torch.float32)
        return torch.nn.functional.softplus(-(sums / lengths[:, None]) @ self.output).mean()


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
    model = _Classifier(params, HALF if half else torch.float32)

    def step(batch: _Batch) -> list[torch.Tensor]:
        model.zero_grad()
        with torch.set_grad_enabled(train):
            loss = model(batch)
        if train:
            loss.backward()
        return [loss, model.embedding.grad] if train else [loss]

    numbers = [tensor.detach().double().norm().item() for tensor in step(_Batch.of(checked, pack))]
    inputs = [_Batch.of(batch, pack) for batch in batches]
    run = finished(lambda: [step(batch) for batch in inputs])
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
        Side(name, finished(run), len(values), [run().double().norm().item()], 1e-2)
        for name, run in runs.items()
    ]


def attention_side(steps: list[list[np.ndarray]], train: bool) -> Side:
    """``steps`` holds each sequence's queries, then their keys, then their values."""
    given = [[_tensor(s.swapaxes(0, 1)[None].copy()).requires_grad_() for s in a] for a in steps]

    def alone(*own: torch.Tensor) -> list[torch.Tensor]:
        with torch.set_grad_enabled(train):
            y = torch.nn.functional.scaled_dot_product_attention(*own, is_causal=True)
        if not train:
            return [y]
        loss = y.square().sum()
        return [loss.detach(), *torch.autograd.grad(loss, own)]

    def step() -> list[list[torch.Tensor]]:
        return list(map(alone, *given))

    numbers = [
        sum(a.item() for a in parts)
        if parts[0].ndim == 0
        else torch.cat([a.ravel() for a in parts]).double().norm().item()
        for parts in zip(*step(), strict=True)
    ]
    tolerance = 1e-3 if on_cpu() else 1e-2
    return Side("PyTorch", finished(step), sum(map(len, steps[0])), numbers, tolerance)


def _vjp_side(name: str, function: Any, arrays: list[Any], cotangent: Any, tokens: int) -> Side:
    def step() -> list[torch.Tensor]:
        y = function(*arrays)
        return [y, *torch.autograd.grad(y, arrays, cotangent)]

    numbers = [tensor.detach().double().norm().item() for tensor in step()]
    return Side(name, finished(step), tokens, numbers, tolerance=3e-2)


def flash_attention_side(*steps: np.ndarray) -> Side:
    """Takes the queries, keys, values and cotangent, each ``[batch, time, heads, size]``."""
    *qkv, cotangent = (_tensor(a).bfloat16().transpose(1, 2) for a in steps)

    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)

    qkv, tokens = [a.requires_grad_() for a in qkv], steps[0][..., 0, 0].size
    return _vjp_side("PyTorch, flash attention", attend, qkv, cotangent, tokens)


def ctc_side(logits: np.ndarray, labels: np.ndarray, cotangent: Any) -> Side:
    """``logits`` is ``[batch, time, classes]``, and ``labels`` is ``[batch, length]``."""
    targets = _tensor(labels).long()
    lengths = [(a.shape[1],) * len(a) for a in (logits, labels)]

    def loss(logits: torch.Tensor) -> torch.Tensor:
        log_probs = logits.log_softmax(2, dtype=torch.float32).transpose(0, 1)
        return torch.nn.functional.ctc_loss(log_probs, targets, *lengths, reduction="none")

    given = [_tensor(logits).bfloat16().requires_grad_()]
    return _vjp_side("PyTorch", loss, given, _tensor(cotangent), logits[..., 0].size)


def products_sides(kernels: list[Any]) -> list[Side]:
    """One row times each matrix, with the matrices stored either way round."""
    stored = {
        "PyTorch's products": lambda w: w.T.contiguous().T,
        "The same, transposed": torch.clone,
    }

    def side(name: str) -> Side:
        matrices = [stored[name](_tensor(kernel)) for kernel in kernels]
        pairs = [(matrix.new_ones(1, len(matrix)), matrix) for matrix in matrices]
        return Side(name, finished(lambda: [x @ matrix for x, matrix in pairs]), 1)

    return list(map(side, stored))


def pooling_side(values: np.ndarray, lengths: np.ndarray, mode: str) -> Side:
    data, sizes = _tensor(values).requires_grad_(), _tensor(lengths)

    def step() -> list[torch.Tensor]:
        data.grad = None
        loss = torch.segment_reduce(data, mode, lengths=sizes, unsafe=True).square().sum()
        loss.backward()
        return [loss, data.grad]

    numbers = [tensor.detach().double().norm().item() for tensor in step()]
    return Side("torch.segment_reduce", finished(step), len(values), numbers)


def sparse_nce_side(name: str, classes: int, words: np.ndarray, width: int, samples: int) -> Side:
    """A step of ``classes.py``, with sparse embeddings and ``SparseAdam``."""
    tables = [torch.nn.Embedding(classes, n, sparse=True, device=DEVICE) for n in (width, width, 1)]
    optimizer = torch.optim.SparseAdam([torch.nn.init.normal_(t.weight, 0, 0.1) for t in tables])
    batches, softplus = _tensor(words).long(), torch.nn.functional.softplus
    log_expected = _tensor(sk.LogUniformNoise(classes).log_probs) + np.log(samples)

    def run() -> None:
        for inputs, labels in batches:
            ranks = torch.exp(torch.rand(samples, device=DEVICE) * np.log1p(classes)).long()
            ids = torch.cat([labels, ranks.clamp(1, classes) - 1])
            x, sizes = tables[0](inputs), [len(labels), samples]
            own, drawn = tables[1](ids).split(sizes)
            own_bias, bias = (tables[2](ids)[:, 0] - log_expected[ids]).split(sizes)
            missed = softplus(-(x * own).sum(1) - own_bias)
            (missed + softplus(torch.addmm(bias, x, drawn.T)).sum(1)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return Side(name, finished(run), words[:, 0].size)


def finished(run: Callable[[], Any]) -> Callable[[], None]:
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
