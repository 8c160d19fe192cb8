package fit

import (
	"cmp"
	"fmt"
	"maps"
	"math"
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
	return g == Group{
		Model:          cmp.Or(filter.Model, g.Model),
		Device:         cmp.Or(filter.Device, g.Device),
		TensorParallel: cmp.Or(filter.TensorParallel, g.TensorParallel),
	}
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
	for _, q := range []quantity{stepTime, compileTime, graphMemory} {
		value := q.of(m)
		if math.IsNaN(value) || value < 0 || value > maxValue {
			return fmt.Errorf("%s of %v is %v, outside 0 to %g", q.column, m.Shape, value, maxValue)
		}
	}
	return nil
}

// maxValue is far above any real time or size, and far below where sums of squares overflow.
const maxValue = 1e15

// byGroup splits measurements into those of each group, in the order of [Group.Compare].
func byGroup(measurements []Measurement) [][]Measurement {
	members := map[Group][]Measurement{}
	for _, m := range measurements {
		members[m.Group] = append(members[m.Group], m)
	}
	var groups [][]Measurement
	for _, group := range slices.SortedFunc(maps.Keys(members), Group.Compare) {
		groups = append(groups, members[group])
	}
	return groups
}
