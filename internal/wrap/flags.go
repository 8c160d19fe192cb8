package wrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/admin"
	"github.com/bucketwarm/bucketwarm/internal/auto"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
)

type flagDeployment interface {
	engines.Deployment
	engines.ByFlags
}

var errInShell = engines.Unsupported("arguments cannot reach an engine inside sh -c: " +
	"move bucketwarm run inside the quotes, in front of the engine")

// flagDriver gives an engine its list before the start, under the limits that it is expected to
// have. Then it checks what the engine really kept. If that is worse than its own list, the engine is
// started once more, on a repaired list or on its own.
type flagDriver struct {
	run        *Run
	deployment flagDeployment

	// earlier is what the bucket file or the history says of an earlier start.
	earlier configfiles.Origin
	// args are those of the current start, and given is the list in them, if there is one.
	args      []string
	given     *list
	restarted bool

	// router knows the buckets that the engine holds. It is nil until they have been checked.
	router atomic.Pointer[bucketing.Router]
	missed map[bucketing.Shape]bool
}

// list is some buckets and the rules that they were chosen under.
type list struct {
	rules bucketing.Rules
	calibrate.Choice
}

func newFlagDriver(run *Run, deployment flagDeployment) *flagDriver {
	return &flagDriver{run: run, deployment: deployment, missed: map[bucketing.Shape]bool{}}
}

func (d *flagDriver) prepare(ctx context.Context) (launch, error) {
	r := d.run
	given, err := d.firstList(ctx)
	if err != nil {
		return launch{}, err
	}
	if r.records() {
		if err := d.startRecording(); err != nil {
			return launch{}, err
		}
	}
	return d.launchOn(ctx, given)
}

func (d *flagDriver) startRecording() error {
	r := d.run
	if r.options.Command.InShell() {
		return r.cannotRecord(errInShell)
	}
	if _, _, err := d.deployment.Record(r.command); err != nil {
		return r.cannotRecord(err)
	}
	return r.startRecording()
}

// firstList chooses the buckets for the limits that the engine is expected to have. It returns nil
// for the engine's own list.
func (d *flagDriver) firstList(ctx context.Context) (*list, error) {
	r := d.run
	if !r.mayApply() {
		return nil, nil
	}
	if r.options.Command.InShell() {
		return nil, r.fallBack(errInShell)
	}
	if r.settings.Unmodelled != nil {
		return nil, r.fallBack(r.settings.Unmodelled)
	}
	if r.file != nil {
		d.earlier = r.file.Origin
	} else {
		d.earlier, _ = auto.Recall(r.options.Env.AutoDir, r.origin(engines.Report{Limits: r.settings.Limits}))
	}
	expected := engines.Report{Version: r.settings.Version, Limits: d.deployment.Expect(d.earlier.Limits)}
	origin := r.origin(expected).Or(d.earlier)
	rules, err := r.rulesFor(origin)
	if _, unknown := errors.AsType[*bucketing.MissingLimitsError](err); unknown && r.file == nil {
		r.log.Info().Msg("chose the engine's own list, since no earlier start has shown its limits")
		return nil, nil
	}
	if err != nil {
		return nil, r.fallBack(d.explain(err))
	}
	return d.choose(ctx, origin, rules)
}

// explain says how to supply the limits that an error of the rules asks for.
func (d *flagDriver) explain(err error) error {
	missing, ok := errors.AsType[*bucketing.MissingLimitsError](err)
	if !ok {
		return err
	}
	var flags []string
	for _, name := range missing.Names {
		flags = append(flags, d.run.engine.FlagFor(name))
	}
	return fmt.Errorf("cannot make the buckets safe without %s: give the engine %s, or add limits to the file",
		strings.Join(missing.Names, ", "), strings.Join(flags, ", "))
}

func (d *flagDriver) choose(ctx context.Context, origin configfiles.Origin, rules bucketing.Rules) (*list, error) {
	choice, err := d.run.choose(ctx, origin, rules)
	if err != nil || !choice.FromFile {
		return nil, err
	}
	return &list{rules, choice}, nil
}

