"""The checks of gpu.py. Each prints its rows as it goes."""

import contextlib
import copy
import json
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from oracle import BF16, FP16, assert_same, eager, events, mlp, observed
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx


@dataclass(frozen=True)
class Checks:
    """`shard` says which part of a long sweep is this process's."""

    name: str
    device: str
    shard: int
    shards: int

    def report(self, case: str, result: str, detail: str = "") -> None:
        print("row: " + json.dumps([self.name, case, result, " ".join(detail.split())[:150]]), flush=True)

    @contextlib.contextmanager
    def case(self, case: str) -> Iterator[list[str]]:
        """Reports whether the block has raised, with what it has added to the list."""
        details: list[str] = []
        try:
            yield details
        except Exception as error:
            self.report(case, "FAILED", f"{' '.join(details)} {error!r}")
        else:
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

        for name in list(architectures.ARCHITECTURES)[self.shard :: self.shards][: 1 if self.is_toy else None]:
            for dtype in (FP16, BF16):
                try:
                    architectures.control(name, self.device, dtype)
                except Exception as error:
                    self.report(f"{name}, {dtype}", "no oracle", f"eager against eager: {error!r}")
                    continue
                with self.case(f"{name}, {dtype}"):
                    architectures.judge(name, self.device, dtype)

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
        ways = [eager(model, FP16, self.device), amp_fx.transform(model, self.device, FP16)]
        for case, mask in {"no padding": torch.ones_like(ids), "padding": torch.ones_like(ids).triu()}.items():
            with self.case(case) as details, torch.no_grad():
                runs = [lambda way=way, mask=mask: way(ids, attention_mask=mask).logits for way in ways]
                assert_same(*(run() for run in runs))
                theirs, ours = ({e.name for e in events(run) if "::_scaled_dot_product" in e.name} for run in runs)
                details += sorted(ours)
                assert ours == theirs, f"eager calls {theirs}"

    def rnn(self) -> None:
        for kind in (nn.GRU, nn.RNN) if self.is_toy else (nn.LSTM, nn.GRU, nn.RNN):
            with self.case(kind.__name__):
                model, x = kind(8, 8, 2).to(self.device), torch.randn(4, 3, 8, device=self.device)
                plain = copy.deepcopy(model)
                expected = observed(plain, eager(plain, FP16, self.device), (x,))
                assert_same(observed(model, amp_fx.transform(model, self.device, FP16), (x,)), expected)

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
            return model.state_dict()

        for reentrant, recompute in ((False, False), (True, False), (False, True)):
            with self.case(f"GradScaler, {reentrant=}, {recompute=}"):
                ours = trained(lambda f, r=recompute: amp_fx.transform(f, self.device, FP16, recompute=r), reentrant)
                assert_same(ours, trained(lambda f: eager(f, FP16, self.device), reentrant))

    def static_cache(self) -> None:
        model, ids = self.llama(), torch.randint(3, 90, (1, 8), device=self.device)
        options = {"max_new_tokens": 4, "cache_implementation": "static", "do_sample": False}
        mixed = amp_fx.transform(model, self.device, FP16, example_inputs=ids)
        for case, way in {"transform": mixed, "freeze": amp_fx.freeze(mixed)}.items():
            with self.case(f"{case}: the tokens of generate"):
                expected = eager(copy.deepcopy(model).generate, FP16, self.device)(ids, disable_compile=True, **options)
                assert_same(way.generate(ids, **options), expected)

    def replayed(self, call: Callable[[], object]) -> Callable[[], object]:
        """`call`, as a CUDA graph that gives its result. A CPU has none, and calls it again."""
        if self.is_toy:
            return call
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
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
        with self.case("make_graphed_callables"):
            plain, mixed = copy.deepcopy(model.train()), amp_fx.transform(model, self.device, FP16)
            graphed = mixed if self.is_toy else torch.cuda.make_graphed_callables(mixed, (x.clone(),))
            assert_same(observed(model, graphed, (x,)), observed(plain, eager(plain, FP16, self.device), (x,)))

    def speed(self) -> None:
        import run

        dtype, hardware = torch.get_autocast_dtype(self.device), "CPU" if self.is_toy else torch.cuda.get_device_name()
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


if __name__ == "__main__":
    name, device, shard, shards = sys.argv[1:]
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(name in ("architectures", "rnn"), warn_only=True)
    getattr(Checks(name, device, int(shard), int(shards)), name)()
