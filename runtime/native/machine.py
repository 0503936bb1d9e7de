"""This machine as LLVM sees it."""

from typing import Any

import llvmlite
from llvmlite import binding


def host() -> tuple[Any, str]:
    """The target machine, and all that code for it depends on."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    cpu = {"cpu": binding.get_host_cpu_name(), "features": binding.get_host_cpu_features().flatten()}
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(opt=3, jit=True, **cpu), repr((cpu, target.triple, llvmlite.__version__))
