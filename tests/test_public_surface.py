"""Whatever is public stays working, so nothing becomes public, or changes, by accident."""

import inspect

import pytest
import typer

import chunkplan as cp
from chunkplan import ops
from chunkplan._cli import app
from tests.support import surface


def command_lines():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each.name for each in command.params if each.param_type_name == "argument"]
        yield " ".join(["$ chunkplan", name, *map(str.upper, arguments)])
        for each in command.params:
            if each.param_type_name == "option":
                default = f" = {each.default}" * (each.default is not None)
                yield f"$ chunkplan {name} {'/'.join(each.opts + each.secondary_opts)}{default}"


def python_lines():
    yield from surface.lines_of("chunkplan", surface.top_level())
    yield from (f"ops.{name}{surface.signature(getattr(ops, name))}" for name in ops.__all__)
    for cls in surface.classes():
        yield from surface.lines_of(cls.__name__, surface.members(cls))


def test_the_names_and_signatures_are_those_pinned():
    assert set(python_lines()) == surface.pinned(r"(?!View\.|\$)")


def test_the_commands_and_options_are_those_pinned():
    assert set(command_lines()) == surface.pinned(r"\$")


def test_instances_have_no_further_public_attributes(engine):
    pipeline = cp.Pipeline(source := cp.open("synthetic://cells?shape=8,8"), engine=engine)
    (request := pipeline.request()).result()
    made = {"Engine": engine, "Pipeline": pipeline, "Source": source, "Request": request}
    for name, each in made.items():
        found = {member for member in dir(each) if member[0] != "_"}
        assert found == {line.split(".")[1].split("(")[0] for line in surface.pinned(rf"{name}\.")}


@pytest.mark.parametrize("module", [cp, ops], ids=lambda module: module.__name__)
def test_a_module_shows_only_what_is_public(module):
    assert {name for name in dir(module) if name[0] != "_"} == set(module.__all__)


def test_every_public_class_function_and_property_has_a_docstring():
    unexplained = [
        name for module in (cp, ops) for name in module.__all__ if not getattr(module, name).__doc__
    ]
    for cls in surface.classes():
        for name in surface.members(cls):
            member = getattr(cls, name, None)
            if (inspect.isroutine(member) or isinstance(member, property)) and not member.__doc__:
                unexplained.append(f"{cls.__name__}.{name}")
    assert not unexplained
