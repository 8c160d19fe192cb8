// Package known is the one list of engines. No other package names an engine that is not its own.
package known

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/bucketing/sglang"
	"github.com/bucketwarm/bucketwarm/bucketing/vllm"
	"github.com/bucketwarm/bucketwarm/internal/engines"
)

// Engines lists every engine. Only tests change it.
var Engines = []engines.Definition{
	{Name: builtin.Name, NewRules: engines.Rules(builtin.New), CountsBlocks: true},
	{Name: gaudi.Name, NewRules: engines.Rules(gaudi.New), CountsBlocks: true, FileExtension: ".txt"},
	{Name: vllm.Name, NewRules: engines.Rules(vllm.New)},
	{Name: sglang.Name, NewRules: engines.Rules(sglang.New)},
}

// The engines that commands assume when none is named.
const (
	// Builtin is the engine of serve and of the library. It has a default for every limit.
	Builtin = builtin.Name
	// ForPlanning is assumed of a file or of flags that give all its limits.
	ForPlanning = gaudi.Name
	// ForPlacing is assumed when GPUs are divided between prefill and decode.
	ForPlacing = vllm.Name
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
