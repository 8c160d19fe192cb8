package configfiles

import (
	"strconv"

	"gopkg.in/yaml.v3"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// document is a YAML bucket file or an origin file, as it is written.
type document struct {
	Version   int              `yaml:"version"`
	Engine    string           `yaml:"engine,omitempty"`
	Model     freeText         `yaml:"model,omitempty"`
	Limits    *yaml.Node       `yaml:"limits,omitempty"`
	Planned   bool             `yaml:"planned,omitempty"`
	Ranges    *yaml.Node       `yaml:"bucket_cfg,omitempty"`
	Buckets   *phaseLists      `yaml:"buckets,omitempty"`
	ForSafety *phaseLists      `yaml:"added_for_safety,omitempty,flow"`
	Runs      map[string]int64 `yaml:"runs,omitempty"`
}

type phaseLists struct {
	Prefill []*yaml.Node `yaml:"prefill"`
	Decode  []*yaml.Node `yaml:"decode"`
}

func readYAML(path string) (File, error) {
	var file File
	known := file.headerKeys()
	known["buckets"] = into(&file.Buckets, node.buckets)
	if err := readDocument(path, known); err != nil {
		return File{}, err
	}
	if file.FromRanges = file.Buckets == nil && file.Ranges != nil; file.FromRanges {
		var err error
		if file.Buckets, err = file.Ranges.Buckets(file.Limits); err != nil {
			return File{}, &table.Error{File: path, Err: err}
		}
	}
	return file, nil
}

func encodeYAML(file File) ([]byte, error) {
	document := file.header()
	if !file.FromRanges {
		document.Buckets = listsOf(file.Buckets)
	}
	return marshal(document)
}

// headerKeys reads all of a bucket file but its buckets into f.
func (f *File) headerKeys() keys {
	known := f.keys()
	known["planned"] = into(&f.Planned, node.boolean)
	known["bucket_cfg"] = into(&f.Ranges, node.ranges)
	known["added_for_safety"] = into(&f.ForSafety, node.buckets)
	return known
}

// header is what headerKeys reads.
func (f File) header() document {
	header := f.document()
	header.Planned, header.ForSafety = f.Planned, listsOf(f.ForSafety)
	if f.Ranges != nil {
		header.Ranges = &yaml.Node{Kind: yaml.MappingNode}
	}
	for _, r := range rangesOf(f.Ranges) {
		var values flowMapping
		values.add("min", plain(strconv.Itoa(r.value.Min)))
		values.add("step", plain(strconv.Itoa(r.value.Step)))
		values.add("max", plain(strconv.Itoa(r.value.Max)))
		header.Ranges.Content = append(header.Ranges.Content, plain(r.name), values.node())
	}
	return header
}

type namedRange struct {
	name  string
	value *bucketing.Range
}

func rangesOf(r *bucketing.Ranges) []namedRange {
	if r == nil {
		return nil
	}
	return []namedRange{
		{"prompt_bs_bucket_cfg", &r.PromptBatch}, {"prompt_seq_bucket_cfg", &r.PromptQuery},
		{"decode_bs_bucket_cfg", &r.DecodeBatch}, {"decode_block_bucket_cfg", &r.DecodeBlocks},
	}
}

func (n node) ranges() (*bucketing.Ranges, error) {
	if n.isNull() {
		return nil, nil
	}
	ranges, known := &bucketing.Ranges{}, keys{}
	var names []string
	for _, r := range rangesOf(ranges) {
		known[r.name], names = into(r.value, node.span), append(names, r.name)
	}
	return ranges, n.mapping(known, names...)
}

func (n node) span() (r bucketing.Range, err error) {
	known := keys{"min": into(&r.Min, node.whole), "step": into(&r.Step, node.whole), "max": into(&r.Max, node.whole)}
	if err := n.mapping(known, "min", "step", "max"); err != nil {
		return r, err
	}
	return r, n.check(r.Validate())
}

// buckets reads the lists of both phases. The set is nil only for an empty value.
func (n node) buckets() (bucketing.Set, error) {
	if n.isNull() {
		return nil, nil
	}
	var all []bucketing.Shape
	list := func(read func(node) (bucketing.Shape, error)) func(node) error {
		return func(n node) error {
			buckets, err := listOf(n, read)
			all = append(all, buckets...)
			return err
		}
	}
	err := n.mapping(keys{"prefill": list(node.prefill), "prompt": list(node.prefill), "decode": list(node.decode)})
	return bucketing.NewSet(all...), err
}

func (n node) prefill() (bucketing.Shape, error) {
	sizes, err := n.sizes(3, "[batch, seq_len] or [batch, seq_len, context blocks]")
	if err != nil {
		return bucketing.Shape{}, err
	}
	bucket := bucketing.PrefillShape(sizes[0], sizes[1], append(sizes, 0)[2])
	return bucket, n.check(bucket.Validate())
}

func (n node) decode() (bucketing.Shape, error) {
	sizes, err := n.sizes(2, "[batch, blocks]")
	if err != nil {
		return bucketing.Shape{}, err
	}
	bucket := bucketing.DecodeShape(sizes[0], sizes[1])
	return bucket, n.check(bucket.Validate())
}

func (n node) sizes(most int, form string) ([]int, error) {
	if n.Kind != yaml.SequenceNode || len(n.Content) < 2 || len(n.Content) > most {
		return nil, n.errorf("buckets have the form %s", form)
	}
	return listOf(n, node.whole)
}

func listsOf(buckets bucketing.Set) *phaseLists {
	if len(buckets) == 0 {
		return nil
	}
	lists := &phaseLists{}
	for _, bucket := range buckets {
		list, sizes := &lists.Prefill, []int{bucket.Batch, bucket.Query, bucket.Blocks}
		if bucket.Phase == bucketing.Decode {
			list, sizes = &lists.Decode, []int{bucket.Batch, bucket.Blocks}
		} else if bucket.Blocks == 0 {
			sizes = sizes[:2]
		}
		item := &yaml.Node{Kind: yaml.SequenceNode, Style: yaml.FlowStyle}
		for _, size := range sizes {
			item.Content = append(item.Content, plain(strconv.Itoa(size)))
		}
		*list = append(*list, item)
	}
	return lists
}
