package bucketing

import (
	"maps"
	"math"
	"slices"
)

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

// Scaled returns h as it would be if every duration were factor times as long.
func (h Histogram) Scaled(factor float64) Histogram {
	shift := int(math.Round(math.Log(factor) / math.Log(binGrowth)))
	scaled := Histogram{}
	for bin, count := range h {
		scaled[min(max(bin+shift, MinBin), MaxBin)] += count
	}
	return scaled
}

// Count is the number of durations in h.
func (h Histogram) Count() int64 {
	var count int64
	for _, n := range h {
		count += n
	}
	return count
}

// Bin is the durations that a histogram cannot tell apart.
type Bin struct {
	// Millis is its centre, which is within 2% of each of them.
	Millis float64
	Count  int64
}

// Bins lists the bins of h, shortest first.
func (h Histogram) Bins() []Bin {
	bins := make([]Bin, 0, len(h))
	for _, n := range slices.Sorted(maps.Keys(h)) {
		bins = append(bins, Bin{Millis: math.Pow(binGrowth, float64(n)), Count: h[n]})
	}
	return bins
}

// Quantile returns the duration, in milliseconds, that the given share of h does not exceed. It is 0
// if h is empty.
func (h Histogram) Quantile(share float64) float64 {
	rank := share * float64(h.Count())
	var passed int64
	for _, bin := range h.Bins() {
		passed += bin.Count
		if float64(passed) >= rank {
			return bin.Millis
		}
	}
	return 0
}

// TotalMillis is the sum of the durations in h, to within 2%.
func (h Histogram) TotalMillis() float64 {
	var total float64
	for _, bin := range h.Bins() {
		total += float64(bin.Count) * bin.Millis
	}
	return total
}

// Observe counts the time of one pass in a bucket.
func (t Times) Observe(bucket Shape, millis float64) {
	timing := t[bucket]
	if timing.Steps == nil {
		timing.Steps = Histogram{}
		t[bucket] = timing
	}
	timing.Steps.Observe(millis)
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
