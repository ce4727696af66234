"""Released names and signatures stay as they are, and new ones are added on purpose."""

import public_api
import reference


def test_no_released_name_or_signature_has_changed():
    now = public_api.current()
    released = public_api.pinned()
    assert len(released) > 1000
    assert {name: now.get(name) for name in released} == released


def test_every_public_name_is_pinned():
    new = public_api.current().keys() - public_api.pinned().keys()
    assert not new, "make these private, or run python tools/public_api.py"


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run python tools/reference.py"
