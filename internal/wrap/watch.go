package wrap

import (
	"cmp"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/bucketing/sglang"
	"github.com/bucketwarm/bucketwarm/bucketing/vllm"
	"github.com/bucketwarm/bucketwarm/internal/adapter"
	"github.com/bucketwarm/bucketwarm/internal/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/wrap/supervisor"
)

const (
	// The log is looked at often while someone may be waiting for the start, and then less so.
	startingInterval = 100 * time.Millisecond
	servingInterval  = 500 * time.Millisecond
	// profilerLag is far more than the second by which a profiler file trails the log.
	profilerLag = 5 * time.Second
)

// watcher acts on what one start of the engine reports. It runs apart from the engine's output,
// so nothing that it does can hold that up.
type watcher struct {
	launch
	report
	run   *Run
	child *supervisor.Child
	log   *enginelog.Log

	launched, readyAt time.Time
	checked           bool
	notes             int // how many have been logged
	lookup            bucketing.Lookup
	reported          map[bucketing.Shape]bool
	failure           error

	// The rest is for vllm-gaudi.
	skipsWarmup bool
	profiles    *enginelog.Follower
	unreadable  bool
	channel     enginelog.Channel // empty until one has given steps
	forward     bucketing.Usage   // the steps of the [fwd] lines until then
	forwardAt   time.Time
}

func newWatcher(r *Run, l launch) *watcher {
	w := &watcher{
		launch: l, run: r, log: enginelog.New(r.engine.Name, l.Log), launched: time.Now(),
		reported: map[bucketing.Shape]bool{}, forward: bucketing.Usage{},
		skipsWarmup: r.engine.Name == gaudi.Name && adapter.SkipsGaudiWarmup(l.Command),
	}
	w.Rules, w.Buckets, w.FromFile, w.PlannedPaddingPct = l.rules, l.choice.Buckets, l.choice.FromFile, l.choice.PlannedPaddingPct
	w.ToWarm = len(w.Buckets)
	if l.Profiles {
		w.profiles = enginelog.NewFollower(".", l.OwnProfiles, r.engine.Limits)
	}
	return w
}

// watch returns when the engine has ended and all that it reported has been taken in.
func (w *watcher) watch() error {
	for ended := false; !ended && w.run.health.wanted; {
		interval := startingInterval
		if w.run.warm() {
			interval = servingInterval
		}
		select {
		case <-w.child.Done():
			ended = true
		case <-time.After(interval):
		}
		w.look(ended)
	}
	w.child.Wait()
	if w.profiles != nil {
		if err := w.profiles.Close(); err != nil {
			w.run.options.Log.Warn().Err(err).Msg("could not remove a profiler file")
		}
	}
	return w.failure
}

func (w *watcher) look(ended bool) {
	facts := w.log.Facts()
	// SGLang answers before its trial request has run, so where it logs its start, that counts.
	healthy := closed(w.run.health.answered) && (w.run.engine.Name != sglang.Name || facts.KVTokens == 0)
	becameReady := w.readyAt.IsZero() && (facts.Ready || healthy)
	if becameReady {
		w.readyAt = time.Now()
		if !facts.Ready && !facts.WarmupRan && !w.skipsWarmup && w.run.engine.Name == gaudi.Name {
			w.log.TakeUsage() // a log this quiet does not show that these were warmup
		}
	}
	facts.Ready = !w.readyAt.IsZero()
	facts.WarmupSkipped = facts.WarmupSkipped || w.skipsWarmup

	usage := w.steps(facts, ended)
	if w.profiles != nil {
		facts.Limits = facts.Limits.Or(w.profiles.Limits())
	}
	if w.run.engine.Name != "" && (facts.Ready || len(usage) > 0) && (!w.checked || w.Rules == nil) {
		w.settle(facts)
	}
	for shape, count := range usage {
		if w.records && w.failure == nil {
			w.run.saver.Add(shape, count)
		}
	}
	w.countMisses(usage, facts)
	for _, note := range facts.Notes[w.notes:] {
		w.differs(note)
	}
	w.notes = len(facts.Notes)
	if facts.Silenced && w.records {
		w.stopRecording(errors.New("vLLM has turned off its log of steps: give it --api-server-count 1"))
	}

	w.progress(facts)
	w.run.mu.Lock()
	w.run.report = w.report
	w.run.mu.Unlock()
	if becameReady {
		if w.file != nil || w.records {
			w.run.options.Log.Info().Int("graphs", w.Graphs).Str("after", w.readyAt.Sub(w.launched).Round(100*time.Millisecond).String()).Msg("the engine is ready")
		}
		close(w.run.started)
	}
}

// steps returns the traffic since the last look.
func (w *watcher) steps(facts enginelog.Facts, ended bool) bucketing.Usage {
	if w.run.engine.Name != gaudi.Name {
		return w.log.TakeUsage()
	}
	if facts.Ready || facts.WarmupRan || facts.WarmupSkipped {
		if len(w.forward) == 0 {
			w.forwardAt = time.Now()
		}
		w.forward.Add(w.log.TakeUsage())
	}
	var profiled bucketing.Usage
	if w.profiles != nil {
		facts.WarmupRan = facts.WarmupRan && !w.skipsWarmup && (!facts.Ready || time.Since(w.readyAt) < profilerLag)
		var err error
		if profiled, err = w.profiles.Read(facts, ended); err != nil && !w.unreadable {
			w.unreadable = true
			w.run.options.Log.Error().Err(err).Msg("could not read the profiler's file")
		}
	}
	switch {
	case w.channel != "":
	case len(profiled) > 0:
		w.channel = enginelog.Profiler
	case len(w.forward) > 0 && (w.profiles == nil || ended || time.Since(w.forwardAt) > profilerLag):
		w.channel = enginelog.ForwardLines
		if w.records {
			w.run.options.Log.Warn().Msg("no profiler file in the working directory has the steps, so they are recorded padded, from [fwd] lines: " +
				"start in a writable folder for a tighter plan")
		}
	default:
		return nil
	}
	forward := w.forward
	if w.forward = (bucketing.Usage{}); w.channel == enginelog.Profiler {
		return profiled
	}
	return forward
}

