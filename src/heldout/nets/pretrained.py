"""A causal model from `transformers` as a net, so that it trains as any other does."""

import inspect
import json
from typing import Any

import torch
from torch import Tensor, nn

from heldout.data.hf_models import library, positions_of
from heldout.nets.base import Net
from heldout.support.errors import HeldoutError, require, require_positive


class Pretrained(Net):
    """It keeps its own head, caps and scales included, so its "hidden vectors" are logits."""

    gives_logits = True

    def __init__(
        self, vocab_size: int, config: str, context: int, start_id: int, start_every_window: bool
    ) -> None:
        """`config` is the JSON of its config.json. The weights are random until they are loaded."""
        super().__init__()
        require_positive("model.", context=context)
        transformers = library()
        try:
            settings = transformers.AutoConfig.for_model(**without_code(json.loads(config)))
        except ValueError as error:
            raise HeldoutError(f"This transformers cannot build the model: {error}") from None
        self.longest_window = positions_of(settings)
        require(
            context <= (self.longest_window or context),
            f"model.context can be at most {self.longest_window} for this model, not {context}.",
        )
        self.model = transformers.AutoModelForCausalLM.from_config(
            settings, dtype=torch.float32, trust_remote_code=False
        )
        fuse_gelu(self.model)
        self.width, self.context = settings.get_text_config().vocab_size, context
        self.start_id, self.starts_every_window = start_id, start_every_window

    def forward(self, tokens: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        start_id = self.start_id if self.starts_every_window else None
        logits, state = read_on(self.model, tokens, state, start_id, not torch.is_grad_enabled())
        return logits[:, -tokens.shape[1] :], state


def read_on(
    model: Any, tokens: Tensor, state: Any, start_id: int | None, caches: bool, **options: Any
) -> tuple[Tensor, Any]:
    """Logits, and a state: the tokens so far and the cache. With no cache it reads all again."""
    seen, cache = state or (tokens[:, :0], None)
    seen = torch.cat([seen, tokens], 1)
    if cache is None:
        tokens = seen if start_id is None else headed(seen, start_id)
    else:  # transformers has renamed it
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        options["cache" if is_renamed else "past_key_values"] = cache
    output = model(input_ids=tokens, use_cache=caches, **options)
    return output.logits, (seen, output.get("cache", output.get("past_key_values")))


def without_code(config: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that name code or kernels to fetch, or a place on this machine."""
    return {
        key: without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not str(key).startswith(("_", "auto_map", "quantization", "transformers_version"))
        and not str(key).endswith("_implementation")
    }


def headed(window: Tensor, start_id: int) -> Tensor:
    """[batch, time], with the start token in the place of the oldest token."""
    return torch.cat([torch.full_like(window[:, :1], start_id), window[:, 1:]], 1)


def is_causal(model: Any) -> bool:
    """In a causal model the first position's gradient is exactly zero at every later one."""
    tokens = torch.arange(5, 9, device=model.device)[None]
    if "inputs_embeds" not in inspect.signature(model.forward).parameters:
        others = headed(tokens + 1, 5)
        with torch.no_grad():
            first, second = (model(input_ids=each).logits[0, 0] for each in (tokens, others))
        return torch.allclose(first, second, atol=1e-5)
    with torch.enable_grad():
        inputs = model.get_input_embeddings()(tokens).detach().requires_grad_()
        logit = model(inputs_embeds=inputs.clone(), use_cache=False).logits[0, 0, 5]
        [gradient] = torch.autograd.grad(logit, inputs)
    return not gradient[0, 1:].any()


def fuse_gelu(model: nn.Module) -> None:
    """GPT-2 spells its GELU out in eight operations. torch has the same function as one."""
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            if type(child).__name__ == "NewGELUActivation":
                setattr(module, name, nn.GELU("tanh"))
