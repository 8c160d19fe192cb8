package calibrate

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"path/filepath"
	"strings"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/calibrate/costfit"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// sink is one usage table that a [Saver] adds to, with its bucket file if it has one.
type sink struct {
	// namedTable is the table that the environment names. The store may have one beside it instead.
	namedTable string
	// bucketPath is set for a calibration, and completes if buckets are added to it for safety.
	bucketPath string
	completes  bool
	// listVariables shape an estimate of the own list, so a file that has no reported list keeps them.
	listVariables []string
	// autoDir is set for the history, which names its own tables. tableStarted is when the present one
	// was begun, and is zero if the next save needs a new one.
	autoDir      string
	tableStarted time.Time
	log          zerolog.Logger

	engine *engineState // that store was set up for
	store  configfiles.Store

	seen         snapshot // of the recorder, when steps were last taken from it
	unsavedUsage bucketing.Usage
	unsavedTimes bucketing.Times
	used         bucketing.Set // the buckets that this run's steps ran in

	savedSteps int64 // by this run, to the store's table
	latest     configfiles.Saved
	// loggedFault means that the log has said that no table can be written.
	loggedFault bool
}

func newSink(table, runID string, log zerolog.Logger) *sink {
	return &sink{
		namedTable:   table,
		log:          log,
		store:        configfiles.Store{UsagePath: table, RunID: runID},
		seen:         snapshot{},
		unsavedUsage: bucketing.Usage{},
		unsavedTimes: bucketing.Times{},
	}
}

// name is the file that the user will look for.
func (s *sink) name() string { return cmp.Or(s.bucketPath, s.store.UsagePath, s.autoDir) }

// follow sets up the store for a new state of the engine. usage is all that this run has recorded.
func (s *sink) follow(engine *engineState, usage bucketing.Usage) {
	before := s.store.Origin
	s.engine = engine
	s.store = configfiles.Store{UsagePath: s.store.UsagePath, Origin: engine.origin, RunID: s.store.RunID}
	if s.autoDir != "" {
		if !engine.origin.Equal(before) {
			s.tableStarted = time.Time{} // the traffic may now belong in another history
		}
		return
	}
	if s.bucketPath == "" {
		s.chooseTable()
		return
	}
	if engine.rules == nil {
		return
	}
	s.store.BucketPath = s.bucketPath
	if engine.origin.OwnList == nil {
		s.store.Variables = s.listVariables
	}
	s.used = bucketing.Used(engine.rules, engine.buckets, usage)
	if s.completes {
		// The times change with every save, so the set is made safe for any plausible device instead.
		unmeasured := bucketing.UnmeasuredCost(engine.origin.Limits.BlockSize)
		s.store.Criteria = bucketing.Criteria{Cost: unmeasured, MaxSlowdown: bucketing.DefaultMaxSlowdown}
		s.store.CompleteFor = func(used bucketing.Set, criteria bucketing.Criteria) (bucketing.Set, error) {
			completion, err := plan.CompleteFor(engine.rules, used, nil, criteria)
			return completion.Buckets, err
		}
	}
}

// chooseTable points the store at the named table or, if that cannot take this engine's traffic, at
// one beside it. If none can, as in a folder that is not writable, the store stays as it is.
func (s *sink) chooseTable() {
	// A table beside the named one can be damaged in its turn, so there are a few names to try.
	const namesToTry = 4

	check := func(table string) error {
		store := configfiles.Store{UsagePath: table, Origin: s.engine.origin}
		return store.Check()
	}
	fault := check(s.namedTable)
	if fault == nil {
		s.moveTo(s.namedTable)
		return
	}
	for attempt := range namesToTry {
		table := tableBeside(s.namedTable, s.engine.origin, attempt)
		if check(table) != nil {
			continue
		}
		if table != s.store.UsagePath {
			s.log.Warn().Err(fault).Msgf("%s stays as it is, and this run records to %s", s.namedTable, table)
		}
		s.moveTo(table)
		return
	}
	if !s.loggedFault {
		s.loggedFault = true
		s.log.Error().Err(fault).Msg("the traffic cannot be saved yet; it is kept, and tried again every second")
	}
}

func (s *sink) moveTo(table string) {
	if table == s.store.UsagePath {
		return
	}
	runID := s.store.RunID
	if s.savedSteps > 0 {
		// Under one id, a merge would take the two parts of this run for two snapshots of it.
		runID = configfiles.NewRunID()
	}
	s.store = configfiles.Store{UsagePath: table, Origin: s.store.Origin, RunID: runID}
	s.savedSteps = 0
}

