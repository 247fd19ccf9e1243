"""Architectures from transformers, each made from a tiny config with nothing to download.

transformers is imported only when a model is built, so collecting the tests stays cheap.
"""

import copy
import functools
import re

import attrs
import torch
import torch.nn.functional as F

from zoo.architecture import BATCH, Architecture

VOCABULARY, LENGTH, WIDTH, IMAGE = 32, 8, 16, 16
IMAGE_TOKEN = VOCABULARY - 1

#: A config takes those of these settings that it has. Each value is followed by its names.
_SHARED = [
    (VOCABULARY, "vocab_size"),
    (WIDTH, "hidden_size d_model n_embd dim"),
    (24, "intermediate_size d_ff d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim"),
    (2, "num_hidden_layers n_layer num_layers encoder_layers decoder_layers num_decoder_layers"),
    (2, "num_attention_heads n_head num_heads encoder_attention_heads decoder_attention_heads"),
    (1, "num_key_value_heads"),
    (8, "head_dim d_kv d_head moe_intermediate_size shared_expert_intermediate_size"),
    (32, "max_position_embeddings n_positions max_target_positions"),
    (4, "num_experts num_local_experts n_routed_experts patch_size"),
    (2, "num_experts_per_tok"),
    (IMAGE, "image_size"),
    (0, "pad_token_id"),
    (1, "bos_token_id decoder_start_token_id"),
    (2, "eos_token_id"),
    (False, "apply_spec_augment use_mamba_kernels"),
    (True, "output_router_logits"),
    # At their defaults, the auxiliary losses and the gradients of attention would move the weights
    # by less than the tolerance, and so could be lost without a cell failing.
    (0.1, "router_aux_loss_coef router_z_loss_coef layer_scale_init_value"),
    (0.2, "initializer_range init_std"),
]
_TINY = {name: value for value, names in _SHARED for name in names.split()}


def _tiny_settings(config_class, own):
    """The arguments of a tiny config without randomness. `own` overrides the shared settings."""
    defaults = config_class().to_dict()
    settings = {name: value for name, value in _TINY.items() if name in defaults}
    for name, value in defaults.items():
        if re.search("drop|jitter", name) and isinstance(value, float):
            settings[name] = 0.0
    for name, value in own.items():
        is_tower = name in ("text_config", "vision_config")
        settings[name] = (
            _tiny_settings(type(getattr(config_class(), name)), value) if is_tower else value
        )
    return settings


@torch.no_grad()
def _as_if_trained(model):
    """Add noise to the parameters.

    Biases and norms start equal under any seed, and a class token that starts at zero gets a huge
    gradient from the first layer norm.
    """
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def _own_loss(model, batch):
    output = model(**batch)
    values = [value for key, value in output.items() if "loss" not in key]
    return output.loss, next(filter(torch.is_tensor, values))


def _model(package, class_name, batch, forward=_own_loss, also=(), **own):
    """A model of `transformers.models.package`. `also` names the packages of its towers."""

    @functools.cache
    def class_and_settings():
        import transformers

        model_class = getattr(transformers, class_name)
        return model_class, _tiny_settings(model_class.config_class, own)

    def build(**changed):
        model_class, settings = class_and_settings()
        config = model_class.config_class(**copy.deepcopy(settings) | changed)
        return _as_if_trained(model_class(config))

    modules = tuple(f"transformers.models.{name}.modeling_{name}" for name in (package, *also))
    return Architecture(build, batch, forward, modules)


def _tokens(length=LENGTH):
    return torch.randint(3, IMAGE_TOKEN, (BATCH, length))


