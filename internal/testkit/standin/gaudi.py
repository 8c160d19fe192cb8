"""A stand-in for vllm-gaudi, with the names that the probe wraps and no model.

Besides the variables in standin.go it reads:

    STANDIN_SET      a JSON object of runner attributes or configuration keys to change
    STANDIN_RENAME   if set, one of the methods that the probe wraps has another name
    STANDIN_RANKS    how many ranks to run
    STANDIN_BARE     the rank that loads no plugin, as if it were on another host
    STANDIN_FEWEST   it crashes in warmup if it has fewer decode buckets than this
    STANDIN_HURRY    if set, the probe waits only that many seconds for anything
    STANDIN_TIMED    if set, it prints the processor time of a step at the end
"""

import contextlib
import fcntl
import http.server
import importlib.metadata
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace

Bucket = tuple[int, int, int]
# A step is its prompts, each (query, context blocks), and its decode, (batch, block sum, top block).
Step = tuple[list[tuple[int, int]], Bucket | None]

CHANGES = json.loads(os.environ.get("STANDIN_SET", "{}"))
RANKS = int(os.environ.get("STANDIN_RANKS", "1"))
THEN = os.environ.get("STANDIN_THEN")
BLOCK_SIZE = 128
rank = 0


def flag(name: str, otherwise: int) -> int:
    return int(sys.argv[sys.argv.index(name) + 1]) if name in sys.argv else otherwise


def log(text: str) -> None:
    os.write(1, f"(Worker_TP{rank} pid={os.getpid()}) INFO 01-02 15:07:02 [standin.py:1] {text}\n".encode())


def doubling(first: int, last: int) -> list[int]:
    return [first, *doubling(2 * first, last)] if first < last else [last]


def first_fit(buckets: list[Bucket], key: Bucket) -> Bucket:
    for bucket in buckets:
        if bucket[0] >= key[0] and bucket[1] >= key[1] and bucket[2] >= key[2]:
            return bucket
    return key


class HPUBucketingManager:
    def __init__(self) -> None:
        self.prompt_buckets: list[Bucket] = []
        self.decode_buckets: list[Bucket] = []
        self.seed_decode_buckets: list[Bucket] | None = None
        self._fallback_max_ctx = 0
        self.num_hpu_blocks = flag("--num-gpu-blocks-override", 400)
        self.num_speculative_tokens = flag("--spec-tokens", 0)
        self.sequence_blocks = flag("--max-model-len", 2048) // BLOCK_SIZE

    def generate_prompt_buckets(self, longest: int) -> None:
        contexts = [0, *doubling(4, self.sequence_blocks)]
        self.prompt_buckets = [(1, query, context) for query in doubling(128, longest) for context in contexts]
        log(f"Generated {len(self.prompt_buckets)} prompt buckets [bs, query, num_blocks]: {self.prompt_buckets}")

    def generate_decode_buckets(self, widest: int) -> None:
        self.decode_buckets = [
            (batch, 1, blocks)
            for batch in doubling(1, widest)
            for blocks in doubling(4 * batch, batch * self.sequence_blocks)
        ]
        if self.num_speculative_tokens:
            self.seed_decode_buckets = self.decode_buckets
            self.decode_buckets = self.generate_spec_decode_buckets(self.decode_buckets)
        self._fallback_max_ctx = self.decode_buckets[-1][2]
        log(f"Generated {len(self.decode_buckets)} decode buckets [bs, query, num_blocks]: {self.decode_buckets}")

    def generate_spec_decode_buckets(self, seeds: list[Bucket]) -> list[Bucket]:
        width = 1 + self.num_speculative_tokens
        return sorted({*seeds, *((batch * width, 1, blocks * width) for batch, _, blocks in seeds)})

    def find_prompt_bucket(self, batch: int, query: int, context: int) -> Bucket:
        return first_fit(self.prompt_buckets, (batch, query, context))

    def find_decode_bucket(self, batch: int, blocks: int, _seeds: bool = False) -> Bucket:
        return first_fit(self.decode_buckets, (batch, 1, blocks))


class AsyncHPUModelRunnerOutput:
    def get_output(self) -> None:
        pass


