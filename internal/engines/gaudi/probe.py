"""bucketwarm's probe for vllm-gaudi.

vLLM loads this module as a plugin in each of its processes. Once the engine has made its own list
of buckets, the probe reports that and the engine's settings to bucketwarm, installs the answer,
and from then on reports each step. It decides nothing: protocol.go says what the messages mean.

The probe wraps private names of the engine. If one is missing, if bucketwarm is gone or slow, or
if anything here raises, the engine goes on as it would have alone.
"""

import atexit
import contextlib
import functools
import importlib
import importlib.metadata
import itertools
import json
import os
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Concatenate, ParamSpec, Protocol, TypedDict, TypeVar, cast

# How long a start waits for bucketwarm's answer and for the other ranks, and an exit for bucketwarm to read.
ANSWER_SECONDS = 60.0
MUSTER_SECONDS = 10.0
EXIT_SECONDS = 2.0
# How much is kept for a bucketwarm that has stopped reading: some ten thousand steps.
BACKLOG_BYTES = 1 << 20

RUNNER_MODULE = "vllm_gaudi.v1.worker.hpu_model_runner"
RUNNER_HOOKS = (
    "execute_model",
    "sample_tokens",
    "warmup_sampler",
    "warmup_graphs",
    "_prepare_dummy_scenario",
    "_form_prefill_batch",
)
MANAGER_HOOKS = ("generate_decode_buckets", "find_prompt_bucket", "find_decode_bucket")
# The settings to report: attributes of the runner, and keys of the plugin's own configuration.
RUNNER_SETTINGS = (
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_model_len",
    "block_size",
    "attn_block_size",
    "max_prefill_batch_size",
    "max_cudagraph_capture_size",
    "mamba_chunk_size",
    "enable_bucketing",
    "skip_warmup",
    "is_pooling_model",
    "use_contiguous_pa",
    "use_merged_prefill",
    "interleaved_sliding_window",
    "model_has_chunked_attention",
    "model_config.model",
    "model_config.enforce_eager",
    "cache_config.block_size",
    "parallel_config.data_parallel_size",
    "parallel_config.pipeline_parallel_size",
    "parallel_config.tensor_parallel_size",
)
MANAGER_SETTINGS = ("num_hpu_blocks", "num_speculative_tokens", "use_sliding_window")
CONFIG_SETTINGS = ("hw", "bridge_mode", "bucketing_strategy", "enable_fsdpa_slicing", "unified_attn")
# The attributes under which a runner keeps its probe, and an output the step that it belongs to.
RUNNER_TAG = "_bucketwarm_probe"
OUTPUT_TAG = "_bucketwarm_step"

P = ParamSpec("P")
R = TypeVar("R")
Bucket = tuple[int, ...]
# A lookup is the key that the engine looked for, and the bucket that it found.
Lookup = tuple[Sequence[object], Bucket]


class Lists(TypedDict):
    """An engine's buckets. Under speculative decoding, the decode buckets are the seeds."""

    prompt: Sequence[Sequence[int]]
    decode: Sequence[Sequence[int]]


class Answer(TypedDict, total=False):
    """What all ranks must do. Without buckets, they keep their own list."""

    buckets: Lists
    sampler_batches: list[int]
    cause: str


class Manager(Protocol):
    """The parts of HPUBucketingManager that hold its lists."""

    prompt_buckets: list[Bucket]
    decode_buckets: list[Bucket]
    seed_decode_buckets: list[Bucket] | None
    _fallback_max_ctx: int

    def generate_spec_decode_buckets(self, seeds: list[Bucket], /) -> list[Bucket]: ...


class Runner(Protocol):
    """HPUModelRunner."""

    bucketing_manager: Manager


class Store(Protocol):
    """The key-value store through which torch.distributed's ranks have found each other."""

    def set(self, key: str, value: str, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def check(self, keys: list[str], /) -> bool: ...
    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes: ...


encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=int).encode


