"""Counting what some work asks of a GPU, real or simulated: its peak memory, the host's waits, and the bytes moved."""

import weakref
from contextlib import suppress

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_READ_BACK = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten._linalg_check_errors}
"""The host needs the values, or their number, before it can go on."""


class DeviceUse(TorchDispatchMode):
    """In a `with` block it sees every operation. Arrays that were made before the block are not counted."""

    def __init__(self):
        super().__init__()
        self.peak = self.waits = self.bytes_moved = 0
        self.host_factorisations = []
        """This has the size of each matrix that was factorised on the CPU."""
        self._sizes = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, kind = op(*args, **(kwargs or {})), op.overloadpacket
        if kind in (aten._to_copy, aten.copy_):
            source = args[kind == aten.copy_]
            if source.is_cuda != result.is_cuda:
                self.waits += 1
                self.bytes_moved += source.nbytes
        elif kind in _READ_BACK:
            self.waits += args[0].is_cuda
        elif kind == aten.index and args[0].is_cuda:
            self.waits += any(each is not None and (each.is_cpu or each.dtype == torch.bool) for each in args[1])
        elif kind == aten.linalg_cholesky_ex and args[0].is_cpu:
            self.host_factorisations.append(len(args[0]))
        if not (op.is_view or op._schema.is_mutable):
            for array in result if isinstance(result, tuple | list) else [result]:
                if isinstance(array, torch.Tensor) and array.is_cuda:
                    with suppress(NotImplementedError):  # a sparse array has no storage of its own
                        self._hold(array.untyped_storage())
        return result

    def _hold(self, storage):
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._sizes.pop, id(storage))
            self.peak = max(self.peak, sum(self._sizes.values()))