// launchOn returns the start on the given list, or on the engine's own if that is nil.
func (d *flagDriver) launchOn(ctx context.Context, given *list) (launch, error) {
	r := d.run
	l := launch{command: r.command}
	d.given = nil
	if given != nil {
		command, held, err := d.deployment.Apply(ctx, l.command, given.rules, given.Buckets)
		if err == nil {
			given.Buckets = held
			l.command, d.given = command, given
		} else if err := r.fallBack(err); err != nil {
			return launch{}, err
		}
	}
	if r.isRecording() {
		var err error
		l.command, l.log, err = d.deployment.Record(l.command)
		if err != nil {
			return launch{}, err
		}
		l.log.OnTime = d.addTime
	}
	d.args = l.command.Args
	return l, nil
}

// restart is [flagDriver.launchOn] for the second start.
func (d *flagDriver) restart(given *list) (*launch, error) {
	d.restarted = true
	l, err := d.launchOn(d.run.stopping, given)
	if err != nil {
		return nil, err
	}
	return &l, nil
}

// fallBack starts the engine again on its own list, unless the run is strict.
func (d *flagDriver) fallBack(cause error) (*launch, error) {
	if err := d.run.fallBack(cause); err != nil {
		return nil, err
	}
	return d.restart(nil)
}

func (d *flagDriver) check(facts enginelog.Facts) (*launch, error) {
	r := d.run
	var expected bucketing.Limits
	if d.given != nil {
		expected = d.given.rules.Limits()
	}
	report := d.deployment.Started(facts, expected, d.given != nil)
	origin := r.origin(report)
	if d.given != nil {
		// This keeps the earlier own list if it still applies, but no mode that the engine has turned off.
		if filled := origin.Or(d.earlier); filled.Limits == origin.Limits {
			origin = filled
		}
	}
	rules, err := r.rulesFor(origin)
	unmodelled := cmp.Or(report.Unmodelled, r.settings.Unmodelled)

	switch {
	case d.given == nil && err != nil:
		r.log.Debug().Err(err).Msg("the engine's rules are not known")
		return nil, nil
	case d.given == nil:
		d.hold(origin, rules, calibrate.Choice{Buckets: rules.Default()})
		return nil, nil
	case err != nil || unmodelled != nil:
		return d.fallBack(fmt.Errorf("cannot tell whether the buckets are safe: %w", cmp.Or(unmodelled, err)))
	}

	kept := d.given.Choice
	kept.Buckets, _ = rules.Load(facts.Listed)
	d.compare(rules, kept.Buckets)
	harm := d.harm(rules, kept.Buckets)
	if harm == nil {
		d.hold(origin, rules, kept)
		return nil, nil
	}
	// A list can be repaired only if the rules account for what the engine did with it.
	predicted, _ := rules.Load(d.given.Buckets)
	if d.restarted || rules.Limits() == expected || !slices.Equal(predicted, kept.Buckets) {
		return d.fallBack(harm)
	}
	r.log.Warn().Err(harm).Msg("starting the engine again, on buckets for its real limits")
	repaired, err := d.choose(r.stopping, origin, rules)
	if err != nil {
		return nil, err
	}
	return d.restart(repaired)
}

// compare reports how the engine differs from what it was given.
func (d *flagDriver) compare(rules bucketing.Rules, kept bucketing.Set) {
	const shown = 20
	r := d.run
	if lost := d.given.Buckets.Without(kept); len(lost) > 0 {
		r.differs(fmt.Sprintf("the engine left out %d buckets: %v", len(lost), lost[:min(len(lost), shown)]))
	}
	if extra := kept.Without(d.given.Buckets); len(extra) > 0 {
		r.differs(fmt.Sprintf("the engine added %d buckets: %v", len(extra), extra[:min(len(extra), shown)]))
	}
	if !d.restarted {
		r.compareLimits(rules.Limits())
	}
}

// harm says how the kept buckets leave the engine worse off than its own list, if they do. What was
// known of the list when it was chosen has been accepted already.
func (d *flagDriver) harm(rules bucketing.Rules, kept bucketing.Set) error {
	given := d.given
	if rules.Limits() == given.rules.Limits() && slices.Equal(kept, given.Buckets) {
		return nil
	}
	criteria := given.Criteria.For(rules)
	accepted := bucketing.Assess(given.rules, given.Buckets, nil, criteria).WorstSlowdown
	criteria.MaxSlowdown = max(criteria.MaxSlowdown, accepted)
	verdict := bucketing.Assess(rules, kept, nil, criteria)
	if verdict.Safe {
		return nil
	}
	return fmt.Errorf("on the buckets that the engine kept, %s", strings.Join(verdict.Failures, "; "))
}

