package configfiles

import (
	"errors"
	"fmt"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// maxRangeValues is the limit on one range() of the engine whose format this is.
const maxRangeValues = 10_000

// decodeTuples reads the format of VLLM_BUCKETING_FROM_FILE: on each line a Python tuple
// (batch, query, blocks) of numbers, lists and ranges, which stands for all their combinations.
func decodeTuples(name string, text []byte) (bucketing.Set, error) {
	var tuples tupleReader
	var all []bucketing.Shape
	number := 0
	for line := range strings.Lines(string(text)) {
		number++
		buckets, err := tuples.line(line)
		if err != nil {
			return nil, &table.Error{File: name, Line: number, Err: err}
		}
		all = append(all, buckets...)
	}
	return bucketing.NewSet(all...), nil
}

// tupleReader expands the tuples of one file.
type tupleReader struct {
	// expanded bounds the work. It also counts a line that an empty list brings to nothing.
	expanded int
}

// line returns the buckets on a line of the text format, where a query of 1 means decode.
func (r *tupleReader) line(line string) ([]bucketing.Shape, error) {
	if len(line) > table.MaxLineBytes {
		return nil, fmt.Errorf("the line is longer than the limit of %d MiB", table.MaxLineBytes>>20)
	}
	line, _, _ = strings.Cut(line, "#")
	line = strings.TrimSpace(line)
	if line == "" {
		return nil, nil
	}
	buckets, err := r.expand(bucketing.Prefill, line)
	for i := range buckets {
		if buckets[i].Query == 1 {
			buckets[i].Phase = bucketing.Decode
		}
	}
	return buckets, err
}

func (r *tupleReader) expand(phase bucketing.Phase, tuple string) ([]bucketing.Shape, error) {
	parser := tupleParser{rest: tuple}
	fields := parser.tuple()
	if parser.err != nil {
		return nil, parser.err
	}
	r.expanded += max(1, len(fields[0])) * max(1, len(fields[1])) * max(1, len(fields[2]))
	if r.expanded > bucketing.MaxBuckets {
		return nil, errTooManyBuckets
	}
	return bucketing.Product(phase, fields[0], fields[1], fields[2])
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
	p.take(",")
	if enclosed {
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
		values = append(values, p.number())
		if !p.take(",") {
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
	p.expect(")")
	if step == 0 {
		p.fail(errors.New("the step of a range cannot be 0"))
	}
	for value := start; p.err == nil && (step > 0 && value < stop || step < 0 && value > stop); value += step {
		values = append(values, value)
		if len(values) > maxRangeValues {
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

func encodeTuples(buckets bucketing.Set) ([]byte, error) {
	var text []byte
	for _, bucket := range buckets {
		if bucket.Phase == bucketing.Prefill && bucket.Query == 1 {
			return nil, fmt.Errorf(
				"this format would turn %v into a decode bucket, as its query is 1: use .yaml or .csv", bucket)
		}
		text = fmt.Appendf(text, "(%d, %d, %d)\n", bucket.Batch, bucket.Query, bucket.Blocks)
	}
	return text, nil
}

// amendTuples keeps each old line whose buckets all stay, and any comment. The new buckets follow.
func amendTuples(old []byte, buckets bucketing.Set) ([]byte, error) {
	var tuples tupleReader
	var text []byte
	var kept []bucketing.Shape
	for line := range strings.Lines(string(old)) {
		onLine, err := tuples.line(line)
		if err != nil {
			return nil, err
		}
		line = strings.TrimRight(line, "\r\n")
		if len(bucketing.Set(onLine).Without(buckets)) == 0 {
			text = fmt.Appendln(text, line)
			kept = append(kept, onLine...)
		} else if comment := strings.IndexByte(line, '#'); comment >= 0 {
			text = fmt.Appendln(text, line[comment:])
		}
	}
	added, err := encodeTuples(buckets.Without(bucketing.NewSet(kept...)))
	return append(text, added...), err
}
