"""What the compiler made of a function, in numbers that tests can assert."""

from processors import PROCESSORS

import ferrule
from ferrule.backends.cpu.compiler import loop_ir
from ferrule.backends.cpu.ir import statements as st
from ferrule.backends.cpu.ir.expressions import expression_pool
from ferrule.backends.cpu.ir.masks import bounds_of
from ferrule.backends.cpu.passes.memory import plan_memory
from ferrule.backends.llvm.target import host, target, targeting


class Structure:
    def __init__(self, function, *arguments):
        machine = target()
        if machine.processor.is_arm and machine.processor == host().processor:
            # Narrower vectors make more work, and the tests' figures are for x86-64's.
            machine = machine._replace(processor=PROCESSORS["avx2"], is_elsewhere=True)
        with targeting(machine), expression_pool():
            self.routine = loop_ir(ferrule.make_program(function)(*arguments))
            plan = plan_memory(self.routine)
            nests = st.nests_in(self.routine.body)
            self.bounded_ends = {nest: sum(map(len, bounds_of(nest).values())) for nest in nests}
        self.shared_bytes, self.thread_bytes = plan.shared_bytes, plan.thread_bytes
        self.scratch_bytes = self.shared_bytes + self.thread_bytes
        self.loops = loops_in(self.routine.body)

    def all(self, kind):
        return [s for s in st.statements_in(self.routine.body) if isinstance(s, kind)]

    def inside(self, kind):
        """The nests with loops that stand inside statements of this kind."""
        return loops_in(self.all(kind))

    def count(self, op):
        return sum(expr.op == op for nest in self.all(st.Nest) for expr in nest.nodes)


def loops_in(block):
    return [nest for nest in st.nests_in(block) if nest.counters]


def extents(nest):
    return [counter.extent for counter in nest.counters]


def array(*shape, dtype=float):
    return ferrule.ShapeDtypeStruct(shape, dtype)