// settle learns the engine's real limits and buckets, once it has started.
func (w *watcher) settle(facts enginelog.Facts) {
	var expected bucketing.Limits
	if w.rules != nil {
		expected = w.rules.Limits()
	}
	limits := w.run.engine.Actual(expected, facts)
	rules, err := known.NewRules(w.run.engine.Name, limits, w.run.options.Env.Defaults)
	if w.checked = true; err != nil {
		w.run.options.Log.Debug().Err(err).Msg("the engine's rules are not known")
		return
	}
	if w.Rules = rules; w.file == nil {
		w.Buckets = rules.Default()
	}
	// The engine's own list counts, for each phase that it has given one for.
	said, _ := rules.Load(facts.Listed)
	for _, phase := range []bucketing.Phase{bucketing.Prefill, bucketing.Decode} {
		if len(said.Phase(phase)) == 0 {
			said = said.Union(w.Buckets.Phase(phase))
		}
	}
	if w.file != nil {
		w.compare(said)
	}
	w.Buckets, w.lookup = said, rules.Lookup(said)
	if w.records {
		if err := w.run.saver.Use(rules, said); err != nil {
			w.stopRecording(err)
		}
	}
}

// compare reports how the engine, which holds said, differs from the file that it was given.
func (w *watcher) compare(said bucketing.Set) {
	path, before := w.run.options.Env.BucketPath, w.Mismatches
	if missing := w.Buckets.Without(said); len(missing) > 0 {
		w.differs(fmt.Sprintf("the engine left out %d buckets of %s: %v", len(missing), path, missing[:min(len(missing), 20)]))
	}
	if extra := said.Without(w.Buckets); len(extra) > 0 {
		w.differs(fmt.Sprintf("the engine holds %d buckets that are not in %s: %v", len(extra), path, extra[:min(len(extra), 20)]))
	}
	actual, filed := w.Rules.Limits(), w.file.Limits.Or(w.rules.Limits())
	for i, field := range filed.Fields() {
		switch has := *actual.Fields()[i].Value; {
		case *field.Value == 0 || *field.Value == has:
		case field.Name == "kv_blocks": // it varies from start to start, and matters only if it leaves a hole
			w.run.options.Log.Info().Msgf("the engine has kv_blocks %d, and %s has %d", has, path, *field.Value)
		default:
			w.differs(fmt.Sprintf("the engine has %s %d, and %s is for %d: give the engine %s, or plan again",
				field.Name, has, path, *field.Value, w.run.engine.LimitFlags([]string{field.Name})[0]))
		}
	}
	if actual.ContiguousPA != w.file.Limits.ContiguousPA && w.file.Limits != (bucketing.Limits{}) {
		w.differs(fmt.Sprintf("the engine has contiguous_pa %t, and %s does not: set VLLM_CONTIGUOUS_PA to match, or plan again", actual.ContiguousPA, path))
	}
	if actual == w.rules.Limits() && w.Mismatches == before {
		return
	}
	if safety := bucketing.Check(w.Rules, bucketing.ReferenceCost(actual.BlockSize), said); !safety.Covered {
		w.differs(fmt.Sprintf("under the engine's real limits some shapes have no bucket, such as %v", safety.Uncovered[0]))
	}
}

func (w *watcher) differs(how string) {
	w.Mismatches++
	w.run.options.Log.Warn().Msg(how)
}

func (w *watcher) stopRecording(cause error) {
	w.records = false
	if w.failure = cmp.Or(w.failure, w.run.cannotRecord(cause)); w.failure != nil {
		w.run.Stop(syscall.SIGTERM)
	}
}

// countMisses logs each shape that had no graph, once.
func (w *watcher) countMisses(usage bucketing.Usage, facts enginelog.Facts) {
	misses := w.log.TakeMisses()
	if w.run.engine.Name == vllm.Name && w.lookup != nil { // it does not report them itself
		for shape, count := range usage {
			if shape.Phase == bucketing.Decode && w.lookup(shape) < 0 {
				misses[shape] = count
			}
		}
	}
	for _, shape := range misses.Shapes() {
		what := "ran without a graph"
		if w.run.engine.Name == gaudi.Name {
			w.Misses, what = w.Misses+1, "was compiled while a request waited"
		} else {
			w.eagerSteps += misses[shape]
		}
		if !facts.WarmupSkipped && !w.reported[shape] {
			w.reported[shape] = true
			w.run.options.Log.Warn().Msgf("miss: %v %s", shape, what)
		}
	}
}

func (w *watcher) progress(facts enginelog.Facts) {
	w.ToWarm = cmp.Or(len(w.Buckets), len(facts.Listed)+facts.FullGraphs)
	if facts.WarmupSkipped {
		w.ToWarm = 0
	}
	if w.Warmed = min(facts.Warmed, w.ToWarm); facts.Ready || facts.WarmupRan {
		w.Warmed = w.ToWarm
	}
	w.Graphs = w.Warmed + w.Misses
	w.WarmupSeconds, w.GraphBytes = facts.WarmupSeconds, int64(facts.GraphBytes)
}
