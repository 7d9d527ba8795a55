import collections
import json
import re
import xml.dom.minidom
from xml.etree import ElementTree

import pytest
import torch
from oracle import Model, mlp, transform
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx


def forward(m, x):
    h = checkpoint(m.trunk, x, use_reentrant=False)
    with torch.autocast("cpu", enabled=False):
        gate = m.gate(x)
    wide = x.double() @ x.double().t()
    return m.head(h), gate, wide, torch.vmap(torch.dot)(x, x)


@pytest.fixture
def mixed():
    model = Model(forward, trunk=nn.Linear(8, 8), gate=nn.Linear(8, 2), head=nn.Linear(8, 6))
    return transform(
        model, torch.randn(4, 8), policy=amp_fx.Policy.load("cpu").override("fp32", modules="head", reason="why")
    )


def test_each_row_has_its_reason_and_place(mixed):
    rows = amp_fx.explain(mixed).rows
    assert [(r.module, r.operator, r.rule, r.dtypes_out, r.region, r.reason) for r in rows[:4]] == [
        ("trunk", "linear", "lower", ("bfloat16",), "cpu bfloat16", "cpu table"),
        ("gate", "linear", "keep", ("float32",), "off", "region: casting is off for cpu"),
        ("", "matmul", "lower", ("float64",), "cpu bfloat16", "float64 is never cast"),
        ("head", "linear", "fp32", ("float32",), "off", "override of head: why"),
    ]
    assert ("dot", "opaque", "opaque: it is inside a torch.func transform") in [
        (r.operator, r.rule, r.reason) for r in rows
    ]
    assert rows[0].dtypes_in == ("float32",) * 3 and "checkpoint" in rows[0].graph
    assert rows[1].source == f"{__file__}:{forward.__code__.co_firstlineno + 3}"


def test_totals_records_and_filters(mixed):
    report = amp_fx.explain(mixed)
    assert (report.casts, report.bytes_cast) == (4, 4 * (32 + 64 + 8) + 2 * 32)  # the last widens head's input
    assert report.flop_shares == pytest.approx({"bfloat16": 9 / 21, "float32": 8 / 21, "float64": 4 / 21})
    assert json.loads(json.dumps(report.records())) == report.records() and len(report) == len(report.records())
    assert [row.module for row in report.filter("[gh]*")] == ["gate", "head"]
    assert "override of head: why" in str(report) and "4 casts, 480 B cast" in str(report)
    with pytest.raises(ValueError, match="Did you mean 'head'"):
        report.filter("haed")


def test_every_graph_and_break_so_far():
    model = Model(lambda m, x: m.net(x) if x.sum() > 0 else x @ x.t(), net=mlp())
    mixed, x = amp_fx.transform(model, "cpu"), torch.rand(2, 8)
    mixed(x), mixed(-x)
    rows = amp_fx.explain(mixed).rows
    assert [(row.module, row.operator) for row in rows] == [
        ("net.0", "linear"),
        ("net.2", "linear"),
        ("", "matmul"),
        ("", "graph break"),
    ]
    assert rows[-1].source.startswith(__file__)


def test_symbolic_and_frozen_modules():
    mixed = amp_fx.transform(mlp().eval(), "cuda")
    assert [(row.module, row.rule, row.casts) for row in amp_fx.explain(mixed)] == [
        (n, "lower", ("float16",) * 3) for n in "02"
    ]
    assert amp_fx.explain(amp_fx.freeze(transform(mlp().eval(), torch.randn(2, 8)))).casts == 1


@pytest.mark.parametrize("name", ["<script>x</script>", "a\"b'c\\"])
def test_names_stay_text(name, tmp_path):
    model = Model(lambda m, x: getattr(m, name)(x), **{name: nn.Linear(4, 4)})
    mixed = transform(
        model, torch.randn(2, 4), policy=amp_fx.Policy.load("cpu").override("fp32", ops="linear", reason=name)
    )
    report = amp_fx.explain(mixed)
    for suffix in ("html", "svg", "dot"):
        report.save(tmp_path / f"page.{suffix}")
    for page in (mixed._repr_html_(), report._repr_html_(), (tmp_path / "page.html").read_text()):
        assert name not in page and "<script" not in page and not re.search(r"(src|href)=", page)
    assert name in [each.text for each in ElementTree.parse(tmp_path / "page.svg").iter()]
    (label,) = re.findall(r'label="((?:[^"\\]|\\.)*)", style', report.to_dot())
    assert re.sub(r"\\(.)", r"\1", label.removesuffix("\\nlinear: float32")) == name


@pytest.mark.parametrize("nested", [True, False])
def test_five_thousand_nodes_are_folded(nested):
    layers = [nn.Sequential(*(nn.Linear(2, 2) for _ in range(25))) for _ in range(40)]
    mixed = amp_fx.transform(
        nn.Sequential(*(layers if nested else [each for group in layers for each in group])), "cpu"
    )
    assert len(mixed.graph.nodes) > 5000
    page = amp_fx.explain(mixed)._repr_html_()
    assert page.count('class="box') <= 120 and len(page) < 1_000_000


def test_an_exported_program_keeps_its_modules_and_lines_under_an_override():
    model = Model(lambda m, x: m.b(m.a(x)), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    program = torch.export.export(model, (torch.randn(3, 8),))
    policy = amp_fx.Policy.load("cpu").override("fp32", modules="b")
    rows = amp_fx.explain(amp_fx.transform(program, "cpu", policy=policy)).rows
    assert [(row.module, row.rule) for row in rows] == [("a", "lower"), ("b", "fp32")]
    assert [row.source for row in rows] == [row.source for row in amp_fx.explain(amp_fx.transform(program, "cpu"))]
    assert all(".py:" in row.source for row in rows)


def test_products_in_place_count_as_work():
    report = amp_fx.explain(transform(lambda x: (x @ x, x.clone().addmm_(x, x)), torch.randn(4, 4)))
    assert report.flop_shares == {"bfloat16": 0.5, "float32": 0.5}
    with pytest.raises(ValueError, match="must be a path"):
        report.filter(nn.Linear)


def test_a_control_character_in_a_name_leaves_the_svg_whole(tmp_path):
    model = nn.Sequential(collections.OrderedDict({"a\x01\x0b\ufffeb": nn.Linear(8, 8)}))
    amp_fx.explain(amp_fx.transform(model, "cpu", example_inputs=torch.ones(2, 8))).save(tmp_path / "graph.svg")
    assert "a\\x01" in "".join(xml.dom.minidom.parse(str(tmp_path / "graph.svg")).toxml())


def test_the_page_has_the_code_by_module_with_its_casts_marked(examples):
    model = nn.Sequential(collections.OrderedDict({"<b>": mlp(), "head": nn.Linear(4, 2)}))
    report = amp_fx.explain(transform(model, torch.randn(2, 8), examples=examples))
    page = report._repr_html_()
    assert page.count("<mark") == report.casts and "<summary><b>&lt;b&gt;</b>" in page and "<b><b>" not in page
    assert report.filter("head")._repr_html_().count("<mark") == report.filter("head").casts
    assert not re.search(r"\b0 B", page + str(report)) and ("unknown until" in page) != examples


def test_attention_counts_in_its_operands_dtype_whichever_kernel_it_takes():
    def attend(m, x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, m.bias)

    mixed = transform(Model(attend, bias=nn.Parameter(torch.randn(4, 4))), torch.randn(1, 2, 4, 8))
    assert amp_fx.explain(mixed).flop_shares == {"bfloat16": 1.0}