// tableBeside returns NAME.CODE.usage.csv for the table NAME.usage.csv. The code stands for the engine,
// the model and the limits, so that every replica and every restart finds the same table.
func tableBeside(table string, origin configfiles.Origin, attempt int) string {
	identity := configfiles.Origin{Engine: origin.Engine, Model: origin.Model, Limits: origin.Limits}
	identity.Limits.KVBlocks = 0      // it varies from start to start
	text, _ := json.Marshal(identity) // strings and whole numbers always encode
	code := fmt.Sprintf("%08x", crc32.ChecksumIEEE(text))
	if attempt > 0 {
		code += fmt.Sprint("-", attempt+1)
	}
	table = filepath.Clean(table)
	name := strings.TrimSuffix(strings.TrimSuffix(table, filepath.Ext(table)), ".usage")
	return name + "." + code + ".usage.csv"
}

// save adds what is unsaved to the files. After an error it is all still unsaved.
func (s *sink) save(ctx context.Context) error {
	// Warmups are not traffic, so times alone start no table.
	if len(s.unsavedUsage) == 0 && (s.savedSteps == 0 || len(s.unsavedTimes) == 0) {
		return nil
	}
	if s.autoDir != "" {
		return s.saveToHistory(ctx)
	}
	err := s.write(ctx)
	if err == nil || s.bucketPath != "" || ctx.Err() != nil {
		return err
	}

	// Someone may have replaced the table while we were serving.
	failedTable := s.store.UsagePath
	s.chooseTable()
	if s.store.UsagePath == failedTable {
		return err
	}
	return s.write(ctx)
}

func (s *sink) write(ctx context.Context) error {
	if s.store.BucketPath != "" {
		s.used = s.used.Union(bucketing.Used(s.engine.rules, s.engine.buckets, s.unsavedUsage))
	}
	saved, err := s.store.Add(ctx, configfiles.Traffic{Usage: s.unsavedUsage, Times: s.unsavedTimes, Used: s.used})
	if err != nil {
		return err
	}
	s.savedSteps += s.unsavedUsage.Steps()
	s.latest = saved
	clear(s.unsavedUsage)
	clear(s.unsavedTimes)
	return nil
}

// logSummary says what the files hold at the end of the run.
func (s *sink) logSummary() {
	if s.savedSteps == 0 {
		s.log.Warn().Msgf("there was no traffic, so %s is unchanged", s.name())
		return
	}
	s.log.Info().
		Str("file", s.store.UsagePath).
		Int64("steps", s.savedSteps).
		Int64("steps_in_file", s.latest.Recording.Usage.Steps()).
		Msg("saved the usage")
	if s.bucketPath == "" {
		return
	}
	if s.store.BucketPath == "" {
		s.log.Warn().Msgf("the engine's limits stayed unknown, so no buckets were saved; "+
			"give them to: bucketwarm plan %s -o %s", s.namedTable, s.bucketPath)
		return
	}

	file := s.latest.File
	switch {
	case s.latest.Incomplete != nil:
		s.log.Warn().Err(s.latest.Incomplete).Msgf("the buckets in %s could not be made safe", s.bucketPath)
	case file.Planned:
		s.log.Info().Msgf("%s is a plan, so its %d buckets stay as they are", s.bucketPath, len(file.Buckets))
	default:
		s.log.Info().
			Str("file", s.bucketPath).
			Int("buckets", len(file.Buckets)).
			Int("added_for_safety", len(file.ForSafety)).
			Msg("saved the buckets")
	}
	s.suggestPlan()
}

// suggestPlan logs how many graphs a plan would need. Planning takes time, so it is skipped if the
// line would not be shown.
func (s *sink) suggestPlan() {
	line := s.log.Info()
	if !line.Enabled() {
		return
	}
	rules := s.engine.rules
	recording := s.latest.Recording
	criteria := bucketing.Criteria{Cost: costfit.FromTimes(recording.Times, rules.Limits().BlockSize)}
	planned, err := plan.Plan(rules, recording.Usage, plan.Options{Criteria: criteria})
	if err != nil {
		return // the plan command will say why
	}
	line.Msgf("a plan would warm %d graphs, where the file has %d and the default %d: bucketwarm plan %s -o %[4]s",
		len(planned.Buckets), len(s.latest.File.Buckets), len(rules.Default()), s.bucketPath)
}
