package warmup_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/warmup"
)

type (
	shape = bucketing.Shape
	cache = warmup.Cache[string, answer]
)

var (
	prefill = bucketing.PrefillShape
	decode  = bucketing.DecodeShape
	rules   = defaultRules()
)

// largestFirst is a small set, in order of falling reference cost.
var largestFirst = []shape{
	prefill(1, 2048, 0), prefill(1, 1024, 0), prefill(1, 512, 0), decode(128, 1024), decode(128, 512),
	decode(8, 512), prefill(1, 128, 0), decode(8, 128),
}

func defaultRules() *builtin.Rules {
	rules, err := builtin.New(bucketing.Limits{}, bucketing.Defaults{})
	if err != nil {
		panic(err)
	}
	return rules
}

// card is a made-up device. Its graphs answer with their bucket and the card's name. Its times are
// meant for the fake clock of testing/synctest.
type card struct {
	name        string
	total       int64 // bytes; 0 means that the card cannot tell its memory
	concurrency int
	compileTime time.Duration
	runTime     time.Duration
	size        func(shape) int64 // nil means 100 bytes
	hidesSizes  bool
	fail        func(shape) error // of a compile

	mu       sync.Mutex
	compiled []shape
	warmed   []shape // the buckets that ran on padding, in order
	used     int64
	running  int
	// overlapped means that two runs were in progress at once.
	overlapped bool
}

type answer struct {
	card   string
	bucket shape
}

// failingStep is the input on which every graph of a card fails.
const failingStep = "fail"

func (c *card) Info() device.Info { return device.Info{Name: c.name, Concurrency: c.concurrency} }

func (c *card) Memory() device.Memory {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.total == 0 {
		return device.Memory{}
	}
	return device.Memory{TotalBytes: c.total, FreeBytes: c.total - c.used}
}

func (c *card) Compile(_ context.Context, bucket shape) (device.Graph[string, answer], error) {
	time.Sleep(c.compileTime)
	if c.fail != nil {
		if err := c.fail(bucket); err != nil {
			return nil, err
		}
	}
	g := &cardGraph{card: c, bucket: bucket, size: 100}
	if c.size != nil {
		g.size = c.size(bucket)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.compiled = append(c.compiled, bucket)
	c.used += g.size
	return g, nil
}

// warmedSoFar may be called while the card is at work.
func (c *card) warmedSoFar() []shape {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.warmed)
}

type cardGraph struct {
	*card
	bucket shape
	size   int64
	freed  bool
}

func (g *cardGraph) Run(_ context.Context, in string) (answer, error) {
	g.mu.Lock()
	g.running++
	g.overlapped = g.overlapped || g.running > 1
	g.mu.Unlock()

	time.Sleep(g.runTime)

	g.mu.Lock()
	defer g.mu.Unlock()
	g.running--
	switch {
	case g.freed:
		panic("a freed graph ran")
	case in == failingStep:
		return answer{}, errBroken
	case in == "":
		g.warmed = append(g.warmed, g.bucket)
	}
	return answer{g.name, g.bucket}, nil
}

func (g *cardGraph) Bytes() int64 {
	if g.hidesSizes {
		return 0
	}
	return g.size
}

func (g *cardGraph) Free() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.used -= g.size
	g.freed = true
	return nil
}

var errBroken = errors.New("broken")

func newCache(buckets []shape, log zerolog.Logger, cards ...*card) *cache {
	var ranks []device.Backend[string, answer]
	for _, c := range cards {
		ranks = append(ranks, c)
	}
	return warmup.New(rules, bucketing.NewSet(buckets...), log, ranks...)
}

// fataler is what the helpers need of a test or a property.
type fataler interface {
	Context() context.Context
	Helper()
	Fatalf(format string, args ...any)
}

func mustWarm(t fataler, c *cache, options warmup.Options) {
	t.Helper()
	if err := c.Warm(t.Context(), options); err != nil {
		t.Fatalf("warm: %v", err)
	}
}

// mustRun runs a pass, and returns the bucket that it ran in.
func mustRun(t fataler, c *cache, pass shape) shape {
	t.Helper()
	got, err := c.Run(t.Context(), pass, "step")
	if err != nil {
		t.Fatalf("run %v: %v", pass, err)
	}
	return got.bucket
}

func warmCache(t *testing.T, buckets []shape, budget warmup.Budget, cards ...*card) *cache {
	t.Helper()
	c := newCache(buckets, zerolog.Nop(), cards...)
	mustWarm(t, c, warmup.Options{Budget: budget})
	return c
}
