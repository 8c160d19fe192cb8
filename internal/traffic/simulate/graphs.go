package simulate

import (
	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
)

// graphs is an engine's graph cache: it pads and prices each pass, and counts the shapes.
type graphs struct {
	config   Config
	splitter *scheduler.Splitter
	stats    *results.Engine

	loaded bucketing.Set
	lookup bucketing.Lookup
	cold   map[bucketing.Shape]bool // loaded, but compiled on first use

	tallies map[bucketing.Shape]*tally
	// recent is the tally of the last pass. A decode often has the shape of the one before.
	recent        *tally
	needed, spent float64 // milliseconds without and with padding
}

// tally is what is known of one shape.
type tally struct {
	shape            bucketing.Shape
	count            int64
	unpadded, padded float64 // milliseconds
	miss             bool
	compiles         int // RuntimeCompiles when it was priced; a new bucket may suit it better
}

func newGraphs(config Config, stats *results.Engine) *graphs {
	if config.Cost == nil {
		config.Cost = bucketing.ReferenceCost(config.Limits.BlockSize)
	}
	g := &graphs{
		config: config, splitter: scheduler.NewSplitter(config.Rules), stats: stats, loaded: config.Rules.Default(),
		cold: map[bucketing.Shape]bool{}, tallies: map[bucketing.Shape]*tally{}, recent: &tally{},
	}
	if config.Buckets != nil {
		var problems []bucketing.Problem
		g.loaded, problems = config.Rules.Load(config.Buckets)
		for _, problem := range problems {
			if problem.Fate == bucketing.NeverWarmed {
				g.cold[problem.Bucket] = true
			}
		}
	}
	g.lookup = config.Rules.Lookup(g.loaded)
	stats.Graphs = len(g.loaded) - len(g.cold)
	return g
}

// run returns the milliseconds of a step, with any compiles.
func (g *graphs) run(step *scheduler.Step) (millis float64) {
	passes := g.splitter.Split(step)
	for i := range passes {
		t := g.tallyOf(passes[i].Shape)
		if t.compiles != g.stats.RuntimeCompiles {
			millis += 1000 * g.price(t)
		}
		if t.miss {
			g.stats.Misses++
		}
		t.count++
		g.needed += t.unpadded
		g.spent += t.padded
		millis += t.padded
	}
	return millis
}

func (g *graphs) tallyOf(shape bucketing.Shape) *tally {
	if g.recent.shape != shape {
		if g.recent = g.tallies[shape]; g.recent == nil {
			g.recent = &tally{shape: shape, unpadded: g.config.Cost.StepMillis(shape), compiles: -1}
			g.tallies[shape] = g.recent
		}
	}
	return g.recent
}

// price finds the bucket of t, and returns the seconds that compiling it stalls the engine.
func (g *graphs) price(t *tally) (stall float64) {
	rules, cost := g.config.Rules, g.config.Cost
	if i := g.lookup(t.shape); i >= 0 {
		t.padded = cost.StepMillis(g.loaded[i])
		if g.cold[g.loaded[i]] {
			delete(g.cold, g.loaded[i])
			stall = g.compile(g.loaded[i])
		}
	} else {
		t.padded = bucketing.MissMillis(rules, cost, t.shape)
		if bucket, compiles := rules.Fallback(t.shape); compiles {
			g.stats.Misses++
			g.loaded = g.loaded.Union(bucketing.Set{bucket})
			g.lookup = rules.Lookup(g.loaded)
			stall = g.compile(bucket)
		} else {
			t.miss = true
		}
	}
	t.compiles = g.stats.RuntimeCompiles
	return stall
}

func (g *graphs) compile(bucket bucketing.Shape) (seconds float64) {
	seconds = g.config.CompileSeconds
	if seconds == 0 {
		seconds = DefaultCompileSeconds
		if model, ok := g.config.Cost.(*bucketing.CostModel); ok && model.Compile.Known() {
			seconds = model.CompileSeconds(bucket)
		}
	}
	g.stats.RuntimeCompiles++
	g.stats.StallSeconds += seconds
	return seconds
}

// finish completes the stats and returns the usage.
func (g *graphs) finish() bucketing.Usage {
	if g.needed > 0 {
		g.stats.PaddingPct = 100 * (g.spent/g.needed - 1)
	}
	usage := make(bucketing.Usage, len(g.tallies))
	for shape, t := range g.tallies {
		usage[shape] = t.count
	}
	return usage
}
