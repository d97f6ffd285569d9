"""The real model classes at a size that trains in milliseconds."""

import json
import string

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def text_tokenizer(template=CHAT_TEMPLATE):
    """One token a character. It adds a start token, and pads with the end token."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    special = ["<s>", "</s>", "<unk>", "<|user|>", "<|assistant|>", "<|system|>"]
    core = Tokenizer(models.WordLevel({token: at for at, token in enumerate([*special, *string.printable])}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    core.decoder = decoders.Fuse()
    core.add_special_tokens(special)
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **names)


def language_model(folder, kind="llama", template=CHAT_TEMPLATE, **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = text_tokenizer(template)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 512}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = AutoConfig.for_model(kind, initializer_range=0.2, **sizes | tokens | settings)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def clip_tokenizer():
    from transformers import CLIPTokenizer

    letters = string.ascii_lowercase + string.digits + ",."
    tokens = ["<|startoftext|>", "!", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    return CLIPTokenizer(vocab={token: at for at, token in enumerate(tokens)}, merges=[], model_max_length=77)


def clip_config(**settings):
    from transformers import CLIPTextConfig

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    tokens = {"vocab_size": 100, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 2}
    return CLIPTextConfig(**sizes | tokens | settings)


def autoencoder(**settings):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    return AutoencoderKL(**{"block_out_channels": [8, 8, 8], "norm_num_groups": 4} | blocks | settings)


def unet(**settings):
    from diffusers import UNet2DConditionModel

    small = {
        "sample_size": 8,
        "block_out_channels": (16, 32),
        "layers_per_block": 1,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "cross_attention_dim": 16,
        "attention_head_dim": 2,
        "norm_num_groups": 4,
    }
    return UNet2DConditionModel(**small | settings)


def noise_schedule(prediction="epsilon"):
    from diffusers import DDIMScheduler

    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    return DDIMScheduler(**betas, clip_sample=False, steps_offset=1, prediction_type=prediction)


def stable_diffusion(folder, prediction="epsilon", **settings):
    import torch
    from diffusers import StableDiffusionPipeline
    from transformers import CLIPTextModel

    torch.manual_seed(0)
    parts = (autoencoder(), CLIPTextModel(clip_config()), clip_tokenizer(), unet(**settings))
    pipeline = StableDiffusionPipeline(*parts, noise_schedule(prediction), None, None, requires_safety_checker=False)
    pipeline.save_pretrained(folder)
    return folder


def sdxl(folder, **settings):
    import torch
    from diffusers import StableDiffusionXLPipeline
    from transformers import CLIPTextModel, CLIPTextModelWithProjection

    torch.manual_seed(0)
    added = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 72,
    }
    denoiser = unet(cross_attention_dim=40, use_linear_projection=True, **added | settings)
    encoders = CLIPTextModel(clip_config()), CLIPTextModelWithProjection(clip_config(hidden_size=24, projection_dim=24))
    parts = (
        autoencoder(scaling_factor=0.13),
        *encoders,
        clip_tokenizer(),
        clip_tokenizer(),
        denoiser,
        noise_schedule(),
    )
    StableDiffusionXLPipeline(*parts, add_watermarker=False).save_pretrained(folder)
    return folder


def flow_schedule(**settings):
    from diffusers import FlowMatchEulerDiscreteScheduler

    return FlowMatchEulerDiscreteScheduler(**{"use_dynamic_shifting": True} | settings)


def flux(folder, **settings):
    import torch
    from diffusers import FluxPipeline, FluxTransformer2DModel
    from transformers import CLIPTextModel, T5Config, T5EncoderModel

    torch.manual_seed(0)
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    inputs = {"in_channels": 16, "joint_attention_dim": 16, "pooled_projection_dim": 16, "axes_dims_rope": (4, 6, 6)}
    denoiser = FluxTransformer2DModel(guidance_embeds=True, **sizes | inputs | settings)
    t5 = T5EncoderModel(T5Config(vocab_size=110, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2))
    encoders = (CLIPTextModel(clip_config()), clip_tokenizer(), t5, text_tokenizer())
    FluxPipeline(flow_schedule(), autoencoder(shift_factor=0.1), *encoders, denoiser).save_pretrained(folder)
    return folder


QWEN_SIZES = {"vocab_size": 110, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
QWEN_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1}


def qwen_image(folder):
    import torch
    from diffusers import AutoencoderKLQwenImage, QwenImagePipeline, QwenImageTransformer2DModel
    from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    denoiser = QwenImageTransformer2DModel(in_channels=16, out_channels=4, joint_attention_dim=16, **sizes)
    ranges = {"latents_mean": [0.1, 0.2, -0.1, 0.0], "latents_std": [1.5, 0.5, 1.0, 2.0]}
    vae = AutoencoderKLQwenImage(8, 4, [1, 1, 1], 1, temperal_downsample=[False, True], **ranges)
    text = QWEN_SIZES | {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    encoder = Qwen2_5_VLForConditionalGeneration(Qwen2_5_VLConfig(text_config=text, vision_config=vision))
    QwenImagePipeline(flow_schedule(), vae, encoder, text_tokenizer(), denoiser).save_pretrained(folder)
    return folder


def z_image(folder):
    import torch
    from diffusers import ZImagePipeline, ZImageTransformer2DModel
    from transformers import Qwen3Config, Qwen3Model

    torch.manual_seed(0)
    sizes = {"dim": 32, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "axes_dims": [4, 6, 6]}
    denoiser = ZImageTransformer2DModel(in_channels=4, cap_feat_dim=16, **sizes)
    for token in (denoiser.x_pad_token, denoiser.cap_pad_token):
        torch.nn.init.normal_(token)
    parts = (
        autoencoder(shift_factor=0.1),
        Qwen3Model(Qwen3Config(**QWEN_SIZES, head_dim=8)),
        text_tokenizer(),
        denoiser,
    )
    ZImagePipeline(flow_schedule(use_dynamic_shifting=False, shift=3.0), *parts).save_pretrained(folder)
    return folder


IMAGE_MODELS = {
    "sd": stable_diffusion,
    "sd_v": lambda folder: stable_diffusion(folder, "v_prediction", use_linear_projection=True),
    "sdxl": sdxl,
    "flux": flux,
    "qwen_image": qwen_image,
    "z_image": z_image,
}


def sums(count):
    """Rows of unequal length."""
    return [{"question": f"{'so ' * (n % 4)}what is {n} + {n}?", "answer": f"It is {2 * n}."} for n in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_photos(folder, sizes=((48, 48), (80, 40), (40, 80), (48, 48), (80, 40))):
    from PIL import Image

    folder.mkdir(parents=True, exist_ok=True)
    for index, size in enumerate(sizes):
        shape = Image.effect_mandelbrot(size, (-2, -1, index / 4, 1), 20)
        Image.merge("RGB", [shape, shape.rotate(90), Image.new("L", size, 40 * index % 256)]).save(
            folder / f"{index}.png"
        )
        (folder / f"{index}.txt").write_text(f"shape {index}, bright, flat")
    return folder


def as_messages(rows):
    roles = {"question": "user", "answer": "assistant"}
    return [{"messages": [{"role": role, "content": row[key]} for key, role in roles.items()]} for row in rows]


def small_job(model, source):
    return {
        "model": {"name": str(model)},
        "data": {"source": str(source)},
        "lora": {"rank": 4, "alpha": 8, "dropout": 0.1},
        "train": {"steps": 12, "batch_size": 2, "learning_rate": 0.01, "schedule": "cosine", "warmup_steps": 2},
        "checkpoint": {"every_steps": 1},
        "heartbeat": {"every_seconds": 0.5},
        "host": {"min_speed_ratio": 0, "device": "cpu"},  # tests share their cores, so speeds mean nothing
    }
