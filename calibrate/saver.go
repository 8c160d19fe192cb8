package calibrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

const (
	saveInterval = time.Second
	// lockPatience is how long one save waits for the other processes that share its path.
	lockPatience = 15 * time.Second
)

// Saver is a [Recorder] that adds its steps to the files that the environment names: the bucket
// file and its usage when calibrating, and the table of BUCKETWARM_RECORD. It saves every second
// while there are new steps, on a goroutine of its own. It is safe for concurrent use.
type Saver struct {
	Recorder
	env   configfiles.Env
	log   zerolog.Logger
	runID string

	stop    chan struct{}
	saving  sync.WaitGroup
	closing sync.Once
	outcome error // of Close

	mu     sync.Mutex
	engine *engine

	sinks []*sink // used by one save at a time
}

// engine is what is known of the engine that runs the steps.
type engine struct {
	origin  configfiles.Origin
	rules   bucketing.Rules // nil while limits are missing
	buckets bucketing.Set
}

// sink is one usage table, with its bucket file if it has one.
type sink struct {
	bucketPath, usagePath string

	engine  *engine // that store was made for
	store   *configfiles.Store
	mark    mark            // of the steps that have been taken from the recorder
	unsaved bucketing.Usage // those of them that are still to be saved
	steps   int64           // saved by this run
	used    bucketing.Set   // the buckets that they ran in
	latest  configfiles.Saved
}

// NewSaver starts saving, or says now why it could not: a path is not writable, or holds the traffic
// of another engine, model or limits. origin may be partly unknown. If env names no file, the Saver
// only counts.
//
// Until [Saver.Use] is called it saves the usage alone. The caller must close it.
func NewSaver(env configfiles.Env, origin configfiles.Origin, log zerolog.Logger) (*Saver, error) {
	s := &Saver{env: env, log: log, runID: configfiles.NewRunID(), stop: make(chan struct{}), engine: &engine{origin: origin}}
	if env.Calibrate {
		if env.BucketPath == "" {
			return nil, errors.New("a calibration needs a BucketPath to save to")
		}
		s.sinks = append(s.sinks, &sink{bucketPath: env.BucketPath, usagePath: configfiles.UsagePath(env.BucketPath)})
	}
	if env.RecordPath != "" && (!env.Calibrate || !samePath(env.RecordPath, s.sinks[0].usagePath)) {
		s.sinks = append(s.sinks, &sink{usagePath: env.RecordPath})
	}
	if err := s.check(origin); err != nil {
		return nil, err
	}
	for _, sink := range s.sinks {
		sink.mark, sink.unsaved = mark{}, bucketing.Usage{}
		log.Info().Str("file", cmp.Or(sink.bucketPath, sink.usagePath)).Msg("recording the traffic")
	}
	if len(s.sinks) > 0 {
		s.saving.Go(s.saveEverySecond)
	}
	return s, nil
}

func samePath(a, b string) bool {
	a, errA := filepath.Abs(a)
	b, errB := filepath.Abs(b)
	return errA == nil && errB == nil && a == b
}

func (s *Saver) check(origin configfiles.Origin) error {
	for _, sink := range s.sinks {
		store := configfiles.Store{BucketPath: sink.bucketPath, UsagePath: sink.usagePath, Origin: origin}
		if err := store.Check(); err != nil {
			return err
		}
	}
	return nil
}

// Use gives the engine's rules and the buckets that it holds, which tell what bucket each step ran
// in. Call it again if they change. The error says that the files were made for other limits, and
// then no save can succeed.
func (s *Saver) Use(rules bucketing.Rules, buckets bucketing.Set) error {
	s.mu.Lock()
	before := s.engine.origin
	origin := configfiles.Origin{Engine: rules.Engine(), Model: before.Model, Limits: rules.Limits()}
	s.engine = &engine{origin, rules, buckets}
	s.mu.Unlock()
	if origin.Equal(before) {
		return nil
	}
	return s.check(origin)
}

func (s *Saver) current() *engine {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.engine
}

// Recording returns this run's traffic so far, and whether it is being saved.
func (s *Saver) Recording() (recording configfiles.Recording, saved bool) {
	return configfiles.NewRecording(s.current().origin, s.runID, s.Usage()), len(s.sinks) > 0
}

