// Package known is the one list of engines. No other package names an engine that is not its own.
package known

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	builtinrules "github.com/bucketwarm/bucketwarm/bucketing/builtin"
	gaudirules "github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	vllmrules "github.com/bucketwarm/bucketwarm/bucketing/vllm"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/builtin"
	"github.com/bucketwarm/bucketwarm/internal/engines/gaudi"
	"github.com/bucketwarm/bucketwarm/internal/engines/sglang"
	"github.com/bucketwarm/bucketwarm/internal/engines/sglangjax"
	"github.com/bucketwarm/bucketwarm/internal/engines/vllm"
)

// Engines lists every engine. Only tests change it.
var Engines = []engines.Definition{
	builtin.Definition,
	gaudi.Definition,
	vllm.Definition,
	sglang.Definition,
	sglangjax.Definition,
}

// The engines that commands assume when none is named.
const (
	// Builtin is the engine of serve and of the library. It has a default for every limit.
	Builtin = builtinrules.Name
	// ForPlanning is assumed of a file or of flags that give all its limits.
	ForPlanning = gaudirules.Name
	// ForPlacing is assumed when GPUs are divided between prefill and decode.
	ForPlacing = vllmrules.Name
)

// Names lists the names of the engines.
func Names() []string {
	var names []string
	for _, engine := range Engines {
		names = append(names, engine.Name)
	}
	return names
}

// Find returns the engine of that name.
func Find(name string) (engines.Definition, error) {
	for _, engine := range Engines {
		if engine.Name == name {
			return engine, nil
		}
	}
	return engines.Definition{}, fmt.Errorf("unknown engine %q: want one of %s", name, strings.Join(Names(), ", "))
}

// NewRules is [engines.Definition.NewRules] for the engine of that name.
func NewRules(name string, limits bucketing.Limits, defaults bucketing.Defaults) (bucketing.Rules, error) {
	engine, err := Find(name)
	if err != nil {
		return nil, err
	}
	return engine.NewRules(limits, defaults)
}

// ByFileName names the engine whose own format the bucket file at path is in, or returns "".
func ByFileName(path string) string {
	for _, engine := range Engines {
		if engine.FileExtension != "" && strings.EqualFold(filepath.Ext(path), engine.FileExtension) {
			return engine.Name
		}
	}
	return ""
}

// Args returns the flags or variables that make the engine of rules warm buckets, which are or will
// be in the file at path. Some engines need that file, and for them an empty path gives none.
func Args(rules bucketing.Rules, buckets bucketing.Set, path string) []string {
	if byFlags, ok := rules.(interface{ Args(bucketing.Set) []string }); ok {
		return byFlags.Args(buckets)
	}
	if path == "" {
		return nil
	}
	engine, err := Find(ByFileName(path))
	if err == nil && engine.Name == rules.Engine() && engine.HandOver != nil {
		return engine.HandOver(path)
	}
	return []string{"VLLM_HPU_BUCKET_CFG=" + path}
}
