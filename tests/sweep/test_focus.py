"""The sweep that is drawn to be like the user's programs."""

from jaxcomm.core.report import Result
from jaxcomm.sweep.focus import Focus


def test_programs_have_only_the_operations_types_and_mesh_of_the_script():
    facts = {
        "operations": dict.fromkeys(["dot_general", "reduce_sum", "scatter-add", "tanh"], True),
        "types": {"float32": True},
        "mesh": {"data": 4, "model": 2, "unused": 1},
    }
    drawn = Focus.on([Result("verify.step", "pass", facts=facts)]).draw(0, 24, 8)
    programs = [each.program for each in drawn.values()]
    used = {operation for program in programs for operation in program.operations}
    assert len(programs) == 24 and {"dot", "reduce", "scatter"} <= used
    assert used.isdisjoint(["convolution", "pool", "sort", "fft", "gather"])
    assert all(str(program.type).endswith("float32") for program in programs)
    assert sum(list(program.mesh.values()) == [4, 2] for program in programs) >= 20
