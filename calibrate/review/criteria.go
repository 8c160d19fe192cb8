package review

import (
	"cmp"
	"fmt"
	"reflect"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/costfit"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// resolveCriteria sets the Criteria and the PlanCriteria of subject, whose Rules are set.
func (s Settings) resolveCriteria(subject *Subject, peer Inputs) error {
	bound := cmp.Or(s.Criteria.MaxSlowdown, subject.File.Criteria.MaxSlowdown)
	if bound != 0 && !(bound >= 1) {
		return fmt.Errorf("the bound on slowdown is %v, and must be 1 or more", bound)
	}
	judging, planning, err := s.costs(*subject, peer)
	if err != nil {
		return err
	}
	subject.Criteria = bucketing.Criteria{Cost: judging, MaxSlowdown: bound}.For(subject.Rules)
	subject.PlanCriteria = bucketing.Criteria{Cost: planning, MaxSlowdown: bound}.For(subject.Rules)
	if s.Criteria.Cost == nil && s.CostPath == "" {
		subject.noteUnusedCost()
	}
	return nil
}

// noteUnusedCost points out a cost file beside a bucket file that carries another cost. Whoever put it
// there may expect it to count.
func (s *Subject) noteUnusedCost() {
	carried := s.File.Criteria.Cost
	if s.FilePath == "" || carried == nil {
		return
	}
	path := configfiles.CostPath(s.FilePath)
	beside, err := configfiles.ReadCost(path, carried.BlockSize)
	if err != nil || reflect.DeepEqual(beside.Step, carried.Step) {
		return
	}
	s.Notes = append(s.Notes, fmt.Sprintf("%s carries its own cost, so %s is not used; to use it, give --cost",
		s.FilePath, path))
}

// costs returns the cost to judge the file by, and the one to make a new plan by.
func (s Settings) costs(subject Subject, peer Inputs) (judging, planning *bucketing.CostModel, err error) {
	blockSize := subject.Rules.Limits().BlockSize
	if s.Criteria.Cost != nil {
		return s.Criteria.Cost, s.Criteria.Cost, nil
	}
	if s.CostPath != "" {
		given, err := configfiles.ReadCost(s.CostPath, blockSize)
		return given, given, err
	}

	stored := subject.File.Criteria.Cost
	if stored == nil && !subject.File.Planned {
		stored = peer.File.Criteria.Cost
	}
	// Times that are too few to fit still give the cost that holds for every plausible device.
	fitted := costfit.FromTimes(subject.times(), blockSize)
	planning = withWarmupOf(fitted, stored)
	if stored != nil && basisOf(fitted) != Measured {
		planning = withWarmupOf(stored, fitted)
	}

	// The first release stored no cost in the files that it made safe: it used the reference cost.
	switch {
	case stored != nil:
		judging = stored
	case subject.File.Planned || subject.File.ForSafety != nil:
		judging = bucketing.ReferenceCost(blockSize)
	default:
		judging = fitted
	}
	return withWarmupOf(judging, fitted), planning, nil
}

// Pricing gives the cost that padding and latency are worked out by. That is the one in Criteria,
// unless it is unmeasured and times have been recorded since.
func (s Subject) Pricing() bucketing.Criteria {
	if s.basis() == MeasuredSince {
		return s.PlanCriteria
	}
	return s.Criteria
}

func (s Subject) basis() Basis {
	basis := basisOf(s.Criteria.Cost)
	if basis == Unmeasured && basisOf(s.PlanCriteria.Cost) == Measured {
		return MeasuredSince
	}
	return basis
}

// times are those of the recording, unless they were taken on another engine, or on buckets whose
// blocks have another size.
func (s Subject) times() bucketing.Times {
	blockSize := s.Rules.Limits().BlockSize
	sameEngine := cmp.Or(s.Recording.Engine, s.Rules.Engine()) == s.Rules.Engine()
	sameBlocks := cmp.Or(s.Recording.Limits.BlockSize, blockSize) == blockSize || !bucketing.CountsBlocks(s.Rules)
	if !sameEngine || !sameBlocks {
		return nil
	}
	return s.Recording.Times
}

// withWarmupOf returns cost, with the compile times and graph memory of other where it has none of
// its own. They have no part in a verdict, so they may come from wherever they are known.
func withWarmupOf(cost, other *bucketing.CostModel) *bucketing.CostModel {
	if other == nil {
		return cost
	}
	filled := *cost
	if !filled.Compile.Known() {
		filled.Compile = other.Compile
	}
	if !filled.Memory.Known() {
		filled.Memory = other.Memory
	}
	return &filled
}
