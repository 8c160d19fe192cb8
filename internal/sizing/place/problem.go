package place

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/scheduler"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// Problem is what to place, where, and for which traffic.
type Problem struct {
	Model   Model
	Cluster Cluster
	// Costs has the cost of the whole model at each tensor degree. Other degrees are not tried.
	Costs       map[int]*bucketing.CostModel
	MaxPipeline int
	Phases      Phases

	EngineName    string           // empty means [known.ForPlacing]
	Policy        scheduler.Policy // empty means the engine's own
	PrefixCaching bool
	// Limits need MaxNumSeqs, MaxNumBatchedTokens, MaxModelLen and BlockSize. KVBlocks follows from
	// the memory.
	Limits bucketing.Limits

	// Requests are replayed faster and slower, which keeps their bursts. They are repeated where
	// a rate needs more of them to reach a steady state, unless Exact is set.
	Requests []workload.Request
	Exact    bool

	SLO results.SLO
	// AttainmentPct of the requests must meet both targets or, if Separately, each target.
	AttainmentPct float64
	Separately    bool

	onePass bool // the engine runs the prompts and decodes of a step in one forward pass
}

// Phases says where prefill and decode may run. Empty means [Anywhere].
type Phases string

// The choices.
const (
	Anywhere Phases = "any"
	Together Phases = "together"
	Apart    Phases = "apart"
)

func (p Phases) allow(placement Placement) bool {
	if placement.Apart {
		return p != Together
	}
	return p != Apart
}

// prepare checks p, fills in what follows from its engine, and drops the requests that the engine
// would refuse.
func (p *Problem) prepare() error {
	if err := p.Limits.Require("max_num_seqs", "max_num_batched_tokens", "max_model_len", "block_size"); err != nil {
		return err
	}
	// What is asked of the rules here is the same for a cache of any size.
	rules, err := p.rules(p.Limits.Or(bucketing.Limits{KVBlocks: 1 << 16}))
	if err != nil {
		return err
	}
	p.Policy = cmp.Or(p.Policy, scheduler.PolicyOf(rules))
	p.onePass = !bucketing.CountsBlocks(rules)
	p.Model.KVHeads = cmp.Or(p.Model.KVHeads, p.Model.Heads)
	p.Requests = slices.DeleteFunc(slices.Clone(p.Requests), func(r workload.Request) bool {
		return scheduler.Check(p.Limits, r.Input, r.Output) != nil
	})
	return cmp.Or(p.Model.validate(), p.Cluster.validate(), p.validateSearch(), p.validateRequests())
}

func (p *Problem) engineName() string { return cmp.Or(p.EngineName, known.ForPlacing) }

func (p *Problem) rules(limits bucketing.Limits) (bucketing.Rules, error) {
	return known.NewRules(p.engineName(), limits, bucketing.Defaults{})
}

// validateSearch checks what is searched for, and among what.
func (p *Problem) validateSearch() error {
	isPercentage := p.AttainmentPct > 1 && p.AttainmentPct <= 100 // 0.9 is a mistake for 90
	switch {
	case p.SLO.TTFT <= 0 || p.SLO.TPOT <= 0 || p.SLO.E2EL != 0:
		return errors.New("give targets for TTFT and TPOT in milliseconds, as in --goodput ttft:200,tpot:100")
	case !isPercentage:
		return fmt.Errorf("attainment is %g: want a percentage above 1, such as 90", p.AttainmentPct)
	case !slices.Contains([]Phases{"", Anywhere, Together, Apart}, p.Phases):
		return fmt.Errorf("--phases %s: want %s, %s or %s", p.Phases, Together, Apart, Anywhere)
	case p.MaxPipeline < 1:
		return errors.New("the deepest pipeline must have at least one stage")
	}
	return nil
}

func (p *Problem) validateRequests() error {
	if len(p.Requests) < 2 {
		return fmt.Errorf("fewer than two requests fit max_model_len %d", p.Limits.MaxModelLen)
	}
	if p.Requests[0].Arrival == p.Requests[len(p.Requests)-1].Arrival {
		return errors.New("the requests all arrive at once, so there is no rate to vary: give them one")
	}
	return nil
}

// limits are the settings of an instance.
func (p *Problem) limits(parallel Parallel) bucketing.Limits {
	limits := p.Limits
	// No cache needs more than every sequence at its longest, and the simulator keeps each block.
	sequences := parallel.Pipeline * limits.MaxNumSeqs
	useful := sequences*bucketing.CeilDiv(limits.MaxModelLen, limits.BlockSize) + 1
	limits.KVBlocks = min(p.Cluster.kvTokens(p.Model, parallel)/limits.BlockSize, useful, bucketing.MaxBlocks)
	return limits
}

// whyUnfit says why an instance cannot be simulated, or returns "" if it can.
func (p *Problem) whyUnfit(parallel Parallel) string {
	cacheTokens := p.Cluster.kvTokens(p.Model, parallel)
	limits := p.limits(parallel)
	switch {
	case cacheTokens < 0:
		return fmt.Sprintf("the weights do not fit at %v", parallel)
	case limits.KVBlocks < 2 || scheduler.Longest(limits) < limits.MaxModelLen:
		return fmt.Sprintf("the cache at %v holds %d tokens, too few for max_model_len", parallel, cacheTokens)
	case p.Costs[parallel.Tensor] == nil:
		return fmt.Sprintf("no cost for TP %d", parallel.Tensor)
	}
	return ""
}
