"""More architectures at toy sizes. `python tests/architectures.py` prints the results for docs/models.md."""

import copy
import importlib
import sys
import warnings

import torch
import torchvision
import transformers as hf
from oracle import assert_same, assert_same_kernels, conversions, eager, observed
from tabulate import tabulate
from torch.utils._pytree import tree_map_only
from toy_models import text

import amp_fx

SIZES = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=4, intermediate_size=32)
DECODER = dict(vocab_size=99, num_key_value_heads=2, pad_token_id=0, **SIZES)
SEQ2SEQ = dict(
    d_model=32,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=4,
    decoder_attention_heads=4,
    encoder_ffn_dim=32,
    decoder_ffn_dim=32,
)
AUDIO = dict(
    conv_dim=(8, 8),
    conv_stride=(4, 4),
    conv_kernel=(4, 4),
    num_conv_pos_embeddings=4,
    num_conv_pos_embedding_groups=2,
    mask_time_prob=0.0,
    layerdrop=0.0,
    **SIZES,
)


def pixels(size=32):
    return {"pixel_values": torch.randn(2, 3, size, size)}


def from_transformers(kind, config, inputs=text, **options):
    return kind, lambda: (hf.AutoModel.from_config(getattr(hf, config)(**options)), (), inputs())


def from_timm(name, size=32, **options):
    return "image", lambda: (
        importlib.import_module("timm").create_model(name, num_classes=4, **options),
        (torch.randn(2, 3, size, size),),
        {},
    )


def from_torchvision(build, size=32):
    return "image", lambda: (build(), (torch.randn(2, 3, size, size),), {})


def from_diffusers(kind, inputs, **options):
    return "diffusion", lambda: (
        getattr(importlib.import_module("diffusers"), kind)(**options),
        (torch.randn(2, 4, 8, 8),),
        inputs(),
    )


def detector():
    backbone = torch.nn.Conv2d(3, 32, 8, 8)
    backbone.out_channels = 32
    anchors = torchvision.models.detection.anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
    options = dict(min_size=32, max_size=32, anchor_generator=anchors, score_thresh=0.0, topk_candidates=8)
    return (torchvision.models.detection.RetinaNet(backbone, 2, **options).eval(), ([torch.rand(3, 32, 32)],), {})


def with_decoder_ids():
    return text() | {"decoder_input_ids": torch.randint(3, 90, (2, 4))}


def waves():
    return {"input_values": torch.randn(2, 128)}


