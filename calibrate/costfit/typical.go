package costfit

import (
	"math"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// TypicalMillis is the time of a pass in a bucket when the host does not disturb it. It is 0 if there
// are no steps.
//
// It is the mean of the times around the point where they crowd most. Undisturbed steps take nearly
// the same time, while delays vary widely. No fixed quantile would do: a busy host makes a step look
// slow, but if the device works ahead of the host, the step after a late one also looks fast.
func TypicalMillis(steps bucketing.Histogram) float64 {
	millis, _ := typical(steps)
	return millis
}

// typical is [TypicalMillis], with the number of times that agree on it.
func typical(steps bucketing.Histogram) (millis float64, agreeing int64) {
	bins := steps.Bins()
	centre := densest(bins, steps.Count())
	var total float64
	for _, bin := range bins {
		if centre/agreement <= bin.Millis && bin.Millis <= centre*agreement {
			total += float64(bin.Count) * bin.Millis
			agreeing += bin.Count
		}
	}
	if agreeing == 0 {
		return 0, 0
	}
	return total / float64(agreeing), agreeing
}

// densest returns the median of the narrowest range of bins that holds a quarter of the count.
func densest(bins []bucketing.Bin, count int64) float64 {
	needed := min(count, max(fewestAgreeing, (count+3)/4))

	var narrowest []bucketing.Bin
	narrowestWidth := math.Inf(1)
	var narrowestCount, held int64 // held is the count of bins[first:last+1]
	first := 0
	for last, bin := range bins {
		held += bin.Count
		for first < last && held-bins[first].Count >= needed {
			held -= bins[first].Count
			first++
		}
		// Of two ranges that are each a single bin, the fuller one wins.
		width := bin.Millis - bins[first].Millis
		better := width < narrowestWidth || (width == narrowestWidth && held > narrowestCount)
		if held >= needed && better {
			narrowest, narrowestWidth, narrowestCount = bins[first:last+1], width, held
		}
	}

	var passed int64
	for _, bin := range narrowest {
		passed += bin.Count
		if 2*passed >= narrowestCount {
			return bin.Millis
		}
	}
	return 0
}
