"""The matrices and cache of each layer. Matrices have the checkpoint's names, which quantisation goes by."""

from typing import NamedTuple

from specrl.engine.costs.families import UNGATED, Config

MOST_LAYERS = 1000
FULL, WINDOWED, RECURRENT, DENSE, SPARSE = "full", "windowed", "recurrent", "dense", "sparse"
_KINDS = {
    **dict.fromkeys(("full_attention", "attention", "*"), FULL),
    **dict.fromkeys(("deepseek_sparse_attention", "indexed_attention"), FULL),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), WINDOWED),
    **dict.fromkeys(("linear_attention", "mamba", "M"), RECURRENT),
    **dict.fromkeys(("mlp", "-"), DENSE),
    **dict.fromkeys(("moe", "E"), SPARSE),
}
# These describe whole other layouts, so the keys that the usual one needs may be missing.
_OTHER_LAYOUTS = ("block_configs", "compress_ratios", "linear_attn_config", "hybrid_layer_pattern")


class Matrix(NamedTuple):
    name: str  # within its layer; a routed expert's has {} for the expert's number
    size: int
    copies: int = 1  # above 1 for routed experts


class Block(NamedTuple):
    """Attention, a recurrence or a feed-forward network. Most layers have two."""

    layer: int
    kind: str
    matrices: list[Matrix]
    kept: int = 0  # numbers: in the cache for a token, or in the state of a sequence
    pair_flops: int = 0  # for one token attending to one other
    cache_heads: int = 1
    index_bytes: int = 0  # cached for a token by a sparse-attention indexer
    replayed: int = 0  # numbers of a token from which a gated delta net's state can be advanced later


def _within(module: str, **sizes: int) -> list[Matrix]:
    return [Matrix(f"{module}.{name}", size) for name, size in sizes.items() if size]


def _latent_attention(config: Config, layer: int, kind: str) -> Block:
    """All heads share one compressed vector, as in DeepSeek-V3."""
    count = config.count
    config.pass_over("head_dim", "num_key_value_heads")
    hidden, heads, latent = count("hidden_size"), count("num_attention_heads"), count("kv_lora_rank")
    rotated, plain, value = count("qk_rope_head_dim"), count("qk_nope_head_dim"), count("v_head_dim")
    query, rank = heads * (rotated + plain), count("q_lora_rank", 0)
    matrices = _within(
        "self_attn",
        q_proj=0 if rank else hidden * query,
        q_a_proj=hidden * rank,
        q_b_proj=rank * query,
        kv_a_proj_with_mqa=hidden * (latent + rotated),
        kv_b_proj=latent * heads * (plain + value),
        o_proj=heads * value * hidden,
    )
    indexers = config.for_each_layer("indexer_types", layer + 1)
    index_bytes = 0
    if (width := count("index_head_dim", 0)) and indexers[-1:] != ["shared"]:
        index_heads = count("index_n_heads")
        sizes = {
            "wq_b": rank * index_heads * width,
            "wk": hidden * width,
            "weights_proj": hidden * index_heads,
        }
        matrices += _within("self_attn.indexer", **sizes)
        index_bytes = width + 4  # an 8-bit key and its scale
    return Block(layer, kind, matrices, latent + rotated, 2 * heads * (2 * latent + rotated), 1, index_bytes)


def _attention(config: Config, layer: int, kind: str) -> Block:
    count = config.count
    if count("kv_lora_rank", 0):
        return _latent_attention(config, layer, kind)
    hidden, heads = count("hidden_size"), count("num_attention_heads")
    width, cache_heads = count("head_dim", 0) or hidden // heads, count("num_key_value_heads", 0) or heads
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        cache_heads = 1
    has_values = True
    if kind == FULL and config.family.startswith("gemma4"):  # its global layers have heads of their own
        width, global_heads = count("global_head_dim", 512), count("num_global_key_value_heads", cache_heads)
        if config.get("attention_k_eq_v"):  # one matrix gives both, but both are cached
            has_values, cache_heads = False, global_heads
    changes = {int(key): value for key, value in config.get("per_layer_config", {}).items()}.get(layer, {})
    if unknown := sorted(changes.keys() - {"head_dim", "num_key_value_heads"}):
        raise ValueError(f"in its per_layer_config, {unknown[0]} cannot be priced")
    width, cache_heads = changes.get("head_dim", width), changes.get("num_key_value_heads", cache_heads)
    matrices = _within(
        "self_attn",
        q_proj=hidden * heads * width * (2 if config.get("attn_output_gate") else 1),
        k_proj=hidden * cache_heads * width,
        v_proj=hidden * cache_heads * width * has_values,
        o_proj=hidden * heads * width,
    )
    return Block(layer, kind, matrices, 2 * cache_heads * width, 4 * heads * width, cache_heads)


