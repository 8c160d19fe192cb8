package results

import (
	"iter"
	"maps"
	"math"
	"math/bits"
	"slices"
	"strconv"
	"time"
)

// Stats describe a distribution, in milliseconds.
type Stats struct {
	Mean, Median, Std float64
	// Percentiles has the values at some percentiles, such as 99.
	Percentiles map[float64]float64
}

// All yields each figure under its name in JSON keys: mean, median, std, p99.
func (s Stats) All() iter.Seq2[string, float64] {
	return func(yield func(string, float64) bool) {
		more := yield("mean", s.Mean) && yield("median", s.Median) && yield("std", s.Std)
		for _, p := range slices.Sorted(maps.Keys(s.Percentiles)) {
			more = more && yield("p"+strconv.FormatFloat(p, 'f', -1, 64), s.Percentiles[p])
		}
	}
}

// binBits splits each power of two into bins 0.2% wide or less.
const binBits = 9

// histogram holds any number of durations in bounded memory. A bin stands for the mean of what fell
// in it, so a percentile is exact where samples are sparse, and otherwise within a bin's width.
type histogram struct {
	octaves      [64]*[1 << binBits]bin
	count        int
	sum, squares float64
}

type bin struct {
	count int
	sum   float64
}

func (h *histogram) add(d time.Duration, count int) {
	nanos := uint64(max(d, 0))
	octave := bits.Len64(nanos)
	if h.octaves[octave] == nil {
		h.octaves[octave] = new([1 << binBits]bin)
	}
	millis := Millis(d)
	total := millis * float64(count)
	b := &h.octaves[octave][nanos<<(65-octave)>>(64-binBits)] // the bits after the leading one
	b.count += count
	b.sum += total
	h.count += count
	h.sum += total
	h.squares += total * millis
}

func (h *histogram) stats(percentiles []float64) Stats {
	n := float64(max(1, h.count))
	s := Stats{Mean: h.sum / n, Median: h.percentile(50), Percentiles: map[float64]float64{}}
	s.Std = math.Sqrt(max(0, h.squares/n-s.Mean*s.Mean))
	for _, p := range percentiles {
		s.Percentiles[p] = h.percentile(p)
	}
	return s
}

// percentile interpolates between ranks, as NumPy does for vLLM.
func (h *histogram) percentile(p float64) float64 {
	if h.count == 0 {
		return 0
	}
	rank, share := math.Modf(p / 100 * float64(h.count-1))
	below := h.at(int(rank))
	return below + share*(h.at(min(int(rank)+1, h.count-1))-below)
}

func (h *histogram) at(rank int) float64 {
	for _, octave := range h.octaves {
		if octave == nil {
			continue
		}
		for _, b := range octave {
			if rank -= b.count; rank < 0 {
				return b.sum / float64(b.count)
			}
		}
	}
	return 0
}
