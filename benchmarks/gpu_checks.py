"""The checks of gpu.py. Each prints its rows as it goes.

amp_fx runs before eager does, since some faults show only in a process's first call of a kernel.
"""

import collections
import contextlib
import copy
import faulthandler
import functools
import json
import statistics
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from oracle import BF16, FP16, assert_same, eager, events, mlp, observed, relative_error
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx
from amp_fx.module.mixed import session_of

TESTS = Path(__file__).parents[1] / "tests"


def require_graphs(mixed: nn.Module) -> None:
    """A call whose capture has failed still gives eager's bits, and would pass for one that has worked."""
    session = session_of(mixed)
    failures = [found.reason for found in session.breaks if found.is_internal]
    assert session.graphs and not failures, f"the calls ran with no graph: {failures}"


@dataclass(frozen=True)
class Checks:
    """`shard` says which part of a long sweep is this process's."""

    name: str
    device: str
    shard: int
    shards: int

    def report(self, case: str, result: str, detail: str = "") -> None:
        print(
            "row: " + json.dumps([self.name, case, result, " ".join(detail.split())[:150]]),
            file=sys.__stdout__,
            flush=True,
        )

    @contextlib.contextmanager
    def case(self, case: str, *, is_silent: bool = False) -> Iterator[list[str]]:
        """Reports whether the block has raised, with what it has added to the list."""
        details: list[str] = []
        try:
            yield details
        except ModuleNotFoundError as error:
            self.report(case, "skipped", f"needs {error.name}")
        except Exception as error:
            print(f"\n{case}\n{traceback.format_exc()}", file=sys.stderr, flush=True)
            self.report(case, "FAILED", f"{' '.join(details)} {error!r}")
        else:
            if not is_silent:
                self.report(case, "ok", " ".join(details))

    @property
    def is_toy(self) -> bool:
        return self.device == "cpu"

    def llama(self) -> nn.Module:
        import transformers as hf

        sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
        config = hf.LlamaConfig(vocab_size=99, num_hidden_layers=1, pad_token_id=0, **sizes)
        return hf.LlamaForCausalLM(config).to(self.device).eval()

    def architectures(self) -> None:
        import architectures

        names = list(architectures.ARCHITECTURES)[self.shard :: self.shards]
        for name in (names[0], names[-1]) if self.is_toy else names:
            for dtype in (BF16,) if self.is_toy else (FP16, BF16):
                with self.case(f"{name}, {dtype}") as details:
                    try:
                        report = architectures.judge(name, self.device, dtype)
                    except (AssertionError, RuntimeError):
                        if architectures.has_oracle(name, self.device, dtype):
                            raise
                        details.append("no oracle: eager does not repeat itself, or raises")
                    else:
                        failures = [row.reason for row in report if row.operator == "no capture"]
                        assert report.casts and not failures, f"the calls ran with no graph: {failures}"

    def tests(self) -> None:
        import pytest

        check = self

        class Rows:
            def pytest_collectreport(self, report: pytest.CollectReport) -> None:
                if report.failed:
                    check.report(report.nodeid, "FAILED", report.longreprtext.splitlines()[-1])

            def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
                if report.failed:
                    check.report(report.nodeid, "FAILED", report.longreprtext.splitlines()[-1])
                if report.when == "call" or report.skipped:
                    outcomes[report.outcome] += 1

        outcomes: collections.Counter[str] = collections.Counter()
        files = [str(path) for path in sorted(TESTS.rglob("test_*.py")) if "mark.cuda" in path.read_text("utf-8")]
        with contextlib.redirect_stdout(sys.stderr):
            pytest.main(["-m", "cuda", "-q", "-p", "no:cacheprovider", "--capture=no", *files], [Rows()])
        counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
        self.report(
            "those marked cuda", "FAILED" if outcomes["failed"] else "ok" if outcomes["passed"] else "skipped", counts
        )

    def from_the_cpu(self) -> None:
        model, ids = self.llama().cpu(), torch.randint(3, 90, (2, 16))
        with self.case("transformed and frozen on the CPU, then moved"), torch.no_grad():
            mixed = amp_fx.transform(model, self.device, FP16, example_inputs=ids)
            frozen, ids = amp_fx.freeze(mixed).to(self.device), ids.to(self.device)
            logits = frozen(ids).logits
            assert_same(logits, eager(model.to(self.device), FP16, self.device)(ids).logits)
            require_graphs(frozen)
            assert frozen.lm_head.weight.dtype == FP16

    def operators(self) -> None:
        import op_samples as db

        chunk = db.OPERATORS[self.shard :: self.shards]
        if self.is_toy:  # a few that autocast changes on the CPU, in every version
            chunk = [each for each in db.OPERATORS if each.name in ("addmm", "prod", "quantile")]
        with self.case(f"part {self.shard + 1} of {self.shards}") as details:
            checked, wrong = db.compare_values(chunk, 2, self.device, BF16 if self.is_toy else FP16)
            details.append(f"{checked} samples")
            assert checked and not wrong, sorted(wrong)

    def attention(self) -> None:
        model, ids = self.llama(), torch.randint(3, 90, (2, 16), device=self.device)
        ways = [amp_fx.transform(model, self.device, FP16), eager(model, FP16, self.device)]
        for case, mask in {"no padding": torch.ones_like(ids), "padding": torch.ones_like(ids).triu()}.items():
            with self.case(case) as details, torch.no_grad():
                runs = [lambda way=way, mask=mask: way(ids, attention_mask=mask).logits for way in ways]
                assert_same(*(run() for run in runs))
                ours, theirs = ({e.name for e in events(run) if "::_scaled_dot_product" in e.name} for run in runs)
                details += sorted(ours)
                assert ours == theirs, f"eager calls {theirs}"
                require_graphs(ways[0])

    def rnn(self) -> None:
        for kind in (nn.GRU, nn.RNN) if self.is_toy else (nn.LSTM, nn.GRU, nn.RNN):
            with self.case(kind.__name__):
                model, x = kind(8, 8, 2).to(self.device), torch.randn(4, 3, 8, device=self.device)
                plain = copy.deepcopy(model)
                found = observed(model, amp_fx.transform(model, self.device, FP16), (x,))
                assert_same(found, observed(plain, eager(plain, FP16, self.device), (x,)))

    def checkpointing(self) -> None:
        def trained(wrap: Callable[..., Callable[..., torch.Tensor]], reentrant: bool) -> object:
            torch.manual_seed(0)
            model, x = mlp().to(self.device), torch.randn(4, 8, device=self.device, requires_grad=True)
            run = wrap(lambda x: checkpoint(model, x, use_reentrant=reentrant).float() + model(x))
            optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(self.device, 2.0**12)
            for _ in range(4):
                optimizer.zero_grad()
                scaler.scale(run(x).square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
            if isinstance(run, nn.Module):
                require_graphs(run)
            return model.state_dict()

        for reentrant, recompute in ((False, False), (True, False), (False, True)):
            with self.case(f"GradScaler, {reentrant=}, {recompute=}"):
                ours = trained(lambda f, r=recompute: amp_fx.transform(f, self.device, FP16, recompute=r), reentrant)
                assert_same(ours, trained(lambda f: eager(f, FP16, self.device), reentrant))

    def static_cache(self) -> None:
        import transformers as hf

        # Llama's keys are float32 and its values are not, which a static cache refuses under eager autocast too.
        config = hf.GPT2Config(vocab_size=99, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        model, ids = hf.GPT2LMHeadModel(config).to(self.device).eval(), torch.randint(3, 90, (1, 8), device=self.device)
        options = {"max_new_tokens": 4, "cache_implementation": "static", "do_sample": False}
        mixed = amp_fx.transform(model, self.device, FP16, example_inputs=ids)
        for case, way in {"transform": mixed, "freeze": amp_fx.freeze(mixed)}.items():
            with self.case(f"{case}: the tokens of generate"):
                tokens, plain = way.generate(ids, **options), copy.deepcopy(model)
                assert_same(tokens, eager(plain.generate, FP16, self.device)(ids, disable_compile=True, **options))

    def replayed(self, call: Callable[[], object]) -> Callable[[], object]:
        """`call`, as a CUDA graph that gives its result. A CPU has none, and calls it again."""
        if self.is_toy:
            return call
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            call()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = call()
        return lambda: graph.replay() or result

    def cuda_graph(self) -> None:
        model, x = mlp().to(self.device).eval(), torch.randn(4, 8, device=self.device)
        with self.case("replay, also after load_state_dict"), torch.no_grad():
            frozen = amp_fx.freeze(amp_fx.transform(model, self.device, FP16, example_inputs=x))
            replay = self.replayed(lambda: frozen(x))
            x.normal_()
            frozen.load_state_dict((other := mlp().to(self.device)).state_dict())
            assert_same(replay(), eager(other, FP16, self.device)(x))
            require_graphs(frozen)
        with self.case("a model of transformers, after one call"), torch.no_grad():
            llama, ids = self.llama(), torch.randint(3, 90, (1, 16), device=self.device)
            served = amp_fx.freeze(amp_fx.transform(llama, self.device, FP16))
            replay = self.replayed(lambda: served(ids, use_cache=False).logits)
            plain_replay = self.replayed(lambda: eager(llama, FP16, self.device)(ids, use_cache=False).logits)
            ids.random_(3, 90)
            assert_same(replay(), plain_replay())
            require_graphs(served)
        with self.case("make_graphed_callables"):
            plain, mixed = copy.deepcopy(model.train()), amp_fx.transform(model, self.device, FP16)
            graphed = mixed if self.is_toy else torch.cuda.make_graphed_callables(mixed, (x.clone(),))
            # One step, since a second would add its gradients to the memory that the replay has just overwritten.
            found = observed(model, graphed, (x,), steps=1)
            assert_same(found, observed(plain, eager(plain, FP16, self.device), (x,), steps=1))
            require_graphs(mixed)

    def speed(self) -> None:
        import run

        dtype, hardware = torch.get_autocast_dtype(self.device), "CPU" if self.is_toy else torch.cuda.get_device_name()
        warnings.filterwarnings("error", "amp_fx")  # a failed capture would be timed as if it had worked
        self.report("hardware", "ok", f"{hardware}, torch {torch.__version__}, {dtype}")
        works = {name: run.workloads(self.device)[name]() for name in ("encoder", "encoder-training")}
        for compiled in (False,) if self.is_toy else (False, True):  # last, since it may meet the time limit
            for name, built in works.items():
                work = run.Work(
                    built.model.to(self.device).train(built.kind == "training"), built.x.to(self.device), built.kind
                )
                calls = run.contenders(work, self.device, dtype, compiled)
                calls = {
                    way: call for way, call in calls.items() if way == run.BASELINE or ("compile" in way) == compiled
                }
                calls.pop(run.HELD_OPEN, None)
                if work.kind == "training" and not compiled:
                    lean = amp_fx.transform(work.model, self.device, dtype, recompute=True)
                    calls["amp_fx, recompute=True"] = lambda work=work, lean=lean: work.run(lean)
                elif not compiled:
                    with self.case("recording the frozen encoder"):
                        calls["amp_fx.freeze, CUDA graph"] = self.replayed(calls["amp_fx.freeze"])
                times = [
                    {way: run.seconds(call, self.device) for way, call in calls.items()}
                    for _ in range(5 if self.is_toy else 30)
                ]
                median = {way: statistics.median(each[way] for each in times[3:]) for way in calls}
                for way, call in calls.items():
                    peak = run.peak_megabytes(call, self.device)
                    self.report(
                        f"{name}: {way}",
                        f"{median[run.BASELINE] / median[way]:.2f}x",
                        f"{median[way] * 1000:.2f} ms, peak {peak:.0f} MB",
                    )

    def float8(self) -> None:
        """A feed-forward block, frozen, for one token and for many."""
        import run

        width = 64 if self.is_toy else 4096
        model = (
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)).to(self.device).eval()
        )
        policy = amp_fx.Policy.load(self.device).override("lower", modules=nn.Linear, dtype=torch.float8_e4m3fn)
        for rows in (1, width):
            x = torch.randn(rows, width, device=self.device, dtype=BF16)
            ways = {
                name: amp_fx.freeze(amp_fx.transform(model, self.device, BF16, policy=given, example_inputs=x))
                for name, given in (("bfloat16", None), ("amp_fx", policy))
            }
            require_graphs(ways["amp_fx"])
            with self.case(f"{rows} rows: torchao", is_silent=True):
                from torchao import quantization

                recipe = quantization.Float8DynamicActivationFloat8WeightConfig(granularity=quantization.PerRow())
                if not self.is_toy:  # it has no product on a CPU
                    quantization.quantize_(theirs := copy.deepcopy(model).bfloat16(), recipe)
                    ways["torchao"] = theirs
            with torch.no_grad():
                errors = {name: relative_error(way(x), model(x.float())) for name, way in ways.items()}
                calls = {name: functools.partial(way, x) for name, way in ways.items()}
                times = [{name: run.seconds(call, self.device) for name, call in calls.items()} for _ in range(20)]
            median = {name: statistics.median(turn[name] for turn in times[3:]) for name in ways}
            for name in ways:
                detail = f"{median[name] * 1000:.2f} ms, error {errors[name]:.3f}"
                self.report(f"{rows} rows: {name}", f"{median['bfloat16'] / median[name]:.2f}x", detail)


if __name__ == "__main__":
    name, device, shard, shards = sys.argv[1:]
    warnings.simplefilter("ignore")
    faulthandler.enable()
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(name in ("architectures", "rnn"), warn_only=True)
    checks = Checks(name, device, int(shard), int(shards))
    with checks.case("all", is_silent=True):
        getattr(checks, name)()