class Link:
    """A connection to bucketwarm, which listens beside this file. Messages are lines of JSON."""

    def __init__(self) -> None:
        self.backlog = bytearray()
        self.dropped = 0
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self.socket.settimeout(ANSWER_SECONDS)
        # A socket's path must be short, so it is reached through a descriptor of its folder.
        folder = os.open(os.path.dirname(__file__), os.O_RDONLY)
        try:
            self.socket.connect(f"/proc/self/fd/{folder}/socket")
        finally:
            os.close(folder)

    def ask(self, message: Mapping[str, object]) -> str:
        """Sends a message and waits for the reply. Only the start may do that."""
        self.socket.sendall(encode(message).encode() + b"\n")
        with self.socket.makefile("rb") as replies:
            reply = replies.readline()
        if not reply.endswith(b"\n"):
            raise ConnectionError("bucketwarm has gone")
        return reply.decode()

    def tell(self, message: str) -> None:
        """Sends as much as the socket takes without waiting, and keeps the rest for the next call."""
        if len(self.backlog) > BACKLOG_BYTES:
            self.dropped += 1
        else:
            if self.dropped:
                message = f"{encode({'dropped': self.dropped})}\n{message}"
                self.dropped = 0
            self.backlog += f"{message}\n".encode()
        try:
            sent = self.socket.send(self.backlog)
        except BlockingIOError:
            return
        del self.backlog[:sent]

    def finish(self) -> None:
        """Gives the backlog a little time to go out, as the process ends."""
        with contextlib.suppress(OSError):
            self.socket.settimeout(EXIT_SECONDS)
            self.socket.sendall(self.backlog)


def warn(error: Exception) -> None:
    # The engine's output goes through bucketwarm, so that may have gone too.
    with contextlib.suppress(OSError):
        print(f"bucketwarm's probe has failed, and the engine goes on: {error!r}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def harmless() -> Iterator[None]:
    """Keeps an error from the engine, and tells bucketwarm of it if that can be done."""
    try:
        yield
    except Exception as error:
        warn(error)
        with contextlib.suppress(OSError), contextlib.closing(Link().socket) as connection:
            connection.sendall(encode({"failed": repr(error)}).encode() + b"\n")


def wrap(owner: object, name: str, wrapper: Callable[Concatenate[Callable[P, R], P], R]) -> None:
    """Replaces a method of an object or a class with wrapper, whose first argument is the original."""
    original = getattr(owner, name)
    if not isinstance(owner, type):
        setattr(owner, name, functools.partial(wrapper, original))
        return

    @functools.wraps(original)
    def method(*args: P.args, **kwargs: P.kwargs) -> R:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, method)


def read_settings(runner: Runner) -> dict[str, object]:
    config = importlib.import_module("vllm_gaudi.extension.runtime").get_config().get_all()
    settings = {name: config.get(name) for name in CONFIG_SETTINGS}
    settings |= {name: getattr(runner.bucketing_manager, name, None) for name in MANAGER_SETTINGS}
    settings |= {name: functools.reduce(getattr, name.split("."), runner) for name in RUNNER_SETTINGS}
    settings["version"] = importlib.metadata.version("vllm_gaudi")
    return settings


def read_lists(manager: Manager) -> Lists:
    decodes = manager.seed_decode_buckets or manager.decode_buckets
    return {"prompt": list(manager.prompt_buckets), "decode": list(decodes)}


def install(manager: Manager, lists: Lists) -> None:
    """Replaces the lists, and what the engine derives from them. If it raises, nothing has changed."""
    prompts = sorted(tuple(bucket) for bucket in lists["prompt"])
    seeds = sorted(tuple(bucket) for bucket in lists["decode"])
    speculates = manager.seed_decode_buckets is not None
    decodes = manager.generate_spec_decode_buckets(seeds) if speculates else seeds
    if not hasattr(manager, "_fallback_max_ctx"):
        raise AttributeError("the bucketing manager has no _fallback_max_ctx")
    manager._fallback_max_ctx = max(bucket[2] for bucket in decodes)
    manager.prompt_buckets = prompts
    manager.decode_buckets = decodes
    manager.seed_decode_buckets = seeds if speculates else None


class Group:
    """The ranks that run each step together, and so must hold the same list.

    They agree through their store, since a collective call would hang on a rank that has no probe.
    Whoever writes the decision first decides for all, so a rank that gives up waiting is safe too.
    """

    rounds = itertools.count()

    def __init__(self) -> None:
        distributed = importlib.import_module("torch.distributed")
        self.rank: int = distributed.get_rank()
        self.store: Store = distributed.distributed_c10d._get_default_store()
        prefix = f"bucketwarm/{next(self.rounds)}"
        self.members = [f"{prefix}/rank/{rank}" for rank in range(distributed.get_world_size())]
        self.decision = f"{prefix}/decision"

    def wait(self, keys: list[str], seconds: float) -> bool:
        """Reports whether all the keys have appeared in time. A decision ends the wait."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self.store.check([self.decision]):
            if self.store.check(keys):
                return True
            time.sleep(0.01)
        return False

    def agree(self, state: str, ask: Callable[[], Answer]) -> Answer:
        """Returns the same answer on every rank. Only the first calls ask, so all must have its state."""
        if len(self.members) == 1:
            return ask()
        self.store.set(self.members[self.rank], state)
        proposal = ask() if self.rank == 0 else self.follow()
        if "buckets" in proposal:
            if not self.wait(self.members, MUSTER_SECONDS):
                proposal = {"cause": "a rank has no working probe: run the engine under bucketwarm on every host"}
            elif len({self.store.get(member) for member in self.members}) > 1:
                proposal = {"cause": "the ranks differ in their settings or their own lists"}
        return cast(Answer, json.loads(self.store.compare_set(self.decision, "", encode(proposal))))

    def follow(self) -> Answer:
        """Waits for the first rank's decision, and returns what to propose if there is none."""
        if self.wait(self.members[:1], MUSTER_SECONDS):
            self.wait([self.decision], ANSWER_SECONDS + 2 * MUSTER_SECONDS)
        return {"cause": "a rank gave up waiting for the first"}


