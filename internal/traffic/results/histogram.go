package results

import (
	"math"
	"math/bits"
	"time"
)

// binBits splits each power of two into 512 bins, so that none is over 0.2% wide.
const binBits = 9

// histogram holds any number of durations in bounded memory. A bin stands for the mean of what fell
// in it, so a percentile is exact where samples are sparse, and otherwise within a bin's width.
type histogram struct {
	// octaves has the bins of each power of two of nanoseconds. Those with no sample are nil.
	octaves      [64]*[1 << binBits]bin
	count        int
	sum, squares float64 // of the milliseconds
}

type bin struct {
	count int
	sum   float64
}

// add counts the duration d that many times.
func (h *histogram) add(d time.Duration, count int) {
	nanos := uint64(max(d, 0))
	octave := bits.Len64(nanos)
	if h.octaves[octave] == nil {
		h.octaves[octave] = new([1 << binBits]bin)
	}
	// The leading one gives the octave, and the bits that follow it give the bin.
	afterLeadingOne := nanos << (65 - octave)
	b := &h.octaves[octave][afterLeadingOne>>(64-binBits)]

	millis := Millis(d)
	total := millis * float64(count)
	b.count += count
	b.sum += total
	h.count += count
	h.sum += total
	h.squares += total * millis
}

// stats describes the samples. Without any, every figure is zero.
func (h *histogram) stats(percents []float64) Stats {
	count := float64(max(1, h.count))
	mean := h.sum / count
	stats := Stats{
		Mean:        mean,
		Median:      h.percentile(50),
		Std:         math.Sqrt(max(0, h.squares/count-mean*mean)),
		Percentiles: map[float64]float64{},
	}
	for _, percent := range percents {
		stats.Percentiles[percent] = h.percentile(percent)
	}
	return stats
}

// percentile interpolates between ranks, as NumPy does for vLLM.
func (h *histogram) percentile(percent float64) float64 {
	if h.count == 0 {
		return 0
	}
	rank, fraction := math.Modf(percent / 100 * float64(h.count-1))
	below := h.at(int(rank))
	above := h.at(min(int(rank)+1, h.count-1))
	return below + fraction*(above-below)
}

// at returns the sample that has rank smaller ones.
func (h *histogram) at(rank int) float64 {
	for _, octave := range h.octaves {
		if octave == nil {
			continue
		}
		for _, b := range octave {
			if rank < b.count {
				return b.sum / float64(b.count)
			}
			rank -= b.count
		}
	}
	return 0
}
