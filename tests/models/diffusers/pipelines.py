"""Tiny pipelines that edit, film and make sound."""

import diffusers
import transformers

from tests.drawing import finished
from triton_omni.models.chat.tiny import write_tokenizer
from triton_omni.models.qwen_image.tiny import tiny_pipeline as tiny_qwen_image


class Qwen2VLProcessor(transformers.Qwen2VLProcessor):
    """Without the part for video, which needs torchvision."""

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]

    def __init__(self, image_processor, tokenizer):
        self.image_token = "<|image_pad|>"
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer)


Qwen2VLProcessor.__module__ = transformers.Qwen2VLProcessor.__module__


def qwen_edit(folder):
    parts = tiny_qwen_image(folder).components
    processor = Qwen2VLProcessor(transformers.Qwen2VLImageProcessorPil(max_pixels=112**2), parts["tokenizer"])
    modules = (parts[name] for name in ("text_encoder", "transformer", "vae"))
    return finished(diffusers.QwenImageEditPipeline(**parts, processor=processor), *modules)


def t5_settings(tokenizer):
    return {
        "vocab_size": len(tokenizer),
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 2,
    }


def wan(folder):
    tokenizer = write_tokenizer(folder / "tokenizer")
    encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(**t5_settings(tokenizer)))
    vae = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, text_dim=32, ffn_dim=32, num_layers=2
    )
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipeline = diffusers.WanPipeline(tokenizer, encoder, vae, scheduler, transformer)
    finished(pipeline, encoder, vae, transformer)
    vae.decoder.conv_out.weight.data *= 8  # for contrast
    return pipeline


def stable_audio(folder):
    tokenizer = write_tokenizer(folder / "tokenizer")
    tokenizer.model_max_length = 32
    encoder = transformers.T5EncoderModel(transformers.T5Config(**t5_settings(tokenizer)))
    vae = diffusers.AutoencoderOobleck(
        encoder_hidden_size=12,
        downsampling_ratios=[4, 8],
        channel_multiples=[1, 2],
        decoder_channels=4,
        decoder_input_channels=6,
        sampling_rate=8000,
    )
    projection = diffusers.StableAudioProjectionModel(32, 16, min_value=0, max_value=8)
    transformer = diffusers.StableAudioDiTModel(
        sample_size=250,
        in_channels=6,
        out_channels=6,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        num_key_value_attention_heads=2,
        cross_attention_dim=16,
        cross_attention_input_dim=16,
        global_states_input_dim=32,
        time_proj_dim=8,
    )
    scheduler = diffusers.EDMDPMSolverMultistepScheduler(sigma_max=10)
    pipeline = diffusers.StableAudioPipeline(vae, encoder, projection, tokenizer, transformer, scheduler)
    return finished(pipeline, encoder, projection, transformer)
