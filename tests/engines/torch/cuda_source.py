"""Inductor's CUDA source for our compiled regions, made and compiled without a GPU.

Each region is traced where it can run, and lowered again with fake CUDA inputs. This patches torch
for good and needs Triton, so it is a program of its own: `python -m ... CASE` prints its kernels.
"""

import contextlib
import copy
import json
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from oneflow_face.config.settings import Settings
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.phases import Phases
from oneflow_face.engines.torch.backbone.backbone import Backbone
from oneflow_face.engines.torch.collectives import Collectives
from oneflow_face.engines.torch.device import Hardware
from oneflow_face.engines.torch.step import Step, build_head
from oneflow_face.models.spec import ModelSpec

CUDA = torch.device("cuda", 0)
A100 = SimpleNamespace(
    name="A100",
    major=8,
    minor=0,
    multi_processor_count=108,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=40 << 20,
    gcnArchName="",
)
TRACED, KERNELS, WRAPPERS = [], [], []


class Generated(BaseException):
    pass


def pretend_to_have_a_gpu():
    properties = DeviceProperties("cuda", 0, 108, 80, 8, 65536, 2048, 1024, 32)
    stand_ins = {
        "torch.cuda.get_device_properties": A100,
        "torch.cuda.get_device_capability": (8, 0),
        "torch._dynamo.device_interface.CudaInterface.is_bf16_supported": True,
        "torch.cuda.current_device": 0,
        "torch._inductor.runtime.hints.DeviceProperties.create": properties,
        "torch._inductor.scheduler.has_triton": True,
        "torch.utils._triton.triton_hash_with_backend": "none",
        "torch._inductor.fx_passes.joint_graph.lazy_init": None,
        "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": None,
        # Without cuDNN, torch would plan for its slow convolution, whose results are NCHW.
        "torch._C._select_conv_backend": torch._C._ConvBackend.Cudnn,
    }
    for name, value in stand_ins.items():
        mock.patch(name, return_value=value).start()
    mock.patch("torch._C._conv_determine_backend_memory_format", layout_of_cudnn).start()
    mock.patch.object(GraphLowering, "compile_to_module", keep_source).start()
    mock.patch("torch._inductor.async_compile.AsyncCompile.triton", keep_kernel).start()
    # The method would enter the device first.
    FakeTensor.copy_ = lambda *tensors: torch.ops.aten.copy_.default(*tensors)
    config.pattern_matcher = config.shape_padding = config.fx_graph_cache = False
    config.joint_graph_constant_folding, config.compile_threads = False, 1
    torch._functorch.config.enable_autograd_cache = False


def layout_of_cudnn(images, weight, _backend):
    """Channels-last if either operand is, as in ATen's `cudnn_conv_suggest_memory_format`."""
    layouts = [suggest_memory_format(each) for each in (images, weight)]
    return torch.channels_last if torch.channels_last in layouts else torch.contiguous_format


def keep_source(graph):
    wrapper, _ = graph.codegen()
    WRAPPERS.append(wrapper.value)
    PyCodeCache.load(wrapper.value.replace("from torch._C import _cuda_getCurrentRawStream", "#"))
    raise Generated


def keep_kernel(_self, name, source, **_):
    KERNELS.append(getattr(PyCodeCache.load(source), name))


