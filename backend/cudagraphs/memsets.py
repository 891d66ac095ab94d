"""Turns a captured graph's small memsets into kernels.

cuBLAS and cuDNN clear a few bytes before most calls. In a graph, one kernel follows another at once,
whereas a memset between them costs about 5 microseconds.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p

from fusionbackend.executors import cuda_driver

_MEMSET_NODE = 2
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


class _Memset(ctypes.Structure):
    _fields_ = (
        ("start", c_uint64),
        ("pitch", c_size_t),
        ("value", c_uint),
        ("element_bytes", c_uint),
        ("width", c_size_t),
        ("height", c_size_t),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", ctypes.POINTER(c_void_p)),
        ("extra", c_void_p),
    )


@functools.cache
def _kernel(device: int) -> c_void_p:
    return cuda_driver.load_function(_CLEAR, "clear_bytes", device)


def _nodes(query: Callable[..., int], owner: c_void_p) -> list[c_void_p]:
    count = c_size_t()
    cuda_driver.check(query(owner, None, byref(count)))
    nodes = (c_void_p * count.value)()
    if count.value:
        cuda_driver.check(query(owner, nodes, byref(count)))
    return list(map(c_void_p, nodes))


def replace_memsets(graph: c_void_p, device: int) -> None:
    driver, check = cuda_driver.library(), cuda_driver.check
    for node in _nodes(driver.cuGraphGetNodes, graph):
        kind, memset = ctypes.c_int(), _Memset()
        check(driver.cuGraphNodeGetType(node, byref(kind)))
        if kind.value != _MEMSET_NODE:
            continue
        check(driver.cuGraphMemsetNodeGetParams(node, byref(memset)))
        count = memset.width * memset.element_bytes
        if memset.value or memset.height > 1 or not 0 < count <= _LARGEST_BYTES:
            continue
        values = [c_uint64(memset.start), c_uint64(count)]
        arguments = (c_void_p * 2)(*map(ctypes.addressof, values))
        launch = _Launch(_kernel(device), (-(-count // _THREADS), 1, 1), (_THREADS, 1, 1), 0, arguments, None)
        earlier, kernel = _nodes(driver.cuGraphNodeGetDependencies, node), c_void_p()
        after = (c_void_p * len(earlier))(*earlier)
        check(driver.cuGraphAddKernelNode(byref(kernel), graph, after, c_size_t(len(earlier)), byref(launch)))
        for later in _nodes(driver.cuGraphNodeGetDependentNodes, node):
            check(driver.cuGraphAddDependencies(graph, byref(kernel), byref(later), c_size_t(1)))
        check(driver.cuGraphDestroyNode(node))
