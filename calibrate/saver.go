package calibrate

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/costfit"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
)

const (
	saveInterval = time.Second
	// lockPatience is how long one save waits for the other processes that share its path.
	lockPatience = 15 * time.Second
)

// Saver is a [Recorder] that also takes times, and adds both to the files that the environment names:
// the bucket file and its usage when calibrating, the table of BUCKETWARM_RECORD, and the history in
// BUCKETWARM_AUTO. It saves every second while there are new steps, on a goroutine of its own. It is
// safe for concurrent use.
type Saver struct {
	Recorder
	timer *timer
	log   zerolog.Logger
	runID string

	engineLock sync.Mutex
	engine     *engineState

	sinks []*sink // used by one save at a time

	autoDir     string
	restartGain atomic.Pointer[float64]

	stop             chan struct{}
	saving, watching sync.WaitGroup
	close            func() error // runs once
}

// engineState is what is known of the engine at some moment. It is replaced, and never changed.
type engineState struct {
	origin configfiles.Origin
	// rules and buckets are nil until [Saver.Use] has been called.
	rules   bucketing.Rules
	buckets bucketing.Set
}

// NewSaver starts saving. origin may be partly unknown. If env names no file, the Saver keeps
// everything in memory. Until [Saver.Use] is called it saves no buckets. The caller must close it.
//
// A calibration has no other purpose than its files, so it is an error if they cannot be written, or
// hold the traffic of another engine, model or limits. The table of BUCKETWARM_RECORD never stops a
// server: if it has such a fault, it is left whole and the traffic goes to a table beside it.
func NewSaver(env configfiles.Env, origin configfiles.Origin, log zerolog.Logger) (*Saver, error) {
	if env.Calibrate && env.BucketPath == "" {
		return nil, errors.New("a calibration needs a BucketPath to save to")
	}
	s := &Saver{
		timer:   newTimer(origin.Limits.BlockSize),
		log:     log,
		runID:   configfiles.NewRunID(),
		engine:  &engineState{origin: origin},
		autoDir: env.AutoDir,
		stop:    make(chan struct{}),
	}
	s.close = sync.OnceValue(s.finish)

	calibrationTable := configfiles.UsagePath(env.BucketPath)
	if env.Calibrate {
		calibration := newSink(calibrationTable, s.runID, log)
		calibration.bucketPath = env.BucketPath
		calibration.completes = !env.NoCover
		calibration.listVariables = env.ListVariables()
		s.sinks = append(s.sinks, calibration)
	}
	alreadySaved := env.Calibrate && atomicfile.SamePath(env.RecordPath, calibrationTable)
	if env.RecordPath != "" && !alreadySaved {
		s.sinks = append(s.sinks, newSink(env.RecordPath, s.runID, log))
	}
	if env.AutoDir != "" {
		history := newSink("", s.runID, log)
		history.autoDir = env.AutoDir
		s.sinks = append(s.sinks, history)
	}
	if err := s.checkCalibration(origin); err != nil {
		return nil, err
	}

	for _, sink := range s.sinks {
		sink.follow(s.engine, nil)
		log.Info().Str("file", sink.name()).Msg("recording the traffic")
	}
	s.saving.Go(s.saveEverySecond)
	return s, nil
}

// checkCalibration says what would keep an engine of that origin from saving its calibration.
func (s *Saver) checkCalibration(origin configfiles.Origin) error {
	for _, sink := range s.sinks {
		if sink.bucketPath != "" {
			store := configfiles.Store{BucketPath: sink.bucketPath, Origin: origin}
			return store.Check()
		}
	}
	return nil
}

// AddStep takes the time of one whole engine step, and the bucket of each of its passes. It counts no
// shape; [Recorder.Record] does that. See [costfit.Collector.AddStep] for what the time must hold.
// It allocates nothing, and does not keep the slice.
func (s *Saver) AddStep(buckets []bucketing.Shape, took time.Duration) {
	s.timer.addStep(buckets, took)
}

// AddWarmup takes the time to compile a bucket and run it once, and the memory that its graph keeps.
// Either may be zero if it is unknown.
func (s *Saver) AddWarmup(bucket bucketing.Shape, took time.Duration, bytes int64) {
	s.timer.withCollector(func(collector *costfit.Collector) { collector.AddWarmup(bucket, took, bytes) })
}

