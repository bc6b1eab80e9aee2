"""libptx.so through ctypes. NumPy arrays serve as device memory."""

import ctypes as C
import sys

import numpy as np

lib = C.CDLL(f"{sys.prefix}/softgpu/lib/libptx.so")
lib.ptx_load.restype = lib.ptx_kernel.restype = C.c_void_p
lib.ptx_param_size.restype = C.c_size_t
HEADER = ".version 8.5\n.target sm_90\n.address_size 64\n"


class PtxError(Exception):
    pass


class Module:
    def __init__(self, text):
        error = C.create_string_buffer(512)
        self.handle = C.c_void_p(lib.ptx_load(text.encode(), error, C.c_size_t(512)))
        if not self.handle:
            raise PtxError(error.value.decode())

    def __del__(self):
        lib.ptx_unload(self.handle)

    def kernel(self, name):
        return C.c_void_p(lib.ptx_kernel(self.handle, name.encode()))

    def variable(self, name, dtype):
        address, size = C.c_void_p(), C.c_size_t()
        if lib.ptx_global(self.handle, name.encode(), C.byref(address), C.byref(size)):
            raise KeyError(name)
        return np.frombuffer((C.c_char * size.value).from_address(address.value), dtype)

    def launch(self, name, grid, block, *arguments, shared=0):
        """Arrays are passed as pointers and NumPy scalars by value."""
        values = [np.array(a.ctypes.data if isinstance(a, np.ndarray) else a) for a in arguments]
        kernel, error = self.kernel(name), C.create_string_buffer(512)
        sizes = [lib.ptx_param_size(kernel, i) for i in range(lib.ptx_param_count(kernel))]
        assert sizes == [value.nbytes for value in values]
        params = (C.c_void_p * len(values))(*(value.ctypes.data for value in values))
        grid, block = ((C.c_uint * 3)(*[*np.atleast_1d(d), 1, 1][:3]) for d in (grid, block))
        if lib.ptx_launch(kernel, grid, block, C.c_size_t(shared), params, error, C.c_size_t(512)):
            raise PtxError(error.value.decode())


def evaluate(code, dtype, *inputs):
    """Runs code once for each element. It reads a, b, c, e and writes d; p and q are predicates."""
    out = np.zeros(len(inputs[0]), dtype)
    arrays = dict(zip("dabce", [out, *map(np.ascontiguousarray, inputs)], strict=False))
    setup = "".join(
        f""".reg .b{max(x.itemsize * 8, 16)} {r}; .reg .b64 at_{r};
        ld.param.u64 at_{r}, [{r}_]; mad.wide.u32 at_{r}, i, {x.itemsize}, at_{r};
        ld.global.b{x.itemsize * 8} {r}, [at_{r}];"""
        for r, x in arrays.items()
    )
    module = Module(f"""{HEADER}.entry k({", ".join(f".param .u64 {r}_" for r in arrays)}) {{
        .reg .b32 i, j; .reg .pred p, q;
        mov.u32 i, %ctaid.x; mov.u32 j, %tid.x; mad.lo.u32 i, i, 64, j;
        setp.ge.u32 p, i, {len(out)}; @p ret;
        {setup} {code}; st.global.b{out.itemsize * 8} [at_d], d; }}""")
    module.launch("k", -(-len(out) // 64), 64, *arrays.values())
    return out
