"""``torch.nn.Transformer`` with the weights of ``translation.translator``."""

from typing import Any, NamedTuple

import numpy as np
import torch

import seqkit as sk
from benchmarks.measure import Side
from benchmarks.reviews import padded
from benchmarks.setting import on_cpu
from benchmarks.torch_sides import DEVICE, finished
from benchmarks.translation import RATE, SMOOTHING, START, Pairs, Translator


class Batch(NamedTuple):
    """Padded to its own longest source and target, before any timing."""

    source: torch.Tensor
    source_padding: torch.Tensor
    inputs: torch.Tensor
    real: torch.Tensor
    """The flat indices of the inputs that are not padding."""
    labels: torch.Tensor

    @staticmethod
    def of(pairs: Pairs) -> "Batch":
        source, lengths = padded([source for source, _ in pairs])
        inputs, counts = padded([np.append(START, target[:-1]) for _, target in pairs])
        padding = np.arange(source.shape[1])[None] >= lengths[:, None]
        real = np.flatnonzero(np.arange(inputs.shape[1])[None] < counts[:, None])
        labels = np.concatenate([target for _, target in pairs]).astype(np.int64)
        arrays = source, padding, inputs, real, labels
        return Batch(*(torch.tensor(a, device=DEVICE) for a in arrays))


class Twin(torch.nn.Module):
    def __init__(self, model: Translator) -> None:
        super().__init__()
        attention, mlp = (part.layers[1] for part in model.encoder.layers[1].layers)
        (width, hidden), layers = mlp.input_kernel.shape, len(model.encoder.layers) - 2
        sizes, options = (width, attention.heads), {"batch_first": True, "norm_first": True}
        # Nested tensors are only for inference with post-norm layers, and would cause a warning.
        encoder = torch.nn.TransformerEncoder(
            torch.nn.TransformerEncoderLayer(*sizes, hidden, 0.0, **options),
            layers,
            torch.nn.LayerNorm(width),
            enable_nested_tensor=False,
        )
        self.core = torch.nn.Transformer(
            *sizes, layers, layers, hidden, 0.0, custom_encoder=encoder, **options
        )
        weights = {name: torch.tensor(a) for name, a in state_dict(model).items()}
        for name in ("source_table", "source_positions", "target_table", "target_positions"):
            setattr(self, name, torch.nn.Parameter(weights[name]))
        self.load_state_dict(weights)
        self.to(DEVICE)

    def features(self, batch: Batch) -> torch.Tensor:
        """A causal mask already hides the target's padding, which is on the right."""
        embed, time = torch.nn.functional.embedding, batch.inputs.shape[1]
        return self.core(
            embed(batch.source, self.source_table) + self.source_positions[: batch.source.shape[1]],
            embed(batch.inputs, self.target_table) + self.target_positions[:time],
            tgt_mask=self.core.generate_square_subsequent_mask(time, DEVICE),
            tgt_is_causal=True,
            src_key_padding_mask=batch.source_padding,
            memory_key_padding_mask=batch.source_padding,
        )

    def logits(self, batch: Batch) -> torch.Tensor:
        """Only for the real tokens, so that padding costs the output layer nothing."""
        return self.features(batch).flatten(0, 1)[batch.real] @ self.target_table.T

    def forward(self, batch: Batch) -> torch.Tensor:
        logits = self.logits(batch)
        return torch.nn.functional.cross_entropy(logits, batch.labels, label_smoothing=SMOOTHING)


def state_dict(model: Translator) -> dict[str, np.ndarray]:
    """The weights, or their gradients, under the names that ``Twin`` gives them."""
    found: dict[str, Any] = {
        "source_table": model.encoder.layers[0].embedding,
        "source_positions": model.encoder.layers[0].positions,
        "target_table": model.decoder.embedding,
        "target_positions": model.decoder.body.layers[0].table,
    }
    for name, stack in (("encoder", model.encoder), ("decoder", model.decoder.body)):
        _, *blocks, last = stack.layers
        found |= {f"core.{name}.norm.weight": last.gain, f"core.{name}.norm.bias": last.bias}
        for i, block in enumerate(blocks):
            for j, (norm, layer) in enumerate((part.layers for part in block.layers), 1):
                own = {f"norm{j}.weight": norm.gain, f"norm{j}.bias": norm.bias} | _weights(layer)
                found |= {f"core.{name}.layers.{i}.{key}": a for key, a in own.items()}
    return {name: np.asarray(a) for name, a in found.items()}


def _weights(layer: Any) -> dict[str, np.ndarray]:
    """PyTorch stores a matrix as ``[outputs, inputs]``, and fuses query, key and value."""
    if isinstance(layer, sk.MLP):
        fused = {"linear1.": ["input"], "linear2.": ["output"]}
    else:
        name = "self_attn" if isinstance(layer, sk.Attention) else "multihead_attn"
        fused = {f"{name}.in_proj_": ["query", "key", "value"], f"{name}.out_proj.": ["output"]}
    return {
        prefix + theirs: np.concatenate(
            [np.transpose(getattr(layer, f"{p}_{ours}")) for p in parts]
        )
        for prefix, parts in fused.items()
        for theirs, ours in (("weight", "kernel"), ("bias", "bias"))
    }


def side(name: str, model: Translator, batches: list[Pairs], tokens: int) -> Side:
    twin, inputs = Twin(model), list(map(Batch.of, batches))
    optimizer = torch.optim.Adam(twin.parameters(), RATE, fused=True)

    def step(batch: Batch) -> list[torch.Tensor]:
        optimizer.zero_grad()
        (loss := twin(batch)).backward()
        optimizer.step()
        return [loss.detach(), twin.source_positions.grad]

    numbers = [tensor.double().norm().item() for tensor in step(inputs[0])]
    run = finished(lambda: list(map(step, inputs)))
    return Side(name, run, tokens, numbers, tolerance=1e-3 if on_cpu() else 1e-2)
