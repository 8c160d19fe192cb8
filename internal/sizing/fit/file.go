package fit

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bucketwarm/bucketwarm/configfiles"
)

// Fitter is [Fit] or [DistServe].
type Fitter func([]Measurement) (Result, error)

// ParseFitter returns the Fitter for the name of a formula: hinges or distserve.
func ParseFitter(formula string) (Fitter, error) {
	switch formula {
	case "hinges":
		return Fit, nil
	case "distserve":
		return DistServe, nil
	}
	return nil, fmt.Errorf("unknown formula %q: want hinges or distserve", formula)
}

// IsCoefficients reports whether path names DistServe's coefficients, and not a table.
func IsCoefficients(path string) bool { return strings.EqualFold(filepath.Ext(path), ".json") }

// IsCostFile reports whether path names a fitted model.
func IsCostFile(path string) bool {
	return slices.Contains([]string{".yaml", ".yml"}, strings.ToLower(filepath.Ext(path)))
}

// Files returns a model for each group in some files that matches filter, in the order of the groups.
// The tables among the files are pooled and fitted. DistServe's coefficients are taken as they are.
func Files(paths []string, filter Group, fit Fitter) ([]Result, error) {
	converted, measurements, err := readFiles(paths)
	if err != nil {
		return nil, err
	}

	var results []Result
	var unmatched []Group
	for _, result := range converted {
		if result.Group.Matches(filter) {
			results = append(results, result)
		} else {
			unmatched = append(unmatched, result.Group)
		}
	}
	for _, members := range byGroup(measurements) {
		if !members[0].Group.Matches(filter) {
			unmatched = append(unmatched, members[0].Group)
			continue
		}
		result, err := fit(members)
		if errors.Is(err, ErrNothingMeasured) {
			continue // as where every shape ran out of memory
		}
		if err != nil {
			return nil, err
		}
		results = append(results, result)
	}

	files := strings.Join(paths, ", ")
	if len(results) == 0 && len(unmatched) == 0 {
		return nil, fmt.Errorf("%s: %w", files, ErrNothingMeasured)
	}
	if len(results) == 0 {
		return nil, fmt.Errorf("%s: nothing matches; the groups are: %s", files, listGroups(unmatched))
	}
	slices.SortStableFunc(results, compareResults)
	for i := 1; i < len(results); i++ {
		if results[i].Group == results[i-1].Group {
			return nil, fmt.Errorf("two files describe %v: give one of them", results[i].Group)
		}
	}
	return results, nil
}

// readFiles returns the models in the files of coefficients, and the rows of the tables.
func readFiles(paths []string) (converted []Result, measurements []Measurement, err error) {
	for _, path := range paths {
		switch {
		case IsCostFile(path):
			return nil, nil, fmt.Errorf("%s is a cost file already: give the measurements", path)
		case configfiles.IsUsageName(path):
			return nil, nil, fmt.Errorf("%s is a usage table, and needs no fit: plan fits a cost to its times", path)
		case IsCoefficients(path):
			results, err := readDistServe(path)
			if err != nil {
				return nil, nil, err
			}
			converted = append(converted, results...)
		default:
			rows, err := ReadFile(path)
			if err != nil {
				return nil, nil, err
			}
			measurements = append(measurements, rows...)
		}
	}
	return converted, measurements, nil
}

func compareResults(a, b Result) int { return a.Group.Compare(b.Group) }

func listGroups(groups []Group) string {
	names := make([]string, len(groups))
	for i, group := range groups {
		names[i] = group.String()
	}
	return strings.Join(names, "; ")
}
