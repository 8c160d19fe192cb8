// Package fit turns measurements of forward passes into the planner's cost model.
package fit

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Group is what was measured. Each group gets a cost model of its own. Any field may be unknown.
type Group struct {
	Model          string `json:"model,omitzero"`
	Device         string `json:"device,omitzero"`
	TensorParallel int    `json:"tensor_parallel,omitzero"`
}

// String gives, for example, "llama2-70b on a100-80gb, TP 4".
func (g Group) String() string {
	var name strings.Builder
	name.WriteString(cmp.Or(g.Model, "an unnamed model"))
	if g.Device != "" {
		name.WriteString(" on " + g.Device)
	}
	if g.TensorParallel > 0 {
		fmt.Fprintf(&name, ", TP %d", g.TensorParallel)
	}
	return name.String()
}

// Compare orders groups by model, device and degree.
func (g Group) Compare(h Group) int {
	return cmp.Or(cmp.Compare(g.Model, h.Model), cmp.Compare(g.Device, h.Device), g.TensorParallel-h.TensorParallel)
}

// Matches reports whether g agrees with every field that is set in filter.
func (g Group) Matches(filter Group) bool {
	return g == Group{cmp.Or(filter.Model, g.Model), cmp.Or(filter.Device, g.Device), cmp.Or(filter.TensorParallel, g.TensorParallel)}
}

// Measurement is what one shape was seen to take. A value of zero was not measured. A shape may
// be measured any number of times.
type Measurement struct {
	Group Group
	Shape bucketing.Shape
	// BlockSize is the tokens in each of Shape's blocks. It is needed if there are any.
	BlockSize int

	StepMillis     float64
	CompileSeconds float64 // to compile the bucket and run it once
	GraphBytes     int64
	// OutOfMemory marks a shape that could not run. Its values are not used.
	OutOfMemory bool
}

func (m Measurement) validate() error {
	if err := m.Shape.Validate(); err != nil {
		return err
	}
	if m.Shape.Blocks > 0 && m.BlockSize < 1 {
		return fmt.Errorf("%v has blocks but no block size", m.Shape)
	}
	for _, q := range quantities {
		if value := q.of(m); !(value >= 0 && value <= maxValue) {
			return fmt.Errorf("%s of %v is %v, outside 0 to %g", q.name, m.Shape, value, maxValue)
		}
	}
	return nil
}

// maxValue is far above any real time or size, and far below where sums of squares overflow.
const maxValue = 1e15

// byGroup splits measurements into those of each group, in the order of [Group.Compare].
func byGroup(measurements []Measurement) [][]Measurement {
	index := map[Group]int{}
	var groups [][]Measurement
	for _, m := range measurements {
		i, ok := index[m.Group]
		if !ok {
			i, index[m.Group] = len(groups), len(groups)
			groups = append(groups, nil)
		}
		groups[i] = append(groups[i], m)
	}
	slices.SortFunc(groups, func(a, b []Measurement) int { return a[0].Group.Compare(b[0].Group) })
	return groups
}

// point stands for all the measurements of one quantity on one shape.
type point struct {
	shape     bucketing.Shape
	blockSize int
	median    float64
	repeats   int
}

// points gives the median of q for each shape of a phase, in the order of the shapes.
func points(measurements []Measurement, q quantity, phase bucketing.Phase) []point {
	values := map[point][]float64{}
	for _, m := range measurements {
		if value := q.of(m); value > 0 && !m.OutOfMemory && m.Shape.Phase == phase {
			key := point{shape: m.Shape, blockSize: m.BlockSize}
			values[key] = append(values[key], value)
		}
	}
	all := make([]point, 0, len(values))
	for p, repeats := range values {
		p.median, p.repeats = Median(repeats), len(repeats)
		all = append(all, p)
	}
	slices.SortFunc(all, func(a, b point) int { return cmp.Or(a.shape.Compare(b.shape), a.blockSize-b.blockSize) })
	return all
}

// predict evaluates terms on p.
func (p point) predict(terms []bucketing.Term) float64 {
	return bucketing.Formula{Prefill: terms, Decode: terms}.At(p.shape, p.blockSize)
}

// Median sorts values, of which there must be some.
func Median(values []float64) float64 {
	slices.Sort(values)
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}
