"""The private interfaces of torch that guarded stands on, and the error for one that has moved."""

import importlib
import inspect
import operator
from collections.abc import Mapping, Sequence

import torch

# By module: attributes, each followed by the parameters that it must take.
RUNTIME = {
    "torch": [
        "_C._autograd._get_current_graph_task_keep_graph",
        "_C._autograd._top_saved_tensors_default_hooks",
        "_C._current_autograd_node",
        "_C._current_graph_task_id",
        "_C._dynamo.eval_frame.set_code_exec_strategy",
        "_C._is_fwd_grad_enabled",
        "_C._will_engine_execute_node",
        "autograd.Variable._execution_engine.queue_callback",
        "nn.Module._call_impl self args kwargs",
    ],
    "torch._dynamo.backends.debugging": ["aot_eager fw_compiler bw_compiler", "boxed_nop"],
    "torch._dynamo.compiled_autograd": ["in_compiled_autograd_region"],
    "torch._dynamo.eval_frame": ["OptimizedModule", "_TorchDynamoContext", "innermost_fn"],
    "torch._dynamo.symbolic_convert": ["tls"],
    "torch._dynamo.utils": ["graph_break_reasons"],
    "torch._functorch._aot_autograd.descriptors": [
        "BufferAOTInput",
        "GradAOTOutput grad_of",
        "InputMutationAOTOutput mutated_input",
        "ParamAOTInput",
        "PlainAOTInput idx",
        "PlainAOTOutput idx",
    ],
    "torch._functorch.partitioners": ["functionalize_rng_ops joint_module fw_module bw_module"],
    "torch._functorch.config": [
        "bundled_autograd_cache",
        "enable_autograd_cache",
        "enable_remote_autograd_cache",
        "force_autograd_cache",
    ],
}
INDUCTOR = {
    "torch": ["_TorchCompileInductorWrapper mode options"],
    "torch._inductor.codecache": [
        "FxGraphCache._get_tmp_dir_for_key",
        "FxGraphCache._write_to_local_cache key content",
    ],
    "torch._inductor.compile_fx": ["compile_fx inner_compile config_patches", "compile_fx_inner"],
    "torch._inductor.output_code": ["CompiledFxGraph.post_compile example_inputs graph_kwargs"],
}
# Only a compilation needs these. Importing them would slow a start from the cache.
SCHEDULING = {
    "torch._inductor.codegen.common": ["BackendFeature.FOREACH"],
    "torch._inductor.codegen.simd": ["SIMDScheduling.codegen_combo_kernel"],
    "torch._inductor.config": [
        "reorder_for_locality",
        "split_reductions",
        "triton.cooperative_reductions",
        "triton.persistent_reductions",
        "triton.use_block_ptr",
        "unroll_reductions_threshold",
    ],
    "torch._inductor.dependencies": ["StarDep", "WeakDep"],
    "torch._inductor.fx_passes.post_grad": ["reorder_for_locality graph"],
    "torch._inductor.graph": ["GraphLowering.run_node", "SubgraphLowering"],
    "torch._inductor.memory": [
        "compute_size_for_scheduler_buffer name_to_buf",
        "reorder_for_peak_memory name_to_buf graph_outputs methods",
        "topological_sort_bfs",
        "topological_sort_dfs nodes",
        "topological_sort_lpmf",
    ],
    "torch._inductor.scheduler": [
        "ForeachKernelSchedulerNode use_custom_partition_algo enable_autotune",
        "Scheduler.are_long_distant_nodes",
        "Scheduler.can_fuse",
        "Scheduler.fuse_nodes nodes",
        "Scheduler.prune_redundant_deps nodes",
        "Scheduler.topological_sort_schedule nodes",
        "SchedulerNode.recompute_size_and_body",
    ],
    "torch._inductor.sizevars": ["SizeVarAllocator.optimization_hint fallback"],
}
UPDATING = {
    "torch": ["_C.DisableTorchFunction", "_C._DisableAutocast"],
    "torch._dynamo.source": ["ConstantSource"],
    "torch._guards": ["TracingContext", "tracing"],
    "torch._inductor.compile_fx": ["compile_fx config_patches"],
    "torch._inductor.test_operators": ["realize"],
    "torch.utils._python_dispatch": ["_disable_current_modes"],
    "torch.utils._triton": ["has_triton"],
}


def unsupported(what: str) -> RuntimeError:
    return RuntimeError(
        f"guarded cannot find {what} in torch {torch.__version__}, so it cannot guard this model. "
        "Upgrade guarded, or use a version of torch that it is tested on, from 2.11 to 2.14"
    )


def require(interfaces: Mapping[str, Sequence[str]]) -> None:
    for module, entries in interfaces.items():
        for name, *parameters in map(str.split, entries):
            try:
                found = operator.attrgetter(name)(importlib.import_module(module))
            except (ImportError, AttributeError) as error:
                raise unsupported(f"{module}.{name}") from error
            for parameter in parameters:
                if parameter not in inspect.signature(found).parameters:
                    raise unsupported(f"the parameter {parameter!r} of {module}.{name}")