vision = torchvision.models
ARCHITECTURES = {
    "RoBERTa": from_transformers("encoder", "RobertaConfig", vocab_size=99, **SIZES),
    "DistilBERT": from_transformers(
        "encoder", "DistilBertConfig", vocab_size=99, dim=32, n_layers=1, n_heads=4, hidden_dim=32
    ),
    "ALBERT": from_transformers(
        "encoder", "AlbertConfig", vocab_size=99, embedding_size=16, **SIZES | {"num_hidden_layers": 3}
    ),
    "DeBERTa v2": from_transformers(
        "encoder", "DebertaV2Config", vocab_size=99, relative_attention=True, pos_att_type=["c2p"], **SIZES
    ),
    "MPNet": from_transformers("encoder", "MPNetConfig", vocab_size=99, **SIZES),
    "GPT-NeoX": from_transformers("decoder", "GPTNeoXConfig", vocab_size=99, **SIZES),
    "OPT": from_transformers(
        "decoder", "OPTConfig", vocab_size=99, hidden_size=32, num_hidden_layers=1, num_attention_heads=4, ffn_dim=32
    ),
    "BLOOM": from_transformers("decoder", "BloomConfig", vocab_size=99, hidden_size=32, n_layer=1, n_head=4),
    "Falcon": from_transformers(
        "decoder", "FalconConfig", vocab_size=99, hidden_size=32, num_hidden_layers=1, num_attention_heads=4
    ),
    "Mistral": from_transformers("decoder", "MistralConfig", sliding_window=4, **DECODER),
    "Qwen3": from_transformers("decoder", "Qwen3Config", head_dim=8, **DECODER),
    "Gemma 2": from_transformers("decoder", "Gemma2Config", head_dim=8, **DECODER),
    "Phi-3": from_transformers("decoder", "Phi3Config", **DECODER),
    "BART": from_transformers("encoder-decoder", "BartConfig", with_decoder_ids, vocab_size=99, **SEQ2SEQ),
    "Mixtral": from_transformers("mixture of experts", "MixtralConfig", num_local_experts=4, **DECODER),
    "Qwen2-MoE": from_transformers(
        "mixture of experts",
        "Qwen2MoeConfig",
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
        **DECODER,
    ),
    "Mamba": from_transformers(
        "state space", "MambaConfig", vocab_size=99, hidden_size=16, state_size=4, num_hidden_layers=1
    ),
    "Mamba-2": from_transformers(
        "state space",
        "Mamba2Config",
        vocab_size=99,
        hidden_size=16,
        state_size=4,
        num_hidden_layers=1,
        num_heads=4,
        head_dim=8,
        n_groups=1,
        chunk_size=4,
    ),
    "wav2vec 2.0": from_transformers("audio", "Wav2Vec2Config", waves, **AUDIO),
    "HuBERT": from_transformers("audio", "HubertConfig", waves, **AUDIO),
    "AST": from_transformers(
        "audio", "ASTConfig", lambda: {"input_values": torch.randn(2, 32, 32)}, max_length=32, num_mel_bins=32, **SIZES
    ),
    "CLIP": from_transformers(
        "image and text",
        "CLIPConfig",
        lambda: text() | pixels(),
        text_config=dict(vocab_size=99, **SIZES),
        vision_config=dict(image_size=32, patch_size=16, **SIZES),
    ),
    "DINOv2": from_transformers(
        "image",
        "Dinov2Config",
        pixels,
        image_size=16,
        patch_size=8,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
    ),
    "SegFormer": from_transformers(
        "image",
        "SegformerConfig",
        pixels,
        num_encoder_blocks=1,
        depths=[1],
        sr_ratios=[2],
        hidden_sizes=[16],
        patch_sizes=[7],
        strides=[4],
        num_attention_heads=[2],
        mlp_ratios=[2],
    ),
    "YOLOS": from_transformers(
        "detection", "YolosConfig", pixels, image_size=[32, 32], num_detection_tokens=4, **SIZES
    ),
    "RetinaNet (torchvision)": ("detection", detector),
    "SqueezeNet (torchvision)": from_torchvision(lambda: vision.squeezenet1_1(num_classes=4)),
    "DenseNet (torchvision)": from_torchvision(lambda: vision.DenseNet(4, (2, 2), 8, num_classes=4)),
    "ShuffleNet v2 (torchvision)": from_torchvision(lambda: vision.ShuffleNetV2([1, 2, 1], [8, 8, 16, 16, 16], 4)),
    "Swin (torchvision)": from_torchvision(lambda: vision.SwinTransformer([4, 4], 8, [2], [2], [4, 4], num_classes=4)),
    "ConvNeXt (timm)": from_timm("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
    "EfficientNet (timm)": from_timm("test_efficientnet"),
    "NFNet (timm)": from_timm("test_nfnet"),
    "MLP-Mixer (timm)": from_timm("mixer_s16_224", img_size=32, mlp_ratio=(0.05, 0.05)),
    "UNet (diffusers)": from_diffusers(
        "UNet2DConditionModel",
        lambda: dict(timestep=torch.tensor([1, 5]), encoder_hidden_states=torch.randn(2, 3, 8)),
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1,
        cross_attention_dim=8,
        attention_head_dim=2,
        norm_num_groups=2,
    ),
    "VAE (diffusers)": from_diffusers(
        "AutoencoderKL", lambda: dict(sample_posterior=True), in_channels=4, block_out_channels=(8,), norm_num_groups=2
    ),
    "DiT (diffusers)": from_diffusers(
        "DiTTransformer2DModel",
        lambda: dict(timestep=torch.tensor([1, 5]), class_labels=torch.tensor([0, 3])),
        num_attention_heads=2,
        attention_head_dim=8,
        num_layers=1,
        sample_size=8,
    ),
}


def built(name, device):
    torch.manual_seed(0)
    return tree_map_only((torch.Tensor, torch.nn.Module), lambda each: each.to(device), ARCHITECTURES[name][1]())


def has_oracle(name, device, dtype):
    """Whether eager autocast runs, and equals itself."""
    runs = [built(name, device) for _ in range(2)]
    try:
        assert_same(*(observed(model, eager(model, dtype, device), args, kwargs) for model, args, kwargs in runs))
    except (AssertionError, RuntimeError):
        return False
    return True


def judge(name, device="cpu", dtype=torch.bfloat16, **options):
    """Two training steps against eager autocast, with padding and without. Returns the report, or raises."""
    model, args, kwargs = built(name, device)
    reference = copy.deepcopy(model)
    mixed, oracle = amp_fx.transform(model, device, dtype, **options), eager(reference, dtype, device)
    unpadded = [kwargs | {"attention_mask": torch.ones_like(kwargs["input_ids"])}] if "attention_mask" in kwargs else []
    for given in (kwargs, *unpadded):
        assert_same(observed(model, mixed, args, given), observed(reference, oracle, args, given))
        assert_same_kernels(mixed, oracle, args, given)
    assert conversions(lambda: oracle(*args, **kwargs)), "the oracle cast nothing"
    return amp_fx.explain(mixed)


def row(name):
    try:
        opaque = [each for each in judge(name) if each.rule == "opaque"]
    except Exception as error:
        return name, ARCHITECTURES[name][0], "no", repr(error)[:300]
    places = dict.fromkeys(f"`{each.source.rpartition('/')[2]}`" for each in opaque)
    reasons = dict.fromkeys(each.reason.removeprefix("opaque: ").partition(": ")[0] for each in opaque)
    return (
        name,
        ARCHITECTURES[name][0],
        "yes",
        f"except at {', '.join(places)}: {'; '.join(reasons)}" if opaque else "yes",
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(
        tabulate(
            [row(name) for name in sys.argv[1:] or ARCHITECTURES], ("Model", "Kind", "Bit-equal", "Explicit"), "github"
        )
    )
