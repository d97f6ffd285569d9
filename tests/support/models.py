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
    return CLIPTextConfig(projection_dim=16, **sizes | tokens | settings)


def autoencoder(**settings):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    return AutoencoderKL(block_out_channels=[8, 8, 8], norm_num_groups=4, **blocks | settings)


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
