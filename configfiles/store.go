package configfiles

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
)

// Store adds one run's traffic to the files on disk. Any number of stores, in any number of
// processes, may share the paths. One Store is for one goroutine at a time.
type Store struct {
	// BucketPath is the bucket file to calibrate. If it is empty, only usage is recorded.
	BucketPath string
	// UsagePath defaults to the usage path beside BucketPath.
	UsagePath string
	// Origin describes the running engine. Files made for another are refused.
	Origin Origin
	// RunID names this run; see [NewRunID].
	RunID string
	// CompleteFor returns the safe set to save for some buckets, by the file's criteria. It is called
	// only when either changes. If it is nil, nothing is added for safety.
	CompleteFor func(bucketing.Set, bucketing.Criteria) (bucketing.Set, error)
	// Criteria are saved with the buckets, where the file states none of its own.
	Criteria bucketing.Criteria
	// Variables are saved as [File.Variables].
	Variables []string

	lastWanted, lastSafe bucketing.Set
	lastCriteria         bucketing.Criteria
	table                liveTable
	buckets              storedFile // as last read
}

// ErrOtherOrigin is wrapped by the error of a [Store] whose files hold the traffic of another engine,
// model or limits, and by that of any reader of a usage table whose origin is not its own.
var ErrOtherOrigin = errors.New("record to another path, or remove that file")

// Traffic is what a run has to add to its files.
type Traffic struct {
	// Usage and Times are those since the last [Store.Add] that succeeded.
	Usage bucketing.Usage
	Times bucketing.Times
	// Used are the buckets that the steps ran in.
	Used bucketing.Set
}

// Saved is what the files hold after an update.
type Saved struct {
	// File is zero if the store has no BucketPath.
	File File
	// Recording shares its maps with the store, so it holds only until the next update.
	Recording Recording
	// Incomplete is the error of [Store.CompleteFor]. The traffic was saved all the same.
	Incomplete error
}

func (s *Store) usagePath() string { return cmp.Or(s.UsagePath, UsagePath(s.BucketPath)) }

// Check reports now what would stop [Store.Add] later: a path that cannot be written, or a file
// that is malformed or has another origin. It changes no file.
func (s *Store) Check() error {
	if atomicfile.SamePath(s.BucketPath, s.UsagePath) {
		return fmt.Errorf("%s cannot hold both the buckets and the usage: give them two paths", s.BucketPath)
	}
	if err := s.read(); err != nil {
		return err
	}
	if s.calibrates() {
		if err := atomicfile.CheckWritable(s.BucketPath); err != nil {
			return err
		}
	}
	return atomicfile.CheckWritable(s.usagePath())
}

// Reset empties each of the two files of a calibration that the store cannot add to, since it is
// malformed or has another origin. It returns their paths. What they held is lost, so it is only for a
// user who has asked to force the output.
func (s *Store) Reset(ctx context.Context) (emptied []string, err error) {
	if _, err := formatOf(s.BucketPath); err != nil {
		return nil, err
	}
	err = atomicfile.Locked(ctx, s.usagePath(), func() error {
		var contents []atomicfile.Content
		reset := func(path string, fault error) {
			// A file that could not be opened may be sound.
			if _, unread := errors.AsType[*fs.PathError](fault); fault != nil && !unread {
				emptied = append(emptied, path)
				contents = append(contents, atomicfile.Content{Path: path, Data: []byte{}})
			}
		}
		reset(s.BucketPath, s.admitBuckets())
		reset(s.usagePath(), s.admitTable())
		return atomicfile.Replace(contents...)
	})
	return emptied, err
}

// calibrates reports whether the bucket file, as last read, is one to add to.
func (s *Store) calibrates() bool { return s.BucketPath != "" && !s.buckets.Planned }

// Add adds the steps and times to the table, and the buckets that were used to the bucket file, unless
// that is a plan. After an error no count was added, so the caller keeps them for the next try. With no
// steps it saves only times, and starts no table for them.
//
// A process killed at any point leaves files that load, and that lack at most this update.
func (s *Store) Add(ctx context.Context, traffic Traffic) (saved Saved, err error) {
	if traffic.Usage.Steps() == 0 && (len(traffic.Times) == 0 || atomicfile.IsBlank(s.usagePath())) {
		if err := s.read(); err != nil {
			return Saved{}, err
		}
		return Saved{File: s.buckets.File, Recording: s.table.Recording}, nil
	}
	if err := atomicfile.KeepLock(s.usagePath()); err != nil {
		return Saved{}, err
	}
	err = atomicfile.Locked(ctx, s.usagePath(), func() error {
		if err := s.read(); err != nil {
			return err
		}
		if !s.calibrates() || atomicfile.SamePath(bucketLock(s.BucketPath), s.usagePath()) {
			saved, err = s.write(traffic)
			return err
		}
		// The bucket file lies elsewhere, and so has a lock of its own.
		return atomicfile.Locked(ctx, bucketLock(s.BucketPath), func() error {
			if err := s.read(); err != nil {
				return err
			}
			saved, err = s.write(traffic)
			return err
		})
	})
	return saved, err
}

