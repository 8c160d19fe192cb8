package configfiles

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
	"github.com/bucketwarm/bucketwarm/internal/files/yamlfile"
)

// bucketDocument is a YAML bucket file, or the origin file of a CSV or text one. What people read
// comes first, and the long lists that only programs read come last.
type bucketDocument struct {
	originKeys  `yaml:",inline"`
	Planned     yamlSwitch                  `yaml:"planned,omitempty"`
	MaxSlowdown slowdownBound               `yaml:"max_slowdown,omitempty"`
	Variables   yamlfile.List[listVariable] `yaml:"variables,omitempty"`
	Ranges      rangeKeys                   `yaml:"bucket_cfg,omitempty"`
	Buckets     bucketLists                 `yaml:"buckets,omitempty"`
	ForSafety   bucketLists                 `yaml:"added_for_safety,omitempty,flow"`
	Cost        *costSection                `yaml:"cost,omitempty"`
	OwnList     ownList                     `yaml:"own_list,omitempty"`
	tableKeys   `yaml:",inline"`
	Checksum    yamlfile.Text `yaml:"checksum,omitempty"`
}

// documentOf has all of file but its buckets.
func documentOf(file File) bucketDocument {
	document := bucketDocument{
		originKeys:  originKeysOf(file.Origin),
		Planned:     yamlSwitch(file.Planned),
		MaxSlowdown: slowdownBound(file.Criteria.MaxSlowdown),
		Ranges:      rangeKeysOf(file.Ranges),
		ForSafety:   bucketLists{bucketing.NewSet(file.ForSafety...)},
		OwnList:     ownListOf(file.Origin),
	}
	for _, entry := range file.Variables {
		document.Variables = append(document.Variables, listVariable(entry))
	}
	if file.Criteria.Cost != nil {
		document.Cost = &costSection{costKeysOf(file.Criteria.Cost)}
	}
	return document
}

func (d bucketDocument) file() File {
	file := File{
		Origin:    d.origin(),
		Ranges:    d.Ranges.ranges(),
		Buckets:   d.Buckets.set,
		Planned:   bool(d.Planned),
		ForSafety: d.ForSafety.set,
		Criteria:  bucketing.Criteria{MaxSlowdown: float64(d.MaxSlowdown)},
	}
	file.OwnList, file.Warnings = d.OwnList.under(file.Origin)
	for _, entry := range d.Variables {
		file.Variables = append(file.Variables, string(entry))
	}
	if d.Cost != nil {
		file.Criteria.Cost = d.Cost.model(file.Limits.BlockSize)
	}
	return file
}

// originKeys start every document that has an origin.
type originKeys struct {
	Version       yamlfile.Whole `yaml:"version"`
	Engine        yamlfile.Text  `yaml:"engine,omitempty"`
	EngineVersion yamlfile.Text  `yaml:"engine_version,omitempty"`
	Model         yamlfile.Text  `yaml:"model,omitempty"`
	Device        yamlfile.Text  `yaml:"device,omitempty"`
	Limits        limitKeys      `yaml:"limits,omitempty"`
}

func originKeysOf(o Origin) originKeys {
	return originKeys{
		Version:       yamlfile.Version,
		Engine:        yamlfile.Text(o.Engine),
		EngineVersion: yamlfile.Text(o.EngineVersion),
		Model:         yamlfile.Text(o.Model),
		Device:        yamlfile.Text(o.Device),
		Limits:        limitKeys{o.Limits},
	}
}

func (k originKeys) origin() Origin {
	return Origin{
		Engine:        string(k.Engine),
		EngineVersion: string(k.EngineVersion),
		Model:         string(k.Model),
		Device:        string(k.Device),
		Limits:        k.Limits.Limits,
	}
}

// limitKeys takes its keys from [bucketing.Limits.Fields], so that a new limit needs no change here.
type limitKeys struct{ Limits bucketing.Limits }

// The limits that are not whole numbers.
const (
	contiguousKey = "contiguous_pa"
	graphModeKey  = "graph_mode"
)

func (k *limitKeys) UnmarshalYAML(node *yaml.Node) error {
	if _, err := yamlfile.FoldKeys(node); err != nil {
		return err
	}
	if err := yamlfile.Entries(node, k.set); err != nil {
		return err
	}
	return yamlfile.Blame(node, k.Limits.Validate())
}

