"""Fixing a form's quadrature, so that its derivatives are those of the numbers that it gives.

Left alone, the form compiler estimates a degree afresh for each derivative. Where a rule is not
exact, as for `exp(k)`, the gradient would then belong to a slightly different problem.
"""

from __future__ import annotations

import ufl
from ufl.algorithms import extract_elements
from ufl.algorithms.apply_integral_scaling import apply_integral_scaling
from ufl.algorithms.compute_form_data import attach_estimated_degrees
from ufl.algorithms.domain_analysis import group_form_integrals

from ferrule.errors import located


def with_fixed_quadrature(form: ufl.Form) -> ufl.Form:
    """An expanded form, with the rule that DOLFINx would choose written into each integral."""
    tags = _subdomain_data(form)
    grouped = group_form_integrals(form, form.ufl_domains(), do_append_everywhere_integrals=False)
    return ufl.Form(
        [
            integral.reconstruct(
                metadata=integral.metadata() | _rule(integral),
                subdomain_id="everywhere" if part == "otherwise" else part,
                subdomain_data=tags.get(integral.integral_type()),
            )
            for integral in grouped.integrals()
            for part in integral.subdomain_id()
        ]
    )


def _rule(integral: ufl.Integral) -> dict[str, object]:
    for element in extract_elements(integral):
        if element.has_custom_quadrature:
            points, weights = element.custom_quadrature()
            return {
                "quadrature_rule": "custom",
                "quadrature_points": points,
                "quadrature_weights": weights,
            }
    if integral.metadata().get("quadrature_degree", -1) >= 0:
        return {}
    scaled = apply_integral_scaling(attach_estimated_degrees(ufl.Form([integral])))
    degree = scaled.integrals()[0].metadata()["estimated_polynomial_degree"]
    return {"quadrature_degree": int(degree)}


def _subdomain_data(form: ufl.Form) -> dict[str, object]:
    """The mesh tags of each type of integral. DOLFINx reads them from whichever comes first."""
    tags: dict[str, object] = {}
    for integral in form.integrals():
        kind, data = integral.integral_type(), integral.subdomain_data()
        if data is not None and tags.setdefault(kind, data) is not data:
            raise ValueError(
                located(
                    f"the form's {kind} integrals have different subdomain_data, which DOLFINx "
                    "cannot assemble. Mark all the parts in one MeshTags."
                )
            )
    return tags
