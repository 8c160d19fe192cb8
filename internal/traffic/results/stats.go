package results

import (
	"iter"
	"maps"
	"slices"
	"strconv"
)

// Stats describe a distribution of latencies, in milliseconds. Ask [Stats.Known] before showing them.
type Stats struct {
	Mean, Median, Std float64
	// Percentiles has the values at some percentiles, such as 99 and 99.9.
	Percentiles map[float64]float64
}

// Known reports whether anything was timed. Nothing was if every request failed, if the replies
// were not streamed, or if a saved run leaves the metric out.
func (s Stats) Known() bool { return s.Mean > 0 || len(s.Quantiles()) > 0 }

// Quantile is the time within which some percentage of the samples lie.
type Quantile struct{ Percent, Millis float64 }

// Quantiles lists the median and the percentiles that are known, lowest first.
func (s Stats) Quantiles() []Quantile {
	byPercent := map[float64]float64{50: s.Median}
	maps.Copy(byPercent, s.Percentiles)
	var quantiles []Quantile
	for _, percent := range slices.Sorted(maps.Keys(byPercent)) {
		if byPercent[percent] > 0 {
			quantiles = append(quantiles, Quantile{percent, byPercent[percent]})
		}
	}
	return quantiles
}

// All yields each figure under the name that it has in JSON keys: mean, median, std, p99 and so on.
func (s Stats) All() iter.Seq2[string, float64] {
	return func(yield func(string, float64) bool) {
		if !yield("mean", s.Mean) || !yield("median", s.Median) || !yield("std", s.Std) {
			return
		}
		for _, percent := range slices.Sorted(maps.Keys(s.Percentiles)) {
			name := "p" + strconv.FormatFloat(percent, 'f', -1, 64)
			if !yield(name, s.Percentiles[percent]) {
				return
			}
		}
	}
}

// set stores a figure under a name that [Stats.All] gives.
func (s *Stats) set(name string, millis float64) error {
	switch name {
	case "mean":
		s.Mean = millis
	case "median":
		s.Median = millis
	case "std":
		s.Std = millis
	default:
		percent, err := strconv.ParseFloat(name[1:], 64)
		if err != nil {
			return err
		}
		if s.Percentiles == nil {
			s.Percentiles = map[float64]float64{}
		}
		s.Percentiles[percent] = millis
	}
	return nil
}
