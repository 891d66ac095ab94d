"""Turns a captured graph's small memsets into kernels.

cuBLAS and cuDNN clear a few bytes before most calls. In a graph, one kernel follows another at once,
whereas a memset between them costs about 5 microseconds.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from fusionbackend.executors.runtime import cuda_driver
from fusionbackend.executors.runtime.cuda_driver import checked

_LARGEST_BYTES = 1 << 16
_THREADS = 256
_CLEAR = b"""
.version 6.0
.target sm_60
.address_size 64
.visible .entry clear_bytes(.param .u64 start, .param .u64 count) {
    .reg .pred %done;
    .reg .u32 %block, %width, %thread, %zero;
    .reg .u64 %index, %count, %address;
    ld.param.u64 %address, [start];
    ld.param.u64 %count, [count];
    mov.u32 %zero, 0;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %thread, %block, %width, %thread;
    cvt.u64.u32 %index, %thread;
    setp.ge.u64 %done, %index, %count;
    add.u64 %address, %address, %index;
    @!%done st.u8 [%address], %zero;
    ret;
}
"""


@functools.cache
def _kernel(device: int) -> Any:
    return cuda_driver.load_function(_CLEAR + b"\0", "clear_bytes", device)


def _nodes(query: Callable[..., Any], owner: Any) -> list[Any]:
    count = checked(query(owner))[-1]
    return list(checked(query(owner, count))[0]) if count else []


def _clearing(start: int, count: int, device: int) -> Any:
    launch = cuda_driver.api().CUDA_KERNEL_NODE_PARAMS()
    launch.func = _kernel(device)
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = -(-count // _THREADS), 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = _THREADS, 1, 1
    launch.kernelParams = ((start, count), (ctypes.c_ulonglong, ctypes.c_ulonglong))
    return launch


def replace_memsets(graph: Any, device: int) -> None:
    driver = cuda_driver.api()
    # CUDA 13 gave the plain name to the form that takes data for each edge.
    add_edges = getattr(driver, "cuGraphAddDependencies_v2", driver.cuGraphAddDependencies)
    for node in _nodes(driver.cuGraphGetNodes, graph):
        if checked(driver.cuGraphNodeGetType(node))[0] != driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMSET:
            continue
        (memset,) = checked(driver.cuGraphMemsetNodeGetParams(node))
        count = memset.width * memset.elementSize
        if memset.value or memset.height > 1 or not 0 < count <= _LARGEST_BYTES:
            continue
        earlier = _nodes(driver.cuGraphNodeGetDependencies, node)
        launch = _clearing(int(memset.dst), count, device)
        (kernel,) = checked(driver.cuGraphAddKernelNode(graph, earlier, len(earlier), launch))
        for later in _nodes(driver.cuGraphNodeGetDependentNodes, node):
            checked(add_edges(graph, [kernel], [later], None, 1))
        checked(driver.cuGraphDestroyNode(node))
