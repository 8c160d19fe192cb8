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
func curve(failure Outcome, blocks func(seqs int) int) Prober {
	return func(_ context.Context, seqs int) (Probe, error) {
		if n := blocks(seqs); n > 0 {
			return Probe{MaxNumSeqs: seqs, Outcome: Started, KVBlocks: n, BlockSize: 16}, nil
		}
		return Probe{MaxNumSeqs: seqs, Outcome: failure}, nil
	}
}

// exhaustive is the smallest value that maximises the sequences served at once.
func exhaustive(blocks func(int) int, goal Goal) (best int) {
	most := 0
	for seqs := 1; seqs <= goal.Max; seqs++ {
		if served := min(seqs, blocks(seqs)/max(1, (goal.TokensPerSeq+15)/16)); served > most {
			best, most = seqs, served
		}
	}
	return best
}

func agreesWithExhaustive(t rapid.TB, failure Outcome, blocks func(int) int, goal Goal) (probes int) {
	t.Helper()
	result, err := Search(context.Background(), curve(failure, blocks), goal)
	if want := exhaustive(blocks, goal); err != nil || result.MaxNumSeqs != want || want > 0 && result.KVBlocks != blocks(want) {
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
		blocks, every, drop := []int{0, 1 + random.IntN(5000)}, 1+random.IntN(1<<random.IntN(9)), 1<<random.IntN(12)
		for range goal.Max {
			next := blocks[len(blocks)-1]
			if random.IntN(every) == 0 {
				next -= random.IntN(drop + 1)
			}
			blocks = append(blocks, next)
		}
		failure := []Outcome{OutOfMemory, Crashed, Hung}[random.IntN(3)]
		probes := agreesWithExhaustive(t, failure, func(seqs int) int { return blocks[seqs] }, goal)
		total, most = total+probes, max(most, probes)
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
		goal, start, slope := randomGoal(random), 1+random.IntN(1<<random.IntN(18)), random.Float64()*float64(int(1)<<random.IntN(10))
		exact = max(exact, agreesWithExhaustive(t, OutOfMemory, func(seqs int) int { return start - int(slope)*(seqs-1) }, goal))
		rounded = max(rounded, agreesWithExhaustive(t, OutOfMemory, func(seqs int) int { return start - int(slope*float64(seqs-1)) }, goal))
	}
	t.Logf("at most %d probes on a line, and %d on one rounded to whole blocks", exact, rounded)
	if exact > 4 || rounded > 6 {
		t.Error("want 4 and 6")
	}
}

func TestAnyCurveEndsOnAValueThatWorks(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		random := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		result, err := Search(t.Context(), curve(Crashed, func(seqs int) int { return random.IntN(2000) - min(seqs-2, 500) }), Goal{})
		if err != nil || result.KVBlocks < result.MaxNumSeqs || result.Probes > 100 {
			t.Fatalf("got %+v, %v", result, err)
		}
	})
}

func TestOneCrashDoesNotDecide(t *testing.T) {
	calls := 0
	result, err := Search(t.Context(), curve(Crashed, func(seqs int) int {
		if calls++; calls == 3 {
			return 0
		}
		return 1000 - 3*seqs
	}), Goal{})
	if err != nil || result.MaxNumSeqs != 250 || result.LimitedBy != "KV blocks" {
		t.Errorf("got %+v, %v", result, err)
	}
}

func TestAnEngineThatNeverStartsIsProbedOnce(t *testing.T) {
	calls := 0
	_, err := Search(t.Context(), curve(Crashed, func(int) int { calls++; return 0 }), Goal{})
	if _, ok := errors.AsType[*FirstProbeError](err); !ok || calls != 1 {
		t.Errorf("got %v after %d probes", err, calls)
	}
}
