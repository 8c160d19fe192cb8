package calibrate

import (
	"cmp"
	"context"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/internal/auto"
)

// tableLifetime is how long a run records to one table of the history. Traffic fades by the table, so
// a run that lasts for weeks needs many.
const tableLifetime = 24 * time.Hour

// A check of what a restart would gain takes about a second. The first comes early, since a start on
// little history has the most to gain, and each wait is twice the last.
const (
	firstGainCheck   = time.Minute
	longestGainCheck = 30 * time.Minute
	// notableGain is the share of latency from which the log suggests a restart.
	notableGain = 0.05
)

// chooseFromHistory is [Config.Choose] under BUCKETWARM_AUTO. Nothing in the folder can make it fail,
// even if c is strict: the engine's own list is a right answer to a history that cannot be used.
func (c Config) chooseFromHistory() Choice {
	ctx, cancel := context.WithTimeout(context.Background(), lockPatience)
	defer cancel()
	history := auto.Open(c.Env.AutoDir, c.origin(), c.Log)
	decision := history.Decide(ctx, c.Rules, c.Auto)

	choice := c.ownList()
	if !decision.OwnList {
		choice = c.choiceOf(decision.File.Buckets, decision.Criteria, decision.Criteria.Cost, decision.Recording.Usage)
		choice.Path = cmp.Or(decision.FilePath, history.Folder())
	}
	c.Log.Info().
		Str("file", cmp.Or(choice.Path, history.Folder())).
		Int("buckets", len(choice.Buckets)).
		Int("default_buckets", len(c.Rules.Default())).
		Msg(decision.Summary())
	return choice
}

// saveToHistory is [sink.save] for the sink of BUCKETWARM_AUTO. It starts a table when the first step
// has run, so that a start without traffic leaves nothing behind.
func (s *sink) saveToHistory(ctx context.Context) error {
	expired := s.savedSteps > 0 && time.Since(s.tableStarted) > tableLifetime
	if s.tableStarted.IsZero() || expired {
		if len(s.unsavedUsage) == 0 {
			return nil
		}
		table, err := auto.Open(s.autoDir, s.engine.origin, s.log).NewTable()
		if err != nil {
			return err
		}
		s.moveTo(table)
		s.tableStarted = time.Now()
	}
	err := s.write(ctx)
	if err != nil && s.savedSteps > 0 {
		// Someone may have damaged the table or removed its folder, so the next try takes a new one.
		s.tableStarted = time.Time{}
	}
	return err
}

// WatchHistory has the Saver work out, from now until it is closed, what a restart would gain. options
// are those that a restart would plan by. It does nothing without BUCKETWARM_AUTO, and is called once.
func (s *Saver) WatchHistory(options plan.Options) {
	if s.autoDir == "" {
		return
	}
	s.watching.Go(func() {
		for wait := firstGainCheck; ; wait = min(2*wait, longestGainCheck) {
			select {
			case <-s.stop:
				return
			case <-time.After(wait):
				s.checkGain(options)
			}
		}
	})
}

// checkGain logs once each time that the gain becomes notable.
func (s *Saver) checkGain(options plan.Options) {
	engine := s.currentEngine()
	if engine.rules == nil {
		return
	}
	// The start has already logged whatever is damaged.
	history := auto.Open(s.autoDir, engine.origin, zerolog.Nop())
	gain, known := history.RestartGain(engine.rules, engine.buckets, options)
	if !known {
		return
	}
	before := s.restartGain.Swap(&gain)
	if gain >= notableGain && (before == nil || *before < notableGain) {
		s.log.Warn().Msgf("by the measured step times, a restart would cut mean request latency by %.0f%%", 100*gain)
	}
}

// RestartGain is the share of mean request latency that a restart would save, as last worked out
// under [Saver.WatchHistory]. It is nil while that is unknown.
func (s *Saver) RestartGain() *float64 { return s.restartGain.Load() }