def lowering_for_cuda(function, *, options, real_compile=torch.compile, **rest):
    """Stands in for `torch.compile`. A break in the graph is an error."""

    def generate(traced, inputs):
        graph = torch.fx.GraphModule(traced, copy.deepcopy(traced.graph))
        for node in graph.graph.nodes:
            node.args, node.kwargs = tree_map_only(
                torch.device, lambda _: CUDA, (node.args, dict(node.kwargs))
            )
        graph.recompile()
        TRACED.append((graph, [(x.shape, x.stride(), x.dtype) for x in inputs], options))
        return make_boxed_func(traced)

    backend = aot_autograd(
        fw_compiler=generate,
        decompositions=select_decomp_table(),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    return real_compile(function, backend=backend, fullgraph=True, **rest)


def lower_all():
    for graph, layouts, options in TRACED:
        with FakeTensorMode():
            inputs = [torch.empty_strided(*at, dtype=dtype, device=CUDA) for *at, dtype in layouts]
        with contextlib.suppress(Generated), torch.no_grad():
            compile_fx(graph, inputs, config_patches=options)


def head(classes, **changes):
    """On the meta device, which holds a shard of any size."""
    settings = Settings(sample_rate=0.01, **changes)
    hardware = Hardware(torch.device("meta"), torch.bfloat16, graph=True)
    made = build_head(settings, Shard(0, classes), hardware, Collectives(size=8))
    made.tiling = type(made.tiling)(rows=min(classes, 32768), kept=0)
    with torch.device("meta"):
        labels, one = torch.zeros(8 * 128, dtype=torch.int64), torch.ones(())
        embeddings, weights = torch.ones(128, 512), torch.ones(128)
    rows = made.upload_rows(np.arange(9))
    loss, _, _, saved = made.forward(
        embeddings, weights=weights, labels=labels, rows=rows, margin_share=one
    )
    made.update(saved, lr=one, finite=loss.isfinite(), seed=one.int())


def block(network):
    hardware = Hardware(torch.device("cpu"), torch.bfloat16, graph=True)
    spec = ModelSpec(network=network, image_size=299 if "inception" in network else 112)
    with mock.patch("oneflow_face.engines.torch.backbone.backbone.speed_up"):
        backbone = Backbone(spec, hardware)
    images = torch.zeros(2, spec.image_size, spec.image_size, 3, dtype=torch.uint8)
    # The CPU's own attention kernel has no CUDA form.
    with hardware.autocast(), sdpa_kernel(SDPBackend.MATH):
        out = backbone._compiled[1](backbone._stages[0](images))
    (out[0] if isinstance(out, tuple) else out).sum().backward()


def optimiser(rule):
    settings = Settings(optimizer=rule, clip_grad_norm=5)
    hardware = Hardware(torch.device("cpu"), torch.float16, graph=True)
    step = Step(settings, ModelSpec(network="y1"), Shard(0, 9), hardware, Collectives(), Phases())
    one, now = torch.ones(()), step.statistics.copy()
    norm, flags = step._compiled_check([one], torch.ones(128, 512), now, one.clone())
    step._compiled_update(
        counts=flags,
        losses=[one],
        accuracy=one.clone(),
        norm=norm,
        lr=one.clone(),
        shared=step.flat.shared_updates(norm, one),
        kept_statistics=step.statistics.keep(),
        new_statistics=now,
    )


def describe(kernel):
    meta, launch = kernel.triton_meta, kernel.configs[0]
    signature = meta["signature"] | dict.fromkeys(launch.kwargs, "constexpr")
    source = ASTSource(kernel.fn, signature, meta["constants"] | launch.kwargs, meta["configs"][0])
    options = {"num_warps": launch.num_warps, "num_stages": launch.num_stages}
    binaries = [triton.compile(source, GPUTarget("cuda", arch, 32), options) for arch in (80, 90)]
    tuned = len(kernel.configs) > 1 or (
        kernel.heuristic_type.name == "REDUCTION" and kernel.inductor_meta["dynamic_scale_rblock"]
    )
    return {
        "source": kernel.fn.src,
        "ttir": binaries[0].asm["ttir"],
        "cubin_bytes": [len(binary.asm["cubin"]) for binary in binaries],
        "mutates": [name for name in kernel.mutated_arg_names if not name.startswith("in_out")],
        "tuned": tuned,
    }


if __name__ == "__main__":
    name, arguments, changes = json.loads(sys.argv[1])
    with mock.patch("torch.compile", lowering_for_cuda):
        {"head": head, "block": block, "optimiser": optimiser}[name](*arguments, **changes)
    pretend_to_have_a_gpu()
    lower_all()
    kernels = [describe(kernel) for kernel in KERNELS]
    print(json.dumps({"kernels": kernels, "wrappers": WRAPPERS}))
