"""A generated program, and its text as a case file that runs with JAX alone."""

import math
from dataclasses import dataclass

Shape = tuple[int, ...]
Spec = tuple[str | tuple[str, ...] | None, ...]


@dataclass(frozen=True)
class Argument:
    name: str
    value: str  # an expression
    spec: Spec = ()
    differentiable: bool = True


@dataclass(frozen=True)
class ProgramStep:
    operation: str
    code: str  # an expression for the next x
    plain: str | None = None  # the same without a mesh, where `code` uses one


@dataclass(frozen=True)
class Program:
    mesh: dict[str, int]
    arguments: tuple[Argument, ...]  # the first is x
    steps: tuple[ProgramStep, ...]
    out_spec: Spec | tuple[Spec, ...]  # for a gradient, one for each differentiable argument
    cotangent: Shape | None = None  # given where the program is the gradient of its steps

    @property
    def operations(self) -> tuple[str, ...]:
        """Programs that fail with the same operations are taken to show one bug."""
        gradient = ("gradient",) * (self.cotangent is not None)
        return (*gradient, *sorted({step.operation for step in self.steps}))

    @property
    def title(self) -> str:
        steps = " then ".join(step.operation for step in self.steps) or "a change of layout"
        return f"the gradient of {steps}" if self.cotangent is not None else steps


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
_MAIN = """if __name__ == "__main__":
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = flags + " --xla_force_host_platform_device_count={devices}"
    inputs = [NamedSharding(mesh(), P(*spec)) for spec in IN_SPECS]
    outputs = {outputs}
    sharded = jax.jit(fn, in_shardings=inputs, out_shardings=outputs)(*make_args())
    one_device = jax.jit({reference})(*make_args())
    print("JAX", jax.__version__, "on", jax.default_backend())
    for got, right in zip(jax.tree.leaves(sharded), jax.tree.leaves(one_device)):
        for shard in got.addressable_shards:
            np.testing.assert_array_equal(shard.data, np.asarray(right)[shard.index])
    print("The sharded result equals that of one device.")
"""


def source_of(program: Program, remark: str = "A generated case.") -> str:
    has_twin = any(step.plain for step in program.steps)
    functions = [_function("fn", program, [step.code for step in program.steps])]
    if has_twin:
        functions.append(_function("expected", program, [s.plain or s.code for s in program.steps]))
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
        f"MESH = {program.mesh}\n",
        f"IN_SPECS = {tuple(each.spec for each in program.arguments)}\n",
        f"OUT_SPECS = {program.out_spec}\n",
    ]
    main = _MAIN.format(
        devices=devices, outputs=outputs, reference="expected" if has_twin else "fn"
    )
    return "\n\n".join(["".join(head), body, _NUMBERS, _MESH.format(devices=devices), main])


def _function(name: str, program: Program, expressions: list[str]) -> str:
    lines = [*(f"x = {code}" for code in expressions[:-1]), f"return {(expressions or ['x'])[-1]}"]
    if program.cotangent is not None:
        varied = ", ".join(each.name for each in program.arguments if each.differentiable)
        lines = [
            f"def forward({varied}):",
            *(f"    {line}" for line in lines),
            "",
            f"return jax.vjp(forward, {varied})[1](numbers({program.cotangent}, 7))",
        ]
    parameters = ", ".join(each.name for each in program.arguments)
    return f"def {name}({parameters}):\n" + "".join(f"    {x}".rstrip() + "\n" for x in lines)
