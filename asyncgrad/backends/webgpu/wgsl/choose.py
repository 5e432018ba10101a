"""Pick the skeleton for a kernel."""

from importlib.resources import files

from asyncgrad.backends.webgpu.wgsl import memory
from asyncgrad.backends.webgpu.wgsl.attention_by_query import attention_by_query
from asyncgrad.backends.webgpu.wgsl.attention_by_tile import AttentionTile
from asyncgrad.backends.webgpu.wgsl.costs import cost
from asyncgrad.backends.webgpu.wgsl.direct import direct
from asyncgrad.backends.webgpu.wgsl.index import Index, vector
from asyncgrad.backends.webgpu.wgsl.products import Products
from asyncgrad.backends.webgpu.wgsl.rows import elementwise, rows
from asyncgrad.backends.webgpu.wgsl.shader import Extent, Launch, Source, ceil_div
from asyncgrad.backends.webgpu.wgsl.tiled import tiled
from asyncgrad.backends.webgpu.wgsl.tiles import Plan, Split, Target, Tile, candidates
from asyncgrad.backends.webgpu.wgsl.values import KernelShader
from asyncgrad.errors import CompileError
from asyncgrad.ir import ops, views
from asyncgrad.ir.dtypes import I32
from asyncgrad.ir.formulas import HASH_STEPS
from asyncgrad.ir.kernel import Kernel
from asyncgrad.ir.node import Op

MANY_QUERIES = 128

# Reused memory holds other callers' data. This follows a user's code, so that its lines keep their numbers.
CLEAR = """
@group(0) @binding(0) var<storage, read_write> asyncgrad_result: array<u32>;
@compute @workgroup_size(64) fn asyncgrad_clear(@builtin(global_invocation_id) id: vec3u) {
  let word = id.x + id.y * 65536u;
  if (word < arrayLength(&asyncgrad_result)) { asyncgrad_result[word] = 0u; }
}"""


def get_kernel(kernel: Kernel, target: Target, plan: Plan | None = None) -> Source:
    """The WGSL for a kernel. A product is built with `plan`, or else with the most promising one."""
    shader = KernelShader(kernel)
    match kernel.anchor.op:
        case Op.CUSTOM:
            return _custom(kernel)
        case Op.SAMPLE:
            _sample(shader, target)
        case Op.ATTENTION:
            _attention(shader, target)
        case Op.MATMUL:
            plan = plan or plans(kernel, target)[0]
            if isinstance(plan, Tile):
                tiled(shader, Products(kernel), plan)
            else:
                direct(shader, Products(kernel), plan)
        case Op.REDUCE:
            rows(shader)
        case _:
            elementwise(shader)
    if (needed := sum(shader.shared_bytes.values())) > target.shared:  # wgpu lets it through to the driver.
        raise CompileError(
            f"the kernel {kernel.name!r} needs {needed:,} bytes of workgroup memory, "
            f"and this device has {target.shared:,}"
        )
    return shader.source()


def plans(kernel: Kernel, target: Target) -> list[Plan]:
    """Every plan that can run a kernel, the most promising first."""
    products = Products(kernel)
    ranked = sorted(candidates(products, target), key=lambda plan: cost(plan, products, target))
    if target.kind == "CPU":  # A processor gains nothing from shared memory, or from splitting a sum.
        ranked.insert(0, Split(1, 64, min(products.rows.size, 8), 4, 4))
    return ranked


def _attention(shader: KernelShader, target: Target) -> None:
    heights = (64, 32) if shader.kernel.anchor.shape[-1] > 32 else (32,)  # Small heads have less to reuse.
    tiles = [AttentionTile(shader, height) for height in heights]
    fitting = [tile for tile in tiles if tile.shared_bytes <= target.shared]
    if fitting and shader.kernel.anchor.shape[0] >= MANY_QUERIES:
        fitting[0].render()
    else:
        attention_by_query(shader)


def _custom(kernel: Kernel) -> Source:
    custom = kernel.anchor.arg
    bindings = ["storage"] + ["read-only-storage"] * len(kernel.anchor.srcs)
    sizes = [ceil_div(node.nbytes, 4) * 4 for node in (kernel.anchor, *kernel.anchor.srcs)]
    groups = ceil_div(sizes[0], 4 * 64)
    launches = [
        Launch("asyncgrad_clear", lambda _: (min(groups, 1024), ceil_div(groups, 1024), 1)),
        Launch(custom.entry_point, lambda _: custom.workgroups),
    ]
    return Source(custom.source + CLEAR, bindings, launches, trusted=False, sizes=sizes)


def _sample(shader: KernelShader, target: Target) -> None:
    logits, settings = shader.kernel.anchor.srcs
    count, vocabulary = logits.shape
    chunks = ceil_div(vocabulary, 4)
    threads = 1024 if target.threads >= 1024 and target.shared > 16384 and target.kind != "CPU" else 256
    padded = views.pad_last(logits, -vocabulary % 4, ops.const(-3e38, logits.dtype))
    shader.line(f"const THREADS = {threads}u;", f"const CHUNKS = {chunks}u;")
    with shader.block("fn hash(word: u32) -> u32"):
        steps = [f"x = (x ^ (x >> {shift}u)) * {factor:#x}u;" for shift, factor in HASH_STEPS]
        shader.line("var x = word;", *steps, "return x;")
    with shader.block("fn logits(row: u32, chunk: u32) -> vec4f"):
        at = vector(Index.of("row", count) * chunks + Index.of("chunk", chunks), 4)
        shader.line(f"return {shader.value(padded, at)};")
    shader.line(files(__package__).joinpath("sample.wgsl").read_text("utf-8"))
    with shader.entry_point(threads, Extent(count, logits.rows), 1) as (row, _, _):
        temperature, top_p, top_k, position, low, high = (
            shader.value(settings, row * 6 + word) for word in range(6)
        )
        key = f"hash({low} ^ hash({high} ^ hash({position})))"
        chosen = f"Settings(bitcast<f32>({temperature}), bitcast<f32>({top_p}), {top_k}, {key})"
        token = shader.snapshot(f"pick({row}, thread, {chosen})")
        with shader.block("if (thread == 0u)"):
            memory.store(shader, 0, I32, row, token)