// Learn takes what the engine has reported of itself since the start, such as its own list, its
// version and its device. The files carry that from the next save on. Zero fields change nothing.
func (s *Saver) Learn(reported configfiles.Origin) {
	s.changeEngine(func(engine *engineState) { engine.origin = reported.Or(engine.origin) })
}

// Use gives the engine's rules and the buckets that it holds, which tell what bucket each step ran
// in. Call it again if they change. The error says that the files of a calibration were made for
// other limits, and then no save to them can succeed.
func (s *Saver) Use(rules bucketing.Rules, buckets bucketing.Set) error {
	before, after := s.changeEngine(func(engine *engineState) {
		engine.origin.Engine = rules.Engine()
		engine.origin.Limits = rules.Limits()
		engine.rules = rules
		engine.buckets = buckets
	})
	s.timer.withCollector(func(collector *costfit.Collector) { collector.BlockSize = rules.Limits().BlockSize })
	if before.rules != nil && after.origin.Equal(before.origin) {
		return nil
	}
	return s.checkCalibration(after.origin)
}

// changeEngine replaces the state of the engine with a changed copy.
func (s *Saver) changeEngine(change func(*engineState)) (before, after *engineState) {
	s.engineLock.Lock()
	defer s.engineLock.Unlock()
	before = s.engine
	after = new(*before)
	change(after)
	s.engine = after
	return before, after
}

func (s *Saver) currentEngine() *engineState {
	s.engineLock.Lock()
	defer s.engineLock.Unlock()
	return s.engine
}

// Recording returns this run's traffic and times so far, and whether they are being saved.
func (s *Saver) Recording() (recording configfiles.Recording, saved bool) {
	recording = configfiles.NewRecording(s.currentEngine().origin, s.runID, s.Usage())
	s.timer.withCollector(func(collector *costfit.Collector) { recording.Times = collector.Times() })
	return recording, len(s.sinks) > 0
}

// saveEverySecond logs a failure once, and not again while its cause stays the same.
func (s *Saver) saveEverySecond() {
	ticker := time.NewTicker(saveInterval)
	defer ticker.Stop()
	lastFailure := ""
	for {
		select {
		case <-s.stop:
			return
		case <-ticker.C:
		}
		err := errors.Join(s.save())
		switch {
		case err == nil:
			lastFailure = ""
		case err.Error() != lastFailure:
			lastFailure = err.Error()
			s.log.Error().Err(err).Msg("could not save the traffic; it is kept, and tried again every second")
		}
	}
}

// save hands each sink what is new, and has it write that and whatever it could not write before.
// It returns the errors of the files that the environment names, and of the history.
func (s *Saver) save() (named, history error) {
	ctx, cancel := context.WithTimeout(context.Background(), lockPatience)
	defer cancel()

	var times bucketing.Times
	s.timer.withCollector(func(collector *costfit.Collector) { times = collector.Take() })
	for _, sink := range s.sinks {
		s.collectSince(sink.seen, sink.unsavedUsage)
		sink.unsavedTimes.Add(times)
		// The engine is read after the steps, so that it is never older than they are.
		if engine := s.currentEngine(); engine != sink.engine {
			sink.follow(engine, s.Usage())
		}
		err := sink.save(ctx)
		if sink.autoDir != "" {
			history = err
		} else {
			named = errors.Join(named, err)
		}
	}
	return named, history
}

// Close saves what is left, and logs what the files now hold. Later calls return the same error.
func (s *Saver) Close() error { return s.close() }

func (s *Saver) finish() error {
	close(s.stop)
	defer s.watching.Wait() // after the last save, which must not wait for a plan
	s.saving.Wait()
	named, history := s.save()
	if history != nil {
		// The history looks after itself, so its loss is no failure of the run.
		s.log.Error().Err(history).Msg("the traffic could not be added to the history")
	}
	if named != nil {
		return fmt.Errorf("save the traffic: %w", named)
	}
	for _, sink := range s.sinks {
		if len(sink.unsavedUsage) == 0 {
			sink.logSummary()
		}
	}
	return nil
}
