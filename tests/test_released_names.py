"""Every public name of the first release still imports from its module, and takes its arguments.

A line of the list is MODULE:NAME, then a callable's (arguments), where = marks a default, or a group's [keys].
"""

import inspect
import pkgutil
import re
from collections import defaultdict
from inspect import Parameter

import pytest

from tests.utils.test_helpers import GOLDENS

RELEASED = defaultdict(list)
for line in (GOLDENS / "released_names.txt").read_text().split():
    RELEASED[line.partition(":")[0]].append(line)


def check_arguments(thing, released):
    now = inspect.signature(thing).parameters
    names = [name.strip("*=") for name in released]
    in_order = [name.strip("*=") for name in released if not name.startswith("**")]
    assert list(now)[: len(in_order)] == in_order and set(names) <= set(now)
    for name, parameter in now.items():
        optional = parameter.default is not Parameter.empty or "VAR" in parameter.kind.name
        assert optional or name in released, name


@pytest.mark.parametrize("module", RELEASED)
def test_a_released_module_keeps_its_names_and_arguments(module):
    for line in RELEASED[module]:
        name, bracket, inside = re.fullmatch(r"([\w.:]+)([(\[]?)([^)\]]*).?", line).groups()
        thing, words = pkgutil.resolve_name(name), list(filter(None, inside.split(",")))
        if bracket == "[":
            assert set(words) <= set(thing.model_fields), name
        elif bracket:
            print(name)
            check_arguments(thing, words)
