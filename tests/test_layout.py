"""The source tree is the one that docs/internals/how-it-works.md shows, and data flows down it."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_no_module_imports_from_a_later_line():
    table = (ROOT / "docs/internals/how-it-works.md").read_text().partition("## The source tree")[2]
    lines = [re.findall(r"`(\w+)/?`", line.split("|")[1]) for line in table.splitlines() if line.startswith("| `")]
    level = {name: number for number, names in enumerate(lines) for name in names}
    for path in set((ROOT / "src/shardmark").rglob("*.py")) - {ROOT / "src/shardmark/__init__.py"}:
        own = level[path.relative_to(ROOT / "src/shardmark").parts[0].removesuffix(".py")]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("shardmark"):
                assert level[[*node.module.split("."), node.names[0].name][1]] <= own, (path, node.module)
