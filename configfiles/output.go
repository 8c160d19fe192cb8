package configfiles

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
	"github.com/bucketwarm/bucketwarm/internal/files/guard"
)

// Output is a file that a command writes. Each Write method takes the lock that the file's recorders
// take, and holds it only for the write, so do any long work first.
//
// It refuses to replace recorded traffic, a file that a person wrote or edited, and a file of another
// kind. The Check methods report that, and a path that cannot be written, before the work is done.
type Output struct {
	Path string
	// Force replaces the file whatever it holds.
	Force bool
}

// ErrRefused is wrapped by the error of an [Output] that left a file alone for want of Force.
var ErrRefused = guard.ErrRefused

const byHandObjection = "was written or edited by hand"

// WriteFile is [Output.WriteFile] without Force.
func WriteFile(path string, file File) error {
	return Output{Path: path}.WriteFile(context.Background(), file)
}

// WriteUsage is [Output.WriteUsage] without Force.
func WriteUsage(path string, recording Recording) error {
	return Output{Path: path}.WriteUsage(context.Background(), recording)
}

// WriteCost is [Output.WriteCost] without Force.
func WriteCost(path string, model *bucketing.CostModel) error {
	return Output{Path: path}.WriteCost(context.Background(), model)
}

// CheckFile reports now what would later stop [Output.WriteFile].
func (o Output) CheckFile() error {
	target, err := o.fileTarget(nil)
	if err != nil {
		return err
	}
	return target.Check()
}

// WriteFile replaces a bucket file, in the format that its extension names.
func (o Output) WriteFile(ctx context.Context, file File) error {
	target, err := o.fileTarget(bucketing.NewSet(file.Buckets...))
	if err != nil {
		return err
	}
	return target.Replace(ctx, func() error {
		old, _ := loadFile(o.Path) // If it cannot be read, there is nothing in it to keep.
		return o.replaceFile(file, old, false)
	})
}

// updateFile replaces a bucket file with what change makes of it, all under the lock. change keeps
// the file's buckets, so nothing is lost: a file that a person wrote also keeps its comments.
func (o Output) updateFile(ctx context.Context, change func(File) (File, error)) error {
	target, err := Output{Path: o.Path, Force: true}.fileTarget(nil)
	if err != nil {
		return err
	}
	return target.Replace(ctx, func() error {
		old, err := loadFile(o.Path)
		if err != nil {
			return err
		}
		file, err := change(old.File)
		if err != nil {
			return err
		}
		return o.replaceFile(file, old, !o.Force)
	})
}

func (o Output) replaceFile(file File, old storedFile, amend bool) error {
	contents, err := file.contents(o.Path, old, amend)
	if err != nil {
		return err
	}
	return atomicfile.Replace(contents...)
}

// fileTarget guards a bucket file that is to hold next, which is nil if it is not yet known.
func (o Output) fileTarget(next bucketing.Set) (guard.Target, error) {
	if _, err := formatOf(o.Path); err != nil {
		return guard.Target{}, err
	}
	return o.target(bucketLock(o.Path), func() string {
		old, err := loadFile(o.Path)
		switch {
		case err != nil:
			return o.objectToKind(BucketKind, "a bucket file")
		case old.format != nil && old.yaml == nil && !old.strayOrigin && old.plainList() &&
			len(old.Buckets.Without(next)) == 0:
			return "" // Version 1 wrote such lists with no origin, and all of this one stays.
		case old.byHand():
			return byHandObjection
		}
		return ""
	})
}

// bucketLock is the path whose lock guards a bucket file. It is that of the usage table, so that one
// lock covers all that a calibration writes.
func bucketLock(path string) string {
	if target, err := atomicfile.Resolve(path); err == nil {
		path = target
	}
	return UsagePath(path)
}

// CheckUsage reports now what would later stop [Output.WriteUsage] of a simulation. Real traffic may
// also replace a table whose steps it holds, which only WriteUsage can tell.
func (o Output) CheckUsage() error {
	target, err := o.usageTarget(Recording{})
	if err != nil {
		return err
	}
	return target.Check()
}

// WriteUsage replaces a usage table and its origin. Without Force, the old table must be simulated, or
// recording must hold all its steps, as a repeated import or merge does.
func (o Output) WriteUsage(ctx context.Context, recording Recording) error {
	target, err := o.usageTarget(recording)
	if err != nil {
		return err
	}
	return target.Replace(ctx, func() error {
		old, _ := ReadUsage(o.Path) // If it cannot be read, there is nothing in it to keep.
		return o.replaceUsage(recording, old)
	})
}

