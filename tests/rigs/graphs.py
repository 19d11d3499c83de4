"""Small pieces of models, written as people write them, and a model that chains any of them.

A piece takes the model `m` and activations x [B, T, D], where D is a multiple of 4, and gives such activations.
`m.w(*shape)` is a new weight, `m.layer(…)` a new submodule, and `m.tokens` the input. `m.penalty(…)` adds one.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from tinygpt.engines.fused.tracing.engine import TracedEngine
from tinygpt.models.interface import LanguageModel
from tinygpt.own_code.model import Output
from tinygpt.settings.run import Settings


class Chain(LanguageModel):
    def __init__(self, pieces, vocabulary, context, width):
        super().__init__(Settings().model, vocabulary, context)
        self.pieces, self.T, self.D, self.made, self.drawn = pieces, context, width, nn.ModuleList(), torch.Generator()
        self.output(torch.zeros(2, context, dtype=torch.int64))

    def layer(self, make):
        if self.next == len(self.made):
            with torch.random.fork_rng([]):
                torch.manual_seed(self.next)
                self.made.append(make())
        self.next += 1
        return self.made[self.next - 1]

    def w(self, *shape):
        def make():  # From whole numbers, so that they are the same on every CPU.
            numbers = torch.randint(-999, 1000, shape, generator=self.drawn)
            return nn.ParameterList([numbers / (600 * math.sqrt(min(shape, default=1) if len(shape) > 1 else 1))])

        return self.layer(make)[0]

    def linear(self, x, outputs=None):
        return F.linear(x, self.w(outputs or self.D, x.shape[-1]), self.w(outputs or self.D))

    def heads(self, x, count=2):
        return self.linear(x, count * self.D // 2).unflatten(-1, (count, -1)).transpose(1, 2)

    def penalty(self, x, value):
        self.penalties.append(value)
        return x

    def output(self, tokens, probe=None):
        self.next, self.tokens, self.penalties = 0, tokens, []
        x = F.embedding(tokens, self.w(self.vocabulary, self.D)) + self.w(self.T, self.D)
        for index, piece in enumerate(self.pieces):
            x = x + piece(self, F.layer_norm(x, [self.D]))
            if probe:
                probe(f"piece {index}", x)
        metrics = {f"penalty {index}": it.detach() for index, it in enumerate(self.penalties)}
        return Output(self.linear(x, self.vocabulary), sum(self.penalties) if metrics else None, metrics)

    def forward(self, tokens, probe=None):
        return self.output(tokens, probe).logits

    def block_matrices(self):
        return {it: it.shape[-1] for it in list(self.parameters())[2:-2] if it.ndim > 1 and min(it.shape) > 1}

    initialise = reader = None


def engine_of(pieces, vocabulary=11, context=9, width=8, batch_size=3, **optimizer):
    settings = Settings(context=context, training={"batch_size": batch_size}, optimizer=optimizer)
    return TracedEngine(settings, Chain(pieces, vocabulary, context, width), 0)


def joined(heads):
    return heads.transpose(1, 2).flatten(2)


def causal(m):
    return torch.ones(m.T, m.T, dtype=torch.bool).tril()


def distance(m):
    return torch.arange(m.T)[:, None] - torch.arange(m.T)


def attend(m, x, **options):
    return joined(F.scaled_dot_product_attention(m.heads(x), m.heads(x), m.heads(x), **options))


def written_out(m, x, change):
    scores = change(m.heads(x) @ m.heads(x).mT)
    return joined(scores.masked_fill(~causal(m), -math.inf).softmax(-1) @ m.heads(x))


def merged_heads(m, x):
    q, k, v = (m.heads(x).reshape(-1, m.T, m.D // 2) for _ in range(3))
    scores = torch.baddbmm(torch.full((m.T, m.T), -1e9).triu(1), q, k.transpose(1, 2), alpha=0.3)
    return joined(torch.bmm(scores.softmax(2), v).view(len(x), 2, m.T, -1))


def keys_first(m, x):
    scores = torch.einsum("bhsd,bhtd->bhst", m.heads(x), m.heads(x)).where(causal(m).T, -math.inf)
    return torch.einsum("bhst,bhsd->bthd", scores.softmax(-2), m.heads(x)).flatten(2)


def forgetting(m, x):
    kept = F.logsigmoid(m.linear(x, 2)).cumsum(1).mT
    return written_out(m, x, lambda scores: scores + kept[..., :, None] - kept[..., None, :])


def linear_attention(m, x):
    q, k, v = F.elu(m.heads(x)) + 1, F.elu(m.heads(x)) + 1, m.heads(x)
    state = torch.einsum("bhtk,bhtv->bhtkv", k, v).cumsum(2)
    return joined(torch.einsum("bhtk,bhtkv->bhtv", q, state) / (q * k.cumsum(2)).sum(-1, keepdim=True))


def documents(m, x):
    number = (m.tokens == 0).cumsum(1)
    return attend(m, x, attn_mask=((number[:, :, None] == number[:, None]) & causal(m))[:, None])


def min_gru(m, x):
    gate, new = m.linear(x), m.linear(x)
    kept = -F.softplus(gate).cumsum(1) / m.T
    return (kept + torch.logcumsumexp(F.logsigmoid(gate) + new - kept, 1)).exp() / m.T


def complex_rotary(m, x):
    turns = torch.polar(torch.ones(m.T, m.D // 2), torch.outer(torch.arange(m.T), torch.arange(m.D // 2) / 3))
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(2)


def rotary(m, x):
    angles = torch.outer(torch.arange(m.T), 30.0 ** -torch.linspace(0, 1, m.D // 4))
    q, k = (
        torch.stack([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1).flatten(-2)
        for a, b in (m.heads(x).unflatten(-1, (-1, 2)).unbind(-1) for _ in range(2))
    )
    return joined(F.scaled_dot_product_attention(q, k, m.heads(x), is_causal=True))


def in_place(m, x):
    y, z = m.linear(x), torch.zeros_like(x)
    view = y[..., :2]
    y[:, 1:] += x[:, :-1].sigmoid()
    y.mul_(2).masked_fill_(x > 1, 0.5)
    z[..., 0::2], z[..., -2:] = x[..., 1::2], view
    z[x < -1] = 3
    z[..., [1, 0]] = y[..., 2:4]
    return F.relu(y, inplace=True) + z


def partly_frozen(m, x):
    with torch.no_grad():
        frozen = x[..., :2].tanh()
    return torch.cat([frozen, x[..., 2:]], -1).sin()


def hashed(m, x):
    pairs = m.tokens.to(torch.int32).clone()
    pairs[:, 1:] = torch.bitwise_xor(1_900_036_313 * pairs[:, 1:], 27191 * pairs[:, :-1]) % 37
    triples = (
        F.pad(m.tokens, (2, 0)).unfold(1, 3, 1) * torch.tensor([2**61 - 1, -(3**30), 5]) + (m.tokens << 40)[..., None]
    )
    return m.w(37, m.D)[pairs] + m.w(19, m.D)[(triples.sum(-1) // 7 >> 3 & 0xFFFFFFFFF | 4) % 19]


def experts(m, x):
    preference = m.linear(x, 4).flatten(0, 1).softmax(-1)
    weights, chosen = preference.topk(2)
    gates = torch.zeros_like(preference).scatter(1, chosen, weights / weights.sum(-1, keepdim=True))
    m.penalty(x, (F.one_hot(chosen, 4).sum((0, 1)) / len(preference) * preference.mean(0)).sum())
    hidden = torch.einsum("nd,edh->neh", x.flatten(0, 1), m.w(4, m.D, 6)).tanh()
    return torch.einsum("neh,ehd,ne->nd", hidden, m.w(4, 6, m.D), gates).view_as(x)


def shared_weight(m, x):
    weight = m.w(m.D, m.D)
    return (x @ weight).tanh() @ weight.T + F.linear(x[..., :3], weight[:, 1:4]) + weight[0] * weight.diagonal()


def long_convolution(m, x):
    if m.T < 3:  # A window must hold about the root of the number of taps.
        return x
    depthwise = F.conv1d(x.mT, m.w(m.D, 1, 23), m.w(m.D), padding=22, groups=m.D)[..., : m.T]
    return (depthwise + F.conv1d(F.pad(x.mT, (16, 0)), m.w(m.D, 2, 17), groups=m.D // 2)).mT / 9


def small_blocks(m, x):
    if m.T % 3:
        return x
    q, k, v = (m.linear(x).unflatten(1, (-1, 3)) for _ in range(3))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).flatten(1, 2)


def chunks(m, x):
    """Linear attention with a state that passes from chunk to chunk."""
    state, parts = 0, []
    for q, k, v in zip(*(m.heads(x).split(16 if m.T > 16 else 4, 2) for _ in range(3)), strict=True):
        parts.append((q @ k.mT).tril() @ v + (q @ state if parts else 0))
        state = state + k.mT @ v
    return joined(torch.cat(parts, 2)) / (m.T * m.D)


def encoder_layer(m, x):
    layer = m.layer(lambda: nn.TransformerEncoderLayer(m.D, 2, 12, 0.0, "gelu", batch_first=True))
    return layer(x, nn.Transformer.generate_square_subsequent_mask(m.T), is_causal=True)


def cross_entropies(m, x):
    logits, targets = m.linear(x, m.vocabulary), m.tokens.roll(1, 1)
    plain = F.cross_entropy(logits.mT, targets, label_smoothing=0.1, ignore_index=2)
    weighted = F.nll_loss(logits.log_softmax(-1).flatten(0, 1), targets.flatten(), torch.arange(m.vocabulary) + 1.0)
    soft = F.cross_entropy(logits.flatten(0, 1), logits.detach().mul(2).softmax(-1).flatten(0, 1), reduction="sum")
    picked = (
        logits[torch.arange(len(x))[:, None], torch.arange(m.T), targets] + logits.gather(2, targets[..., None])[..., 0]
    )
    return m.penalty(x, plain + weighted + soft / targets.numel() + picked.square().mean())


def infinities(m, x):
    masked = x.masked_fill((m.tokens < 4)[..., None], -math.inf)
    pooled = masked.logsumexp(-1, True).exp() / m.D + torch.logaddexp(masked, masked.flip(-1)).exp()
    return (pooled + masked.logcumsumexp(1).exp() / m.T) / 9


WITH_KINKS = [
    *(torch.abs, F.relu, F.elu, F.selu, F.celu, F.leaky_relu, F.hardswish, F.hardtanh, F.hardsigmoid, F.relu6),
    *(F.softsign, F.logsigmoid, lambda x: F.softshrink(x, 1), lambda x: F.hardshrink(x, 1), lambda x: x.clamp(-1, 2)),
    *(lambda x: F.threshold(x, 1, 0.5), lambda x: F.huber_loss(x, x * 0, "none"), lambda x: x.maximum(-x)),
]
FUNCTIONS = [
    *(torch.exp, torch.expm1, torch.exp2, torch.tanh, torch.sigmoid, torch.erf, torch.sin, torch.cos, torch.sinh),
    *(torch.abs, torch.square, torch.neg, F.gelu, F.silu, F.relu, F.softplus, F.elu, F.selu, F.celu, F.mish),
    *(F.leaky_relu, F.hardswish, F.hardtanh, F.hardsigmoid, F.relu6, F.softsign, F.logsigmoid, F.tanhshrink),
]
OF_POSITIVES = [torch.log, torch.log1p, torch.log2, torch.sqrt, torch.rsqrt, torch.reciprocal, lambda x: x**-1.3]

PIECES = {
    "functions": lambda m, x: sum(f(x) * m.w() for f in FUNCTIONS) / 9,
    "kinks": lambda m, x: sum(f(x - x.detach() + x.detach().mul(3).round()) * m.w() for f in WITH_KINKS) / 9,
    "infinities": infinities,
    "of positives": lambda m, x: sum(f(x.square() + 0.3) * m.w() for f in OF_POSITIVES),
    "powers": lambda m, x: (
        x**3 / 9 + 2**x + x.relu() ** (1 + m.w(m.D).abs()) + (1 - x) / (x * x + 1) + torch.lerp(x, -x, m.w(1))
    ),
    "bounds": lambda m, x: x.clamp(-0.5, 1) + torch.maximum(x.relu(), m.linear(x).relu()) + torch.min(x, m.w(m.D)),
    "straight through": lambda m, x: (
        x + (x.mul(3).round() / 3 - x).detach() + x.floor() * x.sign() + x.long() + x % 0.7
    ),
    "logic": lambda m, x: (
        torch.where((x > 0) & ~(x >= 1) | (m.tokens[..., None] != 2) ^ (x <= -1), x, 0.5 * x) * (x > 1).any(-1, True)
    ),
    "reductions": lambda m, x: (
        x * x.amax(-1, True) + x.std(-1, keepdim=True) + x.logsumexp(2)[..., None] + x.min(2, True).values
    ),
    "norms": lambda m, x: F.normalize(x.relu(), dim=-1) + F.rms_norm(x, [m.D], m.w(m.D)) + x.norm(1, -1, True) / m.D,
    "norm by head": lambda m, x: joined(F.layer_norm(m.heads(x, 4), [m.D // 2], m.w(m.D // 2), m.w(m.D // 2)))[
        ..., : m.D
    ],
    "group norm": lambda m, x: F.group_norm(x.flatten(0, 1), 1, m.w(m.D), m.w(m.D)).view_as(x),
    "gated": lambda m, x: m.linear(F.glu(m.linear(x, 38)) * F.gelu(m.linear(x, 19), approximate="tanh")),
    "moves": lambda m, x: (
        torch.cat([x.flip(-1)[..., 1:].roll(2, -1), x.new_ones(len(x), m.T, 1)], -1) * x[..., :2].repeat(1, 1, m.D // 2)
    ),
    "picked features": lambda m, x: (
        x[..., torch.arange(m.D) * 3 % m.D] + x[..., : m.D // 2].repeat_interleave(2, -1) + x.cumsum(-1)
    ),
    "time first": lambda m, x: m.linear(x.transpose(0, 1).reshape(-1, m.D)).view(m.T, -1, m.D).transpose(0, 1),
    "addmm": lambda m, x: torch.addmm(m.w(m.D), x.view(-1, m.D), m.w(m.D, m.D)).view_as(x),
    "maps by head": lambda m, x: joined(m.heads(x) @ m.w(2, m.D // 2, m.D // 2) + m.linear(m.heads(x), m.D // 2)),
    "heads with tokens": lambda m, x: m.linear(x.reshape(-1, m.D // 2).tanh(), m.D // 2).view_as(x),
    "low rank": lambda m, x: x @ (m.w(m.D, m.D) + m.w(m.D, 3) @ m.w(3, m.D)),
    "normed weight": lambda m, x: F.linear(x, F.normalize(m.w(m.D, m.D), dim=0) * (1 + m.w(m.D, 1)).exp() / 9),
    "frozen weight": lambda m, x: x @ torch.linspace(-1, 1, m.D**2).view(m.D, m.D) + x @ m.w(m.D, m.D).detach(),
    "shared weight": shared_weight,
    "tables": lambda m, x: (
        F.embedding(m.tokens, m.w(m.vocabulary, m.D), 1) + m.w(3, 5, m.D)[m.tokens % 3, x[..., :5].argmax(-1)]
    ),
    "one hot": lambda m, x: F.one_hot(m.tokens, m.vocabulary).float() @ m.w(m.vocabulary, m.D),
    "hashed": hashed,
    "sorted": lambda m, x: torch.cat([x[..., :4].sort().values, x[..., 4:]], -1),
    "in place": in_place,
    "partly frozen": partly_frozen,
    "shift": lambda m, x: torch.cat([F.pad(x, (0, 0, 1, -1))[..., :2], x[..., 2:]], -1) * m.w(m.D),
    "smear": lambda m, x: torch.cat([x[:, :1], x[:, 1:] + F.normalize(x[:, :-1] - x[:, 1:], dim=-1)], 1),
    "first token": lambda m, x: (
        x * x[:, :1].sigmoid() + torch.cat([m.w(1, 1, m.D).expand(len(x), 1, -1), x[:, :-1]], 1)
    ),
    "convolution": lambda m, x: (
        F.conv1d(F.pad(x.mT, (4, 0)), m.w(m.D, m.D // 2, 3), m.w(m.D), dilation=2, groups=2).mT / 3
    ),
    "depthwise": lambda m, x: F.silu(F.conv1d(x.mT, m.w(m.D, 1, 4), padding=3, groups=m.D))[..., : m.T].mT,
    "long convolution": long_convolution,
    "pooling": lambda m, x: F.avg_pool1d(F.pad(x.mT, (1, 0)), 2, 1).mT + F.avg_pool1d(x, 2).repeat(1, 1, 2),
    "running mean": lambda m, x: (
        x.cumsum(1) / torch.arange(1, m.T + 1)[:, None] + x.sigmoid().cumprod(1) + x.cummax(1).values
    ),
    "min gru": min_gru,
    "token mixing": lambda m, x: m.w(m.T, m.T).tril() @ x + F.linear(x.mT, m.w(m.T, m.T).tril(), m.w(m.T)).mT,
    "causal": lambda m, x: attend(m, x, is_causal=True, scale=0.7),
    "rotary": rotary,
    "complex rotary": complex_rotary,
    "window": lambda m, x: attend(m, x, attn_mask=causal(m) & (distance(m) < 3)),
    "alibi": lambda m, x: attend(
        m, x, attn_mask=(-torch.tensor([0.5, 0.1])[:, None, None] * distance(m)).where(causal(m), -math.inf)
    ),
    "blind query": lambda m, x: attend(m, x, attn_mask=causal(m).tril(-1)),
    "grouped heads": lambda m, x: joined(
        F.scaled_dot_product_attention(m.heads(x, 4), m.heads(x), m.heads(x), is_causal=True, enable_gqa=True)
    )[..., 1 : m.D + 1],
    "own keys": lambda m, x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "capped": lambda m, x: written_out(m, x, lambda scores: 5 * torch.tanh(scores / 5)),
    "relative bias": lambda m, x: written_out(
        m, x, lambda scores: scores + m.w(4, 2)[distance(m).clamp(0, 3)].permute(2, 0, 1)
    ),
    "talking heads": lambda m, x: written_out(m, x, lambda scores: torch.einsum("bhts,hg->bgts", scores, m.w(2, 2))),
    "convolved scores": lambda m, x: written_out(
        m, x, lambda scores: F.conv2d(F.pad(scores.tril(), (0, 0, 1, 0)), m.w(2, 2, 2, 3), m.w(2), padding=(0, 1)) / 9
    ),
    "cosines": lambda m, x: F.cosine_similarity(x[:, :, None], m.w(m.D, m.D), -1, eps=0.9 * m.D**0.5),
    "merged heads": merged_heads,
    "keys first": keys_first,
    "forgetting": forgetting,
    "documents": documents,
    "no softmax": lambda m, x: joined((m.heads(x) @ m.heads(x).mT).tril(-1) @ m.heads(x)) / (m.T * m.D),
    "linear attention": linear_attention,
    "chunks": chunks,
    "small blocks": small_blocks,
    "encoder layer": encoder_layer,
    "experts": experts,
    "cross entropies": cross_entropies,
    "z loss": lambda m, x: m.penalty(x, m.linear(x).logsumexp(-1).square().mean() + m.w(5, 7).square().sum() / 9),
    "batch statistics": lambda m, x: m.penalty(
        x, m.linear(x).var((0, 1)).sqrt().mean() + x.abs().max() + x.mean(0).square().mean()
    ),
    "by window": lambda m, x: m.penalty(x, x.mean(1).square().sum(-1).mean() + x.amax(1).mean()),
}
