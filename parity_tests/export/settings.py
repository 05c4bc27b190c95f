"""These are torch's global settings that change the bits on the CPU. Java holds its own to them."""

import torch

from parity_tests.export.nodes import name_of

_MATMUL = {"tf32": "high", "bf16": "medium"}


def present() -> dict[str, object]:
    # torch.get_float32_matmul_precision raises once the newer flags have been used.
    matmul = torch._C._get_fp32_precision_getter("mkldnn", "matmul")
    return {
        "default_dtype": name_of(torch.get_default_dtype()),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "mkldnn": torch._C._get_mkldnn_enabled(),
        "flash_attention": torch.backends.cuda.flash_sdp_enabled(),  # the CPU's too
        "math_attention": torch.backends.cuda.math_sdp_enabled(),
        "matmul_precision": _MATMUL.get(matmul, "highest"),
    }