def _recurrence(config: Config, layer: int) -> Block:
    count, hidden, replayed = config.count, config.count("hidden_size"), 0
    if heads := count("linear_num_value_heads", 0):  # a gated delta net
        inner, state = heads * count("linear_value_head_dim"), count("linear_key_head_dim")
        keys = count("linear_num_key_heads") * state
        sizes = {"in_proj_qkv": 2 * keys + inner, "in_proj_z": inner, "in_proj_a": heads, "in_proj_b": heads}
        module, replayed = "linear_attn", sum(sizes.values()) - inner
    elif heads := count("mamba_num_heads", 0):  # Mamba-2
        inner, state = heads * count("mamba_head_dim"), count("ssm_state_size")
        module, sizes = "mamba", {"in_proj": 2 * inner + 2 * count("n_groups") * state + heads}
    elif not config.get("mamba_d_state"):
        raise ValueError("the recurrent layers in its layer_types are of a kind that cannot be priced")
    else:
        inner, state = count("mamba_expand") * hidden, count("mamba_d_state")
        module, sizes = "mamba", {"in_proj": 2 * inner}
    matrices = _within(
        module, **{name: hidden * size for name, size in sizes.items()}, out_proj=hidden * inner
    )
    return Block(layer, RECURRENT, matrices, inner * state, replayed=replayed)


def _network(config: Config, module: str, size: int) -> list[Matrix]:
    return _within(module, gate_proj=size * (config.family not in UNGATED), up_proj=size, down_proj=size)


def _feed_forward(config: Config, layer: int, kind: str) -> Block:
    count, hidden = config.count, config.count("hidden_size")
    width = count("intermediate_size", 4 * hidden)
    dense = _network(config, "mlp", hidden * count("intermediate_size_mlp", width))
    if kind == DENSE:
        return Block(layer, kind, dense)
    experts, width = count("num_experts"), count("moe_intermediate_size", width)
    latent = count("moe_latent_size", 0)  # experts may work on a narrower copy of the hidden state
    always = count("shared_expert_intermediate_size", count("n_shared_experts", 0) * width)
    routed = _network(config, "mlp.experts.{}", (latent or hidden) * width)
    matrices = [
        *(matrix._replace(copies=experts) for matrix in routed),
        *_network(config, "mlp.shared_experts", hidden * always),
        *_within(
            "mlp", gate=hidden * experts, fc1_latent_proj=hidden * latent, fc2_latent_proj=hidden * latent
        ),
        *(dense if config.get("enable_moe_block") else []),  # Gemma 4 keeps its dense network too
    ]
    return Block(layer, kind, matrices)


def _mixer_kinds(config: Config) -> list[str]:
    count = config.count
    window, period = count("sliding_window", 0), count("sliding_window_pattern", 0)
    interval, uses_window = count("full_attention_interval", 0), config.get("use_sliding_window", True)
    jamba_period, offset = count("attn_layer_period", 0), count("attn_layer_offset", 0)
    for key in ("layer_types", "hybrid_override_pattern"):
        if named := config.get(key):
            config.pass_over("hybrid_override_pattern")
            if unknown := sorted(set(named) - _KINDS.keys()):
                raise ValueError(f"in its {key}, layers of the kind {unknown[0]} cannot be priced")
            if len(named) < (stated := count("num_hidden_layers", 0) or len(named)):
                raise ValueError(f"its {key} lists {len(named)} of its {stated} layers")
            return [_KINDS[name] for name in named[:stated]]
    layers = range(count("num_hidden_layers"))
    if interval:
        return [RECURRENT if (layer + 1) % interval else FULL for layer in layers]
    if jamba_period:
        return [FULL if layer % jamba_period == offset else RECURRENT for layer in layers]
    if not (uses_window and window):
        return [FULL for _ in layers]
    if period:
        return [WINDOWED if (layer + 1) % period else FULL for layer in layers]
    return [WINDOWED if layer >= count("max_window_layers", 0) else FULL for layer in layers]


