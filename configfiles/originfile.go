package configfiles

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
	"github.com/bucketwarm/bucketwarm/internal/files/yamlfile"
)

// originPath names the file that holds what the table or text file at path has no place for.
func originPath(path string) string { return path + ".origin" }

// openWithOrigin opens a table or text file, and reads the origin file that was beside it at the
// time. The origin is nil if there is none. The caller closes the file.
//
// It needs no lock. Writers replace the origin first, and a new origin also describes the table
// before it. So the two match if the table was still in its place after the origin was read.
func openWithOrigin(path string, maxBytes int64) (*os.File, []byte, error) {
	// A try fails only if a whole write ends within it. The last one stands, whatever it found.
	const tries = 100

	for try := 1; ; try++ {
		file, err := table.OpenFile(path, maxBytes)
		if err != nil {
			return nil, nil, err
		}
		origin, err := readOrigin(path)
		if err == nil && (try == tries || stillAt(file, path)) {
			return file, origin, nil
		}
		if err := errors.Join(err, file.Close()); err != nil {
			return nil, nil, err
		}
	}
}

// readOrigin returns the text of the origin file beside path, or nil if there is none.
func readOrigin(path string) ([]byte, error) {
	text, err := table.ReadText(originPath(path), yamlfile.MaxBytes)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	return text, err
}

func stillAt(file *os.File, path string) bool {
	opened, err := file.Stat()
	if err != nil || !opened.Mode().IsRegular() {
		return true // A pipe cannot be opened again.
	}
	named, err := os.Stat(path)
	return err == nil && os.SameFile(opened, named)
}

// tableKeys tie an origin file to the table or text file that it was written for.
type tableKeys struct {
	Table yamlfile.Text `yaml:"table,omitempty"`
	// PreviousTable is what a writer leaves in place if it is killed after it wrote the origin.
	PreviousTable yamlfile.Text `yaml:"previous_table,omitempty"`
}

// describes reports whether the origin may stand for a table. One without a checksum stands for any.
func (k tableKeys) describes(sum checksum) bool {
	return k.Table == "" || k.Table == sum.text() || k.PreviousTable == sum.text()
}

// checksum identifies the content of a table, in whatever order and spelling it was saved. It is the
// sum of each shape's hash times its count, so the checksums of two tables add up to that of their sum.
type checksum uint64

func (c checksum) text() yamlfile.Text { return yamlfile.Text(fmt.Sprintf("x%016x", uint64(c))) }

func usageChecksum(usage bucketing.Usage) checksum {
	var sum checksum
	for shape, count := range usage {
		sum += hashOf(shape) * checksum(count)
	}
	return sum
}

func setChecksum(buckets bucketing.Set) checksum {
	var sum checksum
	for _, bucket := range buckets {
		sum += hashOf(bucket)
	}
	return sum
}

// hashOf packs a valid shape into 64 bits, and mixes them as SplitMix64 does.
func hashOf(s bucketing.Shape) checksum {
	x := checksum(s.Phase)<<63 | checksum(s.Batch)<<47 | checksum(s.Query)<<24 | checksum(s.Blocks)
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// sameText reports whether saved is the text that was written, with any line ends.
func sameText(saved, written []byte) bool {
	return bytes.Equal(bytes.ReplaceAll(saved, []byte("\r\n"), []byte("\n")), written)
}

// strayOriginError says that the origin file beside a usage table was written for another table.
type strayOriginError struct {
	path   string // of the table
	reason string
	key    string // of the origin, without which it stands for any table
}

func (e *strayOriginError) Error() string {
	return fmt.Sprintf("%s was written for another table than %s: %s. Copy the table's own origin beside it, "+
		"or remove this one and give the limits as flags. If it still holds, remove its key %q",
		originPath(e.path), e.path, e.reason, e.key)
}

// Is makes it an [ErrOtherOrigin].
func (e *strayOriginError) Is(target error) bool { return target == ErrOtherOrigin }

// checkRuns holds an origin from before version 2, which has no checksum, against its table.
//
// Its runs add up to the table's steps, with two exceptions. They have more if a recorder was killed
// between its two writes, and fewer if the table also holds steps from a table without an origin. A
// difference that these could explain is at most a warning.
func (r *Recording) checkRuns(path string) error {
	// A killed recorder lost one save, which is about a second of steps.
	const mostLostByAKill = 1000

	var stated, explained int64
	for id, steps := range r.Runs {
		stated += steps
		if !strings.HasPrefix(id, simulatedRun) && !strings.HasPrefix(id, importedRun) {
			explained += mostLostByAKill
		}
	}
	steps := r.Usage.Steps()
	if len(r.Runs) == 0 || stated == steps {
		return nil
	}
	reason := fmt.Sprintf("its runs have %d steps, and the table has %d", stated, steps)
	if stated-steps > explained || r.passesLimits() {
		return &strayOriginError{path, reason, "runs"}
	}
	if explained == 0 || 10*min(stated, steps) < 9*max(stated, steps) {
		r.Warnings = append(r.Warnings, fmt.Sprintf("%s may be another table's origin: %s", originPath(path), reason))
	}
	return nil
}

// passesLimits reports whether r has a step that no engine with its limits could have run.
func (r *Recording) passesLimits() bool {
	limits := r.Limits
	widest := limits.MaxNumSeqs * (1 + limits.SpeculativeTokens)
	longest := max(limits.MaxModelLen, limits.MaxNumBatchedTokens)
	for shape := range r.Usage {
		if widest > 0 && shape.Batch > widest || limits.MaxModelLen > 0 && shape.Query > longest {
			return true
		}
	}
	return false
}
