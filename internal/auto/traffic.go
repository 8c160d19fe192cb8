package auto

import (
	"errors"
	"math"
	"os"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// Traffic fades by its age: the number of runs that came after it, one after the other. A run starts a
// new table each day, so a day counts as a run. Replicas that run side by side count once.
const (
	// fadePerRun is what each later run multiplies a table's weight by. Three runs then take old
	// traffic down to a few percent, while a day still has a say in the next day's plan.
	fadePerRun = 1.0 / 3
	// oldestAge is the age past which a table is not read. It lets a step that comes once a week keep
	// its bucket.
	oldestAge = 7
)

// With fewer prompts and fewer steps than these, the shares of the shapes are mostly chance.
const (
	enoughPrompts = 50
	enoughSteps   = 1000
)

// sufficiency is 1 if usage is enough to plan from, and otherwise the share of enough that it has.
func sufficiency(usage bucketing.Usage) float64 {
	return min(1, max(float64(countPrompts(usage))/enoughPrompts, float64(usage.Steps())/enoughSteps))
}

// countPrompts counts the prompts in usage. One that ran in chunks counts once for each.
func countPrompts(usage bucketing.Usage) int64 {
	var prompts int64
	for shape, count := range usage {
		if shape.Phase == bucketing.Prefill {
			prompts += count * int64(shape.Batch)
		}
	}
	return prompts
}

// A table is one entry of the traffic, read.
type table struct {
	entry
	configfiles.Recording
	// age counts a short run as only a part of one, so that a crash loop does not wipe out the history.
	age         float64
	sufficiency float64
}

// readTables reads the tables that have not faded away, most recent first. It logs and leaves out any
// that cannot be read.
func (h History) readTables() []table {
	var tables []table
	for _, e := range h.traffic.list() {
		t := table{entry: e}
		for _, later := range tables {
			if !later.started.Before(e.modified) {
				t.age = max(t.age, later.age+later.sufficiency)
			}
		}
		if t.age > oldestAge || len(tables) == keptTables {
			break
		}
		var err error
		t.Recording, err = configfiles.ReadUsage(e.path)
		if errors.Is(err, os.ErrNotExist) {
			continue // another replica has made room
		}
		if err != nil {
			h.log.Warn().Err(err).Msg("leaving a damaged table out of the history")
			continue
		}
		t.sufficiency = sufficiency(t.Usage)
		tables = append(tables, t)
	}
	return tables
}

// Traffic adds up what the history holds, as far as it applies under rules. Older traffic counts for
// less, but a step that needs a bucket past the engine's own list is kept for as long as its table.
func (h History) Traffic(rules bucketing.Rules) configfiles.Recording {
	limits := rules.Limits()
	tables := h.readTables()
	runnable := bucketing.Runnable(rules)

	weights := map[bucketing.Shape]float64{}
	seen := bucketing.Usage{}
	for _, t := range tables {
		weight := math.Pow(fadePerRun, t.age)
		for shape, count := range t.Usage {
			shape = withBlockSize(shape, t.Limits.BlockSize, limits.BlockSize)
			if runnable(shape) {
				weights[shape] += weight * float64(count)
				seen[shape] = 1
			}
		}
	}

	// Most shapes of an old table weigh under half a step. Carrying each remainder on to the next
	// shape keeps their share, where plain rounding would drop them all.
	usage := bucketing.Usage{}
	remainder := 0.5
	for _, shape := range seen.Shapes() {
		var steps float64
		steps, remainder = math.Modf(weights[shape] + remainder)
		if steps > 0 {
			usage[shape] = int64(steps)
		}
	}
	for _, shape := range bucketing.Outliers(rules, seen) {
		usage[shape] = max(1, usage[shape])
	}
	return configfiles.Recording{Origin: h.origin, Usage: usage, Times: h.times(tables, limits)}
}

// withBlockSize restates a shape for another block size. Either may be zero if it is unknown.
func withBlockSize(shape bucketing.Shape, was, is int) bucketing.Shape {
	if was == 0 || is == 0 || was == is || shape.Blocks == 0 {
		return shape
	}
	shape.Blocks = min(bucketing.CeilDiv(shape.Blocks*was, is), bucketing.MaxBlocks)
	if shape.Phase == bucketing.Decode {
		shape.Blocks = max(shape.Blocks, shape.Batch)
	}
	return shape
}
