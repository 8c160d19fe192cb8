package fit

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// Fitter is [Fit] or [DistServe].
type Fitter func([]Measurement) (Result, error)

// IsCoefficients reports whether path names DistServe's coefficients, and not a table.
func IsCoefficients(path string) bool { return strings.EqualFold(filepath.Ext(path), ".json") }

// IsCostFile reports whether path names a fitted model.
func IsCostFile(path string) bool {
	return slices.Contains([]string{".yaml", ".yml"}, strings.ToLower(filepath.Ext(path)))
}

// Files returns a model for each group in some files that matches filter. The tables among them are
// pooled and fitted; DistServe's coefficients are taken as they are.
func Files(paths []string, filter Group, fit Fitter) ([]Result, error) {
	var (
		results      []Result
		measurements []Measurement
	)
	for _, path := range paths {
		if IsCostFile(path) {
			return nil, fmt.Errorf("%s is a cost file already: give the measurements", path)
		}
		if IsCoefficients(path) {
			read, err := readDistServe(path)
			if err != nil {
				return nil, err
			}
			results = append(results, read...)
			continue
		}
		read, err := ReadFile(path)
		if err != nil {
			return nil, err
		}
		measurements = append(measurements, read...)
	}
	var others []string
	unwanted := func(g Group) bool {
		others = append(others, g.String())
		return !g.Matches(filter)
	}
	results = slices.DeleteFunc(results, func(r Result) bool { return unwanted(r.Group) })
	for _, group := range byGroup(measurements) {
		if unwanted(group[0].Group) {
			continue
		}
		result, err := fit(group)
		if errors.Is(err, ErrNothingMeasured) { // as where every shape ran out of memory
			others = others[:len(others)-1]
			continue
		} else if err != nil {
			return nil, err
		}
		results = append(results, result)
	}
	slices.SortStableFunc(results, func(a, b Result) int { return a.Group.Compare(b.Group) })
	for i := 1; i < len(results); i++ {
		if results[i].Group == results[i-1].Group {
			return nil, fmt.Errorf("two files describe %v: give one of them", results[i].Group)
		}
	}
	switch where := strings.Join(paths, ", "); {
	case len(others) == 0:
		return nil, fmt.Errorf("%s: %w", where, ErrNothingMeasured)
	case len(results) == 0:
		return nil, fmt.Errorf("%s: nothing matches; the groups are: %s", where, strings.Join(others, "; "))
	}
	return results, nil
}
