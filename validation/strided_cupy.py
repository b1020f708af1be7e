"""A CuPy kernel with a load stride of 8 floats. It prints a checksum."""

import cupy

ELEMENT_COUNT = 1 << 20
SOURCE = """extern "C" __global__ void copy_strided(const float* source, float* target) {
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    target[index] = source[8 * index];
}"""

values = cupy.arange(8 * ELEMENT_COUNT, dtype=cupy.float32) % 7
result = cupy.empty(ELEMENT_COUNT, dtype=cupy.float32)
cupy.RawKernel(SOURCE, "copy_strided", options=("-lineinfo",))((ELEMENT_COUNT // 256,), (256,), (values, result))
print(float(result.sum()))
