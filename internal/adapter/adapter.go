// Package adapter knows how to start each engine: how to read its limits from its command line,
// switch on its record of steps, and give it a set of buckets.
//
// A command line may hold secrets, so no error quotes it.
package adapter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	sglangrules "github.com/bucketwarm/bucketwarm/bucketing/sglang"
	vllmrules "github.com/bucketwarm/bucketwarm/bucketing/vllm"
	"github.com/bucketwarm/bucketwarm/internal/enginelog"
)

// Engine is a command line, understood.
type Engine struct {
	// Name is as in bucket files. It is empty for a program that [Unknown] describes.
	Name    string
	Command Command
	// Model is the model's name or path, if the command line shows it.
	Model string
	// Limits are those that the command line, its --config file and its environment give.
	Limits bucketing.Limits
	// URL is where the server will listen, without a path. It is empty if that cannot be told.
	URL string

	dialect dialect
	// inShell means that the engine is started by sh -c, which added arguments do not reach.
	inShell bool
}

// A dialect is one engine's way of being told things. Each method changes a copy of a command.
type dialect interface {
	// assume fills in the limits that the engine chooses when it is not given them.
	assume(known bucketing.Limits, facts enginelog.Facts) bucketing.Limits
	record(cmd Command) (Recording, error)
	apply(ctx context.Context, cmd Command, set Set) (Command, bucketing.Set, error)
	probe(cmd Command, maxNumSeqs int) Command
}

// ErrUnknownEngine is the error for a name that is no engine's.
var ErrUnknownEngine = errors.New("unknown engine")

// Inspect reads a command line of the named engine, or with no name, of the one that [Detect] finds.
func Inspect(name string, cmd Command) (*Engine, error) {
	if len(cmd.Args) == 0 {
		return nil, errors.New("no engine command: give it after --")
	}
	var err error
	if name == "" {
		if name, err = Detect(cmd, ""); err != nil {
			return nil, err
		}
	}
	e := &Engine{Name: name, Command: cmd}
	if line, ok := cmd.shellLine(); ok {
		cmd.Args, e.inShell = line, true
	}
	switch name {
	case gaudi.Name:
		e.dialect, err = inspectGaudi(e, cmd)
	case vllmrules.Name:
		e.dialect, err = inspectVLLM(e, cmd)
	case sglangrules.Name:
		e.dialect, err = inspectSGLang(e, cmd)
	case builtin.Name:
		return nil, errors.New("the built-in engine needs no wrapper: run bucketwarm serve by itself")
	default:
		return nil, fmt.Errorf("%w %q: want %s, %s or %s", ErrUnknownEngine, name, gaudi.Name, vllmrules.Name, sglangrules.Name)
	}
	if err != nil {
		return nil, err
	}
	e.Model = enginelog.ModelName(e.Model)
	if err := e.Limits.Validate(); err != nil {
		return nil, fmt.Errorf("the engine's command line: %w", err)
	}
	return e, nil
}

// Unknown describes a server that is only to be supervised. Only its fields and NewLog may be used.
func Unknown(cmd Command) *Engine {
	args := cmd.Args
	if line, ok := cmd.shellLine(); ok {
		args = line
	}
	flags, _ := parseOptions(args, nil) // its --config need not be YAML
	return &Engine{Command: cmd, URL: serverURL(flags, "")}
}

// serverURL is where a server with these flags can be reached from this machine.
func serverURL(flags options, defaultPort string) string {
	port := cmp.Or(flags.text("--port"), defaultPort)
	if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 || flags.has("--uds") {
		return ""
	}
	host := strings.Trim(flags.text("--host"), "[]")
	if ip := net.ParseIP(host); host == "" || ip.Equal(net.IPv4zero) {
		host = "127.0.0.1"
	} else if ip.IsUnspecified() {
		host = "::1"
	}
	if flags.has("--ssl-certfile") {
		return "https://" + net.JoinHostPort(host, port)
	}
	return "http://" + net.JoinHostPort(host, port)
}

// InForce returns the limits that the engine will run under: those of its command line, then those
// of a bucket file, then those that it has logged, then its own defaults. Any may stay unknown.
func (e *Engine) InForce(file bucketing.Limits, facts enginelog.Facts) bucketing.Limits {
	// These are off unless they are asked for, so a file cannot stand in for the command.
	file.ContiguousPA, file.MaxPrefillBatch = false, min(file.MaxPrefillBatch, 1)
	return e.dialect.assume(e.Limits.Or(file).Or(facts.Limits), facts)
}

