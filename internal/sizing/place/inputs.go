package place

import (
	"cmp"
	"errors"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// defaultRequests is the size of a workload that neither a count nor a duration ends.
const defaultRequests = 2000

// Inputs are the files that complete a [Problem].
type Inputs struct {
	// ModelConfig is a Hugging Face config.json, or its folder. It may be empty if the problem's
	// Model has every size.
	ModelConfig string
	// Costs are files that [fit.Files] reads, or cost files. The tensor degree of a cost file is the
	// TP of TP=FILE, or else the one in its name, or else 1.
	Costs []string
	// CostFilter chooses a model and a device within files that have several.
	CostFilter fit.Group
	// Workload gives the requests. If it sets their number or duration, the problem is Exact.
	Workload workload.Spec
}

// Load reads inputs into p, and fills in the limits that p lacks. What p already has stays. It
// returns the counts of the trace's rows that it left out.
func (p *Problem) Load(inputs Inputs) (workload.Skipped, error) {
	if inputs.Workload.Concurrency > 0 || p.Limits.KVBlocks > 0 {
		return workload.Skipped{}, errors.New(
			"--concurrency and --kv-blocks do not apply: the search sets the rate, and the memory sets the cache")
	}
	if inputs.ModelConfig != "" {
		model, err := readModel(inputs.ModelConfig)
		if err != nil {
			return workload.Skipped{}, err
		}
		p.Model = p.Model.or(model)
	}
	if err := cmp.Or(p.validateSearch(), p.Model.validate()); err != nil {
		return workload.Skipped{}, err
	}
	if len(inputs.Costs) == 0 {
		return workload.Skipped{}, errors.New(
			"give --cost: placements differ by what a step takes at each tensor degree, which has to be measured")
	}

	skipped, err := p.loadRequests(inputs.Workload)
	if err != nil {
		return skipped, err
	}
	usual, err := p.usualLimits()
	if err != nil {
		return skipped, err
	}
	p.Limits = p.Limits.Or(usual)
	p.Costs, err = readCosts(inputs.Costs, inputs.CostFilter, p.Limits.BlockSize)
	return skipped, err
}

func (p *Problem) loadRequests(spec workload.Spec) (workload.Skipped, error) {
	p.Exact = spec.Requests > 0 || spec.Duration > 0
	if !p.Exact {
		spec.Requests = defaultRequests
	}
	spec.MaxModelLen = cmp.Or(p.Limits.MaxModelLen, p.Model.MaxLen)
	spec, err := spec.Hold() // a table of lengths is read twice
	if err != nil {
		return workload.Skipped{}, err
	}

	requests := workload.New(spec)
	p.Requests, err = requests.Load()
	if errors.Is(err, workload.ErrUntimed) {
		spec.Rate = 1 // any will do, since the search varies it
		requests = workload.New(spec)
		p.Requests, err = requests.Load()
	}
	return requests.Skipped, err
}

// usualLimits are the settings that engines commonly run with. Their max_model_len is the shortest
// power of two that holds every request, up to the model's own limit.
func (p *Problem) usualLimits() (bucketing.Limits, error) {
	engine, err := known.Find(p.engineName())
	if err != nil {
		return bucketing.Limits{}, err
	}
	usual := bucketing.Limits{MaxNumSeqs: 256, MaxNumBatchedTokens: 2048, BlockSize: 16, MaxModelLen: 2048}
	if engine.CountsBlocks {
		usual.BlockSize = 128 // such engines keep their blocks large, since each count needs a bucket
	}
	for _, r := range p.Requests {
		for usual.MaxModelLen < r.Input+r.Output {
			usual.MaxModelLen *= 2
		}
	}
	if p.Model.MaxLen > 0 {
		usual.MaxModelLen = min(usual.MaxModelLen, p.Model.MaxLen)
	}
	return usual, nil
}