def _feed_forward_kinds(config: Config, layers: int) -> list[str]:
    count = config.count
    first, dense_layers = count("first_k_dense_replace", 0), config.get("mlp_only_layers", ())
    step = max(1, count("decoder_sparse_step", 1), count("interleave_moe_layer_step", 1))
    period, offset = count("expert_layer_period", 1), count("expert_layer_offset", 0)
    sparse_layers = config.get("moe_layers")
    flags = config.for_each_layer("moe_layer_freq", layers)
    frequency = 1 if flags else count("moe_layer_freq", 1)
    if named := config.for_each_layer("mlp_layer_types", layers):
        if unknown := sorted(set(named) - {DENSE, SPARSE}):
            raise ValueError(f"in its mlp_layer_types, layers of the kind {unknown[0]} cannot be priced")
        return named
    if count("num_experts", 0) < 2:
        config.pass_over("num_experts_per_tok", "moe_intermediate_size")
        return [DENSE] * layers

    def is_sparse(layer: int) -> bool:
        if flags or sparse_layers is not None:
            return bool(flags[layer]) if flags else layer in sparse_layers
        is_due = (layer + 1) % step == 0 and layer % period == offset and layer % frequency == 0
        return is_due and layer >= first and layer not in dense_layers

    return [SPARSE if is_sparse(layer) else DENSE for layer in range(layers)]


def _block(config: Config, layer: int, kind: str) -> Block:
    if kind in (DENSE, SPARSE):
        return _feed_forward(config, layer, kind)
    return _recurrence(config, layer) if kind == RECURRENT else _attention(config, layer, kind)


def blocks_of(config: Config) -> list[Block]:
    """In order, without norms, biases and short convolutions."""
    if key := next(filter(config.get, _OTHER_LAYOUTS), None):
        raise ValueError(f"the layers that its {key} describes cannot be priced")
    if (layers := config.count("num_hidden_layers", 0)) > MOST_LAYERS:
        raise ValueError(f"its num_hidden_layers is {layers}")
    if config.get("per_layer_config") and not config.family.startswith("gemma4"):
        raise ValueError("the layers that its per_layer_config describes cannot be priced")
    kinds = _mixer_kinds(config)
    if config.family == "nemotron_h":  # each of its layers is one block
        config.pass_over("moe_intermediate_size", "shared_expert_intermediate_size", "n_shared_experts")
        config.pass_over("num_experts", "num_experts_per_tok")
        return [_block(config, layer, kind) for layer, kind in enumerate(kinds)]
    if {DENSE, SPARSE} & set(kinds):
        raise ValueError("its layer_types or hybrid_override_pattern can be priced only for nemotron_h")
    if config.get("hidden_size_per_layer_input"):
        raise ValueError("the embeddings that its hidden_size_per_layer_input describes cannot be priced")
    config.pass_over("vocab_size_per_layer_input")
    if set(config.get("attn_type_list", ())) - {1}:  # MiniMax marks full attention with 1
        raise ValueError("the linear attention in its attn_type_list cannot be priced")
    if config.count("word_embed_proj_dim", 0) not in (0, config.count("hidden_size")):
        raise ValueError("its word_embed_proj_dim, which is not its hidden_size, cannot be priced")
    pairs = zip(kinds, _feed_forward_kinds(config, len(kinds)), strict=True)
    return [_block(config, layer, kind) for layer, pair in enumerate(pairs) for kind in pair]
