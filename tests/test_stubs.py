"""The extension's stub names what the extension has, and nothing else."""

import ast
import enum
from pathlib import Path

import pydflash
from pydflash import _native


def declared(body, prefix=""):
    for node in body:
        match node:
            case ast.ClassDef(name=name):
                yield prefix + name
                yield from declared(node.body, f"{prefix}{name}.")
            case (
                ast.FunctionDef(name=name)
                | ast.AnnAssign(target=ast.Name(id=name))
                | ast.Assign(targets=[ast.Name(id=name)])
            ):
                yield prefix + name


def bound(scope, prefix=""):
    members = scope.__members__ if isinstance(scope, enum.EnumType) else vars(scope)
    for name, value in members.items():
        # A class without a constructor has only the slot that refuses to make one.
        if not name.startswith("_") or hasattr(value, "__nb_signature__"):
            yield prefix + name
            if isinstance(value, type):
                yield from bound(value, f"{prefix}{name}.")


def test_the_stub_and_the_extension_have_the_same_names():
    stub = ast.parse(Path(pydflash.__file__).with_name("_native.pyi").read_text())
    assert set(declared(stub.body)) == set(bound(_native))
