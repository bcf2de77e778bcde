"""A causal model from `transformers` as a net, so that it is fine-tuned by the usual loop."""

import copy
import inspect
import json
from typing import Any

import torch
from torch import Tensor, nn

from heldout.data.hf_models import context_limit_of, import_transformers, require_in_table
from heldout.nets.base import Net
from heldout.nets.tensors import LOGITS_AT_ONCE
from heldout.support.errors import HeldoutError, require, require_positive
from heldout.support.machine import require_memory


class Pretrained(Net):
    """A `transformers` model with its own output layer, so `forward` returns logits.

    That keeps whatever the model does to its logits, such as Gemma's soft cap.
    """

    gives_logits = True

    def __init__(
        self, vocab_size: int, config: str, context: int, start_id: int, start_every_window: bool
    ) -> None:
        """Build the model from the text of its config.json, with random weights."""
        super().__init__()
        require_positive("model.", context=context)
        transformers = import_transformers()
        try:
            hf_config = transformers.AutoConfig.for_model(**portable_config(json.loads(config)))
        except ValueError as error:
            raise HeldoutError(f"This transformers cannot build the model: {error}") from None
        self.longest_window = context_limit_of(hf_config)
        require(
            context <= (self.longest_window or context),
            f"model.context can be at most {self.longest_window} for this model, not {context}.",
        )
        self.model = transformers.AutoModelForCausalLM.from_config(
            hf_config, dtype=torch.float32, trust_remote_code=False
        )
        fuse_gelu(self.model)
        self.width, self.context = hf_config.get_text_config().vocab_size, context
        require_in_table(start_id, self.width, "The start token")
        self.start_id, self.starts_every_window = start_id, start_every_window

    def forward(
        self, tokens: Tensor, state: Any = None, *, use_cache: bool = True
    ) -> tuple[Tensor, Any]:
        """Map tokens [batch, time] to logits [batch, time, vocabulary] and the next state."""
        start_id = self.start_id if self.starts_every_window else None
        use_cache = use_cache and not torch.is_grad_enabled()
        logits, state = forward_with_cache(self.model, tokens, state, start_id, use_cache)
        return logits[:, -tokens.shape[1] :], state


def forward_with_cache(
    model: Any, tokens: Tensor, state: Any, start_id: int | None, use_cache: bool, **options: Any
) -> tuple[Tensor, Any]:
    """Run the model on `tokens`, which follow those in `state`. Return logits and the new state.

    A state is the tokens so far and the KV cache. A model that returns no cache gets all the
    tokens again. `start_id`, if given, replaces the first token.
    """
    seen, cache = state or (tokens[:, :0], None)
    seen = torch.cat([seen, tokens], 1)
    if cache is None:
        tokens = seen if start_id is None else with_start_token(seen, start_id)
    else:  # transformers 5.27 and later call the argument `cache`
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        options["cache" if is_renamed else "past_key_values"] = cache
    positions = len(tokens) * options.get("logits_to_keep", tokens.shape[1])
    logits = positions * len(model.get_input_embeddings().weight)
    if tokens.is_cpu and logits > LOGITS_AT_ONCE:  # a GPU reports its own lack of memory
        what = f"Predicting {positions:,} tokens at once"
        require_memory(4 * logits, what, "Use a shorter --window, or a smaller --batch-size.")
    output = model(input_ids=tokens, use_cache=use_cache, **options)
    return output.logits, (seen, output.get("cache", output.get("past_key_values")))


def select_from_cache(state: Any, rows: Tensor) -> Any:
    """Return a copy of these rows of a state from `forward_with_cache`."""
    seen, cache = state
    if not hasattr(cache, "reorder_cache"):
        return seen[rows], None
    cache = copy.deepcopy(cache)
    cache.reorder_cache(rows)
    return seen[rows], cache


def portable_config(config: dict[str, Any]) -> dict[str, Any]:
    """Drop a configuration's keys that name code or kernels to fetch, or a local path."""
    return {
        key: portable_config(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not str(key).startswith(("_", "auto_map", "quantization", "transformers_version"))
        and not str(key).endswith("_implementation")
    }


def with_start_token(window: Tensor, start_id: int) -> Tensor:
    """Return the window [batch, time] with its oldest token replaced by `start_id`."""
    return torch.cat([torch.full_like(window[:, :1], start_id), window[:, 1:]], 1)


def is_causal(model: Any) -> bool:
    """Return whether the logits at the first position are independent of the later tokens."""
    tokens = torch.arange(5, 9, device=model.device)[None]
    if "inputs_embeds" not in inspect.signature(model.forward).parameters:
        others = with_start_token(tokens + 1, 5)
        with torch.no_grad():
            first, second = (model(input_ids=each).logits[0, 0] for each in (tokens, others))
        return torch.allclose(first, second, atol=1e-5)
    with torch.enable_grad():
        inputs = model.get_input_embeddings()(tokens).detach().requires_grad_()
        logit = model(inputs_embeds=inputs.clone(), use_cache=False).logits[0, 0, 5]
        [gradient] = torch.autograd.grad(logit, inputs)
    return not gradient[0, 1:].any()


def fuse_gelu(model: nn.Module) -> None:
    """Replace GPT-2's GELU, which takes eight operations, with torch's equal and faster one."""
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            if type(child).__name__ == "NewGELUActivation":
                setattr(module, name, nn.GELU("tanh"))
