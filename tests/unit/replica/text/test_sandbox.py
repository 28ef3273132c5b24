"""With the shortcuts, a template gives the text or the error that it does in Jinja's sandbox."""

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from replica.text.template.sandbox import add_shortcuts

EXPRESSIONS = [
    "m.role, m.missing is defined, m.items is string, m['items'], m.get('role'), m._own",
    "m.role.upper().split('S'), loop.last, loop.previtem, ns.value, ns.other is defined",
    "m.missing.deeper",
    "m.role.missing()",
    "m.__class__.__name__",
    "m.role.upper.__self__.upper()",
    "m.pop('role')",
    "m.calls.append(1)",
    "'{0.__class__.__name__}'.format(m)",
    "'{x.__class__.__name__}'.format_map({'x': m})",
    "ns.method('a')",
]


def outcome(sandbox, expression):
    setup = "{% set ns = namespace(value=[1], method='{0}!'.format) %}"
    template = sandbox.from_string(setup + "{% for m in all %}{{ " + expression + " }}{% endfor %}")
    try:
        return template.render(all=[{"role": "user", "items": "a", "_own": 1, "calls": []}] * 2)
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_the_shortcuts_change_nothing(expression):
    add_shortcuts(fast := ImmutableSandboxedEnvironment())
    expected = outcome(ImmutableSandboxedEnvironment(), expression)
    assert [outcome(fast, expression) for _ in range(2)] == [expected] * 2