class Probe:
    """Follows one model runner. Only on the first rank of a group does it have a link."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.manager = runner.bucketing_manager
        # Nothing is wrapped unless every name is there.
        for name in RUNNER_HOOKS:
            getattr(runner, name)
        for name in (*MANAGER_HOOKS, "generate_spec_decode_buckets"):
            getattr(self.manager, name)
        module = sys.modules[RUNNER_MODULE]
        self.memory_in_use: Callable[[], float] = module.HabanaMemoryProfiler.current_device_memory_usage
        self.deferred_output: type = module.AsyncHPUModelRunnerOutput

        # The link is first asked, which can block. Steps get it only once it no longer can.
        self.asked: Link | None = None
        self.link: Link | None = None
        self.hello: dict[str, object] | None = None
        self.answer: Answer = {}
        # The bucket that is being warmed, when that began, and the memory in use then.
        self.warming: tuple[object, int, float] | None = None
        self.in_warmup = False
        self.in_prefill = False
        self.steps = 0
        self.began = 0
        self.prompts: list[Lookup] = []
        self.decodes: list[Lookup] = []
        # Each wait for the device has the number of its step, its start and its end.
        self.waits: deque[list[int]] = deque(maxlen=64)

        for name in MANAGER_HOOKS:
            wrap(self.manager, name, getattr(self, name))
        for name in RUNNER_HOOKS:
            wrap(runner, name, getattr(self, name.lstrip("_")))

    def tell(self, message: Callable[P, str], *args: P.args, **kwargs: P.kwargs) -> None:
        """Makes a message and sends it without waiting. After an error it sends no more."""
        if self.link is None:
            return
        try:
            self.link.tell(message(*args, **kwargs))
        except Exception as error:
            self.link = None
            warn(error)

    # Choosing the buckets.

    def generate_decode_buckets(self, original: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """The engine makes its decode list last, so after this call both lists exist."""
        result = original(*args, **kwargs)
        with harmless():
            self.choose()
        return result

    def choose(self) -> None:
        own, settings = read_lists(self.manager), read_settings(self.runner)
        hello: dict[str, object] = {"settings": settings, "own": own}
        # An engine that skips its warmup makes the same lists twice.
        repeated = hello == self.hello
        if not repeated:
            self.hello, self.answer, self.link = hello, {}, None
            # Each host may keep the model under another path.
            state = encode([own, settings | {"model_config.model": None}])
            self.answer = Group().agree(state, self.ask)
        link, self.asked = self.asked, None
        if "buckets" in self.answer:
            install(self.manager, self.answer["buckets"])
        if link is not None:
            link.ask({"installed": read_lists(self.manager), "cause": self.answer.get("cause", "")})
            link.socket.setblocking(False)
            atexit.register(link.finish)
            self.link = link

    def ask(self) -> Answer:
        with harmless():
            link = Link()
            answer = cast(Answer, json.loads(link.ask({"hello": self.hello})))
            self.asked = link
            return answer
        return {}

    # Warmup.

    def warmup_sampler(self, original: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """The sampler is warmed for each batch size in the decode list, so more are lent to that."""
        decodes = self.manager.decode_buckets
        lent = [(batch, 1, batch) for batch in self.answer.get("sampler_batches", [])]
        self.manager.decode_buckets = sorted([*decodes, *lent])
        try:
            return original(*args, **kwargs)
        finally:
            self.manager.decode_buckets = decodes

    def warmup_graphs(self, original: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        result = original(*args, **kwargs)
        self.mark_warmup(None)
        return result

    def prepare_dummy_scenario(self, original: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """The engine warms one bucket with this call. Its arguments are a prompt and a decode bucket."""
        if self.in_warmup:
            self.mark_warmup(args)
        return original(*args, **kwargs)

    def mark_warmup(self, buckets: object) -> None:
        """Ends the warmup of one bucket and starts the next, so the engine's work between them counts."""
        ended, self.warming = self.warming, None
        if self.link is None:
            return
        with harmless():
            now, memory = time.perf_counter_ns(), self.memory_in_use()
            if ended is not None:
                warmed = {"buckets": ended[0], "nanos": now - ended[1], "bytes": int(memory - ended[2])}
                self.tell(encode, {"warmed": warmed})
            if buckets is not None:
                self.warming = (buckets, now, memory)

    # Steps. The engine runs each with execute_model and then sample_tokens.

    def execute_model(self, original: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        self.began = time.perf_counter_ns()
        self.prompts, self.decodes = [], []
        return original(*args, **kwargs)

    def form_prefill_batch(self, original: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """A prompt lookup outside this call only tests whether prompts could share a pass."""
        self.in_prefill = True
        try:
            return original(*args, **kwargs)
        finally:
            self.in_prefill = False

    def find_prompt_bucket(self, original: Callable[P, Bucket], /, *args: P.args, **kwargs: P.kwargs) -> Bucket:
        bucket = original(*args, **kwargs)
        if self.in_prefill:
            self.prompts.append((args, bucket))
        return bucket

    def find_decode_bucket(self, original: Callable[P, Bucket], /, *args: P.args, **kwargs: P.kwargs) -> Bucket:
        bucket = original(*args, **kwargs)
        self.decodes.append((args[:2], bucket))
        return bucket

    def sample_tokens(self, original: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        output = original(*args, **kwargs)
        if not self.in_warmup and (self.prompts or self.decodes):
            self.tell(self.step_message, output)
        self.prompts, self.decodes = [], []
        return output

    def step_message(self, output: object) -> str:
        """Writes the JSON by hand, since the encoder would take as long as all the rest of a step's report."""
        handed_at = time.perf_counter_ns()
        self.steps += 1
        ending = ""
        if isinstance(output, self.deferred_output):
            ending = ',"deferred":true'
            setattr(output, OUTPUT_TAG, (self, self.steps))
        elif any(getattr(output, "sampled_token_ids", ())):
            ending = ',"sampled":true'
        prompts = ",".join([f"[[{n},{q},{c}],[{b[0]},{b[1]},{b[2]}]]" for (n, q, c), b in self.prompts])
        decodes = ",".join([f"[[{n},{c}],[{b[0]},1,{b[2]}]]" for (n, c), b in self.decodes])
        waits = [self.waits.popleft() for _ in range(len(self.waits))]
        return (
            f'{{"step":{{"n":{self.steps},"at":[{self.began},{handed_at}],"waits":{waits},'
            f'"prompts":[{prompts}],"decodes":[{decodes}]{ending}}}}}'
        )


def get_output(original: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Under asynchronous scheduling, this is where the engine waits for the device to end a step."""
    began = time.perf_counter_ns()
    result = original(*args, **kwargs)
    tag = getattr(args[0], OUTPUT_TAG, None)
    if tag is not None:
        probe, step = tag
        # This may be another thread than the steps', so it leaves the socket to them.
        probe.waits.append([step, began, time.perf_counter_ns()])
    return result


def warmup_model(original: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """The engine makes its lists and warms them in this call, once its cache is allocated."""
    runner = cast(Runner, args[0])
    with harmless():
        if not hasattr(runner, RUNNER_TAG):
            setattr(runner, RUNNER_TAG, None)
            setattr(runner, RUNNER_TAG, Probe(runner))
    probe: Probe | None = getattr(runner, RUNNER_TAG, None)
    if probe is None:
        return original(*args, **kwargs)
    probe.in_warmup = True
    try:
        result = original(*args, **kwargs)
    finally:
        probe.in_warmup = False
    if probe.hello is None:
        # Some modes make no decode list, and bucketwarm must hear of those too.
        with harmless():
            probe.choose()
    return result


@functools.cache
def hook_runner() -> None:
    with harmless():
        module = sys.modules[RUNNER_MODULE]
        wrap(module.AsyncHPUModelRunnerOutput, "get_output", get_output)
        wrap(module.HPUModelRunner, "warmup_model", warmup_model)


def new_manager(original: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Only a worker makes a manager, and by then it has imported the runner, which is slow to import."""
    hook_runner()
    return original(*args, **kwargs)


@functools.cache
def register() -> None:
    """The plugin's entry point."""
    with harmless():
        module = importlib.import_module("vllm_gaudi.extension.bucketing.common")
        wrap(module.HPUBucketingManager, "__init__", new_manager)
