"""Making a failing program as small as it can be while it still fails."""

from fuzz.text import names_in


def shrink(case, fails):
    """`fails(case)` must be false for a program that is no longer well formed."""
    while smaller := next(filter(fails, map(_without_dead_lines, _smaller(case))), None):
        case = smaller
    return case


def _smaller(case):
    for place in range(len(case.stack)):
        yield case._replace(stack=case.stack[:place] + case.stack[place + 1 :])
    if len(case.results) > 1:
        yield from (case._replace(results=(result,)) for result in case.results)
    earlier = (line.value for line in case.lines if line.value.dtype)
    yield from (case._replace(results=(x,)) for x in earlier if x not in case.results)
    for line in reversed(list(_every_line(case.lines))):
        if line.value.dtype:  # it becomes an argument, which cuts off all that led to it
            lines = _without(case.lines, line)
            yield case._replace(arguments=(*case.arguments, line.value), lines=lines)


def _every_line(lines):
    for line in lines:
        for function in line.functions:
            yield from _every_line(function.lines)
        yield line


def _in_functions(line, change):
    return line._replace(functions=tuple(f._replace(lines=change(f)) for f in line.functions))


def _without(lines, unwanted):
    kept = (line for line in lines if line is not unwanted)
    return tuple(_in_functions(line, lambda f: _without(f.lines, unwanted)) for line in kept)


def _needed(lines, result):
    wanted, kept = names_in(result), []
    for line in reversed(lines):
        if line.value.name in wanted:
            kept.append(_in_functions(line, lambda f: _needed(f.lines, f.result)))
            wanted |= names_in(kept[-1].text())
    return tuple(kept[::-1])


def _without_dead_lines(case):
    results = " ".join(map(str, case.results))
    lines = _needed(case.lines, results)
    used = names_in(results + "".join(" " + line.text() for line in lines))
    return case._replace(lines=lines, arguments=tuple(x for x in case.arguments if x.name in used))