def _text():
    """Padded on the right, to lengths that differ between ranks."""
    lengths = torch.randint(LENGTH // 2, LENGTH + 1, (BATCH, 1))
    mask = (torch.arange(LENGTH) < lengths).long()
    return {"input_ids": _tokens() * mask, "attention_mask": mask}


def _language():
    text = _text()
    return text | {"labels": text["input_ids"].masked_fill(text["attention_mask"] == 0, -100)}


def _classes():
    """Of the two that a config has by default."""
    return {"labels": torch.randint(2, (BATCH,))}


def _labelled_text():
    return _text() | _classes()


def _questions():
    starts = torch.randint(2, (BATCH,))
    return _text() | {"start_positions": starts, "end_positions": starts + 2}


def _translations():
    return _text() | {"labels": _tokens(5)}


def _images():
    return {"pixel_values": torch.randn(BATCH, 3, IMAGE, IMAGE)}


def _labelled_images():
    return _images() | _classes()


def _segmented_images():
    return _images() | {"labels": torch.randint(2, (BATCH, IMAGE, IMAGE))}


def _masked_images():
    """The noise chooses the masked patches, which the model would otherwise draw."""
    return _images() | {"noise": torch.rand(BATCH, 16)}


def _images_with_boxes():
    def objects(count):
        boxes = 0.2 + 0.3 * torch.rand(count, 4)
        return {"class_labels": torch.randint(2, (count,)), "boxes": boxes}

    return _images() | {"labels": [objects(1 + index % 2) for index in range(BATCH)]}


def _transcribed_sound():
    return {"input_values": torch.randn(BATCH, 64), "labels": _tokens(3)}


def _labelled_sound():
    return {"input_values": torch.randn(BATCH, 64)} | _classes()


def _labelled_spectrograms():
    return {"input_values": torch.randn(BATCH, 16, 8)} | _classes()


def _transcribed_spectrograms():
    """As many frames as mel bins, because the models disagree about which come first."""
    return {"input_features": torch.randn(BATCH, 16, 16), "labels": _tokens(5)}


def _series():
    return {"past_values": torch.randn(BATCH, 16, 2), "future_values": torch.randn(BATCH, 4, 2)}


def _series_with_times():
    return {
        "past_values": torch.randn(BATCH, 8),
        "past_time_features": torch.rand(BATCH, 8, 1),
        "past_observed_mask": torch.ones(BATCH, 8),
        "future_values": torch.randn(BATCH, 4),
        "future_time_features": torch.rand(BATCH, 4, 1),
    }


def _captioned_images():
    return _text() | _images() | {"return_loss": True}


def _text_about_images():
    """The text starts with a token for each of the image's four patches."""
    ids = torch.cat([torch.full((BATCH, 4), IMAGE_TOKEN), _tokens()], dim=1)
    return _images() | {"input_ids": ids, "labels": ids.masked_fill(ids == IMAGE_TOKEN, -100)}


def _loss_of_features(model, batch):
    """For a model without a head. Its pooler, if it has one, gets no gradient."""
    features = model(**batch).last_hidden_state
    return F.mse_loss(features, torch.linspace(-1, 1, WIDTH).expand_as(features)), features


_LOCAL_AND_GLOBAL = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
_WAVEFORM = {
    "conv_dim": (8, 8),
    "conv_stride": (2, 2),
    "conv_kernel": (4, 3),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "ctc_loss_reduction": "mean",
}
_TWO_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 2]}

