"""The family of each ``model_type``."""

from seqkit.interop.pretrained import (
    bert,
    gemma3,
    gpt2,
    granite,
    lfm2,
    llama,
    mamba,
    mamba2,
    mistral,
    qwen2,
    qwen3,
    qwen3_5,
)
from seqkit.interop.pretrained.config import Config
from seqkit.interop.pretrained.parts import Family

_FAMILIES = {
    "llama": Family(llama.model),
    "mistral": Family(mistral.model),
    "ministral": Family(mistral.model),
    "qwen2": Family(qwen2.model),
    "qwen3": Family(qwen3.model),
    "gemma3": Family(gemma3.model, options=gemma3.options, peft_root="model.language_model."),
    "gemma3_text": Family(gemma3.model, options=gemma3.options),
    "gpt2": Family(gpt2.model, "transformer", "wte", gpt2.options, conv1d=gpt2.CONV1D),
    "mamba": Family(mamba.model, "backbone", "embeddings"),
    "mamba2": Family(mamba2.model, "backbone", "embeddings"),
    "qwen3_5": Family(qwen3_5.model, options=qwen3_5.text_options),
    "qwen3_5_text": Family(qwen3_5.model),
    "granitemoehybrid": Family(granite.model),
    "lfm2": Family(lfm2.model),
    "bert": Family(
        bert.model,
        "bert",
        "embeddings.word_embeddings",
        head="cls.predictions.decoder",
        per_token=bert.PER_TOKEN,
        peft_root="",
        encoder=True,
    ),
}


def family_of(config: Config, encoder: bool | None) -> Family:
    """``encoder`` says which kind of model the caller needs. With None it may be either."""
    fitting = [name for name, family in _FAMILIES.items() if encoder in (None, family.encoder)]
    if (name := config.get("model_type")) in list(_FAMILIES) and name not in fitting:
        kind = "a causal language model" if encoder else "an encoder"
        loader = "load_pretrained" if encoder else "load_encoder"
        raise ValueError(f"The model has model_type={name!r}, which is {kind}. Use {loader}.")
    return _FAMILIES[config.one_of("model_type", fitting, None)]
