"""Prometheus metrics, under the names that vLLM's gateways and dashboards read."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from tpu_serve.engine.drafts import DraftCounts
from tpu_serve.serving.engine_thread import Load

if TYPE_CHECKING:
    from tpu_serve.engine.engine import Engine

LABELS = ("engine", "model_name")
SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 5, 7.5)]


class Metrics(Collector):
    def __init__(self, model_name: str, load: Callable[[], Load]) -> None:
        self._labels, self._load, self._registry = ("0", model_name), load, CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"vllm:{name}", meaning, LABELS, registry=self._registry).labels(*self._labels)

        def seconds(name: str, meaning: str) -> Histogram:
            histogram = Histogram(f"vllm:{name}_seconds", meaning, LABELS, registry=self._registry, buckets=SECONDS)
            return histogram.labels(*self._labels)

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self.generation_tokens = counter("generation_tokens", "Generated tokens.")
        self.prefix_cache_queries = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self.prefix_cache_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self.time_to_first_token = seconds("time_to_first_token", "From a call's arrival to a sequence's first token.")
        self.inter_token_latency = seconds("inter_token_latency", "Between a sequence's tokens.")
        self.e2e_request_latency = seconds("e2e_request_latency", "From a call's arrival to a sequence's last token.")
        self.request_queue_time = seconds("request_queue_time", "From a request's queueing to its first step.")
        ended = Counter(
            "vllm:request_success", "Sequences that ended.", (*LABELS, "finished_reason"), registry=self._registry
        )
        self.ended = {reason: ended.labels(*self._labels, reason) for reason in ("stop", "length", "abort", "error")}

    def describe_cache(self, engine: "Engine") -> None:
        """Publishes the KV cache's settings as labels. Endpoint pickers size their prefix index from the first two."""
        config, cache_size = engine.config, engine.plan.cache_size
        labels = {
            "block_size": cache_size.block_size,
            "num_gpu_blocks": cache_size.num_blocks,
            "cache_dtype": config.kv_cache_dtype,
            "enable_prefix_caching": config.enable_prefix_caching,
            "gpu_memory_utilization": config.gpu_memory_utilization,
            "engine": self._labels[0],
        }
        info = Gauge("vllm:cache_config_info", "The KV cache's settings.", list(labels), registry=self._registry)
        info.labels(**labels).set(1)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        load = self._load()
        for kind, name, meaning, value in (
            (GaugeMetricFamily, "num_requests_running", "Sequences in the running batch.", load.running),
            (GaugeMetricFamily, "num_requests_waiting", "Sequences that wait to run.", load.waiting),
            (GaugeMetricFamily, "kv_cache_usage_perc", "The share of pages in use, from 0 to 1.", load.cache_usage),
            (CounterMetricFamily, "num_preemptions", "Sequences that had to give up their pages.", load.preemptions),
        ):
            family = kind(f"vllm:{name}", meaning, labels=LABELS)
            family.add_metric(self._labels, value)
            yield family
        if load.drafts:
            yield from self._of_drafts(load.drafts)

    def _of_drafts(self, counts: DraftCounts) -> Iterator[Metric]:
        for name, meaning, value in (
            ("drafts", "Drafts that were verified.", counts.drafts),
            ("draft_tokens", "Tokens in drafts.", counts.tokens),
            ("accepted_tokens", "Drafted tokens that were accepted.", sum(counts.accepted_at)),
        ):
            family = CounterMetricFamily(f"vllm:spec_decode_num_{name}", meaning, labels=LABELS)
            family.add_metric(self._labels, value)
            yield family
        meaning, labels = "Accepted tokens, by position in the draft.", (*LABELS, "position")
        family = CounterMetricFamily("vllm:spec_decode_num_accepted_tokens_per_pos", meaning, labels=labels)
        for position, value in enumerate(counts.accepted_at):
            family.add_metric((*self._labels, str(position)), value)
        yield family
