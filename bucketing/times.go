package bucketing

import "math"

// Times is what was measured of each bucket.
type Times map[Shape]Timing

// Timing is what was measured of one bucket. A zero field is unknown.
type Timing struct {
	// Steps has the time of each pass that ran in the bucket, without compiles and idle gaps.
	Steps Histogram
	// WarmupSeconds is the time to compile the bucket and run it once.
	WarmupSeconds float64
	// GraphBytes is the memory that its graph keeps.
	GraphBytes int64
}

// Histogram counts durations in bins that are each 4% wider than the last, so it takes bounded
// space and two of them add up exactly. Bin n is centred on 1.04^n milliseconds.
type Histogram map[int]int64

const binGrowth = 1.04

// The bins run from about a microsecond to about a quarter of an hour.
const (
	MinBin = -176
	MaxBin = 350
)

// Observe counts one duration. The histogram must not be nil.
func (h Histogram) Observe(millis float64) {
	if millis > 0 {
		bin := math.Round(math.Log(millis) / math.Log(binGrowth))
		h[int(min(max(bin, MinBin), MaxBin))]++
	}
}

// Add adds other to t, and shares no memory with it. Step times add up. Of two warmups the longer
// and the larger are kept, since a short one may have come from a compile cache.
func (t Times) Add(other Times) {
	for bucket, timing := range other {
		sum := t[bucket]
		if sum.Steps == nil && len(timing.Steps) > 0 {
			sum.Steps = Histogram{}
		}
		for bin, count := range timing.Steps {
			sum.Steps[bin] += count
		}
		sum.WarmupSeconds = max(sum.WarmupSeconds, timing.WarmupSeconds)
		sum.GraphBytes = max(sum.GraphBytes, timing.GraphBytes)
		t[bucket] = sum
	}
}
