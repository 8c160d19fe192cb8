package known

import (
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
)

// Open reads a command of the named engine or, with no name, of the one that [Detect] finds.
func Open(name string, cmd cmdline.Command) (engines.Definition, engines.Deployment, error) {
	var engine engines.Definition
	var err error
	if name == "" {
		engine, err = Detect(cmd, "")
	} else {
		engine, err = Find(name)
	}
	if err != nil {
		return engines.Definition{}, nil, err
	}
	deployment, err := engine.Open(cmd)
	return engine, deployment, err
}

// Detect tells the engine from its command and, if several have that command, from the devices on
// this machine. likely may name an engine, which is then taken unless the command is another's.
// Where the engine is ambiguous, the error asks for --engine.
func Detect(cmd cmdline.Command, likely string) (engines.Definition, error) {
	return detect(cmd, likely, os.DirFS("/"))
}

func detect(cmd cmdline.Command, likely string, root fs.FS) (engines.Definition, error) {
	if len(cmd.Args) == 0 {
		return engines.Definition{}, engines.ErrNoCommand
	}
	cmd = cmd.Inner()
	runnable := where(Engines, func(e engines.Definition) bool { return e.Starts != nil })
	started := where(runnable, func(e engines.Definition) bool { return e.Starts(cmd) })
	candidates := started
	if len(started) == 0 {
		candidates = where(runnable, func(e engines.Definition) bool { return e.Name != Builtin })
	}
	if i := slices.IndexFunc(candidates, func(e engines.Definition) bool { return e.Name == likely }); i >= 0 {
		return candidates[i], nil
	}
	switch len(started) {
	case 0:
		return engines.Definition{}, fmt.Errorf("cannot tell the engine from its command: name it with %s",
			engineFlags(candidates))
	case 1:
		return started[0], nil
	}
	return byHardware(started, cmd, root)
}

// byHardware picks the one candidate whose device this machine has.
func byHardware(candidates []engines.Definition, cmd cmdline.Command, root fs.FS) (engines.Definition, error) {
	present := where(candidates, func(e engines.Definition) bool {
		return e.Hardware.Present != nil && e.Hardware.Present(root)
	})
	if len(present) == 0 { // as on WSL, or where /sys is hidden
		present = where(candidates, func(e engines.Definition) bool { return cmd.LookPath(e.Hardware.Tool) != "" })
	}
	if len(present) == 1 {
		return present[0], nil
	}
	var kinds []string
	for _, engine := range candidates {
		kinds = append(kinds, engine.Hardware.Name)
	}
	shown := "no " + strings.Join(kinds, " or ") + " device"
	if len(present) > 1 {
		shown = strings.Join(kinds, " and ") + " devices"
	}
	return engines.Definition{}, fmt.Errorf("this machine shows %s: choose with %s", shown, engineFlags(candidates))
}

func where(all []engines.Definition, keep func(engines.Definition) bool) []engines.Definition {
	return slices.DeleteFunc(slices.Clone(all), func(e engines.Definition) bool { return !keep(e) })
}

func engineFlags(choices []engines.Definition) string {
	var flags []string
	for _, engine := range choices {
		flags = append(flags, "--engine "+engine.Name)
	}
	return strings.Join(flags, " or ")
}

// Expect returns the engine that a command starts, its installed version if that can be told, and the
// limits that it should run under with a bucket file of the given origin. With no name, it is taken
// to be the file's engine unless the command is another's. If the command shows a mode that is not
// modelled, the origin is still returned, with an error that wraps [errors.ErrUnsupported].
func Expect(name string, cmd cmdline.Command, file configfiles.Origin) (configfiles.Origin, error) {
	if name == "" {
		engine, err := Detect(cmd, file.Engine)
		if err != nil {
			return configfiles.Origin{}, err
		}
		name = engine.Name
	}
	_, deployment, err := Open(name, cmd)
	if err != nil {
		return configfiles.Origin{}, err
	}
	settings := deployment.Settings()
	expected := configfiles.Origin{Engine: name, EngineVersion: settings.Version, Limits: deployment.Expect(file.Limits)}
	return expected, settings.Unmodelled
}
