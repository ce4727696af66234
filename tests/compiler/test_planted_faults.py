"""`make faults` is slow and runs seldom, so this keeps its list in step with the source."""

import ast

import pytest
from plant_faults import FAULTS, ROOT


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.meaning)
def test_the_fault_can_be_planted(fault):
    path, text = fault.planted_in(ROOT)
    assert ast.dump(ast.parse(text)) != ast.dump(ast.parse(path.read_text()))
