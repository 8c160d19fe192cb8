package main

import (
	"fmt"
	"io"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
)

// A verdict is what plan and check say of one set. Without usage, its padding is 0 of 0 steps.
type verdict struct {
	bucketing.Evaluation
	bucketing.Safety
	PrefillGraphs int     `json:"prefill_graphs"`
	DecodeGraphs  int     `json:"decode_graphs"`
	WarmupSeconds float64 `json:"warmup_seconds,omitzero"`
	MemoryBytes   float64 `json:"graph_memory_bytes,omitzero"`
}

func judge(rules bucketing.Rules, cost *bucketing.CostModel, buckets bucketing.Set, usage bucketing.Usage) verdict {
	loaded, _ := rules.Load(buckets)
	return verdict{
		Evaluation:    bucketing.Evaluate(rules, cost, buckets, usage),
		Safety:        bucketing.Check(rules, cost, buckets),
		PrefillGraphs: len(loaded.Phase(bucketing.Prefill)),
		DecodeGraphs:  len(loaded.Phase(bucketing.Decode)),
		WarmupSeconds: cost.CompileSeconds(loaded...),
		MemoryBytes:   cost.MemoryBytes(loaded...),
	}
}

// A comparison is a set beside the engine's default.
type comparison struct {
	verdict
	Default    verdict          `json:"default"`
	Engine     string           `json:"engine"`
	Limits     bucketing.Limits `json:"limits"`
	Cost       string           `json:"cost_model"`
	EngineArgs []string         `json:"engine_args"`
}

// compareWithDefault judges buckets, which are or will be in the file at path.
func compareWithDefault(rules bucketing.Rules, cost *bucketing.CostModel, buckets bucketing.Set, usage bucketing.Usage, path string) comparison {
	return comparison{
		verdict:    judge(rules, cost, buckets, usage),
		Default:    judge(rules, cost, rules.Default(), usage),
		Engine:     rules.Engine(),
		Limits:     rules.Limits(),
		Cost:       cost.Name,
		EngineArgs: append([]string{}, known.Args(rules, buckets, path)...),
	}
}

// writeTable writes the two sets as columns, the first headed name.
func (c comparison) writeTable(w io.Writer, name string) {
	fmt.Fprintf(w, "\t%s\t%s default\n", name, c.Engine)
	row := func(label string, value func(verdict) string) {
		fmt.Fprintf(w, "%s\t%s\t%s\n", label, value(c.verdict), value(c.Default))
	}
	row("graphs", func(v verdict) string {
		return fmt.Sprintf("%d (%d prefill, %d decode)", v.Graphs, v.PrefillGraphs, v.DecodeGraphs)
	})
	if c.Steps > 0 {
		row("padding", func(v verdict) string { return fmt.Sprintf("%.1f%%", v.PaddingPct) })
		row("steps without a bucket", func(v verdict) string { return fmt.Sprintf("%d of %d", v.Misses, v.Steps) })
	}
	row("every shape covered", func(v verdict) string { return yesOrNo(v.Covered) })
	row("worst slowdown", func(v verdict) string { return fmt.Sprintf("%.2fx", v.WorstSlowdown) })
	if c.WarmupSeconds > 0 {
		row("warmup", func(v verdict) string {
			return time.Duration(v.WarmupSeconds * float64(time.Second)).Round(100 * time.Millisecond).String()
		})
	}
	if c.MemoryBytes > 0 {
		row("graph memory", func(v verdict) string { return humanize.IBytes(uint64(v.MemoryBytes)) })
	}
}

func yesOrNo(yes bool) string {
	if yes {
		return "yes"
	}
	return "no"
}
