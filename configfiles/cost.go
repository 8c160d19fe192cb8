package configfiles

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
	"github.com/bucketwarm/bucketwarm/internal/files/yamlfile"
)

// Bounds that keep pricing fast and every price finite.
const (
	maxTerms = 256
	maxRate  = 1e15
)

// ReadCost reads a cost file, to price shapes whose blocks hold blockSize tokens. A model without
// a name takes the file's.
func ReadCost(path string, blockSize int) (*bucketing.CostModel, error) {
	document, _, err := loadCost(path)
	if err != nil {
		return nil, err
	}
	model := document.model(blockSize)
	model.Name = cmp.Or(model.Name, filepath.Base(path))
	return model, nil
}

func loadCost(path string) (costDocument, []byte, error) {
	text, err := table.ReadText(path, yamlfile.MaxBytes)
	if err != nil {
		return costDocument{}, nil, err
	}
	document, err := yamlfile.Decode[costDocument](path, text, "step_ms")
	return document, text, err
}

// encodeCost gives the text of a cost file. It refuses a model that [ReadCost] would.
func encodeCost(model *bucketing.CostModel) ([]byte, error) {
	text, err := yamlfile.Encode(costDocument{Version: yamlfile.Version, costKeys: costKeysOf(model)})
	if err != nil {
		return nil, err
	}
	text = yamlfile.Seal(text)
	if len(text) > yamlfile.MaxBytes {
		return nil, fmt.Errorf("it would pass YAML's limit of %d MiB", yamlfile.MaxBytes>>20)
	}
	_, err = yamlfile.Decode[costDocument]("", text, "step_ms")
	if fault, ok := errors.AsType[*table.Error](err); ok {
		return nil, fault.Err
	}
	return text, err
}

// costDocument is a cost file.
type costDocument struct {
	Version  yamlfile.Whole `yaml:"version"`
	costKeys `yaml:",inline"`
	Checksum yamlfile.Text `yaml:"checksum,omitempty"`
}

// costSection is the cost in a bucket file.
type costSection struct {
	costKeys `yaml:",inline"`
}

func (s *costSection) UnmarshalYAML(decode yamlfile.Decoder) error {
	return yamlfile.Mapping(decode, &s.costKeys, nil, "step_ms")
}

type costKeys struct {
	Name     yamlfile.Text              `yaml:"name,omitempty"`
	Assumed  yamlSwitch                 `yaml:"assumed,omitempty"`
	Step     stepFormula                `yaml:"step_ms"`
	Compile  formula                    `yaml:"compile_seconds,omitempty"`
	Memory   formula                    `yaml:"memory_bytes,omitempty"`
	Measured yamlfile.List[measurement] `yaml:"measured,omitempty"`
}

func costKeysOf(model *bucketing.CostModel) costKeys {
	keys := costKeys{
		Name:    yamlfile.Text(model.Name),
		Assumed: yamlSwitch(model.Assumed),
		Step:    stepFormula(formulaOf(model.Step)),
		Compile: formulaOf(model.Compile),
		Memory:  formulaOf(model.Memory),
	}
	for _, m := range model.Measured {
		keys.Measured = append(keys.Measured, measurementOf(m))
	}
	return keys
}

func (k costKeys) model(blockSize int) *bucketing.CostModel {
	model := &bucketing.CostModel{
		Name:      string(k.Name),
		BlockSize: blockSize,
		Assumed:   bool(k.Assumed),
		Step:      formula(k.Step).value(),
		Compile:   k.Compile.value(),
		Memory:    k.Memory.value(),
	}
	for _, m := range k.Measured {
		model.Measured = append(model.Measured, m.value())
	}
	slices.SortStableFunc(model.Measured, func(a, b bucketing.Measurement) int { return a.Bucket.Compare(b.Bucket) })
	return model
}

type formula struct {
	Prefill yamlfile.List[term] `yaml:"prefill"`
	Decode  yamlfile.List[term] `yaml:"decode"`
}

func formulaOf(f bucketing.Formula) formula {
	terms := func(values []bucketing.Term) (list []term) {
		for _, t := range values {
			list = append(list, term{feature(t.Feature), yamlfile.Float(t.Above), yamlfile.Float(t.Rate)})
		}
		return list
	}
	return formula{terms(f.Prefill), terms(f.Decode)}
}

func (f formula) value() bucketing.Formula {
	terms := func(list []term) (values []bucketing.Term) {
		for _, t := range list {
			values = append(values, t.value())
		}
		return values
	}
	return bucketing.Formula{Prefill: terms(f.Prefill), Decode: terms(f.Decode)}
}

func (f *formula) UnmarshalYAML(decode yamlfile.Decoder) error {
	return f.decode(decode, func() error { return f.validate() })
}

func (f *formula) decode(decode yamlfile.Decoder, validate func() error) error {
	type fields formula
	return yamlfile.Mapping(decode, (*fields)(f), validate, "prefill", "decode")
}

