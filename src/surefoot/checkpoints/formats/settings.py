"""Reads a quantization config, and refuses any key whose meaning is not known.

A key that we ignored could change what the stored numbers mean, and so give wrong text in silence.
"""

from typing import Any, TypeVar

import msgspec

T = TypeVar("T", bound=msgspec.Struct)

# Keys that cannot change how weights are decoded. Exporters copy them from one format to another.
_HARMLESS = {
    key
    for keys in (
        # The format and its writer.
        "quant_method method format checkpoint_format is_marlin_format version meta producer",
        "autoround_version provider model_name_or_path model_file_base_name quantization_status",
        "global_compression_ratio quant_type store_dtype",
        # Which modules are quantized, and how. The stored tensors show all that.
        "bits group_size sym symmetric zero_point desc_act static_groups actorder strategy targets",
        "lm_head ignore ignored_layers exclude_modules modules_to_not_convert modules_to_convert",
        "modules_in_block_to_quantize block_name_to_quantize to_quant_block_names",
        "module_name_preceding_first_block quant_block_list packed_modules_mapping",
        "scale_dtype zp_dtype fmt weight_scale_method weight_per_tensor",
        # Activations and the KV cache, which we keep at a higher precision.
        "activation_scheme input_activations output_activations dynamic act_per_tensor",
        "kv_cache_scheme kv_cache_quant_algo act_bits act_data_type act_dynamic act_group_size",
        "act_sym",
        # Calibration, which is over.
        "dataset tokenizer batch_size pad_token_id model_seqlen seqlen nsamples damp_percent",
        "damp_auto_increment true_sequential act_group_aware hyb_act mse cache_block_outputs",
        "observer observer_kwargs iters lr minmax_lr amp seed sampler train_bs low_gpu_mem_usage",
        "gradient_accumulate_steps enable_minmax_tuning enable_norm_bias_tuning use_quant_input",
        "enable_quanted_input",
        # The kernels of other engines.
        "backend use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length",
        "do_fuse fuse_max_seq_len modules_to_fuse dequantize run_compressed",
        "use_optimized_inference",
    )
    for key in keys.split()
}


def read_settings(raw: dict[str, Any], settings_type: type[T]) -> T:
    """Raises a ValueError for a bad value, or for an unknown key that is not null, false or 0."""
    settings = msgspec.convert(raw, settings_type)
    for key, value in raw.items():
        if value and key not in _HARMLESS and key not in settings.__struct_fields__:
            raise ValueError(
                f"the key {key!r} is unknown, and may change what the weights mean. If it does "
                "not, set it to null. For config.json, --hf-overrides can do that"
            )
    return settings
