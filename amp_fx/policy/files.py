"""The policy file format: TOML that is only ever parsed."""

import contextlib
import functools
import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from amp_fx.compat import dispatcher
from amp_fx.policy import operators
from amp_fx.policy.overrides import Override
from amp_fx.policy.rules import Rule
from amp_fx.support.devices import LOW_DTYPES, dtype_name, parsed_dtype
from amp_fx.support.errors import ArgumentError, suggestion

FORMAT = 2
MAX_BYTES = 1 << 20
MAX_SYNTAX = 100  # dots outside strings, levels of nesting, and characters in a number or bare key

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the tables inside the package; a checkout keeps them beside it.
_TABLES = _PACKAGE / "policies" if (_PACKAGE / "policies").is_dir() else _PACKAGE.parent / "policies"

_EXCESSES = {".": "dots outside quotes", "[": "nested brackets", "{": "nested brackets"}
# Strings need no closing quote here, so that no match fails and the scan takes linear time.
_STRING_OR_COMMENT = re.compile(
    r"""
      "{3} (?: [^"\\]+ | \\.? | "(?!"") )* "{0,5}
    | '{3} (?: [^']+ | '(?!'') )* '{0,5}
    | " (?: [^"\\\n]+ | \\.? )* "?
    | ' [^'\n]* '?
    | \# [^\n]*
    """,
    re.VERBOSE | re.DOTALL,
)


class Point(NamedTuple):
    """One choice of layers for float8."""

    size: int  # of the compact weights, in bytes
    error: float
    is_measured: bool  # and not estimated


@dataclass(frozen=True)
class Tuned:
    """What `tune` was asked for, and what it reached. Only a policy that comes straight from it has a `curve`."""

    dtype: torch.dtype
    rtol: float | None = None
    error: float | None = None
    curve: tuple[Point, ...] = ()


@dataclass(frozen=True)
class Document:
    """What one file says."""

    extends: str | None = None
    mirrors: str | None = None
    rows: tuple[tuple[str, Rule], ...] = ()
    overrides: tuple[Override, ...] = ()
    tuned: Tuned | None = field(default=None, compare=False)  # which changes no rule


def built_in_names() -> list[str]:
    """The tables that come with amp_fx."""
    return sorted(path.stem for path in _TABLES.glob("*.toml"))


def read_built_in(name: str) -> Document:
    """A built-in table, without the operators that this PyTorch lacks."""
    return _parse(_load(_TABLES / f"{name}.toml"))


@functools.cache
def _built_in_operators() -> frozenset[str]:
    """Every name in a built-in table. They come from several versions of PyTorch, so this one may lack some."""
    sections = [_load(path).get("rules", {}) for path in _TABLES.glob("*.toml")]
    return frozenset(name for section in sections for names in section.values() for name in names)


def read(path: Path) -> Document:
    """A user's file. An error names the file, and the key or line."""
    with _blaming(str(path)):
        document = _parse(_load(path))
        _check_mirrored_rows(document)
        return document


def parse(text: str) -> Document:
    """The document in a text that `render` has made."""
    content = tomllib.loads(text)
    return _parse(content) if len(content) > 1 else Document()


def render(document: Document) -> str:
    """The text of a file that reads back as `document`."""
    import tomli_w  # which nothing else needs

    head = {"format": FORMAT, "extends": document.extends, "mirrors": document.mirrors}
    sections = [tomli_w.dumps({key: value for key, value in head.items() if value})]
    if (tuned := document.tuned) is not None:
        record = {"dtype": dtype_name(tuned.dtype), "rtol": tuned.rtol, "error": tuned.error}
        sections.append(tomli_w.dumps({"tuned": {key: value for key, value in record.items() if value is not None}}))
    rules = {str(rule): [op for op, its in document.rows if its is rule] for rule in Rule}
    if document.rows:
        sections.append(tomli_w.dumps({"rules": {rule: ops for rule, ops in rules.items() if ops}}))
    for override in document.overrides:
        keys: dict[str, object] = {"rule": str(override.rule), "dtype": override.dtype and dtype_name(override.dtype)}
        keys |= {"modules": override.paths, "classes": override.classes, "ops": override.ops, "reason": override.reason}
        sections.append("[[override]]\n" + tomli_w.dumps({key: value for key, value in keys.items() if value}))
    return "\n".join(sections)


def _load(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"cannot be read: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise ArgumentError("is over 1 MiB, which is too large for a policy file.")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise ArgumentError(
            f"line {line} is not {error.encoding.upper()} text ({error.reason}). Save the file as UTF-8."
        ) from None
    _check_limits(text)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ArgumentError(f"is not valid TOML: {error}.") from None


def _check_limits(text: str) -> None:
    """Refuse what no policy needs, and on which `tomllib` would stall or overflow its stack."""
    bare = _STRING_OR_COMMENT.sub(lambda found: " " + "\n" * found[0].count("\n"), text)
    dots = depth = 0
    for token in re.finditer(r"[][{}.]|[\w-]+", bare):
        if token[0] == ".":
            dots += 1
        elif token[0] in ("[", "{"):
            depth += 1
        elif token[0] in ("]", "}"):
            depth -= 1
        if max(dots, depth, len(token[0])) > MAX_SYNTAX:
            line = bare.count("\n", 0, token.start()) + 1
            excess = _EXCESSES.get(token[0], "characters in a number or an unquoted word")
            raise ArgumentError(f"line {line} exceeds the limit of {MAX_SYNTAX} {excess}.")


