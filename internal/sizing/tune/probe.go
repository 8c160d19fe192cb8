package tune

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/bucketing/sglang"
	"github.com/bucketwarm/bucketwarm/internal/adapter"
	"github.com/bucketwarm/bucketwarm/internal/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/wrap/supervisor"
)

// stopGrace is how long an engine gets to free its device once it has told what it knows.
const stopGrace = 10 * time.Second

// outOfMemory matches what PyTorch, Synapse, vLLM, SGLang and the built-in engine say.
var outOfMemory = regexp.MustCompile(`(?i)out ?of ?(device )?memory|DEVMEM Allocation failed|not enough memory|` +
	`no available memory for the cache|larger than the available KV cache|can be stored in KV cache`)

// Engine is a command that can be started with any max_num_seqs.
type Engine struct {
	// Name is as in bucket files.
	Name    string
	command adapter.Command
	adapted *adapter.Engine // nil for the built-in engine
}

// NewEngine reads the command line of the named engine or, with no name, tells which it is.
func NewEngine(name string, command adapter.Command) (*Engine, error) {
	// A probe is no traffic, and must leave no recording.
	command = command.WithoutEnv("VLLM_HPU_CALIBRATE_BUCKETS", "VLLM_HPU_BUCKET_CFG", "BUCKETWARM_RECORD")
	if len(command.Args) > 0 && (name == builtin.Name || name == "" && servesBuiltin(command.Args)) {
		return &Engine{Name: builtin.Name, command: command}, nil
	}
	adapted, err := adapter.Inspect(name, command)
	if err != nil {
		return nil, err
	}
	return &Engine{adapted.Name, command, adapted}, nil
}

var ownProgram = regexp.MustCompile(`(^|/)bucketwarm$`)

func servesBuiltin(args []string) bool {
	i := slices.IndexFunc(args, ownProgram.MatchString)
	return i >= 0 && i+1 < len(args) && args[i+1] == "serve"
}

// launch returns the command of a probe, and the function that reads each line of its output and
// returns what is known so far.
func (e *Engine) launch(maxNumSeqs int) (adapter.Command, func(line []byte) enginelog.Facts, error) {
	if e.adapted == nil {
		return adapter.Command{
			Args: slices.Concat(e.command.Args, []string{"--max-num-seqs", strconv.Itoa(maxNumSeqs), "--port", "0"}),
			Env:  append(e.command.WithoutEnv("VLLM_SKIP_WARMUP").Env, "VLLM_SKIP_WARMUP=true"),
		}, readBuiltin, nil
	}
	command, err := e.adapted.Probe(maxNumSeqs)
	log := e.adapted.NewLog()
	return command, func(line []byte) enginelog.Facts {
		log.Line(line)
		facts := log.Facts()
		facts.Limits.KVBlocks, facts.Limits.BlockSize = e.adapted.KVSize(facts)
		facts.Limits.MaxNumBatchedTokens = cmp.Or(e.adapted.Limits.MaxNumBatchedTokens, facts.Limits.MaxNumBatchedTokens)
		return facts
	}, err
}

// readBuiltin reads a line of the built-in engine's log, which names limits as bucket files do.
func readBuiltin(line []byte) enginelog.Facts {
	var limits bucketing.Limits
	_ = json.Unmarshal(line, &limits) // any other line says nothing
	return enginelog.Facts{Limits: limits}
}

// probe starts the engine and stops it as soon as it has logged its KV size. It returns when no
// process of the engine is left, so that the next one finds the device free.
func (e *Engine) probe(ctx context.Context, maxNumSeqs int, timeout time.Duration) (Probe, error) {
	command, read, err := e.launch(maxNumSeqs)
	if err != nil {
		return Probe{}, err
	}
	waiting, told := context.WithTimeout(ctx, timeout)
	defer told()
	var facts enginelog.Facts
	var starved bool
	began := time.Now()
	child, err := supervisor.Start(supervisor.Command{Args: command.Args, Env: command.Env, Grace: stopGrace, Watch: func(line []byte) bool {
		if waiting.Err() == nil { // what it says while it is being stopped is beside the point
			facts, starved = read(line), starved || outOfMemory.Match(line)
			if facts.Limits.KVBlocks > 0 || facts.Ready {
				told()
			}
		}
		return false
	}})
	if err != nil {
		return Probe{}, err
	}
	select {
	case <-child.Done():
	case <-waiting.Done():
	}
	p := Probe{MaxNumSeqs: maxNumSeqs, Outcome: Crashed, Seconds: time.Since(began).Seconds()}
	hung := errors.Is(waiting.Err(), context.DeadlineExceeded)
	child.Stop(syscall.SIGTERM)
	exit := child.Wait()
	ending := "It ended with " + exit.String()
	if hung {
		p.Outcome, ending = Hung, "It was stopped after "+timeout.String()
	}
	p.Detail = ending + ". Its last output:\n" + cmp.Or(child.Tail(), "(none)")

	switch limits := facts.Limits; {
	case limits.KVBlocks > 0:
		p.Outcome, p.KVBlocks, p.BlockSize, p.Detail = Started, limits.KVBlocks, limits.BlockSize, ""
		if e.Name != sglang.Name { // its limit is on prefill alone
			p.StepTokens = limits.MaxNumBatchedTokens
		}
	case ctx.Err() != nil:
		return Probe{}, context.Cause(ctx)
	case len(facts.Rejected) > 0:
		return Probe{}, fmt.Errorf("the engine does not accept its command line\n%s", p.Detail)
	case facts.Ready:
		return Probe{}, fmt.Errorf("the engine started without logging its KV size: check that it is %s, and that it logs at INFO", e.Name)
	case starved || !hung && exit.Code == 128+int(syscall.SIGKILL): // as the kernel ends a process for memory
		p.Outcome = OutOfMemory
	}
	return p, nil
}
