// Package configfiles reads and writes bucketwarm's files, and reads its environment variables.
//
// There are three kinds of file. A [File] is a set of buckets, read with [ReadFile]. A [Recording]
// says how often each shape ran, and is read with [ReadUsage]. A cost file prices shapes, and is read
// with [ReadCost]. The first two carry an [Origin]: the engine and the limits that they were made for.
//
// Readers take files as people save them, and refuse what could mean two things with an error that
// names file, line and cause.
//
// A command writes through an [Output], which refuses to replace what cannot be made again. A running
// engine adds its traffic through a [Store]. Both take the same lock, so any number of them may share
// a path. Writes are atomic, and the same value always gives the same bytes.
//
// [ReadEnv] gives the settings in the environment.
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
	"github.com/bucketwarm/bucketwarm/internal/files/yamlfile"
)

// maxBucketBytes is the most text that a CSV or text bucket file may hold.
const maxBucketBytes = 32 << 20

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
	// Variables are the [Env.ListVariables] that the own list was estimated under, for [ParseEnv].
	Variables []string
	// Warnings say what the reader left out, for the caller to log. They are not saved.
	Warnings []string
}

// A listFormat is a format that holds nothing but the buckets.
type listFormat struct {
	decode func(name string, text []byte) (bucketing.Set, error)
	encode func(buckets bucketing.Set) ([]byte, error)
	// amend is encode for a file that a person wrote. It keeps what they added to its old text.
	amend func(old []byte, buckets bucketing.Set) ([]byte, error)
}

// formatOf returns the format that the name of a bucket file asks for. It is nil for YAML.
func formatOf(path string) (*listFormat, error) {
	if IsUsageName(path) {
		return nil, fmt.Errorf("%s is the name of a usage table, and this needs a bucket file", path)
	}
	switch extension(path) {
	case ".yaml", ".yml":
		return nil, nil
	case ".csv":
		return &listFormat{decodeCSV, encodeCSV, amendCSV}, nil
	case ".txt":
		return &listFormat{decodeTuples, encodeTuples, amendTuples}, nil
	}
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return nil, &table.Error{File: path, Err: table.ErrFolder}
	}
	return nil, fmt.Errorf("%s: the name of a bucket file must end in .yaml, .yml, .csv or .txt", path)
}

func extension(path string) string { return strings.ToLower(filepath.Ext(path)) }

// isBucketName reports whether a file of that name can only be a bucket file. A .csv may be any table.
func isBucketName(path string) bool {
	_, err := formatOf(path)
	return err == nil && extension(path) != ".csv"
}

var (
	errNoBuckets      = errors.New("has no buckets")
	errTooManyBuckets = fmt.Errorf("more than the limit of %d buckets", bucketing.MaxBuckets)
)

// ReadFile reads a bucket file in the format that its extension names. The error wraps
// [os.ErrNotExist] only if there is no such file.
func ReadFile(path string) (File, error) {
	stored, err := loadFile(path)
	return stored.File, err
}

// storedFile is a bucket file with the text that it was read from.
type storedFile struct {
	File
	format *listFormat
	// list is the text of a CSV or text file.
	list []byte
	// listed are the buckets in that text. A [Store] fits Buckets to the running engine.
	listed bucketing.Set
	// yaml is the text of a YAML file, or else of the origin file, and document is what it holds. It
	// is nil if there is no origin file, or one that belongs to other buckets.
	yaml     []byte
	document bucketDocument
	// strayOrigin means that there is an origin file that belongs to other buckets.
	strayOrigin bool
}

func loadFile(path string) (storedFile, error) {
	format, err := formatOf(path)
	if err != nil {
		return storedFile{}, err
	}
	stored := storedFile{format: format}
	if format == nil {
		err = stored.readYAML(path)
	} else {
		err = stored.readList(path)
	}
	if err != nil {
		return storedFile{}, err
	}
	if len(stored.Buckets) == 0 {
		return storedFile{}, &table.Error{File: path, Err: errNoBuckets}
	}
	stored.ForSafety = slices.DeleteFunc(slices.Clone(stored.ForSafety), func(bucket bucketing.Shape) bool {
		return !stored.Buckets.Contains(bucket)
	})
	if len(stored.ForSafety) == 0 {
		stored.ForSafety = nil
	}
	if stored.document.Version == 1 && stored.Engine != "" && stored.EngineVersion == "" {
		stored.EngineVersion = firstEngineVersion
	}
	if err := stored.readCostBeside(path); err != nil {
		return storedFile{}, err
	}
	return stored, nil
}

