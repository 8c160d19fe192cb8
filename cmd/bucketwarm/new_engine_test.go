package main

import (
	"bytes"
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
)

// abacus is a made-up engine. It has no KV blocks, and pads every step to one list of token counts.
type abacus struct {
	limits bucketing.Limits
	// compiles says whether a step that is larger than the list compiles, or runs without a graph.
	compiles bool
}

func tokenBucket(tokens int) bucketing.Shape { return bucketing.SizeBucket(bucketing.Prefill, tokens) }

func (abacus) Engine() string             { return "abacus" }
func (a abacus) Limits() bucketing.Limits { return a.limits }

// Default has every multiple of 8.
func (a abacus) Default() bucketing.Set {
	var list bucketing.Set
	for tokens := 8; tokens <= a.limits.MaxNumBatchedTokens; tokens += 8 {
		list = append(list, tokenBucket(tokens))
	}
	return list
}

func (a abacus) Admissible() []bucketing.Region {
	return []bucketing.Region{
		bucketing.Box(tokenBucket(1), tokenBucket(a.limits.MaxNumBatchedTokens)),
		bucketing.Box(bucketing.DecodeShape(1, 0), bucketing.DecodeShape(a.limits.MaxNumSeqs, 0)),
	}
}

func (abacus) Load(buckets bucketing.Set) (bucketing.Set, []bucketing.Problem) {
	var problems []bucketing.Problem
	for _, bucket := range buckets.Phase(bucketing.Decode) {
		problems = append(problems, bucketing.Problem{Bucket: bucket, Fate: bucketing.Dropped, Reason: "it has one list"})
	}
	return buckets.Phase(bucketing.Prefill), problems
}

func (abacus) Lookup(loaded bucketing.Set) bucketing.Lookup {
	return func(shape bucketing.Shape) int {
		return slices.IndexFunc(loaded, func(bucket bucketing.Shape) bool { return bucket.Size() >= shape.Size() })
	}
}

func (a abacus) Fallback(shape bucketing.Shape) (bucketing.Shape, bool) {
	return tokenBucket(shape.Size()), a.compiles
}

func (a abacus) SizeLists() []bucketing.SizeList {
	return []bucketing.SizeList{{
		Step:     8,
		Last:     a.limits.MaxNumBatchedTokens,
		Required: a.limits.MaxNumBatchedTokens,
		Size:     bucketing.Shape.Size,
		Buckets:  func(tokens int) bucketing.Set { return bucketing.Set{tokenBucket(tokens)} },
	}}
}

// addAbacus makes the only change that a new engine needs: a line in the one list.
func addAbacus(t *testing.T, compiles bool) {
	before := known.Engines
	t.Cleanup(func() { known.Engines = before })
	known.Engines = append(slices.Clone(before), engines.Definition{
		Name: "abacus",
		NewRules: func(limits bucketing.Limits, _ bucketing.Defaults) (bucketing.Rules, error) {
			return abacus{limits, compiles}, limits.Require("max_num_seqs", "max_num_batched_tokens")
		},
	})
}

// outputOf runs a command line in this process, and requires an exit code.
func outputOf(t *testing.T, wantCode int, line string) string {
	t.Helper()
	var stdout, stderr bytes.Buffer
	if code := execute(t.Context(), strings.Fields(line), &stdout, &stderr); code != wantCode {
		t.Fatalf("bucketwarm %s exits %d, want %d:\n%s%s", line, code, wantCode, &stdout, &stderr)
	}
	return stdout.String()
}

// engineFigures are the keys of plan, check and simulate that the test of a new engine reads.
type engineFigures struct {
	Graphs    int     `json:"graphs"`
	Misses    int     `json:"steps_without_bucket"`
	Safe      bool    `json:"safe"`
	Completed int     `json:"completed"`
	Latency   float64 `json:"mean_e2el_ms"`
}

func figuresOf(t *testing.T, wantCode int, line string) engineFigures {
	t.Helper()
	var figures engineFigures
	if err := json.Unmarshal([]byte(outputOf(t, wantCode, line+" --json")), &figures); err != nil {
		t.Fatal(err)
	}
	return figures
}

func TestANewEngineNeedsOnlyItsRulesAndOneLine(t *testing.T) {
	for name, compiles := range map[string]bool{"misses compile": true, "misses run without a graph": false} {
		t.Run(name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			addAbacus(t, compiles)
			const engine = " --engine abacus --max-num-seqs 32 --max-num-batched-tokens 512"

			own := figuresOf(t, 0, "simulate --requests 200 -o day.usage.csv"+engine)
			if own.Graphs != 64 || own.Completed != 200 || own.Misses != 0 {
				t.Errorf("on the own list: %+v", own)
			}
			planned := figuresOf(t, 0, "plan day.usage.csv --max-graphs 28 -o day.yaml")
			checked := figuresOf(t, 0, "check day.yaml")
			if !planned.Safe || planned.Graphs > 28 || planned.Misses != 0 || checked != planned {
				t.Errorf("plan gives %+v, and check %+v", planned, checked)
			}
			replayed := figuresOf(t, 0, "simulate --requests 200 --buckets day.yaml")
			if replayed.Graphs != planned.Graphs || replayed.Misses != 0 || replayed.Latency > 1.1*own.Latency {
				t.Errorf("on the plan: %+v; on the own list: %+v", replayed, own)
			}
			page := outputOf(t, 0, "report day.yaml -o -")
			for _, want := range []string{"engine <b>abacus</b>", "Safe, with", "tokens in the step", "Padding against graphs"} {
				if !strings.Contains(page, want) {
					t.Errorf("the report lacks %q", want)
				}
			}

			if err := os.WriteFile("short.yaml", []byte("buckets: {prefill: [[1, 64]]}\n"), 0o600); err != nil {
				t.Fatal(err)
			}
			if short := figuresOf(t, 1, "check short.yaml --usage day.usage.csv"); short.Safe || short.Misses == 0 {
				t.Errorf("a list that stops at 64 tokens: %+v", short)
			}
		})
	}
}
