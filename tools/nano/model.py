"""K3.1's text model in PyTorch, on weights that bear the checkpoint's names."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from make_checkpoint import plan
from torch import Tensor
from torch.nn import functional

from nano import mxfp4
from nano.config import HEAD, SPECIALS, TEXT
from nano.optimizer import Weights

CHUNK = 32  # Decay over half a chunk is at least e^-80, which a float holds.
ROOT = "language_model."
EMBEDDING = "model.embed_tokens.weight"
EPS, LATENT_EPS = TEXT["rms_norm_eps"], 1e-6
KDA, DSA = TEXT["linear_attn_config"], TEXT["dsa_config"]
LAYERS, EXPERTS = TEXT["num_hidden_layers"], TEXT["num_experts"]
HEAD_SCALE = 0.25  # The head is the embedding times this, so that copying one token teaches copying all.


def initial_weights() -> Weights:
    weights = {}
    for stored in (tensor for shard in plan(TEXT) for tensor in shard):
        name, shape = stored.name.removeprefix(ROOT), stored.shape
        if name.endswith("_packed"):
            name, shape = name.removesuffix("_packed"), (shape[0], 2 * shape[1])
        if name.endswith(("_scale", "lm_head.weight")):
            continue
        if name.endswith("norm.weight"):
            weights[name] = torch.ones(shape)
        elif name.endswith("dt_bias"):
            weights[name] = torch.empty(shape).uniform_(-7, -1)
        elif name.endswith(("bias", "A_log", "res_proj.weight")):
            weights[name] = torch.zeros(shape)
        else:
            writes_stream = name.endswith(("o_proj.weight", "down_proj.weight", "expert_up_proj.weight"))
            deviation = 0.5 if name == EMBEDDING else shape[-1] ** -0.5 * (0.3 if writes_stream else 1)
            weights[name] = torch.randn(shape) * deviation
    return {name: weight.requires_grad_("correction_bias" not in name) for name, weight in weights.items()}


def unit_rms(x: Tensor, eps: float = EPS) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)


def situ(gate: Tensor, up: Tensor) -> Tensor:
    first, second = TEXT["activation_situ_beta"], TEXT["activation_situ_linear_beta"]
    return torch.tanh(gate / first) * torch.sigmoid(gate) * torch.tanh(up / second) * (first * second)


def mix(entries: list[Tensor], direction: Tensor) -> Tensor:
    """Attention residuals: the normalised softmax mixture of the finished blocks and the running sum."""
    shares = torch.stack([(unit_rms(entry) * direction).sum(-1, keepdim=True) for entry in entries]).softmax(0)
    return unit_rms(sum(share * entry for share, entry in zip(shares, entries, strict=True)))


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """KDA's recurrence, a chunk at a time. Inputs are [chunks, sequences, CHUNK, HEAD], and beta's last size is 1."""
    total = g.cumsum(2)
    middle, end = total[:, :, CHUNK // 2 - 1, None].detach(), total[:, :, -1:]
    fade, fade_from_start = (total - middle).exp(), total.exp()
    earlier, weighted = (k * (middle - total).exp()).mT, k * beta
    overlap, reads = (weighted * fade) @ earlier, ((q * fade) @ earlier).tril()
    inverse = torch.linalg.solve_triangular(overlap.tril(-1), torch.eye(CHUNK), upper=False, unitriangular=True)
    steps = inverse @ (v * beta), inverse @ (weighted * fade_from_start), (k * (end - total).exp()).mT, end.exp().mT
    states, updates = [], []
    for values, keys, written, kept in zip(*steps, strict=True):
        states.append(state)
        updates.append(torch.baddbmm(values, keys, state, alpha=-1))
        state = torch.baddbmm(state * kept, written, updates[-1])
    return (q * fade_from_start) @ torch.stack(states) + reads @ torch.stack(updates), state


@dataclass
class Pass:
    """One forward pass over a batch, which may be fed in parts whose lengths are multiples of CHUNK."""

    weights: Weights
    as_served: bool  # With the experts rounded to MXFP4 and the indexer choosing keys.
    past: dict[str, Tensor] = field(default_factory=dict)
    indexer_losses: list[Tensor] = field(default_factory=list)
    expert_loads: dict[str, Tensor] = field(default_factory=dict)

    def weight(self, name: str) -> Tensor:
        return self.weights[name + ".weight"]

    def linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight(name))

    def remember(self, name: str, rows: Tensor) -> Tensor:
        self.past[name] = torch.cat([self.past[name], rows], 1) if name in self.past else rows
        return self.past[name]

    def branch(self, sequences: Tensor) -> None:
        """Goes on with a batch whose sequences each continue one of those so far."""
        self.past = {name: value[sequences] for name, value in self.past.items()}

    def convolve(self, name: str, x: Tensor) -> Tensor:
        taps, raw = self.weight(name + "_conv1d")[:, 0].T.contiguous(), self.linear(name + "_proj", x)
        window = torch.cat([self.past.get(name, torch.zeros_like(raw[:, : len(taps) - 1])), raw], 1)
        self.past[name] = raw[:, 1 - len(taps) :]
        return functional.silu(sum(window[:, i : i + x.shape[1]] * tap for i, tap in enumerate(taps)))

    def kda(self, at: str, x: Tensor) -> Tensor:
        (count, length, _), heads = x.shape, KDA["num_heads"]

        def chunks(z: Tensor) -> Tensor:
            return z.reshape(count, length // CHUNK, CHUNK, heads, -1).permute(1, 0, 3, 2, 4).flatten(1, 2)

        q, k, v = (chunks(self.convolve(at + name, x)) for name in "qkv")
        rate = self.weights[at + "A_log"][:heads].exp().repeat_interleave(HEAD)
        forget = self.linear(at + "f_b_proj", self.linear(at + "f_a_proj", x)) + self.weights[at + "dt_bias"]
        g = chunks(KDA["gate_lower_bound"] * torch.sigmoid(rate * forget))
        beta = chunks(self.linear(at + "b_proj", x).sigmoid())
        state = self.past[at].flatten(0, 1) if at in self.past else torch.zeros(count * heads, HEAD, HEAD)
        q, k = unit_rms(q, 1e-6 / HEAD) / HEAD, unit_rms(k, 1e-6 / HEAD) * HEAD**-0.5
        out, state = delta_rule(q, k, v, g, beta, state)
        self.past[at] = state.unflatten(0, (count, heads))
        out = (unit_rms(out) * self.weight(at + "o_norm")).unflatten(1, (count, heads)).permute(1, 0, 3, 2, 4)
        return self.linear(at + "o_proj", out.reshape(count, length, -1) * self.linear(at + "g_proj", x).sigmoid())

    def select(self, at: str, x: Tensor, query: Tensor, q: Tensor, k: Tensor, visible: Tensor) -> Tensor:
        """Narrows `visible` to the indexer's choice. The indexer learns to rank keys as full attention weighs them."""
        key = self.linear(at + "wk", x)
        key = functional.layer_norm(key, (HEAD,), self.weight(at + "k_norm"), self.weights[at + "k_norm.bias"], EPS)
        keys = self.remember(at, key)
        probes, shares = self.linear(at + "wq_b", query).unflatten(-1, (-1, HEAD)), self.linear(at + "weights_proj", x)

        def scores(rows: slice | Tensor) -> Tensor:
            dots = torch.einsum("btje,bse->btjs", probes[:, rows], keys).relu()
            weighted = (shares[:, rows, None] @ dots)[:, :, 0] * (DSA["index_num_heads"] * HEAD) ** -0.5
            return weighted.masked_fill(~visible[:, rows], -1e9)

        if torch.is_grad_enabled():
            rows = torch.randperm(x.shape[1])[:CHUNK]
            attention = (q[:, :, rows] @ k.mT * q.shape[-1] ** -0.5).masked_fill(~visible[:, None, rows], -1e9)
            target = attention.softmax(-1).mean(1)
            self.indexer_losses.append(functional.cross_entropy(scores(rows).flatten(0, 1), target.flatten(0, 1)))
        if not self.as_served or keys.shape[1] <= DSA["index_topk"]:
            return visible
        with torch.no_grad():
            lateness = 1e-30 * torch.arange(keys.shape[1])  # Scores tie at zero, and then the earlier key wins.
            chosen = (scores(slice(None)) - lateness).topk(DSA["index_topk"], sorted=False).indices
        return visible & torch.zeros_like(visible).scatter_(-1, chosen, True)

    def mla(self, at: str, x: Tensor, visible: Tensor) -> Tensor:
        heads, rank, plain = TEXT["num_attention_heads"], TEXT["kv_lora_rank"], TEXT["qk_nope_head_dim"]
        query = unit_rms(self.linear(at + "q_a_proj", x), LATENT_EPS) * self.weight(at + "q_a_layernorm")
        q = self.linear(at + "q_b_proj", query).unflatten(-1, (heads, -1)).transpose(1, 2)
        latent, shared = self.linear(at + "kv_a_proj_with_mqa", x).tensor_split([rank], -1)
        latent = unit_rms(latent, LATENT_EPS) * self.weight(at + "kv_a_layernorm")
        k, v = self.linear(at + "kv_b_proj", latent).unflatten(-1, (heads, -1)).tensor_split([plain], -1)
        k = torch.cat([k, shared[:, :, None].expand(-1, -1, heads, -1)], -1)
        k, v = self.remember(at + "k", k).transpose(1, 2), self.remember(at + "v", v).transpose(1, 2)
        visible = self.select(at + "indexer.", x.detach(), query.detach(), q.detach(), k.detach(), visible)
        out = functional.scaled_dot_product_attention(q, k, v, visible[:, None]).transpose(1, 2).flatten(2)
        return self.linear(at + "o_proj", out * self.linear(at + "g_proj", x).sigmoid())

    def mlp(self, at: str, x: Tensor) -> Tensor:
        return self.linear(at + "down_proj", situ(self.linear(at + "gate_proj", x), self.linear(at + "up_proj", x)))

    def moe(self, at: str, x: Tensor) -> Tensor:
        """The experts are so small that it is quickest to run them all, and weigh the unchosen by zero."""

        def joined(matrix: str, axis: int) -> Tensor:
            whole = torch.cat([self.weight(f"{at}experts.{expert}.{matrix}") for expert in range(EXPERTS)], axis)
            return (whole + (mxfp4.rounded(whole.detach()) - whole).detach() if self.as_served else whole).T

        scores, bias = self.linear(at + "gate", x).sigmoid(), at + "gate.e_score_correction_bias"
        chosen = (scores + self.weights[bias]).topk(TEXT["num_experts_per_token"]).indices
        used = torch.zeros_like(scores).scatter_(-1, chosen, 1)
        self.expert_loads[bias] = used.flatten(0, -2).mean(0)
        shares = functional.normalize(scores * used, p=1, dim=-1, eps=1e-20)
        z = self.linear(at + "routed_expert_down_proj", x)
        inner = situ(z @ joined("w1", 0), z @ joined("w3", 0)).unflatten(-1, (EXPERTS, -1)) * shares[..., None]
        routed = unit_rms(inner.flatten(-2) @ joined("w2", 1)) * self.weight(at + "routed_expert_norm")
        return self.linear(at + "routed_expert_up_proj", routed) + self.mlp(at + "shared_experts.", x)

    def read(self, mixer: str, norm: str, entries: list[Tensor]) -> Tensor:
        direction = self.weight(mixer + "_res_proj")[0] * self.weight(mixer + "_res_norm")
        return (mix(entries, direction) if entries[1:] else unit_rms(entries[0])) * self.weight(norm)

    def logits(self, ids: Tensor, images: Tensor | None, wanted: Tensor) -> Tensor:
        """Feeds [sequences, positions] ids, and returns a row for each position where `wanted` is true."""
        run, saved = functional.embedding(ids, self.weights[EMBEDDING]), list[Tensor]()
        if images is not None:
            run = run.index_put((ids == SPECIALS["<|media_pad|>"],), images)
        real = ids != SPECIALS["[PAD]"]
        keys = self.remember("real", real)
        distance = torch.arange(keys.shape[1])[-ids.shape[1] :, None] - torch.arange(keys.shape[1])
        visible = (keys[:, None] & (distance > 0)) | (distance == 0)
        for layer in range(LAYERS):
            at = f"model.layers.{layer}."
            x = self.read(at + "self_attention", at + "input_layernorm", [*saved, run])
            if layer + 1 in KDA["kda_layers"]:
                attended = self.kda(at + "self_attn.", x * real[..., None])
            else:
                attended = self.mla(at + "self_attn.", x, visible)
            saved, run = (saved, run + attended) if layer % TEXT["attn_res_block_size"] else ([*saved, run], attended)
            if layer == LAYERS - 1:
                saved, run = [entry[wanted] for entry in saved], run[wanted]
            x = self.read(at + "mlp", at + "post_attention_layernorm", [*saved, run])
            run = run + (self.moe(at + "block_sparse_moe.", x) if layer else self.mlp(at + "mlp.", x))
        return self.read("model.output_attn", "model.norm", [*saved, run]) * HEAD_SCALE @ self.weights[EMBEDDING].T
