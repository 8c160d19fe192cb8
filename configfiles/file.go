// Package configfiles reads and writes bucketwarm's files (buckets, usage and costs) and reads its
// environment variables.
//
// Readers take files as people save them, and refuse what could mean two things with an error that
// names file, line and cause. Writers are atomic, and the same value always gives the same bytes.
package configfiles

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// The most text that a file may hold. YAML takes a hundred times its size to parse.
const (
	maxYAMLBytes   = 2 << 20
	maxBucketBytes = 32 << 20
	maxUsageBytes  = 128 << 20
)

// File is a bucket file. The CSV and text formats hold only Buckets; the other fields go in a small
// file beside them, NAME.EXT.origin, which they can do without.
type File struct {
	Origin
	// Ranges is the file's bucket_cfg, or nil.
	Ranges  *bucketing.Ranges
	Buckets bucketing.Set
	// FromRanges means that the file lists no buckets, and Buckets is what Ranges give under the
	// file's own limits. [Env.Buckets] expands them under others.
	FromRanges bool
	// Planned marks the planner's choice, which calibration leaves as it is.
	Planned bool
	// ForSafety are those of Buckets that never ran, and that calibration added to make the set
	// safe. It works them out afresh each time.
	ForSafety bucketing.Set
	// Criteria are the cost and the bound that the buckets were chosen by. A zero field is unknown.
	Criteria bucketing.Criteria
	// Warnings say what the reader left out, for the caller to log. They are not saved.
	Warnings []string
}

// A format is one way to write a bucket file.
type format struct {
	read     func(path string) (File, error)
	encode   func(File) ([]byte, error)
	maxBytes int
	// bare formats hold nothing but the buckets.
	bare bool
}

func formatOf(path string) (format, error) {
	if isUsageName(path) {
		return format{}, fmt.Errorf("%s is the name of a usage table, and this needs a bucket file", path)
	}
	switch extension(path) {
	case ".yaml", ".yml":
		return format{readYAML, encodeYAML, maxYAMLBytes, false}, nil
	case ".csv":
		return format{readCSV, encodeCSV, maxBucketBytes, true}, nil
	case ".txt":
		return format{readTuples, encodeTuples, maxBucketBytes, true}, nil
	}
	return format{}, fmt.Errorf("%s: the name of a bucket file must end in .yaml, .yml, .csv or .txt", path)
}

func extension(path string) string { return strings.ToLower(filepath.Ext(path)) }

var errNoBuckets = errors.New("has no buckets")

// ReadFile reads a bucket file in the format that its extension names. The error wraps
// [os.ErrNotExist] only if there is no such file.
func ReadFile(path string) (File, error) {
	format, err := formatOf(path)
	if err != nil {
		return File{}, err
	}
	file, err := format.read(path)
	if err != nil {
		return File{}, err
	}
	if format.bare {
		if err := readOrigin(path, file.headerKeys()); err != nil {
			return File{}, err
		}
	}
	if len(file.Buckets) == 0 {
		return File{}, &table.Error{File: path, Err: errNoBuckets}
	}
	if file.ForSafety = slices.DeleteFunc(file.ForSafety, func(b bucketing.Shape) bool { return !file.Buckets.Contains(b) }); len(file.ForSafety) == 0 {
		file.ForSafety = nil
	}
	return file, nil
}

// WriteFile replaces the bucket file at path, in the format that its extension names.
func WriteFile(path string, file File) error {
	outputs, err := file.outputs(path)
	if err != nil {
		return err
	}
	return replace(outputs...)
}

// outputs encodes f. It refuses what [ReadFile] would.
func (f File) outputs(path string) ([]output, error) {
	format, err := formatOf(path)
	if err != nil {
		return nil, err
	}
	f.Buckets = bucketing.NewSet(f.Buckets...)
	if err := f.validate(); err != nil {
		return nil, fmt.Errorf("write %s: %w", path, err)
	}
	data, err := format.encode(f)
	if err != nil {
		return nil, fmt.Errorf("write %s: %w", path, err)
	}
	if len(data) > format.maxBytes {
		return nil, fmt.Errorf("write %s: %d buckets pass this format's limit of %d MiB; .csv and .txt hold the most",
			path, len(f.Buckets), format.maxBytes>>20)
	}
	if !format.bare {
		return []output{{path, data}}, nil
	}
	origin, err := originOutput(path, f.header())
	return []output{origin, {path, data}}, err
}

func (f File) validate() error {
	switch {
	case f.FromRanges && f.Ranges == nil:
		return errors.New("the file is to be made from ranges and has none")
	case len(f.Buckets) == 0:
		return fmt.Errorf("the set %w", errNoBuckets)
	case len(f.Buckets) > bucketing.MaxBuckets:
		return errTooManyBuckets
	}
	for _, bucket := range f.Buckets {
		if err := bucket.Validate(); err != nil {
			return fmt.Errorf("bucket %v: %w", bucket, err)
		}
	}
	for _, r := range rangesOf(f.Ranges) {
		if err := r.value.Validate(); err != nil {
			return fmt.Errorf("%s: %w", r.name, err)
		}
	}
	return f.Limits.Validate()
}

var errTooManyBuckets = fmt.Errorf("more than the limit of %d buckets", bucketing.MaxBuckets)

// Changes lists the settings that both files state and that differ: origin, limits and ranges.
func (f File) Changes(after File) []bucketing.Change {
	changes := f.changes(after.Origin)
	if f.Ranges != nil && after.Ranges != nil {
		others := rangesOf(after.Ranges)
		for i, r := range rangesOf(f.Ranges) {
			if *r.value != *others[i].value {
				changes = append(changes, bucketing.Change{Name: r.name, Before: r.value.String(), After: others[i].value.String()})
			}
		}
	}
	return changes
}

// Kind is what a file holds.
type Kind uint8

// The kinds of file.
const (
	OtherKind Kind = iota // such as a trace
	BucketKind
	UsageKind
)

// KindOf tells bucket files from usage: by extension and, for a table, by its header. A table with
// a phase column is one of the two even if it is faulty, so that its reader can name the fault.
func KindOf(path string) (Kind, error) {
	info, err := os.Stat(path)
	if err != nil {
		return OtherKind, err
	}
	if _, err := formatOf(path); err == nil && extension(path) != ".csv" {
		return BucketKind, nil
	}
	if !info.Mode().IsRegular() || isUsageName(path) {
		return UsageKind, nil // a look at a pipe would use it up
	}
	rows, err := table.Open(path, table.Options{AllowUnknown: true, Headers: []table.Header{
		{Required: []string{"phase"}, Optional: []string{"seq_or_block", "query_len", "count"}},
	}})
	if err != nil {
		return OtherKind, nil // its own reader will say what is wrong
	}
	if !rows.Has(1) && (rows.Has(2) || rows.Has(3)) {
		return UsageKind, rows.Close()
	}
	return BucketKind, rows.Close()
}
