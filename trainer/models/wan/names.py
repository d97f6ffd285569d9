"""The names of Wan's layers in its own code, which are the only ones that ComfyUI knows."""

_RENAMED = {
    "attn1.to_": "self_attn.",
    "attn2.to_": "cross_attn.",
    "_attn.out.0": "_attn.o",
    "attn2.add_k_proj": "cross_attn.k_img",
    "attn2.add_v_proj": "cross_attn.v_img",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.image_embedder.ff.net.0.proj": "img_emb.proj.1",
    "condition_embedder.image_embedder.ff.net.2": "img_emb.proj.3",
    "condition_embedder.time_proj": "time_projection.1",
    "proj_out": "head.head",
}


def original_name(path: str) -> str:
    for ours, theirs in _RENAMED.items():
        path = path.replace(ours, theirs)
    return path
