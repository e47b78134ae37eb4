"""Finds the code in a reply, and joins it to the code that a prompt has begun."""

import ast
import contextlib
import functools
import itertools
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator

from rollout_service.model.reasoning import after_reasoning

# Within a sentence, only a fence with its language and nothing more opens a block. Any other is spoken of.
_OPENING = re.compile(
    r"(?:(?P<alone>(?:^|(?<=[>:]))[ \t]*+)|(?<![`~]))(?P<fence>`{3,}+|~{3,}+)(?(alone)[ \t]*+|(?=\w))"
    r"(?P<language>[\w+#-]*+)(?(alone)[^\n`]{0,80}|[ \t]*+)\n",
    re.MULTILINE,
)
_PYTHON = ("py", "py3", "python", "python3")
_TRIES = 16  # how many possible starts or ends of code are tried, since each try is a parse
_BLOCKS = 256  # how many blocks get those tries. Any further block ends at its first fence
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def code_in(completion: str) -> str:
    """Returns the last block of Python after the reasoning, or else the whole reply. Its indentation is kept."""
    reply = after_reasoning(completion).replace("\r\n", "\n")
    _, opening, tagged = reply.rpartition("<answer>")
    bare = tagged.partition("</answer>")[0] if opening else reply
    for whole in (reply, bare):
        if (tree := _parsed_block(whole)) and any(not isinstance(node, ast.Expr) for node in tree.body):
            return whole  # any fence is in a string
    blocks = list(_blocks(reply))
    # A block with no language may be the code's output, so it counts only if none is marked as Python.
    python = [code for language, code in blocks if language in _PYTHON]
    codes = python or [code for language, code in blocks if not language]
    return functools.reduce(_newer, codes[-_TRIES:]) if codes else bare


def stub_in(prompt: str, entry_point: str) -> str:
    """Returns the prompt's code up to the end of the function that the model is to write, or "" if it has none."""
    if not (found := list(re.finditer(rf"^(async )?def {re.escape(entry_point)}\(", prompt, re.MULTILINE))):
        return ""
    position = found[-1].start()
    lines = [line.start() for line in re.finditer(r"^\S", prompt, re.MULTILINE)]
    starts = [line.start() for line in re.finditer(r"^(from |import |def |class |@|\w+ = )", prompt[:position], re.M)]
    ends = [*(line for line in lines if line > position), len(prompt)]
    for start, end in itertools.product([*starts[:_TRIES], position], ends[:_TRIES]):
        if parsed(_closed(prompt[start:end])):
            return prompt[start:end]
    return ""


def sources_of(code: str, stub: str, entry_point: str | None) -> list[str]:
    """Returns the sources to run, in order. Code that does not define the stub's function is taken for its body."""
    whole = _unindented(code)
    if not stub:
        return [whole]
    tree = parsed(whole)
    if (
        tree
        and entry_point in set(_bound_by(tree.body))
        and not any(isinstance(node, ast.Return) for node in tree.body)
    ):
        return [_closed(stub), whole]
    begun = stub.rstrip() + "\n"
    # A reply may have lost the indentation of its first line, or of all.
    bodies = [code, "    " + code.lstrip(), textwrap.indent(whole, "    ")]
    return [begun + next((body for body in bodies if _compiles(begun + body)), code)]


def helpers_in(stub: str, entry_point: str | None) -> str:
    """Returns the stub's imports, constants and finished functions, of which the tests get copies of their own."""
    tree = parsed(_closed(stub))
    kept = [node for node in (tree.body if tree else []) if _is_helper(node, entry_point)]
    return "\n".join(map(ast.unparse, kept))


def parsed(source: str) -> ast.Module | None:
    """Parses Python source, or returns None if the text is not Python."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)
    return None


def _compiles(source: str) -> bool:
    """Whether the source compiles. Unlike parsing, that refuses a `return` outside a function."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return bool(compile(source, "solution", "exec", dont_inherit=True))
    return False


def _blocks(reply: str) -> Iterator[tuple[str, str]]:
    """Yields each fenced block's language and text. A block ends at the first fence that leaves it valid Python."""
    position = 0
    for count in itertools.count():
        if not (opening := _OPENING.search(reply, position)):
            return
        language = opening["language"].lower()
        mark = re.escape(opening["fence"][0])
        fence = rf"(?<!{mark}){re.escape(opening['fence'])}{mark}*+"
        closing = re.compile(rf"^[ \t]*+{fence}|{fence}(?=[ \t]*+(?:$|</))|(?=</answer>\s*\Z)|\Z", re.MULTILINE)
        ends = closing.finditer(reply, opening.end())
        end = next(ends)
        if count and not end[0]:  # a later block that is cut off, or a stray fence
            return
        if language in (*_PYTHON, "") and count < _BLOCKS:
            tried = itertools.chain([end], itertools.islice(ends, _TRIES))
            end = next((each for each in tried if _parsed_block(reply[opening.end() : each.start()])), end)
        yield language, reply[opening.end() : end.start()]
        position = end.end()


def _unindented(code: str) -> str:
    return code if parsed(code) else textwrap.dedent(code)


def _parsed_block(code: str) -> ast.Module | None:
    return parsed(_unindented(code))


def _newer(code: str, later: str) -> str:
    """Chooses the later of two code blocks, unless it only shows the earlier at work: an example, output or tests."""
    ours, theirs = map(_parsed_block, (code, later))
    if not ours or not theirs:
        return code if later.lstrip().startswith(">>>") else later
    defined = {node.name for node in ours.body if isinstance(node, _DEFINITIONS)}
    names = [node for node in ast.walk(theirs) if isinstance(node, ast.Name)]
    own = {node.id for node in names if not isinstance(node.ctx, ast.Load)} | set(_bound_by(ast.walk(theirs)))
    is_output = not names and all(isinstance(node, ast.Expr) for node in theirs.body)
    is_a_use = any(node.id in defined and node.id not in own for node in names) and defined.isdisjoint(
        _bound_by(theirs.body)
    )
    return code if is_output or is_a_use else later


def _bound_by(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, _DEFINITIONS):
            yield node.name
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.Assign):
            yield from map(ast.unparse, node.targets)
        elif isinstance(node, ast.ImportFrom) and node.module != "solution":
            yield from (alias.asname or alias.name for alias in node.names)


def _closed(stub: str) -> str:
    """Returns the stub, with `pass` added if it ends at a signature."""
    return stub if parsed(stub) else f"{stub.rstrip()}\n    pass\n"


def _is_helper(node: ast.stmt, entry_point: str | None) -> bool:
    if isinstance(node, ast.FunctionDef):
        is_finished = any(isinstance(each, ast.Return | ast.Yield) for each in ast.walk(node))
        return is_finished and node.name != entry_point
    return isinstance(node, ast.Import | ast.ImportFrom | ast.Assign)