func (k *limitKeys) set(key, value *yaml.Node) (err error) {
	if key.Value == contiguousKey {
		k.Limits.ContiguousPA, err = yamlfile.Scalar(value, parseSwitch)
		return err
	}
	if key.Value == graphModeKey {
		k.Limits.GraphMode, err = yamlfile.Scalar(value, func(text string) (bucketing.GraphMode, error) {
			return bucketing.GraphMode(strings.ToLower(text)), nil
		})
		return err
	}
	known := []string{contiguousKey, graphModeKey}
	for _, field := range k.Limits.Fields() {
		if field.Name == key.Value {
			*field.Value, err = yamlfile.Scalar(value, table.ParseWhole)
			return err
		}
		known = append(known, field.Name)
	}
	return yamlfile.UnknownKey(key, known)
}

func (k limitKeys) MarshalYAML() (any, error) {
	node := &yaml.Node{Kind: yaml.MappingNode, Style: yaml.FlowStyle}
	for _, field := range k.Limits.Fields() {
		if *field.Value != 0 {
			node.Content = append(node.Content, yamlfile.Plain(field.Name), yamlfile.Plain(strconv.Itoa(*field.Value)))
		}
	}
	if k.Limits.ContiguousPA {
		node.Content = append(node.Content, yamlfile.Plain(contiguousKey), yamlfile.Plain("true"))
	}
	if k.Limits.GraphMode != "" {
		node.Content = append(node.Content, yamlfile.Plain(graphModeKey), yamlfile.Plain(string(k.Limits.GraphMode)))
	}
	return node, nil
}

// listVariable is one of [File.Variables].
type listVariable string

func (v *listVariable) UnmarshalYAML(node *yaml.Node) error {
	*v = listVariable(node.Value)
	return yamlfile.Blame(node, validateListVariable(node.Value))
}

type yamlSwitch bool

func (s *yamlSwitch) UnmarshalYAML(node *yaml.Node) error {
	on, err := yamlfile.Scalar(node, parseSwitch)
	*s = yamlSwitch(on)
	return err
}

// slowdownBound is [bucketing.Criteria.MaxSlowdown]. No bound at all is written as YAML's infinity.
type slowdownBound float64

func (b *slowdownBound) UnmarshalYAML(node *yaml.Node) error {
	if node.Value == ".inf" {
		*b = slowdownBound(math.Inf(1))
		return nil
	}
	bound, err := yamlfile.Scalar(node, table.ParseFloat)
	if err != nil {
		return err
	}
	*b = slowdownBound(bound)
	return yamlfile.Blame(node, b.validate())
}

func (b slowdownBound) validate() error {
	if b >= 1 {
		return nil
	}
	return fmt.Errorf("%g is not 1 or more", b)
}

// rangeKeys is bucket_cfg. It has all four ranges or none.
type rangeKeys struct {
	PromptBatch  span `yaml:"prompt_bs_bucket_cfg,flow"`
	PromptQuery  span `yaml:"prompt_seq_bucket_cfg,flow"`
	DecodeBatch  span `yaml:"decode_bs_bucket_cfg,flow"`
	DecodeBlocks span `yaml:"decode_block_bucket_cfg,flow"`
}

func rangeKeysOf(r *bucketing.Ranges) rangeKeys {
	if r == nil {
		return rangeKeys{}
	}
	return rangeKeys{spanOf(r.PromptBatch), spanOf(r.PromptQuery), spanOf(r.DecodeBatch), spanOf(r.DecodeBlocks)}
}

func (k rangeKeys) ranges() *bucketing.Ranges {
	if k == (rangeKeys{}) {
		return nil
	}
	return &bucketing.Ranges{
		PromptBatch:  k.PromptBatch.value(),
		PromptQuery:  k.PromptQuery.value(),
		DecodeBatch:  k.DecodeBatch.value(),
		DecodeBlocks: k.DecodeBlocks.value(),
	}
}

func (k *rangeKeys) UnmarshalYAML(decode yamlfile.Decoder) error {
	if yamlfile.IsEmpty(decode) {
		return nil
	}
	var required []string
	for _, r := range namedRanges(bucketing.Ranges{}) {
		required = append(required, r.name)
	}
	type fields rangeKeys
	return yamlfile.Mapping(decode, (*fields)(k), nil, required...)
}

type span struct {
	Min  yamlfile.Whole `yaml:"min"`
	Step yamlfile.Whole `yaml:"step"`
	Max  yamlfile.Whole `yaml:"max"`
}

func spanOf(r bucketing.Range) span {
	return span{yamlfile.Whole(r.Min), yamlfile.Whole(r.Step), yamlfile.Whole(r.Max)}
}

