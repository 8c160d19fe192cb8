package wrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/admin"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
)

var errNoProbe = errors.New("the engine did not load bucketwarm's probe: " +
	"it must be a supported version, on this machine, with PYTHONPATH as it was given")

// probeDriver leaves an engine's arguments alone, and chooses its buckets when its probe reports the
// true limits and own list. It is the [engines.Host] of that probe.
type probeDriver struct {
	run        *Run
	deployment engines.ByProbe
	listener   io.Closer // nil if there is no probe
	// onOwnList loads the probe, and changes nothing for the sake of another list.
	onOwnList launch

	mu sync.Mutex
	// heard means that some replica has said what it holds, or the probe has said why it cannot.
	heard bool
	// keepsOwn means that the run has settled for the own list, and said so.
	keepsOwn bool
	// skipsWarmup is as the engine has reported it.
	skipsWarmup bool
	// first is the replica that the status and the recording describe.
	first *replica
}

func newProbeDriver(run *Run, deployment engines.ByProbe) *probeDriver {
	return &probeDriver{run: run, deployment: deployment}
}

func (d *probeDriver) prepare(context.Context) (launch, error) {
	r := d.run
	own := launch{command: r.command}
	if !r.mayApply() && !r.records() {
		return own, nil
	}
	if r.records() {
		if err := r.startRecording(); err != nil {
			return launch{}, err
		}
	}
	command, listener, err := d.deployment.Attach(own.command, cmp.Or(r.options.Env.StateDir, os.TempDir()), d)
	if err != nil {
		return own, d.giveUp(fmt.Errorf("%w; set BUCKETWARM_STATE_DIR to a writable folder", err))
	}
	d.listener = listener
	if r.options.Env.Calibrate {
		command = d.deployment.SkipWarmup(command)
	}
	d.onOwnList = launch{command: command}
	if r.file != nil {
		command = d.deployment.ExpectList(command)
	}
	return launch{command: command}, nil
}

// giveUp leaves the engine on its own list, unrecorded. It returns an error if the run must end.
func (d *probeDriver) giveUp(cause error) error {
	r := d.run
	if r.mayApply() {
		if err := r.fallBack(cause); err != nil {
			return err
		}
	}
	if r.isRecording() {
		return r.cannotRecord(cause)
	}
	return nil
}

// unheard reports whether there is a probe, and it has said nothing.
func (d *probeDriver) unheard() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.listener != nil && !d.heard
}

func (d *probeDriver) check(enginelog.Facts) (*launch, error) {
	if d.unheard() {
		return nil, d.giveUp(errNoProbe)
	}
	return nil, nil
}

