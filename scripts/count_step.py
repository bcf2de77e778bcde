"""Counts what one training step would ask of a CUDA GPU, on a machine that has none.

    python scripts/count_step.py                             # every case of docs/benchmarks.md
    python scripts/count_step.py shakespeare-gpu --ops       # with the costliest operators
    python scripts/count_step.py wikitext2-gpu model=lstm --json

The recipe's real net, loss and optimizer run at full size on meta tensors, so nothing is computed
and nothing is measured. Only the token ids are real: they follow Zipf's law.

- A launch is an operator that is neither a view nor a bare allocation. That is a floor, since a
  sort or cuDNN's LSTM is several kernels.
- A sync is a blocking copy to or from the host. An operator whose result depends on the data, such
  as `.item()`, is one too: it raises on meta tensors, with a traceback to its line.
- Traffic is the bytes that each launch reads and writes, as if there were no cache.
- A half-precision product is unaligned if a row length is no multiple of 8, which the fast kernels
  of cuBLAS need.
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import hydra
import torch
from omegaconf import OmegaConf
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from heldout.cli.hydra_app import job_of, prepare_hydra
from heldout.cli.overrides import explaining_errors
from heldout.config import Config, OptimizerSettings, config_folder
from heldout.nets.base import copy_module
from heldout.nets.tensors import to_device
from heldout.plan import plan
from heldout.support.errors import HeldoutError, require
from heldout.training.environment.hardware import Hardware
from heldout.training.environment.launchers import plan_topology
from heldout.training.loss import AUTOCAST_DTYPES, loss_function
from heldout.training.optimizers import make_optimizer, update_ema

CASES = ["default", "shakespeare-gpu", "text8-gpu", "wikitext2-gpu", "wikitext2-gpu model=lstm"]
CASES += ["wikitext103-gpu"]
# Each corpus's vocabulary and training tokens, with its usual tokenizer, so that none is read.
CORPORA = {
    "tinyshakespeare": (256, 1_003_854),
    "text8": (256, 90_000_000),
    "ptb": (10_000, 929_589),
    "wikitext-2": (33_278, 2_088_628),
    "wikitext-103": (267_735, 103_227_021),
}
OLDEST_CUDNN, BFLOAT16_CUDNN = 91002, 91300  # that of the cu126 build; the first with such an LSTM

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
NO_KERNEL = ALLOCATIONS | {"_unsafe_view", "lift_fresh", "detach", "device"}
READS_NOTHING = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
READS_NOTHING |= {"fill_", "zero_", "nll_loss_backward"}
READS_WHAT_IT_WRITES = {"embedding", "index", "index_select", "nll_loss_forward"}
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
# What CUDA's autocast runs in half precision, and what in float32 unless a dtype is given.
TO_HALF = {"linear", "matmul", "scaled_dot_product_attention", *PRODUCTS}
TO_FLOAT = {"layer_norm", "cross_entropy", "log", "exp", "pow", "square", "log_softmax", "rsqrt"}


class Launch(NamedTuple):
    operator: str
    traffic_bytes: int
    flops: float = 0
    is_unaligned: bool = False


def tensors_in(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


def bytes_in(value: Any) -> int:
    """Return the size of some tensors, in which a broadcast dimension counts once."""
    total = 0
    for tensor in tensors_in(value):
        sizes = zip(tensor.shape, tensor.stride(), strict=True)
        elements = torch.Size(size if stride else min(size, 1) for size, stride in sizes).numel()
        total += elements * tensor.element_size()
    return total


class Recorder(TorchDispatchMode):
    """Notes each launch and each sync of the operators that run on meta tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self.syncs = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        result = func(*args, **kwargs)
        tensors = tensors_in((args, kwargs, result))
        if func.namespace != "aten" or not any(each.is_meta for each in tensors):
            return result
        if name in ("_to_copy", "copy_") and any(each.is_cpu for each in tensors):
            self.syncs += not (kwargs.get("non_blocking") or True in args[2:])
        if func.is_view or name in NO_KERNEL or torch.Tag.inplace_view in func.tags:
            return result

        written = bytes_in(result) or bytes_in(args[0])
        read = bytes_in((args, {key: kwargs[key] for key in kwargs.keys() - {"out"}}))
        if name in READS_NOTHING:
            read = 0
        elif name in READS_WHAT_IT_WRITES:
            read = written
        elif name in ("copy_", "_foreach_copy_"):
            read = bytes_in(args[1])
        flops = 0.0
        if formula := flop_registry.get(func.overloadpacket):
            flops = formula(*args, **kwargs, out_val=result) / (2 if "attention" in name else 1)
        matrices = [*args[-2:], result] if name in PRODUCTS and result.element_size() == 2 else []
        is_unaligned = any(max(each.stride()[-2:]) % 8 for each in matrices)
        self.launches.append(Launch(name, read + written, flops, is_unaligned))
        return result


