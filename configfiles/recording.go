package configfiles

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
	"github.com/bucketwarm/bucketwarm/internal/files/yamlfile"
)

// Recording is a usage table with what is known of where it came from. On disk the table stays
// plain, and the rest goes in NAME.csv.origin beside it.
type Recording struct {
	Origin
	// Runs has, for each run of an engine in the table, its id and how many steps it gave. That is
	// how [Merge] knows a later snapshot of a run from another run.
	Runs  map[string]int64 `json:"runs,omitempty"`
	Usage bucketing.Usage  `json:"-"`
	// Times is what was measured of each bucket, or nil. Past a bound on its size, the buckets that
	// ran least are not saved.
	Times bucketing.Times `json:"-"`
	// Warnings say what the reader doubted, for the caller to log. They are not saved.
	Warnings []string `json:"-"`
}

// The ids of runs that no recorder saw start with these words. The rest is a checksum of the source.
const (
	simulatedRun = "simulated-"
	previewRun   = simulatedRun + "preview-"
	importedRun  = "import-"
)

// NewRunID returns a random id for one run of an engine.
func NewRunID() string { return strings.ToLower(rand.Text()[:16]) }

// NewRecording is the usage of one run so far.
func NewRecording(origin Origin, runID string, usage bucketing.Usage) Recording {
	return Recording{Origin: origin, Runs: map[string]int64{runID: usage.Steps()}, Usage: usage}
}

// NewSimulation is the usage of a simulated run. The same usage is the same run.
func NewSimulation(origin Origin, usage bucketing.Usage) Recording {
	return newSimulation(simulatedRun, origin, usage)
}

// NewPreview is [NewSimulation] for a table that nobody asked for by name, and that stands in for real
// traffic until there is some. A [Store] replaces such a table, where it adds to any other.
func NewPreview(origin Origin, usage bucketing.Usage) Recording {
	return newSimulation(previewRun, origin, usage)
}

func newSimulation(prefix string, origin Origin, usage bucketing.Usage) Recording {
	text, _ := encodeUsage(rowsOf(usage)) // Usage that cannot be encoded is refused when it is written.
	return NewRecording(origin, fmt.Sprintf("%s%.6x", prefix, sha256.Sum256(text)), usage)
}

// Simulated reports whether every step of r is known to come from a simulation.
func (r Recording) Simulated() bool { return r.allFrom(simulatedRun) }

// allFrom reports whether every step of r is of a run whose id starts with prefix.
func (r Recording) allFrom(prefix string) bool {
	var steps int64
	for id, count := range r.Runs {
		if !strings.HasPrefix(id, prefix) {
			return false
		}
		steps += count
	}
	return len(r.Runs) > 0 && steps >= r.Usage.Steps()
}

const usageSuffix = ".usage.csv"

// UsagePath is NAME.usage.csv for the bucket file NAME.EXT.
func UsagePath(bucketPath string) string {
	return strings.TrimSuffix(bucketPath, filepath.Ext(bucketPath)) + usageSuffix
}

// IsUsageName reports whether path is of the form NAME.usage.csv.
func IsUsageName(path string) bool { return strings.HasSuffix(strings.ToLower(path), usageSuffix) }

// checkUsagePath keeps a table from taking a name that would be read as another format.
func checkUsagePath(path string) error {
	if isBucketName(path) {
		return fmt.Errorf("%s is the name of a bucket file, and usage is a table: use %s", path, UsagePath(path))
	}
	return nil
}

// ReadUsage reads a usage table, and its origin if it has one. Rows of one shape add up. An origin that
// was written for another table is an error. The error wraps [os.ErrNotExist] only if there is no table.
func ReadUsage(path string) (Recording, error) {
	file, origin, err := openWithOrigin(path, maxUsageBytes)
	if err != nil {
		return Recording{}, err
	}
	defer file.Close() //nolint:errcheck // it was only read
	usage, err := decodeTable(path, file)
	if err != nil {
		return Recording{}, err
	}
	return withOrigin(path, origin, usage, usageChecksum(usage))
}

// withOrigin joins the table at path, which has some usage and checksum, and the text of its origin.
func withOrigin(path string, origin []byte, usage bucketing.Usage, sum checksum) (Recording, error) {
	if origin == nil {
		return Recording{Usage: usage}, nil
	}
	document, err := yamlfile.Decode[usageDocument](originPath(path), origin)
	if err != nil {
		return Recording{}, err
	}
	if !document.describes(sum) {
		return Recording{}, &strayOriginError{path, "the table was replaced or edited", "table"}
	}
	recording := document.recording(usage)
	if document.Version < 2 {
		if err := recording.checkRuns(path); err != nil {
			return Recording{}, err
		}
	}
	return recording, nil
}

// usageDocument is the origin file of a usage table.
type usageDocument struct {
	originKeys `yaml:",inline"`
	tableKeys  `yaml:",inline"`
	Runs       runSteps   `yaml:"runs,omitempty"`
	OwnList    ownList    `yaml:"own_list,omitempty"`
	Times      timesTable `yaml:"times,omitempty"`
}

func (d usageDocument) recording(usage bucketing.Usage) Recording {
	recording := Recording{Origin: d.origin(), Runs: d.Runs, Usage: usage, Times: bucketing.Times(d.Times)}
	recording.OwnList, recording.Warnings = d.OwnList.under(recording.Origin)
	return recording
}

// encodeOrigin gives the text of r's origin file, or nil if there is nothing to say.
func (r Recording) encodeOrigin(tables tableKeys) ([]byte, error) {
	if r.Equal(Origin{}) && len(r.Runs) == 0 && len(r.Times) == 0 {
		return nil, nil
	}
	if err := r.validate(); err != nil {
		return nil, err
	}
	document := usageDocument{originKeysOf(r.Origin), tables, r.Runs, ownListOf(r.Origin), timesTable(r.Times)}
	text, err := yamlfile.Encode(document)
	if len(text) > yamlfile.MaxBytes {
		return nil, fmt.Errorf("the origin, with its %d runs, passes the limit of %d MiB; record to a new path",
			len(r.Runs), yamlfile.MaxBytes>>20)
	}
	return text, err
}

// runSteps is [Recording.Runs]. It is read entry by entry, since yaml.v3 compares every two keys of a
// mapping, and a table may hold thousands of runs.
type runSteps map[string]int64

func (r *runSteps) UnmarshalYAML(node *yaml.Node) error {
	*r = runSteps{}
	return yamlfile.Entries(node, func(id, value *yaml.Node) error {
		if _, repeated := (*r)[id.Value]; repeated {
			return yamlfile.Errorf(id, "has the key %s twice", table.Quote(id.Value))
		}
		steps, err := yamlfile.Scalar(value, table.ParseWhole)
		(*r)[id.Value] = int64(steps)
		return err
	})
}
