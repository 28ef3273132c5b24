"""Random LoRA adapters, made and saved by PEFT."""

from pathlib import Path

import peft
import torch

from tests.support.models import reference_model


def make_adapter(base_folder, out_folder, seed, dtype=torch.float32, **lora_config) -> Path:
    """By default, rank 4 on every linear layer. It changes a tiny model's output throughout."""
    config = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | lora_config
    model = peft.get_peft_model(reference_model(Path(base_folder)), peft.LoraConfig(**config))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            parameter.data.normal_(0.0, 0.1, generator=generator)
    model.to(dtype).save_pretrained(out_folder)
    return Path(out_folder)


def peft_logprobs(base_folder, adapter_folder, tokens):
    """Of each token after the first. With no `adapter_folder`, they are the base model's."""
    model = reference_model(base_folder)
    if adapter_folder:
        model = peft.PeftModel.from_pretrained(model, adapter_folder)
    with torch.inference_mode():
        logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    return logprobs[range(len(tokens) - 1), tokens[1:]].tolist()
