package tune

import (
	"context"
	"errors"
	"math/rand/v2"
	"testing"

	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
)

// curve is an engine with blocks of 16 tokens, which fails in the given way where it has none.
func curve(failure Outcome, blocks func(seqs int) int) prober {
	return func(_ context.Context, seqs int) (Probe, error) {
		if n := blocks(seqs); n > 0 {
			return Probe{MaxNumSeqs: seqs, Outcome: Started, KVBlocks: n, BlockSize: 16}, nil
		}
		return Probe{MaxNumSeqs: seqs, Outcome: failure}, nil
	}
}

func find(goal Goal, probe prober) (Result, error) {
	s := search{goal: goal}
	return s.run(context.Background(), probe)
}

// exhaustive is the smallest value that maximises the sequences served at once.
func exhaustive(blocks func(int) int, goal Goal) (best int) {
	blocksPerSeq := max(1, (goal.TokensPerSeq+15)/16)
	most := 0
	for seqs := 1; seqs <= goal.Max; seqs++ {
		served := min(seqs, blocks(seqs)/blocksPerSeq)
		if served > most {
			best = seqs
			most = served
		}
	}
	return best
}

func agreesWithExhaustive(t rapid.TB, failure Outcome, blocks func(int) int, goal Goal) (probes int) {
	t.Helper()
	result, err := find(goal, curve(failure, blocks))
	want := exhaustive(blocks, goal)
	if err != nil || result.MaxNumSeqs != want || (want > 0 && result.KVBlocks != blocks(want)) {
		t.Fatalf("%+v: got %+v, %v; want %d", goal, result, err, want)
	}
	return result.Probes
}

func randomGoal(random *rand.Rand) Goal {
	return Goal{TokensPerSeq: random.IntN(2) * random.IntN(300), Max: 1 + random.IntN(2048)}
}

func TestFiguresRandomCurves(t *testing.T) {
	const trials = 3000
	random := rand.New(rand.NewPCG(1, 1))
	var total, most int
	for range trials {
		goal := randomGoal(random)
		// Slopes, plateaus and cliffs, in all proportions.
		blocks := []int{0, 1 + random.IntN(5000)}
		every := 1 + random.IntN(1<<random.IntN(9))
		drop := 1 << random.IntN(12)
		for range goal.Max {
			next := blocks[len(blocks)-1]
			if random.IntN(every) == 0 {
				next -= random.IntN(drop + 1)
			}
			blocks = append(blocks, next)
		}
		failure := []Outcome{OutOfMemory, Crashed, Hung}[random.IntN(3)]
		probes := agreesWithExhaustive(t, failure, func(seqs int) int { return blocks[seqs] }, goal)
		total += probes
		most = max(most, probes)
	}
	t.Logf("%d falling curves: %.1f probes on average, %d at most", trials, float64(total)/trials, most)
	if most > 25 {
		t.Error("want at most about twice the probes of bisection")
	}
}

func TestFiguresLines(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 2))
	var exact, rounded int
	for range 3000 {
		goal := randomGoal(random)
		start := 1 + random.IntN(1<<random.IntN(18))
		slope := random.Float64() * float64(int(1)<<random.IntN(10))
		line := func(seqs int) int { return start - int(slope)*(seqs-1) }
		roundedLine := func(seqs int) int { return start - int(slope*float64(seqs-1)) }
		exact = max(exact, agreesWithExhaustive(t, OutOfMemory, line, goal))
		rounded = max(rounded, agreesWithExhaustive(t, OutOfMemory, roundedLine, goal))
	}
	t.Logf("at most %d probes on a line, and %d on one rounded to whole blocks", exact, rounded)
	if exact > 4 || rounded > 6 {
		t.Error("want 4 and 6")
	}
}

func TestAnyCurveEndsOnAValueThatWorks(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		random := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		noise := func(seqs int) int { return random.IntN(2000) - min(seqs-2, 500) }
		result, err := find(Goal{}, curve(Crashed, noise))
		if err != nil || result.KVBlocks < result.MaxNumSeqs || result.Probes > 100 {
			t.Fatalf("got %+v, %v", result, err)
		}
	})
}

func TestOneCrashDoesNotDecide(t *testing.T) {
	calls := 0
	result, err := find(Goal{}, curve(Crashed, func(seqs int) int {
		calls++
		if calls == 3 {
			return 0
		}
		return 1000 - 3*seqs
	}))
	if err != nil || result.MaxNumSeqs != 250 || result.LimitedBy != "KV blocks" {
		t.Errorf("got %+v, %v", result, err)
	}
}

func TestAFixedCacheTakesOneProbe(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		size := rapid.IntRange(1, 5000).Draw(t, "blocks")
		blocks := func(int) int { return size }
		goal := Goal{TokensPerSeq: rapid.IntRange(0, 300).Draw(t, "tokens"), Max: rapid.IntRange(1, 2048).Draw(t, "max")}
		s := search{goal: goal, fixedCache: true}
		result, err := s.run(t.Context(), curve(Crashed, blocks))
		want := exhaustive(blocks, goal)
		if err != nil || result.MaxNumSeqs != want || result.KVBlocks != size || result.Probes != 1 {
			t.Fatalf("got %+v, %v; want %d", result, err, want)
		}
	})
}

func TestAnEngineThatNeverStartsIsProbedOnce(t *testing.T) {
	calls := 0
	_, err := find(Goal{}, curve(Crashed, func(int) int {
		calls++
		return 0
	}))
	if _, ok := errors.AsType[*firstProbeError](err); !ok || calls != 1 {
		t.Errorf("got %v after %d probes", err, calls)
	}
}