func (s *Saver) saveEverySecond() {
	ticker := time.NewTicker(saveInterval)
	defer ticker.Stop()
	var reported string
	for {
		select {
		case <-s.stop:
			return
		case <-ticker.C:
		}
		if err := s.save(); err == nil {
			reported = ""
		} else if err.Error() != reported {
			reported = err.Error()
			s.log.Error().Err(err).Msg("could not save the traffic; it is kept, and tried again every second")
		}
	}
}

func (s *Saver) save() error {
	ctx, cancel := context.WithTimeout(context.Background(), lockPatience)
	defer cancel()
	var errs []error
	for _, sink := range s.sinks {
		errs = append(errs, s.saveTo(ctx, sink))
	}
	return errors.Join(errs...)
}

func (s *Saver) saveTo(ctx context.Context, sink *sink) error {
	if s.advance(sink.mark, sink.unsaved); len(sink.unsaved) == 0 {
		return nil
	}
	if engine := s.current(); sink.engine != engine {
		sink.engine, sink.store, sink.used = engine, s.newStore(sink, engine), nil
		sink.note(s.Usage())
	}
	sink.note(sink.unsaved)
	saved, err := sink.store.Update(ctx, sink.unsaved, sink.used)
	if err != nil {
		return err
	}
	sink.steps, sink.latest = sink.steps+sink.unsaved.Steps(), saved
	clear(sink.unsaved)
	return nil
}

// note adds the buckets that usage ran in to those used, if there is a file for them.
func (s *sink) note(usage bucketing.Usage) {
	if s.store.BucketPath != "" {
		s.used = s.used.Union(bucketing.Used(s.engine.rules, s.engine.buckets, usage))
	}
}

func (s *Saver) newStore(sink *sink, engine *engine) *configfiles.Store {
	store := &configfiles.Store{UsagePath: sink.usagePath, Origin: engine.origin, RunID: s.runID}
	if engine.rules == nil {
		return store
	}
	store.BucketPath = sink.bucketPath
	if !s.env.NoCover {
		store.Complete = func(used bucketing.Set) (bucketing.Set, error) {
			completion, err := plan.Complete(engine.rules, used, plan.Options{})
			return completion.Buckets, err
		}
	}
	return store
}

// Close saves what is left, and logs what the files now hold. Later calls return the same error.
func (s *Saver) Close() error {
	s.closing.Do(func() {
		close(s.stop)
		s.saving.Wait()
		if err := s.save(); err != nil {
			s.outcome = fmt.Errorf("save the traffic: %w", err)
			return
		}
		for _, sink := range s.sinks {
			s.summarize(sink)
		}
	})
	return s.outcome
}

func (s *Saver) summarize(sink *sink) {
	steps, saved := sink.steps, sink.latest
	if steps == 0 {
		s.log.Warn().Msgf("there was no traffic, so %s is unchanged", cmp.Or(sink.bucketPath, sink.usagePath))
		return
	}
	s.log.Info().Str("file", sink.usagePath).Int64("steps", steps).Int64("steps_in_file", saved.Recording.Usage.Steps()).Msg("saved the usage")
	switch {
	case sink.bucketPath == "":
		return
	case sink.engine.rules == nil:
		s.log.Warn().Msgf("the engine's limits stayed unknown, so no buckets were saved; give them to: bucketwarm plan %s -o %s", sink.usagePath, sink.bucketPath)
		return
	case saved.Incomplete != nil:
		s.log.Warn().Err(saved.Incomplete).Msgf("the buckets in %s could not be made safe", sink.bucketPath)
	case saved.File.Planned:
		s.log.Info().Msgf("%s is a plan, so its %d buckets stay as they are", sink.bucketPath, len(saved.File.Buckets))
	default:
		s.log.Info().Str("file", sink.bucketPath).Int("buckets", len(saved.File.Buckets)).Int("added_for_safety", len(saved.File.ForSafety)).Msg("saved the buckets")
	}
	if advice := s.log.Info(); advice.Enabled() { // a plan is not worth making unread
		rules := sink.engine.rules
		if planned, err := plan.Plan(rules, saved.Recording.Usage, plan.Options{}); err == nil {
			advice.Msgf("a plan would warm %d graphs, where the file has %d and the default %d: bucketwarm plan %s -o %[4]s",
				len(planned.Buckets), len(saved.File.Buckets), len(rules.Default()), sink.bucketPath)
		}
	}
}
