"""A Triton kernel with a load stride of 8 floats, then library kernels. It prints checksums."""

import torch
import triton
import triton.language as tl

ELEMENT_COUNT = 1 << 20


@triton.jit
def copy_strided(source, target):  # type: ignore[no-untyped-def]
    index = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(target + index, tl.load(source + 8 * index))  # @strided


values = torch.arange(8 * ELEMENT_COUNT, dtype=torch.float32, device="cuda") % 7
result = torch.empty(ELEMENT_COUNT, device="cuda")
copy_strided[(ELEMENT_COUNT // 128,)](values, result)
# The blocks of a scan or sort wait for each other, and a bfloat16 product uses tensor cores.
matrix = result.view(1024, 1024).bfloat16()
print(result.long().cumsum(0).sum().item(), result.sort().values[1000].item(), (matrix @ matrix).double().sum().item())
