"""Where and how the work runs: the device, the memory budget, the arithmetic, and the processes."""

from crosscoders.runtime.arithmetic import computing_in, torch_defaults
from crosscoders.runtime.process_group import SINGLE_PROCESS, ProcessGroup
from crosscoders.runtime.workspace import GB, default_device, silently

__all__ = ["GB", "SINGLE_PROCESS", "ProcessGroup", "computing_in", "default_device", "silently", "torch_defaults"]
