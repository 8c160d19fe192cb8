package configfiles

import (
	"errors"
	"fmt"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// maxRangeValues is vllm-gaudi's own limit on one range().
const maxRangeValues = 10_000

// readTuples reads the format of VLLM_BUCKETING_FROM_FILE: on each line a Python tuple
// (batch, query, blocks) of numbers, lists and ranges, which stands for all their combinations.
func readTuples(path string) (File, error) {
	text, err := table.ReadText(path, maxBucketBytes)
	if err != nil {
		return File{}, err
	}
	var file tupleFile
	number := 0
	for line := range strings.Lines(string(text)) {
		number++
		if err := file.add(line); err != nil {
			return File{}, &table.Error{File: path, Line: number, Err: err}
		}
	}
	return File{Buckets: bucketing.NewSet(file.buckets...)}, nil
}

type tupleFile struct {
	buckets []bucketing.Shape
	// expanded bounds the work. It also counts a line that an empty list brings to nothing.
	expanded int
}

func (f *tupleFile) add(line string) error {
	if len(line) > table.MaxLineBytes {
		return fmt.Errorf("the line is longer than the limit of %d MiB", table.MaxLineBytes>>20)
	}
	line, _, _ = strings.Cut(line, "#")
	p := tupleParser{rest: strings.TrimSpace(line)}
	if p.rest == "" {
		return nil
	}
	fields := p.tuple()
	if p.err != nil {
		return p.err
	}
	if f.expanded += max(1, len(fields[0])) * max(1, len(fields[1])) * max(1, len(fields[2])); f.expanded > bucketing.MaxBuckets {
		return errTooManyBuckets
	}
	shapes, err := bucketing.Product(bucketing.Prefill, fields[0], fields[1], fields[2])
	for _, bucket := range shapes {
		if bucket.Query == 1 {
			bucket.Phase = bucketing.Decode
		}
		f.buckets = append(f.buckets, bucket)
	}
	return err
}

// tupleParser reads one line. Its first error sticks.
type tupleParser struct {
	rest string
	err  error
}

func (p *tupleParser) take(token string) (found bool) {
	p.rest, found = strings.CutPrefix(strings.TrimSpace(p.rest), token)
	return found
}

func (p *tupleParser) expect(token string) {
	if !p.take(token) {
		p.want(fmt.Sprintf("%q", token))
	}
}

func (p *tupleParser) want(what string) {
	found := "the end of the line"
	if p.rest != "" {
		found = table.Quote(p.rest)
	}
	p.fail(fmt.Errorf("want %s, found %s: a line has the form (batch, query, blocks), or starts with #", what, found))
}

func (p *tupleParser) fail(err error) {
	if p.err == nil {
		p.err = err
	}
}

func (p *tupleParser) tuple() (fields [3][]int) {
	enclosed := p.take("(")
	for i := range fields {
		if i > 0 {
			p.expect(",")
		}
		fields[i] = p.field()
	}
	if p.take(","); enclosed {
		p.expect(")")
	}
	if p.rest != "" {
		p.want("the end of the line")
	}
	return fields
}

func (p *tupleParser) field() []int {
	if p.take("range(") {
		return p.span()
	}
	if !p.take("[") {
		return []int{p.number()}
	}
	var values []int
	for p.err == nil && !p.take("]") {
		if values = append(values, p.number()); !p.take(",") {
			p.expect("]")
			break
		}
	}
	return values
}

// span reads the rest of range(start, stop) or range(start, stop, step).
func (p *tupleParser) span() (values []int) {
	start, step := p.signed(), 1
	p.expect(",")
	stop := p.signed()
	if p.take(",") {
		step = p.signed()
	}
	if p.expect(")"); step == 0 {
		p.fail(errors.New("the step of a range cannot be 0"))
	}
	for value := start; p.err == nil && (step > 0 && value < stop || step < 0 && value > stop); value += step {
		if values = append(values, value); len(values) > maxRangeValues {
			p.fail(fmt.Errorf("a range has more than the engine's limit of %d values", maxRangeValues))
		}
	}
	return values
}

func (p *tupleParser) signed() int {
	if p.take("-") {
		return -p.number()
	}
	return p.number()
}

// number reads a whole number, which may be in quotes.
func (p *tupleParser) number() int {
	p.rest = strings.TrimSpace(p.rest)
	end := strings.IndexAny(p.rest, ",()[] \t")
	if end < 0 {
		end = len(p.rest)
	}
	word := p.rest[:end]
	if len(word) > 2 && (word[0] == '"' || word[0] == '\'') && word[end-1] == word[0] {
		word = word[1 : end-1]
	}
	if word == "" || word[0] > '9' {
		p.want("a number")
		return 0
	}
	n, err := table.ParseWhole(word)
	p.fail(err)
	p.rest = p.rest[end:]
	return n
}

func encodeTuples(file File) ([]byte, error) {
	var text []byte
	for _, bucket := range file.Buckets {
		if bucket.Phase == bucketing.Prefill && bucket.Query == 1 {
			return nil, fmt.Errorf("this format would turn %v into a decode bucket, as its query is 1: use .yaml or .csv", bucket)
		}
		text = fmt.Appendf(text, "(%d, %d, %d)\n", bucket.Batch, bucket.Query, bucket.Blocks)
	}
	return text, nil
}
