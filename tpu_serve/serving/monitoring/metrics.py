"""Prometheus metrics, under the names that vLLM's gateways and dashboards read."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from tpu_serve.engine.speculation import SpeculationStats
from tpu_serve.outputs import RequestOutput
from tpu_serve.serving.engine_thread import EngineStats

if TYPE_CHECKING:
    from tpu_serve.engine.engine import Engine

LABELS = ("engine", "model_name")
LATENCY_BUCKETS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 5, 7.5)]


class Metrics(Collector):
    """Holds the counters that the server updates, and reads the engine's gauges whenever it is scraped."""

    def __init__(self, model_name: str, stats: Callable[[], EngineStats]) -> None:
        self._labels, self._stats, self._registry = ("0", model_name), stats, CollectorRegistry()
        self._has_prefix_cache = False
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        def counter(name: str, help_text: str) -> Counter:
            return Counter(f"vllm:{name}", help_text, LABELS, registry=self._registry).labels(*self._labels)

        def seconds(name: str, help_text: str) -> Histogram:
            histogram = Histogram(
                f"vllm:{name}_seconds", help_text, LABELS, registry=self._registry, buckets=LATENCY_BUCKETS
            )
            return histogram.labels(*self._labels)

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self.generation_tokens = counter("generation_tokens", "Generated tokens.")
        self.prefix_cache_queries = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self.prefix_cache_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self.time_to_first_token = seconds("time_to_first_token", "From a call's arrival to a sequence's first token.")
        self.inter_token_latency = seconds("inter_token_latency", "Between a sequence's tokens.")
        self.e2e_request_latency = seconds("e2e_request_latency", "From a call's arrival to a sequence's last token.")
        self.request_queue_time = seconds("request_queue_time", "From a request's queueing to its first step.")
        finished = Counter(
            "vllm:request_success", "Sequences that ended.", (*LABELS, "finished_reason"), registry=self._registry
        )
        reasons = ("stop", "length", "abort", "error")
        self.finished = {reason: finished.labels(*self._labels, reason) for reason in reasons}

    def describe_cache(self, engine: "Engine") -> None:
        """Publishes the KV cache's settings as labels. Endpoint pickers size their prefix index from the first two."""
        config, cache_size = engine.config, engine.plan.cache_size
        self._has_prefix_cache = config.enable_prefix_caching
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

    def count_prompt(self, output: RequestOutput, queue_time: float) -> None:
        """Records a prompt whose prefill has finished."""
        self.request_queue_time.observe(queue_time)
        self.prompt_tokens.inc(len(output.prompt_token_ids))
        if self._has_prefix_cache:
            self.prefix_cache_queries.inc(len(output.prompt_token_ids))
            self.prefix_cache_hits.inc(output.num_cached_tokens)

    def text(self) -> bytes:
        """Returns the body of GET /metrics."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for kind, name, help_text, value in (
            (GaugeMetricFamily, "num_requests_running", "Sequences in the running batch.", stats.running),
            (GaugeMetricFamily, "num_requests_waiting", "Sequences that wait to run.", stats.waiting),
            (GaugeMetricFamily, "kv_cache_usage_perc", "The fraction of blocks in use, 0 to 1.", stats.cache_usage),
            (CounterMetricFamily, "num_preemptions", "Sequences that had to give up their blocks.", stats.preemptions),
        ):
            family = kind(f"vllm:{name}", help_text, labels=LABELS)
            family.add_metric(self._labels, value)
            yield family
        if stats.drafts:
            yield from self._speculation_metrics(stats.drafts)

    def _speculation_metrics(self, counts: SpeculationStats) -> Iterator[Metric]:
        for name, help_text, value in (
            ("drafts", "Drafts that were verified.", counts.drafts),
            ("draft_tokens", "Tokens in drafts.", counts.tokens),
            ("accepted_tokens", "Drafted tokens that were accepted.", sum(counts.accepted_at)),
        ):
            family = CounterMetricFamily(f"vllm:spec_decode_num_{name}", help_text, labels=LABELS)
            family.add_metric(self._labels, value)
            yield family
        help_text, labels = "Accepted tokens, by position in the draft.", (*LABELS, "position")
        family = CounterMetricFamily("vllm:spec_decode_num_accepted_tokens_per_pos", help_text, labels=labels)
        for position, value in enumerate(counts.accepted_at):
            family.add_metric((*self._labels, str(position)), value)
        yield family
