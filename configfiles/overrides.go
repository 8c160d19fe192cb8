package configfiles

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// phaseVariables are VLLM_<phase>_{BS,SEQ,QUERY,CTX,BLOCK}_BUCKET_{MIN,STEP,MAX}.
type phaseVariables struct{ BS, Seq, Query, Ctx, Block rangeVariables }

type rangeVariables struct {
	Bucket struct{ Min, Step, Max wholeVariable }
}

// rangeValue is one of those variables.
type rangeValue struct {
	name     string
	part     string // MIN, STEP or MAX
	variable *wholeVariable
	// target is the value that it overrides. It is nil where the phase has no such dimension.
	target **int
}

// rangeValues lists the range variables of v, with their targets in d.
func (v *variables) rangeValues(d *bucketing.Defaults) []rangeValue {
	var values []rangeValue
	add := func(name string, r *rangeVariables, target *bucketing.Override) {
		var targets [3]**int
		if target != nil {
			targets = [3]**int{&target.Min, &target.Step, &target.Max}
		}
		prefix := "VLLM_" + name + "_BUCKET_"
		values = append(values,
			rangeValue{prefix + "MIN", "MIN", &r.Bucket.Min, targets[0]},
			rangeValue{prefix + "STEP", "STEP", &r.Bucket.Step, targets[1]},
			rangeValue{prefix + "MAX", "MAX", &r.Bucket.Max, targets[2]})
	}
	add("PROMPT_BS", &v.Prompt.BS, &d.PromptBatch)
	add("PROMPT_QUERY", &v.Prompt.Query, &d.PromptQuery)
	add("PROMPT_SEQ", &v.Prompt.Seq, &d.PromptQuery) // This older name yields to the one above.
	add("PROMPT_CTX", &v.Prompt.Ctx, &d.PromptContext)
	add("PROMPT_BLOCK", &v.Prompt.Block, nil)
	add("DECODE_BS", &v.Decode.BS, &d.DecodeBatch)
	add("DECODE_BLOCK", &v.Decode.Block, &d.DecodeBlocks)
	add("DECODE_QUERY", &v.Decode.Query, nil)
	add("DECODE_SEQ", &v.Decode.Seq, nil)
	add("DECODE_CTX", &v.Decode.Ctx, nil)
	return values
}

// override is a range variable that is set.
type override struct {
	name string
	// useless says why it has no effect in any case, if so.
	useless string
}

// override puts the range variables that are set into d, and lists them.
func (v *variables) override(d *bucketing.Defaults) []override {
	var overrides []override
	for _, r := range v.rangeValues(d) {
		if !r.variable.set {
			continue
		}
		o := override{name: r.name}
		switch {
		case r.target == nil:
			o.useless = "prompts have the ranges BS, QUERY and CTX, and decodes BS and BLOCK"
		case *r.target != nil:
			o.useless = "VLLM_PROMPT_QUERY_BUCKET_" + r.part + " is set too"
		default:
			*r.target = new(r.variable.value)
		}
		overrides = append(overrides, o)
	}
	return overrides
}

// ListVariables gives the strategy and the range overrides of e, which shape an estimated own list, as
// sorted NAME=value. It is nil if there are none.
func (e Env) ListVariables() []string {
	var entries []string
	if e.Defaults.Strategy != "" {
		entries = append(entries, "VLLM_BUCKETING_STRATEGY="+string(e.Defaults.Strategy))
	}
	for _, r := range new(variables).rangeValues(&e.Defaults) {
		if r.target != nil && *r.target != nil {
			entries = append(entries, r.name+"="+strconv.Itoa(**r.target))
			*r.target = nil // An older name for the same value is left out.
		}
	}
	slices.Sort(entries)
	return entries
}

// validateListVariable refuses a NAME=value that [Env.ListVariables] could not have given.
func validateListVariable(entry string) error {
	env, err := ParseEnv([]string{entry})
	if err == nil && env.ListVariables() == nil {
		return fmt.Errorf("%s is not NAME=value for the strategy or a range", table.Quote(entry))
	}
	return err
}

// Buckets returns the buckets that file stands for: those that it lists, or else its ranges with
// the overrides of e, expanded under limits. Unknown limits are taken from the file. Under
// contiguous attention, the buckets that span the file's whole cache span that of limits.
func (e Env) Buckets(file File, limits bucketing.Limits) (bucketing.Set, error) {
	if !file.FromRanges {
		return file.movedTo(limits, file.Buckets), nil
	}
	d, r := e.Defaults, file.Ranges
	buckets, err := bucketing.Ranges{
		PromptBatch:  d.PromptBatch.Apply(r.PromptBatch),
		PromptQuery:  d.PromptQuery.Apply(r.PromptQuery),
		DecodeBatch:  d.DecodeBatch.Apply(r.DecodeBatch),
		DecodeBlocks: d.DecodeBlocks.Apply(r.DecodeBlocks),
	}.Buckets(limits.Or(file.Limits))
	if err != nil {
		return nil, fmt.Errorf("bucket_cfg with the VLLM_*_BUCKET_* overrides: %w", err)
	}
	return buckets, nil
}

// movedTo fits some of f's buckets to the cache of limits. Under contiguous attention a decode can
// need every block of the cache, whose size varies from start to start.
func (f File) movedTo(limits bucketing.Limits, buckets bucketing.Set) bucketing.Set {
	from, to := f.Limits.KVBlocks, limits.KVBlocks
	if !limits.ContiguousPA || from == 0 || to == 0 || from == to || buckets == nil {
		return buckets
	}
	moved := slices.Clone(buckets)
	for i, bucket := range moved {
		if bucket.Phase == bucketing.Decode && bucket.Blocks == from {
			moved[i].Blocks = to
		}
	}
	return bucketing.NewSet(moved...)
}

// Ignored returns a line to log for each range override that does not change which buckets are
// warmed. loaded is the file in force, or nil for the default buckets.
func (e Env) Ignored(loaded *File) []string {
	var lines []string
	for _, o := range e.overrides {
		if reason := e.whyIgnored(o, loaded); reason != "" {
			lines = append(lines, o.name+" has no effect: "+reason)
		}
	}
	return lines
}

func (e Env) whyIgnored(o override, loaded *File) string {
	exponential := cmp.Or(e.Defaults.Strategy, bucketing.Exponential) == bucketing.Exponential
	switch {
	case o.useless != "":
		return o.useless
	case loaded != nil && !loaded.FromRanges:
		return "the bucket file lists its buckets"
	case loaded != nil && strings.HasPrefix(o.name, "VLLM_PROMPT_CTX_"):
		return "bucket_cfg has no range for context"
	case o.name == "VLLM_PROMPT_CTX_BUCKET_MAX":
		return "" // Under any strategy it bounds the longest context of a long model.
	case loaded == nil && exponential:
		return "the exp strategy takes no ranges; set VLLM_BUCKETING_STRATEGY to lin or pad"
	}
	return ""
}
