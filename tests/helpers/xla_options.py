"""Compiling is most of a CPU run's time, so XLA does it the quick way unless a test asks otherwise."""

import os

# No LLVM optimiser, and loops emitted without MLIR, which takes a third of the time. The HLO optimiser still runs.
QUICK_FLAGS = "--xla_backend_optimization_level=0 --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"


def usual_emitters():
    """Compiler options for a test of a program's buffers."""
    return {"xla_backend_extra_options": ""} if os.environ.get("XLA_FLAGS") == QUICK_FLAGS else {}


def fully_optimised():
    """Compiler options for a test of what code generation does to the bits."""
    return {"xla_backend_optimization_level": 3, **usual_emitters()}