func (d *flagDriver) hold(origin configfiles.Origin, rules bucketing.Rules, choice calibrate.Choice) {
	d.run.inForce(origin, rules, choice)
	d.router.Store(bucketing.NewRouter(rules, choice.Buckets))
}

// failed starts the engine once more, as it was given, if it may have exited because of us: over a
// flag of ours, as an old version does, or while it warmed our list.
func (d *flagDriver) failed(facts enginelog.Facts, exitCode int) (*launch, error) {
	r := d.run
	ours := slices.DeleteFunc(facts.Rejected, func(flag string) bool {
		return !slices.Contains(d.args, flag) || slices.Contains(r.options.Command.Args, flag)
	})
	switch {
	case exitCode == 0:
		return nil, nil
	case len(ours) == 0 && d.given != nil && (facts.RefusedList || len(facts.Listed) > 0):
		return d.fallBack(errCrashedOnList(exitCode))
	case len(ours) == 0:
		return nil, nil
	}
	cause := fmt.Errorf("this %s is too old to take %s", r.engine.Name, strings.Join(ours, " and "))
	if r.isRecording() {
		if err := r.cannotRecord(cause); err != nil {
			return nil, err
		}
	}
	if d.given != nil {
		return d.fallBack(cause)
	}
	return d.restart(nil)
}

func (d *flagDriver) look(log *enginelog.Log, facts enginelog.Facts) {
	r := d.run
	usage := log.TakeUsage()
	if r.isRecording() {
		for shape, count := range usage {
			r.saver.Add(shape, count)
		}
		if facts.Silenced != "" {
			r.refuse(r.cannotRecord(errors.New(facts.Silenced)))
		}
	}
	d.countMisses(usage, log.TakeMisses())
	if facts.Ready && !closed(r.warm) && r.isRecording() {
		addWarmups(r.saver, log.Warmups())
	}
	r.update(func(status *admin.Status) {
		status.ToWarm = cmp.Or(len(status.Buckets), len(facts.Listed)+facts.FullGraphs)
		status.Warmed = min(facts.Warmed, status.ToWarm)
		if facts.Ready {
			status.Warmed = status.ToWarm
		}
	})
}

func addWarmups(saver *calibrate.Saver, warmups []enginelog.Warmup) {
	for _, warmup := range warmups {
		took, bytes := warmup.Known()
		saver.AddWarmup(warmup.Bucket, took, bytes)
	}
}

// addTime is called from the goroutine that reads the engine's output.
func (d *flagDriver) addTime(shape bucketing.Shape, took time.Duration) {
	router := d.router.Load()
	if router == nil {
		return
	}
	if route := router.Route(shape); !route.Missed() {
		d.run.saver.AddStep([]bucketing.Shape{route.Bucket}, took)
	}
}

// countMisses counts the steps that had no graph, by the engine's word or else by its rules.
func (d *flagDriver) countMisses(usage, eager bucketing.Usage) {
	r := d.run
	if router := d.router.Load(); router != nil {
		for _, shape := range usage.Shapes() {
			route := router.Route(shape)
			switch {
			case route.Eager && shape.Phase == bucketing.Decode: // long prompts are meant to run eagerly
				eager[shape] = usage[shape]
			case route.Missed() && !route.Eager && !d.missed[route.Bucket]:
				d.missed[route.Bucket] = true
				r.compiled(route.Bucket)
			}
		}
	}
	for _, shape := range eager.Shapes() {
		if !d.missed[shape] {
			d.missed[shape] = true
			r.log.Warn().Msgf("miss: %v ran without a graph", shape)
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.eagerSteps += eager.Steps()
}

// compiled reports a bucket that was compiled after the start.
func (r *Run) compiled(bucket bucketing.Shape) {
	r.update(func(status *admin.Status) { status.Misses++ })
	r.log.Warn().Msgf("miss: %v was compiled while a request waited", bucket)
}

func (*flagDriver) close() error { return nil }
