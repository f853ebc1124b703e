"""vLLM's published source, parsed and never imported. As a program, it unpacks a wheel's Python files."""

import ast
import functools
import sys
import zipfile
from dataclasses import dataclass
from importlib.metadata import PathDistribution
from pathlib import Path

FOLDER = Path(__file__).parent.parent / ".vllm-source"


@functools.cache
def _parsed(path):
    return ast.parse(path.read_text())


@dataclass(frozen=True)
class Source:
    version: str

    @property
    def is_new(self):
        return self.version != "0.32.0"

    def requirements(self):
        return PathDistribution(next((FOLDER / self.version).glob("*.dist-info"))).requires

    def find(self, path, name=""):
        """A module, or the definition in it that has this dotted name."""
        node = _parsed(FOLDER / self.version / "vllm" / f"{path}.py")
        for part in filter(None, name.split(".")):
            found = [child for child in node.body if getattr(child, "name", None) == part]
            assert found, f"vLLM {self.version} has no {name} in {path}"
            node = found[-1]
        return node


def members(definition):
    """A class's own methods and fields, and what it assigns to `self`."""
    names = {getattr(node, "name", None) for node in definition.body}
    names |= {node.target.id for node in definition.body if isinstance(node, ast.AnnAssign)}
    return names | {
        node.attr
        for node in ast.walk(definition)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }


def reads(definition):
    """The variables and attributes that it reads, by their last names."""
    nodes = (node for node in ast.walk(definition) if isinstance(node, ast.Name | ast.Attribute))
    return {getattr(node, "attr", None) or node.id for node in nodes if isinstance(node.ctx, ast.Load)}


def calls(definition, ending):
    nodes = (node for node in ast.walk(definition) if isinstance(node, ast.Call))
    return [node for node in nodes if ast.unparse(node.func).endswith(ending)]


def branches(definition, name):
    """The `if` statements whose condition reads this name."""
    return [node for node in ast.walk(definition) if isinstance(node, ast.If) and name in reads(node.test)]


def cut_out(*functions):
    """Pure functions by name, runnable without their modules and their imports."""
    namespace = {}
    for function in functions:
        own = ast.parse(ast.unparse(function)).body[0]
        own.body = [node for node in own.body if not isinstance(node, ast.Import | ast.ImportFrom)]
        exec(f"from __future__ import annotations\n{ast.unparse(own)}", namespace)
    return namespace


if __name__ == "__main__":
    (wheel,) = (folder := Path(sys.argv[1])).glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        wanted = [name for name in archive.namelist() if name.endswith((".py", "/METADATA"))]
        archive.extractall(folder, wanted)
    wheel.unlink()