// LimitFlags gives the engine's own flag for each of the named limits.
func (e *Engine) LimitFlags(names []string) (flags []string) {
	own := map[string]string{
		"kv_blocks": "--num-gpu-blocks-override", "max_prefill_batch": "VLLM_PROMPT_BS_BUCKET_MAX",
		"speculative_tokens": "--speculative-config", "max_capture_size": maxSizeFlag, "size_multiple": "--tensor-parallel-size",
	}
	if e.Name == sglangrules.Name {
		own = map[string]string{
			"max_num_seqs": "--max-running-requests", "max_num_batched_tokens": "--chunked-prefill-size", "max_model_len": "--context-length",
			"block_size": "--page-size", "speculative_tokens": "--speculative-num-draft-tokens", "max_capture_size": maxDecodeFlag, "size_multiple": "--tp-size",
		}
	}
	for _, name := range names {
		flags = append(flags, cmp.Or(own[name], "--"+strings.ReplaceAll(name, "_", "-")))
	}
	return flags
}

// Actual returns the limits of an engine that has started: those that it logged, and for the rest,
// those that it was expected to have.
func (e *Engine) Actual(expected bucketing.Limits, facts enginelog.Facts) bucketing.Limits {
	said := facts.Limits.Or(e.Limits)
	if facts.ListedArgs && e.Name == gaudi.Name { // only there are the defaults certain
		said = e.dialect.assume(said, facts)
	}
	return e.dialect.assume(said.Or(expected), facts)
}

// NewLog returns a reader for the output of the engine, started as it was given.
func (e *Engine) NewLog() *enginelog.Log {
	return enginelog.New(e.Name, enginelog.Options{SpeculativeTokens: e.Limits.SpeculativeTokens})
}

// Recording is a command that reports its steps, and how to read them.
type Recording struct {
	Command Command
	Log     enginelog.Options
	// Profiles means that vllm-gaudi writes profiler files to the working directory, and
	// OwnProfiles that it does so only for us.
	Profiles, OwnProfiles bool
}

// Record switches on the report of each step in cmd, which is e.Command or derives from it. The
// error says why the engine would stay silent.
func (e *Engine) Record(cmd Command) (Recording, error) {
	if err := e.reachable(); err != nil {
		return Recording{}, err
	}
	return e.dialect.record(cmd)
}

// Set is a set of buckets to apply.
type Set struct {
	Rules   bucketing.Rules
	Buckets bucketing.Set
	// File is where the caller puts the buckets, in the .txt format, if the engine is vllm-gaudi.
	File string
}

// Apply returns the command that warms set, and the buckets that the engine will then hold. If the
// engine is too old, or in a mode that the rules do not model, the error wraps [errors.ErrUnsupported].
func (e *Engine) Apply(ctx context.Context, cmd Command, set Set) (Command, bucketing.Set, error) {
	if err := e.reachable(); err != nil {
		return Command{}, nil, err
	}
	return e.dialect.apply(ctx, cmd, set)
}

func (e *Engine) reachable() error {
	if e.inShell && e.Name != gaudi.Name {
		return unsupported("arguments cannot reach an engine inside sh -c: move bucketwarm run inside the quotes, in front of the engine")
	}
	return nil
}

// Probe returns the command that logs the KV size for maxNumSeqs soonest. Warmup is off where that
// leaves the size as it is; the CUDA engines log it before they capture.
func (e *Engine) Probe(maxNumSeqs int) (Command, error) {
	if e.inShell {
		return Command{}, errors.New("arguments cannot reach an engine inside sh -c: give its own command line")
	}
	return e.dialect.probe(e.Command, maxNumSeqs), nil
}

// KVSize is the cache that the engine has logged, in blocks of blockSize tokens, or 0 blocks if it
// has not yet.
func (e *Engine) KVSize(facts enginelog.Facts) (blocks, blockSize int) {
	usual := map[string]int{gaudi.Name: enginelog.DefaultGaudiBlockSize, vllmrules.Name: 16, sglangrules.Name: 1}
	blockSize = cmp.Or(facts.Limits.BlockSize, e.Limits.BlockSize, usual[e.Name])
	return cmp.Or(facts.Limits.KVBlocks, facts.KVTokens/blockSize), blockSize
}

// unsupported is an [errors.ErrUnsupported] that reads as its reason alone.
type unsupported string

func (u unsupported) Error() string      { return string(u) }
func (unsupported) Is(target error) bool { return target == errors.ErrUnsupported }
