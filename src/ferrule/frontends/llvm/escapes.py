"""Whether any function of a module may write to a global. If none does, it is a constant table."""

from __future__ import annotations

import functools
import operator
import re

from ferrule.frontends.llvm.syntax import Global, Instruction, Module, Operand

# What a value may be: an address inside the global, or that of memory which holds such an address.
_POINTS, _HOLDS = 1, 2
_WRITES_FIRST = re.compile(r"llvm\.mem|mem(cpy|move|set)$|_FortranA(Assign|CopyOut)")
_ONLY_READS = re.compile(r"_FortranA(?!Random|Allocatable|Pointer|Init|Move|ioIn|.*Time|Get)")
_DERIVES = ("getelementptr", "phi", "select", "insertvalue", "extractvalue", "ptrtoint", "inttoptr")
# C++ runs these once, when the library is loaded.
INITIALISER = re.compile(r"__cxx_global_var_init")


def may_be_written(module: Module, name: str) -> bool:
    mention = re.compile(rf'@"?{re.escape(name)}(?![-\w$.])')
    # Its address may be in a table, through which anything could happen.
    if any(mention.search(text) for text in module.variable_texts.values()):
        return True
    seen: set[tuple[str, tuple[int, ...]]] = set()

    def writes(callee: str, given: tuple[int, ...]) -> bool:
        function = module.function(callee)
        if function is None:
            if _WRITES_FIRST.match(callee):
                return bool(given[0])
            return any(given) and not _ONLY_READS.match(callee)
        if (callee, given) in seen:
            return False
        seen.add((callee, given))
        instructions = [x for block in function.blocks.values() for x in block]
        made = {x.name: x for x in instructions}
        kinds = dict(zip(function.parameters, given, strict=False))

        def kind(operand: Operand) -> int:
            if isinstance(value := operand.value, Instruction):
                return kind(value.operands[0])
            if isinstance(value, list):
                return max(map(kind, value), default=0)
            if isinstance(value, Global):
                return _POINTS * (value.name == name)
            return kinds.get(value, 0) if isinstance(value, str) else 0

        def variable(operand: Operand) -> str | None:
            """The local variable that an address lies in, if it is known to."""
            found = made.get(operand.value) if isinstance(operand.value, str) else None
            if found is not None and found.op == "getelementptr":
                return variable(found.operands[0])
            return found.name if found is not None and found.op == "alloca" else None

        before = None
        while before != kinds:
            before = dict(kinds)
            for x in instructions:
                found, target, new = list(map(kind, x.operands)), x.name, 0
                if x.op in _DERIVES:
                    new = functools.reduce(operator.or_, found)
                elif x.op == "load" and found[0] & _HOLDS:
                    # What holds an address may also hold that of another holder.
                    new = (_POINTS | _HOLDS) * any(t.name == "ptr" for _, t in x.type.scalars())
                elif x.op == "store":
                    target, new = variable(x.operands[1]), _HOLDS * bool(found[0])
                    if found[1] & _POINTS or (new and target is None):
                        return True
                elif x.op == "call" and any(found[1:]):
                    if (x.callee or "").startswith("llvm.mem") and not found[1] & _POINTS:
                        target, new = variable(x.operands[1]), found[2] & _HOLDS
                    elif writes(x.callee or "", tuple(found[1:])):
                        return True
                    elif x.type.name == "ptr":
                        new = _POINTS | _HOLDS
                elif x.op == "ret" and any(found) and not any(given):
                    return True
                if new and target:
                    kinds[target] = kinds.get(target, 0) | new
        return False

    users = [k for k, text in module.function_texts.items() if mention.search(text)]
    return any(writes(user, ()) for user in users if not INITIALISER.match(user))
