"""Every kernel compiles for A100 and H100, as the back end really launches it, with no GPU present.

The interpreter is chosen when Triton is imported, so the compiler runs in a child process: this
file, as a script.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

import specrl.kernels.gpu

SHARED_BYTES = 99 * 1024  # what a program may use on the smallest GPUs of these generations
# dtype, max_query, (heads, kv_heads, head_dim), window, softcap
ATTENTION_CASES = [
    ("bfloat16", 1, (32, 8, 128), 0, 0.0),
    ("bfloat16", 8, (32, 8, 128), 0, 0.0),
    ("bfloat16", 1, (1024, 8, 128), 0, 0.0),  # DFlash's block of 16, folded into the heads
    ("float32", 8, (6, 2, 24), 100, 50.0),
]


def launch_everything():
    import torch

    from specrl.kernels.gpu.backend import TritonBackend
    from specrl.kernels.layout import RaggedBatch
    from specrl.kernels.paging import PAGE_SIZE

    backend = TritonBackend(torch.device("cpu"), torch.bfloat16)
    backend.resident_programs = 264
    exact = backend.batch_invariant()
    ints, longs = torch.zeros(9, dtype=torch.int32), torch.zeros(8, dtype=torch.int64)
    for dtype, max_query, (heads, kv_heads, head_dim), window, softcap in ATTENTION_CASES:
        batch = RaggedBatch(ints[:8], ints[:8], ints, ints[:8], ints.new_zeros(8, 4), max_query)
        qkv = torch.empty(8, heads + 2 * kv_heads, head_dim, dtype=getattr(torch, dtype))
        cache, angles = qkv.new_empty(2, 4, kv_heads, PAGE_SIZE, head_dim), torch.empty(64, head_dim // 2)
        q = backend.rotate_and_store(
            *qkv.split([heads, kv_heads, kv_heads], 1), angles, angles, *cache, batch
        )
        backend.attention(q, *cache, batch, 0.1, window, softcap)
        exact.attention(q, *cache, batch, 0.1, window, softcap)
    x = torch.empty(8, 4096, dtype=torch.bfloat16)
    backend.add_rms_norm(x, x, x[0], 1e-5)
    backend.gated_activation(x.new_empty(8, 2 * 14336))
    backend.sample(x.new_empty(8, 128256), None)
    backend.sample(x.new_empty(8, 128256), longs)
    backend.keep_likeliest(torch.empty(8, 128256), longs, torch.empty(8))
    for bias, is_head in ((None, True), (x[0], False)):
        exact.pack(x.new_empty(4096, 4096), bias, is_head=is_head)(x)
    exact._current.num_tokens = ints[:1]
    for quantize in (False, True):
        linear = exact.pack(x.new_zeros(4096, 4096), quantize=quantize)
        exact.add_rms_norm(linear.in_parts(x), x, x[0], 1e-5)
        linear.gated(x)
    for rows in (256, 512):  # the wider tiles
        exact.pack(x.new_zeros(4096, 4096)).gated(x.new_empty(rows, 4096))
    launch_qwen3_5(exact, replace(batch, state_plan=ints.new_zeros(8, 5)))


def launch_qwen3_5(backend, batch):
    """At the 27B's shapes, with the experts of the 35B-A3B."""
    import torch

    from specrl.kernels.layout import DeltaNet, DeltaShape, Experts, Mlp
    from specrl.kernels.paging import PAGE_SIZE

    def empty(*size):
        return torch.empty(size, dtype=torch.bfloat16)

    shape, floats = DeltaShape(16, 48, 128, 128, 4), torch.empty(128)
    net = DeltaNet(shape, None, torch.empty(4, shape.channels), floats, floats, floats, None)
    backend.delta_net(
        net,
        empty(8, shape.kept + 48 * 128),
        torch.empty(1, 48, 128, 128),
        empty(1, 11, shape.kept),
        batch,
        1e-6,
    )
    cache, angles = empty(2, 4, 4, PAGE_SIZE, 256), torch.empty(64, 32)
    q, k, v, _ = empty(8, 56, 256).split([24, 4, 4, 24], 1)
    q = backend.rotate_and_store(
        backend.head_norm(q, torch.empty(256), 1e-6), k, v, angles, angles, *cache, batch
    )
    backend.attention(q, *cache, batch, 0.1)
    grouped = [backend.pack_experts(empty(256, *size)) for size in ((1024, 2048), (2048, 512))]
    shared = Mlp(backend.pack(empty(1024, 2048)), backend.pack(empty(2048, 512)))
    router = backend.pack(empty(257, 2048), is_head=True)
    backend.experts(Experts(256, 8, True, router, *grouped, shared), empty(8, 2048), batch)


def spilled_bytes(kernel):
    """A spill goes to the stack, whose size the disassembler gives."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))), int(re.search(r"REG:(\d+)", usage)[1])


def compile_everything():
    """Take each launch through Triton's own argument specialisation, stopping short of running it."""
    import triton
    from triton.backends.compiler import GPUTarget

    class AbsentDevice:
        capability = 0

        def get_current_device(self):  # compiled kernels are cached by device
            return self.capability

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", self.capability, 32)

    device, run, reports = AbsentDevice(), triton.JITFunction.run, []

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        ptx = kernel.asm["ptx"]
        reports.append(
            {
                "name": kernel.name,
                "capability": device.capability,
                "dtype": str(args[0].dtype),
                "cubin_bytes": len(kernel.asm["cubin"]),
                "spills_and_registers": spilled_bytes(kernel),
                "shared_bytes": kernel.metadata.shared,
                "uses": [word for word in ("mma", "tf32", "cp.async", "lg2.approx") if word in ptx],
            }
        )

    triton.runtime.driver.set_active(device)
    triton.JITFunction.run = compile_only
    for capability in (80, 90):
        device.capability = capability
        launch_everything()
    return reports


@pytest.fixture(scope="module")
def compiled():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    child = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout.splitlines()[-1])


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_fits(compiled, capability):
    sources = "".join(path.read_text() for path in Path(specrl.kernels.gpu.__file__).parent.glob("*.py"))
    reports = [report for report in compiled if report["capability"] == capability]
    assert len({report["name"] for report in reports}) == sources.count("_kernel(")
    assert all(report["cubin_bytes"] and report["shared_bytes"] <= SHARED_BYTES for report in reports)


def test_no_kernel_spills_in_16_bits(compiled):
    assert not [r for r in compiled if r["spills_and_registers"][0] and r["name"] != "_attention_kernel"]
    assert not [r for r in compiled if r["spills_and_registers"][0] and r["dtype"] == "torch.bfloat16"]


def test_attention_uses_tensor_cores_in_16_bits_only(compiled):
    for report in compiled:
        if report["name"] == "_attention_kernel" and report["dtype"] == "torch.bfloat16":
            assert {"mma", "cp.async"} <= set(report["uses"])  # cp.async: the cache loads are pipelined
        assert "tf32" not in report["uses"]


def test_noise_uses_the_exact_logarithm(compiled):
    """The hardware's is coarse near 1, which is where the winning noise comes from."""
    assert not any("lg2.approx" in r["uses"] for r in compiled if r["name"] == "_sample_chunk_kernel")


if __name__ == "__main__":
    print(json.dumps(compile_everything()))