func (s span) value() bucketing.Range {
	return bucketing.Range{Min: int(s.Min), Step: int(s.Step), Max: int(s.Max)}
}

func (s *span) UnmarshalYAML(decode yamlfile.Decoder) error {
	type fields span
	return yamlfile.Mapping(decode, (*fields)(s), func() error { return s.value().Validate() }, "min", "step", "max")
}

// bucketLists is a set as one list for each phase. The set is nil only if the key has no value.
type bucketLists struct{ set bucketing.Set }

type phaseLists struct {
	Prefill yamlfile.List[prefillItem] `yaml:"prefill"`
	Prompt  yamlfile.List[prefillItem] `yaml:"prompt,omitempty"`
	Decode  yamlfile.List[decodeItem]  `yaml:"decode"`
}

func (l bucketLists) IsZero() bool { return len(l.set) == 0 }

func (l *bucketLists) UnmarshalYAML(decode yamlfile.Decoder) error {
	if yamlfile.IsEmpty(decode) {
		return nil
	}
	var lists phaseLists
	if err := yamlfile.Mapping(decode, &lists, nil); err != nil {
		return err
	}
	var buckets []bucketing.Shape
	for _, item := range slices.Concat(lists.Prefill, lists.Prompt) {
		buckets = append(buckets, bucketing.Shape(item))
	}
	for _, item := range lists.Decode {
		buckets = append(buckets, bucketing.Shape(item))
	}
	l.set = bucketing.NewSet(buckets...)
	return nil
}

func (l bucketLists) MarshalYAML() (any, error) {
	var lists phaseLists
	for _, bucket := range l.set {
		if bucket.Phase == bucketing.Prefill {
			lists.Prefill = append(lists.Prefill, prefillItem(bucket))
		} else {
			lists.Decode = append(lists.Decode, decodeItem(bucket))
		}
	}
	return lists, nil
}

// prefillItem is [batch, query] or [batch, query, context blocks].
type prefillItem bucketing.Shape

func (p *prefillItem) UnmarshalYAML(node *yaml.Node) error {
	sizes, err := sizesIn(node, 3, "[batch, seq_len] or [batch, seq_len, context blocks]")
	if err != nil {
		return err
	}
	bucket := bucketing.PrefillShape(sizes[0], sizes[1], sizes[2])
	*p = prefillItem(bucket)
	return yamlfile.Blame(node, bucket.Validate())
}

func (p prefillItem) MarshalYAML() (any, error) {
	if p.Blocks == 0 {
		return sizesNode(p.Batch, p.Query), nil
	}
	return sizesNode(p.Batch, p.Query, p.Blocks), nil
}

// decodeItem is [batch, blocks].
type decodeItem bucketing.Shape

func (d *decodeItem) UnmarshalYAML(node *yaml.Node) error {
	sizes, err := sizesIn(node, 2, "[batch, blocks]")
	if err != nil {
		return err
	}
	bucket := bucketing.DecodeShape(sizes[0], sizes[1])
	*d = decodeItem(bucket)
	return yamlfile.Blame(node, bucket.Validate())
}

func (d decodeItem) MarshalYAML() (any, error) { return sizesNode(d.Batch, d.Blocks), nil }

// sizesIn reads a list of at least two numbers and at most most. Those that are left out are 0.
func sizesIn(node *yaml.Node, most int, form string) (sizes [3]int, err error) {
	if node.Kind != yaml.SequenceNode || len(node.Content) < 2 || len(node.Content) > most {
		return sizes, yamlfile.Errorf(node, "buckets have the form %s", form)
	}
	for i, item := range node.Content {
		sizes[i], err = yamlfile.Scalar(item, table.ParseWhole)
		if err != nil {
			return sizes, err
		}
	}
	return sizes, nil
}

func sizesNode(sizes ...int) *yaml.Node {
	node := &yaml.Node{Kind: yaml.SequenceNode, Style: yaml.FlowStyle}
	for _, size := range sizes {
		node.Content = append(node.Content, yamlfile.Plain(strconv.Itoa(size)))
	}
	return node
}

// untouched reports whether the text of a document is as bucketwarm wrote it. Version 1 had no
// checksum, but also only one way to write each document.
func untouched[T any](text []byte, document T, version yamlfile.Whole) bool {
	if version != 1 {
		return yamlfile.IsSealed(text)
	}
	written, err := yamlfile.Encode(document)
	return err == nil && sameText(text, written)
}