func (f formula) validate() error {
	if max(len(f.Prefill), len(f.Decode)) > maxTerms {
		return fmt.Errorf("a phase has more than the limit of %d terms", maxTerms)
	}
	return nil
}

// stepFormula is a formula that keeps the promise of [bucketing.Cost] that every price is positive.
type stepFormula formula

func (f *stepFormula) UnmarshalYAML(decode yamlfile.Decoder) error {
	return (*formula)(f).decode(decode, f.validate)
}

func (f *stepFormula) validate() error {
	value := formula(*f).value()
	for _, smallest := range []bucketing.Shape{bucketing.PrefillShape(1, 1, 0), bucketing.DecodeShape(1, 0)} {
		if value.At(smallest, 1) <= 0 {
			return fmt.Errorf("the smallest %v step takes no time: add a fixed term with a rate above 0",
				smallest.Phase)
		}
	}
	return formula(*f).validate()
}

type term struct {
	Feature feature        `yaml:"feature"`
	Above   yamlfile.Float `yaml:"above,omitempty"`
	Rate    yamlfile.Float `yaml:"rate"`
}

type termFields term

func (t term) value() bucketing.Term {
	return bucketing.Term{Feature: bucketing.Feature(t.Feature), Above: float64(t.Above), Rate: float64(t.Rate)}
}

func (t term) MarshalYAML() (any, error) { return yamlfile.OneLine(termFields(t)) }

func (t *term) UnmarshalYAML(decode yamlfile.Decoder) error {
	return yamlfile.Mapping(decode, (*termFields)(t), t.validate, "feature", "rate")
}

func (t *term) validate() error {
	if t.Rate > maxRate {
		return fmt.Errorf("a rate is above the limit of %g", maxRate)
	}
	return nil
}

type feature bucketing.Feature

var featureNames = []string{
	bucketing.Fixed:     "fixed",
	bucketing.Sequences: "sequences",
	bucketing.Tokens:    "tokens",
	bucketing.Context:   "context",
	bucketing.Attention: "attention",
}

func (f feature) MarshalYAML() (any, error) {
	if int(f) >= len(featureNames) {
		return nil, fmt.Errorf("feature %d is unknown", f)
	}
	return featureNames[f], nil
}

func (f *feature) UnmarshalYAML(node *yaml.Node) (err error) {
	*f, err = yamlfile.Scalar(node, func(name string) (feature, error) {
		i := slices.Index(featureNames, strings.ToLower(name))
		if i < 0 {
			return 0, fmt.Errorf("%s is unknown: want one of %s", table.Quote(name), strings.Join(featureNames, ", "))
		}
		return feature(i), nil
	})
	return err
}

// measurement is a [bucketing.Measurement], with the column names of a usage table.
type measurement struct {
	Phase  phaseName      `yaml:"phase"`
	Batch  yamlfile.Whole `yaml:"batch_size"`
	Query  yamlfile.Whole `yaml:"query_len"`
	Blocks yamlfile.Whole `yaml:"blocks"`
	Millis yamlfile.Float `yaml:"ms"`
}

type measurementFields measurement

func measurementOf(m bucketing.Measurement) measurement {
	return measurement{
		Phase:  phaseName(m.Bucket.Phase),
		Batch:  yamlfile.Whole(m.Bucket.Batch),
		Query:  yamlfile.Whole(m.Bucket.Query),
		Blocks: yamlfile.Whole(m.Bucket.Blocks),
		Millis: yamlfile.Float(m.Millis),
	}
}

func (m measurement) value() bucketing.Measurement {
	bucket := bucketing.Shape{
		Phase: bucketing.Phase(m.Phase), Batch: int(m.Batch), Query: int(m.Query), Blocks: int(m.Blocks),
	}
	return bucketing.Measurement{Bucket: bucket, Millis: float64(m.Millis)}
}

func (m measurement) MarshalYAML() (any, error) { return yamlfile.OneLine(measurementFields(m)) }

func (m *measurement) UnmarshalYAML(decode yamlfile.Decoder) error {
	required := []string{"phase", "batch_size", "query_len", "blocks", "ms"}
	return yamlfile.Mapping(decode, (*measurementFields)(m), m.validate, required...)
}

func (m *measurement) validate() error {
	if m.Millis == 0 || m.Millis > maxRate {
		return fmt.Errorf("a time of %g ms is not above 0 and at most %g", m.Millis, maxRate)
	}
	return m.value().Bucket.Validate()
}

type phaseName bucketing.Phase

func (p phaseName) MarshalYAML() (any, error) { return bucketing.Phase(p).String(), nil }

func (p *phaseName) UnmarshalYAML(node *yaml.Node) error {
	phase, err := bucketing.ParsePhase(node.Value)
	*p = phaseName(phase)
	return yamlfile.Blame(node, err)
}
