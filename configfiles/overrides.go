package configfiles

import (
	"fmt"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// phaseVariables are VLLM_<phase>_{BS,SEQ,QUERY,CTX,BLOCK}_BUCKET_{MIN,STEP,MAX}.
type phaseVariables struct{ BS, Seq, Query, Ctx, Block rangeVariables }

type rangeVariables struct {
	Bucket struct{ Min, Step, Max string }
}

// override is a range variable that is set.
type override struct {
	name string
	// futile says why it has no effect in any case, if so.
	futile string
	// context marks the one range that bucket_cfg lacks.
	context bool
}

func (e *Env) parseOverrides(faults *[]error, v variables) {
	d := &e.Defaults
	for _, r := range []struct {
		name   string
		text   rangeVariables
		target *bucketing.Override // nil where the phase has no such dimension
	}{
		{"PROMPT_BS", v.Prompt.BS, &d.PromptBatch},
		{"PROMPT_QUERY", v.Prompt.Query, &d.PromptQuery},
		{"PROMPT_SEQ", v.Prompt.Seq, &d.PromptQuery}, // the older name, which yields to the newer
		{"PROMPT_CTX", v.Prompt.Ctx, &d.PromptContext},
		{"PROMPT_BLOCK", v.Prompt.Block, nil},
		{"DECODE_BS", v.Decode.BS, &d.DecodeBatch},
		{"DECODE_BLOCK", v.Decode.Block, &d.DecodeBlocks},
		{"DECODE_QUERY", v.Decode.Query, nil},
		{"DECODE_SEQ", v.Decode.Seq, nil},
		{"DECODE_CTX", v.Decode.Ctx, nil},
	} {
		set := func(part, text string, field func(*bucketing.Override) **int) {
			o := override{name: "VLLM_" + r.name + "_BUCKET_" + part, context: r.target == &d.PromptContext}
			switch value := setting(faults, o.name, text, -1, table.ParseWhole); {
			case value < 0:
				return
			case r.target == nil:
				o.futile = "prompts have the ranges BS, QUERY and CTX, and decodes BS and BLOCK"
			case *field(r.target) != nil:
				o.futile = "VLLM_PROMPT_QUERY_BUCKET_" + part + " is set too"
			default:
				*field(r.target) = &value
			}
			e.overrides = append(e.overrides, o)
		}
		set("MIN", r.text.Bucket.Min, func(o *bucketing.Override) **int { return &o.Min })
		set("STEP", r.text.Bucket.Step, func(o *bucketing.Override) **int { return &o.Step })
		set("MAX", r.text.Bucket.Max, func(o *bucketing.Override) **int { return &o.Max })
	}
}

// Buckets returns the buckets that file stands for: those that it lists, or else its ranges with
// the overrides of e, expanded under limits. Unknown limits are taken from the file.
func (e Env) Buckets(file File, limits bucketing.Limits) (bucketing.Set, error) {
	if !file.FromRanges {
		return file.Buckets, nil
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

// Ignored returns a line to log for each range override that does not change which buckets are
// warmed. loaded is the file in force, or nil for the default buckets.
func (e Env) Ignored(loaded *File) []string {
	var lines []string
	for _, o := range e.overrides {
		reason := o.futile
		switch strategy := e.Defaults.Strategy; {
		case reason != "":
		case loaded != nil && !loaded.FromRanges:
			reason = "the bucket file lists its buckets"
		case loaded != nil && o.context:
			reason = "bucket_cfg has no range for context"
		case loaded == nil && (strategy == "" || strategy == bucketing.Exponential):
			reason = "the exp strategy takes no ranges; set VLLM_BUCKETING_STRATEGY to lin or pad"
			if o.name == "VLLM_PROMPT_CTX_BUCKET_MAX" {
				continue // under any strategy it bounds the longest context of a long model
			}
		default:
			continue
		}
		lines = append(lines, o.name+" has no effect: "+reason)
	}
	return lines
}
