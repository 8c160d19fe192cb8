// Package plan chooses the buckets for some traffic, and completes a set so that it is safe.
//
// Every set from this package has passed [bucketing.Assess], so it leaves the engine no worse off
// than its own list does, whatever the traffic turns out to be. The same input gives the same set.
//
// [Plan] works in three stages.
//
// The demand (demand.go, queue.go) turns usage into scenarios: the steps that would run at the
// recorded load and at others, each weighted by the requests that wait on it. The time of a scenario
// on a set, against that on the engine's own list, is the forecast of latency (forecast.go).
// An objective folds them into one number (objective.go).
//
// The space (space.go) is the safe sets that the engine's rules allow. It falls into parts that do
// not affect each other, and each part can find its fastest buckets at each size:
//
//   - a list has one dimension, and is solved exactly (list.go, chain.go);
//   - a plane has two, and is searched by annealing (plane.go, axes.go, cover.go, score.go, anneal.go,
//     moves.go);
//   - a subset of the own list serves for rules that the planner cannot see into (subset.go).
//
// [CompleteFor] takes the smallest choice of each part, with the given buckets pinned (complete.go). If
// the parts leave no way, it borrows from the own list (borrow.go).
//
// The search (search.go, goal.go) merges the parts into a curve of latency against graphs, works
// harder near the point that was asked for, and picks it. A replay may then grow it (replay.go).
//
// Every number that steers a plan is in constants.go, with its reason.
package plan
