"""Cutting a module down to what one of its functions needs, so that edits to the rest do not change its hash."""

import ast
import re

_FINDS_BY_TEXT = re.compile(r"(?<![.\w])(globals|vars|locals|eval|exec)\(|sys\.modules|__subclasses__|_subclass__")


def trimmed(source: str, name: str, *, keeps_line_numbers: bool = True) -> str:
    """The source without the definitions and imports that `name` does not reach. Whatever else may act stays."""
    body = [it for it in ast.parse(source).body if not _is_for_scripts(it)]
    used, kept = {name.partition(".")[0]}, list[ast.stmt]()
    while new := [it for it in body if it not in kept and ((names := _defined(it)) is None or names & used)]:
        kept += new
        used |= {node.id for it in new for node in ast.walk(it) if isinstance(node, ast.Name)}
    starts = (min(node.lineno for node in (it, *getattr(it, "decorator_list", ()))) for it in kept)
    numbers = {n for start, it in zip(starts, kept, strict=True) for n in range(start, (it.end_lineno or start) + 1)}
    lines = [(n in numbers, f"{line}\n") for n, line in enumerate(source.split("\n"), 1)]
    text = "".join(line if is_kept else "\n" * keeps_line_numbers for is_kept, line in lines)
    is_defined = any(name.partition(".")[0] in (_defined(it) or ()) for it in body) or f"def {name}(" in text
    return text if is_defined and not _FINDS_BY_TEXT.search(text) else source


def _is_for_scripts(statement: ast.stmt) -> bool:
    match statement:
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]), orelse=[]):
            return True
    return False


def _defined(statement: ast.stmt) -> set[str] | None:
    """The names that it binds. None if it may do more, as a call or a decorator can."""
    match statement:
        case ast.FunctionDef(name=name, decorator_list=[]) | ast.ClassDef(name=name, decorator_list=[], keywords=[]):
            return {name}
        case ast.ImportFrom(module="__future__") | ast.ImportFrom(names=[ast.alias("*")]):
            return None
        case ast.Import(names) | ast.ImportFrom(names=names):
            return {it.asname or it.name.partition(".")[0] for it in names}
        case ast.Expr(ast.Constant()):
            return set()
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), value=ast.expr() as value):
            return None if any(isinstance(it, ast.Call) for it in ast.walk(value)) else {name}
    return None