// replaceUsage writes the origin twice. The first describes the old table as well as the new, so the
// pair is right at every moment. The second leaves no trace of the old one.
func (o Output) replaceUsage(recording, old Recording) error {
	final := tableKeys{Table: usageChecksum(recording.Usage).text()}
	interim := final
	if old.Usage != nil && !maps.Equal(old.Usage, recording.Usage) && old.Agree("", recording.Origin, "") == nil {
		interim.PreviousTable = usageChecksum(old.Usage).text()
	}
	text, tableErr := encodeUsage(rowsOf(recording.Usage))
	interimText, _ := recording.encodeOrigin(interim) // It fails as the final one does.
	finalText, originErr := recording.encodeOrigin(final)
	if err := errors.Join(tableErr, originErr); err != nil {
		return fmt.Errorf("write %s: %w", o.Path, err)
	}
	return atomicfile.Replace(
		atomicfile.Content{Path: originPath(o.Path), Data: interimText},
		atomicfile.Content{Path: o.Path, Data: text},
		atomicfile.Content{Path: originPath(o.Path), Data: finalText},
	)
}

func (o Output) usageTarget(next Recording) (guard.Target, error) {
	if err := checkUsagePath(o.Path); err != nil {
		return guard.Target{}, err
	}
	return o.target(o.Path, func() string {
		old, err := ReadUsage(o.Path)
		switch {
		case errors.Is(err, ErrOtherOrigin):
			return "may hold recorded traffic, since the origin beside it is not its own"
		case err != nil:
			return o.objectToKind(UsageKind, "a usage table")
		case len(old.Usage) == 0, old.Simulated(), next.supersedes(old):
			return ""
		}
		return fmt.Sprintf("holds %d recorded steps that cannot be made again (merge adds tables up)",
			old.Usage.Steps())
	})
}

// supersedes reports whether no step of old is lost if r replaces it.
func (r Recording) supersedes(old Recording) bool {
	// A log gives the same run however it is read, and it can be read again.
	reimported := old.allFrom(importedRun)
	for id, steps := range old.Runs {
		ours, found := r.Runs[id]
		if !found || ours < steps && !reimported {
			return false
		}
	}
	if reimported {
		return true
	}
	// With no runs to go by, only a sum of tables that also have none can be the same traffic.
	if len(old.Runs) == 0 && len(r.Runs) > 0 {
		return maps.Equal(r.Usage, old.Usage) && !r.Simulated()
	}
	for shape, count := range old.Usage {
		if r.Usage[shape] < count {
			return false
		}
	}
	return true
}

// CheckCost reports now what would later stop [Output.WriteCost].
func (o Output) CheckCost() error {
	target, err := o.costTarget()
	if err != nil {
		return err
	}
	return target.Check()
}

// WriteCost replaces a cost file. It refuses a model that [ReadCost] would.
func (o Output) WriteCost(ctx context.Context, model *bucketing.CostModel) error {
	text, err := encodeCost(model)
	if err != nil {
		return fmt.Errorf("write %s: %w", o.Path, err)
	}
	target, err := o.costTarget()
	if err != nil {
		return err
	}
	return target.Replace(ctx, func() error {
		return atomicfile.Replace(atomicfile.Content{Path: o.Path, Data: text})
	})
}

func (o Output) costTarget() (guard.Target, error) {
	return o.target(o.Path, func() string {
		document, text, err := loadCost(o.Path)
		switch {
		case err != nil:
			return o.objectToKind(OtherKind, "a cost file")
		case !untouched(text, document, document.Version):
			return byHandObjection
		}
		return ""
	})
}

func (o Output) target(lock string, objection func() string) (guard.Target, error) {
	if atomicfile.IsStream(o.Path) {
		return guard.Target{}, fmt.Errorf("write %s: not a regular file", o.Path)
	}
	return guard.Target{Path: o.Path, Lock: lock, Force: o.Force, Objection: objection}, nil
}

// objectToKind describes an old file that cannot be read as the kind that is wanted.
func (o Output) objectToKind(wanted Kind, name string) string {
	if kind, _ := KindOf(o.Path); kind == UsageKind && wanted != UsageKind {
		return "holds usage or measurements, and is not " + name
	}
	return "is not " + name + " that this release can read"
}