class HPUModelRunner:
    def __init__(self) -> None:
        self.bucketing_manager = HPUBucketingManager()
        self.max_num_seqs = flag("--max-num-seqs", 256)
        self.max_num_batched_tokens = self.max_cudagraph_capture_size = flag("--max-num-batched-tokens", 2048)
        self.max_model_len = flag("--max-model-len", 2048)
        self.block_size = self.attn_block_size = BLOCK_SIZE
        self.max_prefill_batch_size = 1
        self.mamba_chunk_size = 0
        self.enable_bucketing = True
        self.skip_warmup = os.environ.get("VLLM_SKIP_WARMUP") == "true"
        self.is_pooling_model = self.use_contiguous_pa = self.use_merged_prefill = False
        self.interleaved_sliding_window = self.model_has_chunked_attention = False
        self.model_config = SimpleNamespace(model="tiny", enforce_eager="--enforce-eager" in sys.argv)
        self.cache_config = SimpleNamespace(block_size=BLOCK_SIZE)
        self.parallel_config = SimpleNamespace(
            data_parallel_size=1, pipeline_parallel_size=1, tensor_parallel_size=RANKS
        )
        vars(self).update(CHANGES)
        self.step: Step = ([], None)
        self.seen: set[Bucket] = set()
        self.warming = False

    def warmup_model(self) -> None:
        manager = self.bucketing_manager
        manager.generate_prompt_buckets(min(self.max_num_batched_tokens, self.max_model_len))
        if self.is_pooling_model:
            return
        manager.generate_decode_buckets(self.max_num_seqs)
        log(f"holds {manager.prompt_buckets + manager.decode_buckets} up to {manager._fallback_max_ctx} blocks")
        if self.skip_warmup:
            log("Skipping warmup...")
            return
        if len(manager.decode_buckets) < int(os.environ.get("STANDIN_FEWEST") or 0):
            sys.exit("out of device memory")
        self.warming = True
        self.warmup_sampler()
        self.warmup_graphs(manager.prompt_buckets, True)
        self.warmup_graphs(manager.decode_buckets, False)
        if THEN == "stall":
            log("stalled")
            signal.pause()
        self.warming = False
        log("Warmup finished in 49 secs, allocated 14.19 GiB of device memory")

    def warmup_sampler(self) -> None:
        log(f"sampler batches {sorted({bucket[0] for bucket in self.bucketing_manager.decode_buckets})}")

    def warmup_graphs(self, buckets: list[Bucket], is_prompt: bool) -> None:
        for bucket in reversed(buckets):
            self._prepare_dummy_scenario(bucket if is_prompt else None, None if is_prompt else bucket)

    def _prepare_dummy_scenario(self, prompt: Bucket | None, decode: Bucket | None) -> None:
        self.execute_model(([prompt[1:]] if prompt else [], decode and (decode[0], decode[2], decode[2])))
        self.sample_tokens().get_output()

    def execute_model(self, step: Step) -> None:
        self.step = step

    def _form_prefill_batch(self, query: int, context: int) -> Bucket:
        return self.bucketing_manager.find_prompt_bucket(1, query, context)

    def sample_tokens(self) -> AsyncHPUModelRunnerOutput:
        manager = self.bucketing_manager
        prompts, decode = self.step
        for query, context in prompts:
            manager.find_prompt_bucket(2, query, 0)  # a test for merging, which is no pass
            self.forward("prompt", getattr(self, FORM_PREFILL)(query, context))
        if decode:
            batch = manager.find_decode_bucket(decode[0], decode[1], False)[0]
            blocks = manager.find_decode_bucket(batch, decode[2 if self.use_contiguous_pa else 1])[2]
            self.forward("decode", (batch, 1, blocks))
        return AsyncHPUModelRunnerOutput()

    def forward(self, phase: str, bucket: Bucket) -> None:
        if bucket not in self.seen and not self.warming:
            log(f"Configuration: {(phase, *bucket)} was not warmed-up!")
        self.seen.add(bucket)


FORM_PREFILL = "_form_prefill_batch"
if os.environ.get("STANDIN_RENAME"):
    FORM_PREFILL = "_build_prefill_batch"
    setattr(HPUModelRunner, FORM_PREFILL, HPUModelRunner._form_prefill_batch)
    del HPUModelRunner._form_prefill_batch


