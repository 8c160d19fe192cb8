package configfiles

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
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
	// Complete returns the safe set to save for some buckets. It is called only when they change.
	// If it is nil, nothing is added for safety.
	Complete func(bucketing.Set) (bucketing.Set, error)

	lastWanted, lastSafe bucketing.Set
	table                sortedTable
}

// sortedTable is the usage table as last read or written. While no other process changes the file,
// it spares each update the parsing and sorting of the whole table.
type sortedTable struct {
	usage bucketing.Usage
	rows  []row  // of usage
	text  []byte // nil unless it is known to be the file's
}

func (t *sortedTable) add(usage bucketing.Usage) {
	t.usage.Add(usage)
	t.text = nil
	var fresh []row
	for _, r := range rowsOf(usage) {
		if at, known := slices.BinarySearchFunc(t.rows, r, row.compare); known {
			t.rows[at].count += r.count
		} else {
			fresh = append(fresh, r)
		}
	}
	// Merge from the end, so that each row moves once.
	end := len(t.rows)
	t.rows = append(t.rows, fresh...)
	for before, r := range slices.Backward(fresh) {
		at, _ := slices.BinarySearchFunc(t.rows[:end], r, row.compare)
		copy(t.rows[at+before+1:], t.rows[at:end])
		t.rows[at+before], end = r, at
	}
}

// Saved is what the files hold after an update.
type Saved struct {
	// File is zero if the store has no BucketPath.
	File File
	// Recording shares its usage with the store, so it holds only until the next update.
	Recording Recording
	// Incomplete is the error of [Store.Complete]. The traffic was saved all the same.
	Incomplete error
}

func (s *Store) usagePath() string { return cmp.Or(s.UsagePath, UsagePath(s.BucketPath)) }

// Check reports now what would stop [Store.Update] later: a path that cannot be written, or a file
// that is malformed or has another origin. It changes no file.
func (s *Store) Check() error {
	paths := []string{s.usagePath()}
	if s.BucketPath != "" {
		if s.BucketPath == s.UsagePath {
			return fmt.Errorf("%s cannot hold both the buckets and the usage: give them two paths", s.BucketPath)
		}
		paths = []string{s.BucketPath, s.usagePath()}
	}
	saved, err := s.read()
	if err != nil {
		return err
	}
	if saved.File.Planned {
		paths = paths[1:]
	}
	for _, path := range paths {
		if err := atomicfile.CheckWritable(path); err != nil {
			return err
		}
	}
	return nil
}

// Update adds usage, the steps since the last successful Update, to the table, and used, the
// buckets that they ran in, to the bucket file unless that is a plan. After an error no count was
// added, so the caller keeps them for the next try. With no steps it writes nothing.
//
// A process killed at any point leaves files that load, and that lack at most this update.
func (s *Store) Update(ctx context.Context, usage bucketing.Usage, used bucketing.Set) (saved Saved, err error) {
	steps := usage.Steps()
	if steps == 0 {
		return s.read()
	}
	err = atomicfile.Locked(ctx, s.usagePath(), func() error {
		if saved, err = s.read(); err != nil {
			return err
		}
		recording := &saved.Recording
		recording.Origin = s.Origin.unite(recording.Origin)
		recording.Runs[s.RunID] += steps
		s.table.add(usage)
		counts, err := recording.outputs(s.usagePath(), s.table.rows)
		if err != nil {
			return err
		}
		var buckets []output
		if s.BucketPath != "" && !saved.File.Planned {
			if buckets, err = s.grow(&saved, used); err != nil {
				return err
			}
		}
		// The table is last: it is what a retry would add twice.
		if err = replace(append(buckets, counts...)...); err == nil {
			s.table.text = counts[len(counts)-1].data
		}
		return err
	})
	return saved, err
}

// grow adds used to the bucket file in saved, and returns the writes that bring the disk in line.
func (s *Store) grow(saved *Saved, used bucketing.Set) ([]output, error) {
	old := saved.File
	kept := old.Buckets.Without(old.ForSafety)
	wanted := kept.Union(used)
	safe, err := s.complete(wanted)
	if saved.Incomplete = err; err != nil {
		safe = wanted.Union(old.ForSafety)
	}
	file := File{Origin: s.Origin.Or(old.Origin), Ranges: old.Ranges, Buckets: kept.Union(safe), ForSafety: safe.Without(wanted)}
	if len(file.Buckets) == 0 {
		return nil, nil // every step ran without a graph
	}
	saved.File = file
	outputs, err := file.outputs(s.BucketPath)
	if err != nil || len(outputs) == 1 {
		return outputs, err
	}
	// The origin is a file apart. Until the buckets follow, it must describe the old ones too.
	file.ForSafety = file.ForSafety.Union(old.ForSafety).Without(wanted)
	interim, err := originOutput(s.BucketPath, file.header())
	if slices.Equal(file.ForSafety, saved.File.ForSafety) {
		return outputs, err
	}
	return []output{interim, outputs[1], outputs[0]}, err
}

func (s *Store) complete(wanted bucketing.Set) (bucketing.Set, error) {
	if s.Complete == nil {
		return wanted, nil
	}
	if s.lastSafe == nil || !slices.Equal(wanted, s.lastWanted) {
		safe, err := s.Complete(wanted)
		if err != nil {
			return nil, err
		}
		s.lastWanted, s.lastSafe = wanted, safe
	}
	return s.lastSafe, nil
}

// read returns what the files hold. One that is absent or empty holds nothing, whatever origin
// file was left beside it.
func (s *Store) read() (saved Saved, err error) {
	if s.BucketPath == "" && s.UsagePath == "" {
		return Saved{}, errors.New("the store has no path")
	}
	if s.BucketPath != "" {
		if saved.File, err = s.readBuckets(); err != nil {
			return Saved{}, err
		}
	}
	path := s.usagePath()
	if err := checkUsagePath(path); err != nil {
		return Saved{}, err
	}
	switch {
	case isBlank(path):
		s.table = sortedTable{usage: bucketing.Usage{}}
		saved.Recording.Usage = s.table.usage
	case s.table.text != nil && output{path, s.table.text}.inPlace():
		saved.Recording, err = withOrigin(path, s.table.usage)
	default:
		saved.Recording, err = ReadUsage(path)
		s.table = sortedTable{usage: saved.Recording.Usage, rows: rowsOf(saved.Recording.Usage)}
	}
	if err != nil {
		return Saved{}, err
	}
	if saved.Recording.Runs == nil {
		saved.Recording.Runs = map[string]int64{}
	}
	return saved, s.admit(path, saved.Recording.Origin)
}

func (s *Store) readBuckets() (File, error) {
	if _, err := formatOf(s.BucketPath); err != nil || isBlank(s.BucketPath) {
		return File{}, err
	}
	file, err := ReadFile(s.BucketPath)
	if err != nil {
		return File{}, err
	}
	if file.Buckets, err = (Env{}).Buckets(file, s.Origin.Limits); err != nil {
		return File{}, err
	}
	return file, s.admit(s.BucketPath, file.Origin)
}

func (s *Store) admit(path string, origin Origin) error {
	if err := origin.Agree(path, s.Origin, "this run"); err != nil {
		return fmt.Errorf("%w: %w", err, ErrOtherOrigin)
	}
	return nil
}

func isBlank(path string) bool {
	info, err := os.Stat(path)
	return errors.Is(err, os.ErrNotExist) || err == nil && info.Size() == 0
}
