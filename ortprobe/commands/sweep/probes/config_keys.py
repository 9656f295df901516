"""The keys of session and run configuration that the sweep tries. A build ignores those that it lacks."""

from __future__ import annotations

# For each function, a value that switches each key's feature on.
CONFIG_KEYS: dict[str, dict[str, str]] = {
    "AddSessionConfigEntry": {
        "ep.context_enable": "1",
        "optimization.disable_specified_optimizers": "MatMulAddFusion",
        "optimization.enable_gelu_approximation": "1",
        "optimization.minimal_build_optimizations": "save",
        "session.collect_node_memory_stats_to_file": "statistics.csv",
        "session.debug_layout_transformation": "1",
        "session.disable_aot_function_inlining": "1",
        "session.disable_cpu_ep_fallback": "1",
        "session.disable_prepacking": "1",
        "session.dynamic_block_base": "4",
        "session.force_spinning_stop": "1",
        "session.intra_op_thread_affinities": "1",
        "session.load_model_format": "ORT",
        "session.model_external_initializers_file_folder_path": "folder",
        "session.node_partition_config_file": "partition.json",
        "session.resource_cuda_partitioning_settings": "1024,statistics.csv",
        "session.set_denormal_as_zero": "1",
        "session.strict_shape_type_inference": "1",
        "session.use_device_allocator_for_initializers": "1",
        "session.use_env_allocators": "1",
    },
    "AddRunConfigEntry": {
        "disable_synchronize_execution_providers": "1",
        "gpu_graph_id": "1",
        "memory.enable_memory_arena_shrinkage": "cpu:0",
    },
}
