package configfiles

import (
	"encoding/json"
	"fmt"
	"hash/crc32"
	"iter"
	"slices"
	"strconv"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/yamlfile"
)

// ownList is an engine's own list. That can have thousands of buckets, but on a grid, so it is written
// as tuples of lists and ranges, like those of the text format. Each stands for all its combinations.
type ownList struct {
	set bucketing.Set
	// settings is a checksum of the engine, version and limits that the list belongs to. It shows if a
	// person changed those and left the list. Without it, the list stands for any.
	settings yamlfile.Text
}

func ownListOf(origin Origin) ownList { return ownList{origin.OwnList, settingsChecksum(origin)} }

func settingsChecksum(origin Origin) yamlfile.Text {
	settings := Origin{Engine: origin.Engine, EngineVersion: origin.EngineVersion, Limits: origin.Limits}
	text, _ := json.Marshal(settings) // Strings and whole numbers always encode.
	return yamlfile.Text(fmt.Sprintf("x%08x", crc32.ChecksumIEEE(text)))
}

// under returns the list if it belongs to the settings of origin, and otherwise a warning.
func (l ownList) under(origin Origin) (_ bucketing.Set, warnings []string) {
	if l.settings != "" && l.settings != settingsChecksum(origin) {
		return nil, []string{"own_list is ignored, because the engine, its version or a limit was edited since"}
	}
	return l.set, nil
}

type tupleLists[Item any] struct {
	Settings yamlfile.Text       `yaml:"settings,omitempty"`
	Prefill  yamlfile.List[Item] `yaml:"prefill,omitempty"`
	Decode   yamlfile.List[Item] `yaml:"decode,omitempty"`
}

func (l ownList) IsZero() bool { return len(l.set) == 0 }

func (l *ownList) UnmarshalYAML(decode yamlfile.Decoder) error {
	var lists tupleLists[tupleItem]
	if err := yamlfile.Mapping(decode, &lists, nil); err != nil {
		return err
	}
	l.settings = lists.Settings
	var tuples tupleReader
	var length int
	for phase, items := range [...][]tupleItem{bucketing.Prefill: lists.Prefill, bucketing.Decode: lists.Decode} {
		for _, item := range items {
			// Aliases can repeat a long tuple many times in little space.
			length += len(item.text)
			if length > yamlfile.MaxBytes {
				return yamlfile.Errorf(item.node, "is longer than the limit of %d MiB", yamlfile.MaxBytes>>20)
			}
			buckets, err := tuples.expand(bucketing.Phase(phase), string(item.text))
			if err != nil {
				return yamlfile.Blame(item.node, err)
			}
			l.set = append(l.set, buckets...)
		}
	}
	if l.set != nil {
		l.set = bucketing.NewSet(l.set...)
	}
	return nil
}

// tupleItem is one tuple, with its place for errors.
type tupleItem struct {
	node *yaml.Node
	text yamlfile.Text
}

func (t *tupleItem) UnmarshalYAML(node *yaml.Node) error {
	t.node = node
	return t.text.UnmarshalYAML(node)
}

func (l ownList) MarshalYAML() (any, error) {
	set := bucketing.NewSet(l.set...)
	return tupleLists[string]{
		Settings: l.settings,
		Prefill:  compactTuples(set.Phase(bucketing.Prefill)),
		Decode:   compactTuples(set.Phase(bucketing.Decode)),
	}, nil
}

// compactTuples writes the buckets of one phase in few tuples. Queries with the same blocks share a
// tuple, and then so do batches with the same queries and blocks.
func compactTuples(buckets bucketing.Set) []string {
	var batches grouping
	for batch, ofBatch := range runsOf(buckets, func(s bucketing.Shape) int { return s.Batch }) {
		var queries grouping
		for query, ofQuery := range runsOf(ofBatch, func(s bucketing.Shape) int { return s.Query }) {
			blocks := make([]int, len(ofQuery))
			for i, bucket := range ofQuery {
				blocks[i] = bucket.Blocks
			}
			for _, field := range tupleFields(blocks) {
				queries.add(query, field)
			}
		}
		for _, rest := range queries.join() {
			batches.add(batch, rest)
		}
	}
	tuples := batches.join()
	for i, fields := range tuples {
		tuples[i] = "(" + fields + ")"
	}
	return tuples
}

// runsOf yields each stretch of buckets that have the same size.
func runsOf(buckets bucketing.Set, sizeOf func(bucketing.Shape) int) iter.Seq2[int, bucketing.Set] {
	return func(yield func(int, bucketing.Set) bool) {
		for start, end := 0, 0; start < len(buckets); start = end {
			size := sizeOf(buckets[start])
			for end < len(buckets) && sizeOf(buckets[end]) == size {
				end++
			}
			if !yield(size, buckets[start:end]) {
				return
			}
		}
	}
}

// grouping gathers the sizes of one field of a tuple by the text of the fields that follow it.
type grouping struct {
	order []string
	sizes map[string][]int
}

func (g *grouping) add(size int, rest string) {
	if g.sizes == nil {
		g.sizes = map[string][]int{}
	}
	if g.sizes[rest] == nil {
		g.order = append(g.order, rest)
	}
	g.sizes[rest] = append(g.sizes[rest], size)
}

// join puts each group's sizes in front of its text.
func (g *grouping) join() []string {
	var joined []string
	for _, rest := range g.order {
		for _, field := range tupleFields(g.sizes[rest]) {
			joined = append(joined, field+", "+rest)
		}
	}
	return joined
}

// tupleFields writes rising sizes as ranges, where they are evenly spaced, and one list of the rest.
func tupleFields(sizes []int) []string {
	// Fewer sizes than this are shorter in the list than on a line of their own.
	const shortestRange = 8

	var fields, listed []string
	for len(sizes) > 0 {
		even := min(2, len(sizes))
		for even < min(len(sizes), maxRangeValues) && sizes[even]-sizes[even-1] == sizes[1]-sizes[0] {
			even++
		}
		if even < shortestRange {
			listed = append(listed, strconv.Itoa(sizes[0]))
			sizes = sizes[1:]
			continue
		}
		fields = append(fields, fmt.Sprintf("range(%d, %d, %d)", sizes[0], sizes[even-1]+1, sizes[1]-sizes[0]))
		sizes = sizes[even:]
	}
	if len(listed) > 1 {
		listed = []string{"[" + strings.Join(listed, ", ") + "]"}
	}
	return slices.Concat(listed, fields)
}
