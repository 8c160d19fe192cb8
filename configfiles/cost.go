package configfiles

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

var featureNames = []string{
	bucketing.Fixed:     "fixed",
	bucketing.Sequences: "sequences",
	bucketing.Tokens:    "tokens",
	bucketing.Context:   "context",
	bucketing.Attention: "attention",
}

// Bounds that keep pricing fast and every price finite.
const (
	maxTerms = 256
	maxRate  = 1e15
)

type costDocument struct {
	Version int         `yaml:"version"`
	Name    freeText    `yaml:"name,omitempty"`
	Step    *phaseLists `yaml:"step_ms"`
	Compile *phaseLists `yaml:"compile_seconds,omitempty"`
	Memory  *phaseLists `yaml:"memory_bytes,omitempty"`
}

// ReadCost reads a cost file, to price shapes whose blocks hold blockSize tokens. A model without
// a name takes the file's.
func ReadCost(path string, blockSize int) (*bucketing.CostModel, error) {
	model := &bucketing.CostModel{BlockSize: blockSize}
	if err := readDocument(path, costKeys(model), "step_ms"); err != nil {
		return nil, err
	}
	model.Name = cmp.Or(model.Name, filepath.Base(path))
	return model, nil
}

// WriteCost replaces the cost file at path. It refuses a model that [ReadCost] would.
func WriteCost(path string, model *bucketing.CostModel) error {
	data, err := marshal(costDocument{formatVersion, freeText(model.Name), termsOf(model.Step), termsOf(model.Compile), termsOf(model.Memory)})
	if err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	if fault, ok := errors.AsType[*table.Error](decodeDocument(data, costKeys(&bucketing.CostModel{}), nil)); ok {
		return fmt.Errorf("write %s: %w", path, fault.Err)
	}
	return replace(output{path, data})
}

func costKeys(model *bucketing.CostModel) keys {
	return keys{
		"name":            into(&model.Name, node.text),
		"step_ms":         into(&model.Step, node.stepFormula),
		"compile_seconds": into(&model.Compile, node.formula),
		"memory_bytes":    into(&model.Memory, node.formula),
	}
}

// stepFormula also holds a formula to the promise of [bucketing.Cost] that every price is positive.
func (n node) stepFormula() (bucketing.Formula, error) {
	formula, err := n.formula()
	for _, smallest := range []bucketing.Shape{bucketing.PrefillShape(1, 1, 0), bucketing.DecodeShape(1, 0)} {
		if err == nil && formula.At(smallest, 1) <= 0 {
			err = n.errorf("gives the smallest %v step no time: add a fixed term with a rate above 0", smallest.Phase)
		}
	}
	return formula, err
}

func (n node) formula() (f bucketing.Formula, err error) {
	err = n.mapping(keys{"prefill": into(&f.Prefill, node.terms), "decode": into(&f.Decode, node.terms)}, "prefill", "decode")
	return f, err
}

func (n node) terms() ([]bucketing.Term, error) {
	if len(n.Content) > maxTerms {
		return nil, n.errorf("has more than the limit of %d terms", maxTerms)
	}
	return listOf(n, node.term)
}

func (n node) term() (bucketing.Term, error) {
	var term bucketing.Term
	err := n.mapping(keys{
		"feature": into(&term.Feature, node.feature),
		"above":   into(&term.Above, node.float),
		"rate":    into(&term.Rate, node.float),
	}, "feature", "rate")
	if err == nil && term.Rate > maxRate {
		err = n.errorf("has a rate above the limit of %g", maxRate)
	}
	return term, err
}

func (n node) feature() (bucketing.Feature, error) {
	return scalar(n, func(name string) (bucketing.Feature, error) {
		i := slices.Index(featureNames, strings.ToLower(name))
		if i < 0 {
			return 0, fmt.Errorf("%s is unknown: want one of %s", table.Quote(name), strings.Join(featureNames, ", "))
		}
		return bucketing.Feature(i), nil
	})
}

func termsOf(formula bucketing.Formula) *phaseLists {
	if len(formula.Prefill)+len(formula.Decode) == 0 {
		return nil
	}
	number := func(x float64) *yaml.Node { return plain(strconv.FormatFloat(x, 'g', -1, 64)) }
	list := func(terms []bucketing.Term) (items []*yaml.Node) {
		for _, term := range terms {
			var item flowMapping
			item.add("feature", plain(featureNames[term.Feature]))
			if term.Above != 0 {
				item.add("above", number(term.Above))
			}
			item.add("rate", number(term.Rate))
			items = append(items, item.node())
		}
		return items
	}
	return &phaseLists{list(formula.Prefill), list(formula.Decode)}
}
