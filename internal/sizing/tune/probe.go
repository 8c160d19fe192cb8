package tune

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"syscall"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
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
	Name       string
	command    cmdline.Command
	definition engines.Definition
	deployment engines.Deployment
}

// NewEngine reads the command line of the named engine or, with no name, tells which it is.
func NewEngine(name string, command cmdline.Command) (*Engine, error) {
	// A probe is no traffic, and must leave no recording.
	command = command.WithoutEnv("VLLM_HPU_CALIBRATE_BUCKETS", "VLLM_HPU_BUCKET_CFG", "BUCKETWARM_RECORD", "BUCKETWARM_AUTO")
	definition, deployment, err := known.Open(name, command)
	if err != nil {
		return nil, err
	}
	return &Engine{definition.Name, command, definition, deployment}, nil
}

// launch returns the command of a probe, and the function that reads each line of its output and
// returns what is known so far.
func (e *Engine) launch(maxNumSeqs int) (cmdline.Command, func(line []byte) enginelog.Facts, error) {
	if e.command.InShell() {
		return cmdline.Command{}, nil, errors.New("arguments cannot reach an engine inside sh -c: give its own command line")
	}
	log := e.definition.NewLog(enginelog.Options{})
	return e.deployment.SizingCommand(e.command, maxNumSeqs), func(line []byte) enginelog.Facts {
		log.Line(line)
		return log.Facts()
	}, nil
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
			if e.deployment.KVCache(facts).Blocks > 0 || facts.Ready {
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

	switch cache := e.deployment.KVCache(facts); {
	case cache.Blocks > 0:
		p.Outcome, p.KVBlocks, p.BlockSize, p.Detail = Started, cache.Blocks, cache.BlockSize, ""
		p.StepTokens = cache.StepTokens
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
