"""fixtures/surface.txt is what `python -m tests.surface` prints for the release at 44b868b.

A line may go only where users gain by it, with the step to upgrade in CHANGELOG.md.
"""

import inspect

from tests.surface import FIXTURES, public_callables, surface

RELEASED = set((FIXTURES / "surface.txt").read_text(encoding="utf-8").splitlines())


def test_all_that_was_released_is_still_there():
    assert sorted(RELEASED - surface()) == []


def test_no_released_function_has_gained_a_required_argument():
    for path, function in public_callables():
        if any(fact.startswith(f"python {path}(") for fact in RELEASED):
            for parameter in inspect.signature(function).parameters.values():
                if parameter.default is parameter.empty:
                    assert f"python {path}({parameter.name}) by name" in RELEASED
