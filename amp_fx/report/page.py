"""The report as HTML that needs no script and no network."""

import html
import os

from amp_fx.report import diagram, listing
from amp_fx.report.steps import NO_SIZES, Row, Step, Totals, percent, tone
from amp_fx.support.devices import size_name

Code = dict[str, list[listing.Line]]  # by the name of the graph
_MOST_ROWS = 2000  # in the whole tree
_MOST_EXCEPTIONS = 12
_LEGEND = (
    '<p class="legend"><span class="chip low">16-bit</span> <span class="chip full">float32 or wider</span> '
    '<span class="chip mixed">mixed</span> <span class="chip opaque">opaque: runs under autocast</span></p>'
)


def document(title: str, steps: list[Step], code: Code) -> str:
    """A whole page."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">'
        f"<title>{html.escape(title)}</title></head>\n"
        f'<body style="margin:24px">{fragment(title, steps, code)}</body></html>\n'
    )


def fragment(title: str, steps: list[Step], code: Code) -> str:
    """What a notebook shows. It takes its text and background colours from the page around it."""
    budget = [_MOST_ROWS]
    parts = [
        f"<style>{diagram.STYLE}</style><h2>{html.escape(title)}</h2>",
        _summary(Totals.of(steps)),
        _LEGEND,
        _exceptions("Overridden by the policy", [step.row for step in steps if step.is_override]),
        _exceptions("Not explicit", [step.row for step in steps if tone(step.precision) == "opaque"]),
        *_code(code),
        '<h3>Modules</h3><p class="note">Open a module to see each decision and its reason.</p>',
        _tree(steps, 0, budget),
        '<p class="note">Further rows are left out. report.filter(path) shows them.</p>' if budget[0] < 0 else "",
        *_diagrams(steps),
    ]
    return f'<div class="amp-fx">{"".join(parts)}</div>'


def _summary(totals: Totals) -> str:
    shares = totals.flop_shares
    tiles = [(html.escape(percent(share)), f"of matrix FLOPs in {dtype}") for dtype, share in shares.items()]
    tiles.append((str(totals.casts), "casts"))
    if totals.knows_sizes:
        tiles.append((size_name(totals.bytes_cast), "read by casts"))
    tiles.append((str(totals.opaque), "opaque calls"))
    if totals.bytes_kept:
        tiles.append((size_name(totals.bytes_kept), "kept for backward"))
    cells = "".join(f"<div><b>{value}</b>{label}</div>" for value, label in tiles)
    bar = "".join(f'<span class="{tone(dtype)}" style="width:{share:.2%}"></span>' for dtype, share in shares.items())
    rest = f'<div class="bar">{bar}</div>' if totals.knows_sizes else f'<p class="note">{NO_SIZES}</p>'
    return f'<div class="tiles">{cells}</div>{rest}'


def _code(code: Code) -> list[str]:
    titles = {name: f"Code of {name}" if len(code) > 1 else "Code" for name in code}
    note = '<p class="note">The marked lines are the casts. Open a module to see its part.</p>'
    return [f"<h3>{titles[name]}</h3>{note}{listing.as_html(lines)}" for name, lines in code.items() if lines]


def _exceptions(title: str, rows: list[Row]) -> str:
    hidden = len(rows) - _MOST_EXCEPTIONS
    more = f'<p class="note">And {hidden} more, in the tree.</p>' if hidden > 0 else ""
    return f"<h3>{title}</h3>{_table(rows[:_MOST_EXCEPTIONS], first='module')}{more}" if rows else ""


def _tree(steps: list[Step], depth: int, budget: list[int]) -> str:
    """The rows and the children of the module that is `depth` names deep and holds all of `steps`."""
    own: list[Row] = []
    children: dict[str, list[Step]] = {}
    for step in steps:
        names = step.row.module.split(".") if step.row.module else []
        if len(names) > depth:
            children.setdefault(names[depth], []).append(step)
        elif step.is_decision:
            own.append(step.row)
    parts = [_table(own[: budget[0]])] if own and budget[0] > 0 else []
    budget[0] -= len(own)
    for name, inner in children.items():
        precision, totals = diagram.precision_of(inner), Totals.of(inner)
        casts = f"{totals.casts} cast{'' if totals.casts == 1 else 's'}" if totals.casts else ""
        if precision == "mixed" and totals.flops:
            low = sum(share for dtype, share in totals.flop_shares.items() if tone(dtype) == "low")
            casts = ", ".join(filter(None, [f"{low:.0%} of matrix FLOPs in 16-bit", casts]))
        inside = _tree(inner, depth + 1, budget)
        head = (
            f'<code>{html.escape(name)}</code> <span class="chip {tone(precision)}">{precision or "unknown"}</span> '
            f'<span class="note">{casts if inside else casts or "no rule: follows its input"}</span>'
        )
        is_open = " open" if len(inner) > len(steps) / 2 and len(children) < 12 and depth < 3 else ""
        parts.append(
            f"<details{is_open}><summary>{head}</summary>{inside}</details>"
            if inside
            else f'<div class="leaf">{head}</div>'
        )
    return "".join(parts)


def _table(rows: list[Row], first: str = "operator") -> str:
    def line(row: Row) -> str:
        dtypes = " → ".join(", ".join(dict.fromkeys(names)) for names in (row.dtypes_in, row.dtypes_out) if names)
        cells = "".join(
            f"<td>{html.escape(cell)}</td>"
            for cell in (getattr(row, first) or row.operator, row.rule, dtypes, row.remark)
        )
        return f'<tr>{cells}<td title="{html.escape(row.source)}">{html.escape(os.path.basename(row.source))}</td></tr>'

    head = "".join(f"<th>{title}</th>" for title in (first, "rule", "dtypes", "reason", "source"))
    return f"<table><tr>{head}</tr>{''.join(map(line, rows))}</table>"


def _diagrams(steps: list[Step]) -> list[str]:
    note = "Data flows down. A pale box has no rule and follows its inputs. A dashed frame is another autocast region."
    parts = [f'<h3>Graph</h3><p class="note">{note}</p>', diagram.svg(steps)]
    folded = [box for box in diagram.boxes(steps) if box.is_folded]
    if folded:
        largest = max(folded, key=lambda box: sum(step.is_decision for step in box.steps))
        parts += [
            f"<h3>Inside <code>{html.escape(largest.module or 'the model')}</code></h3>",
            '<p class="note">report.filter(path) shows any other module like this.</p>',
            diagram.svg(largest.steps),
        ]
    return parts
