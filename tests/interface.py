"""The public interface as a list of facts. `python -m tests.interface` prints them."""

import argparse
import dataclasses
import inspect
import json

import jaxcomm
from jaxcomm import testing
from jaxcomm.cli.commands import make_parser
from jaxcomm.core import catalog, causes, faults
from tests.command import ROOT

_FUNCTIONS = (
    jaxcomm.check,
    jaxcomm.verify,
    jaxcomm.Report.to_dict,
    jaxcomm.Report.to_json,
    testing.assert_sharding_invariant,
    testing.assert_allclose,
    testing.get_mlp_train_state_and_step,
)


def facts():
    schema = json.loads((ROOT / "docs" / "report.schema.json").read_text())
    return [
        *_of_parser("jaxcomm", make_parser()),
        *(f"check {check}" for check in catalog.BY_ID),
        *(f"cause {cause.id}" for cause in causes.CAUSES),
        *(f"fault {kind}" for kind in faults.KINDS),
        *_of_schema("report", schema, schema),
        *_of_python(),
    ]


def _of_parser(command, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _of_parser(name, subparser)
            continue
        form = f"{type(action).__name__.strip('_')} nargs={action.nargs} default={action.default}"
        if action.nargs == 0 and not action.default:  # how a switch is stored is our own matter
            form = "StoreTrueAction nargs=0 default=False"
        for name in action.option_strings or [action.metavar]:
            yield f"{command} {name}: {form}{' required' if action.required else ''}"
            yield from (f"{command} {name} {choice}" for choice in action.choices or ())


def _of_schema(path, node, schema):
    if "$ref" in node:
        node = schema["$defs"][node["$ref"].rpartition("/")[2]]
    kinds = node.get("type", [])
    yield from (f"{path}: {kind}" for kind in ([kinds] if isinstance(kinds, str) else kinds))
    yield from (f"{path} = {value}" for value in node.get("enum", ()))
    for key, child in node.get("properties", {}).items():
        yield f"{path}.{key}{' required' if key in node.get('required', ()) else ''}"
        yield from _of_schema(f"{path}.{key}", child, schema)
    for child in node.get("anyOf", ()):
        yield from _of_schema(path, child, schema)
    for child in (
        node.get("items"),
        node.get("additionalProperties"),
        *node.get("prefixItems", ()),
    ):
        if isinstance(child, dict):
            yield from _of_schema(f"{path}[]", child, schema)


def _of_python():
    yield from (f"jaxcomm.{name}" for name in jaxcomm.__all__ if hasattr(jaxcomm, name))
    yield from (f"UsageError is {base.__name__}" for base in jaxcomm.UsageError.__mro__)
    yield from (f"Report.{field.name}" for field in dataclasses.fields(jaxcomm.Report))
    for verdict in ("pass", "warn", "fail", "error"):
        yield f"exit status of {verdict}: {jaxcomm.Report(verdict=verdict).exit_code}"
    for function in _FUNCTIONS:
        for number, each in enumerate(inspect.signature(function).parameters.values()):
            place = "keyword" if each.kind == each.KEYWORD_ONLY else number
            default = "" if each.default is each.empty else f"={each.default!r}"
            yield f"{function.__name__}({place}: {each.name}{default})"


if __name__ == "__main__":
    print("\n".join(dict.fromkeys(facts())))
