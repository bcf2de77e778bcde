"""An LSTM with the regularisers of AWD-LSTM (Merity, Keskar and Socher, 2017)."""

import warnings
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.nets.base import Net
from heldout.nets.embedding import NgramRows, TokenEmbedding, locked_dropout
from heldout.nets.tensors import product_dtype
from heldout.support.errors import require_fraction, require_positive

# The last two tokens [batch, 2], then the hidden and cell states, each [batch, layers, hidden].
State = tuple[Tensor, Tensor, Tensor]


def has_bfloat16_rnn() -> bool:
    """Tell whether the GPU's RNN kernels take bfloat16. If not, torch loops over the time steps.

    cuDNN's do from version 9.13 on, and those of AMD's MIOpen do not.
    """
    return not torch.version.hip and (torch.backends.cudnn.version() or 0) >= 91300


class LSTMLayer(nn.Module):
    """One LSTM layer with dropout on its recurrent weights (DropConnect), which nn.LSTM lacks."""

    def __init__(self, inputs: int, hidden: int, weight_dropout: float) -> None:
        super().__init__()
        require_fraction("model.", weight_dropout=weight_dropout)
        self.weight_dropout = weight_dropout
        self.input = nn.Linear(inputs, 4 * hidden)
        self.recurrent = nn.Linear(hidden, 4 * hidden, bias=False)

    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return outputs [batch, time, hidden] and the last hidden and cell states."""
        recurrent = F.dropout(self.recurrent.weight, self.weight_dropout, self.training)
        weights = [self.input.weight, recurrent, self.input.bias, torch.zeros_like(self.input.bias)]
        # Cast by hand: autocast would give cuDNN float16 even when bfloat16 was asked for.
        device, dtype = x.device.type, product_dtype(x)
        if x.is_cuda and dtype == torch.bfloat16 and not has_bfloat16_rnn():
            dtype = torch.float32
        # cuDNN advises flattening the weights, which weight dropout makes anew in each step.
        quiet = warnings.catch_warnings(action="ignore", category=UserWarning)
        with torch.autocast(device, enabled=False), quiet if x.is_cuda else nullcontext():
            x, h, c = torch.lstm(
                x.to(dtype),
                [each.to(dtype).unsqueeze(0).contiguous() for each in (h, c)],
                [weight.to(dtype) for weight in weights],
                has_biases=True,
                num_layers=1,
                dropout=0.0,
                train=torch.is_grad_enabled(),
                bidirectional=False,
                batch_first=True,
            )
        return x, h[0], c[0]


class LSTM(Net):
    """A stack of LSTM layers, whose output is projected back to the embedding's width."""

    recurrent = True
    embedding: TokenEmbedding

    def __init__(
        self,
        vocab_size: int,
        layers: int = 1,
        width: int = 96,
        hidden: int = 256,
        context: int = 64,
        ngram_rows: NgramRows = "auto",
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        embedding_dropout: float = 0.0,
        weight_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.keep_arguments(locals())
        require_positive("model.", layers=layers, width=width, hidden=hidden, context=context)
        require_fraction("model.", dropout=dropout, input_dropout=input_dropout)
        self.width, self.hidden, self.context = width, hidden, context
        self.dropout, self.input_dropout = dropout, input_dropout
        self.embedding = TokenEmbedding(vocab_size, width, embedding_dropout, ngram_rows)
        self.layers = nn.ModuleList(
            LSTMLayer(hidden if index else width, hidden, weight_dropout) for index in range(layers)
        )
        self.projection = nn.Linear(hidden, width, bias=False)

    def forward(self, tokens: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        embedded, last_tokens = self.embedding.embed(tokens, state[0] if state else None)
        zeros = embedded.new_zeros(len(tokens), len(self.layers), self.hidden)
        all_h, all_c = state[1:] if state else (zeros, zeros)
        x = locked_dropout(embedded, self.input_dropout, self.training)
        new_h, new_c = [], []
        for index, layer in enumerate(self.layers):
            x, h, c = layer(x, all_h[:, index], all_c[:, index])
            x = locked_dropout(x, self.dropout, self.training)
            new_h.append(h)
            new_c.append(c)
        x = F.layer_norm(self.projection(x), (self.width,))
        return x, (last_tokens, torch.stack(new_h, 1), torch.stack(new_c, 1))
