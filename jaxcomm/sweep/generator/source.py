"""The text of a generated program, as a case file that runs with JAX alone."""

import math
from collections.abc import Sequence

from jaxcomm.sweep.generator.program import Program, ProgramStep, all_of

_NUMBERS = '''def numbers(shape, limit=None):
    """Shuffled whole numbers, on which float32 cannot round. Without a limit, all differ."""
    size = int(np.prod(shape))
    return (np.arange(size) * 7919 % size % (limit or size) + 1).astype(np.float32).reshape(shape)
'''
_MESH = """def mesh():
    devices = np.array(jax.devices()[:{devices}]).reshape(tuple(MESH.values()))
    return Mesh(devices, tuple(MESH))
"""
_SHARD_MAP = """try:
    from jax import shard_map
except ImportError:
    from jax.experimental.shard_map import shard_map
"""
_START = """if __name__ == "__main__":
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = flags + " --xla_force_host_platform_device_count={devices}"
    inputs = [NamedSharding(mesh(), P(*spec)) for spec in IN_SPECS]
    outputs = {outputs}
"""
_SHARDED = "sharded = jax.jit(fn, in_shardings=inputs, out_shardings=outputs)(*make_args())"
_AGAINST_ONE_DEVICE = """    {sharded}
    one_device = jax.jit({reference})(*make_args())
    print("JAX", jax.__version__, "on", jax.default_backend())
    for got, right in zip(jax.tree.leaves(sharded), jax.tree.leaves(one_device)):
        for shard in got.addressable_shards:
            np.testing.assert_array_equal(shard.data, np.asarray(right)[shard.index])
    print("The sharded result equals that of one device.")
"""
_AGAINST_ITS_OPERATIONS = """    print("JAX", jax.__version__, "on", jax.default_backend(), flush=True)
    with jax.disable_jit(), jax.default_device(jax.devices("cpu")[0]):
        op_by_op = jax.tree.leaves({reference}(*map(jax.device_put, make_args())))

    def check(result, how):
        for got, right in zip(jax.tree.leaves(result), op_by_op):
            for shard in got.addressable_shards:
                np.testing.assert_array_equal(shard.data, np.asarray(right)[shard.index], how)
        print("Right when", how, flush=True)

    check(jax.jit({reference})(*make_args()), "compiled for one device")
    {sharded}
    check(sharded, "sharded")
"""  # noqa: E501


def source_of(program: Program, remark: str = "A generated case.") -> str:
    has_twin = any(step.plain for step in all_of(program.steps))
    functions = [_function("fn", program, plain=False)]
    if has_twin:
        functions.append(_function("expected", program, plain=True))
    values = "".join(f"    {each.name} = {each.value}\n" for each in program.arguments)
    names = ", ".join(each.name for each in program.arguments)
    functions.append(f"def make_args():\n{values}    return ({names},)\n")
    body = "\n\n".join(functions)
    devices = math.prod(program.mesh.values())
    outputs = "NamedSharding(mesh(), P(*OUT_SPECS))"
    if program.cotangent is not None:
        outputs = "tuple(NamedSharding(mesh(), P(*spec)) for spec in OUT_SPECS)"
    head = [
        f'"""{remark}"""\n\nimport os\n\nimport jax\n',
        "import jax.numpy as jnp\n" * ("jnp." in body),
        "import numpy as np\n",
        "from jax import lax\n" * ("lax." in body),
        "from jax.sharding import Mesh, NamedSharding, PartitionSpec as P\n\n",
        f"{_SHARD_MAP}\n" * ("shard_map(" in body),
        'jax.config.update("jax_enable_x64", True)\n' * program.x64,
        f"MESH = {program.mesh}\n",
        f"IN_SPECS = {tuple(each.spec for each in program.arguments)}\n",
        f"OUT_SPECS = {program.out_spec}\n",
    ]
    main = (_START + (_AGAINST_ITS_OPERATIONS if program.stepwise else _AGAINST_ONE_DEVICE)).format(
        devices=devices,
        outputs=outputs,
        reference="expected" if has_twin else "fn",
        sharded="with jax.set_mesh(mesh()):\n        " * ("explicit_axes(" in body) + _SHARDED,
    )
    return "\n\n".join(["".join(head), body, _NUMBERS, _MESH.format(devices=devices), main])


def statements(steps: Sequence[ProgramStep], plain: bool = False) -> list[str]:
    """Returns each step as an assignment to x, after the functions that it calls."""
    lines = []
    for step in steps:
        for function in step.calls:
            lines.append(f"def {function.name}({', '.join(function.parameters)}):")
            lines += [f"    {line}" for line in _body(function.steps, plain)]
        lines.append(f"x = {(plain and step.plain) or step.code}")
    return lines


def _body(steps: Sequence[ProgramStep], plain: bool) -> list[str]:
    *lines, last = statements(steps, plain) or ["x"]
    return [*lines, f"return {last.removeprefix('x = ')}"]


def _function(name: str, program: Program, plain: bool) -> str:
    lines = _body(program.steps, plain)
    if program.cotangent is not None:
        cotangent = program.type.cast(f"numbers({program.cotangent}, 7)")
        varied = ", ".join(each.name for each in program.arguments if each.differentiable)
        lines = [
            f"def forward({varied}):",
            *(f"    {line}" for line in lines),
            "",
            f"return jax.vjp(forward, {varied})[1]({cotangent})",
        ]
    parameters = ", ".join(each.name for each in program.arguments)
    return f"def {name}({parameters}):\n" + "".join(f"    {x}".rstrip() + "\n" for x in lines)