// write adds traffic to the files as they were last read.
func (s *Store) write(traffic Traffic) (Saved, error) {
	counts, err := s.table.add(s.usagePath(), s.Origin, s.RunID, traffic)
	if err != nil {
		return Saved{}, err
	}
	saved := Saved{File: s.buckets.File, Recording: s.table.Recording}
	var contents []atomicfile.Content
	if s.calibrates() {
		// A killed writer may have left something, even if the buckets now need no write.
		atomicfile.ClearLeftovers(s.BucketPath)
		atomicfile.ClearLeftovers(originPath(s.BucketPath))
		saved.File, saved.Incomplete = s.grow(traffic.Used)
		// If every step ran without a graph, there are no buckets to save.
		if len(saved.File.Buckets) == 0 {
			saved.File = File{}
		} else if !saved.File.sameCalibration(s.buckets.File) {
			contents, err = saved.File.contents(s.BucketPath, s.buckets, true)
		}
		if err != nil {
			return Saved{}, err
		}
	}
	// The table is last, because it is what a retry would add twice.
	if err := atomicfile.Replace(slices.Concat(contents, counts)...); err != nil {
		return Saved{}, err
	}
	s.table.written = counts
	return saved, nil
}

// grow returns the bucket file with used added to it. Even with the error of [Store.CompleteFor], that
// is a file to save.
func (s *Store) grow(used bucketing.Set) (File, error) {
	old := s.buckets.File
	kept := old.Buckets.Without(old.ForSafety)
	wanted := kept.Union(used)
	criteria := bucketing.Criteria{
		Cost:        cmp.Or(old.Criteria.Cost, s.Criteria.Cost),
		MaxSlowdown: cmp.Or(old.Criteria.MaxSlowdown, s.Criteria.MaxSlowdown),
	}
	safe, err := s.complete(wanted, criteria)
	if err != nil {
		safe = wanted.Union(old.ForSafety)
	}
	if old.OwnList == nil {
		old.EngineVersion = "" // The set is now safe for the engine that runs, and for no other estimate.
	}
	return File{
		Origin:    s.Origin.Or(old.Origin),
		Ranges:    old.Ranges,
		Buckets:   kept.Union(safe),
		ForSafety: safe.Without(wanted),
		Criteria:  criteria,
		Variables: s.Variables,
	}, err
}

// sameCalibration reports whether [Store.grow] changed nothing in old.
func (f File) sameCalibration(old File) bool {
	return !old.FromRanges && f.Equal(old.Origin) && sameCriteria(f.Criteria, old.Criteria) &&
		slices.Equal(f.Buckets, old.Buckets) && slices.Equal(f.ForSafety, old.ForSafety) &&
		slices.Equal(f.Variables, old.Variables)
}

func (s *Store) complete(wanted bucketing.Set, criteria bucketing.Criteria) (bucketing.Set, error) {
	if s.CompleteFor == nil {
		return wanted, nil
	}
	if s.lastSafe == nil || !slices.Equal(wanted, s.lastWanted) || !sameCriteria(criteria, s.lastCriteria) {
		safe, err := s.CompleteFor(wanted, criteria)
		if err != nil {
			return nil, err
		}
		s.lastWanted, s.lastSafe, s.lastCriteria = wanted, safe, criteria
	}
	return s.lastSafe, nil
}

// read brings the store's copy of the files up to date. A file that is absent or empty holds nothing,
// whatever origin file was left beside it.
func (s *Store) read() error {
	if s.BucketPath == "" && s.UsagePath == "" {
		return errors.New("the store has no path")
	}
	if s.BucketPath != "" {
		if err := s.admitBuckets(); err != nil {
			return err
		}
	}
	return s.admitTable()
}

func (s *Store) admitBuckets() error {
	if err := s.readBuckets(); err != nil {
		return err
	}
	return s.admit(s.BucketPath, s.buckets.Origin)
}

func (s *Store) admitTable() error {
	if err := s.table.read(s.usagePath()); err != nil {
		return err
	}
	return s.admit(s.usagePath(), s.table.Origin)
}

func (s *Store) readBuckets() error {
	if s.buckets.inPlace(s.BucketPath) && !s.buckets.FromRanges {
		return nil
	}
	s.buckets = storedFile{}
	if _, err := formatOf(s.BucketPath); err != nil || atomicfile.IsBlank(s.BucketPath) {
		return err
	}
	stored, err := loadFile(s.BucketPath)
	if err != nil {
		return err
	}
	stored.Buckets, err = Env{}.Buckets(stored.File, s.Origin.Limits)
	if err != nil {
		return err
	}
	stored.ForSafety = stored.movedTo(s.Origin.Limits, stored.ForSafety)
	s.buckets = stored
	return nil
}

// inPlace reports whether the files at path are known to be still those that s was read from.
func (s storedFile) inPlace(path string) bool {
	switch {
	case s.yaml == nil:
		return false
	case s.format == nil:
		return atomicfile.Content{Path: path, Data: s.yaml}.InPlace()
	}
	list := atomicfile.Content{Path: path, Data: s.list}
	origin := atomicfile.Content{Path: originPath(path), Data: s.yaml}
	return list.InPlace() && origin.InPlace()
}

func (s *Store) admit(path string, origin Origin) error {
	if err := origin.Agree(path, s.Origin, "this run"); err != nil {
		return &MismatchError{Running: s.Origin, cause: fmt.Errorf("%w: %w", err, ErrOtherOrigin)}
	}
	return nil
}

// MismatchError is the error of a [Store] whose files were made for another engine, model or limits.
// It wraps [ErrOtherOrigin].
type MismatchError struct {
	// Running is the Origin of the store.
	Running Origin
	cause   error
}

func (e *MismatchError) Error() string { return e.cause.Error() }
func (e *MismatchError) Unwrap() error { return e.cause }
