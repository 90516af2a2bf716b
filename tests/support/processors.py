"""Has the CPU kernels compiled for a given x86-64 processor, whatever this one is."""

from logitd.engine.backends.cpu.lowering import FEATURES, IS_X86

SSE2 = ("x86-64", "sse2")
AVX_FMA = ("sandybridge", "avx", "fma")  # Its dot products are written as they are for Arm.
AVX2 = ("haswell", "avx", "avx2", "f16c", "fma")
AVX_VNNI = ("alderlake", *AVX2[1:], "avxvnni")
AVX512_WITHOUT_VNNI = ("skylake-avx512", *AVX2[1:], "avx512f", "avx512bw", "avx512dq", "avx512vl")
AVX512_VNNI = ("cascadelake", *AVX512_WITHOUT_VNNI[1:], "avx512vnni")
ZEN_5 = ("znver5", *AVX512_VNNI[1:])  # Its matmul takes Winograd's form.


def can_run(processor):
    return IS_X86 and FEATURES.issuperset(processor[1:])


def pinned_to(processor):
    """Variables for a new process."""
    name, *features = processor
    return {
        "NUMBA_CPU_NAME": name,
        "NUMBA_CPU_FEATURES": ",".join(f"+{feature}" for feature in features),
        "ATEN_CPU_CAPABILITY": "default",
    }