class Store:
    """The store of torch.distributed, in one locked file."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def values(self) -> Iterator[dict[str, str]]:
        with self.path.open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            values = json.loads(file.read() or "{}")
            yield values
            file.truncate(0)
            json.dump(values, file)

    def set(self, key: str, value: str) -> None:
        with self.values() as values:
            values[key] = value

    def get(self, key: str) -> bytes:
        with self.values() as values:
            return values[key].encode()

    def check(self, keys: list[str]) -> bool:
        with self.values() as values:
            return all(key in values for key in keys)

    def compare_set(self, key: str, _absent: str, value: str) -> bytes:
        with self.values() as values:
            return values.setdefault(key, value).encode()


def install(folder: Path) -> None:
    """Makes the modules and the package metadata that the probe looks for."""
    config = {"hw": "gaudi2", "bridge_mode": "eager", "bucketing_strategy": "exp", **CHANGES}
    config["enable_fsdpa_slicing"] = os.environ.get("VLLM_HPU_FSDPA_SLICE_ENABLED") != "false"
    modules: dict[str, dict[str, object]] = {
        "vllm_gaudi.extension.bucketing.common": {"HPUBucketingManager": HPUBucketingManager},
        "vllm_gaudi.extension.runtime": {"get_config": lambda: SimpleNamespace(get_all=lambda: config)},
        "vllm_gaudi.v1.worker.hpu_model_runner": {
            "HPUModelRunner": HPUModelRunner,
            "AsyncHPUModelRunnerOutput": AsyncHPUModelRunnerOutput,
            "HabanaMemoryProfiler": SimpleNamespace(current_device_memory_usage=iter(range(0, 1 << 60, 4096)).__next__),
        },
        "torch.distributed": {
            "get_rank": lambda: rank,
            "get_world_size": lambda: RANKS,
            "distributed_c10d": SimpleNamespace(_get_default_store=lambda: Store(folder / "store")),
        },
    }
    for name, members in modules.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)
    metadata = folder / "vllm_gaudi-0.26.0.dist-info" / "METADATA"
    metadata.parent.mkdir()
    metadata.write_text("Name: vllm_gaudi\nVersion: 0.26.0\n")
    sys.path.insert(0, str(folder))


def load_plugins() -> None:
    allowed = os.environ.get("VLLM_PLUGINS")
    for plugin in importlib.metadata.entry_points(group="vllm.general_plugins"):
        if plugin.name == "bucketwarm" and (allowed is None or plugin.name in allowed.split(",")):
            plugin.load()()
            if hurry := os.environ.get("STANDIN_HURRY"):
                vars(sys.modules[plugin.module]).update(ANSWER_SECONDS=float(hurry), MUSTER_SECONDS=float(hurry))


def start() -> HPUModelRunner:
    """Starts every rank, and returns the first once the others are warm and have exited."""
    global rank
    with tempfile.TemporaryDirectory() as folder:
        install(Path(folder))
        rank = next((other for other in range(1, RANKS) if os.fork() == 0), 0)
        if os.environ.get("STANDIN_BARE") != str(rank):
            load_plugins()
        runner = HPUModelRunner()
        for _ in range(2 if runner.skip_warmup else 1):
            runner.warmup_model()
        if rank > 0:
            os._exit(0)
        for _ in range(1, RANKS):
            os.wait()
    return runner


def run_steps(runner: HPUModelRunner) -> None:
    """Runs the same made-up steps as the other stand-ins."""
    count = int(os.environ.get("STANDIN_STEPS") or 0)
    rate = int(os.environ.get("STANDIN_RATE") or 0)
    spread = int(os.environ.get("STANDIN_BLOCKS") or 40)
    began, used = time.monotonic(), time.process_time()
    for i in range(count):
        if rate:
            time.sleep(max(0, began + i / rate - time.monotonic()))
        if i % 10 == 0:
            runner.execute_model(([(100 + i % 700, 0)], None))
        else:
            runner.execute_model(([], (1 + i % 7 + i % spread // 64, 8 + i % spread, 50 + i % spread)))
        runner.sample_tokens().get_output()
    log(f"ran {count} steps")
    if os.environ.get("STANDIN_TIMED"):
        log(f"nanoseconds a step: {(time.process_time() - used) * 1e9 / count:.0f}")


class Routes(http.server.BaseHTTPRequestHandler):
    runner: HPUModelRunner

    def answer(self, content_type: str, body: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self) -> None:
        """Answers /health and /v1/models alike."""
        self.answer("application/json", '{"data": [{"id": "tiny"}]}')

    def do_POST(self) -> None:
        """Answers /v1/completions, with a step for each token."""
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        tokens = len(request["prompt"])
        for i in range(request["max_tokens"]):
            blocks = 1 + (tokens + i) // BLOCK_SIZE
            self.runner.execute_model(([], (1, blocks, blocks)) if i else ([(tokens, 0)], None))
            self.runner.sample_tokens().get_output()
        events = ['{"choices": [{"text": "x"}]}'] * request["max_tokens"]
        events += ['{"choices": [{"finish_reason": "length"}]}', "[DONE]"]
        self.answer("text/event-stream", "".join(f"data: {event}\n\n" for event in events))


def main() -> None:
    if THEN == "deaf":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    runner = start()
    log("Application startup complete.")
    run_steps(runner)
    if THEN == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if THEN in ("serve", "deaf"):
        Routes.runner = runner
        http.server.HTTPServer(("127.0.0.1", flag("--port", 0)), Routes).serve_forever()


main()
