"""A character-level GPT: causal attention, tied weights, AdamW groups, clipping and sampling."""

import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

TOLERANCE = 3e-4

TEXT = "the tide comes in and the tide goes out, and the boats rise and fall with it. " * 6
CHARS = sorted(set(TEXT))


@dataclass
class Config:
    vocab: int = len(CHARS)
    context: int = 12
    width: int = 24
    heads: int = 3
    layers: int = 2
    dropout: float = 0.0
    fused_attention: bool = True


def encode(text):
    return torch.tensor([CHARS.index(c) for c in text], dtype=torch.long)


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.qkv = nn.Linear(config.width, 3 * config.width, bias=False)
        self.proj = nn.Linear(config.width, config.width)
        self.drop = nn.Dropout(config.dropout)
        self.register_buffer(
            "visible", torch.tril(torch.ones(config.context, config.context)), persistent=False
        )

    def forward(self, x):
        B, T, C = x.shape
        q, k, v = (
            t.view(B, T, self.config.heads, -1).transpose(1, 2) for t in self.qkv(x).split(C, dim=2)
        )
        if self.config.fused_attention:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
            scores = scores.masked_fill(self.visible[:T, :T] == 0, float("-inf"))
            y = self.drop(scores.softmax(dim=-1)) @ v
        return self.drop(self.proj(y.transpose(1, 2).contiguous().view(B, T, C)))


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(config.width), nn.LayerNorm(config.width)
        self.attention = Attention(config)
        self.mlp = nn.Sequential(
            nn.Linear(config.width, 2 * config.width),
            nn.GELU(),
            nn.Linear(2 * config.width, config.width),
            nn.Dropout(config.dropout),
        )

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.embed = nn.ModuleDict(
            {
                "token": nn.Embedding(config.vocab, config.width),
                "position": nn.Embedding(config.context, config.width),
            }
        )
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width)
        self.head = nn.Linear(config.width, config.vocab, bias=False)
        self.head.weight = self.embed.token.weight
        self.apply(self.initialise)

    @staticmethod
    def initialise(module):
        if isinstance(module, (nn.Linear, nn.Embedding)):
            nn.init.normal_(module.weight, mean=0.0, std=0.1)
        if getattr(module, "bias", None) is not None:
            nn.init.zeros_(module.bias)

    def forward(self, tokens):
        x = self.embed["token"](tokens) + self.embed["position"](
            torch.arange(tokens.size(1), device=tokens.device)
        )
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))

    @torch.no_grad()
    def generate(self, tokens, count, temperature=1.0, top_k=None):
        for _ in range(count):
            logits = self(tokens[:, -self.config.context :])[:, -1, :] / temperature
            if top_k is None:
                chosen = logits.argmax(-1, keepdim=True)
            else:
                best, _ = torch.topk(logits, top_k)
                logits[logits < best[:, [-1]]] = -float("inf")
                chosen = torch.multinomial(F.softmax(logits, dim=-1).cpu(), num_samples=1).to(
                    tokens.device
                )
            tokens = torch.cat((tokens, chosen), dim=1)
        return ["".join(CHARS[i] for i in row) for row in tokens.tolist()]


def train(config, device, steps, accumulate=1):
    corpus = encode(TEXT)
    model = GPT(config).to(device)
    optimizer = torch.optim.AdamW(
        [
            {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
            {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
        ],
        lr=1e-2,
        betas=(0.9, 0.95),
        eps=1e-6,
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 4, 0.55 + 0.45 * math.cos(math.pi * step / steps))
    )

    losses, norms = [], []
    for _ in range(steps):
        for _ in range(accumulate):
            starts = torch.randint(len(corpus) - config.context, (8,))
            windows = torch.stack([corpus[i : i + config.context + 1] for i in starts]).to(device)
            logits = model(windows[:, :-1])
            loss = F.cross_entropy(logits.view(-1, logits.size(-1)), windows[:, 1:].reshape(-1))
            (loss / accumulate).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad(set_to_none=True)
        losses.append(loss.item())
    return model.eval(), torch.tensor(losses), torch.stack(norms)


def case_train_and_generate(device):
    torch.manual_seed(11)
    model, losses, norms = train(Config(), device, steps=24, accumulate=2)
    prompts = torch.stack([encode("the t"), encode("boats")]).to(device)
    return {
        "losses": losses,
        "gradient norms": norms,
        "embedding": model.embed.token.weight,
        "logits": model(prompts)[:, -1],
        "greedy": model.generate(prompts, 14),
        "sampled": model.generate(prompts, 14, temperature=0.8, top_k=4),
        "still tied": model.head.weight is model.embed.token.weight,
        "parameters": [name for name, _ in model.named_parameters()],
        "saved": list(model.state_dict()),
    }


def case_written_out_attention_with_dropout():
    torch.manual_seed(12)
    model, losses, norms = train(Config(dropout=0.1, fused_attention=False), "cpu", steps=16)
    return losses, norms, model.norm.weight, model.generate(encode("and ")[None], 16, top_k=3)
