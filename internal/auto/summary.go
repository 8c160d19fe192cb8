package auto

import (
	"fmt"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Summary says in one line what was chosen, why, and what that saves against the engine's own list.
func (d Decision) Summary() string {
	if d.OwnList {
		return "chose the engine's own list, " + d.Reason
	}
	own := bucketing.Graphs(d.Rules, d.Rules.Default())
	chosen := bucketing.Graphs(d.Rules, d.File.Buckets)
	line := fmt.Sprintf("chose %d graphs in place of the engine's own %d, %s", len(chosen), len(own), d.Reason)

	cost := d.Criteria.Cost
	if !cost.Compile.Known() {
		return line + "; the warmup that this saves has not been measured yet"
	}
	warmup := func(graphs bucketing.Set) time.Duration {
		return time.Duration(cost.CompileSeconds(graphs...) * float64(time.Second)).Round(time.Millisecond)
	}
	return fmt.Sprintf("%s; by the recorded times they warm in %v in place of %v", line, warmup(chosen), warmup(own))
}