// failed starts the engine once more on its own list, if it has crashed after it took ours. Any other
// crash speaks for itself.
func (d *probeDriver) failed(facts enginelog.Facts, exitCode int) (*launch, error) {
	if exitCode == 0 {
		return d.check(facts)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.first == nil || !d.first.choice.FromFile {
		return nil, nil
	}
	if err := d.run.fallBack(errCrashedOnList(exitCode)); err != nil {
		return nil, err
	}
	d.first, d.keepsOwn = nil, true
	return &d.onOwnList, nil
}

// look takes the misses from the log, since only the engine knows what it has compiled.
func (d *probeDriver) look(log *enginelog.Log, facts enginelog.Facts) {
	r := d.run
	log.TakeUsage() // if the user has them logged, these steps repeat the probe's
	d.mu.Lock()
	installed, skipsWarmup := d.first != nil, d.skipsWarmup
	d.mu.Unlock()
	for _, bucket := range log.TakeMisses().Shapes() {
		if skipsWarmup { // every bucket is then compiled at its first use, which needs no warning
			r.update(func(status *admin.Status) { status.Misses++ })
		} else {
			r.compiled(bucket)
		}
	}
	r.update(func(status *admin.Status) {
		if skipsWarmup {
			status.ToWarm = 0
		} else if !installed {
			status.ToWarm = len(facts.Listed)
		}
		status.Warmed = min(max(status.Warmed, facts.Warmed), status.ToWarm)
		if facts.Ready {
			status.Warmed = status.ToWarm
		}
	})
}

func (d *probeDriver) close() error {
	if d.listener == nil {
		return nil
	}
	return d.listener.Close()
}

// Failed implements [engines.Host].
func (d *probeDriver) Failed(cause error) {
	// The lock keeps the engine from being found ready before a strict run has been refused.
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.heard {
		d.heard, d.keepsOwn = true, true
		d.run.refuse(d.giveUp(cause))
	}
}

// Choose implements [engines.Host].
func (d *probeDriver) Choose(report engines.Report) (bucketing.Set, engines.Replica) {
	r := d.run
	chosen := &replica{driver: d, report: report, origin: r.origin(report)}
	d.mu.Lock()
	d.skipsWarmup = report.SkipsWarmup
	keepsOwn := d.keepsOwn
	d.mu.Unlock()
	rules, err := r.rulesFor(chosen.origin)
	if err := cmp.Or(report.Unmodelled, err); err != nil {
		d.Failed(err)
		return nil, chosen
	}
	chosen.rules = rules
	if keepsOwn || !r.mayApply() {
		return nil, chosen
	}
	chosen.choice, err = d.choose(chosen)
	r.refuse(err)
	if !chosen.choice.FromFile {
		return nil, chosen
	}
	return chosen.choice.Buckets, chosen
}

// choose returns the buckets for a replica, or a zero choice for its own list.
func (d *probeDriver) choose(p *replica) (calibrate.Choice, error) {
	r, fixed := d.run, p.report.Fixed
	if len(fixed) == len(phases) {
		return calibrate.Choice{}, r.fallBack(errors.New(fixed[bucketing.Prefill]))
	}
	r.compareLimits(p.report.Limits)
	choice, err := r.choose(r.stopping, p.origin, p.rules)
	if err != nil || !choice.FromFile {
		return calibrate.Choice{}, err
	}
	for _, phase := range phases {
		if reason, ok := fixed[phase]; ok {
			r.log.Info().Msgf("the engine keeps its own %v buckets: %s", phase, reason)
			choice.Buckets = choice.Buckets.Without(choice.Buckets.Phase(phase)).Union(p.report.OwnList.Phase(phase))
		}
		if len(choice.Buckets.Phase(phase)) == 0 {
			cause := errors.New("the engine cannot run on a set that lacks a phase: unset BUCKETWARM_COVER")
			return calibrate.Choice{}, r.fallBack(cause)
		}
	}
	return choice, nil
}

var phases = []bucketing.Phase{bucketing.Prefill, bucketing.Decode}

// replica is one group of ranks. It implements [engines.Replica].
type replica struct {
	driver *probeDriver
	report engines.Report
	origin configfiles.Origin
	// rules is nil if the engine is not modelled. Nothing is then recorded.
	rules   bucketing.Rules
	choice  calibrate.Choice
	leads   bool
	records bool
}

func (p *replica) Installed(held bucketing.Set, cause error) {
	d, r := p.driver, p.driver.run
	if p.rules == nil {
		return
	}
	if p.choice.FromFile && !slices.Equal(held, p.choice.Buckets) {
		p.choice = calibrate.Choice{}
		r.refuse(r.fallBack(cmp.Or(cause, errors.New("the engine did not take the buckets"))))
	}
	p.choice.Buckets = held

	d.mu.Lock()
	d.heard = true
	d.first = cmp.Or(d.first, p)
	first := d.first
	d.mu.Unlock()
	p.leads = first == p
	if !p.leads {
		// A server that swaps its model must not add the new one's steps to the old one's files.
		p.records = r.isRecording() && p.report.Model == first.report.Model
		return
	}
	r.inForce(p.origin, p.rules, p.choice)
	p.records = r.isRecording()
	r.update(func(status *admin.Status) {
		status.Warmed, status.ToWarm = 0, 0
		if !p.report.SkipsWarmup {
			status.ToWarm = len(bucketing.Graphs(p.rules, held))
		}
	})
}

func (p *replica) Warmed(bucket bucketing.Shape, took time.Duration, bytes int64) {
	r := p.driver.run
	if p.leads {
		r.update(func(status *admin.Status) { status.Warmed = min(status.Warmed+1, status.ToWarm) })
	}
	if p.records {
		r.saver.AddWarmup(bucket, took, bytes)
	}
}

func (p *replica) Ran(shape bucketing.Shape) {
	if p.records {
		p.driver.run.saver.Record(shape)
	}
}

func (p *replica) Timed(buckets []bucketing.Shape, took time.Duration) {
	if p.records && took > 0 {
		p.driver.run.saver.AddStep(buckets, took)
	}
}

func (p *replica) Lost(cause error) {
	if p.records {
		p.driver.run.log.Error().Err(cause).Msg("the recording lacks some of the engine's steps")
	} else {
		p.driver.Failed(cause)
	}
}