def _parse(content: dict[str, Any]) -> Document:
    version = content.get("format")
    if type(version) is int and version > FORMAT:
        raise ArgumentError(f"has format version {version}, and this amp_fx reads {FORMAT}. Upgrade amp_fx.")
    _check_keys(content, ["format", "extends", "mirrors", "tuned", "rules", "override"])
    if type(version) is not int or version < 1:
        raise ArgumentError(f"key 'format': the file must start with the line `format = {FORMAT}`.")
    extends, mirrors = _table_name(content, "extends"), _table_name(content, "mirrors")
    rows = _rows(content.get("rules", {}))
    if extends is None and not rows:
        raise ArgumentError('has no table. Add `extends = "cuda"`, say, or a [rules] section.')
    entries = content.get("override", [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ArgumentError("key 'override': start each override with [[override]].")
    overrides = []
    for number, entry in enumerate(entries, 1):
        with _blaming(f"override {number}"):
            overrides.append(_override(entry))
    with _blaming("key 'tuned'"):
        return Document(
            extends, mirrors, rows, tuple(overrides), _tuned(content["tuned"]) if "tuned" in content else None
        )


def _tuned(section: object) -> Tuned:
    if not isinstance(section, dict) or "dtype" not in section:
        raise ArgumentError("must be a section, [tuned], with a dtype.")
    _check_keys(section, ["dtype", "rtol", "error"])
    for key in section.keys() - {"dtype"}:
        if type(section[key]) not in (int, float) or not section[key] >= 0:
            raise ArgumentError(f"key {key!r} must be a number that is not negative.")
    return Tuned(parsed_dtype(section["dtype"], LOW_DTYPES), section.get("rtol"), section.get("error"))


def _check_mirrored_rows(document: Document) -> None:
    """Raise for a row that was added to a copy of a built-in table, and would never apply."""
    if (device := document.mirrors) is None:
        return
    table, known = device, set[str]()
    while table:
        built_in = read_built_in(table)
        table, known = built_in.extends or "", known | {name for name, _ in built_in.rows}
    for name, rule in document.rows:
        if name not in known and not any(
            dispatcher.has_autocast_kernel(op, device) for op in dispatcher.overloads(name)
        ):
            raise ArgumentError(
                f"key 'rules.{rule}': {name} has no {device} autocast kernel, so with `mirrors` its row would never "
                f'apply. Write `extends = "{device}"` instead.'
            )


def _table_name(content: dict[str, Any], key: str) -> str | None:
    if key not in content:
        return None
    name, known = str(content[key]).strip().lower(), built_in_names()
    if name not in known:
        raise ArgumentError(
            f"key {key!r}: {content[key]!r} is no built-in table.{suggestion(name, known)} They are {', '.join(known)}."
        )
    return name


def _rows(section: Any) -> tuple[tuple[str, Rule], ...]:
    if not isinstance(section, dict):
        raise ArgumentError("key 'rules': must be a section, [rules].")
    rows: dict[str, Rule] = {}
    for key in section:
        with _blaming(f"key 'rules.{key}'"):
            rule = Rule.parse(key)
            for name in _strings(section, key):
                is_built_in = name.removeprefix("aten.") in _built_in_operators()
                for op in operators.lookup(name) if is_built_in else operators.resolve(name):
                    if rows.setdefault(op, rule) is not rule:
                        raise ArgumentError(f"{name!r} is already listed under '{rows[op]}'.")
    return tuple(sorted(rows.items()))


def _override(entry: dict[str, Any]) -> Override:
    _check_keys(entry, ["rule", "dtype", "modules", "classes", "ops", "reason"])
    if "rule" not in entry:
        raise ArgumentError("key 'rule' is missing.")
    with _blaming("key 'rule'"):
        rule = Rule.parse(entry["rule"])
    for keys in (["ops"], ["modules", "classes"]):
        if entry.keys() & keys and not any(_strings(entry, key) for key in keys):
            raise ArgumentError(f"key {keys[0]!r} is empty, so the override selects nothing. Fill it, or leave it out.")
    names = _strings(entry, "ops")
    with _blaming("key 'ops'"):
        ops = tuple(op for name in names for op in operators.reached_by(name))
    if not isinstance(reason := entry.get("reason", ""), str):
        raise ArgumentError("key 'reason' must be a string.")
    with _blaming("key 'dtype'"):
        dtype = parsed_dtype(entry["dtype"]) if "dtype" in entry else None
    return Override(rule, _strings(entry, "modules"), _strings(entry, "classes"), ops, reason, dtype)


def _strings(section: dict[str, Any], key: str) -> tuple[str, ...]:
    value = section.get(key, [])
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ArgumentError(f"key {key!r} must be a list of strings.")
    return tuple(items)


def _check_keys(section: dict[str, Any], known: list[str]) -> None:
    for key in section:
        if key not in known:
            hint = suggestion(key.lower().replace("version", "format"), known)
            raise ArgumentError(f"unknown key {key!r}.{hint} The keys are {', '.join(known)}.")


@contextlib.contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"{place}: {error}") from None
