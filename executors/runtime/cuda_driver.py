"""The CUDA driver, in the contexts that torch uses."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

# A status, and then the results of the call.
Outcome = tuple[Any, ...]


def api() -> Any:
    """Only torch's builds for CUDA bring the package."""
    from cuda.bindings import driver

    return driver


def checked(outcome: Outcome) -> Outcome:
    status, driver = outcome[0], api()
    if status:
        is_full = status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        text = driver.cuGetErrorString(status)[1] or b"unknown"
        raise (torch.OutOfMemoryError if is_full else RuntimeError)(f"CUDA error: {text.decode()}")
    return outcome[1:]


@functools.cache
def _primary_context(device_index: int) -> Any:
    checked(api().cuInit(0))
    (device,) = checked(api().cuDeviceGet(device_index))
    return checked(api().cuDevicePrimaryCtxRetain(device))[0]


@contextlib.contextmanager
def context_of(device_index: int) -> Iterator[None]:
    checked(api().cuCtxPushCurrent(_primary_context(device_index)))
    try:
        yield
    finally:
        api().cuCtxPopCurrent()


def retry_in_context(failed: Outcome, device_index: int, launch: Callable[[], Outcome]) -> None:
    """A new thread has no context until torch makes a CUDA call on it. Any other failure raises."""
    if failed[0] == api().CUresult.CUDA_ERROR_INVALID_CONTEXT:
        checked(api().cuCtxSetCurrent(_primary_context(device_index)))
        failed = launch()
    checked(failed)


def load_function(image: bytes, name: str, device_index: int, shared_bytes: int = 0) -> Any:
    """A kernel from a cubin or from PTX. It stays loaded."""
    driver = api()
    with context_of(device_index):
        (module,) = checked(driver.cuModuleLoadData(image))
        (function,) = checked(driver.cuModuleGetFunction(module, name.encode()))
        most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, most_shared, shared_bytes))
    return function