class CudnnLSTM(torch.autograd.Function):
    """Stands for one call of cuDNN in each direction."""

    @staticmethod
    def forward(ctx: Any, recorder: Recorder, x: Tensor, h: Tensor, *rest: Tensor) -> Any:
        _, input_weight, recurrent_weight, *_ = rest
        outputs = x.new_empty(*x.shape[:2], h.shape[2]), torch.empty_like(h), torch.empty_like(h)
        flops = 2 * x.shape[:2].numel() * (input_weight.numel() + recurrent_weight.numel())
        ctx.recorder, ctx.inputs, ctx.flops = recorder, (x, h, *rest), flops
        recorder.launches.append(Launch("_cudnn_rnn", 0, flops))
        return outputs

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        ctx.recorder.launches.append(Launch("_cudnn_rnn_backward", 0, 2 * ctx.flops))
        return None, *map(torch.empty_like, ctx.inputs)


class AsOnCuda(TorchFunctionMode):
    """Makes for meta tensors the choices that torch makes for CUDA: autocast's, and of kernels."""

    def __init__(self, recorder: Recorder, cudnn: int) -> None:
        super().__init__()
        self.recorder, self.cudnn = recorder, cudnn
        self.autocasts, self.half = False, torch.bfloat16

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__" and getattr(func.__self__, "__name__", "") == "is_cuda":
            return args[0].is_meta
        if self.autocasts and name in TO_HALF | TO_FLOAT and "dtype" not in kwargs:
            dtype = self.half if name in TO_HALF else torch.float32
            args, kwargs = tree_map_only(
                Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs)
            )
        if name in ("dropout", "lstm", "scaled_dot_product_attention"):
            func = getattr(self, name)
        return func(*args, **kwargs)

    def dropout(self, x: Tensor, p: float = 0.5, training: bool = True, **_: Any) -> Any:
        return torch.ops.aten.native_dropout(x, p, True)[0] if training and p else x

    def scaled_dot_product_attention(
        self, *tensors: Any, dropout_p: float = 0.0, is_causal: bool = False, **_: Any
    ) -> Any:
        q, k, v, mask, dropout = (*tensors, None, dropout_p)[:5]
        require(
            mask is None and q.element_size() == 2 and q.shape[-1] % 8 == 0,
            "Only flash attention is counted. It needs no mask, and a multiple of 8 in each head.",
        )
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, dropout, is_causal)[0]

    def lstm(self, x: Tensor, state: list[Tensor], weights: list[Tensor], **_: Any) -> Any:
        if x.dtype != torch.bfloat16 or self.cudnn >= BFLOAT16_CUDNN:
            return CudnnLSTM.apply(self.recorder, x, *state, *weights)
        h, c, outputs = state[0][0], state[1][0], []
        for row in x.unbind(1):  # the loop over time that torch falls back to
            gates = row @ weights[0].T, h @ weights[1].T
            h, c, _ = torch.ops.aten._thnn_fused_lstm_cell(*gates, c, *weights[2:])
            outputs.append(h)
        return torch.stack(outputs).transpose(0, 1), h[None], c[None]

    @contextmanager
    def autocast(self, *_: Any, enabled: bool = True, **__: Any) -> Iterator[None]:
        before, self.autocasts = self.autocasts, enabled
        try:
            yield
        finally:
            self.autocasts = before

    @contextmanager
    def active(self) -> Iterator[None]:
        with (
            mock.patch.multiple(
                torch,
                autocast=self.autocast,
                is_autocast_enabled=lambda device="meta": self.autocasts and device == "meta",
                get_autocast_dtype=lambda _: self.half,
            ),
            mock.patch("torch.cuda.is_bf16_supported", return_value=True),
            mock.patch("torch.backends.cudnn.version", return_value=self.cudnn),
            mock.patch("torch.nn.utils.clip_grad._has_foreach_support", return_value=True),
            mock.patch.object(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused"),
            self,
            self.recorder,
        ):
            yield


def planned(recipe: str, overrides: list[str]) -> tuple[Config, int]:
    """Return the settings that `heldout train` would take, and the size of the vocabulary."""
    experiment = [] if recipe == "default" else [f"experiment={recipe}"]
    with hydra.initialize_config_dir(str(config_folder()), version_base="1.3"):
        arguments = prepare_hydra([*experiment, *overrides])
        composed = hydra.compose("train", arguments, return_hydra_config=True)
    job = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    plain: Any = OmegaConf.to_container(job, resolve=True)
    config = job_of(plain, composed.hydra).config
    require(config.data.name in CORPORA, f"Choose one of these corpora: {', '.join(CORPORA)}.")
    require(config.model_kind == "neural", "Choose a single net, such as model=lstm.")
    vocab_size, tokens = CORPORA[config.data.name]
    if config.tokenizer.kind == "bpe":
        vocab_size, tokens = config.tokenizer.vocab_size, tokens // 3
    tokenizer = SimpleNamespace(size=vocab_size)
    corpus: Any = SimpleNamespace(tokenizer=tokenizer, train=range(tokens), validation=range(10**5))
    return plan(config, corpus).config, vocab_size


def training_step(config: Config, vocab_size: int, cuda: AsOnCuda) -> Callable[[Tensor], None]:
    """Return what `LanguageModule` and Lightning do with a batch, on a GPU with bfloat16."""
    hardware = Hardware("cuda", plan_topology(1, 1, 1), first_gpu=0)
    network = config.meta_network(vocab_size)
    settings = OptimizerSettings.of(config.optimizer)
    average = copy_module(network) if settings.average else None
    compute_loss, state = loss_function(network, False), None
    with cuda.active():
        precision = hardware.precision(SimpleNamespace(config=config, chosen={}))  # type: ignore[arg-type]
        optimizer = make_optimizer(network, config.optimizer, precision)
    require(precision in AUTOCAST_DTYPES, "Only mixed precision is counted.")
    cuda.half = AUTOCAST_DTYPES[precision]

    def step(tokens: Tensor) -> None:
        nonlocal state
        with cuda.autocast():  # a checkpointed part runs its forward pass again under autocast
            loss, penalty, state = compute_loss(network, settings, to_device(tokens, "meta"), state)
            state = state and tuple(each.detach().clone() for each in state)
            _ = loss.detach() * 1.0, loss.detach().clone()  # the metrics
            weighted = (loss + penalty) * 1.0 / 1
            torch.autograd.graph._engine_run_backward(  # `backward` would leave this mode
                (weighted,), (torch.ones_like(weighted),), False, False, (), True, True
            )
        if config.trainer.gradient_clip_val:
            torch.nn.utils.clip_grad_norm_(network.parameters(), config.trainer.gradient_clip_val)
        optimizer.step()
        optimizer.zero_grad()
        if average:
            update_ema(average, network, settings.average, steps_done=1)

    return step


def count(recipe: str, overrides: list[str], cudnn: int = OLDEST_CUDNN) -> dict[str, Any]:
    config, vocab_size = planned(recipe, overrides)
    shape = int(config.batch_size), config.context() + 1
    zipf, generator = 1 / torch.arange(1, vocab_size + 1), torch.Generator().manual_seed(0)
    tokens = zipf.multinomial(shape[0] * shape[1], True, generator=generator).view(shape)
    recorder = Recorder()
    cuda = AsOnCuda(recorder, cudnn)
    step = training_step(config, vocab_size, cuda)
    with cuda.active():
        for _ in range(2):  # the first step makes the optimizer's state
            recorder.launches, recorder.syncs = [], 0
            step(tokens)

    launches, operators = recorder.launches, Counter[str]()
    for each in launches:
        operators[each.operator] += each.traffic_bytes
    flops = sum(each.flops for each in launches)
    return {
        "recipe": " ".join([recipe, *overrides]),
        "method": "counted, not measured",
        "parameters": sum(each.numel() for each in config.meta_network(vocab_size).parameters()),
        "tokens": shape[0] * (shape[1] - 1),
        "launches": len(launches),
        "syncs": recorder.syncs,
        "traffic_bytes": operators.total(),
        "flops": flops,
        "unaligned_share": sum(each.flops for each in launches if each.is_unaligned) / flops,
        "launches_by_operator": dict(Counter(each.operator for each in launches).most_common()),
        "traffic_by_operator": dict(operators.most_common()),
    }


def describe(counts: dict[str, Any], with_operators: bool) -> str:
    lines = [
        f"{counts['recipe']} ({counts['method']}): {counts['parameters']:,} parameters, "
        f"{counts['tokens']:,} tokens",
        f"  {counts['launches']} launches, {counts['syncs']} syncs, "
        f"{counts['traffic_bytes'] / 1e9:.1f} GB of traffic, {counts['flops'] / 1e12:.2f} TFLOP "
        f"({counts['unaligned_share']:.0%} unaligned)",
    ]
    if with_operators:
        launches, traffic = counts["launches_by_operator"], counts["traffic_by_operator"]
        lines += [f"  {n:6} {traffic[name] / 1e9:8.2f} GB  {name}" for name, n in launches.items()]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("recipe", nargs="?", help="a file in configs/experiment, or `default`")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--json", action="store_true", help="print one object for each case")
    parser.add_argument("--ops", action="store_true", help="list the counts of each operator")
    parser.add_argument("--cudnn", type=int, default=OLDEST_CUDNN, help="its version, as 91002")
    options = parser.parse_intermixed_args()
    cases = [[options.recipe, *options.overrides]] if options.recipe else map(str.split, CASES)
    for recipe, *overrides in cases:
        try:
            with explaining_errors():
                counts = count(recipe.removeprefix("experiment="), overrides, options.cudnn)
        except HeldoutError as error:
            parser.error(str(error))
        print(json.dumps(counts) if options.json else describe(counts, options.ops), flush=True)


if __name__ == "__main__":
    main()
