"""Forward and backward: 8 layers, width 144, 4 heads, kernel 31, dropout 0.1, batch 8 of up to 250 frames.

jointnet has no dropout on attention weights, so the peers' is disabled, which lets them fuse attention too.
"""

from collections.abc import Callable
from functools import partial

import torch
import torchaudio
from torch import Tensor, nn

from jointnet.recognize.conformer import Conformer
from jointnet.spatial.numerics import make_length_mask
from rows.row import Row, Workload, copy_to_host, make_lengths, make_norm_comparison

LAYER_COUNT = 8
WIDTH = 144
HEAD_COUNT = 4
KERNEL_SIZE = 31
DROPOUT = 0.1


class SpeechBrainConformer(nn.Module):
    """SpeechBrain's rotary Conformer with the weights and the interface of jointnet's."""

    def __init__(self, reference: Conformer) -> None:
        from speechbrain.lobes.models.transformer.Conformer import ConformerEncoder

        super().__init__()
        self.encoder = ConformerEncoder(
            LAYER_COUNT, WIDTH, 4 * WIDTH, HEAD_COUNT, KERNEL_SIZE, dropout=DROPOUT, attention_type="RoPEMHA"
        )
        self.encoder.norm = nn.Identity()  # It would follow the last layer's norm.
        for peer_layer, layer in zip(self.encoder.layers, reference.layers, strict=True):
            attention = peer_layer.mha_layer
            attention.dropout = 0.0
            attention.scale = (WIDTH // HEAD_COUNT) ** -0.5
            pairs = [
                (peer_layer.ffn_module1, layer.before),
                (peer_layer.norm1, layer.attention.norm),
                (attention.out_proj, layer.attention.output),
                (peer_layer.convolution_module, layer.convolution),
                (peer_layer.ffn_module2, layer.after),
                (peer_layer.norm2, layer.norm),
            ]
            for target, source in pairs:
                nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(source.parameters()), target.parameters())
            by_head = layer.attention.project.weight.view(3, HEAD_COUNT, -1, WIDTH).transpose(0, 1)
            attention.in_proj_weight.data = by_head.detach().reshape(-1, WIDTH)

    def forward(self, features: Tensor, lengths: Tensor, state: None = None) -> tuple[Tensor, None]:
        is_mixed = int(lengths.min()) < features.shape[1]
        padding_mask = ~make_length_mask(lengths, features.shape[1], features.device) if is_mixed else None
        return self.encoder(features, src_key_padding_mask=padding_mask)[0], None


class TorchaudioConformer(nn.Module):
    """Of the same size, but with batch norm and without positions, so it cannot load jointnet's weights."""

    def __init__(self, _: Conformer) -> None:
        super().__init__()
        self.encoder = torchaudio.models.Conformer(WIDTH, HEAD_COUNT, 4 * WIDTH, LAYER_COUNT, KERNEL_SIZE, DROPOUT)
        for layer in self.encoder.conformer_layers:
            layer.self_attn.dropout = 0.0

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return self.encoder(features, lengths.to(features.device))


def zero_attention_bias(encoder: Conformer) -> Conformer:
    """Zero the one bias that SpeechBrain lacks."""
    for layer in encoder.layers:
        nn.init.zeros_(layer.attention.project.bias)
    return encoder


def prepare_workload(
    convert: Callable[[Conformer], nn.Module], is_mixed: bool, device: torch.device, frame_count: int = 250
) -> Workload:
    reference = zero_attention_bias(Conformer(WIDTH, LAYER_COUNT, HEAD_COUNT, KERNEL_SIZE, dropout=DROPOUT))
    features, grad_output = torch.randn(2, 8, frame_count, WIDTH).to(device)
    encoder = convert(reference).to(device)
    lengths = make_lengths(frame_count, 8, is_mixed)
    inputs = [features.requires_grad_(), *encoder.parameters()]

    def run(lengths: Tensor = lengths) -> tuple[Tensor, Tensor]:
        output = encoder(features, lengths)[0]
        return output, torch.autograd.grad(output, inputs, grad_output)[0]

    def compute_output() -> object:
        """At equal lengths, since the peers' convolutions read the padding."""
        parameter_count = torch.tensor(float(sum(parameter.numel() for parameter in encoder.parameters())))
        if isinstance(encoder, TorchaudioConformer):
            return copy_to_host(parameter_count=parameter_count)
        encoder.eval()
        output, gradient = run(make_lengths(frame_count, 8, is_mixed=False))
        encoder.train()
        return copy_to_host(output=output, gradient=gradient, parameter_count=parameter_count)

    return Workload(run, compute_output)


def count_encoder_flop(lengths: Tensor) -> float:
    per_frame = 23 * WIDTH**2 + KERNEL_SIZE * WIDTH + 2 * WIDTH * lengths
    return float(6 * LAYER_COUNT * (per_frame * lengths).sum())


def make_row(is_mixed: bool) -> Row:
    peers = {"SpeechBrain": SpeechBrainConformer, "torchaudio": TorchaudioConformer}
    return Row(
        partial(prepare_workload, lambda encoder: encoder, is_mixed),
        {name: partial(prepare_workload, convert, is_mixed) for name, convert in peers.items()},
        make_norm_comparison(2e-3),
        count_encoder_flop(make_lengths(250, 8, is_mixed)),
        byte_count=4 * (3 * LAYER_COUNT * 23 * WIDTH**2 + 4 * 8 * 250 * WIDTH),
    )