_DECODERS = {
    "gpt2": _model("gpt2", "GPT2LMHeadModel", _language),
    "llama": _model("llama", "LlamaForCausalLM", _language),
    "gemma3": _model("gemma3", "Gemma3ForCausalLM", _language, **_LOCAL_AND_GLOBAL),
    "gpt_neox": _model("gpt_neox", "GPTNeoXForCausalLM", _language),
    "opt": _model("opt", "OPTForCausalLM", _language, word_embed_proj_dim=8),
    "bloom": _model("bloom", "BloomForCausalLM", _language),
    "falcon": _model("falcon", "FalconForCausalLM", _language),
    "xlnet": _model("xlnet", "XLNetLMHeadModel", _language),
    # Its backward is its own: it rebuilds each layer's input, and calls backward on the layer.
    "reformer": _model(
        "reformer",
        "ReformerModelWithLMHead",
        _language,
        is_decoder=True,
        attn_layers=["local", "local"],
        attention_head_size=8,
        feed_forward_size=24,
        local_attn_chunk_length=4,
        axial_pos_shape=[2, 4],
        axial_pos_embds_dim=[8, 8],
    ),
}
_ENCODERS = {
    "bert": _model("bert", "BertForMaskedLM", _language),
    "roberta": _model("roberta", "RobertaModel", _text, _loss_of_features),
    "albert": _model("albert", "AlbertForMaskedLM", _language, embedding_size=8),
    "deberta_v2": _model(
        "deberta_v2",
        "DebertaV2ForSequenceClassification",
        _labelled_text,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        pooler_hidden_size=WIDTH,
    ),
    "modernbert": _model(
        "modernbert", "ModernBertForMaskedLM", _language, cls_token_id=1, sep_token_id=2
    ),
    "longformer": _model(
        "longformer", "LongformerForSequenceClassification", _labelled_text, attention_window=4
    ),
    "mobilebert": _model(
        "mobilebert",
        "MobileBertForMaskedLM",
        _language,
        embedding_size=8,
        intra_bottleneck_size=8,
        num_feedforward_networks=2,
    ),
    "convbert": _model(
        "convbert", "ConvBertForQuestionAnswering", _questions, embedding_size=8, conv_kernel_size=3
    ),
}
_ENCODER_DECODERS = {
    "t5": _model("t5", "T5ForConditionalGeneration", _translations, decoder_start_token_id=0),
    "bart": _model("bart", "BartForConditionalGeneration", _translations),
    "marian": _model("marian", "MarianMTModel", _translations),
}
_STATE_SPACE = {
    "mamba": _model("mamba", "MambaForCausalLM", _language, state_size=4, time_step_rank=2),
    "mamba2": _model(
        "mamba2",
        "Mamba2ForCausalLM",
        _language,
        num_heads=4,
        n_groups=2,
        state_size=4,
        chunk_size=4,
    ),
    # It rescales its weights in place for evaluation, by default from the sixth layer on.
    "rwkv": _model("rwkv", "RwkvForCausalLM", _language, rescale_every=1),
    "recurrent_gemma": _model(
        "recurrent_gemma",
        "RecurrentGemmaForCausalLM",
        _language,
        block_types=["recurrent", "attention"],
        lru_width=WIDTH,
        attention_window_size=4,
    ),
    "jamba": _model(
        "jamba",
        "JambaForCausalLM",
        _language,
        attn_layer_period=2,
        attn_layer_offset=1,
        mamba_d_state=4,
    ),
    "qwen3_next": _model(
        "qwen3_next",
        "Qwen3NextForCausalLM",
        _language,
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=4,
        linear_value_head_dim=4,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
    ),
}
_MIXTURES_OF_EXPERTS = {
    "mixtral": _model("mixtral", "MixtralForCausalLM", _language),
    "qwen2_moe": _model("qwen2_moe", "Qwen2MoeForCausalLM", _language),
    "gpt_oss": _model("gpt_oss", "GptOssForCausalLM", _language, **_LOCAL_AND_GLOBAL),
    "deepseek_v3": _model(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        _language,
        first_k_dense_replace=1,
        n_group=2,
        topk_group=1,
        num_key_value_heads=2,
        kv_lora_rank=8,
        q_lora_rank=8,
        qk_rope_head_dim=8,
        qk_nope_head_dim=4,
        v_head_dim=8,
    ),
    # Each expert is a module, which runs only if a token goes to it.
    "switch": _model(
        "switch_transformers",
        "SwitchTransformersForConditionalGeneration",
        lambda: _translations() | {"output_router_logits": True},
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
        decoder_start_token_id=0,
    ),
}
_VISION = {
    "vit": _model("vit", "ViTForImageClassification", _labelled_images),
    "swin": _model(
        "swin",
        "SwinForImageClassification",
        _labelled_images,
        patch_size=2,
        embed_dim=8,
        depths=[2, 1],
        num_heads=[1, 2],
        window_size=4,
    ),
    "beit": _model(
        "beit",
        "BeitForImageClassification",
        _labelled_images,
        use_shared_relative_position_bias=True,
    ),
    "convnext": _model(
        "convnext", "ConvNextForImageClassification", _labelled_images, num_stages=2, **_TWO_STAGES
    ),
    "resnet": _model(
        "resnet", "ResNetForImageClassification", _labelled_images, embedding_size=8, **_TWO_STAGES
    ),
    "segformer": _model(
        "segformer",
        "SegformerForSemanticSegmentation",
        _segmented_images,
        num_encoder_blocks=2,
        sr_ratios=[2, 1],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=8,
        **_TWO_STAGES,
    ),
    "vit_mae": _model(
        "vit_mae",
        "ViTMAEForPreTraining",
        _masked_images,
        decoder_hidden_size=8,
        decoder_intermediate_size=16,
        decoder_num_attention_heads=2,
        decoder_num_hidden_layers=1,
    ),
    "yolos": _model(
        "yolos",
        "YolosForObjectDetection",
        _images_with_boxes,
        image_size=[IMAGE, IMAGE],
        num_detection_tokens=4,
    ),
    "detr": _model(
        "detr",
        "DetrForObjectDetection",
        _images_with_boxes,
        also=("resnet",),
        backbone_config={"model_type": "resnet", "embedding_size": 8, **_TWO_STAGES},
        num_queries=4,
        auxiliary_loss=True,
    ),
}
_AUDIO_AND_SERIES = {
    "wav2vec2": _model("wav2vec2", "Wav2Vec2ForCTC", _transcribed_sound, **_WAVEFORM),
    "wavlm": _model(
        "wavlm",
        "WavLMForSequenceClassification",
        _labelled_sound,
        use_weighted_layer_sum=True,
        classifier_proj_size=8,
        num_buckets=16,
        **_WAVEFORM,
    ),
    "whisper": _model(
        "whisper",
        "WhisperForConditionalGeneration",
        _transcribed_spectrograms,
        num_mel_bins=16,
        max_source_positions=8,
    ),
    "speech_to_text": _model(
        "speech_to_text",
        "Speech2TextForConditionalGeneration",
        _transcribed_spectrograms,
        input_feat_per_channel=16,
        conv_channels=8,
        max_source_positions=16,
    ),
    "ast": _model(
        "audio_spectrogram_transformer",
        "ASTForAudioClassification",
        _labelled_spectrograms,
        max_length=16,
        num_mel_bins=8,
        frequency_stride=4,
        time_stride=4,
    ),
    "patchtst": _model(
        "patchtst",
        "PatchTSTForPrediction",
        _series,
        num_input_channels=2,
        context_length=16,
        patch_length=4,
        patch_stride=4,
        prediction_length=4,
    ),
    # Its loss is the likelihood under a distribution that the model predicts.
    "time_series_transformer": _model(
        "time_series_transformer",
        "TimeSeriesTransformerForPrediction",
        _series_with_times,
        prediction_length=4,
        context_length=6,
        lags_sequence=[1, 2],
        num_time_features=1,
    ),
}
_MULTIMODAL = {
    "clip": _model(
        "clip", "CLIPModel", _captioned_images, text_config={}, vision_config={}, projection_dim=8
    ),
    "siglip": _model(
        "siglip",
        "SiglipModel",
        _captioned_images,
        text_config={"projection_size": WIDTH},
        vision_config={},
    ),
    "blip": _model(
        "blip",
        "BlipForConditionalGeneration",
        lambda: _language() | _images(),
        text_config={"encoder_hidden_size": WIDTH, "sep_token_id": 2},
        vision_config={},
    ),
    # It reads the vision tower's last layer but one, so the last runs and gets no gradient.
    "llava": _model(
        "llava",
        "LlavaForConditionalGeneration",
        _text_about_images,
        also=("clip", "llama"),
        text_config={"model_type": "llama"},
        vision_config={"model_type": "clip_vision_model", "patch_size": 8},
        image_token_index=IMAGE_TOKEN,
    ),
}

LANGUAGE_MODELS = _DECODERS | _ENCODERS | _ENCODER_DECODERS | _STATE_SPACE | _MIXTURES_OF_EXPERTS
#: A tensor cut refuses the one key-value head that these have elsewhere in the zoo.
WITH_TWO_KEY_HEADS = {
    f"{name} with two key heads": attrs.evolve(
        LANGUAGE_MODELS[name],
        build=functools.partial(
            LANGUAGE_MODELS[name].build, num_attention_heads=4, num_key_value_heads=2
        ),
    )
    for name in ("llama", "gemma3", "jamba", "qwen3_next", "mixtral", "qwen2_moe")
}
ARCHITECTURES = LANGUAGE_MODELS | _VISION | _AUDIO_AND_SERIES | _MULTIMODAL
