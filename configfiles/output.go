package configfiles

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
)

// Output is a file to write.
type Output struct {
	Path  string
	Force bool
}

// CheckFile reports now what would later stop [Output.WriteFile].
func (o Output) CheckFile() error { return atomicfile.CheckWritable(o.Path) }

// CheckUsage reports now what would later stop [Output.WriteUsage].
func (o Output) CheckUsage() error { return atomicfile.CheckWritable(o.Path) }

// CheckCost reports now what would later stop [Output.WriteCost].
func (o Output) CheckCost() error { return atomicfile.CheckWritable(o.Path) }

// WriteFile replaces a bucket file, under the lock of its recorders.
func (o Output) WriteFile(ctx context.Context, file File) error {
	return atomicfile.Locked(ctx, UsagePath(o.Path), func() error { return WriteFile(o.Path, file) })
}

// WriteUsage replaces a usage table, under the lock of its recorders.
func (o Output) WriteUsage(ctx context.Context, recording Recording) error {
	return atomicfile.Locked(ctx, o.Path, func() error { return WriteUsage(o.Path, recording) })
}

// WriteCost replaces a cost file.
func (o Output) WriteCost(ctx context.Context, model *bucketing.CostModel) error {
	return atomicfile.Locked(ctx, o.Path, func() error { return WriteCost(o.Path, model) })
}

// ErrOtherOrigin is wrapped by the error of a [Store] whose files hold another configuration.
var ErrOtherOrigin = errors.New("record to another path, or remove that file")

// Traffic is what a run has to add to its files.
type Traffic struct {
	Usage bucketing.Usage
	Times bucketing.Times
	Used  bucketing.Set
}

// Add adds traffic to the files.
func (s *Store) Add(ctx context.Context, traffic Traffic) (Saved, error) {
	return s.Update(ctx, traffic.Usage, traffic.Used)
}

// NewSimulation is the usage of a simulated run.
func NewSimulation(origin Origin, usage bucketing.Usage) Recording {
	text, _ := encodeUsage(rowsOf(usage))
	return NewRecording(origin, fmt.Sprintf("simulated-%.6x", sha256.Sum256(text)), usage)
}

// Simulated reports whether every step of r is known to come from a simulation.
func (r Recording) Simulated() bool {
	for id := range r.Runs {
		if !strings.HasPrefix(id, "simulated-") {
			return false
		}
	}
	return len(r.Runs) > 0
}

// ServeHTTP answers with the table, and its origin in a header.
func (r Recording) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "text/csv")
	w.Header().Set(OriginHeader, r.Header())
	_ = r.WriteTable(w) // the client has left
}

// IsOn reads a switch as the engine does.
func IsOn(text string) bool {
	return slices.Contains([]string{"true", "t", "1", "yes", "y", "on"}, strings.ToLower(text))
}
