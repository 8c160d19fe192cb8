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

// target is an engine's command, which can be started with any max_num_seqs.
type target struct {
	command    cmdline.Command
	definition engines.Definition
	deployment engines.Deployment
}

// newTarget reads the command line of the named engine or, with no name, tells which it is.
func newTarget(engineName string, command cmdline.Command) (*target, error) {
	// A probe is no traffic, and must leave no recording.
	command = command.WithoutEnv(
		"VLLM_HPU_CALIBRATE_BUCKETS", "VLLM_HPU_BUCKET_CFG", "BUCKETWARM_RECORD", "BUCKETWARM_AUTO")
	definition, deployment, err := known.Open(engineName, command)
	if err != nil {
		return nil, err
	}
	if command.InShell() {
		return nil, errors.New("arguments cannot reach an engine inside sh -c: give its own command line")
	}
	return &target{command: command, definition: definition, deployment: deployment}, nil
}

// start is what one start of the engine showed.
type start struct {
	facts       enginelog.Facts
	outOfMemory bool // its output says so
	hung        bool
	took        time.Duration
	exit        supervisor.Exit
	lastOutput  string
}

// start runs the engine until it has logged its KV size, has ended, or has had its time. It returns
// when no process of the engine is left, so that the next one finds the device free.
func (t *target) start(ctx context.Context, maxNumSeqs int, timeout time.Duration) (start, error) {
	waiting, stopWaiting := context.WithTimeout(ctx, timeout)
	defer stopWaiting()
	var s start
	log := t.definition.NewLog(enginelog.Options{})
	watch := func(line []byte) (hide bool) {
		if waiting.Err() != nil {
			return false // what it says while it is being stopped is beside the point
		}
		log.Line(line)
		s.facts = log.Facts()
		s.outOfMemory = s.outOfMemory || outOfMemory.Match(line)
		if t.deployment.KVCache(s.facts).Blocks > 0 || s.facts.Ready {
			stopWaiting()
		}
		return false
	}

	command := t.deployment.SizingCommand(t.command, maxNumSeqs)
	began := time.Now()
	child, err := supervisor.Start(supervisor.Command{
		Args:  command.Args,
		Env:   command.Env,
		Grace: stopGrace,
		Watch: watch,
	})
	if err != nil {
		return start{}, err
	}
	select {
	case <-child.Done():
	case <-waiting.Done():
	}
	s.took = time.Since(began)
	s.hung = errors.Is(waiting.Err(), context.DeadlineExceeded)
	child.Stop(syscall.SIGTERM)
	s.exit = child.Wait()
	s.lastOutput = cmp.Or(child.Tail(), "(none)")
	return s, nil
}

// probe starts the engine once, and tells how that ended.
func (t *target) probe(ctx context.Context, maxNumSeqs int, timeout time.Duration) (Probe, error) {
	s, err := t.start(ctx, maxNumSeqs, timeout)
	if err != nil {
		return Probe{}, err
	}
	p := Probe{MaxNumSeqs: maxNumSeqs, Seconds: s.took.Seconds()}
	if cache := t.deployment.KVCache(s.facts); cache.Blocks > 0 {
		p.Outcome = Started
		p.KVBlocks = cache.Blocks
		p.BlockSize = cache.BlockSize
		p.StepTokens = cache.StepTokens
		return p, nil
	}

	ending := "It ended with " + s.exit.String()
	if s.hung {
		ending = "It was stopped after " + timeout.String()
	}
	p.Detail = ending + ". Its last output:\n" + s.lastOutput
	killed := !s.hung && s.exit.Code == 128+int(syscall.SIGKILL) // as the kernel ends a process for memory
	switch {
	case ctx.Err() != nil:
		return Probe{}, context.Cause(ctx)
	case len(s.facts.Rejected) > 0:
		return Probe{}, fmt.Errorf("the engine does not accept its command line\n%s", p.Detail)
	case s.facts.Ready:
		return Probe{}, fmt.Errorf(
			"the engine started without logging its KV size: check that it is %s, and that it logs at INFO", t.definition.Name)
	case s.outOfMemory || killed:
		p.Outcome = OutOfMemory
	case s.hung:
		p.Outcome = Hung
	default:
		p.Outcome = Crashed
	}
	return p, nil
}
