package wrap

import (
	"cmp"
	"context"
	"fmt"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/admin"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
)

// origin is what an engine's report says that its files are for.
func (r *Run) origin(report engines.Report) configfiles.Origin {
	return configfiles.Origin{
		Engine:        r.engine.Name,
		Model:         cmp.Or(r.settings.Model, report.Model),
		Limits:        report.Limits,
		EngineVersion: report.Version,
		Device:        report.Device,
		OwnList:       report.OwnList,
	}
}

// rulesFor returns the rules of the engine that origin describes.
func (r *Run) rulesFor(origin configfiles.Origin) (bucketing.Rules, error) {
	return r.engine.NewRules(origin.Limits, origin.Defaults(r.options.Env.Defaults))
}

// checkFileEngine says if the bucket file is for an engine whose buckets mean something else.
func (r *Run) checkFileEngine() error {
	if r.file == nil || r.file.Engine == "" || r.file.Engine == r.engine.Name {
		return nil
	}
	if other, err := known.Find(r.file.Engine); err == nil && other.CountsBlocks && r.engine.CountsBlocks {
		return nil
	}
	return fmt.Errorf("%s was made for %s, and this is %s", r.options.Env.BucketPath, r.file.Engine, r.engine.Name)
}

// choose returns the buckets to warm under rules. That can take seconds, so it gives up once ctx is
// done, and leaves the work to end by itself.
func (r *Run) choose(ctx context.Context, origin configfiles.Origin, rules bucketing.Rules) (calibrate.Choice, error) {
	config := r.config
	config.Rules, config.Model, config.Reported = rules, origin.Model, origin
	var choice calibrate.Choice
	chosen := make(chan error, 1)
	go func() {
		var err error
		choice, err = config.Choose(r.file)
		chosen <- err
	}()
	select {
	case err := <-chosen:
		return choice, err
	case <-ctx.Done():
		return calibrate.Choice{}, ctx.Err()
	}
}

func errCrashedOnList(exitCode int) error {
	return fmt.Errorf("the engine exited with status %d while it started on the buckets", exitCode)
}

// inForce publishes the buckets that the engine has been seen to hold, and records under them.
func (r *Run) inForce(origin configfiles.Origin, rules bucketing.Rules, held calibrate.Choice) {
	r.update(func(status *admin.Status) {
		status.Rules = rules
		status.Buckets = held.Buckets
		status.FromFile = held.FromFile
		status.Criteria = held.Criteria
		status.Cost = held.Cost
		status.Expected = held.Expected
	})
	if held.FromFile {
		r.log.Info().Str("file", held.Path).Int("graphs", len(bucketing.Graphs(rules, held.Buckets))).
			Int("own_graphs", len(bucketing.Graphs(rules, rules.Default()))).
			Msg("the engine has confirmed the buckets")
	}
	if !r.isRecording() {
		return
	}
	r.saver.Learn(origin)
	if err := r.saver.Use(rules, held.Buckets); err != nil {
		r.refuse(r.cannotRecord(err))
	}
}

// compareLimits reports each limit of the engine that is not the bucket file's.
func (r *Run) compareLimits(actual bucketing.Limits) {
	if r.file == nil {
		return
	}
	path := r.options.Env.BucketPath
	for _, change := range bucketing.DiffLimits(r.file.Limits, actual) {
		if change.Name == "kv_blocks" { // it varies from start to start
			r.log.Info().Msgf("the engine has kv_blocks %s, and %s has %s", change.After, path, change.Before)
			continue
		}
		r.differs(fmt.Sprintf("the engine has %s %s, and %s is for %s: give the engine %s, or plan again",
			change.Name, change.After, path, change.Before, r.engine.FlagFor(change.Name)))
	}
}

// startRecording opens the files that the environment names.
func (r *Run) startRecording() error {
	saver, err := calibrate.NewSaver(r.options.Env, r.origin(engines.Report{Limits: r.settings.Limits}), r.log)
	if err != nil {
		return err
	}
	saver.WatchHistory(r.options.Auto)
	r.saver, r.recording = saver, true
	return nil
}

func (r *Run) isRecording() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.recording
}

// cannotRecord ends the recording. It returns an error for a calibration, which has no other purpose,
// and for a strict run. Any other server goes on.
func (r *Run) cannotRecord(cause error) error {
	r.mu.Lock()
	r.recording = false
	r.mu.Unlock()
	if r.options.Env.Calibrate || r.options.Strict {
		return fmt.Errorf("cannot record: %w", cause)
	}
	r.log.Error().Err(cause).Msg("serving without recording")
	return nil
}
