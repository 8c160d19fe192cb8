package plan

import (
	"errors"
	"fmt"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// ErrNoSafeSet is wrapped by the error for options that no safe set can meet.
var ErrNoSafeSet = errors.New("no safe set")

// Options steer a plan. The zero value asks for the fewest graphs that serve the traffic no slower
// than the engine's own list. On an engine that does not compile its misses, graphs are cheap, so it
// asks for the least latency with no more graphs than the own list has.
type Options struct {
	// Criteria are the cost to plan by and the bound on slowdown.
	Criteria bucketing.Criteria
	// Prefer chooses between a quick start and low latency. A budget or a padding target overrides it.
	Prefer Preference
	// Align is what query lengths are multiples of. Zero means [bucketing.Traits.QueryStep]. Engines
	// with size lists ignore it.
	Align int

	// MaxGraphs, MaxWarmup and MaxMemoryBytes are budgets, and ask for the fastest set within them.
	// The last two need a cost model that has compile times or memory.
	MaxGraphs      int
	MaxWarmup      time.Duration
	MaxMemoryBytes int64
	// MaxPaddingPct asks for the fewest graphs that pad the usage no more than this. It is the only
	// option that can take a plan past the size of the own list.
	MaxPaddingPct float64

	// Previous is the set in use now, whose graphs are compiled already. It is kept unless a new plan
	// is clearly better, and a new plan prefers its buckets.
	Previous bucketing.Set
	// Replay, if it is set, measures a set on the traffic that the usage came from. The plan then
	// grows, within any budget, until its replay is no slower than that of the engine's own list.
	Replay func(bucketing.Set) (Latency, error)
}

// validate expects the criteria to be filled in.
func (o Options) validate() error {
	switch cost := o.Criteria.Cost; {
	case !(o.Criteria.MaxSlowdown >= 1):
		return fmt.Errorf("a slowdown bound of %g is below 1", o.Criteria.MaxSlowdown)
	case !(o.MaxPaddingPct >= 0) || o.MaxGraphs < 0 || o.MaxWarmup < 0 || o.MaxMemoryBytes < 0 || o.Align < 0:
		return errors.New("a budget or the alignment is negative")
	case o.MaxWarmup > 0 && !cost.Compile.Known():
		return errors.New("a warmup budget needs a cost model with measured compile times")
	case o.MaxMemoryBytes > 0 && !cost.Memory.Known():
		return errors.New("a memory budget needs a cost model with measured graph memory")
	case o.Prefer == "":
		return nil
	}
	_, err := ParsePreference(string(o.Prefer))
	return err
}

func (o Options) budget() footprint {
	return footprint{graphs: o.MaxGraphs, seconds: o.MaxWarmup.Seconds(), bytes: float64(o.MaxMemoryBytes)}
}

func (o Options) hasBudget() bool { return o.budget() != footprint{} }

// Preference says which end of the trade between warmup and latency a plan takes. The zero value
// means [PreferStart].
type Preference string

const (
	// PreferStart asks for the fewest graphs that are no slower than the engine's own list.
	PreferStart Preference = "start"
	// PreferLatency asks for the point where more graphs stop paying.
	PreferLatency Preference = "latency"
)

// ParsePreference reads "start" or "latency".
func ParsePreference(name string) (Preference, error) {
	preference := Preference(name)
	if preference != PreferStart && preference != PreferLatency {
		return "", fmt.Errorf("unknown preference %q: want start or latency", name)
	}
	return preference, nil
}

// Latency is the time that requests took from their arrival to their last token.
type Latency struct{ MeanMillis, P99Millis float64 }

// Point is what one set takes to warm, and what it gives.
type Point struct {
	Graphs     int     `json:"graphs"`
	PaddingPct float64 `json:"padding_pct"`
	// LatencyPct is the [Forecast] of the set against the engine's own list.
	LatencyPct float64 `json:"forecast_latency_pct"`
	// WarmupSeconds and MemoryBytes are zero if the cost model does not know them.
	WarmupSeconds float64 `json:"warmup_seconds,omitzero"`
	MemoryBytes   float64 `json:"graph_memory_bytes,omitzero"`
}

// Result is a safe set, and what else was on offer.
type Result struct {
	Buckets bucketing.Set
	// Chosen describes Buckets. ForStart and ForLatency describe what each [Preference] gives within
	// the budgets, and Own describes the engine's own list.
	Chosen, ForStart, ForLatency, Own Point
	// Curve has the best sets that were found, smallest first and about 4% apart in size. The new plan
	// is always among them.
	Curve []Point
	// KeptPrevious means that Buckets is [Options.Previous].
	KeptPrevious bool
	// Warnings say why the usage may not be a good guide, or the plan may be slow.
	Warnings []string
}