func (s *storedFile) readYAML(path string) (err error) {
	s.yaml, err = table.ReadText(path, yamlfile.MaxBytes)
	if err != nil {
		return err
	}
	s.document, err = yamlfile.Decode[bucketDocument](path, s.yaml)
	if err != nil {
		return err
	}
	s.File = s.document.file()
	if s.Buckets != nil || s.Ranges == nil {
		return nil
	}
	s.FromRanges = true
	s.Buckets, err = s.Ranges.Buckets(s.Limits)
	if err != nil {
		return &table.Error{File: path, Err: err}
	}
	return nil
}

func (s *storedFile) readList(path string) error {
	list, originText, err := openWithOrigin(path, maxBucketBytes)
	if err != nil {
		return err
	}
	defer list.Close() //nolint:errcheck // it was only read
	s.list, err = table.ReadAll(list, path, maxBucketBytes)
	if err != nil {
		return err
	}
	buckets, err := s.format.decode(path, s.list)
	s.listed = buckets
	if err != nil || originText == nil {
		s.Buckets = buckets
		return err
	}

	document, err := yamlfile.Decode[bucketDocument](originPath(path), originText)
	if err != nil {
		return err
	}
	if document.Buckets.set != nil {
		return fmt.Errorf("%s lists buckets, and they belong in %s", originPath(path), path)
	}
	if document.describes(setChecksum(buckets)) {
		s.yaml, s.document, s.File = originText, document, document.file()
	} else {
		// People edit these files, so the buckets stand, as those of any file without an origin do.
		s.strayOrigin = true
		s.Warnings = []string{fmt.Sprintf("%s was written for other buckets than %s now has, so it is ignored: "+
			"if it still holds, remove its line \"table\", and otherwise remove it", originPath(path), path)}
	}
	s.Buckets = buckets
	return nil
}

// firstEngineVersion is the engine version whose own list the first release knew.
const firstEngineVersion = "main"

// CostPath is NAME.cost.yaml for the bucket file NAME.EXT. It is the cost of a file that states none.
func CostPath(bucketPath string) string {
	return strings.TrimSuffix(bucketPath, filepath.Ext(bucketPath)) + ".cost.yaml"
}

func (s *storedFile) readCostBeside(path string) error {
	if s.Criteria.Cost != nil || s.strayOrigin {
		return nil
	}
	cost, err := ReadCost(CostPath(path), s.Limits.BlockSize)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	s.Criteria.Cost = cost
	return err
}

// byHand reports whether a person wrote or edited the file.
func (s storedFile) byHand() bool {
	if s.yaml == nil && s.list == nil {
		return false // There is no file yet.
	}
	return s.yaml == nil || !untouched(s.yaml, s.document, s.document.Version) || !s.plainList()
}

// plainList reports whether any list is just as its buckets would be written.
func (s storedFile) plainList() bool {
	if s.format == nil {
		return true
	}
	text, err := s.format.encode(s.listed)
	return err == nil && sameText(s.list, text)
}

// Changes lists the settings that both files state and that differ: origin, limits and ranges.
func (f File) Changes(after File) []bucketing.Change {
	changes := f.changes(after.Origin)
	if f.Ranges == nil || after.Ranges == nil {
		return changes
	}
	others := namedRanges(*after.Ranges)
	for i, r := range namedRanges(*f.Ranges) {
		if r.value != others[i].value {
			change := bucketing.Change{Name: r.name, Before: r.value.String(), After: others[i].value.String()}
			changes = append(changes, change)
		}
	}
	return changes
}

type namedRange struct {
	name  string
	value bucketing.Range
}

func namedRanges(r bucketing.Ranges) []namedRange {
	return []namedRange{
		{"prompt_bs_bucket_cfg", r.PromptBatch},
		{"prompt_seq_bucket_cfg", r.PromptQuery},
		{"decode_bs_bucket_cfg", r.DecodeBatch},
		{"decode_block_bucket_cfg", r.DecodeBlocks},
	}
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
	if isBucketName(path) {
		return BucketKind, nil
	}
	if !info.Mode().IsRegular() || IsUsageName(path) {
		return UsageKind, nil // A look at a pipe would use it up.
	}
	const seqOrBlock, queryLen, count = 1, 2, 3
	rows, err := table.Open(path, table.Options{AllowUnknown: true, Headers: []table.Header{
		{Required: []string{"phase"}, Optional: []string{"seq_or_block", "query_len", "count"}},
	}})
	if err != nil {
		return OtherKind, nil // Its own reader will say what is wrong.
	}
	if !rows.Has(seqOrBlock) && (rows.Has(queryLen) || rows.Has(count)) {
		return UsageKind, rows.Close()
	}
	return BucketKind, rows.Close()
}
