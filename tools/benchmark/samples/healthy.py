"""Correct programs: each computes the same result on any number of devices, random draws aside."""

from collections.abc import Callable

from tools.benchmark.samples import (
    automatic_models,
    automatic_numerics,
    libraries,
    manual_models,
    manual_training,
    pmapped,
)
from tools.benchmark.samples.sample import Sample

HEALTHY: dict[str, Callable[[], Sample]] = {
    build.__name__: build
    for build in (
        automatic_models.adamw_classifier,
        automatic_models.scanned_decoder_bf16,
        automatic_models.conv_net,
        automatic_models.lstm,
        automatic_models.diffusion_step,
        automatic_models.kv_cache_decoding,
        automatic_models.int8_inference,
        automatic_models.explicit_swiglu,
        automatic_models.explicit_contrastive_loss,
        automatic_numerics.conjugate_gradient,
        automatic_numerics.ridge_regression,
        automatic_numerics.spectral_poisson,
        automatic_numerics.ranking_metrics,
        automatic_numerics.k_means,
        automatic_numerics.advantage_estimation,
        automatic_numerics.explicit_muon_update,
        manual_training.data_parallel,
        manual_training.fsdp,
        manual_training.zero_with_clipping,
        manual_training.gradient_accumulation,
        manual_training.dropout_per_shard,
        manual_training.synchronised_batch_norm,
        manual_training.padded_evaluation,
        manual_models.tensor_parallel_mlp_bf16,
        manual_models.ring_attention,
        manual_models.ulysses_attention,
        manual_models.pipeline,
        manual_models.expert_parallel,
        manual_models.vocabulary_parallel_loss,
        manual_models.collective_matmul,
        manual_models.halo_exchange,
        manual_models.nearest_neighbours,
        manual_models.page_rank,
        pmapped.pmap_training,
        pmapped.pmap_evaluation,
        pmapped.pmap_monte_carlo,
        libraries.nnx_training,
        libraries.nnx_attention_metrics,
        libraries.equinox_training,
        libraries.equinox_gru_ensemble,
    )
}
