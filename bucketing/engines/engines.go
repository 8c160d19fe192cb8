// Package engines finds an engine's rules by its name.
package engines

import (
	"fmt"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/bucketing/cuda"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
)

// Names lists the engines that [New] knows.
func Names() []string { return []string{builtin.Name, gaudi.Name, cuda.VLLMName, cuda.SGLangName} }

// New returns the rules of the named engine; the CUDA engines ignore defaults. If it needs more
// limits, the error is a [*bucketing.MissingLimitsError]. If the limits describe a mode that the
// rules do not model, it wraps [errors.ErrUnsupported].
func New(name string, limits bucketing.Limits, defaults gaudi.Defaults) (bucketing.Rules, error) {
	switch name {
	case builtin.Name:
		return asRules(builtin.New(limits, defaults))
	case gaudi.Name:
		return asRules(gaudi.New(limits, defaults))
	case cuda.VLLMName:
		return asRules(cuda.NewVLLM(limits))
	case cuda.SGLangName:
		return asRules(cuda.NewSGLang(limits))
	}
	return nil, fmt.Errorf("unknown engine %q: want one of %s", name, strings.Join(Names(), ", "))
}

// asRules keeps a nil pointer from becoming a non-nil interface.
func asRules[R bucketing.Rules](rules R, err error) (bucketing.Rules, error) {
	if err != nil {
		return nil, err
	}
	return rules, nil
}
