package place

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/sizing/fit"
)

var (
	degreePrefix = regexp.MustCompile(`^([1-9]\d{0,3})=`)
	degreeInName = regexp.MustCompile(`\bTP (\d{1,4})\b`) // as [fit.Group] prints it
)

// readCosts returns the cost at each tensor degree, from sources as in [Inputs.Costs].
func readCosts(sources []string, filter fit.Group, blockSize int) (map[int]*bucketing.CostModel, error) {
	costs := map[int]*bucketing.CostModel{}
	for _, source := range sources {
		fitted, err := readSource(source, filter)
		if err != nil {
			return nil, err
		}
		for _, result := range fitted {
			degree := max(1, result.Group.TensorParallel)
			cost := result.Model
			if fit.IsCoefficients(source) {
				cost = withDistServeHost(cost)
			}
			if other := costs[degree]; other != nil {
				return nil, fmt.Errorf("two costs for TP %d, %s and %s: choose with --model and --device, "+
					"or give a cost file's degree as TP=FILE", degree, other.Name, cost.Name)
			}
			cost.BlockSize = blockSize
			costs[degree] = &cost
		}
	}
	return costs, nil
}

// readSource fits a table of measurements, or reads a cost file as if it were one such fit.
func readSource(source string, filter fit.Group) ([]fit.Result, error) {
	if !fit.IsCostFile(source) {
		return fit.Files([]string{source}, filter, fit.Fit)
	}
	cost, err := configfiles.ReadCost(degreePrefix.ReplaceAllString(source, ""), 1)
	if err != nil {
		return nil, err
	}
	degree := cmp.Or(numberIn(source, degreePrefix), numberIn(cost.Name, degreeInName))
	return []fit.Result{{Group: fit.Group{TensorParallel: degree}, Model: *cost}}, nil
}

// numberIn is the number that pattern captures in text, or 0.
func numberIn(text string, pattern *regexp.Regexp) int {
	match := pattern.FindStringSubmatch(text)
	if match == nil {
		return 0
	}
	number, _ := strconv.Atoi(match[1]) // it is a few digits
	return number
}

// withDistServeHost completes DistServe's coefficients, which time the forward pass alone, with
// what its simulator adds for the host: 2 ms a step, 1 ms more for a prefill, and 0.1 µs a token.
func withDistServeHost(cost bucketing.CostModel) bucketing.CostModel {
	cost.Step.Prefill = slices.Concat(cost.Step.Prefill, []bucketing.Term{
		{Feature: bucketing.Fixed, Rate: 3},
		{Feature: bucketing.Tokens, Rate: 1e-4},
	})
	cost.Step.Decode = slices.Concat(cost.Step.Decode, []bucketing.Term{
		{Feature: bucketing.Fixed, Rate: 2},
		{Feature: bucketing.Context, Rate: 1e-4},
	})
	return cost
}
